"""Spans and metrics, as an OTLP collector receives them."""

import asyncio
import socket
from functools import partial

import pytest
from opentelemetry.proto.trace.v1.trace_pb2 import Span, Status
from structlog.testing import capture_logs

from gateway.admin.collect import collect
from gateway.telemetry.export import Export, is_wanted
from tests.support.replica import chat_all, embed_all, inputs, when_full
from tests.support.upstream import refusal
from tests.support.waiting import until
from tests.support.watching import Collector, attributes_of, running

REQUEST, CALL = Span.SPAN_KIND_SERVER, Span.SPAN_KIND_CLIENT
ENDPOINT = "OTEL_EXPORTER_OTLP_ENDPOINT"
CALLERS_SPAN = "00f067aa0ba902b7"


def in_trace(number, flags="01"):
    return {"traceparent": f"00-{number:032x}-{CALLERS_SPAN}-{flags}"}


def ids_of(span):
    return span.trace_id.hex(), span.span_id.hex()


def ids_sent_with(call):
    [traceparent] = call.http.headers.getall("traceparent")
    return tuple(traceparent.split("-")[1:3])


@pytest.fixture
async def collector():
    async with Collector() as server:
        yield server


@pytest.fixture
def refusing_url():
    with socket.socket() as unheard:
        unheard.bind(("127.0.0.1", 0))
        yield f"http://127.0.0.1:{unheard.getsockname()[1]}"


@pytest.fixture
async def launch_traced(launch, collector, monkeypatch):
    monkeypatch.setenv(ENDPOINT, collector.url)
    monkeypatch.setenv("OTEL_BSP_SCHEDULE_DELAY", "10")
    exports = []

    async def start(**settings):
        replica = await launch(**settings)
        exports.append(Export(replica.gateway.recorder, partial(collect, replica.gateway)))
        exports[-1].start()
        return replica

    yield start
    for export in exports:
        await export.stop()


async def spans(collector, kind, count):
    await until(lambda: len(collector.spans(kind)) >= count)
    assert len(collector.spans(kind)) == count
    return collector.spans(kind)


async def test_with_no_exporter_the_callers_context_passes_untouched(launch, upstream):
    replica = await launch()
    await chat_all(replica, ["text"], headers=in_trace(7))
    assert upstream.calls[0].http.headers["traceparent"] == in_trace(7)["traceparent"]


@pytest.mark.parametrize("send", [chat_all, embed_all])
async def test_a_lone_request_continues_its_callers_trace(launch_traced, collector, upstream, send):
    replica = await launch_traced()
    [reply] = await send(replica, ["text"], headers=in_trace(7), tenant="search")
    [request], [call] = await spans(collector, REQUEST, 1), await spans(collector, CALL, 1)
    assert (request.trace_id.hex(), request.parent_span_id.hex()) == (f"{7:032x}", CALLERS_SPAN)
    assert (call.trace_id, call.parent_span_id) == (request.trace_id, request.span_id)
    assert ids_sent_with(upstream.calls[0]) == ids_of(call)
    assert attributes_of(request)["batchgate.tenant"] == "search"
    assert attributes_of(call)["gen_ai.usage.input_tokens"] == upstream.calls[0].tokens
    for span in (request, call):
        assert attributes_of(span)["batchgate.batch_id"] == reply.headers["X-Batchgate-Batch-Id"]


async def test_a_batch_links_to_its_members_on_both_replicas(
    launch_traced, collector, upstream, redis_server
):
    replicas = [await launch_traced(redis_url=redis_server.url, **when_full(4)) for _ in range(2)]
    await asyncio.gather(
        *(embed_all(replicas[n % 2], [f"text {n}"], headers=in_trace(n)) for n in (1, 2, 3, 4))
    )
    requests, [call] = await spans(collector, REQUEST, 4), await spans(collector, CALL, 1)
    assert {int(each.trace_id.hex(), 16) for each in requests} == {1, 2, 3, 4}
    assert sorted(map(ids_of, call.links)) == sorted(map(ids_of, requests))
    assert (call.name, call.parent_span_id) == ("embeddings m", b"")
    assert [ids_sent_with(seen) for seen in upstream.calls] == [ids_of(call)]


async def test_a_large_batch_keeps_every_link(launch_traced, collector):
    await embed_all(await launch_traced(**when_full(140)), inputs(140))
    [call] = await spans(collector, CALL, 1)
    assert len(call.links) == 140


async def test_only_sampled_requests_are_recorded(launch_traced, collector, upstream):
    replica = await launch_traced(**when_full(2))
    await embed_all(replica, inputs(2), headers=in_trace(1, "00"))
    await chat_all(replica, ["text"], headers=in_trace(2, "00"))
    await asyncio.gather(
        embed_all(replica, ["a"], headers=in_trace(3, "00")),
        embed_all(replica, ["b"], headers=in_trace(4)),
    )
    [request], [call] = await spans(collector, REQUEST, 1), await spans(collector, CALL, 1)
    assert list(map(ids_of, call.links)) == [ids_of(request)]
    assert "traceparent" not in upstream.calls[0].http.headers
    _, trace_id, _, flags = upstream.calls[1].http.headers["traceparent"].split("-")
    assert (int(trace_id, 16), int(flags, 16) & 1) == (2, 0)


