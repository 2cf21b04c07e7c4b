"""Many connections at once, on a stand-in whose control path takes an adapter's time, against C by hand."""

import asyncio
import os
import subprocess
import time
from collections.abc import AsyncIterator, Iterator
from unittest import mock

import rdmad
from benchmarks import flows, standin
from benchmarks.harness import Line
from benchmarks.standin import BUILT, HOST
from tests.support.daemon import device, eventually

CONNECTIONS = 1000
ROOMY = 'sizing.queue_memory = "4GiB"\npool.limit = "4GiB"\n' + device()
# A slow machine takes over 10 s for so many, and by default a connection would then start on TCP.
PATIENT = {"fallback": False, "timeout": 300}


async def _connect_all(port: int) -> AsyncIterator[float]:
    async def greeted() -> rdmad.Connection:
        connection = await rdmad.connect(HOST, port, **PATIENT)
        assert await connection.recv() == flows.GREETING
        flows.require(connection, "rdma")
        return connection

    # The first opens the device, which the baseline too does before the clock starts.
    connections = [await greeted()]
    started = time.perf_counter()
    connections += await asyncio.gather(*(greeted() for _ in range(CONNECTIONS)))
    yield (time.perf_counter() - started) * 1e3


def _by_hand() -> float:
    return float(subprocess.check_output([BUILT / "by_hand", str(CONNECTIONS)]))


def lines() -> Iterator[Line]:
    with mock.patch.dict(os.environ, INSTANT_CONTROL_PATH="1"), standin.in_use(ROOMY) as (library, daemon):

        def ours() -> float:
            with standin.between(library, flows.greet, _connect_all, **PATIENT) as one_round:
                figure = one_round()
            eventually(daemon.is_empty)
            return figure

        yield Line(
            f"Stand-in with an adapter's times: {CONNECTIONS:,} connections at once", "ms", ours, _by_hand, 1.5, 0.5
        )
