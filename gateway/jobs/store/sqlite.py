"""The store in one SQLite file, which the processes of one machine may share."""

import contextlib
import errno
import os
import sqlite3
import time
from collections.abc import Iterator, Sequence
from typing import Any

from gateway.jobs.store.transaction import DISK_FULL, Full, Row, Unavailable, Unusable

_BUSY_S, _WAL_TRIES = 10, 10
_MAX_LOG_BYTES = 2**25
_UNUSABLE = (sqlite3.SQLITE_NOTADB, sqlite3.SQLITE_CANTOPEN, sqlite3.SQLITE_READONLY)


@contextlib.contextmanager
def _translated() -> Iterator[None]:
    try:
        yield
    except (sqlite3.ProgrammingError, sqlite3.IntegrityError):
        raise
    except sqlite3.DatabaseError as error:
        code = getattr(error, "sqlite_errorcode", 0) & 0xFF
        if code == sqlite3.SQLITE_FULL:
            raise Full(DISK_FULL) from None
        raise (Unusable if code in _UNUSABLE else Unavailable)(str(error)) from None


class SqliteConnection:
    def __init__(self, path: str) -> None:
        if sqlite3.sqlite_version_info < (3, 35):
            raise Unusable(f"it needs SQLite 3.35, and Python has {sqlite3.sqlite_version}")
        _create_private(path)
        with _translated():
            self._db = sqlite3.connect(path, _BUSY_S, isolation_level=None, cached_statements=64)

    def begin(self, *, writes: bool) -> float:
        self.execute("BEGIN IMMEDIATE" if writes else "BEGIN")
        return time.time()

    def execute(self, sql: str, values: Row = ()) -> list[Any]:
        with _translated():
            return self._db.execute(sql, values).fetchall()

    def execute_many(self, sql: str, rows: Sequence[Row]) -> None:
        with _translated():
            self._db.executemany(sql, rows)

    def table_names(self) -> list[str]:
        return [name for (name,) in self.execute("SELECT name FROM sqlite_master")]

    def prepare(self) -> None:
        # Unlike any other statement, this does not wait for a process that is doing the same.
        for _ in range(_WAL_TRIES):
            with contextlib.suppress(Unavailable):
                self.execute("PRAGMA journal_mode = WAL")
                break
            time.sleep(0.02)
        self.execute("PRAGMA journal_mode = WAL")
        # A provider batch that a power cut made the store forget would be billed twice.
        self.execute("PRAGMA synchronous = FULL")
        self.execute("PRAGMA secure_delete = ON")
        self.execute(f"PRAGMA journal_size_limit = {_MAX_LOG_BYTES}")

    def close(self) -> None:
        self._db.close()


def _create_private(path: str) -> None:
    """Never opens a file that exists: closing it would drop this process's locks on it."""
    try:
        os.close(os.open(path, os.O_CREAT | os.O_EXCL | os.O_WRONLY, 0o600))
    except FileExistsError:
        pass
    except OSError as error:
        kind = Unavailable if error.errno in (errno.EMFILE, errno.ENOSPC) else Unusable
        raise kind(f"its file cannot be made: {error.strerror}") from None
