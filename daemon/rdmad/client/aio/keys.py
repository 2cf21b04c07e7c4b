"""Gets the keys by which the peer's device can reach a buffer, and takes them away again."""

import contextlib
from collections.abc import Callable

from rdmad.client.aio import registration
from rdmad.client.buffers import is_read_only_mapping
from rdmad.client.core.remote import MAX_KEYS_PER_WINDOW, Key
from rdmad.client.grants.pins import Pinned, pin
from rdmad.client.grants.session import Session
from rdmad.client.rdma.one_sided import Ticket
from rdmad.client.rdma.path import RdmaPath
from rdmad.client.rdma.regions import Part, region_bytes
from rdmad.client.waiting import Signal
from rdmad.protocol.errors import Refused
from rdmad.protocol.reasons import Reason, Refusal
from rdmad.verbs.interface import NO_SIZE_LIMIT, Access, MemoryWindow

# An adapter gives up on a dead path well before this, so only a stuck one gets here.
TICKET_SECONDS = 60


class KeysOnPath(contextlib.AsyncExitStack):
    """One buffer's keys on one QP. Once this is closed, they reach nothing."""

    def __init__(self, session: Session, path: RdmaPath, changed: Signal) -> None:
        super().__init__()
        self._session, self._path, self._changed = session, path, changed

    async def make(self, view: memoryview, writable: bool, is_unwanted: Callable[[], bool]) -> list[Key]:
        """Raises Refused, saying why there are none."""
        path, adapter = self._path, self._path.adapter
        if len(view) > MAX_KEYS_PER_WINDOW * region_bytes(adapter.device.max_mr_bytes or NO_SIZE_LIMIT):
            why = f"{len(view)} bytes need more regions on {adapter.device.name} than the peer takes keys"
            raise Refused(why, reason=Reason.DEVICE_LIMIT)
        remote = Access.REMOTE_READ | Access.REMOTE_WRITE if writable else Access.REMOTE_READ
        local = Access.LOCAL_WRITE if writable else Access.LOCAL_READ
        if path.queues.domain.is_private:
            parts = self._hold(await pin(self._session, path.queues.domain, view, local | remote, self), 0, len(view))
            return [Key(part.offset, part.address, part.region.rkey) for part in parts]
        # Other peers' QPs are in this domain, so only a window will do.
        if is_read_only_mapping(view):
            raise self._no_window("they need memory that could be written, so map the file copy-on-write")
        try:
            if min(len(view), adapter.max_window_bytes) >= adapter.shortest_failed_bind_bytes:
                raise self._no_window("a bind of this length has failed before")
            pinned, start = await self._bindable(view, local | Access.MW_BIND, writable)
            parts = self._hold(pinned, start, len(view), adapter.max_window_bytes)
            if len(parts) > MAX_KEYS_PER_WINDOW:
                raise self._no_window("it needs more of them than the peer takes keys")
            return [await self._bound(part, remote, is_unwanted) for part in parts]
        except Refused:
            await self.aclose()
            raise

    def _no_window(self, why: str) -> Refused:
        device = self._path.adapter.device.name
        return Refused(f"the buffer cannot have memory windows on {device}: {why}", reason=Reason.DEVICE_LIMIT)

    async def _bindable(self, view: memoryview, access: Access, writable: bool) -> tuple[Pinned, int]:
        adapter = self._path.adapter
        # Where a window's bounds are not known to be enforced, the region beneath must be the bound.
        exactly = not adapter.profile.enforces_window_bounds
        # A registered buffer that this device cannot take whole may still fit in part.
        with contextlib.suppress(Refused):
            if found := await registration.borrow(
                self._session, self._path, view, self, writable=writable, exactly=exactly
            ):
                if Access.MW_BIND in found[0].access:
                    return found
                await found[0].let_go(self)
        return await pin(self._session, adapter.shared_domain, view, access, self), 0

    def _hold(self, pinned: Pinned, start: int, length: int, most_bytes: int | None = None) -> list[Part]:
        self.push_async_callback(pinned.let_go, self)
        if not pinned.regions or self._path.failure:
            raise self._given_up()
        return list(pinned.regions.parts(start, length, most_bytes))

    def _given_up(self) -> Refused:
        why = self._path.failure or Refusal(Reason.PATH_FAILED, "the window was closed first")
        return Refused(why.detail, reason=why.reason)

    async def _bound(self, part: Part, access: Access, is_unwanted: Callable[[], bool]) -> Key:
        path = self._path
        try:
            window = await path.one_sided.take_window()
        except TimeoutError as error:
            why = f"making a memory window on {path.adapter.device.name}: {error}"
            raise Refused(why, reason=Reason.BUSY) from None
        except OSError as error:
            raise self._given_up() if path.failure else self._no_window(str(error)) from None
        ticket = path.one_sided.bind(window, part, access, self._changed.notify)
        self.push_async_callback(self._unbind, window, ticket)
        await self._changed.until(lambda: ticket.succeeded is not None or is_unwanted())
        if not ticket.succeeded:
            raise self._no_window("the provider refused the bind") if ticket.was_refused else self._given_up()
        return Key(part.offset, part.address, window.rkey)

    async def _unbind(self, window: MemoryWindow, bind: Ticket) -> None:
        one_sided = self._path.one_sided
        if one_sided.credits.withdraw(bind):
            is_unbound = True
        elif await self._succeeds(bind):
            is_unbound = await self._succeeds(one_sided.invalidate(window, self._changed.notify))
        else:
            is_unbound = bind.was_refused
        if is_unbound:
            one_sided.return_window(window)
        else:
            await self._path.destroyed()  # And its windows with it.

    async def _succeeds(self, ticket: Ticket) -> bool:
        if not await self._changed.until(lambda: ticket.succeeded is not None, TICKET_SECONDS):
            self._path.fail(
                Refusal(Reason.PATH_FAILED, f"a window's work request did not end within {TICKET_SECONDS} s")
            )
        return bool(ticket.succeeded)
