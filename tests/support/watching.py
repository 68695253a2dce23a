"""What an operator watches a gateway with: a scraper, an OTLP collector, and its stderr."""

import asyncio
import contextlib
import json
import os
import sys

from aiohttp import web
from opentelemetry.proto.collector.metrics.v1.metrics_service_pb2 import ExportMetricsServiceRequest
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest
from prometheus_client.parser import text_string_to_metric_families

from tests.support.replica import Replica
from tests.support.upstream import SimulatedUpstream
from tests.support.waiting import until


async def fetch(replica, path):
    async with replica.http.get(replica.admin + path) as reply:
        assert reply.status == 200
        return await reply.text()


class Scrape:
    def __init__(self, texts):
        families = [each for text in texts for each in text_string_to_metric_families(text)]
        self.samples = [sample for family in families for sample in family.samples]

    def by(self, name, label, **wanted):
        """The sums that are not zero, by this label's value. `name` has no batchgate_ prefix."""
        sums = {}
        for each in self.samples:
            if each.name in (name, f"batchgate_{name}") and wanted.items() <= each.labels.items():
                value = each.labels.get(label)
                sums[value] = sums.get(value, 0) + each.value
        return {value: total for value, total in sums.items() if total}

    def total(self, name, **wanted):
        return sum(self.by(name, "", **wanted).values())


async def scrape(*replicas):
    """Of all these together, once their requests and calls have ended."""
    await until(lambda: all(replica.is_idle for replica in replicas))
    return Scrape([await fetch(replica, "/metrics") for replica in replicas])


def attributes_of(message):
    values = {pair.key: pair.value for pair in message.attributes}
    return {key: getattr(value, value.WhichOneof("value")) for key, value in values.items()}


class Collector(SimulatedUpstream):
    """Takes OTLP over HTTP. `hold` makes it accept connections and never answer."""

    def __init__(self):
        super().__init__()
        self.behave = self._accept

    async def _accept(self, _):
        return web.Response(content_type="application/x-protobuf")

    def _taken(self, path, kind):
        return [kind.FromString(call.raw) for call in self.calls if call.http.path == path]

    def spans(self, kind):
        exports = self._taken("/v1/traces", ExportTraceServiceRequest)
        scopes = [s for each in exports for r in each.resource_spans for s in r.scope_spans]
        return [span for scope in scopes for span in scope.spans if span.kind == kind]

    @property
    def metrics(self):
        """Each export's one resource."""
        exports = self._taken("/v1/metrics", ExportMetricsServiceRequest)
        return [each.resource_metrics[0] for each in exports]


class Process(Replica):
    """The real command, reached as a Replica is."""

    def __init__(self, http, process, log):
        self.http, self._process, self.log = http, process, log

    def events(self, name=None):
        lines = map(json.loads, self.log.read_text().split("\n")[:-1])
        return [line for line in lines if name in (None, line["event"])]

    async def stop(self):
        self._process.terminate()
        return await asyncio.wait_for(self._process.wait(), 30)


@contextlib.asynccontextmanager
async def running(http, upstream, log, **variables):
    environ = {n: v for n, v in os.environ.items() if not n.startswith(("BATCHGATE_", "OTEL_"))}
    environ |= {"BATCHGATE_UPSTREAM_URL": upstream.url}
    environ |= {"BATCHGATE_LISTEN": "127.0.0.1:0", "BATCHGATE_ADMIN_LISTEN": "127.0.0.1:0"}
    with log.open("w") as output:
        child = await asyncio.create_subprocess_exec(
            sys.executable, "-m", "gateway", env=environ | variables, stdout=output, stderr=output
        )
    try:
        process = Process(http, child, log)
        [started] = await until(lambda: process.events("started"), timeout_s=60)
        process.url, process.admin = started["listen"], started["admin"]
        yield process
    finally:
        if child.returncode is None:
            child.kill()
            await child.wait()
