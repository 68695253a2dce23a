apiVersion: v2
name: batchgate
description: A shared reverse proxy that merges concurrent LLM API requests into fewer calls
version: 0.1.0
appVersion: "0.1.0"
# For the preStop sleep action.
kubeVersion: ">=1.30.0-0"
