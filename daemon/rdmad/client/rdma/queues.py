"""A grant made real: a QP, its CQ, and its rings of registered blocks. All of this runs on the adapter's thread."""

import errno

from rdmad.client.core.segments import Ring
from rdmad.client.rdma.adapter import Domain, MappedSlab, close_quietly
from rdmad.client.rdma.memory import map_for_rings
from rdmad.client.rdma.poller import Poller
from rdmad.client.rdma.regions import Part, Regions
from rdmad.policy.credits import credits_for
from rdmad.protocol.connections import Extent, Grant, Request
from rdmad.verbs.interface import Access, Caps, CompletionQueue, MemoryWindow, PathAttributes, QueuePair, Span

_Span = tuple[memoryview, Regions, int, int]  # With the offset of its first block, and how many it has.


class SetupFailed(OSError):
    """`strerror` names the call that failed."""


class _Blocks:
    """One ring, as the core and as the device know it."""

    def __init__(self, depth: int) -> None:
        self.ring = Ring([], [])
        self.spans: list[Span] = []
        self._missing = depth

    def take(self, memory: memoryview, part: Part, start: int, offsets: range) -> range:
        """The part begins at `start` in the memory. Gives the blocks that it does not need."""
        if taken := offsets[: self._missing]:
            self._missing -= len(taken)
            self.ring.memories.extend([memory] * len(taken))
            self.ring.offsets.extend(taken)
            base = part.address - start
            self.spans.append((range(base + taken.start, base + taken.stop, taken.step), part.region.lkey))
        return offsets[len(taken) :]


class Queues:
    cq: CompletionQueue
    qp: QueuePair

    def __init__(self, poller: Poller, grant: Grant, request: Request, slabs: dict[str, MappedSlab]) -> None:
        self.caps = Caps(grant.send_wr or 0, grant.recv_wr or 0, grant.inline or 0, request.send_sge, request.recv_sge)
        self.windows: set[MemoryWindow] = set()
        self.sends, self.receives = _Blocks(self.caps.send_wr), _Blocks(self.caps.recv_wr)
        can_bind = poller.adapter.device.windows and credits_for(self.caps.send_wr) > 0
        self.domain = poller.adapter.shared_domain if can_bind else Domain(poller.adapter)
        self._poller = poller
        self._grant = grant
        self._slabs = slabs
        self._own_regions: list[Regions] = []
        self._made: list[CompletionQueue | QueuePair] = []
        for slab in slabs.values():
            slab.users.add(self)

    def _registered_alone(self, memory: memoryview) -> _Span:
        self._own_regions.append(regions := self.domain.register(memory, Access.LOCAL_WRITE))
        return memory, regions, 0, len(memory) // self._grant.block_size

    def _span_of(self, extent: Extent) -> _Span:
        slab = self._slabs[extent.slab]
        if self.domain.is_private:
            return self._registered_alone(slab.memory[extent.offset :][: extent.blocks * self._grant.block_size])
        return slab.memory, self.domain.adapter.regions_of(slab), extent.offset, extent.blocks

    def _lay_out_blocks(self) -> None:
        size = self._grant.block_size
        if self._grant.pooled:
            spans = [self._span_of(extent) for extent in self._grant.extents]
        else:
            spans = [self._registered_alone(map_for_rings((self.caps.send_wr + self.caps.recv_wr) * size))]
        for memory, regions, first, blocks in spans:
            if size > regions.each_bytes:
                raise OSError(errno.EINVAL, "a block is larger than the device's largest region")
            for part in regions.parts(first, blocks * size):
                start = first + part.offset
                offsets = range(start, start + part.length, size)
                self.receives.take(memory, part, start, self.sends.take(memory, part, start, offsets))

    def build(self) -> None:
        send_wr, recv_wr = self.caps.send_wr, self.caps.recv_wr
        stage = "open"
        try:
            context, channel = self._poller.adapter.context(), self._poller.channel()
            if self.domain.is_private:
                self.domain.open_private()
            stage = "register"
            self._lay_out_blocks()
            stage = "create_cq"
            if send_wr + recv_wr > context.limits.max_cqe:
                raise OSError(errno.E2BIG, "one CQ cannot serve queues this deep")
            self.cq = context.create_cq(send_wr + recv_wr, channel)
            self._made.append(self.cq)
            stage = "create_qp"
            self.qp = context.create_qp(self.cq, self.caps, self.domain.pd)
            self._made.append(self.qp)
            stage = "modify_qp"
            self.qp.prepare(self._grant.port or 1, self._grant.pkey_index or 0)
            self.needs_grh = context.needs_grh(self._grant.port or 1)
            stage = "post_recv"
            self.qp.build_receive_ring(self.receives.spans, self._grant.block_size)
            self.qp.post_receives(0, recv_wr)
            self.max_reads = context.limits.max_reads
        except OSError as error:
            raise SetupFailed(error.errno or errno.EIO, stage) from error
        except MemoryError as error:
            raise SetupFailed(errno.ENOMEM, stage) from error

    def connect(self, attributes: PathAttributes, segment_bytes: int) -> None:
        self.qp.connect(attributes)
        self.qp.build_send_ring(self.sends.spans, segment_bytes)

    def destroy(self) -> None:
        """In the order that the kernel demands: windows, the QP, its CQ, and then the memory."""
        close_quietly(*self.windows, *reversed(self._made))
        self.windows.clear()
        self._made.clear()
        while self._own_regions:
            self.domain.deregister(self._own_regions.pop())
        if self.domain.is_private:
            self.domain.adapter.pinning.submit(self._close_domain)  # The program's buffers in it may take long.
        self.sends = self.receives = _Blocks(0)
        for slab in self._slabs.values():
            slab.let_go(self)
        self._slabs = {}

    def _close_domain(self) -> None:
        with self.domain.adapter.pinning_lock:
            self.domain.close()
