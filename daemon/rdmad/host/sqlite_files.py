"""What the books' file and the history's have in common: telling a bad file from a bad disk."""

import contextlib
import sqlite3
import time
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path

_DISK_FAULTS = (
    sqlite3.SQLITE_FULL,
    sqlite3.SQLITE_IOERR,
    sqlite3.SQLITE_CANTOPEN,
    sqlite3.SQLITE_READONLY,
    sqlite3.SQLITE_BUSY,
)


class Unusable(Exception):
    """The file is damaged, or from a later release."""


def value_of(db: sqlite3.Connection, statement: str) -> object:
    return (db.execute(statement).fetchone() or (None,))[0]


@contextlib.contextmanager
def preparing(db: sqlite3.Connection) -> Iterator[None]:
    """Closes it if that fails."""
    try:
        yield
    except BaseException as error:
        db.close()
        if (
            isinstance(error, sqlite3.DatabaseError)
            and getattr(error, "sqlite_errorcode", 0) & 0xFF not in _DISK_FAULTS
        ):
            raise Unusable(f"it is damaged: {error}") from error
        raise


def require_ours(db: sqlite3.Connection, application_id: int, versions: Collection[int]) -> None:
    if (version := value_of(db, "PRAGMA user_version")) not in versions:
        raise Unusable(f"its format is version {version}, and this release reads up to {max(versions)}")
    if (value_of(db, "PRAGMA application_id"), value_of(db, "PRAGMA quick_check(1)")) != (application_id, "ok"):
        raise Unusable("it is damaged, or not rdmad's")


def migrate(db: sqlite3.Connection, scripts: Mapping[int, str]) -> None:
    """Each script leads from its version to the next."""
    for old, script in scripts.items():
        if value_of(db, "PRAGMA user_version") == old:
            db.executescript(f"BEGIN; {script} PRAGMA user_version = {old + 1}; COMMIT;")


def set_aside(path: Path) -> Path:
    target = path.with_name(f"{path.name}.set-aside-{time.time_ns()}")
    for suffix in ("-wal", ""):
        if (part := path.with_name(path.name + suffix)).exists():
            part.rename(target.with_name(target.name + suffix))
    return target
