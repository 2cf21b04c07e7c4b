"""The slow things that a core asks for, one after the other: getting a QP, and giving it back."""

from collections.abc import Callable
from typing import cast

from rdmad.client.aio.options import Options
from rdmad.client.core.actions import Obtain, PortOffer, Release, ReportPath
from rdmad.client.core.core import Core
from rdmad.client.core.negotiation import State
from rdmad.client.grants.keeper import GrantKeeper, without_rdma
from rdmad.client.grants.session import Session
from rdmad.client.rdma.path import RdmaPath
from rdmad.protocol.connections import Grant
from rdmad.protocol.fabrics import ETHERNET
from rdmad.protocol.reasons import Reason, Refusal

_NO_GRANT = Grant(id="", holder="", state="offered", transport="tcp")
_PEER_IS_SLOW = Refusal(Reason.BUSY, "the setup is still waiting for the peer")
_FAILED_BEFORE = Refusal(Reason.PATH_FAILED, "the port could not reach this peer a short while ago, and is tried again")
_NOT_WAITED_FOR = Refusal(Reason.BUSY, "RDMA is being set up, and the connecting program chose not to wait")
_AT_REST = (State.IDLE, State.BACKING_OFF, State.UP)


class Errands:
    def __init__(self, core: Core, options: Options, peer_host: str, step: Callable[[], None]) -> None:
        """`step` is called after each thing that the core is told."""
        self.keeper: GrantKeeper | None = None  # From the first errand on, so a stranger costs the daemon nothing.
        self._core, self._options, self._peer_host, self._step = core, options, peer_host, step

    @property
    def session(self) -> Session:
        """Only once there has been a QP."""
        return cast(GrantKeeper, self.keeper).session

    @property
    def path(self) -> RdmaPath | None:
        return self.keeper.path if self.keeper else None

    @property
    def is_at_rest(self) -> bool:
        return self._core.negotiation.state in _AT_REST

    def grant_off_rdma(self) -> Grant:
        """The daemon's, if it knows yet that the connection is not on RDMA."""
        negotiation, grant = self._core.negotiation, self.keeper.grant if self.keeper else _NO_GRANT
        if (grant.state, grant.transport) == ("active", "tcp"):
            return grant
        why = negotiation.why or self._why_not_yet()
        words = "Left RDMA" if negotiation.was_on_rdma else "On TCP"
        return without_rdma(grant, why.reason, f"{words} ({why.reason}): {why.detail}.")

    def _why_not_yet(self) -> Refusal:
        negotiation = self._core.negotiation
        if negotiation.epoch <= 1 and not negotiation.was_on_rdma:
            if negotiation.is_doubtful:
                return _FAILED_BEFORE
            if self._core.handshake.is_early_by_choice:
                return _NOT_WAITED_FOR
        return self.keeper.why_slow() if self.keeper else _PEER_IS_SLOW

    def on_chance(self) -> None:
        self._core.on_chance()
        self._step()

    def _on_failure(self, why: Refusal) -> None:
        self._core.on_qp_failed(why)
        self._step()

    async def run(self, errand: Obtain | Release) -> None:
        if not self.keeper:
            self.keeper = GrantKeeper(Session.current(self._options.daemon_sockets), self._options.request, _NO_GRANT)
            self.keeper.session.enter(self)
        if isinstance(errand, Obtain):
            await self._obtain(self.keeper, errand)
        else:
            await self.keeper.release(errand.why, keep_blocks=errand.keeps_blocks)
            self._core.on_released(self.keeper.grant.reason)

    async def _obtain(self, keeper: GrantKeeper, wanted: Obtain) -> None:
        def on_offer(offer: Grant) -> bool:
            routed = offer.fabric == ETHERNET
            self._core.on_port(PortOffer(offer.gid or "::", routed, offer.fabric, offer.has_failed_peer))
            self._step()
            return wanted.wants_qp

        await keeper.obtain(wanted.peer_gid or self._peer_host, wanted, on_offer)
        if path := keeper.path:
            path.on_failure = self._on_failure
            self._core.on_obtained(path.endpoint(), path.failure)
        else:
            self._core.on_obtained(None, keeper.why_no_qp())

    def report(self, outcome: ReportPath) -> None:
        if self.keeper:
            self.keeper.report(outcome)

    def give_up(self) -> None:
        if self.keeper:
            self.keeper.give_up()

    async def close(self) -> None:
        if self.keeper:
            try:
                await self.keeper.close()
            finally:
                self.keeper.session.leave(self)
