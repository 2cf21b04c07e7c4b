"""Keeps the pool in step with the kernel's devices, which come, go and change while the daemon runs."""

import asyncio
import contextlib
import logging
import math
from collections.abc import Callable, Collection
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

from rdmad.devices.pool import DevicePool
from rdmad.devices.real import Opener, Reading, RealDevice, open_with_libibverbs
from rdmad.host import changes, rdma_netlink, sysfs
from rdmad.host.rdma_netlink import Link

# The kernel announces no change of an InfiniBand port's state, short of holding the device open.
PORT_POLL_SECONDS = 1.0
LIST_EVERY_POLLS = 10
READ_ALL_EVERY_POLLS = 60
MAX_POLLS_BETWEEN_PROBES = 64
# The kernel updates GID tables a moment after the notice, and notices come in bursts.
SETTLE_SECONDS = 0.1
# After this long the scan goes on to the next device, and leaves the slow one to finish by itself.
PATIENCE_SECONDS = 0.25
FIRST_SCAN_SECONDS = 20
# Threads start only as devices get stuck, and each device holds at most one for looks.
MAX_THREADS = 1024
# If more network interfaces than this change at once, every device is read.
MAX_NETDEVS_NOTED = 4096

log = logging.getLogger(__name__)

Found = tuple[str, sysfs.Identity, Link | None]


@dataclass
class _Watched:
    device: RealDevice
    look: asyncio.Future[Reading | None] | None = None
    needs_reading: bool = True
    probe_at_poll: int = 0
    polls_between_probes: int = 1


@dataclass
class _Notices:
    everything: bool = False
    devices: bool = False
    netdevs: set[int] = field(default_factory=set)


