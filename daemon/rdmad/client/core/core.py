"""One end of a connection: joins the handshake, the negotiation, the stream and its two ways to the peer.

After each call that goes in, the driver performs `actions` in order, takes `stream.records`, and then drains
`take_sends` and `take_bytes`. A core calls nothing, so no program's code can run in the middle of its work.
"""

from collections import deque
from enum import StrEnum, auto
from random import Random

from rdmad.client.core import handshake, wire
from rdmad.client.core.acceptor import Acceptor
from rdmad.client.core.actions import Action, Notice, PortOffer, SetTimer, Timer
from rdmad.client.core.connector import Connector
from rdmad.client.core.frames import Frames
from rdmad.client.core.handshake import Handshake, Terms
from rdmad.client.core.negotiation import Negotiation, State
from rdmad.client.core.outbox import Chunk
from rdmad.client.core.proof import probe_sizes
from rdmad.client.core.segments import Layout, Segments, Sends
from rdmad.client.core.stream import OPEN, Stream
from rdmad.client.core.wire import Record, Violation
from rdmad.protocol.reasons import Refusal

# What no segment of ours has acknowledged by then gets a report of its own, so that an idle sender keeps nothing.
ACKNOWLEDGE_SECONDS = 0.25


class Carrier(StrEnum):
    """What carries the stream just now."""

    NONE = auto()
    TCP = auto()
    RDMA = auto()


TCP, RDMA = Carrier.TCP, Carrier.RDMA


