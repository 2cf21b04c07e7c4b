"""A device's page in the books."""

from dataclasses import dataclass


@dataclass(slots=True, eq=False)
class DeviceAccount:
    device_id: str
    max_qp: int = 0
    max_mr: int = 0
    # What programs outside rdmad hold counts against the device's limits, never against a budget.
    unmanaged_qps: int = 0
    unmanaged_mrs: int = 0
    qps: int = 0
    mrs: int = 0
    work_requests: int = 0
    queue_bytes: int = 0
    unpooled_bytes: int = 0
