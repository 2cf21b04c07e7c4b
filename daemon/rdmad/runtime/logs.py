"""One line for each thing that happened, at a bounded rate."""

import logging
import os
import time

from rdmad.protocol.text import printable

LINES_PER_PERIOD = 20
PERIOD_SECONDS = 10
MAX_KINDS_OF_LINE = 256

_SYSLOG_PRIORITY = {logging.DEBUG: 7, logging.INFO: 6, logging.WARNING: 4, logging.ERROR: 3, logging.CRITICAL: 2}

log = logging.getLogger("rdmad")


class RateLimit(logging.Filter):
    """Each kind of line has a limit of its own, as have each user's refusals, so that a storm hides nothing else."""

    def __init__(self) -> None:
        super().__init__()
        self._periods: dict[object, tuple[float, int]] = {}

    def filter(self, record: logging.LogRecord) -> bool:
        now, kind = time.monotonic(), (record.pathname, record.lineno, getattr(record, "kind", None))
        if len(self._periods) >= MAX_KINDS_OF_LINE:
            self._periods.clear()
        started, count = self._periods.get(kind, (now, 0))
        if now - started >= PERIOD_SECONDS:
            if count > LINES_PER_PERIOD:
                record.msg = f"{record.msg} ({count - LINES_PER_PERIOD} lines like this were left out)"
            started, count = now, 0
        self._periods[kind] = (started, count + 1)
        return count < LINES_PER_PERIOD


class _Line(logging.Formatter):
    def formatMessage(self, record: logging.LogRecord) -> str:
        text = printable(record.message)
        # The journal stamps the time itself, and takes the priority from a prefix.
        if "JOURNAL_STREAM" in os.environ:
            return f"<{_SYSLOG_PRIORITY.get(record.levelno, 6)}>{text}"
        return f"{self.formatTime(record, '%H:%M:%S')} {record.levelname.lower()}: {text}"


def set_up() -> None:
    handler = logging.StreamHandler()
    handler.setFormatter(_Line())
    handler.addFilter(RateLimit())
    logging.basicConfig(level=logging.WARNING, handlers=[handler])
    log.setLevel(logging.INFO)
