"""Ports and addresses."""

import asyncio
import errno
import resource
import socket

import pytest

import rdmad
from tests.support.pairs import exchange, until


@pytest.mark.skipif(not socket.has_dualstack_ipv6(), reason="the host has no IPv6")
async def test_any_port_on_every_address_is_one_port(monkeypatch):
    # Not really every address: a test listens only on loopback.
    resolve = socket.getaddrinfo
    monkeypatch.setattr(
        socket,
        "getaddrinfo",
        lambda host, *rest, **more: [
            each for name in ([host] if host else ["127.0.0.1", "::1"]) for each in resolve(name, *rest, **more)
        ],
    )
    bound, bind = [], socket.socket.bind
    monkeypatch.setattr(socket.socket, "bind", lambda sock, address: (bind(sock, address), bound.append(sock)))
    async with await rdmad.listen("", 0) as listener:
        assert [sock.getsockname()[1] for sock in bound] == [listener.port] * len(bound)
        for host in [sock.getsockname()[0] for sock in bound]:
            async with await rdmad.connect(host, listener.port) as near, await listener.accept() as far:
                assert near.peer == (host, listener.port)
                await exchange(near, far)
        assert len(bound) == 2


async def test_listeners_share_a_port_only_with_reuse_port():
    async with await rdmad.listen("127.0.0.1", 0, reuse_port=True) as first:
        with pytest.raises(OSError, match="in use"):
            await rdmad.listen("127.0.0.1", first.port)
        async with await rdmad.listen("127.0.0.1", first.port, reuse_port=True) as second:
            await first.close()
            async with await rdmad.connect("127.0.0.1", first.port) as near, await second.accept() as far:
                await exchange(near, far)


async def test_local_addr_is_the_address_that_the_peer_sees():
    async with await rdmad.listen("127.0.0.1", 0) as listener:
        near = await rdmad.connect("127.0.0.1", listener.port, local_addr=("127.0.0.9", 0))
        async with near, await listener.accept() as far:
            assert far.peer[0] == "127.0.0.9"
        with pytest.raises(OSError, match="local_addr has no address") as raised:
            await rdmad.connect("127.0.0.1", listener.port, local_addr=("::1", 0))
        assert raised.value.errno == errno.EAFNOSUPPORT


async def test_a_port_past_the_last_is_no_other_port():
    with pytest.raises(OverflowError):
        await rdmad.listen("127.0.0.1", 70_000)


async def test_a_listener_that_runs_out_of_descriptors_waits_and_goes_on(caplog, monkeypatch):
    monkeypatch.setattr("rdmad.client.aio.log._warned", set())
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    async with await rdmad.listen("127.0.0.1", 0) as listener:
        with socket.create_connection(("127.0.0.1", listener.port)):
            resource.setrlimit(resource.RLIMIT_NOFILE, (0, limits[1]))
            try:
                await until(lambda: "cannot accept" in caplog.text)
            finally:
                resource.setrlimit(resource.RLIMIT_NOFILE, limits)
            near, far = await asyncio.gather(rdmad.connect("127.0.0.1", listener.port), listener.accept())
            async with near, far:
                await exchange(near, far)
