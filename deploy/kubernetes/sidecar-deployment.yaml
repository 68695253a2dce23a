# An app with the gateway as a native sidecar (Kubernetes 1.29 or later).
# Set both images, and apply redis.yaml first: through it, all the pods fill batches together.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: my-app
spec:
  replicas: 3
  selector:
    matchLabels: {app.kubernetes.io/name: my-app}
  template:
    metadata:
      labels: {app.kubernetes.io/name: my-app}
      # For a Prometheus that goes by annotations. For the Operator: ../monitoring/podmonitor.yaml.
      annotations:
        prometheus.io/scrape: "true"
        prometheus.io/port: "8791"
        prometheus.io/path: /metrics
    spec:
      # Shared: the app has it first, and the gateway gets SIGTERM only once the app has exited.
      # 30 s for the app, 25 s for the drain, 5 s to spare.
      terminationGracePeriodSeconds: 60
      securityContext:
        runAsNonRoot: true
        seccompProfile: {type: RuntimeDefault}
      initContainers:
        - name: batchgate
          image: batchgate:local
          # This makes it a sidecar: started before the app, stopped after it.
          restartPolicy: Always
          env:
            - {name: BATCHGATE_UPSTREAM_URL, value: "https://api.openai.com/v1"}
            # Over all pods together. Set it to your account's limit.
            - {name: BATCHGATE_UPSTREAM_RPM, value: "3000"}
            - {name: BATCHGATE_RETRIES, value: "3"}
            # Only this pod can reach the proxy. Probes and scrapes come to the admin port.
            - {name: BATCHGATE_LISTEN, value: "127.0.0.1:8790"}
            - {name: BATCHGATE_ADMIN_LISTEN, value: "0.0.0.0:8791"}
            - {name: BATCHGATE_DRAIN_TIMEOUT_S, value: "25"}
            - {name: BATCHGATE_MAX_QUEUED_MB, value: "64"}
            - {name: BATCHGATE_MAX_BODY_MB, value: "32"}
            - name: REDIS_PASSWORD
              valueFrom:
                secretKeyRef: {name: batchgate, key: redis-password}
            - {name: BATCHGATE_REDIS_URL, value: "redis://:$(REDIS_PASSWORD)@batchgate-redis:6379"}
            - name: BATCHGATE_FLEET_SECRET
              valueFrom:
                secretKeyRef: {name: batchgate, key: fleet-secret}
          ports:
            - {name: batchgate-admin, containerPort: 8791}
          # The app starts once this passes. There is no readiness probe, so that a busy
          # gateway cannot take the app out of its own Service.
          startupProbe:
            httpGet: {path: /readyz, port: 8791}
            periodSeconds: 1
            failureThreshold: 60
          livenessProbe:
            httpGet: {path: /healthz, port: 8791}
            timeoutSeconds: 5
            failureThreshold: 6
          resources:
            requests: {cpu: 100m, memory: 128Mi}
            # A third above the memory bound (docs/limits.md) of the two _MB settings above.
            limits: {memory: 512Mi}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
      containers:
        - name: app
          image: my-app:local
          env:
            # The app keeps its own provider key, which the gateway forwards.
            - {name: OPENAI_BASE_URL, value: "http://127.0.0.1:8790/v1"}
          securityContext:
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
