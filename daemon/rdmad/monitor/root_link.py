"""What the daemon knows of rdmad-root, and what it asks of it."""

import asyncio
import logging
from collections.abc import Callable

from rdmad.protocol.events import Event
from rdmad.protocol.traces import Hardware, RootReport

ANSWER_SECONDS = 3
NOT_CONNECTED = "rdmad-root is not running, so the kernel's refusals are not recorded"

log = logging.getLogger(__name__)


class RootLink:
    def __init__(self, publish: Callable[[Event], None]) -> None:
        self.records_lost = 0
        self.hardware: Hardware | None = None
        self.cgroup_errors: dict[str, str] = {}
        self._publish = publish
        self._holder = ""
        self._is_gone: Callable[[], bool] = lambda: True
        self._state = False, NOT_CONNECTED
        self._is_late = False
        self._raisings: dict[int, asyncio.Event] = {}

    @property
    def is_connected(self) -> bool:
        return not self._is_gone()

    def tracing(self) -> tuple[bool, str]:
        return self._state if self.is_connected else (False, NOT_CONNECTED)

    def on_report(self, report: RootReport, holder: str, is_gone: Callable[[], bool]) -> None:
        before = self.tracing()
        self._holder, self._is_gone, self._is_late = holder, is_gone, False
        self._state = report.tracing == "on", report.tracing_detail
        if self._state != before:
            log.info("tracing is %s: %s", report.tracing, report.tracing_detail)
        self.records_lost += report.lost
        self.hardware = report.hardware or self.hardware
        self.cgroup_errors = report.cgroup_errors
        for pid in report.memlock_done:
            if raising := self._raisings.pop(pid, None):
                raising.set()

    def tell_of_reload(self) -> None:
        if self.is_connected:
            self._publish(Event(kind="config_reloaded", holder=self._holder))

    async def raise_memlock(self, pid: int) -> bool:
        """It reads its own config, and decides for itself. False if it has not answered."""
        if not self.is_connected or self._is_late:
            return False
        if not (raising := self._raisings.get(pid)):
            raising = self._raisings[pid] = asyncio.Event()
            self._publish(Event(kind="memlock_wanted", holder=self._holder, pid=pid))
        try:
            await asyncio.wait_for(raising.wait(), ANSWER_SECONDS)
        except TimeoutError:
            self._is_late = True  # Until it next speaks, nobody else waits for it.
            self._raisings.pop(pid, None)
        return raising.is_set()
