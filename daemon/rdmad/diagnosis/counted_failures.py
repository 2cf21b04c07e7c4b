"""The failed transfers that a port's hw_counters show. The names are those of Linux 6.12."""

from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

from rdmad.verbs.interface import Status

# Each rise of one of these is a QP that has failed.
FATAL = {
    name: status
    for status, names in (  # mlx5, Soft-RoCE, bnxt_re, mlx4 and mana, as far as each has one
        (
            Status.RETRY_EXC_ERR,
            "req_transport_retries_exceeded retry_exceeded_err max_retry_exceeded sq_num_tree "
            "requester_retries_exceeded",
        ),
        (
            Status.RNR_RETRY_EXC_ERR,
            "req_rnr_retries_exceeded retry_rnr_exceeded_err sq_num_rree requester_rnr_nak_retries_exceeded",
        ),
        (Status.REM_ACCESS_ERR, "req_remote_access_errors remote_access_err sq_num_rae nak_access_error"),
        (Status.REM_INV_REQ_ERR, "req_remote_invalid_request remote_invalid_req_err sq_num_rire nak_inv_req"),
        (Status.LOC_PROT_ERR, "local_protection_err sq_num_lpe requestor_local_prot_error"),
    )
    for name in names.split()
}
_FAILED, _FLUSHED, _TIMEOUTS = "req_cqe_error", "req_cqe_flush_error", "local_ack_timeout_err"
_RESENT, _RECEIVED = "completer_retry_err", "rcvd_pkts"
MIN_RESENDS, MIN_SILENCE_SECONDS = 2, 3

NAMES = frozenset({*FATAL, _FAILED, _FLUSHED, _TIMEOUTS, _RESENT, _RECEIVED})


class CountedFailure(NamedTuple):
    status: Status
    qps: int
    words: str
    is_fatal: bool  # The counter means just that.


def failures_in(rises: Counter[str], seconds: float) -> Iterator[CountedFailure]:
    fatal = [name for name in FATAL if rises[name]]
    for name in fatal:
        yield CountedFailure(FATAL[name], rises[name], f"{name} rose by {rises[name]}", True)
    if fatal:
        return
    # Older firmware does not count retries that run out.
    if (failed := rises[_FAILED] - rises[_FLUSHED]) > 0:
        timeouts = rises[_TIMEOUTS]
        words = f"{_FAILED} rose by {rises[_FAILED]}" + f", and {_TIMEOUTS} by {timeouts}" * bool(timeouts)
        status = Status.RETRY_EXC_ERR if timeouts else Status.GENERAL_ERR
        yield CountedFailure(status, failed, words, False)
    # With the usual retry_cnt of 7, Soft-RoCE tries for ever.
    if rises[_RESENT] >= MIN_RESENDS and not rises[_RECEIVED] and seconds >= MIN_SILENCE_SECONDS:
        words = f"{_RESENT} rose by {rises[_RESENT]}, and no packet came for {seconds:.0f} s"
        yield CountedFailure(Status.RETRY_EXC_ERR, 1, words, False)
