"""The CPU that a command takes from its start to its end, against a Python that does nothing."""

import os
import statistics
import sys
from functools import partial
from unittest import mock

from benchmarks.harness import Line
from tests.support.daemon import BIN, Daemon, eventually

STARTS = 20


def cpu_ms(*command):
    def once():
        quiet = [(os.POSIX_SPAWN_OPEN, 1, os.devnull, os.O_WRONLY, 0)]
        _, status, usage = os.wait4(os.posix_spawn(command[0], command, os.environ, file_actions=quiet), 0)
        assert status == 0
        return (usage.ru_utime + usage.ru_stime) * 1000

    return statistics.mean(once() for _ in range(STARTS))


def lines():
    bare, rdmactl = partial(cpu_ms, sys.executable, "-c", ""), partial(cpu_ms, BIN / "rdmactl")
    with Daemon() as daemon, mock.patch.dict(os.environ, RDMAD_SOCKET=daemon.socket):
        eventually(lambda: daemon.get("/v1/findings"))
        yield Line("`rdmactl run -- true`", "ms", partial(rdmactl, "run", "--", "true"), bare, 3, 1.5)
        yield Line("The same with an option", "ms", partial(rdmactl, "run", "--quiet", "--", "true"), bare)
        yield Line("`rdmactl health`", "ms", partial(rdmactl, "health"), bare, 8, 4)
