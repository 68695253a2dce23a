"""The released commands, their flags, and the output that scripts read."""

import asyncio
import json
import re

import pytest
from aiohttp import web

from tests.compatibility.record import assert_kept, key_paths
from tests.support.replica import inputs


@pytest.mark.parametrize("command", ["", "serve", "check", "keygen", "compare"])
def test_a_command_has_its_released_flags(batchgate, command):
    status, out, _ = batchgate(*command.split(), "--help")
    # Only where a flag is defined: the text about another flag may mention it too.
    flags = re.findall(r"^  (?:-\w, )?(--[a-z-]+)", out, re.MULTILINE)
    assert status == 0
    assert_kept("flags", command or "serve", sorted(flags))


def test_the_version_line(batchgate):
    status, out, _ = batchgate("--version")
    assert status == 0
    assert re.fullmatch(r"batchgate \d\S+\n", out)


@pytest.mark.parametrize("words", [["serve"], ["check", "--offline"], ["compare"], ["--no-such"]])
def test_a_mistake_exits_with_2(batchgate, words):
    assert batchgate(*words).status == 2


async def test_check_exits_with_1_if_the_upstream_fails(batchgate, upstream):
    async def fails(_):
        return web.Response(status=503)

    words = ("check", "--upstream-url", upstream.url)
    assert (await asyncio.to_thread(batchgate, *words)).status == 0
    upstream.behave = fails
    assert (await asyncio.to_thread(batchgate, *words)).status == 1


async def test_keygen_prints_a_key_and_the_entry_that_admits_it(batchgate, launch):
    status, out, _ = batchgate("keygen", "search")
    [key] = re.findall(r"^bg-\S+$", out, re.MULTILINE)
    replica = await launch(config=out[out.index("[tenants.search]") :])
    assert status == 0
    assert [(await replica.embed("a", key=sent)).status for sent in (key, "other")] == [200, 401]


@pytest.fixture
def compare(batchgate, upstream, tmp_path):
    async def run(*flags):
        texts = tmp_path / "texts.txt"
        texts.write_text("\n".join(inputs(8)))
        words = ("compare", texts, "--json", "--model", "m", "--upstream-url", upstream.url)
        status, out, err = await asyncio.to_thread(batchgate, *words, *flags)
        assert status == 0, err
        return json.loads(out)

    return run


async def test_the_keys_of_compares_report(compare, upstream):
    async def differs_once_when_merged(call):
        document = call.document()
        if len(call.items) > 1 and "input 000" in call.items:
            document["data"][0]["embedding"] = [9, 9, 9, 9]
        return web.json_response(document)

    # A disagreement has keys of its own.
    upstream.behave = differs_once_when_merged
    report = await compare("--path", "/v1/embeddings", "--sizes", "4", "--price-input", "1")
    assert_kept("compare", "report", key_paths(report))


async def test_the_keys_of_compares_dry_run(compare, upstream):
    report = await compare("--path", "/v1/embeddings", "--dry-run")
    assert_kept("compare", "dry run", key_paths(report))
    assert not upstream.calls
