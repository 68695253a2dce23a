{{/* Short enough for the longest suffix, "-admin". */}}
{{- define "batchgate.name" -}}
{{- $name := ternary .Release.Name (printf "%s-batchgate" .Release.Name) (contains "batchgate" .Release.Name) -}}
{{- $name | trunc 57 | trimSuffix "-" -}}
{{- end -}}

{{- define "batchgate.selector" -}}
app.kubernetes.io/name: batchgate
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end -}}

{{- define "batchgate.labels" -}}
{{ include "batchgate.selector" . }}
app.kubernetes.io/version: {{ .Chart.AppVersion | quote }}
app.kubernetes.io/managed-by: {{ .Release.Service }}
{{- end -}}

{{/* Empty for the namespace's default account. */}}
{{- define "batchgate.serviceAccount" -}}
{{- with .Values.serviceAccount }}{{ .name | default (ternary (include "batchgate.name" $) "" (not (not .create))) }}{{ end }}
{{- end -}}

{{- define "batchgate.hasSeveralReplicas" -}}
{{- if or .Values.autoscaling.enabled (gt (int .Values.replicas) 1) }}true{{ end }}
{{- end -}}

{{- define "batchgate.speaksHttps" -}}
{{- if or (.Values.tls).secretName .Values.env.BATCHGATE_TLS_CERT_FILE }}true{{ end }}
{{- end -}}
