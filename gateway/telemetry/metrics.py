"""Every metric, defined once. The names are a public contract.

They are OpenTelemetry's form of each name: Prometheus adds the unit and `_total`.
"""

import time
from typing import Any, NamedTuple

from gateway.telemetry.series import MAX_SERIES, Label, Number, Table, counter, gauge, histogram

PRIORITIES = ("high", "normal", "low")
_FALLBACKS = (
    *("content_error", "server_error", "unusable_reply", "option_refused"),
    *("timeout", "resubmitted", "other_upstream", "other_endpoint", "retried"),
)

SIZES = (1, 2, 4, 8, 16, 32, 64, 128, 256, 512, 1024)
WAITS_S = (
    *(0.0005, 0.001, 0.002, 0.005, 0.01, 0.015, 0.02, 0.025, 0.035, 0.05, 0.075),
    *(0.1, 0.15, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60),
)
LAGS_S = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5)
_DURATIONS_S = (0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 120, 300, 600)

# From version 1.41 of OpenTelemetry's GenAI conventions, where they are still in development.
OPERATION, PROVIDER = "gen_ai.operation.name", "gen_ai.provider.name"
MODEL, TOKEN_TYPE = "gen_ai.request.model", "gen_ai.token.type"
INPUT_TOKENS, OUTPUT_TOKENS = "gen_ai.usage.input_tokens", "gen_ai.usage.output_tokens"
_GEN_AI_DURATION, _GEN_AI_USAGE = "gen_ai.client.operation.duration", "gen_ai.client.token.usage"
_GEN_AI_DURATIONS_S = tuple(2**step / 100 for step in range(14))
_GEN_AI_TOKENS = tuple(4**step for step in range(14))


class ControllerGauges(NamedTuple):
    fixed_cost: Table[Number]
    token_cost: Table[Number]
    workers: Table[Number]
    max_calls: Table[Number]
    steps_aside: Table[Number]


