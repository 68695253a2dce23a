# A headless Service for your own model servers. Its name has one address for each ready pod, so
# with BATCHGATE_UPSTREAM_URL=dns+http://vllm-headless:8000 the gateway balances calls among them.
# An ordinary Service balances connections, and kept-alive ones can all end up on one pod.
apiVersion: v1
kind: Service
metadata:
  name: vllm-headless
spec:
  clusterIP: None
  # The labels of your model server's pods.
  selector:
    app.kubernetes.io/name: vllm
  ports:
    # Callers connect straight to a pod, so the URL must have the pod's own port.
    - {name: http, port: 8000}
