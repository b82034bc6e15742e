{{- $parts := include "joiner.parts" . | fromYaml }}
{{- $monitor := .Values.serviceMonitor }}
{{- $agent := .Values.agent }}
{{- range $part := list "controller" "webhook" "linux" "windows" "cluster" }}
{{- if and $monitor.enabled (get $parts $part) }}
{{- $namespace := ternary $.Release.Namespace $agent.namespace (has $part (list "controller" "webhook")) }}
{{- $names := dict "controller" (include "joiner.fullname" $) "webhook" (include "joiner.webhookName" $) }}
{{- $name := get $names $part | default (include "joiner.agent.name" (list $ $part)) }}
{{- $own := dict "root" $ "part" $part "name" $name "namespace" $namespace }}
{{- $endpoint := dict "port" "http-metrics" "path" "/metrics" }}
{{- if has $part (list "linux" "windows") }}
{{- $_ := set $endpoint "relabelings" (list (dict "sourceLabels" (list "__meta_kubernetes_pod_node_name") "targetLabel" "node")) }}
---
apiVersion: v1
kind: Service
{{ include "joiner.metadata" $own }}
spec:
  clusterIP: None
  selector:
    {{- include "joiner.selector" (list $ $part) | nindent 4 }}
  ports:
    - {name: http-metrics, port: {{ $agent.port }}, targetPort: http-metrics, protocol: TCP}
{{- else if eq $part "controller" }}
{{- $given := include "joiner.present" (pick $monitor "relabelings" "metricRelabelings") | fromYaml }}
{{- $endpoint = merge (deepCopy ($monitor.endpointConfig | default dict)) $given $endpoint }}
{{- /* Karpenter's performance dashboard asks for these series of the job "karpenter". A dry run stands beside the real one. */}}
{{- if and (ne (include "joiner.name" $) "karpenter") (not $.Values.dryRun) }}
{{- $rename := dict "action" "replace" "sourceLabels" (list "__name__") "regex" "controller_runtime_.*" "targetLabel" "job" "replacement" "karpenter" }}
{{- $_ := set $endpoint "metricRelabelings" (prepend ($endpoint.metricRelabelings | default list) $rename) }}
{{- end }}
{{- end }}
---
apiVersion: monitoring.coreos.com/v1
kind: ServiceMonitor
{{ include "joiner.metadata" (merge (dict "labels" $monitor.additionalLabels) $own) }}
spec:
  jobLabel: app.kubernetes.io/name
  {{- if eq $part "controller" }}
  {{- include "joiner.present" (pick $monitor "sampleLimit") | indent 2 }}
  {{- end }}
  namespaceSelector:
    matchNames: [{{ quote $namespace }}]
  selector:
    matchLabels:
      {{- include "joiner.selector" (list $ $part) | nindent 6 }}
  endpoints:
    {{- list $endpoint | toYaml | nindent 4 }}
    {{- if and (eq $part "cluster") $monitor.clusterSeries }}
    - {port: cluster, path: /metrics, honorLabels: true}
    {{- end }}
{{- end }}
{{- end }}
