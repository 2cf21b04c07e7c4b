"""What real adapters refuse, by their drivers' sources, and what the library does about it."""

import asyncio
import errno
import mmap
import os
import random
from array import array

import pytest

import rdmad
from rdmad.client.core import remote
from rdmad.client.core.wire import Violation
from rdmad.verbs.simulated.completions import CompletionChannel
from rdmad.verbs.simulated.context import Context
from rdmad.verbs.simulated.memory import MemoryWindow
from rdmad.verbs.simulated.queue_pair import QueuePair
from tests.support.daemon import device
from tests.support.pairs import epoch_of, exchange, on, pair, path_of, spy, until
from tests.support.raw_keys import assert_no_other_peer_can_use_a_key

GIB = 1 << 30
MAP_NORESERVE = 0x4000


def refuse(number):
    def call(*arguments):
        raise OSError(number, os.strerror(number))

    return call


async def assert_one_sided(near, far, memory):
    before = near.stats()
    async with far.expose(memory, writable=True, require_one_sided=True) as window:
        await near.write(window.token, data := os.urandom(len(memory)))
        assert await near.read(window.token) == memory == data
    assert near.stats().streamed_bytes == before.streamed_bytes


async def assert_streamed(near, far, memory):
    async with far.expose(memory, writable=True) as window:
        await near.write(window.token, data := os.urandom(len(memory)))
        assert (await near.read(window.token), memory, window.one_sided) == (data, data, False)


@pytest.mark.parametrize("registered", [False, True])
async def test_a_buffer_beyond_the_2_gib_that_mlx5_binds_is_one_sided(start_daemon, monkeypatch, registered):
    start_daemon(device())
    cache = mmap.mmap(-1, 5 * GIB, mmap.MAP_PRIVATE | MAP_NORESERVE)
    async with pair() as (near, far), await rdmad.register(cache if registered else b""):
        binds = spy(monkeypatch, QueuePair, "post_bind")
        async with far.expose(cache, writable=True, require_one_sided=True) as window:
            for offset in (0, 2 * GIB - 3, 4 * GIB - 1, 5 * GIB - 8):
                await near.write(window.token, offset.to_bytes(8), offset)
                assert await near.read(window.token, offset, 8) == cache[offset : offset + 8] == offset.to_bytes(8)
        assert [length for _, _, _, _, length, *_ in binds] == [2 * GIB, 2 * GIB, GIB]
        assert (near.stats().streamed_bytes, epoch_of(near)) == (0, 1)


@pytest.mark.parametrize("pooled", [True, False])
@pytest.mark.parametrize("profile", ["mlx5", "rxe", "mana"])
async def test_pool_and_buffers_are_built_from_regions_of_the_largest_size(start_daemon, profile, pooled):
    start_daemon(device(profile=profile, max_mr_size="1100KiB", max_window_size="300KiB"))
    async with pair(pooled=pooled, send_wr=256, recv_wr=768) as (near, far):
        await exchange(near, far, os.urandom(5 << 20))
        await assert_one_sided(near, far, bytearray(4 << 20))
        memory = bytearray(4 << 20)
        async with await rdmad.register(memory):
            await assert_one_sided(near, far, memoryview(memory)[12_345:-1])
        assert (near.transport, epoch_of(near)) == ("rdma", 1)


@pytest.mark.parametrize("registered", [False, True])
@pytest.mark.parametrize("seed", range(3))
async def test_scattered_pieces_across_keys_land_as_they_would_under_one(start_daemon, seed, registered):
    start_daemon(device(max_mr_size="16KiB", max_window_size="5KiB"))
    rng, size = random.Random(seed), 100_000
    source, target = bytearray(rng.randbytes(size)), bytearray(size)
    starts = [rng.sample(range(7, size - 7000, 7000), 13) for _ in range(2)]
    pieces = [(local, there, rng.choice([0, 7000, rng.randrange(7000)])) for local, there in zip(*starts, strict=True)]
    async with pair() as (near, far), await rdmad.register(source if registered else b""):
        async with far.expose(target, writable=True) as window:
            expected = bytearray(size)
            await near.write_many(window.token, source, pieces)
            for local, there, length in pieces:
                expected[there : there + length] = source[local : local + length]
            assert target == expected
            target[:], expected[:] = rng.randbytes(size), source
            await near.read_many(window.token, source, pieces)
            for local, there, length in pieces:
                expected[local : local + length] = target[there : there + length]
            assert source == expected
        assert near.stats().streamed_bytes == 0


@pytest.mark.parametrize(("owner", "call"), [(QueuePair, "post_bind"), (Context, "create_window")])
async def test_a_window_that_the_provider_refuses_costs_only_itself(start_daemon, monkeypatch, owner, call):
    start_daemon(device())
    async with pair() as (near, far), far.expose(b"before") as other:
        monkeypatch.setattr(owner, call, refuse(errno.EOPNOTSUPP))
        await asyncio.gather(*(assert_streamed(near, far, bytearray(100)) for _ in range(1500)))
        assert await near.read(other.token) == b"before"
        credits = path_of(far).one_sided.credits
        assert (epoch_of(near), credits.free) == (1, credits.total)


