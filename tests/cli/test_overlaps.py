"""Warnings about upstreams that overlap."""

import itertools
from fnmatch import fnmatchcase

import pytest
from hypothesis import given
from hypothesis import strategies as st

from gateway.cli.overlaps import covers, overlaps
from gateway.config.file import load_config
from gateway.config.settings import load_settings

KEYS = {"ONE": "sk-one", "SAME": "sk-one", "TWO": "sk-two"}


def warnings(*tables, **settings):
    """Each table is an upstream, named a, b and so on, unless it has a heading."""
    text = ""
    for name, table in zip("abc", tables, strict=False):
        if not table.startswith("["):
            url = "" if "url" in table else f'url = "http://{name}"\n'
            table = f"[upstreams.{name}]\n{url}{table}"
        text += table.replace("; ", "\n") + "\n"
    chosen = {"upstream_url": "http://main", "config": "unread"} | settings
    environ = KEYS | {f"BATCHGATE_{name.upper()}": str(v) for name, v in chosen.items()}
    return overlaps(load_config(load_settings(environ), environ, text))


@pytest.mark.parametrize(
    ("wider", "pattern"),
    [
        ("*", "gpt-*"),
        ("gpt-*", "gpt-*"),
        ("gpt-*", "gpt-4o"),
        ("gpt-*", "gpt-4*-mini"),
        ("*-8b", "llama-?-8b"),
        ("gpt-[45]*", "gpt-4o"),
        ("gpt-?", "gpt-[45]"),
    ],
)
def test_a_pattern_behind_a_wider_one_is_named(wider, pattern):
    [warning] = warnings(f'models = ["other", "{wider}"]', f'models = "{pattern}"')
    assert f"upstreams.b.models: {pattern!r}" in warning and f"{wider!r} of upstreams.a" in warning


@pytest.mark.parametrize(
    "tables",
    [
        ('models = "gpt-4o"', 'models = "gpt-*"'),
        ('models = "llama-*"', 'models = "*-8b"'),
        ('models = "gpt-?"', 'models = "gpt-*"'),
        ('models = "gpt-[*]"', 'models = "gpt-*"'),
        ('models = ["gpt-*", "gpt-4o"]',),
        ('models = "gpt-*"; fallback = "b"', 'models = "gpt-*"'),
        ('aliases = { x = "1" }; fallback = "b"', 'aliases = { x = "2" }'),
        ('models = "*"', 'models = "x"; aliases = { x = "1" }'),
    ],
)
def test_what_still_gets_requests_is_not(tables):
    assert warnings(*tables) == []


def test_aliases_and_the_default_upstream_can_be_shadowed_too():
    taken, repeated = warnings('models = "x"', 'aliases = { x = "1" }', 'aliases = { x = "2" }')
    assert taken.startswith("upstreams.a.models: 'x'") and "alias of upstreams.b" in taken
    assert repeated.startswith("upstreams.c.aliases: 'x'") and "upstreams.b" in repeated
    [last] = warnings('[upstreams.default]; models = "gpt-4o"', 'models = "gpt-*"')
    assert last.startswith("upstreams.default.models") and last.endswith("narrow that pattern")


patterns = st.lists(st.sampled_from(["a", "b", "*", "?", "[ab]", "[!a]"]), max_size=4).map("".join)
NAMES = ["".join(each) for size in range(6) for each in itertools.product("abc", repeat=size)]


@given(patterns, patterns)
def test_a_covered_pattern_matches_no_name_of_its_own(wider, pattern):
    own = [name for name in NAMES if fnmatchcase(name, pattern) and not fnmatchcase(name, wider)]
    assert covers(pattern, pattern) and not (own and covers(wider, pattern))


ACCOUNT = 'url = "https://api.test/v1"; api_key_env = "ONE"'


@pytest.mark.parametrize(
    ("other", "limits"),
    [
        (ACCOUNT, "rpm"),
        (f"{ACCOUNT}; rpm = 500; tpm = 9", "rpm and tpm"),
        ('url = "https://API.test:443/"; api_key_env = "SAME"', "rpm"),
        (f"[[upstreams.b.endpoints]]; {ACCOUNT}; max_in_flight = 2", "rpm and max_in_flight"),
        ('url = "https://api.test/v1"; api_key_env = "TWO"', None),
        ('url = "https://api.test/team/v1"; api_key_env = "ONE"', None),
    ],
)
def test_one_account_under_two_limits(other, limits):
    found = warnings(f"{ACCOUNT}; rpm = 500", other)
    assert len(found) == bool(limits)
    for warning in found:
        assert "upstreams.a and upstreams.b call https://api.test/v1 with the same key" in warning
        assert f"its own {limits}," in warning and "sk-" not in warning


def test_a_server_shared_with_the_default_upstream_matters_once_it_has_a_limit():
    table, url = 'url = "http://gpu/v1?key=sk-one"', "http://gpu?key=sk-one"
    assert warnings(table, upstream_url=url) == []
    [warning] = warnings(table, upstream_url=url, max_in_flight=8)
    assert "upstreams.a and upstreams.default" in warning and "sk-" not in warning
