"""The end that leads: it opens each epoch, tries other pairs of ports, and decides when to try again."""

from random import Random

from rdmad.client.core import wire
from rdmad.client.core.actions import Act, Obtain, Say
from rdmad.client.core.negotiation import ANNOUNCED_REASONS, Event, Negotiation, State
from rdmad.policy.backoff import full_jitter_seconds
from rdmad.protocol.reasons import Reason, Refusal

PROOF_SECONDS = 5
FIRST_RETRY_SECONDS = 0.05
LONGEST_RETRY_SECONDS = 30
# After these, only word of a change brings another try.
MAX_TIMED_RETRIES = 240
MAX_TIMED_RETRIES_OF_UNPROVEN_PATH = 6
# A path that fails sooner than this counts as a failed try, so that a flapping one is tried less and less often.
STABLE_SECONDS = 10
# Whether the connector, and the acceptor, pass over their first choice of port.
PAIRS = ((False, False), (True, False), (False, True), (True, True))


class Connector(Negotiation):
    def __init__(self, say: Say, act: Act, timeout_seconds: float, jitter: Random) -> None:
        super().__init__(say, act)
        self._jitter = jitter
        self._proof_seconds = min(PROOF_SECONDS, timeout_seconds / len(PAIRS))
        self._untried_pairs = list(PAIRS)
        self._peer_varies = False
        self._has_proposed = False
        self._failures = 0
        self._noted.add(Event.NEXT_PAIR)

    def _enter(self) -> None:
        super()._enter()
        match self.state:
            case State.AWAITING_PEER:
                self._say_offer()
            case State.PROVING:
                self._set_timer(self._proof_seconds)
            case State.UP:
                self._untried_pairs.clear()
                self._noted.discard(Event.CHANCE)
                if self._failures:
                    self._set_timer(STABLE_SECONDS)
            case State.IDLE:
                self._plan_next_epoch()
            case State.BACKING_OFF | State.PAUSING:
                if self.state is State.PAUSING:
                    self._failures = 0
                pause = full_jitter_seconds(self._failures, FIRST_RETRY_SECONDS, LONGEST_RETRY_SECONDS, self._jitter)
                self._set_timer(pause)
                self._failures += 1
                self._untried_pairs, self._proof_seconds = list(PAIRS), PROOF_SECONDS

    def _open_epoch(self) -> Obtain:
        self.epoch += 1
        self._has_proposed = False
        we_vary, self._peer_varies = self._untried_pairs.pop(0)
        return Obtain(peer_gid=None, avoids_first_port=we_vary, wants_qp=True)

    def _plan_next_epoch(self) -> None:
        we_can, peer_can = (bool(end and end.has_other_ports) for end in (self._ours, self.theirs))
        self._untried_pairs = [(we, peer) for we, peer in self._untried_pairs if we <= we_can and peer <= peer_can]
        if self._reason == Reason.PATH_FAILED and self._untried_pairs:
            self._noted.add(Event.NEXT_PAIR)
        if self._may_have_luck_elsewhere():
            self._noted.add(Event.CHANCE)
        if Event.PROVEN in self._noted or self._failures < self._timed_retries():
            self._noted.add(Event.RETRY)

    def _timed_retries(self) -> int:
        reason = self._peer_reason if self._reason == Reason.PEER_DECLINED else self._reason
        if reason in ANNOUNCED_REASONS:
            return 0
        if self.was_on_rdma or reason in (Reason.BUSY, Reason.OFFER_LAPSED):
            return MAX_TIMED_RETRIES
        return MAX_TIMED_RETRIES_OF_UNPROVEN_PATH if reason == Reason.PATH_FAILED else 0

    def on_port(self, gid: str | None, *, routed: bool) -> None:
        """Proposed this early so that the two ends make their QPs at the same time."""
        if not self._has_proposed:
            self._has_proposed = True
            self._say(wire.Propose(epoch=self.epoch, gid=gid, routed=routed, try_another_port=self._peer_varies))

    def _say_offer(self) -> None:
        self.on_port(None, routed=False)
        super()._say_offer()

    def on_obtained(self, endpoint: wire.Endpoint | None, why_not: Refusal | None) -> None:
        super().on_obtained(endpoint, why_not)
        # At first the peer must hear even that we have nothing. Later that would only disturb it.
        if not self._has_proposed and self.epoch > 1:
            self._noted.add(Event.NOTHING_TO_TRADE)

    def on_timer(self) -> None:
        if self.state is State.UP:
            self._failures = 0
        else:
            super().on_timer()

    def on_control(self, message: wire.Control) -> None:
        if isinstance(message, wire.Nudge):
            self.on_chance()
        super().on_control(message)

    def on_chance(self) -> None:
        self._noted.add(Event.CHANCE)
