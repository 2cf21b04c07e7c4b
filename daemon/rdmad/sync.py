"""The library for programs with no event loop: the same calls and errors, without `await`. See docs/library.md.

Any thread may make any call. One background thread does the work, so data leaves and failover happens while the program
computes. A `timeout` is in seconds. When it runs out, the call is cancelled and raises TimeoutError.
"""

import asyncio
import functools
import multiprocessing.util
import os
import sys
import weakref
from collections import deque
from collections.abc import Awaitable, Callable, Iterable, Iterator, Sequence
from functools import partial
from types import TracebackType
from typing import Generic, Self, TypeVar, Unpack

from rdmad.client import background
from rdmad.client.aio import connection, listener, mads, registration, windows
from rdmad.client.aio.connect import connect as _connect
from rdmad.client.aio.connection import Stats
from rdmad.client.aio.log import log
from rdmad.client.aio.options import DEFAULT_MAX_MESSAGE_BYTES, DEFAULT_TIMEOUT_SECONDS, MadOptions, RequestOptions
from rdmad.client.buffers import Buffer, Destination, Message, flat_bytes, outgoing_bytes, outgoing_parts
from rdmad.client.core.pieces import Pieces
from rdmad.client.waiting import spawn
from rdmad.protocol.connections import Attempt, Grant, Transport
from rdmad.protocol.errors import AccessError, ConnectionLost, Error, MessageTooLarge, Refused
from rdmad.protocol.mads import Mad, MadQueueState
from rdmad.runtime.forks import OfOneProcess

__all__ = [
    "AccessError",
    "Attempt",
    "Connection",
    "ConnectionLost",
    "Error",
    "Grant",
    "Listener",
    "Mad",
    "MadSubscription",
    "MessageTooLarge",
    "Pieces",
    "Refused",
    "Registration",
    "Stats",
    "Window",
    "connect",
    "listen",
    "register",
    "subscribe_mads",
]

# At exit, messages that have not arrived get this long for each step of progress, and this many steps.
_EXIT_STEP_SECONDS = 2
_MAX_EXIT_STEPS = 15

_ItemT = TypeVar("_ItemT")

_open_connections: set[connection.Connection] = set()  # Only the background thread touches it.
os.register_at_fork(after_in_child=_open_connections.clear)


class _Blocking:
    def __init__(self, close: Callable[[], Awaitable[None]]) -> None:
        self._process = OfOneProcess()
        self._close = close

    def _run(
        self,
        job: Callable[[], Awaitable[_ItemT]],
        timeout: float | None = None,
        undo: Callable[[_ItemT], object] | None = None,
        shortcut: background.Shortcut | None = None,
    ) -> _ItemT:
        self._process.require_own()
        return background.run(job, timeout, undo, shortcut)

    def _end(self, job: Callable[[], Awaitable[object]]) -> None:
        """A forked child that unwinds its parent's `with` blocks closes nothing, nor does a finalizer at exit."""
        if not self._process.is_inherited and not sys.is_finalizing():
            background.run(job)

    def close(self) -> None:
        self._end(self._close)

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        self.close()


class _Source(_Blocking, Generic[_ItemT]):
    """What an interrupted call had just taken is kept for the next."""

    def __init__(self, take: Callable[[], Awaitable[_ItemT]], close: Callable[[], Awaitable[None]]) -> None:
        super().__init__(close)
        self._take = take
        self._kept: deque[_ItemT] = deque()

    def _next(self, timeout: float | None) -> _ItemT:
        async def take() -> _ItemT:
            return self._kept.popleft() if self._kept else await self._take()

        return self._run(take, timeout, self._kept.appendleft)

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> _ItemT:
        try:
            return self._next(None)
        except EOFError:
            raise StopIteration from None


def _close_unclaimed(
    thing: windows.Window | registration.Registration | listener.Listener | mads.MadSubscription,
) -> None:
    spawn(thing.close())


class Window(_Blocking):
    """Made by `Connection.expose`, and open until it is closed. Send `token` to the peer."""

    def __init__(self, window: windows.Window) -> None:
        super().__init__(window.close)
        self._window = window
        self.token = window.token

    @property
    def one_sided(self) -> bool:
        """The peer can reach it by one-sided RDMA just now."""
        return self._window.one_sided


class Registration(_Blocking):
    """Made by `register`."""

    def __init__(self, registered: registration.Registration) -> None:
        super().__init__(registered.close)
        self._registration = registered

    @property
    def devices(self) -> list[str]:
        """The devices on which the buffer is registered now."""
        return self._registration.devices


def _listed(pieces: Iterable[Sequence[int]]) -> Iterable[Sequence[int]]:
    """A generator is the program's code, and must not run on the background thread."""
    return list(pieces) if isinstance(pieces, Iterator) else pieces


