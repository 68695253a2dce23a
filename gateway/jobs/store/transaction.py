"""What SQLite and PostgreSQL each provide, and the transaction that the store's functions get."""

from collections.abc import Iterable, Sequence
from itertools import chain
from typing import Any, Protocol

from gateway.errors import Code, GatewayError

Row = Sequence[Any]

_ROWS_PER_INSERT = 128


class Unavailable(GatewayError):
    """The transaction failed. If the connection broke at its end, it may have been committed."""

    def __init__(self, cause: str) -> None:
        """`cause` is for the operator, and holds no secret."""
        super().__init__(Code.store_unavailable)
        self.cause = cause


class Unusable(Unavailable):
    """Waiting will not help."""


class Full(GatewayError):
    def __init__(self, message: str) -> None:
        super().__init__(Code.store_full, message)


DISK_FULL = "The job store's disk is full. Work that it has accepted is kept."


class Connection(Protocol):
    """One thread uses it. Its methods raise Unavailable or Full."""

    def begin(self, *, writes: bool) -> float:
        """Returns the time, by a clock that all users of the store share."""

    def execute(self, sql: str, values: Row = ()) -> list[Any]: ...

    def execute_many(self, sql: str, rows: Sequence[Row]) -> None: ...

    def table_names(self) -> list[str]: ...

    def prepare(self) -> None:
        """Outside a transaction, once the store is known to be one that this release may change."""

    def close(self) -> None: ...


class Transaction:
    def __init__(self, connection: Connection, now: float, max_bytes: int) -> None:
        self._connection, self.now, self.max_bytes = connection, now, max_bytes

    def run(self, sql: str, *values: Any) -> list[Any]:
        return self._connection.execute(sql, values)

    def run_many(self, sql: str, rows: Sequence[Row]) -> None:
        if rows:
            self._connection.execute_many(sql, rows)

    def row(self, sql: str, *values: Any) -> Any:
        """The first, or None."""
        rows = self.run(sql, *values)
        return rows[0] if rows else None

    def column(self, sql: str, *values: Any) -> list[Any]:
        return [row[0] for row in self.run(sql, *values)]

    def number(self, sql: str, *values: Any) -> int:
        """For a count or a sum."""
        return int(self.row(sql, *values)[0] or 0)

    def insert(self, table: str, **values: Any) -> None:
        marks = ", ".join("?" * len(values))
        self.run(f"INSERT INTO {table} ({', '.join(values)}) VALUES ({marks})", *values.values())

    def insert_many(self, table_and_columns: str, rows: Sequence[Row]) -> None:
        """Many rows to a statement, since each one costs a round trip or a wait for the GIL."""
        for at in range(0, len(rows), _ROWS_PER_INSERT):
            some = rows[at : at + _ROWS_PER_INSERT]
            marks = ",".join(["(" + ",".join("?" * len(some[0])) + ")"] * len(some))
            self.run(f"INSERT INTO {table_and_columns} VALUES {marks}", *chain.from_iterable(some))

    def new_id(self, count: int = 1) -> int:
        """The first of this many. No id is used twice, in any table."""
        sql = "UPDATE store_info SET next_id = next_id + ? RETURNING next_id"
        return self.number(sql, count) - count


def listed(ids: Iterable[int]) -> str:
    """For `IN`. No row has the id -1."""
    return "(" + (",".join(f"{each:d}" for each in ids) or "-1") + ")"


def leading(sized: Sequence[Row], max_bytes: int) -> list[int]:
    """Of rows of an id and a size, the first ids that fit. The very first always does."""
    ids: list[int] = []
    for row_id, size in sized:
        max_bytes -= size
        if ids and max_bytes < 0:
            break
        ids.append(row_id)
    return ids
