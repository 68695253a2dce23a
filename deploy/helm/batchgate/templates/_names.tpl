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
