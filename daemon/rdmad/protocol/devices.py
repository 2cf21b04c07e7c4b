"""Devices and their ports, and the faults that a simulated one takes."""

import errno as errnos
import functools
from ipaddress import IPv4Address, IPv6Address
from typing import Annotated, Literal

from pydantic import Field, IPvAnyAddress

from rdmad.protocol.base import ByName, Errno, Id, Input, Output, PageQuery
from rdmad.protocol.connections import Stage
from rdmad.protocol.fabrics import ETHERNET
from rdmad.protocol.mads import Lid, ManagementClass

# The kernel counts further, as for a switch's representors, but libibverbs names a port in one byte.
MAX_PORT_NUMBER = 255

GidType = Literal["ib", "roce_v1", "roce_v2"]
NotARail = Literal["switch_management", "front_end"]
ProfileName = Literal["mlx5", "mlx4", "irdma", "bnxt_re", "mana", "efa", "rxe", "pvrdma", "rdmavt"]
DeviceName = Annotated[str, Field(pattern=r"^[A-Za-z0-9_][A-Za-z0-9_.-]{0,62}$")]


def plain(address: IPv4Address | IPv6Address) -> IPv4Address | IPv6Address:
    """An IPv4-mapped address as the IPv4 address that it stands for."""
    return (address.ipv4_mapped or address) if isinstance(address, IPv6Address) else address


class Gid(Output):
    index: int
    address: IPv6Address
    type: GidType
    netdev: str | None = None

    @functools.cached_property
    def text(self) -> str:
        return self.address.compressed

    @functools.cached_property
    def subnet(self) -> str:
        return f"infiniband:{self.address.exploded[:19]}"

    @functools.cached_property
    def plain_address(self) -> IPv4Address | IPv6Address:
        return plain(self.address)

    @functools.cached_property
    def is_link_local(self) -> bool:
        return self.plain_address.is_link_local


class Port(Output):
    number: int
    state: str = Field(description="active, down, init, armed, active_defer, nop or unknown.")
    link_layer: str = Field(description="infiniband, ethernet or unknown.")
    rate_gbps: float | None = None
    lid: int = 0
    mtu: int | None = None
    netdevs: list[str] = []
    gids: list[Gid] = []
    pkeys: list[int] = Field([], description="On InfiniBand: the partition table, where 0 is an empty slot.")
    physical_state: int | None = Field(None, description="2 is polling, 3 disabled, and 5 link up.")
    sm_lid: int = Field(0, description="That of the subnet manager, once one has found the port.")
    gid_slots: int | None = Field(None, description="The size of the GID table. 0 if sysfs shows none.")
    lent: bool = Field(False, description="Its interface is in another network namespace, such as a pod's.")

    @property
    def works(self) -> bool:
        return self.state == "active" and (bool(self.gids) or self.gid_slots == 0 or self.lent)

    @property
    def fabric(self) -> str:
        is_ethernet = self.link_layer == "ethernet" or not self.gids
        return ETHERNET if is_ethernet else self.gids[0].subnet


class Cabling(Output):
    """Where a simulated device is plugged in."""

    switch: str = Field(description="It reaches only ports on the same.")
    path_mtu: int = Field(description="Longer packets are lost.")
    needs_grh: bool


class Stall(Output):
    """How a simulated device holds up its holders' calls."""

    seconds: float | None = Field(description="For each call. Null: until the device is restored.")
    stage: str | None = Field(description="The one call that is held up. Null: all that can block.")


