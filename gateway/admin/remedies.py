"""What would let a request merge, for each value of X-Batchgate-Detail."""

import re

from gateway.apis.registry import APIS
from gateway.batching.details import NOT_JSON, TOO_LARGE, Detail, Obstacle
from gateway.config.ignorable import is_field_name, may_ignore

_SECRET_FIELD = re.compile(
    r"(api|access|subscription)[_-]?(key|token)|auth|secret|passw|credential|^(key|token)$", re.I
)
_ONE_TOOL = "A composite prompt takes one tool, which tool_choice must force by its name."
_STATEFUL = "It needs a call of its own, because the upstream keeps its state."
_ENFORCED = (
    "The gateway does not check this keyword, so the upstream must: set strict to true, or use "
    "Anthropic's output_config. It cannot stand under not or oneOf."
)
_KNOWN = {
    Detail(Obstacle.FIELD, "store"): (
        "A merged call is not stored. Send store: false. Requests that leave the field out, as "
        "the SDKs do on /responses, merge with BATCHGATE_IGNORE_FIELDS=store."
    ),
    Detail(Obstacle.FIELD, "stream"): "A stream like this one goes alone. Ask for a whole reply.",
    Detail(Obstacle.FIELD, "model"): (
        "A reranker that reads all of its documents together is never merged. On Gemini, the "
        "body must name the same model as the path, or none."
    ),
    **{
        Detail(Obstacle.FIELD, name): _ONE_TOOL
        for name in ("tools", "tool_choice", "parallel_tool_calls")
    },
    **{
        Detail(Obstacle.FIELD, name): _STATEFUL
        for name in ("previous_response_id", "conversation", "background")
    },
    Detail(Obstacle.SCHEMA, "pattern"): _ENFORCED,
    Detail(Obstacle.SCHEMA, "format"): _ENFORCED,
    Detail(Obstacle.HEADER, "x-batchgate-session"): (
        "Its reply is too large to hold until its turn in the session. Send shorter lists."
    ),
    Detail(Obstacle.ROUTE, "/completions"): "This kind of upstream takes no list of prompts.",
    NOT_JSON: "Send one JSON object, in UTF-8 with no byte order mark, as application/json.",
    TOO_LARGE: "Reading it would cost too much time or memory. Send smaller requests.",
}
_BY_OBSTACLE = {
    Obstacle.FIELD: "It shapes the answer, so it cannot be ignored. Leave it out where you can.",
    Obstacle.ITEMS: (
        "It must hold text, none of it blank, in a form that the route takes. Images, files and "
        "mixed lists go alone."
    ),
    Obstacle.SCHEMA: "The gateway cannot check answers against it. Write the schema without it.",
    Obstacle.HEADER: "A merged call would lose its effect. Leave it out where you can.",
}
_KINDS_BY_ROUTE = {api.detail: sorted(api.native_on) for api in APIS if api.native_on}


def is_worth_ignoring(field: str) -> bool:
    """Whether to suggest IGNORE_FIELDS. A merged call would be refused without a credential."""
    return is_field_name(field) and may_ignore(field) and not _SECRET_FIELD.search(field)


def remedy(detail: Detail) -> str:
    """Empty if there is nothing to add to the advice on its cause."""
    field = detail.name.partition(".")[0]
    if known := _KNOWN.get(detail) or _KNOWN.get(detail._replace(name=field)):
        return known
    if kinds := _KINDS_BY_ROUTE.get(detail):
        settings = " or ".join(f"BATCHGATE_UPSTREAM_KIND={kind}" for kind in kinds)
        return f"It merges with {settings}. Set that only if it is what the upstream runs."
    if detail.obstacle is Obstacle.FIELD and is_worth_ignoring(field):
        return f"If a merged call can do without it, add {field} to BATCHGATE_IGNORE_FIELDS."
    return _BY_OBSTACLE.get(detail.obstacle, "")
