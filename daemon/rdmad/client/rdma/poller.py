"""One event loop's use of one device: a single completion channel for all of its QPs."""

import asyncio
from typing import Protocol

from rdmad.client.rdma.adapter import Adapter, close_quietly
from rdmad.protocol.reasons import Reason, Refusal
from rdmad.runtime.forks import OfOneProcess
from rdmad.verbs.interface import CompletionChannel, CompletionQueue

MAX_EVENTS_WHEN_DRAINING = 1024

_REMOVED = Refusal(Reason.NO_DEVICE, "the device was removed")


class Polled(Protocol):
    port: int

    def poll(self) -> bool: ...
    def fail(self, why: Refusal) -> None: ...


class Poller(OfOneProcess):
    def __init__(self, adapter: Adapter) -> None:
        super().__init__()
        self.adapter = adapter
        self._paths: dict[Polled, CompletionQueue | None] = {}  # Until they fail.
        self._by_cq: dict[CompletionQueue, Polled] = {}
        self._channel: CompletionChannel | None = None
        self._watched: CompletionChannel | None = None

    def channel(self) -> CompletionChannel:
        """For jobs on the adapter's thread."""
        self._channel = self._channel or self.adapter.context().create_channel()
        return self._channel

    def add(self, path: Polled) -> None:
        self._paths[path] = None

    def watch(self, path: Polled, cq: CompletionQueue) -> None:
        self._paths[path], self._by_cq[cq] = cq, path
        if self._channel and not self._watched:
            self._watched = self._channel
            asyncio.get_running_loop().add_reader(self._channel.fileno(), self._poll_fired)

    def remove(self, path: Polled) -> None:
        if cq := self._paths.pop(path):
            del self._by_cq[cq]

    def _take_events(self) -> list[CompletionQueue]:
        try:
            return self._watched.take_events() if self._watched and not self.is_inherited else []
        except OSError:
            self._stop()
            return []

    def _poll_fired(self) -> bool:
        """False if no CQ had fired."""
        for cq in (fired := self._take_events()):
            if path := self._by_cq.get(cq):
                path.poll()
        return bool(fired)

    def drain(self) -> None:
        for _ in range(MAX_EVENTS_WHEN_DRAINING):
            if not self._poll_fired():
                return

    def fail_paths(self, why: Refusal, port: int | None = None) -> None:
        for path in list(self._paths):
            if port in (None, path.port):
                path.fail(why)

    def _stop(self) -> None:
        if self._watched:
            asyncio.get_running_loop().remove_reader(self._watched.fileno())
            self._watched = None
        self.fail_paths(_REMOVED)

    def close(self) -> None:
        self._stop()
        self.adapter.setups.submit(lambda: close_quietly(self._channel))
