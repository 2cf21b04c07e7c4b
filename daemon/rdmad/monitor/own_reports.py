"""What a program under `rdmactl run` says of itself, as a trace. It waits meanwhile, so procfs still has the rest."""

import asyncio
import errno
import time

from rdmad.broker.records import Holder
from rdmad.devices.device import Device
from rdmad.host import cgroups
from rdmad.host.process import Facts, pinned_size
from rdmad.protocol.runs import RunFailure
from rdmad.protocol.traces import MAX_HIERARCHIES, MAX_PATH_CHARACTERS, FullCgroup, Pinning, Queues, Trace
from rdmad.verbs.interface import Caps

SMALLEST_CQE_BYTES = 32


def arrival(pid: int | None, uid: int | None, facts: Facts) -> Trace:
    return Trace(
        time=time.time(),
        pid=pid,
        uid=uid or 0,
        user=facts.user,
        command=facts.command or None,
        cgroup=facts.cgroup and facts.cgroup[:MAX_PATH_CHARACTERS],
        vouched_cgroups=[each[:MAX_PATH_CHARACTERS] for each in facts.place.vouched[:MAX_HIERARCHIES]],
        call="ibv_open_device",
        pinned_bytes=facts.pinned_bytes,
    )


def _ring_bytes(failure: RunFailure, device: Device | None) -> int:
    """The least that a queue takes, on a driver that is known."""
    if not device or not device.profile.is_known:
        return 0
    if failure.call == "ibv_create_qp":
        return sum(ring.size_bytes for ring in device.profile.rings(Caps(**dict(failure.asked))))
    return failure.asked.recv_wr * SMALLEST_CQE_BYTES * (failure.call == "ibv_create_cq")


def _full_cgroup(cgroup: str, failure: RunFailure) -> FullCgroup | None:
    resource = "hca_handle" if failure.call == "ibv_open_device" else "hca_object"
    for each in cgroups.tightest_limits_over(cgroups.rdma_root(cgroups.ROOT), cgroup):
        if (each.device, each.resource) == (failure.device, resource) and each.used >= each.limit:
            return FullCgroup(
                cgroup=each.cgroup[:MAX_PATH_CHARACTERS], resource=resource, limit=each.limit, used=each.used
            )
    return None


async def trace_of(failure: RunFailure, holder: Holder, device: Device | None) -> Trace:
    asked, facts = failure.asked, holder.facts
    ring_bytes = min(_ring_bytes(failure, device), (1 << 64) - 1)
    is_pinned = bool(device and device.profile.queues_are_locked and not failure.mapping_bytes)
    size_bytes = failure.size_bytes or ring_bytes * is_pinned
    # The library has raised the soft limit to the hard one.
    pinning = Pinning(
        size_bytes=min(size_bytes, (1 << 64) - 1),
        needed_bytes=pinned_size(failure.address, size_bytes),
        limit_bytes=facts.memlock_bytes,
        hard_limit_bytes=facts.memlock_bytes,
    )
    queues = Queues(
        send_wr=asked.send_wr, recv_wr=asked.recv_wr, sge=max(asked.send_sge, asked.recv_sge), inline=asked.inline
    )
    cgroup = facts.place.rdma if failure.errno == errno.EAGAIN else None
    return arrival(holder.pid, holder.uid, facts).model_copy(
        update={
            "call": failure.call,
            "device": failure.device,
            # Some providers fail with errno at 0.
            "errno": None if failure.status else failure.errno if failure.errno in errno.errorcode else errno.EINVAL,
            "status": failure.status or None,
            "path": failure.path,
            "network_namespace": failure.network_namespace or None,
            "count": max(failure.count, 1),
            "queues": queues if asked.send_wr or asked.recv_wr else None,
            "pinning": pinning if size_bytes else None,
            "own_limits": failure.limits,
            "mapping_bytes": failure.mapping_bytes or ring_bytes,
            "full_cgroup": await asyncio.to_thread(_full_cgroup, cgroup, failure) if cgroup else None,
        }
    )
