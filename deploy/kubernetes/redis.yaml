# A disposable Redis for the gateways of one namespace. It needs this Secret, as they do:
#
#   kubectl create secret generic batchgate \
#     --from-literal=redis-password=$(openssl rand -hex 32) \
#     --from-literal=fleet-secret=$(openssl rand -hex 32)
apiVersion: apps/v1
kind: Deployment
metadata:
  name: batchgate-redis
spec:
  replicas: 1
  # Two at once would split the fleet, and each half would spend the whole quota.
  strategy: {type: Recreate}
  selector:
    matchLabels: {app.kubernetes.io/name: batchgate-redis}
  template:
    metadata:
      labels: {app.kubernetes.io/name: batchgate-redis}
    spec:
      automountServiceAccountToken: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        runAsGroup: 10001
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: redis
          image: valkey/valkey:9-alpine
          command: [valkey-server]
          args:
            - --requirepass
            - $(REDIS_PASSWORD)
            - --save
            - ""
            - --maxmemory
            - 256mb
            - --maxmemory-policy
            - noeviction
          env:
            - name: REDIS_PASSWORD
              valueFrom:
                secretKeyRef: {name: batchgate, key: redis-password}
          ports:
            - {name: redis, containerPort: 6379}
          readinessProbe:
            tcpSocket: {port: redis}
            periodSeconds: 2
          resources:
            requests: {cpu: 100m, memory: 128Mi}
            limits: {memory: 512Mi}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
---
apiVersion: v1
kind: Service
metadata:
  name: batchgate-redis
spec:
  selector: {app.kubernetes.io/name: batchgate-redis}
  ports:
    - {name: redis, port: 6379, targetPort: redis}
