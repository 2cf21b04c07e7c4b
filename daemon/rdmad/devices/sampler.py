"""Reads every device's counters within a deadline. A stuck device is left behind, with the one thread that it holds."""

import asyncio
import time
from collections import deque
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Generic, TypeVar

DEADLINE_SECONDS = 3
# Threads that run at once only fight for the GIL, so another starts only when the devices are slow to answer.
PROGRESS_CHECK_SECONDS = 0.025
MIN_DEVICES_PER_CHECK = 2
MAX_THREADS = 1024


ReadingT = TypeVar("ReadingT")


class Sampler(Generic[ReadingT]):
    def __init__(self, read: Callable[[Path], ReadingT]) -> None:
        self._read = read
        self._threads = ThreadPoolExecutor(MAX_THREADS, "rdmad-counters")
        self._being_read: dict[Path, float] = {}  # With when that began.

    def _work(self, todo: deque[Path], done: dict[Path, ReadingT]) -> None:
        while True:
            try:
                folder = todo.popleft()
            except IndexError:
                return
            self._being_read[folder] = time.monotonic()
            try:
                done[folder] = self._read(folder)
            finally:
                del self._being_read[folder]

    def stuck_for(self, seconds: float) -> set[Path]:
        """Those that are slow themselves, and not those whose turn came late."""
        return {folder for folder, began in self._being_read.copy().items() if time.monotonic() - began >= seconds}

    async def sample(self, folders: list[Path]) -> dict[Path, ReadingT]:
        """One call at a time. A device that is missing from the result is stale."""
        loop = asyncio.get_running_loop()
        give_up_at = loop.time() + DEADLINE_SECONDS
        todo = deque(folder for folder in folders if folder not in self._being_read)
        done: dict[Path, ReadingT] = {}
        workers: set[asyncio.Future[None]] = set()
        progress = 0
        while (todo or workers) and loop.time() < give_up_at:
            if todo and progress < MIN_DEVICES_PER_CHECK:
                workers.add(loop.run_in_executor(self._threads, self._work, todo, done))
            before = len(done)
            _, workers = await asyncio.wait(workers, timeout=PROGRESS_CHECK_SECONDS) if workers else (None, workers)
            progress = len(done) - before
        todo.clear()
        return done.copy()
