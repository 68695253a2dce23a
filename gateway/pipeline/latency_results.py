"""Judging whether a request met its latency target."""

import asyncio
from collections.abc import Awaitable, Callable

from gateway.clock import now_ms
from gateway.errors import GatewayError
from gateway.pipeline.response import Response, Stream


async def judged(
    answer: Awaitable[Response], target_ms: float, report: Callable[[bool], None]
) -> Response:
    """Reports once whether it was served in time, unless its caller leaves before that is known."""
    due_ms = now_ms() + target_ms

    def judge(is_served: bool | None) -> None:
        if (is_late := now_ms() > due_ms) or is_served is not None:
            report(bool(is_served) and not is_late)

    try:
        response = await answer
    except asyncio.CancelledError:
        judge(None)
        raise
    if response.status >= 500 or response.status == 429:
        judge(False)
    elif response.stream:
        response.stream = _FirstByte(response.stream, judge)
    else:
        judge(True)
    return response


class _FirstByte:
    """A stream that tells whether its first read succeeded, or None if it is closed before."""

    def __init__(self, stream: Stream, tell: Callable[[bool | None], None]) -> None:
        self._stream, self._tell, self._has_told = stream, tell, False

    async def read(self) -> bytes:
        try:
            chunk = await self._stream.read()
        except GatewayError:
            self._tell_once(False)
            raise
        self._tell_once(True)
        return chunk

    def close(self) -> None:
        self._tell_once(None)
        self._stream.close()

    def _tell_once(self, is_served: bool | None) -> None:
        if not self._has_told:
            self._has_told = True
            self._tell(is_served)
