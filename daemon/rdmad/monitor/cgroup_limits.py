"""Keeps the kernel's rdma.max as the config says. The kernel forgets it when a unit restarts or a device returns."""

import asyncio
import contextlib
import logging
from pathlib import Path

from rdmad.broker.broker import Broker
from rdmad.host import cgroups
from rdmad.protocol.events import Event

CHECK_EVERY_SECONDS = 1

log = logging.getLogger(__name__)


class CgroupLimits:
    def __init__(self, broker: Broker, root: Path = cgroups.ROOT) -> None:
        self.errors: dict[str, str] = {}
        self.applied_once = asyncio.Event()
        self.check_now = asyncio.Event()
        self._broker = broker
        self._root = root
        self._set: dict[str, set[str]] = {}  # The resources that we have limited, by cgroup.
        broker.books.events.taps.append(self._on_event)

    def _on_event(self, event: Event) -> None:
        if event.kind in ("device_added", "device_renamed"):
            self.check_now.set()

    def _wanted(self) -> dict[str, dict[str, int | None]]:
        config = self._broker.books.config
        # A limit that has left the config is lifted.
        wanted: dict[str, dict[str, int | None]] = {cgroup: dict.fromkeys(keys) for cgroup, keys in self._set.items()}
        for quota in () if config.monitor_only else config.quota:
            if quota.cgroup and (limits := quota.model_dump(include={"hca_handle", "hca_object"}, exclude_none=True)):
                wanted.setdefault(quota.cgroup, {}).update(limits)
        return wanted

    async def apply(self) -> None:
        devices = [device.name for device in self._broker.devices.by_id.values() if device.kernel_index is not None]
        for cgroup, limits in self._wanted().items() if devices else ():
            try:
                changed = await asyncio.to_thread(
                    cgroups.set_limits, self._root, cgroup, dict.fromkeys(devices, limits)
                )
            except OSError as error:
                if self.errors.get(cgroup) != str(error):
                    log.warning("cannot set rdma.max of cgroup %s: %s", cgroup, error)
                self.errors[cgroup] = str(error)
                continue
            self.errors.pop(cgroup, None)
            self._set[cgroup] = {key for key, value in limits.items() if value is not None}
            if not self._set[cgroup]:
                del self._set[cgroup]
            if changed:
                log.info("set rdma.max of cgroup %s on %s to %s", cgroup, ", ".join(changed), limits)

    async def run(self, after: asyncio.Event) -> None:
        await after.wait()
        while True:
            self.check_now.clear()
            await self.apply()
            self.applied_once.set()
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(CHECK_EVERY_SECONDS if self._wanted() else None):
                    await self.check_now.wait()