async def test_a_bind_that_fails_in_the_device_is_not_repeated_in_the_next_epoch(start_daemon, monkeypatch):
    start_daemon(device())
    real = MemoryWindow.bind
    monkeypatch.setattr(MemoryWindow, "bind", lambda *arguments: arguments[5] < 5000 and real(*arguments))
    async with pair() as (near, far):
        async with far.expose(bytes(5000)) as window:
            assert await near.read(window.token) == bytes(5000)
        await on("rdma", (near, far))
        binds = spy(monkeypatch, QueuePair, "post_bind")
        await assert_one_sided(near, far, bytearray(4999))
        for size in (5000, 9000):
            await assert_streamed(near, far, bytearray(size))
        assert (len(binds), epoch_of(near)) == (1, 2)


async def test_bnxt_re_claims_windows_that_it_cannot_make_and_is_one_sided_all_the_same(start_daemon):
    daemon = start_daemon(device(profile="bnxt_re"))
    assert not daemon.get("/v1/devices/sim0")["windows"]
    async with pair() as (near, far):
        await assert_one_sided(near, far, bytearray(10_000))


@pytest.mark.parametrize(("profile", "send_wr"), [("irdma", 16), ("bnxt_re", 16), ("mlx5", 2), ("mlx5", 16)])
async def test_a_key_works_for_its_own_peer_alone(start_daemon, profile, send_wr):
    start_daemon(device(profile=profile))
    await assert_no_other_peer_can_use_a_key(send_wr=send_wr)


async def test_without_windows_a_registered_buffer_is_pinned_once_for_each_connection_that_uses_it(start_daemon):
    daemon = start_daemon(device(profile="irdma"))
    memory = bytearray(1 << 20)

    def copies():
        return daemon.get("/v1/holders")["items"][0]["registered_bytes"] / len(memory)

    async with pair() as (near, far), far.expose(b"") as empty, await rdmad.register(memory):
        assert (copies(), await near.read(empty.token)) == (1, b"")
        async with pair() as (other_near, other_far):
            for count, (caller, owner) in enumerate([(near, far), (other_near, other_far)], 1):
                async with owner.expose(b"data") as window:
                    await caller.read_into(window.token, memoryview(memory)[:4])
                assert (copies(), caller.stats().one_sided_bytes) == (count, 4)
        await until(lambda: copies() == 1)
    await until(lambda: copies() == 0)


@pytest.mark.parametrize("size_bytes", [1025, 32 << 10, 600 << 10])
async def test_a_read_that_soft_roce_ends_short_is_made_again(start_daemon, monkeypatch, size_bytes):
    """As the kernel does it: only the first packet lands, the read succeeds, and what is posted after it is flushed."""
    start_daemon(device(profile="rxe"))
    real = QueuePair.post_transfers

    def end_short(qp, write, pieces, *rest):
        if pieces[2][-1] <= 1024:
            qp.fail()
        real(qp, write, (*pieces[:2], array("I", [min(length, 1024) for length in pieces[2]])), *rest)

    async with pair() as (near, far), far.expose(data := os.urandom(size_bytes)) as window:
        monkeypatch.setattr(QueuePair, "post_transfers", end_short)
        assert await near.read(window.token) == data


async def test_keys_beyond_the_bound_are_dropped_and_the_stream_serves(start_daemon, monkeypatch):
    start_daemon(device(max_window_size="4KiB"))
    monkeypatch.setattr(remote, "MAX_FURTHER_KEYS", 5)
    data = os.urandom(4 * 4096)
    async with pair() as (near, far):
        async with far.expose(data) as first, far.expose(data) as second:
            assert await near.read(first.token) == await near.read(second.token) == data
            assert (near.stats().one_sided_bytes, near.stats().streamed_bytes) == (len(data), len(data))
        await assert_one_sided(near, far, bytearray(data))


@pytest.mark.parametrize("keys", [[(101, 0)], [(50, 0), (49, 0)], [(50, (1 << 64) - 50)]])
def test_keys_that_do_not_tile_the_window_break_the_protocol(keys):
    window = remote.Announcement(100, True, 1, [remote.Key(offset, address, 1) for offset, address in [(0, 0), *keys]])
    with pytest.raises(Violation, match="cannot exist"):
        remote.unpack_announcement(remote.pack_announcement(bytes(16), window))


async def test_a_completion_channel_that_fails_ends_its_paths_and_does_not_spin(start_daemon, monkeypatch):
    start_daemon(device())
    async with pair() as (near, far):
        monkeypatch.setattr(CompletionChannel, "take_events", refuse(errno.EIO))
        takes = spy(monkeypatch, CompletionChannel, "take_events")
        await exchange(near, far)
        assert {near.grant.reason, far.grant.reason} == {"no_device"}
        await asyncio.sleep(0.5)
        assert len(takes) == epoch_of(near) <= 2
