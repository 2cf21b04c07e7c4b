"""The TCP socket under a connection. It carries control frames always, and the stream when RDMA does not."""

import asyncio
import contextlib
import socket
import struct
from typing import Protocol, cast

from pydantic import BaseModel, ValidationError

from rdmad.client import wire
from rdmad.client.channel import Channel
from rdmad.client.wire import MAX_CONTROL_BYTES, MAX_FRAME_DATA_BYTES, PREFIX, SEGMENT, STATUS, Frame, Violation
from rdmad.protocol.base import explain
from rdmad.protocol.text import printable

# A host that has died is noticed after five minutes. That is long enough to sit out a switch's reboot.
KEEPALIVE_OPTIONS = ((socket.TCP_KEEPIDLE, 30), (socket.TCP_KEEPINTVL, 15), (socket.TCP_KEEPCNT, 18))
MAX_UNWRITTEN_BYTES = 2 * MAX_FRAME_DATA_BYTES
# From here on, a second system call is cheaper than a copy.
WRITE_APART_FROM_BYTES = 128 << 10

_SEGMENT_FRAME = struct.Struct(PREFIX.format + SEGMENT.format[1:])
_SEGMENT = int(Frame.SEGMENT)
_LIMITS_AFTER_HELLO: dict[int, int] = {
    Frame.CONTROL: MAX_CONTROL_BYTES,
    Frame.STATUS: STATUS.size,
    Frame.SEGMENT: SEGMENT.size + MAX_FRAME_DATA_BYTES,
}


class Owner(Protocol):
    channel: Channel

    def on_connected(self) -> None: ...
    def on_hello(self, hello: wire.Hello) -> None: ...
    def on_control(self, message: wire.Control) -> None: ...
    def after_frames(self) -> None: ...
    def on_receives_posted(self, epoch: int, posted: int) -> None: ...
    def receives_to_report(self) -> tuple[int, int]: ...
    def on_socket_lost(self, why: str) -> None: ...


class TcpPath(asyncio.Protocol):
    transport: asyncio.Transport

    def __init__(self, owner: Owner) -> None:
        self.closed = asyncio.Event()
        self._owner = owner
        self._splitter = wire.Splitter({Frame.HELLO: MAX_CONTROL_BYTES}, self._on_frame, self._on_cut_frame)
        self._segment_reached = 0
        self._frame_data_bytes = wire.USUAL_FRAME_DATA_BYTES
        self._paused = False
        self._report_owed = False
        self._finishing = False

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.transport = cast(asyncio.Transport, transport)
        sock = transport.get_extra_info("socket")
        sock.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        for option, value in KEEPALIVE_OPTIONS:
            sock.setsockopt(socket.IPPROTO_TCP, option, value)
        self._owner.on_connected()

    def data_received(self, data: bytes) -> None:
        try:
            if not self._finishing:
                self._splitter.feed(data)
        except Violation as violation:
            self._owner.channel.lose(f"the peer broke the protocol: {violation}")
        except ValidationError as error:
            self._owner.channel.lose(f"the peer broke the protocol: {printable(explain(error))}")
        self._owner.after_frames()

    def _on_frame(self, kind: int, body: bytes | memoryview) -> None:
        channel = self._owner.channel
        if kind in (_SEGMENT, Frame.STATUS):
            if len(body) < SEGMENT.size:
                raise Violation("it sent a frame that is too short")
            first, received, consumed, posted = SEGMENT.unpack_from(body)
            channel.on_status(received, consumed)
            if kind == _SEGMENT:
                channel.on_segment(first, memoryview(body)[SEGMENT.size :])
            else:
                self._owner.on_receives_posted(first, posted)
        elif kind == Frame.CONTROL:
            self._owner.on_control(wire.CONTROL.validate_json(bytes(body)))
        else:
            self._splitter.limits = _LIMITS_AFTER_HELLO
            hello = wire.Hello.model_validate_json(bytes(body))
            self._frame_data_bytes = min(hello.max_frame_data_bytes, MAX_FRAME_DATA_BYTES)
            self._owner.on_hello(hello)

    def _on_cut_frame(self, kind: int, start: memoryview) -> wire.Sink | None:
        """A segment's data goes on as it arrives, since gathering the frame first would cost a copy."""
        if kind != _SEGMENT or len(start) < SEGMENT.size:
            return None
        self._segment_reached = SEGMENT.unpack_from(start)[0] + len(start) - SEGMENT.size
        self._on_frame(kind, start)
        return self._on_more_of_segment

    def _on_more_of_segment(self, data: memoryview) -> None:
        offset = self._segment_reached
        self._segment_reached += len(data)
        self._owner.channel.on_segment(offset, data)

    def connection_lost(self, exc: Exception | None) -> None:
        self.closed.set()
        self._owner.on_socket_lost(
            f"the connection to the peer failed: {exc}" if exc else "the peer went away without closing"
        )

    def pause_writing(self) -> None:
        self._paused = True

    def resume_writing(self) -> None:
        self._paused = False
        if self._report_owed:
            self.report()
        if self._owner.channel.path is self:
            self.pump()

    def _write(self, kind: Frame, body: bytes) -> None:
        if self.transport.is_closing() or self._finishing:
            return
        self.transport.write(PREFIX.pack(kind, len(body)) + body)
        if self.transport.get_write_buffer_size() > MAX_UNWRITTEN_BYTES:
            self._owner.channel.lose("the peer has stopped reading its socket")

    def say(self, message: BaseModel) -> None:
        self._write(
            Frame.HELLO if isinstance(message, wire.Hello) else Frame.CONTROL, message.model_dump_json().encode()
        )

    def report(self) -> bool:
        channel = self._owner.channel
        # Only the latest report matters, so a full socket gets one when it drains. The answer to END cannot wait.
        self._report_owed = self._paused and not channel.peer_closed
        if not self._report_owed:
            epoch, posted = self._owner.receives_to_report()
            channel.reported_received, channel.reported_consumed = channel.received, channel.consumed
            self._write(Frame.STATUS, STATUS.pack(epoch, channel.received, channel.consumed, posted))
        return True

    def send_whole(self, message: bytes) -> bool:
        return False  # It may be part of a burst.

    def pump(self) -> None:
        channel = self._owner.channel
        outbox = channel.outbox
        while outbox.cursor < outbox.end and not self._paused and not self.transport.is_closing():
            offset = outbox.cursor
            parts = outbox.take(self._frame_data_bytes)
            received = channel.reported_received = channel.received
            consumed = channel.reported_consumed = channel.consumed
            header = _SEGMENT_FRAME.pack(_SEGMENT, SEGMENT.size + outbox.cursor - offset, offset, received, consumed, 0)
            if len(parts[-1]) < WRITE_APART_FROM_BYTES:
                self.transport.write(b"".join([header, *parts]))
            else:
                self.transport.write(b"".join([header, *parts[:-1]]))
                if not self.transport.is_closing():
                    self.transport.write(parts[-1])

    def abort(self) -> None:
        """A forked child has a copy of the socket, so closing ours alone would tell the peer nothing."""
        if not self.transport.is_closing():
            # Through a duplicate, since uvloop's own socket refuses the call.
            with contextlib.suppress(OSError), self.transport.get_extra_info("socket").dup() as duplicate:
                duplicate.shutdown(socket.SHUT_RDWR)
        self.transport.abort()

    def finish(self) -> None:
        """Closing with unread bytes would reset the socket, and could take our last report with it."""
        self._finishing = True
        if not self.transport.is_closing():
            with contextlib.suppress(OSError):
                self.transport.write_eof()
