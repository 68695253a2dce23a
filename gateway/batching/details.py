"""Exactly why a request cannot merge: the value of X-Batchgate-Detail."""

import re
from enum import StrEnum, auto
from typing import NamedTuple

_MAX_NAME_CHARS = 64
_NOT_PRINTABLE = re.compile(r"[^!-~]")


class Obstacle(StrEnum):
    """The kind of thing that a detail names."""

    # A body field, by its presence or its value. A nested one is dotted: `output_config.format`.
    FIELD = auto()
    # The field that should hold the items, and holds something that cannot join a batch.
    ITEMS = auto()
    # A keyword in the caller's JSON schema.
    SCHEMA = auto()
    HEADER = auto()
    # The route's ending as the registry has it, never the caller's own path.
    ROUTE = auto()
    # A setting of the gateway's, without its prefix.
    SETTING = auto()
    # The body as a whole.
    BODY = auto()


class Detail(NamedTuple):
    obstacle: Obstacle
    name: str

    def __str__(self) -> str:
        return f"{self.obstacle}: {self.name}"


COMPOSITE_OFF = Detail(Obstacle.SETTING, "COMPOSITE")
NOT_JSON = Detail(Obstacle.BODY, "not a JSON object")
TOO_LARGE = Detail(Obstacle.BODY, "too large")
UNREADABLE = Detail(Obstacle.BODY, "unreadable")


class Unbatchable(Exception):
    """The request must go alone. `name` may be a caller's key, but never a value."""

    def __init__(self, obstacle: Obstacle, name: str) -> None:
        if obstacle is not Obstacle.BODY:
            name = _NOT_PRINTABLE.sub("?", name[:_MAX_NAME_CHARS]) or '""'
        self.detail = Detail(obstacle, name)
