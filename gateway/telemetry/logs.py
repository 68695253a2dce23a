"""One log on stderr, for our events and for those of libraries."""

import atexit
import contextlib
import logging
import math
import sys
import time
import traceback
from collections.abc import Iterator
from pathlib import Path
from typing import Any, TextIO, cast

import orjson
import structlog
from structlog.typing import EventDict

from gateway.telemetry.log_writer import LogWriter

_QUIET_S = 60
_MAX_PLACES = 1000
# Its complaint about a malformed OTEL_EXPORTER_OTLP_HEADERS quotes the header, key and all.
_QUOTES_SECRETS = "opentelemetry.util.re"


class Throttle(logging.Filter):
    """Lets each place in a library speak once a minute. A dead collector would fill the log."""

    def __init__(self) -> None:
        super().__init__()
        # By place: when it was last let through, and how often it has been held back since.
        self._places: dict[tuple[str, int, str], tuple[float, int]] = {}

    def admit(self, place: tuple[str, int, str], now_s: float) -> int | None:
        """How many were held back before this one, or None if it is held back too."""
        last_s, held = self._places.get(place, (-math.inf, 0))
        if now_s < last_s + _QUIET_S:
            self._places[place] = last_s, held + 1
            return None
        if len(self._places) >= _MAX_PLACES:
            self._places.clear()
        self._places[place] = now_s, 0
        return held

    def filter(self, record: logging.LogRecord) -> bool:
        # One line of asyncio reports every stray exception, and one of `warnings` every warning.
        what = str(record.exc_info[0]) if record.exc_info else ""
        what = record.getMessage()[:200] if record.name == "py.warnings" else what
        held = self.admit((record.pathname, record.lineno, what), time.monotonic())
        if held:
            record.repeats = held
        if record.name == _QUOTES_SECRETS:
            record.msg, record.args = "an OTEL_*_HEADERS variable is malformed", ()
        return held is not None


def _describe_exception(_logger: Any, _level: str, event: EventDict) -> EventDict:
    """An exception's type and place. Its message may quote a prompt or a key, so it is left out."""
    info = event.pop("exc_info", None)
    error = sys.exception() if info is True else info[1] if isinstance(info, tuple) else info
    if isinstance(error, BaseException):
        frames = traceback.extract_tb(error.__traceback__)[-8:]
        event["exception"] = type(error).__name__
        event["where"] = [f"{Path(f.filename).name}:{f.lineno} {f.name}" for f in frames]
    return event


def _first_line_only(_logger: Any, _level: str, event: EventDict) -> EventDict:
    """After its first line, a library's message goes on to print objects, with what they hold."""
    event["event"] = str(event["event"]).partition("\n")[0][:300]
    return event


def _to_json(event: Any, **_: Any) -> str:
    try:
        return orjson.dumps(event, default=str).decode()
    except orjson.JSONEncodeError:
        # A header value that was not UTF-8.
        return orjson.dumps({name: ascii(value) for name, value in event.items()}).decode()


@contextlib.contextmanager
def silenced_logs() -> Iterator[None]:
    before = structlog.get_config()
    structlog.configure(logger_factory=structlog.ReturnLoggerFactory())
    try:
        yield
    finally:
        structlog.configure(**before)


def dropped_lines() -> int:
    return sys.stderr.dropped if isinstance(sys.stderr, LogWriter) else 0


def configure_logs(level: str, style: str) -> None:
    """Also replaces `sys.stderr`, so that nothing that prints there can block."""
    console = style == "console" or (style == "auto" and sys.stderr.isatty())
    processors: list[Any] = [
        structlog.processors.add_log_level,
        structlog.processors.TimeStamper("%H:%M:%S" if console else "iso", utc=not console),
        _describe_exception,
    ]
    renderer: Any = structlog.processors.JSONRenderer(_to_json)
    if console:
        renderer = structlog.dev.ConsoleRenderer(colors=sys.stderr.isatty(), sort_keys=False)
    # This returns its line, whatever the level: it must not queue behind those that it counts.
    report = structlog.wrap_logger(
        structlog.ReturnLogger(), [*processors, renderer], structlog.BoundLogger
    ).warning
    writer = LogWriter(sys.stderr.fileno(), lambda count: report("logs_dropped", lines=count))
    atexit.register(writer.finish)
    sys.stderr = cast(TextIO, writer)
    threshold = logging.getLevelNamesMapping()[level.upper()]
    structlog.configure(
        processors=[*processors, renderer],
        wrapper_class=structlog.make_filtering_bound_logger(threshold),
        logger_factory=structlog.WriteLoggerFactory(sys.stderr),
        cache_logger_on_first_use=True,
    )
    handler = logging.StreamHandler(sys.stderr)
    handler.addFilter(Throttle())
    repeats = structlog.stdlib.ExtraAdder(["repeats"])
    chain: list[Any] = [structlog.stdlib.add_logger_name, _first_line_only, repeats, *processors]
    handler.setFormatter(structlog.stdlib.ProcessorFormatter(renderer, foreign_pre_chain=chain))
    # Libraries' debug lines print requests.
    logging.basicConfig(handlers=[handler], level=max(threshold, logging.WARNING), force=True)
    logging.captureWarnings(True)
