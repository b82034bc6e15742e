{{- $parts := include "joiner.parts" . | fromYaml }}
{{- $agent := .Values.agent }}
{{- if and (or $parts.agents $parts.webhook) $agent.createNamespace (ne $agent.namespace .Release.Namespace) }}
---
{{- /* Kept, since deleting it would delete whatever else is in it. The agents need host paths. */}}
apiVersion: v1
kind: Namespace
{{ include "joiner.metadata" (dict "root" . "name" $agent.namespace "labels" (dict "pod-security.kubernetes.io/enforce" "privileged") "annotations" (include "joiner.keep" . | fromYaml)) }}
{{- end }}
{{- if $parts.agents }}
---
apiVersion: v1
kind: ConfigMap
{{ include "joiner.metadata" (dict "root" . "name" "joiner-agent" "namespace" $agent.namespace) }}
data:
  agent.json: |
    {{- include "joiner.agent.config" . | nindent 4 }}
  {{- with include "joiner.agent.prometheus" . }}
  prometheus.yaml: {{ toJson . }}
  {{- end }}
{{- if not $agent.priorityClassName }}
---
apiVersion: scheduling.k8s.io/v1
kind: PriorityClass
{{ include "joiner.metadata" (dict "root" . "name" (include "joiner.agent.priorityClass" .)) }}
description: Joiner's agents go ahead of ordinary pods, but evict none to make room.
value: 1000000000
preemptionPolicy: Never
{{- end }}
{{- end }}
