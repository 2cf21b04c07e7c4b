"""Messages over whichever path there is: whole, in order and exactly once.

Each direction is one stream of bytes, and every segment says where in it it belongs. A new path starts from the last
acknowledged byte and the receiver drops what it has, so changing paths needs no agreement and cannot go wrong half-way.
"""

import asyncio
from collections import deque
from collections.abc import Awaitable, Callable
from typing import Protocol

from rdmad.client.burst import Burst
from rdmad.client.outbox import Outbox
from rdmad.client.waiting import Signal
from rdmad.client.wire import PREFIX, Record, Splitter, Violation
from rdmad.protocol.errors import ConnectionLost

# A message may start while less than this is unread, so a reader holds at most this and one message more.
WINDOW_BYTES = 2 << 20
# What a message costs beyond its length, so that empty ones are bounded too.
MESSAGE_COST_BYTES = 64
REPORT_EVERY_BYTES = WINDOW_BYTES // 4
# For records that need no credit. Only a peer that has stopped acknowledging can reach it.
MAX_UNACKNOWLEDGED_EXTRA_BYTES = 32 << 20
JOIN_BELOW_BYTES = 16 << 10

_MESSAGE = int(Record.MESSAGE)
_PREFIX_BYTES = PREFIX.size

RecordHandler = Callable[[bytes], None]


class Path(Protocol):
    def pump(self) -> None:
        """Sends as much of the outbox as it can just now."""

    def send_whole(self, message: bytes) -> bool:
        """The short way for a message that nothing waits in front of. False if it must go through the outbox."""

    def report(self) -> bool:
        """Tells the peer what has arrived and what has been read. False if it cannot just now."""


