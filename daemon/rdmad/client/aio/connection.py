"""A connection, as a program sees it on either transport."""

import asyncio
import contextlib
from collections.abc import Awaitable, Callable, Iterable, Sequence
from dataclasses import dataclass
from types import TracebackType
from typing import Self

from rdmad.client.aio.driver import Driver
from rdmad.client.aio.log import log
from rdmad.client.aio.transfers import Transfers
from rdmad.client.aio.windows import Window, Windows
from rdmad.client.buffers import Buffer, Destination, Message, flat_bytes, outgoing_bytes, outgoing_parts
from rdmad.client.core.stream import MESSAGE_COST_BYTES, OPEN
from rdmad.client.waiting import spawn
from rdmad.protocol.connections import Grant, Transport
from rdmad.protocol.errors import ConnectionLost, MessageTooLarge, TimedOut
from rdmad.runtime import forks

# `close` gives up on a peer whose library makes no progress for this long, and sooner if an exception is on its way.
CLOSE_SECONDS = 120
HURRIED_CLOSE_SECONDS = 1


@dataclass(frozen=True, kw_only=True)
class Stats:
    """What one end of a connection has done so far."""

    messages_sent: int
    bytes_sent: int
    messages_received: int
    bytes_received: int
    unread_messages: int
    unacknowledged_bytes: int
    failovers: int
    one_sided_bytes: int
    streamed_bytes: int
    served_bytes: int
    registrations_refused: int


def fitting_length(message: bytes, destination: Destination) -> int:
    if len(message) > destination.size_bytes:
        raise MessageTooLarge(
            f"the next message has {len(message)} bytes, and the buffer only {destination.size_bytes}"
        )
    return len(message)


