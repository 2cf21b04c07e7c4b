"""The side that leads: it opens each epoch, tries other pairs of ports, and decides when to try again."""

import asyncio
import random

from rdmad.client import wire
from rdmad.client.negotiation import ANNOUNCED_REASONS, Negotiator
from rdmad.policy.backoff import full_jitter_seconds
from rdmad.protocol.connections import Grant
from rdmad.protocol.reasons import Reason

FIRST_RETRY_SECONDS = 0.05
LONGEST_RETRY_SECONDS = 30
# After these, only word of a change brings another try.
MAX_TIMED_RETRIES = 240
MAX_TIMED_RETRIES_IF_NEVER_UP = 6
# A link that fails sooner than this counts as a failed try, so that a flapping path is tried less and less often.
STABLE_SECONDS = 10
# Whether the connector, and the acceptor, pass over their first choice of port.
PAIRS = ((False, False), (True, False), (False, True), (True, True))
PASSING_REASONS = {Reason.BUSY, Reason.PATH_FAILED, Reason.OFFER_LAPSED}


class Connector(Negotiator):
    is_connector = True
    _has_chance = False

    def on_chance(self) -> None:
        self._has_chance = True
        self.changed.notify()

    def on_control(self, message: wire.Control) -> None:
        self._has_chance |= isinstance(message, wire.Nudge)
        super().on_control(message)

    async def _handshake(self) -> None:
        await self._try_pairs()
        self.tcp.say(wire.Settled())

    async def _try_pairs(self) -> None:
        loop = asyncio.get_running_loop()
        give_up_at = loop.time() + self.terms.timeout_seconds / 2
        can_vary = (True, True)
        for pair in PAIRS:
            if all(can or not wanted for can, wanted in zip(can_vary, pair, strict=True)):
                can_vary = await self._lead_epoch(*pair)
                if self.active_link or self._lease.grant.reason != Reason.PATH_FAILED or loop.time() > give_up_at:
                    return

    async def _lead_epoch(self, we_vary: bool, peer_varies: bool) -> tuple[bool, bool]:
        """Returns whether each side has other ports."""
        self._epoch += 1
        self._peer_reason = None
        proposed = False

        def propose(offer: Grant | None) -> bool:
            nonlocal proposed
            proposed = True
            gid, routed = (offer.gid, not offer.lid) if offer else (None, False)
            self.tcp.say(wire.Propose(epoch=self._epoch, gid=gid, routed=routed, try_another_port=peer_varies))
            return True

        link = await self._obtain(self.peer[0], we_vary, propose)
        # At the handshake the peer must hear even that we have nothing. Later that would only disturb it.
        if not proposed and not self.is_established:
            propose(None)
        theirs = None
        if proposed:
            self._say_offer(link)
            theirs = await self._peer_endpoint()
        if link and theirs:
            await link.connect(theirs, self.channel)
            link.probe()
            await self._prove(link)
        await self._tidy_up()
        return bool(link and link.grant.other_ports), bool(theirs and theirs.has_other_ports)

    def _timed_retries(self) -> int:
        own_reason = self._lease.grant.reason
        reason = self._peer_reason if own_reason == Reason.PEER_DECLINED else own_reason
        if reason in ANNOUNCED_REASONS:
            return 0
        if self._was_on_rdma:
            return MAX_TIMED_RETRIES
        return MAX_TIMED_RETRIES_IF_NEVER_UP if reason in PASSING_REASONS else 0

    async def _maintain(self) -> None:
        loop, jitter = asyncio.get_running_loop(), random.Random()
        failures = 0
        while True:
            if self.link:
                up_since = loop.time()
                await self._until(lambda: not self.active_link)
                await self._tidy_up()
                if loop.time() - up_since > STABLE_SECONDS:
                    failures = 0
            elif failures >= self._timed_retries():
                await self._until(lambda: self._has_chance)
            self._has_chance, had_chance = False, self._has_chance
            pause = full_jitter_seconds(failures, FIRST_RETRY_SECONDS, LONGEST_RETRY_SECONDS, jitter)
            if had_chance or await self._until(lambda: self._has_chance, pause):
                # Every connection on the host has just heard the same news.
                failures = 0
                await self._until(
                    lambda: False, full_jitter_seconds(0, FIRST_RETRY_SECONDS, LONGEST_RETRY_SECONDS, jitter)
                )
            self._has_chance = False
            failures += 1
            await self._try_pairs()
