"""Joins the census, the jobs and the incidents, and keeps them up to date."""

import asyncio
import contextlib
import errno
import os
import time
from pathlib import Path

from rdmad.broker.broker import Broker
from rdmad.broker.processes import holder_name
from rdmad.broker.root_link import RootLink
from rdmad.devices.device import Device
from rdmad.diagnosis.causes.cause import NO_WAY, DeviceLimits, Failure, Way
from rdmad.diagnosis.classifier import Diagnosis, classify, detail_of, over_quota, under_run
from rdmad.host.process import in_first_pid_namespace
from rdmad.monitor.canary import Canary
from rdmad.monitor.census import Census
from rdmad.monitor.history import RETRY_SECONDS, History
from rdmad.monitor.incidents import Incidents
from rdmad.monitor.jobs import Jobs
from rdmad.monitor.peers import Peers
from rdmad.monitor.port_users import PortUsers, User
from rdmad.monitor.transfers import Transfers
from rdmad.policy.steady_clock import SteadyClock
from rdmad.protocol.identity import job_of
from rdmad.protocol.reasons import Refusal
from rdmad.protocol.text import printable
from rdmad.protocol.traces import EXIT, Trace
from rdmad.verbs.profiles import UNKNOWN_DRIVER

SURVEY_EVERY_SECONDS = 5
# After a device is opened, the survey comes early, when the program is likely to have made its objects.
SETTLE_SECONDS = 1
EXPIRE_EVERY_SECONDS = 3600
LOOKS_BEFORE_EXPIRING = 25  # A day of them, so that a clock that is wrong for less erases nothing.


def _limits_of(device: Device | None) -> DeviceLimits:
    if not device or device.limits is UNKNOWN_DRIVER.limits:
        return DeviceLimits()
    limits, account = device.limits, device.account
    max_inline = device.probed.max_inline if device.probed.max_send_wr and not device.profile.ignores_inline else None
    qps = account.qps + account.unmanaged_qps
    return DeviceLimits(
        limits.max_qp, limits.max_qp_wr, limits.max_cqe, limits.max_srq_wr, limits.max_sge, max_inline, qps
    )


