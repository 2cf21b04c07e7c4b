"""Who holds what: the daemon as a whole, holders and the pool."""

from typing import Annotated, Literal

from pydantic import Field

from rdmad.protocol.base import Errno, Flag, Id, Input, Output, PageQuery
from rdmad.protocol.connections import HolderName, Transport

MAX_IDS_IN_ONE_CALL = 1024
# Holders are ranked by the first of these fields in which they differ.
HOLDER_RANK = ("pinned_bytes", "granted_bytes", "connections", "qps", "cqs", "mrs")

ShortfallKind = Literal["interrupted", "tcp", "shrunken", "elastic"]  # The worst first.
Shown = Literal["all", "own", "node"]
PinBytes = Annotated[int, Field(strict=True, ge=1, le=1 << 50)]


class Budget(Output):
    used_bytes: int
    limit_bytes: int
    fullest_ratio: float = Field(0, description="The part in use of the whole or of a user's share, whichever is more.")


class SearchQuery(PageQuery):
    search: Id | None = Field(None, description="Only those with this text in a name, command, user or job.")
    order: Literal["oldest", "rank"] = Field(
        "oldest", description="`rank` gives the `limit` that matter most, and has no further page."
    )


class Fallback(Output):
    time: float = Field(description="In seconds since 1970.")
    holder: str
    command: str | None = None
    user: str | None = None
    job: str | None = None
    device: str | None
    reason: str
    detail: str
    meaning: str = Field("", description="The reason, in an operator's words.")
    fix: str = ""


class Shortfall(Output):
    """One holder's connections that have less than they asked for, in the same way and for the same reason."""

    kind: ShortfallKind
    holder: str
    command: str | None
    user: str | None
    job: str | None
    device: str | None
    connections: int
    since: float = Field(description="In seconds since 1970. It is no earlier than the daemon's start.")
    reason: str | None
    detail: str = Field(description="That of the first of them.")
    meaning: str = Field(description="The reason, in an operator's words.")
    fix: str


class QuotaUse(Output):
    subject: str
    connections: int
    max_connections: int | None
    used_bytes: int
    limit_bytes: int | None
    error: str | None = Field(description="Why rdma.max could not be written.")
    job: str | None = Field(None, description="Where each job has its own: the one whose use is shown, the largest.")
    memlock_bytes: int | None = None
    hca_handle: int | None = None
    hca_object: int | None = None
    warnings: list[str] = Field([], description="Why it may not do what was meant.")


class NarrowPath(Output):
    """A path on which holders had to lower the MTU."""

    device: str
    port: int
    peer: str
    mtu: int
    uid: int | None = Field(description="Whose process found it.")


class Status(Output):
    version: str
    hostname: str
    started: float = Field(0, description="When the daemon started, in seconds since 1970.")
    monitor_only: bool
    simulated: bool
    ready: bool
    devices: int
    holders: int
    rdma_connections: int = Field(description="Those that have a place on a device, even if its port is down.")
    tcp_connections: int
    spare_qps: int = Field(0, description="QPs that processes keep ready. The budgets count them.")
    working_rdma_connections: int = Field(0, description="Those on RDMA that are not interrupted.")
    shortfalls: dict[str, int] = Field({}, description="Connections that have less than they asked for, by kind.")
    queue_memory: Budget
    pool: Budget
    fallbacks: dict[str, int] = Field(description="Since the daemon started, by reason.")
    pins_refused: dict[str, int] = Field({}, description="Registrations of programs' own buffers, likewise.")
    recent_fallbacks: list[Fallback] = Field(description="Newest first.")
    quotas: list[QuotaUse]
    tracing: Literal["on", "off"] = "off"
    tracing_detail: str = ""
    tracing_gaps: list[str] = Field([], description="What tracing cannot see on this host.")
    live_jobs: int = 0
    refusals: dict[str, int] = Field(
        {}, description="Calls that the kernel refused since the daemon started, by cause."
    )
    sees_all_processes: bool = Field(True, description="False in a PID namespace of its own.")
    history_error: str | None = Field(None, description="Why jobs and incidents are not being stored.")
    narrow_paths: list[NarrowPath] = []
    shown: Shown = Field("all", description="Whose jobs this caller is shown: everybody's, their own, or nobody's.")


