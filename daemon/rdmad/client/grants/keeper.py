"""One connection's grant: asks the daemon for it, turns it into a QP, and reports what became of that."""

import asyncio
import contextlib
import errno
import time
from collections.abc import Callable, Mapping
from typing import Any, cast

from rdmad.client.core.actions import Obtain, ReportPath
from rdmad.client.grants.holdings import Booked
from rdmad.client.grants.session import Session
from rdmad.client.rdma.path import RdmaPath
from rdmad.client.rdma.queues import SetupFailed
from rdmad.client.waiting import finished, spawn
from rdmad.diagnosis.classifier import refusal_of
from rdmad.protocol.base import errno_name
from rdmad.protocol.connections import Attempt, Grant, Request
from rdmad.protocol.errors import Conflict, Forbidden, NotFound, Problem, Refused
from rdmad.protocol.reasons import Reason, Refusal
from rdmad.runtime.daemon_socket import NoDaemon

# More than the longest ladder on each of many devices. It guards only against a daemon gone wrong.
MAX_OFFERS = 1024
SLOT_SECONDS = 120
BUILD_SECONDS = 60
# A connection that has ended does not wait longer for a setup that is under way.
UNWANTED_SECONDS = 1
MAX_DETAIL_CHARACTERS = 400

Report = dict[str, object]

_NO_QP = dict.fromkeys(
    ("device", "device_id", "port", "lid", "gid", "gid_index", "mtu", "send_wr", "recv_wr", "inline")
) | {"simulated": False, "fabric": None, "pkey": None, "pkey_index": None, "has_failed_peer": False}
_NO_SLOT = Refusal(Reason.BUSY, "this process has too many setups in flight")
_STUCK: Report = {"reason": Reason.BUSY, "detail": "the device does not answer the holder"}
_ENDED = Refusal(Reason.PEER_DECLINED, "the connection has ended")


def without_rdma(grant: Grant, reason: str, detail: str, attempts: list[Attempt] | None = None) -> Grant:
    """The grant as the daemon would show it, for when it cannot be asked."""
    changes: dict[str, Any] = {"state": "active", "transport": "tcp", "reason": reason, "detail": detail}
    return grant.model_copy(update=_NO_QP | changes | ({} if attempts is None else {"attempts": attempts}))


def _report_of(error: BaseException) -> Report:
    if not isinstance(error, OSError):
        raise error
    if error.errno == errno.E2BIG:
        return {"reason": Reason.DEVICE_LIMIT, "detail": "one CQ cannot serve queues this deep"}
    return {
        "errno": errno_name(error.errno or errno.EIO),
        "stage": error.strerror if isinstance(error, SetupFailed) else "map",
    }


def _real_caps(path: RdmaPath) -> Report:
    real = path.queues.qp.caps
    return {"send_wr": real.send_wr, "recv_wr": real.recv_wr, "inline": real.inline}


