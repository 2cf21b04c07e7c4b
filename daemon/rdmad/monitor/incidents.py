"""What has gone wrong, each thing once, with its cause and its fix."""

import time
from collections import Counter
from collections.abc import Iterable
from itertools import islice
from typing import Any

from rdmad.broker.events import Events
from rdmad.broker.processes import holder_name
from rdmad.broker.records import Holder
from rdmad.diagnosis.causes.resources import UNKNOWN
from rdmad.diagnosis.classifier import CATALOGUE, Diagnosis, call_of, detail_of
from rdmad.diagnosis.story import MAY_BE_TRIES
from rdmad.monitor.history import MAX_AGE_SECONDS, History, Kept
from rdmad.protocol.base import errno_name
from rdmad.protocol.events import Event
from rdmad.protocol.incidents import Incident, Kind
from rdmad.protocol.reasons import Reason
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
# The counters and the census tell of a failed transfer up to this much later than the program.
INFERENCE_SECONDS = 20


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
        incident.port,
        incident.peer,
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

    def add(
        self,
        trace: Trace,
        job_id: str | None,
        found: Diagnosis,
        *,
        simulated: bool,
        is_own: bool = False,
        is_handled: bool = False,
    ) -> int:
        """Gives how many failures were news. `is_own`: the program itself says that the call has failed for good."""
        error = errno_name(trace.errno) if trace.errno else None
        reported_at = self._reports.get((trace.pid, trace.uid, trace.call, error)) or 0
        incident = Incident(
            time=trace.time,
            first_time=trace.time,
            job=job_id,
            simulated=simulated,
            errno=error,
            kind=found.kind,
            call=None if found.inference else trace.call,
            port=trace.path and trace.path.port,
            peer=trace.path and trace.path.peer,
            side=found.evidence.side,
            cause=found.cause.name,
            certain=found.evidence.certain,
            size_bytes=trace.pinning.size_bytes if trace.pinning else None,
            limit=found.evidence.limit,
            limit_value=found.evidence.limit_value,
            limit_used=found.evidence.limit_used,
            handled=is_handled or (not is_own and abs(trace.time - reported_at) < REPORT_SECONDS),
            detail=detail_of(trace, found),
            fix=found.fix,
            **{key: getattr(trace, key) for key in ("count", "pid", "command", "user", "uid", "cgroup", "device")},
        )
        return 0 if self._is_told_better(incident) else self._file(incident, is_own=is_own)

    def add_of_node(self, now: float, device: str, port: int | None, words: str, *, simulated: bool) -> None:
        """A port has gone down, or a device has gone."""
        cause = CATALOGUE[Reason.PORT_DOWN]
        where = {"device": device, "port": port, "simulated": simulated}
        self._file(Incident.without_call(now, "node", cause.name, words, cause.fix, **where), is_own=False)

    def _transfers(self, job_id: str | None, uid: int | None, port: tuple[object, object]) -> list[Kept[Incident]]:
        group = self._by_job_and_user.get((job_id, uid), {}).values()
        return [
            each for each in group if each.item.kind == "transfer_failed" and (each.item.device, each.item.port) == port
        ]

    def _is_told_better(self, incident: Incident) -> bool:
        """A program's own completion takes the place of what was inferred. An unknown cause adds nothing."""
        if incident.kind != "transfer_failed":
            return False
        group = self._transfers(incident.job, incident.uid, (incident.device, incident.port))
        near = [each for each in group if abs(each.item.time - incident.time) < INFERENCE_SECONDS]
        if incident.call:
            for kept in (each for each in near if not each.item.call and each.item.cause in (incident.cause, UNKNOWN)):
                self._forget(self._table.pop(kept.serial))
            return False
        if incident.cause == Reason.PORT_DOWN:
            return any(each.item.call and each.item.cause == incident.cause for each in near)
        return any(each.item.call or (incident.cause == UNKNOWN != each.item.cause) for each in near)

    def confirm_drop(self, job_id: str | None, uid: int, port: tuple[str, int]) -> bool:
        """The job's QPs there have failed. False if no drop of that port accounts for it."""
        drops = [each for each in self._transfers(job_id, uid, port) if each.item.cause == Reason.PORT_DOWN]
        recent = [each for each in drops if time.time() - each.item.time < REPEAT_SECONDS]
        for kept in recent[-1:]:
            self._change(kept, certain=True)
        return bool(recent)

    def of_process(self, caller: Trace) -> list[Kept[Incident]]:
        """`caller` is its first trace. Pids are used again."""
        group = self._by_pid.get(caller.pid, {}).values()
        return [
            each for each in group if each.item.uid == caller.uid and each.item.time >= caller.time - REPORT_SECONDS
        ]

    def note_success(self, caller: Trace, trace: Trace) -> None:
        """The process has connected a QP, so its earlier tries to reach that peer did no harm."""
        for kept in self.of_process(caller):
            tried, path = kept.item, trace.path
            # On InfiniBand, rdma_cm is given an IP address and the QP a LID.
            is_same = path and (tried.peer == path.peer or (not tried.device and path.peer_lid))
            is_try = is_same if tried.peer else tried.call == trace.call
            if tried.kind == "setup_failed" and is_try and tried.time <= trace.time:
                self._change(kept, handled=True)

    def note_good_end(self, caller: Trace) -> None:
        for kept in self.of_process(caller):
            if kept.item.kind == "setup_failed" and kept.item.call in MAY_BE_TRIES:
                self._change(kept, handled=True)

    def _change(self, kept: Kept[Incident], **changes: bool) -> None:
        if any(getattr(kept.item, key) != value for key, value in changes.items()):
            kept.item = kept.item.model_copy(update=changes)
            self._history.save(kept)

    def _file(self, incident: Incident, *, is_own: bool) -> int:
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
            "handled": first.handled and (incident.handled or (bool(first.peer) and incident.time <= first.time)),
        }
        kept.item = first.model_copy(
            update=later | ({"fix": incident.fix} if is_own and incident.cause == first.cause else {})
        )
        self._history.save(kept)
        self._table.put(incident.uid, kept.serial, kept)
        return kept.item.count - first.count

    def _announce(self, incident: Incident) -> None:
        if incident.kind == "node":
            return  # It came as an event.
        self._events.publish(
            Event(
                kind="refusal" if incident.kind == "refused" else "incident",
                holder=holder_name(incident.pid) if incident.pid else f"uid:{incident.uid}",
                reason=incident.cause,
                **incident.model_dump(include={"device", "port", "uid", "command", "job", "detail", "fix"}),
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
                self._change(kept, handled=True)

    def _enter(self, kept: Kept[Incident]) -> None:
        incident = kept.item
        self._latest[_key(incident)] = kept
        self._by_pid.setdefault(incident.pid, {})[kept.serial] = kept
        self._by_job.setdefault(incident.job, {})[kept.serial] = kept
        (group := self._by_job_and_user.setdefault((incident.job, incident.uid), {}))[kept.serial] = kept
        if len(group) > MAX_INCIDENTS_OF_ONE_JOB:
            # When a switch fails, the first of all that follow is the one that matters.
            self._forget(self._table.pop(next(islice(group, MAX_INCIDENTS_OF_ONE_JOB // 10, None))))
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
