{{- $volume := (.Values.jobStore).volume | default dict }}
{{- if and $volume.enabled (not $volume.existingClaim) }}
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: {{ include "batchgate.name" . }}-jobs
  labels: {{- include "batchgate.labels" . | nindent 4 }}
  annotations:
    # It holds results that have been paid for.
    helm.sh/resource-policy: keep
spec:
  accessModes: [ReadWriteOnce]
  {{- with $volume.storageClassName }}
  storageClassName: {{ quote . }}
  {{- end }}
  resources:
    requests: {storage: {{ required "jobStore.volume.size is not set" $volume.size | quote }}}
{{- end }}
