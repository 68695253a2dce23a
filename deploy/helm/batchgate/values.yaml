image:
  # No image is published. Build deploy/Dockerfile, push it, and name it here.
  repository: batchgate
  tag: local
  pullPolicy: IfNotPresent
imagePullSecrets: []

# Environment variables: the settings of docs/configuration.md, OTEL_*, HTTPS_PROXY and so on.
# BATCHGATE_UPSTREAM_URL is required. Secrets are refused here.
env: {}
#   # A headless Service (clusterIP: None), so that each ready pod is an endpoint of the pool.
#   BATCHGATE_UPSTREAM_URL: dns+http://vllm-headless:8000
#   BATCHGATE_ENDPOINT_MAX_IN_FLIGHT: 64
#   BATCHGATE_RETRIES: 2

# Variables that come from Secrets you have made. They are set before `env`, so a value there
# can use one as $(NAME). Without BATCHGATE_REDIS_URL, each replica applies every limit in full.
secretEnv: {}
#   BATCHGATE_UPSTREAM_API_KEY: {name: batchgate, key: upstream-api-key}
#   BATCHGATE_FLEET_SECRET: {name: batchgate, key: fleet-secret}
#   BATCHGATE_REDIS_URL: {name: batchgate, key: redis-url}

# The TOML file of tenants and upstreams. A change is applied without a restart.
config: ""
# Or a ConfigMap of your own, with that file under the key batchgate.toml.
existingConfigMap: ""

# Ignored with autoscaling.
replicas: 2

autoscaling:
  enabled: false
  minReplicas: 2
  maxReplicas: 8
  # Of the CPU request.
  targetCPUPercent: 70

disruptionBudget:
  enabled: true
  maxUnavailable: 1

# A replica is one process and uses at most one core: add replicas, not cores.
# The memory limit is a third above the memory bound (docs/limits.md) of the default settings.
# Change it along with BATCHGATE_MAX_QUEUED_MB, BATCHGATE_MAX_BODY_MB and the cache.
resources:
  requests: {cpu: 500m, memory: 256Mi}
  limits: {memory: 1536Mi}

# A stopping pod serves as usual for preStopSeconds, while it is taken out of the Service.
# Then open requests get up to drainSeconds. The grace period is their sum and 5 s more.
preStopSeconds: 10
drainSeconds: 600

# "[::]" on a cluster whose pods have IPv6 addresses only.
listenHost: 0.0.0.0

# The proxy only. The admin port has no authentication, so it is never on this Service.
service:
  type: ClusterIP
  port: 8790
  annotations: {}

# Needs the Prometheus Operator.
serviceMonitor:
  enabled: false
  interval: 30s
  labels: {}

# Both lists hold NetworkPolicy peers.
networkPolicy:
  enabled: false
  # Empty: anyone may reach the proxy.
  proxyFrom: []
  # Empty: no pod may reach the admin port. Probes and kubectl port-forward still do.
  adminFrom: []

podAnnotations: {}
podLabels: {}
nodeSelector: {}
tolerations: []
affinity: {}
priorityClassName: ""
# For a CA bundle, with SSL_CERT_FILE in `env`. Or for a Secret that is rotated without a restart,
# with BATCHGATE_UPSTREAM_API_KEY_FILE.
extraVolumes: []
extraVolumeMounts: []
