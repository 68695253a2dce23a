"""The token estimator. Every estimate in the gateway comes from here, without a tokenizer."""

import re
from collections.abc import Iterator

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
# A long text is sampled at every 17th byte, which keeps step with no width of character.
_SAMPLED_BYTES, _STRIDE = 2**15, 17
# APIs disagree on the field that holds an attachment, so it is known by its value: a whole JSON
# string of base64. One that is held elsewhere is known by its field.
_BASE64, _MIN_ENCODED_BYTES = rb"[A-Za-z0-9+/_\\-]", 1024
_ENCODED = re.compile(
    rb'"(?P<url>data:[^",]{0,128},)?(?P<data>%b{%d,}+)=*+(?:\\n)?"' % (_BASE64, _MIN_ENCODED_BYTES)
)
_LINKED = re.compile(rb'"(?:url|image_url|file(?:_url|_id|_uri|Uri))"\s*+:\s*+"(?!data:)')
_IS_BASE64 = bytes(bool(re.match(_BASE64, bytes([byte]))) for byte in range(256))
_TEXT_FIELD = re.compile(rb'"(?:content|texts?|prompt|inputs?|query|documents|system)"\s*:[\s[]*\Z')


def estimate_tokens(text: str | bytes) -> int:
    """Four bytes a token, as in English prose. Other scripts take more tokens for their bytes."""
    if text.isascii():
        return len(text) // BYTES_PER_TOKEN + 1
    raw = text.encode() if isinstance(text, str) else text
    stride = _STRIDE if len(raw) > _SAMPLED_BYTES else 1
    sample = raw[::stride]
    continuations = stride * (len(sample) - len(sample.translate(None, _CONTINUATION_BYTES)))
    return (len(raw) + continuations) // BYTES_PER_TOKEN + 1


def estimate_body(body: bytes) -> int:
    """The input tokens of a JSON body. An image, a recording or a file has a flat price."""
    if len(body) > _LARGE_BYTES and body.count(b'"') > 2 * MAX_VALUES:
        return len(body) // BYTES_PER_TOKEN
    sizes = list(_encoded_sizes(body))
    attachments = len(sizes) + len(_LINKED.findall(body))
    return estimate_tokens(body) - sum(sizes) // BYTES_PER_TOKEN + attachments * ATTACHMENT_TOKENS


def _encoded_sizes(body: bytes) -> Iterator[int]:
    """Of the attachments that the body itself holds."""
    # A sample shows at little cost that prose has no run of base64 that is long enough.
    if b"\1" * (_MIN_ENCODED_BYTES // _STRIDE) not in body[::_STRIDE].translate(_IS_BASE64):
        return
    for match in _ENCODED.finditer(body):
        start, end = match.span("data")
        is_text = not match["url"] and (
            _TEXT_FIELD.search(body[max(0, start - 33) : start - 1])
            or body.find(b"\\u", start, end) >= 0
        )
        if not is_text:
            yield end - start


def estimate_output(limit: int | None, choices: int = 1) -> int:
    """The output tokens of a request with this limit on each of its choices."""
    return min(choices * (DEFAULT_OUTPUT_TOKENS if limit is None else limit), MAX_OUTPUT_TOKENS)


def upper_bound(estimate: int) -> int:
    """What a text of this estimate may really count."""
    return int(estimate / _WORST_ESTIMATE)


def safely_under(cap: int) -> int:
    """The largest estimate of text that is likely to stay under a cap on real tokens."""
    return max(1, int(cap * _WORST_ESTIMATE))