class Metrics:
    """One gateway's. Nothing here is shared within the process."""

    def __init__(self) -> None:
        self.began_ns = time.time_ns()
        self.upstream, self.tenant = Label("upstream"), Label("tenant")
        # Callers have no say in its values.
        self.priority, self.endpoint = Label("priority"), Label("endpoint", MAX_SERIES)
        self._define_requests()
        self._define_calls()
        self._define_states()
        self._define_controller()
        self._define_jobs()
        self._define_process()
        self._define_gen_ai()
        # A counter that first appears at 1 hides that first step from rate().
        for table, values in (
            (self.queue_timeouts, PRIORITIES),
            (self.fallbacks, _FALLBACKS),
            (self.cache_lookups, ("hit", "miss")),
            (self.drifts, ("native", "composite")),
            (self.config_reloads, ("applied", "rejected")),
        ):
            for value in values:
                table[value].value = 0
        self.calls_saved, self.tokens_saved = self._calls_saved[()], self._tokens_saved[()]

    @property
    def tables(self) -> list[Table[Any]]:
        return [
            each for each in (*vars(self).values(), *self.controller) if isinstance(each, Table)
        ]

    def _define_requests(self) -> None:
        mode, tenant, priority = Label("mode"), self.tenant, self.priority
        self.requests = counter(
            "batchgate.requests", "Requests that have ended.", self.upstream, mode, Label("status")
        )
        self.request_duration = histogram(
            "batchgate.request.duration",
            "s",
            "Time from a request's head to the end of its reply.",
            _DURATIONS_S,
            mode,
        )
        self.queue_wait = histogram(
            "batchgate.queue.wait",
            "s",
            "Time that a request waited for a batch and for capacity.",
            WAITS_S,
            priority,
        )
        self.tokens = counter(
            "batchgate.tokens", "Tenants' shares of reported usage.", tenant, Label("type")
        )
        self.usage = counter(
            "batchgate.usage.tokens",
            "Tokens that tenants have used, as reported or else as estimated.",
            *(tenant, Label("model"), Label("type"), Label("source")),
        )
        self.rejections = counter(
            "batchgate.rejections", "Requests that the gateway refused.", tenant, Label("code")
        )
        self.queue_timeouts = counter(
            "batchgate.queue.timeouts", "Waits for capacity that ran out.", priority
        )
        self.quota_timeouts = counter(
            "batchgate.quota.timeouts",
            "Waits for a tenant's own quota that ran out.",
            *(self.upstream, tenant, Label("quota")),
        )
        self.latency_targets = counter(
            "batchgate.latency_target",
            "Requests that met their latency target, and those that missed it.",
            *(tenant, Label("result")),
        )
        self.cache_lookups = counter(
            "batchgate.cache.lookups", "Items looked up in the cache.", Label("result")
        )

    def _define_calls(self) -> None:
        upstream = self.upstream
        self.calls = counter(
            "batchgate.upstream.calls",
            "Upstream calls that have ended, retries included.",
            *(upstream, Label("mode"), Label("status")),
        )
        self.batch_size = histogram(
            "batchgate.batch.size", "", "Requests in an upstream call.", SIZES, upstream
        )
        self.call_duration = histogram(
            "batchgate.upstream.duration",
            "s",
            "Time that an upstream call took, by the number of requests in it.",
            _DURATIONS_S,
            *(upstream, Label("size")),
        )
        self.in_flight = gauge("batchgate.in_flight", "Upstream calls under way.", upstream)
        self.endpoint_calls = counter(
            "batchgate.endpoint.calls", "Calls made to an endpoint.", upstream, self.endpoint
        )
        self.endpoint_up = gauge(
            "batchgate.endpoint.up", "0 while an endpoint is ejected.", upstream, self.endpoint
        )
        self.flushes = counter("batchgate.flushes", "Batches flushed, by reason.", Label("reason"))
        self.fallbacks = counter(
            "batchgate.fallbacks", "Times that work was sent again, by reason.", Label("reason")
        )
        self.audits = counter(
            "batchgate.audits",
            "Merged answers that were compared with lone ones.",
            *(Label("mode"), Label("result")),
        )
        self.drifts = counter("batchgate.drifts", "Times that audits found drift.", Label("mode"))
        self._calls_saved = gauge("batchgate.calls_saved", "Calls saved, net of retries.")
        self._tokens_saved = gauge(
            "batchgate.tokens_saved", "An estimate of tokens saved, net of retries."
        )

    def _define_states(self) -> None:
        upstream = self.upstream
        self.queue_depth = gauge(
            "batchgate.queue.depth", "Requests waiting in this replica.", self.tenant, self.priority
        )
        self.held = gauge("batchgate.held", "Request bytes held by this replica.", unit="By")
        self.budget_used = gauge("batchgate.budget.used", "Bytes of the memory budget.", unit="By")
        self.budget_limit = gauge("batchgate.budget.limit", "The memory budget.", unit="By")
        self.redis_up = gauge("batchgate.redis.up", "1 while the queue is shared.", upstream)
        self.redis_replicas = gauge(
            "batchgate.redis.replicas", "Replicas last known to share the queue.", upstream
        )
        self.redis_dropped = counter(
            "batchgate.redis.dropped", "Corrupt or forged entries met in Redis.", upstream
        )
        self.config_reloads = counter(
            "batchgate.config.reloads", "Changes of the config file or a key file.", Label("result")
        )
        self.loop_lag = histogram(
            "batchgate.event_loop.lag", "s", "How late a timer fired, ten times a second.", LAGS_S
        )

    def _define_controller(self) -> None:
        labels = self.upstream, Label("model"), Label("kind")

        def estimate(name: str, about: str, unit: str = "") -> Table[Number]:
            return gauge(f"batchgate.controller.{name}", about, *labels, unit=unit)

        self.controller = ControllerGauges(
            estimate("fixed_cost", "The estimated time that any call takes.", "s"),
            estimate("token_cost", "The estimated time that each token adds to a call.", "s"),
            estimate("workers", "The calls that the upstream works on at once. 0 is unlimited."),
            estimate("max_calls", "The calls in flight at which requests are held."),
            estimate("steps_aside", "1 while merging would slow typical requests."),
        )

    def _define_jobs(self) -> None:
        self.job_lines = counter(
            "batchgate.job.lines",
            "Lines of batches, and deferred requests, that have ended.",
            *(self.tenant, Label("via"), Label("result")),
        )
        self.job_lines_waiting = gauge(
            "batchgate.job.lines.waiting", "Lines in the job store that have no result yet."
        )
        self.job_store_up = gauge("batchgate.job.store.up", "1 while the job store answers.")
        self.job_store_held = gauge("batchgate.job.store.held", "Bytes in the store.", unit="By")
        self.job_store_limit = gauge(
            "batchgate.job.store.limit", "The size at which the store refuses work.", unit="By"
        )

    def _define_process(self) -> None:
        port = Label("port")
        self.connections = gauge("batchgate.connections", "Open client connections.", port)
        self.connections_dropped = counter(
            "batchgate.connections.dropped",
            "Connections that were refused or evicted.",
            *(port, Label("reason")),
        )
        self.logs_dropped = counter("batchgate.logs.dropped", "Log lines that were not written.")

    def _define_gen_ai(self) -> None:
        names = (OPERATION, PROVIDER, "server.address", "server.port", MODEL)
        labels = [Label(name) for name in names]
        self.gen_ai_duration = histogram(
            _GEN_AI_DURATION,
            "s",
            "Time that an inference call to an upstream took.",
            _GEN_AI_DURATIONS_S,
            *(*labels, Label("error.type")),
        )
        self.gen_ai_usage = histogram(
            _GEN_AI_USAGE,
            "{token}",
            "Tokens that an upstream reported for a call.",
            _GEN_AI_TOKENS,
            *(*labels, Label(TOKEN_TYPE)),
        )
