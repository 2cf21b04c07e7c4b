"""Small waiting tools. In a forked child none of them waits, since what they wait for happens only in the parent."""

import asyncio
import concurrent.futures
import contextlib
import math
from collections import OrderedDict
from collections.abc import Callable, Coroutine
from typing import Any, TypeVar

from rdmad.runtime.forks import Inherited, OfOneProcess

# How soon a patient wait asks whether to give up. The pause doubles, so that thousands of waits cost little.
FIRST_LOOK_SECONDS = 0.1
LONGEST_LOOK_SECONDS = 1

ResultT = TypeVar("ResultT")
Check = Callable[[], object]

_background: set[asyncio.Task[Any]] = set()


def spawn(job: Coroutine[Any, Any, ResultT]) -> asyncio.Task[ResultT | None]:
    """The loop keeps only weak references to its tasks."""

    async def run() -> ResultT | None:
        with contextlib.suppress(Inherited):
            return await job
        return None

    def forget(task: asyncio.Task[Any]) -> None:
        _background.discard(task)
        job.close()  # It has not started if the task was cancelled at once.

    _background.add(task := asyncio.create_task(run()))
    task.add_done_callback(forget)
    return task


def is_being_cancelled() -> bool:
    task = asyncio.current_task()
    return bool(task and task.cancelling())


def _wake(waiter: asyncio.Future[None]) -> None:
    if not waiter.done():
        waiter.set_result(None)


class Signal(OfOneProcess):
    """Wakes, in order, each waiter whose condition now holds."""

    def __init__(self) -> None:
        super().__init__()
        self._waiters: dict[asyncio.Future[None], Check] = {}

    def notify(self) -> None:
        for waiter, holds in self._waiters.items():
            if holds():
                _wake(waiter)

    async def until(self, holds: Check, seconds: float | None = None) -> bool:
        """False if the time ran out first."""
        if holds():
            return True
        self.require_own()
        is_late = False

        def give_up() -> None:
            nonlocal is_late
            is_late = True
            _wake(waiter)

        timer = None if seconds is None else asyncio.get_running_loop().call_later(seconds, give_up)
        try:
            while True:
                waiter: asyncio.Future[None] = asyncio.Future()
                self._waiters[waiter] = holds
                try:
                    await waiter
                finally:
                    del self._waiters[waiter]
                if (found := holds()) or is_late:
                    return bool(found)
        finally:
            if timer:
                timer.cancel()

    async def patiently(self, holds: Check, gives_up: Check, seconds: float = math.inf) -> bool:
        """For something that takes as long as it takes, unless `gives_up` finds that it has stalled."""
        pause_seconds = FIRST_LOOK_SECONDS
        while not holds():
            if seconds <= 0 or gives_up():
                return False
            await self.until(holds, min(pause_seconds, seconds))
            seconds -= pause_seconds
            pause_seconds = min(2 * pause_seconds, LONGEST_LOOK_SECONDS)
        return True


class Waiters:
    """Tasks that each want one of something, so that no more are woken than can have one."""

    def __init__(self) -> None:
        self._asleep: OrderedDict[asyncio.Future[None], None] = OrderedDict()

    def wake(self, count: int) -> None:
        while count and self._asleep:
            _wake(self._asleep.popitem(False)[0])
            count -= 1

    def wake_all(self) -> None:
        self.wake(len(self._asleep))

    async def wait(self) -> None:
        waiter: asyncio.Future[None] = asyncio.Future()
        self._asleep[waiter] = None
        try:
            await waiter
        except BaseException:
            if self._asleep.pop(waiter, True):
                self.wake(1)  # It had been woken, and now will not take what it was woken for.
            raise


def when_done(future: concurrent.futures.Future[Any], callback: Callable[[], object]) -> None:
    """Calls back on the running loop."""
    loop = asyncio.get_running_loop()

    def from_thread(_: object) -> None:
        with contextlib.suppress(RuntimeError):  # The loop has closed.
            loop.call_soon_threadsafe(callback)

    future.add_done_callback(from_thread)


async def finished(
    future: concurrent.futures.Future[Any] | asyncio.Future[Any],
    gives_up: Check | None = None,
    seconds: float = math.inf,
) -> bool:
    """Waits patiently. Neither giving up nor being cancelled cancels the future."""
    done = Signal()
    if isinstance(future, asyncio.Future):
        future.add_done_callback(lambda _: done.notify())
    else:
        when_done(future, done.notify)
    return await done.patiently(future.done, gives_up, seconds) if gives_up else await done.until(future.done)
