"""Joins what the daemon has found with the checks that whoever asks must make themselves."""

import asyncio
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from rdmad.cli.common import list_all
from rdmad.cli.doctor import evidence
from rdmad.client.grants.daemon_socket import NoAnswer, NoDaemon
from rdmad.monitor.checks import daemon, errors, every
from rdmad.monitor.checks.every import CHECKS, Outcome
from rdmad.monitor.checks.node import Check, Node, Pace
from rdmad.policy.config import Config
from rdmad.policy.findings import Finding
from rdmad.protocol.findings import FindingPage

CHECK_SECONDS = 20
# For `health`, after a daemon that hangs has had its share of the time.
QUICK_DEVICES_SECONDS = 0.6
QUICK_CHECKS_SECONDS = 0.3
MAX_THREADS = 64

_ASKERS = [check for check in CHECKS if check.is_the_askers]
_threads = ThreadPoolExecutor(MAX_THREADS, "rdmad-checks")


@dataclass
class Examination:
    node: Node
    outcome: Outcome
    source: str
    absence: NoDaemon | TimeoutError | None = None  # Why the daemon was not the source.


async def _daemons_share(made_here: Iterable[Check], **query: Any) -> Outcome:
    page = FindingPage.model_validate(await list_all("ListFindings", unadjusted=True, **query))
    findings, left_out = [Finding(**each.model_dump()) for each in page.items], page.left_out
    ids, names = {each for check in made_here for each in check.ids}, {check.name for check in made_here}
    return Outcome(
        [each for each in findings if each.id not in ids], [each for each in left_out if each.check not in names]
    )


async def _make(checks: Iterable[Check], node: Node, seconds: float) -> list[Outcome]:
    running = {check: asyncio.wrap_future(_threads.submit(every.run, check, node)) for check in checks}
    await asyncio.wait(running.values(), timeout=seconds)
    return [
        done.result() if done.done() else every.left_out(check, "its files do not answer")
        for check, done in running.items()
    ]


async def _watch_counters(node: Node, interval_seconds: float) -> None:
    from rdmad.monitor.readings import Readings

    if not any(node.folders()):
        return
    readings = Readings()
    await readings.take(node)
    await asyncio.sleep(interval_seconds)
    await readings.take(node)
    node.counters, node.pauses = readings.counters, readings.pauses
    node.stuck_devices = sorted(readings.times_stuck)


def _absence(error: NoDaemon | TimeoutError) -> list[Outcome]:
    hangs = isinstance(error, NoAnswer | TimeoutError)
    return [Outcome([daemon.unresponsive("The daemon takes calls, and gives no answer")], [])] * hangs


async def thoroughly(config: Config, captured: Path | None, interval_seconds: float) -> Examination:
    outcomes: list[Outcome] = []
    try:
        node = await (
            evidence.from_host(config, captured) if captured else evidence.from_daemon(config, with_jobs=True)
        )
        share = None if captured else await _daemons_share(_ASKERS)
        is_simulated = bool(node.status and node.status.simulated)
        source = f"the captured tree {captured}" if captured else f"the daemon{' (simulated)' * is_simulated}"
    except NoDaemon as error:
        node, share, outcomes = await evidence.from_host(config, None), None, _absence(error)
        source = f"the host alone ({error})"
    node.is_for_a_person = True
    await _watch_counters(node, interval_seconds)
    outcomes += await _make([*_ASKERS, errors.CHECK] if share else CHECKS, node, CHECK_SECONDS)
    if share:
        found = {(each.id, each.subject) for each in share.findings}
        own = every.joined(outcomes)
        outcomes = [
            share,
            own._replace(findings=[each for each in own.findings if (each.id, each.subject) not in found]),
        ]
    return Examination(node, every.joined(outcomes), source)


async def quickly(
    config: Config, captured: Path | None, *, absence: NoDaemon | TimeoutError | None, daemon_seconds: float
) -> Examination:
    """Only the node's checks. `absence` is why the daemon need not be asked. Raises TimeoutError if a device hangs."""
    at_once = [check for check in _ASKERS if check.pace is Pace.AT_ONCE]
    try:
        if not (captured or absence):
            async with asyncio.timeout(daemon_seconds):
                node = await evidence.from_daemon(config, with_jobs=False)
                share = await _daemons_share(at_once, scope="node")
            outcomes = [every.run(check, node) for check in at_once]
            return Examination(node, every.joined([share, *outcomes]), "the daemon")
    except (NoDaemon, TimeoutError) as error:
        absence = error
    node = await evidence.from_sysfs(config, captured, _threads, QUICK_DEVICES_SECONDS)
    outcomes = await _make([check for check in CHECKS if check.pace is not Pace.WHEN_ASKED], node, QUICK_CHECKS_SECONDS)
    outcomes += [Outcome(node.past.failures, []), *(_absence(absence) if absence else ())]
    return Examination(node, every.joined(outcomes), "the host alone", absence)
