"""POST /v1/files: finding an upload's purpose, and storing a batch's input as it arrives."""

import asyncio
import contextlib

from gateway.config.settings import MB
from gateway.errors import Code, GatewayError
from gateway.jobs.input_file import MAX_FILE_BYTES
from gateway.jobs.records import File, Owner
from gateway.jobs.store import files
from gateway.jobs.store.database import Store
from gateway.jobs.worker import STORE_ERRORS
from gateway.pipeline.request import Request
from gateway.server.jobs.documents import invalid, read_ttl_s
from gateway.server.jobs.multipart import FormReader
from gateway.server.jobs.spool import Spool

_MAX_FIELD_BYTES, _MAX_FILENAME_CHARS = 256, 255
# More than a usual form has besides its file.
_FORM_BYTES = 2**12
_MALFORMED = "The upload must be a whole multipart form with one `file`."


class Upload:
    def __init__(self, request: Request, spool: Spool) -> None:
        assert request.upload
        self._request, self._chunks, self._spool = request, request.upload, spool
        self._content_type = request.head.header("content-type")

    async def find_purpose(self) -> str:
        """Empty if it has none. Afterwards the request's upload is whole again."""
        try:
            return await self._read_to_purpose()
        except ValueError:
            return ""
        finally:
            self._request.upload = self._chunks = self._spool.replay(self._chunks)

    async def _read_to_purpose(self) -> str:
        reader, purpose = FormReader(self._content_type), b""
        async for chunk in self._chunks:
            await self._spool.add(chunk)
            for part, data, is_last in reader.feed(chunk):
                if part.name == "purpose":
                    purpose = (purpose + data)[:_MAX_FIELD_BYTES]
                    if is_last:
                        return purpose.decode().strip()
        return ""

    async def store(self, store: Store, owner: Owner, announced_bytes: int) -> File:
        """Raises GatewayError, and then keeps nothing."""
        _check_size(announced_bytes - _FORM_BYTES)
        if claim := self._request.claim:
            claim.add(2 * min(announced_bytes or files.CHUNK_BYTES, files.CHUNK_BYTES))
        file_id = None
        try:
            expected_bytes = max(0, announced_bytes - _FORM_BYTES)
            file_id = await store.write(files.begin_upload, owner, expected_bytes)
            return await self._store_parts(store, file_id)
        except BaseException as error:
            if file_id:
                # Failing that, it expires by itself.
                with contextlib.suppress(*STORE_ERRORS):
                    await asyncio.shield(store.write(files.discard, file_id))
            if isinstance(error, STORE_ERRORS):
                await self._skip_rest()
            raise

    async def _store_parts(self, store: Store, file_id: int) -> File:
        reader, fields = FormReader(self._content_type), dict[str, bytes]()
        filenames, unstored, size = [], bytearray(), 0
        async for chunk in self._chunks:
            try:
                pieces = list(reader.feed(chunk))
            except ValueError:
                raise invalid(_MALFORMED) from None
            for part, data, is_last in pieces:
                if part.name == "file":
                    unstored += data
                    filenames += [part.filename or "file"] if is_last else []
                else:
                    # OpenAI's clients write expires_after[seconds], and Azure's examples a dot.
                    name = part.name.replace("[", ".").removesuffix("]")
                    fields[name] = (fields.get(name, b"") + data)[:_MAX_FIELD_BYTES]
            _check_size(size + len(unstored))
            while len(unstored) >= files.CHUNK_BYTES:
                data, size = bytes(unstored[: files.CHUNK_BYTES]), size + files.CHUNK_BYTES
                del unstored[: files.CHUNK_BYTES]
                await store.write(files.continue_upload, file_id, data)
        if not reader.has_ended or len(filenames) != 1:
            raise invalid(_MALFORMED)
        texts = {name: value.decode(errors="replace").strip() for name, value in fields.items()}
        anchor, seconds = (texts.get(f"expires_after.{each}") for each in ("anchor", "seconds"))
        ttl_s = read_ttl_s("expires_after", anchor, seconds)
        filename = "".join(filter(str.isprintable, filenames[0]))[:_MAX_FILENAME_CHARS]
        return await store.write(files.end_upload, file_id, bytes(unstored), filename, ttl_s)

    async def _skip_rest(self) -> None:
        """A client that is cut off while it sends sees a broken connection, and not the reason."""
        size = 0
        async for chunk in self._chunks:
            if (size := size + len(chunk)) > MAX_FILE_BYTES:
                return


def _check_size(size: int) -> None:
    if size > MAX_FILE_BYTES:
        message = f"A batch's file may have {MAX_FILE_BYTES // MB} MB. Split it into several."
        raise GatewayError(Code.body_too_large, message)
