"""The books as the models that both fronts answer with."""

import functools
import heapq
from typing import Annotated

from rdmad.broker.broker import Broker
from rdmad.broker.records import MAX_WANTS_SHARED, Booking, Placement, Wants
from rdmad.broker.states import SHOWN_AS, State
from rdmad.host.slabs import Reserve
from rdmad.policy.ladder import Rung
from rdmad.policy.partitions import pkey_index
from rdmad.policy.rights import Rights
from rdmad.protocol import usage
from rdmad.protocol.base import MAX_PAGE_ITEMS
from rdmad.protocol.connections import SLAB_BYTES, Grant
from rdmad.protocol.reasons import HALVING_REASONS

MAX_TEXTS_SHARED = 1024

# A Grant's fields, not checked again: building and writing out the model would take as long as the ladder does.
GrantFields = Annotated[dict[str, object], Grant]


@functools.lru_cache(MAX_WANTS_SHARED)
def _without_qp(wants: Wants) -> GrantFields:
    """A field that a grant has even on TCP is the request's own, where that has one of the same name."""
    return {
        name: None if field.is_required() or field.default is None else wants.as_fields.get(name, field.default)
        for name, field in Grant.model_fields.items()
    } | {"transport": "rdma"}


def _attempt(device_name: str, rung: Rung, refused: str | None) -> dict[str, object]:
    return {"device": device_name, "send_wr": rung.send_wr, "recv_wr": rung.recv_wr, "refused": refused}


def attempts(booking: Booking) -> list[dict[str, object]]:
    tried = [_attempt(step.device, step.rung, step.reason.value) for step in booking.steps] if booking.steps else []
    if placement := booking.placement:
        tried.append(_attempt(placement.booked.device.name, placement.rung, None))
    return tried


@functools.lru_cache(MAX_TEXTS_SHARED)
def _place_text(rung: Rung, simulated: bool, device_name: str, port: int) -> str:
    return f"{rung} on {'simulated ' * simulated}{device_name} port {port}"


def detail(booking: Booking) -> str:
    placement, wants, cause = booking.placement, booking.wants, booking.cause
    if not placement:
        if not cause:
            return "Waiting for a setup slot."
        floor = f" Half of that is below the floor of {wants.floor}." if cause.reason in HALVING_REASONS else ""
        return f"{'On TCP' if booking.on_tcp else 'Refused'} ({cause.reason}): {cause.detail}.{floor}"
    device = placement.booked.device
    text = _place_text(placement.rung, device.simulated, device.name, placement.port)
    if placement.rung != wants.rung:
        text += f", where {wants.rung} was asked"
    if placement.inline != wants.inline:
        text += f", with {placement.inline} inline bytes of the {wants.inline} asked"
    if booking.state is State.INTERRUPTED:
        text += "; the port went down"
    return f"{text}. Refused ({cause.reason}): {cause.detail}." if cause else f"{text}."


def grant(booking: Booking, state: str | None = None) -> GrantFields:
    wants, placement = booking.wants, booking.placement
    if placement and booking.state is State.REPORTED:
        return _reported(booking, placement)
    fields = _without_qp(wants).copy()
    fields["id"], fields["holder"], fields["state"] = booking.id, booking.holder.name, state or SHOWN_AS[booking.state]
    fields["detail"], fields["attempts"] = detail(booking), attempts(booking)
    extents: list[dict[str, object]] = []
    fields["extents"] = extents
    for slab, first, blocks in booking.holding.runs:
        extents.append({"slab": slab.id, "offset": first * slab.block_size, "blocks": blocks})
    if not placement and booking.on_tcp:
        fields["transport"], fields["reason"] = "tcp", booking.cause and booking.cause.reason.value
    if placement:
        device, gid = placement.booked.device, placement.gid
        port = device.ports[placement.port]
        fields["device"], fields["device_id"], fields["simulated"] = device.name, device.id, device.simulated
        fields["port"], fields["other_ports"] = placement.port, placement.other_ports
        fields["has_failed_peer"], mtu = placement.known.failures > 0, placement.known.mtu
        fields["mtu"] = min(mtu, port.mtu) if mtu and port.mtu else port.mtu
        fields["fabric"], fields["lid"] = port.fabric, 0 if port.link_layer == "ethernet" else port.lid
        fields["pkey_index"] = index = pkey_index(port, wants.pkey)
        fields["pkey"] = port.pkeys[index] if port.pkeys and index is not None else None
        fields["gid"], fields["gid_index"] = gid.text, gid.index
        fields["gid_stale"] = gid not in port.gids and booking.hints.own_gids is None
        fields["send_wr"], fields["recv_wr"] = placement.rung
        fields["inline"] = placement.inline
    return fields


def _reported(qp: Booking, made: Placement) -> GrantFields:
    """The program chooses the port and the addresses itself, so those are not known."""
    found, asked = made.booked.device, qp.wants
    text = f"{made.rung} on {'simulated ' * found.simulated}{found.name}, made by a program under `rdmactl run`."
    text += f" It is elastic, and the program sees {asked.rung}." * (made.rung != asked.rung)
    text += f" Its {asked.inline} inline bytes are copied." * (made.inline != asked.inline)
    refused = [_attempt(found.name, asked.rung, qp.cause.reason.value)] if qp.cause else []
    return _without_qp(asked) | {
        "id": qp.id,
        "holder": qp.holder.name,
        "state": "active",
        "simulated": found.simulated,
        "device": found.name,
        "device_id": found.id,
        **made.rung._asdict(),
        "inline": made.inline,
        "elastic": qp.is_elastic,
        "extents": [],
        "detail": text,
        "attempts": [*refused, _attempt(found.name, made.rung, None)],
    }


def pool(broker: Broker, reserve: Reserve, rights: Rights, holders: int = MAX_PAGE_ITEMS) -> usage.Pool:
    ledger = broker.books.ledger
    with_slabs = (
        each for each in broker.books.holders.values() if each.account.pool.slabs and rights.may_see(each.uid)
    )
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
