"""The schema's versions. Never edit a migration that has been released: add another."""

import re
from importlib.resources import files

from gateway.jobs.store.transaction import Connection, Unusable

# The first makes version 1 from nothing.
MIGRATIONS = ("001_jobs.sql",)
VERSION = len(MIGRATIONS)


def stored_version(connection: Connection) -> int:
    """0 for an empty store. Raises Unusable."""
    tables = connection.table_names()
    if tables and "store_info" not in tables:
        raise Unusable("it holds tables that are not batchgate's")
    return checked_version(connection) if tables else 0


def checked_version(connection: Connection) -> int:
    version: int = connection.execute("SELECT version FROM store_info")[0][0]
    if version > VERSION:
        raise Unusable(
            f"a newer release wrote it (its schema is version {version}, and this release knows "
            f"{VERSION}), so it was left untouched"
        )
    return version


def bring_up_to_date(connection: Connection) -> None:
    """Raises Unusable before it has changed anything."""
    connection.begin(writes=False)
    version = stored_version(connection)
    connection.execute("COMMIT")
    connection.prepare()
    if version == VERSION:
        return
    connection.begin(writes=True)
    # Another replica may have been quicker.
    for name in MIGRATIONS[stored_version(connection) :]:
        script = files("gateway.jobs.store").joinpath(name).read_text(encoding="utf-8")
        for statement in filter(None, map(str.strip, re.sub("--.*", "", script).split(";"))):
            connection.execute(statement)
    connection.execute("UPDATE store_info SET version = ?", (VERSION,))
    connection.execute("COMMIT")
