{{- include "batchgate.checks" . }}
{{- $mounts := include "batchgate.mounts" . | fromYaml }}
{{- $hasStoreVolume := hasKey $mounts "batchgate-jobs" }}
apiVersion: apps/v1
kind: Deployment
metadata:
  name: {{ include "batchgate.name" . }}
  labels: {{- include "batchgate.labels" . | nindent 4 }}
spec:
  {{- if not .Values.autoscaling.enabled }}
  replicas: {{ .Values.replicas }}
  {{- end }}
  strategy:
    {{- if $hasStoreVolume }}
    # The old pod stops first, since a new one on another node cannot attach the volume until then.
    rollingUpdate: {maxUnavailable: 1, maxSurge: 0}
    {{- else }}
    rollingUpdate: {maxUnavailable: 0, maxSurge: 1}
    {{- end }}
  selector:
    matchLabels: {{- include "batchgate.selector" . | nindent 6 }}
  template:
    metadata:
      labels: {{- merge (include "batchgate.labels" . | fromYaml) .Values.podLabels | toYaml | nindent 8 }}
      {{- with .Values.podAnnotations }}
      annotations: {{- toYaml . | nindent 8 }}
      {{- end }}
    spec:
      {{- with include "batchgate.serviceAccount" . }}
      serviceAccountName: {{ quote . }}
      {{- end }}
      automountServiceAccountToken: {{ (.Values.serviceAccount).automountToken | default false }}
      enableServiceLinks: false
      terminationGracePeriodSeconds: {{ add .Values.preStopSeconds .Values.drainSeconds 5 }}
      securityContext:
        runAsNonRoot: true
        seccompProfile: {type: RuntimeDefault}
        {{- with ternary (dig "jobStore" "volume" "fsGroup" 10001 .Values.AsMap) 0 $hasStoreVolume }}
        fsGroup: {{ int . }}
        # Otherwise each start would make the store's file readable by the group.
        fsGroupChangePolicy: OnRootMismatch
        {{- end }}
      topologySpreadConstraints:
        - maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels: {{- include "batchgate.selector" . | nindent 14 }}
      {{- range $field := list "imagePullSecrets" "nodeSelector" "tolerations" "affinity" "priorityClassName" }}
      {{- with get $.Values $field }}
      {{ $field }}: {{- toYaml . | nindent 8 }}
      {{- end }}
      {{- end }}
      {{- with .Values.extraInitContainers }}
      initContainers: {{- toYaml . | nindent 8 }}
      {{- end }}
      containers:
        - name: batchgate
          {{- with .Values.image }}
          image: {{ ternary (printf "%s:%s" .repository .tag) (printf "%s@%s" .repository .digest) (empty .digest) | quote }}
          {{- end }}
          imagePullPolicy: {{ .Values.image.pullPolicy }}
          {{- with .Values.envFrom }}
          envFrom: {{- toYaml . | nindent 12 }}
          {{- end }}
          env:
            - {name: BATCHGATE_LISTEN, value: "{{ .Values.listenHost }}:8790"}
            - {name: BATCHGATE_ADMIN_LISTEN, value: "{{ .Values.listenHost }}:8791"}
            - {name: BATCHGATE_DRAIN_TIMEOUT_S, value: "{{ int .Values.drainSeconds }}"}
            {{- range $mounts }}
            {{- range $name, $value := .env }}
            - {name: {{ $name }}, value: {{ $value }}}
            {{- end }}
            {{- end }}
            {{- with (.Values.jobStore).postgresUrl }}
            - name: BATCHGATE_JOB_STORE
              valueFrom:
                secretKeyRef: {{ toJson . }}
            {{- end }}
            {{- range $name, $source := .Values.secretEnv }}
            - name: {{ $name | quote }}
              valueFrom:
                secretKeyRef: {{ toJson $source }}
            {{- end }}
            {{- range $name, $value := .Values.env }}
            - name: {{ $name | quote }}
              {{- /* quote alone would write a million as 1e+06. */}}
              value: {{ ternary $value (toJson $value) (kindIs "string" $value) | quote }}
            {{- end }}
          ports:
            - {name: proxy, containerPort: 8790}
            - {name: admin, containerPort: 8791}
          startupProbe:
            httpGet: {path: /readyz, port: admin}
            periodSeconds: 1
            failureThreshold: 60
          readinessProbe:
            httpGet: {path: /readyz, port: admin}
            periodSeconds: 5
            timeoutSeconds: 5
          livenessProbe:
            httpGet: {path: /healthz, port: admin}
            timeoutSeconds: 5
            failureThreshold: 6
          {{- if .Values.preStopSeconds }}
          lifecycle:
            # An idle gateway exits at once on SIGTERM, before the Service has dropped it.
            preStop:
              sleep: {seconds: {{ .Values.preStopSeconds }}}
          {{- end }}
          resources: {{- toYaml .Values.resources | nindent 12 }}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          {{- if or $mounts .Values.extraVolumeMounts }}
          volumeMounts:
            {{- range $name, $each := $mounts }}
            - {{ merge (dict "name" $name) $each.mount | toJson }}
            {{- end }}
            {{- with .Values.extraVolumeMounts }}{{ toYaml . | nindent 12 }}{{ end }}
          {{- end }}
        {{- with .Values.extraContainers }}{{ toYaml . | nindent 8 }}{{ end }}
      {{- if or $mounts .Values.extraVolumes }}
      volumes:
        {{- range $name, $each := $mounts }}
        - {{ merge (dict "name" $name) $each.source | toJson }}
        {{- end }}
        {{- with .Values.extraVolumes }}{{ toYaml . | nindent 8 }}{{ end }}
      {{- end }}
