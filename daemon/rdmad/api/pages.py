"""Pages of a list: in the order of age or of rank, and perhaps searched."""

import bisect
import heapq
from collections.abc import Callable, Iterable
from operator import itemgetter
from typing import Protocol, TypeVar

from rdmad.api.caller import Caller
from rdmad.protocol.base import PageQuery
from rdmad.protocol.errors import Invalid
from rdmad.protocol.usage import SearchQuery


class Numbered(Protocol):
    @property
    def serial(self) -> int: ...


RowT = TypeVar("RowT", bound=Numbered)


async def oldest_first(
    caller: Caller,
    rows: Iterable[RowT],
    query: PageQuery,
    view: Callable[[RowT], object],
    keep: Callable[[RowT], object],
) -> dict[str, object]:
    """The rows are in the order of their serials, so a cursor stays good while rows come and go."""
    matching = await caller.sifted(rows, lambda row: row if keep(row) else None)
    start = bisect.bisect_right(matching, int(query.cursor or 0), key=lambda row: row.serial)
    shown = matching[start : start + query.limit]
    cursor = str(shown[-1].serial) if start + query.limit < len(matching) else None
    items = await caller.sifted(shown, lambda row: view(row) if keep(row) else None)
    return {"items": items, "total": len(matching), "next": cursor}


async def searched(
    caller: Caller,
    rows: Iterable[RowT],
    query: SearchQuery,
    view: Callable[[RowT], object],
    keep: Callable[[RowT], object],
    *,
    texts: Callable[[RowT], Iterable[str | None]],
    rank: Callable[[RowT], tuple[float, ...]],
) -> dict[str, object]:
    """Only the rows that are shown are given to `view`, which costs far more than `texts` or `rank`."""
    wanted = (query.search or "").casefold()

    def matches(row: RowT) -> object:
        return keep(row) and (not wanted or wanted in "\n".join(filter(None, texts(row))).casefold())

    def is_exact(row: RowT) -> bool:
        """A job's id or a holder's name may be given without its kind."""
        return bool(wanted) and any(
            wanted in (each, each.partition(":")[2]) for each in (text.casefold() for text in texts(row) if text)
        )

    if query.order == "oldest":
        return await oldest_first(caller, rows, query, view, matches)
    if query.cursor:
        raise Invalid("cursor: a list in the order of rank has only one page", field="cursor")
    ranked = await caller.sifted(rows, lambda row: ((is_exact(row), *rank(row)), row) if matches(row) else None)
    shown = (row for _, row in heapq.nlargest(query.limit, ranked, key=itemgetter(0)))
    return {"items": await caller.sifted(shown, view), "total": len(ranked), "next": None}
