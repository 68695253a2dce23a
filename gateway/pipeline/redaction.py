"""Keeping one caller's input out of the errors that other callers are sent."""

import json
import re
from collections.abc import Iterable
from typing import Any

import msgspec

from gateway.errors import Code, GatewayError
from gateway.pipeline.response import Response
from gateway.upstream.headers import for_rebuilt_body, retry_headers

MAX_SHARED_ERROR_BYTES = 2**16

_NOT_WORD = re.compile(r"\\[nrt]|[\W_]+")
_MIN_QUOTE_CHARS, _QUOTE_CHARS = 5, 16


def redacted(response: Response) -> Response:
    """An upstream's error without its body: only its status, and what it says about retrying."""
    hints = retry_headers(response.headers)
    error = GatewayError(Code.upstream_error, status=response.status, retry_headers=hints)
    return Response.of(error)


def shareable(response: Response, items: Iterable[Any]) -> Response | None:
    """An error about the key or a limit, for any caller. None if it repeats one of these inputs."""
    body = response.decoded(MAX_SHARED_ERROR_BYTES)
    if body is None or len(body) > MAX_SHARED_ERROR_BYTES or _quotes_any(body, items):
        return None
    return Response(response.status, for_rebuilt_body(response.headers), body)


def _quotes_any(error: bytes, items: Iterable[Any]) -> bool:
    try:
        text = json.dumps(json.loads(error), ensure_ascii=False)
    except (ValueError, RecursionError):
        text = error.decode(errors="replace")
    words = _NOT_WORD.sub("", text)
    # The gateway's own reading of the error must stay cheap, so only an input's start is sought.
    texts = (_text_of(each) for item in items for each in (item if _is_pair(item) else (item,)))
    openings = (_NOT_WORD.sub("", text[:256])[:_QUOTE_CHARS] for text in texts)
    return any(len(opening) >= _MIN_QUOTE_CHARS and opening in words for opening in openings)


def _is_pair(item: Any) -> bool:
    return type(item) is list and len(item) == 2 and type(item[0]) is str


def _text_of(item: Any) -> str:
    """A text or token list as it is; of a conversation, what its last message says."""
    while isinstance(item, dict | list) and item:
        if isinstance(item, dict):
            item = item.get("content") or item.get("parts") or item.get("text")
        elif isinstance(item[0], int):
            return str(item[:_QUOTE_CHARS])
        else:
            item = item[-1]
    if isinstance(item, bytes | msgspec.Raw):
        return bytes(memoryview(item)[:256]).decode(errors="ignore")
    return item if isinstance(item, str) else ""