class Core:
    def __init__(self, terms: Terms, jitter: Random) -> None:
        self.actions: deque[Action] = deque()
        self.stream = Stream(terms.max_message_bytes)
        self.carrier = Carrier.NONE
        self.segments: Segments | None = None  # While a QP is connected.
        self.failovers = 0
        self._terms = terms
        self._frames = Frames(self.stream, self._on_message, self._on_receives_posted)
        say, act = self._frames.say, self.actions.append
        # A program that does not wait for RDMA should not have its first messages wait for the work on it either.
        self.negotiation: Negotiation = (
            Connector(say, act, terms.timeout_seconds, jitter, pauses_first=not terms.waits_for_rdma)
            if terms.is_connector
            else Acceptor(say, act)
        )
        self.handshake = Handshake(terms, self.stream, self.negotiation, say, act)
        self._has_ended = False
        self._owes_report = False
        self._is_acknowledgement_timed = False

    # What goes in

    def start(self, spent_seconds: float = 0) -> None:
        """The socket is connected, which took this much of the timeout."""
        self.handshake.start(spent_seconds)
        self._advance()

    def on_bytes(self, data: bytes) -> None:
        try:
            if not self._has_ended:
                self._frames.receive(data)
        except Violation as violation:
            self.on_violation(violation)
        self._advance()

    def _on_message(self, message: wire.Hello | wire.Control) -> None:
        if isinstance(message, wire.Hello):
            self.handshake.on_hello(message)
        elif isinstance(message, wire.Settled):
            self.handshake.on_settled(message)
        else:
            self.negotiation.on_control(message)

    def _on_receives_posted(self, epoch: int, posted: int) -> None:
        if self.segments and epoch == self.negotiation.epoch:
            self.segments.on_receives_posted(posted)

    def on_completions(self, receive_lengths: list[int]) -> tuple[int, int] | None:
        """For sends alone too. Gives the first slot and the count of receives that must be posted again now."""
        if not (segments := self.segments):
            return None
        try:
            if receive_lengths:
                segments.unpack(receive_lengths)
        except Violation as violation:
            self.on_violation(violation)
        if self.carrier is not RDMA or self.stream.state is not OPEN or not self._is_acknowledgement_timed:
            self._advance()
        return segments.take_used_receives()

    def on_port(self, port: PortOffer) -> None:
        if not self._has_ended:
            self.negotiation.on_port(port)

    def on_obtained(self, endpoint: wire.Endpoint | None, why_not: Refusal | None) -> None:
        self.negotiation.on_obtained(endpoint, why_not)
        self._advance()

    def on_connected(self, layout: Layout) -> None:
        if self.negotiation.state is State.CONNECTING and (theirs := self.negotiation.theirs):
            sizes = probe_sizes(self.negotiation.mtu, layout.segment_bytes)
            self.segments = Segments(self.stream, layout, theirs.recv_wr, sizes)
            self.negotiation.on_connected(self.segments.progress)
            self._advance()

    def on_qp_failed(self, why: Refusal) -> None:
        self.negotiation.on_qp_failed(why)
        self._advance()

    def on_released(self, reason: str | None) -> None:
        self.negotiation.on_released(reason)
        self._advance()

    def on_chance(self) -> None:
        if not self._has_ended:
            self.negotiation.on_chance()
            self._advance()

    def on_timer(self, timer: Timer) -> None:
        match timer:
            case Timer.HELLO | Timer.HANDSHAKE:
                self.handshake.on_timer(timer)
            case Timer.NEGOTIATION:
                self.negotiation.on_timer()
            case Timer.NO_PATH:
                why = f": {self.negotiation.why.detail}" if self.negotiation.why else ""
                self.stream.lose(
                    f"RDMA did not come back within {self._terms.timeout_seconds:g} s, and fallback is off{why}"
                )
            case Timer.ACKNOWLEDGE:
                self._owes_report |= self.stream.received != self.stream.reported_received
                self._is_acknowledgement_timed = False
                return
        self._advance()

    def send(self, message: bytes) -> Sends | None:
        """Only if `stream.can_send`. If it gives sends to post, nothing else follows from it."""
        if self.carrier is RDMA and self.segments and (sends := self.segments.pack_whole(message)):
            return sends
        self.stream.send(message)
        return None

    def put(self, kind: Record, body: bytes) -> None:
        self.stream.put(kind, body)
        if self.stream.state is not OPEN:
            self._advance()

    def close(self) -> None:
        self.stream.close()
        self._advance()

    def lose(self, why: str) -> None:
        self.stream.lose(why)
        self._advance()

    def on_violation(self, violation: Violation) -> None:
        self.lose(f"the peer broke the protocol: {violation}")

    # What follows from it

    def _advance(self) -> None:
        stream, negotiation = self.stream, self.negotiation
        if not stream.is_over:
            negotiation.is_closing = stream.state is not OPEN and self.handshake.may_use_tcp
            if self.segments and self.segments.is_proven:
                negotiation.on_proven()
            elif self.segments:
                negotiation.on_probes_acknowledged(self.segments.progress().acknowledged)
            if self._terms.waits_for_rdma or self.handshake.state is not handshake.State.GREETING:
                negotiation.advance()
            self.handshake.advance()
        if stream.is_over:
            self._end()
            return
        if self.segments and negotiation.state is State.RELEASING:
            self.segments = None
            self._owes_report = True  # The latest may be lost with the QP, even if that carried only a probe.
        self._choose_carrier()
        if not self._is_acknowledgement_timed and stream.received != stream.reported_received:
            self._is_acknowledgement_timed = True
            self.actions.append(SetTimer(Timer.ACKNOWLEDGE, ACKNOWLEDGE_SECONDS))

    def _choose_carrier(self) -> None:
        is_established = self.handshake.state is handshake.State.ESTABLISHED
        if self.negotiation.state is State.UP:
            carrier = RDMA
        elif is_established and (self.handshake.may_use_tcp or self.stream.has_only_end_left):  # END is no data.
            carrier = TCP
        else:
            carrier = Carrier.NONE
        if carrier is self.carrier:
            return
        if not self.handshake.may_use_tcp and RDMA in (carrier, self.carrier):
            self.actions.append(SetTimer(Timer.NO_PATH, None if carrier is RDMA else self._terms.timeout_seconds))
        self.failovers += self.carrier is RDMA
        self.carrier = carrier
        self.stream.outbox.rewind()
        self.actions.append(Notice.PATH_CHANGED)

    def _end(self) -> None:
        if not self._has_ended:
            self._has_ended = True
            self.carrier, self.segments = Carrier.NONE, None
            self.handshake.on_end()
            self.actions.append(Notice.ENDED)

    # What comes out

    def is_idle_on_rdma(self) -> bool:
        """True only if nothing at all is to come out."""
        stream, segments = self.stream, self.segments
        if self.carrier is not RDMA or not segments or stream.outbox.cursor < stream.outbox.end:
            return False
        owes_report = self._owes_report or stream.owes_report or segments.owes_report
        return not (owes_report or self.actions or stream.records or self._frames.unsent) and stream.state is OPEN

    def take_sends(self) -> Sends | None:
        """The next sends to post on the QP."""
        if not (segments := self.segments):
            return None
        if segments.sent < segments.probes and (self._terms.is_connector or segments.taken):
            return segments.pack_probe()
        if self.carrier is not RDMA:
            return None
        outbox = self.stream.outbox
        if outbox.cursor < outbox.end:
            return segments.pack_data()
        return segments.pack_report() if self.stream.owes_report or segments.owes_report else None

    def take_bytes(self, has_room: bool) -> list[Chunk] | None:
        """The next writes to the socket. With no room in it, only what cannot wait.

        A report that found no credit on the QP goes here, where it needs none, so the ends never wait for each other.
        """
        frames, stream, segments = self._frames, self.stream, self.segments
        owes_report = self._owes_report or stream.owes_report or (segments and segments.owes_report)
        # Only the latest report matters, so a full socket gets one when it drains. The answer to END cannot wait.
        if owes_report and (has_room or stream.peer_closed):
            self._owes_report = False
            frames.report(*((self.negotiation.epoch, segments.take_report()) if segments else (0, 0)))
        if frames.unsent:
            return frames.take_unsent()
        if self.carrier is TCP and has_room and stream.outbox.cursor < stream.outbox.end:
            return frames.take_segment()
        return None
