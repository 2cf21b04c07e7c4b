"""Notices a quota whose cgroup is not there. A daemon that runs as root also sets rdma.max while rdmad-root is away."""

import asyncio
import contextlib
import logging
import os
from collections.abc import Iterator
from pathlib import Path

from rdmad.broker.broker import Broker
from rdmad.broker.root_link import RootLink
from rdmad.config.settings import Quota
from rdmad.host import cgroups
from rdmad.host.rdma_max import CHECK_EVERY_SECONDS, RdmaMax
from rdmad.protocol.events import Event

LOOK_FOR_CGROUPS_EVERY_SECONDS = 10

log = logging.getLogger(__name__)


class CgroupLimits:
    def __init__(self, broker: Broker, root_link: RootLink, state_dir: Path | None, root: Path = cgroups.ROOT) -> None:
        self.warnings: dict[Quota, list[str]] = {}
        self.applied_once = asyncio.Event()
        self.check_now = asyncio.Event()
        self._broker = broker
        self._root = root
        self._root_link, self._rdma_max, self._may_write = root_link, RdmaMax(state_dir, root), os.geteuid() == 0
        broker.books.events.taps.append(self._on_event)

    def _on_event(self, event: Event) -> None:
        if event.kind in ("device_added", "device_renamed"):
            self.check_now.set()

    def error_of(self, quota: Quota) -> str | None:
        if not (quota.cgroup and quota.has_kernel_limits) or self._broker.books.config.monitor_only:
            return None
        if self._root_link.is_connected:
            return self._root_link.cgroup_errors.get(quota.cgroup)
        return self._rdma_max.errors.get(quota.cgroup) if self._may_write else "rdmad-root is not running"

    def _warnings_of(self, quota: Quota, cgroup: str) -> Iterator[str]:
        if not cgroups.exists(cgroups.rdma_root(self._root) if quota.has_kernel_limits else self._root, cgroup):
            hint = ' It is a path, not a pattern; for a share of each job\'s own, use each = "job".'
            yield f"There is no cgroup {cgroup} just now, so it limits nobody." + hint * bool(set(cgroup) & set("*?["))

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
        if self._may_write and not self._root_link.is_connected:
            await asyncio.to_thread(self._rdma_max.apply, self._broker.books.config.kernel_limits(), devices)

    async def run(self, after: asyncio.Event) -> None:
        await after.wait()
        while True:
            self.check_now.clear()
            await self.apply()
            self.applied_once.set()
            looking_seconds = LOOK_FOR_CGROUPS_EVERY_SECONDS if self.warnings else None
            has_work = self._may_write and (self._rdma_max.has_work or self._broker.books.config.kernel_limits())
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(CHECK_EVERY_SECONDS if has_work else looking_seconds):
                    await self.check_now.wait()
