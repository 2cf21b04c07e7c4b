"""The owner's side: windows on our buffers, and the reads and writes that come through the stream.

A token is only a random name. The key is announced in the stream, ahead of any message that could carry the token, and
again for each new QP. With no key, the peer asks through the stream, and gets the same results.
"""

import asyncio
import contextlib
import secrets
from collections import deque
from collections.abc import Generator
from functools import partial
from typing import Any, Self

from rdmad.client.link import Link
from rdmad.client.negotiation import Negotiator
from rdmad.client.one_sided import Ticket
from rdmad.client.remote import records, registration
from rdmad.client.remote.records import MAX_WINDOWS, PIECE, REQUEST
from rdmad.client.waiting import Signal, spawn
from rdmad.client.wire import Record, Violation
from rdmad.protocol.errors import Refused, Unavailable
from rdmad.protocol.reasons import Reason, Refusal
from rdmad.verbs import interface as verbs
from rdmad.verbs.interface import Access

# An adapter gives up on a dead path well before this, so only a stuck one gets here.
STUCK_SECONDS = 60
_NO_KEY = (0, 0, 0)


class Window:
    """Made by `Connection.expose`. Send `token` to the peer."""

    def __init__(self, owner: "Windows", view: memoryview, writable: bool) -> None:
        self.token = secrets.token_bytes(records.TOKEN_BYTES)
        self._owner = owner
        self._view = view
        self._writable = writable
        self._changed = Signal()
        self._is_announced = False
        self._is_closing = False
        self._life: asyncio.Task[None] | None = None

    async def __aenter__(self) -> Self:
        if self._is_closing:
            raise ValueError("the window is closed")
        if not self._life:
            self._owner.add(self)
            self._life = spawn(self._live())
        try:
            await self._changed.until(lambda: self._is_announced or self._is_closing)
            self._owner.negotiator.channel.require_open()
        except BaseException:
            self._start_closing()
            raise
        return self

    def __await__(self) -> Generator[Any, None, Self]:
        return self.__aenter__().__await__()

    async def close(self) -> None:
        """Once this has returned, the peer can no longer touch the buffer."""
        self._start_closing()
        if self._life:
            await asyncio.shield(self._life)

    async def __aexit__(self, *details: object) -> None:
        await self.close()

    def _start_closing(self) -> None:
        if not self._is_closing:
            self._is_closing = True
            self._changed.notify()
            if self._is_announced:
                self._owner.negotiator.channel.put(Record.REVOKED, self.token)

    def _announce(self, key: tuple[int, int, int]) -> None:
        if not self._is_closing and (key != _NO_KEY or not self._is_announced):
            self._is_announced = True
            body = records.WINDOW.pack(self.token, len(self._view), self._writable, *key)
            self._owner.negotiator.channel.put(Record.WINDOW, body)
            self._changed.notify()

    async def _live(self) -> None:
        """One task does all of a window's work in order, and no caller's cancellation can cut it short."""
        negotiator = self._owner.negotiator
        try:
            while not self._is_closing:
                link = negotiator.active_link
                async with contextlib.AsyncExitStack() as stack:
                    self._announce(await self._get_key(stack, link) if link and len(self._view) else _NO_KEY)
                    await self._changed.until(partial(self._must_let_go_of, link))
        finally:
            self._start_closing()
            self._view = memoryview(b"")
            self._owner.remove(self)

    def _must_let_go_of(self, link: Link | None) -> bool:
        return self._is_closing or self._owner.negotiator.active_link is not link

    async def _get_key(self, stack: contextlib.AsyncExitStack, link: Link) -> tuple[int, int, int]:
        session, adapter, view = self._owner.negotiator.session, link.station.adapter, self._view
        remote = Access.REMOTE_READ | Access.REMOTE_WRITE if self._writable else Access.REMOTE_READ
        local = Access.LOCAL_WRITE if self._writable else Access.LOCAL_READ
        binds = link.one_sided.credits.total > 0 and registration.can_bind(adapter, view)
        try:
            # Where a window's bounds are not known to be enforced, the region beneath must be the bound.
            exactly = not adapter.profile.enforces_window_bounds
            found = (
                await registration.borrow(session, adapter, view, self, writable=self._writable, exactly=exactly)
                if binds
                else None
            )
            if found and Access.MW_BIND not in found[0].access:
                await found[0].let_go(self)
                found = None
            access = local | (Access.MW_BIND if binds else remote)
            pinned, offset = found or (await registration.pin(session, adapter, view, access, self), 0)
        except Refused:
            return _NO_KEY
        stack.push_async_callback(pinned.let_go, self)
        if not (region := pinned.region) or link.failure:
            return _NO_KEY
        if not binds:
            return link.epoch, region.address, region.rkey
        try:
            window = await link.one_sided.take_window()
        except OSError:
            return _NO_KEY
        ticket = link.one_sided.bind(window, region, region.address + offset, len(view), remote, self._changed.notify)
        stack.push_async_callback(self._unbind, link, window, ticket)
        await self._changed.until(lambda: ticket.succeeded is not None or self._is_closing)
        return (link.epoch, region.address + offset, window.rkey) if ticket.succeeded else _NO_KEY

    async def _unbind(self, link: Link, window: verbs.MemoryWindow, bind: Ticket) -> None:
        one_sided = link.one_sided
        if one_sided.credits.withdraw(bind) or (
            await self._outcome(link, bind)
            and await self._outcome(link, one_sided.invalidate(window, self._changed.notify))
        ):
            one_sided.return_window(window)

    async def _outcome(self, link: Link, ticket: Ticket) -> bool:
        """A failed ticket ends only once the QP and its windows are destroyed, so the buffer is safe either way."""
        if not await self._changed.until(lambda: ticket.succeeded is not None, STUCK_SECONDS):
            link.fail(Refusal(Reason.PATH_FAILED, f"a window's work request did not end within {STUCK_SECONDS} s"))
            await link.destroyed.wait()
        return bool(ticket.succeeded)

    def _serve(self, write: bool, pieces: list[tuple[int, int]], data: memoryview) -> bytes:
        view = self._view
        if self._is_closing:
            return records.NO_SUCH_WINDOW
        if write and not self._writable:
            return records.READ_ONLY
        if any(offset + length > len(view) for offset, length in pieces):
            return records.OUT_OF_RANGE
        if not write:
            return b"".join([records.DONE, *(view[offset : offset + length] for offset, length in pieces)])
        start = 0
        for offset, length in pieces:
            view[offset : offset + length] = data[start : start + length]
            start += length
        return records.DONE


