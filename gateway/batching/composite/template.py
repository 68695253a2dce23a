"""Finding the text that a call's items share at their start and end, so that it is sent once."""

import re
from collections.abc import Sequence
from typing import NamedTuple

MIN_TEMPLATE_CHARS = 200

# Thai, Lao, Tibetan, Burmese, Khmer, kana and Chinese characters.
_UNSPACED = "\u0e00-\u109f\u1780-\u17ff\u3040-\u30ff\u3400-\u9fff"
# Their own punctuation, with the full-width forms.
_MARKS = (
    "\u0e5a\u0e5b\u0f0d\u104a\u104b\u17d4-\u17d6\u3001\u3002\u3008-\u3011\u3014-\u301f"
    "\uff01\uff08\uff09\uff0c\uff0e\uff1a\uff1b\uff1f\uff61-\uff64"
)
# A no-break space joins words, or the digits of a number.
_SEPARATOR = rf"[^\S\u00a0\u2007\u202f]|[{_MARKS}]|(?<=[{_UNSPACED}])[!,.:;?]"
_NEXT_SEPARATOR = re.compile(_SEPARATOR)
_TO_LAST_SEPARATOR = re.compile(rf".*(?:{_SEPARATOR})", re.DOTALL)


class Template(NamedTuple):
    """Each item is `start`, a part of its own that is not blank, and `end`."""

    start: str = ""
    end: str = ""

    def part_of(self, text: str) -> str:
        return text[len(self.start) : len(text) - len(self.end)]


NO_TEMPLATE = Template()


def find_template(texts: Sequence[str]) -> Template:
    """No text may be blank. Texts that are all equal have no part that differs, so no template."""
    if min(map(len, texts)) <= MIN_TEMPLATE_CHARS or min(texts) == max(texts):
        return NO_TEMPLATE
    start = _shared_start(texts)
    return Template(start, _shared_end([text[len(start) :] for text in texts]))


def _shared_start(texts: Sequence[str]) -> str:
    length = min(_common_length(texts), *(len(text.rstrip()) - 1 for text in texts))
    match = _TO_LAST_SEPARATOR.match(texts[0], 0, length)
    return match.group() if match and match.end() >= MIN_TEMPLATE_CHARS else ""


def _shared_end(texts: Sequence[str]) -> str:
    common = _common_length([text[::-1] for text in texts])
    length, text = min(common, *(len(text.lstrip()) - 1 for text in texts)), texts[0]
    match = _NEXT_SEPARATOR.search(text, len(text) - length)
    end = text[match.start() :] if match else ""
    return end if len(end) >= MIN_TEMPLATE_CHARS else ""


def _common_length(texts: Sequence[str]) -> int:
    """Of their longest common prefix. Bisection compares slices, which is faster than a loop."""
    first, last = min(texts), max(texts)
    low, high = 0, len(first)
    while low < high:
        middle = (low + high + 1) // 2
        if last.startswith(first[low:middle], low):
            low = middle
        else:
            high = middle - 1
    return low


def edges(text: str) -> tuple[str, ...]:
    """Its first and last characters. Texts that share a template have one of these in common."""
    if len(text) <= MIN_TEMPLATE_CHARS:
        return ()
    return text[:MIN_TEMPLATE_CHARS], text[-MIN_TEMPLATE_CHARS:]
