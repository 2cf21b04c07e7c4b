"""Quotas, and what each has left."""

from dataclasses import dataclass, field
from weakref import WeakValueDictionary

from rdmad.config import settings as config
from rdmad.policy.budget import Budget
from rdmad.protocol.identity import Identity
from rdmad.protocol.reasons import Reason, Refusal

NO_LIMIT_BYTES = 1 << 62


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
