"""Things that happen at the worst moment: in a handshake, in a failover, or many at once."""

import asyncio
import gc
import mmap
import os
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import uvloop

import rdmad
import rdmad.sync
from rdmad.client.core import connector, wire
from rdmad.client.core.handshake import Handshake
from rdmad.client.core.stream import CREDIT_BYTES
from rdmad.client.core.wire import PREFIX, Record
from rdmad.client.grants.devices import OpenDevices
from rdmad.client.rdma.path import RdmaPath
from rdmad.protocol.errors import Unavailable
from rdmad.protocol.reasons import Reason, Refusal
from rdmad.verbs.simulated.cable import Cable
from rdmad.verbs.simulated.queue_pair import QueuePair
from tests.support.daemon import device
from tests.support.pairs import epoch_of, exchange, pair, path_of, until

PATIENCE_SECONDS = 30


@pytest.mark.parametrize("served_by", ["sim0", "absent"])
@pytest.mark.parametrize("closes", [True, False])
async def test_a_peer_that_sends_and_leaves_at_once_is_still_accepted(start_daemon, monkeypatch, served_by, closes):
    start_daemon(device())
    advance = Handshake.advance
    monkeypatch.setattr(Handshake, "advance", lambda handshake: handshake._terms.is_connector and advance(handshake))
    async with await rdmad.listen("127.0.0.1", 0, device=served_by) as listener:
        async with await rdmad.connect("127.0.0.1", listener.port) as near:
            await near.send(b"only this")
            if not closes:
                near._driver.lose("it dies")
                with pytest.raises(rdmad.ConnectionLost):
                    await near.close()
        async with await asyncio.wait_for(listener.accept(), PATIENCE_SECONDS) as far:
            assert (await far.recv(), far.transport) == (b"only this", near.transport)
            with pytest.raises(EOFError if closes else rdmad.ConnectionLost):
                await far.recv()


@pytest.mark.parametrize("served_by", ["sim0", "absent"])
async def test_every_short_connection_from_another_process_arrives(start_daemon, served_by):
    start_daemon(device())
    code = """
import asyncio, sys, rdmad
async def one(number):
    async with await rdmad.connect("127.0.0.1", int(sys.argv[1])) as connection:
        await connection.send(b"%d" % number)
async def main():
    await asyncio.gather(*map(one, range(100)))
asyncio.run(main())
"""
    async with await rdmad.listen("127.0.0.1", 0, device=served_by) as listener:
        with subprocess.Popen([sys.executable, "-c", code, str(listener.port)]) as sender:
            assert await asyncio.to_thread(sender.wait) == 0
        await until(lambda: not listener._shaking)
        ends = [await listener.accept() for _ in range(100)]
        assert sorted([int(await end.recv()) for end in ends]) == list(range(100))


@pytest.mark.parametrize("side", [0, 1])
async def test_a_port_that_fails_in_mid_setup_gives_way_to_another(start_daemon, monkeypatch, side):
    daemon = start_daemon(device("a") + device("b") + device("c"))
    connect, failed = RdmaPath.connect, []

    def connect_as_the_port_fails(path, *arguments):
        if path.grant.device != "c" and not failed:
            failed.append(path.grant.device)
            daemon.fault(path.grant.device, "port_down")
        else:
            connect(path, *arguments)

    monkeypatch.setattr(RdmaPath, "connect", connect_as_the_port_fails)
    async with pair(**{("acceptor", "connector")[side]: {"device": "c"}}) as ends:
        await until(lambda: all(map(path_of, ends)), PATIENCE_SECONDS)
        assert failed
        await exchange(*ends)


