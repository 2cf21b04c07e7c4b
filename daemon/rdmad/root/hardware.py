"""Reads for the daemon's checks what it may not: the settings of PCI bridges, adapters' VPD, and the kernel's log."""

import asyncio
import contextlib
import logging
import os
import time
from collections.abc import Callable
from pathlib import Path

from rdmad.host import pci, sysfs
from rdmad.protocol.traces import MAX_BRIDGES, MAX_DRIVER_ERRORS, MAX_LINE_CHARACTERS, DriverError, Hardware
from rdmad.root.driver_messages import meaning_of

KERNEL_LOG = Path("/dev/kmsg")
BRIDGES_EVERY_SECONDS = 60
MAX_RECORD_BYTES = 8192
MAX_RECORDS_PER_WAKE = 256
# The facility is in the priority's upper bits. What a program writes to the log never has the kernel's, which is 0.
KERNEL_PRIORITIES = range(8)

log = logging.getLogger(__name__)


class HardwareWatch:
    def __init__(
        self, report: Callable[[Hardware], None], root: Path = sysfs.LIVE_ROOT, kernel_log: Path = KERNEL_LOG
    ) -> None:
        self._report, self._root, self._kernel_log = report, root, kernel_log
        self._bridges: list[str] | None = None
        self._switch_managers: list[str] = []
        self._errors: dict[tuple[str, bool], DriverError] | None = None  # The latest of each gravity, by address.

    def _tell(self) -> None:
        errors = None if self._errors is None else list(self._errors.values())
        bridges = self._bridges and self._bridges[:MAX_BRIDGES]
        self._report(Hardware(redirecting_bridges=bridges, driver_errors=errors, switch_managers=self._switch_managers))

    def _note(self, errors: dict[tuple[str, bool], DriverError], record: str) -> bool:
        """A record is `PRIORITY,SEQUENCE,MICROSECONDS,FLAGS;TEXT`, and then lines of keys."""
        fields, _, text = record.partition("\n")[0].partition(";")
        priority, _, microseconds, *_ = fields.split(",")
        if int(priority) not in KERNEL_PRIORITIES or not (found := meaning_of(text)):
            return False
        address, meaning, message = found
        if meaning == "recovered":
            if fatal := errors.pop((address, True), None):
                errors[address, False] = fatal.model_copy(update={"is_fatal": False})
            return bool(fatal)
        at, is_fatal = time.time() - time.monotonic() + int(microseconds) / 1e6, meaning == "fatal"
        errors.pop((address, is_fatal), None)
        errors[address, is_fatal] = DriverError(
            time=at, address=address, text=message[:MAX_LINE_CHARACTERS], is_fatal=is_fatal
        )
        if len(errors) > MAX_DRIVER_ERRORS:
            del errors[min(errors, key=lambda key: key[1])]
        return True

    def _read_log(self, descriptor: int, errors: dict[tuple[str, bool], DriverError]) -> None:
        has_news = False
        for _ in range(MAX_RECORDS_PER_WAKE):
            try:
                has_news |= self._note(errors, os.read(descriptor, MAX_RECORD_BYTES).decode(errors="replace"))
            except BrokenPipeError:
                continue  # The log has overtaken us, and the next read goes on with what is left.
            except (OSError, ValueError) as error:
                if not isinstance(error, BlockingIOError):
                    log.warning("the kernel's log cannot be read any more: %s", error)
                    asyncio.get_running_loop().remove_reader(descriptor)
                    self._errors, has_news = None, True
                break
        if has_news:
            self._tell()

    async def run(self) -> None:
        loop = asyncio.get_running_loop()
        with contextlib.ExitStack() as stack:
            try:
                stack.callback(os.close, descriptor := os.open(self._kernel_log, os.O_RDONLY | os.O_NONBLOCK))
                errors: dict[tuple[str, bool], DriverError] = {}
                loop.add_reader(descriptor, self._read_log, descriptor, errors)
            except OSError as error:
                log.warning("drivers' errors are not looked for: %s", error)
            else:
                stack.callback(loop.remove_reader, descriptor)
                self._errors = errors
            while True:
                self._bridges = await asyncio.to_thread(pci.redirecting_bridges, self._root)
                self._switch_managers = (await asyncio.to_thread(pci.switch_managers, self._root))[:MAX_BRIDGES]
                self._tell()
                await asyncio.sleep(BRIDGES_EVERY_SECONDS)
