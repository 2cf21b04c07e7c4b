"""One epoch's RDMA path: carries the stream in sends, with one credit for each receive that the peer has posted."""

import asyncio
import secrets
from collections.abc import Callable

from rdmad.client import wire
from rdmad.client.channel import Channel
from rdmad.client.one_sided import OneSided
from rdmad.client.queues import Queues
from rdmad.client.station import Station
from rdmad.client.wire import SEGMENT, WHOLE, Record, Violation
from rdmad.policy.credits import credits_for
from rdmad.protocol.connections import Grant
from rdmad.protocol.reasons import Reason, Refusal
from rdmad.verbs.interface import POLL_BATCH, RECEIVE_ID, Completion, PathAttributes, Status

MAX_READS_IN_FLIGHT = 16
MAX_POST_BYTES = 1 << 20
# A report by RDMA uses up a receive. Below this depth that alone would call for a report in return, for ever.
MIN_DEPTH_FOR_REPORTS = 8

_HEADER_BYTES = SEGMENT.size
_WHOLE_BYTES = WHOLE.size
_MESSAGE = int(Record.MESSAGE)
_pack_header, _unpack_header = SEGMENT.pack_into, SEGMENT.unpack_from
_pack_whole, _unpack_whole = WHOLE.pack, WHOLE.unpack_from
_STATUS_NAMES = {int(status): status.name for status in Status}


