import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.batching.composite.wire import CHAT, CHAT_TOOL, MESSAGES, MESSAGES_TOOL, RESPONSES

CODE = {"type": "string", "pattern": "^[A-Z]{2}[0-9]{3}$"}
ORDER = {
    "type": "object",
    "properties": {"code": CODE, "day": {"type": "string", "format": "date"}},
    "required": ["code", "day"],
}
ORDERS = st.fixed_dictionaries(
    {"code": st.integers(100, 999).map("AB{}".format), "day": st.dates().map(str)}
)
STRICT = {"tool": {"strict": True}}


@pytest.mark.parametrize(
    ("api", "fields"),
    [(CHAT, {}), (MESSAGES, {}), (RESPONSES, {}), (CHAT_TOOL, STRICT), (MESSAGES_TOOL, STRICT)],
)
@given(orders=st.lists(ORDERS, min_size=1, max_size=4), minimal=st.booleans())
def test_the_upstream_gets_the_rules_and_the_gateway_checks_the_rest(api, fields, orders, minimal):
    written = {str(n + 1): order for n, order in enumerate([{"code": 1, "day": ""}, *orders])}
    merged = api.merge(list(written), minimal=minimal, schema=ORDER, **fields)
    assert api.schema(json.loads(merged.body))["$defs"]["answer"] == ORDER
    invalid, *answers = api.answers(merged, json.dumps(written))
    assert (invalid, list(map(json.loads, answers))) == (None, orders)


@pytest.mark.parametrize(
    ("api", "fields"),
    [
        (CHAT, {"response_format": {"type": "json_schema", "json_schema": {"schema": ORDER}}}),
        (RESPONSES, {"text": {"format": {"type": "json_schema", "schema": ORDER}}}),
        (CHAT_TOOL, {"schema": ORDER}),
        (MESSAGES_TOOL, {"schema": ORDER}),
    ],
)
def test_a_rule_that_nobody_would_enforce_goes_alone(api, fields):
    assert api.detail(**fields) == "schema: pattern"
