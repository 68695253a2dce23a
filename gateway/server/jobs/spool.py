"""Keeping an upload until its `purpose` shows who it is for: in memory at first, then on disk."""

import asyncio
import contextlib
import tempfile
from collections import Counter
from collections.abc import AsyncIterator, Iterator
from typing import IO

from gateway.config.settings import MB
from gateway.errors import Code, GatewayError
from gateway.jobs.store.files import CHUNK_BYTES

# On one replica. One tenant may take half.
_MAX_BYTES = 2048 * MB
_ADVICE = "Send `purpose` before `file`, so that the upload need not be held."


class SpoolSpace:
    def __init__(self, folder: str | None) -> None:
        """With no `folder`, the system's for temporary files."""
        self.folder, self._by_tenant = folder, Counter[str]()

    @contextlib.contextmanager
    def spool(self, tenant: str) -> Iterator["Spool"]:
        spool = Spool(self, tenant)
        try:
            yield spool
        finally:
            self._by_tenant -= {tenant: spool.disk_bytes}
            spool.close()

    def take(self, tenant: str, size: int) -> None:
        held = self._by_tenant
        if held[tenant] + size > _MAX_BYTES // 2 or held.total() + size > _MAX_BYTES:
            raise GatewayError(Code.store_full, f"Too much is being uploaded. {_ADVICE}")
        held[tenant] += size


class Spool:
    """Its file has no name, so not even a crash leaves it behind."""

    def __init__(self, space: SpoolSpace, tenant: str) -> None:
        self._space, self._tenant = space, tenant
        self._file: IO[bytes] | None = None
        self._latest, self.disk_bytes = bytearray(), 0

    async def add(self, chunk: bytes) -> None:
        """Raises GatewayError."""
        if len(self._latest) >= CHUNK_BYTES:
            data, self._latest = self._latest, bytearray()
            self._space.take(self._tenant, len(data))
            self.disk_bytes += len(data)
            try:
                await asyncio.to_thread(self._write, data)
            except OSError as error:
                message = f"The upload cannot be held on disk ({error.strerror}). {_ADVICE}"
                raise GatewayError(Code.store_full, message) from None
        self._latest += chunk

    def _write(self, data: bytearray) -> None:
        if self._file is None:
            self._file = tempfile.TemporaryFile(dir=self._space.folder)  # noqa: SIM115
        self._file.write(data)
        self._file.flush()

    async def replay(self, rest: AsyncIterator[bytes]) -> AsyncIterator[bytes]:
        if file := self._file:
            file.seek(0)
            while chunk := await asyncio.to_thread(file.read, CHUNK_BYTES):
                yield chunk
        if self._latest:
            yield bytes(self._latest)
            self._latest = bytearray()
        async for chunk in rest:
            yield chunk

    def close(self) -> None:
        if self._file:
            # Freeing a large file's blocks takes time.
            asyncio.get_running_loop().run_in_executor(None, _close, self._file)


def _close(file: IO[bytes]) -> None:
    with contextlib.suppress(OSError):
        file.close()
