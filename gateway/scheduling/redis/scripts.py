"""The Lua scripts, the keys that they use, and what Python's constants fill in."""

import hashlib
import os
import re
from collections.abc import Iterable
from importlib import resources
from typing import Any, NamedTuple

from gateway.scheduling import constants, model
from gateway.scheduling.redis import messages
from gateway.scheduling.redis.link import Command

# Raise it with any change to the keys, records or messages. Replicas of different formats then
# share a Redis without seeing each other.
FORMAT = 2

# lua/store.lua takes them in this order, and says what each holds.
_KEY_NAMES = (
    *("records", "entries", "payloads", "queue", "heads", "ready0", "ready1", "ready2"),
    *("timers", "idle_checks", "leases", "replicas"),
)
# The named tuples that cross as arrays. Lua says `rules[RULES.max_items]`, and the position
# is filled in at load: a misspelt field fails at once, and no step has to build these tables.
_ARRAYS = {
    "LIMITS": model.Limits._fields,
    "FLOW": model.Flow._fields,
    "RULES": model.Rules._fields,
    "TUNING": model.Tuning._fields,
    "FEEDBACK": model.Feedback._fields,
    "PACE": model.Pace._fields,
    "DEBIT": model.Debit._fields,
    "QUOTA_WAIT": model.QuotaWait._fields,
    "SUBMITTED": messages.Submitted._fields,
    "FACTS": messages.Facts._fields,
}
# These are filled in too. As locals they would cost every step, and Lua allows only 200.
_NUMBERS = {name: value for name, value in vars(constants).items() if name.isupper()} | {
    f"{prefix}_{member.name}": member.value
    for prefix, enum in (("FLUSH", model.FlushPolicy), ("PROBE", model.Probe))
    for member in enum
}
# One chunk of Lua, so each file sees the local names of those before it.
STEP_FILES = (
    *("store", "layout", "gcra", "rules", "flush_rule", "flows", "caps", "lanes", "heads", "fill"),
    *("lease", "flush", "submit", "withdraw", "release", "heartbeat", "pick", "step"),
)


class Script(NamedTuple):
    text: str
    sha: str


def _position(field: re.Match[str]) -> str:
    array, name = field.groups()
    return str(_ARRAYS[array].index(name) + 1)


def _source(files: Iterable[str]) -> str:
    folder = resources.files(__package__) / "lua"
    text = "\n".join((folder / f"{name}.lua").read_text("utf-8") for name in files)
    text = re.sub(rf"\b({'|'.join(_ARRAYS)})\.(\w+)", _position, text)
    return re.sub(rf"\b({'|'.join(_NUMBERS)})\b", lambda name: f"({_NUMBERS[name[0]]})", text)


def _script(source: str) -> Script:
    """With the #!lua line, a Redis that is full or read-only refuses it before it writes."""
    text = f"#!lua\n{source}"
    return Script(text, hashlib.sha1(text.encode(), usedforsecurity=False).hexdigest())


# Priorities are the digits that start flow ids.
_DIGITS = ", ".join(f'"{priority:d}"' for priority in model.Priority)
_BUILD = f"""local function build()
local PRIORITIES, HIGH = {{ {_DIGITS} }}, "{model.Priority.HIGH:d}"
{_source(STEP_FILES)}
end"""

CACHE_PUT = _script(_source(["cache_put"]))
STEP = _script(f"{_BUILD}\nreturn build()(KEYS, ARGV)")
# The same as a Redis function, which keeps its closures between calls. It builds them on its first
# call, because Lua's libraries are not available while it loads. With no arguments it only
# answers 1, which shows that it may be called.
STEP_FUNCTION = f"batchgate_{STEP.sha}"
STEP_LIBRARY = f"""#!lua name={STEP_FUNCTION}
{_BUILD}
local step
redis.register_function("{STEP_FUNCTION}", function(keys, arguments)
  if #arguments == 0 then return 1 end
  step = step or build()
  return step(keys, arguments)
end)"""


def key_prefix(upstream_name: str, url: str) -> str:
    """The hash tag is a digest, so that no user's text can alter it."""
    tag = hashlib.sha256(f"{upstream_name} {url.rstrip('/')}".encode()).hexdigest()[:16]
    return f"batchgate:{FORMAT}:{{{tag}}}:"


class Stepper:
    """Builds one replica's calls of the step script."""

    def __init__(self, prefix: str, replica: str, *, as_function: bool = True) -> None:
        keys = [prefix + name for name in _KEY_NAMES]
        call = ("FCALL", STEP_FUNCTION) if as_function else ("EVALSHA", STEP.sha)
        self._start: Command = (*call, len(keys), *keys)
        self._replica = replica

    def command(
        self,
        limits: model.Limits,
        operations: list[Any],
        payloads: bytes,
        now_ms: int | None = None,
    ) -> Command:
        """Only tests pass `now_ms`. Replicas' clocks differ, so they use the server's."""
        arguments = (self._replica, os.urandom(6).hex(), limits, operations, now_ms)
        return (*self._start, messages.encode(arguments), payloads)
