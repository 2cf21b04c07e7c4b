"""Closing loses nothing in silence, and never hangs."""

import asyncio
import signal

import pytest

import rdmad
from tests.support.daemon import device
from tests.support.pairs import on, pair, until
from tests.support.programs import output_of, sink

on_both_transports = pytest.mark.parametrize("served_by", ["sim0", "absent"])


@pytest.fixture
def daemon(start_daemon):
    return start_daemon(device())


@on_both_transports
async def test_both_ends_send_32_mib_and_close_together(daemon, served_by):
    messages = [bytes([number]) * (32 << 20) for number in range(2)]
    async with pair(device=served_by) as ends:
        for end, message in zip(ends, messages, strict=True):
            await end.send(message)
        await asyncio.gather(*(end.close() for end in ends))
        assert [[message == messages[1 - at] async for message in end] for at, end in enumerate(ends)] == [[True]] * 2


@on_both_transports
async def test_an_end_that_closes_still_gets_what_the_other_had_sent(daemon, served_by):
    async with pair(device=served_by) as (near, far):
        await far.send(bytes(32 << 20))
        await near.close()
        assert [len(message) async for message in near] == [32 << 20]


@pytest.mark.parametrize("fallback", [True, False])
async def test_a_failover_in_the_middle_of_closing_loses_nothing(daemon, fallback):
    async with pair(fallback=fallback) as ends:
        for end in ends:
            await end.send(bytes(32 << 20))
        closing = asyncio.gather(*(end.close() for end in ends))
        await asyncio.sleep(0)
        daemon.fault("sim0", "port_down")
        daemon.fault("sim0", "port_up")
        await closing
        assert [[len(message) async for message in end] for end in ends] == [[32 << 20]] * 2


async def test_close_raises_for_messages_that_the_peers_close_cannot_wait_for(daemon):
    async with pair(fallback=False) as (near, far):
        daemon.fault("sim0", "port_down")
        await until(lambda: near.grant.state == far.grant.state == "interrupted")
        await far.send(b"it has no way to go")
        closing = asyncio.create_task(near.close())
        await asyncio.wait([closing], timeout=0.5)
        closing.cancel()
        with pytest.raises(rdmad.ConnectionLost, match="may not have arrived"):
            await far.close()


@on_both_transports
async def test_an_exception_does_not_wait_for_a_frozen_peer(daemon, served_by):
    with sink(served_by) as (peer, port), pytest.raises(KeyError):
        async with asyncio.timeout(30), await rdmad.connect("127.0.0.1", port) as connection:
            peer.send_signal(signal.SIGSTOP)
            await connection.send(b"never acknowledged")
            raise KeyError


async def test_what_was_sent_before_an_exception_still_arrives(daemon):
    async with pair() as (near, far):
        with pytest.raises(KeyError):
            async with near:
                await near.send(bytes(8 << 20))
                raise KeyError
        assert [len(message) async for message in far] == [8 << 20]


@on_both_transports
async def test_flush_and_close_wait_for_a_frozen_peer_only_as_long_as_they_are_told(daemon, served_by):
    with sink(served_by) as (peer, port):
        connection = await rdmad.connect("127.0.0.1", port)
        peer.send_signal(signal.SIGSTOP)
        await connection.send(b"never acknowledged")
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(connection.flush(), 0.5)
        with pytest.raises(TimeoutError, match=r"within 0\.2 s; the last messages may not have arrived") as raised:
            await connection.close(timeout=0.2)
        assert isinstance(raised.value, rdmad.ConnectionLost)
        assert [each["holder"] for each in daemon.get("/v1/connections")["items"]] == [f"pid:{peer.pid}"]


async def test_flush_raises_once_the_peer_has_died_without_the_message(daemon):
    with sink() as (peer, port):
        async with await rdmad.connect("127.0.0.1", port) as connection:
            peer.send_signal(signal.SIGSTOP)
            await connection.send(b"never acknowledged")
            peer.kill()
            with pytest.raises(rdmad.ConnectionLost, match="may not have arrived"):
                await connection.flush()


_AFTER_MAIN = """
async def talk():
    async with await rdmad.listen("localhost", 0) as listener:
        early = await rdmad.connect("localhost", listener.port), await listener.accept()
        connected.set()
        while threading.main_thread().is_alive():
            await asyncio.sleep(0.01)
        late = await rdmad.connect("localhost", listener.port), await listener.accept()
    for near, far in (early, late):
        async with near, far, far.expose(b"read") as window:
            print(near.transport, (await near.read(window.token)).decode())

connected = threading.Event()
threading.Thread(target=lambda: asyncio.run(talk())).start()
connected.wait()
"""


def test_a_loop_in_a_thread_goes_on_after_the_main_thread_has_ended(daemon):
    assert output_of(_AFTER_MAIN, seconds=30) == ["rdma read"] * 2


async def test_a_device_that_hangs_holds_up_neither_failover_nor_close(daemon):
    async with pair() as ends:
        daemon.fault("sim0", "hang", stage="destroy")
        daemon.fault("sim0", "port_down")
        await on("tcp", ends)
        await ends[0].send(b"still here")
        assert await ends[1].recv() == b"still here"
        await asyncio.wait_for(asyncio.gather(*(end.close() for end in ends)), 30)
        assert daemon.get("/v1/pool")["used_bytes"], "blocks must stay taken while a QP lies over them"
    daemon.fault("sim0", "restore")
    await until(daemon.is_empty)


@pytest.mark.parametrize("stage", ["open", "register", "create_qp", "modify_qp", "destroy"])
def test_a_device_that_hangs_does_not_hold_up_the_end_of_the_loop(daemon, stage):
    async def leave_things_open():
        listener = await rdmad.listen("127.0.0.1", 0, timeout=1.5)
        near, _ = await rdmad.connect("127.0.0.1", listener.port, timeout=1.5), await listener.accept()
        await near.expose(bytearray(10))
        await listener.close()

    daemon.fault("sim0", "hang", stage=stage)
    asyncio.run(leave_things_open())
    asyncio.run(until(daemon.is_empty))
