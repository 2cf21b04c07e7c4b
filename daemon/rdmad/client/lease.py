"""One connection's grant: asks the daemon for it, turns it into a link, and reports what became of that."""

import asyncio
import errno
from collections.abc import Callable, Mapping
from typing import Any

from rdmad.client.daemon_line import ANSWER_SECONDS, NoDaemon
from rdmad.client.link import Link
from rdmad.client.queues import Queues, SetupFailed
from rdmad.client.session import Session
from rdmad.policy.ladder import classify
from rdmad.protocol.base import errno_name
from rdmad.protocol.connections import Attempt, Grant, Request
from rdmad.protocol.errors import Conflict, NotFound, Problem, Refused
from rdmad.protocol.reasons import Reason, Refusal

# More than the longest ladder on each of many devices. It guards only against a daemon gone wrong.
MAX_OFFERS = 1024

_NO_QP = dict.fromkeys(
    ("device", "device_id", "port", "lid", "gid", "gid_index", "mtu", "send_wr", "recv_wr", "inline")
) | {"simulated": False}


class Lease:
    def __init__(self, session: Session, request: Request, timeout_seconds: float) -> None:
        self.session = session
        self.grant = Grant(id="", holder="", state="offered", transport="tcp")
        self._request = request
        self._id: str | None = None
        # A third, so that there is still time to settle on TCP if the daemons of both sides hang.
        self._slot_seconds = timeout_seconds / 3
        self._call_seconds = min(ANSWER_SECONDS, timeout_seconds / 3)

    def without_rdma(self, reason: str, detail: str, attempts: list[Attempt] | None = None) -> Grant:
        """The grant as the daemon would show it, for when it cannot be asked."""
        changes: dict[str, Any] = {"state": "active", "transport": "tcp", "reason": reason, "detail": detail}
        return self.grant.model_copy(update=_NO_QP | changes | ({} if attempts is None else {"attempts": attempts}))

    def _settle(self, why: Refusal) -> None:
        self.grant = self.without_rdma(why.reason, f"On TCP ({why.reason}): {why.detail}.")

    async def _ask(self, method: str, parameters: Mapping[str, object], *, in_setup: bool = True) -> None:
        call = self.session.lines.setup_call if in_setup else self.session.lines.call
        try:
            reply = await call(method, {"id": self._id, **parameters}, self._call_seconds)
        except Refused as refused:
            self.grant = self.without_rdma(refused.reason or Reason.NO_DEVICE, refused.detail, refused.attempts)
        else:
            self.grant = Grant.model_validate(reply["connection"])
            self._id = self.grant.id
            self.session.holdings.booked.add(("Close", self._id))

    async def _open_or_retry(self, peer: str, avoid: list[str]) -> None:
        if self._id:
            try:
                await self._ask("Retry", {"peer": peer, "avoid": avoid})
            except NotFound:
                self.session.holdings.booked.discard(("Close", self._id))
                self._id = None  # The daemon has lost its books.
            else:
                return
        await self._ask("Open", self._request.model_dump(exclude_unset=True) | {"peer": peer, "will_confirm": True})

    async def obtain(self, peer: str, avoid: list[str], on_offer: Callable[[Grant], bool]) -> Link | None:
        """Walks the ladder to a confirmed QP. `on_offer` sees the first offer, and may turn it down."""
        session = self.session
        try:
            async with asyncio.timeout(self._slot_seconds):
                await session.tried_to_subscribe.wait()
                await session.lines.setup_slots.acquire()
        except TimeoutError:
            why = Refusal(Reason.BUSY, "this process has too many setups in flight")
            if not session.tried_to_subscribe.is_set():
                why = Refusal(Reason.NO_DAEMON, f"rdmad gave no answer within {self._slot_seconds:.3g} s")
                session.lines.note_hang(why.detail)
            self._settle(why)
            return None
        try:
            await self._open_or_retry(str(self._request.peer or peer), avoid)
            if self.grant.state == "offered" and not on_offer(self.grant):
                return None
            for _ in range(MAX_OFFERS):
                if self.grant.state != "offered":
                    break
                if link := await self._take_offer():
                    return link
        except NoDaemon as error:
            out_of_files = error.errno in (errno.EMFILE, errno.ENFILE)
            self._settle(classify(errno.EMFILE, "connect") if out_of_files else Refusal(Reason.NO_DAEMON, str(error)))
        except Problem as problem:
            why = Refusal(Reason.BUSY, f"rdmad said: {problem}")
            await self.leave_rdma(why, keep_blocks=None)  # Else the offer holds its setup slot until it lapses.
            self._settle(why)
        finally:
            session.lines.setup_slots.release()
        return None

    async def _take_offer(self) -> Link | None:
        offer = self.grant
        try:
            link = await self._new_link(offer)
        except NotFound:
            await self._ask("Refuse", {"reason": Reason.NO_DEVICE, "detail": "the device was removed"})
            return None
        except OSError as error:
            await self._ask("Refuse", {"errno": errno_name(error.errno or errno.EIO), "stage": "map"})
            return None
        report: dict[str, object]
        try:
            await link.station.adapter.run(link.queues.build)
            real = link.queues.qp.caps
            # Confirmed before the peer is waited for: connectors must not hold every slot while their acceptors wait.
            await self._ask("Confirm", {"send_wr": real.send_wr, "recv_wr": real.recv_wr, "inline": real.inline})
            if self.grant.state == "active" and self.grant.transport == "rdma":
                link.grant = self.grant
                return link
            report = {}
        except SetupFailed as failure:
            report = {"errno": errno_name(failure.errno), "stage": failure.stage}
            if failure.errno == errno.E2BIG:
                report = {"reason": Reason.DEVICE_LIMIT, "detail": "one CQ cannot serve queues this deep"}
        except Conflict:
            report = {"reason": Reason.PORT_DOWN, "detail": "the offer was withdrawn"}
        except BaseException:
            await self._discard(link)
            raise
        await self._discard(link)
        if report:
            await self._ask("Refuse", report)
        return None

    async def _new_link(self, offer: Grant) -> Link:
        session = self.session
        slabs = {extent.slab: await session.slab(extent.slab, self._call_seconds) for extent in offer.extents}
        station = await session.station(offer.device_id or "", self._call_seconds)
        return Link(station, offer, Queues(station, offer, self._request, slabs))

    @staticmethod
    async def _discard(link: Link) -> None:
        link.fail(Refusal(Reason.DEVICE_ERROR, "the offer was not taken"))
        await link.destroyed.wait()

    async def leave_rdma(self, why: Refusal, *, keep_blocks: bool | None) -> None:
        """The QP must be destroyed by now. With `keep_blocks` None, an offer keeps them if it did before."""
        if self.grant.transport == "tcp" or not self._id:
            return
        report = {"reason": why.reason, "detail": why.detail[:400], "final": True, "keep_blocks": keep_blocks}
        try:
            await self._ask("Refuse", report, in_setup=False)
        except (NoDaemon, Problem):
            self._settle(why)

    async def close(self) -> None:
        if self._id:
            await self.session.release("Close", self._id, self._call_seconds)
