"""Varlink on a Unix socket: JSON messages that end in NUL, with descriptors beside them."""

import asyncio
import socket
from collections import deque
from collections.abc import Sequence

from rdmad.runtime import forks

INTERFACE = "io.rdmad.Broker"
READ_BYTES = 64 << 10

_NO_SIGNAL, _CLOSE_ON_EXEC = int(socket.MSG_NOSIGNAL), int(socket.MSG_CMSG_CLOEXEC)
_DESCRIPTOR_SPACE = socket.CMSG_LEN(4)


class Oversized(ConnectionError):
    """A message passed the limit, in bytes or in time, before its end came."""


class VarlinkSocket:
    """asyncio's transports drop descriptors, so this reads and writes the socket itself."""

    def __init__(
        self,
        sock: socket.socket,
        max_message_bytes: int,
        unread_seconds: float,
        *,
        takes_descriptors: bool,
        unfinished_seconds: float | None = None,
    ) -> None:
        sock.setblocking(False)
        self._socket = sock
        self._loop = asyncio.get_running_loop()
        self._max_message_bytes = max_message_bytes
        self._unread_seconds = unread_seconds
        self._takes_descriptors = takes_descriptors
        self._unfinished = bytearray()
        self._unfinished_seconds = unfinished_seconds
        self._unfinished_timer: asyncio.TimerHandle | None = None
        self._messages: deque[bytes] = deque()
        self._descriptors: deque[int] = deque()
        self._waiter: asyncio.Future[None] | None = None
        self._reading = False
        self.ended: asyncio.Future[ConnectionError] = self._loop.create_future()
        self._set_reading(True)

    def _set_reading(self, wanted: bool) -> None:
        if wanted and not self._reading:
            self._loop.add_reader(self._socket.fileno(), self._read)
        elif self._reading and not wanted:
            self._loop.remove_reader(self._socket.fileno())
        self._reading = wanted

    def _read(self) -> None:
        if self._messages:
            # The other side is ahead of us: let the socket's own buffer hold it back.
            self._set_reading(False)
            self._stop_timer()
            return
        try:
            if self._takes_descriptors:
                with forks.postponed():
                    data, extras, _, _ = self._socket.recvmsg(READ_BYTES, _DESCRIPTOR_SPACE, _CLOSE_ON_EXEC)
                    for _, _, numbers in extras:
                        forks.guard(*memoryview(numbers).cast("i"))
                        self._descriptors.extend(memoryview(numbers).cast("i"))
            else:
                data = self._socket.recv(READ_BYTES)
        except BlockingIOError:
            return
        except OSError:
            data = b""
        if not data:
            self._end(ConnectionResetError("the other side closed the socket"))
            return
        if not self._unfinished and data.find(0) == len(data) - 1 < self._max_message_bytes:
            self._messages.append(data[:-1])
        else:
            self._split(data)
        if self._messages:
            self._wake()

    def _split(self, data: bytes) -> None:
        *finished, rest = data.split(b"\0")
        if len(self._unfinished) + len(finished[0] if finished else rest) > self._max_message_bytes:
            self._end(Oversized(f"a message is longer than {self._max_message_bytes} bytes"))
            return
        if finished and self._unfinished:
            finished[0] = bytes(self._unfinished) + finished[0]
            self._unfinished.clear()
        self._unfinished += rest
        self._messages.extend(finished)
        if finished:
            self._stop_timer()
        if rest and self._unfinished_seconds and not self._unfinished_timer:
            late = Oversized(f"a message did not end within {self._unfinished_seconds:g} s")
            self._unfinished_timer = self._loop.call_later(self._unfinished_seconds, self._end, late)

    def _stop_timer(self) -> None:
        if self._unfinished_timer:
            self._unfinished_timer.cancel()
            self._unfinished_timer = None

    def _wake(self) -> None:
        if self._waiter and not self._waiter.done():
            self._waiter.set_result(None)

    def _end(self, error: ConnectionError) -> None:
        self._set_reading(False)
        self._stop_timer()
        if not self.ended.done():
            self.ended.set_result(error)
        self._wake()

    async def receive(self) -> bytes:
        while not self._messages:
            if not self._reading:
                if self.ended.done():
                    raise self.ended.result()
                self._set_reading(True)
            self._waiter = self._loop.create_future()
            await self._waiter
        return self._messages.popleft()

    def take_descriptor(self) -> int | None:
        """The one that came with the last message, for `forks.close`. The kernel drops it if there is no room."""
        return self._descriptors.popleft() if self._descriptors else None

    async def send(self, message: bytes, descriptors: Sequence[int] = ()) -> None:
        """Raises TimeoutError if the other side reads nothing for `unread_seconds`."""
        data = message + b"\0"
        while data:
            try:
                if descriptors:
                    data = data[socket.send_fds(self._socket, [data], descriptors) :]
                    descriptors = ()
                else:
                    data = data[self._socket.send(data, _NO_SIGNAL) :]
            except BlockingIOError:
                await self._writable()

    async def _writable(self) -> None:
        self._waiter = self._loop.create_future()
        self._loop.add_writer(self._socket.fileno(), self._wake)
        try:
            async with asyncio.timeout(self._unread_seconds):
                await self._waiter
        finally:
            if self._socket.fileno() >= 0:
                self._loop.remove_writer(self._socket.fileno())

    def close(self) -> None:
        if self._socket.fileno() < 0:
            return
        self._end(ConnectionAbortedError("the socket was closed"))
        self._loop.remove_writer(self._socket.fileno())
        self._socket.close()
        while self._descriptors:
            forks.close(self._descriptors.popleft())
