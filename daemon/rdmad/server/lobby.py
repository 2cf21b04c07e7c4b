"""Bounds a front's clients. Those who have said nothing yet make room for newcomers, so they lock nobody out."""

import asyncio
from collections import Counter
from collections.abc import Callable, Hashable

FIRST_REQUEST_SECONDS = 10

CutOff = Callable[[], object]


class Lobby:
    def __init__(self, max_clients: int, max_per_origin: int) -> None:
        self._max_clients = max_clients
        self._max_per_origin = max_per_origin
        self._origins: dict[CutOff, Hashable] = {}
        self._per_origin: Counter[Hashable] = Counter()
        self._silent: dict[CutOff, asyncio.TimerHandle | None] = {}

    def enter(self, cut_off: CutOff, origin: Hashable) -> bool:
        """A client is known by the function that cuts it off. False if there is no room."""
        origin_is_full = self._per_origin[origin] >= self._max_per_origin
        if origin_is_full or len(self._origins) >= self._max_clients:
            oldest = next((each for each in self._silent if not origin_is_full or self._origins[each] == origin), None)
            if oldest is None:
                return False
            self._turn_away(oldest)
        self._origins[cut_off] = origin
        self._per_origin[origin] += 1
        self._silent[cut_off] = asyncio.get_running_loop().call_later(FIRST_REQUEST_SECONDS, self._turn_away, cut_off)
        return True

    def _turn_away(self, cut_off: CutOff) -> None:
        self.leave(cut_off)
        cut_off()

    def has_spoken(self, cut_off: CutOff) -> None:
        if timer := self._silent.pop(cut_off, None):
            timer.cancel()

    def is_idle(self, cut_off: CutOff) -> None:
        """It may stay, but makes room for a newcomer until it speaks again."""
        if cut_off in self._origins:
            self._silent.setdefault(cut_off, None)

    def leave(self, cut_off: CutOff) -> None:
        self.has_spoken(cut_off)
        if cut_off in self._origins:
            origin = self._origins.pop(cut_off)
            self._per_origin[origin] -= 1
            if not self._per_origin[origin]:
                del self._per_origin[origin]
