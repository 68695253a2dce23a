"""Reading one JSON object, member by member, from text that may be cut anywhere."""

import json
import re
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from gateway.batching.base import SplitError

MAX_REPLY_CHARS = 4 * 2**20
_MAX_WRAPPING_CHARS = 256

_HEX = "[0-9a-fA-F]"
# Whole characters only: half of a surrogate pair could not be passed on as UTF-8.
_CHARACTERS = re.compile(
    rf"""(?: [^"\\\x00-\x1f]++
           | \\["\\/bfnrt]
           | \\u(?![dD][89a-fA-F]){_HEX}{{4}}
           | \\u[dD][89abAB]{_HEX}{{2}}\\u[dD][c-fC-F]{_HEX}{{2}} )*+""",
    re.VERBOSE,
)
_CUT_ESCAPE = re.compile(
    rf"(?:\\u[dD][89abAB]{_HEX}{{2}})?(?:\\(?:u{_HEX}{{0,3}})?)?\Z",
)
_SPACE = re.compile(r"[ \t\r\n]*")
_UNQUOTED = re.compile(r'[^"\[\]{},]*')
_OPENING = re.compile(r"\s*(?:```[A-Za-z]*\s*)?")
_CUT_OPENING = re.compile(r"\s*(?:`{1,2}|```[A-Za-z]*\s*)?")
_CLOSING = re.compile(r"\s*(?:`{1,3}\s*)?")


class Key(NamedTuple):
    name: str


class Text(NamedTuple):
    """More of the current member's value, if that is a string."""

    text: str


class Value(NamedTuple):
    """The current member is complete."""

    value: Any
    # As it was written, so that numbers and key order reach the caller untouched.
    source: str


Token = Key | Text | Value


class Scanner:
    """Accepts a JSON object, perhaps inside a code fence, and nothing else.

    A value counts as complete only at the comma or brace after it, because a quote that the model
    forgot to escape looks just like the end of a string.
    """

    def __init__(self) -> None:
        self.closed = False
        # Each step consumes what it can, and returns False when it needs more text.
        self._step: Callable[[], bool] = self._before_object
        self._text = ""
        self._at = 0
        self._seen_chars = 0
        self._source: list[str] = []
        self._depth = 0
        self._tokens: list[Token] = []

    def feed(self, text: str) -> Iterator[Token]:
        """The tokens that this text completes. Raises SplitError after those before a fault."""
        self._seen_chars += len(text)
        if self._seen_chars > MAX_REPLY_CHARS:
            raise SplitError("the reply is too long")
        self._text, self._at = self._text[self._at :] + text, 0
        going = True
        while going:
            going = self._step()
            tokens, self._tokens = self._tokens, []
            yield from tokens

    def _before_object(self) -> bool:
        lead, brace, _ = self._text.partition("{")
        pattern = _OPENING if brace else _CUT_OPENING
        if len(lead) > _MAX_WRAPPING_CHARS or not pattern.fullmatch(lead):
            raise SplitError("the reply is not a JSON object")
        if brace:
            self._at, self._step = len(lead) + 1, self._before_first_key
        return bool(brace)

    def _before_first_key(self) -> bool:
        if not (char := self._peek()):
            return False
        if char == "}":
            self._at += 1
            self.closed, self._step = True, self._after_object
        else:
            self._step = self._before_key
        return True

    def _before_key(self) -> bool:
        if not self._expect('"'):
            return False
        self._source, self._step = ['"'], self._in_key
        return True

    def _in_key(self) -> bool:
        written, ended = self._read_string()
        if ended:
            self._tokens.append(Key(_parse("".join(self._source))))
            self._step = self._before_colon
        return ended or bool(written)

    def _before_colon(self) -> bool:
        if not self._expect(":"):
            return False
        self._step = self._before_value
        return True

    def _before_value(self) -> bool:
        if not (char := self._peek()):
            return False
        if char == '"':
            self._at += 1
            self._source, self._step = ['"'], self._in_text
        else:
            self._source, self._step = [], self._in_value
        return True

    def _in_text(self) -> bool:
        written, ended = self._read_string()
        if written:
            self._tokens.append(Text(_parse(f'"{written}"') if "\\" in written else written))
        if ended:
            self._step = self._after_value
        return ended or bool(written)

    def _in_value(self) -> bool:
        self._source.append(self._take(_UNQUOTED))
        if not (char := self._text[self._at : self._at + 1]):
            return False
        if not self._depth and char in ",}]":
            self._step = self._after_value
            return True
        self._at += 1
        self._source.append(char)
        self._depth += (char in "[{") - (char in "]}")
        if char == '"':
            self._step = self._in_inner_string
        return True

    def _in_inner_string(self) -> bool:
        written, ended = self._read_string()
        if ended:
            self._step = self._in_value
        return ended or bool(written)

    def _after_value(self) -> bool:
        if not (char := self._expect(",}")):
            return False
        source = "".join(self._source).rstrip(" \t\r\n")
        self._tokens.append(Value(_parse(source), source))
        self.closed = char == "}"
        self._step = self._after_object if self.closed else self._before_key
        return True

    def _after_object(self) -> bool:
        # Words after the object may take back what it says.
        rest = self._text[self._at :]
        if len(rest) > _MAX_WRAPPING_CHARS or not _CLOSING.fullmatch(rest):
            raise SplitError("the reply goes on after its JSON object")
        return False

    def _read_string(self) -> tuple[str, bool]:
        """The whole characters at hand, still escaped, and whether the string ends after them."""
        written = self._take(_CHARACTERS)
        ended = self._text.startswith('"', self._at)
        # Characters before a fault go out first, as they would if the text were cut after them.
        if not (ended or written) and not _CUT_ESCAPE.match(self._text, self._at):
            raise SplitError("a string in the reply is not valid JSON")
        self._at += ended
        self._source.append(written + '"' * ended)
        return written, ended

    def _take(self, pattern: re.Pattern[str]) -> str:
        match = pattern.match(self._text, self._at)
        taken = match.group() if match else ""
        self._at += len(taken)
        return taken

    def _peek(self) -> str:
        self._take(_SPACE)
        return self._text[self._at : self._at + 1]

    def _expect(self, allowed: str) -> str:
        char = self._peek()
        if char and char not in allowed:
            raise SplitError("the reply is not valid JSON")
        self._at += len(char)
        return char


def _refuse_constant(name: str) -> None:
    raise ValueError(name)


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    members = dict(pairs)
    if len(members) < len(pairs):
        raise ValueError("repeated key")
    return members


_DECODER = json.JSONDecoder(parse_constant=_refuse_constant, object_pairs_hook=_without_repeats)


def _parse(source: str) -> Any:
    try:
        return _DECODER.decode(source)
    except (ValueError, RecursionError):
        raise SplitError("a value in the reply is not valid JSON") from None
