"""When a provider batch is polled, retried, cut or given up. No I/O, no clock."""

from gateway.jobs.store.provider_batches import Retry

_MIN_POLL_S, _MAX_POLL_S = 1, 60
_FIRST_RETRY_S, _MAX_RETRY_S = 2, 300
# A batch must be missing this often before that is believed, since a provider's lists can lag.
LOOKS = 3
# The same for a batch that is known to have been created: about two minutes.
LOST_POLLS = 7
# About an hour of steps without progress.
MAX_STALLS = 60
# Few enough that the estimate is seldom too low.
_BYTES_PER_TOKEN = 3
_MAX_PARTS = 1024
# If every line is to blame, this makes 64 batches.
_MAX_BISECTIONS = 6
# About a minute, since a key may be in the middle of its rotation, or be one bad key of a pool.
_KEY_STATUSES, _MAX_KEY_FAILURES = (401, 402, 403), 5
_HALVED_AT = (2, 4, 6, 8, 10)


def poll_s(age_s: float) -> float:
    """An answer is never later than a fifth of its wait for want of a poll."""
    return min(max(age_s / 5, _MIN_POLL_S), _MAX_POLL_S)


def stall_s(stalls: int) -> float:
    return min(2.0 ** min(stalls - 1, 16), _MAX_POLL_S)


def may_bisect(bisections: int) -> bool:
    return bisections < _MAX_BISECTIONS


def may_try_key_again(status: int, failures: int) -> bool:
    return status in _KEY_STATUSES and failures < _MAX_KEY_FAILURES


def retry(failures: int) -> Retry:
    return Retry(min(_FIRST_RETRY_S * 2.0 ** min(failures, 16), _MAX_RETRY_S))


def retry_after_full_queue(failures: int, size_bytes: int, token_limit: int | None) -> Retry:
    """A batch that is larger than the whole queue would never fit, however long it waited."""
    parts = -(-size_bytes // (_BYTES_PER_TOKEN * token_limit)) if token_limit else 1
    # The limit may be unknown, or the estimate wrong.
    parts = max(parts, 2 if failures in _HALVED_AT else 1)
    return retry(failures)._replace(parts=min(parts, _MAX_PARTS))
