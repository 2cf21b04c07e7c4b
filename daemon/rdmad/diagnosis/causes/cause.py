"""What a cause is, and what its rule is given."""

from collections.abc import Callable
from typing import NamedTuple

from rdmad.policy.gids import Route
from rdmad.protocol.devices import Port
from rdmad.protocol.identity import JobName
from rdmad.protocol.incidents import Side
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


class Way(NamedTuple):
    """What lies between a process and its peer, as that process sees it."""

    port: Port | None = None  # With the GIDs that it may use.
    foreign_gids: frozenset[int] = frozenset()  # The slots of other network namespaces.
    sees_all_gids: bool = False  # A vendor's driver shows another namespace's as empty.
    is_down: bool = False  # Or it was, a moment ago.
    has_route: bool | None = None  # From the GID's own interface. None if that is not known.
    knows_all_routes: bool = False  # Of another namespace, only the main table can be read.
    route: Route | None = None  # The one that the host would choose.
    better_port: str | None = None  # DEVICE/PORT, if that route leaves by another.
    connected_seconds: float | None = None  # Since the job's first QP was connected there.


NO_WAY = Way()


class Inference(NamedTuple):
    """What a failure is known by, if not by the job's own call or completion."""

    words: str
    certain: bool = False


class Failure(NamedTuple):
    """A failed call, with what is known of its surroundings."""

    trace: Trace
    job: JobName | None = None
    device: DeviceLimits = DeviceLimits()
    is_reported: bool = False  # A holder says that it needed the call, so it was no mere try.
    way: Way = NO_WAY
    inference: Inference | None = None


class Evidence(NamedTuple):
    words: str
    fix: str | None = None  # If it has a better one than its cause's own.
    limit: str | None = None
    limit_value: int | None = None
    limit_used: int | None = None
    certain: bool = True
    side: Side = "here"


Rule = Callable[[Failure], Evidence | None]


class Cause(NamedTuple):
    """Its meaning and its fix are in an operator's words. A test holds the manual's tables equal to them."""

    name: str
    meaning: str
    fix: str
    rule: Rule | None = None  # None: no failed call shows it.


def declare(causes: list[Cause], name: str, meaning: str, fix: str) -> Callable[[Rule], Rule]:
    def enter(rule: Rule) -> Rule:
        causes.append(Cause(name, meaning, fix, rule))
        return rule

    return enter
