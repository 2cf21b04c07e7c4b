"""The bytes of one direction's stream, kept until the peer's library has acknowledged them."""

from collections import deque

Chunk = bytes | memoryview


class Outbox:
    __slots__ = ("_kept", "_kept_from", "_unsent", "acknowledged", "cursor", "end")

    def __init__(self) -> None:
        self.acknowledged = 0
        self.cursor = 0  # How far the present path has got.
        self.end = 0
        self._unsent: deque[Chunk] = deque()
        self._kept: deque[Chunk] = deque()
        self._kept_from = 0

    def put(self, chunk: Chunk) -> None:
        self._unsent.append(chunk)
        self.end += len(chunk)

    def put_taken(self, chunk: Chunk) -> int:
        """`put` and `take` in one, when nothing is unsent. Gives the new end."""
        self._kept.append(chunk)
        self.cursor = self.end = end = self.end + len(chunk)
        return end

    def take(self, most_bytes: int) -> list[Chunk]:
        """The next bytes from the cursor, not joined, so that the path copies them only once."""
        unsent = self._unsent
        if self.end - self.cursor <= most_bytes:
            parts = [*unsent]
            unsent.clear()
            self.cursor = self.end
            self._kept += parts
            return parts
        parts = []
        while most_bytes:
            chunk = unsent.popleft()
            if len(chunk) > most_bytes:
                view = memoryview(chunk)
                unsent.appendleft(view[most_bytes:])
                chunk = view[:most_bytes]
            most_bytes -= len(chunk)
            self.cursor += len(chunk)
            parts.append(chunk)
        self._kept += parts
        return parts

    def acknowledge(self, offset: int) -> None:
        self.acknowledged = offset
        kept = self._kept
        while kept and self._kept_from + len(kept[0]) <= offset:
            self._kept_from += len(kept.popleft())

    def rewind(self) -> None:
        """A new path starts at the last acknowledged byte. The peer drops what it has already."""
        self._unsent.extendleft(reversed(self._kept))
        self._kept.clear()
        self.cursor = self._kept_from
        if self.acknowledged > self.cursor:
            self.take(self.acknowledged - self.cursor)
            self.acknowledge(self.acknowledged)

    def clear(self) -> None:
        self._unsent.clear()
        self._kept.clear()
        self.cursor = self._kept_from = self.end
