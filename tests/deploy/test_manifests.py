"""The plain manifests, the compose file and the examples."""

import json

import pytest

from tests.deploy.cluster import accepted, as_pod
from tests.deploy.environments import (
    COMPOSE,
    COMPOSE_INPUT,
    DEPLOY,
    EXAMPLES,
    MANIFESTS,
    SIDECARS,
    container_environment,
    documents,
    example_environment,
    expand,
    image_environment,
    pod_spec,
    sidecar_pod,
)
from tests.deploy.programs import TOOLS, attempt, check_offline, run
from tests.support.replica import embed_all, inputs, when_full
from tests.support.valkey import RedisServer
from tests.support.watching import fetch


def each(paths):
    return pytest.mark.parametrize("path", paths, ids=lambda path: path.stem)


@each(MANIFESTS)
def test_a_manifest_is_accepted_and_its_pod_is_restricted(cluster, path):
    objects = documents(path.read_text())
    objects += [as_pod(each) for each in objects if "template" in each["spec"]]
    assert accepted(cluster.submit(*objects)).count("created") == len(objects)


@pytest.mark.parametrize(
    ("right", "wrong", "refusal"),
    [
        ("runAsNonRoot: true", "runAsNonRoot: false", 'violates PodSecurity "restricted'),
        ("drop: [ALL]", "drop: []", 'violates PodSecurity "restricted'),
        ("restartPolicy: Always", "", "without restartPolicy=Always"),
        ("livenessProbe", "livenesProbe", "unknown field"),
    ],
)
def test_the_server_refuses_a_spoilt_sidecar(cluster, right, wrong, refusal):
    [workload] = documents(SIDECARS[0].read_text().replace(right, wrong, 1))
    done = cluster.submit(as_pod(workload))
    assert done.returncode and refusal in done.stderr


@each(SIDECARS)
def test_a_sidecars_environment_passes_the_check(path):
    check_offline(container_environment(sidecar_pod(path)["initContainers"][0]))


@each(SIDECARS)
async def test_a_sidecar_is_scraped_by_its_annotations_or_by_the_pod_monitor(path, launch):
    [workload] = documents(path.read_text())
    [monitor] = documents((DEPLOY / "monitoring" / "podmonitor.yaml").read_text())
    [sidecar], [scraped] = (
        sidecar_pod(path)["initContainers"],
        monitor["spec"]["podMetricsEndpoints"],
    )
    annotations = workload["spec"]["template"]["metadata"]["annotations"]
    ports = {port["name"]: str(port["containerPort"]) for port in sidecar["ports"]}
    listens = container_environment(sidecar)["BATCHGATE_ADMIN_LISTEN"]
    replica = await launch()
    assert (annotations["prometheus.io/scrape"], monitor["spec"]["selector"]) == ("true", {})
    for port, route in [
        (annotations["prometheus.io/port"], annotations["prometheus.io/path"]),
        (ports[scraped["port"]], scraped["path"]),
    ]:
        assert listens == f"0.0.0.0:{port}"
        assert "batchgate_held_bytes" in await fetch(replica, route)


@each(EXAMPLES)
def test_an_example_passes_the_check(path):
    check_offline(example_environment(path))


async def test_two_sidecars_share_a_batch_through_the_manifests_redis(launch, upstream, tmp_path):
    deployment, service = documents((DEPLOY / "kubernetes" / "redis.yaml").read_text())
    [redis] = pod_spec(deployment)["containers"]
    flags = [expand(word, container_environment(redis)) for word in redis["args"]]
    server = await RedisServer(tmp_path, *flags).start()
    in_cluster = f"{service['metadata']['name']}:{service['spec']['ports'][0]['port']}"
    try:
        replicas = []
        for path in SIDECARS:
            environ = container_environment(sidecar_pod(path)["initContainers"][0])
            assert environ["BATCHGATE_REDIS_URL"].endswith(in_cluster)
            url = environ["BATCHGATE_REDIS_URL"].replace(in_cluster, f"127.0.0.1:{server.port}")
            environ |= {
                "BATCHGATE_REDIS_URL": url,
                "BATCHGATE_UPSTREAM_URL": upstream.url,
                "BATCHGATE_LISTEN": "127.0.0.1:0",
                "BATCHGATE_ADMIN_LISTEN": "127.0.0.1:0",
            }
            replicas.append(await launch(environ=environ, **when_full(2)))
        await embed_all(replicas, inputs(2))
        assert len(upstream.calls) == 1
    finally:
        server.kill()


COMPOSE_CONFIG = [TOOLS / "docker-compose", "-f", COMPOSE, "config", "--format", "json"]


def test_compose_accepts_the_file_and_its_environments_pass_the_check(tmp_path):
    printed = run(*COMPOSE_CONFIG, env=COMPOSE_INPUT | {"HOME": str(tmp_path)})
    services = json.loads(printed)["services"]
    assert set(services) == {"gateway-a", "gateway-b", "redis"}
    for name in ("gateway-a", "gateway-b"):
        check_offline(image_environment() | services[name]["environment"])


@pytest.mark.parametrize("missing", COMPOSE_INPUT)
def test_compose_names_a_missing_variable(missing, tmp_path):
    done = attempt(*COMPOSE_CONFIG, env=COMPOSE_INPUT | {missing: "", "HOME": str(tmp_path)})
    assert done.returncode and missing in done.stderr
