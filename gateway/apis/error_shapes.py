"""The shapes in which each API's clients expect an error."""

from collections.abc import Callable

from gateway.batching.base import Json
from gateway.errors import Code

ErrorShape = Callable[[Code, str], Json]


def openai_error(code: Code, message: str) -> Json:
    return {"error": {"message": message, "type": code.kind, "param": None, "code": code.name}}


def anthropic_error(code: Code, message: str) -> Json:
    return {"type": "error", "error": {"type": code.kind, "message": message, "code": code.name}}


def cohere_error(code: Code, message: str) -> Json:
    return {"message": message, "code": code.name}


def flat_error(code: Code, message: str) -> Json:
    """TEI's shape, which Ollama's clients also read."""
    return {"error": message, "error_type": code.name}
