"""One epoch's QP, from the event loop's side: it posts what the core has packed, and polls for what has completed."""

import asyncio
import contextlib
import secrets
from collections.abc import Callable
from concurrent.futures import Future
from functools import partial

from rdmad.client.core import wire
from rdmad.client.core.segments import Layout, Sends
from rdmad.client.core.send_queue import SendQueue
from rdmad.client.rdma.one_sided import FIRST_WINDOW_ID, OneSided
from rdmad.client.rdma.poller import Poller
from rdmad.client.rdma.queues import Queues
from rdmad.client.waiting import Check, Signal, is_being_cancelled, when_done
from rdmad.policy.credits import credits_for
from rdmad.protocol.connections import Grant
from rdmad.protocol.fabrics import ETHERNET
from rdmad.protocol.reasons import Reason, Refusal
from rdmad.runtime import forks
from rdmad.verbs.interface import POLL_BATCH, RECEIVE_ID, PathAttributes, Status

MAX_READS_IN_FLIGHT = 16
MAX_UNARMED_POLLS = 4
# Remote memory cannot go on while a failed QP may still touch it, so after this long its connection is lost.
DESTROY_SECONDS = 60
# A cancelled call waits this long for the device to finish what is posted. Then the QP is destroyed instead.
CANCEL_SECONDS = 2
NOT_DESTROYED = f"the device did not destroy a failed QP within {DESTROY_SECONDS} s"

_STATUS_NAMES = {int(status): status.name for status in Status}


def _ignore(*arguments: object) -> None:
    pass


