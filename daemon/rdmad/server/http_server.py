"""Serves an aiohttp application to a bounded number of clients."""

import asyncio
import contextlib
import logging
import resource
import socket
import ssl
from asyncio import sslproto
from typing import Any, NamedTuple, cast

from aiohttp import web

from rdmad.api.caller import Caller
from rdmad.api.service import Service
from rdmad.broker.books import Books
from rdmad.host import sock_diag
from rdmad.policy.rights import Standing
from rdmad.protocol.errors import ProblemDetails
from rdmad.protocol.text import join_address, split_address
from rdmad.server.http_guard import CALLER, OWNER, READING_METHODS, Guard, problem_response
from rdmad.server.lobby import Lobby
from rdmad.server.sockets import StartError

MAX_CLIENTS = 1024
BACKLOG = 1024
ACCEPTS_PER_ROUND = 4  # Of the event loop.
KEEP_ALIVE_SECONDS = 75
# asyncio would give each TLS client 256 KiB before it has sent a byte.
TLS_READ_BYTES = 4096
# The kernel cuts off a client that leaves what we sent unread for this long.
UNREAD_MILLISECONDS = 20_000
SHUTDOWN_SECONDS = 0.5

log = logging.getLogger(__name__)

_FULL = b"HTTP/1.1 503 Service Unavailable\r\nConnection: close\r\nContent-Length: 17\r\n\r\ntoo many clients\n"


class Origin(NamedTuple):
    uid: int | None  # Of the client's socket, if that is on this host.
    address: str


def _host_of(family: int, peer: tuple[Any, ...]) -> str:
    """A local user can hide whose a socket is, and can choose among many addresses, so those count as one."""
    with contextlib.suppress(OSError), socket.socket(family, socket.SOCK_DGRAM) as trial:
        trial.bind((peer[0], 0, *peer[2:]))
        return "this host"
    return str(peer[0])


def _origin_of(transport: asyncio.BaseTransport) -> Origin:
    theirs, ours = transport.get_extra_info("peername"), transport.get_extra_info("sockname")
    if not (theirs and ours):
        return Origin(None, "")
    try:
        if (uid := sock_diag.owner_uid(theirs[:2], ours[:2])) is not None:
            return Origin(uid, theirs[0])
    except OSError as error:
        log.warning("cannot tell whose an HTTP client is, so it counts as one from another host: %s", error)
    return Origin(None, _host_of(transport.get_extra_info("socket").family, theirs))


class _Doorman(asyncio.Protocol):
    """Stands in front of aiohttp, which has neither a limit on clients nor a deadline for a first request."""

    def __init__(self, books: Books, lobby: Lobby, inner: asyncio.Protocol, tls: ssl.SSLContext | None) -> None:
        self.read: asyncio.Task[Any] | None = None  # The request that is under way, if it changes nothing.
        self._books = books
        self._lobby = lobby
        self._inner = inner
        self._tls = tls
        self._handshake: asyncio.Task[None] | None = None
        self._early = b""
        self._is_in = False

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)
        self.origin = origin = _origin_of(transport)
        self.owner = origin.address if origin.uid is None else self._books.owner_of(origin.uid)
        if not self._lobby.enter(self.cut_off, self.owner):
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
        if self.read:
            self.read.cancel()  # Else those of clients that have gone would pile up, waiting for their turns.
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
    stack: contextlib.AsyncExitStack, service: Service, guard: Guard, app: web.Application, address: str
) -> str:
    """Returns the URL."""
    tls = guard.settings.tls
    # Monitoring must not use up the descriptors that holders need.
    most = min(MAX_CLIENTS, resource.getrlimit(resource.RLIMIT_NOFILE)[0] // 8)
    lobby = Lobby(most, most)
    if tls:
        sslproto.SSLProtocol.max_size = TLS_READ_BYTES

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
    handle = make_handler.request_handler

    # Not a middleware, since aiohttp answers an Expect header ahead of those.
    async def in_turn(request: web.BaseRequest) -> web.StreamResponse:
        doorman = request.transport.get_protocol() if request.transport else None
        if not isinstance(doorman, _Doorman):
            return web.Response(status=503)  # The client has gone.
        lobby.has_spoken(doorman.cut_off)
        try:
            rights = await guard.rights_of(request, doorman.origin.uid)
            is_administrator = rights.standing is Standing.ADMINISTRATOR
            lane = None if is_administrator else ("http", doorman.origin.address if rights.uid is None else rights.uid)
            request[CALLER] = Caller(None, rights, lambda: request.transport is None, service.reading_turns, lane)
            request[OWNER] = None if is_administrator else doorman.owner
            if is_administrator and request.method not in READING_METHODS:
                await service.call_turns.take(lane)
            elif not request.transport:
                return web.Response(status=503)
            else:
                doorman.read = asyncio.current_task()
                await service.reading_turns.take(lane, has_begun=False)
            if request.headers.get("Expect", "100-continue").lower() not in ("100-continue", ""):
                return problem_response(417, ProblemDetails(detail="Expect: only 100-continue is known"))
            return await handle(request)
        finally:
            doorman.read = None
            lobby.is_idle(doorman.cut_off)

    make_handler.request_handler = in_turn
    # The kernel may have to load a module for the first.
    with contextlib.suppress(OSError):
        await asyncio.to_thread(sock_diag.owner_uid, ("127.0.0.1", 0), ("127.0.0.1", 0))
    try:
        server = await asyncio.get_running_loop().create_server(
            lambda: _Doorman(service.books, lobby, make_handler(), tls),
            *split_address(address),
            backlog=ACCEPTS_PER_ROUND,
        )
    except OSError as error:
        raise StartError(f"cannot listen on {address}: {error.strerror}") from error
    stack.callback(server.close)
    for sock in server.sockets:
        sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, UNREAD_MILLISECONDS)
        with sock.dup() as same:
            same.listen(BACKLOG)  # asyncio has one number for both.
    return f"http{'s' if tls else ''}://{join_address(*server.sockets[0].getsockname()[:2])}"
