{{- $variables := concat (keys .Values.env) (keys .Values.secretEnv) }}
{{- if not (has "BATCHGATE_UPSTREAM_URL" $variables) }}
{{- fail "env.BATCHGATE_UPSTREAM_URL is not set: it must be the base URL of the LLM API" }}
{{- end }}
{{- if ne (len $variables) (len (uniq $variables)) }}
{{- fail "a variable is in both env and secretEnv: set it in one" }}
{{- end }}
{{- if and .Values.config .Values.existingConfigMap }}
{{- fail "config and existingConfigMap are both set: set one" }}
{{- end }}
{{- $hasConfig := or .Values.config .Values.existingConfigMap }}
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
    rollingUpdate: {maxUnavailable: 0, maxSurge: 1}
  selector:
    matchLabels: {{- include "batchgate.selector" . | nindent 6 }}
  template:
    metadata:
      labels: {{- merge (include "batchgate.labels" . | fromYaml) .Values.podLabels | toYaml | nindent 8 }}
      {{- with .Values.podAnnotations }}
      annotations: {{- toYaml . | nindent 8 }}
      {{- end }}
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false
      terminationGracePeriodSeconds: {{ add .Values.preStopSeconds .Values.drainSeconds 5 }}
      securityContext:
        runAsNonRoot: true
        seccompProfile: {type: RuntimeDefault}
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
      containers:
        - name: batchgate
          image: {{ printf "%s:%s" .Values.image.repository .Values.image.tag | quote }}
          imagePullPolicy: {{ .Values.image.pullPolicy }}
          env:
            - {name: BATCHGATE_LISTEN, value: "{{ .Values.listenHost }}:8790"}
            - {name: BATCHGATE_ADMIN_LISTEN, value: "{{ .Values.listenHost }}:8791"}
            - {name: BATCHGATE_DRAIN_TIMEOUT_S, value: "{{ int .Values.drainSeconds }}"}
            {{- if $hasConfig }}
            - {name: BATCHGATE_CONFIG, value: /etc/batchgate/batchgate.toml}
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
          {{- if or $hasConfig .Values.extraVolumeMounts }}
          volumeMounts:
            {{- if $hasConfig }}
            # The whole folder: a subPath mount never sees a change.
            - {name: config, mountPath: /etc/batchgate, readOnly: true}
            {{- end }}
            {{- with .Values.extraVolumeMounts }}{{ toYaml . | nindent 12 }}{{ end }}
          {{- end }}
      {{- if or $hasConfig .Values.extraVolumes }}
      volumes:
        {{- if $hasConfig }}
        - name: config
          configMap:
            name: {{ .Values.existingConfigMap | default (include "batchgate.name" .) | quote }}
        {{- end }}
        {{- with .Values.extraVolumes }}{{ toYaml . | nindent 8 }}{{ end }}
      {{- end }}
