"""The status page, as Chromium shows it in front of a real gateway."""

import asyncio
import os
import re

import pytest

from tests.support.certificates import Certificates
from tests.support.replica import embed_all, inputs, when_full
from tests.support.upstream import refusal
from tests.support.waiting import spawn, until

PER_CALL, CALLS_SAVED = "#tiles > :nth-child(1)", "#tiles > :nth-child(2)"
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
OVERFLOWS = """[...document.querySelectorAll("html, .bar, .card")]
  .filter((box) => box.scrollWidth > box.clientWidth).map((box) => box.id || box.className)"""


async def assert_sound(tab, replica):
    """It has had no error, loaded nothing from elsewhere, and shows no missing value."""
    assert tab.complaints == []
    assert all(url.startswith((f"{replica.admin}/", "data:,")) for url in tab.requested)
    assert not re.search(r"NaN|undefined|(?<!/)null|Infinity|\[object", await tab.text("body"))
    assert not await tab.count('path[d*="NaN"]')
    assert await tab.value(OVERFLOWS) == []


async def test_before_any_traffic_it_gives_a_command_that_works(launch, upstream, tab):
    replica = await launch()
    await tab.visit(replica.admin)
    await tab.shows("#welcome", "No model has answered yet")
    assert await tab.text("#state") == "Idle"
    await assert_sound(tab, replica)
    await tab.keep_picture("empty")
    await replica.send("/v1/models", method="GET")
    await tab.shows("#health", "1 request")
    assert await tab.text("#base") == f"{replica.url}/v1"
    environ = {"PATH": os.environ["PATH"], "API_KEY": "sk-a"}
    shell = await asyncio.create_subprocess_shell(await tab.text("#example"), env=environ)
    assert await shell.wait() == 0
    assert sorted(upstream.items) == sorted(f"hello {number}" for number in range(1, 51))
    await tab.shows("#health", "51 requests, of which none failed")
    assert await tab.text("#welcome") == ""
    await assert_sound(tab, replica)


async def test_with_tls_the_base_url_is_https(launch, tab, tmp_path):
    replica = await launch(**Certificates(tmp_path).settings)
    await tab.visit(replica.admin)
    await tab.shows("#base", replica.url.replace("http:", "https:"))


async def test_figures_and_charts_follow_the_traffic(launch, tab):
    replica = await launch(**when_full(8))
    await tab.visit(replica.admin)
    waiting = spawn(embed_all(replica, inputs(5), tenant="search", priority="low"))
    await tab.shows("#tenants", "5 low")
    await tab.shows("#depth .legend", "search · low 5")
    await asyncio.gather(*waiting, embed_all(replica, inputs(3, "more"), priority="low"))
    await tab.shows(CALLS_SAVED, "\n7\n")
    assert "87.5% of calls" in await tab.text(CALLS_SAVED)
    assert await tab.count("#sizes rect") == 1
    await until(lambda: tab.count('#wait .line[d^="M"]'))
    assert await tab.count('#flow .line[d*="L"]') == 2
    await assert_sound(tab, replica)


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
    await tab.shows("#depth .legend", tenant)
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
    await assert_sound(tab, replica)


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
    await assert_sound(tab, replica)


async def test_it_says_when_redis_and_then_the_gateway_are_gone(launch, tab, redis_server):
    replica = await launch(redis_url=redis_server.url)
    await tab.emulate(360, height=640)
    await tab.visit(replica.admin)
    await tab.shows("#endpoints", "shared by 1 replica")
    redis_server.kill()
    await tab.shows("#health", "Redis is away")
    await tab.value("scrollTo(0, document.body.scrollHeight)")
    await replica.gateway.stop()
    await tab.shows("#trouble", "The gateway is unreachable. The figures below are from")
    assert "Unreachable" in await tab.text("#state")
    banner = await tab.box("#trouble")
    assert await tab.value("scrollY") > 640 and 0 <= banner["top"] < banner["bottom"] < 640


async def test_a_selection_outlasts_refreshes(launch, tab):
    replica = await launch()
    for job in "12":
        await embed_all(replica, ["text"], headers={"X-Job-Id": job}, tenant="search")
    await tab.visit(replica.admin)
    await tab.shows("#why", "IGNORE_HEADERS")
    for selector, words in [("#tenants bdi", "search"), ("#why code", "BATCHGATE_IGNORE_HEADERS")]:
        await tab.value(f"getSelection().selectAllChildren(document.querySelector('{selector}'))")
        # A refused request puts a row in above the selected one.
        await replica.embed("text", priority="?")
        await embed_all(replica, inputs(2), tenant="search")
        await tab.refreshed()
        assert await tab.value("getSelection().toString()") == words


async def test_a_charts_reading_has_its_time(launch, tab):
    replica = await launch()
    await until(lambda: replica.gateway.history.seconds)
    await tab.visit(replica.admin)
    await tab.shows("#flow time", "Last second")
    await tab.point_at("#flow svg")
    assert re.match(r"At \d+:\d\d:\d\d", await tab.shows("#flow time", "At "))
    await tab.point_at("#flow h3")
    await tab.shows("#flow time", "Last second")


async def test_requests_per_call_agrees_with_the_counts_under_it(launch, upstream, tab):
    async def behave(call):
        return refusal(400) if "bad" in call.items else None

    upstream.behave, replica = behave, await launch(cache_ttl_s=60, **when_full(4))
    await asyncio.gather(*(replica.embed(text) for text in ("a", "b", "c", "bad")))
    await embed_all(replica, ["a", "b", "c"] * 4)
    await tab.visit(replica.admin)
    calls = len(upstream.calls)
    tile = await tab.shows(PER_CALL, f"15 answered with {calls} calls")
    assert float(re.search(r"\n([\d.]+)\n", tile)[1]) == pytest.approx(15 / calls, abs=0.05)


@pytest.mark.parametrize("given", ["at the prompt", "in the URL"])
async def test_it_works_behind_the_admin_token(launch, tab, given):
    replica = await launch(admin_token="open-sesame")
    await embed_all(replica, inputs(3))
    if given == "at the prompt":
        await tab.type_password("open-sesame")
        await tab.visit(replica.admin)
    else:
        await tab.visit(replica.admin.replace("//", "//a:open-sesame@"))
    await tab.shows("#health", "3 requests")
    await tab.refreshed()
    assert tab.prompts == (given == "at the prompt") and tab.complaints == []
    assert (
        await tab.value("getComputedStyle(document.querySelector('header')).position") == "sticky"
    )


async def test_it_says_when_its_token_is_no_longer_taken(launch, tab, tmp_path):
    (token := tmp_path / "token").write_text("the-first-token")
    replica = await launch(admin_token_file=token)
    await tab.type_password("the-first-token")
    await tab.visit(replica.admin)
    await tab.shows("#state", "Idle")
    token.write_text("the-second-token")
    await tab.shows("#trouble", "The admin token was refused")
