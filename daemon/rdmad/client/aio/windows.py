"""The owner's side: windows on our buffers, and the reads and writes that come through the stream.

A token is only a random name. The key is announced in the stream, ahead of any message that could carry the token, and
again for each new QP. With no key, the peer asks through the stream, and gets the same results.
"""

import asyncio
import secrets
from collections import deque
from collections.abc import Generator
from enum import StrEnum, auto
from functools import partial
from typing import Any, Self

from rdmad.client.aio.driver import GIVEN_UP, Driver
from rdmad.client.aio.keys import KeysOnPath
from rdmad.client.aio.log import warn_once
from rdmad.client.core import remote
from rdmad.client.core.wire import Record, Violation
from rdmad.client.rdma.path import DESTROY_SECONDS, NOT_DESTROYED, RdmaPath
from rdmad.client.waiting import Signal, spawn
from rdmad.protocol.errors import Refused, TimedOut, Unavailable
from rdmad.protocol.reasons import Reason

CLOSE_SECONDS = 120

_STILL_OPEN = "the device has not let go of a window's buffer within {:g} s, so the peer may still reach it"


class State(StrEnum):
    NEW = auto()
    OPENING = auto()
    OPEN = auto()  # The peer has been told of it.
    CLOSING = auto()
    CLOSED = auto()


class Event(StrEnum):
    START = auto()
    ANNOUNCE = auto()
    CLOSE = auto()
    LET_GO = auto()


# An event that is not listed for a state changes nothing.
TRANSITIONS: dict[State, dict[Event, State]] = {
    State.NEW: {Event.START: State.OPENING, Event.CLOSE: State.CLOSED},
    State.OPENING: {Event.ANNOUNCE: State.OPEN, Event.CLOSE: State.CLOSING},
    State.OPEN: {Event.CLOSE: State.CLOSING},
    State.CLOSING: {Event.LET_GO: State.CLOSED},
    State.CLOSED: {},
}


class Window:
    """Made by `Connection.expose`. Send `token` to the peer."""

    def __init__(self, owner: "Windows", view: memoryview, writable: bool, requires_one_sided: bool) -> None:
        self.token = secrets.token_bytes(remote.TOKEN_BYTES)
        self._owner, self._driver = owner, owner.driver
        self._view = view
        self._writable = writable
        self._requires_one_sided = requires_one_sided
        self._state = State.NEW
        self._changed = Signal()
        self._keyed_on: RdmaPath | None = None
        self._refusal: tuple[str | None, str] | None = None  # Why it did not open: a reason, and the details.

    @property
    def one_sided(self) -> bool:
        """The peer can reach it by one-sided RDMA just now. If not, the data goes through the message stream."""
        has_key = self._keyed_on is not None and self._keyed_on is self._driver.active_path
        return has_key and self._state is State.OPEN and not self._driver.is_inherited

    def _move(self, event: Event) -> None:
        self._state = TRANSITIONS[self._state].get(event, self._state)
        self._changed.notify()

    def _is_ending(self) -> bool:
        return self._state in (State.CLOSING, State.CLOSED)

    def _is_closed(self) -> bool:
        return self._state is State.CLOSED

    async def __aenter__(self) -> Self:
        if self._is_ending():
            raise ValueError("the window is closed")
        if self._state is State.NEW:
            self._owner.add(self)
            self._move(Event.START)
            # Not in the task itself, which runs none of its own cleaning up if it is cancelled before its first step.
            spawn(self._live()).add_done_callback(self._after_life)
        try:
            await self._changed.until(lambda: self._state is not State.OPENING)
            self._driver.require_open()
        except BaseException:
            self._start_closing()
            raise
        if self._refusal:
            await self.close()
            raise Refused(f"the window cannot be one-sided: {self._refusal[1]}", reason=self._refusal[0])
        return self

    def __await__(self) -> Generator[Any, None, Self]:
        return self.__aenter__().__await__()

    async def close(self) -> None:
        """Once this has returned, or has been cancelled, the peer can no longer touch the buffer."""
        if self._driver.is_inherited:
            return
        self._start_closing()
        try:
            if not await self._changed.until(self._is_closed, CLOSE_SECONDS):
                raise TimedOut(_STILL_OPEN.format(CLOSE_SECONDS))
        except asyncio.CancelledError:
            if self._keyed_on:
                await self._keyed_on.outwait_cancellation(self._changed, self._is_closed)
            raise

    async def __aexit__(self, *details: object) -> None:
        await self.close()

    def _start_closing(self) -> None:
        if self._state is State.OPEN:
            self._driver.put(Record.REVOKED, self.token)
        self._move(Event.CLOSE)

    def _announce(self, keys: list[remote.Key]) -> None:
        if self._state is State.OPENING or (keys and self._state is State.OPEN):
            epoch = self._driver.core.negotiation.epoch if keys else 0
            window = remote.Announcement(len(self._view), self._writable, epoch, keys)
            self._driver.put(Record.WINDOW, remote.pack_announcement(self.token, window))
            self._move(Event.ANNOUNCE)

    def _go_without_key(self, reason: str | None, detail: str) -> None:
        if self._requires_one_sided and self._state is State.OPENING:
            self._refusal = reason, detail
            self._start_closing()
        self._announce([])

    async def _live(self) -> None:
        """One task does all of a window's work in order, and no caller's cancellation can cut it short."""
        driver = self._driver
        while not self._is_ending():
            if not (path := driver.active_path):
                self._go_without_key(driver.grant.reason or Reason.PATH_FAILED, driver.grant.detail)
                await self._changed.until(partial(self._must_let_go_of, None))
                continue
            async with KeysOnPath(driver.errands.session, path, self._changed) as holder:
                try:
                    await self._get_key(holder, path)
                    await self._changed.until(partial(self._must_let_go_of, path))
                except asyncio.CancelledError:
                    driver.lose(GIVEN_UP)  # Then nothing waits for the peer, or for a completion.
                    raise

    async def _get_key(self, holder: KeysOnPath, path: RdmaPath) -> None:
        try:
            keys = await holder.make(self._view, self._writable, self._is_ending) if len(self._view) else []
        except Refused as refused:
            if not path.failure and not self._is_ending():
                self._owner.note_refusal(refused, warns=not self._requires_one_sided or self._state is State.OPEN)
            self._go_without_key(refused.reason, refused.detail)
        else:
            if self._driver.active_path is path:
                self._keyed_on = path
                self._announce(keys)

    def _must_let_go_of(self, path: RdmaPath | None) -> bool:
        return self._is_ending() or self._driver.active_path is not path

    def _after_life(self, task: object) -> None:
        self._start_closing()
        self._view, self._keyed_on = memoryview(b""), None
        self._move(Event.LET_GO)
        self._owner.remove(self)

    def _serve(self, request: remote.Request) -> bytes:
        return remote.NO_SUCH_WINDOW if self._is_ending() else request.serve(self._view, writable=self._writable)


