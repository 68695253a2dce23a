import asyncio
import contextlib
import json
import re
from pathlib import Path

import pytest
import yaml

from gateway.config.file import key_digest
from gateway.config.settings import load_settings
from tests.deploy.cluster import accepted, as_pod
from tests.deploy.environments import (
    CHART,
    PROJECT,
    SECRET,
    container_environment,
    dockerfile_steps,
    documents,
    pod_spec,
)
from tests.deploy.programs import check_offline
from tests.support.certificates import Certificates, first_of
from tests.support.jobs import Client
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
HELPER = {
    "image": "helper:1",
    "securityContext": {"allowPrivilegeEscalation": False, "capabilities": {"drop": ["ALL"]}},
}
DIGEST = "sha256:" + "ab" * 32
PUBLIC = {
    "image": {"repository": "team/batchgate", "digest": DIGEST},
    "env": URL,
    "envFrom": [{"secretRef": {"name": "tenant-keys"}}],
    "tls": {"secretName": "certificate"},
    "adminToken": {"name": "batchgate", "key": "admin-token"},
    "jobStore": {"postgresUrl": {"name": "batchgate", "key": "postgres-url"}},
    "ingress": {
        "enabled": True,
        "className": "traefik",
        "annotations": {"a": "true"},
        "hosts": ["llm.example.com", "*.llm.example.com"],
        "tls": [{"hosts": ["llm.example.com"], "secretName": "outer"}],
    },
    "serviceAccount": {"create": True, "annotations": {"a": "b"}, "automountToken": True},
    "serviceMonitor": {"enabled": True},
    "extraContainers": [{"name": "agent", **HELPER}],
    "extraInitContainers": [{"name": "database-proxy", "restartPolicy": "Always", **HELPER}],
}
VOLUME = {"env": URL, "replicas": 1, "jobStore": {"volume": {"enabled": True}}}
VALUE_SETS = {"least": {"env": URL}, "fleet": FLEET, "custom": CUSTOM}
VALUE_SETS |= {"public": PUBLIC, "volume": VOLUME}
each_value_set = pytest.mark.parametrize("values", VALUE_SETS.values(), ids=VALUE_SETS)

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


@pytest.fixture
def mounted(tmp_path):
    """Gives the gateway's environment, with each volume laid out in a folder of its own."""
    files = Certificates(tmp_path)
    pair = {path.name: path.read_text() for path in (files.cert, files.key)}

    def content(made, volume):
        if secret := volume.get("secret"):
            data = pair if secret["secretName"] == "certificate" else SECRET
            items = secret.get("items", [{"key": key, "path": key} for key in data])
            return {item["path"]: data[item["key"]] for item in items}
        if "configMap" in volume:
            return made["ConfigMap"]["data"] if "ConfigMap" in made else {"batchgate.toml": ""}
        return {}

    def lay_out(made):
        gateway, environ = gateway_of(made), container_environment(gateway_of(made))
        volumes = {each["name"]: each for each in pod_spec(made["Deployment"]).get("volumes", [])}
        for mount in gateway.get("volumeMounts", []):
            assert "subPath" not in mount
            (folder := tmp_path / mount["name"]).mkdir()
            project_volume(folder, "..1", content(made, volumes[mount["name"]]))
            for name, value in environ.items():
                if Path(value).is_relative_to(mount["mountPath"]):
                    environ[name] = str(folder / Path(value).relative_to(mount["mountPath"]))
        return environ

    lay_out.certificates = files
    return lay_out


def project_volume(folder, version, data):
    """Lays files out as the kubelet does: a new folder, then one link swapped."""
    (folder / version).mkdir()
    for name, text in data.items():
        (folder / version / name).write_text(text)
        if not (folder / name).is_symlink():
            (folder / name).symlink_to(f"..data/{name}")
    (folder / "..next").symlink_to(version)
    (folder / "..next").replace(folder / "..data")


