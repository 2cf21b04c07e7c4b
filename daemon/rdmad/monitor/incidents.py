"""What has gone wrong, each thing once, with its cause and its fix."""

import time
from collections import Counter
from collections.abc import Iterable
from typing import Any

from rdmad.broker.events import Events
from rdmad.broker.processes import holder_name
from rdmad.broker.records import Holder
from rdmad.diagnosis.causes.resources import UNKNOWN
from rdmad.diagnosis.classifier import Diagnosis, call_of, detail_of
from rdmad.monitor.history import MAX_AGE_SECONDS, History, Kept
from rdmad.protocol.base import errno_name
from rdmad.protocol.events import Event
from rdmad.protocol.incidents import Incident, Kind
from rdmad.protocol.traces import Trace
from rdmad.runtime.fair_table import FairTable

MAX_INCIDENTS = 5000
# Many pods run as one user, so a job is bounded too: for each user in it, since many share a unit such as cron's.
MAX_INCIDENTS_OF_ONE_JOB = 500
# The same failure in the same process within this time is a repeat.
REPEAT_SECONDS = 600
# A holder's report and the kernel's record of one failure come by different ways, in either order.
REPORT_SECONDS = 5
MAX_REPORTS_REMEMBERED = 1024


Key = tuple[object, ...]


def _key(incident: Incident) -> Key:
    return (
        incident.pid,
        incident.uid,
        incident.command,
        incident.job,
        incident.device,
        incident.call,
        incident.errno,
        incident.cause,
    )


