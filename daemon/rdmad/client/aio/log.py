"""The library's logger."""

import logging

from rdmad.protocol.text import printable

log = logging.getLogger("rdmad")

_warned: set[tuple[str, str | None]] = set()


def warn_once(topic: str, reason: str | None, text: str) -> None:
    """For each reason, since it is likely to hold for every connection of the process."""
    if (topic, reason) not in _warned:
        _warned.add((topic, reason))
        log.warning("%s", printable(text))
