{{/* The agents' JSON. */}}
{{- define "joiner.agent.config" -}}
{{- $config := .Values.agent.config }}
{{- if or (empty $config) (eq (toString $config) "default") }}
{{- $config = .Values.agent.defaultConfig }}
{{- else if eq (toString $config) "default:otel" }}
{{- $otlp := dict "grpc_endpoint" "0.0.0.0:4317" "http_endpoint" "0.0.0.0:4318" }}
{{- $config = merge (dict "traces" (dict "traces_collected" (dict "otlp" $otlp))) (deepCopy .Values.agent.defaultConfig) }}
{{- else if kindIs "string" $config }}
{{- $config = fromJson $config }}
{{- with $config.Error }}{{ fail (print "agent.config is not a JSON object: " .) }}{{ end }}
{{- end }}
{{- $config = deepCopy $config }}
{{- with .Values.agent.joiner }}{{ $config = mergeOverwrite $config (dict "joiner" .) }}{{ end }}
{{- if not .Values.containerInsights.enabled }}
{{- $_ := unset (dig "logs" "metrics_collected" dict $config) "kubernetes" }}
{{- $_ = unset (dig "logs" "metrics_collected" dict $config) "prometheus" }}
{{- end }}
{{- toPrettyJson $config }}
{{- end }}

{{/* The Prometheus configuration, if the values have one. */}}
{{- define "joiner.agent.prometheus" -}}
{{- with (.Values.agent.prometheus | default dict).config }}{{ ternary . (toYaml .) (kindIs "string" .) }}{{ end }}
{{- end }}

{{/* Not empty if the agents scrape Prometheus targets. */}}
{{- define "joiner.agent.scrapes" -}}
{{- if hasKey (include "joiner.agent.config" . | fromJson | dig "logs" "metrics_collected" dict) "prometheus" }}true{{ end }}
{{- end }}

{{/*
Takes the root and a part. As `volumes` and `mounts`: the agents' own files, and the extra ones that the part can use.
The cluster agent scrapes with the same files and credentials as the nodes, but has no use for a node's folders.
*/}}
{{- define "joiner.agent.files" -}}
{{- $root := index . 0 }}
{{- $part := index . 1 }}
{{- $volumes := list (dict "name" "config" "configMap" (dict "name" "joiner-agent")) }}
{{- $mounts := list (dict "name" "config" "mountPath" "/etc/joiner" "readOnly" true) }}
{{- $linux := $root.Values.agent.linux }}
{{- $shares := and (eq $part "cluster") (include "joiner.agent.scrapes" $root) }}
{{- $shared := list }}
{{- range $linux.extraVolumes }}
{{- if or (eq $part "linux") (and $shares (or .configMap .secret .projected)) }}
{{- $volumes = append $volumes . }}
{{- $shared = append $shared .name }}
{{- end }}
{{- end }}
{{- $isMounted := false }}
{{- range $linux.extraVolumeMounts }}
{{- if or (eq $part "linux") (has .name $shared) }}
{{- $mounts = append $mounts . }}
{{- $isMounted = or $isMounted (hasPrefix "/etc/prometheusconfig" .mountPath) }}
{{- end }}
{{- end }}
{{- if and (include "joiner.agent.prometheus" $root) (not $isMounted) }}
{{- $mounts = append $mounts (dict "name" "config" "mountPath" "/etc/prometheusconfig" "readOnly" true) }}
{{- end }}
{{- toYaml (dict "volumes" $volumes "mounts" $mounts) }}
{{- end }}

{{/* Takes the root and a part. */}}
{{- define "joiner.agent.name" -}}
joiner-agent{{ if ne (index . 1) "linux" }}-{{ index . 1 }}{{ end }}
{{- end }}

{{- define "joiner.agent.account" -}}
{{ (index . 0).Values.agent.serviceAccount.name | default "joiner-agent" }}{{ if ne (index . 1) "linux" }}-{{ index . 1 }}{{ end }}
{{- end }}

{{/* Takes an address and a port. A variable may hold either family, and the agent allows brackets around both. */}}
{{- define "joiner.agent.socket" -}}
{{- printf (ternary "[%s]:%v" "%s:%v" (regexMatch "[:$]" (index . 0))) (index . 0) (index . 1) }}
{{- end }}

{{- define "joiner.agent.priorityClass" -}}
{{ .Values.agent.priorityClassName | default (print (include "joiner.fullname" .) "-agent") }}
{{- end }}

{{/* Takes the root and a part. The start of a pod template, up to what differs between the agents. */}}
{{- define "joiner.agent.pod" -}}
{{- $root := index . 0 }}
{{- $agent := $root.Values.agent }}
{{- $hostNetwork := or $agent.hostNetwork (eq (index . 1) "windows") -}}
metadata:
  labels:
    {{- include "joiner.podLabels" (append . $agent.podLabels) | nindent 4 }}
  annotations:
    {{- merge (dict "checksum/config" (print (include "joiner.agent.config" $root) (include "joiner.agent.prometheus" $root) | sha256sum)) $agent.podAnnotations | toYaml | nindent 4 }}
