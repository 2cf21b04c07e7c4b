"""Runs the readers of the host's files on threads, since any of those files may hang."""

import asyncio
import threading
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

from rdmad.diagnosis.snapshot import Host, Snapshot
from rdmad.monitor.host_readers import Reader, Roots

# Readers that run at once only fight for the GIL, so they take turns. One that hangs delays the others this long.
TURN_SECONDS = 0.1


class HostReading:
    """The latest that each reader has found. One that hangs keeps its last value, and one thread."""

    def __init__(self, roots: Roots) -> None:
        self.roots = roots
        self.host = Host()
        self.unread: dict[str, str] = {}
        self._threads = ThreadPoolExecutor(len(Host._fields), "rdmad-readers")
        self._turn = threading.Lock()
        self._running: dict[str, asyncio.Future[Any]] = {}

    async def refresh(self, readers: Iterable[Reader], node: Snapshot, timeout_seconds: float) -> None:
        """It also waits for those that are running already."""
        for reader in (each for each in readers if each.__name__ not in self._running):
            reading = asyncio.wrap_future(self._threads.submit(self._read_in_turn, reader, node))
            self._running[reader.__name__] = reading
            reading.add_done_callback(partial(self._on_read, reader.__name__))
        if awaited := self._running.copy():
            await asyncio.wait(awaited.values(), timeout=timeout_seconds)
        self.unread |= {name: "its files do not answer" for name, reading in awaited.items() if not reading.done()}

    def _read_in_turn(self, reader: Reader, node: Snapshot) -> object:
        has_turn = self._turn.acquire(timeout=TURN_SECONDS)
        try:
            return reader(self.roots, node)
        finally:
            if has_turn:
                self._turn.release()

    def _on_read(self, name: str, reading: asyncio.Future[Any]) -> None:
        del self._running[name]
        if reading.cancelled():
            return
        if error := reading.exception():
            self.unread[name] = f"it failed: {error!r}"
        else:
            self.host = self.host._replace(**{name: reading.result()})
            self.unread.pop(name, None)
