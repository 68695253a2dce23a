"""The lines of a batch's output and error files, in OpenAI's format."""

import re

import msgspec
import orjson

from gateway.jobs.records import Outcome, Status

_LINE = b'{"id":"batch_req_%s","custom_id":%s,"response":%s,"error":%s}\n'
_RESPONSE = b'{"status_code":%d,"request_id":%s,"body":%s}'
_NOT_RUN = {
    Status.CANCELLED: "The batch was cancelled before this request had been answered.",
    Status.EXPIRED: "The batch's completion window ended before this request had been answered.",
    Status.FAILED: "The batch failed before this request had been answered.",
}
# Quoted text cannot match, because its quotes are escaped.
_REASONING_TOKENS = re.compile(rb'"reasoning_tokens":\s*(\d{1,9})')
_decode_raw = msgspec.json.Decoder(msgspec.Raw).decode


def is_success(status: int) -> bool:
    return 200 <= status < 300


def on_one_line(document: bytes) -> bytes:
    """In valid JSON, a line break can only be white space."""
    return document.replace(b"\n", b"").replace(b"\r", b"")


def answered_line(line_name: bytes, custom_id: bytes, outcome: Outcome) -> bytes:
    response = _RESPONSE % (outcome.status, orjson.dumps(outcome.request_id), _json(outcome.body))
    return _LINE % (line_name, custom_id, response, b"null")


def unanswered_line(line_name: bytes, custom_id: bytes, ending: Status) -> bytes:
    error = orjson.dumps({"code": f"batch_{ending}", "message": _NOT_RUN[ending]})
    return _LINE % (line_name, custom_id, b"null", error)


def reasoning_tokens(outcome: Outcome) -> int:
    found = outcome.usage and outcome.usage.output_tokens and _REASONING_TOKENS.search(outcome.body)
    return int(found[1]) if found else 0


def _json(body: bytes) -> bytes:
    """A body that is not JSON, such as a proxy's error page, becomes a string."""
    try:
        _decode_raw(body)
        if not body.isascii():
            body.decode()
    except (ValueError, RecursionError):
        return orjson.dumps(body.decode(errors="replace"))
    return on_one_line(body)
