"""Reading JSON Lines, or a JSON array. A value may take several lines."""

import json
import re
from collections.abc import Iterator
from typing import Any

from gateway.cli.compare.records import InputError, Record, Records, find_name

# Lines that were copied out of an array keep their commas.
_GAP = re.compile(r"[\s,]*")
# pandas writes NaN for a missing value.
_decoder = json.JSONDecoder(parse_constant=lambda _: None)


def read_json(text: str, column: str | None) -> Records:
    """Raises InputError."""
    records = list(_values(text))
    if len(records) == 1 and (items := _array_in(records[0].value, column)) is not None:
        return Records([Record(*each) for each in enumerate(items, 1)], [], "item")
    return Records(records, [])


def _values(text: str) -> Iterator[Record]:
    line, counted, end = 1, 0, 0
    while (gap := _GAP.match(text, end)) and (start := gap.end()) < len(text):
        line, counted = line + text.count("\n", counted, start), start
        try:
            value, end = _decoder.raw_decode(text, start)
        except json.JSONDecodeError as error:
            # A line that was cut short shows only where the next one starts.
            where = f"line {error.lineno}, column {error.colno}"
            raise InputError(f"line {line} is not valid JSON: see {where}") from None
        except (ValueError, RecursionError):
            raise InputError(f"line {line} is not standard JSON") from None
        yield Record(line, value)


def _array_in(document: Any, column: str | None) -> list[Any] | None:
    """The document itself, or its one list of objects, as in {"data": [...]}."""
    if type(document) is list:
        return document
    if type(document) is not dict or "messages" in document:
        return None
    if column and type(document.get(find_name(column, document))) is str:
        return None
    lists = [v for v in document.values() if type(v) is list and v and type(v[0]) is dict]
    return lists[0] if len(lists) == 1 else None
