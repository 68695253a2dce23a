"""The shipped examples and manifests, against the gateway's own validation."""

import json
import re
import subprocess

import pytest

from gateway.config.file import load_config
from gateway.config.settings import DEFINITIONS, SettingError, load_settings, unknown_variables
from tests.deploy.environments import (
    CHART,
    EXAMPLES,
    PROJECT,
    SIDECARS,
    TENANT_KEYS,
    compose_gateways,
    container_environment,
    example_environment,
    sidecar_pod,
)
from tests.support.replica import LONG_PROMPT, chat_all, inputs


def load(environ):
    settings = load_settings(environ)
    config = load_config(settings, environ)
    assert unknown_variables(environ, config.variables) == []
    return settings, config


@pytest.fixture
def example(monkeypatch):
    monkeypatch.chdir(PROJECT)
    return lambda name: example_environment(PROJECT / "config" / f"{name}.env")


@pytest.mark.parametrize("path", EXAMPLES, ids=lambda path: path.stem)
def test_an_example_loads_as_a_shell_reads_it(path, example):
    script = ["sh", "-c", 'set -a; . "$0"; env', path]
    printed = subprocess.run(script, env=TENANT_KEYS, capture_output=True, text=True, check=True)
    environ = dict(line.split("=", 1) for line in printed.stdout.splitlines())
    load(environ)
    assert example(path.stem).items() <= environ.items()
    switched_off = re.findall(r"^#(\w+)=", path.read_text(), re.MULTILINE)
    assert unknown_variables(switched_off) == []


def test_the_embeddings_example_has_a_request_cap(example):
    _, config = load(example("embeddings"))
    default = config.upstreams["default"]
    assert (default.profile.kind, default.rpm, default.holds_key) == ("openai", 3000, False)


def test_the_shared_gpu_example_reserves_slots_for_one_tenant(example):
    _, config = load(example("shared-gpu"))
    assert all(tenant.key_sha256 for tenant in config.tenants.values())
    assert [n for n, tenant in config.tenants.items() if tenant.max_priority == "high"] == ["chat"]
    assert config.upstreams["default"].reserved_high


def test_the_shared_gpu_example_holds_no_key_of_its_own(example):
    with pytest.raises(SettingError, match="CHAT_KEY is not set"):
        load(example("shared-gpu") | {"CHAT_KEY": ""})


async def test_the_classification_example_merges_short_answers(example, launch):
    environ = example("classification")
    del environ["BATCHGATE_UPSTREAM_URL"]
    replica = await launch(environ=environ)
    replies = await chat_all(replica, inputs(24), {"max_tokens": 8}, system=LONG_PROMPT)
    assert "composite" in {reply.mode for reply in replies}


@pytest.mark.parametrize("path", SIDECARS, ids=lambda path: path.stem)
def test_a_sidecar_is_private_yet_reachable_by_its_probes(path):
    pod = sidecar_pod(path)
    [sidecar], [app] = pod["initContainers"], pod["containers"]
    settings, _ = load(container_environment(sidecar))
    assert sidecar["restartPolicy"] == "Always"
    assert settings.listen.is_loopback
    assert not settings.admin_listen.is_loopback
    for probe in ("startupProbe", "livenessProbe"):
        assert sidecar[probe]["httpGet"]["port"] == settings.admin_listen.port
    assert container_environment(app)["OPENAI_BASE_URL"] == f"http://{settings.listen}/v1"
    assert settings.redis_url and settings.fleet_secret
    assert 30 + settings.drain_timeout_s < pod["terminationGracePeriodSeconds"]


def test_the_compose_gateways_form_one_fleet():
    first, second = gateways = compose_gateways()
    assert first["environment"] == second["environment"]
    settings, _ = load(first["environment"])
    assert settings.redis_url and settings.fleet_secret
    assert not settings.listen.is_loopback
    for gateway in gateways:
        assert settings.drain_timeout_s < int(gateway["stop_grace_period"].removesuffix("s"))
        published = [re.fullmatch(r"127\.0\.0\.1:\d+:(\d+)", port) for port in gateway["ports"]]
        assert [int(p[1]) for p in published] == [settings.listen.port, settings.admin_listen.port]


def test_the_charts_schema_lists_every_setting():
    schema = json.loads((CHART / "values.schema.json").read_text())["properties"]
    listed = schema["env"]["propertyNames"]["then"]["enum"]
    set_by_chart = schema["secretEnv"]["propertyNames"]["not"]["enum"]
    # The Redis URL is listed, with a pattern that keeps a password out.
    expected = {"BATCHGATE_REDIS_URL"} | {
        setting.variable + ("_FILE" if setting.secret else "") for setting in DEFINITIONS
    }
    assert {*listed, *set_by_chart} == expected