class Connection:
    """Made by `rdmad.connect` and `Listener.accept`. It belongs to the event loop that made it."""

    def __init__(self, driver: Driver) -> None:
        self._driver = driver
        self._stream = driver.stream
        self._generation = driver.generation
        self._windows = Windows(driver)
        self._transfers = Transfers(driver)
        self._send_turn = asyncio.Lock()
        self._senders_waiting = 0

    @property
    def peer(self) -> tuple[str, int]:
        """The peer's address and TCP port."""
        return self._driver.peer

    @property
    def grant(self) -> Grant:
        """What the daemon granted, or why it did not. It changes with a failover."""
        return self._driver.grant

    @property
    def transport(self) -> Transport:
        return self.grant.transport

    @property
    def max_message_bytes(self) -> int:
        """The lower of the two sides' limits."""
        return self._stream.max_message_bytes

    @property
    def closed(self) -> bool:
        """Nothing more can be sent: either end has closed, or the connection is lost. Messages may be left to read."""
        return self._stream.state is not OPEN or self._driver.is_inherited

    def __repr__(self) -> str:
        return f"<rdmad.Connection to {self.peer[0]} port {self.peer[1]} over {self.transport}>"

    def stats(self) -> Stats:
        stream, transfers, windows = self._stream, self._transfers, self._windows
        return Stats(
            messages_sent=stream.messages_sent,
            bytes_sent=stream.cost_sent - stream.messages_sent * MESSAGE_COST_BYTES,
            messages_received=stream.messages_received,
            bytes_received=stream.cost_received - stream.messages_received * MESSAGE_COST_BYTES,
            unread_messages=len(stream.messages),
            unacknowledged_bytes=max(0, stream.messages_end - stream.outbox.acknowledged),
            failovers=self._driver.core.failovers,
            one_sided_bytes=transfers.one_sided_bytes,
            streamed_bytes=transfers.streamed_bytes,
            served_bytes=windows.served_bytes,
            registrations_refused=transfers.registrations_refused + windows.registrations_refused,
        )

    # Messages

    async def send(self, message: Message) -> None:
        """Sends a buffer, or a list of them, as one message. It waits while the peer has too much unread.

        The buffers are free once it returns.
        """
        stream = self._stream
        parts = None if type(message) is bytes else outgoing_parts(message)
        size_bytes = len(message) if parts is None else sum(map(len, parts))  # type: ignore[arg-type]
        if size_bytes > stream.max_message_bytes:
            raise MessageTooLarge(
                f"the message has {size_bytes} bytes, and max_message_bytes is {self.max_message_bytes}"
            )
        if self._senders_waiting or not stream.can_send() or self._generation != forks.generation:
            await self._wait_for_credit()
        self._driver.send(message if parts is None else b"".join(parts))  # type: ignore[arg-type]

    def _send_at_once(self, message: bytes) -> bool:
        """False, with nothing sent, if `send` would wait or raise."""
        if (
            may_leave := not self._senders_waiting
            and self._stream.can_send()
            and len(message) <= self.max_message_bytes
        ):
            self._driver.send(message)
        return may_leave

    async def _wait_for_credit(self) -> None:
        driver, stream = self._driver, self._stream
        driver.require_open()
        self._senders_waiting += 1
        try:
            async with self._send_turn:
                await driver.changed.until(lambda: stream.can_send() or stream.state is not OPEN)
        finally:
            self._senders_waiting -= 1
        driver.require_open()
        driver.burst.resume()

    async def flush(self) -> None:
        """Waits until the peer's library has every message sent so far. Raises ConnectionLost if it never will."""
        driver, stream = self._driver, self._stream
        driver.require_own()
        wanted = stream.messages_end
        if stream.outbox.acknowledged < wanted:
            await self._transfers.prompt_report(wanted)
            await driver.changed.until(lambda: stream.outbox.acknowledged >= wanted or stream.is_over)
        if stream.outbox.acknowledged < wanted:
            raise self._undelivered(ConnectionLost)

    def _undelivered(self, kind: type[ConnectionLost]) -> ConnectionLost:
        self._driver.has_told_of_loss = True
        return kind(f"{self._stream.error}; the last messages may not have arrived")

    async def recv(self) -> bytes:
        """The next message. Raises EOFError after the peer's clean close, and ConnectionLost after any other end."""
        stream = self._stream
        while not stream.messages or self._generation != forks.generation:
            await self._message_may_have_come()
        message = stream.pop()
        if stream.owes_report:
            self._driver.step()
        return message

    def _message_may_have_come(self) -> Awaitable[None]:
        driver, stream = self._driver, self._stream
        if stream.state is not OPEN or self._generation != forks.generation:
            driver.require_own()
            if stream.error and not stream.peer_closed:
                raise driver.lost(stream.error)
            if stream.peer_closed or stream.is_over:
                raise EOFError(driver.closed_words())
        return driver.readers.wait()

    async def recv_into(self, buffer: Buffer) -> int:
        """Returns the message's length. If the buffer is too small, the message stays for the next call."""
        stream, destination = self._stream, Destination(buffer)
        while not stream.messages or self._generation != forks.generation:
            await self._message_may_have_come()
        if len(stream.messages[0]) > destination.size_bytes:
            self._driver.readers.wake(1)  # Another reader may have room for it.
        length = fitting_length(stream.messages[0], destination)
        with destination as view:
            view[:length] = await self.recv()
        return length

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> bytes:
        try:
            return await self.recv()
        except EOFError:
            raise StopAsyncIteration from None

    # Remote memory

    def expose(self, buffer: Buffer, writable: bool = False, *, require_one_sided: bool = False) -> Window:
        """Lets the peer reach the buffer. Use the result in `async with`, or await it and close it later.

        With `require_one_sided`, opening it raises Refused if the peer could not reach it by one-sided RDMA.
        """
        self._driver.require_own()
        return Window(self._windows, flat_bytes(buffer, writable=writable), writable, require_one_sided)

    async def read(self, token: Buffer, offset: int = 0, length: int | None = None) -> bytearray:
        """Reads from the peer's window: by default, all of it from `offset` on."""
        return await self._transfers.read(token, offset, length)

    async def read_into(self, token: Buffer, buffer: Buffer, offset: int = 0) -> int:
        """Fills the buffer from the peer's window, and returns its length in bytes."""
        with Destination(buffer) as view:
            await self._transfers.move(False, token, view, [(0, offset, len(view))])
        return len(view)

    async def write(self, token: Buffer, data: Buffer, offset: int = 0) -> None:
        """Writes into the peer's window. A message sent afterwards arrives after the data."""
        view = outgoing_bytes(data)
        await self._transfers.move(True, token, view, [(0, offset, len(view))])

    async def read_many(self, token: Buffer, buffer: Buffer, pieces: Iterable[Sequence[int]]) -> None:
        """Reads each (local offset, remote offset, length) from the peer's window into the buffer."""
        await self._transfers.move(False, token, flat_bytes(buffer, writable=True), pieces)

    async def write_many(self, token: Buffer, buffer: Buffer, pieces: Iterable[Sequence[int]]) -> None:
        """Writes each (local offset, remote offset, length) from the buffer into the peer's window."""
        await self._transfers.move(True, token, outgoing_bytes(buffer), pieces)

    # Ending

    def _when_over(self, callback: Callable[[], None]) -> None:
        self._driver.on_path_change.append(lambda: callback() if self._stream.is_over else None)
        if self._stream.is_over:
            callback()

    def _warn_of_untold_loss(self) -> None:
        if not (self._stream.is_delivered or self._driver.has_told_of_loss or self._driver.is_inherited):
            log.warning("a connection to %s was never closed: %s", self.peer[0], self._undelivered(ConnectionLost))

    async def close(self, timeout: float | None = None) -> None:
        """Waits until each end's library has all that the other sent, and frees everything.

        Raises ConnectionLost if messages of ours may not have arrived, and no call has said so yet. After `timeout`
        seconds it stops waiting for the peer, and that error is a TimeoutError too.
        """
        await self._close(CLOSE_SECONDS, timeout)

    async def _close(self, patience_seconds: float, timeout_seconds: float | None = None) -> None:
        driver, stream = self._driver, self._stream
        if driver.is_inherited:
            return
        driver.close()
        kind = ConnectionLost
        try:
            async with asyncio.timeout(timeout_seconds) as limit:
                while not stream.is_over:
                    if not await self._made_progress(patience_seconds):
                        kind = TimedOut
                        driver.lose(f"the peer acknowledged nothing for {patience_seconds:g} s")
        except TimeoutError:
            kind = TimedOut
            driver.lose(f"closing did not end within {timeout_seconds:g} s")
        finally:
            driver.lose("closing was cancelled")
        if (deadline := limit.when()) is not None:
            patience_seconds = max(deadline - asyncio.get_running_loop().time(), HURRIED_CLOSE_SECONDS)
        await self._let_go(patience_seconds)
        if not stream.is_delivered and not driver.has_told_of_loss:
            raise self._undelivered(kind)

    async def _made_progress(self, seconds: float) -> bool:
        stream = self._stream
        before = stream.outbox.acknowledged, stream.received
        return await self._driver.changed.until(
            lambda: stream.is_over or (stream.outbox.acknowledged, stream.received) != before, seconds
        )

    async def _let_go(self, seconds: float) -> None:
        """What is not done by then goes on in the background. Only a window that is still open is an error."""
        clock = asyncio.get_running_loop().time
        give_up_at = clock() + seconds
        await self._windows.all_closed(seconds)
        await self._driver.released(give_up_at - clock())

    def abort(self) -> Awaitable[None]:
        """Drops the connection at once, with whatever has not arrived. The peer gets ConnectionLost.

        The result need not be awaited. It ends when the windows are closed and the grant is freed, or after a second.
        """

        async def let_go() -> None:
            self._driver.require_own()
            with contextlib.suppress(TimedOut):
                await self._let_go(HURRIED_CLOSE_SECONDS)

        self._driver.has_told_of_loss = True
        self._driver.lose("the connection was aborted")
        return spawn(let_go())

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(
        self, kind: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        if error is None:
            await self.close()
        else:
            with contextlib.suppress(ConnectionLost):
                await self._close(HURRIED_CLOSE_SECONDS)
