{{/*
Mistakes that the schema cannot see. A table of values may be missing altogether, as it is after
`helm upgrade --reuse-values` from a chart that did not have it, so templates write (.Values.a).b.
*/}}
{{- define "batchgate.checks" -}}
{{- $variables := concat (keys .Values.env) (keys .Values.secretEnv) }}
{{- if not (or .Values.envFrom (has "BATCHGATE_UPSTREAM_URL" $variables)) }}
  {{- fail "env.BATCHGATE_UPSTREAM_URL is not set: it must be the base URL of the LLM API" }}
{{- end }}
{{- if ne (len $variables) (len (uniq $variables)) }}
  {{- fail "a variable is in both env and secretEnv: set it in one" }}
{{- end }}
{{- if and .Values.config .Values.existingConfigMap }}
  {{- fail "config and existingConfigMap are both set: set one" }}
{{- end }}

{{- $volume := ((.Values.jobStore).volume).enabled }}
{{- $postgres := (.Values.jobStore).postgresUrl }}
{{- if and $volume $postgres }}
  {{- fail "jobStore.volume and jobStore.postgresUrl are both set: set one" }}
{{- end }}
{{- if and $volume (include "batchgate.hasSeveralReplicas" .) }}
  {{- fail "jobStore.volume is SQLite, which is for one pod: set replicas to 1 with no autoscaling, or use jobStore.postgresUrl" }}
{{- end }}

{{- $owners := dict }}
{{- if (.Values.tls).secretName }}
  {{- $owners = merge $owners (dict "BATCHGATE_TLS_CERT" "tls" "BATCHGATE_TLS_KEY" "tls") }}
{{- end }}
{{- if .Values.adminToken }}{{ $_ := set $owners "BATCHGATE_ADMIN_TOKEN" "adminToken" }}{{ end }}
{{- if or $volume $postgres }}{{ $_ := set $owners "BATCHGATE_JOB_STORE" "jobStore" }}{{ end }}
{{- range $name := $variables }}
  {{- $setting := trimSuffix "_FILE" $name }}
  {{- with get $owners $setting }}
    {{- fail (printf "%s and the value %s are both set: set one" $name .) }}
  {{- end }}
  {{- if and (eq $setting "BATCHGATE_ADMIN_TOKEN") ($.Values.serviceMonitor).enabled }}
    {{- fail (printf "the ServiceMonitor cannot send %s: set the value adminToken instead" $name) }}
  {{- end }}
{{- end }}

{{- /* lookup finds nothing under `helm template`, which has no cluster. */}}
{{- $config := .Values.config | default "" }}
{{- with .Values.existingConfigMap }}
  {{- $config = lookup "v1" "ConfigMap" $.Release.Namespace . | dig "data" "batchgate.toml" "" }}
{{- end }}
{{- $config = regexReplaceAll `(?m)^\s*#.*` $config "" }}
{{- range $name, $value := .Values.env }}
  {{- $isKey := regexMatch (printf `key_env["']?\s*=\s*["']+\s*%s["']` (regexQuoteMeta $name)) $config }}
  {{- if and $isKey (not (regexMatch `^\$\(\w+\)$` (toString $value))) }}
    {{- fail (printf "env.%s is a key, since the config file names it: move it to secretEnv" $name) }}
  {{- end }}
{{- end }}
{{- end -}}
