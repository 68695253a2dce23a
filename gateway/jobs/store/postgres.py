"""The store in the schema `batchgate` of a PostgreSQL database. Only this module needs psycopg."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import psycopg
from psycopg.conninfo import conninfo_to_dict

from gateway.jobs.store.transaction import DISK_FULL, Full, Row, Unavailable, Unusable

# The URL may override these.
_DEFAULTS = {
    "application_name": "batchgate",
    "connect_timeout": 5,
    "keepalives_idle": 5,
    "keepalives_interval": 2,
    "keepalives_count": 3,
    "tcp_user_timeout": 15_000,
}
# For each transaction and not for the session, so that they hold behind a connection pooler too.
_SETTINGS = {
    "search_path": "batchgate",
    "statement_timeout": "15s",
    # A frozen replica must not keep the write lock.
    "idle_in_transaction_session_timeout": "10s",
    # The tables grow and shrink faster than their statistics, and every query has its index.
    "enable_seqscan": "off",
    "enable_bitmapscan": "off",
    "enable_sort": "off",
    "jit": "off",
}
_SET = "".join(f"SET LOCAL {name} = '{value}';" for name, value in _SETTINGS.items())
_LOCK = f"SELECT pg_advisory_xact_lock({int.from_bytes(b'batchgat')});"
_BEGIN_WRITE = f"BEGIN ISOLATION LEVEL READ COMMITTED;{_SET}{_LOCK}"
_BEGIN_READ = f"BEGIN ISOLATION LEVEL REPEATABLE READ READ ONLY;{_SET}"
_CONNECT_FAILURES = ("password", "does not exist", "pg_hba.conf", "refused", "timeout", "SSL")


@contextlib.contextmanager
def _translated() -> Iterator[None]:
    """The server's messages may quote a row, so only the error's name is kept."""
    try:
        yield
    except psycopg.errors.DiskFull:
        raise Full(DISK_FULL) from None
    except psycopg.errors.InsufficientPrivilege:
        raise Unusable("its user may not create or use the schema batchgate") from None
    except psycopg.Error as error:
        raise Unavailable(type(error).__name__) from None


class PostgresConnection:
    def __init__(self, url: str) -> None:
        try:
            options: dict[str, Any] = {**_DEFAULTS, **conninfo_to_dict(url)}
        except psycopg.Error:
            raise Unusable("it is not a valid postgresql:// URL") from None
        try:
            self._db = psycopg.connect(autocommit=True, prepare_threshold=None, **options)
        except psycopg.Error as error:
            # Its text quotes parts of the URL, which in a mistyped one may be the password.
            hints = [words for words in _CONNECT_FAILURES if words in str(error)]
            raise Unavailable(f"no connection ({', '.join(hints) or 'unknown cause'})") from None

    def begin(self, *, writes: bool) -> float:
        with _translated():
            self._db.execute((_BEGIN_WRITE if writes else _BEGIN_READ).encode())
        return float(self.execute("SELECT extract(epoch FROM clock_timestamp())")[0][0])

    def execute(self, sql: str, values: Row = ()) -> list[Any]:
        with _translated(), self._db.cursor(binary=True) as cursor:
            cursor.execute(_in_dialect(sql), values or None)
            return list(cursor.fetchall()) if cursor.description else []

    def execute_many(self, sql: str, rows: Sequence[Row]) -> None:
        with _translated(), self._db.cursor() as cursor:
            cursor.executemany(_in_dialect(sql), rows)

    def table_names(self) -> list[str]:
        sql = "SELECT tablename::text FROM pg_tables WHERE schemaname = 'batchgate'"
        return [name for (name,) in self.execute(sql)]

    def prepare(self) -> None:
        # IF NOT EXISTS needs the right to create it, even where an operator already has.
        if not self.execute("SELECT 1 FROM pg_namespace WHERE nspname = 'batchgate'"):
            self.begin(writes=True)
            self.execute("CREATE SCHEMA IF NOT EXISTS batchgate")
            self.execute("COMMIT")

    def close(self) -> None:
        self._db.close()


def _in_dialect(sql: str) -> bytes:
    if sql.startswith("CREATE"):
        # Ids are compared byte by byte, whatever the database's locale.
        sql = sql.replace(" BLOB", " BYTEA").replace(" TEXT", ' TEXT COLLATE "C"')
    return sql.replace("?", "%s").encode()
