"""The jobs that use RDMA or have used it, with their peaks."""

import asyncio
import signal
import time
from collections import Counter, defaultdict
from typing import Any, NamedTuple

from rdmad.diagnosis.story import SAME_START_SECONDS
from rdmad.host import cgroups, pods
from rdmad.monitor.census import Entry
from rdmad.monitor.history import MAX_AGE_SECONDS, History, Kept
from rdmad.protocol.identity import JobName, is_named, job_of
from rdmad.protocol.jobs import NO_PEAKS, Exit, Job, new_job
from rdmad.protocol.traces import Trace
from rdmad.protocol.usage import Peaks
from rdmad.runtime.fair_table import FairTable

MAX_JOBS = 5000
MAX_STARTS_KEPT = 8
# How stale a live job's `last_seen` may be on disk. After a crash, that stands for its end.
STORE_EVERY_SECONDS = 300

_FIGURES = ("holders", "connections", "qps", "cqs", "mrs", "pinned_bytes")


class Member(NamedTuple):
    """A process of a job."""

    uid: int | None
    user: str | None
    command: str | None
    pod_name: str | None = None


def _figures_now(entry: Entry) -> Counter[str]:
    objects = entry.objects
    return Counter(
        holders=1,
        connections=entry.managed.connections if entry.managed else 0,
        locked_bytes=entry.managed.account.locked_bytes if entry.managed else 0,
        qps=objects["qp"],
        cqs=objects["cq"],
        mrs=objects["mr"],
        mr_bytes=objects["mr_bytes"],
        pinned_bytes=entry.facts.pinned_bytes,
    )


def _member(entry: Entry) -> Member:
    return Member(entry.facts.uid, entry.facts.user, entry.facts.command)


def anonymous(job: Job) -> Job:
    """Without whose it is, and what it holds."""
    return job.model_copy(
        update={"name": "", "user": None, "uid": None, "cgroup": "", "peak": NO_PEAKS} | dict.fromkeys(_FIGURES, 0)
    )


