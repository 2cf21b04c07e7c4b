"""A device's page in the books."""

from dataclasses import dataclass, field

from rdmad.policy.shares import Shares


@dataclass(slots=True, eq=False)
class DeviceAccount:
    device_id: str
    max_qp: int = 0
    max_mr: int = 0
    # What programs outside rdmad hold counts against the device's limits, never against a budget.
    unmanaged_qps: int = 0
    unmanaged_mrs: int = 0
    qp_shares: Shares = field(default_factory=Shares)
    mr_shares: Shares = field(default_factory=Shares)  # Of rings. What a holder says of its own buffers is not here.
    work_requests: int = 0
    queue_bytes: int = 0
    unpooled_bytes: int = 0

    @property
    def qps(self) -> int:
        return self.qp_shares.total

    @property
    def mrs(self) -> int:
        return self.mr_shares.total
