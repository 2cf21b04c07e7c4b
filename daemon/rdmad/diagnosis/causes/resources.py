"""Why a call that makes something is refused. The first rule that finds its evidence names the cause."""

import errno

from rdmad.diagnosis import advice
from rdmad.diagnosis.causes import connections
from rdmad.diagnosis.causes.cause import Cause, Evidence, Failure, declare
from rdmad.protocol.reasons import Reason
from rdmad.protocol.text import size_text
from rdmad.protocol.traces import OwnLimits, Queues

UNKNOWN = "unknown"
OR_RUN = " Or start it with `rdmactl run`."
UNLESS_UCX = " That cannot help if it uses UCX, whose depth is UCX_RC_TX_QUEUE_LEN."
# A QP this shallow is made only to find the inline limit, as libfabric does.
PROBING_DEPTH = 1
# A QP maps two rings, and a third mapping may come from malloc. Those that it had made are gone again when it fails.
MAPPINGS_OF_ONE_CALL = 4
HEAP_STEP_BYTES = 128 << 10  # What malloc asks for at the least.

_MAKING = ("create_", "alloc_", "reg_", "rereg_", "resize_", "open_", "obj_create", "umem_reg")
# Drivers differ on which of these they give for a size that the device does not take.
_ERRNOS_OF_SIZE = (errno.EINVAL, errno.ENOMEM)
# MLX5_CMD_STAT_LIM_ERR and NO_RES_ERR, in the kernel's mlx5/device.h.
_FIRMWARE_WANTS = {0x8: "a limit is exceeded", 0xF: "it has no resources left"}

CAUSES: list[Cause] = []


def _is_needed(failure: Failure) -> bool:
    """Other calls give the same errnos in passing, as when a library asks how large an answer is."""
    call = failure.trace.call.removeprefix("ibv_").removeprefix("mlx5dv_devx_")
    # A device has little memory of its own, and libraries do without.
    return failure.is_reported or (call.startswith(_MAKING) and call != "alloc_dm")


@declare(
    CAUSES,
    Reason.CGROUP_LIMIT,
    "The program reached an rdma cgroup limit, or the device is out of keys (EAGAIN).",
    "Run `rdmactl doctor`, which names the cgroup that is full.",
)
def _cgroup_limit(failure: Failure) -> Evidence | None:
    trace = failure.trace
    if full := trace.full_cgroup:
        words = f"The cgroup {full.cgroup} has the limit {full.resource}={full.limit}, with {full.used} in use."
        return Evidence(words, advice.cgroup_fix(full.cgroup, full.resource), full.resource, full.limit, full.used)
    if trace.errno == errno.EAGAIN and _is_needed(failure):
        return Evidence("Either an rdma cgroup was at its limit, or the device was out of keys.", certain=False)
    return None


@declare(
    CAUSES,
    Reason.MEMLOCK,
    "The program reached its limit on locked memory.",
    "Raise it: `ulimit -l`, or the service's or container's setting. Below 2 MiB no slab fits.",
)
def _memlock(failure: Failure) -> Evidence | None:
    trace, pinning = failure.trace, failure.trace.pinning
    # A limit of 0 gives EPERM.
    if not pinning or pinning.limit_bytes is None or trace.errno not in (errno.ENOMEM, errno.EPERM):
        return None
    needed_bytes, limit_bytes, hard_bytes = pinning.needed_bytes, pinning.limit_bytes, pinning.hard_limit_bytes
    if trace.pinned_bytes + needed_bytes <= limit_bytes:
        return None
    words = (
        f"It needed {size_text(needed_bytes)} of locked memory, but its memlock limit was {size_text(limit_bytes)}, "
        f"with {size_text(trace.pinned_bytes)} in use."
    )
    fix = advice.memlock_fix(failure.job)
    if hard_bytes is None or trace.pinned_bytes + needed_bytes <= hard_bytes:
        hard = "unlimited" if hard_bytes is None else size_text(hard_bytes)
        quick = "starting it with `rdmactl run` may do, or `ulimit -l $(ulimit -Hl)` before it"
        fix = f"Its hard limit is {hard}, so {quick}. For good: {fix}"
    return Evidence(words, fix, "memlock", limit_bytes, trace.pinned_bytes)


