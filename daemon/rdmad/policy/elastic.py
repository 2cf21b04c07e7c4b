"""The rungs for a QP of an unmodified program. Any but the one that it asked for makes the QP elastic."""

from collections.abc import Iterator
from typing import NamedTuple

from rdmad.policy.ladder import Rung
from rdmad.protocol.runs import PlanRequest

# Where inline data is copied, the device is still asked for this much, which costs it little.
KEPT_INLINE_BYTES = 64
# A library that searches for the limit of a driver that ignores the ask must find one.
MAX_AUTOMATIC_INLINE_BYTES = 4096


class Size(NamedTuple):
    send_wr: int
    recv_wr: int
    inline: int


class Abilities(NamedTuple):
    max_sge: int
    max_inline: int
    ignores_inline: bool


def inline_for(request: PlanRequest, device: Abilities) -> int | None:
    """What to ask the device for. None if no rung can help, since the depth is not what it would refuse."""
    asked = request.asked
    if not request.elastic or max(asked.send_sge, asked.recv_sge) > device.max_sge:
        return None
    if asked.inline <= device.max_inline or not asked.send_wr:
        return asked.inline
    if asked.inline <= max(request.max_inline, MAX_AUTOMATIC_INLINE_BYTES * device.ignores_inline):
        return min(device.max_inline, KEPT_INLINE_BYTES)
    return asked.inline if device.ignores_inline else None


def _halvings(rung: Rung, floor: Rung) -> Iterator[Rung]:
    """Sends come first: one that waits in a backlog is only late, but for a receive the peer must try again."""
    send_wr, recv_wr = rung
    yield rung
    while send_wr // 2 >= floor.send_wr:
        yield Rung(send_wr := send_wr // 2, recv_wr)
    while recv_wr // 2 >= floor.recv_wr:
        yield Rung(send_wr, recv_wr := recv_wr // 2)


def ladder(request: PlanRequest, top: Size, floor: Rung, *, ignores_inline: bool) -> list[Size]:
    """`top` is as much of the ask as the device is known to take."""
    asked = Size(request.asked.send_wr, request.asked.recv_wr, request.asked.inline)
    most = request.max_depth or max(asked)
    first = Rung(min(top.send_wr, most), min(top.recv_wr, most))
    lower = [Size(*rung, top.inline) for rung in _halvings(first, floor)]
    # The device would take these as asked, so trying that first would leave it at that.
    is_deliberate = max(asked.send_wr, asked.recv_wr) > most or (ignores_inline and top.inline < asked.inline)
    return list(dict.fromkeys([*lower, asked] if is_deliberate else [asked, *lower]))
