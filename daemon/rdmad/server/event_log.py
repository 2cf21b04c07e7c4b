"""A line in the log for each event that an operator may care about."""

import logging

from rdmad.protocol.events import Event

_WARNINGS = frozenset(
    {"fallback", "port_down", "device_removed", "device_resting", "offer_lapsed", "mads_dropped", "refusal", "incident"}
)
_ROUTINE = frozenset({"slabs_released", "holder_exited", "memlock_wanted", "config_reloaded"})

log = logging.getLogger("rdmad")


def log_event(event: Event) -> None:
    if event.kind not in _ROUTINE:
        facts = event.model_dump(exclude={"kind", "device_id"}, exclude_none=True)
        text = " ".join(f"{name}={value!r}" for name, value in facts.items())
        level = logging.WARNING if event.kind in _WARNINGS else logging.INFO
        log.log(level, "%s %s", event.kind, text, extra={"kind": (event.kind, event.uid)})
