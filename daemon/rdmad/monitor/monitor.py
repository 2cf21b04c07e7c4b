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
from rdmad.monitor.history import History
from rdmad.monitor.jobs import Jobs, Member
from rdmad.monitor.refusals import Refusals
from rdmad.monitor.root_link import RootLink
from rdmad.policy import quotas
from rdmad.policy.causes import DeviceLimits, cause_of
from rdmad.policy.jobs import job_of
from rdmad.protocol.traces import Trace
from rdmad.verbs.profiles import UNKNOWN_DRIVER

SURVEY_EVERY_SECONDS = 5
# After a device is opened, the survey comes early, when the program is likely to have made its objects.
SETTLE_SECONDS = 1
EXPIRE_EVERY_SECONDS = 3600


def _limits_of(device: Device | None) -> DeviceLimits:
    if not device or device.limits is UNKNOWN_DRIVER.limits:
        return DeviceLimits()
    limits, account = device.limits, device.account
    max_inline = device.probed.max_inline if device.probed.max_send_wr and not device.profile.ignores_inline else None
    qps = account.qps + account.unmanaged_qps
    return DeviceLimits(limits.max_qp, limits.max_qp_wr, limits.max_cqe, limits.max_sge, max_inline, qps)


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
        job, device = job_of(tuple(trace.vouched_cgroups)), self._broker.devices.named(trace.device or "")
        cause = cause_of(trace, job, _limits_of(device)) if trace.errno else None
        if job and (cause or (not trace.errno and trace.pid != os.getpid())):
            member = Member(trace.uid, trace.user, trace.command, trace.pod_name)
            self.jobs.note(job, member, trace.time, Counter(pinned_bytes=trace.pinned_bytes), trace.count * bool(cause))
            self._has_news.set()
        if cause:
            self.refusals.add(trace, job.id if job else None, cause, simulated=bool(device and device.simulated))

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
        self.jobs.restore()
        self.refusals.restore()
        self._expire()
        self.loaded.set()
        async with asyncio.TaskGroup() as group:
            group.create_task(self.history.keep())
            group.create_task(self._survey(scanned))
            while True:
                await asyncio.sleep(EXPIRE_EVERY_SECONDS)
                self._expire()

    def _expire(self) -> None:
        self.jobs.expire(time.time())
        self.refusals.expire(time.time())

    async def _survey(self, scanned: asyncio.Event) -> None:
        await scanned.wait()
        while True:
            self._has_news.clear()
            await self.refresh()
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(self._has_news.wait(), SURVEY_EVERY_SECONDS - SETTLE_SECONDS)
            await asyncio.sleep(max(SETTLE_SECONDS, self.census.rest_seconds))
