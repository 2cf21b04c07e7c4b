"""Messages over whichever path there is: whole, in order and exactly once.

Each direction is one stream of bytes, and every segment says where in it it belongs. A new path starts from the last
acknowledged byte and the receiver drops what it has, so changing paths needs no agreement and cannot go wrong half-way.

An end that closes puts END behind its messages, and is done when that is acknowledged. The other end withholds that
acknowledgement until its own messages have arrived, so closing loses nothing in either direction.
"""

from collections import deque
from enum import StrEnum, auto

from rdmad.client.core import remote
from rdmad.client.core.outbox import Outbox
from rdmad.client.core.wire import PREFIX, Record, Splitter, Violation

# A message may start while less than this is unread, so a reader holds at most this and one message more.
CREDIT_BYTES = 2 << 20
# What a message costs beyond its length, so that empty ones are bounded too.
MESSAGE_COST_BYTES = 64
REPORT_EVERY_BYTES = CREDIT_BYTES // 4
# For records that need no credit. Only a peer that has stopped acknowledging can reach it.
MAX_UNACKNOWLEDGED_EXTRA_BYTES = 32 << 20
JOIN_BELOW_BYTES = 16 << 10


class State(StrEnum):
    OPEN = auto()
    CLOSING = auto()  # Our END is queued.
    DRAINING = auto()  # The peer's END is here, and our last messages are on their way.
    CLOSED = auto()
    LOST = auto()


class Event(StrEnum):
    CLOSE = auto()
    PEER_CLOSED = auto()
    DELIVERED = auto()
    LOSE = auto()


# An event that is not listed for a state changes nothing.
TRANSITIONS: dict[State, dict[Event, State]] = {
    State.OPEN: {Event.CLOSE: State.CLOSING, Event.PEER_CLOSED: State.DRAINING, Event.LOSE: State.LOST},
    State.CLOSING: {Event.PEER_CLOSED: State.DRAINING, Event.DELIVERED: State.CLOSED, Event.LOSE: State.LOST},
    State.DRAINING: {Event.DELIVERED: State.CLOSED, Event.LOSE: State.LOST},
    State.CLOSED: {},
    State.LOST: {},
}

OPEN = State.OPEN
_MESSAGE = int(Record.MESSAGE)
_PREFIX_BYTES = PREFIX.size


