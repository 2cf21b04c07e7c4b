"""Joins the census, the jobs and the incidents, and keeps them up to date."""

import asyncio
import contextlib
import errno
import os
import time
from collections import Counter
from pathlib import Path

from rdmad.broker.broker import Broker
from rdmad.broker.root_link import RootLink
from rdmad.devices.device import Device
from rdmad.diagnosis.causes.cause import DeviceLimits, Failure
from rdmad.diagnosis.classifier import Diagnosis, classify, detail_of, over_quota, under_run
from rdmad.host.process import in_first_pid_namespace
from rdmad.monitor.canary import Canary
from rdmad.monitor.census import Census
from rdmad.monitor.history import RETRY_SECONDS, History
from rdmad.monitor.incidents import Incidents
from rdmad.monitor.jobs import Jobs, Member
from rdmad.policy.steady_clock import SteadyClock
from rdmad.protocol.identity import job_of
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
    """Takes in what the tracer and the programs report, names its cause, and files it under its job."""

    def __init__(self, broker: Broker, root: RootLink, history_dir: Path | None) -> None:
        self.sees_all_processes = in_first_pid_namespace()
        self.history = History(history_dir)
        self.census = Census(broker)
        self.jobs = Jobs(self.history)
        self.incidents = Incidents(self.history, broker.books.events)
        self.canary = Canary(broker, root)
        self.loaded = asyncio.Event()
        self._broker = broker
        self._has_news = asyncio.Event()
        self.census.on_departure = self.jobs.note_departure

    def add(self, trace: Trace) -> None:
        # The daemon finds a device's limits by asking for too much.
        is_probe = trace.errno == errno.EINVAL and (trace.pid == os.getpid() or trace.command == "rdmad")
        if not (self.canary.takes(trace) or is_probe):
            self._record(trace, self._classify(trace) if trace.errno else None)

    def add_own(self, trace: Trace, refusal: Refusal | None, *, could_be_elastic: bool) -> str:
        """For a program under `rdmactl run`. `refusal` is a quota's. Gives the line that it is to print, if any."""
        if not (found := over_quota(refusal) if refusal else self._classify(trace)):
            return ""
        self._record(trace, found := under_run(found, trace, could_be_elastic=could_be_elastic), is_own=True)
        return printable(f"{detail_of(trace, found)} Fix: {found.fix}")

    def _classify(self, trace: Trace) -> Diagnosis | None:
        device = self._broker.devices.named(trace.device or "")
        return classify(Failure(trace, job_of(tuple(trace.vouched_cgroups)), _limits_of(device)))

    def _record(self, trace: Trace, found: Diagnosis | None, *, is_own: bool = False) -> None:
        job, device = job_of(tuple(trace.vouched_cgroups)), self._broker.devices.named(trace.device or "")
        job_id, is_simulated = job.id if job else None, bool(device and device.simulated)
        count = self.incidents.add(trace, job_id, found, simulated=is_simulated, is_own=is_own) if found else 0
        if job and (found or (not trace.errno and trace.pid != os.getpid())):
            member = Member(trace.uid, trace.user, trace.command, trace.pod_name)
            self.jobs.note(job, member, trace.time, Counter(pinned_bytes=trace.pinned_bytes), count)
            self._has_news.set()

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
            group.create_task(self.canary.run(scanned))
            clock = SteadyClock(LOOKS_BEFORE_EXPIRING)
            while True:
                if (now := clock.look(time.time(), time.monotonic())) is not None:
                    self.jobs.expire(now)
                    self.incidents.expire(now)
                await asyncio.sleep(EXPIRE_EVERY_SECONDS)

    def _restore(self) -> None:
        self.jobs.restore()
        self.incidents.restore()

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
