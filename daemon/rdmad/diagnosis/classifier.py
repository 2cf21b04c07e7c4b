"""Names the cause of a failed call, for the tracer, `rdmactl run`, the broker and the library alike."""

import errno
from typing import NamedTuple

from rdmad.diagnosis.causes import connections, grants, resources
from rdmad.diagnosis.causes.cause import Cause, Evidence, Failure, Inference
from rdmad.diagnosis.causes.resources import OR_RUN, UNKNOWN, UNLESS_UCX
from rdmad.protocol.base import errno_name
from rdmad.protocol.connections import SLAB_BYTES
from rdmad.protocol.incidents import Kind
from rdmad.protocol.reasons import HALVING_REASONS, Reason, Refusal
from rdmad.protocol.text import size_text
from rdmad.protocol.traces import Pinning, Trace
from rdmad.verbs.interface import Status

CATALOGUE = {cause.name: cause for family in (connections, resources, grants) for cause in family.CAUSES}

# What the program will have printed.
_ERRNO_WORDS = {
    errno.ENOMEM: " (Cannot allocate memory)",
    errno.EAGAIN: " (Resource temporarily unavailable)",
    errno.ETIMEDOUT: " (Connection timed out)",
    errno.EFAULT: " (Bad address)",
}
_STATUS_WORDS: dict[int, str] = {
    Status.LOC_LEN_ERR: " (local length error)",
    Status.LOC_PROT_ERR: " (local protection error)",
    Status.WR_FLUSH_ERR: " (flushed)",
    Status.REM_INV_REQ_ERR: " (remote invalid request)",
    Status.REM_ACCESS_ERR: " (remote access error)",
    Status.REM_OP_ERR: " (remote operation error)",
    Status.RETRY_EXC_ERR: " (transport retry counter exceeded)",
    Status.RNR_RETRY_EXC_ERR: " (rnr retry counter exceeded)",
    Status.GENERAL_ERR: " (general error)",
}
_REASONS = {reason.value: reason for reason in Reason} | {UNKNOWN: Reason.NO_MEMORY}
_CALL_OF_STAGE = {"open": "ibv_open_device", "register": "ibv_reg_mr"}
# These come before any queue exists, so smaller queues cannot help them.
_CALLS_BEFORE_QUEUES = ("ibv_open_device", "ibv_alloc_pd")


class Diagnosis(NamedTuple):
    cause: Cause
    evidence: Evidence
    kind: Kind = "refused"
    inference: Inference | None = None

    @property
    def fix(self) -> str:
        return self.evidence.fix or self.cause.fix


def classify(failure: Failure) -> Diagnosis | None:
    """None if nothing shows that it matters: libraries learn what a device can do by trying until a call fails."""
    for cause in CATALOGUE.values():
        if cause.rule and (evidence := cause.rule(failure)):
            certain = evidence.certain and (not failure.inference or failure.inference.certain)
            return Diagnosis(
                cause, evidence._replace(certain=certain), _kind_of(failure.trace, cause), failure.inference
            )
    return None


def _kind_of(trace: Trace, cause: Cause) -> Kind:
    if connections.status_of(trace):
        return "transfer_failed"
    is_unexplained = cause.name == UNKNOWN and trace.errno not in (errno.ENOMEM, errno.ENOSPC)
    return "setup_failed" if cause in connections.CAUSES or is_unexplained else "refused"


def call_of(stage: str) -> str:
    """From the name that a holder reports."""
    return _CALL_OF_STAGE.get(stage, f"ibv_{stage}")


def refusal_of(
    error_number: int, stage: str, pinned_bytes: int = 0, memlock_bytes: int | None = None, size_bytes: int = SLAB_BYTES
) -> Refusal:
    """What a holder's failed call means for the ladder. `size_bytes` is what a registration was to pin."""
    call, failed = call_of(stage), f"{stage} failed with {errno_name(error_number)}"
    pinning = Pinning(size_bytes=size_bytes, needed_bytes=size_bytes, limit_bytes=memlock_bytes)
    trace = Trace(
        time=0,
        pid=0,
        uid=0,
        call=call,
        pinned_bytes=pinned_bytes,
        pinning=pinning if call == "ibv_reg_mr" else None,
    )
    if not (found := classify(Failure(trace.model_copy(update={"errno": error_number}), is_reported=True))):
        return Refusal(Reason.DEVICE_ERROR, failed)
    if found.cause.name == UNKNOWN and call in _CALLS_BEFORE_QUEUES:
        return Refusal(Reason.DEVICE_ERROR, f"{failed}, which smaller queues cannot cure")
    reason = _REASONS.get(found.cause.name, Reason.DEVICE_ERROR)
    words = found.evidence.words.removesuffix(".")
    return Refusal(reason, f"{failed}: {words[0].lower()}{words[1:]}")


def over_quota(refusal: Refusal) -> Diagnosis:
    key, start = ("connections", "") if refusal.reason == Reason.QUOTA_COUNT else ("bytes", "it ")
    fix = f"Raise `{key}` in that [[quota]]. `rdmactl jobs` shows who holds what."
    return Diagnosis(CATALOGUE[refusal.reason], Evidence(f"rdmad refused it: {start}{refusal.detail}.", fix, key))


def under_run(found: Diagnosis, trace: Trace, *, could_be_elastic: bool) -> Diagnosis:
    """The advice differs for a program that is under `rdmactl run` already."""
    name, fix = found.cause.name, found.fix.removesuffix(UNLESS_UCX).removesuffix(OR_RUN)
    if name == Reason.MEMLOCK:
        fix += " Or give it `memlock` in a [[quota]] of rdmad's."
    is_about_size = name in (UNKNOWN, Reason.INLINE_UNSUPPORTED, *HALVING_REASONS) and found.evidence.limit != "max_sge"
    if trace.call == "ibv_create_qp" and is_about_size and not could_be_elastic:
        fix += " Only an RC QP that is made and polled by the classic calls can be made elastic, and this one is not."
    return found._replace(evidence=found.evidence._replace(fix=fix))


def _asked(trace: Trace) -> str:
    if queues := trace.queues:
        if trace.call == "ibv_create_qp":
            return f" with {queues.send_wr} send and {queues.recv_wr} receive work requests"
        return f" with {queues.recv_wr} entries"
    if firmware := trace.firmware:
        answer = f", status {firmware.status:#x}, syndrome {firmware.syndrome:#x}" if firmware.status else ""
        return f" (opcode {firmware.opcode:#x}{answer})"
    return f" of {size_text(trace.pinning.size_bytes)}" if trace.pinning and "reg" in trace.call else ""


def _where(trace: Trace) -> str:
    port, peer = (trace.path.port, trace.path.peer) if trace.path else (None, None)
    return f" on {trace.device}{f'/{port}' * bool(port)}" * bool(trace.device) + f" to {peer}" * bool(peer)


def detail_of(trace: Trace, found: Diagnosis) -> str:
    if found.inference:
        seen = found.inference.words
    elif status := connections.status_of(trace):
        seen = f"A request{_where(trace)} completed with status {status}{_STATUS_WORDS.get(status, '')}."
    else:
        error = errno_name(trace.errno or 0) + _ERRNO_WORDS.get(trace.errno or 0, "")
        seen = f"{trace.call}{_asked(trace)}{_where(trace)} failed with {error}."
    return f"{seen} {found.evidence.words}"
