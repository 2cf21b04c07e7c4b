"""Remote memory on every transport. A subclass supplies `connect`, and says if the device moves the data."""

import array
import asyncio
import mmap
import random

import numpy
import pytest

import rdmad
from rdmad.client.aio.windows import Windows
from tests.support.pairs import exchange, inner, path_of, until


async def shared(window, owner, caller):
    await owner.send(window.token)
    return await caller.recv()


class RemoteMemorySuite:
    one_sided = True
    register = staticmethod(rdmad.register)

    @pytest.fixture
    def served(self, monkeypatch):
        """The reads and writes that the owner's library carried out, as opposed to its device."""
        calls = []
        answer = Windows._answer
        monkeypatch.setattr(Windows, "_answer", lambda *arguments: (calls.append(1), answer(*arguments)))
        return calls

    async def test_reads_and_writes_with_offsets(self, connect, served):
        buffer = bytearray(random.Random(2).randbytes(600_000))
        original = bytes(buffer)
        async with connect() as (near, far), far.expose(buffer, writable=True) as window:
            token = await shared(window, far, near)
            assert await near.read(token) == original
            assert await near.read(token, 599_990) == original[599_990:]
            assert await near.read(token, offset=5, length=0) == b""
            numbers = array.array("d", [0.0] * 4)
            assert await near.read_into(token, numbers, offset=16) == 32
            assert numbers.tobytes() == original[16:48]
            await near.write(token, b"x" * 300_000, offset=100)
            await near.send(b"written")
            await far.recv()
            assert buffer == original[:100] + b"x" * 300_000 + original[300_100:]
            assert window.one_sided == self.one_sided
            stats, moved_bytes = near.stats(), 600_000 + 10 + 32 + 300_000
            assert (stats.one_sided_bytes, stats.streamed_bytes)[:: 1 if self.one_sided else -1] == (moved_bytes, 0)
            assert far.stats().served_bytes == stats.streamed_bytes
        assert bool(served) != self.one_sided

    async def test_bytes_maps_and_empty_buffers_can_be_exposed(self, connect, served, tmp_path):
        (tmp_path / "file").write_bytes(b"on disk")
        with (tmp_path / "file").open("rb") as file, mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ) as mapped:
            async with connect() as (near, far):
                for buffer in (b"constant", b"", memoryview(bytearray(b"0123456789AB")).cast("H", (2, 3))):
                    async with far.expose(buffer) as window:
                        assert await near.read(await shared(window, far, near)) == bytes(buffer)
                assert bool(served) != self.one_sided
                async with far.expose(numpy.frombuffer(mapped, "u1")[1:]) as window:
                    assert await near.read(await shared(window, far, near)) == b"n disk"
                    assert window.one_sided == (self.one_sided and not path_of(far).adapter.device.windows)
                with pytest.raises(TypeError, match="read-only"):
                    await far.expose(b"constant", writable=True)

    async def test_many_pieces_move_in_one_call(self, connect, served):
        rng = random.Random(3)
        count, size = 5000, 24
        source, target, back = rng.randbytes(count * size), bytearray(count * size), bytearray(count * size)
        order = rng.sample(range(count), count)
        pieces = [(at * size, place * size, size) for at, place in enumerate(order)]
        async with connect() as (near, far), far.expose(target, writable=True) as window:
            token = await shared(window, far, near)
            await near.write_many(token, source, pieces)
            await near.read_many(token, back, iter(pieces))
        assert all(target[remote : remote + size] == source[local : local + size] for local, remote, _ in pieces)
        assert back == source
        assert bool(served) != self.one_sided

    async def test_pieces_may_be_an_array_or_prepared_once(self, connect):
        source, target = random.Random(4).randbytes(400_000), bytearray(400_000)
        # The first three are neighbours, and too long together for one work request.
        table = numpy.array([[100_000 * at, 100_000 * ((at + 1) % 4), 100_000] for at in range(4)])
        prepared = rdmad.Pieces(table)
        async with connect() as (near, far), far.expose(target, writable=True) as window:
            token = await shared(window, far, near)
            await near.write_many(token, source, table)
            for back in (bytearray(400_000), bytearray(400_000)):
                await near.read_many(token, back, prepared)
                assert back == source
        assert target == source[300_000:] + source[:300_000]

    async def test_a_bad_access_changes_no_byte_and_the_connection_goes_on(self, connect):
        buffer = bytearray(100)
        async with connect() as (near, far), connect() as (_, other):
            async with far.expose(buffer, writable=True) as closed:
                await near.read(await shared(closed, far, near))
            async with (
                far.expose(memoryview(buffer)[10:20], writable=True) as window,
                far.expose(buffer) as read_only,
                other.expose(buffer, writable=True) as foreign,
            ):
                for token, offset in [
                    (closed.token, 0),
                    (foreign.token, 0),
                    (read_only.token, 0),
                    (bytes(16), 0),
                    (b"short", 0),
                    (window.token, 7),
                    (window.token, -1),
                ]:
                    with pytest.raises(rdmad.AccessError):
                        await near.write(token, b"evil", offset)
                with pytest.raises(rdmad.AccessError):
                    await near.write_many(window.token, b"evil", [(0, 0, 4), (0, 8, 4)])
                with pytest.raises(rdmad.AccessError):
                    await near.read(window.token, 5, 6)
                with pytest.raises(ValueError, match="outside the buffer"):
                    await near.write_many(window.token, b"evil", [(2, 0, 4)])
            await exchange(near, far)
        assert not any(buffer)

    @pytest.mark.parametrize("lie", ["closed", "longer", "writable"])
    async def test_the_owner_refuses_what_a_lying_library_lets_through(self, connect, lie):
        """The other operations in flight are done again after the device has failed the QP."""
        buffer, other = bytearray(8192), bytearray(400_000)
        async with connect() as (near, far), await self.register(buffer), far.expose(other, writable=True) as honest:
            window = await far.expose(memoryview(buffer)[:4096], writable=lie != "writable")
            token = await shared(window, far, near)
            known, path = inner(near)._transfers._windows[token], path_of(near)
            if lie == "closed":
                await window.close()
                await exchange(far, near)
            inner(near)._transfers._windows[token] = known._replace(length=8192, writable=True)
            bad = asyncio.create_task(near.write(token, b"evil", 5000 if lie == "longer" else 0))
            await near.write(honest.token, b"g" * len(other))
            with pytest.raises(rdmad.AccessError):
                await bad
            assert not any(buffer)
            assert other == b"g" * len(other)
            if self.one_sided:
                assert path.failure, "the device itself should have refused, and so failed the QP"
                await until(lambda: path_of(near) and path_of(far))
            await exchange(near, far)
            await window.close()

    async def test_a_cancelled_read_touches_the_buffer_no_more(self, connect):
        async with connect() as (near, far), far.expose(b"s" * (4 << 20)) as window:
            token = await shared(window, far, near)
            target = bytearray(4 << 20)
            reader = asyncio.create_task(near.read_into(token, target))
            while not target[0]:
                await asyncio.sleep(0)
            reader.cancel()
            await asyncio.gather(reader, return_exceptions=True)
            target[:] = bytes(len(target))
            assert await near.read(token, 0, 300_000) == b"s" * 300_000
            assert target == bytes(len(target))

    async def test_a_cancelled_exposure_leaves_nothing_open(self, connect):
        async with connect() as (near, far):
            for steps in range(30):
                exposing = asyncio.ensure_future(far.expose(bytearray(10)))
                for _ in range(steps):
                    await asyncio.sleep(0)
                exposing.cancel()
                (window,) = await asyncio.gather(exposing, return_exceptions=True)
                if not isinstance(window, BaseException):
                    await window.close()
            await until(lambda: not inner(far)._windows._by_token)
            await exchange(far, near)
            assert not inner(near)._transfers._windows

    async def test_open_windows_do_not_block_a_close_and_end_with_the_connection(self, connect):
        buffer = bytearray(10)
        async with connect() as (near, far):
            windows = [await far.expose(buffer, writable=True) for _ in range(20)]
            await windows[0].close()
            await far.close()
            buffer.extend(b"nothing holds the buffer any more")
            with pytest.raises(rdmad.ConnectionLost):
                await near.write(windows[1].token, b"late")
