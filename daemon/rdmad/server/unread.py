"""Bounds the descriptors that a client has been sent and has not read.

The kernel counts them against the sender's limit of open files, even after the sender has closed its end. Past that
limit, it would send none to anybody.
"""

import asyncio
import contextlib
import fcntl
import socket
import termios
from collections.abc import Callable

# Sockets take at most a quarter of that limit.
MAX_UNREAD_DESCRIPTORS = 3
# No event tells that a socket has been read to its end.
FIRST_LOOK_SECONDS, LONGEST_LOOK_SECONDS = 0.001, 5

_NOTHING = bytes(4)


class UnreadDescriptors:
    def __init__(self, sock: socket.socket) -> None:
        self.sent = 0  # Since the socket was last seen empty.
        self._socket = sock

    def _are_read(self) -> bool:
        if self.sent and fcntl.ioctl(self._socket, termios.TIOCOUTQ, _NOTHING) == _NOTHING:
            self.sent = 0
        return not self.sent

    async def make_room(self) -> None:
        """Lasts as long as the client's socket does, like the wait for its next call."""
        seconds = FIRST_LOOK_SECONDS
        while self.sent >= MAX_UNREAD_DESCRIPTORS and not self._are_read():
            await asyncio.sleep(seconds)
            seconds = min(2 * seconds, LONGEST_LOOK_SECONDS)

    def hang_up(self, close: Callable[[], None], seconds: float = FIRST_LOOK_SECONDS) -> None:
        """`close` is called once the client has read them, or has closed its end."""
        if self._are_read():
            close()
            return
        with contextlib.suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)
        asyncio.get_running_loop().call_later(seconds, self.hang_up, close, min(2 * seconds, LONGEST_LOOK_SECONDS))
