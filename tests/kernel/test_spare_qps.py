import pytest

from rdmad.client.grants import spare_qps
from rdmad.client.grants.calls import Calls
from tests.support.pairs import exchange, on, pair, spy, until
from tests.support.spares import spares_of, warmed_up


@pytest.mark.parametrize("waits", [True, False])
async def test_a_connection_on_spares_carries_messages_and_the_rest_are_destroyed(daemon, address, monkeypatch, waits):
    monkeypatch.setattr(spare_qps, "IDLE_SECONDS", 15)
    async with warmed_up(daemon, address):
        calls = spy(monkeypatch, Calls, "setup_call")
        monkeypatch.setattr(spare_qps, "IDLE_SECONDS", 1)
        async with pair(address, connector={"wait_for_rdma": waits}) as ends:
            await exchange(*ends)
            await on("rdma", ends)
            await exchange(*ends, bytes(range(256)) * 400)
            assert [method for _, method, _ in calls] == ["TakeSpareQp"] * 2
    await until(lambda: not spares_of(daemon))
    await until(lambda: not any(holder["qps"] for holder in daemon.get("/v1/holders")["items"] if holder["pid"]))
