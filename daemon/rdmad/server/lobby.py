"""Bounds a front's clients, with a share for each user. Those who are silent make room for newcomers."""

import asyncio
from collections import Counter
from collections.abc import Callable, Hashable

from rdmad.policy.shares import Owner, Shares

FIRST_REQUEST_SECONDS = 10

CutOff = Callable[[], object]


class Lobby:
    def __init__(self, max_clients: int, max_per_origin: int) -> None:
        """An origin is a part of one owner, such as a process."""
        self._max_clients = max_clients
        self._max_per_origin = max_per_origin
        self._clients: dict[CutOff, tuple[Owner, Hashable]] = {}
        self._shares = Shares()
        self._per_origin: Counter[tuple[Owner, Hashable]] = Counter()
        self._silent: dict[Owner, dict[CutOff, asyncio.TimerHandle | None]] = {}

    def enter(self, cut_off: CutOff, owner: Owner, origin: Hashable = None) -> bool:
        """A client is known by the function that cuts it off. False if there is no room."""
        who = owner, origin
        if self._per_origin[who] >= self._max_per_origin:
            has_room = self._make_room(
                next((each for each in self._silent.get(owner, ()) if self._clients[each] == who), None)
            )
        else:
            has_room = self._shares.has_room(owner, self._max_clients) or self._make_room(
                self._oldest_silent_of_greediest(owner)
            )
        if has_room:
            self._clients[cut_off] = who
            self._shares.count(owner, +1)
            self._per_origin[who] += 1
            timer = asyncio.get_running_loop().call_later(FIRST_REQUEST_SECONDS, self._make_room, cut_off)
            self._silent.setdefault(owner, {})[cut_off] = timer
        return has_room

    def _oldest_silent_of_greediest(self, newcomer: Owner) -> CutOff | None:
        """Nobody loses a client to a user who has more, and root to none."""
        held = self._shares.held_by
        owners = [
            each for each in self._silent if newcomer is None or (each is not None and held(each) >= held(newcomer))
        ]
        return next(iter(self._silent[max(owners, key=held)])) if owners else None

    def _make_room(self, cut_off: CutOff | None) -> bool:
        if cut_off:
            self.leave(cut_off)
            cut_off()
        return cut_off is not None

    def has_spoken(self, cut_off: CutOff) -> None:
        if (who := self._clients.get(cut_off)) and (silent := self._silent.get(who[0])):
            if timer := silent.pop(cut_off, None):
                timer.cancel()
            if not silent:
                del self._silent[who[0]]

    def is_idle(self, cut_off: CutOff) -> None:
        """It may stay, but makes room for a newcomer until it speaks again."""
        if who := self._clients.get(cut_off):
            self._silent.setdefault(who[0], {}).setdefault(cut_off, None)

    def leave(self, cut_off: CutOff) -> None:
        self.has_spoken(cut_off)
        if who := self._clients.pop(cut_off, None):
            self._shares.count(who[0], -1)
            self._per_origin[who] -= 1
            if not self._per_origin[who]:
                del self._per_origin[who]
