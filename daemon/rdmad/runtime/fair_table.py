"""A bounded table in which no owner can push out another's fair share."""

from collections import OrderedDict
from collections.abc import Hashable, Iterator
from typing import Generic, TypeVar

KeyT = TypeVar("KeyT", bound=Hashable)
ValueT = TypeVar("ValueT")


class FairTable(Generic[KeyT, ValueT]):
    def __init__(self, most: int) -> None:
        self._most = most
        self._entries: dict[KeyT, tuple[Hashable, ValueT]] = {}
        self._by_owner: dict[Hashable, OrderedDict[KeyT, None]] = {}

    def __len__(self) -> int:
        return len(self._entries)

    def __iter__(self) -> Iterator[KeyT]:
        return iter(self._entries)

    def values(self) -> Iterator[ValueT]:
        """In the order in which their keys were first put."""
        return (value for _, value in self._entries.values())

    def get(self, key: KeyT) -> ValueT | None:
        entry = self._entries.get(key)
        return entry[1] if entry else None

    def put(self, owner: Hashable, key: KeyT, value: ValueT) -> ValueT | None:
        """Gives what had to make room: the least recently put of the owner that has most."""
        if key in self._entries:
            self._disown(key)
        self._entries[key] = owner, value
        self._by_owner.setdefault(owner, OrderedDict())[key] = None
        if len(self._entries) <= self._most:
            return None
        return self.pop(next(iter(max(self._by_owner.values(), key=len))))

    def pop(self, key: KeyT) -> ValueT:
        self._disown(key)
        return self._entries.pop(key)[1]

    def _disown(self, key: KeyT) -> None:
        owner = self._entries[key][0]
        del self._by_owner[owner][key]
        if not self._by_owner[owner]:
            del self._by_owner[owner]
