"""What the daemon knows of rdmad-root, and what it asks of it."""

import asyncio
import logging
from collections.abc import Callable

from rdmad.broker.books import Books
from rdmad.host.process import Facts
from rdmad.protocol.events import Event
from rdmad.protocol.traces import Hardware, RootReport, Tracing

ANSWER_SECONDS = 3
NOT_CONNECTED = Tracing(is_on=False, detail="rdmad-root is not running, so the kernel's refusals are not recorded")

log = logging.getLogger(__name__)


class RootLink:
    def __init__(self, books: Books) -> None:
        self.records_lost = 0
        self.hardware: Hardware | None = None
        self.cgroup_errors: dict[str, str] = {}
        self.tracing_changed = asyncio.Event()
        self._books = books
        self._holder = ""
        self._is_gone: Callable[[], bool] = lambda: True
        self._tracing = NOT_CONNECTED
        self._is_late = False
        self._raisings: dict[int, asyncio.Event] = {}

    @property
    def is_connected(self) -> bool:
        return not self._is_gone()

    @property
    def tracing(self) -> Tracing:
        """By its own word. The canary tests that."""
        return self._tracing if self.is_connected else NOT_CONNECTED

    def on_report(self, report: RootReport, holder: str, is_gone: Callable[[], bool]) -> None:
        if report.tracing != self.tracing:
            log.info("tracing is %s: %s", "on" if report.tracing.is_on else "off", report.tracing.detail)
            self.tracing_changed.set()
        self._holder, self._is_gone, self._is_late, self._tracing = holder, is_gone, False, report.tracing
        self.records_lost += report.lost
        self.hardware = report.hardware or self.hardware
        self.cgroup_errors = report.cgroup_errors
        for pid in report.memlock_done:
            if raising := self._raisings.pop(pid, None):
                raising.set()

    def tell_of_reload(self) -> None:
        if self.is_connected:
            self._books.events.publish(Event(kind="config_reloaded", holder=self._holder))

    async def raise_memlock(self, pid: int, facts: Facts) -> bool:
        """True if the process's limit may have changed. rdmad-root reads its own config, and decides for itself."""
        if facts.memlock_bytes is None or not self.is_connected or self._is_late:
            return False
        if self._books.config.memlock_bytes_for(facts.identity, self._books.host_bytes) <= facts.memlock_bytes:
            return False
        if not (raising := self._raisings.get(pid)):
            raising = self._raisings[pid] = asyncio.Event()
            self._books.events.publish(Event(kind="memlock_wanted", holder=self._holder, pid=pid))
        try:
            await asyncio.wait_for(raising.wait(), ANSWER_SECONDS)
        except TimeoutError:
            self._is_late = True  # Until it next speaks, nobody else waits for it.
            self._raisings.pop(pid, None)
        return raising.is_set()
