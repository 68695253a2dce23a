"""OpenAI's Files and Batches API, and Azure's variant of it."""

from collections.abc import AsyncIterator
from typing import Any

import msgspec
from msgspec import Raw

from gateway.apis.models import read_fields
from gateway.errors import Code, GatewayError
from gateway.jobs.providers.base import (
    CLOCK_SKEW_S,
    MAX_PAGES,
    Content,
    Known,
    Progress,
    Provider,
    QueueFull,
    Refused,
    counted,
    objects,
    remote_id,
    required_id,
    seconds,
)
from gateway.jobs.records import DAY_S, Capacity, Line, Outcome

_AZURE_ROUTES = ("/chat/completions", "/responses")
_ROUTES = (*_AZURE_ROUTES, "/completions", "/embeddings", "/moderations", "/images/generations")
_ENDED = ("completed", "failed", "expired", "cancelled", "canceled")
_LINE_FAULTS = ("invalid_json_line", "invalid_request")
_METADATA_KEY = "batchgate"
# In case a file is never deleted. Azure takes no less, and keeps only 500 files without it.
_FILE_TTL_S = 14 * DAY_S
_LINE = b'{"custom_id":"%s","method":"POST","url":"%s","body":%s}\n'


class _Response(msgspec.Struct):
    status_code: int | None = None
    request_id: Any = None
    body: Raw = Raw()


class _Result(msgspec.Struct):
    custom_id: str
    response: _Response | None = None


_decode_result = msgspec.json.Decoder(_Result, strict=False).decode


class OpenAI(Provider):
    capacity = Capacity(lines=50_000, bytes=190_000_000, items=50_000)
    header_prefix = "openai-"

    @classmethod
    def takes(cls, route: str, kind: str, body: bytes) -> bool:
        fields = read_fields(body, ("background",))
        is_offered = route in (_AZURE_ROUTES if kind == "azure" else _ROUTES)
        return is_offered and fields is not None and not fields.get("background")

    @property
    def _is_azure(self) -> bool:
        return self._endpoint.profile.kind == "azure"

    @property
    def _root(self) -> str:
        return "/openai/v1" if self._is_azure and self._endpoint.url.is_native else "/v1"

    @property
    def _filename(self) -> str:
        return f"batchgate-{self._batch.token}.jsonl"

    def render(self, line: Line) -> bytes:
        return _LINE % (self._custom_id(line), self._batch.endpoint.encode(), self._body(line))

    async def upload(self, content: Content) -> str:
        fields, boundary = {"purpose": "batch"}, f"batchgate-{self._batch.token}"
        if self._endpoint.profile.kind in ("openai", "azure"):
            fields["expires_after[anchor]"] = "created_at"
            fields["expires_after[seconds]"] = str(_FILE_TTL_S)
        part = f"--{boundary}\r\nContent-Disposition: form-data; name="
        head = "".join(f'{part}"{name}"\r\n\r\n{value}\r\n' for name, value in fields.items())
        head += f'{part}"file"; filename="{self._filename}"\r\n'
        head += "Content-Type: application/octet-stream\r\n\r\n"
        tail = f"\r\n--{boundary}--\r\n"

        async def form() -> AsyncIterator[bytes]:
            yield head.encode()
            async for chunk in content.chunks():
                yield chunk
            yield tail.encode()

        kind, size = f"multipart/form-data; boundary={boundary}", len(head + tail) + content.size
        return required_id(await self._post(f"{self._root}/files", kind, size, form()))

    async def create(self, content: Content) -> str:
        batch = self._batch
        is_bare = self._is_azure and batch.endpoint.endswith("/chat/completions")
        order = {
            "input_file_id": batch.remote_file,
            "endpoint": batch.endpoint.removeprefix("/v1") if is_bare else batch.endpoint,
            "completion_window": "24h",
            "metadata": {_METADATA_KEY: batch.token},
        }
        return required_id(await self._call("POST", f"{self._root}/batches", order))

    async def find(self, known: Known) -> str:
        batch, after = self._batch, ""
        earliest = batch.submitted_at - CLOCK_SKEW_S
        for _ in range(MAX_PAGES):
            page = await self._call("GET", f"{self._root}/batches?limit=100{after}")
            listed = objects(page.get("data"))
            for each in listed:
                is_marked = each.get("metadata") == {_METADATA_KEY: batch.token}
                if is_marked or each.get("input_file_id") == batch.remote_file:
                    return required_id(each)
            times = [seconds(each.get("created_at")) or earliest for each in listed]
            # Only a list that is seen to run from new to old can be left early.
            if not (listed and page.get("has_more")) or times[-1] < min(earliest, times[0]):
                return ""
            after = f"&after={required_id(listed[-1])}"
        raise GatewayError(Code.upstream_unreachable)

    async def poll(self) -> Progress:
        shown = await self._call("GET", f"{self._root}/batches/{self._batch.remote_id}")
        status, errors = str(shown.get("status")).lower(), shown.get("errors")
        errors = objects(errors.get("data") if type(errors) is dict else errors)
        errors = errors if status == "failed" else []
        for error in errors:
            if error.get("code") == "token_limit_exceeded":
                raise QueueFull(str(error.get("message")))
        files = [remote_id(shown.get(name)) for name in ("output_file_id", "error_file_id")]
        return Progress(
            *(status[:32], status in _ENDED, status in ("cancelling", "canceling")),
            list(filter(None, files)),
            any(each.get("line") and each.get("code") in _LINE_FAULTS for each in errors),
            counted(shown, "completed"),
        )

    async def cancel(self) -> None:
        await self._try("POST", f"{self._root}/batches/{self._batch.remote_id}/cancel")

    def result_paths(self) -> list[str]:
        return [f"{self._root}/files/{each}/content" for each in self._batch.remote_results.split()]

    def read_result(self, line: bytes) -> Outcome | None:
        try:
            result = _decode_result(line)
        except (ValueError, RecursionError):
            return None
        response = result.response or _Response()
        status, body = response.status_code or 0, bytes(response.body)
        return self._outcome(result.custom_id, status, body, response.request_id)

    async def clean_up(self) -> None:
        batch = self._batch
        inputs = [batch.remote_file] if batch.remote_file else await self._lost_uploads()
        for file_id in (*inputs, *batch.remote_results.split()):
            await self._try("DELETE", f"{self._root}/files/{file_id}")

    async def _lost_uploads(self) -> list[str]:
        """An upload whose reply never came is known only by its name."""
        try:
            page = await self._call("GET", f"{self._root}/files?purpose=batch&limit=1000")
        except Refused as refusal:
            if refusal.is_final:
                return []
            raise
        named = [
            each for each in objects(page.get("data")) if each.get("filename") == self._filename
        ]
        return list(map(required_id, named))
