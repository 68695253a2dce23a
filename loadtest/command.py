"""What every command here shares: how it starts, how it ends, and how it states a result."""

import argparse
import asyncio
import gc
import resource
import signal
import sys
from collections.abc import Awaitable, Callable, Iterable
from io import TextIOWrapper
from typing import NamedTuple, NoReturn, TypeVar, cast

import uvloop

from loadtest.load import RunError

OPEN_FILES = 16384

N = TypeVar("N", int, float)


class Figure(NamedTuple):
    name: str
    value: str
    target: str = ""
    met: bool | None = None  # None: it is for information.

    @property
    def verdict(self) -> str:
        return {True: "met", False: "MISSED", None: ""}[self.met]


def show(figures: Iterable[Figure]) -> bool:
    """Print the figures, and tell whether no target was missed."""
    none_missed = True
    for figure in figures:
        target = f"  [target: {figure.target}]" if figure.target else ""
        print(f"  {figure.verdict:6}  {figure.name}: {figure.value}{target}")
        none_missed &= figure.met is not False
    return none_missed


def bounded(kind: Callable[[str], N], low: N, high: N) -> Callable[[str], N]:
    """An argparse type for a number in a range."""

    def number(text: str) -> N:
        if not low <= kind(text) <= high:
            raise argparse.ArgumentTypeError(f"must be from {low} to {high}")
        return kind(text)

    return number


def run(prepare: Callable[[], Awaitable[bool]], stopped_status: int = 130) -> NoReturn:
    """Exit with 0 if the run says yes, 1 if it says no, and 2 if it could not finish.

    `prepare` is called before the event loop starts, so it may block, on a download say.
    """
    _allow_open_files()
    cast(TextIOWrapper, sys.stdout).reconfigure(line_buffering=True)
    # A pause to collect garbage in this process would be counted as the gateway's latency.
    gc.freeze()
    gc.set_threshold(100_000, 50, 100)
    try:
        sys.exit(0 if uvloop.run(_until_signalled(prepare())) else 1)
    except RunError as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(2)
    except (asyncio.CancelledError, KeyboardInterrupt):
        print("\nStopped.", file=sys.stderr)
        sys.exit(stopped_status)


async def _until_signalled(main: Awaitable[bool]) -> bool:
    # Cancelling unwinds the rig, so no server outlives the run.
    task = asyncio.ensure_future(main)
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        asyncio.get_running_loop().add_signal_handler(number, task.cancel)
    return await task


def _allow_open_files() -> None:
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    allowed = OPEN_FILES if hard == resource.RLIM_INFINITY else min(OPEN_FILES, hard)
    if soft != resource.RLIM_INFINITY and soft < allowed:
        resource.setrlimit(resource.RLIMIT_NOFILE, (allowed, hard))
