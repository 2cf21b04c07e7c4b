"""`register`: a buffer that is registered once, for all of the process's connections."""

import asyncio
import contextlib
import os
import threading
from fnmatch import fnmatchcase
from typing import Self
from weakref import WeakKeyDictionary

from rdmad.client.buffers import Buffer, flat_bytes
from rdmad.client.grants.pins import Pinned, pin
from rdmad.client.grants.session import Session, sessions
from rdmad.client.rdma.adapter import Domain
from rdmad.client.rdma.memory import address_of
from rdmad.client.rdma.path import RdmaPath
from rdmad.client.rdma.registrations import Range, RangeIndex, local_access
from rdmad.client.threads import STUCK_SECONDS
from rdmad.client.waiting import spawn
from rdmad.protocol.errors import Refused, Unavailable
from rdmad.protocol.reasons import Reason
from rdmad.runtime.daemon_socket import NoDaemon
from rdmad.runtime.forks import OfOneProcess
from rdmad.runtime.locations import daemon_sockets

MAX_REGISTERED_BUFFERS = 4096
# `register` has no other way, so it waits longer for a slow device than a transfer does.
REGISTER_SECONDS = 60


def _range_of(view: memoryview) -> Range:
    start = address_of(view)
    return Range(start, start + len(view))


class Registration:
    """Made by `rdmad.register`."""

    def __init__(self, view: memoryview) -> None:
        self._view = view
        self._process = OfOneProcess()
        self._pins: dict[Domain, Pinned] = {}
        self._turns: WeakKeyDictionary[Session, dict[str, asyncio.Lock]] = WeakKeyDictionary()

    @property
    def devices(self) -> list[str]:
        """The devices on which the buffer is registered now."""
        adapters = set() if self._process.is_inherited else {domain.adapter for domain in list(self._pins)}
        return sorted(adapter.device.name for adapter in adapters if not adapter.is_closed)

    async def _pinned_in(
        self, session: Session, domain: Domain, user: object, patience_seconds: float
    ) -> Pinned | None:
        if domain not in self._pins:
            async with self._turns.setdefault(session, {}).setdefault(domain.adapter.device.name, asyncio.Lock()):
                if domain not in self._pins and self in _registry.ranges:
                    await self._pin_in(session, domain, patience_seconds)
        if found := self._pins.get(domain):
            found.users.add(user)
        return found

    async def _pin_in(self, session: Session, domain: Domain, patience_seconds: float) -> None:
        if not domain.adapter.device.windows:
            # No QP is in the shared domain there, so that pin has only held the buffer's place under the limits.
            await self._unpin_in(domain.adapter.shared_domain)
        pinned = await pin(session, domain, self._view, local_access(domain, self._view), self, patience_seconds)
        self._pins = {each: kept for each, kept in self._pins.items() if not each.adapter.is_closed}
        if self not in _registry.ranges or self._pins.setdefault(domain, pinned) is not pinned:
            await pinned.let_go(self)

    async def _unpin_in(self, domain: Domain) -> None:
        domain.on_close.pop(self, None)
        if pinned := self._pins.pop(domain, None):
            await pinned.let_go(self)

    async def _leave(self, session: Session, private: Domain) -> None:
        """After a device's last private domain, the shared one holds the buffer's place again."""
        await self._unpin_in(private)
        adapter = private.adapter
        if not (adapter.is_closed or any(domain.adapter is adapter for domain in self._pins)):
            with contextlib.suppress(Refused):
                await self._pinned_in(session, adapter.shared_domain, self, STUCK_SECONDS)

    async def close(self) -> None:
        """Windows and transfers that use the buffer keep it registered until they end."""
        if not self._process.is_inherited:
            _registry.remove(self)
            self._view = memoryview(b"")
            await asyncio.gather(*map(self._unpin_in, list(self._pins)))

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *details: object) -> None:
        await self.close()


