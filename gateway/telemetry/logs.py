"""One log on stderr, for our events and for those of libraries."""

import logging
import sys
import traceback
from pathlib import Path
from typing import Any

import orjson
import structlog
from structlog.typing import EventDict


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


def configure_logs(level: str, style: str) -> None:
    console = style == "console" or (style == "auto" and sys.stderr.isatty())
    processors: list[Any] = [
        structlog.processors.add_log_level,
        structlog.processors.TimeStamper("%H:%M:%S" if console else "iso", utc=not console),
        _describe_exception,
    ]
    renderer: Any = structlog.processors.JSONRenderer(_to_json)
    if console:
        renderer = structlog.dev.ConsoleRenderer(colors=sys.stderr.isatty(), sort_keys=False)
    threshold = logging.getLevelNamesMapping()[level.upper()]
    structlog.configure(
        processors=[*processors, renderer],
        wrapper_class=structlog.make_filtering_bound_logger(threshold),
        logger_factory=structlog.WriteLoggerFactory(sys.stderr),
        cache_logger_on_first_use=True,
    )
    handler = logging.StreamHandler(sys.stderr)
    chain = [structlog.stdlib.add_logger_name, _first_line_only, *processors]
    handler.setFormatter(structlog.stdlib.ProcessorFormatter(renderer, foreign_pre_chain=chain))
    # Libraries' debug lines print requests.
    logging.basicConfig(handlers=[handler], level=max(threshold, logging.WARNING), force=True)
    logging.captureWarnings(True)
