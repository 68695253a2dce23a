"""What the Files and Batches routes share: JSON responses, lists in pages, and expiry settings."""

import re
from collections.abc import Mapping
from typing import Any

import orjson

from gateway.batching.base import Json
from gateway.errors import Code, GatewayError
from gateway.jobs.records import HOUR_S, RETENTION_S
from gateway.jobs.store.files import Page
from gateway.pipeline.response import Response

ID = re.compile(r"[\w.:-]{1,256}", re.ASCII)
_WHOLE = re.compile(r"[0-9]{1,12}")


def invalid(message: str) -> GatewayError:
    return GatewayError(Code.invalid_body, message)


def respond(document: Json) -> Response:
    return Response(200, [("Content-Type", "application/json")], orjson.dumps(document))


def _whole(name: str, value: Any, minimum: int, maximum: int) -> int:
    if not (_WHOLE.fullmatch(text := str(value)) and minimum <= int(text) <= maximum):
        raise invalid(f"{name} must be a whole number from {minimum} to {maximum}.")
    return int(text)


def read_page(query: Mapping[str, str], default_limit: int, max_limit: int) -> Page:
    after, order = query.get("after", ""), query.get("order", "desc")
    if (after and not ID.fullmatch(after)) or order not in ("asc", "desc"):
        raise invalid("after must be an id, and order must be asc or desc.")
    limit = _whole("limit", query.get("limit", default_limit), 1, max_limit)
    return Page(limit, after, order == "asc")


def respond_with_page(found: list[Json], page: Page) -> Response:
    data = found[: page.limit]
    first, last = (data[0]["id"], data[-1]["id"]) if data else (None, None)
    ends = {"first_id": first, "last_id": last, "has_more": len(found) > page.limit}
    return respond({"object": "list", "data": data, **ends})


def read_ttl_s(name: str, anchor: Any, seconds: Any) -> int:
    if anchor is None and seconds is None:
        return RETENTION_S
    if anchor not in (None, "created_at"):
        raise invalid(f"{name}.anchor must be created_at.")
    return _whole(f"{name}.seconds", seconds, HOUR_S, RETENTION_S)