@declare(
    CAUSES,
    Reason.DEVICE_LIMIT,
    "The queues are deeper than the device takes.",
    "Stay within DEEPEST in `rdmactl devices`, or lower the floors.",
)
def _device_limit(failure: Failure) -> Evidence | None:
    trace, device, asked = failure.trace, failure.device, failure.trace.queues or Queues()
    if (firmware := trace.firmware) and firmware.status in _FIRMWARE_WANTS and _is_needed(failure):
        fix = "Have the program make fewer or smaller objects. The adapter's maker can look up the syndrome."
        return Evidence(f"The firmware said that {_FIRMWARE_WANTS[firmware.status]}.", fix)
    if trace.call == "ibv_poll_cq" and trace.errno == errno.EOVERFLOW:
        words = "The CQ had been given fewer, since that many did not fit, and it has overflowed."
        fix = "Have the program spread its QPs over more CQs, or keep fewer requests outstanding."
        return Evidence(words, fix, "max_cqe", device.max_cqe or None)
    depth = max(asked.send_wr, asked.recv_wr)
    limits = {
        "ibv_create_cq": [("max_cqe", depth, device.max_cqe)],
        "ibv_resize_cq": [("max_cqe", depth, device.max_cqe)],
        "ibv_create_srq": [("max_srq_wr", depth, device.max_srq_wr)],
        "ibv_create_qp": [("max_qp_wr", depth, device.max_qp_wr), ("max_sge", asked.sge, device.max_sge)],
    }
    for name, wanted, most in limits.get(trace.call, []) if trace.errno in _ERRNOS_OF_SIZE else ():
        if wanted > most > 0:
            fix = f"Have the program ask for at most {most}. `ibv_devinfo -v` lists the device's limits."
            if trace.call == "ibv_create_cq":
                fix += f" If it uses libfabric, as MPICH does, lower FI_UNIVERSE_SIZE.{OR_RUN}"
            fix += (OR_RUN + UNLESS_UCX) * (name == "max_qp_wr" and asked.is_rc)
            return Evidence(f"It asked for {wanted}, and the device's {name} is {most}.", fix, name, most)
    return None


@declare(
    CAUSES,
    Reason.INLINE_UNSUPPORTED,
    "The program needs more inline data than the device takes.",
    "Lower `min_inline` to INLINE in `rdmactl devices`.",
)
def _inline_unsupported(failure: Failure) -> Evidence | None:
    asked, most_bytes = failure.trace.queues, failure.device.max_inline
    if not asked or most_bytes is None or failure.trace.errno not in _ERRNOS_OF_SIZE:
        return None
    if asked.inline <= most_bytes or max(asked.send_wr, asked.recv_wr) <= PROBING_DEPTH:
        return None
    words = f"It asked for {asked.inline} bytes of inline data, and the device takes {most_bytes}."
    fix = f"Have the program ask for at most {most_bytes} inline bytes."
    fix += f" Or start it with `rdmactl run --inline {asked.inline}`." * asked.is_rc
    return Evidence(words, fix, "max_inline_data", most_bytes)


@declare(
    CAUSES,
    Reason.QP_COUNT,
    "The device has no queue pairs left.",
    "Find their owners with `rdmactl holders`; they need not use rdmad.",
)
def _qp_count(failure: Failure) -> Evidence | None:
    trace, device = failure.trace, failure.device
    if trace.call != "ibv_create_qp" or trace.errno not in _ERRNOS_OF_SIZE or not 0 < device.max_qp <= device.qps:
        return None
    words = f"All {device.max_qp} of the device's QPs were in use."
    return Evidence(words, "See who holds them: rdmactl jobs", "max_qp", device.max_qp, device.qps)


