"""What is known of a node at one moment. It is all that a check is given."""

import mmap
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from rdmad.config.settings import Doctor
from rdmad.diagnosis.counter_history import Counted
from rdmad.diagnosis.port_history import MAX_PORTS_OF_ADAPTER, PortHistory
from rdmad.protocol.devices import Device, Port
from rdmad.protocol.incidents import Incident
from rdmad.protocol.traces import Hardware
from rdmad.protocol.usage import CgroupLimit, Holder, QuotaUse, Status

LINKS_UP_SECONDS = 300


class PcieLink(NamedTuple):
    lanes: int
    gigatransfers: float


class Adapter(NamedTuple):
    """The hardware behind a device."""

    pci_path: list[str]  # The addresses of the bridges from the root port on, and last its own. Empty if it has none.
    board: str | None
    model: str | None  # Its PCI ids.
    link: PcieLink | None
    best_link: PcieLink | None
    best_link_of_slot: PcieLink | None
    pcie_errors: dict[str, int]  # Since the boot, by AER's kinds.


class BareFunction(NamedTuple):
    """A PCI function that can do RDMA, and has no RDMA device."""

    address: str
    model: str | None
    is_infiniband: bool


class Gpu(NamedTuple):
    vendor: str
    pci_path: list[str]
    has_peer_memory_module: bool
    exports_dma_buf: bool  # Through a kernel that can pass it to an adapter.


class DeviceFile(NamedTuple):
    path: str
    mode: int | None  # None if it is absent.
    can_open: bool  # By whoever has looked.
    has_provider: bool


class Verbs(NamedTuple):
    """What programs need in order to use the devices."""

    has_uverbs: bool
    files: dict[str, DeviceFile]  # By device.
    has_libibverbs: bool


class Host(NamedTuple):
    """What has been read from the host's files. Each field has its reader in monitor/host_readers.py."""

    adapters: Mapping[str, Adapter] = {}  # By device.
    gpus: Sequence[Gpu] = ()
    redirecting_bridges: list[str] | None = None  # None: only root can tell.
    adapters_without_device: Sequence[BareFunction] = ()
    has_data_direct: bool = False
    has_exclusive_namespaces: bool = False
    verbs: Verbs | None = None
    free_blocks_by_order: Sequence[int] = ()
    page_bytes: int = mmap.PAGESIZE
    booted_at: float | None = None
    # These concern jobs alone, so they are read only for somebody who asks.
    launcher_memlock_bytes: Mapping[str, int | None] = {}
    unit_memlock_bytes: Mapping[str, int | None] = {}
    cgroup_limits: Sequence[CgroupLimit] = ()


class Shell(NamedTuple):
    """What only the person who runs `doctor` can see: their own limits and rights, and the counters as they watch."""

    memlock_bytes: int | None
    verbs: Verbs | None
    counters: Mapping[str, Counted]


@dataclass(slots=True)
class Snapshot:
    now: float
    expected: Doctor
    devices: list[Device]
    host: Host = field(default_factory=Host)
    unread: Mapping[str, str] = field(default_factory=dict)  # Why a field of `host` is old or empty.
    status: Status | None = None  # None where there is no daemon.
    quotas: list[QuotaUse] = field(default_factory=list)  # All, even those that `status` does not show.
    storage_failure: str | None = None
    resting: list[str] = field(default_factory=list)
    past: PortHistory = field(default_factory=PortHistory)
    counters: Mapping[str, Counted] = field(default_factory=dict)  # By port or device.
    pauses: Mapping[str, Counted] = field(default_factory=dict)  # By port.
    stuck_devices: list[str] = field(default_factory=list)
    hardware: Hardware | None = None  # From rdmad-root.
    # These two are only those that whoever asks may see.
    holders: list[Holder] = field(default_factory=list)
    incidents: list[Incident] = field(default_factory=list)  # The recent ones.
    shell: Shell | None = None

    def ports(self) -> Iterator[tuple[str, Device, Port]]:
        """With their subjects. Those of a device that stands for a switch, or manages one, are left out."""
        for device in (each for each in self.devices if each.not_a_rail != "switch_management"):
            for port in device.ports if len(device.ports) <= MAX_PORTS_OF_ADAPTER else ():
                yield f"{device.name}/{port.number}", device, port

    def adapters(self) -> Iterator[tuple[Device, Adapter]]:
        """Virtual functions are left out, and those that manage NVSwitches."""
        for device in self.devices:
            is_wanted = not device.virtual_function and device.not_a_rail != "switch_management"
            if is_wanted and (adapter := self.host.adapters.get(device.name)):
                yield device, adapter

    @property
    def is_starting(self) -> bool:
        """Links may still be coming up."""
        return self.host.booted_at is not None and self.now < self.host.booted_at + LINKS_UP_SECONDS

    @property
    def has_expectations(self) -> bool:
        return bool(self.expected.port or self.expected.expect_ports is not None)
