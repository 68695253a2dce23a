"""Quotes that an env file leaves around a value."""

import pytest

from gateway.config.settings import DEFINITIONS, load_settings, unknown_variables

PLAIN = {each.variable: each.default for each in DEFINITIONS if each.default} | {
    "BATCHGATE_UPSTREAM_URL": "http://localhost/v1",
    "BATCHGATE_REDIS_URL": "redis://localhost",
    "BATCHGATE_CONFIG": "teams.toml",
    "BATCHGATE_IGNORE_HEADERS": "x-a,x-b",
    "BATCHGATE_MAX_IN_FLIGHT": "",
}


@pytest.mark.parametrize("quote", "\"'")
def test_they_are_removed_from_all_but_keys(tmp_path, quote):
    (tmp_path / "key").write_text("sk-held")
    plain = PLAIN | {"BATCHGATE_UPSTREAM_API_KEY_FILE": str(tmp_path / "key")}
    quoted = {name: quote + value + quote for name, value in plain.items()}
    assert (load_settings(quoted), unknown_variables(quoted)) == (load_settings(plain), [])


def test_each_entry_of_a_list_may_have_its_own():
    settings = load_settings(PLAIN | {"BATCHGATE_ALLOW_PATHS": '"/a", "/b"'})
    assert settings.allow_paths == ("/a", "/b")


def test_a_key_keeps_them_and_is_reported_without_being_shown():
    names = ["BATCHGATE_FLEET_SECRET", "BATCHGATE_UPSTREAM_API_KEY", "TEAM_KEY"]
    environ = PLAIN | dict.fromkeys(names, '"hunter2"')
    settings, warnings = load_settings(environ), unknown_variables(environ, ["TEAM_KEY"])
    assert settings.fleet_secret == settings.upstream_api_key == '"hunter2"'
    assert [warning.split()[0] for warning in warnings] == names
    assert "hunter2" not in str(warnings)
