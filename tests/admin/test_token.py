"""ADMIN_TOKEN."""

from base64 import b64encode

import pytest
from structlog.testing import capture_logs

from tests.support.replica import chat_all
from tests.support.waiting import until

TOKEN = "open:sesame"


def basic(login):
    return "Basic " + b64encode(login.encode()).decode()


async def get(replica, path, authorization=None):
    headers = {"Authorization": authorization} if authorization else {}
    async with replica.http.get(replica.admin + path, headers=headers) as reply:
        await reply.read()
        return reply


@pytest.mark.parametrize("path", ["/", "/stats", "/metrics"])
async def test_a_route_takes_the_token_in_either_form_and_nothing_else(launch, path):
    replica = await launch(admin_token=TOKEN)
    for right in (f"Bearer {TOKEN}", f"bearer  {TOKEN}", basic(f"é:{TOKEN}"), basic(f":{TOKEN}")):
        assert (await get(replica, path, right)).status == 200
    wrong = [None, TOKEN, "Bearer", "Bearer open", f"Bearer {TOKEN}x", "Bearer é", f"Other {TOKEN}"]
    for each in (*wrong, basic(TOKEN), basic(f"{TOKEN}:"), "Basic %%%", "Basic é", "Basic"):
        reply = await get(replica, path, each)
        assert reply.status == 401 and reply.headers["WWW-Authenticate"].startswith("Basic ")


async def test_only_the_probes_and_the_proxy_are_open(launch):
    replica = await launch(admin_token=TOKEN)
    paths = ("/healthz", "/readyz?verbose", "/healthz/x", "/unknown", f"/stats?token={TOKEN}")
    assert [(await get(replica, path)).status for path in paths] == [200, 200, 401, 401, 401]
    await chat_all(replica, ["callers need no token"])


async def test_its_file_is_followed_and_an_empty_one_opens_nothing(launch, tmp_path):
    (path := tmp_path / "token").write_text("token-old\n")
    replica = await launch(admin_token_file=path)

    async def statuses():
        offers = (None, "Bearer token-old", "Bearer token-new")
        return [(await get(replica, "/stats", each)).status for each in offers]

    with capture_logs() as logs:
        path.write_text("")
        await until(lambda: any(line["event"] == "config_rejected" for line in logs))
        assert await statuses() == [401, 200, 401]
        path.write_text("token-new\r\n")
        await until(lambda: any(line["event"] == "config_reloaded" for line in logs))
    assert await statuses() == [401, 401, 200]
    assert "token-" not in str(logs) + repr(replica.gateway.config)


async def test_a_reload_of_the_config_file_keeps_the_token(launch):
    replica = await launch("", admin_token=TOKEN)
    await replica.rewrite("[tenants.a]")
    assert (await get(replica, "/stats")).status == 401
