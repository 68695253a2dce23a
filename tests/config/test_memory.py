"""The memory bound, and the limits in deploy/ that follow from it."""

import pytest
import yaml

from gateway.config.memory import memory_bound_mb
from gateway.config.settings import load_settings
from tests.deploy import environments as shipped

UPSTREAM = {"BATCHGATE_UPSTREAM_URL": "http://127.0.0.1:8000"}


@pytest.mark.parametrize(
    ("chosen", "bound_mb"),
    [
        ({"MAX_QUEUED_MB": 64, "MAX_BODY_MB": 32}, 384),
        ({"MAX_QUEUED_MB": 1, "MAX_BODY_MB": 32}, 256),
        ({"MAX_QUEUED_MB": 64, "CACHE_TTL_S": 1, "CACHE_MB": 10}, 404),
    ],
)
def test_the_bound_with_two_upstreams(chosen, bound_mb):
    settings = load_settings(UPSTREAM | {f"BATCHGATE_{n}": str(v) for n, v in chosen.items()})
    assert memory_bound_mb(settings, upstreams=2) == bound_mb


def shipped_limits():
    values = yaml.safe_load((shipped.CHART / "values.yaml").read_text())
    yield UPSTREAM | values["env"], values["resources"]["limits"]["memory"].removesuffix("Mi")
    for path in shipped.SIDECARS:
        [container] = shipped.sidecar_pod(path)["initContainers"]
        limit = container["resources"]["limits"]["memory"]
        yield shipped.container_environment(container), limit.removesuffix("Mi")
    for service in shipped.compose_gateways():
        yield service["environment"], service["mem_limit"].removesuffix("m")


@pytest.mark.parametrize(("environ", "limit_mb"), list(shipped_limits()))
def test_each_shipped_limit_is_a_third_above_the_bound(environ, limit_mb):
    assert int(limit_mb) == round(memory_bound_mb(load_settings(environ)) * 4 / 3)