class Stream:
    def __init__(self, max_message_bytes: int) -> None:
        self.state = OPEN
        self.is_over = False  # Its state has no way out.
        self.error: str | None = None  # Why it was lost.
        self.peer_closed = False  # All that the peer will ever send is here.
        self.max_message_bytes = max_message_bytes
        self.outbox = Outbox()
        self.messages: deque[bytes] = deque()
        self.records: deque[tuple[int, bytes]] = deque()  # Those of remote memory, for the driver to take at once.
        self.messages_sent = self.messages_received = 0
        self.cost_sent = self.cost_received = 0
        self.messages_end = 0  # Where our last message ends.
        self.received = self.reported_received = 0
        self.consumed = self._reported_consumed = 0
        self.owes_report = False
        self._end_from: int | None = None  # Where our END starts.
        self._peer_consumed = self._peer_credit = 0
        self._splitter = Splitter({Record.MESSAGE: max_message_bytes, Record.END: 0, **remote.LIMITS}, self._on_record)

    def _move(self, event: Event) -> bool:
        before, self.state = self.state, TRANSITIONS[self.state].get(event, self.state)
        self.is_over = not TRANSITIONS[self.state]
        if self.is_over:
            self.outbox.clear()
        return self.state is not before

    @property
    def is_delivered(self) -> bool:
        """The peer's library has every message."""
        return self.outbox.acknowledged >= self.messages_end

    @property
    def has_only_end_left(self) -> bool:
        return self._end_from is not None and self.outbox.acknowledged >= self._end_from

    def agree(self, peer_max_message_bytes: int, peer_credit_bytes: int) -> None:
        self.max_message_bytes = min(self.max_message_bytes, peer_max_message_bytes)
        self._peer_credit = min(peer_credit_bytes, CREDIT_BYTES)

    # Sending

    def can_send(self) -> bool:
        return self.state is OPEN and self.cost_sent - self._peer_consumed < self._peer_credit

    def send(self, message: bytes) -> None:
        """Only if `can_send`. A message enters the stream whole, so a cancelled send delivers none of it."""
        self._queue(_MESSAGE, message)
        self.messages_sent += 1
        self.cost_sent += len(message) + MESSAGE_COST_BYTES
        self.messages_end = self.outbox.end

    def send_whole(self, message: bytes) -> bytes:
        """The short way of `send`, when nothing is unsent. Gives the record, which the caller must now pass on."""
        self.messages_end = self.outbox.put_taken(record := PREFIX.pack(_MESSAGE, len(message)) + message)
        self.messages_sent += 1
        self.cost_sent += len(message) + MESSAGE_COST_BYTES
        return record

    def put(self, kind: Record, body: bytes) -> None:
        """For the records that need no credit."""
        if self.outbox.end - self.outbox.acknowledged > self.max_message_bytes + MAX_UNACKNOWLEDGED_EXTRA_BYTES:
            self.lose("the peer has stopped acknowledging")
        elif self.state is OPEN:
            self._queue(kind, body)

    def _queue(self, kind: int, body: bytes) -> None:
        if len(body) < JOIN_BELOW_BYTES:
            self.outbox.put(PREFIX.pack(kind, len(body)) + body)
        else:
            self.outbox.put(PREFIX.pack(kind, len(body)))
            self.outbox.put(body)

    def on_report(self, received: int, consumed: int) -> None:
        """Both only grow, so word that comes late by a slower path does no harm."""
        if consumed > self._peer_consumed:
            if consumed > self.cost_sent:
                raise Violation("it gave credit for messages that were never sent")
            self._peer_consumed = consumed
        if received > self.outbox.acknowledged:
            if received > self.outbox.end:
                raise Violation("it acknowledged bytes that were never sent")
            self.outbox.acknowledge(received)
            if self.state is not OPEN:
                self._finish_if_done()

    # Receiving

    def on_segment(self, offset: int, data: bytes | memoryview) -> None:
        if self.peer_closed or self.is_over:
            return
        known = self.received - offset
        if known < 0:
            raise Violation("it left a gap in the stream")
        if known < len(data):
            self.received = offset + len(data)
            if self.received - self.reported_received >= REPORT_EVERY_BYTES:
                self.owes_report = True
            self._splitter.feed(memoryview(data)[known:] if known else data)

    def on_full_segments(self, offset: int, parts: list[memoryview]) -> None:
        """The short way for a run of one length, which is not joined first."""
        if offset != self.received or self.state is not OPEN:
            self.on_segment(offset, b"".join(parts))
            return
        self.received += len(parts) * len(parts[0])
        self.owes_report |= self.received - self.reported_received >= REPORT_EVERY_BYTES
        self._splitter.feed_all(parts)

    def on_whole(self, offset: int, message: bytes) -> bool:
        """The short way for a segment that looks like one message. False if it must go through `on_segment`."""
        if (
            offset != self.received
            or self._splitter.unfinished_kind is not None
            or len(message) > self.max_message_bytes
            or offset - self.reported_received >= REPORT_EVERY_BYTES
            or self.state is not OPEN
        ):
            return False
        self.received = offset + _PREFIX_BYTES + len(message)
        self._on_record(_MESSAGE, message)
        return True

    def _on_record(self, kind: int, body: bytes | memoryview) -> None:
        if self.peer_closed:
            return
        if kind == _MESSAGE:
            if self.cost_received - self.consumed >= CREDIT_BYTES:
                raise Violation("it sent a message without credit")
            self.messages_received += 1
            self.cost_received += len(body) + MESSAGE_COST_BYTES
            self.messages.append(bytes(body))
        elif kind == Record.END:
            self.peer_closed = self.owes_report = True
            self.received -= 1  # Withheld.
            self._move(Event.PEER_CLOSED)
            self._finish_if_done()
            self._queue_end()  # The peer answers END at once, which it might not do for messages alone.
        else:
            self.records.append((kind, bytes(body)))

    def pop(self) -> bytes:
        message = self.messages.popleft()
        self.consumed += len(message) + MESSAGE_COST_BYTES
        if self.consumed - self._reported_consumed >= REPORT_EVERY_BYTES and self.state is OPEN:
            self.owes_report = True
        return message

    def take_report(self) -> tuple[int, int]:
        """What has arrived and what has been read, which the caller must now tell the peer."""
        self.owes_report = False
        self.reported_received, self._reported_consumed = report = self.received, self.consumed
        return report

    # Ending

    def close(self) -> None:
        if self._move(Event.CLOSE):
            self._queue_end()

    def _queue_end(self) -> None:
        if self._end_from is None and not self.is_over:
            self._end_from = self.outbox.end
            self._queue(Record.END, b"")

    def _finish_if_done(self) -> None:
        if self.state is State.DRAINING and self.is_delivered:
            self.received += 1
            self.owes_report = True
            self._move(Event.DELIVERED)
        elif self.state is State.CLOSING and self.outbox.acknowledged == self.outbox.end:
            self._move(Event.DELIVERED)

    def lose(self, why: str) -> None:
        if self._move(Event.LOSE):
            self.error = why
