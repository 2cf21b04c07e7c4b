"""The books as the models that both fronts answer with."""

import bisect
import heapq
from collections.abc import Callable, Iterable
from importlib.metadata import version
from typing import Protocol, TypeVar

from rdmad.broker.broker import Broker
from rdmad.broker.records import Post, Record
from rdmad.host.slabs import Reserve
from rdmad.policy.ladder import Rung
from rdmad.protocol import devices, usage
from rdmad.protocol.base import MAX_PAGE_ITEMS, PageQuery
from rdmad.protocol.connections import SLAB_BYTES, Attempt, Grant
from rdmad.protocol.reasons import HALVING_REASONS

VERSION = version("rdmad")


class Numbered(Protocol):
    @property
    def serial(self) -> int: ...


RowT = TypeVar("RowT", bound=Numbered)


def page(rows: Iterable[RowT], query: PageQuery, view: Callable[[RowT], object]) -> dict[str, object]:
    """The rows are in the order of their serials, so a cursor stays good while rows come and go."""
    after = int(query.cursor or 0)
    matching = list(rows)
    start = bisect.bisect_right(matching, after, key=lambda row: row.serial)
    shown = matching[start : start + query.limit]
    more = start + query.limit < len(matching)
    return {
        "items": [view(row) for row in shown],
        "total": len(matching),
        "next": str(shown[-1].serial) if more else None,
    }


def attempts(record: Record) -> list[Attempt]:
    rungs: list[tuple[str, Rung, str | None]] = [(step.device, step.rung, step.reason) for step in record.steps]
    if record.seat:
        rungs.append((record.seat.post.device.name, record.seat.rung, None))
    return [Attempt(device=name, send_wr=rung.send_wr, recv_wr=rung.recv_wr, refused=why) for name, rung, why in rungs]


def detail(record: Record) -> str:
    seat, wants, cause = record.seat, record.wants, record.cause
    if not seat:
        if not cause:
            return "Waiting for a setup slot."
        floor = f" Half of that is below the floor of {wants.floor}." if cause.reason in HALVING_REASONS else ""
        return f"{'On TCP' if record.on_tcp else 'Refused'} ({cause.reason}): {cause.detail}.{floor}"
    device = seat.post.device
    text = f"{seat.rung} on {'simulated ' if device.simulated else ''}{device.name} port {seat.port}"
    if seat.rung != wants.rung:
        text += f", where {wants.rung} was asked"
    if seat.inline != wants.inline:
        text += f", with {seat.inline} inline bytes of the {wants.inline} asked"
    if record.state == "interrupted":
        text += "; the port went down"
    return f"{text}. Refused ({cause.reason}): {cause.detail}." if cause else f"{text}."


def grant(record: Record) -> Grant:
    wants = record.wants
    fields: dict[str, object] = {
        "id": record.id,
        "holder": record.holder.name,
        "state": record.state,
        "transport": "tcp" if record.on_tcp else "rdma",
        "traffic_class": wants.traffic_class,
        "service_level": wants.service_level,
        "pooled": wants.pooled,
        "block_size": wants.block_size,
        "extents": [
            {"slab": slab.id, "offset": first * wants.block_size, "blocks": blocks}
            for slab, first, blocks in record.holding.runs
        ],
        "reason": record.cause.reason if record.on_tcp and record.cause else None,
        "detail": detail(record),
        "attempts": attempts(record),
    }
    if seat := record.seat:
        device = seat.post.device
        port = device.ports[seat.port]
        fields.update(
            simulated=device.simulated,
            device=device.name,
            device_id=device.id,
            port=seat.port,
            other_ports=seat.other_ports,
            lid=port.lid,
            gid=seat.gid.text,
            gid_index=seat.gid.index,
            gid_stale=seat.gid not in port.gids,
            mtu=port.mtu,
            send_wr=seat.rung.send_wr,
            recv_wr=seat.rung.recv_wr,
            inline=seat.inline,
        )
    return Grant.model_validate(fields)


def device(broker: Broker, post: Post) -> devices.Device:
    found = post.device
    why = broker.devices.why_unusable(found) or ("it keeps failing, and is being rested" if post.rests else None)
    return devices.Device(
        name=found.name,
        id=found.id,
        index=found.kernel_index,
        guid=found.guid,
        driver=found.driver,
        simulated=found.simulated,
        illustrative=list(found.profile.illustrative) if found.simulated else [],
        numa_node=found.numa_node,
        usable=why is None,
        unusable_because=why,
        max_qp=found.limits.max_qp,
        max_mr=found.limits.max_mr,
        qps=found.account.qps + found.account.unmanaged_qps,
        mrs=found.account.mrs + found.account.unmanaged_mrs,
        max_send_wr=found.probed.max_send_wr,
        max_recv_wr=found.probed.max_recv_wr,
        max_inline=found.probed.max_inline,
        windows=found.limits.windows,
        connections=len(post.records),
        setups_in_flight=len(post.gate.in_flight),
        setups_waiting=post.gate.waiting,
        queue_bytes=found.account.queue_bytes,
        registrations=found.account.mrs,
        ports=list(found.ports.values()),
    )


def pool(broker: Broker, reserve: Reserve, holders: int = MAX_PAGE_ITEMS) -> usage.Pool:
    ledger = broker.books.ledger
    with_slabs = (each for each in broker.books.holders.values() if each.account.pool.slabs)
    largest = heapq.nlargest(holders, with_slabs, key=lambda each: each.account.pool.used_bytes)
    return usage.Pool(
        slab_bytes=SLAB_BYTES,
        limit_bytes=ledger.slabs.limit_bytes,
        used_bytes=ledger.block_bytes,
        held_bytes=ledger.slabs.used_bytes,
        slabs=ledger.slabs.used_bytes // SLAB_BYTES,
        registrations=ledger.registrations,
        reserve_bytes=len(reserve.slabs) * SLAB_BYTES,
        reserve_huge_bytes=sum(slab.huge for slab in reserve.slabs) * SLAB_BYTES,
        reserve_target_bytes=reserve.target_slabs * SLAB_BYTES,
        slabs_made=ledger.slabs_made,
        registrations_made=ledger.registrations_made,
        holders=[
            usage.PoolUse(holder=each.name, used_bytes=each.account.pool.used_bytes, slabs=len(each.account.pool.slabs))
            for each in largest
        ],
    )
