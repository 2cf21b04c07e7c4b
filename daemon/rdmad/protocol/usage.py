"""Who holds what: the daemon as a whole, holders and the pool."""

from typing import Literal

from pydantic import Field

from rdmad.protocol.base import Id, Input, Output, PageQuery
from rdmad.protocol.connections import HolderName

MAX_IDS_IN_ONE_CALL = 4096


class Budget(Output):
    used_bytes: int
    limit_bytes: int


class Status(Output):
    version: str
    simulated: bool
    ready: bool
    devices: int
    holders: int
    rdma_connections: int
    tcp_connections: int
    queue_memory: Budget
    pool: Budget
    fallbacks: dict[str, int] = Field(description="Since the daemon started, by reason.")


class Holder(Output):
    name: str
    kind: Literal["process", "http"]
    pid: int | None
    uid: int | None
    command: str | None
    connections: int
    queue_bytes: int
    used_bytes: int = Field(description="Pool blocks that its connections hold.")
    slabs: int
    registered_bytes: int = Field(description="Its own buffers, registered for remote memory.")
    locked_bytes: int = Field(description="What counts against its memlock limit, over all devices.")
    memlock_limit_bytes: int | None


class HolderQuery(PageQuery):
    holder: HolderName | None = None
    device: Id | None = Field(None, description="Holders with a connection on this device.")


class PoolUse(Output):
    holder: str
    used_bytes: int
    slabs: int


class Pool(Output):
    slab_bytes: int
    limit_bytes: int
    used_bytes: int = Field(description="Blocks that connections hold.")
    held_bytes: int = Field(description="Whole slabs that holders have, which is what the limit counts.")
    slabs: int
    registrations: int
    reserve_bytes: int = Field(description="Faulted in, and waiting for a holder.")
    reserve_huge_bytes: int = Field(description="The part of the reserve that is on huge pages.")
    reserve_target_bytes: int
    slabs_made: int
    registrations_made: int
    holders: list[PoolUse] = Field(description="The 1000 largest.")


class SlabDescriptor(Output):
    descriptor: int = Field(description="Its position among the descriptors sent with this reply.")
    size_bytes: int


class SlabIds(Input):
    slabs: list[Id] = Field(max_length=MAX_IDS_IN_ONE_CALL)


class ReleasedSlabs(Output):
    released: list[str]


class Pin(Input):
    """A registration of the holder's own memory, about to be made."""

    id: Id = Field(description="Chosen by the holder.")
    device_id: Id
    size_bytes: int = Field(strict=True, ge=1, le=1 << 50)