class Channel:
    def __init__(self, tcp: Path, max_message_bytes: int, on_change: Callable[[], None]) -> None:
        self.outbox = Outbox()
        self.max_message_bytes = max_message_bytes
        self.path: Path | None = None
        self.received = self.reported_received = 0
        self.consumed = self.reported_consumed = 0
        self.is_over = False
        self.error: str | None = None  # Set if it did not end cleanly.
        self.end_from: int | None = None  # Where our END record starts, once we close.
        self.messages_end = 0  # Where the last message ends.
        self.has_raised = False  # The program has been told of `error`.
        self.peer_closed = False
        self._tcp = tcp
        self._on_change = on_change
        self.messages: deque[bytes] = deque()
        self._unread_cost = 0
        self._spent = 0
        self._peer_consumed = 0
        self._peer_window = 0
        self._limits: dict[int, int] = {Record.MESSAGE: max_message_bytes, Record.END: 0}
        self._handlers: dict[int, RecordHandler] = {}
        self._splitter = Splitter(self._limits, self._on_record)
        self._readable = Signal()
        self._credited = Signal()
        self._send_turn = asyncio.Lock()
        self._senders_waiting = 0
        self._burst = Burst(self._flush)

    def agree(self, peer_max_message_bytes: int, peer_window_bytes: int) -> None:
        self.max_message_bytes = min(self.max_message_bytes, peer_max_message_bytes)
        self._peer_window = min(peer_window_bytes, WINDOW_BYTES)

    def handle(self, kind: Record, max_bytes: int, handler: RecordHandler) -> None:
        self._limits[kind] = max_bytes
        self._handlers[kind] = handler

    def use(self, path: Path | None) -> None:
        if path is not self.path and not self.is_over:
            self.path = path
            self.outbox.rewind()
            self._flush()

    def _flush(self) -> None:
        if self.path:
            self.path.pump()
        elif self.end_from is not None and self.outbox.acknowledged >= self.end_from:
            self.use(self._tcp)  # Only END is left, and that is no data.

    def put(self, kind: Record, body: bytes) -> None:
        """For the records that need no credit."""
        if self.is_over or self.end_from is not None:
            return
        if self.outbox.end - self.outbox.acknowledged > self.max_message_bytes + MAX_UNACKNOWLEDGED_EXTRA_BYTES:
            self.lose("the peer has stopped acknowledging")
            return
        self._queue(kind, body)
        self._flush()

    def _queue(self, kind: int, body: bytes) -> None:
        if len(body) < JOIN_BELOW_BYTES:
            self.outbox.put(PREFIX.pack(kind, len(body)) + body)
        else:
            self.outbox.put(PREFIX.pack(kind, len(body)))
            self.outbox.put(body)

    def lost(self, why: str) -> ConnectionLost:
        self.has_raised = self.error is not None
        return ConnectionLost(why)

    def require_open(self) -> None:
        if self.is_over or self.end_from is not None:
            raise self.lost(
                self.error or ("the peer has closed the connection" if self.peer_closed else "the connection is closed")
            )

    def _is_window_open(self) -> bool:
        return self._spent - self._peer_consumed < self._peer_window

    def has_credit(self) -> bool:
        return not self._senders_waiting and self._is_window_open()

    def send(self, message: bytes) -> None:
        """With credit. A message enters the stream whole, so a cancelled send delivers none of it."""
        self.require_open()
        outbox, path = self.outbox, self.path
        self._spent += len(message) + MESSAGE_COST_BYTES
        self.messages_end = outbox.end + _PREFIX_BYTES + len(message)
        if path and outbox.cursor == outbox.end and path.send_whole(message):
            return
        self._queue(_MESSAGE, message)
        # Only on TCP is each write a system call. An adapter takes a post without one.
        if path and not (path is self._tcp and self._burst.holds(outbox.end - outbox.cursor)):
            path.pump()

    async def wait_for_credit(self) -> None:
        self._senders_waiting += 1
        try:
            async with self._send_turn:
                while not self._is_window_open():
                    self.require_open()
                    await self._credited.wait()
        finally:
            self._senders_waiting -= 1
        self._burst.resume()

    def wait_for_message(self) -> Awaitable[None]:
        """Raises if none can come. Another reader may have taken it by the time that the wait ends."""
        if self.error:
            raise self.lost(self.error)
        if self.is_over:
            raise EOFError("the peer has closed the connection" if self.peer_closed else "the connection is closed")
        return self._readable.wait()

    def pop(self) -> bytes:
        message = self.messages.popleft()
        cost = len(message) + MESSAGE_COST_BYTES
        self._unread_cost -= cost
        self.consumed += cost
        if self.consumed - self.reported_consumed >= REPORT_EVERY_BYTES:
            self.report()
        return message

    def report(self) -> None:
        """Over RDMA if there is a credit for it. TCP needs none, so the two sides can never wait for each other."""
        if not self.is_over and not (self.path and self.path.report()):
            self._tcp.report()

    def on_segment(self, offset: int, data: bytes | memoryview) -> None:
        known = self.received - offset
        if known < 0:
            raise Violation("it left a gap in the stream")
        if known < len(data) and not self.is_over:
            self.received = offset + len(data)
            self._splitter.feed(memoryview(data)[known:] if known else data)
            if self.received - self.reported_received >= REPORT_EVERY_BYTES:
                self.report()

    def wake_now(self) -> None:
        """Runs the readers and senders that can go on. A path must call it after it has handed anything over."""
        if self.messages:
            self._readable.notify_now()
        if self._senders_waiting and self._is_window_open():
            self._credited.notify_now()

    def on_whole(self, offset: int, message: bytes) -> bool:
        """The short way for a segment that looks like one message. False if it must go through `on_segment`."""
        if (
            offset != self.received
            or not self._splitter.is_between_bodies
            or len(message) > self.max_message_bytes
            or offset - self.reported_received >= REPORT_EVERY_BYTES
        ):
            return False
        self.received = offset + _PREFIX_BYTES + len(message)
        self._on_record(_MESSAGE, message)
        return True

    def on_status(self, received: int, consumed: int) -> None:
        """Both only grow, so word that comes late by a slower path does no harm."""
        if received > self.outbox.acknowledged:
            if received > self.outbox.end:
                raise Violation("it acknowledged bytes that were never sent")
            self.outbox.acknowledge(received)
            if self.end_from is not None:
                if received == self.outbox.end:
                    self._end(None)
                elif not self.path:
                    self._flush()
                self._on_change()
        if consumed > self._peer_consumed:
            if consumed > self._spent:
                raise Violation("it gave credit for messages that were never sent")
            self._peer_consumed = consumed

    def _on_record(self, kind: int, body: bytes | memoryview) -> None:
        if self.is_over:
            return
        if kind == _MESSAGE:
            if self._unread_cost >= WINDOW_BYTES:
                raise Violation("it sent a message without credit")
            self._unread_cost += len(body) + MESSAGE_COST_BYTES
            self.messages.append(bytes(body))
        elif kind == Record.END:
            self.peer_closed = True
            self._tcp.report()  # Not by RDMA: the QP is about to be destroyed.
            self._end(None)
        else:
            self._handlers[kind](bytes(body))

    def start_closing(self) -> None:
        if not self.is_over and self.end_from is None:
            self.end_from = self.outbox.end
            self.outbox.put(PREFIX.pack(Record.END, 0))
            self._credited.notify()
            self._flush()

    def lose(self, why: str) -> None:
        self._end(why)

    def _end(self, error: str | None) -> None:
        if not self.is_over:
            self.is_over, self.error, self.path = True, error, None
            self.outbox.clear()
            self._readable.notify()
            self._credited.notify()
            self._on_change()