class Connection(_Source[bytes]):
    """Made by `connect` and `Listener.accept`. Iterating over it gives its messages, until the peer closes."""

    def __init__(self, opened: connection.Connection) -> None:
        """On the background thread."""
        super().__init__(opened.recv, opened.close)
        self._connection = opened
        _open_connections.add(opened)
        opened._when_over(partial(_on_end, opened, weakref.ref(self)))
        _flush_at_exit_of(os.getpid())

    @property
    def peer(self) -> tuple[str, int]:
        return self._connection.peer

    @property
    def grant(self) -> Grant:
        return self._connection.grant

    @property
    def transport(self) -> Transport:
        return self._connection.transport

    @property
    def max_message_bytes(self) -> int:
        return self._connection.max_message_bytes

    @property
    def closed(self) -> bool:
        return self._connection.closed

    def __repr__(self) -> str:
        return repr(self._connection).replace("rdmad.", "rdmad.sync.", 1)

    def stats(self) -> Stats:
        async def between_steps() -> Stats:
            return self._connection.stats()

        return self._run(between_steps)

    def send(self, message: Message, *, timeout: float | None = None) -> None:
        """Sends a buffer, or a list of them, as one message. It waits while the peer has too much unread."""
        opened = self._connection
        if type(message) is bytes:
            self._run(partial(opened.send, message), timeout, shortcut=partial(opened._send_at_once, message))
        else:
            self._run(partial(opened.send, outgoing_parts(message)), timeout)

    def flush(self, timeout: float | None = None) -> None:
        """Waits until the peer's library has every message sent so far."""
        self._run(self._connection.flush, timeout)

    def recv(self, timeout: float | None = None) -> bytes:
        """The next message. Raises EOFError after the peer's clean close, and ConnectionLost after any other end."""
        return self._next(timeout)

    def recv_into(self, buffer: Buffer, timeout: float | None = None) -> int:
        """Returns the message's length. If the buffer is too small, the message stays for the next call."""

        async def take() -> int:
            if not self._kept:
                return await self._connection.recv_into(buffer)
            length = connection.fitting_length(self._kept[0], destination := Destination(buffer))
            with destination as view:
                view[:length] = self._kept.popleft()
            return length

        return self._run(take, timeout, lambda length: self._kept.appendleft(bytes(outgoing_bytes(buffer)[:length])))

    def expose(self, buffer: Buffer, writable: bool = False, *, require_one_sided: bool = False) -> Window:
        """Lets the peer reach the buffer, until the result is closed."""
        view = flat_bytes(buffer, writable=writable)
        opening = partial(self._connection.expose, view, writable, require_one_sided=require_one_sided)
        return Window(self._run(opening, None, _close_unclaimed))

    def read(
        self, token: Buffer, offset: int = 0, length: int | None = None, *, timeout: float | None = None
    ) -> bytearray:
        """Reads from the peer's window: by default, all of it from `offset` on."""
        return self._run(partial(self._connection.read, token, offset, length), timeout)

    def read_into(self, token: Buffer, buffer: Buffer, offset: int = 0, *, timeout: float | None = None) -> int:
        """Fills the buffer from the peer's window, and returns its length in bytes."""
        return self._run(partial(self._connection.read_into, token, buffer, offset), timeout)

    def write(self, token: Buffer, data: Buffer, offset: int = 0, *, timeout: float | None = None) -> None:
        """Writes into the peer's window. A message sent afterwards arrives after the data."""
        self._run(partial(self._connection.write, token, outgoing_bytes(data), offset), timeout)

    def read_many(
        self, token: Buffer, buffer: Buffer, pieces: Iterable[Sequence[int]], *, timeout: float | None = None
    ) -> None:
        """Reads each (local offset, remote offset, length) from the peer's window into the buffer."""
        view = flat_bytes(buffer, writable=True)
        self._run(partial(self._connection.read_many, token, view, _listed(pieces)), timeout)

    def write_many(
        self, token: Buffer, buffer: Buffer, pieces: Iterable[Sequence[int]], *, timeout: float | None = None
    ) -> None:
        """Writes each (local offset, remote offset, length) from the buffer into the peer's window."""
        self._run(partial(self._connection.write_many, token, outgoing_bytes(buffer), _listed(pieces)), timeout)

    def close(self, timeout: float | None = None) -> None:
        """Waits until each end's library has all that the other sent, and frees everything."""
        self._end(partial(self._connection.close, timeout))

    def abort(self) -> None:
        """Drops the connection at once, with whatever has not arrived. The peer gets ConnectionLost."""
        self._end(self._connection.abort)

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        self._end(partial(self._connection.__aexit__, kind, error, traceback))


async def _wrapped(opening: Callable[[], Awaitable[connection.Connection]]) -> Connection:
    return Connection(await opening())


