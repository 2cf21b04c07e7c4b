"""How users share a bound, so that whatever one of them takes, the next still gets some, and so does root."""

from collections import Counter

# A uid, or the address of an HTTP client on another host. None is for administrators, who may take all that is free.
Owner = int | str | None

RESERVE_DIVISOR = 16  # This part of a bound is for administrators alone.
LEFT_DIVISOR = 4  # A user leaves this part of what the others have left.


class Shares:
    """Who holds how much of one bounded thing."""

    __slots__ = ("_held", "total")

    def __init__(self) -> None:
        self.total = 0
        self._held = Counter[Owner]()

    def held_by(self, owner: Owner) -> int:
        return self._held[owner]

    def count(self, owner: Owner, change: int) -> None:
        self.total += change
        if held := self._held[owner] + change:
            self._held[owner] = held
        else:
            del self._held[owner]

    def most_for(self, owner: Owner, limit: int) -> int:
        """What it may hold in all, beside what the others hold now."""
        left = limit - self.total + self._held[owner]
        if owner is None:
            return left
        left = max(0, left - limit // RESERVE_DIVISOR)
        return left - left // LEFT_DIVISOR

    def fullest_ratio(self, limit: int) -> float:
        """Of the whole, or of one user's share, whichever is nearer its end."""
        ratios = (held / max(self.most_for(owner, limit), held) for owner, held in self._held.items())
        return max([self.total / max(limit, 1), *ratios])

    def has_room(self, owner: Owner, limit: int, more: int = 1) -> bool:
        return self._held[owner] + more <= self.most_for(owner, limit)

    def why_no_room(self, owner: Owner, limit: int, things: str, more: int = 1) -> str | None:
        if self.has_room(owner, limit, more):
            return None
        if self.total + more > limit:
            return f"there are {self.total} {things} already"
        who = f"user {owner}" if isinstance(owner, int) else owner
        return f"{who} has {self._held[owner]} {things}, which is all of one user's share of {limit} just now"
