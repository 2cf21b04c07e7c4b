"""The libibverbs provider. cffi releases the GIL for each call, so a worker thread really leaves the loop free."""

import errno
import functools
import itertools
import os
import struct
import sys
from array import array
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, Literal, cast

from rdmad.runtime import forks
from rdmad.verbs import forking, interface
from rdmad.verbs.abi import address_of, ffi, layout, library
from rdmad.verbs.interface import (
    NO_SIZE_LIMIT,
    POLL_BATCH,
    RECEIVE_ID,
    Access,
    Block,
    Caps,
    Columns,
    Completion,
    Limits,
    PathAttributes,
    Span,
)

# 4.096 µs << 17 is half a second, so with these retries a dead path is noticed in four or five.
ACK_TIMEOUT_EXPONENT = 17
# Soft-RoCE takes 7 to mean for ever. Such a QP never fails, and its packets can hold up its own destruction for 50 s.
TRANSPORT_RETRIES = 6
HOP_LIMIT = 64

_POINTER: Literal["Q", "I"] = "Q" if ffi.sizeof("void *") == 8 else "I"
_SGE = layout("ibv_sge", addr="Q", length="I", lkey="I")
_COMPLETION = layout("ibv_wc", wr_id="Q", status="I", byte_len="I")
_RECEIVE = layout("ibv_recv_wr", wr_id="Q", num_sge="i")
_SEND = layout("ibv_send_wr", wr_id="Q", sg_list=_POINTER, num_sge="i", opcode="i", send_flags="I")


def _error(number: int) -> OSError:
    # Providers differ: most return the errno, some its negative or -1, and some fail without setting any.
    number = (ffi.errno if number == -1 else abs(number)) or errno.EIO
    return OSError(number, os.strerror(number))


def _check(result: int) -> None:
    if result:
        raise _error(result)


def _make(function: Callable[..., Any], *arguments: object) -> Any:
    ffi.errno = 0
    made = function(*arguments)
    if not made:
        raise _error(-1)
    return made


@contextmanager
def _devices() -> Iterator[list[Any]]:
    count = ffi.new("int *")
    devices = _make(library().ibv_get_device_list, count)
    try:
        yield [devices[at] for at in range(count[0])]
    finally:
        library().ibv_free_device_list(devices)


def device_indexes() -> set[int]:
    """The kernel's numbers of the devices that have a provider. A device is gone from here once its removal starts."""
    with forks.postponed(), _devices() as devices:
        return {library().ibv_get_device_index(device) for device in devices}


class _Handle:
    """A libibverbs object. Closing it again does nothing, even if the first close failed."""

    def __init__(self, pointer: Any, destroy: Callable[[Any], int]) -> None:
        self.pointer = pointer
        self._destroy = destroy

    def close(self) -> None:
        pointer, self.pointer = self.pointer, None
        if pointer is not None:
            result = self._destroy(pointer)
            if result == errno.EBUSY:
                self.pointer = pointer
            _check(result)


class Region(_Handle, interface.Region):
    def __init__(self, pd: Any, memory: memoryview, access: Access) -> None:
        self._memory = ffi.from_buffer(memory)
        try:
            mr = _make(library().ibv_reg_mr, pd, self._memory, len(memory), access)
        except OSError:
            ffi.release(self._memory)
            raise
        super().__init__(mr, library().ibv_dereg_mr)
        self.address, self.lkey, self.rkey = address_of(self._memory), mr.lkey, mr.rkey

    def close(self) -> None:
        super().close()
        ffi.release(self._memory)


class MemoryWindow(_Handle, interface.MemoryWindow):
    def __init__(self, ops: Any, pd: Any) -> None:
        if not ops.alloc_mw:
            raise _error(errno.EOPNOTSUPP)
        super().__init__(_make(ops.alloc_mw, pd, library().IBV_MW_TYPE_2), ops.dealloc_mw)
        self.rkey = self.pointer.rkey


