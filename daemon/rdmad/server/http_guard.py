"""Who may do what over HTTP, and how a refusal is worded."""

import hmac
import ipaddress
from collections.abc import Mapping
from dataclasses import dataclass
from http import HTTPStatus

from aiohttp import web
from aiohttp.typedefs import Handler
from pydantic import ValidationError
from pydantic_core import to_json

from rdmad.protocol.base import explain, first_invalid_field
from rdmad.protocol.errors import Problem, ProblemDetails

PROBLEM_TYPE = "application/problem+json"


class HttpProblem(ProblemDetails):
    """RFC 9457."""

    type: str = "about:blank"
    title: str
    status: int


def problem_response(status: int, details: ProblemDetails, headers: Mapping[str, str] | None = None) -> web.Response:
    body = HttpProblem(title=HTTPStatus(status).phrase, status=status, **dict(details))
    return web.Response(body=to_json(body), status=status, content_type=PROBLEM_TYPE, headers=headers)


@web.middleware
async def as_problems(request: web.Request, handler: Handler) -> web.StreamResponse:
    try:
        return await handler(request)
    except ValidationError as error:
        return problem_response(422, ProblemDetails(detail=explain(error), field=first_invalid_field(error) or None))
    except Problem as problem:
        return problem_response(problem.status, problem.details())
    except web.HTTPException as error:
        kept = {name: error.headers[name] for name in ("Allow", "WWW-Authenticate") if name in error.headers}
        return problem_response(error.status, ProblemDetails(detail=error.text or error.reason), kept)


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


@dataclass
class Guard:
    token: str | None
    on_loopback: bool
    simulated: bool

    def is_administrator(self, request: web.Request) -> bool:
        if self.token is None:
            return self.on_loopback and self.simulated
        scheme, _, offered = request.headers.get("Authorization", "").partition(" ")
        return scheme.lower() == "bearer" and offered.isascii() and hmac.compare_digest(offered.strip(), self.token)

    @web.middleware
    async def check(self, request: web.Request, handler: Handler) -> web.StreamResponse:
        if (
            request.method not in ("GET", "HEAD")
            and not request.match_info.http_exception
            and not self.is_administrator(request)
        ):
            advice = "send it as Authorization: Bearer" if self.token else "set http.token_file in the config"
            raise web.HTTPUnauthorized(
                text=f"a change needs the token: {advice}", headers={"WWW-Authenticate": "Bearer"}
            )
        return await handler(request)
