"""The connections that have less than they asked for, counted as they change so that nobody has to search for them."""

import itertools
import time
from typing import get_args

from rdmad.broker.records import Booking, Shortfall, ShortfallKey
from rdmad.broker.states import State
from rdmad.protocol.reasons import Reason
from rdmad.protocol.usage import ShortfallKind

_ON_TCP, _INTERRUPTED, _CLOSED = State.ON_TCP, State.INTERRUPTED, State.CLOSED


def _key_of(booking: Booking) -> ShortfallKey | None:
    state, placement, cause = booking.state, booking.placement, booking.cause
    if placement:
        if state is State.REPORTED:
            return (
                (booking.holder, "elastic", cause.reason if cause else None, placement.booked)
                if booking.is_elastic
                else None
            )
        if state is _INTERRUPTED:
            return booking.holder, "interrupted", Reason.PORT_DOWN, placement.booked
        if placement.rung == booking.wants.rung:
            return None
        return booking.holder, "shrunken", cause.reason if cause else None, placement.booked
    if state is _CLOSED:
        return None
    return booking.holder, "tcp" if state is _ON_TCP else "interrupted", cause.reason if cause else Reason.BUSY, None


def _detail_of(booking: Booking) -> str:
    placement, cause = booking.placement, booking.cause
    if not placement:
        return cause.detail if cause else "waiting for a setup slot"
    if booking.state is State.REPORTED:
        queues = f"queues of {placement.rung} and {placement.inline} inline bytes"
        return f"{queues}, where the program sees {booking.wants.rung} and {booking.wants.inline}"
    if booking.state is _INTERRUPTED:
        return f"port {placement.port} went down"
    return f"queues of {placement.rung}, where {booking.wants.rung} was asked" + (f"; {cause.detail}" if cause else "")


class Shortfalls:
    def __init__(self) -> None:
        # Each has a connection, so MAX_CONNECTIONS bounds them.
        self.groups: dict[ShortfallKey, Shortfall] = {}
        self.connections: dict[ShortfallKind, int] = dict.fromkeys(get_args(ShortfallKind), 0)
        self.interrupted_on_devices = 0
        self._serials = itertools.count(1)

    def note(self, booking: Booking) -> None:
        key, before = _key_of(booking), booking.shortfall
        if before:
            if before.key == key:
                return
            self.forget(booking)
        if key:
            self._add(booking, self.groups.get(key) or self._begin(key, _detail_of(booking)))

    def forget(self, member: Booking) -> None:
        if group := member.shortfall:
            member.shortfall = None
            self._count(group, -1)
            if not group.connections:
                del self.groups[group.key]

    def _begin(self, key: ShortfallKey, detail: str) -> Shortfall:
        group = self.groups[key] = Shortfall(next(self._serials), key, time.time(), detail)
        return group

    def _add(self, member: Booking, group: Shortfall) -> None:
        member.shortfall = group
        self._count(group, +1)

    def _count(self, group: Shortfall, change: int) -> None:
        _, kind, _, booked = group.key
        group.connections += change
        self.connections[kind] += change
        if booked and kind == "interrupted":
            self.interrupted_on_devices += change
