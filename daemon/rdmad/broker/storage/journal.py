"""Writes what has changed in the books, before any reply tells of it."""

import logging
import sqlite3
from pathlib import Path
from typing import NamedTuple

from rdmad.broker.books import Books, PortDowns
from rdmad.broker.storage import database, rows
from rdmad.broker.storage.database import Database, StoredConnection
from rdmad.host.sqlite_files import Unusable, set_aside

RETRY_SECONDS = 1

log = logging.getLogger(__name__)


class Stored(NamedTuple):
    folder: Path
    database: Database
    connections: list[StoredConnection]
    port_downs: PortDowns


def _read(path: Path) -> Stored:
    opened = Database(path)
    try:
        stored = Stored(path.parent, opened, opened.connections(), opened.port_downs())
        rows.check_all(text for _, text, _ in stored.connections)
    except (ValueError, sqlite3.DatabaseError) as error:
        opened.close()
        raise Unusable("it is damaged: its rows cannot be read") from error
    return stored


def open_books(state_dir: Path) -> Stored:
    """Blocks. A file that cannot be used is kept under another name, and never written over."""
    path = state_dir / database.FILE_NAME
    try:
        return _read(path)
    except Unusable as why:
        log.error("%s is set aside as %s, and the books start empty: %s", path, set_aside(path).name, why)
        return _read(path)


class Journal:
    def __init__(self, books: Books, opened: Database) -> None:
        self._books = books
        self._database: Database | None = opened
        self._why_no_file = ""

    def is_in_place(self) -> bool:
        """Blocks."""
        return bool((opened := self._database) and opened.is_in_place())

    def leave_file(self, why: str) -> bool:
        """Writing fails until `rewrite_to`. False if it had left already."""
        had_file, self._database = bool(self._database), None
        self._why_no_file = self._books.storage_failure = why
        return had_file

    def rewrite_to(self, stored: Stored) -> None:
        books, self._database = self._books, stored.database
        books.dead_rows += [(serial,) for serial, _, _ in stored.connections]
        books.changed |= dict.fromkeys(books.bookings.values())
        books.storage_failure = None
        self.flush()

    def flush(self) -> None:
        """What fails to be written stays marked as changed, and `books.storage_failure` says why."""
        books = self._books
        now = books.clock()
        saved, deleted = [], books.dead_rows.copy()
        for booking in books.changed:
            if booking.is_grant:
                lease_end = books.deadlines.due(("lease", booking)) if booking.ttl_seconds else None
                client_id = booking.client.id if booking.client else None
                saved.append((booking.serial, rows.encode(booking, now, lease_end), client_id))
            elif booking.is_stored:
                deleted.append((booking.serial,))
        try:
            if not self._database:
                raise sqlite3.OperationalError(self._why_no_file)
            if saved or deleted or books.port_downs:
                self._database.write(saved, deleted, books.port_downs)
        except sqlite3.Error as error:
            if not books.storage_failure:
                log.error("the books cannot be stored, so there are no new grants: %s", error)
            books.storage_failure = str(error)
            books.changed = {booking: None for booking in books.changed if booking.is_grant or booking.is_stored}
            books.set_deadline(("store", None), RETRY_SECONDS)
            return
        if books.storage_failure and (saved or deleted):
            log.info("the books are being stored again")
            books.storage_failure = None
        for booking in books.changed:
            booking.is_stored = booking.is_grant
        books.changed.clear()
        books.dead_rows.clear()
        books.port_downs.clear()
