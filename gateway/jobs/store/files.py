"""Files, in chunks. One is written first and published afterwards, so nobody sees a part of it."""

import secrets
from typing import NamedTuple

from gateway.errors import Code, GatewayError
from gateway.jobs.records import File, Owner
from gateway.jobs.store import space
from gateway.jobs.store.transaction import Transaction, Unavailable

ID_PREFIX = "file-bg"
CHUNK_BYTES = 2**18
# An upload that has stored nothing for this long was left by a replica that died.
_UPLOAD_SILENCE_S = 600
_PURGED_CHUNKS = 64
_VISIBLE = (
    f"SELECT {', '.join(File.__struct_fields__)} FROM files "
    "WHERE owner = ? AND expires_at > ? AND public_id IS NOT NULL"
)


class Page(NamedTuple):
    limit: int
    after: str = ""
    is_ascending: bool = False

    @property
    def sql(self) -> str:
        """It takes `values`. Public ids sort by age, so `after` works even for a deleted one."""
        comparison, order = (">", "ASC") if self.is_ascending else ("<", "DESC")
        return f"AND public_id {comparison} ? ORDER BY public_id {order} LIMIT ?"

    @property
    def values(self) -> tuple[str, int]:
        """One more row than the limit shows that there is another page."""
        return self.after or ("" if self.is_ascending else "~"), self.limit + 1


def new_public_id(tx: Transaction, prefix: str) -> str:
    return f"{prefix}{int(tx.now * 1e6):014x}{secrets.token_hex(9)}"


def create(tx: Transaction, owner: Owner, purpose: str, expires_at: float | None = None) -> int:
    file_id = tx.new_id()
    tx.insert(
        "files",
        id=file_id,
        owner=owner.digest,
        tenant=owner.tenant,
        purpose=purpose,
        held_bytes=space.ROW_BYTES,
        created_at=tx.now,
        expires_at=expires_at,
    )
    space.charge(tx, owner.tenant, space.ROW_BYTES)
    return file_id


def append(tx: Transaction, file_id: int, data: bytes) -> None:
    tenant, end = tx.row(
        "UPDATE files SET bytes = bytes + ?, held_bytes = held_bytes + ? WHERE id = ? "
        "RETURNING tenant, bytes",
        *(len(data), len(data), file_id),
    )
    for at in range(0, len(data), CHUNK_BYTES):
        start, chunk = end - len(data) + at, data[at : at + CHUNK_BYTES]
        tx.insert("chunks", file_id=file_id, start=start, data=chunk)
    space.charge(tx, tenant, len(data))


def publish(tx: Transaction, file_id: int, filename: str, ttl_s: float) -> File:
    return File(
        *tx.row(
            "UPDATE files SET public_id = ?, filename = ?, created_at = ?, expires_at = ? "
            f"WHERE id = ? RETURNING {', '.join(File.__struct_fields__)}",
            *(new_public_id(tx, ID_PREFIX), filename, tx.now, tx.now + ttl_s, file_id),
        )
    )


def begin_upload(tx: Transaction, owner: Owner, expected_bytes: int) -> int:
    space.require_room(tx, owner.tenant, space.ROW_BYTES + expected_bytes)
    return create(tx, owner, "batch", tx.now + _UPLOAD_SILENCE_S)


def continue_upload(tx: Transaction, file_id: int, data: bytes) -> None:
    sql = "UPDATE files SET expires_at = ? WHERE id = ? AND expires_at > ? RETURNING tenant"
    row = tx.row(sql, tx.now + _UPLOAD_SILENCE_S, file_id, tx.now)
    if row is None:
        raise Unavailable("an upload was too slow")
    space.require_room(tx, row[0], len(data))
    append(tx, file_id, data)


def end_upload(tx: Transaction, file_id: int, data: bytes, filename: str, ttl_s: float) -> File:
    continue_upload(tx, file_id, data)
    return publish(tx, file_id, filename, ttl_s)


def find(tx: Transaction, owner: Owner, public_id: str) -> File:
    row = tx.row(f"{_VISIBLE} AND public_id = ?", owner.digest, tx.now, public_id)
    if row is None:
        raise GatewayError(Code.not_found, "No such file.")
    return File(*row)


def page_of(tx: Transaction, owner: Owner, purpose: str, page: Page) -> list[File]:
    sql = f"{_VISIBLE} AND ? IN ('', purpose) {page.sql}"
    return [File(*row) for row in tx.run(sql, owner.digest, tx.now, purpose, *page.values)]


def content(tx: Transaction, file_id: int, start: int) -> bytes:
    """About a chunk's worth, or b"" at the end. `start` is where the last read ended."""
    sql = "SELECT start, data FROM chunks WHERE file_id = ? AND start >= ? AND start < ?"
    chunks = tx.run(f"{sql} ORDER BY start", file_id, start, start + CHUNK_BYTES)
    # A file that is being purged has lost its first chunks.
    return b"".join(data for _, data in chunks) if chunks and chunks[0][0] == start else b""


def delete(tx: Transaction, owner: Owner, public_id: str) -> None:
    discard(tx, find(tx, owner, public_id).id)


def discard(tx: Transaction, file_id: int) -> None:
    """Frees its room at once, and leaves its chunks to `purge`."""
    if row := tx.row("SELECT tenant, held_bytes FROM files WHERE id = ?", file_id):
        space.charge(tx, row[0], -row[1])
        sql = "UPDATE files SET public_id = NULL, held_bytes = 0, expires_at = 0 WHERE id = ?"
        tx.run(sql, file_id)


def purge(tx: Transaction) -> bool:
    """Removes a part of a file that has expired or been deleted. False if there is none."""
    row = tx.row(
        "SELECT id FROM files WHERE expires_at <= ? AND id NOT IN (SELECT input_file_id "
        "FROM jobs JOIN batches ON job_id = jobs.id WHERE status = 'validating') LIMIT 1",
        tx.now,
    )
    if row is None:
        return False
    discard(tx, file_id := row[0])
    first = tx.number("SELECT MIN(start) FROM chunks WHERE file_id = ?", file_id)
    end = first + _PURGED_CHUNKS * CHUNK_BYTES
    tx.run("DELETE FROM chunks WHERE file_id = ? AND start < ?", file_id, end)
    if not tx.row("SELECT 1 FROM chunks WHERE file_id = ? LIMIT 1", file_id):
        tx.run("DELETE FROM files WHERE id = ?", file_id)
    return True
