"""A limit in bytes."""

from dataclasses import dataclass, field

from rdmad.policy.shares import Owner, Shares
from rdmad.protocol.reasons import Reason, Refusal
from rdmad.protocol.text import size_text

# The share of a byte budget that any rung may use. The rest is for last rungs, so that late comers still get RDMA.
OPEN_SHARE = 0.75


@dataclass(slots=True)
class Budget:
    name: str
    reason: Reason
    limit_bytes: int
    shares: Shares = field(default_factory=Shares)

    @property
    def used_bytes(self) -> int:
        return self.shares.total

    @property
    def fullest_ratio(self) -> float:
        return self.shares.fullest_ratio(self.limit_bytes)

    def refusal(self, more_bytes: int, *, last_rung: bool, owner: Owner = None) -> Refusal | None:
        if more_bytes <= 0:
            return None
        refusal = self._beyond(self.name, self.shares.total, self.limit_bytes, more_bytes, last_rung)
        if refusal or owner is None:
            return refusal
        own_bytes, most_bytes = self.shares.held_by(owner), self.shares.most_for(owner, self.limit_bytes)
        return self._beyond(f"the user's share of {self.name}", own_bytes, most_bytes, more_bytes, last_rung)

    def _beyond(self, name: str, used_bytes: int, limit_bytes: int, more_bytes: int, last_rung: bool) -> Refusal | None:
        total = used_bytes + more_bytes
        if total <= limit_bytes * (1 if last_rung else OPEN_SHARE):
            return None
        kept = "; its last quarter is kept for the smallest rungs" if total <= limit_bytes else ""
        use = f"{size_text(used_bytes)} of {size_text(limit_bytes)}"
        return Refusal(self.reason, f"needs {size_text(more_bytes)} of {name}, which is at {use}{kept}")
