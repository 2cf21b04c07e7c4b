"""What the device itself refuses, when the caller's library checks nothing."""

import mmap

import pytest

import rdmad
from tests.support.pairs import exchange, pair, path_of, until
from tests.support.raw_keys import REFUSED, assert_no_other_peer_can_use_a_key, key_of, raw_write


@pytest.fixture
async def ends(daemon, device, address):
    async with pair(address, device=device) as (near, far):
        yield near, far
        await until(lambda: path_of(near) and path_of(far))
        await exchange(near, far)


@pytest.mark.parametrize("registered", [False, True])
async def test_the_key_of_a_closed_window_is_refused(ends, registered):
    (near, far), buffer = ends, bytearray(4096)
    async with await rdmad.register(buffer if registered else b""):
        async with far.expose(buffer, writable=True) as window:
            key = await key_of(window, near)
            assert await raw_write(near, *key, b"good") is None
        assert await raw_write(near, *key, b"evil") == REFUSED
    assert buffer == b"good" + bytes(4092)


@pytest.mark.parametrize("offset", [-1, 997, 1000, 5000])
async def test_a_write_outside_an_exposed_slice_of_a_registered_buffer_is_refused(ends, offset):
    (near, far), buffer = ends, bytearray(8192)
    async with await rdmad.register(buffer), far.expose(memoryview(buffer)[100:1100], writable=True) as window:
        address, rkey = await key_of(window, near)
        assert await raw_write(near, address + 996, rkey, b"good") is None
        assert await raw_write(near, address + offset, rkey, b"evil") == REFUSED
    assert buffer == bytes(1096) + b"good" + bytes(7092)


async def test_a_token_and_key_closed_1000_exposures_ago_reach_nothing(ends):
    (near, far), buffer = ends, bytearray(4096)
    path = path_of(near)
    # One region beneath them all, so that a key that came round again would be let in.
    async with await rdmad.register(buffer):
        async with far.expose(buffer, writable=True) as first:
            stale = await key_of(first, near)
        for _ in range(999):
            async with far.expose(buffer, writable=True) as window:
                assert await key_of(window, near) != stale
        async with far.expose(buffer, writable=True) as window:
            assert await raw_write(near, *await key_of(window, near), b"good") is None
            with pytest.raises(rdmad.AccessError):
                await near.write(first.token, b"evil")
            assert path_of(near) is path, "a key means nothing on another QP, so this must still be the first"
            assert await raw_write(near, *stale, b"evil") == REFUSED
    assert buffer == b"good" + bytes(4092)


@pytest.mark.parametrize("send_wr", [2, 16], ids=["no slot for a bind", "windows"])
async def test_a_key_works_for_its_own_peer_alone(daemon, device, address, send_wr):
    await assert_no_other_peer_can_use_a_key(address, device=device, send_wr=send_wr)


@pytest.mark.parametrize(("access", "one_sided"), [(mmap.ACCESS_READ, False), (mmap.ACCESS_COPY, True)])
async def test_a_mapped_file_is_one_sided_only_if_it_can_have_a_window(ends, tmp_path, access, one_sided):
    (near, far), path = ends, tmp_path / "weights"
    path.write_bytes(data := bytes(range(256)) * 16)
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=access) as mapped:
        async with far.expose(memoryview(mapped).toreadonly()) as window:
            assert (await near.read(window.token), window.one_sided) == (data, one_sided)
