{{- $parts := include "joiner.parts" . | fromYaml }}
{{- $agent := .Values.agent }}
{{- $listening := list }}
{{- if or $parts.linux $parts.windows }}
{{- $listening = (include "joiner.agent.ports" . | fromYaml).ports | default list }}
{{- end }}
{{- $taken := list }}

{{- /* The names of the stack that Joiner replaced. Each appears with the first of its ports that the agents listen on. */}}
{{- range $kept := $agent.services }}
{{- $os := $kept.os | default "linux" }}
{{- $ports := ternary $listening list (empty $kept.ports) }}
{{- range $wanted := $kept.ports }}
{{- $protocol := $wanted.protocol | default "TCP" }}
{{- $target := $wanted.targetPort | default $wanted.port | int }}
{{- range $listening }}
{{- if and (eq (int .port) $target) (eq .protocol $protocol) }}
{{- $name := printf "%s-%d" (lower $protocol) (int $wanted.port) }}
{{- $ports = append $ports (dict "name" $name "protocol" $protocol "port" (int $wanted.port) "targetPort" $target) }}
{{- end }}
{{- end }}
{{- end }}
{{- if and $ports (get $parts $os) }}
{{- $namespace := $kept.namespace | default $agent.namespace }}
{{- $name := $kept.name }}
{{- if ne $namespace $agent.namespace }}
{{- /* A Service selects only pods of its own namespace, so the old name becomes an alias of one beside the agents. */}}
{{- $name = printf "joiner-%s-%s" (sha256sum (print $namespace "/" $name) | trunc 6) $name | trunc 63 | trimSuffix "-" }}
---
apiVersion: v1
kind: Service
{{ include "joiner.metadata" (dict "root" $ "part" $os "name" $kept.name "namespace" $namespace) }}
spec:
  type: ExternalName
  externalName: {{ printf "%s.%s.svc.%s" $name $agent.namespace $agent.clusterDomain | quote }}
{{- end }}
{{- $taken = append $taken $name }}
{{- include "joiner.agent.service" (merge (dict "root" $ "os" $os "name" $name "ports" (uniq $ports)) (pick $kept "headless" "internalTrafficPolicy")) }}
{{- end }}
{{- end }}

{{- /* The names that instrumented pods already send to. */}}
{{- range $os, $name := dict "linux" "cloudwatch-agent" "windows" "cloudwatch-agent-windows" }}
{{- range $suffix := list "" "-headless" }}
{{- if and $listening (get $parts $os) (not (has (print $name $suffix) $taken)) }}
{{- include "joiner.agent.service" (dict "root" $ "os" $os "name" (print $name $suffix) "ports" $listening "headless" $suffix "internalTrafficPolicy" "Local") }}
{{- end }}
{{- end }}
{{- end }}
