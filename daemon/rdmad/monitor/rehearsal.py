"""Made-up traces for the `refuse` fault. From there on they are treated as real ones are."""

import errno
import os
import secrets
import time
from collections.abc import Iterator
from ipaddress import IPv6Address

from rdmad.devices.device import Device
from rdmad.diagnosis.causes.cause import Way
from rdmad.diagnosis.causes.connections import COMPLETION
from rdmad.policy.gids import choose_gid
from rdmad.protocol.devices import Fault
from rdmad.protocol.traces import EXIT, FullCgroup, Pinning, QpPath, Queues, Retries, Trace
from rdmad.verbs.interface import Status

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
    "gid_unusable": {"call": "ibv_modify_qp", "errno": errno.ENODATA},
    "no_route": {"call": "ibv_modify_qp", "errno": errno.ETIMEDOUT},
    "not_registrable": {"call": "ibv_reg_mr", "errno": errno.EFAULT},
    "peer_unreachable": {"call": COMPLETION, "status": Status.RETRY_EXC_ERR},
    "peer_not_ready": {"call": COMPLETION, "status": Status.RNR_RETRY_EXC_ERR},
    "remote_access": {"call": COMPLETION, "status": Status.REM_ACCESS_ERR},
    "mtu_mismatch": {"call": COMPLETION, "status": Status.REM_INV_REQ_ERR},
    "port_down": {"call": COMPLETION, "status": Status.WR_FLUSH_ERR},
}
_MADE_UP_PIDS = range(1 << 22, 1 << 23)  # Above any that the kernel gives.
_PEER, _EMPTY_SLOT = IPv6Address("::ffff:192.0.2.99"), 255


def made_up_traces(fault: Fault, device: Device) -> Iterator[tuple[Trace, Way]]:
    """A program opens the device, connects if it gets that far, fails, and exits with status 1."""
    caller = {"pid": secrets.choice(_MADE_UP_PIDS), "uid": os.geteuid(), "command": "simulated", "device": device.name}
    caller |= {"cgroup": fault.cgroup, "vouched_cgroups": [fault.cgroup]}
    port = next(iter(device.ports.values()))
    gid_index = choose_gid(port.gids, None).index if port.gids and fault.cause != "gid_unusable" else _EMPTY_SLOT
    path = QpPath(port=port.number, gid_index=gid_index, peer_gid=_PEER, mtu=port.mtu)
    evidence = _EVIDENCE[fault.cause] | {"count": max(fault.count, 1)}
    if evidence["call"] in ("ibv_modify_qp", COMPLETION):
        evidence["path"] = path
    if fault.cause == "cgroup_limit":
        evidence["full_cgroup"] = FullCgroup(cgroup=fault.cgroup, resource="hca_object", limit=20, used=20)
    connected: dict[str, object] = {"call": "ibv_modify_qp", "path": path, "retries": Retries(timeout=20, retry_cnt=7)}
    steps: list[dict[str, object]] = [{"call": "ibv_open_device"}, *[connected] * ("status" in evidence), evidence]
    steps.append({"call": EXIT, "wait_status": 1 << 8})
    is_down, has_route = fault.cause == "port_down", fault.cause != "no_route"
    way = Way(port, sees_all_gids=True, is_down=is_down, has_route=has_route, knows_all_routes=True)
    for step in steps:
        yield Trace.model_validate({"time": time.time(), **caller, **step}), way