async def test_credit_that_rode_on_a_lost_probe_is_given_again(start_daemon, monkeypatch):
    start_daemon(device())
    monkeypatch.setattr(connector, "LONGEST_RETRY_SECONDS", 0.01)
    monkeypatch.setattr(connector, "PROOF_SECONDS", 0.02)
    message = bytes(CREDIT_BYTES // 8)
    async with pair() as (near, far):
        monkeypatch.setattr(QueuePair, "post_sends", lambda *arguments: None)
        path_of(near).fail(Refusal(Reason.PATH_FAILED, "cut"))
        await until(lambda: near.transport == far.transport == "tcp")
        for _ in range(8):
            await far.send(message)
        await until(lambda: near.stats().unread_messages == 8)
        for _ in range(8):
            await near.recv()
            await until(lambda: near._stream._reported_consumed == near._stream.consumed)
        await asyncio.wait_for(far.send(b"more"), PATIENCE_SECONDS)


async def test_a_peer_without_rdma_that_falls_silent_holds_no_setup_slot(start_daemon):
    daemon = start_daemon(device())
    hello = wire.Hello(
        protocol="rdmad", versions=wire.VERSIONS, connector=True, max_message_bytes=1, window_bytes=1, fallback=True
    )
    propose = wire.Propose(epoch=1, gid=None, routed=False, try_another_port=False)
    async with await rdmad.listen("127.0.0.1", 0) as listener:
        with socket.create_connection(("127.0.0.1", listener.port)) as silent:
            for kind, message in ((wire.Frame.HELLO, hello), (wire.Frame.CONTROL, propose)):
                body = message.model_dump_json().encode()
                silent.sendall(wire.PREFIX.pack(kind, len(body)) + body)
            await until(lambda: any(each.core.negotiation._proposal.epoch for each in listener._shaking))
            async with pair():
                assert daemon.get("/v1/devices/sim0")["setups_in_flight"] == 0


async def test_an_offer_that_the_daemon_cannot_back_is_given_back(start_daemon, monkeypatch):
    daemon = start_daemon(device())

    async def no_slab(*arguments):
        raise Unavailable("no memory for a slab")

    monkeypatch.setattr(OpenDevices, "slab", no_slab)
    monkeypatch.setattr(connector, "MAX_TIMED_RETRIES", 0)
    async with pair() as ends:
        await exchange(*ends)
        shown = daemon.get("/v1/connections")["items"]
        assert [(each["transport"], each["reason"]) for each in shown] == [("tcp", "busy")] * 2
        assert daemon.get("/v1/pool")["used_bytes"] == 0


@pytest.mark.parametrize("profile", ["mlx5", "rxe", "mana", "efa"])
@pytest.mark.parametrize("registers", [False, True])
async def test_a_buffer_is_the_callers_own_again_after_each_call(start_daemon, profile, registers):
    start_daemon(device(profile=profile))
    async with pair() as (near, far):
        # Closing a mapping fails while any view of it is left.
        with mmap.mmap(-1, 4096) as exposed, mmap.mmap(-1, 4096) as local:
            registrations = [await rdmad.register(each) for each in (exposed, local) if registers]
            async with far.expose(exposed, writable=True) as window:
                await near.write(window.token, local)
                await near.read_into(window.token, local)
            for each in registrations:
                await each.close()


@pytest.mark.parametrize("run", [asyncio.run, uvloop.run])
def test_a_childs_copy_of_the_socket_does_not_hide_that_a_connection_was_given_up(run):
    async def give_up():
        async with pair() as (near, far):
            with near._driver.tcp.socket.dup():
                near._driver.lose("given up")
                with pytest.raises(rdmad.ConnectionLost):
                    await asyncio.wait_for(far.recv(), PATIENCE_SECONDS)

    run(give_up())


async def test_all_that_a_dead_peer_sent_is_read_however_deep_the_queue(start_daemon, monkeypatch):
    start_daemon(device())
    async with pair(send_wr=1024, recv_wr=1024) as (near, far):
        with monkeypatch.context() as one_burst:
            one_burst.setattr(Cable, "flush", lambda cable: None)
            for number in range(699):
                await near.send(b"%d" % number)
            await asyncio.sleep(0)  # The burst ends.
        await near.send(b"699")
        far._driver._on_socket_lost("it died")
        assert [int(await far.recv()) for _ in range(700)] == list(range(700))
        with pytest.raises(rdmad.ConnectionLost):
            await near.recv()


async def test_hundreds_connect_at_once_and_come_through_a_flap(start_daemon):
    daemon = start_daemon(device())
    async with await rdmad.listen("127.0.0.1", 0, block_size=64) as listener:
        ends = await asyncio.gather(*(rdmad.connect("127.0.0.1", listener.port, block_size=64) for _ in range(300)))
        ends += [await listener.accept() for _ in range(300)]
        await until(lambda: all(map(path_of, ends)))
        daemon.fault("sim0", "port_down")
        daemon.fault("sim0", "port_up")
        await until(lambda: all(path_of(end) and epoch_of(end) > 1 for end in ends))
        daemon.fault("sim0", "port_down")
        await asyncio.gather(*(end.close() for end in ends))
    # A close does not wait long for a retry that is under way, whose grant then goes back by itself.
    await until(daemon.is_empty)


def test_loops_in_several_threads_share_the_slabs(start_daemon):
    daemon = start_daemon(device())

    async def talk():
        async with pair() as (near, far), far.expose(b"exposed") as window:
            await exchange(near, far, os.urandom(300_000))
            assert (await near.read(window.token), near.transport) == (b"exposed", "rdma")

    with ThreadPoolExecutor(3) as threads:
        list(threads.map(lambda _: asyncio.run(talk()), range(30)))
    assert daemon.is_empty()


@pytest.mark.parametrize("steps", range(12))
def test_a_loop_that_ends_as_a_connection_starts_does_not_hang(caplog, steps):
    async def live():
        async with pair():
            await asyncio.Event().wait()

    async def end():
        task = asyncio.create_task(live())
        for _ in range(steps):
            await asyncio.sleep(0)
        assert not task.done()

    asyncio.run(end())
    gc.collect()
    assert not [record for record in caplog.records if record.name == "asyncio"]


def test_a_loop_that_ends_while_a_qp_is_being_destroyed_frees_its_grant(start_daemon):
    daemon = start_daemon(device())
    daemon.fault("sim0", "slow", stage="destroy", seconds=0.1)

    async def end_while_closing():
        async with await rdmad.listen("127.0.0.1", 0) as listener:
            for connection in (await rdmad.connect("127.0.0.1", listener.port), await listener.accept()):
                connection.abort()
        await asyncio.sleep(0.05)

    # Another loop keeps the client alive, so its end cannot be what frees them.
    with rdmad.sync.register(bytearray(1), device="sim0"):
        asyncio.run(end_while_closing())
        assert not daemon.get("/v1/connections")["items"]


def test_a_loop_that_ends_at_any_step_leaves_nothing_behind(start_daemon):
    daemon = start_daemon(device())

    async def live(connected):
        async with pair() as (near, far):
            connected.set()
            async with far.expose(b"exposed") as window:
                await near.read(window.token)

    async def end_after(steps):
        task = asyncio.create_task(live(connected := asyncio.Event()))
        await connected.wait()
        for _ in range(steps):
            await asyncio.sleep(0.0002)
        return task.done()

    steps = 0
    while not asyncio.run(end_after(steps)):
        assert daemon.is_empty(), (steps, daemon.get("/v1/connections"))
        assert not any(holder["registered_bytes"] for holder in daemon.get("/v1/holders")["items"])
        steps += 1


@pytest.mark.parametrize("new_loop", [asyncio.new_event_loop, uvloop.new_event_loop], ids=["asyncio", "uvloop"])
@pytest.mark.parametrize("transport", ["rdma", "tcp"])
def test_a_reader_can_stop_the_loop_and_leaves_the_connection_working(start_daemon, transport, new_loop):
    if transport == "rdma":
        start_daemon()

    async def read_and_stop(near, far):
        sending = asyncio.create_task(near.send(b"stop"))
        await far.recv()
        assert sending.done()
        raise KeyboardInterrupt

    async def open_pair():
        async with await rdmad.listen("127.0.0.1", 0) as listener:
            return await rdmad.connect("127.0.0.1", listener.port), await listener.accept()

    with asyncio.Runner(loop_factory=new_loop) as runner:
        ends = runner.run(open_pair())
        with pytest.raises(KeyboardInterrupt):
            runner.run(read_and_stop(*ends))
        runner.run(asyncio.wait_for(exchange(*ends), 30))
        assert [end.transport for end in ends] == [transport] * 2


async def test_the_tail_of_a_long_message_is_never_taken_for_a_message(start_daemon):
    start_daemon()
    # With one receive, each segment arrives alone. The second starts with what looks like a record.
    async with pair(block_size=64, send_wr=1, recv_wr=1) as (near, far):
        message = bytes(32 - PREFIX.size) + PREFIX.pack(Record.MESSAGE, 4) + b"tail"
        await near.send(message)
        assert await far.recv() == message
