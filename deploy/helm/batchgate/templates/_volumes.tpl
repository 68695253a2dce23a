{{/*
What the chart mounts into the gateway, as a table by volume name. Each entry has the volume's
source, its mount, and the variables that point into it. Whole folders are mounted, because a
subPath mount never sees a change.
*/}}
{{- define "batchgate.mounts" -}}
{{- $variables := concat (keys .Values.env) (keys .Values.secretEnv) }}
{{- $volume := (.Values.jobStore).volume | default dict }}
{{- if or .Values.config .Values.existingConfigMap }}
config:
  source:
    configMap: {name: {{ .Values.existingConfigMap | default (include "batchgate.name" .) | quote }}}
  mount: {mountPath: /etc/batchgate, readOnly: true}
  env: {BATCHGATE_CONFIG: /etc/batchgate/batchgate.toml}
{{- end }}
{{- with (.Values.tls).secretName }}
batchgate-tls:
  source:
    secret: {secretName: {{ quote . }}}
  mount: {mountPath: /etc/batchgate-tls, readOnly: true}
  env:
    BATCHGATE_TLS_CERT_FILE: /etc/batchgate-tls/tls.crt
    BATCHGATE_TLS_KEY_FILE: /etc/batchgate-tls/tls.key
{{- end }}
{{- with .Values.adminToken }}
batchgate-admin:
  source:
    secret: {secretName: {{ quote .name }}, items: [{key: {{ quote .key }}, path: token}]}
  mount: {mountPath: /etc/batchgate-admin, readOnly: true}
  env: {BATCHGATE_ADMIN_TOKEN_FILE: /etc/batchgate-admin/token}
{{- end }}
{{- if $volume.enabled }}
batchgate-jobs:
  source:
    persistentVolumeClaim:
      claimName: {{ $volume.existingClaim | default (printf "%s-jobs" (include "batchgate.name" .)) | quote }}
  mount: {mountPath: /var/lib/batchgate}
  env: {BATCHGATE_JOB_STORE: /var/lib/batchgate/jobs.db}
{{- end }}
{{- /* Uploads may wait on disk, and the root is read-only. */}}
{{- $hasJobs := or $volume.enabled (.Values.jobStore).postgresUrl (has "BATCHGATE_JOB_STORE" $variables) (has "BATCHGATE_JOB_STORE_FILE" $variables) }}
{{- if and $hasJobs (not (has "TMPDIR" $variables)) }}
batchgate-tmp:
  source:
    emptyDir: {}
  mount: {mountPath: /var/tmp/batchgate}
  env: {TMPDIR: /var/tmp/batchgate}
{{- end }}
{{- end -}}
