"""The TCP fallback's one-way rate between two processes, against asyncio streams with a length prefix."""

import asyncio
import logging
import os
import struct
from collections.abc import AsyncIterator, Iterator
from functools import partial
from unittest import mock

from benchmarks import flows
from benchmarks.flows import MIB
from benchmarks.harness import Line
from tests.support.daemon import Daemon

HOST = "127.0.0.1"
# Messages in a round, by their size.
COUNTS = {64: 60_000, 1024: 50_000, 16 << 10: 15_000, 64 << 10: 6_000, MIB: 400}
# With the default of 64 KiB, the reader would pause its socket again and again.
STREAM_LIMIT_BYTES = 2 * MIB
# Below this a copy is cheaper than a second system call.
JOIN_BELOW_BYTES = 128 << 10

_LENGTH = struct.Struct("<I")


async def _stream_receiver(count: int) -> AsyncIterator[int]:
    async def serve(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        while True:
            for _ in range(count):
                (length,) = _LENGTH.unpack(await reader.readexactly(_LENGTH.size))
                await reader.readexactly(length)
            writer.write(b"!")

    server = await asyncio.start_server(serve, HOST, 0, limit=STREAM_LIMIT_BYTES)
    yield server.sockets[0].getsockname()[1]


async def _stream_sender(size_bytes: int, count: int, port: int) -> AsyncIterator[float]:
    reader, writer = await asyncio.open_connection(HOST, port)
    message = os.urandom(size_bytes)
    while True:
        rate = flows.start_rate(size_bytes * count)
        for _ in range(count):
            if size_bytes < JOIN_BELOW_BYTES:
                writer.write(_LENGTH.pack(len(message)) + message)
            else:
                writer.write(_LENGTH.pack(len(message)))
                writer.write(message)
            await writer.drain()
        await reader.readexactly(1)
        yield rate()


def lines() -> Iterator[Line]:
    logging.getLogger("rdmad").setLevel(logging.ERROR)  # It would warn of the fallback.
    # Until it has freed a large block, glibc maps and unmaps memory for each read. That would swamp both sides.
    bytearray(16 * MIB)
    with (
        Daemon('devices.exclude = ["*"]', simulate=False) as daemon,
        mock.patch.dict(os.environ, RDMAD_SOCKET=daemon.socket),
    ):
        for size_bytes, count in COUNTS.items():
            with (
                flows.sending(HOST, "tcp", size_bytes, count) as ours,
                flows.between(partial(_stream_receiver, count), partial(_stream_sender, size_bytes, count)) as streams,
            ):
                what = f"TCP fallback, {flows.size_name(size_bytes)}"
                yield Line(what, "MiB/s", ours, streams, 0.8, 1.1, higher_is_better=True)