@declare(
    CAUSES,
    Reason.FD_LIMIT,
    "The program or the host is out of file descriptors.",
    "Raise `ulimit -n`, or look for a leak.",
)
def _fd_limit(failure: Failure) -> Evidence | None:
    if failure.trace.errno not in (errno.EMFILE, errno.ENFILE):
        return None
    if failure.trace.errno == errno.ENFILE:
        return Evidence("The host was out of file descriptors.", "Raise the sysctl fs.file-max, or look for a leak.")
    if most := (failure.trace.own_limits or OwnLimits()).max_files:
        return Evidence(
            f"It had all {most} of the file descriptors that `ulimit -n` allows.", None, "nofile", most, most
        )
    return Evidence("It was out of file descriptors.")


@declare(
    CAUSES,
    "map_count",
    "The program has as many memory mappings as the kernel allows one process.",
    "Raise the sysctl vm.max_map_count, or have the program make fewer queues.",
)
def _map_count(failure: Failure) -> Evidence | None:
    own = failure.trace.own_limits
    if not own or failure.trace.errno != errno.ENOMEM or not 0 < own.max_mappings < own.mappings + MAPPINGS_OF_ONE_CALL:
        return None
    words = f"It had {own.mappings} memory mappings, and vm.max_map_count is {own.max_mappings}."
    return Evidence(words, None, "max_map_count", own.max_mappings, own.mappings)


@declare(
    CAUSES,
    "address_space",
    "The program reached its limit on address space.",
    "Raise `ulimit -v`, or LimitAS on its unit. Under Slurm, VSizeFactor in slurm.conf sets it.",
)
def _address_space(failure: Failure) -> Evidence | None:
    own, needed_bytes = failure.trace.own_limits, max(failure.trace.mapping_bytes, HEAP_STEP_BYTES)
    if (
        not own
        or failure.trace.errno != errno.ENOMEM
        or not 0 < own.address_space_bytes < own.mapped_bytes + needed_bytes
    ):
        return None
    words = (
        f"It needed {size_text(needed_bytes)} of address space, but `ulimit -v` was "
        f"{size_text(own.address_space_bytes)}, with {size_text(own.mapped_bytes)} in use."
    )
    return Evidence(words, None, "address_space", own.address_space_bytes, own.mapped_bytes)


@declare(
    CAUSES,
    "device_denied",
    "The program may not open the device's file in /dev/infiniband.",
    "Give the job the device: `--device /dev/infiniband` for a container, the device plugin's resource for a pod, "
    "DeviceAllow=char-infiniband_verbs for a unit, or its GRES under Slurm.",
)
def _device_denied(failure: Failure) -> Evidence | None:
    if failure.trace.call != "ibv_open_device" or failure.trace.errno not in (errno.EPERM, errno.EACCES):
        return None
    if failure.trace.errno == errno.EPERM:
        return Evidence("Its cgroup denies it the device's file in /dev/infiniband.")
    fix = "Install rdma-core's udev rules, which give that file mode 666."
    return Evidence("The mode of the device's file in /dev/infiniband keeps this user out.", fix)


# It takes a look at a live job to find this one.
CAUSES.append(
    Cause(
        "provider_missing",
        "The job has no libibverbs, or no provider for the device.",
        "Install rdma-core in the job's image: libibverbs1 and ibverbs-providers on Debian, libibverbs on RHEL.",
    )
)


@declare(
    CAUSES,
    UNKNOWN,
    "A call failed for want of memory or room, or a connection failed, and rdmad cannot see why.",
    "Check the host's free memory, the program's `ulimit -v`, its cgroup's memory limit, and dmesg.",
)
def _unknown(failure: Failure) -> Evidence | None:
    trace = failure.trace
    if trace.errno not in (errno.ENOMEM, errno.ENOSPC) or not _is_needed(failure):
        return connections.unexplained(failure)
    if trace.pid is None:
        return Evidence("They came too fast to be looked at one by one.", "See this user's other refusals.")
    return Evidence("It met no limit that rdmad can see.")
