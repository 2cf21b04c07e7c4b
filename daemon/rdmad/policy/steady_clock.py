"""A time of day that is safe to delete by."""

from collections import deque


class SteadyClock:
    """The wall clock may be wrong for a while, as after a boot with a flat battery. The monotonic one never jumps."""

    def __init__(self, looks: int) -> None:
        self._offsets: deque[float] = deque(maxlen=looks)

    def look(self, wall: float, monotonic: float) -> float | None:
        """The earliest that it can be now, by so many looks. None until there have been that many."""
        self._offsets.append(wall - monotonic)
        return monotonic + min(self._offsets) if len(self._offsets) == self._offsets.maxlen else None
