"""A bounded queue of management datagrams that is fair to quiet sources, and the host's budget over all such queues."""

import heapq
import struct
from collections import deque
from typing import NamedTuple

MAX_SOURCES_NAMED = 16
# What CPython really spends: a bytes object's header, rounding, and its place in a deque.
ENTRY_OVERHEAD_BYTES = 64
# A deque with its first block, and its places in the table and the heap.
LANE_BYTES = 1152

_ENTRY = struct.Struct(">Q?H16s")  # Big-endian, so that entries compare by their number.
_NO_GID = bytes(16)

Source = tuple[int, bytes]  # LID, and the GID if there was a routing header
_OWN: Source = (-1, b"")


class Message(NamedTuple):
    timed_out: bool
    lid: int
    gid: bytes
    mad: bytes


def _cost_bytes(entry: bytes) -> int:
    return len(entry) + ENTRY_OVERHEAD_BYTES


class _Lane:
    """What one source has in the queue."""

    __slots__ = ("entries", "size_bytes", "source")

    def __init__(self, source: Source) -> None:
        self.source = source
        self.entries: deque[bytes] = deque()
        self.size_bytes = LANE_BYTES


class HostBudget:
    def __init__(self, limit_bytes: int) -> None:
        self.limit_bytes = limit_bytes
        self.used_bytes = 0
        self.queues: dict[MadQueue, None] = {}

    def make_room(self, queue: "MadQueue", size_bytes: int) -> bool:
        """The longest queue pays, so that subscribers who have stopped reading cannot starve the others."""
        while self.used_bytes + size_bytes > self.limit_bytes:
            longest = max(self.queues, key=lambda each: each.unsolicited_bytes)
            if longest.unsolicited_bytes <= queue.unsolicited_bytes + size_bytes:
                return False
            longest.shed()
        return True