class CgroupLimit(Output):
    cgroup: str
    device: str
    resource: str
    used: int
    limit: int


class HolderOnDevice(Output):
    device: str
    contexts: int
    pds: int
    qps: int
    cqs: int
    mrs: int
    mr_bytes: int
    cgroup_current: dict[str, int] = Field(
        description="rdma.current of its whole cgroup, or of the limited one above. It counts DEVX objects too."
    )
    cgroup_max: dict[str, int] = Field(description="Of the limits over it, the one with least room for each resource.")
    cgroup_limits: list[CgroupLimit] = Field([], description="Those limits, each with the cgroup that has it.")


class Peaks(Output):
    connections: int
    locked_bytes: int
    qps: int
    cqs: int
    mrs: int
    mr_bytes: int
    pinned_bytes: int


class Holder(Output):
    """`qps`, `cqs`, `mrs` and `mr_bytes` are the kernel's counts: lower bounds that include what was granted."""

    name: str
    kind: Literal["process", "http", "kernel"]
    state: Literal["live", "exited"]
    exited_at: float | None = Field(description="In seconds since 1970.")
    managed: bool = Field(description="It uses rdmad.")
    pid: int | None
    uid: int | None
    user: str | None
    command: str | None
    cgroup: str | None
    job: str | None = None
    job_cgroup: str | None = Field(None, description="The part of its cgroup's path that names the job.")
    unit: str | None
    slurm_job: str | None
    pod: str | None
    connections: int
    queue_bytes: int
    used_bytes: int = Field(description="Pool blocks that its connections hold.")
    slabs: int
    registered_bytes: int = Field(description="Its own buffers, registered for remote memory.")
    pins_refused: int = Field(0, description="Those that were refused, so that their data went without one-sided RDMA.")
    last_pin_refusal: str | None = Field(None, description="Why the latest was.")
    locked_bytes: int = Field(description="What counts against its memlock limit, over all devices.")
    granted_bytes: int = Field(
        0, description="Its queues, its slabs and its own registered buffers, as quotas count them."
    )
    memlock_limit_bytes: int | None
    memlock_exempt: bool = Field(description="It has CAP_IPC_LOCK, so the limit does not bind it.")
    pinned_bytes: int = Field(description="All that the kernel has pinned for it.")
    qps: int
    cqs: int
    mrs: int
    mr_bytes: int
    devices: list[HolderOnDevice]
    peak: Peaks


class HolderQuery(SearchQuery):
    state: Literal["live", "exited"] = "live"
    transport: Transport | None = Field(None, description="Holders with a connection over this.")
    holder: HolderName | None = None
    device: Id | None = Field(None, description="Holders with something on this device.")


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


class ReleasedSlabs(Output):
    released: list[str]


class Pin(Input):
    """A registration of the holder's own memory, about to be made."""

    id: Id = Field(description="Chosen by the holder.")
    device_id: Id
    size_bytes: PinBytes


class PinFailure(Input):
    """A registration that the books allowed has failed."""

    errno: Errno
    size_bytes: PinBytes


class Cause(Output):
    reason: str
    detail: str


class Attachment(Input):
    client: str = Field(pattern=r"^[0-9a-z]{1,32}$", description="Chosen by the client, and unique in its process.")


class Lifeline(Output):
    descriptor: int = Field(description="Its position among the descriptors sent with this reply.")


class Reattachment(Input):
    """What a holder still has. With more than fits, it makes several calls."""

    connections: list[Id] = Field([], max_length=MAX_IDS_IN_ONE_CALL)
    slabs: list[Id] = Field([], max_length=MAX_IDS_IN_ONE_CALL, description="Those that it has mapped.")
    pins: list[Pin] = Field([], max_length=MAX_IDS_IN_ONE_CALL)
    last: Flag = Field(
        True, description="Free this client's connections from before the restart that it has not listed."
    )
