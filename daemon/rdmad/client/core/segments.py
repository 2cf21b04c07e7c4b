"""The stream in one QP's sends and receives. A send needs a credit: a receive that the peer has reported as posted."""

import io
import itertools
from functools import cached_property
from typing import NamedTuple

from rdmad.client.core.proof import SAFE_MTU, Progress
from rdmad.client.core.send_queue import SendQueue
from rdmad.client.core.stream import Stream
from rdmad.client.core.wire import SEGMENT, WHOLE, Record, Violation

MAX_POST_BYTES = 1 << 20
# A report by RDMA uses up a receive. Below this depth that alone would call for a report in return, for ever.
MIN_DEPTH_FOR_REPORTS = 8

_HEADER_BYTES = SEGMENT.size
_WHOLE_BYTES = WHOLE.size
_MESSAGE = int(Record.MESSAGE)
_header, _pack_header = SEGMENT.pack, SEGMENT.pack_into
_unpack_header, _unpack_whole = SEGMENT.unpack_from, WHOLE.unpack_from

# The first slot of the ring, how many, the length of the last, and the id of the last if it is to be signalled.
Sends = tuple[int, int, int, int | None]


class Ring(NamedTuple):
    """Where each slot's block is. That is worked out once, so that sending and receiving look nothing up."""

    memories: list[memoryview]
    offsets: list[int]

    def views(self, start: int, end: int) -> list[memoryview]:
        """That part of each block, twice round, so that any run of slots is one slice."""
        return [memory[at + start : at + end] for memory, at in zip(*self, strict=True)] * 2


class Layout(NamedTuple):
    sends: Ring
    receives: Ring  # All are posted.
    send_queue: SendQueue
    segment_bytes: int


