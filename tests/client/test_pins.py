"""One-sided RDMA is never lost in silence, and pinning holds up nothing else."""

import asyncio
import logging
import threading

import pytest

import rdmad
from rdmad.verbs.simulated.context import Context
from tests.support.daemon import device
from tests.support.pairs import exchange, on, pair, path_of, until
from tests.support.programs import running, said_by

LARGE_BYTES = 32 << 20

_EXPOSES_TOO_MUCH = """
async def main():
    buffer = bytearray(256 << 20)
    async with await rdmad.register(buffer), await rdmad.listen("127.0.0.1", 0) as listener:
        async with await rdmad.connect("127.0.0.1", listener.port) as near, await listener.accept() as far:
            for _ in range(3):
                async with far.expose(buffer) as window:
                    await near.read(window.token, 0, 10)
            print("done")
            sys.stdin.read()
asyncio.run(main())
"""


def test_a_window_past_memlock_is_warned_of_once_and_the_operator_sees_it(start_daemon):
    daemon = start_daemon(device(memlock="8MiB"))
    with running(_EXPOSES_TOO_MUCH) as program:
        warning = said_by(program)
        assert "a window goes without one-sided RDMA (memlock)" in warning and "limit is 8 MiB" in warning
        assert said_by(program) == "done"
        assert daemon.metric("rdmad_pins_refused_total", reason="memlock") >= 3
        assert "pins refused" in daemon.ctl("status").stdout
        assert f"pid:{program.pid} went without one-sided RDMA" in daemon.ctl("holders").stdout


async def test_a_program_can_see_it_count_it_and_insist(start_daemon):
    start_daemon(device(memlock="8MiB"))
    large = bytearray(LARGE_BYTES)
    async with pair() as (near, far):
        async with far.expose(large) as streamed, far.expose(b"small", require_one_sided=True) as direct:
            assert (streamed.one_sided, direct.one_sided) == (False, True)
            await near.read(streamed.token, 0, 100)
            await near.read(direct.token)
        assert not direct.one_sided
        with pytest.raises(rdmad.Refused, match="memlock limit is 8 MiB") as raised:
            await far.expose(large, require_one_sided=True)
        assert raised.value.reason == "memlock"
        assert (near.stats().one_sided_bytes, near.stats().streamed_bytes) == (5, 100)
        assert (far.stats().served_bytes, far.stats().registrations_refused) == (100, 2)
    large.clear()


async def test_the_callers_own_refusal_is_told_too(start_daemon, caplog, monkeypatch):
    monkeypatch.setattr("rdmad.client.aio.log._warned", set())
    daemon = start_daemon(device())
    async with pair() as (near, far), far.expose(b"exposed") as window:
        monkeypatch.setattr(Context, "register", lambda *_: (_ for _ in ()).throw(OSError(11, "no keys")))
        with caplog.at_level(logging.WARNING):
            assert await near.read(window.token) == b"exposed"
        assert "a read or write goes without one-sided RDMA (cgroup_limit)" in caplog.text
        assert (near.stats().registrations_refused, near.stats().streamed_bytes) == (1, 7)
        assert daemon.get("/v1/status")["pins_refused"] == {"cgroup_limit": 1}


async def test_one_sided_follows_the_path(start_daemon):
    daemon = start_daemon(device())
    async with pair() as ends, ends[1].expose(b"exposed", require_one_sided=True) as window:
        daemon.fault("sim0", "port_down")
        await on("tcp", ends)
        assert (window.one_sided, await ends[0].read(window.token)) == (False, b"exposed")
        with pytest.raises(rdmad.Refused) as raised:
            await ends[1].expose(b"other", require_one_sided=True)
        assert raised.value.reason == "port_down"
        daemon.fault("sim0", "port_up")
        await until(lambda: window.one_sided)


async def test_a_program_can_pin_before_its_first_connection(start_daemon, monkeypatch):
    daemon = start_daemon(device("a") + device("b") + device("small", memlock="8MiB") + device("efa", "efa"))
    buffer = bytearray(LARGE_BYTES)
    for name, reason in (("small", "memlock"), ("*", "memlock"), ("efa", "no_device"), ("absent", "no_device")):
        with pytest.raises(rdmad.Refused) as raised:
            await rdmad.register(buffer, device=name)
        assert raised.value.reason == reason
    assert not daemon.get("/v1/holders")["items"]
    async with await rdmad.register(buffer, device="[ab]") as registration:
        assert registration.devices == ["a", "b"]
        async with pair(device="b") as (_, far):
            monkeypatch.delattr(Context, "register")
            await far.expose(buffer, require_one_sided=True)
    daemon.kill()
    with pytest.raises(rdmad.Refused) as raised:
        await rdmad.register(buffer, device="a")
    assert raised.value.reason == "no_daemon"


async def test_a_slow_pin_holds_up_neither_a_setup_nor_a_small_transfer(start_daemon, monkeypatch):
    start_daemon(device())
    register, is_pinning, may_end = Context.register, threading.Event(), threading.Event()

    def slow_when_large(context, memory, *rest):
        if len(memory) == 8 * LARGE_BYTES:
            is_pinning.set()
            assert may_end.wait(20), "it is holding everything up"
        return register(context, memory, *rest)

    monkeypatch.setattr(Context, "register", slow_when_large)
    buffer = bytearray(8 * LARGE_BYTES)
    async with await rdmad.register(buffer), pair() as (near, far), far.expose(b"small") as small:
        exposing = asyncio.ensure_future(far.expose(buffer))
        await until(is_pinning.is_set)
        async with pair() as later:
            await exchange(*later)
            assert [end.transport for end in later] == ["rdma"] * 2
        assert await near.read(small.token) == b"small"
        assert not exposing.done()
        may_end.set()
        assert (await exposing).one_sided


async def test_a_spare_slab_does_not_cost_a_registration(start_daemon):
    start_daemon(device(memlock="5MiB"))
    async with pair():
        async with pair(block_size=64):
            pass
        await (await rdmad.register(bytearray(2 << 20))).close()


async def test_a_part_of_a_registered_buffer_that_is_too_large_for_the_device_is_still_one_sided(start_daemon):
    start_daemon(device(memlock="8MiB"))
    buffer = bytearray(LARGE_BYTES)
    async with await rdmad.register(buffer), pair() as (near, far):
        async with far.expose(memoryview(buffer)[:100], require_one_sided=True) as window:
            await near.read_into(window.token, memoryview(buffer)[100:200])
        assert near.stats().one_sided_bytes == 100


async def test_a_registered_buffer_stays_pinned_after_its_last_connection_on_a_device_with_no_windows(start_daemon):
    daemon, buffer = start_daemon(device(profile="pvrdma")), bytearray(1 << 20)
    async with await rdmad.register(buffer, device="*") as registration:
        async with pair() as (near, far), far.expose(bytearray(4096)) as window:
            await near.read_into(window.token, memoryview(buffer)[:4096])
            domain = path_of(near).queues.domain
        await until(lambda: not domain.on_close and registration.devices == ["sim0"])
        await until(lambda: daemon.get("/v1/holders")["items"][0]["registered_bytes"] == len(buffer))
