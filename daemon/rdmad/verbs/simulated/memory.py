"""Simulated regions and windows, and the key checks that an adapter makes."""

import errno
import threading
from collections.abc import Iterator

from rdmad.verbs import interface
from rdmad.verbs.interface import Access
from rdmad.verbs.simulated.locking import locked

_REGION_SPACING = 1 << 40


class KeyTable(interface.ProtectionDomain):
    """One protection domain. A key is an index and 8 bits that vary, as on an adapter."""

    def __init__(self, lock: "threading.RLock", indexes: Iterator[int], *, enforces_window_bounds: bool) -> None:
        """The lock and the indexes are the device's."""
        self.lock = lock
        self.entries: dict[int, Region | MemoryWindow] = {}
        self.indexes = indexes
        self._enforces_window_bounds = enforces_window_bounds

    def close(self) -> None:
        self.entries.clear()

    def local(self, lkey: int, address: int, length: int, needed: Access) -> memoryview | None:
        region = self.entries.get(lkey >> 8)
        if isinstance(region, Region) and region.lkey == lkey and needed in region.access:
            return region.part(address, length)
        return None

    def inline(self, address: int, length: int) -> memoryview | None:
        """Inline data needs no key."""
        return self.local(address // _REGION_SPACING << 8, address, length, Access.LOCAL_READ)

    def remote(self, qp: object, rkey: int, address: int, length: int, needed: Access) -> memoryview | None:
        if not length:
            return memoryview(bytearray())  # Adapters check no key for an empty transfer.
        entry = self.entries.get(rkey >> 8)
        if not isinstance(entry, MemoryWindow):
            return self.local(rkey, address, length, needed)
        if entry.rkey != rkey or entry.qp is not qp or not entry.region or needed not in entry.access:
            return None
        if self._enforces_window_bounds and not entry.address <= address <= entry.address + entry.length - length:
            return None
        return entry.region.part(address, length)


class Region(interface.Region):
    def __init__(self, table: KeyTable, memory: memoryview, access: Access) -> None:
        if not len(memory) or (Access.REMOTE_WRITE in access and Access.LOCAL_WRITE not in access):
            raise OSError(errno.EINVAL, "an empty region, or remote write without local write")
        if memory.readonly and Access.LOCAL_WRITE in access:
            raise OSError(errno.EFAULT, "the memory is read-only")
        index = next(table.indexes)
        self.lkey = self.rkey = index << 8
        self.address = index % (1 << 23) * _REGION_SPACING
        self.access = access
        self.windows: set[MemoryWindow] = set()
        self._memory = memory[:]
        self.lock, self._table = table.lock, table
        table.entries[index] = self

    def part(self, address: int, length: int) -> memoryview | None:
        start = address - self.address
        return self._memory[start : start + length] if 0 <= start <= len(self._memory) - length else None

    @locked
    def close(self) -> None:
        if self.windows:
            raise OSError(errno.EBUSY, "a window is bound to the region")
        self._table.entries.pop(self.lkey >> 8, None)
        self._memory.release()


class MemoryWindow(interface.MemoryWindow):
    def __init__(self, table: KeyTable) -> None:
        index = next(table.indexes)
        self.rkey = index << 8
        self.qp: object = None
        self.region: Region | None = None
        self._siblings: set[MemoryWindow] = set()
        self.lock, self._table = table.lock, table
        table.entries[index] = self

    def bind(
        self, qp: object, siblings: set["MemoryWindow"], region: Region, address: int, length: int, access: Access
    ) -> bool:
        needed = Access.MW_BIND | (Access.LOCAL_WRITE if Access.REMOTE_WRITE in access else 0)
        if self.region or self._table.local(region.lkey, address, length, needed) is None:
            return False
        self.qp, self.region, self.address, self.length, self.access = qp, region, address, length, access
        self._siblings = siblings
        siblings.add(self)
        region.windows.add(self)
        return True

    def unbind(self) -> None:
        if self.region:
            self.region.windows.discard(self)
        self._siblings.discard(self)
        self.qp = self.region = None

    @locked
    def close(self) -> None:
        self.unbind()
        self._table.entries.pop(self.rkey >> 8, None)
