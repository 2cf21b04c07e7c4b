"""Registrations of a program's own memory, each entered in the daemon's books first."""

import asyncio
import contextlib
import errno
import secrets

from rdmad.client.grants.session import Session, sessions
from rdmad.client.rdma.adapter import Domain
from rdmad.client.rdma.regions import Regions
from rdmad.client.threads import STUCK_SECONDS
from rdmad.client.waiting import finished, is_being_cancelled
from rdmad.protocol.errors import NotFound, Problem, Refused
from rdmad.protocol.reasons import Reason
from rdmad.verbs.interface import Access

# A device counts as stuck if pinning is slower than this. The emulated guest manages 270 MiB/s.
SLOWEST_BYTES_PER_SECOND = 32 << 20


class Pinned:
    """A buffer's registration in one protection domain. It goes when its last user lets go."""

    def __init__(self, session: Session, domain: Domain, view: memoryview, access: Access) -> None:
        self.domain, self.adapter = domain, domain.adapter
        self.access = access
        self.users: set[object] = set()
        self.regions: Regions | None = None
        self._view = view[:]
        self._paths = session.paths
        self._id = secrets.token_hex(8)

    def _register(self) -> int:
        """Gives the errno. An exception would keep the buffer from its owner for as long as its traceback lived."""
        try:
            with self.adapter.pinning_lock:
                self.regions = self.domain.register(self._view, self.access)
        except OSError as error:
            return error.errno or errno.EIO
        return 0

    def _deregister(self) -> None:
        with self.adapter.pinning_lock:
            self.domain.deregister(self.regions)
        self._view.release()

    async def make(self, session: Session, patience_seconds: float) -> None:
        """Raises Refused, naming what is in the way."""
        adapter, size_bytes = self.adapter, len(self._view)
        patience_seconds += size_bytes / SLOWEST_BYTES_PER_SECOND
        what = f"registering {size_bytes} bytes on {adapter.device.name}"
        session.holdings.pins[self._id] = adapter, size_bytes
        try:
            await session.bookkeeping.enter_pin(self._id, adapter.device.id, size_bytes)
        except Problem as problem:
            reason = problem.reason or (Reason.NO_DEVICE if isinstance(problem, NotFound) else Reason.BUSY)
            raise Refused(problem.detail, reason=reason) from None
        registering = adapter.pinning.submit(self._register)
        try:
            if not await finished(registering, lambda: adapter.pinning.is_stuck(patience_seconds)):
                raise Refused(
                    f"{what}: one call to the device has taken over {patience_seconds:.0f} s", reason=Reason.BUSY
                )
        finally:
            registering.cancel()
        if adapter.is_closed:
            raise Refused(f"{what}: the device has been closed", reason=Reason.NO_DEVICE)
        if error_number := errno.ENOMEM if registering.exception() else registering.result():
            why = await session.bookkeeping.report_failed_pin(error_number, size_bytes)
            raise Refused(f"{what}: {why.detail}", reason=why.reason)

    async def let_go(self, user: object) -> None:
        """It waits for a stuck device only if the peer can reach the region until then."""
        self.users.discard(user)
        if self.users:
            return
        pinning = self.adapter.pinning
        deregistering = pinning.submit(self._deregister)
        session = sessions.get((asyncio.get_running_loop(), self._paths))
        unpinning = session.bookkeeping.unpin([self._id], deregistering) if session else None
        if not session:
            # With no session on any loop, the device is closed, and that gave the id back.
            for other in [each for each in sessions.copy().values() if each.paths == self._paths][:1]:
                with contextlib.suppress(RuntimeError):  # Its loop has closed.
                    other.loop.call_soon_threadsafe(other.bookkeeping.unpin, [self._id], deregistering)
        must_wait = self.regions and Access.REMOTE_READ in self.access and not is_being_cancelled()
        if await finished(deregistering, None if must_wait else pinning.is_stuck) and session and unpinning:
            await finished(unpinning, session.calls.is_silent)


async def pin(
    session: Session,
    domain: Domain,
    view: memoryview,
    access: Access,
    user: object,
    patience_seconds: float = STUCK_SECONDS,
) -> Pinned:
    pinned = Pinned(session, domain, view, access)
    pinned.users.add(user)
    try:
        await pinned.make(session, patience_seconds)
    except BaseException:
        await pinned.let_go(user)
        raise
    return pinned
