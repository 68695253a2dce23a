# Prometheus alert rules. With the Prometheus Operator, this is the spec of a PrometheusRule.
groups:
  - name: batchgate
    rules:
      - alert: BatchgateDown
        expr: up{job=~".*batchgate.*"} == 0
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} cannot be scraped"
          description: Check that it runs, and that Prometheus may reach its admin port.

      # A tenant that is over its own quota also gets 503, which is no outage.
      - alert: BatchgateErrors
        expr: |
          sum by (job, upstream) (
            rate(batchgate_requests_total{status=~"5.."}[5m])
              or -rate(batchgate_quota_timeouts_total[5m]))
            / sum by (job, upstream) (rate(batchgate_requests_total[5m])) > 0.05
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "{{ $value | humanizePercentage }} of requests for {{ $labels.upstream }} end in 5xx"
          description: If its calls fail too, look at the upstream. If not, look at queue timeouts.

      - alert: BatchgateUpstreamThrottling
        expr: |
          sum by (job, upstream) (rate(batchgate_upstream_calls_total{status="429"}[5m]))
            / sum by (job, upstream) (rate(batchgate_upstream_calls_total[5m])) > 0.05
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $value | humanizePercentage }} of calls to {{ $labels.upstream }} get 429"
          description: Set BATCHGATE_UPSTREAM_RPM or _TPM to the account's limit, and check its billing.

      # An ejected endpoint is tried again now and then, so the gauge does not stay at 0.
      - alert: BatchgateEndpointEjected
        expr: min by (job, upstream, endpoint) (min_over_time(batchgate_endpoint_up[2m])) == 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "Endpoint {{ $labels.endpoint }} of {{ $labels.upstream }} keeps failing"
          description: Other endpoints take its calls, if there are any. Run batchgate check.

      - alert: BatchgateQueueTimeouts
        expr: sum by (job, priority) (rate(batchgate_queue_timeouts_total{priority!="low"}[5m])) > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "Requests of {{ $labels.priority }} priority time out in the queue"
          description: The upstream or its limits are too small. Raise them, or lower bulk work's priority.

      - alert: BatchgateQueueFull
        expr: sum by (job, tenant) (rate(batchgate_rejections_total{code="queue_full"}[5m])) > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "Tenant {{ $labels.tenant }} is refused because its queue is full"
          description: Have it send less at once, or raise its max_queued or BATCHGATE_MAX_QUEUED_MB.

      - alert: BatchgateRedisDown
        expr: min by (job, instance) (batchgate_redis_up) == 0
        for: 2m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} has lost Redis"
          description: It still answers, batching alone on its share of each limit. See redis_away in its log.

      - alert: BatchgateOverloaded
        expr: |
          histogram_quantile(0.99,
            sum by (job, instance, le) (rate(batchgate_event_loop_lag_seconds_bucket[5m]))) > 0.1
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "The event loop of {{ $labels.instance }} is running late"
          description: It is short of CPU. Add replicas, or raise its CPU limit to one core.

      - alert: BatchgateConfigRejected
        expr: |
          sum by (job, instance) (increase(batchgate_config_reloads_total{result="rejected"}[1h])) > 0
            unless
          sum by (job, instance) (increase(batchgate_config_reloads_total{result="applied"}[1h])) > 0
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} rejected its config file or a key file"
          description: It keeps the last good one, but may not start again. See config_rejected in its log.
