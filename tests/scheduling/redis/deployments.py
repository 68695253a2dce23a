"""Real servers in each topology. All want a password, and give the gateway the documented user."""

import contextlib
import functools
import re
import subprocess
from pathlib import Path
from urllib.parse import quote, urlencode

import redis
import trustme
from redis.crc import key_slot

from tests.support.valkey import RedisServer, free_port, server_binary
from tests.support.waiting import until

ADMIN_PASSWORD, SENTINEL_PASSWORD = "admin-word", "sentinel-word"
USER, PASSWORD = "gate", "p@ss/w:rd+?"
LOGIN = f"{USER}:{quote(PASSWORD, safe='')}"
_DOCS = (Path(__file__).parents[3] / "docs/redis.md").read_text("utf-8")
[ACL_RECIPE] = re.findall(r"^ACL SETUSER .*", _DOCS, re.MULTILINE)
_RIGHTS = ACL_RECIPE.replace("PASSWORD", PASSWORD).split()[3:]


@functools.cache
def server_has_tls():
    # With no certificate it exits at once, and only a build with TLS says that this is why.
    flags = ["--port", "0", "--bind", "127.0.0.1", "--tls-port", str(free_port()), "--save", ""]
    ended = subprocess.run([server_binary(), *flags], capture_output=True, timeout=30)
    return b"No tls-cert-file" in ended.stdout + ended.stderr


class Certificates:
    """One authority, and a certificate from it that servers and clients both show."""

    def __init__(self, folder, name="127.0.0.1"):
        authority = trustme.CA()
        issued = authority.issue_cert(name)
        self.ca, self.cert, self.key = (str(folder / f"{n}.pem") for n in ("ca", "cert", "key"))
        authority.cert_pem.write_to_path(self.ca)
        issued.cert_chain_pems[0].write_to_path(self.cert)
        issued.private_key_pem.write_to_path(self.key)
        self.client = {"ssl_ca_certs": self.ca, "ssl_certfile": self.cert, "ssl_keyfile": self.key}

    def flags(self, port):
        return (
            *("--port", "0", "--tls-port", str(port), "--tls-ca-cert-file", self.ca),
            *("--tls-cert-file", self.cert, "--tls-key-file", self.key),
            *("--tls-replication", "yes", "--tls-cluster", "yes"),
        )


class Single:
    variant, path = "", ""

    def __init__(self, folder, tls=None):
        self.folder, self.tls = folder, tls
        self.servers, self.seeds = [], []
        self.options = dict(tls.client) if tls else {}

    @property
    def url(self):
        scheme = ("rediss" if self.tls else "redis") + self.variant
        hosts = ",".join(f"127.0.0.1:{port}" for port in self.seeds)
        return f"{scheme}://{LOGIN}@{hosts}{self.path}?{urlencode(self.options)}"

    async def start(self):
        self.seeds = [(await self._data_server()).port]

    async def holder(self, prefix):
        """The server that has the keys with this prefix."""
        return self.servers[0]

    def kill(self):
        for server in self.servers:
            server.kill()

    async def _data_server(self, *flags):
        login = ("--requirepass", ADMIN_PASSWORD, "--masterauth", ADMIN_PASSWORD)
        flags = (*login, "--user", USER, *_RIGHTS, "--repl-diskless-sync-delay", "0", *flags)
        return await self._server(flags, ADMIN_PASSWORD)

    async def _server(self, flags, password, config=None):
        port, client = free_port(), {"password": password}
        folder = self.folder / str(port)
        folder.mkdir()
        if self.tls:
            flags += self.tls.flags(port)
            client |= {"ssl": True, "ssl_check_hostname": False, **self.tls.client}
        self.servers.append(RedisServer(folder, *flags, port=port, config=config, client=client))
        return await self.servers[-1].start()


