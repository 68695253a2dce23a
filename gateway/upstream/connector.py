"""aiohttp's connector, with a protocol that does less for each event of a stream."""

from functools import partial
from typing import Any

import aiohttp
from aiohttp.client_proto import ResponseHandler

# The loop's timers count whole milliseconds.
_TIMER_S = 0.001


class _Protocol(ResponseHandler):
    _heard_s = 0.0

    def resume_reading(self, *args: Any, **kwargs: Any) -> None:
        """aiohttp 3.14 calls this for every chunk that is read, and runs its parser each time."""
        if self._reading_paused:
            super().resume_reading(*args, **kwargs)

    def _reschedule_timeout(self) -> None:
        """The timer is not replaced at every read. It is extended if it turns out to be early."""
        self._heard_s = self._loop.time()
        if self._read_timeout_handle is None or not self._read_timeout:
            super()._reschedule_timeout()

    def _on_read_timeout(self) -> None:
        left_s = self._heard_s + (self._read_timeout or 0) - self._loop.time()
        if left_s > _TIMER_S:
            self._read_timeout_handle = self._loop.call_later(left_s, self._on_read_timeout)
        else:
            super()._on_read_timeout()


class Connector(aiohttp.TCPConnector):
    def __init__(self, **options: Any) -> None:
        super().__init__(**options)
        protocol: type[ResponseHandler] = _Protocol
        self._factory = partial(protocol, loop=self._loop)
