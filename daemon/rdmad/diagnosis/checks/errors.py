"""Error counters that rise, and counters that have stopped at their ceiling."""

import functools
import re
from collections.abc import Iterator
from typing import NamedTuple

from rdmad.diagnosis.check import Check, some_of
from rdmad.diagnosis.counted_failures import FATAL
from rdmad.diagnosis.counter_history import Counted
from rdmad.diagnosis.findings import Finding
from rdmad.diagnosis.snapshot import Snapshot
from rdmad.protocol.severity import Scope


class Kind(NamedTuple):
    most_per_hour: int | None  # If None, the rate over the last minutes counts.
    most_per_second: float
    fix: str
    scope: Scope = "node"


_CABLE = "Clean or replace the cable and its transceivers."
# The figures are those of NVIDIA's NVSentinel for mlx5, and other drivers' counters take that of their like.
# 120 an hour is the bit error rate of 10^-12 that InfiniBand allows.
_BIT_ERRORS = Kind(120, 0, _CABLE)
_BROKEN = Kind(0, 0, "Read dmesg, and replace the cable or else the adapter.")
_RECOVERIES = Kind(None, 5 / 60, _CABLE)
_BAD_PACKETS = Kind(None, 10, _CABLE)
_DISCARDS = Kind(None, 100, "Check PFC and ECN, and that the MTU is the same across the fabric.")
_OF_PROGRAMS = Kind(None, 10, "A program or its peer is at fault, or packets are lost. See rdmactl holders.", "job")
_FAILED_QP = Kind(0, 0, "Each is a QP that has failed. See whose, and why: rdmactl incidents --since 1h", "job")

_KINDS = {
    name: kind
    for kind, names in (
        (_BIT_ERRORS, "symbol_error rx_icrc_encapsulated RxICrcErr,32 DcUnctblErr"),
        (_BROKEN, "local_link_integrity_errors excessive_buffer_overrun_errors res_rx_pci_err res_tx_pci_err"),
        (_BROKEN, "general_hw_error no_completion_cmds"),
        (_RECOVERIES, "link_error_recovery"),
        (_BAD_PACKETS, "port_rcv_errors port_rcv_remote_physical_errors rx_roce_errors tx_roce_errors rxVlanErrors"),
        (_BAD_PACKETS, "ip4InTruncatedPkts ip6InTruncatedPkts DcRecvErr DcRmtPhyErr rx_err_pkt tx_err_pkt"),
        (_DISCARDS, "port_xmit_discards port_rcv_switch_relay_errors VL15_dropped rx_roce_discards tx_roce_discards"),
        (_DISCARDS, "ip4InDiscards ip6InDiscards rx_drops RcvOverflow,32 DcDroppedPkt XmitDscd,32"),
    )
    for name in names.split()
}
# Any other that has one of these words is an error of programs'. mlx4's names are all initials.
_WORDS_OF_ERRORS = re.compile(
    r" (err(or)?s?|discards?|drop(s|ped)?|downed|out of|time ?out|exceed(s|ed)?|naks?|oos|[rs]q num"
    r"|invalid|mismatch|malformed|no perm|cqovf) "
)
_WORD = re.compile(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+")
# InfiniBand's own counters, by the widths in the kernel's core/sysfs.c. They stop at the top, and do not wrap.
_CEILINGS = {
    name: (1 << bits) - 1
    for bits, names in (
        (4, "local_link_integrity_errors excessive_buffer_overrun_errors"),
        (8, "link_downed link_error_recovery port_xmit_constraint_errors port_rcv_constraint_errors"),
        (16, "symbol_error port_rcv_errors port_rcv_remote_physical_errors port_xmit_discards"),
        (16, "port_rcv_switch_relay_errors VL15_dropped"),
        (32, "port_xmit_wait"),
    )
    for name in names.split()
}
MAX_NAMES_CACHED = 4096


@functools.lru_cache(MAX_NAMES_CACHED)
def kind_of(name: str) -> Kind | None:
    if name in FATAL:
        return _FAILED_QP
    words = " ".join(_WORD.findall(name)).lower()
    return _KINDS.get(name) or (_OF_PROGRAMS if _WORDS_OF_ERRORS.search(f" {words} ") else None)


def rising(subject: str, counted: Counted, *, any_rise_counts: bool = False) -> Iterator[Finding]:
    found: dict[str, Kind] = {}
    for name, rise in counted.in_last_hour.items():
        if not (kind := kind_of(name)):
            continue
        if any_rise_counts:
            found[f"{name} +{rise} in {counted.recent_seconds:.3g} s"] = kind
        elif kind.most_per_hour is not None and rise > kind.most_per_hour:
            found[f"{name} +{rise} within an hour"] = kind
        elif kind.most_per_hour is None and counted.per_second(name) > kind.most_per_second:
            found[f"{name} {counted.per_second(name):.3g} a second"] = kind
    if found:
        worst = min(found.values(), key=lambda kind: kind.scope != "node")
        yield Finding(
            "errors_rising", "warning", subject, f"Errors are rising: {some_of(found)}.", worst.fix, worst.scope
        )


def stuck(node: Snapshot) -> Iterator[Finding]:
    for name in node.stuck_devices:
        yield Finding(
            "device_stuck",
            "failure",
            name,
            "Its files in sysfs could not be read in time.",
            "Read dmesg for firmware errors.",
        )


def _rule(node: Snapshot) -> Iterator[Finding]:
    yield from stuck(node)
    for subject, counted in node.counters.items():
        yield from rising(subject, counted)
        if full := [name for name, ceiling in _CEILINGS.items() if counted.values.get(name) == ceiling]:
            device, _, port = subject.partition("/")
            text = f"These have stopped at their largest value, and so hide new trouble: {some_of(full)}."
            fix = f"Reset them: perfquery --Reset_only --Ca {device} --Port {port or 1}"
            yield Finding("counter_saturated", "warning", subject, text, fix)


CHECK = Check("error counters", ("errors_rising", "counter_saturated", "device_stuck"), _rule)
