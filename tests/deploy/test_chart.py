import json

import pytest
import yaml

from gateway.config.file import key_digest
from gateway.config.settings import load_settings
from tests.deploy.cluster import accepted, as_pod
from tests.deploy.environments import CHART, PROJECT, container_environment, documents, pod_spec
from tests.deploy.programs import check_offline
from tests.support.waiting import until

URL = {"BATCHGATE_UPSTREAM_URL": "http://vllm:8000"}
FLEET = {
    "env": URL
    | {
        "BATCHGATE_REDIS_URL": "redis://:$(REDIS_PASSWORD)@batchgate-redis:6379",
        "BATCHGATE_UPSTREAM_URL": "dns+http://vllm-headless:8000",
        "BATCHGATE_ENDPOINT_MAX_IN_FLIGHT": 64,
        "BATCHGATE_RETRIES": 2,
        "BATCHGATE_UPSTREAM_TPM": 2_000_000,
        "BATCHGATE_MAX_WAIT_MS": 2.5,
        "BATCHGATE_ADAPTIVE": False,
    },
    "secretEnv": {
        "REDIS_PASSWORD": {"name": "batchgate", "key": "redis-password"},
        "SEARCH_KEY": {"name": "batchgate", "key": "search-key"},
        "BATCHGATE_FLEET_SECRET": {"name": "batchgate", "key": "fleet-secret"},
        "BATCHGATE_UPSTREAM_API_KEY": {"name": "batchgate", "key": "upstream-api-key"},
    },
    "config": '  # {{ not a template }}\n[tenants."süd: <1>"]\nkey_env = "SEARCH_KEY"\n',
    "autoscaling": {"enabled": True},
    "serviceMonitor": {"enabled": True, "labels": {"release": "monitoring"}},
    "networkPolicy": {"enabled": True, "adminFrom": [{"namespaceSelector": {}}]},
}
CUSTOM = {
    "image": {"repository": "team/batchgate", "tag": "1"},
    "imagePullSecrets": [{"name": "pull"}],
    "env": URL,
    "existingConfigMap": "tenants",
    "replicas": 1,
    "disruptionBudget": {"enabled": False},
    "preStopSeconds": 0,
    "drainSeconds": 30,
    "listenHost": "[::]",
    "service": {"type": "NodePort", "port": 80, "annotations": {"a": "b"}},
    "networkPolicy": {"enabled": True, "proxyFrom": [{"podSelector": {}}]},
    "podLabels": {"team": "ml"},
    "podAnnotations": {"a": "true"},
    "nodeSelector": {"pool": "cpu"},
    "tolerations": [{"operator": "Exists"}],
    "priorityClassName": "system-cluster-critical",
    "extraVolumes": [{"name": "ca", "secret": {"secretName": "ca"}}],
    "extraVolumeMounts": [{"name": "ca", "mountPath": "/etc/ca"}],
}
each_value_set = pytest.mark.parametrize(
    "values", [{"env": URL}, FLEET, CUSTOM], ids=["least", "fleet", "custom"]
)

# It stands in for the Prometheus Operator's definition, and checks no field.
MONITOR_DEFINITION = """
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata: {name: servicemonitors.monitoring.coreos.com}
spec:
  group: monitoring.coreos.com
  scope: Namespaced
  names: {kind: ServiceMonitor, plural: servicemonitors}
  versions:
    - name: v1
      served: true
      storage: true
      schema: {openAPIV3Schema: {type: object, x-kubernetes-preserve-unknown-fields: true}}
"""


@pytest.fixture(scope="module", autouse=True)
def monitor_definition(cluster):
    accepted(cluster.kubectl("create", "-f", "-", objects=documents(MONITOR_DEFINITION)))
    accepted(cluster.kubectl("wait", "--for=condition=Established", "crd", "--all"))


@pytest.fixture
def helm(cluster, tmp_path):
    def call(values, *words):
        (tmp_path / "values.json").write_text(json.dumps(values))
        return cluster.helm(*words, CHART, "-f", tmp_path / "values.json")

    return call


@pytest.fixture
def render(helm):
    """The rendered objects by kind, or by port name for the Services."""

    def call(values, release="batchgate"):
        return {
            made["spec"]["ports"][0]["name"] if made["kind"] == "Service" else made["kind"]: made
            for made in documents(accepted(helm(values, "template", release)))
        }

    return call


def gateway_of(made):
    return pod_spec(made["Deployment"])["containers"][0]


@each_value_set
def test_the_chart_is_accepted_and_its_pod_is_restricted(cluster, helm, render, values):
    accepted(helm(values, "lint", "--strict"))
    made = render(values, release="r" * 53)
    created = accepted(cluster.submit(*made.values(), as_pod(made["Deployment"])))
    assert created.count("created") == len(made) + 1


def test_the_server_refuses_the_charts_pod_with_a_host_folder(cluster, render):
    made = render({"env": URL, "extraVolumes": [{"name": "host", "hostPath": {"path": "/tmp"}}]})
    assert 'violates PodSecurity "restricted' in cluster.submit(as_pod(made["Deployment"])).stderr