class GrantKeeper:
    def __init__(self, session: Session, request: Request, grant: Grant) -> None:
        self.session = session
        self.grant = grant
        self.path: RdmaPath | None = None  # From its making until it is destroyed.
        self._request = request
        self._id: str | None = None
        self._first_port: str | None = None
        self._peer: str | None = None  # As the daemon was last told.
        self._reporting: asyncio.Task[None] | None = None
        self._queueing: asyncio.Timeout | None = None
        self._is_obtaining = False
        self._given_up_at: float | None = None

    def why_slow(self) -> Refusal:
        if not self.session.events.has_tried or self.session.calls.is_silent():
            return Refusal(Reason.NO_DAEMON, "rdmad has given no answer so far")
        if self._queueing:
            return _NO_SLOT
        waits_for = "the peer" if not self._is_obtaining else "the device" if self.path else "rdmad"
        return Refusal(Reason.BUSY, f"the setup is still waiting for {waits_for}")

    def why_no_qp(self) -> Refusal | None:
        """None if there is an offer, and it was turned down."""
        if not (reason := self.grant.reason):
            return None
        # A later daemon may have reasons that this release has not.
        return Refusal(Reason(reason) if reason in set(Reason) else Reason.DEVICE_ERROR, self.grant.detail)

    def is_held_up(self) -> bool:
        """Giving the grant back is taking long, for a cause that may last."""
        if self._is_obtaining and self._given_up_at and time.monotonic() > self._given_up_at + UNWANTED_SECONDS:
            return True
        return self.session.calls.is_silent() or bool(self.path and self.path.adapter.setups.is_stuck())

    def _settle(self, why: Refusal) -> None:
        self.grant = without_rdma(self.grant, why.reason, f"On TCP ({why.reason}): {why.detail}.")

    async def _ask(self, method: str, parameters: Mapping[str, object], *, in_setup: bool = True) -> None:
        call = self.session.calls.setup_call if in_setup else self.session.calls.call
        try:
            reply = await call(method, {"id": self._id, **parameters})
        except Refused as refused:
            self.grant = without_rdma(self.grant, refused.reason or Reason.NO_DEVICE, refused.detail, refused.attempts)
        else:
            self.grant = Grant.model_validate(reply["connection"])
            self._id = self.grant.id
            self.session.holdings.booked.add(Booked("Close", self._id))

    async def _whereabouts(self, wanted: Obtain) -> Report:
        reach: Report = {"fabric": wanted.fabric, "avoid_fabrics": wanted.avoid_fabrics, "peer_port": wanted.peer_port}
        if self.session.events.is_in_other_namespace:
            reach |= await self.session.namespace.describe(self._peer or "")
        return {"peer": self._peer, "reach": reach} if any(reach.values()) or "gids" in reach else {"peer": self._peer}

    async def _open_or_retry(self, where: Report, avoid: list[str]) -> None:
        if self._id:
            try:
                await self._ask("Retry", where | {"avoid": avoid})
            except NotFound:
                self.session.holdings.booked.discard(Booked("Close", self._id))
                self._id = None  # The daemon has lost its books.
            else:
                return
        await self._ask("Open", self._opening(where))

    def _opening(self, where: Report) -> Report:
        return self._request.model_dump(exclude_unset=True, exclude_none=True) | where | {"will_confirm": True}

    async def _take_spare(self, where: Report) -> bool:
        if not (path := self.session.spare_qps.take(self._request)):
            return False
        self.path, self._id = path, path.grant.id
        try:
            await self._ask("TakeSpareQp", _real_caps(path) | where)
        except (NoDaemon, Problem):
            self.session.bookkeeping.release(Booked("Close", self._id))
            self._id = None
        if self._id and self._is_confirmed(path):
            return True
        await self._discard()
        return False

    async def _find_qp(self, where: Report, avoid: list[str], on_offer: Callable[[Grant], bool]) -> None:
        # Stuck devices are passed over. Only if that leaves none is one of them waited for.
        for is_patient in (False, True):
            await self._open_or_retry(where, avoid)
            if not await self._walk(on_offer, is_patient):
                break

    async def obtain(self, peer: str, wanted: Obtain, on_offer: Callable[[Grant], bool]) -> None:
        """Walks the ladder to a confirmed QP, in `path`. `on_offer` sees each first offer, and may turn it down."""
        avoid = [self._first_port] if wanted.avoids_first_port and self._first_port else []
        self._peer = str(self._request.peer or peer)
        self._is_obtaining = True
        try:
            async with contextlib.AsyncExitStack() as stack:
                try:
                    async with asyncio.timeout(SLOT_SECONDS) as self._queueing:
                        await self.session.events.tried()
                        if self._reporting:
                            await finished(self._reporting, self.session.calls.is_silent)
                        where = await self._whereabouts(wanted)
                        await stack.enter_async_context(self.session.calls.setup_slot(self._request.device))
                finally:
                    self._queueing = None
                is_new = not self._id and wanted.wants_qp
                if is_new and await self._take_spare(where):
                    on_offer(self.grant)
                else:
                    await self._find_qp(where, avoid, on_offer)
                if is_new and self.path:
                    self.session.spare_qps.note_setup(self._request, self._opening(where))
        except TimeoutError:
            self._settle(_NO_SLOT)
        except NoDaemon as error:
            await self._discard()
            out_of_files = error.errno in (errno.EMFILE, errno.ENFILE)
            self._settle(refusal_of(errno.EMFILE, "connect") if out_of_files else Refusal(Reason.NO_DAEMON, str(error)))
        except Problem as problem:
            await self._discard()
            why = Refusal(Reason.NO_DAEMON if isinstance(problem, Forbidden) else Reason.BUSY, f"rdmad said: {problem}")
            await self._leave_rdma(why, keep_blocks=None)  # Else the offer holds its setup slot until it lapses.
            self._settle(why)
        finally:
            self._is_obtaining = False
        if self.path and not wanted.avoids_first_port:
            self._first_port = f"{self.path.grant.device}/{self.path.port}"

    async def _walk(self, on_offer: Callable[[Grant], bool], is_patient: bool) -> bool:
        """True if it ended with no QP, after passing over a device."""
        if self.grant.state == "offered" and not on_offer(self.grant):
            return False
        has_passed_over = False
        for _ in range(MAX_OFFERS):
            if self.grant.state != "offered" or self._given_up_at:
                break
            may_pass_over = not is_patient and self.grant.other_ports > 0 and not self._request.device
            report = await self._build(self.grant, may_pass_over) or await self._confirm()
            if report is None:
                return False
            await self._discard()
            has_passed_over |= may_pass_over and report is _STUCK
            if report and not self._given_up_at:
                await self._ask("Refuse", report)
        return has_passed_over and not self._given_up_at

    async def _build(self, offer: Grant, may_pass_over: bool) -> Report | None:
        devices, device_id = self.session.devices, offer.device_id or ""
        try:
            if may_pass_over and (await devices.poller(device_id)).adapter.setups.is_stuck():
                return _STUCK
            path = self.path = await devices.start_path(offer, self._request)
        except NotFound:
            return {"reason": Reason.NO_DEVICE, "detail": "the device was removed"}
        except OSError as error:
            return _report_of(error)
        worker = path.adapter.setups
        if not await finished(
            path.building, lambda: self._given_up_at or (may_pass_over and worker.is_stuck()), BUILD_SECONDS
        ):
            return _STUCK
        if path.failure:
            return {"reason": path.failure.reason, "detail": path.failure.detail}
        return _report_of(failure) if (failure := path.building.exception()) else None

    async def _confirm(self) -> Report | None:
        """Before the peer is waited for: connectors must not hold every slot while their acceptors wait.

        An empty report means that the daemon has gone on to the next offer by itself.
        """
        path = cast(RdmaPath, self.path)
        try:
            await self._ask("Confirm", _real_caps(path))
        except Conflict:
            return {"reason": Reason.PORT_DOWN, "detail": "the offer was withdrawn"}
        return None if self._is_confirmed(path) else {}

    def _is_confirmed(self, path: RdmaPath) -> bool:
        """If so, the path takes the grant as it now stands."""
        if self.grant.state != "active" or self.grant.transport != "rdma":
            return False
        path.grant = self.grant
        return True

    async def _discard(self) -> None:
        """A QP that was never connected touches no block, so a stuck device is not waited for."""
        if path := self.path:
            path.fail(Refusal(Reason.DEVICE_ERROR, "the offer was not taken"))
            await path.destroyed(patiently=True)
            self.path = None

    def report(self, outcome: ReportPath) -> None:
        async def tell(report: Report) -> None:
            with contextlib.suppress(NoDaemon, Problem):
                await self.session.calls.call("ReportPath", report)

        if self.path:
            port = {"device_id": self.path.grant.device_id, "port": self.path.port}
            self._reporting = spawn(tell({"peer": self._peer, **port, **outcome._asdict()}))

    async def release(self, why: Refusal, *, keep_blocks: bool) -> None:
        if path := self.path:
            path.fail(why)
            await path.destroyed()
            self.path = None
        if not self._given_up_at:
            await self._leave_rdma(why, keep_blocks=keep_blocks)

    async def _leave_rdma(self, why: Refusal, *, keep_blocks: bool | None) -> None:
        """With `keep_blocks` None, an offer keeps them if it did before."""
        if self.grant.transport == "tcp" or not self._id:
            return
        report = {"reason": why.reason, "detail": why.detail[:MAX_DETAIL_CHARACTERS], "keep_blocks": keep_blocks}
        try:
            await self._ask("Refuse", report | {"final": True}, in_setup=False)
        except (NoDaemon, Problem):
            self._settle(why)

    def give_up(self) -> None:
        """The connection has ended. A call to the daemon is never cut short, since its answer may be a grant."""
        self._given_up_at = self._given_up_at or time.monotonic()
        if self._queueing and not self._queueing.expired():
            self._queueing.reschedule(0)
        if self.path:
            self.path.fail(_ENDED)

    async def close(self) -> None:
        self.give_up()
        try:
            await self._give_back()
        except asyncio.CancelledError:
            await self._give_back()  # The loop is ending, and will not cancel this task again.
            raise

    async def _give_back(self) -> None:
        if self.path and not await self.path.destroyed():
            return  # Its blocks stay taken until the client ends.
        self.path = None
        if self._id:
            await finished(self.session.bookkeeping.release(Booked("Close", self._id)), self.session.calls.is_silent)
