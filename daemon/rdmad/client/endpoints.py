"""`connect` and `listen`."""

import asyncio
import logging
from collections import deque
from functools import partial
from typing import Any, Self

from pydantic import Field, ValidationError

from rdmad.client.acceptor import Acceptor
from rdmad.client.connection import Connection
from rdmad.client.connector import Connector
from rdmad.client.negotiation import Negotiator, Terms
from rdmad.client.waiting import Signal
from rdmad.client.wire import MAX_MESSAGE_BYTES
from rdmad.protocol.base import explain, first_invalid_field
from rdmad.protocol.connections import Request
from rdmad.protocol.errors import ConnectionLost, Invalid
from rdmad.protocol.paths import daemon_sockets

DEFAULT_TIMEOUT_SECONDS = 30.0
DEFAULT_MAX_MESSAGE_BYTES = 64 << 20
# Handshakes in flight, and connections that wait for `accept`.
MAX_PENDING_CONNECTIONS = 4096

log = logging.getLogger("rdmad")


class HandshakeTimeout(ConnectionLost, TimeoutError):
    pass


class _Arguments(Request):
    timeout: float = Field(gt=0, le=86_400, exclude=True)
    max_message_bytes: int = Field(strict=True, ge=0, le=MAX_MESSAGE_BYTES, exclude=True)


def _terms(**arguments: object) -> Terms:
    try:
        checked = _Arguments.model_validate(arguments)
    except ValidationError as error:
        raise Invalid(explain(error), field=first_invalid_field(error)) from None
    return Terms(checked, checked.timeout, checked.max_message_bytes, daemon_sockets())


async def connect(
    host: str,
    port: int,
    *,
    timeout: float = DEFAULT_TIMEOUT_SECONDS,
    max_message_bytes: int = DEFAULT_MAX_MESSAGE_BYTES,
    **request: Any,
) -> Connection:
    """Connects to an rdmad listener, over RDMA if both sides can have it and over TCP if not.

    `request` takes any field of a connection request. `timeout` bounds the handshake, in seconds, and with
    `fallback=False` also the wait for RDMA after a failure.
    """
    negotiator = Connector(_terms(timeout=timeout, max_message_bytes=max_message_bytes, **request))
    connection, outcome = Connection(negotiator), asyncio.Event()
    negotiator.on_outcome = outcome.set
    try:
        async with asyncio.timeout(timeout):
            await asyncio.get_running_loop().create_connection(lambda: negotiator.tcp, host, port)
            await outcome.wait()
    except BaseException as error:
        if negotiator.is_started:
            negotiator.channel.lose("the handshake was given up")
        if isinstance(error, TimeoutError):
            raise HandshakeTimeout(f"no connection to {host} port {port} within {timeout:g} s") from None
        raise
    if not negotiator.is_established:
        raise negotiator.refused or ConnectionLost(f"no connection to {host} port {port}: {negotiator.channel.error}")
    return connection


class Listener:
    """Made by `rdmad.listen`. Handshakes run in the background, so a bad peer never holds up `accept`."""

    _server: asyncio.Server
    port: int

    def __init__(self, terms: Terms) -> None:
        self._terms = terms
        self._shaking: dict[Negotiator, None] = {}
        self._ready: deque[Connection] = deque()
        self._changed = Signal()
        self._is_closed = False

    def _new_protocol(self) -> asyncio.Protocol:
        negotiator = Acceptor(self._terms)
        negotiator.on_start = partial(self._admit, negotiator)
        negotiator.on_outcome = partial(self._on_outcome, negotiator, Connection(negotiator))
        return negotiator.tcp

    def _admit(self, negotiator: Negotiator) -> None:
        if len(self._shaking) + len(self._ready) >= MAX_PENDING_CONNECTIONS:
            # The oldest silent one makes room, so that strangers cannot lock real peers out.
            evicted = next((each for each in self._shaking if not each.has_heard_hello), negotiator)
            self._shaking.pop(evicted, None)
            evicted.channel.lose("too many connections are pending")
        if self._is_closed:
            negotiator.channel.lose("the listener was closed")
        self._shaking[negotiator] = None

    def _on_outcome(self, negotiator: Negotiator, connection: Connection) -> None:
        self._shaking.pop(negotiator, None)
        if negotiator.is_established and not self._is_closed:
            self._ready.append(connection)
            self._changed.notify()
        else:
            log.info("dropped a connection from %s: %s", negotiator.peer[0], negotiator.channel.error)

    async def accept(self) -> Connection:
        """The next connection. Raises EOFError once the listener is closed."""
        await self._changed.until(lambda: self._ready or self._is_closed)
        if self._is_closed:
            raise EOFError("the listener is closed")
        return self._ready.popleft()

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Connection:
        try:
            return await self.accept()
        except EOFError:
            raise StopAsyncIteration from None

    async def close(self) -> None:
        """Stops listening, and drops the connections that were never accepted. Accepted ones go on."""
        self._is_closed = True
        self._server.close()
        self._changed.notify()
        unaccepted = [*self._shaking, *(connection._negotiator for connection in self._ready)]
        self._ready.clear()
        for negotiator in unaccepted:
            negotiator.channel.lose("the listener was closed")
        for negotiator in unaccepted:
            await negotiator.released()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *details: object) -> None:
        await self.close()


async def listen(
    host: str,
    port: int,
    *,
    timeout: float = DEFAULT_TIMEOUT_SECONDS,
    max_message_bytes: int = DEFAULT_MAX_MESSAGE_BYTES,
    **request: Any,
) -> Listener:
    """Listens on a TCP port, which may be 0 for any. The other arguments are `connect`'s, for each connection."""
    listener = Listener(_terms(timeout=timeout, max_message_bytes=max_message_bytes, **request))
    listener._server = await asyncio.get_running_loop().create_server(
        listener._new_protocol, host, port, backlog=MAX_PENDING_CONNECTIONS, start_serving=False
    )
    try:
        await listener._server.start_serving()
    except BaseException:
        await listener.close()  # Left to itself, asyncio would go on listening after a cancellation.
        raise
    listener.port = listener._server.sockets[0].getsockname()[1]
    return listener
