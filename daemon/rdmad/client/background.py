"""The one thread on which `rdmad.sync` runs the asyncio library, and blocking calls into it from any other."""

import asyncio
import os
import threading
from collections.abc import Awaitable, Callable
from typing import Generic, TypeVar, cast

from rdmad.protocol.errors import Error
from rdmad.runtime import forks

ResultT = TypeVar("ResultT")

_starting = threading.Lock()
_running: tuple[asyncio.AbstractEventLoop, threading.Thread] | None = None


def _forget() -> None:
    global _starting, _running
    _starting, _running = threading.Lock(), None


os.register_at_fork(after_in_child=_forget)


def _loop() -> asyncio.AbstractEventLoop:
    global _running
    with _starting:
        if not _running:
            with forks.postponed():
                loop = forks.guard_loop(asyncio.SelectorEventLoop())
            # It never holds up the program's exit.
            thread = threading.Thread(target=loop.run_forever, name="rdmad", daemon=True)
            thread.start()
            _running = loop, thread
    if _running[1] is threading.current_thread():
        raise Error("rdmad.sync cannot be called from its own thread, as from a handler of its log")
    return _running[0]


def _closed_gate() -> threading.Lock:
    """A bare lock. Ctrl-C can leave an Event's own lock taken, and the loop would then hang on it."""
    gate = threading.Lock()
    gate.acquire()
    return gate


class _Call(Generic[ResultT]):
    def __init__(self, job: Callable[[], Awaitable[ResultT]], timeout_seconds: float | None) -> None:
        self.done, self.taken_back = _closed_gate(), _closed_gate()
        self.task: asyncio.Task[ResultT] | None = None
        self._jobs = [job]  # Emptied, since the job holds the caller's buffers.
        self._timeout_seconds = timeout_seconds

    async def _run(self) -> ResultT:
        if self._timeout_seconds is None:
            return await self._jobs.pop()()
        try:
            async with asyncio.timeout(self._timeout_seconds) as limit:
                return await self._jobs.pop()()
        except TimeoutError:
            if not limit.expired():
                raise
        raise TimeoutError(f"it did not end within {self._timeout_seconds:g} s")

    def start(self) -> None:
        self.task = asyncio.create_task(self._run())
        self.task.add_done_callback(lambda _: self.done.release())

    def take_back(self, undo: Callable[[ResultT], object] | None) -> None:
        def finish(task: asyncio.Task[ResultT]) -> None:
            if not task.cancelled() and not task.exception() and undo:
                undo(task.result())
            self.taken_back.release()

        if self.task:
            self.task.cancel()
            self.task.add_done_callback(finish)
        else:
            self.taken_back.release()


def run(
    job: Callable[[], Awaitable[ResultT]],
    timeout_seconds: float | None = None,
    undo: Callable[[ResultT], object] | None = None,
) -> ResultT:
    """An exception from a signal's handler, as at Ctrl-C, cancels the job. If too late, `undo` gets its result."""
    loop, call = _loop(), _Call(job, timeout_seconds)
    try:
        loop.call_soon_threadsafe(call.start)
        call.done.acquire()
    except BaseException:
        loop.call_soon_threadsafe(call.take_back, undo)
        call.taken_back.acquire()  # Only then is the caller's buffer its own again.
        raise
    task, call.task = call.task, None
    try:
        return cast(asyncio.Task[ResultT], task).result()
    finally:
        del task  # Else an exception's traceback would hold itself, and the caller's buffers, until it is collected.
