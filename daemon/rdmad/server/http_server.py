"""Serves an aiohttp application to a bounded number of clients."""

import asyncio
import contextlib
import resource
import socket
import ssl
from asyncio import sslproto
from typing import cast

from aiohttp import web
from aiohttp.typedefs import Handler

from rdmad.protocol.text import join_address, split_address
from rdmad.server.lobby import Lobby
from rdmad.server.sockets import StartError

MAX_CLIENTS = 1024
BACKLOG = 1024
KEEP_ALIVE_SECONDS = 75
# asyncio would give each TLS client 256 KiB before it has sent a byte.
TLS_READ_BYTES = 4096
# The kernel cuts off a client that leaves what we sent unread for this long.
UNREAD_MILLISECONDS = 20_000
SHUTDOWN_SECONDS = 0.5

_FULL = b"HTTP/1.1 503 Service Unavailable\r\nConnection: close\r\nContent-Length: 17\r\n\r\ntoo many clients\n"


class _Doorman(asyncio.Protocol):
    """Stands in front of aiohttp, which has neither a limit on clients nor a deadline for a first request."""

    def __init__(self, lobby: Lobby, inner: asyncio.Protocol, tls: ssl.SSLContext | None) -> None:
        self._lobby = lobby
        self._inner = inner
        self._tls = tls
        self._handshake: asyncio.Task[None] | None = None
        self._early = b""
        self._is_in = False

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)
        if not self._lobby.enter(self.cut_off, None):
            if not self._tls:
                self._transport.write(_FULL)
            self._transport.close()
        elif self._tls:
            # Begun here and not by the listener, so that a client counts before its handshake takes any memory.
            self._transport.pause_reading()
            self._handshake = asyncio.create_task(self._shake_hands(self._tls))
        else:
            self._let_in(transport)

    async def _shake_hands(self, tls: ssl.SSLContext) -> None:
        secured = None
        if not self._transport.is_closing():
            with contextlib.suppress(OSError):
                secured = await asyncio.get_running_loop().start_tls(self._transport, self, tls, server_side=True)
        self._handshake = None
        if secured and not self._transport.is_closing():
            self._let_in(secured)
        else:
            self._lobby.leave(self.cut_off)
            self.cut_off()

    def _let_in(self, transport: asyncio.BaseTransport) -> None:
        self._is_in = True
        self._inner.connection_made(transport)
        early, self._early = self._early, b""
        if early:
            self._inner.data_received(early)

    def cut_off(self) -> None:
        self._transport.abort()

    def connection_lost(self, exc: Exception | None) -> None:
        self._lobby.leave(self.cut_off)
        if self._is_in:
            self._inner.connection_lost(exc)

    def data_received(self, data: bytes) -> None:
        if self._is_in:
            self._inner.data_received(data)
        else:
            self._early += data  # It came with the handshake's last bytes, a turn before start_tls returns.

    def pause_writing(self) -> None:
        self._inner.pause_writing()

    def resume_writing(self) -> None:
        self._inner.resume_writing()


async def serve(
    stack: contextlib.AsyncExitStack, app: web.Application, address: str, tls: ssl.SSLContext | None
) -> str:
    """Returns the URL."""
    # Monitoring must not use up the descriptors that holders need.
    most = min(MAX_CLIENTS, resource.getrlimit(resource.RLIMIT_NOFILE)[0] // 8)
    lobby = Lobby(most, most)
    if tls:
        sslproto.SSLProtocol.max_size = TLS_READ_BYTES

    @web.middleware
    async def note_request(request: web.Request, handler: Handler) -> web.StreamResponse:
        doorman = request.transport.get_protocol() if request.transport else None
        if not isinstance(doorman, _Doorman):
            return await handler(request)
        lobby.has_spoken(doorman.cut_off)
        try:
            return await handler(request)
        finally:
            lobby.is_idle(doorman.cut_off)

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
            lambda: _Doorman(lobby, make_handler(), tls),
            *split_address(address),
            backlog=BACKLOG,
        )
    except OSError as error:
        raise StartError(f"cannot listen on {address}: {error.strerror}") from error
    stack.callback(server.close)
    for sock in server.sockets:
        sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, UNREAD_MILLISECONDS)
    return f"http{'s' if tls else ''}://{join_address(*server.sockets[0].getsockname()[:2])}"
