"""Admission: a bounded number of setups on a device at once, with holders taken in turn."""

from collections import OrderedDict
from collections.abc import Hashable
from typing import Generic, TypeVar

SetupT = TypeVar("SetupT", bound=Hashable)

# For each holder, so that one holder's storm cannot fill the queue against the others.
MAX_WAITING_SETUPS = 8192


class Gate(Generic[SetupT]):
    def __init__(self, slots: int) -> None:
        self.slots = slots
        self.in_flight: set[SetupT] = set()
        self.waiting = 0
        self._queues: OrderedDict[Hashable, OrderedDict[SetupT, None]] = OrderedDict()

    def enter(self, setup: SetupT) -> bool:
        """Takes a slot if one is free and nobody is waiting for it."""
        if len(self.in_flight) < self.slots and not self.waiting:
            self.in_flight.add(setup)
        return setup in self.in_flight

    def wait(self, holder: Hashable, setup: SetupT) -> bool:
        queue = self._queues.setdefault(holder, OrderedDict())
        if len(queue) >= MAX_WAITING_SETUPS:
            return False
        queue[setup] = None
        self.waiting += 1
        return True

    def leave(self, holder: Hashable, setup: SetupT) -> None:
        """Gives up a slot or a place in the queue."""
        self.in_flight.discard(setup)
        queue = self._queues.get(holder)
        if queue and setup in queue:
            del queue[setup]
            self.waiting -= 1
            if not queue:
                del self._queues[holder]

    def admit_next(self) -> SetupT | None:
        """Gives a free slot to the oldest setup of the holder whose turn it is."""
        if not self.waiting or len(self.in_flight) >= self.slots:
            return None
        holder, queue = next(iter(self._queues.items()))
        self._queues.move_to_end(holder)
        setup = next(iter(queue))
        self.leave(holder, setup)
        self.in_flight.add(setup)
        return setup
