"""The CPU that 1,000 idle connections take: the daemon, and one holder that has both ends of 500 pairs."""

import asyncio
import multiprocessing
import os
from functools import partial

import rdmad
from benchmarks.clients import cpu_percent, forked
from benchmarks.harness import Line
from tests.support.daemon import Daemon

PAIRS = 500
SECONDS = 3


def hold(socket_path, ready):
    async def main():
        listener, ends = await rdmad.listen("127.0.0.1", 0, block_size=64), []
        for _ in range(PAIRS):
            ends += [await rdmad.connect("127.0.0.1", listener.port, block_size=64), await listener.accept()]
        ready.set()
        await asyncio.Event().wait()

    os.environ["RDMAD_SOCKET"] = socket_path
    asyncio.run(main())


def lines():
    ready = multiprocessing.get_context("fork").Event()
    with Daemon() as daemon, forked(hold, daemon.socket, ready) as holder:
        assert ready.wait(120)
        assert daemon.get("/v1/status")["rdma_connections"] == 2 * PAIRS
        percent = partial(cpu_percent, (daemon.process.pid, holder.pid), SECONDS)
        yield Line("Idle with 1,000 connections", "% of a core", percent, None, 0.5, 0.1)
