"""A real connection whose peer says what the fuzzer likes. It has no daemon, so no input can make it open a socket."""

import asyncio
import contextlib
import json
import os
import tempfile
import types
from unittest import mock

from rdmad.client.aio import driver
from rdmad.client.aio.connection import Connection
from rdmad.client.aio.options import Options
from rdmad.client.aio.tcp import Tcp
from rdmad.client.core import remote, wire
from rdmad.client.core.handshake import State
from rdmad.client.core.wire import PREFIX, SEGMENT, STATUS, Frame, Record
from rdmad.protocol.connections import Request
from rdmad.protocol.errors import AccessError, ConnectionLost

MAX_MESSAGE_BYTES = 200
TURNS = 6
NO_DAEMON = (f"{tempfile.gettempdir()}/rdmad-fuzz-{os.getpid()}/absent.sock",)
WRITABLE, READ_ONLY, THEIRS = (letter * remote.TOKEN_BYTES for letter in (b"w", b"r", b"t"))


class _Socket(asyncio.Transport):
    def __init__(self, protocol):
        super().__init__()
        self._protocol = protocol
        self._is_closing = False
        # What we say must parse too.
        self.write = wire.Splitter(dict.fromkeys(Frame, 1 << 20), lambda kind, body: None).feed

    def is_closing(self):
        return self._is_closing

    def get_write_buffer_size(self):
        return 0

    def write_eof(self):
        pass

    def abort(self):
        if not self._is_closing:
            self._is_closing = True
            asyncio.get_running_loop().call_soon(self._protocol.connection_lost, None)


class _Tcp(Tcp):
    async def open(self, peer_timeout_seconds):
        self.transport = _Socket(self)
        self.connection_made(self.transport)


def framed(kind, body):
    return PREFIX.pack(kind, len(body)) + body


def _segment(offset, data):
    return framed(Frame.SEGMENT, SEGMENT.pack(offset, 0, 0, 0) + data)


async def _hear(connection, data):
    tcp = connection._driver.tcp
    if not tcp.transport.is_closing():
        tcp.data_received(data)
    for _ in range(TURNS):
        await asyncio.sleep(0)


async def _hear_handshake(connection, lines):
    for number, line in enumerate(lines):
        await _hear(connection, framed(Frame.CONTROL if number else Frame.HELLO, line))


@contextlib.asynccontextmanager
async def _connection(is_connector=False):
    before, options = asyncio.all_tasks(), Options(Request(), 60, None, MAX_MESSAGE_BYTES, NO_DAEMON)
    sock = types.SimpleNamespace(shutdown=lambda how: None, close=lambda: None)
    with mock.patch.object(driver, "Tcp", _Tcp):
        driven = driver.Driver(sock, ("127.0.0.1", 1), options, is_connector=is_connector)
    connection = Connection(driven)
    (life,) = asyncio.all_tasks() - before
    await asyncio.sleep(0)
    try:
        yield connection
    finally:
        driven.tcp.transport.abort()
        await life
    assert driven.stream.is_over
    assert (driven.stream.error or "").isprintable()


def _handshake_lines(is_connector, endpoint=None):
    hello = {"protocol": "rdmad", "versions": [2], "connector": is_connector, "fallback": True}
    messages = [
        hello | {"max_message_bytes": 999, "window_bytes": 999},
        {"type": "propose", "epoch": 1, "gid": endpoint and "::1", "routed": False, "try_another_port": False},
        {"type": "offer", "epoch": 1, "endpoint": endpoint, "reason": "no_device"},
        {"type": "settled"},
    ]
    return [json.dumps(each).encode() for each in messages]


_GREETING = _handshake_lines(True)


async def _establish(connection):
    await _hear_handshake(connection, _GREETING)
    await connection._driver.changed.until(lambda: connection._driver.is_established)


async def handshake(data):
    """A line for each frame: the hello, then control messages. Both sides hear it."""
    for is_connector in (False, True):
        async with _connection(is_connector) as connection:
            await _hear_handshake(connection, data.split(b"\n")[:16])
            assert connection._driver.core.handshake.state is not State.GREETING
            assert not connection._driver.is_established or connection.transport == "tcp"


async def _outcome_of(chunks):
    async with _connection() as connection:
        await _establish(connection)
        await connection.send(b"something to acknowledge")
        stream, tcp = connection._stream, connection._driver.tcp
        for chunk in chunks:
            if not tcp.transport.is_closing():
                tcp.data_received(chunk)
        outcome = list(stream.messages), stream.peer_closed, stream.is_over
        await _hear(connection, b"")
    assert all(len(message) <= MAX_MESSAGE_BYTES for message in outcome[0])
    return outcome


