"""How far counters have risen of late. Only the rises are kept, so a quiet port costs next to nothing."""

from collections import Counter, deque
from collections.abc import Mapping
from dataclasses import dataclass, field

HOUR_SECONDS = 3600
RATE_SECONDS = 300
MAX_RISES_KEPT = 256


@dataclass(slots=True)
class Counted:
    """The counters of one port, device or interface."""

    values: Mapping[str, int]
    read_at: float
    first_read_at: float
    in_last_hour: Counter[str] = field(default_factory=Counter)
    recently: Counter[str] = field(default_factory=Counter)
    recent_seconds: float = 0  # The time that `recently` covers.
    rises: deque[tuple[float, float, dict[str, int]]] = field(default_factory=lambda: deque(maxlen=MAX_RISES_KEPT))

    def add(self, values: Mapping[str, int], now: float) -> None:
        """A counter that has fallen was reset, and says nothing this once."""
        before = self.values
        if rises := {name: value - before[name] for name, value in values.items() if value > before.get(name, value)}:
            self.rises.append((self.read_at, now, rises))
        self.values, self.read_at = values, now
        while self.rises and self.rises[0][1] <= now - HOUR_SECONDS:
            self.rises.popleft()
        self.in_last_hour, self.recently = Counter(), Counter()
        start = max(self.first_read_at, now - RATE_SECONDS)
        for since, until, rises in self.rises:
            self.in_last_hour.update(rises)
            if until > now - RATE_SECONDS:
                self.recently.update(rises)
                start = min(start, since)
        self.recent_seconds = now - start

    def rose_at(self, name: str) -> float | None:
        return next((until for _, until, rises in reversed(self.rises) if name in rises), None)

    def per_second(self, *names: str) -> float:
        return sum(self.recently[name] for name in names) / self.recent_seconds if self.recent_seconds else 0


def updated(
    history: Mapping[str, Counted], readings: Mapping[str, Mapping[str, int] | None], now: float
) -> dict[str, Counted]:
    """By subject. One that is not among the readings is gone, and one with None could not be read."""
    for subject, values in readings.items():
        if values is not None and subject in history:
            history[subject].add(values, now)
    fresh = {subject: Counted(values, now, now) for subject, values in readings.items() if values is not None}
    return fresh | {subject: counted for subject, counted in history.items() if subject in readings}