class Link:
    def __init__(self, station: Station, grant: Grant, queues: Queues) -> None:
        self.station = station
        self.grant = grant
        self.queues = queues
        self.port = grant.port or 1
        self.epoch = 0
        self.is_connected = False
        self.failure: Refusal | None = None
        self.destroyed = asyncio.Event()
        self.on_change: Callable[[], None] = lambda: None
        # Work requests are counted from the start. A signalled one's id is its count, so it retires all before it.
        self.slots = queues.caps.send_wr - credits_for(queues.caps.send_wr)
        self.posted = self.retired = self.signalled = 0
        self.receives_posted = self.receives_reported = queues.caps.recv_wr
        self.one_sided = OneSided(self)
        self._segments_sent = self._segments_taken = 0
        self._peer_receives_posted = 0
        self._signal_every = max(1, self.slots // 4)
        self._report_every = max(1, queues.caps.recv_wr // 4)
        self._repost_every = max(1, queues.caps.recv_wr // 16)
        self._psn = secrets.randbits(24)
        self._loop = asyncio.get_running_loop()
        station.links.add(self)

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
            }
        )

    async def connect(self, peer: wire.Endpoint, channel: Channel) -> None:
        grant, queues = self.grant, self.queues
        if peer.simulated != grant.simulated or (peer.qp >> 24 and not peer.simulated):
            self.fail(Refusal(Reason.PATH_FAILED, "one side's device is simulated, and the other's is real"))
        if self.failure:
            return
        self._channel = channel
        self._segment_bytes = min(grant.block_size, peer.block_size)
        self._payload_bytes = self._segment_bytes - _HEADER_BYTES
        self._peer_receives_posted = self._peer_depth = peer.recv_wr
        self._inline_bytes = min(queues.caps.inline, queues.qp.caps.inline)
        self.can_read = min(peer.reads, queues.max_reads) > 0
        path = PathAttributes(
            gid_index=grant.gid_index or 0,
            mtu=min(grant.mtu or peer.mtu, peer.mtu),
            traffic_class=grant.traffic_class,
            service_level=grant.service_level,
            psn=self._psn,
            reads=min(peer.reads, queues.max_reads, MAX_READS_IN_FLIGHT),
            remote_qp=peer.qp,
            remote_psn=peer.psn,
            remote_lid=peer.lid,
            remote_gid=wire.packed_gid(peer.gid),
        )

        def job() -> None:
            queues.qp.connect(path)
            queues.qp.build_send_ring(queues.sends.spans, self._segment_bytes)

        try:
            await self.station.adapter.run(job)
        except OSError as error:
            self.fail(Refusal(Reason.PATH_FAILED, f"connecting the QP failed: {error.strerror}"))
        if not self.failure:
            self.is_connected = True
            self.station.listen(queues.cq, self)
            self.on_completions()

    def probe(self) -> None:
        """An empty segment. The peer answers the first that it gets with one of its own."""
        if not self._segments_sent and not self.failure:
            self._fill(0, b"")

    @property
    def is_proven(self) -> bool:
        """The peer's adapter has acknowledged a segment, and one of the peer's has arrived."""
        return self.retired > 0 and self._segments_taken > 0 and not self.failure

    def pump(self) -> None:
        outbox, payload_bytes = self._channel.outbox, self._payload_bytes
        while (offset := outbox.cursor) < outbox.end and not self.failure:
            if (room := self._room()) <= 0:
                return
            parts = outbox.take(min(room, MAX_POST_BYTES // payload_bytes + 1) * payload_bytes)
            self._fill(offset, parts[0] if len(parts) == 1 else b"".join(parts))

    def _room(self) -> int:
        """Segments that have both a credit and a slot."""
        return min(self._peer_receives_posted - self._segments_sent, self.slots - self.posted + self.retired)

    def send_whole(self, message: bytes) -> bool:
        length = _WHOLE_BYTES + len(message)
        if length > self._segment_bytes or self._room() <= 0:
            return False
        channel, blocks = self._channel, self.queues.sends
        slot = self._segments_sent % blocks.count
        start = blocks.offsets[slot]
        status = channel.outbox.end, channel.received, channel.consumed, self.receives_posted
        blocks.memories[slot][start : start + length] = segment = _pack_whole(*status, _MESSAGE, len(message)) + message
        channel.outbox.put_sent(segment[_HEADER_BYTES:])
        self._post(slot, 1, length)
        return True

    def report(self) -> bool:
        if self._peer_depth < MIN_DEPTH_FOR_REPORTS or self._room() <= 0:
            return False
        self._fill(0, b"")
        return True

    def _fill(self, offset: int, data: bytes | memoryview) -> None:
        channel, blocks, payload_bytes = self._channel, self.queues.sends, self._payload_bytes
        memories, starts = blocks.memories, blocks.offsets
        received, consumed, receives = channel.received, channel.consumed, self.receives_posted
        first = slot = self._segments_sent % blocks.count
        count = 1
        if len(data) > payload_bytes:
            data = memoryview(data)
            for at in range(0, len(data) - payload_bytes, payload_bytes):
                memory, start = memories[slot], starts[slot]
                _pack_header(memory, start, offset + at, received, consumed, receives)
                memory[start + _HEADER_BYTES : start + self._segment_bytes] = data[at : at + payload_bytes]
                slot = (slot + 1) % blocks.count
                count += 1
            offset += (count - 1) * payload_bytes
            data = data[(count - 1) * payload_bytes :]
        memory, start, last_length = memories[slot], starts[slot], _HEADER_BYTES + len(data)
        _pack_header(memory, start, offset, received, consumed, receives)
        memory[start + _HEADER_BYTES : start + last_length] = data
        self._post(first, count, last_length)

    def _post(self, first: int, count: int, last_length: int) -> None:
        channel = self._channel
        channel.reported_received, channel.reported_consumed = channel.received, channel.consumed
        self.receives_reported = self.receives_posted
        self._segments_sent += count
        self.posted += count
        wr_id = None
        if self.posted - self.signalled >= self._signal_every or not self.signalled:
            wr_id = self.signalled = self.posted
        try:
            self.queues.qp.post_sends(first, count, last_length, wr_id, last_length <= self._inline_bytes)
        except OSError as error:
            self.fail(Refusal(Reason.PATH_FAILED, f"posting a send failed: {error.strerror}"))

    def on_receives_posted(self, posted: int) -> None:
        if posted > self._peer_receives_posted:
            if posted > self._segments_sent + self._peer_depth:
                raise Violation("it claims more receives than its queue holds")
            self._peer_receives_posted = posted

    def on_completions(self) -> None:
        """The program's reader runs first, so that its answer does not wait for the arming."""
        self._poll(arm=False)
        self._poll(arm=True)

    def _poll(self, *, arm: bool) -> None:
        if self.failure:
            return
        try:
            if arm:
                self.queues.cq.arm()  # Before the poll, so that no completion can slip in between the two.
            if not (completions := self.queues.cq.poll()):
                return
            if len(completions) > 1 or not self._take_whole(*completions[0]):
                if arm and len(completions) == POLL_BATCH:
                    self._loop.call_soon(self.on_completions)
                self._take_completions(completions)
        except Violation as violation:
            self._channel.lose(f"the peer broke the protocol: {violation}")
        except OSError as error:
            self.fail(Refusal(Reason.PATH_FAILED, f"the queues failed: {error.strerror}"))
        self._channel.wake_now()
        if self._channel.path is not self and not self.failure:
            self.on_change()

    def drain(self) -> None:
        """Takes all that has arrived now, where `on_completions` would leave the rest for the loop's next turn."""
        self.station.drain()
        for _ in range((self.queues.caps.send_wr + self.queues.caps.recv_wr) // POLL_BATCH):
            if self.is_connected:
                self.on_completions()

    def _take_whole(self, wr_id: int, status: int, length: int) -> bool:
        """The short way for a segment that is one message: its reader runs before any of the bookkeeping."""
        channel, blocks = self._channel, self.queues.receives
        if status or wr_id != RECEIVE_ID or length < _WHOLE_BYTES or channel.path is not self:
            return False
        slot = self._segments_taken % blocks.count
        memory, start = blocks.memories[slot], blocks.offsets[slot]
        offset, received, consumed, peer_receives, kind, size = _unpack_whole(memory, start)
        if kind != _MESSAGE or size != length - _WHOLE_BYTES:
            return False
        if not channel.on_whole(offset, memory[start + _WHOLE_BYTES : start + length].tobytes()):
            return False
        self._segments_taken += 1
        channel.wake_now()  # `_poll` calls it again, for the senders that the credit below frees.
        self.on_receives_posted(peer_receives)
        channel.on_status(received, consumed)
        self._go_on()
        return True

    def _take_completions(self, completions: list[Completion]) -> None:
        lengths = []
        error = 0
        for wr_id, status, length in completions:
            if status:
                error = status
                break
            if wr_id == RECEIVE_ID:
                lengths.append(length)
            elif wr_id < OneSided.FIRST_WINDOW_ID:
                self.retired = wr_id
            else:
                self.one_sided.on_window_completion(wr_id)
        if lengths and not self.failure:
            self._on_receives(lengths)
        if self.one_sided.has_transfers:
            self.one_sided.on_retired()
        if error:
            self.fail(Refusal(Reason.PATH_FAILED, f"a work request failed with {_STATUS_NAMES.get(error, error)}"))
        self._go_on()

    def _go_on(self) -> None:
        """Sends what has been waiting for a credit or a slot, and posts used receives again."""
        channel, depth = self._channel, self.queues.receives.count
        if channel.path is self and channel.outbox.cursor < channel.outbox.end:
            self.pump()
        count = self._segments_taken + depth - self.receives_posted
        if count >= self._repost_every and not self.failure:
            self.queues.qp.post_receives(self.receives_posted % depth, count)
            self.receives_posted += count
            if self.receives_posted - self.receives_reported >= self._report_every:
                self._channel.report()

    def _on_receives(self, lengths: list[int]) -> None:
        blocks = self.queues.receives
        memories, starts = blocks.memories, blocks.offsets
        slot = self._segments_taken % blocks.count
        self._segments_taken += len(lengths)
        parts: list[memoryview] = []
        offset = 0
        for length in lengths:
            memory, start = memories[slot], starts[slot]
            if length > _HEADER_BYTES:
                if not parts:
                    # Data follows on from segment to segment, so the first with any gives the offset of all.
                    offset = _unpack_header(memory, start)[0]
                parts.append(memory[start + _HEADER_BYTES : start + length])
            elif length < _HEADER_BYTES:
                raise Violation("it sent a segment that is too short")
            slot = (slot + 1) % blocks.count
        _, received, consumed, peer_receives = _unpack_header(memory, start)
        self.on_receives_posted(peer_receives)
        if not self._segments_sent:
            self.probe()
        self._channel.on_status(received, consumed)
        if parts:
            self._channel.on_segment(offset, parts[0] if len(parts) == 1 else b"".join(parts))

    def fail(self, why: Refusal) -> None:
        """Stops using the QP at once, and destroys it. `destroyed` is set when the device has let go."""
        if self.failure:
            return
        self.failure, self.is_connected = why, False
        if cq := getattr(self.queues, "cq", None):
            self.station.listening.pop(cq, None)
        self.on_change()
        destruction = asyncio.wrap_future(self.station.adapter.submit(self.queues.destroy))
        destruction.add_done_callback(self._on_destroyed)

    def _on_destroyed(self, destruction: asyncio.Future[None]) -> None:
        self.station.leave(self)
        self.destroyed.set()
        self.one_sided.flush()
        self.on_change = lambda: None
        destruction.result()
