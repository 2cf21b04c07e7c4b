"""How a program's own buffers are registered, and which registered buffer holds a given range."""

import bisect
import itertools
from collections.abc import Iterable
from typing import Generic, NamedTuple, TypeVar

from rdmad.client.rdma.adapter import Domain
from rdmad.verbs.interface import Access

ItemT = TypeVar("ItemT")


def local_access(domain: Domain, view: memoryview) -> Access:
    access = Access.LOCAL_READ if view.readonly else Access.LOCAL_WRITE
    # A region for windows is pinned for writing. That fails on a read-only mapping, but not on bytes.
    is_bindable = not view.readonly or isinstance(view.obj, bytes)
    return (
        access | Access.MW_BIND if is_bindable and domain.adapter.device.windows and not domain.is_private else access
    )


class Range(NamedTuple):
    start: int
    end: int


def _further(one: Range, other: Range) -> Range:
    return one if one.end >= other.end else other


class RangeIndex(Generic[ItemT]):
    """The ranges may overlap. It never changes, so threads can share it."""

    def __init__(self, items: Iterable[tuple[Range, ItemT]]) -> None:
        self._items = dict(items)
        ordered = sorted(self._items)
        self._starts = [each.start for each in ordered]
        # For each, the one that reaches furthest among it and those that start before it.
        self._furthest = list(itertools.accumulate(ordered, _further))

    def find(self, wanted: Range, *, exactly: bool) -> ItemT | None:
        if exactly or wanted in self._items:
            return self._items.get(wanted)
        count = bisect.bisect_right(self._starts, wanted.start)
        return self._items[self._furthest[count - 1]] if count and self._furthest[count - 1].end >= wanted.end else None