@pytest.fixture
def launch_pod(launch, mounted, upstream):
    """A gateway with the rendered pod's environment and files, moved to loopback."""

    def start(made, **changed):
        here = {"LISTEN": "127.0.0.1:0", "ADMIN_LISTEN": "127.0.0.1:0"}
        here |= {"UPSTREAM_URL": upstream.url, **changed}
        return launch(environ=mounted(made) | {f"BATCHGATE_{n}": v for n, v in here.items()})

    return start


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
def test_the_environment_passes_the_check_and_fits_the_pod(render, mounted, values):
    made = render(values)
    gateway, environ = gateway_of(made), mounted(made)
    check_offline(environ)
    settings = load_settings(environ)
    ports = {port["name"]: port["containerPort"] for port in gateway["ports"]}
    assert ports == {"proxy": settings.listen.port, "admin": settings.admin_listen.port}
    pause_s = gateway["lifecycle"]["preStop"]["sleep"]["seconds"] if "lifecycle" in gateway else 0
    assert pause_s == values.get("preStopSeconds", 10)
    grace_s = pod_spec(made["Deployment"])["terminationGracePeriodSeconds"]
    assert pause_s + settings.drain_timeout_s < grace_s


def test_the_documented_values_are_accepted(cluster, render):
    page = (PROJECT / "docs" / "deploy.md").read_text()
    first, *additions = map(yaml.safe_load, re.findall(r"```yaml\n(.*?)```", page, re.DOTALL))
    for addition in ({}, *additions):
        made = render(first | addition)
        accepted(cluster.submit(*made.values(), as_pod(made["Deployment"])))


@pytest.mark.parametrize("values", [{"env": URL}, FLEET, CUSTOM], ids=["least", "fleet", "custom"])
def test_values_reused_from_the_first_chart_need_none_of_the_later_ones(render, values):
    """`helm upgrade --reuse-values` leaves the newer chart's defaults out, as null does."""
    later = ("envFrom", "tls", "adminToken", "jobStore", "ingress", "serviceAccount")
    without = dict.fromkeys((*later, "extraContainers", "extraInitContainers"))
    without["image"] = values.get("image", {}) | {"digest": None}
    assert render(values | without) == render(values)


def test_a_volume_that_is_added_to_reused_values_is_writable(render):
    volume = {"enabled": True, "fsGroup": None}
    assert render(VOLUME | {"jobStore": {"volume": volume}}) == render(VOLUME)


def test_the_hooks_reach_the_pod(render):
    made = render(PUBLIC)
    pod, gateway = pod_spec(made["Deployment"]), gateway_of(made)
    assert (gateway["image"], gateway["envFrom"]) == (f"team/batchgate@{DIGEST}", PUBLIC["envFrom"])
    assert pod["containers"][1:] == PUBLIC["extraContainers"]
    assert pod["initContainers"] == PUBLIC["extraInitContainers"]
    assert pod["serviceAccountName"] == made["ServiceAccount"]["metadata"]["name"]
    assert pod["automountServiceAccountToken"]
    backend = {"name": made["proxy"]["metadata"]["name"], "port": {"name": "proxy"}}
    rules = made["Ingress"]["spec"]["rules"]
    assert [rule["host"] for rule in rules] == PUBLIC["ingress"]["hosts"]
    assert all(rule["http"]["paths"][0]["backend"]["service"] == backend for rule in rules)


def test_an_account_and_settings_of_the_users_own(render):
    made = render({"envFrom": [{"configMapRef": {"name": "a"}}], "serviceAccount": {"name": "own"}})
    pod = pod_spec(made["Deployment"])
    assert (pod["serviceAccountName"], pod["automountServiceAccountToken"]) == ("own", False)
    assert "ServiceAccount" not in made


