"""One event loop's use of one device: a single completion channel for all of its links."""

import asyncio
from typing import Protocol

from rdmad.client.adapter import Adapter, close_quietly
from rdmad.client.waiting import Signal
from rdmad.protocol.reasons import Refusal
from rdmad.verbs.interface import CompletionChannel, CompletionQueue

MAX_EVENTS_WHEN_DRAINING = 1024


class Member(Protocol):
    port: int

    def on_completions(self) -> None: ...
    def fail(self, why: Refusal) -> None: ...


class Station:
    def __init__(self, adapter: Adapter) -> None:
        self.adapter = adapter
        self.links: set[Member] = set()  # Until they are destroyed.
        self.listening: dict[CompletionQueue, Member] = {}
        self.is_closing = False
        self._channel: CompletionChannel | None = None
        self._watched: CompletionChannel | None = None
        self._link_left = Signal()

    def channel(self) -> CompletionChannel:
        """For jobs on the adapter's thread."""
        self._channel = self._channel or self.adapter.context().create_channel()
        return self._channel

    def listen(self, cq: CompletionQueue, link: Member) -> None:
        self.listening[cq] = link
        if self._channel and not self._watched:
            self._watched = self._channel
            asyncio.get_running_loop().add_reader(self._channel.fileno(), self._dispatch, self._channel)

    def _dispatch(self, channel: CompletionChannel) -> bool:
        fired = channel.take_events()
        for cq in fired:
            if link := self.listening.get(cq):
                link.on_completions()
        return bool(fired)

    def drain(self) -> None:
        for _ in range(MAX_EVENTS_WHEN_DRAINING):
            if not self._watched or not self._dispatch(self._watched):
                return

    def leave(self, link: Member) -> None:
        self.links.discard(link)
        self._link_left.notify()

    def fail_links(self, why: Refusal, port: int | None = None) -> None:
        for link in list(self.links):
            if port in (None, link.port):
                link.fail(why)

    async def close(self, why: Refusal) -> None:
        self.is_closing = True
        self.fail_links(why)
        if self._watched:
            asyncio.get_running_loop().remove_reader(self._watched.fileno())
            self._watched = None
        await self._link_left.until(lambda: not self.links)
        await self.adapter.run(lambda: close_quietly(self._channel))
