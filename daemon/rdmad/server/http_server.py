"""Serves an aiohttp application to a bounded number of clients."""

import asyncio
import contextlib
import socket
import ssl
from typing import cast

from aiohttp import web
from aiohttp.typedefs import Handler

from rdmad.protocol.text import join_address, split_address
from rdmad.server.lobby import Lobby
from rdmad.server.sockets import StartError

MAX_CLIENTS = 1024
BACKLOG = 1024
KEEP_ALIVE_SECONDS = 75
TLS_HANDSHAKE_SECONDS = 10
# The kernel cuts off a client that leaves what we sent unread for this long.
UNREAD_MILLISECONDS = 20_000
SHUTDOWN_SECONDS = 0.5

_FULL = b"HTTP/1.1 503 Service Unavailable\r\nConnection: close\r\nContent-Length: 17\r\n\r\ntoo many clients\n"


class _Doorman(asyncio.Protocol):
    """Stands in front of aiohttp, which has neither a limit on clients nor a deadline for a first request."""

    def __init__(self, lobby: Lobby, inner: asyncio.Protocol) -> None:
        self._lobby = lobby
        self._inner = inner
        self._is_in = False

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)
        self._is_in = self._lobby.enter(self._transport.abort, None)
        if self._is_in:
            self._inner.connection_made(transport)
        else:
            self._transport.write(_FULL)
            self._transport.close()

    def connection_lost(self, exc: Exception | None) -> None:
        if self._is_in:
            self._lobby.leave(self._transport.abort)
            self._inner.connection_lost(exc)

    def data_received(self, data: bytes) -> None:
        if self._is_in:
            self._inner.data_received(data)

    def pause_writing(self) -> None:
        self._inner.pause_writing()

    def resume_writing(self) -> None:
        self._inner.resume_writing()


async def serve(
    stack: contextlib.AsyncExitStack, app: web.Application, address: str, tls: ssl.SSLContext | None
) -> str:
    """Returns the URL."""
    lobby = Lobby(MAX_CLIENTS, MAX_CLIENTS)

    @web.middleware
    async def note_request(request: web.Request, handler: Handler) -> web.StreamResponse:
        if request.transport:
            lobby.has_spoken(request.transport.abort)
        return await handler(request)

    app.middlewares.insert(0, note_request)
    runner = web.AppRunner(
        app,
        access_log=None,
        shutdown_timeout=SHUTDOWN_SECONDS,
        auto_decompress=False,
        keepalive_timeout=KEEP_ALIVE_SECONDS,
    )
    await runner.setup()
    stack.push_async_callback(runner.cleanup)
    make_handler = cast(web.Server, runner.server)
    try:
        server = await asyncio.get_running_loop().create_server(
            lambda: _Doorman(lobby, make_handler()),
            *split_address(address),
            backlog=BACKLOG,
            ssl=tls,
            ssl_handshake_timeout=TLS_HANDSHAKE_SECONDS if tls else None,
        )
    except OSError as error:
        raise StartError(f"cannot listen on {address}: {error.strerror}") from error
    stack.callback(server.close)
    for sock in server.sockets:
        sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, UNREAD_MILLISECONDS)
    return f"http{'s' if tls else ''}://{join_address(*server.sockets[0].getsockname()[:2])}"
