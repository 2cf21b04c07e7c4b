"""What our own code costs on an adapter that takes no time."""

import asyncio
import contextlib
import os
import random
import time
from collections.abc import AsyncIterator, Callable, Iterator
from functools import partial

import numpy as np

import rdmad
from benchmarks import flows, standin
from benchmarks.flows import MIB
from benchmarks.harness import Line
from benchmarks.standin import BUILT, HOST, Adapter
from tests.support.daemon import device
from tests.support.unmodified import running, under_run

PIECES, PIECE_BYTES, CALLS = 10_000, 16 << 10, 10
DEEP_SEND_WR = 1024
MESSAGES = 500
RUN_DEPTH = 128
ROUNDS = 21


def _stopwatch(library: Adapter, count: int) -> Callable[[], float]:
    """The result gives the process's CPU time for each of `count`, in µs, less the time spent in place of hardware."""

    def used_ns() -> int:
        return time.process_time_ns() - library.instant_adapter_ns()

    started = used_ns()
    return lambda: (used_ns() - started) / count / 1e3


def _memcpy_us(size_bytes: int, count: int) -> Callable[[], float]:
    source, target = (memoryview(bytearray(b"x") * size_bytes) for _ in range(2))

    def copy() -> float:
        started = time.process_time_ns()
        for _ in range(count):
            target[:] = source
        return (time.process_time_ns() - started) / count / 1e3

    return copy


def _between(library: Adapter, serve: Callable, use: Callable, **request: int) -> contextlib.AbstractContextManager:
    async def client(port: int) -> AsyncIterator[float]:
        connection = await rdmad.connect(HOST, port, **request)
        async for figure in use(connection):
            flows.require(connection, "rdma")
            yield figure

    return standin.between(library, serve, client, **request)


async def _expose(connection: rdmad.Connection) -> None:
    async with connection.expose(bytearray(PIECES * PIECE_BYTES), writable=True) as window:
        await connection.send(window.token)
        await asyncio.Event().wait()


async def _write(library: Adapter, form: Callable, connection: rdmad.Connection) -> AsyncIterator[float]:
    token, source = await connection.recv(), bytearray(PIECES * PIECE_BYTES)
    places = [random.Random(seed).sample(range(0, len(source), PIECE_BYTES), PIECES) for seed in range(2)]
    pieces = form([(local, remote, PIECE_BYTES) for local, remote in zip(*places, strict=True)])
    async with await rdmad.register(source):
        while True:
            took = _stopwatch(library, CALLS)
            for _ in range(CALLS):
                await connection.write_many(token, source, pieces)
            assert not connection.stats().streamed_bytes
            yield took()


async def _receive(library: Adapter, connection: rdmad.Connection) -> None:
    while True:
        took = _stopwatch(library, MESSAGES)
        for _ in range(MESSAGES):
            await connection.recv()
        await connection.send(b"%f" % took())


async def _send(library: Adapter, is_for_sender: bool, connection: rdmad.Connection) -> AsyncIterator[float]:
    message = os.urandom(MIB)
    while True:
        took = _stopwatch(library, MESSAGES)
        for _ in range(MESSAGES):
            await connection.send(message)
        receivers = float(await connection.recv())
        yield took() if is_for_sender else receivers


def _library_lines(library: Adapter) -> Iterator[Line]:
    copy = _memcpy_us(PIECES * PIECE_BYTES, 1)
    for what, form, send_wr in (
        ("prepared once", rdmad.Pieces, DEEP_SEND_WR),
        ("as an array", np.array, DEEP_SEND_WR),
        ("as a list", list, DEEP_SEND_WR),
        ("as an array", np.array, 64),
    ):
        with _between(library, _expose, partial(_write, library, form), send_wr=send_wr) as ours:
            what = f"CPU for `write_many`, 10,000 pieces of 16 KiB {what}, `send_wr={send_wr}`"
            yield Line(f"No-time adapter: {what}", "µs", ours, copy, 0.15, 0.05, rounds=ROUNDS)
    copy = _memcpy_us(MIB, MESSAGES)
    for blocks, request in (("default", {}), ("64 KiB", {"block_size": 65_536})):
        for end in ("sender", "receiver"):
            use = partial(_send, library, end == "sender")
            with _between(library, partial(_receive, library), use, **request) as ours:
                what = f"the {end}'s CPU for a 1 MiB message, with {blocks} blocks"
                yield Line(f"No-time adapter: {what}", "µs", ours, copy, 4, 1.5, rounds=ROUNDS)


def _run_lines() -> Iterator[Line]:
    start = partial(running, BUILT / "posts", RUN_DEPTH)
    for what, flags in (("a QP that fits", []), ("elastic at an eighth of the depth", ["--max-depth", RUN_DEPTH // 8])):
        with start(env=under_run(*flags)) as ours, start() as alone:
            sides = [lambda program=program: float(program.say()) for program in (ours, alone)]
            yield Line(f"No-time adapter, under run: a post and its poll, {what}", "ns", *sides, rounds=ROUNDS)
            assert ("is elastic" in ours.communicate()[1]) == bool(flags)


def lines() -> Iterator[Line]:
    with standin.in_use('pool.limit = "1GiB"\nsizing.spare_qps = 0\n' + device(windows=False)) as (library, _):
        yield from _library_lines(library)
        yield from _run_lines()
