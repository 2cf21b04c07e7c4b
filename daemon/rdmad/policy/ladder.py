"""The ladder: which sizes a request tries."""

from typing import NamedTuple


class Rung(NamedTuple):
    send_wr: int
    recv_wr: int

    def __str__(self) -> str:
        return f"{self.send_wr}/{self.recv_wr}"

    def halved(self, floor: "Rung") -> "Rung | None":
        """The next rung down, or None at the floor.

        The ratio is kept because the program chose it to suit its traffic: a queue that shrank alone would starve
        the other. The floor exists because a shallower queue stalls so often that TCP is the better transport.
        """
        return Rung(self.send_wr // 2, self.recv_wr // 2) if self.can_halve(floor) else None

    def can_halve(self, floor: "Rung") -> bool:
        return self.send_wr // 2 >= floor.send_wr and self.recv_wr // 2 >= floor.recv_wr
