"""Holds up the calls that can block on an adapter, as a slow or hung one would."""

import threading

from rdmad.protocol.devices import Stall


class Stalls:
    def __init__(self) -> None:
        self._stall: Stall | None = None
        self._changed = threading.Condition()

    def set(self, stall: Stall | None) -> None:
        """A change lets the calls that are held up go on."""
        with self._changed:
            self._stall = stall
            self._changed.notify_all()

    def hold_up(self, stage: str) -> None:
        with self._changed:
            if (stall := self._stall) and stall.stage in (None, stage):
                self._changed.wait_for(lambda: self._stall != stall, stall.seconds)