class Windows:
    def __init__(self, negotiator: Negotiator) -> None:
        self.negotiator = negotiator
        self._by_token: dict[bytes, Window] = {}
        self._held_back: deque[tuple[bool, bytes]] = deque()
        negotiator.watchers.append(self._on_path_change)
        negotiator.channel.handle(Record.READ, records.MAX_REQUEST_BYTES, partial(self._on_request, False))
        negotiator.channel.handle(Record.WRITE, records.MAX_REQUEST_BYTES, partial(self._on_request, True))

    def new(self, view: memoryview, writable: bool) -> Window:
        return Window(self, view, writable)

    def add(self, window: Window) -> None:
        self.negotiator.channel.require_open()
        if len(self._by_token) >= MAX_WINDOWS:
            raise Unavailable(f"the connection has {MAX_WINDOWS} windows open already")
        self._by_token[window.token] = window

    def remove(self, window: Window) -> None:
        del self._by_token[window.token]

    async def all_closed(self) -> None:
        for window in list(self._by_token.values()):
            await window.close()

    def _on_path_change(self) -> None:
        for window in self._by_token.values():
            if self.negotiator.channel.is_over:
                window._start_closing()
            window._changed.notify()

    def _on_request(self, write: bool, body: bytes) -> None:
        link = self.negotiator.link
        if not self._held_back and not (link and link.failure and not link.destroyed.is_set()):
            self._answer(write, body)
            return
        # This may repeat a write that is still on its way to the failed QP, which must not land after it.
        if len(self._held_back) >= records.MAX_REQUESTS_IN_FLIGHT:
            raise Violation("it has too many reads and writes in flight")
        self._held_back.append((write, body))
        if link and len(self._held_back) == 1:
            spawn(self._answer_after(link))

    async def _answer_after(self, link: Link) -> None:
        await link.destroyed.wait()
        try:
            while self._held_back:
                self._answer(*self._held_back.popleft())
        except Violation as violation:
            self.negotiator.channel.lose(f"the peer broke the protocol: {violation}")

    def _answer(self, write: bool, body: bytes) -> None:
        token, count = REQUEST.unpack_from(body) if len(body) >= REQUEST.size else (b"", 0)
        data_from = REQUEST.size + count * PIECE.size
        pieces = list(PIECE.iter_unpack(body[REQUEST.size : data_from])) if data_from <= len(body) else []
        total_bytes = sum(length for _, length in pieces)
        if len(body) != data_from + total_bytes * write or total_bytes > records.MAX_REQUEST_DATA_BYTES:
            raise Violation("it sent a read or write whose lengths do not add up")
        window = self._by_token.get(token)
        result = window._serve(write, pieces, memoryview(body)[data_from:]) if window else records.NO_SUCH_WINDOW
        self.negotiator.channel.put(Record.RESULT, result)
