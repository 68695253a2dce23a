{{- if .Values.networkPolicy.enabled }}
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: {{ include "batchgate.name" . }}
  labels: {{- include "batchgate.labels" . | nindent 4 }}
spec:
  podSelector:
    matchLabels: {{- include "batchgate.selector" . | nindent 6 }}
  policyTypes: [Ingress]
  ingress:
    - ports: [{port: 8790}]
      {{- with .Values.networkPolicy.proxyFrom }}
      from: {{- toYaml . | nindent 8 }}
      {{- end }}
    {{- with .Values.networkPolicy.adminFrom }}
    - ports: [{port: 8791}]
      from: {{- toYaml . | nindent 8 }}
    {{- end }}
{{- end }}
