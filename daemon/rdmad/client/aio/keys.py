"""Gets a key by which the peer's device can reach a buffer, and takes it away again."""

import contextlib
from collections.abc import Callable
from typing import NamedTuple

from rdmad.client.aio import registration
from rdmad.client.grants.pins import Pinned, pin
from rdmad.client.grants.session import Session
from rdmad.client.rdma.one_sided import Ticket
from rdmad.client.rdma.path import RdmaPath
from rdmad.client.rdma.registrations import can_bind
from rdmad.client.waiting import Signal
from rdmad.protocol.errors import Refused
from rdmad.protocol.reasons import Reason, Refusal
from rdmad.verbs.interface import Access, MemoryWindow

# An adapter gives up on a dead path well before this, so only a stuck one gets here.
TICKET_SECONDS = 60


class Key(NamedTuple):
    address: int
    rkey: int


class KeyOnPath(contextlib.AsyncExitStack):
    """One buffer's key on one QP. Once this is closed, the key reaches nothing."""

    def __init__(self, session: Session, path: RdmaPath, changed: Signal) -> None:
        super().__init__()
        self._session, self._path, self._changed = session, path, changed

    async def _registered(self, view: memoryview, access: Access, writable: bool) -> tuple[Pinned, int]:
        adapter = self._path.adapter
        if Access.MW_BIND in access:
            # Where a window's bounds are not known to be enforced, the region beneath must be the bound.
            exactly = not adapter.profile.enforces_window_bounds
            # A registered buffer that this device cannot take whole may still fit in part.
            with contextlib.suppress(Refused):
                if found := await registration.borrow(
                    self._session, adapter, view, self, writable=writable, exactly=exactly
                ):
                    if Access.MW_BIND in found[0].access:
                        return found
                    await found[0].let_go(self)
        return await pin(self._session, adapter, view, access, self), 0

    async def make(self, view: memoryview, writable: bool, is_unwanted: Callable[[], bool]) -> Key:
        """Raises Refused, saying why there is none."""
        path = self._path
        remote = Access.REMOTE_READ | Access.REMOTE_WRITE if writable else Access.REMOTE_READ
        local = Access.LOCAL_WRITE if writable else Access.LOCAL_READ
        binds = path.one_sided.credits.total > 0 and can_bind(path.adapter, view)
        pinned, offset = await self._registered(view, local | (Access.MW_BIND if binds else remote), writable)
        self.push_async_callback(pinned.let_go, self)
        if (region := pinned.region) and not path.failure:
            if not binds:
                return Key(region.address, region.rkey)
            try:
                window = await path.one_sided.take_window()
            except OSError as error:
                reason = Reason.BUSY if isinstance(error, TimeoutError) else Reason.DEVICE_ERROR
                raise Refused(f"making a memory window on {path.adapter.device.name}: {error}", reason=reason) from None
            ticket = path.one_sided.bind(
                window, region, region.address + offset, len(view), remote, self._changed.notify
            )
            self.push_async_callback(self._unbind, window, ticket)
            await self._changed.until(lambda: ticket.succeeded is not None or is_unwanted())
            if ticket.succeeded:
                return Key(region.address + offset, window.rkey)
        why = path.failure or Refusal(Reason.PATH_FAILED, "the window was closed first")
        raise Refused(why.detail, reason=why.reason)

    async def _unbind(self, window: MemoryWindow, bind: Ticket) -> None:
        one_sided = self._path.one_sided
        if one_sided.credits.withdraw(bind) or (
            await self._succeeds(bind) and await self._succeeds(one_sided.invalidate(window, self._changed.notify))
        ):
            one_sided.return_window(window)
        else:
            await self._path.destroyed()  # And its windows with it.

    async def _succeeds(self, ticket: Ticket) -> bool:
        if not await self._changed.until(lambda: ticket.succeeded is not None, TICKET_SECONDS):
            self._path.fail(
                Refusal(Reason.PATH_FAILED, f"a window's work request did not end within {TICKET_SECONDS} s")
            )
        return bool(ticket.succeeded)
