"""Following the addresses of a host name, as those of a headless Service come and go."""

import asyncio
import socket
from collections.abc import Callable

import structlog

from gateway.config.endpoints import MAX_ENDPOINTS

log = structlog.get_logger()

LOOKUP_INTERVAL_S = 5.0


async def addresses_of(host: str) -> list[str]:
    """Sorted, so that every replica numbers them alike. Empty if the lookup fails."""
    try:
        found = await asyncio.to_thread(socket.getaddrinfo, host, None, type=socket.SOCK_STREAM)
    except OSError:
        return []
    return sorted({str(address[0]) for *_, address in found})[:MAX_ENDPOINTS]


class Discovery:
    """Looks one name up until it is stopped. A failed lookup keeps the last good addresses."""

    def __init__(self, host: str, on_change: Callable[[], None]) -> None:
        self.addresses: list[str] = []
        self.has_tried = asyncio.Event()
        self._host, self._on_change = host, on_change
        self.task = asyncio.create_task(self._follow())

    async def _follow(self) -> None:
        was_failing = False
        while True:
            # No timeout: a lookup cannot be cancelled, so abandoned ones would use up the threads.
            found = await addresses_of(self._host)
            if not (found or was_failing):
                log.warning("lookup_failed", host=self._host, kept=len(self.addresses))
            was_failing = not found
            if found and found != self.addresses:
                self.addresses = found
                log.info("endpoints_found", host=self._host, endpoints=len(found))
                self._on_change()
            self.has_tried.set()
            await asyncio.sleep(LOOKUP_INTERVAL_S)
