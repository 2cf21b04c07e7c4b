"""What a process has open under one daemon, for all of its event loops: devices, and slabs registered on them."""

import contextlib
import dataclasses
import errno
import logging
import os
import threading
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from typing import Protocol, TypeVar

from rdmad.protocol.devices import Device
from rdmad.protocol.wakeup import Wakeup
from rdmad.verbs.interface import Access, Context, Region
from rdmad.verbs.profiles import profile_of

ResultT = TypeVar("ResultT")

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


def _wake_from_thread(wakeup: Wakeup, done: object) -> None:
    with contextlib.suppress(RuntimeError):  # The loop has closed.
        wakeup.get_loop().call_soon_threadsafe(wakeup.wake_now)


def _open(device: Device) -> Context:
    if device.simulated:
        from rdmad.verbs.simulated.context import Context as SimulatedContext

        profile = profile_of(device.driver)
        limits = profile.limits._replace(windows=device.windows)
        return SimulatedContext(dataclasses.replace(profile, limits=limits, max_inline=device.max_inline))
    from rdmad.verbs import ibverbs  # Only now: a program on TCP needs no libibverbs.

    return ibverbs.Context(device.index or 0)


class Adapter:
    """One device. Calls that can block run on its own thread, in order, so a stuck device stalls no other."""

    def __init__(self, device: Device) -> None:
        self.device = device
        self.profile = profile_of(device.driver)
        self.users: set[object] = set()
        self.pins: dict[str, int] = {}  # The size of each registration of the program's own memory, by its id.
        self.is_closed = False
        self._context: Context | None = None
        self._regions: set[Region] = set()
        self._slab_regions: dict[Slab, Region] = {}
        self._thread = None if device.simulated else ThreadPoolExecutor(1, f"rdmad-{device.name}")
        self._lock = threading.RLock()

    def submit(self, job: Callable[[], ResultT]) -> Future[ResultT]:
        if self._thread:
            return self._thread.submit(job)
        done: Future[ResultT] = Future()
        with self._lock:
            try:
                done.set_result(job())
            except Exception as error:
                done.set_exception(error)
        return done

    async def run(self, job: Callable[[], ResultT]) -> ResultT:
        """The job runs even if the caller is cancelled, and a job submitted later runs after it."""
        done = self.submit(job)
        if not done.done():
            wakeup = Wakeup()
            done.add_done_callback(partial(_wake_from_thread, wakeup))
            await wakeup
        return done.result()

    # The rest is for jobs.

    def context(self) -> Context:
        if self.is_closed:
            raise OSError(errno.ENODEV, "the device has been closed")
        self._context = self._context or _open(self.device)
        return self._context

    def register(self, memory: memoryview, access: Access) -> Region:
        region = self.context().register(memory, access)
        self._regions.add(region)
        return region

    def deregister(self, region: Region | None) -> None:
        if region in self._regions:
            self._regions.remove(region)
            close_quietly(region)

    def region_of(self, slab: "Slab") -> Region:
        if slab not in self._slab_regions:
            self._slab_regions[slab] = self.register(slab.memory, Access.LOCAL_WRITE)
            slab.adapters.add(self)
        return self._slab_regions[slab]

    def forget_slab(self, slab: "Slab") -> None:
        self.deregister(self._slab_regions.pop(slab, None))

    def close(self) -> None:
        self.is_closed = True
        close_quietly(*self._regions, self._context)
        for slab in self._slab_regions:
            slab.adapters.discard(self)
        self._regions.clear()
        self._slab_regions.clear()
        self._context = None


class Slab:
    """It stays registered while the daemon's books have it or a QP lies over it."""

    def __init__(self, memory: memoryview, first_user: object) -> None:
        self.memory = memory
        self.users = {first_user}
        self.adapters: set[Adapter] = set()

    def let_go(self, user: object) -> None:
        self.users.discard(user)
        if not self.users:
            for adapter in list(self.adapters):
                adapter.submit(partial(adapter.forget_slab, self))


class Holdings:
    def __init__(self) -> None:
        self.slabs: dict[str, Slab] = {}
        self.adapters: dict[str, Adapter] = {}
        self.sessions: set[object] = set()
        # What the daemon may have in its books: the call that frees it, and its id.
        self.booked: set[tuple[str, str]] = set()
        self.lock = threading.Lock()

    def adapter_for(self, device: Device, user: object) -> Adapter:
        with self.lock:
            if device.id not in self.adapters:
                self.adapters[device.id] = Adapter(device)
            self.adapters[device.id].users.add(user)
            return self.adapters[device.id]

    def leave_adapter(self, adapter: Adapter, user: object) -> bool:
        """True for its last user, who must close it."""
        with self.lock:
            adapter.users.discard(user)
            return not adapter.users and self.adapters.pop(adapter.device.id, None) is not None

    def release_slab(self, slab_id: str) -> None:
        if slab := self.slabs.pop(slab_id, None):
            slab.let_go(self)


by_daemon: dict[tuple[str, ...], Holdings] = {}
# A child is another holder, and has none of its parent's threads.
os.register_at_fork(after_in_child=by_daemon.clear)
