"""A made-up trace for the `refuse` fault. From there on it is treated as a real one is."""

import errno
import os
import secrets
import time

from rdmad.protocol.devices import Fault
from rdmad.protocol.traces import FullCgroup, Pinning, Queues, Trace

# The fault's causes, each as the kernel would show it.
_EVIDENCE: dict[str, dict[str, object]] = {
    "memlock": {
        "call": "ibv_reg_mr",
        "errno": errno.ENOMEM,
        "pinned_bytes": 6 << 20,
        "pinning": Pinning(size_bytes=128 << 20, needed_bytes=128 << 20, limit_bytes=8 << 20, hard_limit_bytes=8 << 20),
    },
    "cgroup_limit": {"call": "ibv_create_qp", "errno": errno.EAGAIN},
    "unknown": {"call": "ibv_create_qp", "errno": errno.ENOMEM, "queues": Queues(send_wr=128, recv_wr=512)},
}
_MADE_UP_PIDS = range(1 << 22, 1 << 23)  # Above any that the kernel gives.


def made_up_trace(fault: Fault, device_name: str) -> Trace:
    full = FullCgroup(cgroup=fault.cgroup, resource="hca_object", limit=20, used=20)
    return Trace.model_validate(
        {
            "time": time.time(),
            "pid": secrets.choice(_MADE_UP_PIDS),
            "uid": os.geteuid(),
            "command": "simulated",
            "cgroup": fault.cgroup,
            "vouched_cgroups": [fault.cgroup],
            "device": device_name,
            "count": max(fault.count, 1),
            "full_cgroup": full if fault.cause == "cgroup_limit" else None,
            **_EVIDENCE[fault.cause],
        }
    )
