"""Waking a task without a further turn of the loop, which costs more than taking in a small message does."""

import asyncio
import threading
from collections.abc import Callable
from contextvars import Context
from typing import Any, Self, TypeVarTuple

Arguments = TypeVarTuple("Arguments")


class _Running(threading.local):
    woken: "list[Wakeup] | None" = None  # A list while `run_then_wake` runs a callback.


_running = _Running()


class Wakeup(asyncio.Future[None]):
    """A future that one task awaits."""

    _sleeper: tuple[Callable[[Any], object], Context] | None = None

    def add_done_callback(self, resume: Callable[[Self], object], /, *, context: Context | None = None) -> None:
        self._sleeper = None if context is None else (resume, context)
        super().add_done_callback(resume, context=context)

    def wake(self) -> None:
        """The task never goes on inside this call."""
        if (woken := _running.woken) is not None:
            woken.append(self)
        elif not self.done():
            self.set_result(None)

    def _wake_now(self) -> None:
        if not self._sleeper or self.done() or asyncio.current_task(self.get_loop()):
            self.wake()
            return
        resume, context = self._sleeper
        self.remove_done_callback(resume)
        self.set_result(None)
        try:
            context.run(resume, self)
        except (SystemExit, KeyboardInterrupt) as stop:
            # A task lets only these through. The others must still wake, and uvloop's transports would swallow them.
            self.get_loop().call_soon(_raise, stop)


def _raise(error: BaseException) -> None:
    raise error


def run_then_wake(callback: Callable[[*Arguments], object], *arguments: *Arguments) -> None:
    """Runs a callback of the event loop to its end, and then the tasks that it has woken."""
    if _running.woken is not None:
        callback(*arguments)
        return
    woken = _running.woken = []
    try:
        callback(*arguments)
    finally:
        _running.woken = None
        for wakeup in woken:
            wakeup._wake_now()
