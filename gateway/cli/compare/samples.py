"""Reading the user's file into requests, whatever kind of file it is."""

import json
import re
from pathlib import Path
from typing import Any, NamedTuple

import msgspec

from gateway.batching.base import Json, parse_body
from gateway.cli.compare.bodies import Template, from_request, from_text, is_request
from gateway.cli.compare.json_records import read_json
from gateway.cli.compare.records import InputError, Record, Records, find_name, listed
from gateway.cli.compare.tables import looks_like_table, read_table
from gateway.config.settings import MB, read_text

FORMATS = ("text", "csv", "json")

_MAX_FILE_BYTES = 256 * MB
_BY_SUFFIX = {".csv": "csv", ".tsv": "csv", ".jsonl": "json", ".ndjson": "json", ".json": "json"}
_UNREADABLE = {
    **dict.fromkeys((".xlsx", ".xlsm", ".xls", ".ods", ".numbers"), "save the sheet as CSV"),
    **dict.fromkeys((".parquet", ".arrow", ".feather", ".pkl"), "export it as CSV or JSON Lines"),
    **dict.fromkeys((".xml", ".html", ".yaml", ".yml"), "export it as CSV or JSON Lines"),
    **dict.fromkeys((".docx", ".doc", ".rtf", ".odt", ".pdf"), "save it as plain text"),
    **dict.fromkeys((".gz", ".zip", ".bz2", ".xz", ".zst"), "unpack it first"),
}
# Joining files leaves byte-order marks at the start of lines, and on Windows a Ctrl-Z at the end.
_DEBRIS = re.compile(r"^[\ufeff\x1a]+|[\ufeff\x1a]+$", re.MULTILINE)
_JSON_START = re.compile(r'\s*(\[\s*)?\{\s*"[^"\n]*"\s*:|\s*\[\s*"[^\n]*?"\s*,')


class InputRequest(NamedTuple):
    line: int
    path: str
    body: Json
    # The right answer, according to the user.
    label: str | None = None


class Samples(NamedTuple):
    requests: list[InputRequest]
    # What the user should know of how the file was read.
    notes: list[str]


def read_samples(name: str, template: Template) -> Samples:
    """Every request in the file, all for one route. Raises InputError at the first fault."""
    try:
        records = _read_records(name, template)
        return _to_requests(records, template)
    except InputError as error:
        is_at_place = str(error).startswith(("line ", "item "))
        raise InputError(f"{name}{',' * is_at_place} {error}") from None


def _read_records(name: str, template: Template) -> Records:
    suffix = Path(name).suffix.lower()
    if suffix in _UNREADABLE and not template.format:
        raise InputError(f"cannot be read, as it is a {suffix} file: {_UNREADABLE[suffix]}")
    try:
        text = read_text(Path("/dev/stdin" if name == "-" else name), _MAX_FILE_BYTES)
    except ValueError as error:
        raise InputError(str(error)) from None
    if "\0" in text:
        line = text.count("\n", 0, text.index("\0")) + 1
        raise InputError(f"line {line} is not text in a known encoding: save the file as UTF-8")
    text = _DEBRIS.sub("", text)
    if not text.strip():
        raise InputError("has no requests")
    match template.format or _BY_SUFFIX.get(suffix) or _format_of(text, template):
        case "json":
            return read_json(text, template.column)
        case "csv":
            return read_table(text, template.column, template.label_column)
    # Not splitlines(), which also breaks at characters that a text may hold.
    lines = enumerate(map(str.strip, text.split("\n")), 1)
    return Records([Record(number, line) for number, line in lines if line], [])


def _format_of(text: str, template: Template) -> str:
    """For a file whose name does not say."""
    objects = (parse_body(line.encode()) for line in text.split("\n") if line[:1] == "{")
    if any(each and is_request(each) for each in objects):
        return "json"
    if _JSON_START.match(text):
        if template.column or template.label_column or not template.model:
            return "json"
        # Each line could also be a text about which the model is asked.
        raise InputError(
            "looks like JSON: give --column or --format json, or --format text to send each line"
        )
    if template.column or template.label_column:
        return "csv"
    if looks_like_table(text):
        raise InputError(
            "looks like a table: give --column (the first row must name the columns), or "
            "--format text to send each line"
        )
    return "text"


def _to_requests(records: Records, template: Template) -> Samples:
    requests: list[InputRequest] = []
    notes, unit, blank = list(records.notes), records.unit, []
    first = records.items[0].value if records.items else None
    if (
        not template.column
        and type(first) is dict
        and len(first) == 1
        and not (records.may_be_requests and is_request(first))
    ):
        notes.append(f"The texts are those under {listed(first)}.")
        template = template._replace(column=next(iter(first)))
    for record in records.items:
        try:
            if not (request := _to_request(record, template)):
                blank.append(record.line)
                continue
            if requests and request.path != requests[0].path:
                raise InputError(
                    f"is for {request.path}, but {unit} {requests[0].line} is for "
                    f"{requests[0].path}: compare one route at a time"
                )
        except InputError as error:
            raise InputError(f"{unit} {record.line} {error}") from None
        requests.append(request)
    if not requests:
        raise InputError("has no requests")
    if template.label_column and all(each.label is None for each in requests):
        has = f": it has {listed(first)}" if type(first) is dict else ""
        raise InputError(f'has no labels in a column "{template.label_column}"{has}')
    if blank:
        notes.append(f"Left out for having no text: {len(blank)}, first {unit} {blank[0]}.")
    if unit == "item":
        notes.append("The file is a JSON array, so a line number here is an item's position in it.")
    return Samples(requests, notes)


def _to_request(record: Record, template: Template) -> InputRequest | None:
    """None if its text is blank."""
    value, label = record.value, None
    if type(value) is dict:
        value = dict(value)
        if template.label_column and (name := find_name(template.label_column, value)):
            label = _label(value.pop(name))
        is_for_texts = template.system or template.max_tokens or template.query
        if not template.column and is_request(value) and not (is_for_texts and len(value) == 1):
            if is_for_texts:
                raise InputError("is a request: --system, --max-tokens and --query are for texts")
            return _checked(InputRequest(record.line, *from_request(value, template), label))
        value = _text_in(value, template.column)
    elif type(value) is not str:
        raise InputError("is neither a JSON object nor a text")
    elif template.column:
        raise InputError(f'is a text, with no column "{template.column}"')
    if not (text := value.strip()):
        return None
    return _checked(InputRequest(record.line, *from_text(text, template), label))


def _text_in(record: Json, column: str | None) -> str:
    if not column and len(record) != 1:
        raise InputError(f"is not a request, and has {listed(record)}: choose one with --column")
    name = find_name(column, record) if column else next(iter(record))
    if name is None:
        raise InputError(f'has no column "{column}": it has {listed(record)}')
    if type(value := record[name]) in (dict, list):
        raise InputError(f'has a list or an object under "{name}", where a text should be')
    return _label(value) or ""


def _label(value: Any) -> str | None:
    text = value if type(value) is str or value is None else json.dumps(value, ensure_ascii=False)
    return (text or "").strip() or None


def _checked(request: InputRequest) -> InputRequest:
    try:
        msgspec.json.encode(request)
    except (UnicodeEncodeError, RecursionError):
        raise InputError("has half a surrogate pair, or nests too deeply") from None
    return request
