"""A real device. The daemon opens it only for a moment at a time, so it never holds up a removal."""

import asyncio
from collections.abc import Callable
from concurrent.futures import Executor
from contextlib import closing
from pathlib import Path
from typing import NamedTuple

from rdmad.devices.device import Device
from rdmad.devices.probe import Probed, make_smallest_qp, probe
from rdmad.host import sysfs
from rdmad.host.rdma_netlink import Link
from rdmad.policy.ledger import Price
from rdmad.protocol.devices import MAX_PORT_NUMBER, Port
from rdmad.verbs.interface import Caps, Context, Limits
from rdmad.verbs.profiles import profile_of

Opener = Callable[[int], Context]


def open_with_libibverbs(kernel_index: int) -> Context:
    from rdmad.verbs import ibverbs  # A host without devices never pays for parsing the declarations.

    return ibverbs.Context(kernel_index)


def _with_mtu(port: Port, context: Context) -> Port:
    return port if port.number > MAX_PORT_NUMBER else port.model_copy(update={"mtu": context.active_mtu(port.number)})


class Reading(NamedTuple):
    """What a worker thread found. The loop applies it."""

    ports: list[Port]
    netdev_mtus: tuple[int | None, ...]
    limits: Limits | None = None
    probed: Probed | None = None
    failure: str | None = None


class RealDevice(Device):
    def __init__(
        self, root: Path, name: str, identity: sysfs.Identity, link: Link | None, opener: Opener, threads: Executor
    ) -> None:
        """Without a `link`, the device is only a folder of a captured tree."""
        driver = (link and link.driver) or identity.driver
        device_id = f"{identity.guid.replace(':', '')}-{link.kernel_index}" if link else f"captured-{name}"
        super().__init__(device_id, name, identity.guid, driver, profile_of(driver))
        self.kernel_index = link.kernel_index if link else None
        self.numa_node, self.virtual_function = identity.numa_node, identity.virtual_function
        self.pci_address = identity.pci_address
        self.netdev_mtus: tuple[int | None, ...] = ()
        self.netdev_indexes: frozenset[int] = frozenset()
        self._root = root
        self._opener = opener
        self._threads = threads
        self.never_usable_because: str | None = None
        if not link:
            self.never_usable_because = "it is in a captured sysfs tree, and is only monitored"
        elif not self.profile.reliable_connected:
            self.never_usable_because = f"{driver} has no reliable connected (RC) queue pairs"
        elif link.protocol not in ("ib", "roce", "opa"):
            protocol = "iWARP" if link.protocol == "iw" else link.protocol
            self.never_usable_because = f"only InfiniBand and RoCE are brokered, and this is {protocol}"
        self.unusable_because = self.never_usable_because or self.unusable_because

    def note_identity(self, identity: sysfs.Identity) -> None:
        """A front end is paired only after it has come, and unpaired before it goes."""
        self.firmware, self.not_a_rail = identity.firmware, identity.not_a_rail or self.not_a_rail

    @property
    def folder(self) -> Path:
        return sysfs.device_folder(self._root, self.name)

    def has_same_port_states(self) -> bool:
        """Blocks."""
        return sysfs.read_port_states(self.folder) == {number: port.state for number, port in self.ports.copy().items()}

    def look(self, *, thoroughly: bool, wants_probe: bool) -> Reading | None:
        """Blocks. None if a quick look shows nothing new."""
        if not thoroughly and self.has_same_port_states():
            return None
        known = self.ports.copy()
        ports = sysfs.read_ports(self.folder)
        self.netdev_indexes = sysfs.read_netdev_indexes(self._root, self.folder, ports)
        mtus = tuple(sysfs.read_netdev_mtu(self._root, netdev) for port in ports for netdev in port.netdevs)
        if self.kernel_index is None:
            return Reading(ports, mtus)
        unchanged = mtus == self.netdev_mtus and ports == [
            port.model_copy(update={"mtu": None}) for port in known.values()
        ]
        if unchanged and not wants_probe and all(port.mtu or port.number > MAX_PORT_NUMBER for port in known.values()):
            return None
        limits = None
        try:
            with closing(self._opener(self.kernel_index)) as context:
                limits = context.limits
                ports = [_with_mtu(port, context) for port in ports]
                return Reading(ports, mtus, limits, probe(context, self.profile) if wants_probe else None)
        except OSError as error:
            return Reading(ports, mtus, limits, failure=f"it could not be {'probed' if limits else 'opened'}: {error}")

    def rehearse(self, caps: Caps, price: Price, contiguous_bytes: int) -> None:
        """Only the holder's own calls can tell: their limits and their cgroup are the holder's."""

    def check_health(self, on_result: Callable[[bool], None]) -> None:
        def works(kernel_index: int) -> bool:
            try:
                with closing(self._opener(kernel_index)) as context:
                    make_smallest_qp(context)
            except OSError:
                return False
            return True

        if self.kernel_index is not None:
            result = asyncio.wrap_future(self._threads.submit(works, self.kernel_index))
            result.add_done_callback(lambda done: None if done.cancelled() else on_result(done.result()))
