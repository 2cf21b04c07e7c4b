"""Threads for calls that can block.

The standard executors take no work once the main thread has ended, and at exit they wait for a call that hangs.
"""

import errno
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from queue import SimpleQueue
from typing import Any, TypeVar

from rdmad.client.waiting import finished
from rdmad.runtime.forks import Inherited, OfOneProcess

# A worker whose call has taken this long is passed over where there is another way.
STUCK_SECONDS = 2
MAX_LOOKUPS_AT_ONCE = 8

ResultT = TypeVar("ResultT")


class Worker(OfOneProcess):
    """With one thread, it runs its jobs in order. Its callers bound how many there are."""

    def __init__(self, name: str, most_threads: int = 1) -> None:
        super().__init__()
        self._name = name
        self._most_threads = most_threads
        self._jobs: SimpleQueue[tuple[Callable[[], Any], Future[Any]] | None] = SimpleQueue()
        self._lock = threading.Lock()
        self._threads = self._unfinished = 0
        self._is_stopping = False
        self._started_at: float | None = None

    def is_stuck(self, seconds: float = STUCK_SECONDS) -> bool:
        started_at = self._started_at
        return self.is_inherited or (started_at is not None and time.monotonic() > started_at + seconds)

    def submit(self, job: Callable[[], ResultT]) -> Future[ResultT]:
        future: Future[ResultT] = Future()
        if self.is_inherited:
            future.set_exception(Inherited())
            return future
        with self._lock:
            try:
                if self._threads < min(self._most_threads, self._unfinished + 1):
                    threading.Thread(target=self._work, name=self._name, daemon=True).start()
                    self._threads += 1
            except RuntimeError as error:
                if not self._threads:
                    future.set_exception(OSError(errno.ENOMEM, str(error)))
                    return future
            self._unfinished += 1
            self._jobs.put((job, future))
        return future

    def stop(self) -> None:
        """Its thread ends when it has nothing to do."""
        self._is_stopping = True
        self._jobs.put(None)

    def _work(self) -> None:
        while True:
            had_job = self._run_next()
            with self._lock:
                self._unfinished -= had_job
                if self._is_stopping and not self._unfinished:
                    self._threads -= 1
                    return

    def _run_next(self) -> bool:
        if not (item := self._jobs.get()):
            return False
        job, future = item
        if future.set_running_or_notify_cancel():
            self._started_at = time.monotonic()
            try:
                result = job()
            except Exception as error:
                self._started_at = None
                future.set_exception(error)
            else:
                self._started_at = None
                future.set_result(result)
        return True


_lookups: Worker | None = None


async def look_up(job: Callable[[], ResultT]) -> ResultT:
    """For a question to the host that may be slow, such as a name's address."""
    global _lookups
    if not _lookups or _lookups.is_inherited:
        _lookups = Worker("rdmad-lookup", MAX_LOOKUPS_AT_ONCE)
    future = _lookups.submit(job)
    try:
        await finished(future)
    finally:
        future.cancel()
    return future.result()
