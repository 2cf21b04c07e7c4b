"""The shared suites, on each kind of simulated device and on TCP. tests/kernel runs them on a real one."""

import contextlib

import pytest

from tests.support.blocking import OnSync
from tests.support.connection_suite import ConnectionSuite
from tests.support.daemon import Daemon, device, eventually
from tests.support.remote_memory_suite import RemoteMemorySuite


@pytest.fixture(scope="module")
def daemon():
    with Daemon(device("mlx5") + device("rxe", "rxe") + device("mana", "mana")) as daemon:
        yield daemon


class OnSimulatedDevice(ConnectionSuite, RemoteMemorySuite):
    @pytest.fixture
    def connect(self, daemon, monkeypatch):
        monkeypatch.setenv("RDMAD_SOCKET", daemon.socket)

        @contextlib.asynccontextmanager
        async def connect(**options):
            async with self.pair(device=self.device, **options) as ends:
                assert [end.transport for end in ends] == ["rdma" if self.one_sided else "tcp"] * 2
                yield ends

        yield connect
        eventually(daemon.is_empty)  # A close does not wait for a daemon that a busy machine has held up.
        assert not any(holder["registered_bytes"] for holder in daemon.get("/v1/holders")["items"])


class TestWithWindows(OnSimulatedDevice):
    device = "mlx5"


class TestWithWindowsThatIgnoreTheirBounds(OnSimulatedDevice):
    device = "rxe"


class TestWithoutWindows(OnSimulatedDevice):
    device = "mana"


class TestOnTcp(OnSimulatedDevice):
    device = "absent"
    one_sided = False


class TestSyncWithWindows(OnSync, TestWithWindows):
    pass


class TestSyncWithoutWindows(OnSync, TestWithoutWindows):
    pass


class TestSyncOnTcp(OnSync, TestOnTcp):
    pass
