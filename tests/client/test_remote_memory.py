"""What remote memory costs and survives. test_transports.py has what it does."""

import asyncio
import types

import numpy
import pytest

import rdmad
from rdmad.client.aio.windows import Windows
from rdmad.client.rdma.path import RdmaPath
from rdmad.verbs.simulated.context import Context
from rdmad.verbs.simulated.queue_pair import QueuePair
from tests.support.daemon import device
from tests.support.pairs import epoch_of, exchange, pair, path_of, spy, until
from tests.support.raw_keys import REFUSED, key_of, raw_write


def registered_bytes(daemon):
    return sum(holder["registered_bytes"] for holder in daemon.get("/v1/holders")["items"])


async def test_ten_thousand_tasks_share_four_credits_and_sleep_while_they_wait(start_daemon, monkeypatch):
    start_daemon(device())
    buffer = bytearray(10_000)

    async def expose_and_close(at):
        async with far.expose(memoryview(buffer)[at : at + 1]):
            pass

    async with pair() as (near, far), await rdmad.register(buffer):
        path, loop = path_of(far), asyncio.get_running_loop()
        credits = path.one_sided.credits
        with monkeypatch.context() as stall:
            stall.setattr(RdmaPath, "poll", lambda *_: None)
            tasks = asyncio.gather(*map(expose_and_close, range(10_000)))
            await until(lambda: len(credits.waiting) == 9996)
            assert (credits.total, credits.free) == (4, 0)
            wakes = spy(stall, loop._selector, "select")
            await asyncio.sleep(1)
            assert len(wakes) <= 3
        path.poll()
        await tasks
        assert (credits.free, path.failure) == (4, None)
        await exchange(near, far)


async def test_a_registered_buffer_costs_only_a_bind_and_counts_in_the_books(start_daemon, monkeypatch):
    daemon = start_daemon(device())
    array = numpy.arange(1 << 16, dtype=numpy.float32).reshape(256, 256)
    async with pair() as first, pair() as second:
        async with await rdmad.register(array):
            assert registered_bytes(daemon) == array.nbytes
            registrations, binds = spy(monkeypatch, Context, "register"), spy(monkeypatch, QueuePair, "post_bind")
            for row, (near, far) in enumerate((first, second)):
                async with far.expose(array[9]) as window:
                    await exchange(far, near)
                    await near.read_many(window.token, array[row], numpy.array([[0, 512, 512], [512, 0, 512]]))
            assert (len(registrations), len(binds)) == (0, 2)
        assert registered_bytes(daemon) == 0
    assert (array[:2] == numpy.roll(array[9], 128)).all()


async def test_past_memlock_register_is_refused_and_expose_still_works(start_daemon):
    start_daemon(device(memlock="3MiB"))
    buffer = b"m" * (2 << 20)
    async with pair() as (near, far):
        with pytest.raises(rdmad.Refused, match="memlock limit is 3 MiB") as raised:
            await rdmad.register(buffer)
        assert raised.value.reason == "memlock"
        async with far.expose(buffer) as window:
            assert await near.read(window.token) == buffer


@pytest.mark.parametrize("profile", ["mlx5", "mana"])
@pytest.mark.parametrize("fault", ["port_down", "remove"])
async def test_a_token_stays_valid_across_a_failover(start_daemon, monkeypatch, profile, fault):
    daemon = start_daemon(device(profile=profile))
    buffer = bytearray(8 << 20)
    async with pair() as (near, far), await rdmad.register(buffer), far.expose(buffer, writable=True) as window:
        writer = asyncio.create_task(near.write(window.token, b"1" * len(buffer)))
        while not buffer[0]:
            await asyncio.sleep(0)
        daemon.fault("sim0", fault)
        await writer
        assert buffer.count(b"1") == len(buffer)
        await until(lambda: near.transport == "tcp")
        await near.write(window.token, b"2")
        daemon.fault("sim0", "restore")
        await until(lambda: path_of(near) and near._transfers._windows[window.token].epoch == epoch_of(near))
        served = spy(monkeypatch, Windows, "_answer")
        assert (await near.read(window.token, 0, 2), served) == (b"21", [])
    assert registered_bytes(daemon) == 0


async def test_no_key_is_given_twice(start_daemon):
    start_daemon(device())
    buffer, keys = bytearray(8), set()
    async with pair() as (near, far), await rdmad.register(buffer):
        for _ in range(600):
            async with far.expose(buffer) as window:
                await exchange(far, near)
                keys.add(near._transfers._windows[window.token].keys[0].key)
        assert (len(keys), len(path_of(far).queues.windows)) == (600, 1)


async def test_buffers_that_cannot_be_exposed_say_what_to_do():
    tensor = type("Tensor", (), {"__module__": "torch"})()
    async with pair() as (near, _):
        for place, words in (("cpu", r"tensor.detach\(\).numpy\(\)"), ("cuda", "GPU memory is not supported")):
            tensor.device = types.SimpleNamespace(type=place)
            with pytest.raises(TypeError, match=words):
                near.expose(tensor)
        with pytest.raises(ValueError, match="not contiguous"):
            near.expose(numpy.zeros(10)[::2])
        with pytest.raises(TypeError, match="Python objects"):
            near.expose(numpy.zeros(2, [("OK", "i4"), ("thing", "O")]))


async def test_registering_just_as_a_device_is_removed_succeeds(start_daemon):
    daemon = start_daemon(device())
    buffer = bytearray(b"still here")
    async with pair() as (near, far):
        daemon.fault("sim0", "remove")
        async with await rdmad.register(buffer), far.expose(buffer) as window:
            assert await near.read(window.token) == buffer


async def test_a_cancelled_close_of_a_window_still_takes_its_key_away(start_daemon):
    start_daemon(device())
    async with pair() as (near, far):
        window = await far.expose(buffer := bytearray(8), writable=True)
        key = await key_of(window, near)
        closing = asyncio.create_task(window.close())
        await asyncio.sleep(0)
        closing.cancel()
        await asyncio.wait([closing])
        buffer.append(0)  # This raises while anything holds it.
        assert closing.cancelled()
        assert await raw_write(near, *key, b"evil") == REFUSED
