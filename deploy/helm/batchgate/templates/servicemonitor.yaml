{{- if .Values.serviceMonitor.enabled }}
apiVersion: v1
kind: Service
metadata:
  name: {{ include "batchgate.name" . }}-admin
  labels:
    {{- include "batchgate.labels" . | nindent 4 }}
    app.kubernetes.io/component: admin
spec:
  clusterIP: None
  selector: {{- include "batchgate.selector" . | nindent 4 }}
  ports:
    - {name: admin, port: 8791, targetPort: admin}
---
apiVersion: monitoring.coreos.com/v1
kind: ServiceMonitor
metadata:
  name: {{ include "batchgate.name" . }}
  labels: {{- merge (include "batchgate.labels" . | fromYaml) .Values.serviceMonitor.labels | toYaml | nindent 4 }}
spec:
  selector:
    matchLabels:
      {{- include "batchgate.selector" . | nindent 6 }}
      app.kubernetes.io/component: admin
  endpoints:
    - port: admin
      path: /metrics
      interval: {{ .Values.serviceMonitor.interval }}
      {{- with .Values.adminToken }}
      authorization:
        credentials: {{ toJson . }}
      {{- end }}
{{- end }}
