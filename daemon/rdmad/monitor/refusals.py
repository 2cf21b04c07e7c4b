"""The calls that the kernel has refused, each with its cause and its fix."""

import time
from collections import Counter
from collections.abc import Callable, Iterable
from typing import Any

from rdmad.broker.processes import holder_name
from rdmad.broker.records import Holder
from rdmad.monitor.history import MAX_AGE_SECONDS, History, Kept
from rdmad.policy.causes import Cause, detail_of
from rdmad.policy.fair_table import FairTable
from rdmad.protocol.base import errno_name
from rdmad.protocol.events import Event
from rdmad.protocol.jobs import RefusedCall
from rdmad.protocol.traces import Trace

MAX_REFUSALS = 5000
# Many pods run as one user, so a job is bounded too: for each user in it, since many share a unit such as cron's.
MAX_REFUSALS_OF_ONE_JOB = 500
# The same failure in the same process within this time is a repeat.
REPEAT_SECONDS = 600
# A holder's report and the kernel's record of one failure come by different ways, in either order.
REPORT_SECONDS = 5
MAX_REPORTS_REMEMBERED = 1024

_CALL_OF_STAGE = {"open": "ibv_open_device", "register": "ibv_reg_mr"}

Key = tuple[object, ...]


def _key(call: RefusedCall) -> Key:
    return call.pid, call.uid, call.command, call.job, call.device, call.call, call.errno, call.cause


class Refusals:
    def __init__(self, history: History, publish: Callable[[Event], None]) -> None:
        self.totals: Counter[tuple[str, str]] = Counter()  # By call and cause, since the daemon started.
        self._history, self._publish = history, publish
        self._table: FairTable[int, Kept[RefusedCall]] = FairTable(MAX_REFUSALS)
        self._by_job: dict[str | None, dict[int, Kept[RefusedCall]]] = {}
        self._by_job_and_user: dict[tuple[str | None, int], dict[int, Kept[RefusedCall]]] = {}
        self._latest: dict[Key, Kept[RefusedCall]] = {}
        self._by_pid: dict[int | None, dict[int, Kept[RefusedCall]]] = {}
        self._reports: FairTable[Key, float] = FairTable(MAX_REPORTS_REMEMBERED)
        # The kernel and a program under `rdmactl run` may both tell of one failure, and it counts once.
        self._counts_by_source: dict[int, tuple[int, int]] = {}

    def restore(self) -> None:
        self._table = FairTable(MAX_REFUSALS)
        self._by_job, self._by_job_and_user, self._latest, self._by_pid = {}, {}, {}, {}
        for kept in self._history.loaded(RefusedCall):
            self._enter(kept)

    def of_job(self, job_id: str | None) -> Iterable[Kept[RefusedCall]]:
        """Oldest first. With no id, all of them."""
        return self._table.values() if job_id is None else self._by_job.get(job_id, {}).values()

    def has_any(self, job_id: str, uid: int | None) -> bool:
        return (job_id, uid) in self._by_job_and_user

    def add(self, trace: Trace, job_id: str | None, cause: Cause, *, simulated: bool, is_own: bool) -> int:
        """Gives how many failures were news. `is_own`: the program itself says that the call has failed for good."""
        error = errno_name(trace.errno or 0)
        reported_at = self._reports.get((trace.pid, trace.uid, trace.call, error)) or 0
        call = RefusedCall(
            time=trace.time,
            first_time=trace.time,
            job=job_id,
            simulated=simulated,
            errno=error,
            cause=cause.reason,
            size_bytes=trace.pinning.size_bytes if trace.pinning else None,
            limit=cause.limit,
            limit_value=cause.limit_value,
            limit_used=cause.limit_used,
            handled=not is_own and abs(trace.time - reported_at) < REPORT_SECONDS,
            detail=detail_of(trace, cause),
            fix=cause.fix,
            **{
                key: getattr(trace, key)
                for key in ("count", "pid", "command", "user", "uid", "cgroup", "device", "call")
            },
        )
        kept = self._latest.get(_key(call))
        if kept and abs(call.time - kept.item.time) < REPEAT_SECONDS:
            more = self._repeat(kept, call, is_own=is_own)
        else:
            self._history.save(kept := Kept(self._history.next_serial(), call))
            if is_own:
                self._counts_by_source[kept.serial] = 0, call.count
            self._enter(kept)
            self._announce(call)
            more = call.count
        self.totals[call.call, call.cause] += more
        return more

    def _repeat(self, kept: Kept[RefusedCall], call: RefusedCall, *, is_own: bool) -> int:
        """The first one's figures stay, since it is the one that the program tripped over."""
        first = kept.item
        traced, told = self._counts_by_source.get(kept.serial, (first.count, 0))
        counts = (traced, told + call.count) if is_own else (traced + call.count, told)
        if counts[1]:
            self._counts_by_source[kept.serial] = counts
        later = {"time": max(call.time, first.time), "count": max(counts), "handled": first.handled and call.handled}
        kept.item = first.model_copy(update=later | ({"fix": call.fix} if is_own else {}))
        self._history.save(kept)
        self._table.put(call.uid, kept.serial, kept)
        return kept.item.count - first.count

    def _announce(self, call: RefusedCall) -> None:
        self._publish(
            Event(
                kind="refusal",
                holder=holder_name(call.pid) if call.pid else f"uid:{call.uid}",
                reason=call.cause,
                **call.model_dump(include={"device", "uid", "command", "job", "detail", "fix"}),
            )
        )

    def note_report(self, holder: Holder, stage: str, error_number: int) -> None:
        """A holder has told the broker of a failed call, and so goes down the ladder or does without."""
        key, now = (
            (holder.pid, holder.uid, _CALL_OF_STAGE.get(stage, f"ibv_{stage}"), errno_name(error_number)),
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

    def _enter(self, kept: Kept[RefusedCall]) -> None:
        call = kept.item
        self._latest[_key(call)] = kept
        self._by_pid.setdefault(call.pid, {})[kept.serial] = kept
        self._by_job.setdefault(call.job, {})[kept.serial] = kept
        (group := self._by_job_and_user.setdefault((call.job, call.uid), {}))[kept.serial] = kept
        if len(group) > MAX_REFUSALS_OF_ONE_JOB:
            self._forget(self._table.pop(next(iter(group))))
        if evicted := self._table.put(call.uid, kept.serial, kept):
            self._forget(evicted)

    def _forget(self, kept: Kept[RefusedCall]) -> None:
        call = kept.item
        if self._latest.get(_key(call)) is kept:
            del self._latest[_key(call)]
        self._counts_by_source.pop(kept.serial, None)
        _remove(self._by_pid, call.pid, kept.serial)
        _remove(self._by_job, call.job, kept.serial)
        _remove(self._by_job_and_user, (call.job, call.uid), kept.serial)
        self._history.delete(kept)

    def expire(self, now: float) -> None:
        for kept in [each for each in self._table.values() if each.item.time < now - MAX_AGE_SECONDS]:
            self._forget(self._table.pop(kept.serial))


def _remove(index: dict[Any, dict[int, Kept[RefusedCall]]], key: object, serial: int) -> None:
    del index[key][serial]
    if not index[key]:
        del index[key]
