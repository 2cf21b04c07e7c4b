"""The cable between two simulated QPs: a Unix socket that carries packets."""

import contextlib
import secrets
import socket
import struct
from collections.abc import Callable

from rdmad.runtime import forks
from rdmad.verbs.simulated.completions import CompletionChannel

_HEADER = struct.Struct("<BQQII")  # kind, key, address, length asked, length of the payload
_READ_BYTES = 1 << 18

OnPacket = Callable[[int, int, int, int, bytearray], None]


def _address(qp_number: int) -> str:
    return f"\0rdmad-simulated-qp-{qp_number}"


def new_qp_number() -> int:
    """Wider than an adapter's 24 bits, because it alone must tell apart the QPs of every process."""
    return secrets.randbits(48)


class Cable:
    def __init__(
        self, number: int, channel: CompletionChannel, on_packet: OnPacket, on_cut: Callable[[], None]
    ) -> None:
        self._number = number
        self._channel = channel
        self._on_packet = on_packet
        self._on_cut = on_cut
        self._incoming = bytearray()
        self._outgoing = bytearray()
        self._joined = False
        self._writing = False
        self._socket = forks.new_socket(socket.AF_UNIX)
        self._socket.bind(_address(number))
        self._socket.listen(1)

    @property
    def is_cut(self) -> bool:
        return self._socket.fileno() < 0

    def plug(self, remote_number: int) -> None:
        """The lower number dials, and the higher one answers."""
        if self._number > remote_number:
            self._channel.watch(self._socket.fileno(), self._answer)
            return
        self._socket.close()
        self._socket = forks.new_socket(socket.AF_UNIX)
        if self._socket.connect_ex(_address(remote_number)):
            self.cut()
        else:
            self._join()

    def _answer(self) -> None:
        try:
            with forks.postponed():
                accepted = forks.guard_socket(self._socket.accept()[0])
        except OSError:
            self._lose()
            return
        self._channel.forget(self._socket.fileno())
        self._socket.close()
        self._socket = accepted
        accepted.setblocking(False)
        self._join()

    def _join(self) -> None:
        self._joined = True
        self._channel.watch(self._socket.fileno(), self._work)
        self.flush()

    def put(
        self, kind: int, key: int = 0, address: int = 0, length: int = 0, payload: bytes | memoryview = b""
    ) -> None:
        self._outgoing += _HEADER.pack(kind, key, address, length, len(payload))
        self._outgoing += payload

    def flush(self) -> None:
        if not self._joined or self.is_cut:
            return
        try:
            if self._outgoing:
                del self._outgoing[: self._socket.send(self._outgoing, socket.MSG_NOSIGNAL)]
        except BlockingIOError:
            pass
        except OSError:
            # The peer's last words may still be unread. Reading them ends in the cut.
            self._outgoing.clear()
        if self._writing != bool(self._outgoing):
            self._writing = not self._writing
            self._channel.watch(self._socket.fileno(), self._work, writing=self._writing)

    def _work(self) -> None:
        try:
            data = self._socket.recv(_READ_BYTES)
        except BlockingIOError:
            self.flush()
            return
        except OSError:
            data = b""
        if not data:
            self._lose()
            return
        incoming = self._incoming
        incoming += data
        while len(incoming) >= _HEADER.size and not self.is_cut:
            kind, key, address, length, payload_length = _HEADER.unpack_from(incoming)
            end = _HEADER.size + payload_length
            if len(incoming) < end:
                break
            payload = incoming[_HEADER.size : end]
            del incoming[:end]
            self._on_packet(kind, key, address, length, payload)
        self.flush()

    def _lose(self) -> None:
        self.cut()
        self._on_cut()

    def cut(self) -> None:
        if not self.is_cut:
            if self._joined:
                with contextlib.suppress(OSError):
                    self._socket.send(self._outgoing, socket.MSG_NOSIGNAL)
            self._channel.forget(self._socket.fileno())
            self._socket.close()
