import asyncio
import errno
import random
import subprocess
import sys

import pytest

import rdmad
from rdmad.client.core import connector
from rdmad.client.core.wire import SEGMENT
from rdmad.client.rdma.path import RdmaPath
from rdmad.protocol.reasons import Reason, Refusal
from rdmad.verbs.simulated.completions import CompletionQueue
from rdmad.verbs.simulated.queue_pair import QueuePair
from tests.support.daemon import device
from tests.support.pairs import exchange, on, pair, path_of, until


async def test_a_connection_moves_to_another_port(start_daemon):
    daemon = start_daemon(device("a") + device("b"))
    async with pair() as ends:
        daemon.fault("a", "port_down")
        await ends[0].send(b"sent as the port failed")
        await until(lambda: [end.grant.device for end in ends] == ["b", "b"])
        assert await ends[1].recv() == b"sent as the port failed"


@pytest.mark.parametrize(("fault", "reason"), [("port_down", "port_down"), ("remove", "no_device")])
async def test_a_connection_goes_to_tcp_and_returns_on_the_blocks_that_it_had(start_daemon, fault, reason):
    daemon = start_daemon(device())
    async with pair() as ends:
        extents = [end.grant.extents for end in ends]
        daemon.fault("sim0", fault)
        await on("tcp", ends)
        await exchange(*ends)
        assert [end.grant.reason for end in ends] == [reason] * 2
        daemon.fault("sim0", "restore")
        await on("rdma", ends)
        await exchange(*ends)
        assert [end.grant.extents for end in ends] == extents
        pool = daemon.get("/v1/pool")
        assert (pool["slabs_made"], pool["registrations_made"]) == (1, 1 if fault == "port_down" else 2)


async def test_a_connection_born_on_tcp_takes_rdma_when_the_acceptors_port_comes_up(start_daemon, monkeypatch):
    far_daemon = start_daemon(device())
    far_daemon.fault("sim0", "port_down")
    async with await rdmad.listen("127.0.0.1", 0) as listener:
        start_daemon(device())
        async with await rdmad.connect("127.0.0.1", listener.port) as near, await listener.accept() as far:
            assert (near.grant.reason, far.grant.reason) == ("peer_declined", "port_down")
            far_daemon.fault("sim0", "port_up")
            await on("rdma", (near, far))
            await exchange(near, far)


async def test_without_fallback_data_waits_for_rdma_up_to_the_deadline(start_daemon):
    daemon = start_daemon(device())
    async with pair(fallback=False, timeout=2) as (near, far):
        daemon.fault("sim0", "port_down")
        await until(lambda: near.grant.state == far.grant.state == "interrupted")
        await near.send(b"held back")
        receiver = asyncio.create_task(far.recv())
        assert not (await asyncio.wait([receiver], timeout=0.3))[0]
        daemon.fault("sim0", "port_up")
        assert await receiver == b"held back"
        daemon.fault("sim0", "port_down")
        with pytest.raises(rdmad.ConnectionLost):
            await far.recv()


async def test_after_a_removal_the_holder_has_closed_the_device_once_though_destroys_fail(start_daemon, monkeypatch):
    daemon = start_daemon(device())
    destroyed = []

    def failing(real):
        def close(thing):
            destroyed.append(thing)
            real(thing)
            raise OSError(errno.EIO, "the device is dead")

        return close

    async with pair() as ends:
        for kind in (QueuePair, CompletionQueue):
            monkeypatch.setattr(kind, "close", failing(kind.close))
        opened = path_of(ends[0]).adapter
        daemon.fault("sim0", "remove")
        daemon.fault("sim0", "remove")
        await until(lambda: opened.is_closed)
        await exchange(*ends)
    assert len(destroyed) == len(set(destroyed)) == 4
    assert daemon.is_empty()


@pytest.mark.parametrize("served_by", ["sim0", "absent"])
async def test_a_peer_that_died_is_an_error_after_what_it_sent(start_daemon, served_by):
    start_daemon()
    code = """
import asyncio, os, sys, rdmad
async def main():
    connection = await rdmad.connect("127.0.0.1", int(sys.argv[1]))
    await connection.recv()
    await connection.send(b"last words")
    os._exit(0)
asyncio.run(main())
"""
    async with await rdmad.listen("127.0.0.1", 0, device=served_by) as listener:
        with subprocess.Popen([sys.executable, "-c", code, str(listener.port)]):
            async with await listener.accept() as connection:
                await connection.send(b"go")
                assert await connection.recv() == b"last words"
                with pytest.raises(rdmad.ConnectionLost):
                    await connection.recv()


@pytest.mark.parametrize("seed", range(6))
async def test_cuts_at_random_points_lose_repeat_and_reorder_nothing(start_daemon, monkeypatch, seed):
    start_daemon(device())
    monkeypatch.setattr(connector, "FIRST_RETRY_SECONDS", 0.001)
    monkeypatch.setattr(connector, "LONGEST_RETRY_SECONDS", 0.002)
    rng = random.Random(seed)
    cuts = {"in a message": 0, "in a failover": 0}
    post, connect = RdmaPath.post_sends, RdmaPath.connect

    def cut(path):
        rng.choice([path.queues.qp.fail, lambda: path.fail(Refusal(Reason.PATH_FAILED, "cut"))])()

    def post_and_maybe_cut(path, sends):
        post(path, sends)
        _, count, last_length, _ = sends
        if (count > 1 or last_length > SEGMENT.size) and rng.random() < 0.1 and not path.failure:
            # Small messages are cut too, but only long ones count.
            cuts["in a message"] += count > 1 or last_length > SEGMENT.size + 4000
            cut(path)

    def connect_and_maybe_cut(path, peer, on_connected, on_completions):
        def maybe_cut(layout):
            on_connected(layout)
            if rng.random() < 0.2 and not path.failure:
                cuts["in a failover"] += 1
                cut(path)

        connect(path, peer, maybe_cut, on_completions)

    def message(direction, number):
        source = random.Random(f"{seed} {direction} {number}")
        return source.randbytes(source.choice([0, 10, 5000, 70_000, 900_000]))

    def is_enough():
        return cuts["in a message"] >= 20 and cuts["in a failover"] >= 5

    async def stream(direction, sender, receiver):
        async def send_all():
            number = 0
            while not is_enough():
                await sender.send(message(direction, number))
                await asyncio.sleep(0)
                number += 1
            await sender.send(b"end %d" % number)

        sending, number = asyncio.create_task(send_all()), 0
        while (got := await receiver.recv()) != b"end %d" % number:
            assert got == message(direction, number)
            number += 1
        await sending

    async with pair(fallback=seed % 2 == 0) as (near, far):
        monkeypatch.setattr(RdmaPath, "post_sends", post_and_maybe_cut)
        monkeypatch.setattr(RdmaPath, "connect", connect_and_maybe_cut)
        await asyncio.gather(stream(0, near, far), stream(1, far, near))
        monkeypatch.setattr(RdmaPath, "post_sends", post)
        await on("rdma", (near, far))


async def test_close_tells_once_of_a_loss_that_no_other_call_has_told_of():
    async with pair() as (near, far):
        far._driver.lose("it dies")
        await near.send(b"into the void")
        await until(lambda: near.closed)
        with pytest.raises(rdmad.ConnectionLost, match="may not have arrived"):
            await near.close()
