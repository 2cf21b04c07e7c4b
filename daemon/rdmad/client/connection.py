"""A connection, as a program sees it on either transport."""

import contextlib
from collections.abc import Iterable, Sequence
from functools import partial
from types import TracebackType
from typing import Self

from rdmad.client.buffers import Buffer, flat_bytes
from rdmad.client.negotiation import Negotiator
from rdmad.client.remote.transfers import Transfers
from rdmad.client.remote.windows import Window, Windows
from rdmad.protocol.connections import Grant, Transport
from rdmad.protocol.errors import ConnectionLost, MessageTooLarge

# `close` gives up on a peer whose library acknowledges nothing for this long.
CLOSE_SECONDS = 120
CLOSE_WHEN_CANCELLED_SECONDS = 1


class Connection:
    """Made by `rdmad.connect` and `Listener.accept`. It belongs to the event loop that made it."""

    def __init__(self, negotiator: Negotiator) -> None:
        self._negotiator = negotiator
        self._channel = negotiator.channel
        self._windows = Windows(negotiator)
        self._transfers = Transfers(negotiator)

    @property
    def peer(self) -> tuple[str, int]:
        """The peer's address and TCP port."""
        return self._negotiator.peer

    @property
    def grant(self) -> Grant:
        """What the daemon granted, or why it did not. It changes with a failover."""
        return self._negotiator.grant

    @property
    def transport(self) -> Transport:
        return self.grant.transport

    @property
    def max_message_bytes(self) -> int:
        """The lower of the two sides' limits."""
        return self._channel.max_message_bytes

    def __repr__(self) -> str:
        return f"<rdmad.Connection to {self.peer[0]} port {self.peer[1]} over {self.transport}>"

    async def send(self, message: Buffer) -> None:
        """Sends one message. It waits while the peer has too much unread; the buffer is free once it returns."""
        channel = self._channel
        data = message if type(message) is bytes else flat_bytes(message)
        if len(data) > channel.max_message_bytes:
            raise MessageTooLarge(
                f"the message has {len(data)} bytes, and max_message_bytes is {self.max_message_bytes}"
            )
        if not channel.has_credit():
            await channel.wait_for_credit()
        channel.send(data if type(data) is bytes else bytes(data))

    async def recv(self) -> bytes:
        """The next message. Raises EOFError after the peer's clean close, and ConnectionLost after any other end."""
        channel = self._channel
        while not channel.messages:
            await channel.wait_for_message()
        return channel.pop()

    async def recv_into(self, buffer: Buffer) -> int:
        """Returns the message's length. If the buffer is too small, the message stays for the next call."""
        channel, view = self._channel, flat_bytes(buffer, writable=True)
        while not channel.messages:
            await channel.wait_for_message()
        length = len(channel.messages[0])
        if length > len(view):
            raise MessageTooLarge(f"the next message has {length} bytes, and the buffer only {len(view)}")
        view[:length] = channel.pop()
        return length

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> bytes:
        try:
            return await self.recv()
        except EOFError:
            raise StopAsyncIteration from None

    def expose(self, buffer: Buffer, writable: bool = False) -> Window:
        """Lets the peer reach the buffer. Use the result in `async with`, or await it and close it later."""
        return self._windows.new(flat_bytes(buffer, writable=writable), writable)

    async def read(self, token: Buffer, offset: int = 0, length: int | None = None) -> bytearray:
        """Reads from the peer's window: by default, all of it from `offset` on."""
        return await self._transfers.read(token, offset, length)

    async def read_into(self, token: Buffer, buffer: Buffer, offset: int = 0) -> int:
        """Fills the buffer from the peer's window, and returns its length in bytes."""
        view = flat_bytes(buffer, writable=True)
        await self._transfers.move(False, token, view, [(0, offset, len(view))])
        return len(view)

    async def write(self, token: Buffer, data: Buffer, offset: int = 0) -> None:
        """Writes into the peer's window. A message sent afterwards arrives after the data."""
        view = flat_bytes(data)
        await self._transfers.move(True, token, view, [(0, offset, len(view))])

    async def read_many(self, token: Buffer, buffer: Buffer, pieces: Iterable[Sequence[int]]) -> None:
        """Reads each (local offset, remote offset, length) from the peer's window into the buffer."""
        await self._transfers.move(False, token, flat_bytes(buffer, writable=True), pieces)

    async def write_many(self, token: Buffer, buffer: Buffer, pieces: Iterable[Sequence[int]]) -> None:
        """Writes each (local offset, remote offset, length) from the buffer into the peer's window."""
        await self._transfers.move(True, token, flat_bytes(buffer), pieces)

    async def close(self) -> None:
        """Waits until the peer's library has all that was sent, and frees everything.

        Raises ConnectionLost if the connection has failed with messages unacknowledged, and no call has said so yet.
        """
        await self._close(CLOSE_SECONDS)

    async def _close(self, patience_seconds: float) -> None:
        channel, changed = self._channel, self._negotiator.changed
        channel.start_closing()
        try:
            while not channel.is_over:
                before = channel.outbox.acknowledged
                if not await changed.until(partial(self._has_moved_since, before), patience_seconds):
                    channel.lose(f"the peer acknowledged nothing for {patience_seconds:g} s")
        finally:
            channel.lose("closing was cancelled")
        await self._negotiator.released()
        await self._windows.all_closed()
        if channel.error and not channel.has_raised and channel.outbox.acknowledged < channel.messages_end:
            raise channel.lost(f"{channel.error}; the last messages may not have arrived")

    def _has_moved_since(self, acknowledged: int) -> bool:
        return self._channel.is_over or self._channel.outbox.acknowledged > acknowledged

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(
        self, kind: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        if error is None:
            await self.close()
        else:
            with contextlib.suppress(ConnectionLost):
                await self._close(CLOSE_SECONDS if isinstance(error, Exception) else CLOSE_WHEN_CANCELLED_SECONDS)
