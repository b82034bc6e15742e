{{- if (include "joiner.parts" . | fromYaml).controller }}
{{- $values := .Values }}
{{- $controller := .Values.controller }}
{{- $own := dict "root" . "part" "controller" "name" (include "joiner.fullname" .) "namespace" .Release.Namespace }}
apiVersion: apps/v1
kind: Deployment
{{ include "joiner.metadata" $own }}
spec:
  replicas: {{ $values.replicas }}
  revisionHistoryLimit: {{ $values.revisionHistoryLimit }}
  {{- include "joiner.present" (pick $values "strategy") | indent 2 }}
  selector:
    matchLabels:
      {{- include "joiner.selector" (list . "controller") | nindent 6 }}
  template:
    metadata:
      labels:
        {{- include "joiner.podLabels" (list . "controller" $values.podLabels) | nindent 8 }}
      {{- include "joiner.present" (dict "annotations" $values.podAnnotations) | indent 6 }}
    spec:
      serviceAccountName: {{ include "joiner.controller.account" . | quote }}
      {{- /* A Service called "metrics" would set METRICS_PORT. */}}
      enableServiceLinks: false
      {{- $pod := pick $values "imagePullSecrets" "priorityClassName" "schedulerName" "hostNetwork" "dnsPolicy" "dnsConfig" "initContainers" "nodeSelector" "tolerations" }}
      {{- $_ := set $pod "terminationGracePeriodSeconds" (int $values.terminationGracePeriodSeconds) }}
      {{- include "joiner.present" (merge $pod (dict "securityContext" $values.podSecurityContext "volumes" $values.extraVolumes)) | indent 6 }}
      {{- include "joiner.controller.placement" . | indent 6 }}
      containers:
        - name: {{ $controller.containerName }}
          image: {{ include "joiner.image" (list . $controller.image "joiner" "") }}
          imagePullPolicy: {{ $values.imagePullPolicy }}
          args:
            {{- concat (list "controller") ($controller.extraArgs | default list) | toYaml | nindent 12 }}
          env:
            {{- include "joiner.controller.env" . | nindent 12 }}
          ports:
            - {name: http-metrics, containerPort: {{ $controller.metrics.port }}, protocol: TCP}
            - {name: http, containerPort: {{ $controller.healthProbe.port }}, protocol: TCP}
          {{- include "joiner.probes" (list "http" "/readyz" "http") | nindent 10 }}
          securityContext:
            {{- include "joiner.lockedDown" $controller.securityContext | nindent 12 }}
          {{- include "joiner.present" (merge (pick $controller "envFrom" "resources") (dict "volumeMounts" $controller.extraVolumeMounts)) | indent 10 }}
        {{- range $controller.sidecarContainer }}
        {{- $mounts := concat (.volumeMounts | default list) ($controller.extraVolumeMounts | default list) ($controller.sidecarVolumeMounts | default list) }}
        {{- list (ternary . (merge (dict "volumeMounts" $mounts) .) (empty $mounts)) | toYaml | nindent 8 }}
        {{- end }}
---
apiVersion: v1
kind: Service
{{ include "joiner.metadata" (merge (dict "annotations" $values.service.annotations) $own) }}
spec:
  selector:
    {{- include "joiner.selector" (list . "controller") | nindent 4 }}
  ports:
    - {name: http-metrics, port: {{ $controller.metrics.port }}, targetPort: http-metrics, protocol: TCP}
{{- include "joiner.budget" (merge (pick $values.podDisruptionBudget "maxUnavailable") $own) }}
---
{{- /* Also when it is empty, so that it can be patched in a hurry. */}}
apiVersion: v1
kind: ConfigMap
{{ include "joiner.metadata" (merge (dict "name" "joiner-settings") $own) }}
{{- with $values.joinerSettings }}
data:
  {{- range $key, $value := . }}
  {{ quote $key }}: {{ ternary $value (toJson $value) (kindIs "string" $value) | quote }}
  {{- end }}
{{- end }}
{{- end }}
