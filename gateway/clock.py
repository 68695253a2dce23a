"""The monotonic clock. Policy code never reads it, and takes the time as an argument."""

import time


def now_ms() -> float:
    return time.monotonic() * 1000