@each_value_set
def test_the_environment_passes_the_check_and_fits_the_pod(render, values, tmp_path):
    made = render(values)
    gateway = gateway_of(made)
    environ = container_environment(gateway)
    if "BATCHGATE_CONFIG" in environ:
        path = environ["BATCHGATE_CONFIG"] = tmp_path / "batchgate.toml"
        path.write_text(made["ConfigMap"]["data"][path.name] if "config" in values else "")
    check_offline(environ)
    settings = load_settings({name: str(value) for name, value in environ.items()})
    ports = {port["name"]: port["containerPort"] for port in gateway["ports"]}
    assert ports == {"proxy": settings.listen.port, "admin": settings.admin_listen.port}
    pause_s = gateway["lifecycle"]["preStop"]["sleep"]["seconds"] if "lifecycle" in gateway else 0
    assert pause_s == values.get("preStopSeconds", 10)
    grace_s = pod_spec(made["Deployment"])["terminationGracePeriodSeconds"]
    assert pause_s + settings.drain_timeout_s < grace_s


def test_the_documented_values_are_accepted(cluster, render):
    page = (PROJECT / "docs" / "deploy.md").read_text()
    made = render(yaml.safe_load(page.partition("```yaml\n")[2].partition("```")[0]))
    accepted(cluster.submit(*made.values()))


def test_only_the_monitor_is_given_the_admin_port(render):
    made = render(FLEET)
    wanted = made["ServiceMonitor"]["spec"]["selector"]["matchLabels"].items()
    assert wanted <= made["admin"]["metadata"]["labels"].items()
    assert not wanted <= made["proxy"]["metadata"]["labels"].items()
    assert made["ServiceMonitor"]["spec"]["endpoints"][0]["port"] == "admin"
    assert [port["targetPort"] for port in made["proxy"]["spec"]["ports"]] == ["proxy"]
    assert "admin" not in render({"env": URL})


def test_a_release_installs_upgrades_and_warns_when_it_has_no_redis(cluster, helm):
    assert "WARNING" in accepted(helm({"env": URL}, "install", "live"))
    assert "WARNING" not in accepted(helm(FLEET, "upgrade", "live"))
    accepted(cluster.kubectl("get", "horizontalpodautoscaler,configmap", "live-batchgate"))
    accepted(cluster.helm("uninstall", "live"))


@pytest.mark.parametrize(
    ("values", "named"),
    [
        ({"env": {}}, "BATCHGATE_UPSTREAM_URL is not set"),
        ({"replica": 3}, "replica"),
        ({"env": URL | {"BATCHGATE_MAX_WAIT": 5}}, "BATCHGATE_MAX_WAIT"),
        ({"env": URL | {"BATCHGATE_UPSTREAM_API_KEY": "key"}}, "BATCHGATE_UPSTREAM_API_KEY"),
        ({"env": URL | {"BATCHGATE_REDIS_URL": "redis://:word@redis"}}, "BATCHGATE_REDIS_URL"),
        ({"env": URL | {"BATCHGATE_DRAIN_TIMEOUT_S": 5}}, "BATCHGATE_DRAIN_TIMEOUT_S"),
        ({"secretEnv": {"BATCHGATE_UPSTREAM_URL": {"name": "a", "key": "b"}}}, "in both"),
        ({"config": "#", "existingConfigMap": "mine"}, "both set"),
    ],
)
def test_a_mistake_in_the_values_is_named(helm, values, named):
    done = helm({"env": URL} | values, "template")
    assert done.returncode and named in done.stderr


def project_config_map(folder, version, data):
    """Lays files out as the kubelet does: a new folder, then one link swapped."""
    (folder / version).mkdir()
    for name, text in data.items():
        (folder / version / name).write_text(text)
        if not (folder / name).is_symlink():
            (folder / name).symlink_to(f"..data/{name}")
    (folder / "..next").symlink_to(version)
    (folder / "..next").replace(folder / "..data")


async def test_a_changed_config_reaches_a_running_gateway(render, launch, tmp_path):
    before, after = (
        render({"env": URL, "config": f'[tenants.a]\nkey_sha256 = ["{key_digest(key)}"]'})
        for key in ("old", "new")
    )
    assert before["Deployment"] == after["Deployment"]
    [mount] = gateway_of(before)["volumeMounts"]
    assert "subPath" not in mount
    path = container_environment(gateway_of(before))["BATCHGATE_CONFIG"]
    project_config_map(tmp_path, "..1", before["ConfigMap"]["data"])
    replica = await launch(
        environ={"BATCHGATE_CONFIG": path.replace(mount["mountPath"], str(tmp_path))}
    )

    async def takes_the_new_key():
        return (await replica.embed("text", key="new")).status == 200

    assert not await takes_the_new_key()
    project_config_map(tmp_path, "..2", after["ConfigMap"]["data"])
    await until(takes_the_new_key)
