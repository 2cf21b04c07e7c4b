"""Only a burst's messages wait for the loop's next turn."""

import asyncio
from types import SimpleNamespace

import pytest

from rdmad.client.aio import burst, tcp
from tests.support.pairs import pair


@pytest.fixture
def clock(monkeypatch):
    clock = SimpleNamespace(now=1.0, monotonic=lambda: clock.now)
    monkeypatch.setattr(burst, "time", clock)
    return clock


@pytest.fixture
async def near():
    async with pair() as (near, _):
        yield near


def unsent_bytes(connection):
    return connection._stream.outbox.end - connection._stream.outbox.cursor


async def test_a_burst_shares_writes_and_ends_with_the_turn(clock, near, monkeypatch):
    writes, write = [], tcp.Tcp.write
    monkeypatch.setattr(tcp.Tcp, "write", lambda *arguments: (writes.append(1), write(*arguments)))
    for _ in range(1000):
        await near.send(bytes(1000))
        assert unsent_bytes(near) < burst.MAX_HELD_BYTES
    assert len(writes) < 50
    assert unsent_bytes(near)
    await asyncio.sleep(0)
    assert not unsent_bytes(near)


async def test_a_few_messages_in_each_turn_never_wait(clock, near):
    for count in [*range(burst.MESSAGES_BEFORE_BURST + 1)] * 5:
        for _ in range(count):
            await near.send(b"now")
            assert not unsent_bytes(near)
        await asyncio.sleep(0)


async def test_a_slow_sender_that_never_yields_is_in_no_burst(clock, near):
    for _ in range(200):
        clock.now += 2 * burst.MAX_HELD_SECONDS
        await near.send(b"now")
        assert not unsent_bytes(near)
