"""Who may do what over HTTP, and how a refusal is worded."""

import functools
import hmac
import ipaddress
import socket
from collections.abc import Mapping
from dataclasses import dataclass
from http import HTTPStatus

from aiohttp import web
from aiohttp.typedefs import Handler
from pydantic import ValidationError
from pydantic_core import to_json

from rdmad.api.caller import Caller
from rdmad.policy.rights import Rights, Standing
from rdmad.policy.shares import Owner
from rdmad.protocol.base import explain, first_invalid_field
from rdmad.protocol.errors import Problem, ProblemDetails
from rdmad.server.config_file import Settings
from rdmad.server.members import Members

PROBLEM_TYPE = "application/problem+json"
READING_METHODS = ("GET", "HEAD")
# What the server has found out about a request.
CALLER = web.RequestKey("caller", Caller)
OWNER: web.RequestKey[Owner] = web.RequestKey("owner")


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


@functools.lru_cache(64)
def _is_address(host: str) -> bool:
    try:
        ipaddress.ip_address(host)
    except ValueError:
        return False
    return True


def is_loopback(host: str) -> bool:
    return ipaddress.ip_address(host).is_loopback if _is_address(host) else host == "localhost"


@dataclass
class Guard:
    settings: Settings
    on_loopback: bool
    simulated: bool
    members: Members

    def _has_token(self, request: web.BaseRequest) -> bool:
        token = self.settings.token
        scheme, _, offered = request.headers.get("Authorization", "").partition(" ")
        return (
            bool(token)
            and scheme.lower() == "bearer"
            and offered.isascii()
            and hmac.compare_digest(offered.strip(), token or "")
        )

    async def rights_of(self, request: web.BaseRequest, uid: int | None) -> Rights:
        """Even root needs the token for a change, since a page in root's browser could ask for one."""
        is_open_simulator = self.on_loopback and self.simulated and not self.settings.token
        if self._has_token(request) or (is_open_simulator and request.method not in READING_METHODS):
            return Rights(Standing.ADMINISTRATOR, uid)
        if self.settings.config.http.public or uid == 0 or (uid is not None and await self.members.include_user(uid)):
            return Rights(Standing.MEMBER, uid)
        return Rights(Standing.STRANGER if uid is None else Standing.USER, uid)

    def _own_names(self) -> list[str]:
        return [name.lower() for name in (socket.gethostname(), *self.settings.config.http.allowed_hosts)]

    def _refuse_other_sites(self, request: web.Request) -> None:
        """A page can aim the operator's browser at us directly, or point a DNS name of its own at our address."""
        headers = request.headers
        authority = headers.get("Host", "localhost").lower()
        host = authority[1:].partition("]")[0] if authority.startswith("[") else authority.partition(":")[0]
        if not (host == "localhost" or _is_address(host) or host in self._own_names()):
            raise web.HTTPForbidden(text="the Host header names no host of ours: add it to http.allowed_hosts")
        origin = headers.get("Origin")
        follows_link = request.method == "GET" and headers.get("Sec-Fetch-Dest") == "document"
        is_foreign = headers.get("Sec-Fetch-Site") in ("cross-site", "same-site") and not follows_link
        if is_foreign or (origin is not None and origin.lower().partition("://")[2] != authority):
            raise web.HTTPForbidden(text="requests from other sites' pages are refused")

    @web.middleware
    async def check(self, request: web.Request, handler: Handler) -> web.StreamResponse:
        if not self._has_token(request):
            self._refuse_other_sites(request)
        is_change = request.method not in READING_METHODS and not request.match_info.http_exception
        if is_change and not request[CALLER].is_administrator:
            advice = "send it as Authorization: Bearer" if self.settings.token else "set http.token_file in the config"
            raise web.HTTPUnauthorized(
                text=f"a change needs the token: {advice}", headers={"WWW-Authenticate": "Bearer"}
            )
        return await handler(request)

    @web.middleware
    async def check_browsers(self, request: web.Request, handler: Handler) -> web.StreamResponse:
        """Prometheus comes under whatever name its operator chose. A page cannot stop a browser from sending these."""
        if "Accept-Language" in request.headers or "Origin" in request.headers or "Sec-Fetch-Site" in request.headers:
            self._refuse_other_sites(request)
        return await handler(request)
