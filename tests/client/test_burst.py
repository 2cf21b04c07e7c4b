"""Only a burst's messages wait for the loop's next turn."""

import asyncio
from types import SimpleNamespace

import pytest

from rdmad.client import burst
from rdmad.client.channel import WINDOW_BYTES, Channel


class Wire:
    def __init__(self):
        self.writes = 0
        self.channel = Channel(self, WINDOW_BYTES, lambda: None)
        self.channel.agree(WINDOW_BYTES, WINDOW_BYTES)
        self.channel.use(self)

    @property
    def unsent_bytes(self):
        return self.channel.outbox.end - self.channel.outbox.cursor

    def send_whole(self, message):
        return False

    def pump(self):
        self.writes += bool(self.channel.outbox.take(self.unsent_bytes))


@pytest.fixture
def clock(monkeypatch):
    clock = SimpleNamespace(now=1.0, monotonic=lambda: clock.now)
    monkeypatch.setattr(burst, "time", clock)
    return clock


async def test_a_burst_shares_writes_and_ends_with_the_turn(clock):
    wire = Wire()
    for _ in range(1000):
        wire.channel.send(bytes(1000))
        assert wire.unsent_bytes < burst.MAX_HELD_BYTES
    assert wire.writes < 50
    await asyncio.sleep(0)
    assert not wire.unsent_bytes


async def test_a_few_messages_in_each_turn_never_wait(clock):
    wire = Wire()
    for count in [*range(burst.MESSAGES_BEFORE_BURST + 1)] * 5:
        for _ in range(count):
            wire.channel.send(b"now")
            assert not wire.unsent_bytes
        await asyncio.sleep(0)


async def test_a_slow_sender_that_never_yields_is_in_no_burst(clock):
    wire = Wire()
    for _ in range(200):
        clock.now += 2 * burst.MAX_HELD_SECONDS
        wire.channel.send(b"now")
        assert not wire.unsent_bytes
