"""The SQLite file that holds the history. Unlike the books it outlives a boot. All of this blocks."""

import sqlite3
from collections.abc import Iterable, Mapping
from pathlib import Path

from rdmad.host.sqlite_files import migrate, preparing, require_ours, value_of

FILE_NAME = "history.sqlite3"
FORMAT_VERSION = 2
APPLICATION_ID = int.from_bytes(b"rdmh")
MAX_FILE_BYTES = 64 << 20
PAGE_BYTES = 4096

_SCHEMA = f"""
PRAGMA page_size = {PAGE_BYTES};
BEGIN;
CREATE TABLE records (serial INTEGER PRIMARY KEY, kind TEXT NOT NULL, json BLOB NOT NULL);
PRAGMA application_id = {APPLICATION_ID};
PRAGMA user_version = {FORMAT_VERSION};
COMMIT;
"""

# From each format to the next. An incident's new fields have defaults that are true of a refusal.
_MIGRATIONS = {1: "UPDATE records SET kind = 'incident' WHERE kind = 'refusal';"}

Row = tuple[int, str, bytes]


class HistoryFile:
    """Raises Unusable for what is in the file, and sqlite3.Error or OSError for the disk's failures."""

    def __init__(self, path: Path) -> None:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.touch(0o600)
        self._path, self._inode = path, path.stat().st_ino
        self._db = sqlite3.connect(path, timeout=0, check_same_thread=False)
        with preparing(self._db):
            self._prepare()

    def _prepare(self) -> None:
        self._db.execute("PRAGMA locking_mode = EXCLUSIVE")
        if not value_of(self._db, "SELECT count(*) FROM sqlite_schema"):
            self._db.executescript(_SCHEMA)
        require_ours(self._db, APPLICATION_ID, (*_MIGRATIONS, FORMAT_VERSION))
        self._db.executescript(
            "PRAGMA journal_mode = WAL; PRAGMA synchronous = NORMAL; PRAGMA journal_size_limit = 0; "
            f"PRAGMA max_page_count = {MAX_FILE_BYTES // PAGE_BYTES};"
        )
        migrate(self._db, _MIGRATIONS)

    def rows(self) -> Iterable[Row]:
        return self._db.execute("SELECT serial, kind, json FROM records ORDER BY serial")

    def write(self, changes: Mapping[int, tuple[str, bytes] | None], *, anew: bool = False) -> None:
        """None deletes a record."""
        if self._path.stat().st_ino != self._inode:
            raise FileNotFoundError(f"{self._path} has been replaced")
        with self._db as db:
            if anew:
                db.execute("DELETE FROM records")
            db.executemany("DELETE FROM records WHERE serial = ?", [(at,) for at, row in changes.items() if not row])
            db.executemany("REPLACE INTO records VALUES (?, ?, ?)", [(at, *row) for at, row in changes.items() if row])

    def close(self) -> None:
        self._db.close()
