"""Quota that a program may use without asking for each QP and each registration."""

import contextlib
from collections.abc import Iterator

from rdmad.policy.ledger import HolderAccount
from rdmad.protocol.reasons import Refusal
from rdmad.protocol.runs import Amount

MAX_LEASED_QPS = 1024
MAX_LEASED_BYTES = 1 << 30
# Of what a quota has left, so that leases shrink as it fills.
SPARE_DIVISOR = 8


def is_limited(account: HolderAccount) -> bool:
    return any(quota.settings.bytes or quota.settings.connections is not None for quota in account.quotas)


def is_shared(account: HolderAccount) -> bool:
    return any(
        quota.connections > account.qps or quota.budget.used_bytes > account.charged_bytes for quota in account.quotas
    )


def room(account: HolderAccount, wanted: Amount) -> Amount:
    """As much of it as the quotas have left."""
    qps, size_bytes = wanted.qps, wanted.size_bytes
    for quota in account.quotas:
        if (most := quota.settings.connections) is not None:
            qps = min(qps, most - quota.connections)
        size_bytes = min(size_bytes, quota.budget.limit_bytes - quota.budget.used_bytes)
    return Amount(qps=max(qps, 0), size_bytes=max(size_bytes, 0))


def spare_beyond(account: HolderAccount, need: Amount, *, optional: bool) -> Amount | Refusal:
    """A rung that could be smaller leaves a quota's last quarter alone, for the registrations that will follow."""
    qps, size_bytes = [MAX_LEASED_QPS], [MAX_LEASED_BYTES]
    for quota in account.quotas:
        if need.qps and (refusal := quota.refusal_of_count()):
            return refusal
        if (most := quota.settings.connections) is not None:
            qps.append((most - quota.connections - need.qps) // SPARE_DIVISOR)
        size_bytes.append((quota.budget.limit_bytes - quota.budget.used_bytes - need.size_bytes) // SPARE_DIVISOR)
    is_wanted = any(quota.waiting for quota in account.quotas)
    spare = Amount() if is_wanted else Amount(qps=max(min(qps), 0), size_bytes=max(min(size_bytes), 0))
    return account.quota_refusal(need.size_bytes, last_rung=not optional) or spare


@contextlib.contextmanager
def waiting_for_others(account: HolderAccount) -> Iterator[None]:
    """Meanwhile, nobody under its quotas may keep anything spare."""
    quotas = account.quotas
    for quota in quotas:
        quota.waiting += 1
    try:
        yield
    finally:
        for quota in quotas:
            quota.waiting -= 1
