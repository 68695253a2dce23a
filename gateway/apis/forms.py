"""Checking that every server reads a multipart form as naming one given model, and no other."""

import re

from gateway.apis.models import MAX_PART_BYTES

_CHARSET = r"(?:; ?charset=\"?[\w-]+\"?)?"
_CONTENT_TYPE = re.compile(
    rf"multipart/form-data{_CHARSET}; ?boundary=(\"?)([\w'()+./:=?*-]{{1,200}})\1{_CHARSET}",
    re.ASCII | re.IGNORECASE,
)
_HEADERS = re.compile(rb"(?:\r\n[\w-]+:[^\r\n]*)+")
_DISPOSITION = re.compile(
    rb'\r\ncontent-disposition: ?form-data; ?name=("?)([\w.\[\]-]+)\1'
    rb'(?:; ?filename\*?=(?:"[^"\r\n]*"|[^"\s;]+))*(?=\r|\Z)',
    re.IGNORECASE,
)
_NAMING = re.compile(rb"(?i)content-disposition|;\s*name\s*[=*]")
_MODEL_FIELD = re.compile(rb"(?i)models?(?:\[.*)?")


class PlainForm:
    """Takes a form only as ordinary clients write it. Its bytes may be cut anywhere.

    Parsers differ on all else: text before the first part, and encoded or repeated names.
    Every method raises ValueError for such a form, or for one that names another model.
    """

    def __init__(self, content_type: str, model: str) -> None:
        if not (found := _CONTENT_TYPE.fullmatch(content_type)):
            raise ValueError("not a form with one boundary")
        self._delimiter = b"--" + found[2].encode()
        self._value = model.encode() + b"\r\n" + self._delimiter
        self._held, self._has_begun = b"", False

    def feed(self, chunk: bytes, *, is_last: bool = False) -> bytes:
        """The bytes that have been checked by now, and may be passed on."""
        text, delimiter = self._held + chunk, self._delimiter
        # A part is checked once its headers, and a model's name after them, must have arrived.
        checked = len(text) if is_last else max(0, len(text) - 2 * MAX_PART_BYTES)
        if checked and not self._has_begun:
            if not text.removeprefix(b"\r\n").startswith(delimiter):
                raise ValueError("text before the first part")
            self._has_begun = True
        at = 0
        while 0 <= (at := text.find(delimiter, at)) < checked:
            self._check_part(text, at + len(delimiter))
            at += 1
        self._held = text[checked:]
        return text[:checked]

    def _check_part(self, text: bytes, start: int) -> None:
        if text.startswith(b"--", start):
            if text[start + 2 : start + MAX_PART_BYTES].strip():
                raise ValueError("text after the last part")
            return
        end = text.index(b"\r\n\r\n", start, start + MAX_PART_BYTES)
        headers = text[start:end]
        found = _DISPOSITION.search(headers)
        if not (found and _HEADERS.fullmatch(headers) and len(_NAMING.findall(headers)) == 2):
            raise ValueError("a part without one plain name")
        if _MODEL_FIELD.fullmatch(found[2]) and not text.startswith(self._value, end + 4):
            raise ValueError("another model")