class MadQueue:
    def __init__(self, host: HostBudget, max_bytes: int, max_messages: int | None) -> None:
        self.max_bytes = max_bytes
        self.max_messages = max_messages
        self.unsolicited = self.unsolicited_bytes = 0
        self.own = self.own_bytes = 0  # Answers and timeouts, which no bound here applies to.
        self.received = self.dropped = self.timeouts = 0
        self.high_water = self.high_water_bytes = 0
        self.sources: dict[Source, list[int]] = {}  # arrivals, dropped
        self._host = host
        self._lanes: dict[Source, _Lane] = {}
        self._heads: list[tuple[bytes, Source]] = []  # Each lane's oldest entry, so that order of arrival is kept.
        self._widest: _Lane | None = None
        host.queues[self] = None

    def __len__(self) -> int:
        return self.unsolicited + self.own

    def offer(self, source: Source, mad: bytes) -> None:
        """An unsolicited arrival."""
        self.received += 1
        if tally := self.sources.get(source):
            tally[0] += 1
        else:
            self._name(source)
        lane = self._lanes.get(source)
        if lane and lane is not self._widest and lane.size_bytes > (self._widest.size_bytes if self._widest else 0):
            self._widest = lane
        size_bytes = _ENTRY.size + len(mad) + ENTRY_OVERHEAD_BYTES + (0 if lane else LANE_BYTES)
        host = self._host
        if (
            (self.unsolicited == self.max_messages or self.unsolicited_bytes + size_bytes > self.max_bytes)
            and not self._make_room(lane, size_bytes)
        ) or (
            host.used_bytes + size_bytes > host.limit_bytes
            and not host.make_room(self, size_bytes)
            and not self._make_room(lane, size_bytes, for_host=True)
        ):
            self._count_drop(source)
            return
        self._append(source, _ENTRY.pack(self.received + self.timeouts, False, *source) + mad)

    def offer_all(self, source: Source, mads: list[bytes]) -> None:
        """The same as offering each in turn, but much quicker for a flood that fits, or that is dropped whole."""
        self.offer(source, mads[0])
        rest, lane, tally = mads[1:], self._lanes.get(source), self.sources.get(source)
        if not (rest and lane and tally and self._take_at_once(lane, tally, rest)):
            for mad in rest:
                self.offer(source, mad)

    def _take_at_once(self, lane: _Lane, tally: list[int], mads: list[bytes]) -> bool:
        count, host, overhead_bytes = len(mads), self._host, _ENTRY.size + ENTRY_OVERHEAD_BYTES
        free_messages = count if self.max_messages is None else self.max_messages - self.unsolicited
        free_bytes = self.max_bytes - self.unsolicited_bytes
        size_bytes = sum(map(len, mads)) + count * overhead_bytes
        if count <= free_messages and size_bytes <= min(free_bytes, host.limit_bytes - host.used_bytes):
            pack, (lid, gid), first = _ENTRY.pack, lane.source, self.received + self.timeouts + 1
            lane.entries.extend([pack(number, False, lid, gid) + mad for number, mad in enumerate(mads, first)])
            self._count(lane, count, size_bytes)
            self._note_growth(lane)
        elif lane is self._widest and (not free_messages or min(map(len, mads)) + overhead_bytes > free_bytes):
            self.dropped += count
            tally[1] += count
        else:
            return False
        self.received += count
        tally[0] += count
        return True

    def deliver(self, message: Message) -> None:
        """The answer to the subscriber's own request, or word that none came. It is always queued."""
        self.timeouts += message.timed_out
        self.received += not message.timed_out
        self._append(_OWN, _ENTRY.pack(self.received + self.timeouts, *message[:3]) + message.mad)

    def _name(self, source: Source) -> None:
        """Misra and Gries: any source with more than a 17th of the arrivals is sure to stay in the table."""
        if len(self.sources) < MAX_SOURCES_NAMED:
            self.sources[source] = [1, 0]
            return
        for other, tally in list(self.sources.items()):
            tally[0] -= 1
            tally[1] = min(tally)
            if not tally[0]:
                del self.sources[other]

    def _count_drop(self, source: Source) -> None:
        self.dropped += 1
        if tally := self.sources.get(source):
            tally[1] += 1

    def _make_room(self, lane: _Lane | None, size_bytes: int, *, for_host: bool = False) -> bool:
        """The source with the most loses its newest, as long as it keeps at least as much as this one will have."""
        widest, host = self._widest, self._host
        if not widest or widest is lane:
            return False
        will_have = (lane.size_bytes if lane else 0) + size_bytes
        while (
            host.used_bytes + size_bytes > host.limit_bytes
            if for_host
            else self.unsolicited == self.max_messages or self.unsolicited_bytes + size_bytes > self.max_bytes
        ):
            if len(widest.entries) < 2 or widest.size_bytes - _cost_bytes(widest.entries[-1]) < will_have:
                return False
            self._drop_newest(widest)
        return True

    def _drop_newest(self, lane: _Lane) -> None:
        self._count(lane, -1, -_cost_bytes(lane.entries.pop()))
        self._count_drop(lane.source)

    def shed(self) -> None:
        """Drops one unsolicited message for the host's sake. There must be one."""
        if self._widest and len(self._widest.entries) > 1:
            self._drop_newest(self._widest)
            return
        own = heapq.heappop(self._heads) if self._heads[0][1] is _OWN else None
        self._count_drop(self._heads[0][1])
        self.take()
        if own:
            heapq.heappush(self._heads, own)

    def _count(self, lane: _Lane, messages: int, size_bytes: int, lane_bytes: int = 0) -> None:
        lane.size_bytes += size_bytes
        size_bytes += lane_bytes
        self._host.used_bytes += size_bytes
        if lane.source is _OWN:
            self.own += messages
            self.own_bytes += size_bytes
        else:
            self.unsolicited += messages
            self.unsolicited_bytes += size_bytes

    def _append(self, source: Source, entry: bytes) -> None:
        lane, lane_bytes = self._lanes.get(source), 0
        if not lane:
            lane, lane_bytes = _Lane(source), LANE_BYTES
            self._lanes[source] = lane
            heapq.heappush(self._heads, (entry, source))
        lane.entries.append(entry)
        self._count(lane, 1, len(entry) + ENTRY_OVERHEAD_BYTES, lane_bytes)
        self._note_growth(lane)

    def _note_growth(self, lane: _Lane) -> None:
        if lane.source is not _OWN and (not self._widest or lane.size_bytes > self._widest.size_bytes):
            self._widest = lane
        if self.unsolicited + self.own > self.high_water:
            self.high_water = self.unsolicited + self.own
        if self.unsolicited_bytes + self.own_bytes > self.high_water_bytes:
            self.high_water_bytes = self.unsolicited_bytes + self.own_bytes

    def take(self) -> Message:
        """The oldest message. There must be one."""
        entry, source = self._heads[0]
        lane = self._lanes[source]
        lane.entries.popleft()
        if lane.entries:
            heapq.heapreplace(self._heads, (lane.entries[0], source))
        else:
            heapq.heappop(self._heads)
            del self._lanes[source]
        self._count(lane, -1, -_cost_bytes(entry), 0 if lane.entries else -LANE_BYTES)
        _, timed_out, lid, gid = _ENTRY.unpack_from(entry)
        return Message(timed_out, lid, b"" if gid == _NO_GID else gid, entry[_ENTRY.size :])

    def close(self) -> None:
        self._host.used_bytes -= self.unsolicited_bytes + self.own_bytes
        del self._host.queues[self]
        self._lanes.clear()
        self._heads.clear()
        self._widest = None
        self.unsolicited = self.unsolicited_bytes = self.own = self.own_bytes = 0
