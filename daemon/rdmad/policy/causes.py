"""Why the kernel refused a call. A cause is named only where the evidence shows it."""

import errno
from typing import NamedTuple

from rdmad.policy import advice
from rdmad.policy.jobs import JobName
from rdmad.protocol.base import errno_name
from rdmad.protocol.reasons import HALVING_REASONS, Reason, Refusal
from rdmad.protocol.text import size_text
from rdmad.protocol.traces import Queues, Trace

UNKNOWN = "unknown"
# Any other errno is a refusal only with evidence, since libraries try for features until one fails.
ERRNOS_OF_WANT = frozenset({errno.ENOMEM, errno.EAGAIN, errno.ENOSPC})
# A QP this shallow is made only to find the inline limit, as libfabric does.
PROBING_DEPTH = 1

# What the program will have printed.
_ERRNO_WORDS = {errno.ENOMEM: " (Cannot allocate memory)", errno.EAGAIN: " (Resource temporarily unavailable)"}
_OR_RUN = " Or start it with `rdmactl run`."


class DeviceLimits(NamedTuple):
    """0 or None where it is not known."""

    max_qp: int = 0
    max_qp_wr: int = 0
    max_cqe: int = 0
    max_srq_wr: int = 0
    max_sge: int = 0
    max_inline: int | None = None
    qps: int = 0  # In use, when the device was last looked at.


class Cause(NamedTuple):
    reason: str
    words: str
    fix: str
    limit: str | None = None
    limit_value: int | None = None
    limit_used: int | None = None


def _memlock(trace: Trace, job: JobName | None) -> Cause | None:
    pinning = trace.pinning
    if not pinning or pinning.limit_bytes is None or trace.errno not in (errno.ENOMEM, errno.EPERM):
        return None
    needed_bytes, limit_bytes, hard_bytes = pinning.needed_bytes, pinning.limit_bytes, pinning.hard_limit_bytes
    if trace.pinned_bytes + needed_bytes <= limit_bytes:
        return None
    words = (
        f"It needed {size_text(needed_bytes)} of locked memory, but its memlock limit was {size_text(limit_bytes)}, "
        f"with {size_text(trace.pinned_bytes)} in use."
    )
    fix = advice.memlock_fix(job)
    if hard_bytes is None or trace.pinned_bytes + needed_bytes <= hard_bytes:
        hard = "unlimited" if hard_bytes is None else size_text(hard_bytes)
        quick = "starting it with `rdmactl run` may do, or `ulimit -l hard` before it"
        fix = f"Its hard limit is {hard}, so {quick}. For good: {fix}"
    return Cause(Reason.MEMLOCK, words, fix, "memlock", limit_bytes, trace.pinned_bytes)


def _cgroup(trace: Trace) -> Cause | None:
    if not (full := trace.full_cgroup):
        return None
    words = f"The cgroup {full.cgroup} has the limit {full.resource}={full.limit}, with {full.used} in use."
    fix = advice.cgroup_fix(full.cgroup, full.resource)
    return Cause(Reason.CGROUP_LIMIT, words, fix, full.resource, full.limit, full.used)


def _too_large(call: str, asked: Queues, device: DeviceLimits) -> Cause | None:
    depth = max(asked.send_wr, asked.recv_wr)
    limits = {
        "ibv_create_cq": [("max_cqe", depth, device.max_cqe)],
        "ibv_create_srq": [("max_srq_wr", depth, device.max_srq_wr)],
        "ibv_create_qp": [("max_qp_wr", depth, device.max_qp_wr), ("max_sge", asked.sge, device.max_sge)],
    }
    for name, wanted, most in limits.get(call, []):
        if wanted > most > 0:
            fix = f"Have the program ask for at most {most}. `ibv_devinfo -v` lists the device's limits."
            fix += _OR_RUN * (name == "max_qp_wr")
            return Cause(
                Reason.DEVICE_LIMIT, f"It asked for {wanted}, and the device's {name} is {most}.", fix, name, most
            )
    if (most_bytes := device.max_inline) is not None and asked.inline > most_bytes and depth > PROBING_DEPTH:
        words = f"It asked for {asked.inline} bytes of inline data, and the device takes {most_bytes}."
        fix = f"Have the program ask for at most {most_bytes} inline bytes."
        fix += f" Or start it with `rdmactl run --inline {asked.inline}`."
        return Cause(Reason.INLINE_UNSUPPORTED, words, fix, "max_inline_data", most_bytes)
    return None


def _out_of_qps(trace: Trace, device: DeviceLimits) -> Cause | None:
    if trace.call != "ibv_create_qp" or not 0 < device.max_qp <= device.qps:
        return None
    words = f"All {device.max_qp} of the device's QPs were in use."
    return Cause(Reason.QP_COUNT, words, "See who holds them: rdmactl jobs", "max_qp", device.max_qp, device.qps)


def cause_of(trace: Trace, job: JobName | None, device: DeviceLimits) -> Cause | None:
    """None if the call did not fail for want of something."""
    found = _cgroup(trace) or _memlock(trace, job)
    # Drivers differ on which of these two they give.
    if not found and trace.errno in (errno.EINVAL, errno.ENOMEM):
        found = _too_large(trace.call, trace.queues or Queues(), device) or _out_of_qps(trace, device)
    if found or trace.errno not in ERRNOS_OF_WANT:
        return found
    if trace.pid is None:
        return Cause(UNKNOWN, "They came too fast to be looked at one by one.", "See this user's other refusals.")
    return Cause(
        UNKNOWN,
        "It met no limit that rdmad can see.",
        "Check the host's free memory, the program's `ulimit -v`, its cgroup's memory limit, and dmesg.",
    )


def quota_cause(refusal: Refusal) -> Cause:
    key, start = ("connections", "") if refusal.reason == Reason.QUOTA_COUNT else ("bytes", "it ")
    words = f"rdmad refused it: {start}{refusal.detail}."
    return Cause(refusal.reason, words, f"Raise `{key}` in that [[quota]]. `rdmactl jobs` shows who holds what.", key)


def under_run(cause: Cause, trace: Trace, *, could_be_elastic: bool) -> Cause:
    """The advice differs for a program that is under `rdmactl run` already."""
    fix = cause.fix.removesuffix(_OR_RUN)
    if cause.reason == Reason.MEMLOCK:
        fix += " Or give it `memlock` in a [[quota]] of rdmad's."
    is_about_size = cause.reason in (UNKNOWN, Reason.INLINE_UNSUPPORTED, *HALVING_REASONS) and cause.limit != "max_sge"
    if trace.call == "ibv_create_qp" and is_about_size and not could_be_elastic:
        fix += " Only an RC QP that is made and polled by the classic calls can be made elastic, and this one is not."
    return cause._replace(fix=fix)


def _asked(trace: Trace) -> str:
    if queues := trace.queues:
        if trace.call == "ibv_create_qp":
            return f" with {queues.send_wr} send and {queues.recv_wr} receive work requests"
        return f" with {queues.recv_wr} entries"
    return f" of {size_text(trace.pinning.size_bytes)}" if trace.pinning and trace.call == "ibv_reg_mr" else ""


def detail_of(trace: Trace, cause: Cause) -> str:
    number, where = trace.errno or 0, f" on {trace.device}" if trace.device else ""
    error = errno_name(number) + _ERRNO_WORDS.get(number, "")
    return f"{trace.call}{_asked(trace)}{where} failed with {error}. {cause.words}"
