"""What every kind of input file is read into, and choosing a record's columns by name."""

import re
import unicodedata
from collections.abc import Iterable
from typing import Any, NamedTuple

_SHOWN_NAMES, _SHOWN_CHARS = 12, 40


class InputError(Exception):
    """The message is one line for the user."""


class Record(NamedTuple):
    # Where it starts, or in a JSON array its position, counted from 1.
    line: int
    # A text, or an object by its fields' names.
    value: Any


class Records(NamedTuple):
    items: list[Record]
    # What the user should know of how the file was read.
    notes: list[str]
    # What `Record.line` counts.
    unit: str = "line"
    # False for a table's rows, even if a column is called `prompt` or `input`.
    may_be_requests: bool = True


def same_name(first: str, second: str) -> bool:
    """Case, spacing and Unicode's several ways to write an accent make no difference."""
    return _folded(first) == _folded(second)


def _folded(name: str) -> str:
    return re.sub(r"[\s_\u200b-]+", " ", unicodedata.normalize("NFKC", name).casefold()).strip()


def find_name(wanted: str, names: Iterable[str]) -> str | None:
    """Raises InputError if it could be either of two."""
    alike = [name for name in names if same_name(name, wanted)]
    found = [name for name in alike if name == wanted] or alike
    if len(found) > 1:
        raise InputError(f'has {len(found)} columns named "{wanted}": rename all but one')
    return found[0] if found else None


def listed(names: Iterable[str]) -> str:
    shown = [f'"{name[:_SHOWN_CHARS]}"' for name in names if name]
    return ", ".join(shown[:_SHOWN_NAMES]) + (", ..." if len(shown) > _SHOWN_NAMES else "")
