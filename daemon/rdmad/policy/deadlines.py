"""Things that fall due."""

import heapq
import itertools
from collections.abc import Hashable, Iterator
from typing import Generic, TypeVar

KeyT = TypeVar("KeyT", bound=Hashable)

# The heap is rebuilt once cancelled entries outnumber live ones by this much, so renewals cannot make it grow.
MAX_STALE_SURPLUS = 64


class Deadlines(Generic[KeyT]):
    def __init__(self) -> None:
        self._live: dict[KeyT, tuple[float, int, KeyT]] = {}
        self._heap: list[tuple[float, int, KeyT]] = []
        self._order = itertools.count()

    def __contains__(self, key: KeyT) -> bool:
        return key in self._live

    def due(self, key: KeyT) -> float | None:
        return self._live[key][0] if key in self._live else None

    def set(self, key: KeyT, due: float) -> None:
        entry = self._live[key] = (due, next(self._order), key)
        heapq.heappush(self._heap, entry)
        self._compact()

    def cancel(self, key: KeyT) -> None:
        if self._live.pop(key, None):
            self._compact()

    def _compact(self) -> None:
        if len(self._heap) > 2 * len(self._live) + MAX_STALE_SURPLUS:
            self._heap = sorted(self._live.values())

    def earliest(self) -> float | None:
        while self._heap and self._live.get(self._heap[0][2]) is not self._heap[0]:
            heapq.heappop(self._heap)
        return self._heap[0][0] if self._heap else None

    def pop_due(self, now: float) -> Iterator[KeyT]:
        while (due := self.earliest()) is not None and due <= now:
            key = heapq.heappop(self._heap)[2]
            del self._live[key]
            yield key
