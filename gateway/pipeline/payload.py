"""A request as it travels, sealed, to whichever replica leads its batch."""

_TRACEPARENT_LENGTH = 55


def with_trace(traceparent: str, body: bytes) -> bytes:
    return traceparent.encode() + body if traceparent else body


def without_trace(payload: bytes) -> tuple[str, bytes]:
    # The body is a JSON object, so it cannot begin as a traceparent does.
    if not payload.startswith(b"00-"):
        return "", payload
    return payload[:_TRACEPARENT_LENGTH].decode("latin-1"), payload[_TRACEPARENT_LENGTH:]
