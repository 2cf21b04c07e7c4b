"""Drives one core on an event loop.

Whatever happens is told to the core, and `step` then does all that follows from it. Tasks that it wakes run only after
it has returned.
"""

import asyncio
import random
import socket
from collections.abc import Callable

from rdmad.client.aio.burst import Burst
from rdmad.client.aio.errands import Errands
from rdmad.client.aio.log import warn_once
from rdmad.client.aio.options import Options
from rdmad.client.aio.tcp import Tcp
from rdmad.client.core import handshake
from rdmad.client.core.actions import Action, Connect, Notice, Obtain, Release, ReportPath, SetTimer, Timer
from rdmad.client.core.core import RDMA, Core
from rdmad.client.core.segments import Layout
from rdmad.client.core.stream import OPEN
from rdmad.client.core.wire import Record, Violation
from rdmad.client.rdma.path import RdmaPath
from rdmad.client.waiting import Signal, Waiters, is_being_cancelled, spawn
from rdmad.protocol.errors import ConnectionLost, Refused
from rdmad.protocol.reasons import Refusal
from rdmad.runtime import forks

# For a device and a daemon that keep answering, but have a great deal to do.
RELEASE_SECONDS = 60

GIVEN_UP = "the connection was given up, as when its event loop shuts down"
_JITTER = random.SystemRandom()


