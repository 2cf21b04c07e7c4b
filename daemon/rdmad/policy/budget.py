"""A limit in bytes."""

from dataclasses import dataclass

from rdmad.protocol.reasons import Reason, Refusal
from rdmad.protocol.text import size_text

# The share of a byte budget that any rung may use. The rest is for last rungs, so that late comers still get RDMA.
OPEN_SHARE = 0.75


@dataclass(slots=True)
class Budget:
    name: str
    reason: Reason
    limit_bytes: int
    used_bytes: int = 0

    def refusal(self, more_bytes: int, *, last_rung: bool) -> Refusal | None:
        total = self.used_bytes + more_bytes
        if more_bytes <= 0 or total <= self.limit_bytes * (1 if last_rung else OPEN_SHARE):
            return None
        kept = "; its last quarter is kept for the smallest rungs" if total <= self.limit_bytes else ""
        use = f"{size_text(self.used_bytes)} of {size_text(self.limit_bytes)}"
        return Refusal(self.reason, f"needs {size_text(more_bytes)} of {self.name}, which is at {use}{kept}")