class Jobs:
    def __init__(self, history: History) -> None:
        self.live: dict[str, Kept[Job]] = {}
        self._history = history
        self._table: FairTable[str, Kept[Job]] = FairTable(MAX_JOBS)

    def restore(self) -> None:
        """If the history was read late, a job may be in it twice."""
        self.live, self._table = {}, FairTable(MAX_JOBS)
        for kept in sorted(self._history.loaded(Job), key=lambda each: each.item.last_seen):
            if earlier := self._table.get(kept.item.id):
                job, before = kept.item, earlier.item
                peak = Peaks(**{key: max(value, getattr(before.peak, key)) for key, value in job.peak})
                sums = {
                    "first_seen": min(job.first_seen, before.first_seen),
                    "refusals": job.refusals + before.refusals,
                }
                kept.item = job.model_copy(update=sums | {"peak": peak})
                self._history.delete(earlier)
                self._history.save(kept)
            self._put(kept)

    def in_state(self, state: str) -> list[Kept[Job]]:
        return sorted((each for each in self._table.values() if each.item.state == state), key=lambda each: each.serial)

    def count(self) -> int:
        return len(self._table)

    def named(self, text: str) -> list[Job]:
        if kept := self._table.get(text):
            return [kept.item]
        return [each.item for each in self._table.values() if is_named(text, each.item.id, each.item.name)]

    def _put(self, kept: Kept[Job]) -> None:
        job = kept.item
        if job.state == "live":
            self.live[job.id] = kept
        else:
            self.live.pop(job.id, None)
        if evicted := self._table.put(job.uid, job.id, kept):
            self.live.pop(evicted.item.id, None)
            self._history.delete(evicted)

    def _change(self, kept: Kept[Job], **changes: Any) -> None:
        before, kept.item = kept.item, kept.item.model_copy(update=changes)
        is_due = before.last_seen // STORE_EVERY_SECONDS != kept.item.last_seen // STORE_EVERY_SECONDS
        if is_due or any(getattr(before, key) != changes[key] for key in changes.keys() - {"last_seen", *_FIGURES}):
            self._history.save(kept)
        self._put(kept)

    def note(self, name: JobName, member: Member, at: float, figures: Counter[str], refusals: int = 0) -> Kept[Job]:
        """The job was alive at this time, and held at least this much."""
        kept = self._table.get(name.id) or Kept(self._history.next_serial(), new_job(name.id, at))
        if kept.item.state == "ended" and at > kept.item.last_seen and member.uid not in (None, kept.item.uid):
            kept.item = new_job(name.id, at)  # Another user has got its id, as with a login's number after a boot.
        job = kept.item
        has_pod_name = job.id.startswith("pod:") and "/" in job.name
        self._change(
            kept,
            state="live",
            cgroup=name.cgroup,
            name=member.pod_name or (job.name if has_pod_name else member.command or job.name),
            uid=member.uid,
            user=member.user,
            last_seen=max(at, job.last_seen),
            peak=job.peak.model_copy(update={key: figures[key] for key, peak in job.peak if figures[key] > peak}),
            refusals=job.refusals + refusals,
        )
        return kept

    def last_start(self, job_id: str) -> float:
        kept = self._table.get(job_id)
        return max(kept.item.starts, default=0) if kept else 0

    def note_trace(
        self, name: JobName, trace: Trace, *, refusals: int = 0, is_start: bool = False, **seen_by: bool
    ) -> None:
        member = Member(trace.uid, trace.user, trace.command, trace.pod_name)
        kept = self.note(name, member, trace.time, Counter(pinned_bytes=trace.pinned_bytes), refusals)
        job = kept.item
        changes: dict[str, object] = {key: True for key, value in seen_by.items() if value}
        if is_start:
            changes["starts"] = [*job.starts[1 - MAX_STARTS_KEPT :], trace.time]
        if trace.path and not trace.has_failed:
            changes["connected_qps"] = job.connected_qps + trace.count
        self._change(kept, **changes)

    def note_exit(self, job_id: str, trace: Trace) -> None:
        if not (kept := self._table.get(job_id)):
            return
        job, wait_status = kept.item, trace.wait_status or 0
        self._change(
            kept, last_seen=max(job.last_seen, trace.time), **{} if wait_status else {"last_good_end": trace.time}
        )
        if not wait_status:
            return
        number = wait_status & 0x7F
        if not job.first_exit or job.first_exit.time < max(job.starts, default=0) - SAME_START_SECONDS:
            name = next((each.name for each in signal.Signals if each == number), f"signal {number}")
            how = {"signal": name, "status": None} if number else {"signal": None, "status": wait_status >> 8}
            self._change(
                kept, first_exit=Exit.model_validate(trace.model_dump(include={"time", "pid", "uid", "command"}) | how)
            )

    def note_departure(self, entry: Entry) -> None:
        """A holder of grants may have come and gone between two surveys."""
        if (holder := entry.managed) and (name := job_of(entry.facts.place.vouched)):
            peaks = Counter(connections=holder.peak_connections, locked_bytes=holder.peak_locked_bytes)
            self.note(name, _member(entry), time.time(), peaks)

    async def update(self, entries: list[Entry]) -> None:
        now = time.time()
        by_job: dict[str, list[tuple[JobName, Entry]]] = defaultdict(list)
        for entry in entries:
            if name := job_of(entry.facts.place.vouched):
                by_job[name.id].append((name, entry))
        for members in by_job.values():
            figures = Counter[str]()
            for _, entry in members:
                figures.update(_figures_now(entry))
            name, latest = members[-1]
            self._change(self.note(name, _member(latest), now, figures), **{key: figures[key] for key in _FIGURES})
        if self.live:
            await self._ask_the_host({key: kept.item for key, kept in self.live.items() if key not in by_job}, now)

    async def _ask_the_host(self, idle: dict[str, Job], now: float) -> None:
        """A job that holds nothing just now, as between two steps, lives for as long as its cgroup has a process."""
        has_pods = any(key.startswith("pod:") for key in self.live)

        def look() -> tuple[set[str], dict[str, str]]:
            running = {key for key, job in idle.items() if cgroups.is_populated(cgroups.ROOT, job.cgroup)}
            return running, pods.pod_names() if has_pods else {}

        running, pod_names = await asyncio.to_thread(look)
        for uid, pod_name in pod_names.items():
            if kept := self.live.get(f"pod:{uid}"):
                self._change(kept, name=pod_name)
        for key, job in idle.items():
            # It may have been heard of again meanwhile.
            if (kept := self.live.get(key)) and kept.item.last_seen == job.last_seen:
                outcome = {"last_seen": now} if key in running else {"state": "ended"}
                self._change(kept, **dict.fromkeys(_FIGURES, 0), **outcome)

    def expire(self, now: float) -> None:
        for kept in [each for each in self._table.values() if each.item.last_seen < now - MAX_AGE_SECONDS]:
            self.live.pop(kept.item.id, None)
            self._history.delete(self._table.pop(kept.item.id))
