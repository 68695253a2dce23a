"""Settings and the config file: what is accepted, and what a mistake is told."""

from pathlib import Path

import pytest

from gateway.config.file import key_digest, load_config
from gateway.config.settings import SettingError, load_settings, reference_table, unknown_variables

URL = {"BATCHGATE_UPSTREAM_URL": "https://api.openai.com/v1"}
FILE = """\
[tenants."équipe"]
key_env = "TEAM_KEY"
weight = 3
upstreams = ["code"]

[upstreams.code]
url = "http://127.0.0.1:8001"
models = ["code-*"]
"""


def refusal_of(flags=None, **variables):
    environ = URL | {f"BATCHGATE_{name}": str(value) for name, value in variables.items()}
    with pytest.raises(SettingError) as refused:
        load_config(load_settings(environ, flags), environ | {"TEAM_KEY": "k"})
    assert "\n" not in str(refused.value)
    return str(refused.value)


def test_reference_page_lists_the_settings_as_they_are():
    page = (Path(__file__).parents[2] / "docs" / "configuration.md").read_text()
    assert reference_table() in page, "paste in gateway.config.settings.reference_table()"


def test_flag_wins_and_empty_means_unset():
    environ = URL | {
        "BATCHGATE_MAX_WAIT_MS": "5",
        "BATCHGATE_REDIS_URL": "",
        "BATCHGATE_ADAPTIVE": " False ",
    }
    settings = load_settings(environ, {"max_wait_ms": "7.5"})
    assert (settings.max_wait_ms, settings.redis_url, settings.adaptive) == (7.5, None, False)


@pytest.mark.parametrize(
    ("name", "value", "allowed"),
    [
        ("MAX_WAIT_MS", "nan", "a number"),
        ("MAX_BATCH_SIZE", "1.5", "from 1 to 4096"),
        ("LISTEN", "8790", "host:port"),
        ("LISTEN", "127.0.0..1:8790", "host:port"),
        ("UPSTREAM_URL", "http://127.0.0..1", "https://"),
        ("UPSTREAM_URL", "api.openai.com", "https://"),
        ("UPSTREAM_URL", "http://h:port", "https://"),
        ("UPSTREAM_KIND", "opnai", "openai"),
        ("ADAPTIVE", "maybe", "true or false"),
        ("RESERVED_HIGH", "1", "MAX_IN_FLIGHT"),
    ],
)
def test_mistake_names_the_variable_the_value_and_what_is_allowed(name, value, allowed):
    line = refusal_of(**{name: value})
    assert all(part in line for part in (f"BATCHGATE_{name}", value, allowed))


@pytest.mark.parametrize(
    "variables",
    [
        {"REDIS_URL": "redis://:hunter2@host:port"},
        {"UPSTREAM_API_KEY": "Bearer hunter2"},
        {"UPSTREAM_URL": "https://me:hunter2@host"},
        {"UPSTREAM_API_KEY": "hunter2", "LISTEN": "0.0.0.0:1"},
        {"UPSTREAM_URL": "https://host/v1?key=hunter2", "LISTEN": "0.0.0.0:1"},
        {"REDIS_URL": "rediss://:hunter2@host?ssl_ca_certs=no-such-file"},
        {"FLEET_SECRET": "hunter2", "FLEET_SECRET_FILE": "also"},
    ],
)
def test_mistake_never_shows_a_secret(variables):
    assert "hunter2" not in refusal_of(**variables)


@pytest.mark.parametrize(
    "saved", [b"sk-1", b"sk-1\n", b"\xef\xbb\xbfsk-1\r\n", "sk-1\r\n".encode("utf-16")]
)
def test_secret_file_as_editors_save_it(tmp_path, saved):
    (tmp_path / "key").write_bytes(saved)
    settings = load_settings(URL | {"BATCHGATE_UPSTREAM_API_KEY_FILE": str(tmp_path / "key")})
    assert settings.upstream_api_key == "sk-1"
    assert "sk-1" not in repr(settings)


def test_typos_are_noticed_but_service_links_are_not():
    links = ["SERVICE_HOST", "SERVICE_PORT_HTTP", "REDIS_PORT_6379_TCP_ADDR", "PORT_80_TCP"]
    environ = {
        f"BATCHGATE_{name}": "x" for name in [*links, "MAX_WAIT", "MINE", "FLEET_SECRET_FILE"]
    }
    environ["BATCHGATE_PORT"] = "tcp://10.0.0.1:8790"
    assert unknown_variables(environ, {"BATCHGATE_MINE"}) == [
        "BATCHGATE_MAX_WAIT is not a setting; did you mean BATCHGATE_MAX_WAIT_MS?"
    ]
    assert unknown_variables({"BATCHGATE_PORT": "9000"})


@pytest.mark.parametrize(
    "saved", [FILE.encode(), FILE.replace("\n", "\r\n").encode("utf-8-sig"), FILE.encode("utf-16")]
)
def test_config_file_as_editors_save_it(tmp_path, saved):
    (tmp_path / "c.toml").write_bytes(saved)
    environ = URL | {"BATCHGATE_CONFIG": str(tmp_path / "c.toml"), "TEAM_KEY": "k"}
    config = load_config(load_settings(environ), environ)
    team = config.tenants["équipe"]
    assert (team.weight, team.key_sha256, team.max_priority) == (3, (key_digest("k"),), "normal")
    assert [(name, upstream.profile.kind) for name, upstream in config.upstreams.items()] == [
        ("code", "generic"),
        ("default", "openai"),
    ]


@pytest.mark.parametrize(
    ("text", "told"),
    [
        ("[tenants.a]\nwieght = 2", ["tenants.a.wieght", "did you mean weight"]),
        ("[tenants.a]\nweight = 0", ["tenants.a.weight = 0", "from 0.001"]),
        ('[tenants.a]\nrpm = "60"', ["tenants.a.rpm", "without quotes"]),
        ("[tenants.a]\nmax_queued = true", ["max_queued", "whole number"]),
        ('[tenants.a]\nkey_env = "sk-hunter2"', ["key_env", "not the key itself"]),
        ('[tenants.a]\nkey_env = "gsk_hunter2"', ["key_env", "is not set"]),
        ('[tenants.a]\nkey_env = "UNSET"', ["UNSET is not set"]),
        ('[tenants.a]\nkey_sha256 = ["hunter2"]', ["64 hex digits"]),
        ("[tenants.a]\nkey_sha256 = []", ["key_sha256", "a list of"]),
        ('[tenants.a]\nkey_env = "TEAM_KEY"\n[tenants.b]\nkey_env = "TEAM_KEY"', ["its own key"]),
        ('[tenants.a]\nupstreams = ["code"]', ["'code'", "one of default"]),
        ("[tenant.a]", ["did you mean tenants"]),
        ("[tenants]\nweight = 1", ["tenants.weight must be a table"]),
        ('[upstreams.x]\nmodels = ["m"]', ["upstreams.x.url is missing"]),
        ('[upstreams.x]\nurl = "http://h"\nfallback = "x"', ["fallback", "one of default"]),
        ('[upstreams.x]\nurl = "http://h"\nkeep_warm_s = 9', ["keep_warm_model"]),
        ("[tenants.a\n", ["not valid TOML", "line 1"]),
    ],
)
def test_config_mistake_names_the_file_the_key_and_what_is_allowed(tmp_path, text, told):
    (tmp_path / "c.toml").write_text(text)
    line = refusal_of(CONFIG=tmp_path / "c.toml")
    assert all(part in line for part in ["c.toml", *told]), line
    assert "hunter2" not in line
