"""The gateway's own errors, and the shapes in which each API's clients expect them."""

from collections.abc import Sequence
from enum import Enum

import orjson


class Code(Enum):
    """The value is the status, and the error type as Anthropic names it."""

    invalid_header = (400, "invalid_request_error", "")
    invalid_body = (400, "invalid_request_error", "The request body could not be read.")
    invalid_api_key = (401, "authentication_error", "This gateway needs a valid tenant key.")
    not_allowed = (403, "permission_error", "")
    body_too_large = (413, "request_too_large", "")
    queue_full = (429, "rate_limit_error", "Too many requests are waiting in the gateway.")
    internal_error = (500, "api_error", "The gateway failed while handling this request.")
    upstream_error = (502, "api_error", "The upstream failed a call that this request shared.")
    upstream_unreachable = (
        502,
        "api_error",
        "The upstream could not be reached, or its reply broke off.",
    )
    queue_timeout = (
        503,
        "overloaded_error",
        "The upstream had no capacity before the queue timeout.",
    )
    upstream_timeout = (504, "timeout_error", "The upstream was silent for too long.")

    def __init__(self, status: int, kind: str, message: str) -> None:
        self.status, self.kind, self.message = status, kind, message


class GatewayError(Exception):
    def __init__(
        self,
        code: Code,
        message: str = "",
        *,
        status: int = 0,
        advice: Sequence[tuple[str, str]] = (),
    ) -> None:
        """`advice` is the upstream's headers about trying again."""
        super().__init__(message or code.message)
        self.code, self.advice = code, advice
        self.status = status or code.status

    @property
    def headers(self) -> list[tuple[str, str]]:
        headers = [("Content-Type", "application/json"), *self.advice]
        if self.code in (Code.queue_full, Code.queue_timeout):
            headers.append(("Retry-After", "1"))
        elif self.status < 500 and self.status != 429 and not self.advice:
            headers.append(("X-Should-Retry", "false"))
        return headers

    def body(self, path: str) -> bytes:
        """The error as the API behind this path would write it."""
        code, message = self.code, f"batchgate: {self}"
        if is_anthropic(path):
            error = {"type": code.kind, "message": message, "code": code.name}
            return orjson.dumps({"type": "error", "error": error})
        if path.endswith(("/v1/embed", "/v2/embed")):
            return orjson.dumps({"message": message, "code": code.name})
        if path.endswith(("/embed", "/api/embeddings", "/api/chat", "/api/generate")):
            return orjson.dumps({"error": message, "error_type": code.name})
        return orjson.dumps(
            {"error": {"message": message, "type": code.kind, "param": None, "code": code.name}}
        )


def is_anthropic(path: str) -> bool:
    return "/v1/messages" in path or path.startswith("/messages")
