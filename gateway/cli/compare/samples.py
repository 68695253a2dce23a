"""Reading the user's file of requests."""

import json
from pathlib import Path
from typing import NamedTuple

from gateway.apis import paths
from gateway.apis.registry import find_route
from gateway.batching.base import Json, parse_body
from gateway.config.settings import MB, read_text

_MAX_FILE_BYTES = 256 * MB
_JSON_SUFFIXES = (".jsonl", ".ndjson", ".json")
# Joining files leaves byte-order marks at the start of lines, and on Windows a Ctrl-Z at the end.
_DEBRIS = "\ufeff\x1a"


class InputError(Exception):
    """The message is one line for the user."""


class InputRequest(NamedTuple):
    line: int
    path: str
    body: Json


class Template(NamedTuple):
    """What the command line says about the requests."""

    path: str | None = None
    model: str | None = None
    system: str | None = None
    max_tokens: int | None = None
    anthropic: bool = False

    @property
    def chat_path(self) -> str:
        return paths.MESSAGES if self.anthropic else paths.CHAT


def route_of(path: str) -> str:
    return path.partition("?")[0]


def read_samples(name: str, template: Template) -> list[InputRequest]:
    """Every request in the file, all for one route. Raises InputError at the first bad line."""
    try:
        text = read_text(Path("/dev/stdin" if name == "-" else name), _MAX_FILE_BYTES)
    except ValueError as error:
        raise InputError(f"{name} {error}") from None
    # Not splitlines(), which also breaks at characters that a JSON string may hold.
    numbered = enumerate((line.strip(_DEBRIS).strip() for line in text.split("\n")), 1)
    lines = [(number, line) for number, line in numbered if line]
    if not lines:
        raise InputError(f"{name} has no requests")
    is_json = name.lower().endswith(_JSON_SUFFIXES) or any(_is_request(line) for _, line in lines)
    if is_json and (template.system or template.max_tokens):
        raise InputError(f"--system and --max-tokens are for plain text, but {name} is JSON Lines")
    samples: list[InputRequest] = []
    for number, line in lines:
        try:
            if "\0" in line:
                raise InputError("is not text in a known encoding: save the file as UTF-8")
            sample = InputRequest(number, *(_from_json if is_json else _from_text)(line, template))
            if samples and sample.path != samples[0].path:
                raise InputError(
                    f"is for {sample.path}, but line {samples[0].line} is for {samples[0].path}: "
                    "compare one route at a time"
                )
        except InputError as error:
            raise InputError(f"{name}, line {number} {error}") from None
        samples.append(sample)
    return samples


def _is_request(line: str) -> bool:
    record = parse_body(line.encode()) if line.startswith("{") else None
    return record is not None and not record.keys().isdisjoint((*paths.BY_ITEMS_FIELD, "custom_id"))


def _from_json(line: str, template: Template) -> tuple[str, Json]:
    record = parse_body(line.encode())
    if record is None:
        raise InputError(f"{_json_fault(line)}: each line must be one JSON object")
    body, path = record, template.path
    if "body" in record:
        body, path = record["body"], path or record.get("url")
    elif "params" in record:
        body, path = record["params"], path or paths.MESSAGES
    if type(body) is not dict or not (field := next(filter(body.get, paths.BY_ITEMS_FIELD), None)):
        raise InputError(f"is not a request: it needs one of {', '.join(paths.BY_ITEMS_FIELD)}")
    if field == "messages" and type(body[field]) is not list:
        raise InputError("has messages that are not a list")
    if path is None:
        path = template.chat_path if field == "messages" else paths.BY_ITEMS_FIELD[field]
    if not is_path(path):
        raise InputError(f"has a url that is not a path such as {paths.CHAT}")
    # Whole replies are compared, and streaming does not change them.
    body = {name: value for name, value in body.items() if name not in ("stream", "stream_options")}
    return path, body | ({"model": template.model} if template.model else {})


def is_path(value: object) -> bool:
    return type(value) is str and value[:1] == "/" and all("!" <= char <= "~" for char in value)


def _json_fault(line: str) -> str:
    try:
        json.loads(line)
    except json.JSONDecodeError as error:
        return f"is not valid JSON at column {error.colno}"
    except (ValueError, RecursionError):
        pass
    return "is not a standard JSON object"


def _from_text(line: str, template: Template) -> tuple[str, Json]:
    if not template.model:
        raise InputError("is not a JSON request: for lines of plain text, give --model")
    path = template.path or template.chat_path
    api = find_route("POST", route_of(path)).api
    if template.system and not api.composite:
        raise InputError(f"is for {route_of(path)}, which takes no --system")
    limit = {"max_tokens": template.max_tokens} if template.max_tokens else {}
    return path, {"model": template.model} | api.example(line, template.system) | limit
