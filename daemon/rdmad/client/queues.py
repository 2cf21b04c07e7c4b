"""A grant made real: a QP, its CQ, and its rings of registered blocks. All of this runs on the adapter's thread."""

import errno
import mmap

from rdmad.client.adapter import Slab, close_quietly
from rdmad.client.station import Station
from rdmad.protocol.connections import Grant, Request
from rdmad.verbs.interface import Access, Caps, CompletionQueue, MemoryWindow, QueuePair, Region, Span


class SetupFailed(Exception):
    def __init__(self, stage: str, error_number: int) -> None:
        super().__init__(stage, error_number)
        self.stage = stage
        self.errno = error_number


class Blocks:
    """One ring's blocks. Their places are worked out here, once, so that sending and receiving look nothing up."""

    __slots__ = ("count", "memories", "offsets", "spans")

    def __init__(self) -> None:
        self.count = 0
        self.memories: list[memoryview] = []
        self.offsets: list[int] = []
        self.spans: list[Span] = []

    def add(self, memory: memoryview, region: Region, offsets: range) -> None:
        if offsets:
            self.count += len(offsets)
            self.memories += [memory] * len(offsets)
            self.offsets += offsets
            addresses = range(region.address + offsets.start, region.address + offsets.stop, offsets.step)
            self.spans.append((addresses, region.lkey))


class Queues:
    cq: CompletionQueue
    qp: QueuePair

    def __init__(self, station: Station, grant: Grant, request: Request, slabs: dict[str, Slab]) -> None:
        self.caps = Caps(grant.send_wr or 0, grant.recv_wr or 0, grant.inline or 0, request.send_sge, request.recv_sge)
        self.windows: set[MemoryWindow] = set()
        self.sends, self.receives = Blocks(), Blocks()
        self._station = station
        self._grant = grant
        self._slabs = slabs
        self._own_region: Region | None = None
        self._made: list[CompletionQueue | QueuePair] = []
        for slab in slabs.values():
            slab.users.add(self)

    def _lay_out_blocks(self) -> None:
        adapter, size = self._station.adapter, self._grant.block_size
        count = self.caps.send_wr + self.caps.recv_wr
        if self._grant.pooled:
            slabs = [(self._slabs[extent.slab], extent) for extent in self._grant.extents]
            spans = [(slab.memory, adapter.region_of(slab), extent.offset, extent.blocks) for slab, extent in slabs]
        else:
            memory = memoryview(mmap.mmap(-1, count * size))
            self._own_region = adapter.register(memory, Access.LOCAL_WRITE)
            spans = [(memory, self._own_region, 0, count)]
        for memory, region, start, length in spans:
            offsets = range(start, start + length * size, size)
            for_sends = self.caps.send_wr - self.sends.count
            self.sends.add(memory, region, offsets[:for_sends])
            self.receives.add(memory, region, offsets[for_sends:][: self.caps.recv_wr - self.receives.count])

    def build(self) -> None:
        send_wr, recv_wr = self.caps.send_wr, self.caps.recv_wr
        stage = "open"
        try:
            context, channel = self._station.adapter.context(), self._station.channel()
            stage = "register"
            self._lay_out_blocks()
            stage = "create_cq"
            if send_wr + recv_wr > context.limits.max_cqe:
                raise SetupFailed(stage, errno.E2BIG)
            self.cq = context.create_cq(send_wr + recv_wr, channel)
            self._made.append(self.cq)
            stage = "create_qp"
            self.qp = context.create_qp(self.cq, self.caps)
            self._made.append(self.qp)
            stage = "modify_qp"
            self.qp.prepare(self._grant.port or 1)
            stage = "post_recv"
            self.qp.build_receive_ring(self.receives.spans, self._grant.block_size)
            self.qp.post_receives(0, recv_wr)
            self.max_reads = context.limits.max_reads
        except OSError as error:
            raise SetupFailed(stage, error.errno or errno.EIO) from error
        except MemoryError as error:
            raise SetupFailed(stage, errno.ENOMEM) from error

    def destroy(self) -> None:
        """In the order that the kernel demands: windows, the QP, its CQ, and then the memory."""
        close_quietly(*self.windows, *reversed(self._made))
        self.windows.clear()
        self._made.clear()
        self._station.adapter.deregister(self._own_region)
        self.sends, self.receives = Blocks(), Blocks()
        for slab in self._slabs.values():
            slab.let_go(self)
        self._slabs = {}
