"""The operations as REST routes, with health, metrics and events beside them."""

import asyncio
import contextlib
from functools import partial
from importlib import resources
from typing import Any

from aiohttp import web
from pydantic_core import from_json, to_json

from rdmad.api.operations import OPERATIONS, Operation
from rdmad.api.operations.table import Http
from rdmad.api.service import Service
from rdmad.protocol.errors import Invalid, Unavailable
from rdmad.server import openapi
from rdmad.server.http_guard import CALLER, OWNER, Guard, as_problems
from rdmad.server.metrics import Metrics

MAX_BODY_BYTES = 256 << 10
BODY_SECONDS = 10
START_WAIT_SECONDS = 30
METRICS_TYPE = "text/plain; version=0.0.4; charset=utf-8"
UNREAD_EVENTS_SECONDS = 10
# A comment this often keeps proxies from closing a quiet stream, and finds listeners that have gone.
HEARTBEAT_SECONDS = 15
PAGE_TYPES = {"html": "text/html", "css": "text/css", "js": "text/javascript", "svg": "image/svg+xml"}
PAGE_HEADERS = {"Content-Security-Policy": "default-src 'self'; frame-ancestors 'none'", "Cache-Control": "no-cache"}


async def _body(request: web.Request) -> dict[str, Any]:
    if (request.content_length or 0) > MAX_BODY_BYTES:
        raise web.HTTPRequestEntityTooLarge(MAX_BODY_BYTES, request.content_length or 0)
    try:
        # Nearly every body comes with its head, and then a timer would cost more than reading it.
        async with contextlib.nullcontext() if request.content.is_eof() else asyncio.timeout(BODY_SECONDS):
            body = from_json(await request.read() or b"{}", allow_inf_nan=False)
    except TimeoutError:
        raise web.HTTPRequestTimeout(text=f"the body did not arrive within {BODY_SECONDS} s") from None
    except (ValueError, web.RequestPayloadError) as error:
        raise Invalid(f"the body is not valid JSON: {error}") from error
    if not isinstance(body, dict):
        raise Invalid("the body should be a JSON object")
    return body


async def _call(service: Service, operation: Operation, route: Http, request: web.Request) -> web.Response:
    operation.require_standing(caller := request[CALLER])
    given: dict[str, Any] = await _body(request) if route.method == "POST" else dict(request.query)
    for name in request.match_info:
        if name in given:
            raise Invalid(f"{name}: it belongs in the path", field=name)
    parameters = (route.parameters or operation.parameters).model_validate(given | request.match_info)
    if not service.ready.is_set():
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(service.ready.wait(), START_WAIT_SECONDS)
        if not service.ready.is_set():
            raise Unavailable("the daemon is still starting")
        await caller.turn()
    result = await operation.handler(service, caller, parameters)
    if route.status == 204:
        return web.Response(status=204)
    return web.Response(body=to_json(result), status=route.status, content_type="application/json")


async def _events(service: Service, request: web.Request) -> web.StreamResponse:
    def cut_off() -> None:
        if request.transport:
            request.transport.abort()

    response = web.StreamResponse(headers={"Content-Type": "text/event-stream", "Cache-Control": "no-store"})
    with (
        service.books.events.subscribe(None, cut_off, request[CALLER].rights, request[OWNER]) as subscription,
        contextlib.suppress(OSError),
    ):
        await response.prepare(request)
        try:
            while True:
                text = b": quiet\n\n"
                with contextlib.suppress(TimeoutError):
                    async with asyncio.timeout(HEARTBEAT_SECONDS):
                        events = await subscription.take()
                    text = b"".join(b"data: %b\n\n" % to_json(each, exclude_none=True) for each in events)
                async with asyncio.timeout(UNREAD_EVENTS_SECONDS):
                    await response.write(text)
        finally:
            cut_off()
    return response


async def _page(body: bytes, media_type: str, request: web.Request) -> web.Response:
    return web.Response(body=body, content_type=media_type, charset="utf-8", headers=PAGE_HEADERS)


def _add_monitoring(app: web.Application, service: Service, metrics: Metrics) -> None:
    async def health(request: web.Request) -> web.Response:
        if why := service.why_stalled():
            raise Unavailable(why)
        return web.json_response({"status": "ok"})

    async def readiness(request: web.Request) -> web.Response:
        if not service.ready.is_set():
            raise Unavailable("the first scan of the devices has not finished")
        return await health(request)

    async def scrape(request: web.Request) -> web.Response:
        return web.Response(body=await metrics.render(request[CALLER]), headers={"Content-Type": METRICS_TYPE})

    app.add_routes([web.get("/healthz", health), web.get("/readyz", readiness), web.get("/metrics", scrape)])


def monitoring_app(service: Service, metrics: Metrics, guard: Guard) -> web.Application:
    app = web.Application(middlewares=[as_problems, guard.check_browsers])
    _add_monitoring(app, service, metrics)
    return app


def full_app(service: Service, metrics: Metrics, guard: Guard) -> web.Application:
    async def schema(request: web.Request) -> web.Response:
        return web.Response(body=await asyncio.to_thread(openapi.document), content_type="application/json")

    app = web.Application(middlewares=[as_problems, guard.check], client_max_size=MAX_BODY_BYTES)
    _add_monitoring(app, service, metrics)
    app.add_routes(
        [web.get("/openapi.json", schema), web.get("/v1/events", partial(_events, service), allow_head=False)]
    )
    for file in resources.files("rdmad.server").joinpath("page").iterdir():
        if media_type := PAGE_TYPES.get(file.name.rpartition(".")[2]):
            path = "/" if file.name == "index.html" else f"/page/{file.name}"
            app.router.add_get(path, partial(_page, file.read_bytes(), media_type))
    for operation in OPERATIONS.values():
        if route := operation.http:
            # aiohttp's own pattern would miss a holder with braces in its name.
            path = route.path.replace("}", ":[^/]+}")
            app.router.add_route(route.method, path, partial(_call, service, operation, route))
    return app
