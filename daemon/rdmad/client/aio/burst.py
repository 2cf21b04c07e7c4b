"""Lets a burst of small messages share system calls, while any other message leaves before its `send` returns."""

import asyncio
import time
from collections.abc import Callable

# From one to two times this many leave one by one, before a turn of the loop counts as a burst.
MESSAGES_BEFORE_BURST = 16
MAX_HELD_BYTES = 256 << 10
# A sender that computes between its messages, and never yields to the loop, is in no burst.
MAX_HELD_SECONDS = 0.001


class Burst:
    __slots__ = ("_flush", "_hold_until", "_messages")

    def __init__(self, flush: Callable[[], None]) -> None:
        self._flush = flush
        self._messages = 0
        self._hold_until = 0.0

    def holds(self, unsent_bytes: int) -> bool:
        """Counts a message. True if it may wait for those that follow, at most until the loop's next turn."""
        self._messages += 1
        if self._messages == MESSAGES_BEFORE_BURST:
            # Not for each message: that would cost a request and its answer an extra turn of the loop.
            asyncio.get_running_loop().call_soon(self._end)
        if self._messages <= 2 * MESSAGES_BEFORE_BURST:
            return False
        now = time.monotonic()
        if now < self._hold_until and unsent_bytes < MAX_HELD_BYTES:
            return True
        self._hold_until = now + MAX_HELD_SECONDS
        return False

    def resume(self) -> None:
        """For a sender that had to wait for credit: it is well ahead of its reader."""
        if self._messages < MESSAGES_BEFORE_BURST:
            asyncio.get_running_loop().call_soon(self._end)
        self._messages = 2 * MESSAGES_BEFORE_BURST

    def _end(self) -> None:
        self._messages = 0
        self._flush()
