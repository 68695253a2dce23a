"""Waiting for a state rather than for a time."""

import asyncio
import inspect
import time


async def until(condition, timeout_s=15):
    """Returns the condition's first true value. It may be a coroutine function."""
    deadline = time.monotonic() + timeout_s
    while True:
        value = condition()
        if inspect.isawaitable(value):
            value = await value
        if value:
            return value
        assert time.monotonic() < deadline, "the awaited state never came"
        await asyncio.sleep(0.005)


def spawn(*calls):
    return [asyncio.ensure_future(call) for call in calls]
