{{- $parts := include "joiner.parts" . | fromYaml }}
{{- $agent := .Values.agent }}
{{- range $os := list "linux" "windows" }}
{{- if get $parts $os }}
---
apiVersion: apps/v1
kind: DaemonSet
{{ include "joiner.metadata" (dict "root" $ "part" $os "name" (include "joiner.agent.name" (list $ $os)) "namespace" $agent.namespace) }}
spec:
  {{- include "joiner.present" (pick $agent "updateStrategy") | indent 2 }}
  selector:
    matchLabels:
      {{- include "joiner.selector" (list $ $os) | nindent 6 }}
  template:
    {{- include "joiner.agent.pod" (list $ $os) | nindent 4 }}
      {{- include "joiner.present" (pick $agent "affinity" "tolerations") | indent 6 }}
      nodeSelector:
        {{- merge (dict "kubernetes.io/os" $os) ($agent.nodeSelector | default dict) | toYaml | nindent 8 }}
      os: {name: {{ $os }}}
      {{- include (printf "joiner.agent.%sPod" $os) $ | nindent 6 }}
          imagePullPolicy: {{ $.Values.imagePullPolicy }}
          env:
            {{- include "joiner.agent.env" $ | nindent 12 }}
          {{- /* The signals' ports are not declared: a clash over one would keep the whole pod off the node. */}}
          ports:
            - {name: http-metrics, containerPort: {{ $agent.port }}, protocol: TCP}
          {{- include "joiner.probes" (list "http-metrics" "/healthz" "http-metrics") | nindent 10 }}
          {{- include "joiner.present" (pick $agent "resources") | indent 10 }}
{{- end }}
{{- end }}
