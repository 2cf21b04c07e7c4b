"""Quotas: who falls under which, and what each has left."""

from dataclasses import dataclass
from typing import NamedTuple

from rdmad.policy import config
from rdmad.policy.budget import Budget
from rdmad.protocol.reasons import Reason, Refusal

NO_LIMIT_BYTES = 1 << 62


class Identity(NamedTuple):
    http_name: str | None = None
    uid: int | None = None
    user: str | None = None
    cgroup: str | None = None


@dataclass(slots=True, eq=False)
class Quota:
    """It is shared by all the holders that it matches."""

    settings: config.Quota
    budget: Budget
    connections: int = 0

    @classmethod
    def of(cls, settings: config.Quota, host_bytes: int) -> "Quota":
        limit_bytes = settings.bytes.of(host_bytes) if settings.bytes else NO_LIMIT_BYTES
        return cls(settings, Budget(f"the quota of {settings.subject}", Reason.QUOTA_BYTES, limit_bytes))

    def matches(self, who: Identity) -> bool:
        settings = self.settings
        if settings.cgroup is not None:
            return who.cgroup is not None and f"{who.cgroup}/".startswith(f"{settings.cgroup}/")
        if settings.user is not None:
            return who.uid is not None and str(settings.user) in (str(who.uid), who.user)
        return settings.holder == who.http_name

    def refusal_of_count(self) -> Refusal | None:
        limit = self.settings.connections
        if limit is None or self.connections < limit:
            return None
        return Refusal(Reason.QUOTA_COUNT, f"{self.budget.name} is used up, with {self.connections} of {limit} on RDMA")
