"""One device as a process has it open, for all of its event loops, with the slabs registered on it."""

import dataclasses
import errno
import logging
import threading
from concurrent.futures import Future
from functools import partial
from typing import Protocol

from rdmad.client.threads import Worker
from rdmad.protocol.devices import Device
from rdmad.verbs.interface import Access, Context, Region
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

        profile = profile_of(device.driver)
        limits = profile.limits._replace(windows=device.windows)
        return SimulatedContext(dataclasses.replace(profile, limits=limits, max_inline=device.max_inline), stalls)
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
        self._context: Context | None = None
        self._regions: set[Region] = set()
        self._slab_regions: dict[MappedSlab, Region] = {}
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

    def register(self, memory: memoryview, access: Access) -> Region:
        region = self.context().register(memory, access)
        self._regions.add(region)
        return region

    def deregister(self, region: Region | None) -> None:
        if region in self._regions:
            self._regions.remove(region)
            close_quietly(region)

    def region_of(self, slab: "MappedSlab") -> Region:
        if slab not in self._slab_regions:
            self._slab_regions[slab] = self.register(slab.memory, Access.LOCAL_WRITE)
            slab.adapters.add(self)
        return self._slab_regions[slab]

    def forget_slab(self, slab: "MappedSlab") -> None:
        self.deregister(self._slab_regions.pop(slab, None))

    def _close(self) -> None:
        with self.pinning_lock, self._opening:
            self.is_closed = True
            close_quietly(*self._regions, self._context)
            self._regions.clear()
        for slab in self._slab_regions:
            slab.adapters.discard(self)
        self._slab_regions.clear()
        self._context = None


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
