"""A text stream whose writes never wait: what cannot be written is dropped and counted."""

import io
import os
import select
import threading
from collections import deque
from collections.abc import Callable

_MAX_WAITING_BYTES = 2**20
_LAST_WRITE_S = 1
_RETRY_S = 1


class LogWriter(io.TextIOBase):
    """A thread does the writing, since making the descriptor non-blocking would affect every
    process that shares it, and does nothing for a file."""

    def __init__(self, descriptor: int, notice: Callable[[int], str]) -> None:
        """`notice` makes the line that says how many were dropped."""
        self._descriptor, self._notice = descriptor, notice
        self._waiting: deque[bytes] = deque()
        self._waiting_bytes = self._reported = self.dropped = 0
        self._is_finishing = False
        self._changed = threading.Condition()
        self._thread = threading.Thread(target=self._run, name="log-writer", daemon=True)
        self._thread.start()

    def write(self, text: str) -> int:
        data = text.encode(errors="backslashreplace")
        with self._changed:
            if self._waiting_bytes + len(data) > _MAX_WAITING_BYTES:
                self.dropped += data.count(b"\n")
            else:
                self._waiting.append(data)
                self._waiting_bytes += len(data)
            self._changed.notify()
        return len(text)

    def fileno(self) -> int:
        return self._descriptor

    def finish(self) -> None:
        """Gives what is waiting a moment to be written."""
        with self._changed:
            self._is_finishing = True
            self._changed.notify()
        self._thread.join(_LAST_WRITE_S)

    def _run(self) -> None:
        is_last = False
        while not is_last:
            with self._changed:
                if not (self._waiting or self._is_finishing):
                    self._changed.wait(_RETRY_S if self.dropped > self._reported else None)
                # All at once: a busy event loop lets this thread run only every few milliseconds.
                data, is_last = b"".join(self._waiting), self._is_finishing
                self._waiting.clear()
            unwritten = self._send(data)
            with self._changed:
                self._waiting_bytes -= len(data)
                self.dropped += unwritten.count(b"\n")
                count = self.dropped - self._reported
            if count and not unwritten and not self._send(f"{self._notice(count)}\n".encode()):
                self._reported += count

    def _send(self, data: bytes) -> bytes:
        """Returns what could not be written."""
        while data:
            try:
                data = data[os.write(self._descriptor, data) :]
            except BlockingIOError:
                select.select((), (self._descriptor,), ())
            except OSError:
                break
        return data