async def test_with_https_and_a_token_the_probes_and_the_monitor_get_in(
    render, launch_pod, mounted, http, tmp_path
):
    made, files = render(PUBLIC), mounted.certificates
    replica = await launch_pod(made, JOB_STORE="")

    async def status(route, token=None):
        assert route["port"] == "admin" and "scheme" not in route
        headers = {"Authorization": f"Bearer {token}"} if token else {}
        async with http.get(replica.admin + route["path"], headers=headers) as reply:
            return reply.status

    async def presented():
        address = replica.gateway.proxy.address
        _, writer = await asyncio.open_connection(*address, ssl=files.trust())
        with contextlib.closing(writer):
            return writer.get_extra_info("ssl_object").getpeercert(binary_form=True)

    for probe in ("startupProbe", "readinessProbe", "livenessProbe"):
        assert await status(gateway_of(made)[probe]["httpGet"]) == 200
    [scraped] = made["ServiceMonitor"]["spec"]["endpoints"]
    token = SECRET[scraped["authorization"]["credentials"]["key"]]
    assert (await status(scraped), await status(scraped, token)) == (401, 200)
    assert made["proxy"]["spec"]["ports"][0]["appProtocol"] == "https"
    assert await presented() == files.serving

    chain, key = files.issue()
    pair = {"tls.crt": chain.decode(), "tls.key": key.decode()}
    project_volume(tmp_path / "batchgate-tls", "..2", pair)
    project_volume(tmp_path / "batchgate-admin", "..2", {"token": "new"})

    async def has_renewed():
        return (await presented(), await status(scraped, "new")) == (first_of(chain), 200)

    await until(has_renewed)


async def test_a_batch_is_kept_on_the_volume(render, launch_pod, tmp_path):
    made = render(VOLUME)
    client = Client((await launch_pod(made)).url, "sk-a")
    assert await client.run(["first", "second"]) == {}
    await client.sdk.close()
    pod = pod_spec(made["Deployment"])
    [volume] = [each for each in pod["volumes"] if "persistentVolumeClaim" in each]
    claim = made["PersistentVolumeClaim"]["metadata"]
    assert (tmp_path / volume["name"] / "jobs.db").exists()
    assert volume["persistentVolumeClaim"]["claimName"] == claim["name"]
    assert claim["annotations"] == {"helm.sh/resource-policy": "keep"}
    assert dict(dockerfile_steps())["USER"].endswith(f":{pod['securityContext']['fsGroup']}")
    assert made["Deployment"]["spec"]["strategy"]["rollingUpdate"]["maxSurge"] == 0


def test_a_claim_of_the_users_own_in_a_cluster_that_assigns_groups(render):
    volume = {"enabled": True, "existingClaim": "own", "fsGroup": 0}
    made = render(VOLUME | {"jobStore": {"volume": volume}})
    pod = pod_spec(made["Deployment"])
    assert {"claimName": "own"} in [each.get("persistentVolumeClaim") for each in pod["volumes"]]
    assert "PersistentVolumeClaim" not in made and "fsGroup" not in pod["securityContext"]


