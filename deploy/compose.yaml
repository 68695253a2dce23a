# Two gateways that fill batches together and share one quota through Redis.
#
#   export BATCHGATE_UPSTREAM_URL=https://api.openai.com/v1
#   export BATCHGATE_FLEET_SECRET=$(openssl rand -hex 32)
#   docker compose -f deploy/compose.yaml up --build
#
# Callers send their own provider key. Ports are published on loopback only.
name: batchgate

x-hardened: &hardened
  read_only: true
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]
  restart: unless-stopped

x-gateway: &gateway
  <<: *hardened
  build:
    context: ..
    dockerfile: deploy/Dockerfile
  environment:
    BATCHGATE_UPSTREAM_URL: ${BATCHGATE_UPSTREAM_URL:?set it to the base URL of the LLM API}
    BATCHGATE_FLEET_SECRET: ${BATCHGATE_FLEET_SECRET:?set it to a long random text}
    BATCHGATE_UPSTREAM_KIND: ${BATCHGATE_UPSTREAM_KIND:-}
    BATCHGATE_UPSTREAM_RPM: ${BATCHGATE_UPSTREAM_RPM:-}
    BATCHGATE_UPSTREAM_TPM: ${BATCHGATE_UPSTREAM_TPM:-}
    BATCHGATE_MAX_IN_FLIGHT: ${BATCHGATE_MAX_IN_FLIGHT:-}
    BATCHGATE_ENDPOINT_MAX_IN_FLIGHT: ${BATCHGATE_ENDPOINT_MAX_IN_FLIGHT:-}
    BATCHGATE_RETRIES: ${BATCHGATE_RETRIES:-2}
    BATCHGATE_ADMIN_TOKEN: ${BATCHGATE_ADMIN_TOKEN:-}
    BATCHGATE_REDIS_URL: redis://redis:6379
    BATCHGATE_DRAIN_TIMEOUT_S: "60"
  # A third above the memory bound (docs/limits.md) of the default settings.
  mem_limit: 1536m
  stop_grace_period: 65s
  depends_on: [redis]

services:
  gateway-a:
    <<: *gateway
    ports: ["127.0.0.1:8790:8790", "127.0.0.1:8791:8791"]

  gateway-b:
    <<: *gateway
    ports: ["127.0.0.1:8792:8790", "127.0.0.1:8793:8791"]

  redis:
    <<: *hardened
    image: valkey/valkey:9-alpine
    user: "10001:10001"
    # Nothing in it needs to outlive it. When it is full, the gateways carry on alone.
    entrypoint: [valkey-server]
    command: [--save, "", --maxmemory, 256mb, --maxmemory-policy, noeviction, --protected-mode, "no"]
