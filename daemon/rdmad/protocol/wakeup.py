"""Waking a task without a further turn of the loop, which costs more than taking in a small message does."""

import asyncio
from collections.abc import Callable
from contextvars import Context
from typing import Any, Self


class Wakeup(asyncio.Future[None]):
    """A future that one task awaits."""

    _sleeper: tuple[Callable[[Any], object], Context] | None = None

    def add_done_callback(self, resume: Callable[[Self], object], /, *, context: Context | None = None) -> None:
        self._sleeper = None if context is None else (resume, context)
        super().add_done_callback(resume, context=context)

    def wake(self) -> None:
        """The task goes on in the loop's next turn."""
        if not self.done():
            self.set_result(None)

    def wake_now(self) -> None:
        """The task goes on inside this call, so all that it can reach must be in order. In a task, it is `wake`."""
        if not self._sleeper or self.done() or asyncio.current_task(self.get_loop()):
            self.wake()
            return
        resume, context = self._sleeper
        self.remove_done_callback(resume)
        self.set_result(None)
        try:
            context.run(resume, self)
        except (SystemExit, KeyboardInterrupt) as stop:
            # A task lets only these through. The callback must finish, and uvloop's transports would swallow them.
            self.get_loop().call_soon(_raise, stop)


def _raise(error: BaseException) -> None:
    raise error
