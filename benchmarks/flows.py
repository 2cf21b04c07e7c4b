"""Traffic between two forked processes. The server yields its port, and the client a figure for each round."""

import asyncio
import contextlib
import os
import time
from collections.abc import AsyncIterator, Callable, Iterator
from functools import partial
from typing import Any

import rdmad
from tests.support.holders import Forked

MIB = 1 << 20
GREETING = bytes(64)

Round = Callable[[], float]


def size_name(size_bytes: int) -> str:
    for unit, unit_bytes in (("MiB", MIB), ("KiB", 1024)):
        if size_bytes >= unit_bytes:
            return f"{size_bytes // unit_bytes} {unit}"
    return f"{size_bytes} B"


def start_rate(total_bytes: int) -> Callable[[], float]:
    """The result gives MiB/s from now until it is called."""
    started = time.perf_counter()
    return lambda: total_bytes / MIB / (time.perf_counter() - started)


@contextlib.contextmanager
def between(server: Callable[[], AsyncIterator[int]], client: Callable[[int], AsyncIterator[float]]) -> Iterator[Round]:
    with Forked(server) as far, Forked(partial(client, next(far))) as near:
        yield partial(next, near)
        far.kill()  # First, or it would complain of a lost peer.


def serving(host: str, serve: Callable[[rdmad.Connection], Any], **request: Any) -> Callable[[], AsyncIterator[int]]:
    """A server that runs the coroutine function for each connection."""

    async def accept(listener: rdmad.Listener, group: asyncio.TaskGroup) -> None:
        async for connection in listener:
            group.create_task(serve(connection))

    async def server() -> AsyncIterator[int]:
        async with await rdmad.listen(host, 0, **request) as listener, asyncio.TaskGroup() as group:
            group.create_task(accept(listener, group))
            yield listener.port

    return server


async def greet(connection: rdmad.Connection) -> None:
    await connection.send(GREETING)
    await connection.recv()


def require(connection: rdmad.Connection, transport: str) -> None:
    assert connection.transport == transport, connection.grant.detail


def sending(
    host: str, transport: str, size_bytes: int, count: int, **request: Any
) -> contextlib.AbstractContextManager[Round]:
    """A round gives MiB/s, and ends when the receiver says that it has read every message."""

    async def receive(connection: rdmad.Connection) -> None:
        while True:
            for _ in range(count):
                await connection.recv()
            await connection.send(b"!")

    async def send(port: int) -> AsyncIterator[float]:
        connection = await rdmad.connect(host, port, **request)
        message = os.urandom(size_bytes)
        while True:
            rate = start_rate(size_bytes * count)
            for _ in range(count):
                await connection.send(message)
            await connection.recv()
            require(connection, transport)
            yield rate()

    return between(serving(host, receive, **request), send)
