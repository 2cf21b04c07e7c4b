"""Joins the census, the jobs and the refusals, and keeps them up to date."""

import asyncio
import contextlib
import errno
import os
import time
from collections import Counter
from pathlib import Path

from rdmad.broker.broker import Broker
from rdmad.broker.records import identity_of
from rdmad.devices.device import Device
from rdmad.host.process import Facts, in_first_pid_namespace
from rdmad.monitor.census import Census
from rdmad.monitor.history import RETRY_SECONDS, History
from rdmad.monitor.jobs import Jobs, Member
from rdmad.monitor.refusals import Refusals
from rdmad.monitor.root_link import RootLink
from rdmad.policy import quotas
from rdmad.policy.causes import Cause, DeviceLimits, cause_of, detail_of, quota_cause, under_run
from rdmad.policy.jobs import job_of
from rdmad.policy.steady_clock import SteadyClock
from rdmad.protocol.reasons import Refusal
from rdmad.protocol.text import printable
from rdmad.protocol.traces import Trace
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
    def __init__(self, broker: Broker, history_dir: Path | None) -> None:
        self.sees_all_processes = in_first_pid_namespace()
        self.history = History(history_dir)
        self.census = Census(broker)
        self.jobs = Jobs(self.history)
        self.refusals = Refusals(self.history, broker.books.events.publish)
        self.root = RootLink(broker.books.events.publish)
        self.loaded = asyncio.Event()
        self._broker = broker
        self._has_news = asyncio.Event()
        self.census.on_departure = self.jobs.note_departure

    def add(self, trace: Trace) -> None:
        # The daemon finds a device's limits by asking for too much.
        if trace.errno == errno.EINVAL and (trace.pid == os.getpid() or trace.command == "rdmad"):
            return
        self._record(trace, self._cause_of(trace) if trace.errno else None)

    def add_own(self, trace: Trace, over_quota: Refusal | None, *, could_be_elastic: bool) -> str:
        """For a program under `rdmactl run`. Gives the line that it is to print, if any."""
        if not (cause := quota_cause(over_quota) if over_quota else self._cause_of(trace)):
            return ""
        self._record(trace, cause := under_run(cause, trace, could_be_elastic=could_be_elastic), is_own=True)
        return printable(f"{detail_of(trace, cause)} Fix: {cause.fix}")

    def _cause_of(self, trace: Trace) -> Cause | None:
        device = self._broker.devices.named(trace.device or "")
        return cause_of(trace, job_of(tuple(trace.vouched_cgroups)), _limits_of(device))

    def _record(self, trace: Trace, cause: Cause | None, *, is_own: bool = False) -> None:
        job, device = job_of(tuple(trace.vouched_cgroups)), self._broker.devices.named(trace.device or "")
        job_id, is_simulated = job.id if job else None, bool(device and device.simulated)
        count = self.refusals.add(trace, job_id, cause, simulated=is_simulated, is_own=is_own) if cause else 0
        if job and (cause or (not trace.errno and trace.pid != os.getpid())):
            member = Member(trace.uid, trace.user, trace.command, trace.pod_name)
            self.jobs.note(job, member, trace.time, Counter(pinned_bytes=trace.pinned_bytes), count)
            self._has_news.set()

    async def raise_memlock(self, pid: int, facts: Facts) -> bool:
        """True if the process's limit may have changed."""
        books = self._broker.books
        if facts.memlock_bytes is None or not self.root.is_connected:
            return False
        wanted_bytes = quotas.memlock_bytes_for(books.config, identity_of(facts), books.host_bytes)
        return wanted_bytes > facts.memlock_bytes and await self.root.raise_memlock(pid)

    async def refresh(self) -> None:
        await self.census.refresh()
        await self.jobs.update(self.census.entries())

    async def run(self, scanned: asyncio.Event) -> None:
        await self.history.load()
        self._restore()
        self.loaded.set()
        async with asyncio.TaskGroup() as group:
            group.create_task(self._keep_history())
            group.create_task(self._survey(scanned))
            clock = SteadyClock(LOOKS_BEFORE_EXPIRING)
            while True:
                if (now := clock.look(time.time(), time.monotonic())) is not None:
                    self.jobs.expire(now)
                    self.refusals.expire(now)
                await asyncio.sleep(EXPIRE_EVERY_SECONDS)

    def _restore(self) -> None:
        self.jobs.restore()
        self.refusals.restore()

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
