"""The broker and the monitor on an event loop, with timers, processes, routes, the reserve and the devices."""

import asyncio
import contextlib
import math
import os
import time
from collections.abc import Coroutine
from pathlib import Path
from typing import Any

from rdmad.api.turns import CallTurns, ReadingTurns
from rdmad.broker.broker import Broker
from rdmad.broker.cgroup_limits import CgroupLimits
from rdmad.broker.clients import Clients
from rdmad.broker.mads.subscriptions import Subscriptions
from rdmad.broker.processes import NAME_PREFIX, Processes
from rdmad.broker.records import Holder
from rdmad.broker.root_link import RootLink
from rdmad.broker.storage import start
from rdmad.broker.storage.journal import Stored
from rdmad.config.settings import Config
from rdmad.devices.routing import Router
from rdmad.devices.scanner import Scanner
from rdmad.devices.simulated import Simulator
from rdmad.host import changes, sysfs
from rdmad.host.process import host_memory_bytes
from rdmad.host.slabs import Reserve
from rdmad.monitor.health import Health
from rdmad.monitor.host_readers import LIVE, Roots
from rdmad.monitor.monitor import Monitor
from rdmad.monitor.status import DaemonStatus
from rdmad.policy.gids import IpAddress, Route, is_routable
from rdmad.protocol.errors import Invalid
from rdmad.protocol.reach import Reach

STALL_SECONDS = 300


class Service:
    """Joins the daemon's parts and runs them. Operations reach each part through it."""

    def __init__(
        self,
        config: Config,
        *,
        simulate: bool,
        captured_sysfs: Path | None = None,
        stored: Stored | None = None,
        history_dir: Path | None = None,
        runs_checks: bool = True,
    ) -> None:
        host_bytes = host_memory_bytes()
        self._loop = asyncio.get_running_loop()
        self._timer: asyncio.TimerHandle | None = None
        self._timer_due = math.inf
        self._ran_deadlines_at = self._loop.time()
        self.broker = Broker(config, host_bytes, time.monotonic)  # What loop.time() calls.
        self.books = self.broker.books
        self.books.administrators.add(os.geteuid())
        self.call_turns, self.reading_turns = CallTurns(), ReadingTurns()
        self.books.on_deadline = self._wake_by
        self.root = RootLink(self.books)
        self.monitor = Monitor(self.broker, self.root, history_dir)
        self.processes = Processes(self.broker, self.root)
        self._stored, self._runs_checks = stored, runs_checks
        self.clients = Clients(self.broker, stored.folder if stored else None)
        self.journal = start.load(self.broker, stored) if stored else None
        self.reserve = Reserve()
        self.simulator = Simulator(self.broker.devices, config.simulate.device, host_bytes) if simulate else None
        self.scanner: Scanner | None = None
        if captured_sysfs:
            self.scanner = Scanner(self.broker.devices, captured_sysfs, list_links=None)
        elif not simulate:
            self.scanner = Scanner(self.broker.devices)
            events = self.books.events
            events.greeting = events.greeting.model_copy(update={"network_namespace": sysfs.network_namespace()})
        self.mads = Subscriptions(self.broker, host_bytes, live=not simulate and not captured_sysfs)
        state_dir = stored.folder if stored else None
        self.cgroup_limits = CgroupLimits(self.broker, self.root, state_dir)
        self._scanned = self.scanner.scanned_once if self.scanner else self.reserve.filled_once
        self.status = DaemonStatus(self.broker, self.monitor, self.root, self.cgroup_limits, is_simulated=simulate)
        self.ready = self.status.ready
        roots = Roots(captured_sysfs) if captured_sysfs or simulate else LIVE
        self.health = Health(self.broker, self.monitor, self.root, self.status, self.scanner, roots, state_dir)
        self._router = Router()
        self.reconfigure(config)

    def reconfigure(self, config: Config) -> None:
        self.books.reconfigure(config)
        self.books.store()
        self.broker.devices.reconfigure(config)
        self.mads.reconfigure()
        self.cgroup_limits.check_now.set()
        self.root.tell_of_reload()
        reserve_bytes = min(config.pool.reserve.of(self.books.host_bytes), self.books.ledger.slabs.limit_bytes)
        self.reserve.resize(0 if config.monitor_only else reserve_bytes, huge_pages=config.pool.huge_pages)

    def why_stalled(self) -> str | None:
        """A stuck device is no stall: it is marked stale, and a restart would not cure it."""
        now, due = self._loop.time(), self.books.deadlines.earliest()
        if self.ready.is_set() and due is not None and now > max(due, self._ran_deadlines_at) + STALL_SECONDS:
            return "leases and offers are not being expired"
        if self.scanner and now > self.scanner.scan_started_at + STALL_SECONDS:
            return "the scan of the devices has not come round"
        return None

    async def run_until(self, stop: asyncio.Event, *fronts: Coroutine[Any, Any, None]) -> None:
        """If one of the tasks fails, all end: a daemon that is half alive helps nobody."""
        with contextlib.ExitStack() as stack:
            stack.callback(self.processes.close)
            stack.callback(self.clients.close)
            stack.callback(lambda: self._timer.cancel() if self._timer else None)
            changes.watch_routes(stack, self._router.forget)
            jobs = [*fronts, self.reserve.keep_filled(), self._become_ready()]
            jobs += [self.monitor.run(self._scanned), self.cgroup_limits.run(self._scanned)]
            if self._runs_checks:
                jobs.append(self.health.run(self._scanned))
            if self.scanner:
                jobs.append(self.scanner.run())
            async with asyncio.TaskGroup() as group:
                tasks = [group.create_task(job) for job in jobs]
                await stop.wait()
                for task in tasks:
                    task.cancel()

    async def _become_ready(self) -> None:
        await self.reserve.filled_once.wait()
        await self.cgroup_limits.applied_once.wait()
        await self.monitor.loaded.wait()
        if self._runs_checks:
            await self.health.looked_once.wait()
        if self._stored:
            await start.restore_all(self.broker, self.processes, self.clients, self._stored)
        self.ready.set()

    def _wake_by(self, due: float) -> None:
        if due < self._timer_due:
            if self._timer:
                self._timer.cancel()
            self._timer, self._timer_due = self._loop.call_at(due, self._on_timer), due

    def _on_timer(self) -> None:
        self._timer, self._timer_due = None, math.inf
        self._ran_deadlines_at = self._loop.time()
        try:
            self.broker.run_deadlines()
        finally:
            if (due := self.books.deadlines.earliest()) is not None:
                self._wake_by(due)

    def http_holder(self, name: str) -> Holder:
        if name.startswith((NAME_PREFIX, "kernel:")):
            raise Invalid(f"holder: names that start with {NAME_PREFIX} or kernel: are reserved", field="holder")
        return self.books.holder(name)

    async def route_to(self, peer: IpAddress, reach: Reach | None = None) -> Route:
        if reach and reach.gids is not None:
            return Route(peer, source=reach.source)  # The daemon's own routes are another namespace's.
        ports = [each for device in self.broker.devices.by_id.values() for each in device.open_ports.values()]
        if len(ports) <= 1 and sum(is_routable(gid) for _, port in ports for gid in port.gids) <= 1:
            return Route(peer)  # There is nothing to choose between.
        return await self._router.route_to(peer)
