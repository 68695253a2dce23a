image:
  # No image is published. Build deploy/Dockerfile, push it, and name it here.
  repository: batchgate
  tag: local
  # sha256:... It is used in place of the tag.
  digest: ""
  pullPolicy: IfNotPresent
imagePullSecrets: []

# Environment variables: the settings of docs/configuration.md, OTEL_*, HTTPS_PROXY and so on.
# BATCHGATE_UPSTREAM_URL is required. Secrets are refused here, and so is a variable that the
# config file names as key_env or api_key_env.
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

# Whole Secrets or ConfigMaps as variables. The chart cannot see or check what they hold.
envFrom: []
#   - secretRef: {name: tenant-keys}

# The TOML file of tenants and upstreams. A change is applied without a restart.
config: ""
# Or a ConfigMap of your own, with that file under the key batchgate.toml.
existingConfigMap: ""

tls:
  # A Secret with tls.crt and tls.key. The proxy then speaks HTTPS, and a renewal needs no restart.
  secretName: ""

# The Secret with the token for the status page and the metrics. The ServiceMonitor sends it, the
# probes do not need it, and a change needs no restart.
adminToken: {}
#   name: batchgate
#   key: admin-token

# For batches and deferred requests (docs/jobs.md). Choose one of the two.
jobStore:
  # The Secret with a postgresql:// URL. Any number of replicas can share it.
  postgresUrl: {}
  #   name: batchgate
  #   key: postgres-url

  # SQLite on a volume. It needs `replicas: 1`, so the gateway is away during each upgrade.
  volume:
    enabled: false
    # Accepted work can take the store past BATCHGATE_JOB_STORE_MB, which is 10 GB by default.
    size: 20Gi
    # Block storage, and not NFS. Empty: the cluster's default.
    storageClassName: ""
    # A claim of your own. The chart's own claim is kept by `helm uninstall`.
    existingClaim: ""
    # The group that may write to the volume. 0 where the cluster assigns one, as OpenShift does.
    fsGroup: 10001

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

# The proxy only. The admin port is never on this Service, or on the Ingress.
service:
  type: ClusterIP
  port: 8790
  annotations: {}

ingress:
  enabled: false
  className: ""
  # Raise the controller's limits on body size and time here, and turn its buffering off.
  annotations: {}
  hosts: []
  # As in an Ingress: [{hosts: [llm.example.com], secretName: llm-tls}].
  tls: []

# The gateway never calls the Kubernetes API. An account is for extra containers or a mesh.
serviceAccount:
  create: false
  # Empty: the release's name if it is created, and otherwise the namespace's default account.
  name: ""
  annotations: {}
  automountToken: false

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
extraContainers: []
# With `restartPolicy: Always`, one of these starts before the gateway and stops after it. Use that
# for what the gateway needs while it drains, such as a database proxy.
extraInitContainers: []
# For a CA bundle, with SSL_CERT_FILE in `env`. Or for a Secret that is rotated without a restart,
# with BATCHGATE_UPSTREAM_API_KEY_FILE.
extraVolumes: []
extraVolumeMounts: []
