"""The status page, as Chromium shows it in front of a real gateway."""

import asyncio
import os

import pytest

from tests.support.replica import embed_all, inputs, when_full
from tests.support.waiting import spawn, until

CALLS_SAVED = "#tiles > :nth-child(3)"
# WCAG's contrast ratio, at its lowest over all text and whatever is behind that text.
MIN_CONTRAST = """{
  const light = (colour) => colour.match(/[\\d.]+/g).slice(0, 3).map((c) => c / 255)
    .map((c) => (c <= 0.04045 ? c / 12.92 : ((c + 0.055) / 1.055) ** 2.4))
    .reduce((sum, c, at) => sum + c * [0.2126, 0.7152, 0.0722][at], 0.05);
  const behind = (node) => {
    const colour = getComputedStyle(node).backgroundColor;
    return colour === "rgba(0, 0, 0, 0)" ? behind(node.parentElement) : colour;
  };
  Math.min(...[...document.querySelectorAll("header *, main *")]
    .filter((node) => [...node.childNodes].some((child) => child.data?.trim()))
    .map((node) => {
      const style = getComputedStyle(node);
      const ratio = light(node.ownerSVGElement ? style.fill : style.color) / light(behind(node));
      return Math.max(ratio, 1 / ratio);
    }));
}"""


def assert_quiet(tab, replica):
    assert tab.complaints == []
    assert set(tab.requested) - {"data:,"} == {f"{replica.admin}/", f"{replica.admin}/stats"}


async def test_before_any_traffic_it_gives_a_command_that_works(launch, upstream, tab):
    replica = await launch()
    await tab.visit(replica.admin)
    await tab.shows("#welcome", "No requests yet")
    assert "Ready" in await tab.text("#state")
    assert await tab.text("#base") == f"{replica.url}/v1"
    for word in ("NaN", "undefined", " null"):
        assert word not in await tab.text("body")
    environ = {"PATH": os.environ["PATH"], "API_KEY": "sk-a"}
    shell = await asyncio.create_subprocess_shell(await tab.text("#example"), env=environ)
    assert await shell.wait() == 0
    assert sorted(upstream.items) == sorted(f"hello {number}" for number in range(1, 51))
    await tab.shows("#tiles", "of 50 requests")
    assert await tab.text("#welcome") == ""
    assert_quiet(tab, replica)


async def test_figures_and_charts_follow_the_traffic(launch, tab):
    replica = await launch(**when_full(8))
    await tab.visit(replica.admin)
    waiting = spawn(embed_all(replica, inputs(5), tenant="search", priority="low"))
    await tab.shows("#tenants", "5 low")
    await tab.shows("#depth .legend", "search · low 5")
    await asyncio.gather(*waiting, embed_all(replica, inputs(3, "more"), priority="low"))
    await tab.shows(CALLS_SAVED, "\n7\n")
    assert "87% of calls" in await tab.text(CALLS_SAVED)
    assert await tab.count("#sizes rect") == 1
    await until(lambda: tab.count('#wait path[d^="M"]'))
    assert await tab.count('#flow path[fill="none"][d*="L"]') == 2
    assert not await tab.count('path[d*="NaN"]')
    assert_quiet(tab, replica)


async def test_it_names_the_header_that_keeps_requests_apart(launch, tab):
    replica = await launch()
    for job in "12":
        await embed_all(replica, ["text"], headers={"X-Job-Id": job})
    await tab.visit(replica.admin)
    await tab.shows("#why", "The header x-job-id differs")
    assert "add x-job-id to BATCHGATE_IGNORE_HEADERS" in await tab.text("#why")


async def test_it_names_the_field_that_rules_merging_out(launch, tab):
    replica = await launch()
    for text in "ab":
        await replica.complete(text, {"seed": 1})
    await replica.send("/v1/rerank", {})
    await tab.visit(replica.admin)
    await tab.shows("#why .detail", "2 requests")
    seed = await tab.text("#why .detail")
    assert "field: seed" in seed and "add seed to BATCHGATE_IGNORE_FIELDS" in seed
    await tab.shows("#why", "BATCHGATE_UPSTREAM_KIND=vllm")


@pytest.mark.parametrize("policy", ["enforced", "off"])
async def test_hostile_names_stay_text(launch, upstream, tab, policy):
    # With the Content-Security-Policy off, the script's own care is all that is tested.
    await tab.ask("Page.setBypassCSP", enabled=policy == "off")
    tenant = f"<img src={upstream.url}/seen onerror=window.ran=1>"
    model = '"></td><script>window.ran=1</script><svg onload=window.ran=1>'
    field = "<iframe onload=window.ran=1></iframe>"
    replica = await launch(**when_full(2))
    await tab.visit(replica.admin)
    first = spawn(embed_all(replica, ["a"], {"model": model}, tenant=tenant))
    await tab.shows("#depth .legend", tenant[:20])
    await asyncio.gather(*first, embed_all(replica, ["b"], {"model": model}, tenant=tenant))
    await embed_all(replica, ["a", "b"], {"model": model, field: 1}, tenant=tenant)
    await embed_all(replica, ["a", "b"], tenant=tenant)
    await embed_all(replica, ["a"], {"<script>window.ran=1</script>": [1]})
    await tab.shows("#why", "field: <script>window.ran=1</script>")
    await tab.shows("#why", f"The body field {field} differs")
    await tab.shows("#why", "The body field model differs")
    assert tenant in await tab.text("#tenants")
    assert await tab.count("img, iframe, main script, [onload], [onerror]") == 0
    assert await tab.value("window.ran") is None
    assert {call.http.path for call in upstream.calls} == {"/v1/embeddings"}
    assert_quiet(tab, replica)


async def test_it_is_legible_in_both_themes_and_fits_a_phone(launch, tab, redis_server):
    replica = await launch(redis_url=redis_server.url)
    for job in "12":
        await embed_all(replica, inputs(4), tenant="x" * 90, headers={"X-" + "y" * 90: job})
    await tab.visit(replica.admin)
    await tab.shows("#why", "differs")
    backgrounds = set()
    for scheme in ("light", "dark"):
        await tab.emulate(360, scheme)
        assert await tab.value(MIN_CONTRAST) >= 4.5
        backgrounds.add(await tab.value("getComputedStyle(document.body).backgroundColor"))
    assert len(backgrounds) == 2
    boxes = "[...document.querySelectorAll('html, .card, .scroll')]"
    assert not await tab.value(f"{boxes}.some((box) => box.scrollWidth > box.clientWidth)")


async def test_it_says_when_redis_and_then_the_gateway_are_gone(launch, tab, redis_server):
    replica = await launch(redis_url=redis_server.url)
    await tab.visit(replica.admin)
    await tab.shows("#redis", "shared by 1 replica")
    redis_server.kill()
    await tab.shows("#redis", "Redis is away")
    await replica.gateway.stop()
    await tab.shows("#trouble", "The gateway is unreachable. The figures below are from")
    assert "Unreachable" in await tab.text("#state")
