"""Puts a stored connection back into the books. It was granted once, so no budget is asked again."""

import functools
from dataclasses import replace
from ipaddress import IPv6Address, ip_address

from rdmad.broker import sizing
from rdmad.broker.broker import Broker
from rdmad.broker.records import Booking, Client, Holder, Placement, Step, Wants
from rdmad.broker.states import Change, State
from rdmad.broker.storage.rows import Row, StoredGid, StoredWants
from rdmad.devices.placement import Hints, open_ports
from rdmad.host.database import PortDowns
from rdmad.policy.gids import Route
from rdmad.policy.ladder import Rung
from rdmad.policy.ledger import Holding
from rdmad.policy.paths import Known
from rdmad.protocol.devices import Gid
from rdmad.protocol.reasons import Reason, Refusal

MAX_VALUES_SHARED = 1024


@functools.lru_cache(MAX_VALUES_SHARED)
def _wants(stored: StoredWants, pkey: int | None) -> Wants:
    return Wants(stored[0], Rung(*stored[1]), Rung(*stored[2]), *stored[3:], pkey)


@functools.lru_cache(MAX_VALUES_SHARED)
def _gid(stored: StoredGid) -> Gid:
    return Gid(index=stored[0], address=IPv6Address(stored[1]), type=stored[2], netdev=stored[3])


@functools.lru_cache(MAX_VALUES_SHARED)
def _hints(peer: str | None, numa_node: int | None) -> Hints:
    return Hints(Route(ip_address(peer)) if peer else None, numa_node)


def restore(
    broker: Broker, holder: Holder, serial: int, row: Row, port_downs: PortDowns, client: Client | None = None
) -> None:
    books = broker.books
    (
        connection_id,
        stored_at,
        _,
        stored_wants,
        peer,
        lease,
        shown_state,
        stored_placement,
        runs,
        blocks_rung,
        steps,
        cause,
        flags,
        (pkey, mtu, has_own_gid),
    ) = row
    on_tcp, was_active, keeps_blocks = flags
    state = State.ON_TCP if on_tcp else State(shown_state)
    wants = _wants(stored_wants, pkey)
    hints = _hints(peer, holder.facts.numa_node)
    booking = Booking(
        serial, connection_id, holder, wants, hints, Holding(holder.account), lease[0] if lease else None, state
    )
    booking.client = client
    books.enter(booking)
    booking.is_stored, booking.is_unclaimed = True, holder.pid is not None
    booking.blocks_rung = Rung(*blocks_rung) if blocks_rung else None
    booking.steps = tuple([Step(device, port, Rung(*rung), reason) for device, port, rung, reason in steps])
    booking.cause = Refusal(*cause) if cause else None
    booking.was_active, booking.keeps_blocks = was_active, keeps_blocks
    if lease:
        books.set_deadline(("lease", booking), lease[1] - books.clock())
    for slab_id, first, count, device_ids in runs:
        devices = [books.devices[each].device.account for each in device_ids if each in books.devices]
        books.ledger.adopt_blocks(
            booking.holding, slab_id, wants.block_size, first, count, devices, fetched=holder.pid is not None
        )
    booked = books.devices.get(stored_placement[0]) if stored_placement else None
    if stored_placement and booked and stored_placement[1] in booked.device.ports:
        device_id, port, gid, other_ports, rung, inline, queue_bytes = stored_placement
        placement = Placement(
            booked,
            port,
            _gid(gid),
            other_ports,
            wants.rung if rung == wants.rung else Rung(*rung),
            inline,
            Known(mtu=mtu),
        )
        if has_own_gid:
            booking.hints = replace(hints, own_gids={(device_id, port): placement.gid})
        price = sizing.quote_of(wants, placement).price
        price = price if price.queue_bytes >= queue_bytes else replace(price, queue_bytes=queue_bytes)
        books.ledger.add_qp(booking.holding, booked.device.account, price)
        books.place(booking, placement)
        has_flapped = port_downs.get((device_id, port), 0) > stored_at
        if port not in open_ports(booked.device, booking.hints) or (has_flapped and wants.will_confirm):
            books.move(booking, Change.INTERRUPT)
        elif not wants.will_confirm:
            books.move(booking, Change.ACTIVATE)
        elif state is State.OFFERED:
            booked.gate.take_slot(holder.account, booking)
            books.set_deadline(("offer", booking), books.config.admission.offer_seconds)
    elif stored_placement:
        if holder.pid is None:
            books.release_blocks(booking)
        booking.was_active = True
        broker.walks.leave_rdma(
            booking, Refusal(Reason.NO_DEVICE, "the device went while the daemon was away"), announce=False
        )
        return
    books.shortfalls.note(booking)
    books.changed.pop(booking, None)