class CompletionChannel(_Handle, interface.CompletionChannel):
    def __init__(self, context: Any) -> None:
        with forks.postponed():
            super().__init__(_make(library().ibv_create_comp_channel, context), self._destroy_channel)
            forks.guard(self.fileno())
        os.set_blocking(self.fileno(), False)
        self.queues: dict[Any, CompletionQueue] = {}
        self._fired = ffi.new("struct ibv_cq **")
        self._unused = ffi.new("void **")
        self._get_event = library().ibv_get_cq_event
        self._acknowledge = library().ibv_ack_cq_events

    @staticmethod
    def _destroy_channel(channel: Any) -> int:
        with forks.postponed():
            forks.unguard(channel.fd)
            return int(library().ibv_destroy_comp_channel(channel))

    def fileno(self) -> int:
        return int(self.pointer.fd)

    def take_events(self) -> list[interface.CompletionQueue]:
        if self._get_event(self.pointer, self._fired, self._unused):
            if ffi.errno in (errno.EAGAIN, errno.EINTR):
                return []
            raise _error(-1)
        fired = self._fired[0]
        # Looked up first: once the event is acknowledged, a worker may free the queue.
        queue = self.queues.get(fired)
        self._acknowledge(fired, 1)
        return [queue] if queue else []


class CompletionQueue(_Handle, interface.CompletionQueue):
    def __init__(self, context: Any, entries: int, channel: CompletionChannel | None, vector: int) -> None:
        channel_pointer = channel.pointer if channel else ffi.NULL
        cq = _make(library().ibv_create_cq, context, entries, ffi.NULL, channel_pointer, vector)
        super().__init__(cq, library().ibv_destroy_cq)
        self._poll, self._notify = context.ops.poll_cq, context.ops.req_notify_cq
        self._entries = ffi.new("struct ibv_wc[]", POLL_BATCH)
        self._entry_bytes = memoryview(ffi.buffer(self._entries))
        self._siblings = channel.queues if channel else {}
        self._siblings[cq] = self

    def arm(self) -> None:
        _check(self._notify(self.pointer, 0))

    def poll(self) -> list[Completion]:
        count = self._poll(self.pointer, POLL_BATCH, self._entries)
        if count == 1:
            return [_COMPLETION.unpack_from(self._entry_bytes)]
        if not count:
            return []
        if count < 0:
            raise _error(errno.EIO)
        return list(_COMPLETION.iter_unpack(self._entry_bytes[: count * _COMPLETION.size]))

    def close(self) -> None:
        self._siblings.pop(self.pointer, None)
        super().close()