spec:
  serviceAccountName: {{ include "joiner.agent.account" . | quote }}
  priorityClassName: {{ include "joiner.agent.priorityClass" $root | quote }}
  enableServiceLinks: false
  hostNetwork: {{ $hostNetwork }}
  dnsPolicy: {{ ternary "ClusterFirstWithHostNet" "ClusterFirst" $hostNetwork }}
  {{- /* The last flush takes up to 25 s. Only a node's agent may have to outlast other pods first. */}}
  terminationGracePeriodSeconds: {{ ternary 30 ($agent.terminationGracePeriodSeconds | default 150 | int) (eq (index . 1) "cluster") }}
  {{- include "joiner.present" (pick $root.Values "imagePullSecrets") | indent 2 }}
{{- end }}

{{- define "joiner.agent.env" -}}
{{- $own := dict "CLUSTER_NAME" (include "joiner.clusterName" .) "AWS_REGION" .Values.region }}
{{- if .Values.useDualstackEndpoint }}{{ $_ := set $own "AWS_USE_DUALSTACK_ENDPOINT" "true" }}{{ end }}
{{- range $name, $path := dict "K8S_NODE_NAME" "spec.nodeName" "HOST_IP" "status.hostIP" "HOSTNAME" "metadata.name" "HOST_NAME" "spec.nodeName" "K8S_NAMESPACE" "metadata.namespace" }}
{{- $_ := set $own $name (dict "fieldRef" (dict "fieldPath" $path)) }}
{{- end }}
{{- include "joiner.env" (list $own .Values.agent.env) }}
{{- end }}

{{/* The arguments that Linux and Windows share. */}}
{{- define "joiner.agent.nodeArgs" -}}
{{- $agent := .Values.agent }}
{{- $parts := include "joiner.parts" . | fromYaml -}}
- run
- --only={{ join "," $parts.signals }}
- {{ print "--bind=" $agent.bindAddress | quote }}
- --listen={{ include "joiner.agent.socket" (list $agent.bindAddress $agent.port) }}
- --memory-mib={{ $agent.memoryMiB }}
{{- if .Values.containerInsights.enabled }}
- --kubelet-url=https://{{ include "joiner.agent.socket" (list "$(HOST_IP)" $agent.kubeletPort) }}
{{- /* The kubelet's list of pods needs nodes/proxy before Kubernetes 1.33, which also allows running commands. */}}
- --pods-from=api
{{- end }}
{{- if $parts.cluster }}
- --cluster-agent-url=http://joiner-agent-cluster.{{ $agent.namespace }}.svc:{{ $agent.cluster.port }}
{{- end }}
{{- end }}

{{- define "joiner.agent.nodeRules" }}
- {apiGroups: [""], resources: [nodes], verbs: [get]}
- {apiGroups: [""], resources: [pods], verbs: [list, watch]}
{{- if .Values.containerInsights.enabled }}
- {apiGroups: [""], resources: [nodes/stats], verbs: [get]}
{{- end }}
{{- if include "joiner.agent.scrapes" . }}
- {apiGroups: [""], resources: [services, nodes/metrics], verbs: [get]}
- {nonResourceURLs: [/metrics], verbs: [get]}
{{- end }}
{{- with .Values.agent.additionalClusterRoleRules }}
{{ toYaml . }}
{{- end }}
{{- end }}

{{- define "joiner.agent.clusterRules" }}
- {apiGroups: [""], resources: [nodes], verbs: [get, list, watch]}
- {apiGroups: [""], resources: [pods, namespaces, services, persistentvolumes, persistentvolumeclaims, events], verbs: [list, watch]}
- {apiGroups: [apps], resources: [deployments, replicasets, statefulsets, daemonsets], verbs: [list, watch]}
- {apiGroups: [batch], resources: [jobs, cronjobs], verbs: [list, watch]}
- {apiGroups: [discovery.k8s.io], resources: [endpointslices], verbs: [list, watch]}
- {apiGroups: [networking.k8s.io], resources: [ingresses], verbs: [list, watch]}
- {nonResourceURLs: [/metrics], verbs: [get]}
{{- if and .Values.agent.additionalClusterRoleRules (include "joiner.agent.scrapes" .) }}
{{ toYaml .Values.agent.additionalClusterRoleRules }}
{{- end }}
{{- end }}

{{/* A HostProcess pod has no cluster DNS, so it finds the cluster agent through the API server. */}}
{{- define "joiner.agent.lookupRules" }}
- {apiGroups: [""], resources: [services], resourceNames: [joiner-agent-cluster], verbs: [list]}
- {apiGroups: [discovery.k8s.io], resources: [endpointslices], verbs: [list]}
{{- end }}

{{- define "joiner.agent.leaderRules" }}
{{- include "joiner.leaseRules" (list "joiner-agent-events" "joiner-agent-metrics" "joiner-agent-prometheus") }}
- {apiGroups: [""], resources: [configmaps], verbs: [create]}
- {apiGroups: [""], resources: [configmaps], resourceNames: [joiner-agent-events], verbs: [get, patch]}
{{- end }}