async def test_the_sampler_judges_requests_and_calls_follow(launch_traced, collector, monkeypatch):
    monkeypatch.setenv("OTEL_TRACES_SAMPLER", "parentbased_traceidratio")
    monkeypatch.setenv("OTEL_TRACES_SAMPLER_ARG", "0")
    replica = await launch_traced(**when_full(2))
    await asyncio.gather(embed_all(replica, ["a"]), embed_all(replica, ["b"], headers=in_trace(4)))
    [request], [call] = await spans(collector, REQUEST, 1), await spans(collector, CALL, 1)
    assert list(map(ids_of, call.links)) == [ids_of(request)]


async def test_a_failure_marks_its_spans_and_they_hold_no_secret(
    launch_traced, collector, upstream
):
    async def behave(call):
        return refusal(500, f"cannot take {call.items}")

    upstream.behave = behave
    replica = await launch_traced()
    body, headers = {"model": "m", "input": "SECRET"}, {"traceparent": "SECRET"}
    await replica.send("/SECRET/embeddings?key=SECRET", body, key="SECRET", headers=headers)
    for span in (*await spans(collector, REQUEST, 1), *await spans(collector, CALL, 1)):
        assert span.status.code == Status.STATUS_CODE_ERROR
        assert attributes_of(span)["error.type"] == "500"
    assert not any(b"SECRET" in export.raw for export in collector.calls)


async def test_metrics_are_exported_on_a_timer(launch_traced, collector, monkeypatch):
    monkeypatch.setenv("OTEL_METRIC_EXPORT_INTERVAL", "30")
    await embed_all(await launch_traced(**when_full(3)), inputs(3))
    before = len(collector.metrics)
    await until(lambda: len(collector.metrics) > before + 1)
    metrics = {each.name: each for each in collector.metrics[-1].scope_metrics[0].metrics}
    [requests] = metrics["batchgate.requests"].sum.data_points
    assert (requests.as_int, attributes_of(requests)["mode"]) == (3, "native")
    [sizes] = metrics["batchgate.batch.size"].histogram.data_points
    assert (sizes.count, sizes.sum, sizes.bucket_counts[:4]) == (1, 3, [0, 0, 1, 0])


async def test_the_command_exports_what_is_left_when_it_stops(http, upstream, collector, tmp_path):
    variables = {ENDPOINT: collector.url, "OTEL_BSP_SCHEDULE_DELAY": "600000"}
    variables |= {"OTEL_SERVICE_NAME": "edge"}
    async with running(http, upstream, tmp_path / "log", **variables) as gateway:
        await embed_all(gateway, ["text"])
        assert await gateway.stop() == 0
    await spans(collector, REQUEST, 1)
    [exported] = await until(lambda: collector.metrics)
    assert attributes_of(exported.resource)["service.name"] == "edge"


@pytest.mark.parametrize("state", ["silent", "absent"])
async def test_a_dead_collector_holds_up_no_request_and_no_exit(
    http, upstream, collector, refusing_url, tmp_path, state
):
    collector.hold()
    variables = {
        ENDPOINT: collector.url if state == "silent" else refusing_url,
        # Far beyond this test's own time limit, so whatever waited for an export would fail it.
        "OTEL_EXPORTER_OTLP_TIMEOUT": "3600",
        "OTEL_METRIC_EXPORT_INTERVAL": "10",
        "OTEL_BSP_MAX_QUEUE_SIZE": "8",
        "OTEL_BSP_MAX_EXPORT_BATCH_SIZE": "2",
    }
    async with running(http, upstream, tmp_path / "log", **variables) as gateway:
        await embed_all(gateway, inputs(10))
        await until(
            lambda: len(collector.calls) == 2 or any("logger" in e for e in gateway.events())
        )
        await asyncio.wait_for(embed_all(gateway, inputs(100)), 30)
        assert await gateway.stop() == 0
    assert len(gateway.events()) < 15


@pytest.mark.parametrize(
    ("variables", "wanted", "warns"),
    [
        ({}, False, False),
        ({ENDPOINT: "x"}, True, False),
        ({"OTEL_EXPORTER_OTLP_TRACES_ENDPOINT": "x"}, True, False),
        ({"OTEL_EXPORTER_OTLP_METRICS_ENDPOINT": "x"}, False, False),
        ({"OTEL_TRACES_EXPORTER": "otlp"}, True, False),
        ({ENDPOINT: "x", "OTEL_TRACES_EXPORTER": "none"}, False, False),
        ({ENDPOINT: "x", "OTEL_SDK_DISABLED": "True"}, False, False),
        ({ENDPOINT: "x", "OTEL_TRACES_EXPORTER": "zipkin"}, False, True),
        ({ENDPOINT: "x", "OTEL_EXPORTER_OTLP_PROTOCOL": "grpc"}, False, True),
    ],
)
def test_the_standard_variables_turn_traces_on_and_off(variables, wanted, warns):
    with capture_logs() as logs:
        assert is_wanted("TRACES", variables) is wanted
    assert bool(logs) is warns
