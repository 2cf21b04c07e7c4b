"""How an operation is declared. Both fronts, and both of their schemas, are built from these declarations."""

import inspect
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import Any, Literal, TypeVar, get_args, get_type_hints

from rdmad.api.caller import Caller
from rdmad.api.service import Service
from rdmad.policy.rights import Standing
from rdmad.protocol.base import Input, Output
from rdmad.protocol.errors import Forbidden

_NOT_A_MEMBER = "only root and the group of the daemon's socket, which is usually rdma, may do this"
_NOT_FROM_THIS_HOST = (
    "this names users and their commands, so it needs the token, a connection from the daemon's own host, as through "
    "ssh -L, or http.public in the config"
)

Handler = Callable[[Service, Caller, Any], Awaitable[Output | dict[str, object]]]
HandlerT = TypeVar("HandlerT", bound=Handler)


@dataclass(frozen=True)
class Http:
    method: Literal["GET", "POST", "DELETE"]
    path: str
    status: int = 200
    parameters: type[Input] | None = None  # If HTTP takes more than the socket does.


@dataclass(frozen=True)
class Operation:
    name: str
    summary: str
    handler: Handler
    parameters: type[Input]
    result: type[Output]
    # Varlink wraps a lone object, as {"connection": ...}. HTTP sends it bare.
    wrapper: str | None
    http: Http | None
    on_socket: bool
    needs: Standing

    @property
    def is_read(self) -> bool:
        return self.http is not None and self.http.method == "GET"

    def require_standing(self, caller: Caller) -> None:
        if caller.rights.standing < self.needs:
            raise Forbidden(_NOT_A_MEMBER if caller.peer else _NOT_FROM_THIS_HOST)


OPERATIONS: dict[str, Operation] = {}


def operation(
    name: str,
    http: Http | None = None,
    *,
    wrapper: str | None = None,
    on_socket: bool = True,
    needs: Standing = Standing.MEMBER,
) -> Callable[[HandlerT], HandlerT]:
    """The handler's annotations give the models, and its docstring the summary.

    A handler that returns plain fields names their model, as in `Annotated[dict[str, object], Grant]`.
    """

    def declare(handler: HandlerT) -> HandlerT:
        *_, parameters, result = get_type_hints(handler, include_extras=True).values()
        result = (get_args(result) or [result])[-1]
        summary = inspect.getdoc(handler) or ""
        OPERATIONS[name] = Operation(name, summary, handler, parameters, result, wrapper, http, on_socket, needs)
        return handler

    return declare
