"""What is slow costs only those who need it, and even they get TCP meanwhile."""

import asyncio
import signal

import pytest

import rdmad
from tests.support.daemon import device
from tests.support.pairs import exchange, on, pair, until


async def open_pairs(count, **options):
    async with await rdmad.listen("127.0.0.1", 0, **options) as listener:
        ends = await asyncio.gather(*(rdmad.connect("127.0.0.1", listener.port, **options) for _ in range(count)))
        return [*ends, *[await listener.accept() for _ in range(count)]]


def close_all(ends):
    return asyncio.gather(*(end.close() for end in ends))


@pytest.mark.parametrize("stage", ["open", "register", "create_cq", "create_qp", "modify_qp"])
async def test_a_hung_device_holds_up_only_those_who_name_it_and_they_move_up_later(start_daemon, stage):
    daemon = start_daemon(device("hung") + device("healthy"))
    daemon.fault("hung", "hang", stage=stage)
    stuck = await open_pairs(10, device="hung", timeout=3)
    assert {(end.transport, end.grant.reason) for end in stuck} == {("tcp", "busy")}
    async with pair(device="healthy") as ends:
        assert [end.transport for end in ends] == ["rdma"] * 2
    for end in stuck:
        await end.send(b"meanwhile")
    assert [await end.recv() for end in stuck] == [b"meanwhile"] * 20
    daemon.fault("hung", "restore")
    await on("rdma", stuck)
    await close_all(stuck)
    await until(daemon.is_empty)


async def test_those_who_name_no_device_pass_over_a_hung_one(start_daemon):
    daemon = start_daemon(device("a") + device("b"))
    daemon.fault("a", "hang")
    ends = await open_pairs(20)
    await on("rdma", ends)
    assert {end.grant.device for end in ends} == {"b"}
    await close_all(ends)
    await until(daemon.is_empty)


@pytest.mark.parametrize("ports", [1, 2])
@pytest.mark.parametrize("slow_end", ["connector", "acceptor"])
async def test_a_slow_device_gives_tcp_first_whichever_end_has_the_short_timeout(start_daemon, slow_end, ports):
    daemons = {role: start_daemon(device(ports=ports)) for role in ("connector", "acceptor")}
    daemons[slow_end].fault("sim0", "slow", seconds=2.5, stage="create_qp")
    timeouts = {role: 300 if role == slow_end else 2 for role in daemons}
    async with await rdmad.listen("127.0.0.1", 0, timeout=timeouts["acceptor"]) as listener:
        with pytest.MonkeyPatch.context() as patch:
            patch.setenv("RDMAD_SOCKET", daemons["connector"].socket)
            near = await rdmad.connect("127.0.0.1", listener.port, timeout=timeouts["connector"])
        async with near, await listener.accept() as far:
            assert [(end.transport, end.grant.reason) for end in (near, far)] == [("tcp", "busy")] * 2
            await exchange(near, far)
            await on("rdma", (near, far))
            await exchange(near, far)


async def test_without_fallback_a_hung_device_is_a_refusal_that_says_so(start_daemon):
    start_daemon(device()).fault("sim0", "hang")
    with pytest.raises(rdmad.Refused, match="waiting for the device") as raised:
        await open_pairs(1, fallback=False, timeout=4)
    assert raised.value.reason == "busy"


async def test_a_short_timeout_on_a_busy_device_does_not_give_the_daemon_up_for_the_others(start_daemon):
    daemon = start_daemon("admission.setups_per_device = 1\n" + device("busy") + device("free"))
    offer = daemon.open(device="busy", will_confirm=True)
    async with pair(device="busy", timeout=6) as waiting:
        assert [end.grant.reason for end in waiting] == ["busy"] * 2
        async with pair(device="free") as others:
            assert [end.transport for end in others] == ["rdma"] * 2
        daemon.close(offer)
        await on("rdma", waiting)


async def test_a_stopped_daemon_does_not_hold_up_an_open_connection_and_catches_up(start_daemon):
    daemon = start_daemon(device())

    def registered_bytes():
        return daemon.get("/v1/holders")["items"][0]["registered_bytes"]

    async with pair() as (near, far), far.expose(b"before") as early:
        daemon.process.send_signal(signal.SIGSTOP)
        # Far less than the 10 s after which a call is given up, so this is no test of speed.
        async with asyncio.timeout(8):
            for _ in range(20):
                assert await near.read(early.token) == b"before"
            await early.close()
            window, registration = await far.expose(b"during"), await rdmad.register(bytearray(1000))
            assert await near.read(window.token) == b"during"
            async with pair(timeout=1.5):
                pass
        daemon.process.send_signal(signal.SIGCONT)
        await until(lambda: registered_bytes() == 1006)
        await registration.close()
    await until(lambda: daemon.is_empty() and not registered_bytes())


async def test_a_crowd_that_outlasts_its_timeout_all_connect_and_all_get_to_rdma(start_daemon):
    daemon = start_daemon(device())
    daemon.fault("sim0", "slow", seconds=0.02, stage="create_qp")
    ends = await open_pairs(300, block_size=64, timeout=9)
    assert "tcp" in {end.transport for end in ends}
    await on("rdma", ends)
    await close_all(ends)
    await until(daemon.is_empty)
