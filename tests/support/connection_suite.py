"""What a connection does on every transport. A subclass supplies `connect`, which works like `pairs.pair`."""

import array
import asyncio
import random

import pytest

import rdmad
from rdmad.client.core.stream import CREDIT_BYTES
from tests.support.pairs import exchange, pair


async def fill(connection, size_bytes=64 << 10):
    """Sends until a send blocks. Returns how many went, and the blocked send."""
    for count in range(10 * CREDIT_BYTES // size_bytes):
        send = asyncio.ensure_future(connection.send(bytes([count % 256]) * size_bytes))
        if not (await asyncio.wait([send], timeout=0.3))[0]:
            return count, send
    pytest.fail("there was no back-pressure")


class ConnectionSuite:
    pair = staticmethod(pair)

    async def test_messages_of_every_length_arrive_whole_and_in_order(self, connect):
        rng = random.Random(1)
        sizes = [0, 1, 26, 27, 28, 4058, 4059, 4060, 4096, 8123, 0, 65_536, 262_144, CREDIT_BYTES + 1, 3]
        messages = [rng.randbytes(size) for size in sizes]
        async with connect() as (near, far):

            async def send_all():
                for message in messages:
                    await near.send(message)

            sender = asyncio.create_task(send_all())
            assert [await far.recv() for _ in messages] == messages
            await sender

    @pytest.mark.parametrize(
        ("connector", "acceptor"),
        [
            ({"send_wr": 1, "recv_wr": 1}, {"send_wr": 1, "recv_wr": 1}),
            ({"send_wr": 2, "recv_wr": 9, "block_size": 64}, {"send_wr": 100, "recv_wr": 3, "pooled": False}),
        ],
    )
    async def test_odd_depths_and_block_sizes_work_in_both_directions_at_once(self, connect, connector, acceptor):
        messages = [bytes([size % 251]) * size for size in range(0, 900, 60)]
        async with connect(connector=connector, acceptor=acceptor) as ends:
            for end in ends:
                for message in messages:
                    await end.send(message)
            for end in ends:
                assert [await end.recv() for _ in messages] == messages

    async def test_any_buffer_is_sent_as_it_was_at_the_call(self, connect):
        async with connect() as (near, far):
            numbers = array.array("i", range(100_000))
            expected = numbers.tobytes()
            await near.send(numbers)
            numbers[-1] = -1
            assert await far.recv() == expected
            with pytest.raises(TypeError, match="bytes-like"):
                await near.send("text")

    async def test_a_list_of_buffers_is_one_message(self, connect):
        async with connect(acceptor={"max_message_bytes": 100}) as (near, far):
            for parts in ([], [b"head", array.array("B", [1, 2]), bytearray(3)], (b"a", b"b")):
                await near.send(parts)
                assert await far.recv() == b"".join(parts)
            with pytest.raises(rdmad.MessageTooLarge, match="101 bytes"):
                await near.send([bytes(50), bytes(51)])
            with pytest.raises(TypeError, match="not str"):
                await near.send([b"first", "text"])
            await exchange(near, far)

    async def test_after_flush_the_peers_library_has_everything_and_an_abort_takes_none_of_it(self, connect):
        async with connect() as (near, far):
            await near.flush()
            for size in (5, 700_000):
                await near.send(bytes(size))
            await near.flush()
            sent, received = near.stats(), far.stats()
            assert (sent.messages_sent, sent.bytes_sent, sent.unacknowledged_bytes) == (2, 700_005, 0)
            assert (received.messages_received, received.bytes_received, received.unread_messages) == (2, 700_005, 2)
            assert not near.closed
            await near.abort()
            assert near.closed
            assert [len(await far.recv()) for _ in range(2)] == [5, 700_000]
            for end, words in ((far, "peer"), (near, "aborted")):
                with pytest.raises(rdmad.ConnectionLost, match=words):
                    await end.recv()
            assert far.closed

    async def test_recv_into_keeps_a_message_that_does_not_fit(self, connect):
        async with connect() as (near, far):
            await near.send(b"twelve bytes")
            with pytest.raises(rdmad.MessageTooLarge, match="12 bytes"):
                await far.recv_into(bytearray(11))
            buffer = bytearray(20)
            assert buffer[: await far.recv_into(buffer)] == b"twelve bytes"

    async def test_the_lower_limit_refuses_a_message_at_once(self, connect):
        async with connect(acceptor={"max_message_bytes": 100}) as (near, far):
            with pytest.raises(rdmad.MessageTooLarge, match="max_message_bytes is 100"):
                await near.send(bytes(101))
            await exchange(near, far, bytes(100))

    async def test_a_slow_reader_gives_back_pressure_and_a_cancelled_send_delivers_nothing(self, connect):
        async with connect() as (near, far):
            count, blocked = await fill(near)
            blocked.cancel()
            await far.send(b"the other direction still works")
            assert await near.recv() == b"the other direction still works"
            last = asyncio.create_task(near.send(b"last"))
            assert [(await far.recv())[0] for _ in range(count)] == list(range(count))
            assert await far.recv() == b"last"
            await last

    async def test_a_cancelled_recv_loses_nothing(self, connect):
        async with connect() as (near, far):
            got = []
            for number in range(40):
                receiver = asyncio.create_task(far.recv())
                await near.send(b"%d" % number * 3000)
                for _ in range(number % 7):
                    await asyncio.sleep(0)
                receiver.cancel()
                (outcome,) = await asyncio.gather(receiver, return_exceptions=True)
                got.append(outcome if isinstance(outcome, bytes) else await far.recv())
            assert got == [b"%d" % number * 3000 for number in range(40)]

    async def test_close_does_not_wait_for_the_peers_program(self, connect):
        async with connect() as (near, far):
            count, blocked = await fill(near)
            await near.close()
            with pytest.raises(rdmad.ConnectionLost):
                await blocked
            assert len([message async for message in far]) == count
            with pytest.raises(EOFError):
                await far.recv()
            with pytest.raises(rdmad.ConnectionLost, match="peer has closed"):
                await far.send(b"too late")

    async def test_both_sides_may_close_at_once(self, connect):
        async with connect() as (near, far):
            await near.send(bytes(1 << 20))
            await far.send(bytes(1 << 20))
            await asyncio.gather(near.close(), far.close())
            assert [[len(message) async for message in end] for end in (near, far)] == [[1 << 20]] * 2
            with pytest.raises(rdmad.ConnectionLost, match="closed"):
                await near.send(b"")
