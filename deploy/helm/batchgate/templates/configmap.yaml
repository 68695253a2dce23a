{{- if .Values.config }}
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ include "batchgate.name" . }}
  labels: {{- include "batchgate.labels" . | nindent 4 }}
data:
  batchgate.toml: {{ toJson .Values.config }}
{{- end }}
