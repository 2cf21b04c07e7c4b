"""The memory behind slabs: sealed memfds, and a reserve of them faulted in before memory fragments."""

import asyncio
import contextlib
import fcntl
import logging
import os
from collections import deque
from typing import NamedTuple

from rdmad.host import linux
from rdmad.protocol.connections import SLAB_BYTES

REFILL_RETRY_SECONDS = 5

log = logging.getLogger(__name__)


class SlabMemory(NamedTuple):
    descriptor: int
    huge: bool


def _make(flags: int, *, faulted_in: bool = True) -> int:
    descriptor = linux.memfd_create(b"rdmad-slab", linux.MFD_CLOEXEC | linux.MFD_ALLOW_SEALING | flags)
    try:
        os.ftruncate(descriptor, SLAB_BYTES)
        if faulted_in:
            os.posix_fallocate(descriptor, 0, SLAB_BYTES)
        fcntl.fcntl(descriptor, linux.F_ADD_SEALS, linux.F_SEAL_SHRINK | linux.F_SEAL_GROW | linux.F_SEAL_SEAL)
    except OSError:
        os.close(descriptor)
        raise
    return descriptor


def make_slab(huge_pages: bool) -> SlabMemory:
    if huge_pages:
        with contextlib.suppress(OSError):
            return SlabMemory(_make(linux.MFD_HUGETLB | linux.MFD_HUGE_2MB), huge=True)
    return SlabMemory(_make(0), huge=False)


def make_empty_slab() -> int:
    """It takes no memory until somebody touches it, and then counts against that process's cgroup."""
    return _make(0, faulted_in=False)


class Reserve:
    def __init__(self) -> None:
        self.target_slabs = 0
        self.huge_pages = False
        self.slabs: deque[SlabMemory] = deque()
        self.filled_once = asyncio.Event()
        self._drawn_on = asyncio.Event()

    def resize(self, target_bytes: int, *, huge_pages: bool) -> None:
        self.target_slabs, self.huge_pages = target_bytes // SLAB_BYTES, huge_pages
        while len(self.slabs) > self.target_slabs:
            os.close(self.slabs.pop().descriptor)
        self._drawn_on.set()

    async def take(self) -> int:
        """A descriptor that the caller must close."""
        if self.slabs:
            self._drawn_on.set()
            return self.slabs.popleft().descriptor
        return (await asyncio.to_thread(make_slab, self.huge_pages)).descriptor

    async def keep_filled(self) -> None:
        try:
            while True:
                self._drawn_on.clear()
                try:
                    while len(self.slabs) < self.target_slabs:
                        self.slabs.append(await asyncio.to_thread(make_slab, self.huge_pages))
                except OSError as error:
                    log.warning("the reserve has %d of %d slabs: %s", len(self.slabs), self.target_slabs, error)
                    self.filled_once.set()
                    await asyncio.sleep(REFILL_RETRY_SECONDS)
                else:
                    self.filled_once.set()
                    await self._drawn_on.wait()
        finally:
            while self.slabs:
                os.close(self.slabs.pop().descriptor)
