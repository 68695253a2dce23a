# For the Prometheus Operator: scrapes every sidecar in this namespace, by the name of its port.
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  # It becomes part of the job label, in which the alert BatchgateDown looks for "batchgate".
  name: batchgate-sidecars
  # Add the labels that your Prometheus asks for in its podMonitorSelector.
spec:
  selector: {}
  podMetricsEndpoints:
    - port: batchgate-admin
      path: /metrics
      interval: 30s
      # If the sidecars have BATCHGATE_ADMIN_TOKEN:
      # authorization:
      #   credentials: {name: batchgate, key: admin-token}
