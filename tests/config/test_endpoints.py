"""Pools in the settings and the config file: what is accepted, and what a mistake is told."""

import pytest

from gateway.config.file import load_config
from gateway.config.settings import SettingError, load_settings
from tests.support.pools import KEYS

POOL, ENDPOINT = "[upstreams.p]\n", '[[upstreams.p.endpoints]]\nurl = "http://a"\n'
OWN = '[[upstreams.default.endpoints]]\nurl = "http://h"\n'


@pytest.fixture
def load(tmp_path):
    def upstreams(text="", **settings):
        (tmp_path / "c.toml").write_text(text)
        given = {"upstream_url": "http://h", "config": tmp_path / "c.toml"} | settings
        environ = KEYS | {f"BATCHGATE_{name.upper()}": str(v) for name, v in given.items()}
        return load_config(load_settings(environ), environ).upstreams

    return upstreams


@pytest.mark.parametrize(
    ("text", "urls"),
    [
        ("http://a, https://b/v1,dns+http://c:80", ["http://a", "https://b/v1", "dns+http://c:80"]),
        ("http://a/x,y?tags=1,2", ["http://a/x,y?tags=1,2"]),
    ],
)
def test_only_a_comma_before_a_scheme_separates(load, text, urls):
    assert [each.url for each in load(upstream_url=text)["default"].endpoints] == urls


def test_replicas_share_a_queue_whatever_the_order_of_the_urls(load):
    one, other = (
        load(upstream_url=u)["default"] for u in ("http://a,http://b/", "http://b,http://a")
    )
    assert one.identity == other.identity


def test_an_endpoint_has_its_upstreams_key_and_limit_unless_it_sets_its_own(load):
    shared = 'api_key_env = "KEY_1"\nendpoint_max_in_flight = 2\nreserved_high = 6\n'
    own = 'api_key_env = "KEY_2"\nmax_in_flight = 5\n'
    pool = load(POOL + shared + ENDPOINT + ENDPOINT + own, retries=3)["p"]
    assert [(e.api_key, e.max_in_flight) for e in pool.endpoints] == [("sk-one", 2), ("sk-two", 5)]
    assert pool.retries == 3
    assert "sk-" not in repr(pool)


@pytest.mark.parametrize(
    ("text", "settings", "told"),
    [
        ("", {"upstream_url": "http://a,b:8000"}, ["UPSTREAM_URL", "separated by commas"]),
        ("", {"upstream_url": "http://a,ftp://b"}, ["UPSTREAM_URL", "https://"]),
        ("", {"upstream_url": "http://a?key=hunter2,http://a?key=hunter2"}, ["http://a twice"]),
        ("", {"upstream_url": "https://api.openai.com,http://a"}, ["kinds", "UPSTREAM_KIND"]),
        ("", {"retries": -1}, ["RETRIES", "from 0 to 100"]),
        ("", {"endpoint_max_in_flight": 2, "reserved_high": 2}, ["RESERVED_HIGH"]),
        (POOL + 'url = "http://a"\n' + ENDPOINT, {}, ["upstreams.p has both url and endpoints"]),
        (POOL + 'endpoints = ["http://a?key=hunter2"]', {}, ["[[upstreams.p.endpoints]]"]),
        (POOL + "endpoints = []", {}, ["upstreams.p.endpoints", "one or more"]),
        (ENDPOINT + "[[upstreams.p.endpoints]]\nrpm = 1", {}, ["endpoints[2].url is missing"]),
        (ENDPOINT + "wieght = 1", {}, ["endpoints[1].wieght", "did you mean weight"]),
        (ENDPOINT + "weight = 0", {}, ["endpoints[1].weight = 0", "from 0.001"]),
        (ENDPOINT + 'api_key_env = "sk-hunter2"', {}, ["api_key_env", "not the key itself"]),
        (ENDPOINT + 'api_key_env = "UNSET"', {}, ["endpoints[1].api_key_env", "UNSET is not set"]),
        (ENDPOINT * 2, {}, ["upstreams.p has http://a twice"]),
        (POOL + 'aliases = { gpt-4.1 = "m" }', {}, ["aliases", "in quotes if it has a dot"]),
        (POOL + 'aliases = { "gpt-*" = "m" }', {}, ["aliases", "whole name"]),
        ("[upstreams.default]\nrpm = 1", {}, ["default.rpm", "BATCHGATE_UPSTREAM_RPM", "fallback"]),
        ('[upstreams.default]\nfallback = "default"', {}, ["fallback", "another upstream"]),
        (OWN, {"upstream_url": "http://other"}, ["must include", "UPSTREAM_URL"]),
        (OWN + OWN + 'api_key_env = "KEY_1"', {}, ["all have an api_key_env, or none"]),
        (ENDPOINT + 'api_key_env = "KEY_1"', {"listen": "0.0.0.0:1"}, ["ALLOW_ANONYMOUS"]),
        ('[tenants.a]\npriority = "urgent"', {}, ["tenants.a.priority", "high, normal, low"]),
        ("[tenants.a]\nmodels = []", {}, ["tenants.a.models", "one or more"]),
    ],
)
def test_a_mistake_names_its_key_and_what_is_allowed(load, text, settings, told):
    with pytest.raises(SettingError) as refused:
        load(text, **settings)
    assert all(part in str(refused.value) for part in told), refused.value
    assert "hunter2" not in str(refused.value)


@pytest.mark.parametrize("rest", [",", ",127.0.0.1:2/v1", ",[::1]:2", ",b.example/v1"])
def test_a_list_with_a_stray_comma_or_a_missing_scheme_is_refused(rest):
    with pytest.raises(SettingError, match="UPSTREAM_URL"):
        load_settings({"BATCHGATE_UPSTREAM_URL": "http://127.0.0.1:1/v1" + rest})
