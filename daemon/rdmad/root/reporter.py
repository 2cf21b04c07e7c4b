"""Tells the daemon what has been seen, and hears what it asks. Records wait here while the daemon is away."""

import asyncio
import contextlib
import itertools
import logging
from collections.abc import Callable
from pathlib import Path

from rdmad.host import pods, process
from rdmad.protocol.errors import Problem
from rdmad.protocol.events import Event
from rdmad.protocol.identity import Launcher, job_of
from rdmad.protocol.traces import (
    MAX_CGROUP_ERRORS,
    MAX_LINE_CHARACTERS,
    MAX_PATH_CHARACTERS,
    MAX_TRACES_IN_ONE_REPORT,
    Hardware,
    Trace,
    Tracing,
)
from rdmad.runtime.daemon_socket import DaemonSocket, NoDaemon
from rdmad.runtime.fair_table import FairTable

MAX_WAITING = 4096
MAX_REPORT_BYTES = 200 << 10  # The daemon takes calls of 256 KiB.
RETRY_SECONDS = 1

_TELL_APART = ("pid", "uid", "call", "errno", "device", "queues", "pinning", "firmware", "path", "retries", "stops_qp")

log = logging.getLogger(__name__)


def _with_names(traces: list[Trace]) -> list[Trace]:
    """Blocks. A pod's name is looked up now, since its folder may be closed to the daemon."""
    jobs = [job_of(tuple(trace.vouched_cgroups)) for trace in traces]
    pod_names = pods.pod_names() if any(job and job.launcher is Launcher.POD for job in jobs) else {}
    users = {uid: process.user_name(uid) for uid in {trace.uid for trace in traces}}
    return [
        trace.model_copy(update={"user": users[trace.uid], "pod_name": pod_names.get(job.key) if job else None})
        for trace, job in zip(traces, jobs, strict=True)
    ]


class Reporter:
    def __init__(self, socket_path: Path, raise_memlock: Callable[[int], None], reload: Callable[[], None]) -> None:
        self._paths = (str(socket_path),)
        self._raise_memlock, self._reload = raise_memlock, reload
        self._cgroup_errors: dict[str, str] = {}
        self._tracing = Tracing(is_on=False, detail="it is starting")
        self._waiting: FairTable[tuple[object, ...], Trace] = FairTable(MAX_WAITING)
        self._lost = 0
        self._memlock_done: list[int] = []
        self._hardware: Hardware | None = None
        self._has_news = asyncio.Event()

    def set_hardware(self, hardware: Hardware) -> None:
        if hardware != self._hardware:
            self._hardware = hardware
            self._has_news.set()

    def set_cgroup_errors(self, errors: dict[str, str]) -> None:
        told = {
            cgroup[:MAX_PATH_CHARACTERS]: why[:MAX_LINE_CHARACTERS]
            for cgroup, why in itertools.islice(errors.items(), MAX_CGROUP_ERRORS)
        }
        if told != self._cgroup_errors:
            self._cgroup_errors = told
            self._has_news.set()

    def set_tracing(self, tracing: Tracing) -> None:
        if tracing != self._tracing:
            level, word = (logging.INFO, "on") if tracing.is_on else (logging.WARNING, "off")
            log.log(level, "tracing is %s: %s", word, tracing.detail)
            self._tracing = tracing
            self._has_news.set()

    def add(self, traces: list[Trace], lost: int = 0) -> None:
        self._lost += lost
        for trace in traces:
            key = tuple(getattr(trace, name) for name in _TELL_APART)
            if earlier := self._waiting.get(key):
                # A success goes behind the failures that it undoes. A failure keeps its place and its figures.
                if not trace.errno:
                    self._waiting.pop(key)
                trace = (earlier if trace.errno else trace).model_copy(update={"count": earlier.count + trace.count})
            # Those that explain a death must not make way for a user's many successes and probes.
            self._lost += self._waiting.put((trace.uid, trace.errno or trace.call), key, trace) is not None
        self._has_news.set()

    async def run(self) -> None:
        complaint = None
        while True:
            try:
                await self._talk()
            except* (NoDaemon, Problem) as failures:
                if complaint != (complaint := str(failures.exceptions[0])):
                    log.warning("%s", complaint)
            await asyncio.sleep(RETRY_SECONDS)

    async def _talk(self) -> None:
        with contextlib.closing(DaemonSocket(self._paths)) as events:
            async with asyncio.TaskGroup() as group:
                async for reply in events.stream("Subscribe", {}):
                    event = Event.model_validate(reply["event"])
                    if event.kind in ("subscribed", "config_reloaded"):
                        self._reload()
                    if event.kind == "subscribed":
                        group.create_task(self._report())
                    elif event.kind == "memlock_wanted" and event.pid:
                        await asyncio.to_thread(self._raise_memlock, event.pid)
                        self._memlock_done = [*self._memlock_done[-MAX_WAITING + 1 :], event.pid]
                        self._has_news.set()

    async def _report(self) -> None:
        with contextlib.closing(DaemonSocket(self._paths)) as daemon:
            told_of = None
            while True:
                self._has_news.clear()
                hardware = None if self._hardware is told_of else self._hardware
                state = {"tracing": self._tracing, "hardware": hardware, "cgroup_errors": self._cgroup_errors}
                told_of = self._hardware
                traces = self._take_some()
                done, self._memlock_done, lost, self._lost = self._memlock_done, [], self._lost, 0
                try:
                    named = await asyncio.to_thread(_with_names, traces)
                    await daemon.call("ReportFromRoot", {**state, "traces": named, "lost": lost, "memlock_done": done})
                except Problem:
                    self._lost += lost + len(traces)  # It would refuse them again.
                    raise
                except BaseException:
                    self.add(traces, lost)
                    raise
                if not self._waiting:
                    await self._has_news.wait()

    def _take_some(self) -> list[Trace]:
        traces: list[Trace] = []
        size_bytes = 0
        for key in list(itertools.islice(self._waiting, MAX_TRACES_IN_ONE_REPORT)):
            traces.append(self._waiting.pop(key))
            size_bytes += len(traces[-1].model_dump_json().encode())
            if size_bytes > MAX_REPORT_BYTES // 2:
                break
        return traces