class Monitor:
    """Takes in what the tracer and the programs report, names its cause, and files it under its job."""

    def __init__(self, broker: Broker, root: RootLink, history_dir: Path | None) -> None:
        self.sees_all_processes = in_first_pid_namespace()
        self.history = History(history_dir)
        self.census = Census(broker)
        self.jobs = Jobs(self.history)
        self.incidents = Incidents(self.history, broker.books.events)
        self.peers = Peers(self.history, self.jobs)
        self._users = PortUsers()
        self.transfers = Transfers(broker, self._users, self.peers, self.incidents)
        self.canary = Canary(broker, root)
        self.loaded = asyncio.Event()
        self._broker = broker
        self._has_news = asyncio.Event()
        self.census.on_departure = self.jobs.note_departure

    def add(self, trace: Trace, way: Way = NO_WAY) -> None:
        """From the tracer."""
        # The daemon finds a device's limits by asking for too much.
        is_probe = trace.errno == errno.EINVAL and (trace.pid == os.getpid() or trace.command == "rdmad")
        if self.canary.takes(trace) or is_probe:
            return
        if trace.call == EXIT:
            self._note_exit(trace)
        elif not trace.has_failed:
            self.note_success(trace, traced=True)
        elif found := self._classify(trace, way):
            self._record(trace, found)

    def add_own(self, trace: Trace, refusal: Refusal | None, way: Way = NO_WAY, *, could_be_elastic: bool) -> str:
        """For a program under `rdmactl run`. `refusal` is a quota's. Gives the line that it is to print, if any."""
        if not (found := over_quota(refusal) if refusal else self._classify(trace, way)):
            return ""
        self._record(trace, found := under_run(found, trace, could_be_elastic=could_be_elastic), is_own=True)
        return printable(f"{detail_of(trace, found)} Fix: {found.fix}")

    def note_success(self, trace: Trace, **seen_by: bool) -> None:
        """A process has opened a device, or changed a QP."""
        if trace.pid == os.getpid():
            return
        job, device = job_of(tuple(trace.vouched_cgroups)), self._broker.devices.named(trace.device or "")
        is_start = bool(job and not self._users.is_at_work(job.id))
        user = self._users.of(trace)
        self._note_library(user)
        user.stopped_qps += trace.count * trace.stops_qp
        user.retries = trace.retries or user.retries
        if path := trace.path:
            user.ports[trace.device or "", path.port or 0], user.has_had_qps = None, True
            user.uses_devx |= trace.call != "ibv_modify_qp"
            self.incidents.note_success(user.caller, trace)
        if job:
            self.jobs.note_trace(job, trace, is_start=is_start, **seen_by)
            self.peers.add(job.id, trace, device.ports.get(path.port or 0) if device and path else None, user.retries)
            if trace.retries:
                self.peers.set_retries(job.id, trace, trace.retries)
        if is_start:
            self.transfers.note_start()
        self._has_news.set()

    def note_retry(self, trace: Trace) -> None:
        """A program under `rdmactl run` says that it has reached a peer at last."""
        if user := self._users.find(trace.pid):
            self.incidents.note_success(user.caller, trace)

    def _note_library(self, user: User) -> None:
        holder = self._broker.books.holders.get(holder_name(user.caller.pid or 0))
        user.falls_back |= bool(holder and holder.clients)

    def _note_exit(self, trace: Trace) -> None:
        """How a mere `ibv_devinfo` ends is of no account."""
        if not (user := self._users.find(trace.pid)):
            return
        user.wait_status, user.heard_at = trace.wait_status, trace.time
        user.let_go(user.ports, time.time())
        if not trace.wait_status:
            self.incidents.note_good_end(user.caller)
        if user.job and (user.has_had_qps or self.incidents.of_process(user.caller)):
            self.jobs.note_exit(user.job, trace)
        if user.ports:
            self.transfers.has_news.set()

    def _classify(self, trace: Trace, way: Way) -> Diagnosis | None:
        limits = _limits_of(self._broker.devices.named(trace.device or ""))
        return classify(Failure(trace, job_of(tuple(trace.vouched_cgroups)), limits, way=way))

    def _record(self, trace: Trace, found: Diagnosis, *, is_own: bool = False) -> None:
        job, device = job_of(tuple(trace.vouched_cgroups)), self._broker.devices.named(trace.device or "")
        user = self._users.find(trace.pid)
        is_handled = bool(user and user.falls_back and trace.path)
        count = self.incidents.add(
            trace,
            job.id if job else None,
            found,
            simulated=bool(device and device.simulated),
            is_own=is_own,
            is_handled=is_handled,
        )
        if job:
            self.jobs.note_trace(job, trace, refusals=count * (found.kind == "refused"), traced=not is_own)
            self._has_news.set()

    async def refresh(self) -> None:
        await self.census.refresh()
        await self.jobs.update(entries := self.census.entries())
        for user, port, count in self._users.update(entries, self.census.began_at):
            self.transfers.note_failed_qps(user, port, count)
        for user in self._users:
            self._note_library(user)

    async def run(self, scanned: asyncio.Event) -> None:
        await self.history.load()
        self._restore()
        self.loaded.set()
        async with asyncio.TaskGroup() as group:
            group.create_task(self._keep_history())
            group.create_task(self._survey(scanned))
            group.create_task(self.canary.run(scanned))
            group.create_task(self.transfers.run(scanned))
            clock = SteadyClock(LOOKS_BEFORE_EXPIRING)
            while True:
                if (now := clock.look(time.time(), time.monotonic())) is not None:
                    self.jobs.expire(now)
                    self.incidents.expire(now)
                    self.peers.expire(now)
                await asyncio.sleep(EXPIRE_EVERY_SECONDS)

    def _restore(self) -> None:
        self.jobs.restore()
        self.incidents.restore()
        self.peers.restore()

    async def _keep_history(self) -> None:
        while not self.history.is_loaded:
            await asyncio.sleep(RETRY_SECONDS)
            await self.history.load()
            if self.history.is_loaded:
                self._restore()
        await self.history.keep()

    async def _survey(self, scanned: asyncio.Event) -> None:
        await scanned.wait()
        while True:
            self._has_news.clear()
            await self.refresh()
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(self._has_news.wait(), SURVEY_EVERY_SECONDS - SETTLE_SECONDS)
            await asyncio.sleep(max(SETTLE_SECONDS, self.census.rest_seconds))