class Listener(_Source[Connection]):
    """Made by `listen`. Iterating over it gives its connections, until it is closed."""

    def __init__(self, listening: listener.Listener) -> None:
        async def close() -> None:
            while self._kept:
                self._kept.pop()._connection.abort()
            await listening.close()

        super().__init__(partial(_wrapped, listening.accept), close)
        self.port = listening.port

    def accept(self, timeout: float | None = None) -> Connection:
        """The next connection. Raises EOFError once the listener is closed."""
        return self._next(timeout)


class MadSubscription(_Source[Mad]):
    """Made by `subscribe_mads`. Iterating over it gives its MADs, until it is closed."""

    def __init__(self, subscription: mads.MadSubscription) -> None:
        super().__init__(subscription.receive, subscription.close)
        self._subscription = subscription
        self.id = subscription.id

    def send(
        self, mad: Buffer, lid: int = 0, *, gid: str | None = None, timeout_ms: int = 1000, service_level: int = 0
    ) -> None:
        """The answer to a request, or its timeout, comes through `receive` under the same transaction id."""
        self._run(
            partial(self._subscription.send, mad, lid, gid=gid, timeout_ms=timeout_ms, service_level=service_level)
        )

    def receive(self, timeout: float | None = None) -> Mad:
        """The next MAD. Raises EOFError once the subscription is closed."""
        return self._next(timeout)

    def state(self) -> MadQueueState:
        """Depth, drops, timeouts and the noisiest sources."""
        return self._run(self._subscription.state)


def connect(
    host: str,
    port: int,
    *,
    timeout: float = DEFAULT_TIMEOUT_SECONDS,
    peer_timeout: float | None = None,
    max_message_bytes: int = DEFAULT_MAX_MESSAGE_BYTES,
    local_addr: tuple[str, int] | None = None,
    wait_for_rdma: bool = True,
    **request: Unpack[RequestOptions],
) -> Connection:
    """Connects to an rdmad listener, as `rdmad.connect` does."""

    def opening() -> Awaitable[connection.Connection]:
        return _connect(
            host,
            port,
            timeout=timeout,
            peer_timeout=peer_timeout,
            max_message_bytes=max_message_bytes,
            local_addr=local_addr,
            wait_for_rdma=wait_for_rdma,
            **request,
        )

    return background.run(partial(_wrapped, opening), None, lambda unclaimed: unclaimed._connection.abort())


def listen(
    host: str,
    port: int,
    *,
    timeout: float = DEFAULT_TIMEOUT_SECONDS,
    peer_timeout: float | None = None,
    max_message_bytes: int = DEFAULT_MAX_MESSAGE_BYTES,
    reuse_port: bool = False,
    **request: Unpack[RequestOptions],
) -> Listener:
    """Listens on a TCP port, as `rdmad.listen` does."""

    def opening() -> Awaitable[listener.Listener]:
        return listener.listen(
            host,
            port,
            timeout=timeout,
            peer_timeout=peer_timeout,
            max_message_bytes=max_message_bytes,
            reuse_port=reuse_port,
            **request,
        )

    return Listener(background.run(opening, None, _close_unclaimed))


def register(buffer: Buffer, *, device: str | None = None) -> Registration:
    """Registers a buffer for all of this process's connections, as `rdmad.register` does."""
    registering = partial(registration.register, flat_bytes(buffer), device=device)
    return Registration(background.run(registering, None, _close_unclaimed))


def subscribe_mads(device: str | None, mgmt_class: int, **request: Unpack[MadOptions]) -> MadSubscription:
    """Subscribes to a class of MADs, as `rdmad.subscribe_mads` does."""
    return MadSubscription(
        background.run(lambda: mads.subscribe_mads(device, mgmt_class, **request), None, _close_unclaimed)
    )


async def _flush_all() -> None:
    connections = list(_open_connections)
    flushing = asyncio.gather(*(each.flush() for each in connections), return_exceptions=True)
    left_bytes = None
    for _ in range(_MAX_EXIT_STEPS):
        before, left_bytes = left_bytes, sum(each.stats().unacknowledged_bytes for each in connections)
        if left_bytes in (0, before):
            break
        await asyncio.wait([flushing], timeout=_EXIT_STEP_SECONDS)
    if left_bytes:
        log.warning("the program is ending, and %d bytes of its messages may not have arrived", left_bytes)


@functools.cache
def _flush_at_exit_of(pid: int) -> None:
    """Not by atexit, which the workers of multiprocessing skip."""
    multiprocessing.util.Finalize(
        None, lambda: background.run(_flush_all) if _open_connections else None, exitpriority=0
    )


def _on_end(ended: connection.Connection, face: weakref.ref[Connection]) -> None:
    _open_connections.discard(ended)
    if in_use := face():
        weakref.finalize(in_use, ended._warn_of_untold_loss)
    else:
        ended._warn_of_untold_loss()
