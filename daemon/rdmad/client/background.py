"""The one thread on which `rdmad.sync` runs the asyncio library, and blocking calls into it from any other."""

import asyncio
import os
import sys
import threading
from collections.abc import Awaitable, Callable
from typing import Generic, TypeVar, cast

from rdmad.protocol.errors import ConnectionLost, Error
from rdmad.runtime import forks

ResultT = TypeVar("ResultT")
# For a job with no result. It does the job if that needs no waiting, and says whether it has. That saves a task.
Shortcut = Callable[[], bool]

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
    """Its task is freed on the loop's thread, and holds no exception, which would keep the caller's buffers."""

    result: ResultT

    def __init__(self, job: Callable[[], Awaitable[ResultT]], timeout_seconds: float | None) -> None:
        self.done, self.taken_back = _closed_gate(), _closed_gate()
        self.errors: list[BaseException] = []  # At most one, which its taker removes.
        self._jobs = [job]
        self._timeout_seconds = timeout_seconds
        self._task: asyncio.Task[None] | None = None
        self._is_cancelled = self.is_taken_back = False

    async def _run(self) -> None:
        try:
            async with asyncio.timeout(self._timeout_seconds) as limit:
                self.result = await self._jobs.pop()()
        except GeneratorExit:
            raise  # The task is being freed, as in a forked child, and there is no loop.
        except BaseException as error:
            is_late = isinstance(error, TimeoutError) and limit.expired()
            self.errors.append(TimeoutError(f"it did not end within {self._timeout_seconds:g} s") if is_late else error)
            # Until this step has ended, an exception that was thrown into it still holds the caller's buffers.
            asyncio.get_running_loop().call_soon(self._finish)
        else:
            self._finish()

    def _finish(self) -> None:
        self._task = None
        self.done.release()

    def start(self, shortcut: Shortcut | None) -> None:
        try:
            if not (shortcut and shortcut()):
                self._task = asyncio.create_task(self._run())
                return
            self.result = cast(ResultT, None)
        except BaseException as error:
            self.errors.append(error)
        self._finish()

    def take_back(self, undo: Callable[[ResultT], object] | None) -> None:
        def finish(task: object = None) -> None:
            self._jobs.clear()
            self.errors.clear()
            if undo and hasattr(self, "result"):
                undo(self.result)
            self.is_taken_back = True
            self.taken_back.release()

        if self._is_cancelled:
            return
        self._is_cancelled = True
        if self._task:
            self._task.cancel()
            self._task.add_done_callback(finish)
        else:
            finish()


def run(
    job: Callable[[], Awaitable[ResultT]],
    timeout_seconds: float | None = None,
    undo: Callable[[ResultT], object] | None = None,
    shortcut: Shortcut | None = None,
) -> ResultT:
    """An exception from a signal's handler, as at Ctrl-C, cancels the job. If too late, `undo` gets its result."""
    if sys.is_finalizing():
        raise ConnectionLost("the program is ending, and the thread of rdmad.sync has stopped")
    loop, call = _loop(), _Call(job, timeout_seconds)
    try:
        loop.call_soon_threadsafe(call.start, shortcut)
        call.done.acquire()
        if not call.errors:
            return call.result  # A call of any function between here and the program would let a handler lose it.
    except BaseException as first:
        # Only once the job is taken back is the caller's buffer its own again, so no further interrupt ends this wait.
        # A handler can also run at the inner loop's jump back, which its own `try` does not cover.
        interrupts = [first]
        while not call.is_taken_back:
            try:
                while not call.is_taken_back:
                    try:
                        loop.call_soon_threadsafe(call.take_back, undo)
                        call.taken_back.acquire()
                    except BaseException as later:
                        interrupts[0] = later
            except BaseException as later:
                interrupts[0] = later
        if interrupts[0] is first:
            interrupts.clear()
            raise
        raise interrupts.pop() from first
    raise call.errors.pop()
