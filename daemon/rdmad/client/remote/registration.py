"""Registrations of a program's own buffers, each entered in the daemon's books first."""

import asyncio
import os
import secrets
from typing import Self

from rdmad.client.adapter import Adapter
from rdmad.client.buffers import Buffer, address_of, flat_bytes
from rdmad.client.session import Session, sessions
from rdmad.client.waiting import spawn
from rdmad.policy.ladder import classify
from rdmad.protocol.errors import NotFound, Problem, Refused, Unavailable
from rdmad.protocol.reasons import Reason
from rdmad.verbs.interface import Access, Region

MAX_REGISTERED_BUFFERS = 4096


class Pinned:
    """A region on one device. It goes when its last user lets go."""

    def __init__(self, paths: tuple[str, ...], adapter: Adapter, view: memoryview, access: Access) -> None:
        self.adapter = adapter
        self.view = view
        self.access = access
        self.users: set[object] = set()
        self.region: Region | None = None
        self._paths = paths
        self._id = secrets.token_hex(8)

    async def make(self, session: Session) -> None:
        """Raises Refused, naming the limit that is in the way."""
        adapter = self.adapter

        def job() -> None:
            self.region = adapter.register(self.view, self.access)

        adapter.pins[self._id] = len(self.view)
        try:
            await session.pin(self._id, adapter.device.id, len(self.view))
            await adapter.run(job)
        except Refused:
            raise
        except Problem as problem:
            reason = Reason.NO_DEVICE if isinstance(problem, NotFound) else Reason.BUSY
            raise Refused(problem.detail, reason=reason) from problem
        except OSError as error:
            why = classify(error.errno or 0, "register")
            if adapter.is_closed:
                why = why._replace(reason=Reason.NO_DEVICE)
            raise Refused(
                f"registering {len(self.view)} bytes on {adapter.device.name}: {why.detail}", reason=why.reason
            ) from error

    async def let_go(self, user: object) -> None:
        self.users.discard(user)
        if not self.users:
            await asyncio.shield(spawn(self._release()))

    async def _release(self) -> None:
        adapter = self.adapter
        await adapter.run(lambda: adapter.deregister(self.region))
        # With no session the id stays, and whoever closes the device gives it back.
        session = sessions.get((asyncio.get_running_loop(), self._paths))
        if session and adapter.pins.pop(self._id, None):
            await session.release("Unpin", self._id)


def can_bind(adapter: Adapter, view: memoryview) -> bool:
    """A region for windows is pinned for writing. That fails on a read-only mapping, but not on bytes."""
    return adapter.device.windows and (not view.readonly or isinstance(view.obj, bytes))


def local_access(adapter: Adapter, view: memoryview) -> Access:
    access = Access.LOCAL_READ if view.readonly else Access.LOCAL_WRITE
    return access | Access.MW_BIND if can_bind(adapter, view) else access


async def pin(session: Session, adapter: Adapter, view: memoryview, access: Access, user: object) -> Pinned:
    pinned = Pinned(session.paths, adapter, view, access)
    pinned.users.add(user)
    try:
        await pinned.make(session)
    except BaseException:
        await pinned.let_go(user)
        raise
    return pinned


class Registration:
    """Made by `rdmad.register`."""

    def __init__(self, view: memoryview) -> None:
        self._view = view
        self._address = address_of(view)
        self._size_bytes = len(view)
        self._on_device: dict[Adapter, Pinned] = {}

    async def _pinned_on(self, session: Session, adapter: Adapter, user: object) -> Pinned | None:
        if adapter not in self._on_device:
            async with session.registering:
                if adapter not in self._on_device and self in _registered:
                    pinned = await pin(session, adapter, self._view, local_access(adapter, self._view), self)
                    self._on_device = {each: kept for each, kept in self._on_device.items() if not each.is_closed}
                    if self not in _registered or self._on_device.setdefault(adapter, pinned) is not pinned:
                        await pinned.let_go(self)
        if found := self._on_device.get(adapter):
            found.users.add(user)
        return found

    async def close(self) -> None:
        """Windows and transfers that use the buffer keep it registered until they end."""
        _registered.pop(self, None)
        on_device, self._on_device, self._view = self._on_device, {}, memoryview(b"")
        await asyncio.gather(*(pinned.let_go(self) for pinned in on_device.values()))

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *details: object) -> None:
        await self.close()


_registered: dict[Registration, None] = {}
os.register_at_fork(after_in_child=_registered.clear)


async def register(buffer: Buffer) -> Registration:
    """Registers a buffer for all of this process's connections, until the result is closed.

    Any part of it can then be exposed, read into or written from with no registration of its own. It is registered
    at once on the devices in use, where a limit raises Refused, and on any other device when that is first used.
    """
    view = flat_bytes(buffer)
    if len(_registered) >= MAX_REGISTERED_BUFFERS:
        raise Unavailable(f"{MAX_REGISTERED_BUFFERS} buffers are registered already")
    registration = Registration(view)
    if not len(view):
        return registration
    _registered[registration] = None
    loop = asyncio.get_running_loop()
    try:
        for session in [session for (owner, _), session in sessions.copy().items() if owner is loop]:
            for station in list(session.stations.values()):
                try:
                    await registration._pinned_on(session, station.adapter, registration)
                except Refused as refused:
                    # A device that is being removed needs no registration.
                    if refused.reason != Reason.NO_DEVICE:
                        raise
    except BaseException:
        await registration.close()
        raise
    return registration


async def borrow(
    session: Session, adapter: Adapter, view: memoryview, user: object, *, writable: bool, exactly: bool = False
) -> tuple[Pinned, int] | None:
    """A registered buffer that contains the view, and the view's offset in it."""
    if not _registered:
        return None
    address = address_of(view)
    for registration in list(_registered):
        offset = address - registration._address
        spare_bytes = registration._size_bytes - len(view)
        if (
            0 <= offset <= spare_bytes
            and not (exactly and spare_bytes)
            and not (writable and registration._view.readonly)
        ):
            pinned = await registration._pinned_on(session, adapter, user)
            return (pinned, offset) if pinned else None
    return None
