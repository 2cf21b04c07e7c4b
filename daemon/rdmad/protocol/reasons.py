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


class Advice(NamedTuple):
    meaning: str
    fix: str


# In an operator's words. A test holds the tables in docs/fallback-reasons.md equal to this.
ADVICE = {
    Reason.NO_MEMORY: Advice(
        "The driver had no memory for the queues, or the device has no memory regions left.",
        "Check the host's free memory, the program's address-space limit and `dmesg`. Lower the budgets, so that they"
        " refuse first.",
    ),
    Reason.MEMLOCK: Advice(
        "The program reached its limit on locked memory.",
        "Raise it: `ulimit -l`, or the service's or container's setting. Below 2 MiB no slab fits.",
    ),
    Reason.QUEUE_BUDGET: Advice(
        "The host's budget for queue memory is used up.",
        "Find the large users with `rdmactl holders`, or raise `sizing.queue_memory`.",
    ),
    Reason.POOL_BUDGET: Advice(
        "The host's pool of buffers is used up.",
        "See `rdmactl pool`. Raise `pool.limit`, or ask for a smaller `block_size`.",
    ),
    Reason.QUOTA_BYTES: Advice(
        "A quota on bytes is used up.",
        "Free some memory, or raise the quota. The detail names it, and `rdmactl status` shows its use.",
    ),
    Reason.DEVICE_LIMIT: Advice(
        "The queues are deeper than the device takes.",
        "Stay within DEEPEST in `rdmactl devices`, or lower the floors.",
    ),
    Reason.QP_COUNT: Advice(
        "The device has no queue pairs left.",
        "Find their owners with `rdmactl holders`; they need not use rdmad.",
    ),
    Reason.QUOTA_COUNT: Advice(
        "A quota on connections is used up.",
        "Close some, or raise it.",
    ),
    Reason.CGROUP_LIMIT: Advice(
        "The program reached an rdma cgroup limit, or the device is out of keys (EAGAIN).",
        "Run `rdmactl doctor`, which names the cgroup that is full.",
    ),
    Reason.FD_LIMIT: Advice(
        "The program or the host is out of file descriptors.",
        "Raise `ulimit -n`, or look for a leak.",
    ),
    Reason.INLINE_UNSUPPORTED: Advice(
        "The program needs more inline data than the device takes.",
        "Lower `min_inline` to INLINE in `rdmactl devices`.",
    ),
    Reason.DEVICE_ERROR: Advice(
        "A call to the device failed for another cause, or the request has too many scatter entries.",
        "Check `dmesg`, and the program's access to `/dev/infiniband`. The detail names the call.",
    ),
    Reason.DEVICE_RESTING: Advice(
        "The device kept failing, even for the daemon's own probe, and gets no grants for now.",
        "Check the driver and firmware. The daemon probes again by itself.",
    ),
    Reason.PORT_DOWN: Advice(
        "The port went down, or no port is active and has an address.",
        "Check the link, and the subnet manager (InfiniBand) or the interface's IP address (RoCE).",
    ),
    Reason.NO_DEVICE: Advice(
        "The device is absent or was removed, or rdmad may not use it.",
        "Run `rdmactl devices`, which says why a device gets no grants: it is unsupported, excluded or in "
        "`devices.no_grants`, or `monitor_only` is set. If it is not listed, check `dmesg`.",
    ),
    Reason.BUSY: Advice(
        "The setup is slow, no setup slot came free in time, or the daemon is at one of its limits.",
        "It moves to RDMA by itself. If it lasts, the detail says what is awaited: check `dmesg` for the device, or "
        "raise `admission.setups_per_device`.",
    ),
    Reason.OFFER_LAPSED: Advice(
        "The program did not set up its queue pair in time.",
        "Look for a stopped process or a blocked event loop, or raise `admission.offer_seconds`.",
    ),
    Reason.PEER_DECLINED: Advice(
        "The other end has no RDMA.",
        "Act on that host. The detail has its reason.",
    ),
    Reason.PATH_FAILED: Advice(
        "Both ends had a queue pair, but traffic did not pass.",
        "Check routes between the two GIDs, the traffic class, and that UDP port 4791 is open for RoCE v2.",
    ),
    Reason.OTHER_FABRIC: Advice(
        "The ends have no fabric or partition in common.",
        "Cable the hosts to one network, or give them the same `pkey`. The detail names both.",
    ),
    Reason.NO_PARTITION: Advice(
        "No port is in the partition that was asked for.",
        "Check the key, and the subnet manager's partitions.",
    ),
    Reason.NO_DAEMON: Advice(
        "The library cannot reach rdmad, gets no answer, or may take no grants.",
        "Start it, and check that the user is in the socket's group. Only the program sees this reason.",
    ),
}
