"""Connections that have less than they asked for, in an operator's words."""

from typing import get_args

from rdmad.broker.records import Shortfall
from rdmad.diagnosis.classifier import CATALOGUE
from rdmad.monitor.holder_views import who
from rdmad.protocol import usage

_WORST_FIRST = get_args(usage.ShortfallKind)
_WITHOUT_REASON = {
    "shrunken": (
        "It came back to RDMA on the smaller buffers that it had before.",
        "Connect anew to get the full size.",
    ),
    "elastic": (
        "`rdmactl run` gave the device a smaller queue pair than the program sees.",
        "The program works as before. If it is too slow, raise `--max-depth`.",
    ),
}


def shortfall(group: Shortfall) -> usage.Shortfall:
    holder, kind, reason, booked = group.key
    meaning, fix = (CATALOGUE[reason].meaning, CATALOGUE[reason].fix) if reason else _WITHOUT_REASON[kind]
    return usage.Shortfall(
        kind=kind,
        holder=holder.name,
        **who(holder.facts),
        device=booked.device.name if booked else None,
        connections=group.connections,
        since=group.since,
        reason=reason,
        detail=group.detail,
        meaning=meaning,
        fix=fix,
    )


def texts(group: Shortfall) -> tuple[str | None, ...]:
    holder, _, reason, booked = group.key
    return holder.name, *who(holder.facts).values(), reason, booked.device.name if booked else None


def rank(group: Shortfall) -> tuple[int, ...]:
    _, kind, _, _ = group.key
    return -_WORST_FIRST.index(kind), group.connections
