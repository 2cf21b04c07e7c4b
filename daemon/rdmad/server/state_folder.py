"""The state folder. If it is deleted under the daemon, it is made again, and the books are written to it anew."""

import asyncio
import contextlib
import logging
import os
import sqlite3
import stat
import threading
from pathlib import Path

from rdmad.api.service import Service
from rdmad.broker.storage.journal import Journal, Stored, open_books
from rdmad.host import changes
from rdmad.server import sockets
from rdmad.server.sockets import StartError

# For whoever is deleting the folder to finish, which a new file in it would prevent.
SETTLE_SECONDS = 0.1
RETRY_SECONDS = 1

log = logging.getLogger(__name__)


class StateFolder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self._files = contextlib.ExitStack()
        self._opening = threading.Lock()  # A cancelled task leaves its thread running.
        self._at_start: os.stat_result | None = None

    def open(self) -> Stored:
        """Blocks."""
        with self._opening:
            self._files.close()
            return self._open()

    def _open(self) -> Stored:
        try:
            self.path.mkdir(stat.S_IMODE(self._at_start.st_mode) if self._at_start else 0o777, True, exist_ok=True)
            self._at_start = self._at_start or self.path.stat()
            if self.path.stat().st_uid not in (self._at_start.st_uid, os.geteuid()):
                raise PermissionError("another user has made a folder in its place")
            sockets.lock(self._files, self.path / "books.lock", f"the state in {self.path}")
            stored = open_books(self.path)
        except (OSError, sqlite3.Error) as error:
            raise StartError(f"cannot keep the books in {self.path}: {error}") from error
        self._files.callback(stored.database.close)
        return stored

    async def keep(self, service: Service) -> None:
        await service.ready.wait()
        if journal := service.journal:
            try:
                await self._watch(journal)
            finally:
                await self._mend(journal)  # Deleting the folder and stopping the daemon often go together.

    async def _watch(self, journal: Journal) -> None:
        while True:
            changed = asyncio.Event()
            with contextlib.ExitStack() as stack:
                try:
                    changes.watch_removals(stack, self.path, changed.set)
                except OSError as error:
                    log.debug("cannot watch %s, so it is looked at every %g s: %s", self.path, RETRY_SECONDS, error)
                    await asyncio.sleep(RETRY_SECONDS)
                else:
                    if await asyncio.to_thread(journal.is_in_place):
                        await changed.wait()
            await asyncio.sleep(SETTLE_SECONDS)
            if not await self._mend(journal):
                await asyncio.sleep(RETRY_SECONDS)

    async def _mend(self, journal: Journal) -> bool:
        """False if the books are lost, and cannot be written anew just now."""
        if await asyncio.to_thread(journal.is_in_place):
            return True
        if journal.leave_file(f"they were deleted from {self.path}"):
            log.error("the books were deleted from %s. If the socket went with them, restart the daemon", self.path)
        try:
            stored = await asyncio.to_thread(self.open)
        except StartError as error:
            journal.leave_file(str(error))
            log.error("there are no new grants: %s", error)
            return False
        journal.rewrite_to(stored)
        return True

    def close(self) -> None:
        self._files.close()
