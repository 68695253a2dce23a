"""Reading CSV and TSV. A table that could be read in two ways is refused, or gets a note."""

import csv
import io
import re
from collections import Counter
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
# What Markdown puts below a header.
_RULE = re.compile(r":?-{3,}:?")


class _Row(NamedTuple):
    line: int
    cells: list[str]

    @property
    def names(self) -> list[str]:
        return list(filter(None, self.cells))

    @property
    def folded(self) -> list[str]:
        return [cell.casefold() for cell in self.cells]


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
    widest = max(headers.values(), key=lambda header: len(header.names))
    if not column:
        _require_one_column(text, widest)
    # With one column the header shows no delimiter, and the rows must.
    faults = []
    for delimiter, header in headers.items():
        if header.names == widest.names or len(header.names) == len(widest.names) > 1:
            try:
                return _read(text, delimiter, header, (column, label_column))
            except InputError as fault:
                faults.append(fault)
    raise faults[0]


def _read(text: str, delimiter: str, header: _Row, wanted: tuple[str | None, ...]) -> Records:
    """Many programs write tabs with no quoting, and leave the texts' own quotes as they are."""

    def read(*, is_quoted: bool) -> Records:
        rows = list(_rows(text, delimiter, is_quoted=is_quoted, strict=True))
        return _records(header, rows, wanted)

    by_line = None
    if len(header.names) > 1:
        with suppress(InputError):
            by_line = read(is_quoted=False)
    try:
        quoted = read(is_quoted=True)
    except InputError:
        if by_line and delimiter == "\t":
            return by_line
        raise
    if not by_line or len(by_line.items) <= len(quoted.items):
        return quoted
    # A quote that starts one text and another that ends a later one enclose the rows between them.
    line = min({each.line for each in by_line.items} - {each.line for each in quoted.items})
    chosen, read_as = (by_line, "a row") if delimiter == "\t" else (quoted, "part of one cell")
    chosen.notes.append(f"Line {line} is within quotes but has a row's cells: read as {read_as}.")
    return chosen


def looks_like_table(text: str) -> bool:
    """Whether most rows have the same number of cells, or most of those below a row of names."""
    start = text[: 2**20]
    for delimiter in _DELIMITERS:
        # In prose a space follows a comma, so such a comma counts only below a first row of names.
        rows = _first_rows(re.sub(r"[,;] ", " ", start), delimiter)
        widths = Counter(len(row.cells) for row in rows if len(row.names) > 1)
        if (
            max(widths.values(), default=0) >= max(2, 0.8 * len(rows))
            or any(_has_header(rows[at:]) for at in range(len(rows)))
            or _has_header(_first_rows(start, delimiter))
        ):
            return True
    return False


def _has_header(rows: list[_Row]) -> bool:
    if len(rows) < 3 or len(rows[0].names) < 2 or not all(map(_NAME.fullmatch, rows[0].names)):
        return False
    return sum(len(row.cells) == len(rows[0].cells) for row in rows[1:]) >= 0.8 * len(rows[1:])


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
    rows = [row for row in rows if row.line > header.line and row.folded != header.folded]
    if rows and len(header.names) > 1 and all(map(_RULE.fullmatch, rows[0].names)):
        del rows[0]
    if rows and len(header.names) > 1 and _is_totals(rows[-1], header, wanted):
        notes.append(f"Line {rows.pop().line} was left out as a row of totals.")
    names = header.cells
    named = max(at for at, name in enumerate(names, 1) if name)
    # Some programs end every row but the header with a delimiter.
    is_padded = all(row.cells[len(names) :] == [""] for row in rows)
    in_any_order = sorted(filter(None, header.folded))
    for row in rows:
        if len(header.names) > 1 and sorted(filter(None, row.folded)) == in_any_order:
            raise InputError(f"has its columns in another order from line {row.line}: use one")
        if not (named <= len(row.cells) <= len(names) + is_padded):
            raise InputError(
                f"has {len(names)} cells in its header, but {len(row.cells)} at line {row.line}: "
                "put quotes around a text with a delimiter or a line break, and remove any footer"
            )
        # A spreadsheet splits a text at an unquoted delimiter, and pads the header to match.
        if any(row.cells[named:]):
            raise InputError(
                f"has a cell beyond its last named column at line {row.line}: put quotes around a "
                "text with a delimiter, or name that column"
            )
    records = [
        Record(row.line, {name: cell for name, cell in zip(names, row.cells, strict=False) if name})
        for row in rows
    ]
    return Records(records, notes, may_be_requests=False)


def _is_totals(row: _Row, header: _Row, wanted: tuple[str | None, ...]) -> bool:
    """`average` may as well be a rating or a text, which has words in the other wanted column."""
    has_words = any(
        any(map(str.isalpha, cell)) and any(same_name(name, each) for each in filter(None, wanted))
        for name, cell in zip(header.cells[1:], row.cells[1:], strict=False)
    )
    return bool(_TOTALS.fullmatch(row.cells[0])) and not has_words