class Windows:
    def __init__(self, driver: Driver) -> None:
        self.driver = driver
        self.served_bytes = self.registrations_refused = 0
        self._by_token: dict[bytes, Window] = {}
        self._held_back: deque[remote.Request] = deque()
        self._removed = Signal()
        driver.on_path_change.append(self._on_path_change)
        driver.on_record |= {
            Record.READ: partial(self._on_request, False),
            Record.WRITE: partial(self._on_request, True),
        }

    def add(self, window: Window) -> None:
        self.driver.require_open()
        if len(self._by_token) >= remote.MAX_WINDOWS:
            raise Unavailable(f"the connection has {remote.MAX_WINDOWS} windows open already")
        self._by_token[window.token] = window

    def remove(self, window: Window) -> None:
        del self._by_token[window.token]
        self._removed.notify()

    def note_refusal(self, refused: Refused, *, warns: bool) -> None:
        self.registrations_refused += 1
        if warns:
            warn_once("window", refused.reason, f"a window goes without one-sided RDMA ({refused.reason}): {refused}")

    async def all_closed(self, seconds: float) -> None:
        """They close by themselves when the connection ends."""
        if not await self._removed.until(lambda: not self._by_token, seconds):
            raise TimedOut(_STILL_OPEN.format(seconds))

    def _on_path_change(self) -> None:
        for window in self._by_token.values():
            if self.driver.stream.is_over:
                window._start_closing()
            window._changed.notify()

    def _on_request(self, write: bool, body: bytes) -> None:
        request, failed = remote.unpack_request(write, body), self.driver.failed_path
        if not self._held_back and (not failed or failed.is_destroyed or not self._by_token):
            self._answer(request)
            return
        # This may repeat a write that is still on its way to the failed QP, which must not land after it.
        if len(self._held_back) >= remote.MAX_REQUESTS_IN_FLIGHT:
            raise Violation("it has too many reads and writes in flight")
        self._held_back.append(request)
        if failed and len(self._held_back) == 1:
            spawn(self._answer_after(failed))

    async def _answer_after(self, failed: RdmaPath) -> None:
        if not await failed.destroyed(DESTROY_SECONDS):
            self.driver.lose(NOT_DESTROYED)
        while self._held_back:
            self._answer(self._held_back.popleft())

    def _answer(self, request: remote.Request) -> None:
        window = self._by_token.get(request.token)
        result = window._serve(request) if window else remote.NO_SUCH_WINDOW
        self.served_bytes += request.size_bytes * (result[:1] == remote.DONE)
        self.driver.put(Record.RESULT, result)