class Segments:
    def __init__(self, stream: Stream, layout: Layout, peer_depth: int, probe_sizes: list[int]) -> None:
        self.sent = self.taken = 0
        self.owes_report = False
        self.probes = len(probe_sizes)  # The first segments in each direction.
        self._probe_sizes = probe_sizes
        self._stream = stream
        self._sends, self._receives, self._send_queue, self._segment_bytes = layout
        self._payload_bytes = self._segment_bytes - _HEADER_BYTES
        self._most_in_one_post = MAX_POST_BYTES // self._payload_bytes + 1
        self._send_depth, self._depth = len(self._sends.offsets), len(self._receives.offsets)
        self._receives_posted = self._receives_reported = self._depth
        self._peer_receives_posted = self._peer_depth = peer_depth
        self._report_every = max(1, self._depth // 4)
        self._repost_every = max(1, self._depth // 16)

    # These are made for the first large message.

    @cached_property
    def _send_headers(self) -> list[memoryview]:
        return self._sends.views(0, _HEADER_BYTES)

    @cached_property
    def _send_payloads(self) -> list[memoryview]:
        return self._sends.views(_HEADER_BYTES, self._segment_bytes)

    @cached_property
    def _receive_payloads(self) -> list[memoryview]:
        return self._receives.views(_HEADER_BYTES, self._segment_bytes)

    @property
    def is_proven(self) -> bool:
        """The peer's adapter has acknowledged our probes, and the peer's have arrived."""
        return min(self._send_queue.retired, self.taken) >= self.probes

    def progress(self) -> Progress:
        return Progress(self._probe_sizes, self.sent, self._send_queue.retired, self.taken)

    def _room(self) -> int:
        """Segments that have both a credit and a slot."""
        return min(self._peer_receives_posted - self.sent, self._send_queue.free)

    def pack_data(self) -> Sends | None:
        """As much of the stream's unsent bytes as fits just now. There must be some."""
        if (room := self._room()) <= 0:
            return None
        outbox = self._stream.outbox
        offset = outbox.cursor
        parts = outbox.take(min(room, self._most_in_one_post) * self._payload_bytes)
        return self._pack(offset, parts[0] if len(parts) == 1 else b"".join(parts))

    def pack_whole(self, message: bytes) -> Sends | None:
        """The short way for a message that is not yet in the stream. None if it cannot leave at once in one segment."""
        stream, length = self._stream, _WHOLE_BYTES + len(message)
        offset = stream.outbox.cursor
        if length > self._segment_bytes or offset < stream.outbox.end or self._room() <= 0:
            return None
        slot = self.sent % self._send_depth
        start = self._sends.offsets[slot]
        header = _header(offset, *stream.take_report(), self.take_report())
        self._sends.memories[slot][start : start + length] = header + stream.send_whole(message)
        self.sent += 1
        return slot, 1, length, self._send_queue.claim(1)

    def pack_report(self) -> Sends | None:
        return self._pack(0, b"") if self._peer_depth >= MIN_DEPTH_FOR_REPORTS and self._room() > 0 else None

    def pack_probe(self) -> Sends | None:
        size_bytes = self._probe_sizes[self.sent]
        # A packet that its own host refuses fails the QP at once, and takes the others' acknowledgements with it.
        must_wait = size_bytes == 2 * SAFE_MTU and self._send_queue.retired < self.sent
        if must_wait or self._room() <= 0:
            return None
        return self._pack(0, bytes(size_bytes - _HEADER_BYTES), signals=True)

    def _pack(self, offset: int, data: bytes | memoryview, *, signals: bool = False) -> Sends:
        (memories, starts), payload_bytes = self._sends, self._payload_bytes
        received, consumed = self._stream.take_report()
        receives = self.take_report()
        first = slot = self.sent % self._send_depth
        count = 1
        if len(data) > payload_bytes:
            full = (len(data) - 1) // payload_bytes
            self._pack_full(slice(first, first + full), offset, data, (received, consumed, receives))
            count, slot = full + 1, (first + full) % self._send_depth
            offset += full * payload_bytes
            data = memoryview(data)[full * payload_bytes :]
        memory, start, last_length = memories[slot], starts[slot], _HEADER_BYTES + len(data)
        _pack_header(memory, start, offset, received, consumed, receives)
        memory[start + _HEADER_BYTES : start + last_length] = data
        self.sent += count
        claim = self._send_queue.claim_signalled if signals else self._send_queue.claim
        return first, count, last_length, claim(count)

    def _pack_full(self, slots: slice, offset: int, data: bytes | memoryview, report: tuple[int, int, int]) -> None:
        """The loops are `map`'s, since a step of Python for each block would cost more than filling it."""
        offsets = itertools.count(offset, self._payload_bytes)
        list(map(_pack_header, self._send_headers[slots], itertools.repeat(0), offsets, *map(itertools.repeat, report)))
        list(map(io.BytesIO(data).readinto, self._send_payloads[slots]))

    def take_report(self) -> int:
        """How many receives have been posted in all, which the caller must now tell the peer."""
        self.owes_report, self._receives_reported = False, self._receives_posted
        return self._receives_posted

    def on_receives_posted(self, posted: int) -> None:
        if posted > self._peer_receives_posted:
            if posted > self.sent + self._peer_depth:
                raise Violation("it claims more receives than its queue holds")
            self._peer_receives_posted = posted

    def unpack(self, lengths: list[int]) -> None:
        """The next receives have completed, with these lengths."""
        if (probes := self.probes - self.taken) > 0:
            lengths = [min(length, _HEADER_BYTES) for length in lengths[:probes]] + lengths[probes:]
        if len(lengths) == 1 or self._segment_bytes not in lengths:
            self._unpack_any(lengths)
            return
        for is_full, run in itertools.groupby(lengths, self._segment_bytes.__eq__):
            if is_full:
                self._unpack_full(len(list(run)))
            else:
                self._unpack_any(list(run))

    def _unpack_full(self, count: int) -> None:
        """The short way for a run of full segments."""
        (memories, starts), first = self._receives, self.taken % self._depth
        self.taken += count
        last = (self.taken - 1) % self._depth
        self._hear_report(memories[last], starts[last])
        offset = _unpack_header(memories[first], starts[first])[0]
        self._stream.on_full_segments(offset, self._receive_payloads[first : first + count])

    def _hear_report(self, memory: memoryview, start: int) -> None:
        _, received, consumed, peer_receives = _unpack_header(memory, start)
        self.on_receives_posted(peer_receives)
        self._stream.on_report(received, consumed)

    def _unpack_any(self, lengths: list[int]) -> None:
        memories, starts = self._receives
        slot = self.taken % self._depth
        self.taken += len(lengths)
        if len(lengths) == 1 and self._unpack_whole(memories[slot], starts[slot], lengths[0]):
            return
        parts: list[memoryview] = []
        offset = 0
        for length in lengths:
            memory, start = memories[slot], starts[slot]
            if length > _HEADER_BYTES:
                if not parts:
                    # Data follows on from segment to segment, so the first with any gives the offset of all.
                    offset = _unpack_header(memory, start)[0]
                parts.append(memory[start + _HEADER_BYTES : start + length])
            elif length < _HEADER_BYTES:
                raise Violation("it sent a segment that is too short")
            slot = (slot + 1) % self._depth
        self._hear_report(memory, start)
        if parts:
            self._stream.on_segment(offset, parts[0] if len(parts) == 1 else b"".join(parts))

    def _unpack_whole(self, memory: memoryview, start: int, length: int) -> bool:
        """The short way for a segment that is one message."""
        if length < _WHOLE_BYTES:
            return False
        offset, received, consumed, peer_receives, kind, size = _unpack_whole(memory, start)
        if kind != _MESSAGE or size != length - _WHOLE_BYTES:
            return False
        if not self._stream.on_whole(offset, memory[start + _WHOLE_BYTES : start + length].tobytes()):
            return False
        self.on_receives_posted(peer_receives)
        self._stream.on_report(received, consumed)
        return True

    def take_used_receives(self) -> tuple[int, int] | None:
        """The first slot and the count of receives that the caller must post again now."""
        count = self.taken + self._depth - self._receives_posted
        if count < self._repost_every:
            return None
        first = self._receives_posted % self._depth
        self._receives_posted += count
        self.owes_report = self._receives_posted - self._receives_reported >= self._report_every
        return first, count