class _Registry:
    def __init__(self) -> None:
        self.ranges: dict[Registration, tuple[Range, bool]] = {}  # With whether it is writable.
        self._indexes: dict[bool, RangeIndex[Registration]] = {}  # By whether a writable one is needed.
        self._lock = threading.Lock()

    def add(self, registration: Registration, view: memoryview) -> None:
        entry = _range_of(view), not view.readonly
        with self._lock:
            if len(self.ranges) >= MAX_REGISTERED_BUFFERS:
                raise Unavailable(f"{MAX_REGISTERED_BUFFERS} buffers are registered already")
            self.ranges[registration] = entry
            self._indexes.clear()

    def remove(self, registration: Registration) -> None:
        with self._lock:
            self.ranges.pop(registration, None)
            self._indexes.clear()

    def find(self, wanted: Range, *, writable: bool, exactly: bool) -> tuple[Registration, int] | None:
        """With the offset of the range in it."""
        with self._lock:
            if writable not in self._indexes:
                self._indexes[writable] = RangeIndex(
                    (where, each) for each, (where, is_writable) in self.ranges.items() if is_writable >= writable
                )
            found = self._indexes[writable].find(wanted, exactly=exactly)
            return (found, wanted.start - self.ranges[found][0].start) if found else None


_registry = _Registry()
os.register_at_fork(after_in_child=lambda: _Registry.__init__(_registry))


async def _pin_on_devices_in_use(registration: Registration) -> None:
    loop = asyncio.get_running_loop()
    for session in [session for (owner, _), session in sessions.copy().items() if owner is loop]:
        for adapter in session.devices.adapters():
            try:
                await registration._pinned_in(session, adapter.shared_domain, registration, STUCK_SECONDS)
            except Refused as refused:
                # A device that is being removed needs no registration, and a slow one can have it at its first use.
                if refused.reason not in (Reason.NO_DEVICE, Reason.BUSY):
                    raise


async def _pin_on_named_devices(registration: Registration, pattern: str) -> None:
    session = Session.current(daemon_sockets())
    with session.kept_alive():
        try:
            await session.events.tried()
            devices = [each for each in await session.devices.describe_all() if fnmatchcase(each.name, pattern)]
        except NoDaemon as error:
            raise Refused(str(error), reason=Reason.NO_DAEMON) from None
        if not (usable := [each for each in devices if each.usable]):
            why = f"{devices[0].name} gets no grants: {devices[0].unusable_because}" if devices else ""
            raise Refused(why or f"there is no device {pattern}", reason=Reason.NO_DEVICE)
        for device in usable:
            domain = session.devices.use(device).adapter.shared_domain
            await registration._pinned_in(session, domain, registration, REGISTER_SECONDS)


async def register(buffer: Buffer, *, device: str | None = None) -> Registration:
    """Registers a buffer for all of this process's connections, until the result is closed.

    Any part of it can then be exposed, read into or written from with no registration of its own. It is registered
    at once on the devices in use, or else on those that `device` names, which may be a pattern such as "mlx5_*". A
    limit there raises Refused. On any other device it is registered when that is first used.
    """
    view = flat_bytes(buffer)
    registration = Registration(view)
    if not len(view):
        return registration
    _registry.add(registration, view)
    async with contextlib.AsyncExitStack() as unless_it_works:
        unless_it_works.push_async_callback(registration.close)
        await (_pin_on_devices_in_use(registration) if device is None else _pin_on_named_devices(registration, device))
        unless_it_works.pop_all()
    return registration


async def borrow(
    session: Session, path: RdmaPath, view: memoryview, user: object, *, writable: bool, exactly: bool = False
) -> tuple[Pinned, int] | None:
    """A registered buffer that contains the view, and the view's offset in it."""
    found = _registry.find(_range_of(view), writable=writable, exactly=exactly) if _registry.ranges else None
    if not found:
        return None
    (registration, offset), domain = found, path.queues.domain
    try:
        pinned = await registration._pinned_in(session, domain, user, STUCK_SECONDS)
    finally:
        if domain.is_private and domain in registration._pins:
            domain.on_close[registration] = lambda: spawn(registration._leave(session, domain))
            if path.is_destroyed:
                domain.on_close[registration]()
    return (pinned, offset) if pinned else None
