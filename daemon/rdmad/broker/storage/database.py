"""The SQLite file that holds the books.

Nothing is synced: a write has only to outlive the process, and the page cache does that without waiting for a disk.
"""

import contextlib
import sqlite3
from pathlib import Path

from rdmad.broker.books import PortDowns
from rdmad.broker.storage import migrations
from rdmad.host.sqlite_files import migrate, preparing, require_ours, value_of
from rdmad.host.sysfs import boot_id

FILE_NAME = "books.sqlite3"
FORMAT_VERSION = 4
APPLICATION_ID = int.from_bytes(b"rdma")

_SCHEMA = f"""
BEGIN;
CREATE TABLE boot (id TEXT NOT NULL);
CREATE TABLE connections (serial INTEGER PRIMARY KEY, json BLOB NOT NULL, client TEXT);
CREATE TABLE port_downs (device_id TEXT, port INTEGER, at REAL NOT NULL, PRIMARY KEY (device_id, port));
PRAGMA application_id = {APPLICATION_ID};
PRAGMA user_version = {FORMAT_VERSION};
COMMIT;
"""

_SAVE = "REPLACE INTO connections VALUES (?, ?, ?)"
_SAVE_WITHOUT_CLIENT = "REPLACE INTO connections VALUES (?, ?, NULL)"

StoredConnection = tuple[int, bytes, str | None]  # serial, JSON, the id of its client


class Database:
    """Raises Unusable for what is in the file, and sqlite3.OperationalError for the disk's failures."""

    def __init__(self, path: Path) -> None:
        path.touch(0o600)
        self._path = path
        self._db = sqlite3.connect(path, isolation_level=None, check_same_thread=False)
        self._cursor = self._db.cursor()
        with preparing(self._db):
            self._prepare()
            self._inodes = self._inodes_now()

    def _inodes_now(self) -> list[int | None]:
        parts = (self._path, self._path.with_name(self._path.name + "-wal"))
        return [part.stat().st_ino if part.exists() else None for part in parts]

    def is_in_place(self) -> bool:
        """False once it or its log has been deleted or replaced, after which SQLite would go on writing to nowhere."""
        try:
            return self._inodes == self._inodes_now()
        except OSError:
            return False

    def _prepare(self) -> None:
        # Before anything else, so that the write-ahead log needs no shared-memory file.
        self._db.execute("PRAGMA locking_mode = EXCLUSIVE")
        is_new = not (
            value_of(self._db, "SELECT count(*) FROM sqlite_schema") or value_of(self._db, "PRAGMA user_version")
        )
        if not is_new:
            require_ours(self._db, APPLICATION_ID, (*migrations.SCRIPTS, FORMAT_VERSION))
        self._db.executescript("PRAGMA synchronous = OFF; PRAGMA journal_mode = WAL;" + _SCHEMA * is_new)
        self._db.create_function("with_named_fields", 1, migrations.with_named_fields)
        migrate(self._db, migrations.SCRIPTS)
        if value_of(self._db, "SELECT id FROM boot") != boot_id():
            # Every holder and every QP of an earlier boot is gone.
            self._db.executescript("BEGIN; DELETE FROM connections; DELETE FROM port_downs; DELETE FROM boot;")
            self._db.execute("INSERT INTO boot VALUES (?)", (boot_id(),))
            self._db.execute("COMMIT")

    def connections(self) -> list[StoredConnection]:
        return self._db.execute("SELECT serial, json, client FROM connections ORDER BY serial").fetchall()

    def port_downs(self) -> PortDowns:
        return {(device_id, port): at for device_id, port, at in self._db.execute("SELECT * FROM port_downs")}

    def write(self, saved: list[StoredConnection], deleted: list[tuple[int]], port_downs: PortDowns) -> None:
        """All of it or none, so that no block is ever stored under two owners."""
        db = self._db
        try:
            if len(saved) == 1 and not deleted and not port_downs:
                # One statement is a transaction of its own. For bytes or None, sqlite3 would first look for an adapter.
                serial, text, client_id = saved[0]
                if client_id:
                    self._cursor.execute(_SAVE, (serial, bytearray(text), client_id))
                else:
                    self._cursor.execute(_SAVE_WITHOUT_CLIENT, (serial, bytearray(text)))
                return
            if len(saved) + len(deleted) + len(port_downs) > 1:
                db.execute("BEGIN")
            if deleted:
                db.executemany("DELETE FROM connections WHERE serial = ?", deleted)
            if saved:
                db.executemany(_SAVE, saved)
            if port_downs:
                downs = [(*key, at) for key, at in port_downs.items()]
                db.executemany("REPLACE INTO port_downs VALUES (?, ?, ?)", downs)
            db.commit()
        except sqlite3.Error:
            db.rollback()
            # On a full disk, this lets the log be used again from its start.
            with contextlib.suppress(sqlite3.Error):
                db.execute("PRAGMA wal_checkpoint(RESTART)")
            raise

    def close(self) -> None:
        self._db.close()