class RdmaPath(forks.OfOneProcess):
    def __init__(self, poller: Poller, grant: Grant, queues: Queues) -> None:
        super().__init__()
        self.adapter = poller.adapter
        self.grant = grant
        self.queues = queues
        self.port = grant.port or 1
        self.failure: Refusal | None = None
        self.was_connected = self.is_destroyed = False
        self.can_read = False
        self.on_failure: Callable[[Refusal], None] = _ignore
        self.send_queue = SendQueue(queues.caps.send_wr - credits_for(queues.caps.send_wr))
        self.one_sided = OneSided(self.adapter, queues, self.send_queue, self.fail)
        self.building: Future[None] = self.adapter.setups.submit(queues.build)
        self._poller = poller
        self._on_completions: Callable[[list[int]], None] | None = None  # While it is connected.
        self._psn = secrets.randbits(24)
        self._destroyed = Signal()
        poller.add(self)

    @property
    def is_built(self) -> bool:
        return not self.failure and self.building.done() and not self.building.exception()

    def endpoint(self) -> wire.Endpoint:
        grant = self.grant
        return wire.Endpoint.model_validate(
            {
                "simulated": grant.simulated,
                "gid": grant.gid,
                "lid": grant.lid,
                "mtu": grant.mtu,
                "qp": self.queues.qp.number,
                "psn": self._psn,
                "reads": min(self.queues.max_reads, MAX_READS_IN_FLIGHT),
                "recv_wr": self.queues.caps.recv_wr,
                "block_size": grant.block_size,
                "has_other_ports": grant.other_ports > 0,
                "fabric": grant.fabric,
                "pkey": grant.pkey,
                "needs_grh": self.queues.needs_grh,
            }
        )

    def connect(
        self, peer: wire.Endpoint, on_connected: Callable[[Layout], None], on_completions: Callable[[list[int]], None]
    ) -> None:
        """`on_completions` gets the lengths of the receives in each batch."""
        grant, queues = self.grant, self.queues
        if peer.simulated != grant.simulated or (peer.qp >> 24 and not peer.simulated):
            self.fail(Refusal(Reason.PATH_FAILED, "one side's device is simulated, and the other's is real"))
        if self.failure:
            return
        layout = Layout(
            queues.sends.ring, queues.receives.ring, self.send_queue, min(grant.block_size, peer.block_size)
        )
        self._inline_bytes = min(queues.caps.inline, queues.qp.caps.inline)
        self.can_read = min(peer.reads, queues.max_reads) > 0
        if peer.mtu != grant.mtu:
            self.grant = grant.model_copy(update={"mtu": peer.mtu})
        attributes = PathAttributes(
            gid_index=grant.gid_index or 0,
            mtu=peer.mtu,
            traffic_class=grant.traffic_class,
            service_level=grant.service_level,
            psn=self._psn,
            reads=min(peer.reads, queues.max_reads, MAX_READS_IN_FLIGHT),
            remote_qp=peer.qp,
            remote_psn=peer.psn,
            remote_lid=0 if grant.fabric == ETHERNET else peer.lid,
            remote_gid=wire.packed_gid(peer.gid),
            is_global=queues.needs_grh or peer.needs_grh or not peer.lid,
        )
        self.was_connected = True
        connecting = self.adapter.setups.submit(partial(queues.connect, attributes, layout.segment_bytes))

        def go_on() -> None:
            if error := connecting.exception():
                self.fail(Refusal(Reason.PATH_FAILED, f"connecting the QP failed: {error}"))
            if not self.failure and not self.is_inherited:
                self._on_completions = on_completions
                self._poller.watch(self, queues.cq)
                on_connected(layout)
                self.poll()

        when_done(connecting, go_on)

    def post_sends(self, sends: Sends) -> None:
        try:
            if not self.failure:
                self.queues.qp.post_sends(*sends, sends[2] <= self._inline_bytes)
        except OSError as error:
            self.fail(Refusal(Reason.PATH_FAILED, f"posting a send failed: {error.strerror}"))

    def post_receives(self, first: int, count: int) -> None:
        try:
            if not self.failure:
                self.queues.qp.post_receives(first, count)
        except OSError as error:
            self.fail(Refusal(Reason.PATH_FAILED, f"posting a receive failed: {error.strerror}"))

    def poll(self) -> bool:
        """True if there may be more completions, which the loop's next turn will take."""
        if self.one_sided.has_transfers:
            # A fast adapter has done one batch of pieces by the time that the next is posted, so spare it the event.
            for _ in range(MAX_UNARMED_POLLS):
                if not self._take_completions(arms=False):
                    break
        if self._take_completions(arms=True) < POLL_BATCH:
            return False
        asyncio.get_running_loop().call_soon(self.poll)
        return True

    def _take_completions(self, *, arms: bool) -> int:
        """One batch. Gives its length."""
        if not (on_completions := self._on_completions) or self.generation != forks.generation:
            return 0
        try:
            if arms:
                self.queues.cq.arm()  # Before the poll, so that no completion can slip in between the two.
            if not (completions := self.queues.cq.poll()):
                return 0
        except OSError as error:
            self.fail(Refusal(Reason.PATH_FAILED, f"the queues failed: {error.strerror}"))
            return 0
        lengths = []
        failed_with = 0
        for wr_id, status, length in completions:
            if status:
                failed_with = status
                self.one_sided.on_failed_completion(wr_id, status)
                break
            if wr_id == RECEIVE_ID:
                lengths.append(length)
            elif wr_id < FIRST_WINDOW_ID:
                self.send_queue.retire(wr_id)
            else:
                self.one_sided.on_window_completion(wr_id)
        if self.one_sided.has_transfers:
            self.one_sided.on_retired()
        if not self.failure:
            on_completions(lengths)
        if failed_with:
            name = _STATUS_NAMES.get(failed_with, failed_with)
            self.fail(Refusal(Reason.PATH_FAILED, f"a work request failed with {name}"))
        return len(completions)

    def drain(self) -> None:
        """Takes all that has arrived now."""
        self._poller.drain()
        for _ in range(1 + (self.queues.caps.send_wr + self.queues.caps.recv_wr) // POLL_BATCH):
            if not self.poll():
                return

    def fail(self, why: Refusal) -> None:
        """Stops using the QP at once, and has it destroyed."""
        if self.failure or self.is_inherited:
            return
        self.failure, self._on_completions = why, None
        self._poller.remove(self)
        self.one_sided.stop()
        self.building.cancel()
        when_done(self.adapter.setups.submit(self.queues.destroy), self._on_destroyed)
        on_failure, self.on_failure = self.on_failure, _ignore
        on_failure(why)

    def _on_destroyed(self) -> None:
        self.is_destroyed = True
        self.one_sided.flush()
        while self.queues.domain.on_close:
            self.queues.domain.on_close.popitem()[1]()
        self._destroyed.notify()

    async def destroyed(self, seconds: float | None = None, *, patiently: bool = False) -> bool:
        """Waits until the device has let go. Patiently, or in a task that is being cancelled: unless it is stuck."""
        if patiently or is_being_cancelled():
            return await self._destroyed.patiently(lambda: self.is_destroyed, self.adapter.setups.is_stuck)
        return await self._destroyed.until(lambda: self.is_destroyed, seconds)

    async def outwait_cancellation(self, changed: Signal, has_let_go: Check) -> None:
        """Not even another cancellation ends this wait, since the device may still touch the caller's buffer."""
        if self.is_inherited:
            return
        loop = asyncio.get_running_loop()
        timer = loop.call_later(
            CANCEL_SECONDS, self.fail, Refusal(Reason.PATH_FAILED, "a cancelled call did not end in time")
        )
        give_up_at = loop.time() + DESTROY_SECONDS
        while not has_let_go() and loop.time() < give_up_at:
            with contextlib.suppress(asyncio.CancelledError):
                await changed.until(has_let_go, give_up_at - loop.time())
        timer.cancel()
