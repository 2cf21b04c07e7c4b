"""Small waiting tools."""

import asyncio
import contextlib
from collections.abc import Callable, Coroutine
from typing import Any

from rdmad.protocol.wakeup import Wakeup

_background: set[asyncio.Task[None]] = set()


def spawn(job: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
    """The loop keeps only weak references to its tasks."""
    task = asyncio.create_task(job)
    _background.add(task)
    task.add_done_callback(_background.discard)
    return task


async def wait_despite_cancellation(event: asyncio.Event) -> None:
    """For cleaning up, in a task that is ending anyway."""
    while not event.is_set():
        with contextlib.suppress(asyncio.CancelledError):
            await event.wait()


class Signal:
    """Wakes everybody who waits, in order, so that each can look again at what it waits for."""

    __slots__ = ("_loop", "_waiters")

    def __init__(self) -> None:
        self._loop = asyncio.get_running_loop()
        self._waiters: dict[Wakeup, Callable[[], object] | None] = {}

    def notify(self) -> None:
        for waiter in self._waiters:
            waiter.wake()

    def notify_now(self) -> None:
        """Their tasks run inside this call, so it is for a callback that has put everything in order."""
        for waiter, holds in tuple(self._waiters.items()):
            if not holds or holds():
                waiter.wake_now()

    async def wait(self, holds: Callable[[], object] | None = None) -> None:
        waiter = Wakeup(loop=self._loop)
        self._waiters[waiter] = holds
        try:
            await waiter
        finally:
            del self._waiters[waiter]

    async def until(self, holds: Callable[[], object], seconds: float | None = None) -> bool:
        """False if the time ran out first."""
        if holds():
            return True
        is_late = False

        def give_up() -> None:
            nonlocal is_late
            is_late = True
            self.notify()

        timer = None if seconds is None else self._loop.call_later(seconds, give_up)
        try:
            while True:
                await self.wait(holds)
                if (found := holds()) or is_late:
                    return bool(found)
        finally:
            if timer:
                timer.cancel()
