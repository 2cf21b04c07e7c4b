"""A stranger or a liar costs only its own connection."""

import asyncio
import json

import pytest

import rdmad
from rdmad.client.core.stream import CREDIT_BYTES
from rdmad.client.core.wire import PREFIX, SEGMENT, STATUS, Frame, Record
from rdmad.client.rdma.path import RdmaPath
from tests.support.daemon import device
from tests.support.pairs import exchange, pair, path_of, until

HELLO = {
    "protocol": "rdmad",
    "versions": [2],
    "connector": True,
    "max_message_bytes": 99,
    "window_bytes": 99,
    "fallback": True,
}
ENDPOINT = {
    "simulated": True,
    "gid": "::1",
    "lid": 1,
    "mtu": 1024,
    "qp": 1,
    "psn": 1,
    "reads": 1,
    "block_size": 64,
    "has_other_ports": False,
}


def frame(kind, body):
    body = body if isinstance(body, bytes) else json.dumps(body).encode()
    return PREFIX.pack(kind, len(body)) + body


PROPOSAL = frame(Frame.HELLO, HELLO) + frame(
    Frame.CONTROL, {"type": "propose", "epoch": 1, "gid": "::1", "routed": False, "try_another_port": False}
)
OPENINGS = {
    "http": b"GET / HTTP/1.1\r\n\r\n",
    "one byte": b"\n",
    "silence": b"",
    "huge hello": PREFIX.pack(Frame.HELLO, 1 << 31),
    "not json": frame(Frame.HELLO, b"\xff"),
    "later version": frame(Frame.HELLO, HELLO | {"versions": [99]}),
    "silent after hello": frame(Frame.HELLO, HELLO),
    "silent with our QP made": PROPOSAL,
    "no depth": PROPOSAL + frame(Frame.CONTROL, {"type": "offer", "epoch": 1, "endpoint": ENDPOINT | {"recv_wr": 0}}),
    "absent QP": PROPOSAL + frame(Frame.CONTROL, {"type": "offer", "epoch": 1, "endpoint": ENDPOINT | {"recv_wr": 9}}),
}


async def test_strangers_are_cut_off_within_the_deadline_while_others_connect(start_daemon):
    daemon = start_daemon()

    async def intrude(port, opening):
        reader, writer = await asyncio.open_connection("127.0.0.1", port)
        writer.write(opening)
        await asyncio.gather(reader.read(), return_exceptions=True)
        writer.close()

    async with await rdmad.listen("127.0.0.1", 0, timeout=2) as listener:
        strangers = asyncio.gather(*(intrude(listener.port, opening) for opening in OPENINGS.values()))
        async with await rdmad.connect("127.0.0.1", listener.port) as near, await listener.accept() as far:
            await strangers
            await exchange(near, far)
            assert near.transport == "rdma"
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(listener.accept(), 0.01)
    await until(daemon.is_empty)


@pytest.mark.parametrize(
    ("answer", "words"),
    [
        (b"SSH-2.0-OpenSSH\r\n", "does not speak rdmad's protocol"),
        (frame(Frame.HELLO, HELLO | {"connector": False, "versions": [8, 9]}), r"speaks versions \[8, 9\]"),
        (b"", "within 1 s"),
    ],
)
async def test_connecting_to_something_else_says_so(answer, words):
    writers = []
    async with await asyncio.start_server(
        lambda _, writer: (writers.append(writer), writer.write(answer)), "127.0.0.1", 0
    ) as server:
        with pytest.raises(rdmad.ConnectionLost, match=words):
            await rdmad.connect(*server.sockets[0].getsockname(), timeout=1)
        writers[0].close()


def segment(offset, data):
    return frame(Frame.SEGMENT, SEGMENT.pack(offset, 0, 0, 0) + data)


@pytest.mark.parametrize(
    ("lie", "words"),
    [
        (segment(0, PREFIX.pack(Record.MESSAGE, (64 << 20) + 1)), "announced 67108865 bytes"),
        (segment(5, b"x"), "gap"),
        (segment(0, frame(Record.MESSAGE, b"") * (CREDIT_BYTES // 64 + 1)), "without credit"),
        (frame(Frame.STATUS, STATUS.pack(0, 1000, 0, 0)), "never sent"),
        (frame(Frame.STATUS, STATUS.pack(0, 0, 1000, 0)), "never sent"),
        (frame(Frame.STATUS, STATUS.pack(1, 0, 0, 1 << 40)), "more receives than its queue holds"),
        (frame(Frame.STATUS, b"short"), "too short"),
        (segment(0, frame(Record.WRITE, bytes(16) + b"\xff" * 4)), "do not add up"),
        (segment(0, frame(Record.RESULT, b"\0")), "was not made"),
    ],
    ids=range(9),
)
async def test_a_peer_that_lies_loses_its_connection(start_daemon, lie, words):
    start_daemon()
    async with pair() as (liar, victim), pair() as bystanders:
        liar._driver.tcp.write([lie])
        await until(lambda: victim.closed)
        with pytest.raises(rdmad.ConnectionLost, match=words):
            async for _ in victim:
                pass
        await exchange(*bystanders)


async def test_a_peer_that_overstates_its_depth_costs_only_the_rdma_path(start_daemon, monkeypatch):
    start_daemon(device())
    endpoint = RdmaPath.endpoint
    monkeypatch.setattr(RdmaPath, "endpoint", lambda path: endpoint(path).model_copy(update={"recv_wr": 4096}))
    async with pair(recv_wr=4) as (near, far):
        path = path_of(near)
        await exchange(near, far, bytes(range(256)) * 1000)
        assert "RNR" in path.failure.detail
