"""What a caller asked its answer to look like: text, JSON, or the arguments of one tool."""

from collections.abc import Set
from typing import Any, NamedTuple

from gateway.batching.base import Json
from gateway.batching.composite.validation import unchecked_keywords
from gateway.batching.details import Obstacle, Unbatchable


class AnswerFormat(NamedTuple):
    # None: text.
    schema: Json | None = None
    # Whether the upstream is asked to enforce the schema.
    strict: bool = True
    description: str = ""
    # The name of the forced tool, whose arguments the answer is.
    tool: str = ""
    # A call is of no use without the schema: it is a tool's, or only the upstream can check it.
    needs_schema: bool = False


TEXT = AnswerFormat()
# Strict mode has no way to say "any object".
ANY_OBJECT = AnswerFormat({"type": "object"}, strict=False)


def structured(schema: Any, field: str, *, strict: bool, description: Any = None) -> AnswerFormat:
    """For JSON that fits the schema in this field. Raises Unbatchable."""
    if type(schema) is not dict:
        raise Unbatchable(Obstacle.FIELD, field)
    unchecked = unchecked_keywords(schema)
    if unchecked and not strict:
        raise Unbatchable(Obstacle.SCHEMA, unchecked[0])
    return AnswerFormat(schema, strict, str(description or ""), needs_schema=bool(unchecked))


def tool_arguments(tool: Json, field: str, schema_key: str) -> AnswerFormat:
    """For a call of the tool that is defined in this field. Raises Unbatchable."""
    name, schema = tool.get("name"), tool.get(schema_key)
    if type(name) is not str or not name:
        raise Unbatchable(Obstacle.FIELD, f"{field}.name")
    if type(schema) is dict:
        # Arguments are an object, whether or not their schema says so.
        schema = {"type": "object"} | schema
        if schema["type"] != "object":
            raise Unbatchable(Obstacle.SCHEMA, "type")
    wanted = structured(schema, f"{field}.{schema_key}", strict=tool.get("strict") is True)
    return wanted._replace(tool=name, needs_schema=True)


def only_tool(body: Json) -> Any:
    """The one tool that a request offers, or None if it has none. Raises Unbatchable."""
    tools = body.get("tools")
    if tools in (None, []):
        if body.get("tool_choice") is not None:
            raise Unbatchable(Obstacle.FIELD, "tool_choice")
        return None
    if type(tools) is not list or len(tools) > 1 or type(tools[0]) is not dict:
        raise Unbatchable(Obstacle.FIELD, "tools")
    return tools[0]


def known_object(value: Any, field: str, keys: Set[str]) -> Json:
    """The object in this field. Raises Unbatchable if it sets anything but these keys."""
    if type(value) is not dict:
        raise Unbatchable(Obstacle.FIELD, field)
    for key, member in value.items():
        if key not in keys and member is not None:
            raise Unbatchable(Obstacle.FIELD, f"{field}.{key}")
    return value