class Incidents:
    """The incidents that are kept. It joins repeats, and the reports of one failure from two sources, into one."""

    def __init__(self, history: History, events: Events) -> None:
        self.totals: Counter[tuple[Kind, str, str]] = Counter()  # By kind, call and cause, since the daemon started.
        self._history, self._events = history, events
        self._table: FairTable[int, Kept[Incident]] = FairTable(MAX_INCIDENTS)
        self._by_job: dict[str | None, dict[int, Kept[Incident]]] = {}
        self._by_job_and_user: dict[tuple[str | None, int | None], dict[int, Kept[Incident]]] = {}
        self._latest: dict[Key, Kept[Incident]] = {}
        self._by_pid: dict[int | None, dict[int, Kept[Incident]]] = {}
        self._reports: FairTable[Key, float] = FairTable(MAX_REPORTS_REMEMBERED)
        # The kernel and a program under `rdmactl run` may both tell of one failure, and it counts once.
        self._counts_by_source: dict[int, tuple[int, int]] = {}

    def restore(self) -> None:
        self._table = FairTable(MAX_INCIDENTS)
        self._by_job, self._by_job_and_user, self._latest, self._by_pid = {}, {}, {}, {}
        for kept in self._history.loaded(Incident):
            self._enter(kept)

    def of_job(self, job_id: str | None) -> Iterable[Kept[Incident]]:
        """Oldest first. With no id, all of them."""
        return self._table.values() if job_id is None else self._by_job.get(job_id, {}).values()

    def has_any(self, job_id: str, uid: int | None) -> bool:
        return (job_id, uid) in self._by_job_and_user

    def add(self, trace: Trace, job_id: str | None, found: Diagnosis, *, simulated: bool, is_own: bool) -> int:
        """Gives how many failures were news. `is_own`: the program itself says that the call has failed for good."""
        error = errno_name(trace.errno or 0)
        reported_at = self._reports.get((trace.pid, trace.uid, trace.call, error)) or 0
        incident = Incident(
            time=trace.time,
            first_time=trace.time,
            job=job_id,
            simulated=simulated,
            errno=error,
            kind=found.cause.kind,
            cause=found.cause.name,
            certain=found.evidence.certain,
            size_bytes=trace.pinning.size_bytes if trace.pinning else None,
            limit=found.evidence.limit,
            limit_value=found.evidence.limit_value,
            limit_used=found.evidence.limit_used,
            handled=not is_own and abs(trace.time - reported_at) < REPORT_SECONDS,
            detail=detail_of(trace, found),
            fix=found.fix,
            **{
                key: getattr(trace, key)
                for key in ("count", "pid", "command", "user", "uid", "cgroup", "device", "call")
            },
        )
        kept = self._latest.get(_key(incident)) or self._from_other_source(incident, is_own=is_own)
        if kept and abs(incident.time - kept.item.time) < REPEAT_SECONDS:
            more = self._repeat(kept, incident, is_own=is_own)
        else:
            self._history.save(kept := Kept(self._history.next_serial(), incident))
            if is_own:
                self._counts_by_source[kept.serial] = 0, incident.count
            self._enter(kept)
            self._announce(incident)
            more = incident.count
        self.totals[incident.kind, incident.call or "", incident.cause] += more
        return more

    def _from_other_source(self, incident: Incident, *, is_own: bool) -> Kept[Incident] | None:
        """One source may have the evidence that the other lacks. The incident then gets the cause that is known."""
        for kept in self._by_pid.get(incident.pid, {}).values() if incident.pid else ():
            first = kept.item
            is_same_call = _key(first)[:-1] == _key(incident)[:-1] and abs(first.time - incident.time) < REPORT_SECONDS
            if (
                is_same_call
                and UNKNOWN in (first.cause, incident.cause)
                and (is_own or kept.serial in self._counts_by_source)
            ):
                if first.cause == UNKNOWN:
                    self._latest.pop(_key(first), None)
                    kept.item = incident.model_copy(
                        update={key: getattr(first, key) for key in ("first_time", "count", "handled")}
                    )
                    self._latest[_key(incident)] = kept
                return kept
        return None

    def _repeat(self, kept: Kept[Incident], incident: Incident, *, is_own: bool) -> int:
        """The first one's figures stay, since it is the one that the program tripped over."""
        first = kept.item
        traced, told = self._counts_by_source.get(kept.serial, (first.count, 0))
        counts = (traced, told + incident.count) if is_own else (traced + incident.count, told)
        if counts[1]:
            self._counts_by_source[kept.serial] = counts
        later = {
            "time": max(incident.time, first.time),
            "count": max(counts),
            "handled": first.handled and incident.handled,
        }
        kept.item = first.model_copy(
            update=later | ({"fix": incident.fix} if is_own and incident.cause == first.cause else {})
        )
        self._history.save(kept)
        self._table.put(incident.uid, kept.serial, kept)
        return kept.item.count - first.count

    def _announce(self, incident: Incident) -> None:
        self._events.publish(
            Event(
                kind="refusal",
                holder=holder_name(incident.pid) if incident.pid else f"uid:{incident.uid}",
                reason=incident.cause,
                **incident.model_dump(include={"device", "uid", "command", "job", "detail", "fix"}),
            )
        )

    def note_report(self, holder: Holder, stage: str, error_number: int) -> None:
        """A holder has told the broker of a failed call, and so goes down the ladder or does without."""
        key, now = (
            (holder.pid, holder.uid, call_of(stage), errno_name(error_number)),
            time.time(),
        )
        self._reports.put(holder.uid, key, now)
        for kept in self._by_pid.get(holder.pid, {}).values():
            if (
                (kept.item.pid, kept.item.uid, kept.item.call, kept.item.errno) == key
                and now - kept.item.time < REPORT_SECONDS
                and not kept.item.handled
                and kept.serial not in self._counts_by_source
            ):
                kept.item = kept.item.model_copy(update={"handled": True})
                self._history.save(kept)

    def _enter(self, kept: Kept[Incident]) -> None:
        incident = kept.item
        self._latest[_key(incident)] = kept
        self._by_pid.setdefault(incident.pid, {})[kept.serial] = kept
        self._by_job.setdefault(incident.job, {})[kept.serial] = kept
        (group := self._by_job_and_user.setdefault((incident.job, incident.uid), {}))[kept.serial] = kept
        if len(group) > MAX_INCIDENTS_OF_ONE_JOB:
            self._forget(self._table.pop(next(iter(group))))
        if evicted := self._table.put(incident.uid, kept.serial, kept):
            self._forget(evicted)

    def _forget(self, kept: Kept[Incident]) -> None:
        incident = kept.item
        if self._latest.get(_key(incident)) is kept:
            del self._latest[_key(incident)]
        self._counts_by_source.pop(kept.serial, None)
        _remove(self._by_pid, incident.pid, kept.serial)
        _remove(self._by_job, incident.job, kept.serial)
        _remove(self._by_job_and_user, (incident.job, incident.uid), kept.serial)
        self._history.delete(kept)

    def expire(self, now: float) -> None:
        for kept in [each for each in self._table.values() if each.item.time < now - MAX_AGE_SECONDS]:
            self._forget(self._table.pop(kept.serial))


def _remove(index: dict[Any, dict[int, Kept[Incident]]], key: object, serial: int) -> None:
    del index[key][serial]
    if not index[key]:
        del index[key]
