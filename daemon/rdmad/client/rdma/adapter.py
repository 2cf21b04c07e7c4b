"""One device as a process has it open, for all of its event loops, with the slabs registered on it."""

import dataclasses
import errno
import logging
import threading
from collections.abc import Callable
from concurrent.futures import Future
from functools import partial
from typing import Protocol

from rdmad.client.rdma.regions import Regions, region_bytes
from rdmad.client.threads import Worker
from rdmad.protocol.devices import Device
from rdmad.verbs.interface import NO_SIZE_LIMIT, Access, Context, ProtectionDomain, Region
from rdmad.verbs.profiles import profile_of
from rdmad.verbs.simulated.stalls import Stalls

log = logging.getLogger("rdmad")


class Closeable(Protocol):
    def close(self) -> None: ...


def close_quietly(*objects: Closeable | None) -> None:
    """After a fatal event every destroy may fail. Closing the device frees them all the same."""
    for each in objects:
        try:
            if each:
                each.close()
        except OSError as error:
            log.debug("destroying a %s failed: %s", type(each).__name__, error)


def _open(device: Device, stalls: Stalls) -> Context:
    if device.simulated:
        from rdmad.verbs.simulated.context import Context as SimulatedContext
        from rdmad.verbs.simulated.fabric import Fabric

        profile = profile_of(device.driver)
        profile = dataclasses.replace(
            profile,
            limits=profile.limits._replace(windows=device.windows, max_mr_bytes=device.max_mr_bytes or NO_SIZE_LIMIT),
            max_inline=device.max_inline,
            max_window_bytes=device.max_window_bytes or profile.max_window_bytes,
        )
        return SimulatedContext(profile, stalls, Fabric(device.cabling, device.ports))
    from rdmad.verbs import ibverbs  # Only now: a program on TCP needs no libibverbs.

    return ibverbs.Context(device.index or 0)


def present_device_indexes() -> set[int]:
    """Blocks."""
    from rdmad.verbs import ibverbs

    try:
        return ibverbs.device_indexes()
    except OSError:
        return set()


class Adapter:
    """Calls that can block run on threads of its own, so a stuck device stalls no other.

    The program's buffers have a thread to themselves, since pinning a large one takes seconds.
    """

    def __init__(self, device: Device) -> None:
        self.device = device
        self.profile = profile_of(device.driver)
        self.setups = Worker(f"rdmad-{device.name}")
        self.pinning = Worker(f"rdmad-{device.name}-pins")
        self.pinning_lock = threading.Lock()  # That thread's jobs hold it, so the device is not closed under them.
        self.stalls = Stalls()
        self.stalls.set(device.stall)
        self.is_closed = False
        self.max_window_bytes = device.max_window_bytes or self.profile.max_window_bytes
        # A bind that fails in the device takes its QP with it, so none as long is tried again.
        self.shortest_failed_bind_bytes = NO_SIZE_LIMIT
        self._context: Context | None = None
        self.shared_domain = Domain(self)
        self.private_domains: set[Domain] = set()
        self._slab_regions: dict[MappedSlab, Regions] = {}
        self._opening = threading.Lock()

    def close(self) -> Future[None]:
        """After the jobs that it has now."""
        self.stalls.set(None)  # Nobody would hear of the fault's end.
        closing = self.setups.submit(self._close)
        self.setups.stop()
        self.pinning.stop()
        return closing

    # The rest is for jobs.

    def context(self) -> Context:
        with self._opening:
            if self.is_closed:
                raise OSError(errno.ENODEV, "the device has been closed")
            self._context = self._context or _open(self.device, self.stalls)
            return self._context

    def regions_of(self, slab: "MappedSlab") -> Regions:
        if slab not in self._slab_regions:
            self._slab_regions[slab] = self.shared_domain.register(slab.memory, Access.LOCAL_WRITE)
            slab.adapters.add(self)
        return self._slab_regions[slab]

    def forget_slab(self, slab: "MappedSlab") -> None:
        self.shared_domain.deregister(self._slab_regions.pop(slab, None))

    def _close(self) -> None:
        with self.pinning_lock, self._opening:
            self.is_closed = True
            close_quietly(*self.private_domains, self.shared_domain, self._context)
        for slab in self._slab_regions:
            slab.adapters.discard(self)
        self._slab_regions.clear()
        self._context = None


class Domain:
    """A protection domain with its regions. Its methods are for the adapter's jobs.

    QPs that can bind memory windows share one, since a window's key works on one QP alone. A region's key works on
    every QP of its domain, so a QP that has to expose regions gets a private one.
    """

    def __init__(self, adapter: Adapter) -> None:
        self.adapter = adapter
        self.pd: ProtectionDomain | None = None  # None stands for the context's own.
        self.on_close: dict[object, Callable[[], object]] = {}  # Called on the event loop of a private domain's QP.
        self._regions: set[Region] = set()
        self._is_closed = False

    @property
    def is_private(self) -> bool:
        return self is not self.adapter.shared_domain

    def open_private(self) -> None:
        self.pd = self.adapter.context().create_domain()
        self.adapter.private_domains.add(self)

    def register(self, memory: memoryview, access: Access) -> Regions:
        context = self.adapter.context()
        if self._is_closed:
            raise OSError(errno.ENODEV, "the QP has been destroyed")
        regions = Regions(size_bytes := region_bytes(context.limits.max_mr_bytes))
        try:
            for start in range(0, len(memory), size_bytes):
                regions.all.append(region := context.register(memory[start : start + size_bytes], access, self.pd))
                self._regions.add(region)
        except BaseException:
            self.deregister(regions)
            raise
        return regions

    def deregister(self, regions: Regions | None) -> None:
        for region in self._regions.intersection(regions.all if regions else ()):
            self._regions.remove(region)
            close_quietly(region)

    def close(self) -> None:
        """For the holder of the adapter's pinning lock."""
        if not self._is_closed:
            self._is_closed = True
            close_quietly(*self._regions, self.pd)
            self._regions.clear()
            self.adapter.private_domains.discard(self)


class MappedSlab:
    """It stays registered while the daemon's books have it or a QP lies over it."""

    def __init__(self, memory: memoryview, first_user: object) -> None:
        self.memory = memory
        self.users = {first_user}
        self.adapters: set[Adapter] = set()

    def let_go(self, user: object) -> None:
        self.users.discard(user)
        if not self.users:
            for adapter in list(self.adapters):
                adapter.setups.submit(partial(adapter.forget_slab, self))
