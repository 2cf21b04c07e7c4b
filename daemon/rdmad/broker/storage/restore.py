"""Puts a stored connection back into the books. It was granted once, so no budget is asked again."""

import functools
from dataclasses import replace
from ipaddress import IPv6Address, ip_address

from rdmad.broker import sizing
from rdmad.broker.broker import Broker
from rdmad.broker.records import Holder, Record, Seat, Step, Wants
from rdmad.broker.storage.rows import Row, StoredGid, StoredWants
from rdmad.devices.placement import Hints
from rdmad.host.database import PortDowns
from rdmad.policy.gids import Route
from rdmad.policy.ladder import Rung
from rdmad.policy.ledger import Holding
from rdmad.protocol.devices import Gid
from rdmad.protocol.reasons import Reason, Refusal

MAX_VALUES_SHARED = 1024


@functools.lru_cache(MAX_VALUES_SHARED)
def _wants(stored: StoredWants) -> Wants:
    return Wants(stored[0], Rung(*stored[1]), Rung(*stored[2]), *stored[3:])


@functools.lru_cache(MAX_VALUES_SHARED)
def _gid(stored: StoredGid) -> Gid:
    return Gid(index=stored[0], address=IPv6Address(stored[1]), type=stored[2], netdev=stored[3])


@functools.lru_cache(MAX_VALUES_SHARED)
def _hints(peer: str | None, numa_node: int | None) -> Hints:
    return Hints(Route(ip_address(peer)) if peer else None, numa_node)


def restore(broker: Broker, holder: Holder, serial: int, row: Row, port_downs: PortDowns) -> None:
    books = broker.books
    (
        connection_id,
        stored_at,
        _,
        stored_wants,
        peer,
        lease,
        state,
        stored_seat,
        runs,
        blocks_rung,
        steps,
        cause,
        flags,
    ) = row
    wants = _wants(stored_wants)
    hints = _hints(peer, holder.facts.numa_node)
    record = Record(
        serial, connection_id, holder, wants, hints, Holding(holder.account), lease[0] if lease else None, state
    )
    books.enter(record)
    record.is_stored, record.is_unclaimed = True, holder.pid is not None
    record.blocks_rung = Rung(*blocks_rung) if blocks_rung else None
    record.steps = tuple([Step(device, port, Rung(*rung), reason) for device, port, rung, reason in steps])
    record.cause = Refusal(*cause) if cause else None
    on_tcp, record.was_active, record.keeps_blocks = flags
    books.set_on_tcp(record, on_tcp)
    if lease:
        books.set_deadline(("lease", record), lease[1] - books.clock())
    for slab_id, first, count, device_ids in runs:
        devices = [books.posts[each].device.account for each in device_ids if each in books.posts]
        books.ledger.adopt_blocks(
            record.holding, slab_id, wants.block_size, first, count, devices, fetched=holder.pid is not None
        )
    post = books.posts.get(stored_seat[0]) if stored_seat else None
    if stored_seat and post and stored_seat[1] in post.device.ports:
        device_id, port, gid, other_ports, rung, inline, queue_bytes = stored_seat
        seat = Seat(post, port, _gid(gid), other_ports, wants.rung if rung == wants.rung else Rung(*rung), inline)
        price = sizing.quote_of(wants, seat).price
        price = price if price.queue_bytes >= queue_bytes else replace(price, queue_bytes=queue_bytes)
        books.ledger.add_qp(record.holding, post.device.account, price)
        books.seat(record, seat)
        has_flapped = port_downs.get((device_id, port), 0) > stored_at
        if port not in post.device.open_ports or (has_flapped and wants.will_confirm):
            record.state = "interrupted"
        elif not wants.will_confirm:
            record.state = "active"
        elif state == "offered":
            post.gate.in_flight.add(record)
            books.set_deadline(("offer", record), books.config.admission.offer_seconds)
    elif stored_seat:
        if holder.pid is None:
            books.release_blocks(record)
        record.was_active = True
        broker.walks.leave_rdma(
            record, Refusal(Reason.NO_DEVICE, "the device went while the daemon was away"), announce=False
        )
        return
    del books.changed[record]
