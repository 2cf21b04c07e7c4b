"""The DMA pool's books: which holder has which slab, and which connection has which blocks."""

from bisect import bisect
from collections.abc import Iterable
from dataclasses import dataclass, field

from rdmad.policy.device_account import DeviceAccount
from rdmad.protocol.connections import SLAB_BYTES


class Slab:
    """2 MiB of one holder's, cut into blocks of one size."""

    __slots__ = ("block_size", "fetched", "free_blocks", "free_runs", "id", "registered_on")

    def __init__(self, slab_id: str, block_size: int) -> None:
        self.id = slab_id
        self.block_size = block_size
        self.free_blocks = SLAB_BYTES // block_size
        self.free_runs = [(0, self.free_blocks)]  # (first block, count), in order and never adjacent
        self.fetched = False
        self.registered_on: dict[DeviceAccount, str] = {}  # with the id of each

    @property
    def is_empty(self) -> bool:
        return self.free_blocks * self.block_size == SLAB_BYTES

    def take(self, count: int) -> list["Run"]:
        runs = []
        self.free_blocks -= count
        while count:
            first, length = self.free_runs[0]
            if length > count:
                self.free_runs[0] = (first + count, length - count)
                length = count
            else:
                del self.free_runs[0]
            count -= length
            runs.append((self, first, length))
        return runs

    def take_exactly(self, first: int, count: int) -> list["Run"]:
        at = bisect(self.free_runs, (first, SLAB_BYTES)) - 1
        start, length = self.free_runs[at] if at >= 0 else (0, 0)
        if first + count > start + length:
            raise RuntimeError(f"blocks {first}+{count} of slab {self.id} are taken already")
        around = ((start, first - start), (first + count, start + length - first - count))
        self.free_runs[at : at + 1] = [run for run in around if run[1]]
        self.free_blocks -= count
        return [(self, first, count)]

    def give_back(self, first: int, count: int) -> None:
        runs = self.free_runs
        at = bisect(runs, (first, 0))
        end_before = sum(runs[at - 1]) if at else -1
        start_after = runs[at][0] if at < len(runs) else SLAB_BYTES
        if end_before > first or first + count > start_after:
            raise RuntimeError(f"blocks {first}+{count} of slab {self.id} were freed twice")
        self.free_blocks += count
        if first + count == start_after:
            count += runs.pop(at)[1]
        if end_before == first:
            runs[at - 1] = (runs[at - 1][0], runs[at - 1][1] + count)
        else:
            runs.insert(at, (first, count))


Run = tuple[Slab, int, int]  # slab, first block, count


def unregistered(runs: Iterable[Run], device: DeviceAccount) -> int:
    """How many of their slabs the device does not know yet."""
    return len({slab for slab, _, _ in runs if device not in slab.registered_on})


@dataclass(slots=True)
class Plan:
    """Where some blocks would come from. Making a plan takes nothing."""

    from_slabs: list[tuple[Slab, int]]
    new_slabs: int
    new_registrations: int


@dataclass(slots=True)
class HolderPool:
    """One holder's slabs. A ring need not be contiguous, so free blocks of the right size always suffice."""

    slabs: dict[str, Slab] = field(default_factory=dict)
    used_bytes: int = 0
    spares: dict[Slab, None] = field(default_factory=dict)  # Empty, but still mapped by the holder.
    _with_room: dict[int, dict[Slab, None]] = field(default_factory=dict)

    def plan(self, block_size: int, blocks: int, device: DeviceAccount) -> Plan:
        from_slabs = []
        registrations = 0
        # Slabs that this device knows already come first: they cost no registration.
        for registered in (True, False) if blocks else ():
            for slab in self._with_room.get(block_size, ()):
                if (device in slab.registered_on) == registered:
                    registrations += not registered
                    if blocks <= slab.free_blocks:
                        from_slabs.append((slab, blocks))
                        return Plan(from_slabs, 0, registrations)
                    from_slabs.append((slab, slab.free_blocks))
                    blocks -= slab.free_blocks
        new_slabs = -(-blocks * block_size // SLAB_BYTES)
        return Plan(from_slabs, new_slabs, registrations + new_slabs)

    def add(self, slab: Slab) -> None:
        self.slabs[slab.id] = slab
        self._with_room.setdefault(slab.block_size, {})[slab] = None

    def remove(self, slab: Slab) -> None:
        del self.slabs[slab.id]
        del self._with_room[slab.block_size][slab]
        self.spares.pop(slab, None)

    def take(self, slab: Slab, count: int, first: int | None = None) -> list[Run]:
        runs = slab.take(count) if first is None else slab.take_exactly(first, count)
        self.used_bytes += count * slab.block_size
        self.spares.pop(slab, None)
        if not slab.free_blocks:
            del self._with_room[slab.block_size][slab]
        return runs

    def give_back(self, runs: Iterable[Run]) -> list[Slab]:
        """Frees blocks, and returns the slabs that this leaves empty."""
        emptied = []
        for slab, first, count in runs:
            slab.give_back(first, count)
            self.used_bytes -= count * slab.block_size
            self._with_room[slab.block_size][slab] = None
            if slab.is_empty:
                emptied.append(slab)
        return emptied
