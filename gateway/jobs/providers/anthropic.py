"""Anthropic's Message Batches API."""

import contextlib
from collections.abc import AsyncIterator
from typing import Any

import msgspec
from msgspec import Raw

from gateway.apis.models import read_fields
from gateway.batching.base import Json, parse_body
from gateway.errors import Code, GatewayError
from gateway.jobs.providers.base import (
    CLOCK_SKEW_S,
    JSON,
    MAX_PAGES,
    Content,
    Known,
    Progress,
    Provider,
    Refused,
    Undecided,
    counted,
    objects,
    remote_id,
    required_id,
    seconds,
)
from gateway.jobs.records import HOUR_S, Capacity, Line, Outcome

_ROOT = "/v1/messages/batches"
_NOT_IN_BATCHES = (
    *("stream", "speed", "store"),
    *("cache_hint", "context_hint", "previous_thread_event_id"),
)
# The status that each error has on an ordinary call. Any other is a passing one.
_STATUSES = {
    "invalid_request_error": 400,
    "authentication_error": 401,
    "billing_error": 402,
    "permission_error": 403,
    "not_found_error": 404,
    "request_too_large": 413,
}
_HEAD, _TAIL = b'{"requests":[', b"]}"
_LINE = b',{"custom_id":"%s","params":%s}'


class _Result(msgspec.Struct):
    type: str = ""
    message: Raw = Raw()
    error: Raw = Raw()


class _Line(msgspec.Struct):
    custom_id: str
    result: _Result


_decode_line = msgspec.json.Decoder(_Line).decode


class Anthropic(Provider):
    capacity = Capacity(lines=100_000, bytes=240_000_000, items=100_000)
    header_prefix = "anthropic-"

    @classmethod
    def takes(cls, route: str, kind: str, body: bytes) -> bool:
        fields = read_fields(body, ("max_tokens", *_NOT_IN_BATCHES))
        if route != "/messages" or fields is None or fields.pop("max_tokens", None) == 0:
            return False
        return fields in ({}, {"stream": False})

    def render(self, line: Line) -> bytes:
        return _LINE % (self._custom_id(line), self._body(line))

    async def create(self, content: Content) -> str:
        async def document() -> AsyncIterator[bytes]:
            yield _HEAD
            is_first = True
            async for chunk in content.chunks():
                yield chunk.removeprefix(b",") if is_first else chunk
                is_first = is_first and not chunk
            yield _TAIL

        size = len(_HEAD + _TAIL) + content.size - len(",")
        return required_id(await self._post(_ROOT, JSON[1], size, document()))

    async def find(self, known: Known) -> str:
        """A batch has no metadata, so only its results can show whose it is."""
        alike = {remote_id(each.get("id")): each for each in await self._alike()}
        is_undecided = False
        for batch_id in sorted(alike.keys() - {""} - await known(alike)):
            if alike[batch_id].get("processing_status") != "ended":
                is_undecided = True
            elif await self._is_own(batch_id):
                return batch_id
        if is_undecided:
            raise Undecided
        return ""

    async def _alike(self) -> list[Json]:
        """The batches that were made at about the time of this one, with as many requests."""
        batch, after, found = self._batch, "", []
        earliest, latest = batch.submitted_at - CLOCK_SKEW_S, batch.submitted_at + HOUR_S
        for _ in range(MAX_PAGES):
            page = await self._call("GET", f"{_ROOT}?limit=1000{after}")
            created = earliest
            for each in (listed := objects(page.get("data"))):
                created = seconds(each.get("created_at")) or earliest
                is_as_large = _size(each.get("request_counts")) == batch.submitted_lines
                if is_as_large and earliest <= created <= latest:
                    found.append(each)
            if not (listed and page.get("has_more")) or created < earliest:
                return found
            after = f"&after_id={required_id(listed[-1])}"
        raise GatewayError(Code.upstream_unreachable)

    async def _is_own(self, batch_id: str) -> bool:
        """Reads no further than the first custom_id, and keeps nothing."""
        seen = b""
        try:
            async with contextlib.aclosing(self.download(f"{_ROOT}/{batch_id}/results")) as chunks:
                async for chunk in chunks:
                    seen = seen[-64:] + chunk
                    if self._batch.token.encode() in seen:
                        return True
                    if b"\n" in chunk:
                        break
        except Refused as refusal:
            if refusal.status != 404:
                raise
        return False

    async def poll(self) -> Progress:
        shown = await self._call("GET", f"{_ROOT}/{self._batch.remote_id}")
        status = str(shown.get("processing_status")).lower()
        has_ended, is_cancelling = status == "ended", status in ("canceling", "cancelling")
        succeeded = counted(shown, "succeeded")
        return Progress(status[:32], has_ended, is_cancelling, succeeded=succeeded)

    async def cancel(self) -> None:
        await self._try("POST", f"{_ROOT}/{self._batch.remote_id}/cancel")

    def result_paths(self) -> list[str]:
        # Never the `results_url` that the provider gives, which could take the key to any host.
        return [f"{_ROOT}/{self._batch.remote_id}/results"]

    def read_result(self, line: bytes) -> Outcome | None:
        try:
            row = _decode_line(line)
        except (ValueError, RecursionError):
            return None
        if row.result.type == "succeeded":
            return self._outcome(row.custom_id, 200, bytes(row.result.message), None)
        document = parse_body(body := bytes(row.result.error)) or {}
        error = document.get("error")
        status = _STATUSES.get(str(error.get("type")), 0) if type(error) is dict else 0
        return self._outcome(row.custom_id, status, body, document.get("request_id"))

    async def clean_up(self) -> None:
        if self._batch.remote_id:
            await self._try("DELETE", f"{_ROOT}/{self._batch.remote_id}")


def _size(counts: Any) -> int:
    return sum(each for each in counts.values() if type(each) is int) if type(counts) is dict else 0
