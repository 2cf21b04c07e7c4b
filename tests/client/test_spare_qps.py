"""A process that keeps connecting has QPs ready, and they cost nobody anything."""

import asyncio

import pytest

import rdmad.sync
from rdmad.client.grants import spare_qps
from rdmad.client.grants.calls import Calls
from tests.support.daemon import device
from tests.support.pairs import exchange, on, pair, spy, until
from tests.support.spares import spares_of, warmed_up


async def test_both_ends_take_a_spare_in_one_call_each_and_the_spares_go_when_idle(start_daemon, monkeypatch):
    daemon = start_daemon(device())
    monkeypatch.setattr(spare_qps, "IDLE_SECONDS", 3)
    async with warmed_up(daemon):
        assert daemon.get("/v1/devices/sim0")["qps"] == 4 + 4
        assert daemon.get("/v1/connections")["total"] == 4
        calls = spy(monkeypatch, Calls, "setup_call")
        async with pair() as ends:
            await exchange(*ends)
            assert [end.transport for end in ends] == ["rdma"] * 2
            assert [method for _, method, _ in calls] == ["TakeSpareQp"] * 2
            assert [daemon.show({"id": end.grant.id})["state"] for end in ends] == ["active"] * 2
        await until(lambda: not spares_of(daemon))
        assert daemon.get("/v1/devices/sim0")["qps"] == 4
    await until(lambda: daemon.is_empty() and not spares_of(daemon))


async def test_one_connection_makes_none(start_daemon, monkeypatch):
    start_daemon(device())
    calls = spy(monkeypatch, Calls, "call")
    async with pair():
        await asyncio.sleep(3 * spare_qps.REFILL_AFTER_SECONDS)
    assert "OpenSpareQps" not in [method for _, method, _ in calls]


async def test_a_request_of_another_kind_gets_its_own_depths(start_daemon):
    daemon = start_daemon(device())
    async with warmed_up(daemon), pair(send_wr=20) as ends:
        assert [end.grant.send_wr for end in ends] == [20, 20]
        await until(lambda: not spares_of(daemon))


@pytest.mark.parametrize("trouble", ["restart", "flap", "removal"])
async def test_spares_that_trouble_has_spoilt_are_not_used(start_daemon, trouble):
    daemon = start_daemon(device())
    async with warmed_up(daemon) as earlier:
        if trouble == "restart":
            daemon.kill()
            daemon.start()
        else:
            daemon.fault("sim0", "port_down" if trouble == "flap" else "remove")
            daemon.fault("sim0", "restore")
        async with pair() as ends:
            await on("rdma", [*ends, *earlier])
            await exchange(*ends)
    await until(daemon.is_empty)


async def test_a_fault_is_met_by_the_next_connection(start_daemon):
    daemon = start_daemon(device())
    async with warmed_up(daemon):
        daemon.fault("sim0", "fail_create", count=1)
        async with pair() as ends:
            assert sorted(end.grant.send_wr for end in ends) == [32, 64]


async def test_a_connection_from_a_spare_lives_through_a_restart_and_a_failover(start_daemon):
    daemon = start_daemon(device())
    async with warmed_up(daemon), pair() as ends:
        daemon.kill()
        daemon.start()
        assert {end.grant.id for end in ends} < {each["id"] for each in daemon.get("/v1/connections")["items"]}
        for fault, transport in (("port_down", "tcp"), ("restore", "rdma")):
            daemon.fault("sim0", fault)
            await on(transport, ends)
            await exchange(*ends)


def test_a_loop_that_ends_leaves_none_behind_while_another_goes_on(start_daemon):
    daemon = start_daemon(device())

    async def connect_for_a_while():
        async with warmed_up(daemon):
            assert spares_of(daemon)

    with rdmad.sync.listen("127.0.0.1", 0) as listener, rdmad.sync.connect("127.0.0.1", listener.port):
        asyncio.run(connect_for_a_while())
        assert not spares_of(daemon)
