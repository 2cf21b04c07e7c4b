"""What a cause is, and what its rule is given."""

from collections.abc import Callable
from typing import NamedTuple

from rdmad.protocol.identity import JobName
from rdmad.protocol.incidents import Kind
from rdmad.protocol.traces import Trace


class DeviceLimits(NamedTuple):
    """0 or None where it is not known."""

    max_qp: int = 0
    max_qp_wr: int = 0
    max_cqe: int = 0
    max_srq_wr: int = 0
    max_sge: int = 0
    max_inline: int | None = None
    qps: int = 0  # In use, when the device was last looked at.


class Failure(NamedTuple):
    """A failed call, with what is known of its surroundings."""

    trace: Trace
    job: JobName | None = None
    device: DeviceLimits = DeviceLimits()
    is_reported: bool = False  # A holder says that it needed the call, so it was no mere try.


class Evidence(NamedTuple):
    words: str
    fix: str | None = None  # If it has a better one than its cause's own.
    limit: str | None = None
    limit_value: int | None = None
    limit_used: int | None = None
    certain: bool = True


Rule = Callable[[Failure], Evidence | None]


class Cause(NamedTuple):
    """Its meaning and its fix are in an operator's words. A test holds the manual's tables equal to them."""

    name: str
    meaning: str
    fix: str
    rule: Rule | None = None  # None: no failed call shows it.
    kind: Kind = "refused"


def declare(causes: list[Cause], name: str, meaning: str, fix: str, kind: Kind = "refused") -> Callable[[Rule], Rule]:
    def enter(rule: Rule) -> Rule:
        causes.append(Cause(name, meaning, fix, rule, kind))
        return rule

    return enter
