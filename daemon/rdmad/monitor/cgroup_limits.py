"""Keeps the kernel's rdma.max as the config says, and notices a quota whose cgroup is not there.

The kernel forgets a limit when a unit restarts or a device returns.
"""

import asyncio
import contextlib
import logging
from collections.abc import Iterator
from pathlib import Path

from rdmad.broker.broker import Broker
from rdmad.host import cgroups
from rdmad.policy.config import Quota
from rdmad.protocol.events import Event

CHECK_EVERY_SECONDS = 1
LOOK_FOR_CGROUPS_EVERY_SECONDS = 10

log = logging.getLogger(__name__)


class CgroupLimits:
    def __init__(self, broker: Broker, root: Path = cgroups.ROOT) -> None:
        self.errors: dict[str, str] = {}
        self.warnings: dict[Quota, list[str]] = {}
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

    def _set_limits(self, cgroup: str, wanted: cgroups.Table) -> list[str]:
        return cgroups.set_limits(cgroups.rdma_root(self._root), cgroup, wanted)

    def _warnings_of(self, quota: Quota, cgroup: str) -> Iterator[str]:
        if not cgroups.exists(cgroups.rdma_root(self._root) if quota.has_kernel_limits else self._root, cgroup):
            hint = ' It is a path, not a pattern; for a share of each job\'s own, use each = "job".'
            yield f"There is no cgroup {cgroup} just now, so it limits nobody." + hint * bool(set(cgroup) & set("*?["))
        if quota.has_kernel_limits and not cgroup.endswith(".slice"):
            yield (
                f"{cgroup} is not a slice. Its limit is lost whenever it is made anew, and removing a cgroup whose "
                "rdma.max is set can crash the kernel later."
            )

    async def _look_for_cgroups(self) -> None:
        named = [(quota, quota.cgroup) for quota in self._broker.books.config.quota if quota.cgroup]

        def look() -> dict[Quota, list[str]]:
            return {quota: list(self._warnings_of(quota, cgroup)) for quota, cgroup in named}

        before, self.warnings = self.warnings, await asyncio.to_thread(look) if named else {}
        for quota, warnings in self.warnings.items():
            for warning in warnings:
                if warning not in before.get(quota, ()):
                    log.warning("the quota of %s: %s", quota.subject, warning)

    async def apply(self) -> None:
        await self._look_for_cgroups()
        devices = [device.name for device in self._broker.devices.by_id.values() if device.kernel_index is not None]
        for cgroup, limits in self._wanted().items() if devices else ():
            try:
                changed = await asyncio.to_thread(self._set_limits, cgroup, dict.fromkeys(devices, limits))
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
            looking_seconds = LOOK_FOR_CGROUPS_EVERY_SECONDS if self.warnings else None
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(CHECK_EVERY_SECONDS if self._wanted() else looking_seconds):
                    await self.check_now.wait()
