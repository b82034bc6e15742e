{{/* Takes a default port and the configured address, if any. */}}
{{- define "joiner.agent.portNumber" }}
{{- regexFind ":[0-9]+$" (toString (index . 1)) | trimPrefix ":" | default (index . 0) }}
{{- end }}

{{/* Takes a name, a protocol, a default port and the configured address, if any. An entry of a Service's ports. */}}
{{- define "joiner.agent.port" }}
- {name: {{ index . 0 }}, protocol: {{ index . 1 }}, port: {{ include "joiner.agent.portNumber" (slice . 2) }}}
{{- end }}

{{/* As `ports`: what the node agents listen on for pods, by their configuration and the signals that are on. */}}
{{- define "joiner.agent.ports" -}}
{{- $config := include "joiner.agent.config" . | fromJson }}
{{- $signals := (include "joiner.parts" . | fromYaml).signals }}
{{- $metrics := dig "metrics" "metrics_collected" dict $config | default dict }}
{{- $asLogs := dig "logs" "metrics_collected" dict $config | default dict }}
{{- $traces := dig "traces" "traces_collected" dict $config | default dict }}
{{- $own := dig "joiner" "traces" "application_signals" dict $config | default dict -}}
ports:
{{- if has "traces" $signals }}
{{- $spans := or (kindIs "map" $traces.application_signals) (kindIs "map" $traces.app_signals) }}
{{- if or $spans (kindIs "map" $asLogs.application_signals) (kindIs "map" $asLogs.app_signals) }}
{{- include "joiner.agent.port" (list "signals-grpc" "TCP" 4315 $own.grpc_endpoint) }}
{{- include "joiner.agent.port" (list "signals-http" "TCP" 4316 $own.http_endpoint) }}
{{- end }}
{{- if kindIs "map" $traces.otlp }}
{{- include "joiner.agent.port" (list "otlp-grpc" "TCP" 4317 $traces.otlp.grpc_endpoint) }}
{{- include "joiner.agent.port" (list "otlp-http" "TCP" 4318 $traces.otlp.http_endpoint) }}
{{- end }}
{{- if or $spans (kindIs "map" $traces.xray) }}
{{- $proxy := dig "tcp_proxy" "bind_address" "" ($traces.xray | default dict) | default $own.proxy_endpoint }}
{{- include "joiner.agent.port" (list "xray-proxy" "TCP" 2000 $proxy) }}
{{- end }}
{{- if kindIs "map" $traces.xray }}
{{- include "joiner.agent.port" (list "xray" "UDP" 2000 $traces.xray.bind_address) }}
{{- end }}
{{- end }}
{{- if has "metrics" $signals }}
{{- /* Custom metrics may share their ports with spans and with each other, and a Service lists a port once. */}}
{{- $listed := list }}
{{- if and (has "traces" $signals) (kindIs "map" $traces.otlp) }}
{{- $listed = list (include "joiner.agent.portNumber" (list 4317 $traces.otlp.grpc_endpoint)) (include "joiner.agent.portNumber" (list 4318 $traces.otlp.http_endpoint)) }}
{{- end }}
{{- range $name, $otlp := dict "metrics" $metrics.otlp "emf-otlp" $asLogs.otlp }}
{{- if kindIs "map" $otlp }}
{{- range $protocol, $default := dict "grpc" 4317 "http" 4318 }}
{{- $address := get $otlp (print $protocol "_endpoint") }}
{{- $number := include "joiner.agent.portNumber" (list $default $address) }}
{{- if and (or $address (not (or $otlp.grpc_endpoint $otlp.http_endpoint))) (not (has $number $listed)) }}
{{- $listed = append $listed $number }}
{{- include "joiner.agent.port" (list (print $name "-" $protocol) "TCP" $default $address) }}
{{- end }}
{{- end }}
{{- end }}
{{- end }}
{{- if kindIs "map" $asLogs.emf }}
{{- $address := $asLogs.emf.service_address | default "" }}
{{- if not (hasPrefix "udp:" $address) }}{{ include "joiner.agent.port" (list "emf-tcp" "TCP" 25888 $address) }}{{ end }}
{{- if not (hasPrefix "tcp:" $address) }}{{ include "joiner.agent.port" (list "emf-udp" "UDP" 25888 $address) }}{{ end }}
{{- end }}
{{- if kindIs "map" $metrics.statsd }}
{{- include "joiner.agent.port" (list "statsd" "UDP" 8125 $metrics.statsd.service_address) }}
{{- end }}
{{- end }}
{{- end }}

{{/* A Service of the node agents, from root, os, name, ports, headless and internalTrafficPolicy. */}}
{{- define "joiner.agent.service" }}
---
apiVersion: v1
kind: Service
{{ include "joiner.metadata" (dict "root" .root "part" .os "name" .name "namespace" .root.Values.agent.namespace) }}
spec:
  {{- if .headless }}
  clusterIP: None
  {{- else }}
  internalTrafficPolicy: {{ .internalTrafficPolicy | default "Cluster" }}
  {{- end }}
  selector:
    {{- include "joiner.selector" (list .root .os) | nindent 4 }}
  ports:
    {{- toYaml .ports | nindent 4 }}
{{- end }}
