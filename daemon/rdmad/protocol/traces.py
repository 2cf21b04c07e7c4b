"""What rdmad-root tells the daemon."""

from ipaddress import IPv6Address
from typing import Annotated

from pydantic import Field

from rdmad.protocol.base import Errno, Flag, Id, Input
from rdmad.protocol.devices import plain

MAX_TRACES_IN_ONE_REPORT = 64
MAX_HIERARCHIES = 16
MAX_PATH_CHARACTERS = 1024
MAX_BRIDGES = 1024
MAX_DRIVER_ERRORS = 64
MAX_CGROUP_ERRORS = 32
MAX_LINE_CHARACTERS = 200
OTHER_CALL = "driver_object"  # The name of any call that has none of its own.
EXIT = "exit"  # In the place of a call.

Number = Annotated[int, Field(strict=True, ge=0, lt=1 << 64)]
CgroupPath = Annotated[str, Field(max_length=MAX_PATH_CHARACTERS)]


class Queues(Input):
    """The sizes that a call asked for. A CQ's and an SRQ's entries are in `recv_wr`."""

    send_wr: Number = 0
    recv_wr: Number = 0
    sge: Number = 0
    inline: Number = 0
    is_rc: Flag = True


class Pinning(Input):
    """The last memory that a call tried to pin."""

    size_bytes: Number
    needed_bytes: Number = Field(description="In whole pages.")
    limit_bytes: Number | None = Field(None, description="Null: no limit binds it.")
    hard_limit_bytes: Number | None = None


class FullCgroup(Input):
    cgroup: CgroupPath
    resource: Id
    limit: Number
    used: Number


class FirmwareError(Input):
    """Of a DEVX command. The answer is null where the kernel did not pass it on."""

    opcode: Number
    status: Number | None = None
    syndrome: Number | None = None


class OwnLimits(Input):
    """A process's limits, as it has read them itself. 0 where there is none, or it could not tell."""

    max_files: Number = 0
    address_space_bytes: Number = 0
    mapped_bytes: Number = 0
    max_mappings: Number = 0
    mappings: Number = 0


class QpPath(Input):
    """Where a QP was connected to, or an address handle or rdma_cm was to lead."""

    port: Number | None = None
    gid_index: Number | None = Field(None, description="Null: it has no GRH.")
    peer_gid: IPv6Address | None = None
    peer_lid: Number = 0
    mtu: Number | None = None

    @property
    def peer(self) -> str | None:
        return address_text(self.peer_gid, self.peer_lid)


def address_text(gid: IPv6Address | None, lid: int) -> str | None:
    """The one way in which a port is named, at both ends, so that stories can be joined by it."""
    return str(plain(gid)) if gid else f"LID {lid}" if lid else None


class Retries(Input):
    """As ibv_modify_qp takes them."""

    timeout: Annotated[int, Field(strict=True, ge=0, le=31)]
    retry_cnt: Annotated[int, Field(strict=True, ge=0, le=7)] | None = None


_CALLER_FIELDS = (
    "time",
    "pid",
    "uid",
    "user",
    "command",
    "cgroup",
    "vouched_cgroups",
    "pod_name",
    "network_namespace",
    "call",
)


class Trace(Input):
    """What a process has done, as the kernel saw it then: opened a device, changed a QP, failed in a call, or ended."""

    time: float = Field(allow_inf_nan=False)
    pid: Number | None = None
    uid: Number
    user: Id | None = None
    command: Id | None = None
    cgroup: CgroupPath | None = None
    vouched_cgroups: list[CgroupPath] = Field([], max_length=MAX_HIERARCHIES, description="As far as root named them.")
    pod_name: str | None = Field(None, max_length=400)
    device: Id | None = None
    call: Id
    errno: Errno | None = None
    count: Number = 1
    pinned_bytes: Number = 0
    queues: Queues | None = None
    pinning: Pinning | None = None
    full_cgroup: FullCgroup | None = None
    firmware: FirmwareError | None = None
    own_limits: OwnLimits | None = None
    mapping_bytes: Number = Field(0, description="The least address space that the call needed.")
    network_namespace: Number | None = None
    path: QpPath | None = None
    retries: Retries | None = None
    stops_qp: Flag = Field(False, description="It has moved a QP to the error state itself.")
    status: Number | None = Field(None, description="Of a completion, or the reason of rdma_cm's rejection.")
    wait_status: Number | None = Field(None, description="Of a process that has ended.")

    @property
    def has_failed(self) -> bool:
        return bool(self.errno or self.status)

    def caller_only(self) -> "Trace":
        """Who has made the call, and when, with nothing of its arguments or its outcome."""
        return Trace(**{key: getattr(self, key) for key in _CALLER_FIELDS})


class DriverError(Input):
    """A line of the kernel's log."""

    time: float = Field(allow_inf_nan=False)
    address: Id = Field(description="Of the PCI function.")
    text: str = Field(max_length=MAX_LINE_CHARACTERS)
    is_fatal: Flag


class Hardware(Input):
    """What only root can read. Null: it could not."""

    redirecting_bridges: list[Id] | None = Field(None, max_length=MAX_BRIDGES, description="By their ACS settings.")
    driver_errors: list[DriverError] | None = Field(None, max_length=MAX_DRIVER_ERRORS)
    switch_managers: list[Id] = Field([], max_length=MAX_BRIDGES, description="The functions that manage NVSwitches.")


class Tracing(Input):
    is_on: Flag
    detail: str = Field(max_length=1000)
    gaps: list[str] = Field([], max_length=16, description="What it cannot see on this host.")
    loading: str = Field("", max_length=16, description="Another each time that the probes are set.")


class RootReport(Input):
    tracing: Tracing
    traces: list[Trace] = Field([], max_length=MAX_TRACES_IN_ONE_REPORT)
    lost: Number = Field(0, description="Records that found no room since the last report.")
    memlock_done: list[Number] = Field([], max_length=4096, description="The pids whose limit it has seen to.")
    hardware: Hardware | None = Field(None, description="Null: as before.")
    cgroup_errors: dict[str, str] = Field({}, max_length=MAX_CGROUP_ERRORS, description="Why rdma.max is not set.")
