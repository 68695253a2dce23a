"""A tenant's own priority and queue timeout."""

import pytest

from gateway.config.file import load_config
from gateway.config.settings import Settings
from gateway.pipeline.tenants import tenant_policy
from gateway.scheduling.model import Priority
from tests.support.replica import chat_all
from tests.support.waiting import spawn, until

HIGH, NORMAL, LOW = Priority


@pytest.mark.parametrize(
    ("usual", "highest", "asked", "given"),
    [
        (None, "high", None, NORMAL),
        (None, "low", None, LOW),
        (None, "low", NORMAL, LOW),
        ("low", "normal", None, LOW),
        ("low", "normal", HIGH, NORMAL),
        ("high", "normal", None, HIGH),
        ("high", "normal", HIGH, HIGH),
        ("high", "normal", LOW, LOW),
    ],
)
def test_the_priority_of_a_request(usual, highest, asked, given):
    settings = Settings(upstream_url="http://h", config="unread")
    text = f'[tenants.a]\nmax_priority = "{highest}"\n' + f'priority = "{usual}"' * bool(usual)
    entry = load_config(settings, {}, text).tenants["a"]
    assert tenant_policy(settings, "a", entry, asked).priority is given


async def test_a_tenant_outwaits_the_setting_at_its_own_priority(launch, upstream):
    config = '[tenants.nightly]\npriority = "low"\nqueue_timeout_ms = 60000'
    replica = await launch(config, max_in_flight=1, queue_timeout_ms=100)
    upstream.hold()
    [calls] = spawn(chat_all(replica, ["a", "b"], tenant="nightly"))
    await until(lambda: upstream.calls and replica.admission.depth == {"nightly": [0, 0, 1]})
    assert (await replica.chat("c")).error == (503, "queue_timeout")
    assert (await replica.chat("d", tenant="nightly", queue_timeout_ms=50)).status == 503
    upstream.release()
    await calls