def _rest_of_last_frame(stream):
    at = 0
    while at + PREFIX.size <= len(stream):
        at += PREFIX.size + PREFIX.unpack_from(stream, at)[1]
    return bytes(min(max(0, at - len(stream)), SEGMENT.size + wire.MAX_FRAME_DATA_BYTES))


async def frames(data):
    """A chunk size, then the socket's bytes after the handshake. How they are cut must make no difference."""
    size, stream = 1 + sum(data[:1]), data[1:]
    chunks = [stream[at : at + size] for at in range(0, len(stream), size)]
    # How soon an unfinished frame is acted on may depend on the cuts.
    rest = _rest_of_last_frame(stream)
    assert await _outcome_of([stream + rest]) == await _outcome_of([*chunks, rest])


async def tokens(data):
    """Records with one byte each of kind and length, heard with two windows open and a read and a write under way."""
    owned, landing = bytearray(96), bytearray(48)
    async with _connection() as connection:
        await _establish(connection)
        for token, start in ((WRITABLE, 16), (READ_ONLY, 48)):
            window = connection.expose(memoryview(owned)[start : start + 32], writable=token == WRITABLE)
            window.token = token
            await window
        calls = asyncio.gather(
            connection.read_into(THEIRS, memoryview(landing)[16:32]),
            connection.write(THEIRS, b"data", 4),
            connection.read(data[-remote.TOKEN_BYTES :], 0, 8),
            return_exceptions=True,
        )
        await _hear(connection, b"")
        while len(data) >= 2:
            kind, body, data = data[0], data[2 : 2 + data[1]], data[2 + data[1] :]
            await _hear(connection, _segment(connection._stream.received, framed(kind, body)))
    await connection.close()
    for result in await calls:
        if isinstance(result, BaseException) and not isinstance(result, AccessError | ConnectionLost):
            raise result
    assert not any(owned[:16] + owned[48:]), "the peer wrote outside the writable window"
    assert not any(landing[:16] + landing[32:]), "a read landed outside its buffer"


def _short(kind, body):
    return bytes([kind, len(body)]) + body


def _request(token, offset, length):
    return remote.REQUEST.pack(token, 1) + remote.PIECE.pack(offset, length)


_ENDPOINT = {"simulated": True, "gid": "fe80::1", "lid": 1, "mtu": 1024, "qp": 1, "psn": 1, "reads": 1, "recv_wr": 8}
_ENDPOINT |= {"block_size": 64, "has_other_ports": True}
_LATER = [b'{"type":"down","epoch":1,"reason":"port_down","detail":"x"}', b'{"type":"nudge"}']
_RECORDS = [
    (Record.WINDOW, remote.WINDOW.pack(THEIRS, 64, True, 1, 4096, 7) + remote.FURTHER_KEY.pack(32, 8192, 9)),
    *[(Record.RESULT, remote.DONE)] * 3,
    (Record.RESULT, remote.DONE + b"x" * 16),
    (Record.RESULT, remote.DONE),
    (Record.RESULT, remote.OUT_OF_RANGE),
    (Record.WRITE, _request(WRITABLE, 28, 4) + b"data"),
    (Record.WRITE, _request(WRITABLE, 29, 4) + b"data"),
    (Record.WRITE, _request(READ_ONLY, 0, 4) + b"data"),
    (Record.READ, _request(READ_ONLY, 0, 32)),
    (Record.REVOKED, THEIRS),
]

HANDSHAKE_SEEDS = [
    b"\n".join(_handshake_lines(is_connector, endpoint) + _LATER)
    for is_connector in (True, False)
    for endpoint in (None, _ENDPOINT)
]
FRAME_SEEDS = [
    b"\5" + _segment(0, bytes(6))[:-4],
    b"\2" + _segment(0, framed(Record.MESSAGE, b"one") + framed(Record.MESSAGE, b"") + framed(Record.END, b"")),
    b"\0" + _segment(0, framed(Record.MESSAGE, b"again")[:7]) + _segment(0, framed(Record.MESSAGE, b"again")),
    b"\7" + framed(Frame.STATUS, STATUS.pack(1, 9, 9, 9)) + framed(Frame.CONTROL, _LATER[0]),
    *(b"\5" + _segment(0, framed(*record)) for record in _RECORDS),
]
TOKEN_SEEDS = [b"".join(_short(*record) for record in _RECORDS), *(_short(*record) for record in _RECORDS)]
