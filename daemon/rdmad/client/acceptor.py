"""The side that follows: it answers each epoch that the connector opens."""

from rdmad.client import wire
from rdmad.client.negotiation import Negotiator
from rdmad.protocol.reasons import Reason, Refusal


class Acceptor(Negotiator):
    is_connector = False
    _proposal: wire.Propose | None = None
    _settled = False

    def on_chance(self) -> None:
        if not self.active_link:
            self.tcp.say(wire.Nudge())

    def on_control(self, message: wire.Control) -> None:
        if isinstance(message, wire.Propose):
            self._proposal = message
        self._settled |= isinstance(message, wire.Settled)
        super().on_control(message)

    def _new_proposal(self) -> wire.Propose | None:
        return self._proposal if self._proposal and self._proposal.epoch > self._epoch else None

    def _has_peer_got_through(self) -> bool:
        return self.channel.peer_closed or (self._settled and self.channel.received > 0)

    async def _handshake(self) -> None:
        while not (self._settled and self._epoch):
            await self._until(lambda: self._new_proposal() or (self._settled and self._epoch))
            await self._follow_epoch()

    async def _maintain(self) -> None:
        while True:
            await self._until(lambda: self._new_proposal() or (self.link and not self.active_link))
            await self._tidy_up()
            await self._follow_epoch()

    async def _follow_epoch(self) -> None:
        if not (proposal := self._new_proposal()):
            return
        if self.link:
            self.link.fail(Refusal(Reason.PATH_FAILED, "the peer has started anew"))
            await self._tidy_up()
        self._epoch = proposal.epoch
        if proposal.gid is None:
            await self._peer_endpoint()  # Heard first: our offer would hold one of the device's setup slots meanwhile.
        # A GPU host's rails may not reach each other, so the port that routes to the peer's GID comes first.
        peer = proposal.gid if proposal.gid and proposal.routed else self.peer[0]
        link = await self._obtain(peer, proposal.try_another_port, lambda offer: proposal.gid is not None)
        if not link:
            self._say_offer(None)
        theirs = None if proposal.gid is None else await self._peer_endpoint()
        if link and theirs:
            # Connected before we answer, so that the peer's probe finds the QP ready.
            await link.connect(theirs, self.channel)
        if link:
            self._say_offer(link if theirs else None)
        if link and theirs:
            await self._prove(link)
        await self._tidy_up()
