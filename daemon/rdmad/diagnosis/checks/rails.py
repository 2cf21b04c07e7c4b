"""Rails that are down or slow, as their like or their own past shows. A config that expects ports takes its place."""

from collections.abc import Iterator

from rdmad.diagnosis.check import Check, some_of
from rdmad.diagnosis.checks.ports import SLOW_FIX, advice_for
from rdmad.diagnosis.findings import Finding
from rdmad.diagnosis.rails import Place, is_a_whole_set, is_incomplete, like_ports
from rdmad.diagnosis.snapshot import Snapshot
from rdmad.protocol.severity import Severity

MIN_LIKE_PORTS_FOR_RATE = 3


def _down(node: Snapshot, places: list[Place], cards_at_work: set[str]) -> Iterator[Finding]:
    working = [each for each in places if each.port.works]
    dead = [each for each in places if each.card not in cards_at_work and not node.past.is_excused(each.subject)]
    if not working or not is_incomplete(len(working), len(working) + len(dead)):
        return
    for each in (each for each in dead if not node.past.worked(each.subject)):  # Else it is a lost port.
        text = f"The port is {each.port.state}, and its like work: {some_of(other.subject for other in working)}."
        fix = f"{advice_for(each.device, each.port)} If it is not cabled: rdmactl health --clear {each.subject}"
        if node.is_starting:
            yield Finding("port_awaited", "warning", each.subject, text, fix)
        else:
            yield Finding("port_down", "failure", each.subject, text, fix)


def _slow(node: Snapshot, places: list[Place]) -> Iterator[Finding]:
    rates = {each.subject: each.port.rate_gbps for each in places if each.port.works and each.port.rate_gbps}
    best = max(rates.values(), default=0)
    fast = [subject for subject, rate in rates.items() if rate == best]
    for subject, rate in rates.items():
        worked, fix = node.past.worked(subject), f"{SLOW_FIX} If that was meant: rdmactl health --clear {subject}"
        if worked and rate < (worked.rate_gbps or 0):
            text = f"It runs at {rate:g} Gb/s, and has run at {worked.rate_gbps:g}."
            yield Finding("port_slow", "failure", subject, text, fix)
        elif rate < best and len(rates) >= MIN_LIKE_PORTS_FOR_RATE and not node.past.is_excused(subject):
            severity: Severity = (
                "failure" if 2 * len(fast) > len(rates) and not is_a_whole_set(len(fast)) else "warning"
            )
            yield Finding(
                "port_slow", severity, subject, f"It runs at {rate:g} Gb/s, and {some_of(fast)} at {best:g}.", fix
            )


def _rule(node: Snapshot) -> Iterator[Finding]:
    if node.has_expectations:
        return
    groups = list(like_ports(node))
    cards_at_work = {each.card for places in groups for each in places if each.port.works or each.port.lent}
    for places in groups:
        yield from _down(node, places, cards_at_work)
        yield from _slow(node, places) if node.expected.expect_rate_gbps is None else ()


CHECK = Check("rails", ("port_down", "port_slow", "port_awaited"), _rule, rank=2)
