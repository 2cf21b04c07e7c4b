"""The latency baselines: pyverbs by hand, with blocking calls and no event loop."""

import socket
import struct
import sys
import time
from collections.abc import AsyncIterator

from benchmarks.flows import GREETING
from benchmarks.guest_host import ADDRESS, DEVICE, GID_INDEX, PORT

# Debian's build, under our own interpreter, so that both sides of a line run on the same one.
sys.path.append("/usr/lib/python3/dist-packages")

from pyverbs import enums
from pyverbs.addr import GID, AHAttr, GlobalRoute
from pyverbs.cq import CQ, CompChannel
from pyverbs.device import Context
from pyverbs.mr import MR
from pyverbs.pd import PD
from pyverbs.qp import QP, QPAttr, QPCap, QPInitAttr
from pyverbs.wr import SGE, RecvWR, SendWR

# What rdmad grants by default.
SEND_WR, RECV_WR, BLOCK_BYTES = 64, 192, 4096
SIGNAL_EVERY = 16

_ENDPOINT = struct.Struct("<I39s")  # QP number, GID as text


class Device:
    """All that a process needs only once."""

    def __init__(self) -> None:
        self.context = Context(name=DEVICE)
        self.pd = PD(self.context)
        self.channel = CompChannel(self.context)
        self.gid = self.context.query_gid(PORT, GID_INDEX).gid.encode()
        self.mtu = self.context.query_port(PORT).active_mtu


class End:
    """It posts one receive, where rdmad posts its whole ring."""

    def __init__(self, device: Device, sock: socket.socket) -> None:
        sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self.socket = sock
        self._channel = device.channel
        self._mr = mr = MR(device.pd, (SEND_WR + RECV_WR) * BLOCK_BYTES, enums.IBV_ACCESS_LOCAL_WRITE)
        self._cq = cq = CQ(device.context, SEND_WR + RECV_WR, None, device.channel)
        caps = QPCap(max_send_wr=SEND_WR, max_recv_wr=RECV_WR, max_inline_data=len(GREETING))
        self._qp = QP(device.pd, QPInitAttr(qp_type=enums.IBV_QPT_RC, scq=cq, rcq=cq, cap=caps, sq_sig_all=0))
        self._receive = RecvWR(sg=[SGE(mr.buf + BLOCK_BYTES, BLOCK_BYTES, mr.lkey)], num_sge=1)
        self._quiet, self._signalled = (
            SendWR(sg=[SGE(mr.buf, len(GREETING), mr.lkey)], num_sge=1, send_flags=enums.IBV_SEND_INLINE | flags)
            for flags in (0, enums.IBV_SEND_SIGNALED)
        )
        self._sent = 0
        attributes = QPAttr(port_num=PORT)
        self._qp.to_init(attributes)
        self._qp.post_recv(self._receive)
        cq.req_notify()
        sock.sendall(_ENDPOINT.pack(self._qp.qp_num, device.gid))
        attributes.dest_qp_num, gid = _ENDPOINT.unpack(sock.recv(_ENDPOINT.size, socket.MSG_WAITALL))
        route = GlobalRoute(dgid=GID(gid.decode()), sgid_index=GID_INDEX)
        attributes.ah_attr = AHAttr(port_num=PORT, is_global=1, gr=route)
        attributes.path_mtu = device.mtu
        attributes.timeout, attributes.retry_cnt, attributes.rnr_retry = 17, 7, 7
        self._qp.to_rts(attributes)

    def send(self, message: bytes) -> None:
        self._mr.write(message, len(message))
        self._sent += 1
        self._qp.post_send(self._quiet if self._sent % SIGNAL_EVERY else self._signalled)

    def recv(self) -> bytes:
        cq, message = self._cq, None
        while message is None:
            self._channel.get_cq_event(cq)
            cq.ack_events(1)
            cq.req_notify()
            for completion in cq.poll(2)[1]:
                assert completion.status == enums.IBV_WC_SUCCESS
                if completion.opcode == enums.IBV_WC_RECV:
                    message = self._mr.read(completion.byte_len, BLOCK_BYTES)
                    self._qp.post_recv(self._receive)
        return message


def _connect(device: Device, port: int) -> End:
    sock = socket.socket()
    sock.connect((ADDRESS, port))
    return End(device, sock)


def _accept(device: Device, listener: socket.socket) -> End:
    return End(device, listener.accept()[0])


def greet(listener: socket.socket) -> None:
    """Sends each connection its first message, once the peer says that its QP is ready."""
    device, ends = Device(), []
    while True:
        ends.append(end := _accept(device, listener))
        end.socket.recv(1)
        end.send(GREETING)


async def time_connects(count: int, port: int) -> AsyncIterator[float]:
    device, ends = Device(), []
    while True:
        started = time.perf_counter()
        for _ in range(count):
            ends.append(end := _connect(device, port))
            end.socket.sendall(b"!")
            assert end.recv() == GREETING
        yield (time.perf_counter() - started) / count * 1e3


def echo(listener: socket.socket) -> None:
    end = _accept(Device(), listener)
    end.socket.sendall(b"!")
    while True:
        end.send(end.recv())


async def time_round_trips(count: int, port: int) -> AsyncIterator[float]:
    end = _connect(Device(), port)
    end.socket.recv(1)
    while True:
        started = time.perf_counter()
        for _ in range(count):
            end.send(GREETING)
            end.recv()
        yield (time.perf_counter() - started) / count * 1e6
