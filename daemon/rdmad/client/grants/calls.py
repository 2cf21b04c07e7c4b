"""One event loop's calls to the daemon, over a few sockets that are kept open."""

import asyncio
import contextlib
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping
from typing import Any, TypeVar
from weakref import WeakValueDictionary

from rdmad.client.grants.holdings import Holdings
from rdmad.runtime.daemon_socket import DaemonSocket, NoAnswer, NoDaemon
from rdmad.runtime.forks import OfOneProcess

# Each has a socket of its own, so a call that waits for admission never sits in front of a confirm.
# Those that name a device have their own slots, so that a device that hangs holds up only those that insist on it.
MAX_SETUPS_FOR_ONE_DEVICE = 4
MAX_SETUPS = 64
MAX_OTHER_CALLS = 2
MAX_IDLE_SOCKETS = 8
# Open connections do not wait for a daemon that has owed an answer, and given none, for this long.
SILENT_SECONDS = 0.5

ResultT = TypeVar("ResultT")


class Calls(OfOneProcess):
    def __init__(self, paths: tuple[str, ...], holdings: Holdings, on_hang: Callable[[], None]) -> None:
        super().__init__()
        self._paths = paths
        self._holdings = holdings
        self._on_hang = on_hang
        # While this is set, calls fail at once instead of each waiting out its own deadline.
        self._hangs = False
        self._slots_by_device: WeakValueDictionary[str | None, asyncio.Semaphore] = WeakValueDictionary()
        self._setup_slots = asyncio.Semaphore(MAX_SETUPS)
        self._other_slots = asyncio.Semaphore(MAX_OTHER_CALLS)
        self._idle: list[DaemonSocket] = []
        self._most_idle = MAX_IDLE_SOCKETS
        self._prompt_answers_owed = 0
        self._quiet_since = 0.0

    def is_silent(self) -> bool:
        is_overdue = self._prompt_answers_owed > 0 and time.monotonic() > self._quiet_since + SILENT_SECONDS
        return is_overdue or self._hangs or self.is_inherited

    def note_hang(self) -> None:
        if not self._hangs:
            self._hangs = True
            self._on_hang()

    def note_return(self) -> None:
        self._hangs = False

    @contextlib.asynccontextmanager
    async def setup_slot(self, device: str | None) -> AsyncIterator[None]:
        async with (
            self._slots_by_device.setdefault(device, asyncio.Semaphore(MAX_SETUPS_FOR_ONE_DEVICE)),
            self._setup_slots,
        ):
            yield

    async def setup_call(self, method: str, parameters: Mapping[str, object]) -> dict[str, Any]:
        """For the holder of a setup slot. The daemon may make it wait for admission, which is no silence."""
        return await self._on_socket(lambda socket: socket.call(method, parameters))

    async def call(self, method: str, parameters: Mapping[str, object]) -> dict[str, Any]:
        return await self.use(lambda socket: socket.call(method, parameters))

    async def use(self, exchange: Callable[[DaemonSocket], Awaitable[ResultT]]) -> ResultT:
        """The wait for a slot is bounded too: if one call ahead goes unanswered, all behind it fail."""
        self.require_own()
        async with self._other_slots:
            return await self._on_socket(lambda socket: self._promptly(exchange(socket)))

    async def _promptly(self, answer: Awaitable[ResultT]) -> ResultT:
        if not self._prompt_answers_owed:
            self._quiet_since = time.monotonic()
        self._prompt_answers_owed += 1
        try:
            return await answer
        finally:
            self._prompt_answers_owed -= 1
            self._quiet_since = time.monotonic()

    async def _on_socket(self, exchange: Callable[[DaemonSocket], Awaitable[ResultT]]) -> ResultT:
        self.require_own()
        if self._hangs:
            raise NoAnswer
        if not self._most_idle:
            raise NoDaemon("the event loop is ending")
        while self._idle and not self._idle[-1].is_open:
            self._idle.pop().close()
        is_new = not self._idle
        socket = DaemonSocket(self._paths) if is_new else self._idle.pop()
        try:
            if is_new and (lifeline := await self._promptly(socket.attach(self._holdings.client_id))) is not None:
                self._holdings.keep_lifeline(lifeline)
            return await exchange(socket)
        except NoAnswer:
            self.note_hang()
            raise
        finally:
            if len(self._idle) < self._most_idle:
                self._idle.append(socket)
            else:
                socket.close()

    def close(self) -> None:
        self._most_idle = 0
        while self._idle:
            self._idle.pop().close()
