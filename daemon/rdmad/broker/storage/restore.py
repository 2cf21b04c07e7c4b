"""Puts a stored connection back into the books. It was granted once, so no budget is asked again."""

import functools
from dataclasses import replace
from ipaddress import IPv6Address, ip_address

from rdmad.broker import sizing
from rdmad.broker.books import PortDowns
from rdmad.broker.broker import Broker
from rdmad.broker.records import Booking, Client, Holder, Placement
from rdmad.broker.states import Change, State
from rdmad.broker.storage.rows import Row, wants_in
from rdmad.devices.placement import Hints, open_ports
from rdmad.policy.gids import Route
from rdmad.policy.ledger import Holding
from rdmad.policy.paths import Known
from rdmad.protocol.devices import Gid, GidType
from rdmad.protocol.reasons import Reason, Refusal

MAX_VALUES_SHARED = 1024


@functools.lru_cache(MAX_VALUES_SHARED)
def _gid(index: int, address: str, kind: GidType, netdev: str | None) -> Gid:
    return Gid(index=index, address=IPv6Address(address), type=kind, netdev=netdev)


@functools.lru_cache(MAX_VALUES_SHARED)
def _hints(peer: str | None, numa_node: int | None) -> Hints:
    return Hints(Route(ip_address(peer)) if peer else None, numa_node)


def restore(
    broker: Broker, holder: Holder, serial: int, row: Row, port_downs: PortDowns, client: Client | None = None
) -> None:
    books, wants, stored = broker.books, wants_in(row), row["placement"]
    state = State.ON_TCP if row["on_tcp"] else State(row["state"])
    hints = _hints(row["peer"], holder.facts.numa_node)
    booking = Booking(serial, row["id"], holder, wants, hints, Holding(holder.account), row["lease_seconds"], state)
    booking.client = client
    books.enter(booking)
    booking.is_stored, booking.is_unclaimed = True, holder.pid is not None
    booking.blocks_rung, booking.steps, booking.cause = row["blocks_rung"], row["steps"], row["cause"]
    booking.was_active, booking.keeps_blocks = row["was_active"], row["keeps_blocks"]
    if row["lease_end"]:
        books.set_deadline(("lease", booking), row["lease_end"] - books.clock())
    for run in row["blocks"]:
        devices = [books.devices[each].device.account for each in run["registered_on"] if each in books.devices]
        books.ledger.adopt_blocks(
            booking.holding,
            run["slab"],
            wants.block_size,
            run["first"],
            run["count"],
            devices,
            fetched=holder.pid is not None,
        )
    if stored and (booked := books.devices.get(stored["device_id"])) and stored["port"] in booked.device.ports:
        device_id, port, queue_bytes = stored["device_id"], stored["port"], stored["queue_bytes"]
        placement = Placement(
            booked,
            port,
            _gid(stored["gid_index"], stored["gid"], stored["gid_type"], stored["netdev"]),
            stored["other_ports"],
            wants.rung if stored["rung"] == wants.rung else stored["rung"],
            stored["inline"],
            Known(mtu=stored["lowered_mtu"]),
        )
        if stored["gid_is_the_holders"]:
            booking.hints = replace(hints, own_gids={(device_id, port): placement.gid})
        price = sizing.quote_of(wants, placement).price
        price = price if price.queue_bytes >= queue_bytes else replace(price, queue_bytes=queue_bytes)
        books.ledger.add_qp(booking.holding, booked.device.account, price)
        books.place(booking, placement)
        has_flapped = port_downs.get((device_id, port), 0) > row["stored_at"]
        if port not in open_ports(booked.device, booking.hints) or (has_flapped and wants.will_confirm):
            books.move(booking, Change.INTERRUPT)
        elif not wants.will_confirm:
            books.move(booking, Change.ACTIVATE)
        elif state is State.OFFERED:
            booked.gate.take_slot(holder.account, booking)
            books.set_deadline(("offer", booking), books.config.admission.offer_seconds)
    elif stored:
        if holder.pid is None:
            books.release_blocks(booking)
        booking.was_active = True
        broker.walks.leave_rdma(
            booking, Refusal(Reason.NO_DEVICE, "the device went while the daemon was away"), announce=False
        )
        return
    books.shortfalls.note(booking)
    books.changed.pop(booking, None)
