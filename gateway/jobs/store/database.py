"""Running transactions off the event loop: one thread and connection to write, and one to read."""

import asyncio
import contextlib
import os
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from functools import partial
from queue import SimpleQueue
from typing import Any, Concatenate, ParamSpec, TypeVar

from gateway.config.values import is_postgres_url
from gateway.jobs.store import schema
from gateway.jobs.store.sqlite import SqliteConnection
from gateway.jobs.store.transaction import Connection, Transaction, Unavailable, Unusable

P = ParamSpec("P")
T = TypeVar("T")

_TIMEOUT_S, _CLOSE_S = 20, 2
# After a failure to connect, transactions fail at once for this long.
_RECONNECT_S = 0.5


class Store:
    """`read` and `write` raise Unavailable, Full, and whatever their function raises."""

    def __init__(
        self, location: str, max_bytes: int, clock: Callable[[], float] | None = None
    ) -> None:
        """It connects when first used. `clock` replaces the database's own."""
        self.kind = "postgresql" if is_postgres_url(location) else "sqlite"
        self.max_bytes, self._clock = max_bytes, clock
        # Where its file is; None for a server.
        self.folder: str | None = None
        connect: Callable[[], Connection] = partial(_connect_to_postgres, location)
        if self.kind == "sqlite":
            path = os.path.abspath(os.path.expanduser(location))
            self.folder, connect = os.path.dirname(path), partial(SqliteConnection, path)
        self._reader, self._writer = (_Session(connect, writes=each) for each in (False, True))

    async def read(
        self, function: Callable[Concatenate[Transaction, P], T], *args: P.args, **named: P.kwargs
    ) -> T:
        return await self._run(self._reader, lambda tx: function(tx, *args, **named))

    async def write(
        self, function: Callable[Concatenate[Transaction, P], T], *args: P.args, **named: P.kwargs
    ) -> T:
        """Writes run in the order of the calls. One that has begun is not stopped by cancelling."""
        return await self._run(self._writer, lambda tx: function(tx, *args, **named))

    async def _run(self, session: "_Session", function: Callable[[Transaction], T]) -> T:
        def work(connection: Connection, now: float) -> T:
            now = self._clock() if self._clock else now
            return function(Transaction(connection, now, self.max_bytes))

        try:
            async with asyncio.timeout(_TIMEOUT_S):
                return await asyncio.wrap_future(session.submit(work))
        except TimeoutError:
            raise Unavailable(f"no answer in {_TIMEOUT_S} s") from None

    async def close(self) -> None:
        for session in (self._reader, self._writer):
            await asyncio.to_thread(session.close)


def _connect_to_postgres(url: str) -> Connection:
    try:
        from gateway.jobs.store.postgres import PostgresConnection
    except ImportError:
        raise Unusable("PostgreSQL needs batchgate's extra `postgres`: install that") from None
    return PostgresConnection(url)


_Work = Callable[[Connection, float], T]


class _Session:
    """Its queue is bounded by its callers, each of whom waits for its transaction."""

    def __init__(self, connect: Callable[[], Connection], *, writes: bool) -> None:
        self._connect, self._writes = connect, writes
        self._connection: Connection | None = None
        self._failure, self._retry_at = "", 0.0
        self._queue: SimpleQueue[tuple[Future[Any], _Work[Any]] | None] = SimpleQueue()
        # Unlike an executor's, it cannot keep the process alive while a database hangs.
        self._thread = threading.Thread(target=self._serve, name="job store", daemon=True)
        self._thread.start()

    def submit(self, work: _Work[T]) -> Future[T]:
        future: Future[T] = Future()
        self._queue.put((future, work))
        return future

    def close(self) -> None:
        self._queue.put(None)
        self._thread.join(_CLOSE_S)

    def _serve(self) -> None:
        while entry := self._queue.get():
            self._settle(*entry)
            # It may hold a large body.
            del entry
        self._disconnect()

    def _settle(self, future: Future[T], work: _Work[T]) -> None:
        if future.set_running_or_notify_cancel():
            try:
                future.set_result(self._transact(work))
            except Exception as error:
                future.set_exception(error)

    def _transact(self, work: _Work[T]) -> T:
        connection, now = self._begin()
        try:
            # A newer release may have migrated the store since this one connected.
            schema.checked_version(connection)
            result = work(connection, now)
            connection.execute("COMMIT")
        except Exception:
            try:
                connection.execute("ROLLBACK")
            except Exception:
                self._disconnect()
            raise
        return result

    def _begin(self) -> tuple[Connection, float]:
        if self._connection:
            # The server may have restarted while the connection was idle.
            with contextlib.suppress(Unavailable):
                return self._connection, self._connection.begin(writes=self._writes)
            self._disconnect()
        if time.monotonic() < self._retry_at:
            raise Unavailable(self._failure)
        try:
            self._connection = self._connect()
            schema.bring_up_to_date(self._connection)
            return self._connection, self._connection.begin(writes=self._writes)
        except Exception as error:
            self._disconnect()
            if isinstance(error, Unavailable):
                self._failure, self._retry_at = error.cause, time.monotonic() + _RECONNECT_S
            raise

    def _disconnect(self) -> None:
        if self._connection:
            self._connection.close()
            self._connection = None