@pytest.mark.parametrize(
    "values",
    [PUBLIC, {"env": URL, "secretEnv": {"BATCHGATE_JOB_STORE": PUBLIC["jobStore"]["postgresUrl"]}}],
    ids=["jobStore", "secretEnv"],
)
def test_with_postgres_uploads_have_a_folder_to_wait_in(render, mounted, tmp_path, values):
    made = render(values)
    environ = mounted(made)
    assert environ["BATCHGATE_JOB_STORE"] == SECRET["postgres-url"]
    volume = {"name": str(Path(environ["TMPDIR"]).relative_to(tmp_path)), "emptyDir": {}}
    assert volume in pod_spec(made["Deployment"])["volumes"]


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
    accepted(helm(VOLUME, "upgrade", "live"))
    assert "https://live-batchgate" in accepted(helm(PUBLIC, "upgrade", "live"))
    accepted(cluster.helm("uninstall", "live"))
    accepted(cluster.kubectl("get", "persistentvolumeclaim", "live-batchgate-jobs"))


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
        ({"env": URL | {"BATCHGATE_ADMIN_TOKEN": "token"}}, "BATCHGATE_ADMIN_TOKEN"),
        ({"env": URL | {"BATCHGATE_JOB_STORE": "postgresql://a:b@c"}}, "BATCHGATE_JOB_STORE"),
        ({"image": {"digest": "abc"}}, "digest"),
        ({"adminToken": {"name": "batchgate"}}, "adminToken"),
        ({"ingress": {"enabled": True}}, "ingress.hosts is empty"),
        ({"extraContainers": [{"name": "a"}]}, "image"),
        (VOLUME | {"replicas": 2}, "for one pod"),
        (VOLUME | {"autoscaling": {"enabled": True}}, "for one pod"),
        (VOLUME | {"jobStore": VOLUME["jobStore"] | PUBLIC["jobStore"]}, "both set"),
        (PUBLIC | {"env": URL | {"BATCHGATE_TLS_KEY_FILE": "/a"}}, "the value tls"),
        (PUBLIC | {"env": URL | {"BATCHGATE_JOB_STORE_FILE": "/a"}}, "the value jobStore"),
        (
            PUBLIC
            | {"adminToken": {}, "secretEnv": {"BATCHGATE_ADMIN_TOKEN": PUBLIC["adminToken"]}},
            "set the value adminToken",
        ),
    ],
)
def test_a_mistake_in_the_values_is_named(helm, values, named):
    done = helm({"env": URL} | values, "template")
    assert done.returncode and named in done.stderr


@pytest.mark.parametrize(
    "config",
    [
        '[tenants.a]\nkey_env = "THE_KEY"',
        "[tenants.a]\r\n  'key_env'\t='THE_KEY'  # rotated in May\r\n",
        'tenants = { "#1" = { weight = 2, key_env = """THE_KEY""" } }',
        '[upstreams.b]\nurl = "http://b"\napi_key_env = "THE_KEY"',
        '[[upstreams.b.endpoints]]\nurl = "http://b"\napi_key_env = "THE_KEY"',
    ],
)
def test_a_key_that_the_config_names_is_refused_in_plain_env(helm, config):
    done = helm({"env": URL | {"THE_KEY": "sk-plain"}, "config": config}, "template")
    assert done.returncode and "env.THE_KEY is a key" in done.stderr
    assert "sk-plain" not in done.stderr
    allowed = {"THE": "a", "KEY": "b", "THE_KEY_FILE": "/keys/a", "THE_KEY": "$(FROM_SECRET)"}
    accepted(helm({"env": URL | allowed, "config": config}, "template"))


def test_a_config_map_of_the_users_own_is_searched_too_but_no_comment(cluster, helm):
    config = '[tenants.a]\nkey_env = "THE_KEY"\n  # key_env = "OLD_NAME"'
    accepted(
        cluster.kubectl("create", "configmap", "own", f"--from-literal=batchgate.toml={config}")
    )
    install = ("install", "own", "--dry-run=server")
    accepted(helm({"env": URL | {"OLD_NAME": "a"}, "existingConfigMap": "own"}, *install))
    done = helm({"env": URL | {"THE_KEY": "a"}, "existingConfigMap": "own"}, *install)
    assert done.returncode and "env.THE_KEY is a key" in done.stderr


async def test_a_changed_config_reaches_a_running_gateway(render, launch_pod, tmp_path):
    before, after = (
        render({"env": URL, "config": f'[tenants.a]\nkey_sha256 = ["{key_digest(key)}"]'})
        for key in ("old", "new")
    )
    assert before["Deployment"] == after["Deployment"]
    replica = await launch_pod(before)

    async def takes_the_new_key():
        return (await replica.embed("text", key="new")).status == 200

    assert not await takes_the_new_key()
    project_volume(tmp_path / "config", "..2", after["ConfigMap"]["data"])
    await until(takes_the_new_key)
