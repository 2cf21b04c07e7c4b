"""The lines that need a real kernel. tools/bench-guest runs them on Soft-RoCE."""

import importlib
import os
from collections.abc import Iterator

from benchmarks import guest_latency, guest_throughput
from benchmarks.guest_host import DEVICE
from benchmarks.harness import Line
from tests.kernel import links
from tests.support.daemon import Daemon, eventually


def lines() -> Iterator[Line]:
    # Once here, or each forked end would spend seconds on it.
    importlib.import_module("rdmad.verbs.ibverbs")
    with Daemon('pool.limit = "1GiB"', simulate=False) as daemon:
        eventually(lambda: links.usable(daemon, DEVICE))
        os.environ["RDMAD_SOCKET"] = daemon.socket
        yield from guest_latency.lines(daemon)
        yield from guest_throughput.lines()
