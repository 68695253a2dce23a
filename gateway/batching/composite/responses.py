"""Composite calls through OpenAI's /responses, for requests that store nothing."""

from typing import Any, ClassVar

from gateway.batching.base import BatchInput, Json, SplitError
from gateway.batching.composite import formats
from gateway.batching.composite.batcher import CompositeBatcher
from gateway.batching.composite.call import as_object, own_head, own_id
from gateway.batching.composite.formats import AnswerFormat, known_object
from gateway.batching.details import Obstacle, Unbatchable
from gateway.config.profiles import Profile

# A Response repeats its request's settings. IGNORE_FIELDS may have kept these out of the call.
_CALLERS_OWN = ("metadata", "user", "safety_identifier", "prompt_cache_key")
_KEPT = (
    *("object", "created_at", "completed_at", "model", "service_tier", "instructions"),
    *("temperature", "top_p", "top_logprobs", "reasoning", "truncation", "background", "store"),
    *("tools", "tool_choice", "parallel_tool_calls", "max_tool_calls", "previous_response_id"),
    *("prompt_cache_retention", *_CALLERS_OWN),
)
_PLAIN_TEXT = {"type": "text"}
_JSON_MODE = {"type": "json_object"}


class Responses(CompositeBatcher):
    name = "responses"
    turns_field = "input"
    text_part = "input_text"
    # The type is optional, but llama.cpp refuses an assistant's message without it.
    assistant_turn: ClassVar[Json] = {"type": "message", "role": "assistant"}
    limit_fields = ("max_output_tokens",)
    streams = False
    harmless = frozenset(
        {"model", "input", "instructions", "text", "reasoning", "parallel_tool_calls"}
        | {"temperature", "top_p", "top_k", "chat_template_kwargs"}
        | {"user", "safety_identifier", "metadata", "service_tier", "provider"}
        | {"prompt_cache_key", "prompt_cache_options", "prompt_cache_retention", "cache_salt"}
    )
    neutral: ClassVar[Json] = {
        "store": False,
        "background": False,
        "tools": [],
        "tool_choice": "auto",
        "include": [],
        "top_logprobs": 0,
        # Truncation would drop the start of a composite prompt that each caller's own fits.
        "truncation": "disabled",
    }

    def without_ignored(self, body: Json, ignored: frozenset[str]) -> Json:
        """Ignoring `store` waives only its default: a caller who asks for storage gets it."""
        rest = super().without_ignored(body, ignored - {"store"})
        if "store" in ignored and rest.get("store") is None:
            rest["store"] = False
        return rest

    def to_input(self, body: Json, profile: Profile) -> BatchInput:
        turns = body.get("input")
        if type(turns) is str:
            turns = [{"role": "user", "content": turns}]
        elif type(turns) is list:
            turns = list(map(_message, turns))
        batch_input = super().to_input(body | {"input": turns}, profile)
        # The API stores a Response unless it is told not to. This check is the last, so that
        # ignoring `store` is suggested only where it would be enough.
        if body.get("store") is not False:
            raise Unbatchable(Obstacle.FIELD, "store")
        return batch_input

    def answer_format(self, body: Json) -> AnswerFormat:
        wanted = known_object(body.get("text") or {}, "text", {"format", "verbosity"}).get("format")
        if wanted in (None, _PLAIN_TEXT):
            return formats.TEXT
        if wanted == _JSON_MODE:
            return formats.ANY_OBJECT
        if type(wanted) is not dict or wanted.get("type") != "json_schema":
            raise Unbatchable(Obstacle.FIELD, "text.format")
        return formats.structured(
            wanted.get("schema"),
            "text.format.schema",
            strict=wanted.get("strict") is True,
            description=wanted.get("description"),
        )

    def reasons(self, body: Json) -> bool:
        # Nothing in a request shows that its model does not reason.
        reasoning = body.get("reasoning")
        return type(reasoning) is not dict or reasoning.get("effort") != "none"

    def constrain(self, body: Json, schema: Json | None, answer_format: AnswerFormat) -> None:
        text = dict(body.pop("text", None) or {})
        if schema is not None:
            spec = {"name": "answers", "strict": answer_format.strict, "schema": schema}
            text["format"] = {"type": "json_schema", **spec}
        elif text.get("format") != _JSON_MODE:
            text.pop("format", None)
        if text:
            body["text"] = text

    def content(self, reply: Json, tool: str) -> str:
        cause = as_object(reply.get("incomplete_details") or {}).get("reason")
        ending = reply.get("status"), cause
        is_usable = ending in (("completed", None), ("incomplete", "max_output_tokens"))
        if not is_usable or reply.get("error"):
            raise SplitError("the reply failed, was filtered or stopped oddly")
        parts = _objects(_answer_item(reply).get("content"))
        if any(p.get("type") != "output_text" or type(p.get("text")) is not str for p in parts):
            raise SplitError("the reply was refused, or is not text")
        return "".join(part["text"] for part in parts)

    def reply_for(self, reply: Json, answer: str, request: Json, tool: str) -> Json:
        part = {"type": "output_text", "text": answer, "annotations": [], "logprobs": []}
        message = {
            "id": own_id(_answer_item(reply).get("id"), "msg_"),
            "type": "message",
            "role": "assistant",
            "status": "completed",
            "content": [part],
        }
        own = {name: request[name] for name in _CALLERS_OWN if request.get(name) is not None}
        return (
            own_head(reply, _KEPT, "resp_")
            | own
            | {
                "status": "completed",
                "error": None,
                "incomplete_details": None,
                "output": [message],
                # The call had a format and a limit of its own.
                "text": {"format": _PLAIN_TEXT} | (request.get("text") or {}),
                "max_output_tokens": request.get("max_output_tokens"),
            }
        )


def _message(item: Any) -> Json:
    """An input item without its optional type. Any but a message may name something stored."""
    if type(item) is not dict or "role" not in item or item.get("type") not in (None, "message"):
        raise Unbatchable(Obstacle.ITEMS, "input")
    parts = item["content"] if type(item.get("content")) is list else ()
    if any(type(part) is dict and part.get("file_id") for part in parts):
        raise Unbatchable(Obstacle.FIELD, "input.content.file_id")
    if item["role"] != "user":
        return item
    return {name: value for name, value in item.items() if name != "type"}


def _objects(value: Any) -> list[Json]:
    if type(value) is not list:
        raise SplitError("the reply is not the JSON that was expected")
    return list(map(as_object, value))


def _answer_item(reply: Json) -> Json:
    """The one message in the output. Reasoning and commentary are about everyone's items."""
    items = [
        item
        for item in _objects(reply.get("output"))
        if item.get("type") != "reasoning" and item.get("phase") != "commentary"
    ]
    if len(items) != 1 or items[0].get("type") != "message":
        raise SplitError("wanted one message")
    return items[0]
