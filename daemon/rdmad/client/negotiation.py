"""Finds a connection its path: at the handshake, after a failure, and again when RDMA may be back.

The connector leads. Each try at RDMA is an epoch, with a QP of its own on both sides.
"""

import asyncio
import contextlib
import logging
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass

from rdmad.client import wire
from rdmad.client.channel import WINDOW_BYTES, Channel
from rdmad.client.lease import Lease
from rdmad.client.link import Link
from rdmad.client.session import Session
from rdmad.client.tcp import TcpPath
from rdmad.client.waiting import Signal, spawn, wait_despite_cancellation
from rdmad.protocol.connections import Grant, Request
from rdmad.protocol.errors import Refused
from rdmad.protocol.reasons import Reason, Refusal
from rdmad.protocol.text import printable

HELLO_SECONDS = 10
PROOF_SECONDS = 5
LINGER_SECONDS = 30

# The daemon announces the end of these, so a timer would add nothing.
ANNOUNCED_REASONS = {Reason.PORT_DOWN, Reason.NO_DEVICE, Reason.NO_DAEMON, Reason.DEVICE_RESTING}

_GIVEN_UP = "the connection was given up, as when its event loop shuts down"

log = logging.getLogger("rdmad")
_reasons_logged: set[str | None] = set()


@dataclass(frozen=True)
class Terms:
    request: Request
    timeout_seconds: float
    max_message_bytes: int
    daemon_sockets: tuple[str, ...]


class _Over(Exception):
    """The connection has ended, so there is nothing left to negotiate."""


def _port_of(link: Link) -> str:
    return f"{link.grant.device}/{link.port}"


