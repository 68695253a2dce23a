"""Other proxies and a batcher, under the same load as the CPU row. Each is an optional install."""

import itertools
import json
import shutil
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from loadtest.bench.overhead import measure_cost
from loadtest.bench.row import Panel, Result, RunLength
from loadtest.client import HOST
from loadtest.command import Figure
from loadtest.load import RunError, closed_loop
from loadtest.processes import ROOT, Server, free_port
from loadtest.questions import MODEL, embedding, endless
from loadtest.rig import Rig

PEERS = ROOT / ".scratch" / "peers"

NGINX_CONFIG = """
daemon off; master_process off; pid nginx.pid;
events {{ worker_connections 4096; }}
http {{
  access_log off; keepalive_requests 1000000;
  client_body_temp_path .; proxy_temp_path .; fastcgi_temp_path .;
  uwsgi_temp_path .; scgi_temp_path .;
  upstream api {{ server {host}:{upstream_port}; keepalive 256; keepalive_requests 1000000; }}
  server {{
    listen {host}:{port};
    location / {{ proxy_pass http://api; proxy_http_version 1.1; proxy_set_header Connection ""; }}
  }}
}}
"""
# Portkey has no option for the address that it listens on.
NODE_ON_LOOPBACK = (
    "data:text/javascript,import {Server} from 'node:net'; const listen = Server.prototype.listen;"
    f"Server.prototype.listen = function (port) {{ return listen.call(this, port, '{HOST}') }}"
)


class Launch(NamedTuple):
    command: list[object]
    environment: dict[str, str]
    headers: dict[str, str]


def _nginx(folder: Path, port: int, upstream: Server) -> Launch | None:
    program = shutil.which("nginx") or shutil.which("nginx", path=f"/usr/sbin:{PEERS}")
    if not program:
        return None
    config = folder / "nginx.conf"
    config.write_text(NGINX_CONFIG.format(host=HOST, port=port, upstream_port=upstream.port))
    return Launch([program, "-p", folder, "-e", "stderr", "-c", config], {}, {})


def _litellm(folder: Path, port: int, upstream: Server) -> Launch | None:
    program = PEERS / "litellm" / "bin" / "litellm"
    if not program.exists():
        return None
    route = {"model": f"openai/{MODEL}", "api_base": f"{upstream.url}/v1", "api_key": "unused"}
    config = folder / "litellm.yaml"
    settings = {
        "model_list": [{"model_name": MODEL, "litellm_params": route}],
        "litellm_settings": {"telemetry": False},
        "general_settings": {"master_key": "sk-loadtest", "disable_spend_logs": True},
    }
    config.write_text(json.dumps(settings))
    environment = {
        "LITELLM_MODE": "PRODUCTION",
        "LITELLM_LOG": "ERROR",
        # Without these it fetches tables from the internet when it starts.
        "LITELLM_LOCAL_MODEL_COST_MAP": "True",
        "LITELLM_LOCAL_ANTHROPIC_BETA_HEADERS": "True",
    }
    command = [program, "--config", config, "--host", HOST, "--port", port, "--telemetry", "False"]
    return Launch(command, environment, {})


def _portkey(folder: Path, port: int, upstream: Server) -> Launch | None:
    script = PEERS / "portkey/node_modules/@portkey-ai/gateway/build/start-server.js"
    if not script.exists() or not shutil.which("node"):
        return None
    command = ["node", "--import", NODE_ON_LOOPBACK, script, f"--port={port}", "--headless"]
    headers = {"x-portkey-provider": "openai", "x-portkey-custom-host": f"{upstream.url}/v1"}
    return Launch(command, {"NODE_ENV": "production"}, headers)


def _mosec(folder: Path, port: int, upstream: Server) -> Launch | None:
    python = PEERS / "mosec" / "bin" / "python"
    if not python.exists():
        return None
    script = Path(__file__).with_name("mosec_batcher.py")
    command = [python, script, "--address", HOST, "--port", port, "--log-level", "error"]
    return Launch(command, {"UPSTREAM_PORT": str(upstream.port)}, {})


LAUNCHERS: dict[str, Callable[[Path, int, Server], Launch | None]] = {
    "nginx": _nginx,
    "mosec": _mosec,
    "Portkey": _portkey,
    "LiteLLM": _litellm,
}


async def _start(rig: Rig, name: str, upstream: Server) -> tuple[Server, dict[str, str]]:
    port = free_port()
    launch = LAUNCHERS[name](rig.folder, port, upstream)
    if launch is None:
        raise RunError("not installed (see loadtest/README.md)")
    server = await rig.start(Server(launch.command, port, rig.log(name), launch.environment))
    # An open port does not mean that the workers are up, and first calls load code.
    await closed_loop([port], endless(embedding, headers=launch.headers), 4, 3)
    (await closed_loop([port], endless(embedding, headers=launch.headers), 4, 0.5)).all_served()
    return server, launch.headers


async def peers(rig: Rig, length: RunLength) -> Result:
    """Peers: base64 embeddings, 128 callers, instant simulated upstream, one worker each"""
    upstream = await rig.simulated()
    contenders: dict[str, tuple[Server, dict[str, str]]] = {
        "bare proxy": (await rig.bare_proxy(upstream), {}),
        "batchgate": (await rig.gateway(upstream), {}),
    }
    skipped = []
    for name in LAUNCHERS:
        try:
            contenders[name] = await _start(rig, name, upstream)
        except RunError as error:
            skipped.append(Figure(name, f"skipped: {error}"))
    costs = defaultdict(list)
    for _, (name, (server, headers)) in itertools.product(length.rounds(3), contenders.items()):
        workload = endless(embedding, headers=headers)
        costs[name].append(await measure_cost([server], workload, 1.5))
    medians = {
        name: sorted(rounds, key=lambda cost: cost.total_us)[len(rounds) // 2]
        for name, rounds in costs.items()
    }
    figures, bars = [], []
    for name, (server, headers) in contenders.items():
        cost = medians[name]
        alone = await closed_loop([server.port], endless(embedding, headers=headers), 1, 0.7)
        value = (
            f"{cost.total_us / medians['bare proxy'].total_us:.2f} bare proxies of CPU "
            f"({cost.total_us:,.0f} µs), {cost.served_per_s:,.0f} requests/s, "
            f"lone p50 {alone.percentile_ms(50):.2f} ms, {server.memory_mb():.0f} MB"
        )
        figures.append(Figure(name, value))
        bars.append((name, cost.total_us))
    chart = Panel(
        "CPU per request, simulated upstream", "", "µs (log scale)", {"": bars}, log_y=True
    )
    return Result(figures + skipped, [chart])
