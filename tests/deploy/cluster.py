"""A real kube-apiserver and etcd on loopback. No kubelet or controller runs, so no pod starts."""

import contextlib
import json
import secrets
import subprocess
import time

from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric import ec

from tests.deploy.programs import TOOLS, attempt
from tests.support.valkey import free_port

NAMESPACE = "restricted"


class Cluster:
    def __init__(self, folder):
        self.folder = folder
        # Nothing of the user's own, so that no command can reach a cluster of theirs.
        self.environ = {"HOME": str(folder), "KUBECONFIG": str(folder / "kubeconfig")}

    def kubectl(self, *words, objects=()):
        text = "\n".join(map(json.dumps, objects))
        return attempt(TOOLS / "kubectl", *words, input=text, env=self.environ)

    def helm(self, *words):
        return attempt(TOOLS / "helm", *words, env=self.environ)

    def submit(self, *objects):
        flags = ["--dry-run=server", "--validate=strict", "--warnings-as-errors"]
        return self.kubectl("create", *flags, "-f", "-", objects=objects)

    @contextlib.contextmanager
    def running(self):
        with contextlib.ExitStack() as stack:
            for program, flags in self._prepare().items():
                log = stack.enter_context((self.folder / f"{program}.log").open("w"))
                words = [f"--{name}={value}" for name, value in flags.items()]
                process = subprocess.Popen([TOOLS / program, *words], stdout=log, stderr=log)
                stack.callback(process.wait)
                stack.callback(process.kill)
            deadline = time.monotonic() + 90
            while self.kubectl("get", "--raw", "/readyz").returncode:
                assert time.monotonic() < deadline, f"no API server: see the logs in {self.folder}"
                time.sleep(0.5)
            labels = {"pod-security.kubernetes.io/enforce": "restricted"}
            metadata = {"name": NAMESPACE, "labels": labels}
            namespace = {"apiVersion": "v1", "kind": "Namespace", "metadata": metadata}
            accepted(self.kubectl("create", "-f", "-", objects=[namespace]))
            yield self

    def _prepare(self):
        """Writes the credentials, and returns each server's flags."""
        folder, token, port = self.folder, secrets.token_hex(16), free_port()
        store, peer = (f"http://127.0.0.1:{free_port()}" for _ in range(2))
        key = ec.generate_private_key(ec.SECP256R1()).private_bytes(
            serialization.Encoding.PEM,
            serialization.PrivateFormat.TraditionalOpenSSL,
            serialization.NoEncryption(),
        )
        (folder / "accounts.key").write_bytes(key)
        (folder / "tokens.csv").write_text(f"{token},admin,1,system:masters\n")
        self._write_kubeconfig(port, token)
        return {
            "etcd": {
                "data-dir": folder / "etcd",
                "listen-client-urls": store,
                "advertise-client-urls": store,
                "listen-peer-urls": peer,
                "initial-advertise-peer-urls": peer,
                "initial-cluster": f"default={peer}",
            },
            "kube-apiserver": {
                "etcd-servers": store,
                "bind-address": "127.0.0.1",
                "advertise-address": "127.0.0.1",
                "secure-port": port,
                "endpoint-reconciler-type": "none",
                "cert-dir": folder,
                "service-cluster-ip-range": "10.96.0.0/24",
                "token-auth-file": folder / "tokens.csv",
                "authorization-mode": "RBAC",
                "service-account-issuer": f"https://127.0.0.1:{port}",
                "service-account-key-file": folder / "accounts.key",
                "service-account-signing-key-file": folder / "accounts.key",
                # No controller makes the default account.
                "disable-admission-plugins": "ServiceAccount",
            },
        }

    def _write_kubeconfig(self, port, token):
        server = {"server": f"https://127.0.0.1:{port}", "certificate-authority": "apiserver.crt"}
        context = {"cluster": "test", "user": "test", "namespace": NAMESPACE}
        kubeconfig = {
            "apiVersion": "v1",
            "kind": "Config",
            "clusters": [{"name": "test", "cluster": server}],
            "users": [{"name": "test", "user": {"token": token}}],
            "contexts": [{"name": "test", "context": context}],
            "current-context": "test",
        }
        (self.folder / "kubeconfig").write_text(json.dumps(kubeconfig))


def accepted(done):
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def as_pod(workload):
    """Pod Security is enforced on Pods. A Deployment or Job that breaks it is let in."""
    template = workload["spec"]["template"]
    metadata = template["metadata"] | {"name": workload["metadata"]["name"]}
    return {"apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": template["spec"]}
