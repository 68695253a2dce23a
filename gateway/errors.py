"""The gateway's own errors. Each API writes them in its own shape."""

from collections.abc import Sequence
from enum import Enum


class Code(Enum):
    """The value is the status, and the error type as Anthropic names it."""

    invalid_header = (400, "invalid_request_error", "")
    invalid_body = (400, "invalid_request_error", "The request body could not be read.")
    invalid_api_key = (401, "authentication_error", "This gateway needs a valid tenant key.")
    not_allowed = (403, "permission_error", "")
    not_found = (404, "not_found_error", "")
    body_too_large = (413, "request_too_large", "")
    queue_full = (429, "rate_limit_error", "Too many requests are waiting in the gateway.")
    store_full = (429, "rate_limit_error", "The job store has no room for new work.")
    internal_error = (500, "api_error", "The gateway failed while handling this request.")
    upstream_error = (502, "api_error", "The upstream failed a call that this request shared.")
    upstream_unreachable = (
        502,
        "api_error",
        "The upstream's reply did not come, or broke off. The request may have been processed.",
    )
    queue_timeout = (
        503,
        "overloaded_error",
        "The upstream had no capacity before the queue timeout.",
    )
    store_unavailable = (503, "overloaded_error", "The job store cannot be reached.")
    draining = (503, "overloaded_error", "This replica is shutting down. Send the request again.")
    upstream_timeout = (
        504,
        "timeout_error",
        "The upstream was silent for too long. The request may have been processed.",
    )

    def __init__(self, status: int, kind: str, message: str) -> None:
        self.status, self.kind, self.message = status, kind, message


_PASSING = (Code.queue_full, Code.queue_timeout, Code.store_unavailable, Code.draining)


class GatewayError(Exception):
    # How long its request had waited in the queue.
    queue_ms: float = 0

    def __init__(
        self,
        code: Code,
        message: str = "",
        *,
        status: int = 0,
        retry_headers: Sequence[tuple[str, str]] = (),
    ) -> None:
        """`retry_headers` say whether and when to try again."""
        super().__init__(message or code.message)
        self.code, self.retry_headers = code, retry_headers
        self.status = status or code.status

    @property
    def headers(self) -> list[tuple[str, str]]:
        headers = [("Content-Type", "application/json")]
        if self.retry_headers:
            return [*headers, *self.retry_headers]
        if self.code in _PASSING:
            return [*headers, ("Retry-After", "1")]
        if self.status < 500 and self.status != 429:
            return [*headers, ("X-Should-Retry", "false")]
        return headers


class NeverSent(GatewayError):
    """No connection was made, so sending the request again cannot repeat any of its effects."""

    def __init__(self) -> None:
        message = "The upstream could not be reached. The request was never sent."
        super().__init__(Code.upstream_unreachable, message)
