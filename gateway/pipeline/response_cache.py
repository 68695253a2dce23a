"""The cache's other use: whole answers to generation at temperature 0."""

from gateway.batching import raw_json
from gateway.batching.base import Json, SplitError
from gateway.batching.usage import zero_usage
from gateway.pipeline.request import Response
from gateway.upstream.client import MAX_REPLY_BYTES
from gateway.upstream.headers import inflate

# A cached answer: its fields but for id and usage, its id's prefix, and its usage at zero.
Kept = tuple[bytes, str | None, Json]


def is_repeatable(body: Json) -> bool:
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


def keepable(reply: Response) -> Kept | None:
    if reply.status != 200 or reply.mode != "direct":
        return None
    try:
        plain = inflate(reply.body, reply.header("content-encoding"), MAX_REPLY_BYTES)
        fields = raw_json.decode(raw_json.OBJECT, plain)
        counts = zero_usage(raw_json.take_values(fields, ("usage",)))
        prefix = raw_json.take_id_prefix(fields)
    except SplitError:
        return None
    # Some servers report a failure under a 200.
    if "error" in fields or not ("choices" in fields or "content" in fields):
        return None
    return raw_json.members(fields), prefix, counts


def replayed(kept: Kept) -> Response:
    fields, prefix, counts = kept
    body = b"{%s%s%s}" % (fields[1:], raw_json.id_member(prefix), raw_json.encoded_members(counts))
    headers = [("Content-Type", "application/json")]
    return Response(200, headers, body, mode="cache", reason="cached", input_tokens=0)
