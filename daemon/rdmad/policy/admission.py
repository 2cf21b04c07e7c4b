"""Admission: a bounded number of setups on a device at once. Users take turns, and so do each user's holders."""

from collections import OrderedDict
from collections.abc import Hashable
from typing import Generic, TypeVar

from rdmad.policy.ledger import HolderAccount
from rdmad.policy.shares import Owner, Shares

SetupT = TypeVar("SetupT", bound=Hashable)

# For each holder, so that one holder's storm cannot fill the queue against the others.
MAX_WAITING_SETUPS = 8192


class Gate(Generic[SetupT]):
    def __init__(self, slots: int) -> None:
        self.slots = slots
        self.in_flight: set[SetupT] = set()
        self.waiting = 0
        self._shares = Shares()
        self._queues: OrderedDict[Owner, OrderedDict[HolderAccount, OrderedDict[SetupT, None]]] = OrderedDict()

    def enter(self, holder: HolderAccount, setup: SetupT) -> bool:
        """Takes a slot if its user may have one, and none of theirs is waiting for it."""
        if holder.owner not in self._queues and self._shares.has_room(holder.owner, self.slots):
            self.take_slot(holder, setup)
        return setup in self.in_flight

    def take_slot(self, holder: HolderAccount, setup: SetupT) -> None:
        if setup not in self.in_flight:
            self.in_flight.add(setup)
            self._shares.count(holder.owner, +1)

    def wait(self, holder: HolderAccount, setup: SetupT) -> bool:
        queue = self._queues.setdefault(holder.owner, OrderedDict()).setdefault(holder, OrderedDict())
        if len(queue) >= MAX_WAITING_SETUPS:
            return False
        queue[setup] = None
        self.waiting += 1
        return True

    def leave(self, holder: HolderAccount, setup: SetupT) -> None:
        """Gives up a slot or a place in the queue."""
        if setup in self.in_flight:
            self.in_flight.remove(setup)
            self._shares.count(holder.owner, -1)
        holders = self._queues.get(holder.owner)
        if holders and setup in holders.get(holder, ()):
            del holders[holder][setup]
            self.waiting -= 1
            if not holders[holder]:
                del holders[holder]
            if not holders:
                del self._queues[holder.owner]

    def admit_next(self) -> SetupT | None:
        """Gives a free slot to the oldest setup of the holder whose turn it is."""
        for owner, holders in self._queues.items():
            if self._shares.has_room(owner, self.slots):
                holder, queue = next(iter(holders.items()))
                self._queues.move_to_end(owner)
                holders.move_to_end(holder)
                self.leave(holder, setup := next(iter(queue)))
                self.take_slot(holder, setup)
                return setup
        return None
