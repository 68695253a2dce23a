"""OpenAI's Files API, apart from the upload."""

from collections.abc import Mapping

from gateway.batching.base import Json
from gateway.errors import Code, GatewayError
from gateway.jobs.records import File, Owner
from gateway.jobs.store import files
from gateway.jobs.store.database import Store
from gateway.pipeline.response import Response
from gateway.server.jobs.documents import read_page, respond, respond_with_page

_MAX_PAGE = 10_000


def _document(file: File) -> Json:
    return {
        "id": file.public_id,
        "object": "file",
        "bytes": file.bytes,
        "created_at": int(file.created_at),
        "expires_at": int(file.created_at) + round(file.expires_at - file.created_at),
        "filename": file.filename,
        "purpose": file.purpose,
        "status": "processed",
    }


def respond_with(file: File) -> Response:
    return respond(_document(file))


async def retrieve(store: Store, owner: Owner, file_id: str) -> Response:
    return respond_with(await store.read(files.find, owner, file_id))


async def page(store: Store, owner: Owner, query: Mapping[str, str]) -> Response:
    asked = read_page(query, _MAX_PAGE, _MAX_PAGE)
    found = await store.read(files.page_of, owner, query.get("purpose", ""), asked)
    return respond_with_page(list(map(_document, found)), asked)


async def delete(store: Store, owner: Owner, file_id: str) -> Response:
    await store.write(files.delete, owner, file_id)
    return respond({"id": file_id, "object": "file", "deleted": True})


async def content(store: Store, owner: Owner, file_id: str) -> Response:
    file = await store.read(files.find, owner, file_id)
    headers = [
        ("Content-Type", "application/octet-stream"),
        ("Content-Length", str(file.bytes)),
        ("X-Content-Type-Options", "nosniff"),
    ]
    return Response(200, headers, stream=_Download(store, file))


class _Download:
    def __init__(self, store: Store, file: File) -> None:
        self._store, self._file, self._sent_bytes = store, file, 0

    async def read(self) -> bytes:
        if self._sent_bytes == self._file.bytes:
            return b""
        chunk = await self._store.read(files.content, self._file.id, self._sent_bytes)
        if not chunk:
            raise GatewayError(Code.not_found, "The file was deleted during its download.")
        self._sent_bytes += len(chunk)
        return chunk

    def close(self) -> None:
        pass
