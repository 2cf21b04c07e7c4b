"""Shares the event loop between callers, so that nobody's flood holds up another's grant.

A lane is one user on one front. A turn lasts from the end of its wait until its task next awaits something.
"""

import asyncio
import time
from collections import OrderedDict, deque
from collections.abc import Hashable

# For calls that change something. A lane lets the others go on after this many, where a long one counts as several.
CALLS_PER_ROUND = 32
BYTES_PER_CALL = 1024
# For reads, whose cost grows with the books. After a burst, a lane gets this share of the time.
READING_SHARE = 0.25
BURST_SECONDS = 0.25
TURN_SECONDS = 0.0002  # A long read ends its turn after this.
MAX_LANES_REMEMBERED = 4096

Lane = Hashable  # None is that of administrators, whose reads take turns but never rest.


class CallTurns:
    def __init__(self) -> None:
        self._in_a_row = 0
        self._waiting: dict[Lane, deque[tuple[int, asyncio.Future[None]]]] = {}

    async def take(self, lane: Lane, size_bytes: int = 0, *, calls: int = 1) -> None:
        cost = calls + size_bytes // BYTES_PER_CALL
        if lane not in self._waiting:
            self._in_a_row += cost
            if self._in_a_row < CALLS_PER_ROUND:
                return
            self._in_a_row = 0
            self._waiting[lane] = deque()
            asyncio.get_running_loop().call_soon(self._round, lane)
        self._waiting[lane].append((cost, turn := asyncio.get_running_loop().create_future()))
        await turn

    def _round(self, lane: Lane) -> None:
        waiting, left = self._waiting[lane], CALLS_PER_ROUND
        while waiting and left > 0:
            cost, turn = waiting.popleft()
            left -= cost
            if not turn.done():
                turn.set_result(None)
        if waiting:
            asyncio.get_running_loop().call_soon(self._round, lane)
        else:
            del self._waiting[lane]


class ReadingTurns:
    """One read goes on in each round of the loop."""

    def __init__(self) -> None:
        self._waiting: OrderedDict[Lane, OrderedDict[asyncio.Future[None], None]] = OrderedDict()
        self._paid_until: OrderedDict[Lane, float] = OrderedDict()
        self._next: asyncio.Handle | None = None
        self._began_at: float | None = None

    async def take(self, lane: Lane, *, has_begun: bool = True) -> None:
        """A read that has begun comes before the lane's others, so that few hold their copies of a list at once."""
        loop = asyncio.get_running_loop()
        waiting = self._waiting.setdefault(lane, OrderedDict())
        waiting[turn := loop.create_future()] = None
        waiting.move_to_end(turn, last=not has_begun)
        if isinstance(self._next, asyncio.TimerHandle):
            self._next.cancel()
            self._next = None
        self._next = self._next or loop.call_soon(self._give)
        try:
            await turn
        finally:
            del waiting[turn]
            if not waiting:
                del self._waiting[lane]
        self._began_at = time.monotonic()

    @property
    def is_over(self) -> bool:
        return self._began_at is None or time.monotonic() > self._began_at + TURN_SECONDS

    def _due(self, lane: Lane) -> float:
        return self._paid_until.get(lane, 0) - BURST_SECONDS / READING_SHARE

    def _give(self) -> None:
        loop, now = asyncio.get_running_loop(), time.monotonic()
        for lane, waiting in self._waiting.items():
            if self._due(lane) <= now:
                self._waiting.move_to_end(lane)
                if not (turn := next(iter(waiting))).done():
                    turn.set_result(None)
                self._next = loop.call_soon(self._charge, lane)  # It runs right after the task that was woken.
                return
        self._next = loop.call_at(min(map(self._due, self._waiting)), self._give) if self._waiting else None

    def _charge(self, lane: Lane) -> None:
        now = time.monotonic()
        if self._began_at is not None and lane is not None:
            self._paid_until[lane] = max(self._paid_until.pop(lane, 0), now) + (now - self._began_at) / READING_SHARE
            if len(self._paid_until) > MAX_LANES_REMEMBERED:
                self._paid_until.popitem(last=False)
        self._began_at = None
        self._give()
