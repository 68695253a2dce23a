"""Finding the model in a body that is not well-formed JSON: a doubtful one, or a form."""

import json
import re
from urllib.parse import unquote_plus

MAX_MODEL_CHARS = 256

_IN_JSON = re.compile(rb'"model"\s*:\s*"([^"\\]{1,256})"')
_IN_QUERY = re.compile(rb"(?:\A|&)model=([^&]{1,768})")
_BOUNDARY = re.compile(r';\s*boundary="?([^";]{1,200})', re.IGNORECASE)
# More than any part that holds a model's name takes, with its headers.
_MAX_PART_BYTES = 4096


def model_in_doubtful_body(body: bytes) -> str:
    """A body too doubtful to merge still must not reach the wrong upstream."""
    try:
        # Unlike the strict parser, this takes lone surrogates, NaN, a BOM and UTF-16.
        model = json.loads(body).get("model")
    except (ValueError, RecursionError, AttributeError):
        if found := _IN_JSON.search(body):
            return found[1].decode(errors="replace")
        found = _IN_QUERY.search(body)
        return unquote_plus(found[1].decode(errors="replace")) if found else ""
    return model.encode(errors="replace").decode() if type(model) is str else ""


class MultipartScanner:
    """Looks for the `model` field in a multipart form, whose bytes may be cut anywhere."""

    def __init__(self, content_type: str) -> None:
        named = _BOUNDARY.search(content_type)
        delimiter = re.escape(
            b"\r\n--" + (named[1].strip() if named else "").encode(errors="ignore")
        )
        self._field = re.compile(
            delimiter + rb"[ \t]*\r\n(?:[^\r\n]++\r\n){0,8}?"
            rb'(?i:content-disposition):[^\r\n]{0,512}?;\s*name=(?:"model"|model(?=[;\r]))'
            rb"[^\r\n]*+\r\n(?:[^\r\n]++\r\n){0,8}\r\n([^\r\n]{0,1024})" + delimiter
        )
        # The first delimiter needs no line break before it.
        self._tail = b"\r\n"

    def feed(self, chunk: bytes) -> str | None:
        """The model, if this chunk completes its field."""
        text = self._tail + chunk
        self._tail = text[-_MAX_PART_BYTES:]
        found = self._field.search(text)
        return found[1].decode(errors="replace") if found else None
