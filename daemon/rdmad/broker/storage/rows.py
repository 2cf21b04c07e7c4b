"""A connection as it is stored: one JSON object. A field that is renamed or removed needs a migration."""

import functools
from collections.abc import Iterable
from ipaddress import ip_address
from typing import cast

from pydantic import TypeAdapter
from pydantic_core import to_json
from typing_extensions import TypedDict

from rdmad.broker.records import MAX_WANTS_SHARED, Booking, Step, Wants
from rdmad.broker.states import SHOWN_AS, State
from rdmad.policy.ladder import Rung
from rdmad.protocol.connections import MAX_ADDRESSES_CACHED, SLAB_BYTES
from rdmad.protocol.connections import State as ShownState
from rdmad.protocol.devices import GidType
from rdmad.protocol.reasons import Refusal


class StoredHolder(TypedDict):
    name: str
    pid: int | None
    uid: int | None
    started: int | None


class StoredPlacement(TypedDict):
    device_id: str
    port: int
    gid_index: int
    gid: str
    gid_type: GidType
    netdev: str | None
    gid_is_the_holders: bool  # It is of the holder's own network namespace.
    other_ports: int
    rung: Rung
    inline: int
    queue_bytes: int
    lowered_mtu: int | None


class StoredBlocks(TypedDict):
    slab: str
    first: int
    count: int
    registered_on: list[str]  # The devices' ids.


class Row(TypedDict):
    id: str
    stored_at: float  # On the monotonic clock, like the lease's end.
    holder: StoredHolder
    wants: dict[str, str | int | bool | None]
    peer: str | None
    lease_seconds: float | None
    lease_end: float | None
    state: ShownState
    on_tcp: bool
    was_active: bool
    placement: StoredPlacement | None
    blocks: list[StoredBlocks]
    blocks_rung: Rung | None
    keeps_blocks: bool
    steps: tuple[Step, ...]
    cause: Refusal | None


ROW = TypeAdapter(Row)

_address_text = functools.lru_cache(MAX_ADDRESSES_CACHED)(str)


@functools.lru_cache(MAX_WANTS_SHARED)
def _wants(fields: tuple[tuple[str, object], ...]) -> Wants:
    return Wants.model_validate(dict(fields))


def wants_in(row: Row) -> Wants:
    return _wants(tuple(row["wants"].items()))


def _plain(rung: Rung) -> Rung:
    """A plain tuple is written the same, and much faster."""
    return cast(Rung, rung[:])


def _placement(booking: Booking) -> StoredPlacement | None:
    if not ((placement := booking.placement) and (price := booking.holding.price)):
        return None
    return {
        "device_id": placement.booked.device.id,
        "port": placement.port,
        "gid_index": placement.gid.index,
        "gid": placement.gid.text,
        "gid_type": placement.gid.type,
        "netdev": placement.gid.netdev,
        "gid_is_the_holders": booking.hints.own_gids is not None,
        "other_ports": placement.other_ports,
        "rung": _plain(placement.rung),
        "inline": placement.inline,
        "queue_bytes": price.queue_bytes,
        "lowered_mtu": placement.known.mtu,
    }


def encode(booking: Booking, now: float, lease_end: float | None) -> bytes:
    holder, route = booking.holder, booking.hints.route
    row: Row = {
        "id": booking.id,
        "stored_at": now,
        "holder": {"name": holder.name, "pid": holder.pid, "uid": holder.uid, "started": holder.facts.started},
        "wants": booking.wants.as_fields,
        "peer": _address_text(route.peer) if route else None,
        "lease_seconds": booking.ttl_seconds if lease_end else None,
        "lease_end": lease_end,
        "state": SHOWN_AS[booking.state],
        "on_tcp": booking.state is State.ON_TCP,
        "was_active": booking.was_active,
        "placement": _placement(booking),
        "blocks": [
            {"slab": slab.id, "first": first, "count": count, "registered_on": list(slab.registered_on.values())}
            for slab, first, count in booking.holding.runs
        ],
        "blocks_rung": booking.blocks_rung and _plain(booking.blocks_rung),
        "keeps_blocks": booking.keeps_blocks,
        "steps": booking.steps,
        "cause": booking.cause,
    }
    return to_json(row)


def check_all(texts: Iterable[bytes]) -> None:
    """Raises ValueError unless every row can be restored. SQLite's own check sees no damage inside a value.

    The parsed rows are not kept: all at once they would take more memory than the books do.
    """
    taken: dict[tuple[str, int], int] = {}
    addresses: set[str] = set()
    for row in map(ROW.validate_json, texts):
        addresses.update((row["peer"] or "::", row["placement"]["gid"] if row["placement"] else "::"))
        block_size = wants_in(row).block_size
        for run in row["blocks"]:
            key, first, count = (run["slab"], block_size), run["first"], run["count"]
            if not 0 <= first < first + count <= SLAB_BYTES // block_size:
                raise ValueError("blocks lie outside their slab")
            blocks = (1 << count) - 1 << first
            if taken.get(key, 0) & blocks:
                raise ValueError("a block has two owners")
            taken[key] = taken.get(key, 0) | blocks
    for address in addresses:
        ip_address(address)
