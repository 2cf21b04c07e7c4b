"""Why a rung was refused, and so why a connection is on TCP."""

from enum import StrEnum
from typing import NamedTuple


class Reason(StrEnum):
    NO_MEMORY = "no_memory"
    MEMLOCK = "memlock"
    QUEUE_BUDGET = "queue_budget"
    POOL_BUDGET = "pool_budget"
    QUOTA_BYTES = "quota_bytes"
    DEVICE_LIMIT = "device_limit"

    QP_COUNT = "qp_count"
    QUOTA_COUNT = "quota_count"
    CGROUP_LIMIT = "cgroup_limit"
    FD_LIMIT = "fd_limit"
    INLINE_UNSUPPORTED = "inline_unsupported"
    DEVICE_ERROR = "device_error"
    DEVICE_RESTING = "device_resting"
    PORT_DOWN = "port_down"
    NO_DEVICE = "no_device"
    BUSY = "busy"
    PEER_DECLINED = "peer_declined"
    PATH_FAILED = "path_failed"
    NO_DAEMON = "no_daemon"
    OFFER_LAPSED = "offer_lapsed"
    OTHER_FABRIC = "other_fabric"
    NO_PARTITION = "no_partition"


# Smaller queues can cure these, and no others.
HALVING_REASONS = frozenset(
    {Reason.NO_MEMORY, Reason.MEMLOCK, Reason.QUEUE_BUDGET, Reason.POOL_BUDGET, Reason.QUOTA_BYTES, Reason.DEVICE_LIMIT}
)


class Refusal(NamedTuple):
    reason: Reason
    detail: str
