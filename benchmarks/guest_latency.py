"""The time to connect and the round trip, against pyverbs by hand."""

import asyncio
import contextlib
import socket
import threading
import time
from collections.abc import AsyncIterator, Callable, Iterator
from functools import partial

import rdmad.sync
from benchmarks import flows, guest_pyverbs
from benchmarks.flows import GREETING
from benchmarks.guest_host import ADDRESS, guest_daemon
from benchmarks.harness import Line
from tests.support.daemon import Daemon, eventually

CONNECTS = 200
# The guest's speed wanders from one second to the next, so the rounds are short and many.
ROUND_TRIPS, ROUND_TRIP_ROUNDS = 100, 41
PAUSE_SECONDS, PAUSED_ROUNDS, WARM_UP_CONNECTS = 0.6, 21, 3


async def _time_connects(port: int) -> AsyncIterator[float]:
    # The first opens the device, which the baseline too does before the clock starts.
    connections = [await rdmad.connect(ADDRESS, port)]
    started = time.perf_counter()
    for _ in range(CONNECTS):
        connections.append(connection := await rdmad.connect(ADDRESS, port))
        assert await connection.recv() == GREETING
        flows.require(connection, "rdma")
    yield (time.perf_counter() - started) / CONNECTS * 1e3


async def _time_each_connect(waits: bool, port: int) -> AsyncIterator[float]:
    connections = []
    while True:
        started = time.perf_counter()
        connections.append(await rdmad.connect(ADDRESS, port, wait_for_rdma=waits))
        assert await connections[-1].recv() == GREETING
        yield (time.perf_counter() - started) * 1e3
        flows.require(connections[-1], "rdma")


def _after_pause(one_round: flows.Round) -> float:
    """Whatever the other side has left to do in the background is done by then too."""
    time.sleep(PAUSE_SECONDS)
    return one_round()


async def _blocking_echo() -> AsyncIterator[int]:
    def echo(listener: rdmad.sync.Listener) -> None:
        for message in (connection := listener.accept()):
            connection.send(message)

    threading.Thread(target=echo, args=[listener := rdmad.sync.listen(ADDRESS, 0)], daemon=True).start()
    yield listener.port


async def _time_blocking_round_trips(port: int) -> AsyncIterator[float]:
    connection = rdmad.sync.connect(ADDRESS, port)
    while True:
        started = time.perf_counter()
        for _ in range(ROUND_TRIPS):
            connection.send(GREETING)
            connection.recv()
        flows.require(connection, "rdma")
        yield (time.perf_counter() - started) / ROUND_TRIPS * 1e6


async def _echo(connection: rdmad.Connection) -> None:
    while True:
        await connection.send(await connection.recv())


async def _time_round_trips(port: int) -> AsyncIterator[float]:
    connection = await rdmad.connect(ADDRESS, port)
    while True:
        started = time.perf_counter()
        for _ in range(ROUND_TRIPS):
            await connection.send(GREETING)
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


def _lines(daemon: Daemon) -> Iterator[Line]:
    by_hand = partial(_by_hand, guest_pyverbs.echo, guest_pyverbs.time_round_trips, ROUND_TRIPS)
    with flows.between(flows.serving(ADDRESS, _echo), _time_round_trips) as ours, by_hand() as theirs:
        yield Line("Guest: round trip at 64 B", "µs", ours, theirs, 2, 1, rounds=ROUND_TRIP_ROUNDS)
    with flows.between(_blocking_echo, _time_blocking_round_trips) as ours, by_hand() as theirs:
        yield Line("Guest: round trip at 64 B, with `rdmad.sync`", "µs", ours, theirs, 3, 1, rounds=ROUND_TRIP_ROUNDS)
    for how, waits, reach, aim in (("", True, 1.2, 0.5), (", with `wait_for_rdma=False`", False, 1, 0.3)):
        with (
            flows.between(flows.serving(ADDRESS, flows.greet), partial(_time_each_connect, waits)) as ours,
            _by_hand(guest_pyverbs.greet, guest_pyverbs.time_connects, 1) as theirs,
        ):
            sides = [partial(_after_pause, each) for each in (ours, theirs)]
            for side in sides * WARM_UP_CONNECTS:
                side()
            what = f"Guest: from `connect` to the first message, after a pause{how}"
            yield Line(what, "ms", *sides, reach, aim, rounds=PAUSED_ROUNDS)
    ours = partial(_once, daemon, partial(flows.between, flows.serving(ADDRESS, flows.greet), _time_connects))
    theirs = partial(_once, daemon, partial(_by_hand, guest_pyverbs.greet, guest_pyverbs.time_connects, CONNECTS))
    yield Line(f"Guest: from `connect` to the first message, {CONNECTS} back to back", "ms", ours, theirs, 3, 1)


def lines() -> Iterator[Line]:
    with guest_daemon() as daemon:
        yield from _lines(daemon)
