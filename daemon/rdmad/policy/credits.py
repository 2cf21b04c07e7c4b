"""The one credit count that a connection's window binds and invalidations share."""

from collections import OrderedDict
from collections.abc import Callable, Hashable
from typing import Generic, TypeVar

TicketT = TypeVar("TicketT", bound=Hashable)

SEND_SLOTS_PER_CREDIT = 16


def credits_for(send_wr: int) -> int:
    """The windows' share of a send queue. A queue too shallow to share has none."""
    return max(1, send_wr // SEND_SLOTS_PER_CREDIT) if send_wr >= 4 else 0


class Credits(Generic[TicketT]):
    """A credit belongs to a ticket, not to a kind of work, so a completion cannot refill the wrong count."""

    def __init__(self, total: int, start: Callable[[TicketT], None]) -> None:
        self.total = total
        self.free = total
        self.in_flight: set[TicketT] = set()
        self.waiting: OrderedDict[TicketT, None] = OrderedDict()
        self._start = start

    def ask(self, ticket: TicketT) -> None:
        """`start` is called with the ticket, at once or in its turn, when it has a credit."""
        self.waiting[ticket] = None
        self._serve()

    def withdraw(self, ticket: TicketT) -> bool:
        """False if it is too late: the ticket has its credit, and only its completion returns that."""
        return self.waiting.pop(ticket, True) is None

    def complete(self, ticket: TicketT) -> None:
        """For every completion alike: successful, failed or flushed."""
        self.in_flight.remove(ticket)
        self.free += 1
        self._serve()

    def _serve(self) -> None:
        while self.free and self.waiting:
            ticket, _ = self.waiting.popitem(last=False)
            self.free -= 1
            self.in_flight.add(ticket)
            self._start(ticket)
