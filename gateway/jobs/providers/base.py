"""What an adapter for a provider's Batch API does, and the HTTP calls that they have in common."""

import asyncio
import contextlib
import re
from abc import ABC, abstractmethod
from collections.abc import AsyncGenerator, AsyncIterator, Awaitable, Callable, Collection, Sequence
from datetime import datetime
from typing import Any, ClassVar, NamedTuple

import msgspec

from gateway.apis.registry import UNKNOWN
from gateway.batching import raw_json
from gateway.batching.base import Json, parse_body
from gateway.errors import Code, GatewayError
from gateway.jobs.records import Capacity, Line, Outcome, ProviderBatch, Via
from gateway.jobs.results import on_one_line
from gateway.upstream.client import Body, UpstreamResponse
from gateway.upstream.endpoint import Endpoint
from gateway.upstream.faults import Fault, classify
from gateway.upstream.headers import Header

# How far the provider's clock may be from the store's.
CLOCK_SKEW_S = 600
MAX_PAGES = 50
JSON = ("Content-Type", "application/json")

_CALL_S = 60
_MAX_REPLY_BYTES, _MAX_ERROR_BYTES = 2**22, 2**14
# An id goes into a URL, and into the store.
_ID = re.compile(r"[\w-][\w.:-]{0,255}", re.ASCII)
_TOKEN_LIMIT = re.compile(r"[Ll]imit: (\d[\d,]{0,15})")

Known = Callable[[Collection[str]], Awaitable[set[str]]]


class Refused(Exception):
    def __init__(self, status: int, *, is_final: bool) -> None:
        """`is_final`: asking again would not help."""
        self.status, self.is_final = status, is_final


class QueueFull(Refused):
    def __init__(self, message: str) -> None:
        super().__init__(429, is_final=False)
        found = _TOKEN_LIMIT.search(message)
        self.token_limit = int(found[1].replace(",", "")) if found else None


class Undecided(Exception):
    """Some batch may be the one that is sought, and that cannot be told yet."""


class Content(NamedTuple):
    """A batch's rendered lines."""

    lines: int
    size: int
    chunks: Callable[[], AsyncIterator[bytes]]


class Progress(NamedTuple):
    status: str
    has_ended: bool
    is_cancelling: bool
    result_files: Sequence[str] = ()
    # It failed as a whole, for the form of one line.
    blames_a_line: bool = False
    # The lines that it says it has answered, and so billed.
    succeeded: int = 0


def remote_id(value: Any) -> str:
    """Empty for one that is absent, null or malformed."""
    return value if type(value) is str and _ID.fullmatch(value) else ""


def required_id(document: Json) -> str:
    if not (found := remote_id(document.get("id"))):
        raise GatewayError(Code.upstream_unreachable)
    return found


def seconds(value: Any) -> float | None:
    """From Unix seconds or an ISO date."""
    try:
        return float(value) if type(value) is not str else datetime.fromisoformat(value).timestamp()
    except (TypeError, ValueError, OverflowError):
        return None


def counted(batch: Json, name: str) -> int:
    """One of a batch's `request_counts`, which may be null."""
    counts = batch.get("request_counts")
    return count if type(counts) is dict and type(count := counts.get(name)) is int else 0


def objects(value: Any) -> list[Json]:
    return [each for each in value if type(each) is dict] if type(value) is list else []


