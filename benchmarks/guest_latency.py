"""The time to connect and the round trip, against pyverbs by hand."""

import asyncio
import contextlib
import socket
import time
from collections.abc import AsyncIterator, Callable, Iterator
from functools import partial

import rdmad
from benchmarks import flows, guest_pyverbs
from benchmarks.guest_host import ADDRESS
from benchmarks.guest_pyverbs import MESSAGE
from benchmarks.harness import Line
from tests.support.daemon import Daemon, eventually

CONNECTS = 200
ROUND_TRIPS = 200


async def _greet(connection: rdmad.Connection) -> None:
    await connection.send(MESSAGE)
    await connection.recv()


async def _time_connects(port: int) -> AsyncIterator[float]:
    # The first opens the device, which the baseline too does before the clock starts.
    connections = [await rdmad.connect(ADDRESS, port)]
    started = time.perf_counter()
    for _ in range(CONNECTS):
        connections.append(connection := await rdmad.connect(ADDRESS, port))
        assert await connection.recv() == MESSAGE
        flows.require(connection, "rdma")
    yield (time.perf_counter() - started) / CONNECTS * 1e3


async def _echo(connection: rdmad.Connection) -> None:
    while True:
        await connection.send(await connection.recv())


async def _time_round_trips(port: int) -> AsyncIterator[float]:
    connection = await rdmad.connect(ADDRESS, port)
    while True:
        started = time.perf_counter()
        for _ in range(ROUND_TRIPS):
            await connection.send(MESSAGE)
            await connection.recv()
        flows.require(connection, "rdma")
        yield (time.perf_counter() - started) / ROUND_TRIPS * 1e6


def _by_hand(
    serve: Callable[[socket.socket], None], client: Callable[[int, int], AsyncIterator[float]], count: int
) -> contextlib.AbstractContextManager[flows.Round]:
    async def server() -> AsyncIterator[int]:
        listener = socket.create_server((ADDRESS, 0))
        asyncio.get_running_loop().call_soon(serve, listener)  # It never returns, so the port must go out first.
        yield listener.getsockname()[1]

    return flows.between(server, partial(client, count))


def _once(daemon: Daemon, start: Callable[[], contextlib.AbstractContextManager[flows.Round]]) -> float:
    """A round in processes of its own, so that it reuses no memory of another."""
    with start() as one_round:
        figure = one_round()
    eventually(daemon.is_empty)
    return figure


def lines(daemon: Daemon) -> Iterator[Line]:
    with (
        flows.between(flows.serving(ADDRESS, _echo), _time_round_trips) as ours,
        _by_hand(guest_pyverbs.echo, guest_pyverbs.time_round_trips, ROUND_TRIPS) as by_hand,
    ):
        yield Line("Guest: round trip at 64 B", "µs", ours, by_hand, 1.5, 1)
    ours = partial(_once, daemon, partial(flows.between, flows.serving(ADDRESS, _greet), _time_connects))
    by_hand = partial(_once, daemon, partial(_by_hand, guest_pyverbs.greet, guest_pyverbs.time_connects, CONNECTS))
    yield Line(f"Guest: from `connect` to the first message, {CONNECTS} connections", "ms", ours, by_hand, 2, 0.8)