class Cluster(Single):
    variant = "+cluster"

    async def start(self, nodes=3):
        for index in range(nodes):
            bus = free_port()
            node = await self._data_server("--cluster-enabled", "yes", "--cluster-port", str(bus))
            slots = 16384 * index // nodes, 16384 * (index + 1) // nodes - 1
            await node.command("CLUSTER", "ADDSLOTSRANGE", *slots)
            await node.command("CLUSTER", "SET-CONFIG-EPOCH", index + 1)
            for other in self.servers[:-1]:
                await other.command("CLUSTER", "MEET", "127.0.0.1", node.port, bus)
        # One seed: the others have to be found.
        self.seeds = [self.servers[0].port]
        await until(self._is_formed, 30)

    async def _is_formed(self):
        reports = [await node.command("CLUSTER", "INFO") for node in self.servers]
        return all(b"cluster_state:ok" in report for report in reports)

    async def holder(self, prefix):
        slot = key_slot(prefix.encode())
        ranges = await self.servers[0].command("CLUSTER", "SLOTS")
        [port] = [node[1] for first, last, node in ranges if first <= slot <= last]
        return next(server for server in self.servers if server.port == port)

    async def migrate(self, prefix):
        """Move the prefix's slot, with its keys, to another node."""
        slot, source = key_slot(prefix.encode()), await self.holder(prefix)
        target, third = (server for server in self.servers if server is not source)
        source_id, target_id = [await node.command("CLUSTER", "MYID") for node in (source, target)]
        await target.command("CLUSTER", "SETSLOT", slot, "IMPORTING", source_id)
        await source.command("CLUSTER", "SETSLOT", slot, "MIGRATING", target_id)
        while keys := await source.command("CLUSTER", "GETKEYSINSLOT", slot, 100):
            where = ("127.0.0.1", target.port, "", 0, 5000, "REPLACE", "AUTH", ADMIN_PASSWORD)
            await source.command("MIGRATE", *where, "KEYS", *keys)
        for node in (target, source, third):
            await node.command("CLUSTER", "SETSLOT", slot, "NODE", target_id)
        return target


class Sentinel(Single):
    variant, path = "+sentinel", "/queue"

    async def start(self):
        self.primary = await self._data_server()
        self.standby = await self._data_server("--replicaof", "127.0.0.1", str(self.primary.port))
        await until(self._is_in_step, 30)
        config = self.folder / "sentinel.conf"
        config.write_text(
            f"requirepass {SENTINEL_PASSWORD}\n"
            f"sentinel monitor queue 127.0.0.1 {self.primary.port} 1\n"
            f"sentinel auth-pass queue {ADMIN_PASSWORD}\n"
        )
        self.sentinel = await self._server(("--sentinel",), SENTINEL_PASSWORD, config)
        self.seeds = [self.sentinel.port]
        self.options["sentinel_password"] = SENTINEL_PASSWORD

    async def _is_in_step(self):
        return (await self.standby.command("INFO"))["master_link_status"] == "up"

    async def holder(self, prefix):
        return self.primary

    async def fail_over(self):
        """The old primary is left running, and goes on taking writes for some seconds."""
        await until(self._failover_begins, 30)
        await until(self._standby_is_named, 30)
        self.primary = self.standby

    async def lose_primary(self):
        """Kill it, and leave the rest to the Sentinel."""
        await until(self._standby_is_known, 30)
        self.primary.kill()
        # Only now, since a busy machine can keep a live server silent for as long.
        timing = ("down-after-milliseconds", 500, "failover-timeout", 5000)
        await self.sentinel.command("SENTINEL", "SET", "queue", *timing)
        await until(self._standby_is_named, 60)
        self.primary = self.standby

    async def _standby_is_known(self):
        rows = await self.sentinel.command("SENTINEL", "REPLICAS", "queue")
        return rows and b"ok" in rows[0]

    async def _failover_begins(self):
        # Refused until the Sentinel has heard from the standby.
        with contextlib.suppress(redis.ResponseError):
            return await self.sentinel.command("SENTINEL", "FAILOVER", "queue")

    async def _standby_is_named(self):
        _, port = await self.sentinel.command("SENTINEL", "GET-MASTER-ADDR-BY-NAME", "queue")
        return int(port) == self.standby.port
