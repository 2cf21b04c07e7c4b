"""The start of a connection: the hellos, and the moment at which a program may have it.

That is when the first negotiation has its outcome. If that is slow, or the connector's program does not wait for it,
the connection starts on TCP meanwhile.
"""

from dataclasses import dataclass
from enum import StrEnum, auto

from rdmad.client.core import wire
from rdmad.client.core.actions import Act, Notice, Say, SetTimer, Timer
from rdmad.client.core.negotiation import Negotiation
from rdmad.client.core.stream import CREDIT_BYTES, Stream

HELLO_SECONDS = 10
# How much of the timeout RDMA may take, if the connection can start on TCP and if it cannot.
SHARE_BEFORE_TCP = 1 / 3
MAX_SECONDS_BEFORE_TCP = 20
SHARE_BEFORE_REFUSING = 0.8


class State(StrEnum):
    GREETING = auto()
    NEGOTIATING = auto()
    ESTABLISHED = auto()
    FAILED = auto()


class Event(StrEnum):
    HELLO = auto()
    SUCCEED = auto()
    FAIL = auto()


# An event that is not listed for a state changes nothing.
TRANSITIONS: dict[State, dict[Event, State]] = {
    State.GREETING: {Event.HELLO: State.NEGOTIATING, Event.FAIL: State.FAILED},
    State.NEGOTIATING: {Event.SUCCEED: State.ESTABLISHED, Event.FAIL: State.FAILED},
    State.ESTABLISHED: {},
    State.FAILED: {},
}


@dataclass(frozen=True)
class Terms:
    is_connector: bool
    fallback: bool
    timeout_seconds: float
    max_message_bytes: int
    waits_for_rdma: bool = True


class Handshake:
    def __init__(self, terms: Terms, stream: Stream, negotiation: Negotiation, say: Say, act: Act) -> None:
        self.state = State.GREETING
        self.may_use_tcp = False
        self._terms = terms
        self._stream = stream
        self._negotiation = negotiation
        self._say, self._act = say, act
        self._settled: wire.Settled | None = None
        self._waits_seconds: list[float] = []  # Until TCP, until refusing, and until the deadline.
        self._waits_over = 0

    @property
    def is_early_by_choice(self) -> bool:
        return self._settled.by_choice if self._settled else not self._terms.waits_for_rdma

    def _move(self, event: Event) -> None:
        self.state = TRANSITIONS[self.state].get(event, self.state)

    def start(self, spent_seconds: float) -> None:
        self._share_out(max(0, self._terms.timeout_seconds - spent_seconds))
        if self._terms.is_connector:
            self._say_hello()
        else:
            self._act(SetTimer(Timer.HELLO, min(HELLO_SECONDS, self._terms.timeout_seconds)))

    def _share_out(self, seconds: float) -> None:
        before_tcp, before_refusing = (
            min(seconds * SHARE_BEFORE_TCP, MAX_SECONDS_BEFORE_TCP),
            seconds * SHARE_BEFORE_REFUSING,
        )
        self._waits_seconds = [before_tcp, before_refusing - before_tcp, self._terms.timeout_seconds - before_refusing]
        self._act(SetTimer(Timer.HANDSHAKE, self._waits_seconds[self._waits_over]))

    def _say_hello(self) -> None:
        terms = self._terms
        self._say(
            wire.Hello(
                protocol="rdmad",
                versions=wire.VERSIONS,
                connector=terms.is_connector,
                max_message_bytes=terms.max_message_bytes,
                window_bytes=CREDIT_BYTES,
                fallback=terms.fallback,
                max_frame_data_bytes=wire.MAX_FRAME_DATA_BYTES,
                timeout_seconds=terms.timeout_seconds,
            )
        )

    def on_hello(self, hello: wire.Hello) -> None:
        terms = self._terms
        if not terms.is_connector:
            self._act(SetTimer(Timer.HELLO, None))
            self._say_hello()
        if hello.connector == terms.is_connector:
            raise wire.Violation("it does not speak rdmad's protocol")
        if set(hello.versions).isdisjoint(wire.VERSIONS):
            raise wire.Violation(
                f"it speaks versions {hello.versions[:8]} of the protocol, and we speak {wire.VERSIONS}; "
                "upgrade rdmad at the end that has the lower"
            )
        self._stream.agree(hello.max_message_bytes, hello.window_bytes)
        self.may_use_tcp = terms.fallback and hello.fallback
        if hello.timeout_seconds and hello.timeout_seconds < terms.timeout_seconds / 2 and not self._waits_over:
            self._share_out(hello.timeout_seconds)
        self._move(Event.HELLO)

    def on_settled(self, settled: wire.Settled) -> None:
        self._settled = settled

    def on_timer(self, timer: Timer) -> None:
        if timer is Timer.HELLO:
            self._stream.lose("the peer did not say hello in time")
            return
        self._waits_over += 1
        if self._waits_over < len(self._waits_seconds):
            self._act(SetTimer(Timer.HANDSHAKE, self._waits_seconds[self._waits_over]))
        else:
            self._stream.lose(f"the handshake did not end within {self._terms.timeout_seconds:g} s")

    def advance(self) -> None:
        if self.state is not State.NEGOTIATING:
            return
        negotiation, settled = self._negotiation, self._settled
        is_late = self._waits_over > (0 if self.may_use_tcp else 1)
        if self._terms.is_connector:
            is_not_worth_waiting = self.may_use_tcp and (negotiation.is_doubtful or not self._terms.waits_for_rdma)
            if negotiation.has_outcome or is_late or is_not_worth_waiting:
                self._say(wire.Settled(early=not negotiation.has_outcome, by_choice=self.is_early_by_choice))
                self._conclude()
        elif settled and (negotiation.has_outcome or is_late or settled.early):
            self._conclude()

    def _conclude(self) -> None:
        self._act(SetTimer(Timer.HANDSHAKE, None))
        if self.may_use_tcp or self._negotiation.was_on_rdma:
            self._move(Event.SUCCEED)
            self._act(Notice.ESTABLISHED)
        else:
            self._act(Notice.REFUSED)
            self._move(Event.FAIL)
            self._stream.lose("there is no RDMA, and fallback is off")

    def on_end(self) -> None:
        """A quick peer may have come and gone before this end was ready. What it sent must still be read."""
        got_through = self._stream.peer_closed or (self._settled and self._stream.received > 0)
        if self.state is State.NEGOTIATING and got_through and (self.may_use_tcp or self._negotiation.had_qp):
            self._move(Event.SUCCEED)
            self._act(Notice.ESTABLISHED)
        self._move(Event.FAIL)
