"""One event loop's calls to the daemon, over a few lines that are kept open."""

import asyncio
import contextlib
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from rdmad.client.daemon_line import ANSWER_SECONDS, DaemonLine, NoAnswer, NoDaemon

# Each has a socket of its own, so a call that waits for admission never sits in front of a confirm.
MAX_SETUPS_AT_ONCE = 4
MAX_OTHER_CALLS_AT_ONCE = 2


class DaemonLines:
    def __init__(self, paths: tuple[str, ...], on_hang: Callable[[], None]) -> None:
        self.setup_slots = asyncio.Semaphore(MAX_SETUPS_AT_ONCE)
        # While this is set, calls fail at once instead of each waiting out its own deadline.
        self.hang: str | None = None
        self._paths = paths
        self._on_hang = on_hang
        self._other_slots = asyncio.Semaphore(MAX_OTHER_CALLS_AT_ONCE)
        self._idle: list[DaemonLine] = []
        self._is_closed = False

    @contextlib.contextmanager
    def line(self) -> Iterator[DaemonLine]:
        """For the holder of a slot."""
        if self.hang:
            raise NoDaemon(self.hang)
        while self._idle and not self._idle[-1].is_open:
            self._idle.pop().close()
        line = self._idle.pop() if self._idle else DaemonLine(self._paths)
        try:
            yield line
        except NoAnswer as silence:
            self.note_hang(str(silence))
            raise
        finally:
            if self._is_closed:
                line.close()
            else:
                self._idle.append(line)

    def note_hang(self, why: str) -> None:
        if not self.hang:
            self.hang = why
            self._on_hang()

    async def setup_call(self, method: str, parameters: Mapping[str, object], seconds: float) -> dict[str, Any]:
        """For the holder of one of `setup_slots`."""
        with self.line() as line:
            return await line.call(method, parameters, seconds)

    async def call(
        self, method: str, parameters: Mapping[str, object], seconds: float = ANSWER_SECONDS
    ) -> dict[str, Any]:
        """The wait for a slot is bounded too: if one call ahead goes unanswered, all behind it fail."""
        async with self._other_slots:
            return await self.setup_call(method, parameters, seconds)

    def close(self) -> None:
        self._is_closed = True
        while self._idle:
            self._idle.pop().close()