class Scanner:
    def __init__(
        self,
        pool: DevicePool,
        root: Path = sysfs.LIVE_ROOT,
        list_links: Callable[[], list[Link]] | None = rdma_netlink.list_links,
        opener: Opener = open_with_libibverbs,
    ) -> None:
        """With no `list_links`, `root` is a captured tree."""
        self.scanned_once = asyncio.Event()
        self.failure: str | None = None
        self.scan_started_at = math.inf
        self._pool = pool
        self._root = root
        self._list_links = list_links
        self._opener = opener
        self._threads = ThreadPoolExecutor(MAX_THREADS, "rdmad-devices")
        self._watched: dict[int | str, _Watched] = {}
        self._glance: asyncio.Future[set[RealDevice]] | None = None
        self._changed = asyncio.Event()
        self._notices = _Notices()
        self._polls = 0
        self._polled_at = -math.inf

    def _note_devices(self) -> None:
        self._notices.devices = True
        self._changed.set()

    def _note_netdev(self, index: int | None) -> None:
        if index is None or len(self._notices.netdevs) >= MAX_NETDEVS_NOTED:
            self._notices.everything = True
        else:
            self._notices.netdevs.add(index)
        self._changed.set()

    async def run(self) -> None:
        with contextlib.ExitStack() as stack:
            stack.callback(self._threads.shutdown, wait=False, cancel_futures=True)
            if self._list_links:
                changes.watch_devices(stack, self._note_devices)
                changes.watch_netdevs(stack, self._note_netdev)
            await self.scan(changed=True)
            if looks := [watched.look for watched in self._watched.values() if watched.look]:
                await asyncio.wait(looks, timeout=FIRST_SCAN_SECONDS)
            self.scanned_once.set()
            before = _Notices()
            while True:
                with contextlib.suppress(TimeoutError):
                    async with asyncio.timeout(PORT_POLL_SECONDS):
                        await self._changed.wait()
                if self._changed.is_set():
                    await asyncio.sleep(SETTLE_SECONDS)
                    self._changed.clear()
                now, self._notices = self._notices, _Notices()
                await self.scan(
                    changed=now.everything or before.everything,
                    relists=now.devices or before.devices,
                    netdevs=now.netdevs | before.netdevs,
                )
                before = now

    async def scan(self, *, changed: bool, relists: bool = False, netdevs: Collection[int] = ()) -> None:
        """With `changed`, all is read. Else only the GIDs of devices beneath these network interfaces are."""
        now = self.scan_started_at = asyncio.get_running_loop().time()
        # A storm of notices must not bring on what is done only every so many polls.
        if is_poll := changed or not (relists or netdevs) or now >= self._polled_at + PORT_POLL_SECONDS:
            self._polls, self._polled_at = self._polls + 1, now
        if changed or relists or (is_poll and self._polls % LIST_EVERY_POLLS == 0):
            try:
                self._reconcile(await asyncio.wrap_future(self._threads.submit(self._find_devices)))
                self.failure = None
            except OSError as error:
                if str(error) != self.failure:
                    log.warning("cannot list the RDMA devices: %s", error)
                self.failure = str(error)
        if netdevs:
            indexes, names = await asyncio.wrap_future(self._threads.submit(sysfs.read_beneath, self._root, netdevs))
            for watched in self._watched.values():
                watched.needs_reading |= watched.device.name in names or bool(indexes & watched.device.netdev_indexes)
        for watched in self._watched.values():
            watched.needs_reading |= changed or (is_poll and self._polls % READ_ALL_EVERY_POLLS == 0)
        unchanged = await self._find_unchanged() if is_poll else set()
        for watched in list(self._watched.values()):
            if not watched.look and (watched.needs_reading or (is_poll and watched.device not in unchanged)):
                await asyncio.wait([self._start_look(watched)], timeout=PATIENCE_SECONDS)

    async def _find_unchanged(self) -> set[RealDevice]:
        """One thread glances at all, since waking one costs more than a glance. While it is held up, none is spared."""
        devices = [
            each.device
            for each in self._watched.values()
            if not (each.look or each.needs_reading or self._wants_probe(each))
        ]
        if not devices or (self._glance and not self._glance.done()):
            return set()
        self._glance = asyncio.wrap_future(
            self._threads.submit(lambda: set(filter(RealDevice.has_same_port_states, devices)))
        )
        await asyncio.wait([self._glance], timeout=PATIENCE_SECONDS)
        return self._glance.result() if self._glance.done() else set()

    def _find_devices(self) -> dict[int | str, Found]:
        def identity(name: str) -> sysfs.Identity:
            return sysfs.read_identity(sysfs.device_folder(self._root, name))

        names = sysfs.device_names(self._root, self._pool.is_wanted)
        # With no device there is nothing to ask, and asking would make the kernel try to load ib_core.
        if not self._list_links or not names:
            return {name: (name, identity(name), None) for name in names}
        links = [link for link in self._list_links() if self._pool.is_wanted(link.name)]
        return {link.kernel_index: (link.name, identity(link.name), link) for link in links}

    def _reconcile(self, found: dict[int | str, Found]) -> None:
        for key in self._watched.keys() - found.keys():
            self._pool.remove(self._watched.pop(key).device)
        for key, (name, identity, link) in found.items():
            if key not in self._watched:
                self._watched[key] = _Watched(RealDevice(self._root, name, identity, link, self._opener, self._threads))
                self._pool.add(self._watched[key].device)
            device = self._watched[key].device
            self._watched[key].needs_reading |= name != device.name  # A look under the old name found nothing.
            self._pool.rename(device, name)
            device.note_identity(identity)
            if link:
                account = device.account
                account.unmanaged_qps = max(0, link.objects.get("qp", 0) - account.qps)
                account.unmanaged_mrs = max(0, link.objects.get("mr", 0) - account.mrs)

    def _wants_probe(self, watched: _Watched) -> bool:
        device = watched.device
        return (
            device.unusable_because is not None
            and not device.never_usable_because
            and not self._pool.why_kept_out(device)
            and self._polls >= watched.probe_at_poll
        )

    def _start_look(self, watched: _Watched) -> asyncio.Future[Reading | None]:
        wants_probe = self._wants_probe(watched)
        look = partial(watched.device.look, thoroughly=watched.needs_reading or wants_probe, wants_probe=wants_probe)
        watched.needs_reading = False
        watched.look = asyncio.wrap_future(self._threads.submit(look))
        watched.look.add_done_callback(partial(self._apply, watched))
        return watched.look

    def _apply(self, watched: _Watched, look: asyncio.Future[Reading | None]) -> None:
        watched.look = None
        device = watched.device
        if look.cancelled() or not (reading := look.result()) or device.id not in self._pool.by_id:
            return
        device.netdev_mtus = reading.netdev_mtus
        if reading.limits:
            device.set_limits(reading.limits)
        for port in reading.ports:
            # An open that failed for a moment must not erase the MTU of a device in use.
            mtu = port.mtu or (device.ports[port.number].mtu if port.number in device.ports else None)
            self._pool.update_port(device, port.model_copy(update={"mtu": mtu}))
        if reading.probed:
            device.set_probed(reading.probed)
            self._pool.observer.device_ready(device)
        elif reading.failure and device.unusable_because and not device.never_usable_because:
            # A device that was opened too early must not be written off.
            if reading.failure != device.unusable_because:
                log.warning("%s gets no grants for now: %s", device.name, reading.failure)
            device.unusable_because = reading.failure
            watched.probe_at_poll = self._polls + watched.polls_between_probes
            watched.polls_between_probes = min(2 * watched.polls_between_probes, MAX_POLLS_BETWEEN_PROBES)
