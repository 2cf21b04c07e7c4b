"""The library's real code on the libibverbs in `instant`. The daemon is on the simulator."""

import contextlib
import ctypes
import os
import subprocess
from collections.abc import AsyncIterator, Callable, Iterator
from pathlib import Path
from unittest import mock

from benchmarks import flows
from rdmad.client.rdma import adapter
from rdmad.verbs import abi, ibverbs
from tests.support.daemon import Daemon

BUILT = Path(__file__).parents[1] / "build/instant"
HOST = "127.0.0.1"

Adapter = ctypes.CDLL


@contextlib.contextmanager
def in_use(config: str) -> Iterator[tuple[Adapter, Daemon]]:
    subprocess.run(["make", "--silent", "instant-adapter"], cwd=BUILT.parents[1], check=True)
    library = ctypes.CDLL(BUILT / "libibverbs.so.1")
    library.instant_adapter_ns.restype = ctypes.c_uint64
    with (
        Daemon(config) as daemon,
        mock.patch.dict(os.environ, RDMAD_SOCKET=daemon.socket),
        mock.patch.object(abi, "library_name", str(BUILT / "libibverbs.so.1")),
        mock.patch.object(adapter, "_open", lambda device, stalls: ibverbs.Context(0)),
    ):
        yield library, daemon


def between(
    library: Adapter, serve: Callable, use: Callable[[int], AsyncIterator[float]], **request: int
) -> contextlib.AbstractContextManager[flows.Round]:
    async def server() -> AsyncIterator[int]:
        library.instant_choose_side(0)
        async for port in flows.serving(HOST, serve, **request)():
            yield port

    def client(port: int) -> AsyncIterator[float]:
        library.instant_choose_side(1)
        return use(port)

    return flows.between(server, client)
