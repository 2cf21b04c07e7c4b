"""What a check is."""

from collections.abc import Callable, Iterable
from typing import NamedTuple

from rdmad.diagnosis.findings import Finding
from rdmad.diagnosis.snapshot import Snapshot

MAX_NAMED = 5


class Check(NamedTuple):
    name: str
    ids: tuple[str, ...]
    rule: Callable[[Snapshot], Iterable[Finding]]
    rank: int = 5  # Among findings that are equally grave, those of the lowest rank come first.


class CannotCheck(Exception):
    """Says what is missing."""


def some_of(names: Iterable[str]) -> str:
    listed = list(names)
    return ", ".join(listed[:MAX_NAMED]) + f" and {len(listed) - MAX_NAMED} more" * (len(listed) > MAX_NAMED)
