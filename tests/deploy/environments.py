"""The environment that each shipped file gives a gateway. Needs no outside program."""

import re
from pathlib import Path

import yaml

PROJECT = Path(__file__).resolve().parents[2]
DEPLOY = PROJECT / "deploy"
CHART = DEPLOY / "helm" / "batchgate"
COMPOSE = DEPLOY / "compose.yaml"
MANIFESTS = sorted((DEPLOY / "kubernetes").glob("*.yaml"))
SIDECARS = [path for path in MANIFESTS if path.name.startswith("sidecar")]
EXAMPLES = sorted((PROJECT / "config").glob("*.env"))

# What the files' comments ask the user to supply.
TENANT_KEYS = {"CHAT_KEY": "chat-key", "SEARCH_KEY": "search-key", "BACKFILL_KEY": "backfill-key"}
TENANT_KEYS |= {name: name for name in ("APP_KEY", "NIGHTLY_KEY", "OPENAI_KEY_1", "OPENAI_KEY_2")}
COMPOSE_INPUT = {
    "BATCHGATE_UPSTREAM_URL": "http://127.0.0.1:8000/v1",
    "BATCHGATE_FLEET_SECRET": "example-secret",
}
SECRET = {
    "redis-password": "example-password",
    "fleet-secret": "example-secret",
    "upstream-api-key": "example-key",
    "search-key": "search-key",
    "admin-token": "example-token",
    "postgres-url": "postgresql://batchgate:example-password@postgres/batchgate",
}

# What Kubernetes injects for the Services batchgate, batchgate-redis and redis.
SERVICE_LINKS = {
    f"{service}_{name}": value
    for service, port, port_name in [
        ("BATCHGATE", "8790", "PROXY"),
        ("BATCHGATE_REDIS", "6379", "REDIS"),
        ("REDIS", "6379", "REDIS"),
    ]
    for name, value in {
        "SERVICE_HOST": "127.0.0.1",
        "SERVICE_PORT": port,
        f"SERVICE_PORT_{port_name}": port,
        "PORT": f"tcp://127.0.0.1:{port}",
        f"PORT_{port}_TCP": f"tcp://127.0.0.1:{port}",
        f"PORT_{port}_TCP_ADDR": "127.0.0.1",
        f"PORT_{port}_TCP_PORT": port,
        f"PORT_{port}_TCP_PROTO": "tcp",
    }.items()
}


def documents(text):
    return [document for document in yaml.safe_load_all(text) if document]


def pod_spec(workload):
    return workload["spec"]["template"]["spec"]


def dockerfile_steps():
    """Each instruction with the rest of its line."""
    lines = (DEPLOY / "Dockerfile").read_text().replace("\\\n", "").splitlines()
    return [line.split(maxsplit=1) for line in lines if line and not line.startswith("#")]


def image_environment():
    pairs = [rest.split("=", 1) for word, rest in dockerfile_steps() if word == "ENV"]
    return {name: value for name, value in pairs if name != "PATH"}


def example_environment(path):
    lines = [line for line in path.read_text().splitlines() if line and not line.startswith("#")]
    return TENANT_KEYS | dict(line.split("=", 1) for line in lines)


def expand(text, environ):
    """As the kubelet expands $(NAME), except that an unknown name is an error."""
    return re.sub(r"\$\((\w+)\)", lambda found: environ[found[1]], text)


def container_environment(container):
    environ = {}
    for entry in container["env"]:
        if "value" in entry:
            environ[entry["name"]] = expand(entry["value"], environ)
        else:
            environ[entry["name"]] = SECRET[entry["valueFrom"]["secretKeyRef"]["key"]]
    return image_environment() | SERVICE_LINKS | environ


def sidecar_pod(path):
    [workload] = documents(path.read_text())
    return pod_spec(workload)


def compose_gateways():
    """Compose's ${NAME:?...} and ${NAME:-} are filled in from COMPOSE_INPUT."""

    def fill(found):
        return COMPOSE_INPUT[found[1]] if found[2] == "?" else COMPOSE_INPUT.get(found[1], "")

    gateways = [s for s in yaml.safe_load(COMPOSE.read_text())["services"].values() if "build" in s]
    for gateway in gateways:
        gateway["environment"] = image_environment() | {
            name: re.sub(r"\$\{(\w+):([?-]).*?\}", fill, value)
            for name, value in gateway["environment"].items()
        }
    return gateways
