"""The broker and the monitor on an event loop, with timers, processes, routes, the reserve and the devices."""

import asyncio
import contextlib
import itertools
import math
import os
import socket
import time
from collections import Counter
from collections.abc import Coroutine, Iterator
from pathlib import Path
from typing import Any

from rdmad.api import holder_views, shortfall_views, views
from rdmad.api.turns import CallTurns, ReadingTurns
from rdmad.api.views import VERSION
from rdmad.broker.broker import Broker
from rdmad.broker.clients import Clients
from rdmad.broker.mads.subscriptions import Subscriptions
from rdmad.broker.processes import NAME_PREFIX, Processes
from rdmad.broker.records import Holder
from rdmad.broker.storage import start
from rdmad.broker.storage.journal import Stored
from rdmad.devices.routing import Router
from rdmad.devices.scanner import Scanner
from rdmad.devices.simulated import Simulator
from rdmad.host import changes, sysfs
from rdmad.host.process import Facts, host_memory_bytes
from rdmad.host.slabs import Reserve
from rdmad.monitor.cgroup_limits import CgroupLimits
from rdmad.monitor.checks.node import LIVE, Roots
from rdmad.monitor.health import Health
from rdmad.monitor.monitor import Monitor
from rdmad.policy.config import Config
from rdmad.policy.fair_table import FairTable
from rdmad.policy.gids import IpAddress, Route, is_routable
from rdmad.policy.quotas import Quota
from rdmad.policy.rights import ALL_RIGHTS, Rights
from rdmad.protocol import usage
from rdmad.protocol.errors import Invalid
from rdmad.protocol.events import Event
from rdmad.protocol.reach import Reach

MAX_RECENT_FALLBACKS = 50
MAX_NARROW_PATHS_SHOWN = 100
STALL_SECONDS = 300


class Service:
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
        self.monitor = Monitor(self.broker, history_dir)
        self.processes = Processes(self.broker, self.monitor.raise_memlock)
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
        self.cgroup_limits = CgroupLimits(self.broker, self.monitor.root, stored.folder if stored else None)
        self._recent_fallbacks: FairTable[int, tuple[float, Event, Facts]] = FairTable(MAX_RECENT_FALLBACKS)
        self.books.events.taps.append(self._remember_fallback)
        self._scanned = self.scanner.scanned_once if self.scanner else self.reserve.filled_once
        self.ready = asyncio.Event()
        self.health = Health(
            self.broker,
            self.monitor,
            Roots(captured_sysfs) if captured_sysfs or simulate else LIVE,
            stored.folder if stored else None,
            lambda: (self.status(), [views.device(self.broker, booked) for booked in self.books.devices.values()]),
            lambda: [
                holder_views.holder(each)
                for each in [*self.monitor.census.entries(), *self.monitor.census.departed.values()]
            ],
            lambda: self.scanner.scan_started_at if self.scanner else math.inf,
        )
        self._router = Router()
        self.reconfigure(config)

    def reconfigure(self, config: Config) -> None:
        self.books.reconfigure(config)
        self.books.store()
        self.broker.devices.reconfigure(config)
        self.mads.reconfigure()
        self.cgroup_limits.check_now.set()
        self.monitor.root.tell_of_reload()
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

    def _remember_fallback(self, event: Event) -> None:
        if event.kind == "fallback":
            holder = self.books.holders.get(event.holder or "")
            fallback = time.time(), event, holder.facts if holder else Facts()
            self._recent_fallbacks.put(event.uid, self.books.next_serial(), fallback)

    def status(self, rights: Rights = ALL_RIGHTS) -> usage.Status:
        books, monitor = self.books, self.monitor
        queues, slabs = books.ledger.queues, books.ledger.slabs
        is_tracing, tracing_detail = monitor.root.tracing()
        refusals = Counter[str]()
        for (_, cause), count in monitor.refusals.totals.items():
            refusals[cause] += count
        rdma_connections = sum(booked.connections for booked in books.devices.values())
        return usage.Status(
            version=VERSION,
            hostname=socket.gethostname(),
            monitor_only=books.config.monitor_only,
            simulated=self.simulator is not None,
            ready=self.ready.is_set(),
            devices=len(books.devices),
            holders=len(monitor.census.entries()),
            rdma_connections=rdma_connections,
            tcp_connections=books.tcp_connections,
            spare_qps=len(books.spare_qps),
            working_rdma_connections=rdma_connections - books.shortfalls.interrupted_on_devices,
            shortfalls={kind: count for kind, count in books.shortfalls.connections.items() if count},
            queue_memory=usage.Budget(
                used_bytes=queues.used_bytes, limit_bytes=queues.limit_bytes, fullest_ratio=queues.fullest_ratio
            ),
            pool=usage.Budget(
                used_bytes=slabs.used_bytes, limit_bytes=slabs.limit_bytes, fullest_ratio=slabs.fullest_ratio
            ),
            fallbacks=dict(books.fallbacks),
            pins_refused=dict(books.pins_refused),
            recent_fallbacks=[
                shortfall_views.fallback(*each)
                for each in self._recent_fallbacks.values()
                if rights.may_see(each[1].uid)
            ][::-1],
            quotas=[self._quota_use(quota) for quota in self._quotas_shown(rights)],
            tracing="on" if is_tracing else "off",
            tracing_detail=tracing_detail,
            live_jobs=len(monitor.jobs.live),
            refusals=dict(refusals),
            sees_all_processes=monitor.sees_all_processes,
            history_error=monitor.history.error,
            narrow_paths=list(itertools.islice(self._narrow_paths(rights), MAX_NARROW_PATHS_SHOWN)),
            shown=rights.shown,
        )

    def _quotas_shown(self, rights: Rights) -> list[Quota]:
        """To an ordinary user, those that their processes are under."""
        if rights.sees_all:
            return [quota.fullest() for quota in self.books.quotas]
        own = (holder for holder in self.books.holders.values() if rights.may_see(holder.uid))
        return list(dict.fromkeys(quota for holder in own for quota in holder.account.quotas))

    def _narrow_paths(self, rights: Rights) -> Iterator[usage.NarrowPath]:
        for uid, peer, (device_id, port), mtu in self.books.paths.narrow(self.books.clock()):
            if rights.may_see(uid) and (device := self.broker.devices.by_id.get(device_id)):
                yield usage.NarrowPath(device=device.name, port=port, peer=str(peer), mtu=mtu, uid=uid)

    def _quota_use(self, quota: Quota) -> usage.QuotaUse:
        settings = quota.settings
        needs_root = ["Its memlock raises nothing while rdmad-root is not running."]
        return usage.QuotaUse(
            subject=settings.subject,
            job=quota.job,
            connections=quota.connections,
            max_connections=settings.connections,
            used_bytes=quota.budget.used_bytes,
            limit_bytes=quota.budget.limit_bytes if settings.bytes else None,
            memlock_bytes=settings.memlock.of(self.books.host_bytes) if settings.memlock else None,
            hca_handle=settings.hca_handle,
            hca_object=settings.hca_object,
            error=self.cgroup_limits.error_of(settings),
            warnings=self.cgroup_limits.warnings.get(settings, [])
            + needs_root * bool(settings.memlock and not self.monitor.root.is_connected),
        )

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
