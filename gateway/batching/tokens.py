"""The token estimator. Every estimate in the gateway comes from here, without a tokenizer."""

import re

from gateway.batching.density import MAX_VALUES

BYTES_PER_TOKEN = 4
# Clients ask for far more than they get, and other requests wait for what is only estimated.
MAX_OUTPUT_TOKENS = 4096
DEFAULT_OUTPUT_TOKENS = 256
ATTACHMENT_TOKENS = 1000

# Code runs at three bytes a token, so an estimate can be this share of the real count.
_WORST_ESTIMATE = 0.75
_LARGE_BYTES = 2**20
_CONTINUATION_BYTES = bytes(range(0x80, 0xC0))
# APIs disagree on the field that holds an attachment, so it is known by its value: a whole JSON
# string of base64. One that is held elsewhere is known by its field.
_ATTACHMENT = re.compile(
    rb'"(?:(?P<url>data:[^",]{0,128},)?(?P<data>[A-Za-z0-9+/_\\-]{1024,}+)=*+(?:\\n)?"'
    rb'|(?:url|image_url|file_url|file_id|file_uri|fileUri)"\s*+:\s*+(?="(?!data:)))'
)
_TEXT_FIELD = re.compile(rb'"(?:content|texts?|prompt|inputs?|query|documents|system)"\s*:[\s[]*\Z')


def estimate_tokens(text: str | bytes) -> int:
    """Four bytes a token, as in English prose. Other scripts take more tokens for their bytes."""
    if text.isascii():
        return len(text) // BYTES_PER_TOKEN + 1
    raw = text.encode() if isinstance(text, str) else text
    continuations = len(raw) - len(raw.translate(None, _CONTINUATION_BYTES))
    return (len(raw) + continuations) // BYTES_PER_TOKEN + 1


def estimate_body(body: bytes) -> int:
    """The input tokens of a JSON body. An image, a recording or a file has a flat price."""
    if len(body) > _LARGE_BYTES and body.count(b'"') > 2 * MAX_VALUES:
        return len(body) // BYTES_PER_TOKEN
    attachments = encoded_bytes = 0
    for match in _ATTACHMENT.finditer(body):
        start, end = match.span("data")
        if start >= 0 and not match["url"]:
            before = body[max(0, start - 33) : start - 1]
            if _TEXT_FIELD.search(before) or body.find(b"\\u", start, end) >= 0:
                continue
        attachments, encoded_bytes = attachments + 1, encoded_bytes + end - start
    text_tokens = estimate_tokens(body) - encoded_bytes // BYTES_PER_TOKEN
    return text_tokens + attachments * ATTACHMENT_TOKENS


def estimate_output(limit: int | None, choices: int = 1) -> int:
    """The output tokens of a request with this limit on each of its choices."""
    return min(choices * (DEFAULT_OUTPUT_TOKENS if limit is None else limit), MAX_OUTPUT_TOKENS)


def upper_bound(estimate: int) -> int:
    """What a text of this estimate may really count."""
    return int(estimate / _WORST_ESTIMATE)


def safely_under(cap: int) -> int:
    """The largest estimate of text that is likely to stay under a cap on real tokens."""
    return max(1, int(cap * _WORST_ESTIMATE))
