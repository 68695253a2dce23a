"""Released settings and config files load, and `batchgate check` reads them as the release did."""

import re

import pytest

from tests.compatibility.record import RELEASED, assert_kept

URL = {"BATCHGATE_UPSTREAM_URL": "http://127.0.0.1:8000"}
NAMED_KEYS = {
    name: f"example-{name}"
    for name in ("CHAT_KEY", "SEARCH_KEY", "BACKFILL_KEY", "FULL_KEY", "FULL_UPSTREAM_KEY")
}
SECRETS = ("BATCHGATE_UPSTREAM_API_KEY", "BATCHGATE_REDIS_URL", "BATCHGATE_FLEET_SECRET")
KINDS = (
    "auto openai azure anthropic gemini mistral cohere voyage vllm sglang tei llamacpp ollama "
    "generic"
)
COMPOSITE_MODES = "off request auto always"


def variables_in(name):
    text = (RELEASED / "config" / f"{name}.env").read_text()
    return dict(re.findall(r"^(\w+)=(.*)$", text, re.MULTILINE))


def as_flags(variables):
    return [
        f"--{name.removeprefix('BATCHGATE_').lower().replace('_', '-')}={value}"
        for name, value in variables.items()
    ]


@pytest.fixture
def check(batchgate, monkeypatch):
    """The effective configuration, as `batchgate check --offline` prints it."""
    monkeypatch.chdir(RELEASED)

    def run(*flags, **variables):
        status, out, err = batchgate("check", "--offline", *flags, **variables)
        assert (status, err) == (0, "")
        sections = {}
        for line in out.splitlines():
            if not line.startswith(" "):
                section = sections[line.split()[0].lower()] = {}
            elif entry := re.fullmatch(r" +'(.+?)': (.*)", line):
                section[entry[1]] = dict(re.findall(r"(\w+)=(\S+)", entry[2]))
            else:
                name, _, value = line.strip().partition(" ")
                section[name] = value.strip()
        return sections

    return run


def test_the_defaults(check):
    assert_kept("configs", "defaults", check(**URL))


@pytest.mark.parametrize("name", ["classification", "embeddings", "shared-gpu", "every-setting"])
def test_a_released_config_means_the_same(check, name):
    assert_kept("configs", name, check(**variables_in(name), **NAMED_KEYS))


def test_every_setting_is_also_a_flag(check):
    flags = as_flags(variables_in("every-setting"))
    assert_kept("configs", "every-setting", check(*flags, **NAMED_KEYS))


def test_every_secret_can_come_from_a_file(check, tmp_path):
    def from_files(variables, names):
        for name in names:
            (tmp_path / name).write_text(variables[name] + "\n")
        rest = {name: value for name, value in variables.items() if name not in names}
        return rest | {f"{name}_FILE": tmp_path / name for name in names}

    settings = from_files(variables_in("every-setting"), SECRETS)
    keys = from_files(NAMED_KEYS, NAMED_KEYS)
    assert_kept("configs", "every-setting", check(**settings, **keys))
    assert_kept("configs", "every-setting", check(*as_flags(settings), **keys))


@pytest.mark.parametrize(
    ("setting", "choices"),
    [
        ("UPSTREAM_KIND", KINDS),
        ("COMPOSITE", COMPOSITE_MODES),
        ("LOG_LEVEL", "debug info warning error"),
        ("LOG_FORMAT", "auto json console"),
    ],
)
def test_a_setting_takes_its_released_choices(check, setting, choices):
    variable = f"BATCHGATE_{setting}"
    for choice in choices.split():
        assert check(**URL, **{variable: choice})["settings"][variable] == choice


@pytest.mark.parametrize(
    ("section", "key", "choices"),
    [
        ("tenants", "max_priority", "high normal low"),
        ("tenants", "composite", COMPOSITE_MODES),
        ("upstreams", "kind", KINDS.removeprefix("auto")),
        ("upstreams", "keep_warm_route", "chat completions embeddings messages"),
    ],
)
def test_a_config_key_takes_its_released_choices(check, tmp_path, section, key, choices):
    required = 'url = "http://127.0.0.1:8001"\nkeep_warm_s = 60\nkeep_warm_model = "m"\n'
    rest, path = required if section == "upstreams" else "", tmp_path / "config.toml"
    path.write_text("".join(f'[{section}.{c}]\n{key} = "{c}"\n{rest}' for c in choices.split()))
    entries = check(**URL, BATCHGATE_CONFIG=path)[section]
    assert [entries[choice][key] for choice in choices.split()] == choices.split()