class Provider(ABC):
    """For one batch at one endpoint. Its calls raise Refused or GatewayError."""

    capacity: ClassVar[Capacity]
    # A caller's headers that start with this hold for a whole batch.
    header_prefix: ClassVar[str]

    def __init__(self, endpoint: Endpoint, batch: ProviderBatch) -> None:
        self._endpoint, self._batch = endpoint, batch
        self._headers = msgspec.json.decode(batch.headers, type=list[Header])

    @classmethod
    @abstractmethod
    def takes(cls, route: str, kind: str, body: bytes) -> bool:
        """Whether such a request can be batched. `route` is the path of its `Api`."""

    @abstractmethod
    def render(self, line: Line) -> bytes: ...

    async def upload(self, content: Content) -> str:
        """Returns the id of the file, if the API has files."""
        return ""

    @abstractmethod
    async def create(self, content: Content) -> str: ...

    @abstractmethod
    async def find(self, known: Known) -> str:
        """The batch's id, or "" if it does not exist. Raises Undecided."""

    @abstractmethod
    async def poll(self) -> Progress: ...

    @abstractmethod
    async def cancel(self) -> None: ...

    @abstractmethod
    def result_paths(self) -> list[str]: ...

    @abstractmethod
    def read_result(self, line: bytes) -> Outcome | None:
        """None unless it is a final answer to one of the batch's lines."""

    @abstractmethod
    async def clean_up(self) -> None:
        """Deletes the prompts and results that the provider holds."""

    def _custom_id(self, line: Line) -> bytes:
        return f"{self._batch.token}-{line.id}".encode()

    def _line_id(self, custom_id: str) -> int | None:
        token, _, number = custom_id.partition("-")
        is_number = number.isascii() and number.isdecimal() and len(number) < 19
        return int(number) if token == self._batch.token and is_number else None

    def _outcome(self, custom_id: str, status: int, body: bytes, request_id: Any) -> Outcome | None:
        """A line that met a rate limit or a server's failure is as good as lost."""
        line_id = self._line_id(custom_id)
        is_answer = 200 <= status < 300 or (400 <= status < 500 and status not in (408, 429))
        if line_id is None or not is_answer or not body.startswith(b"{"):
            return None
        return Outcome(line_id, Via.PROVIDER, status, body, remote_id(request_id))

    def _body(self, line: Line) -> bytes:
        """On one line, and with the model's name at the provider in place of any alias."""
        fields = raw_json.OBJECT.decode(line.body)
        return on_one_line(msgspec.json.encode({**fields, "model": self._batch.model}))

    async def _open(
        self, method: str, path: str, headers: Sequence[Header] = (), body: Body = None
    ) -> UpstreamResponse:
        endpoint = self._endpoint
        headers = endpoint.authorised(UNKNOWN, (*self._headers, *headers))
        response = await endpoint.client.send(method, endpoint.url.join(path), headers, body)
        if 200 <= response.status < 300:
            return response
        with contextlib.closing(response):
            text, status = await response.read_some(_MAX_ERROR_BYTES), response.status
        if b"token_limit_exceeded" in text:
            raise QueueFull(text.decode(errors="replace"))
        fault = classify(status, text, endpoint.profile)
        is_passing = fault in (Fault.RATE, Fault.SERVER) or status in (408, 409)
        raise Refused(status, is_final=status == 501 or not is_passing)

    async def _read(self, response: UpstreamResponse) -> Json:
        with contextlib.closing(response):
            document = parse_body(response.decoded(await response.read_all(_MAX_REPLY_BYTES)))
        if document is None:
            raise GatewayError(Code.upstream_unreachable)
        return document

    async def _call(self, method: str, path: str, document: Json | None = None) -> Json:
        headers, body = ([JSON], msgspec.json.encode(document)) if document else ([], None)
        try:
            async with asyncio.timeout(_CALL_S):
                return await self._read(await self._open(method, path, headers, body))
        except TimeoutError:
            raise GatewayError(Code.upstream_timeout) from None

    async def _post(
        self, path: str, content_type: str, size: int, chunks: AsyncIterator[bytes]
    ) -> Json:
        """For a large body. It is broken off if a line has left the batch since it was measured."""

        async def checked() -> AsyncIterator[bytes]:
            left = size
            async for chunk in chunks:
                left -= len(chunk)
                if chunk:
                    yield chunk
            if left:
                raise ConnectionAbortedError

        headers = [("Content-Type", content_type), ("Content-Length", str(size))]
        return await self._read(await self._open("POST", path, headers, checked()))

    async def _try(self, method: str, path: str) -> None:
        """For a call whose refusal means that there is nothing to do."""
        try:
            async with asyncio.timeout(_CALL_S):
                (await self._open(method, path)).close()
        except TimeoutError:
            raise GatewayError(Code.upstream_timeout) from None
        except Refused as refusal:
            if refusal.status not in (400, 404, 405, 409):
                raise

    async def download(self, path: str) -> AsyncGenerator[bytes]:
        """Its last chunk is empty."""
        with contextlib.closing(await self._open("GET", path)) as response:
            while chunk := await response.read():
                yield chunk
        yield b""
