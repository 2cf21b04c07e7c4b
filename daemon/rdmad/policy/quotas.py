"""Quotas: who falls under which, and what each has left."""

from dataclasses import dataclass, field
from typing import NamedTuple
from weakref import WeakValueDictionary

from rdmad.policy import config
from rdmad.policy.budget import Budget
from rdmad.protocol.reasons import Reason, Refusal

NO_LIMIT_BYTES = 1 << 62


class Identity(NamedTuple):
    http_name: str | None = None
    uid: int | None = None
    user: str | None = None
    cgroups: tuple[str, ...] = ()  # One for each hierarchy.
    job: str | None = None


def is_within(cgroup: str, ancestor: str) -> bool:
    return f"{cgroup}/".startswith(f"{ancestor}/")


def matches(settings: config.Quota, who: Identity) -> bool:
    if settings.each and not who.job:
        return False
    if settings.cgroup is not None:
        return any(is_within(cgroup, settings.cgroup) for cgroup in who.cgroups)
    if settings.user is not None:
        return who.uid is not None and str(settings.user) in (str(who.uid), who.user)
    return settings.holder is None or settings.holder == who.http_name


def memlock_bytes_for(settings: config.Config, who: Identity, host_bytes: int) -> int:
    """What a process's limit is to be raised to. 0 if no quota says."""
    quotas = [] if settings.monitor_only else settings.quota
    return max((each.memlock.of(host_bytes) for each in quotas if each.memlock and matches(each, who)), default=0)


def kernel_limits(settings: config.Config) -> dict[str, dict[str, int]]:
    """What rdma.max is to say, by cgroup."""
    limits: dict[str, dict[str, int]] = {}
    for quota in () if settings.monitor_only else settings.quota:
        if quota.cgroup and quota.has_kernel_limits:
            limits.setdefault(quota.cgroup, {}).update(
                quota.model_dump(include={"hca_handle", "hca_object"}, exclude_none=True)
            )
    return limits


@dataclass(slots=True, eq=False, weakref_slot=True)
class Quota:
    """It is shared by all the holders that it matches. With `each`, it is only the pattern for each job's own."""

    settings: config.Quota
    budget: Budget
    connections: int = 0
    waiting: int = 0  # Programs under `rdmactl run` that wait for others to give back their leases.
    job: str | None = None
    # A job's own lasts for as long as one of its holders refers to it.
    by_job: "WeakValueDictionary[str, Quota]" = field(default_factory=WeakValueDictionary)

    @classmethod
    def of(cls, settings: config.Quota, host_bytes: int) -> "Quota":
        limit_bytes = settings.bytes.of(host_bytes) if settings.bytes else NO_LIMIT_BYTES
        return cls(settings, Budget(f"the quota of {settings.subject}", Reason.QUOTA_BYTES, limit_bytes))

    def share_of(self, who: Identity) -> "Quota":
        if not (self.settings.each and who.job):
            return self
        if not (own := self.by_job.get(who.job)):
            budget = Budget(f"the quota of job {who.job}", Reason.QUOTA_BYTES, self.budget.limit_bytes)
            own = self.by_job[who.job] = Quota(self.settings, budget, job=who.job)
        return own

    def fullest(self) -> "Quota":
        return max([self, *self.by_job.values()], key=lambda each: (each.budget.used_bytes, each.connections))

    def refusal_of_count(self) -> Refusal | None:
        limit = self.settings.connections
        if limit is None or self.connections < limit:
            return None
        return Refusal(Reason.QUOTA_COUNT, f"{self.budget.name} is used up, with {self.connections} of {limit} on RDMA")
