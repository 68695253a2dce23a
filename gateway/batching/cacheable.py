"""Which whole answers the response cache may keep, and in what form."""

from gateway.batching import raw_json
from gateway.batching.base import Json, SplitError
from gateway.batching.usage import zero_usage

# A cached answer: its fields but for id and usage, its id's prefix, and its usage at zero.
Entry = tuple[bytes, str | None, Json]


def is_cacheable(body: Json) -> bool:
    if "input" in body:
        # A request to /responses, whose replies `to_entry` does not keep.
        return False
    temperature = body.get("temperature")
    # A stored completion is fetched later by its id, and a search finds new things.
    stateful = any(body.get(name) for name in ("stream", "store", "container"))
    searches = "web_search_options" in body or "mcp_servers" in body or _has_server_tool(body)
    return type(temperature) in (int, float) and temperature == 0 and not (stateful or searches)


def _has_server_tool(body: Json) -> bool:
    tools = body.get("tools")
    return type(tools) is list and any(
        type(tool) is dict and tool.get("type") not in (None, "function", "custom")
        for tool in tools
    )


def to_entry(body: bytes | None) -> Entry | None:
    """None for a response that should not be cached."""
    try:
        fields = raw_json.decode(raw_json.OBJECT, body)
        counts = zero_usage(raw_json.take_values(fields, ("usage",)))
        prefix = raw_json.take_id_prefix(fields)
    except SplitError:
        return None
    # Some servers report a failure under a 200.
    if "error" in fields or not any(
        raw_json.is_filled(fields.get(n)) for n in ("choices", "content")
    ):
        return None
    return raw_json.members(fields), prefix, counts


def from_entry(entry: Entry) -> bytes:
    fields, prefix, counts = entry
    return b"{%s%s%s}" % (fields[1:], raw_json.id_member(prefix), raw_json.encoded_members(counts))
