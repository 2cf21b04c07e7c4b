"""The exceptions of the library, and the problems that the daemon answers with."""

from collections.abc import Sequence
from typing import ClassVar

from rdmad.protocol.base import Output
from rdmad.protocol.connections import Attempt


class Error(Exception):
    """The base of every exception that rdmad defines."""


class ConnectionLost(Error, ConnectionError):
    """The peer died, broke the protocol, or cannot be reached any more."""


class TimedOut(ConnectionLost, TimeoutError):
    """A handshake or a close took too long, and the connection was given up."""


class AccessError(Error):
    """A remote read or write had a bad token, left its window, or wrote to a read-only one."""


class MessageTooLarge(Error, ValueError):
    """A message is longer than the connection's limit, or than the buffer offered for it."""


class ProblemDetails(Output):
    detail: str = ""
    field: str | None = None
    reason: str | None = None
    attempts: list[Attempt] | None = None


class Problem(Error):
    """An operation failed. The class name is its varlink error, and `status` its HTTP status."""

    status: ClassVar[int] = 500

    def __init__(
        self,
        detail: str,
        *,
        field: str | None = None,
        reason: str | None = None,
        attempts: Sequence[Attempt] | None = None,
    ) -> None:
        super().__init__(detail)
        self.detail = detail
        self.field = field
        self.reason = reason
        self.attempts = list(attempts or ())

    def details(self) -> ProblemDetails:
        attempts = self.attempts if self.reason else None
        return ProblemDetails(detail=self.detail, field=self.field, reason=self.reason, attempts=attempts)


class Refused(Problem):
    """There is no RDMA to be had, and `fallback` is false. See `reason` and `attempts`."""

    status = 409


class Invalid(Problem, ValueError):
    """A parameter is wrong. See `field`."""

    status = 422


class NotFound(Problem):
    """There is no such object."""

    status = 404


class Conflict(Problem):
    """The object is not in a state that allows this."""

    status = 409


class Forbidden(Problem):
    """The caller may not do this."""

    status = 403


class Unavailable(Problem):
    """The daemon is at one of its limits, or the host refused it something."""

    status = 503


PROBLEMS = {kind.__name__: kind for kind in (Refused, Invalid, NotFound, Conflict, Forbidden, Unavailable)}
