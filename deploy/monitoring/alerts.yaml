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

      # Callers see no error, so nothing else shows that the upstream is failing.
      - alert: BatchgateRetrying
        expr: |
          sum by (job) (rate(batchgate_fallbacks_total{reason=~"retried|other_endpoint|other_upstream"}[5m]))
            / sum by (job) (rate(batchgate_upstream_calls_total[5m])) > 0.05
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $value | humanizePercentage }} of calls are retries, or moves to another server"
          description: Retries hide an upstream's failures, but add latency. See its calls by status.

      - alert: BatchgateLatencyTargetMissed
        expr: |
          sum by (job, tenant) (rate(batchgate_latency_target_total{result="missed"}[5m]))
            / sum by (job, tenant) (rate(batchgate_latency_target_total[5m])) > 0.1
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $value | humanizePercentage }} of requests from {{ $labels.tenant }} miss their latency target"
          description: Add capacity or reserve some for high priority. Raise the target if one call alone takes longer.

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

      - alert: BatchgateMemoryBudgetLow
        expr: avg_over_time(batchgate_budget_used_bytes[5m]) / batchgate_budget_limit_bytes > 0.7
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} uses {{ $value | humanizePercentage }} of its memory budget"
          description: At 75% new requests wait. Add replicas, or raise BATCHGATE_MAX_QUEUED_MB and the memory limit.

      # An idle connection that gives way at the cap costs its client nothing, so it is left out.
      - alert: BatchgateConnectionsDropped
        expr: |
          sum by (job, instance, reason) (rate(
            batchgate_connections_dropped_total{port="proxy", reason=~"connection_limit|evicted_for_memory"}[5m])) > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} drops connections: {{ $labels.reason }}"
          description: Add replicas. Or raise its limit on open files, or BATCHGATE_MAX_QUEUED_MB for memory.

      - alert: BatchgateDrift
        expr: sum by (job, mode) (increase(batchgate_drifts_total[1h])) > 0
        labels: {severity: warning}
        annotations:
          summary: "Audits found that {{ $labels.mode }} merging changes answers"
          description: The log event drift_found names the tenant and the model. Run batchgate compare on their requests.

      - alert: BatchgateJobStoreDown
        expr: batchgate_job_store_up == 0
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} cannot use the job store"
          description: Live traffic goes on, but jobs wait and the Batch API answers 503. See job_store_away in its log.

      # A tenant is refused at half the limit, and a full disk refuses everyone at any level.
      - alert: BatchgateJobStoreFull
        expr: |
          max by (job) (batchgate_job_store_held_bytes / batchgate_job_store_limit_bytes) > 0.8
            or
          sum by (job) (rate(batchgate_rejections_total{code="store_full"}[5m])) > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: The job store is nearly full, or refuses new work
          description: Delete files that have been collected, or raise BATCHGATE_JOB_STORE_MB and the disk's size.

      # A batch's lines can all end at once, as a series' first value, which increase() would miss.
      - alert: BatchgateJobLinesFailing
        expr: |
          sum by (job, tenant) (
            batchgate_job_lines_total{result=~"failed|expired"} unless batchgate_job_lines_total offset 1h
              or increase(batchgate_job_lines_total{result=~"failed|expired"}[1h]))
            / sum by (job, tenant) (
              batchgate_job_lines_total unless batchgate_job_lines_total offset 1h
                or increase(batchgate_job_lines_total[1h])) > 0.1
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $value | humanizePercentage }} of job lines from {{ $labels.tenant }} failed or expired in the last hour"
          description: The batch's error file gives each line's reason.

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

      - alert: BatchgateLogsDropped
        expr: rate(batchgate_logs_dropped_total[5m]) > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} drops log lines"
          description: Whatever reads its stderr is too slow or has stopped. Requests are not held up.

      - alert: BatchgateConfigRejected
        expr: |
          sum by (job, instance) (increase(batchgate_config_reloads_total{result="rejected"}[1h])) > 0
            unless
          sum by (job, instance) (increase(batchgate_config_reloads_total{result="applied"}[1h])) > 0
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} rejected its config file, a key file or a certificate"
          description: It keeps the last good one, but may not start again. See config_rejected in its log.
