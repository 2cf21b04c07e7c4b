"""The one store of jobs, incidents, peers and the record of the ports."""

import asyncio
import contextlib
import logging
import sqlite3
import time
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Generic, TypeVar

from pydantic import ValidationError
from pydantic_core import to_json

from rdmad.diagnosis.port_history import PortHistory
from rdmad.host.history_file import FILE_NAME, HistoryFile
from rdmad.host.sqlite_files import Unusable, set_aside
from rdmad.protocol.incidents import Incident
from rdmad.protocol.jobs import Job, Peer

MAX_AGE_SECONDS = 30 * 86_400
GATHER_SECONDS = 0.2
RETRY_SECONDS = 10
STOP_SECONDS = 10
# A write holds its records in memory twice over, even those that are pushed out meanwhile.
MAX_CHANGES_IN_ONE_WRITE = 256

log = logging.getLogger(__name__)

Item = Job | Incident | Peer | PortHistory
ItemT = TypeVar("ItemT", bound=Item)

_MODELS: dict[str, type[Item]] = {"job": Job, "incident": Incident, "peer": Peer, "ports": PortHistory}
_KINDS = {model: kind for kind, model in _MODELS.items()}
_FAILURES = (OSError, sqlite3.Error, Unusable)

Changes = dict[int, Item | None]


@dataclass(slots=True)
class Kept(Generic[ItemT]):
    serial: int
    item: ItemT


class History:
    """Keeps records on disk, a moment behind what is in memory. A failing disk costs only their storing."""

    def __init__(self, folder: Path | None) -> None:
        """With no folder, nothing is stored."""
        self.error: str | None = None
        self.is_loaded = False
        self._path = folder / FILE_NAME if folder else None
        self._file: HistoryFile | None = None
        self._writer = ThreadPoolExecutor(1, "rdmad-history")  # One thread, so that no write overtakes another.
        self._items: dict[int, Item] = {}
        self._changed: dict[int, None] = {}  # In the order in which they began to wait.
        self._has_changes = asyncio.Event()
        self._last_serial = 0
        self._last_serial_in_file = 0

    def next_serial(self) -> int:
        self._last_serial += 1
        return self._last_serial

    def save(self, kept: Kept[ItemT]) -> None:
        self._items[kept.serial] = kept.item
        self._note(kept.serial)

    def delete(self, kept: Kept[ItemT]) -> None:
        del self._items[kept.serial]
        if kept.serial <= self._last_serial_in_file:
            self._note(kept.serial)
        else:  # Or the changes would pile up for as long as a disk hangs.
            self._changed.pop(kept.serial, None)

    def _note(self, serial: int) -> None:
        if self._path:
            self._changed[serial] = None
            self._has_changes.set()

    def loaded(self, model: type[ItemT]) -> list[Kept[ItemT]]:
        return [Kept(serial, item) for serial, item in self._items.items() if isinstance(item, model)]

    async def load(self) -> None:
        """Until it has worked, nothing is written, since what is in the file may be good."""
        try:
            stored = await asyncio.to_thread(self._read, self._path) if self._path else {}
        except _FAILURES as error:
            self._close()
            self._fail(error)
            # Beyond any serial of an earlier run, even of one that did this too.
            self._last_serial = max(self._last_serial, time.time_ns() // 1000)
            return
        self._items = dict(sorted((stored | self._items).items()))
        self._last_serial_in_file = max(stored, default=0)
        self._last_serial = max(self._last_serial, self._last_serial_in_file)
        self.error, self.is_loaded = None, True

    def _read(self, path: Path) -> dict[int, Item]:
        try:
            self._file = HistoryFile(path)
            return {serial: _MODELS[kind].model_validate_json(text) for serial, kind, text in self._file.rows()}
        except (Unusable, KeyError, ValidationError) as error:
            self._close()
            why = error if isinstance(error, Unusable) else "a record in it is damaged"
            log.error("the history starts empty, and the old one is now %s: %s", set_aside(path), why)
            self._file = HistoryFile(path)
            return {}

    def _fail(self, error: Exception) -> None:
        before, self.error = self.error, f"cannot keep the history in {self._path}: {error}"
        if self.error != before:
            log.error("%s", self.error)

    def _close(self) -> None:
        if file := self._file:
            self._file = None
            file.close()

    def _write(self, path: Path, changes: Changes, anew: bool) -> None:
        """A failure closes the file, which must then be written anew."""
        rows = {serial: (_KINDS[type(item)], to_json(item)) if item else None for serial, item in changes.items()}
        try:
            self._file = self._file or HistoryFile(path)
            self._file.write(rows, anew=anew)
        except BaseException:
            self._close()
            raise

    def _write_last(self, path: Path, changes: Changes, everything: Changes) -> None:
        """Only here is it known how the write before it ended."""
        if self._file:
            with contextlib.suppress(*_FAILURES):
                self._write(path, changes, anew=False)
        try:
            if not self._file:
                self._write(path, everything, anew=True)
            self._close()
        except _FAILURES as error:
            self._fail(error)

    def _take_changes(self, most: int | None = None) -> Changes:
        changes = {serial: self._items.get(serial) for serial in islice(self._changed, most)}
        for serial in changes:
            del self._changed[serial]
        self._last_serial_in_file = max([self._last_serial_in_file, *changes])
        return changes

    def _take_everything(self) -> Changes:
        self._changed.clear()
        self._last_serial_in_file = self._last_serial
        return dict(self._items)

    async def _flush(self, path: Path) -> None:
        """After a failure it starts over once, as the file may only have been deleted."""
        for anew in (False, True) if self._file else (True,):
            changes = self._take_everything() if anew else self._take_changes(MAX_CHANGES_IN_ONE_WRITE)
            try:
                await _to_its_end(self._writer.submit(self._write, path, changes, anew))
            except _FAILURES as error:
                if anew:
                    self._fail(error)
            else:
                self.error = None
                return

    async def keep(self) -> None:
        if not (path := self._path):
            return
        try:
            while True:
                if self.error:
                    await asyncio.sleep(RETRY_SECONDS)
                elif len(self._changed) < MAX_CHANGES_IN_ONE_WRITE:
                    if not self._changed:
                        self._has_changes.clear()
                        await self._has_changes.wait()
                    await asyncio.sleep(GATHER_SECONDS)
                await self._flush(path)
        finally:
            last = self._writer.submit(self._write_last, path, self._take_changes(), self._take_everything())
            self._writer.shutdown(wait=False)
            try:
                await asyncio.wait_for(_to_its_end(last), STOP_SECONDS)
            except TimeoutError:
                log.error("the last changes to the history may be lost: %s was not written in %s s", path, STOP_SECONDS)


def _to_its_end(write: Future[None]) -> asyncio.Future[None]:
    """Its changes are no longer noted as waiting, so a cancelled task must not cancel it."""
    return asyncio.shield(asyncio.wrap_future(write))
