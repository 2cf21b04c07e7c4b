"""Work and memory that must not grow with what is merely there. These count; none of them times."""

import asyncio
import contextlib
import random
import sys
import tracemalloc

import pytest

import rdmad
from tests.support.daemon import device
from tests.support.pairs import exchange, pair, until


@contextlib.contextmanager
def lines_run():
    """Counts the lines of the library that run on this thread."""
    count = [0]

    def trace(frame, event, argument):
        count[0] += event == "line"
        return trace if "/rdmad/" in frame.f_code.co_filename else None

    before = sys.gettrace()
    sys.settrace(trace)
    try:
        yield count
    finally:
        sys.settrace(before)


@pytest.mark.parametrize("served_by", ["sim0", "absent"])
async def test_an_idle_sender_keeps_nothing_that_the_peer_has_read(start_daemon, served_by):
    start_daemon(device())
    async with pair(device=served_by) as (near, far):
        tracemalloc.start()
        try:
            await near.send(bytearray(500 << 10))
            await far.recv()
            await until(lambda: tracemalloc.get_traced_memory()[0] < 250 << 10, 10)
        finally:
            tracemalloc.stop()


async def test_a_message_wakes_one_of_a_thousand_readers():
    async with pair() as (near, far):
        readers = [asyncio.create_task(far.recv()) for _ in range(1000)]
        await asyncio.sleep(0)
        with lines_run() as lines:
            await near.send(b"0")
            await readers[0]
            await asyncio.sleep(0)
        assert lines[0] < 1000
        for number in range(1, 1000):
            await near.send(b"%d" % number)
        assert await asyncio.gather(*readers) == [b"%d" % number for number in range(1000)]


async def test_a_reader_that_is_woken_and_cannot_take_the_message_passes_it_on():
    async with pair() as (near, far):
        cancelled, too_small, last = map(asyncio.create_task, (far.recv(), far.recv_into(bytearray(1)), far.recv()))
        await asyncio.sleep(0)
        far._stream.on_whole(0, b"the only one")
        far._driver.step()
        cancelled.cancel()
        assert await asyncio.wait_for(last, 30) == b"the only one"
        assert isinstance(too_small.exception(), rdmad.MessageTooLarge)
        near.abort()


async def test_a_transfer_does_not_look_through_the_registered_buffers(start_daemon):
    start_daemon(device())
    buffers = [bytearray(8) for _ in range(4000)]
    async with contextlib.AsyncExitStack() as stack:
        for buffer in buffers:
            await stack.enter_async_context(await rdmad.register(buffer))
        async with pair() as (near, far), far.expose(b"exposed!") as window:
            await exchange(far, near)
            await near.read_into(window.token, buffers[-1])
            with lines_run() as lines:
                await near.read_into(window.token, buffers[-1])
            assert lines[0] < len(buffers)


def test_the_index_finds_a_range_whenever_a_scan_would():
    from rdmad.client.rdma.registrations import Range, RangeIndex

    rng = random.Random(5)

    def any_range():
        return Range(start := rng.randrange(60), start + rng.randint(1, 20))

    for _ in range(300):
        ranges = [any_range() for _ in range(rng.randrange(8))]
        index, wanted = RangeIndex((each, each) for each in ranges), any_range()
        holding = [each for each in ranges if each.start <= wanted.start and wanted.end <= each.end]
        assert index.find(wanted, exactly=False) in (holding or [None])
        assert index.find(wanted, exactly=True) == (wanted if wanted in ranges else None)