def _addresses(structs: Any) -> range:
    start, size_bytes = address_of(structs), ffi.sizeof(structs)
    return range(start, start + size_bytes, size_bytes // len(structs))


@functools.cache
def _stride(kind: str, member: str, code: str) -> slice:
    word_bytes = struct.calcsize(code)
    offset = ffi.offsetof(f"struct {kind}", *member.split("."))
    return slice(offset // word_bytes, None, ffi.sizeof(f"struct {kind}") // word_bytes)


def _column(structs: Any, kind: str, member: str, code: Literal["Q", "I"]) -> memoryview:
    """One member of every struct in an array, so that all can be set at once."""
    return memoryview(structs).cast(code)[_stride(kind, member, code)]


class _Ring:
    """Work requests chained in a circle, each with its one scatter entry. A post cuts the circle for a moment."""

    def __init__(self, kind: str, request: bytes, spans: Sequence[Span], length: int) -> None:
        entries = bytearray().join([_SGE.pack(0, length, lkey) * len(addresses) for addresses, lkey in spans])
        self.size = len(entries) // _SGE.size
        self.length = length
        self.entries = ffi.from_buffer("struct ibv_sge[]", entries)
        self.requests = ffi.from_buffer(f"struct {kind}[]", requests := bytearray(request) * self.size)
        self.rejected = ffi.new(f"struct {kind} **")
        self.entry_addresses = _addresses(self.entries)
        self.lengths = _column(entries, "ibv_sge", "length", "I")
        starts = array(_POINTER, _addresses(self.requests))
        _column(entries, "ibv_sge", "addr", "Q")[:] = array("Q", itertools.chain(*(each for each, _ in spans)))
        _column(requests, kind, "next", _POINTER)[:] = starts[1:] + starts[:1]
        _column(requests, kind, "sg_list", _POINTER)[:] = array(_POINTER, self.entry_addresses)


def addresses_from(base: int, offsets: "array[int]") -> memoryview:
    """`base` plus each offset. All are added as one long number, and since each sum fits its 64 bits, none carries."""
    ones, numbers = (int.from_bytes(each, sys.byteorder) for each in (array("Q", [1]) * len(offsets), offsets))
    return memoryview((numbers + base * ones).to_bytes(8 * len(offsets), sys.byteorder)).cast("Q")


class _Chain(_Ring):
    """For reads and writes. A provider copies what is posted, so each post fills the same requests anew."""

    def __init__(self, size: int) -> None:
        super().__init__("ibv_send_wr", _SEND.pack(0, 0, 1, 0, 0), [(range(size), 0)], 0)
        entries, requests = ffi.buffer(self.entries), ffi.buffer(self.requests)
        self.local_addresses = _column(entries, "ibv_sge", "addr", "Q")
        self.remote_addresses = _column(requests, "ibv_send_wr", "wr.rdma.remote_addr", "Q")
        self._shared_columns = [
            _column(requests, "ibv_send_wr", "opcode", "I"),
            _column(entries, "ibv_sge", "lkey", "I"),
            _column(requests, "ibv_send_wr", "wr.rdma.rkey", "I"),
        ]
        self._shared: tuple[bool, int, int] | None = None

    def set_for_all(self, write: bool, lkey: int, rkey: int) -> None:
        if self._shared != (write, lkey, rkey):
            self._shared = write, lkey, rkey
            opcode = library().IBV_WR_RDMA_WRITE if write else library().IBV_WR_RDMA_READ
            for column, value in zip(self._shared_columns, (opcode, lkey, rkey), strict=True):
                column[:] = array("I", [value]) * self.size


class QueuePair(_Handle, interface.QueuePair):
    def __init__(self, context: "Context", pd: "ProtectionDomain", cq: CompletionQueue, caps: Caps) -> None:
        verbs = library()
        asked = ffi.new("struct ibv_qp_init_attr *")
        asked.send_cq = asked.recv_cq = cq.pointer
        asked.qp_type = verbs.IBV_QPT_RC
        asked.cap = (caps.send_wr, caps.recv_wr, caps.send_sge, caps.recv_sge, caps.inline)
        super().__init__(_make(verbs.ibv_create_qp, pd.pointer, asked), verbs.ibv_destroy_qp)
        real = asked.cap
        self.number = self.pointer.qp_num
        self.caps = Caps(real.max_send_wr, real.max_recv_wr, real.max_inline_data, real.max_send_sge, real.max_recv_sge)
        self._post_send, self._post_receive = context.pointer.ops.post_send, context.pointer.ops.post_recv
        self._signalled, self._inline = verbs.IBV_SEND_SIGNALED, verbs.IBV_SEND_INLINE
        self._send_opcode = verbs.IBV_WR_SEND
        self._rejected = ffi.new("struct ibv_send_wr **")
        # It stands in for the last request of each post, which differs from the ring's own in its flags.
        self._last = ffi.new("struct ibv_send_wr *")
        self._last_bytes = ffi.buffer(self._last)
        self._chain: _Chain | None = None

    def _modify(self, mask: int, **attributes: object) -> None:
        verbs = library()
        _check(
            verbs.ibv_modify_qp(self.pointer, ffi.new("struct ibv_qp_attr *", attributes), verbs.IBV_QP_STATE | mask)
        )

    def prepare(self, port: int, pkey_index: int = 0) -> None:
        verbs = library()
        self._port = port
        self._modify(
            verbs.IBV_QP_PKEY_INDEX | verbs.IBV_QP_PORT | verbs.IBV_QP_ACCESS_FLAGS,
            qp_state=verbs.IBV_QPS_INIT,
            port_num=port,
            pkey_index=pkey_index,
            qp_access_flags=Access.REMOTE_READ | Access.REMOTE_WRITE,
        )

    def connect(self, path: PathAttributes) -> None:
        verbs = library()
        route = {
            "dgid": {"raw": path.remote_gid},
            "sgid_index": path.gid_index,
            "hop_limit": HOP_LIMIT,
            "traffic_class": path.traffic_class,
        }
        self._modify(
            verbs.IBV_QP_AV
            | verbs.IBV_QP_PATH_MTU
            | verbs.IBV_QP_DEST_QPN
            | verbs.IBV_QP_RQ_PSN
            | verbs.IBV_QP_MAX_DEST_RD_ATOMIC
            | verbs.IBV_QP_MIN_RNR_TIMER,
            qp_state=verbs.IBV_QPS_RTR,
            path_mtu=path.mtu.bit_length() - 8,
            dest_qp_num=path.remote_qp,
            rq_psn=path.remote_psn,
            max_dest_rd_atomic=path.reads,
            min_rnr_timer=1,
            ah_attr={
                "grh": route,
                "is_global": path.is_global,
                "dlid": path.remote_lid,
                "sl": path.service_level,
                "port_num": self._port,
            },
        )
        self._modify(
            verbs.IBV_QP_TIMEOUT
            | verbs.IBV_QP_RETRY_CNT
            | verbs.IBV_QP_RNR_RETRY
            | verbs.IBV_QP_SQ_PSN
            | verbs.IBV_QP_MAX_QP_RD_ATOMIC,
            qp_state=verbs.IBV_QPS_RTS,
            timeout=ACK_TIMEOUT_EXPONENT,
            retry_cnt=TRANSPORT_RETRIES,
            rnr_retry=path.rnr_retries,
            sq_psn=path.psn,
            max_rd_atomic=path.reads,
        )

    def build_receive_ring(self, spans: Sequence[Span], length: int) -> None:
        self._receives = _Ring("ibv_recv_wr", _RECEIVE.pack(RECEIVE_ID, 1), spans, length)

    def build_send_ring(self, spans: Sequence[Span], length: int) -> None:
        self._sends = _Ring("ibv_send_wr", _SEND.pack(0, 0, 1, self._send_opcode, 0), spans, length)

    def post_receives(self, first: int, count: int) -> None:
        ring = self._receives
        last = ring.requests[(first + count - 1) % ring.size]
        after, last.next = last.next, ffi.NULL
        result = self._post_receive(self.pointer, ring.requests + first, ring.rejected)
        last.next = after
        _check(result)

    def post_sends(self, first: int, count: int, last_length: int, wr_id: int | None, inline: bool) -> None:
        ring = self._sends
        slot = (first + count - 1) % ring.size
        flags = (self._inline if inline else 0) | (0 if wr_id is None else self._signalled)
        _SEND.pack_into(self._last_bytes, 0, wr_id or 0, ring.entry_addresses[slot], 1, self._send_opcode, flags)
        ring.lengths[slot] = last_length
        if count == 1:
            result = self._post_send(self.pointer, self._last, self._rejected)
        else:
            before = ring.requests[(slot - 1) % ring.size]
            after, before.next = before.next, self._last
            result = self._post_send(self.pointer, ring.requests + first, self._rejected)
            before.next = after
        ring.lengths[slot] = ring.length
        _check(result)

    def post_transfers(
        self, write: bool, pieces: Columns, local: Block, remote_address: int, rkey: int, wr_id: int
    ) -> None:
        (local_offsets, remote_offsets, lengths), (address, lkey) = pieces, local
        if not self._chain or self._chain.size < len(lengths):
            self._chain = _Chain(len(lengths))
        chain, count = self._chain, len(lengths)
        chain.set_for_all(write, lkey, rkey)
        chain.local_addresses[:count] = addresses_from(address, local_offsets)
        chain.remote_addresses[:count] = addresses_from(remote_address, remote_offsets)
        chain.lengths[:count] = lengths
        last = chain.requests[count - 1]
        after, last.next, last.wr_id, last.send_flags = last.next, ffi.NULL, wr_id, self._signalled
        result = self._post_send(self.pointer, chain.requests, self._rejected)
        last.next, last.wr_id, last.send_flags = after, 0, 0
        _check(result)

    def _post_one(self, **members: object) -> None:
        request = ffi.new("struct ibv_send_wr *", {"send_flags": self._signalled, **members})
        _check(self._post_send(self.pointer, request, self._rejected))

    def post_bind(
        self,
        window: interface.MemoryWindow,
        region: interface.Region,
        address: int,
        length: int,
        access: Access,
        wr_id: int,
    ) -> None:
        mw, key = cast(MemoryWindow, window).pointer, interface.next_key(window.rkey)
        bind = {"mw": mw, "rkey": key, "bind_info": (cast(Region, region).pointer, address, length, access)}
        self._post_one(wr_id=wr_id, opcode=library().IBV_WR_BIND_MW, bind_mw=bind)
        # The provider finds the window by this field, and leaves it to the caller to keep it current.
        mw.rkey = window.rkey = key

    def post_invalidate(self, window: interface.MemoryWindow, wr_id: int) -> None:
        self._post_one(wr_id=wr_id, opcode=library().IBV_WR_LOCAL_INV, invalidate_rkey=window.rkey)

    def fail(self) -> None:
        self._modify(0, qp_state=library().IBV_QPS_ERR)


class ProtectionDomain(_Handle, interface.ProtectionDomain):
    def __init__(self, context: Any) -> None:
        super().__init__(_make(library().ibv_alloc_pd, context), library().ibv_dealloc_pd)


class Context(_Handle, interface.Context):
    """Opens a device by the kernel's number for it, which a rename does not change."""

    def __init__(self, index: int) -> None:
        verbs = library()
        forking.protect_registered_memory()
        with forks.postponed(), _devices() as devices:
            device = next((device for device in devices if verbs.ibv_get_device_index(device) == index), None)
            if device is None:
                raise OSError(errno.ENODEV, "libibverbs does not list the device: is its provider installed?")
            super().__init__(_make(verbs.ibv_open_device, device), self._close_device)
            forking.guard_device(self.pointer.cmd_fd, self.pointer.async_fd)
        try:
            found = ffi.new("struct ibv_device_attr *")
            _check(verbs.ibv_query_device(self.pointer, found))
            self.pd = self.create_domain()
        except OSError:
            super().close()
            raise
        reads = min(found.max_qp_rd_atom, found.max_qp_init_rd_atom)
        windows = found.device_cap_flags & (verbs.IBV_DEVICE_MEM_WINDOW_TYPE_2A | verbs.IBV_DEVICE_MEM_WINDOW_TYPE_2B)
        counts = found.max_qp, found.max_qp_wr, found.max_cqe, found.max_sge, found.max_mr
        max_mr_bytes = min(found.max_mr_size or NO_SIZE_LIMIT, NO_SIZE_LIMIT)
        self.limits = Limits(*counts, reads, bool(windows), max_mr_bytes, found.max_srq_wr)
        self._vectors = itertools.cycle(range(max(1, self.pointer.num_comp_vectors)))

    @staticmethod
    def _close_device(context: Any) -> int:
        with forks.postponed():
            forking.unguard_device(context.cmd_fd, context.async_fd)
            return int(library().ibv_close_device(context))

    def _port(self, number: int) -> Any:
        found = ffi.new("struct ibv_port_attr *")
        _check(library().ibv_query_port(self.pointer, number, found))
        return found

    def active_mtu(self, port: int) -> int:
        return 128 << int(self._port(port).active_mtu)

    def needs_grh(self, port: int) -> bool:
        verbs, found = library(), self._port(port)
        return bool(found.link_layer == verbs.IBV_LINK_LAYER_ETHERNET or found.flags & verbs.IBV_QPF_GRH_REQUIRED)

    def create_domain(self) -> ProtectionDomain:
        return ProtectionDomain(self.pointer)

    def register(self, memory: memoryview, access: Access, domain: interface.ProtectionDomain | None = None) -> Region:
        return Region(cast(ProtectionDomain, domain or self.pd).pointer, memory, access)

    def create_window(self) -> MemoryWindow:
        return MemoryWindow(self.pointer.ops, self.pd.pointer)

    def create_channel(self) -> CompletionChannel:
        return CompletionChannel(self.pointer)

    def create_cq(self, entries: int, channel: interface.CompletionChannel | None) -> CompletionQueue:
        return CompletionQueue(self.pointer, entries, cast(CompletionChannel | None, channel), next(self._vectors))

    def create_qp(
        self, cq: interface.CompletionQueue, caps: Caps, domain: interface.ProtectionDomain | None = None
    ) -> QueuePair:
        return QueuePair(self, cast(ProtectionDomain, domain or self.pd), cast(CompletionQueue, cq), caps)

    def close(self) -> None:
        try:
            self.pd.close()
        finally:
            # Closing the device frees whatever a failed destroy left behind, and lets a removal finish.
            super().close()