class Negotiator(ABC):
    """What the two sides have in common. One task runs it, for as long as the connection lives."""

    is_connector: bool

    def __init__(self, terms: Terms) -> None:
        self.terms = terms
        self.changed = Signal()
        self.tcp = TcpPath(self)
        self.channel = Channel(self.tcp, terms.max_message_bytes, self._on_channel_change)
        self.link: Link | None = None  # This epoch's, until it is destroyed.
        self.is_started = False
        self.is_established = False
        self.is_released = False
        self.refused: Refused | None = None
        self.watchers: list[Callable[[], None]] = []  # Told when the path changes, and when the connection ends.
        self.on_start: Callable[[], None] = lambda: None
        self.on_outcome: Callable[[], None] = lambda: None  # Called once: when it is established, or else released.
        self._epoch = 0
        self._has_news = False
        self._hello: wire.Hello | None = None
        self._offer: wire.Offer | None = None
        self._down: wire.Down | None = None
        self._peer_reason: str | None = None
        self._first_port: str | None = None
        self._was_on_rdma = False
        self._rdma_deadline: asyncio.TimerHandle | None = None

    @property
    def active_link(self) -> Link | None:
        return self.link if self.link and self.channel.path is self.link else None

    @property
    def _may_use_tcp(self) -> bool:
        return self.terms.request.fallback and bool(self._hello and self._hello.fallback)

    @property
    def has_heard_hello(self) -> bool:
        return self._hello is not None

    async def released(self) -> None:
        """Waits until the QP is destroyed and the grant given back."""
        await self.changed.until(lambda: self.is_released)

    def on_connected(self) -> None:
        self.is_started = True
        host, port, *_ = self.tcp.transport.get_extra_info("peername") or ("0.0.0.0", 0)
        self.peer: tuple[str, int] = (host, port)
        # A task that is cancelled before its first step runs none of its own cleaning up.
        spawn(self._run()).add_done_callback(lambda task: self._release())
        self.on_start()

    def on_hello(self, hello: wire.Hello) -> None:
        if not self.is_connector:
            self._say_hello()
        if hello.connector == self.is_connector:
            raise wire.Violation("it does not speak rdmad's protocol")
        if not set(hello.versions) & set(wire.VERSIONS):
            raise wire.Violation(
                f"it speaks versions {hello.versions[:8]} of the protocol, and we speak {wire.VERSIONS}"
            )
        self._hello = hello
        self.channel.agree(hello.max_message_bytes, hello.window_bytes)
        self._has_news = True

    def _say_hello(self) -> None:
        self.tcp.say(
            wire.Hello(
                protocol="rdmad",
                versions=wire.VERSIONS,
                connector=self.is_connector,
                max_message_bytes=self.terms.max_message_bytes,
                window_bytes=WINDOW_BYTES,
                fallback=self.terms.request.fallback,
                max_frame_data_bytes=wire.MAX_FRAME_DATA_BYTES,
            )
        )

    def on_control(self, message: wire.Control) -> None:
        """Only the latest message of each kind is kept, so a peer cannot make anything pile up."""
        if isinstance(message, wire.Offer):
            self._offer = message
        elif isinstance(message, wire.Down):
            self._down = message
            self._obey_down()
        self._has_news = True

    def after_frames(self) -> None:
        """Those who wait go on once all that was read has been taken in."""
        self.channel.wake_now()
        if self._has_news:
            self._has_news = False
            self.changed.notify_now()

    def _obey_down(self) -> None:
        if self.link and self._down and self._down.epoch == self.link.epoch:
            reason = Reason(self._down.reason) if self._down.reason in ANNOUNCED_REASONS else Reason.PATH_FAILED
            self.link.fail(Refusal(reason, f"at the peer, {printable(self._down.detail)}"))

    def on_receives_posted(self, epoch: int, posted: int) -> None:
        link = self.link
        if link and link.epoch == epoch and link.is_connected:
            link.on_receives_posted(posted)
            if link is self.active_link:
                link.pump()

    def receives_to_report(self) -> tuple[int, int]:
        if not (link := self.link) or not link.is_connected:
            return 0, 0
        link.receives_reported = link.receives_posted
        return link.epoch, link.receives_posted

    def on_socket_lost(self, why: str) -> None:
        if self.link and not self.channel.is_over:
            self.link.drain()  # What the peer sent before it died is still ours.
        self.channel.lose(why)

    @abstractmethod
    def on_chance(self) -> None: ...

    def _on_channel_change(self) -> None:
        self.changed.notify()
        if self.channel.is_over:
            if self.link:
                self.link.fail(Refusal(Reason.PEER_DECLINED, "the connection has ended"))
            if self.channel.error:
                self.tcp.abort()
            self._tell_watchers()

    def _tell_watchers(self) -> None:
        for watcher in self.watchers:
            watcher()

    def _on_link_change(self) -> None:
        link = self.link
        if not link or not (why := link.failure):
            self.changed.notify_now()  # It may be proven now.
            return
        self.changed.notify()
        if self.channel.is_over:
            return
        # Said before any data takes the socket, so that the peer has given up its QP by the time that data arrives.
        self.tcp.say(wire.Down(epoch=link.epoch, reason=why.reason, detail=why.detail[:300]))
        if self.channel.path is link:
            self._go_without_rdma(self._lease.without_rdma(why.reason, f"Left RDMA ({why.reason}): {why.detail}."))
            self._tell_watchers()
        self.tcp.report()  # The latest may be lost with the QP, even if that carried only a probe.

    def _go_without_rdma(self, grant: Grant) -> None:
        if self._may_use_tcp:
            self.grant = grant
            self.channel.use(self.tcp)
            if grant.reason not in _reasons_logged:
                _reasons_logged.add(grant.reason)
                log.warning("a connection to %s is not on RDMA. %s", self.peer[0], printable(grant.detail))
            return
        self.grant = grant.model_copy(update={"state": "interrupted", "transport": "rdma", "reason": None})
        self.channel.use(None)
        if not self._rdma_deadline:
            seconds = self.terms.timeout_seconds
            why = f"RDMA did not come back within {seconds:g} s, and fallback is off. {grant.detail}"
            self._rdma_deadline = asyncio.get_running_loop().call_later(seconds, self.channel.lose, why)

    def _cancel_rdma_deadline(self) -> None:
        if self._rdma_deadline:
            self._rdma_deadline.cancel()
            self._rdma_deadline = None

    async def _until(self, holds: Callable[[], object], seconds: float | None = None) -> bool:
        await self.changed.until(lambda: self.channel.is_over or holds(), seconds)
        if self.channel.is_over:
            raise _Over
        return bool(holds())

    async def _run(self) -> None:
        seconds = self.terms.timeout_seconds
        loop = asyncio.get_running_loop()
        deadline = loop.call_later(seconds, self.channel.lose, f"the handshake did not end within {seconds:g} s")
        try:
            if self.is_connector:
                self._say_hello()
            elif not await self._until(lambda: self._hello, min(seconds, HELLO_SECONDS)):
                self.channel.lose("the peer did not say hello in time")
            if not self.channel.is_over:
                await self._hold_lease(deadline)
        except _Over:
            pass
        finally:
            deadline.cancel()
            self._cancel_rdma_deadline()
            self._release()
            await self._close_socket()

    def _release(self) -> None:
        self.channel.lose(_GIVEN_UP)
        was_undecided = not (self.is_established or self.is_released)
        self.is_released = True
        self.changed.notify()
        if was_undecided:
            self.on_outcome()

    async def _hold_lease(self, deadline: asyncio.TimerHandle) -> None:
        session = Session.current(self.terms.daemon_sockets)
        self._lease = Lease(session, self.terms.request, self.terms.timeout_seconds)
        self.session = session
        session.enter(self)
        try:
            await self._handshake()
            self._establish()
            deadline.cancel()
            await self._maintain()
        except _Over:
            # A quick peer may have come and gone before this side woke. What it sent is acknowledged, and must be read.
            had_path = self._may_use_tcp or self._first_port
            if had_path and self._has_peer_got_through() and not (self.is_established or self.refused):
                self.grant = self._lease.grant
                self._mark_established()
        finally:
            self.channel.lose(_GIVEN_UP)
            try:
                if self.link:
                    self.link.fail(Refusal(Reason.PEER_DECLINED, "the connection has ended"))
                    await wait_despite_cancellation(self.link.destroyed)
                await self._lease.close()
            finally:
                session.leave(self)

    async def _close_socket(self) -> None:
        task = asyncio.current_task()
        try:
            if not self.channel.error and task and not task.cancelling():
                self.tcp.finish()
                with contextlib.suppress(TimeoutError):
                    async with asyncio.timeout(LINGER_SECONDS):
                        await self.tcp.closed.wait()
        finally:
            self.tcp.abort()
            await self.tcp.closed.wait()

    def _establish(self) -> None:
        if not self._was_on_rdma:
            grant = self._lease.grant
            if not self._may_use_tcp:
                why = "fallback is off" if not self.terms.request.fallback else "the peer has fallback off"
                detail = f"no RDMA, and {why}. {grant.detail}"
                self.refused = Refused(detail, reason=grant.reason, attempts=grant.attempts)
                self.channel.lose(detail)
                raise _Over
            self._go_without_rdma(grant)
        self._mark_established()

    def _mark_established(self) -> None:
        self.is_established = True
        self.changed.notify()
        self.on_outcome()

    def _has_peer_got_through(self) -> bool:
        return self.channel.peer_closed

    @abstractmethod
    async def _handshake(self) -> None: ...

    @abstractmethod
    async def _maintain(self) -> None: ...

    async def _obtain(self, peer: str, try_another_port: bool, on_offer: Callable[[Grant], bool]) -> Link | None:
        avoid = [self._first_port] if try_another_port and self._first_port else []
        link = self.link = await self._lease.obtain(peer, avoid, on_offer)
        if link:
            link.epoch, link.on_change = self._epoch, self._on_link_change
            if not try_another_port:
                self._first_port = _port_of(link)
            self._obey_down()
        return link

    def _say_offer(self, link: Link | None) -> None:
        if link and not link.failure:
            self.tcp.say(wire.Offer(epoch=self._epoch, endpoint=link.endpoint()))
        else:
            reason = link.failure.reason if link and link.failure else self._lease.grant.reason
            self.tcp.say(wire.Offer(epoch=self._epoch, endpoint=None, reason=reason or Reason.PEER_DECLINED))

    async def _peer_endpoint(self) -> wire.Endpoint | None:
        def offer() -> wire.Offer | None:
            return self._offer if self._offer and self._offer.epoch >= self._epoch else None

        await self._until(offer, self.terms.timeout_seconds)
        heard = offer()
        if heard and heard.epoch == self._epoch:
            self._peer_reason = heard.reason
            return heard.endpoint
        self._peer_reason = Reason.BUSY
        return None

    async def _prove(self, link: Link) -> None:
        seconds = min(PROOF_SECONDS, self.terms.timeout_seconds / 4)
        if not await self._until(lambda: link.is_proven or link.failure, seconds):
            link.fail(Refusal(Reason.PATH_FAILED, f"a round trip over RDMA did not end within {seconds:g} s"))
        if not link.failure:
            self._was_on_rdma = True
            self._cancel_rdma_deadline()
            self.grant = link.grant
            self.channel.use(link)
            self._tell_watchers()

    async def _tidy_up(self) -> None:
        """Unless the epoch's link carries the stream: destroys it, and tells the daemon why."""
        if self.active_link:
            return
        why = Refusal(Reason.PEER_DECLINED, f"the peer has no RDMA ({self._peer_reason})")
        if self._peer_reason == Reason.PATH_FAILED:
            why = Refusal(Reason.PATH_FAILED, "the peer could not connect its QP")
        if link := self.link:
            link.fail(why)
            await link.destroyed.wait()
            why, self.link = link.failure or why, None
            if why.reason in ANNOUNCED_REASONS and link.grant.other_ports:
                self.on_chance()  # That was one port's failure, and nobody will announce the ports that are still up.
        await self._lease.leave_rdma(why, keep_blocks=self._was_on_rdma)
        if self.is_established and not self.channel.is_over:
            self._go_without_rdma(self._lease.grant)
