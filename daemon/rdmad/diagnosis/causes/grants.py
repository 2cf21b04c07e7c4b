"""Why the broker or the library gives a connection less than it asked for. No failed call shows these."""

from rdmad.diagnosis.causes.cause import Cause
from rdmad.protocol.reasons import Reason

CAUSES = [
    Cause(
        Reason.NO_MEMORY,
        "The driver had no memory for the queues, or the device has no memory regions left.",
        "Check the host's free memory, the program's address-space limit and `dmesg`. Lower the budgets, so that "
        "they refuse first.",
    ),
    Cause(
        Reason.QUEUE_BUDGET,
        "The host's budget for queue memory is used up.",
        "Find the large users with `rdmactl holders`, or raise `sizing.queue_memory`.",
    ),
    Cause(
        Reason.POOL_BUDGET,
        "The host's pool of buffers is used up.",
        "See `rdmactl pool`. Raise `pool.limit`, or ask for a smaller `block_size`.",
    ),
    Cause(
        Reason.QUOTA_BYTES,
        "A quota on bytes is used up.",
        "Free some memory, or raise the quota. The detail names it, and `rdmactl status` shows its use.",
    ),
    Cause(
        Reason.QUOTA_COUNT,
        "A quota on connections is used up.",
        "Close some, or raise it.",
    ),
    Cause(
        Reason.DEVICE_ERROR,
        "A call to the device failed for another cause, or the request has too many scatter entries.",
        "Check `dmesg`, and the program's access to `/dev/infiniband`. The detail names the call.",
    ),
    Cause(
        Reason.DEVICE_RESTING,
        "The device kept failing, even for the daemon's own probe, and gets no grants for now.",
        "Check the driver and firmware. The daemon probes again by itself.",
    ),
    Cause(
        Reason.NO_DEVICE,
        "The device is absent or was removed, or rdmad may not use it.",
        "Run `rdmactl devices`, which says why a device gets no grants: it is unsupported, excluded or in "
        "`devices.no_grants`, or `monitor_only` is set. If it is not listed, check `dmesg`.",
    ),
    Cause(
        Reason.BUSY,
        "The setup is slow, no setup slot came free in time, or the daemon is at one of its limits.",
        "It moves to RDMA by itself. If it lasts, the detail says what is awaited: check `dmesg` for the device, "
        "or raise `admission.setups_per_device`.",
    ),
    Cause(
        Reason.OFFER_LAPSED,
        "The program did not set up its queue pair in time.",
        "Look for a stopped process or a blocked event loop, or raise `admission.offer_seconds`.",
    ),
    Cause(
        Reason.PEER_DECLINED,
        "The other end has no RDMA.",
        "Act on that host. The detail has its reason.",
    ),
    Cause(
        Reason.PATH_FAILED,
        "Both ends had a queue pair, but traffic did not pass.",
        "Check routes between the two GIDs, the traffic class, and that UDP port 4791 is open for RoCE v2.",
    ),
    Cause(
        Reason.OTHER_FABRIC,
        "The ends have no fabric or partition in common.",
        "Cable the hosts to one network, or give them the same `pkey`. The detail names both.",
    ),
    Cause(
        Reason.NO_PARTITION,
        "No port is in the partition that was asked for.",
        "Check the key, and the subnet manager's partitions.",
    ),
    Cause(
        Reason.NO_DAEMON,
        "The library cannot reach rdmad, gets no answer, or may take no grants.",
        "Start it, and check that the user is in the socket's group. Only the program sees this reason.",
    ),
]