class Device(Output):
    name: str
    id: str = Field(description="Stays the same across a rename, and changes when the device is added anew.")
    index: int | None = Field(description="The kernel's number for the device.")
    guid: str
    driver: str
    simulated: bool
    illustrative: list[str] = Field(description="Figures of a simulated device that have no source.")
    numa_node: int | None
    virtual_function: bool = Field(False, description="Of an adapter in this host.")
    not_a_rail: NotARail | None = Field(
        None, description="It manages NVSwitches, or is a front end that Azure may take."
    )
    firmware: str | None = None
    usable: bool
    unusable_because: str | None
    max_qp: int
    max_mr: int
    qps: int = Field(description="In use by everybody, with or without a grant.")
    mrs: int = Field(description="In use by everybody, with or without a grant.")
    max_send_wr: int
    max_recv_wr: int
    max_inline: int
    windows: bool = Field(description="It has type-2 memory windows.")
    max_mr_bytes: int | None = Field(None, description="The largest region, if there is a limit.")
    max_window_bytes: int | None = Field(None, description="The largest window, likewise.")
    connections: int
    setups_in_flight: int
    setups_waiting: int
    queue_bytes: int
    registrations: int
    ports: list[Port]
    stall: Stall | None = None
    cabling: Cabling | None = None


class DeviceQuery(PageQuery):
    state: Id | None = Field(None, description="Devices with a port in this state.")
    device: Id | None = None


def as_gid(address: IPv4Address | IPv6Address) -> IPv6Address:
    return address if isinstance(address, IPv6Address) else IPv6Address(f"::ffff:{address}")


class SimulatedGid(Input):
    """One slot in the GID table of a simulated port."""

    index: int = Field(strict=True, ge=0, le=255)
    address: IPvAnyAddress
    type: GidType = "roce_v2"
    netdev: DeviceName | None = None

    def entry(self) -> Gid:
        return Gid(index=self.index, address=as_gid(self.address), type=self.type, netdev=self.netdev)


FaultKind = Literal[
    "fail_create",
    "fragment",
    "port_down",
    "port_up",
    "remove",
    "restore",
    "rename",
    "set_gids",
    "mad_flood",
    "hang",
    "slow",
    "refuse",
]
RefusalCause = Literal[
    "memlock",
    "cgroup_limit",
    "unknown",
    "gid_unusable",
    "no_route",
    "not_registrable",
    "peer_unreachable",
    "peer_not_ready",
    "remote_access",
    "mtu_mismatch",
    "port_down",
]
SIMULATED_JOB = "/system.slice/slurmstepd.scope/job_106/step_0"
STAGES_THAT_BLOCK = ("open", "register", "create_cq", "create_qp", "modify_qp", "destroy")
FIELDS_NEEDED = {
    "fragment": ("max_order",),
    "rename": ("new_name",),
    "set_gids": ("gids",),
    "mad_flood": ("mgmt_class",),
}


class Fault(ByName):
    """A fault for a simulated device."""

    kind: FaultKind
    errno: Errno = Field(errnos.ENOMEM, description="fail_create: the error.", json_schema_extra={"default": "ENOMEM"})
    count: int = Field(1, strict=True, ge=0, le=1 << 31, description="fail_create, mad_flood, refuse: how many.")
    stage: Stage = Field(
        "create_qp",
        description="fail_create: the call that fails. hang, slow: if given, the only call that is held up.",
    )
    seconds: float = Field(1, strict=True, gt=0, le=3600, description="slow: how long each call takes.")
    id: Id | None = Field(None, description="A `fault_injected` event with this id follows all that the fault causes.")
    max_order: int | None = Field(None, strict=True, ge=0, le=20, description="fragment: the largest free order.")
    port: int | None = Field(
        None, strict=True, ge=1, le=MAX_PORT_NUMBER, description="port_*, set_gids. Default: every port."
    )
    new_name: DeviceName | None = Field(None, description="rename: the new name.")
    gids: list[SimulatedGid] | None = Field(None, max_length=256, description="set_gids: the whole new table.")
    mgmt_class: ManagementClass | None = Field(None, description="mad_flood: the class of the Traps.")
    cause: RefusalCause = Field("memlock", description="refuse: what the made-up program dies of.")
    cgroup: str = Field(SIMULATED_JOB, pattern=r"^/", max_length=1024, description="refuse: where it runs.")
    source_lid: Lid = Field(1, description="mad_flood: who sends them.")
