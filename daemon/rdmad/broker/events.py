"""Events, fanned out to listeners. One that reads too slowly is cut off, and slows nobody."""

import asyncio
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rdmad.policy.rights import ALL_RIGHTS, Rights
from rdmad.policy.shares import Owner, Shares
from rdmad.protocol.errors import Unavailable
from rdmad.protocol.events import Event

MAX_EVENTS_QUEUED = 4096
MAX_LISTENERS_TO_ALL = 64
# A holder's library acts on these. It learns of the rest from the answers to its own calls.
KINDS_FOR_THE_HOLDER = frozenset(
    {"slabs_released", "spare_qps_revoked", "offer_lapsed", "memlock_wanted", "config_reloaded"}
)


class Subscription:
    def __init__(self, first: Event, on_overflow: Callable[[], None], rights: Rights) -> None:
        self._rights = rights
        self._queue = deque([first])
        self._arrived = asyncio.Event()
        self._on_overflow = on_overflow
        self._cut_off = False

    def put(self, event: Event) -> None:
        if self._cut_off or (event.holder is not None and not self._rights.may_see(event.uid)):
            return
        if len(self._queue) < MAX_EVENTS_QUEUED:
            self._queue.append(event)
            self._arrived.set()
        else:
            self._cut_off = True
            self._queue.clear()
            self._on_overflow()

    async def take(self) -> list[Event]:
        while not self._queue:
            self._arrived.clear()
            await self._arrived.wait()
        events = list(self._queue)
        self._queue.clear()
        return events


class Events:
    def __init__(self) -> None:
        self.listeners_cut_off = 0
        self.greeting = Event(kind="subscribed", features=["fabrics", "spare_qps"])
        self.taps: list[Callable[[Event], None]] = []
        self._listeners_to_all = Shares()
        self._by_holder: dict[str | None, set[Subscription]] = {}

    @contextmanager
    def subscribe(
        self, holder: str | None, cut_off: Callable[[], object], rights: Rights = ALL_RIGHTS, owner: Owner = None
    ) -> Iterator[Subscription]:
        """With a holder's name: what that holder must act on. With None: all that the rights allow."""

        def on_overflow() -> None:
            self.listeners_cut_off += 1
            cut_off()

        if holder is None and (why := self._listeners_to_all.why_no_room(owner, MAX_LISTENERS_TO_ALL, "listeners")):
            raise Unavailable(why)
        self._listeners_to_all.count(owner, holder is None)
        subscription = Subscription(self.greeting, on_overflow, rights)
        siblings = self._by_holder.setdefault(holder, set())
        siblings.add(subscription)
        try:
            yield subscription
        finally:
            self._listeners_to_all.count(owner, -(holder is None))
            siblings.discard(subscription)
            if not siblings:
                del self._by_holder[holder]

    def publish(self, event: Event) -> None:
        for tap in self.taps:
            tap(event)
        if event.holder is None:
            audiences = list(self._by_holder)
        else:
            audiences = [None, event.holder] if event.kind in KINDS_FOR_THE_HOLDER else [None]
        for audience in audiences:
            for subscription in self._by_holder.get(audience, ()):
                subscription.put(event)
