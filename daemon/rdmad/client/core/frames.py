"""The bytes on the TCP socket. It carries control frames always, and the stream when RDMA does not."""

import struct
from collections.abc import Callable

from pydantic import BaseModel, ValidationError

from rdmad.client.core import wire
from rdmad.client.core.outbox import Chunk
from rdmad.client.core.stream import Stream
from rdmad.client.core.wire import MAX_CONTROL_BYTES, MAX_FRAME_DATA_BYTES, PREFIX, SEGMENT, STATUS, Frame, Violation
from rdmad.protocol.base import explain
from rdmad.protocol.text import printable

# From here on, a second system call is cheaper than a copy.
WRITE_APART_FROM_BYTES = 128 << 10

_SEGMENT_FRAME = struct.Struct(PREFIX.format + SEGMENT.format[1:])
_SEGMENT = int(Frame.SEGMENT)
_LIMITS_AFTER_HELLO: dict[int, int] = {
    Frame.CONTROL: MAX_CONTROL_BYTES,
    Frame.STATUS: STATUS.size,
    Frame.SEGMENT: SEGMENT.size + MAX_FRAME_DATA_BYTES,
}


class Frames:
    def __init__(
        self,
        stream: Stream,
        on_message: Callable[[wire.Hello | wire.Control], None],
        on_receives_posted: Callable[[int, int], None],
    ) -> None:
        self.unsent: list[bytes] = []  # Every frame but segments.
        self._stream = stream
        self._on_message = on_message
        self._on_receives_posted = on_receives_posted
        self._splitter = wire.Splitter({Frame.HELLO: MAX_CONTROL_BYTES}, self._on_frame, self._on_cut_frame)
        self._segment_reached = 0
        self._frame_data_bytes = wire.USUAL_FRAME_DATA_BYTES

    def receive(self, data: bytes) -> None:
        try:
            self._splitter.feed(data)
        except ValidationError as error:
            raise Violation(printable(explain(error))) from None

    def _on_frame(self, kind: int, body: bytes | memoryview) -> None:
        if kind in (_SEGMENT, Frame.STATUS):
            if len(body) < SEGMENT.size:
                raise Violation("it sent a frame that is too short")
            first, received, consumed, posted = SEGMENT.unpack_from(body)
            self._stream.on_report(received, consumed)
            if kind == _SEGMENT:
                self._stream.on_segment(first, memoryview(body)[SEGMENT.size :])
            else:
                self._on_receives_posted(first, posted)
        elif kind == Frame.CONTROL:
            self._on_message(wire.CONTROL.validate_json(bytes(body)))
        else:
            self._splitter.limits = _LIMITS_AFTER_HELLO
            hello = wire.Hello.model_validate_json(bytes(body))
            self._frame_data_bytes = min(hello.max_frame_data_bytes, MAX_FRAME_DATA_BYTES)
            self._on_message(hello)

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
        self._stream.on_segment(offset, data)

    def say(self, message: BaseModel) -> None:
        body = message.model_dump_json().encode()
        self.unsent.append(
            PREFIX.pack(Frame.HELLO if isinstance(message, wire.Hello) else Frame.CONTROL, len(body)) + body
        )

    def report(self, epoch: int, receives_posted: int) -> None:
        body = STATUS.pack(epoch, *self._stream.take_report(), receives_posted)
        self.unsent.append(PREFIX.pack(Frame.STATUS, len(body)) + body)

    def take_unsent(self) -> list[Chunk]:
        unsent, self.unsent = self.unsent, []
        return [b"".join(unsent)]

    def take_segment(self) -> list[Chunk]:
        """One frame of the stream, which must have unsent bytes."""
        outbox = self._stream.outbox
        offset = outbox.cursor
        parts = outbox.take(self._frame_data_bytes)
        received, consumed = self._stream.take_report()
        header = _SEGMENT_FRAME.pack(_SEGMENT, SEGMENT.size + outbox.cursor - offset, offset, received, consumed, 0)
        if len(parts[-1]) < WRITE_APART_FROM_BYTES:
            return [b"".join([header, *parts])]
        return [b"".join([header, *parts[:-1]]), parts[-1]]