class Driver(forks.OfOneProcess):
    path: RdmaPath  # The last that was connected, which may have failed since.

    def __init__(
        self,
        sock: socket.socket,
        peer: tuple[str, int],
        options: Options,
        *,
        is_connector: bool,
        spent_seconds: float = 0,
    ) -> None:
        super().__init__()
        forks.guard_running_loop()
        self.peer = peer
        self._fallback = options.request.fallback
        terms = handshake.Terms(
            is_connector, self._fallback, options.timeout_seconds, options.max_message_bytes, options.waits_for_rdma
        )
        self.core = Core(terms, _JITTER)
        self.stream = self.core.stream
        self.errands = Errands(self.core, options, peer[0], self.step)
        self.tcp = Tcp(sock, lambda: self._start(spent_seconds), self._on_bytes, self.step, self._on_socket_lost)
        self._peer_timeout_seconds = options.peer_timeout_seconds
        self.grant = self.errands.grant_off_rdma()
        self.active_path: RdmaPath | None = None  # While it carries the stream.
        self.failed_path: RdmaPath | None = None  # The last that was given up after it had been connected.
        self.refused: Refused | None = None
        self.has_told_of_loss = False
        self.changed = Signal()
        self.readers = Waiters()
        self.burst = Burst(self.step)
        self.on_record: dict[int, Callable[[bytes], None]] = {}
        self.on_path_change: list[Callable[[], None]] = []  # Called at the end too.
        self.on_outcome: Callable[[], None] = lambda: None  # Called once: when it is established, or else has ended.
        self._timers: dict[Timer, asyncio.TimerHandle] = {}
        self._errand: Obtain | Release | None = None
        self._is_stepping = self._must_step_again = self._is_released = False
        # A task that is cancelled before its first step runs none of its own cleaning up.
        spawn(self._live()).add_done_callback(self._after_life)

    @property
    def is_established(self) -> bool:
        return self.core.handshake.state is handshake.State.ESTABLISHED

    # Its life

    async def _live(self) -> None:
        try:
            await self.tcp.open(self._peer_timeout_seconds)
            while await self.changed.until(lambda: self._errand or self.stream.is_over) and not self.stream.is_over:
                errand, self._errand = self._errand, None
                if errand:
                    await self.errands.run(errand)
                    if isinstance(errand, Release) and not self.stream.is_over:
                        self._show_grant()
                    self.step()
        except OSError as error:
            self.lose(f"the socket failed: {error}")
        finally:
            self.require_own()
            self.lose(GIVEN_UP)
            try:
                await self.errands.close()
            finally:
                self._release()
                await self.tcp.close(lingers=not self.stream.error and not is_being_cancelled())

    def _after_life(self, task: object) -> None:
        self.lose(GIVEN_UP)
        self._release()
        self.tcp.socket.close()

    def _release(self) -> None:
        self._is_released = True
        self.changed.notify()

    async def released(self, seconds: float = RELEASE_SECONDS) -> None:
        """Waits until the QP is destroyed and the grant given back. If held up, that goes on in the background."""
        keeper = self.errands.keeper
        await self.changed.patiently(lambda: self._is_released, lambda: keeper and keeper.is_held_up(), seconds)

    # What goes into the core

    def _start(self, spent_seconds: float) -> None:
        if not self.stream.is_over:
            self.core.start(spent_seconds)
        self.step()

    def _on_bytes(self, data: bytes) -> None:
        self.core.on_bytes(data)
        self.step()

    def _on_socket_lost(self, why: str) -> None:
        if self.core.segments and not self.is_inherited:
            self.path.drain()  # What the peer sent before it died is still ours.
        self.lose(why)

    def _on_connected(self, layout: Layout) -> None:
        self.core.on_connected(layout)
        self.step()

    def _on_completions(self, receive_lengths: list[int]) -> None:
        if used := self.core.on_completions(receive_lengths):
            self.path.post_receives(*used)
        if self.core.is_idle_on_rdma():
            self.readers.wake(len(self.stream.messages))
            self.changed.notify()
        else:
            self.step()

    def _on_timer(self, timer: Timer) -> None:
        del self._timers[timer]
        self.core.on_timer(timer)
        self.step()

    def send(self, message: bytes) -> None:
        """The short way of `step`, for a stream that can send."""
        core = self.core
        if sends := core.send(message):
            self.path.post_sends(sends)
        elif core.carrier is RDMA:
            while sends := core.take_sends():
                self.path.post_sends(sends)
        # Only on TCP is each write a system call. An adapter takes a post without one.
        elif not self.burst.holds(self.stream.outbox.end - self.stream.outbox.cursor):
            self._write()

    def put(self, kind: Record, body: bytes) -> None:
        self.core.put(kind, body)
        self.step()

    def close(self) -> None:
        self.core.close()
        self.step()

    def lose(self, why: str) -> None:
        self.core.lose(why)
        self.step()

    # What comes out of it

    def step(self) -> None:
        if self._is_stepping or self.generation != forks.generation:
            self._must_step_again = True
            return
        core, stream = self.core, self.stream
        self._is_stepping = True
        try:
            while True:
                self._must_step_again = False
                while core.actions:
                    self._perform(core.actions.popleft())
                if stream.records:
                    self._hand_over_records()
                while sends := core.take_sends():
                    self.path.post_sends(sends)
                self._write()
                if not self._must_step_again:
                    break
        finally:
            self._is_stepping = False
        if stream.messages:
            self.readers.wake(len(stream.messages))
        if stream.state is not OPEN and (stream.peer_closed or stream.is_over):
            self.readers.wake_all()
        self.changed.notify()

    def _write(self) -> None:
        tcp = self.tcp
        while chunks := self.core.take_bytes(tcp.has_room):
            tcp.write(chunks)
            if not tcp.has_room and tcp.is_flooded():
                self.lose("the peer has stopped reading its socket")

    def _hand_over_records(self) -> None:
        records = self.stream.records
        try:
            while records:
                kind, body = records.popleft()
                self.on_record[kind](body)
        except Violation as violation:
            records.clear()
            self.core.on_violation(violation)
            self._must_step_again = True

    def _perform(self, action: Action) -> None:
        match action:
            case SetTimer(timer, seconds):
                if running := self._timers.pop(timer, None):
                    running.cancel()
                if seconds is not None:
                    self._timers[timer] = asyncio.get_running_loop().call_later(seconds, self._on_timer, timer)
            case Obtain():
                self._errand = action
            case Connect(peer) if path := self.errands.path:
                self.path = path
                path.connect(peer, self._on_connected, self._on_completions)
            case ReportPath():
                self.errands.report(action)
            case Release(why):
                self._errand = action
                self._give_up_path(why)
            case Notice.PATH_CHANGED:
                self.active_path = self.path if self.core.carrier is RDMA else None
                self._show_grant()
                self._tell_of_path()
            case Notice.ESTABLISHED:
                self._show_grant()
                self.on_outcome()
            case Notice.REFUSED:
                grant = self.errands.grant_off_rdma()
                why_not = "the peer has fallback off" if self._fallback else "fallback is off"
                self.refused = Refused(
                    f"no RDMA, and {why_not}. {grant.detail}", reason=grant.reason, attempts=grant.attempts
                )
            case Notice.ENDED:
                self._end()

    def _give_up_path(self, why: Refusal) -> None:
        if path := self.errands.path:
            path.fail(why)
            self.failed_path = path if path.was_connected else self.failed_path

    def _tell_of_path(self) -> None:
        for listener in self.on_path_change:
            listener()

    def _show_grant(self) -> None:
        if path := self.errands.path if self.stream.is_over or self.core.carrier is RDMA else None:
            self.grant = path.grant
        elif not self.core.handshake.may_use_tcp:
            interrupted = {"state": "interrupted", "transport": "rdma", "reason": None}
            self.grant = self.errands.grant_off_rdma().model_copy(update=interrupted)
        else:
            self.grant = grant = self.errands.grant_off_rdma()
            is_as_asked = self.core.handshake.is_early_by_choice and not self.core.negotiation.why
            if self.is_established and self.stream.state is OPEN and not is_as_asked:
                warn_once("fallback", grant.reason, f"a connection to {self.peer[0]} is not on RDMA. {grant.detail}")

    def _end(self) -> None:
        while self._timers:
            self._timers.popitem()[1].cancel()
        self._write()
        self.tcp.abort() if self.stream.error else self.tcp.finish()
        self.errands.give_up()
        self.active_path = None
        self._tell_of_path()
        if not self.is_established:
            self.on_outcome()

    # What a program is told

    def lost(self, why: str) -> ConnectionLost:
        self.has_told_of_loss |= self.stream.error is not None
        return ConnectionLost(why)

    def require_open(self) -> None:
        self.require_own()
        if (stream := self.stream).state is not OPEN:
            raise self.lost(stream.error or self.closed_words())

    def closed_words(self) -> str:
        return "the peer has closed the connection" if self.stream.peer_closed else "the connection is closed"
