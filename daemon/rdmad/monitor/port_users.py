"""Which processes have QPs on which ports, or have just had. The tracer knows first, and the census who lets go."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

from rdmad.monitor.census import Entry
from rdmad.monitor.own_reports import arrival
from rdmad.protocol.identity import job_of
from rdmad.protocol.traces import Retries, Trace
from rdmad.runtime.fair_table import FairTable

MAX_USERS = 16_384
# It outlasts a reading of the counters, and the time until a port's fall is noticed.
KEPT_SECONDS = 15

PortName = tuple[str, int]


@dataclass(slots=True)
class User:
    caller: Trace  # Who it is, and no more.
    job: str | None
    heard_at: float
    ports: dict[PortName, float | None] = field(default_factory=dict)  # With when it let go.
    retries: Retries | None = None
    stopped_qps: int = 0  # Those that it has moved to the error state itself.
    failed_qps: dict[PortName, int] = field(default_factory=dict)  # At the last survey.
    has_had_qps: bool = False
    uses_devx: bool = False  # The census does not list such QPs.
    falls_back: bool = False  # It uses rdmad's library, which goes on over TCP.
    wait_status: int | None = None

    def let_go(self, ports: Iterable[PortName], at: float) -> None:
        self.ports |= {port: at for port in ports if self.ports[port] is None}


def _counts(entry: Entry, prefix: str) -> dict[PortName, int]:
    return {
        (device, int(name.removeprefix(prefix))): count
        for device, objects in (entry.seen.objects if entry.seen else {}).items()
        for name, count in objects.items()
        if name.startswith(prefix) and count
    }


class PortUsers:
    def __init__(self) -> None:
        self.used_by_kernel: set[PortName] = set()  # With RC QPs, as for NFS.
        self._by_pid: FairTable[int, User] = FairTable(MAX_USERS)
        self._by_job: dict[str | None, dict[int, User]] = {}

    def __iter__(self) -> Iterator[User]:
        return self._by_pid.values()

    def is_at_work(self, job_id: str) -> bool:
        return any(user.wait_status is None for user in self._by_job.get(job_id, {}).values())

    def find(self, pid: int | None) -> User | None:
        return self._by_pid.get(pid or 0)

    def of(self, trace: Trace) -> User:
        name, pid = job_of(tuple(trace.vouched_cgroups)), trace.pid or 0
        job_id, user = name.id if name else None, self._by_pid.get(pid)
        if not user or user.wait_status is not None or (user.job, user.caller.uid) != (job_id, trace.uid):
            if user:
                self._forget(self._by_pid.pop(pid))
            user = User(trace.caller_only(), job_id, trace.time)
            self._by_job.setdefault(job_id, {})[pid] = user
            if evicted := self._by_pid.put(trace.uid, pid, user):
                self._forget(evicted)
        user.heard_at = max(user.heard_at, trace.time)
        return user

    def _forget(self, user: User) -> None:
        del self._by_job[user.job][user.caller.pid or 0]
        if not self._by_job[user.job]:
            del self._by_job[user.job]

    def update(self, entries: list[Entry], surveyed_at: float) -> list[tuple[User, PortName, int]]:
        """Counts the QPs that have now been in the error state for two surveys, and not by their program's will."""
        self.used_by_kernel = set()
        held: dict[int | None, Entry] = {}
        for entry in entries:
            if entry.seen and isinstance(owner := entry.seen.owner, int):
                held[owner] = entry
                if not self.find(owner):
                    self.of(arrival(owner, entry.uid, entry.facts)).heard_at = 0
            else:
                self.used_by_kernel.update(_counts(entry, "rc_qps_on_"))
        failed = []
        for user in [each for each in self if each.heard_at < surveyed_at]:
            if (found := held.get(user.caller.pid)) and user.wait_status is None:
                failed += self._compare(user, found, surveyed_at)
            elif not found:
                user.let_go(user.ports, surveyed_at)
            user.ports = {port: at for port, at in user.ports.items() if at is None or at > surveyed_at - KEPT_SECONDS}
            if user.heard_at < surveyed_at - KEPT_SECONDS:
                self._forget(self._by_pid.pop(user.caller.pid or 0))
        return failed

    @staticmethod
    def _compare(user: User, entry: Entry, surveyed_at: float) -> list[tuple[User, PortName, int]]:
        in_use, before = _counts(entry, "qps_on_"), user.failed_qps
        devices = entry.seen.objects if entry.seen and user.uses_devx else ()
        user.let_go([port for port in user.ports if port not in in_use and port[0] not in devices], surveyed_at)
        user.ports |= dict.fromkeys(in_use)
        user.has_had_qps |= bool(in_use)
        user.heard_at, user.failed_qps = surveyed_at, _counts(entry, "failed_on_")
        lasting = {port: min(count, before.get(port, 0)) for port, count in user.failed_qps.items()}
        news = [(user, port, count - user.stopped_qps) for port, count in lasting.items() if count > user.stopped_qps]
        user.stopped_qps += sum(count for _, _, count in news)
        return news
