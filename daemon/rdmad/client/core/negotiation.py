"""Finds a connection a QP that works: at the handshake, after a failure, and again when RDMA may be back.

The connector leads. Each try is an epoch, with a QP of its own at both ends. Word from the peer, the daemon and the
device can come in any order, so an event stays noted until the next epoch starts. A state is left by the first event in
its row of the table that has been noted.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable
from enum import StrEnum, auto

from rdmad.client.core import wire
from rdmad.client.core.actions import Act, Connect, Obtain, PortOffer, Release, ReportPath, Say, SetTimer, Timer
from rdmad.client.core.lessons import Lessons
from rdmad.client.core.proof import Progress, why_apart
from rdmad.protocol.reasons import Reason, Refusal
from rdmad.protocol.text import printable

# For the peer's QP, and for connecting ours. Meanwhile the connection is on TCP, or has a deadline of its own.
EPOCH_SECONDS = 120
MAX_DETAIL_CHARACTERS = 300

# The daemon announces the end of these, so a timer would add nothing.
ANNOUNCED_REASONS = frozenset({Reason.PORT_DOWN, Reason.NO_DEVICE, Reason.NO_DAEMON, Reason.DEVICE_RESTING})
_PASSED_ON_REASONS = ANNOUNCED_REASONS | {Reason.BUSY, Reason.OTHER_FABRIC, Reason.PEER_DECLINED}
_CLOSING = Refusal(Reason.PEER_DECLINED, "the connection was closed before RDMA was up")


class State(StrEnum):
    IDLE = auto()
    BACKING_OFF = auto()  # The connector will try again, though nothing is known to have changed.
    PAUSING = auto()  # Something has changed, and every connection on the host has just heard so.
    OBTAINING = auto()
    AWAITING_PEER = auto()
    CONNECTING = auto()
    PROVING = auto()
    UP = auto()
    RELEASING = auto()


class Event(StrEnum):
    PROPOSED = auto()
    NEXT_PAIR = auto()  # Of ports.
    CHANCE = auto()
    RETRY = auto()
    TIME_UP = auto()
    OBTAINED = auto()
    NOTHING_TO_TRADE = auto()  # There is no QP, and no need to hear of the peer's.
    PEER_OFFERED = auto()
    PEER_DECLINED = auto()
    CONNECTED = auto()
    PROVEN = auto()
    NO_QP = auto()  # There never was one, or it has failed.
    RELEASED = auto()


TRANSITIONS: dict[State, dict[Event, State]] = {
    State.IDLE: {
        Event.PROPOSED: State.OBTAINING,
        Event.NEXT_PAIR: State.OBTAINING,
        Event.CHANCE: State.PAUSING,
        Event.RETRY: State.BACKING_OFF,
    },
    State.BACKING_OFF: {Event.CHANCE: State.PAUSING, Event.TIME_UP: State.OBTAINING},
    State.PAUSING: {Event.TIME_UP: State.OBTAINING},
    State.OBTAINING: {Event.NOTHING_TO_TRADE: State.RELEASING, Event.OBTAINED: State.AWAITING_PEER},
    State.AWAITING_PEER: {
        Event.PEER_DECLINED: State.RELEASING,
        Event.PEER_OFFERED: State.CONNECTING,
        Event.TIME_UP: State.RELEASING,
    },
    State.CONNECTING: {Event.NO_QP: State.RELEASING, Event.CONNECTED: State.PROVING, Event.TIME_UP: State.RELEASING},
    State.PROVING: {Event.NO_QP: State.RELEASING, Event.PROVEN: State.UP, Event.TIME_UP: State.RELEASING},
    State.UP: {Event.NO_QP: State.RELEASING},
    State.RELEASING: {Event.RELEASED: State.IDLE},
}

_TOO_SLOW = {
    State.AWAITING_PEER: Refusal(Reason.BUSY, f"the peer made no QP within {EPOCH_SECONDS} s"),
    State.CONNECTING: Refusal(Reason.BUSY, "the device did not connect the QP in time"),
    State.PROVING: Refusal(Reason.PATH_FAILED, "a round trip over RDMA did not end in time"),
}
_BETWEEN_EPOCHS = frozenset({State.IDLE, State.BACKING_OFF, State.PAUSING})


class Negotiation(ABC):
    """What the two ends have in common. The `on_` methods only take note, and `advance` then acts."""

    def __init__(self, say: Say, act: Act) -> None:
        self.state = State.IDLE
        self.epoch = 0
        self.was_on_rdma = False
        self.had_qp = False
        self.is_closing = False  # The peer may be done, and have destroyed its QP. So a failed proof means nothing.
        self.is_doubtful = False  # The first port on offer has failed an earlier connection to this peer.
        self.mtu = 0  # Of this epoch, once the ends' offers have met.
        self.why: Refusal | None = None  # Why this epoch has no working QP.
        self.theirs: wire.Endpoint | None = None
        self._say, self._act = say, act
        self._noted: set[Event] = set()
        self._ours: wire.Endpoint | None = None
        self._has_offered = False
        self._peer_reason: str | None = None
        self._reason: str | None = None  # That of the grant, once the epoch is over.
        self._progress: Callable[[], Progress] | None = None  # Of this epoch's proof.
        self._proof_was_partial = False  # In this epoch.
        self._lessons = Lessons()
        # Only the latest message of each kind is kept, so a peer cannot make anything pile up.
        self._offer: wire.Offer | None = None
        self._down: wire.Down | None = None

    @property
    def has_outcome(self) -> bool:
        """An epoch has got to RDMA or ended, and no other is under way."""
        return self.state is State.UP or (self.epoch > 0 and self.state in _BETWEEN_EPOCHS)

    def advance(self) -> None:
        while not self._noted.isdisjoint(row := TRANSITIONS[self.state]):
            self.state = row[next(filter(self._noted.__contains__, row))]
            self._noted.discard(Event.TIME_UP)
            self._enter()

    def _enter(self) -> None:
        match self.state:
            case State.OBTAINING:
                self._noted.clear()
                self.why = self._ours = self.theirs = self._peer_reason = self._progress = None
                self._has_offered = self._proof_was_partial = False
                self._act(self._open_epoch())
                self._hear_peer()
            case State.AWAITING_PEER:
                self._set_timer(EPOCH_SECONDS)
            case State.CONNECTING if self._ours and self.theirs and not self.why:
                self._connect(self._ours, self.theirs)
            case State.UP:
                self.was_on_rdma = True
                self._set_timer(None)
                if report := self._lessons.on_proven(self._peer_port(), self.mtu):
                    self._act(report)
            case State.RELEASING:
                self._set_timer(None)
                self._release()

    def _set_timer(self, seconds: float | None) -> None:
        self._act(SetTimer(Timer.NEGOTIATION, seconds))

    def _connect(self, ours: wire.Endpoint, theirs: wire.Endpoint) -> None:
        if why := why_apart(ours, theirs):
            self.on_qp_failed(why)
            return
        self.mtu = min(ours.mtu, theirs.mtu)
        self._act(Connect(theirs if theirs.mtu == self.mtu else theirs.model_copy(update={"mtu": self.mtu})))

    def _peer_port(self) -> str | None:
        return self.theirs.gid if self.theirs else None

    def _learn_from_failure(self, ours: wire.Endpoint) -> int | None:
        """Gives the path's MTU, if the proof has shown it."""
        progress = self._progress() if self._progress else Progress([], 0, 0, 0)
        if Event.PROVEN in self._noted:
            self._lessons.on_failure_after_proof(ours.gid, self.mtu, progress)
            return None
        down = self._down if self._down and self._down.epoch == self.epoch else None
        mtu = self._lessons.on_failed_proof(ours.gid, progress, down)
        self._proof_was_partial = bool(mtu) or progress.is_partial()
        # What befalls a connection that has had RDMA is an outage, and says nothing of the cabling.
        if not (mtu or self.was_on_rdma or progress.acknowledged or progress.arrived):
            self._lessons.pair_has_failed = True
            self._act(ReportPath(self._peer_port(), False, None))
        return mtu

    @abstractmethod
    def _open_epoch(self) -> Obtain: ...

    def _say_offer(self) -> None:
        if not self._has_offered:
            self._has_offered = True
            endpoint, reason = (None, self.why.reason) if self.why else (self._ours, None)
            fabric = self._ours.fabric if self._ours else None
            self._say(wire.Offer(epoch=self.epoch, endpoint=endpoint, reason=reason, fabric=fabric))

    def _release(self) -> None:
        if self.is_closing and not self.was_on_rdma:
            self.why = _CLOSING
        if not self.why:
            self.why = Refusal(Reason.PEER_DECLINED, f"the peer has no RDMA ({self._peer_reason})")
            if self._peer_reason == Reason.PATH_FAILED:
                self.why = Refusal(Reason.PATH_FAILED, "the peer could not connect its QP")
        if self._ours:
            mtu = self._learn_from_failure(self._ours) if self.why.reason == Reason.PATH_FAILED else None
            if mtu:
                self.why = Refusal(Reason.PATH_FAILED, f"the path drops packets of more than {mtu} bytes")
            # Said before any data takes the socket, so that the peer has given up its QP by the time that data arrives.
            detail = self.why.detail[:MAX_DETAIL_CHARACTERS]
            self._say(wire.Down(epoch=self.epoch, reason=self.why.reason, detail=detail, mtu=mtu))
        self._act(Release(self.why, keeps_blocks=self.was_on_rdma))

    def on_control(self, message: wire.Control) -> None:
        if isinstance(message, wire.Offer):
            self._offer = message
        elif isinstance(message, wire.Down):
            self._down = message
            if message.mtu:
                self._lessons.unreported_mtu = message.mtu  # Even if this end has left that epoch.
        self._hear_peer()

    def _hear_peer(self) -> None:
        offer, down = self._offer, self._down
        if offer and offer.epoch == self.epoch and not self._noted & {Event.PEER_OFFERED, Event.PEER_DECLINED}:
            self.theirs, self._peer_reason = offer.endpoint, offer.reason
            self._noted.add(Event.PEER_OFFERED if offer.endpoint else Event.PEER_DECLINED)
        if down and down.epoch == self.epoch and (self.theirs or down.reason != Reason.PEER_DECLINED):
            reason = Reason(down.reason) if down.reason in _PASSED_ON_REASONS else Reason.PATH_FAILED
            self.on_qp_failed(Refusal(reason, f"at the peer, {printable(down.detail)}"))

    def on_port(self, port: PortOffer) -> None:
        self.is_doubtful |= port.has_failed and self.epoch == 1
        self._lessons.pair_has_failed |= port.has_failed

    def on_obtained(self, endpoint: wire.Endpoint | None, why_not: Refusal | None) -> None:
        self._ours = endpoint and self._lessons.applied_to(endpoint)
        self.had_qp |= endpoint is not None
        self._noted.add(Event.OBTAINED)
        if why_not:
            self.on_qp_failed(why_not)

    def on_connected(self, progress: Callable[[], Progress]) -> None:
        self._progress = progress
        self._noted.add(Event.CONNECTED)

    def on_probes_acknowledged(self, count: int) -> None:  # noqa: B027
        """In all, by the peer's adapter."""

    def on_proven(self) -> None:
        self._noted.add(Event.PROVEN)

    def on_qp_failed(self, why: Refusal) -> None:
        self.why = self.why or why
        self._noted.add(Event.NO_QP)

    def on_timer(self) -> None:
        self.why = self.why or _TOO_SLOW.get(self.state)
        self._noted.add(Event.TIME_UP)

    def on_released(self, reason: str | None) -> None:
        self._reason = reason
        self._noted.add(Event.RELEASED)

    def _may_have_luck_elsewhere(self) -> bool:
        """One port has failed, and nobody will announce the ports that are still up."""
        ours_failed = self.why and self.why.reason in ANNOUNCED_REASONS and self._ours and self._ours.has_other_ports
        return bool(ours_failed)

    @abstractmethod
    def on_chance(self) -> None:
        """Something has changed that may let this end have RDMA."""
