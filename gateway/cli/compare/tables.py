"""Reading CSV and TSV. A table that could be read in two ways is refused."""

import csv
import io
import re
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice
from typing import NamedTuple

from gateway.cli.compare.records import InputError, Record, Records, find_name, listed, same_name

_DELIMITERS = ",;\t|"
# Excel's way to name the delimiter.
_HINT = re.compile(r'"?sep=([^\n"])"?[,;\t]*\n')
# A header is looked for among the first rows, below any title.
_FIRST_ROWS = 30
# What a column might be called, unlike most texts.
_NAME = re.compile(r"[^\W\d][\w()/%#-]*( [\w()/%#-]+){0,2}")
_TOTALS = re.compile(r"(grand |sub)?(total|totals|sum|average):?", re.IGNORECASE)


class _Row(NamedTuple):
    line: int
    cells: list[str]

    @property
    def names(self) -> list[str]:
        return list(filter(None, self.cells))


def read_table(text: str, column: str | None, label_column: str | None) -> Records:
    """Each row below the header, by its columns' names. Raises InputError."""
    delimiters = _DELIMITERS
    if hint := _HINT.match(text):
        delimiters, text = hint[1], "\n" + text[hint.end() :]
    csv.field_size_limit(max(len(text), csv.field_size_limit()))
    headers = {each: found for each in delimiters if (found := _header(text, each, column))}
    if not headers:
        columns = max((_widest(text, each) for each in delimiters), key=len)
        raise InputError(f'has no header with a column "{column}": it has {listed(columns)}')
    width = max(len(header.names) for header in headers.values())
    if not column:
        _require_one_column(text, max(headers.values(), key=lambda header: len(header.names)))
    # With one column the header shows no delimiter, and the rows must.
    faults = []
    for delimiter, header in headers.items():
        # Many programs write tabs with no quoting, and leave the texts' own quotes as they are.
        for is_quoted in (True, False) if delimiter == "\t" and width > 1 else (True,):
            if len(header.names) == width:
                try:
                    rows = list(_rows(text, delimiter, is_quoted=is_quoted, strict=True))
                    return _records(header, rows, (column, label_column))
                except InputError as fault:
                    faults.append(fault)
    raise faults[0]


def looks_like_table(text: str) -> bool:
    """Whether a row of names is followed by rows that are all as wide as it is."""
    for delimiter in _DELIMITERS:
        # In prose, a space follows a comma.
        rows = _first_rows(re.sub(r"[,;] ", " ", text[: 2**20]), delimiter)
        for at, row in enumerate(rows[:-2]):
            is_header = len(row.names) > 1 and all(map(_NAME.fullmatch, row.names))
            below = [len(each.cells) == len(row.cells) for each in rows[at + 1 :]]
            if is_header and sum(below) >= 0.8 * len(below):
                return True
    return False


def _rows(text: str, delimiter: str, *, is_quoted: bool, strict: bool) -> Iterator[_Row]:
    """Those that are not empty."""
    reader = csv.reader(
        io.StringIO(text),
        delimiter=delimiter,
        quoting=csv.QUOTE_MINIMAL if is_quoted else csv.QUOTE_NONE,
        skipinitialspace=True,
        strict=strict,
    )
    line = 1
    try:
        for cells in reader:
            if any(cells := [cell.strip() for cell in cells]):
                yield _Row(line, cells)
            line = reader.line_num + 1
    except csv.Error:
        raise InputError(
            f"has a quote out of place in the row at line {line}: put the whole cell in quotes, "
            'and write each " within it as ""'
        ) from None


def _first_rows(text: str, delimiter: str) -> list[_Row]:
    with suppress(InputError):
        return list(islice(_rows(text, delimiter, is_quoted=True, strict=False), _FIRST_ROWS))
    return []


def _widest(text: str, delimiter: str) -> list[str]:
    """The likeliest header, for a message."""
    rows = [row.names for row in _first_rows(text, delimiter)]
    return max((row for row in rows if all(map(_NAME.fullmatch, row))), key=len, default=[]) or (
        rows[0] if rows else []
    )


def _header(text: str, delimiter: str, column: str | None) -> _Row | None:
    rows = _first_rows(text, delimiter)
    if column:
        rows = [row for row in rows if any(same_name(cell, column) for cell in row.cells)]
        # A title may happen to be the column's name.
        rows = [row for row in rows if len(row.names) > 1] or rows
    return rows[0] if rows else None


def _require_one_column(text: str, header: _Row) -> None:
    if len(header.names) > 1:
        raise InputError(f"has the columns {listed(header.names)}: choose the text with --column")
    # A first row with one cell could as well be a title, or the first of the texts.
    below = _first_rows(text, "\t")[1:2]
    is_title = any(row.line > header.line + 1 and _NAME.fullmatch(row.names[0]) for row in below)
    if is_title or looks_like_table(text) or not _NAME.fullmatch(header.names[0]):
        raise InputError(
            f"starts with {listed(header.names)}, which may not be a header: give --column, or "
            "--format text if each line is a text"
        )


def _records(header: _Row, rows: list[_Row], wanted: tuple[str | None, ...]) -> Records:
    for name in filter(None, wanted):
        find_name(name, header.names)
    notes = []
    if above := sum(row.line < header.line for row in rows):
        notes.append(f"The header is line {header.line}. Rows above it were left out: {above}.")
    # Files that were joined repeat their header.
    rows = [row for row in rows if row.line > header.line and row.cells != header.cells]
    if rows and len(header.names) > 1 and _TOTALS.fullmatch(rows[-1].cells[0]):
        notes.append(f"Line {rows.pop().line} was left out as a row of totals.")
    names = header.cells
    named = max(at for at, name in enumerate(names, 1) if name)
    # Some programs end every row but the header with a delimiter.
    is_padded = all(row.cells[len(names) :] == [""] for row in rows)
    for row in rows:
        if not (named <= len(row.cells) <= len(names) + is_padded):
            raise InputError(
                f"has {len(names)} cells in its header, but {len(row.cells)} at line {row.line}: "
                "put quotes around a text with a delimiter or a line break, and remove any footer"
            )
    records = [
        Record(row.line, {name: cell for name, cell in zip(names, row.cells, strict=False) if name})
        for row in rows
    ]
    return Records(records, notes)
