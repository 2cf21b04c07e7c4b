"""The TCP socket under a connection."""

import asyncio
import contextlib
import socket
from collections.abc import Callable
from typing import cast

from rdmad.client.core.outbox import Chunk
from rdmad.client.core.wire import MAX_FRAME_DATA_BYTES
from rdmad.client.waiting import Signal

# A host that has died is noticed after five minutes. That is long enough to sit out a switch's reboot.
USUAL_KEEPALIVE = {socket.TCP_KEEPIDLE: 30, socket.TCP_KEEPINTVL: 15, socket.TCP_KEEPCNT: 18}
KEEPALIVES_PER_TIMEOUT = 10
MAX_UNWRITTEN_BYTES = 2 * MAX_FRAME_DATA_BYTES
LINGER_SECONDS = 30


def _keepalive(timeout_seconds: float) -> dict[int, int]:
    """Data that is sent just before the keepalives give up starts the kernel's count anew, so each gets half."""
    every_seconds = max(1, int(timeout_seconds / KEEPALIVES_PER_TIMEOUT))
    return {
        socket.TCP_KEEPIDLE: every_seconds,
        socket.TCP_KEEPINTVL: every_seconds,
        socket.TCP_USER_TIMEOUT: int((timeout_seconds - 2 * every_seconds) / 2 * 1000),
    }


class Tcp(asyncio.Protocol):
    def __init__(
        self,
        sock: socket.socket,
        on_open: Callable[[], None],
        on_bytes: Callable[[bytes], None],
        on_room: Callable[[], None],
        on_lost: Callable[[str], None],
    ) -> None:
        self.socket = sock
        self.has_room = False
        self._on_open, self._on_bytes, self._on_room, self._on_lost = on_open, on_bytes, on_room, on_lost
        self._transport: asyncio.Transport | None = None  # Until it is closed.
        self._is_writable = False
        self._closed = Signal()

    async def open(self, peer_timeout_seconds: float | None) -> None:
        self.socket.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        keepalive = _keepalive(peer_timeout_seconds) if peer_timeout_seconds else USUAL_KEEPALIVE
        for option, value in {socket.TCP_NODELAY: 1, **keepalive}.items():
            self.socket.setsockopt(socket.IPPROTO_TCP, option, value)
        await asyncio.get_running_loop().connect_accepted_socket(lambda: self, self.socket)

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)
        self.has_room = self._is_writable = True
        self._on_open()

    def data_received(self, data: bytes) -> None:
        self._on_bytes(data)

    def pause_writing(self) -> None:
        self.has_room = False

    def resume_writing(self) -> None:
        self.has_room = True
        self._on_room()

    def connection_lost(self, exc: Exception | None) -> None:
        self._transport, self.has_room, self._is_writable = None, False, False
        self._closed.notify()
        self._on_lost(f"the connection to the peer failed: {exc}" if exc else "the peer went away without closing")

    def write(self, chunks: list[Chunk]) -> None:
        for chunk in chunks:
            if self._is_writable and self._transport and not self._transport.is_closing():
                self._transport.write(chunk)

    def is_flooded(self) -> bool:
        return bool(self._transport and self._transport.get_write_buffer_size() > MAX_UNWRITTEN_BYTES)

    def finish(self) -> None:
        """Closing with unread bytes would reset the socket, and could take our last report with it."""
        self._is_writable = False
        if self._transport and not self._transport.is_closing():
            with contextlib.suppress(OSError):
                self._transport.write_eof()

    def abort(self) -> None:
        """A child forked by C code has a copy of the socket, so closing ours alone might tell the peer nothing."""
        self._is_writable = False
        if self._transport:
            with contextlib.suppress(OSError):
                self.socket.shutdown(socket.SHUT_RDWR)
            self._transport.abort()

    async def close(self, *, lingers: bool) -> None:
        try:
            if lingers:
                await self._closed.until(lambda: not self._transport, LINGER_SECONDS)
        finally:
            self._closed.require_own()
            self.abort()
            await self._closed.until(lambda: not self._transport)
