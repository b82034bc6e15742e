{{/* The agents' JSON. */}}
{{- define "joiner.agent.config" -}}
{{- $config := .Values.agent.config }}
{{- if or (empty $config) (eq (toString $config) "default") }}
{{- $config = .Values.agent.defaultConfig }}
{{- else if kindIs "string" $config }}
{{- $config = fromJson $config }}
{{- with $config.Error }}{{ fail (print "agent.config is not a JSON object: " .) }}{{ end }}
{{- end }}
{{- $config = deepCopy $config }}
{{- with .Values.agent.joiner }}{{ $config = mergeOverwrite $config (dict "joiner" .) }}{{ end }}
{{- if not .Values.containerInsights.enabled }}
{{- $_ := unset (dig "logs" "metrics_collected" dict $config) "kubernetes" }}
{{- end }}
{{- toPrettyJson $config }}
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
    {{- merge (dict "checksum/config" (include "joiner.agent.config" $root | sha256sum)) $agent.podAnnotations | toYaml | nindent 4 }}
spec:
  serviceAccountName: {{ include "joiner.agent.account" . | quote }}
  priorityClassName: {{ include "joiner.agent.priorityClass" $root | quote }}
  enableServiceLinks: false
  hostNetwork: {{ $hostNetwork }}
  dnsPolicy: {{ ternary "ClusterFirstWithHostNet" "ClusterFirst" $hostNetwork }}
  {{- /* Its last flush takes up to 25 s. */}}
  terminationGracePeriodSeconds: 30
  {{- include "joiner.present" (pick $root.Values "imagePullSecrets") | indent 2 }}
{{- end }}

{{- define "joiner.agent.env" -}}
{{- $own := dict "CLUSTER_NAME" (include "joiner.clusterName" .) "AWS_REGION" .Values.region }}
{{- range $name, $path := dict "K8S_NODE_NAME" "spec.nodeName" "HOST_IP" "status.hostIP" "HOSTNAME" "metadata.name" }}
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
{{- end }}

{{- define "joiner.agent.leaderRules" }}
{{- include "joiner.leaseRules" (list "joiner-agent-events" "joiner-agent-metrics") }}
- {apiGroups: [""], resources: [configmaps], verbs: [create]}
- {apiGroups: [""], resources: [configmaps], resourceNames: [joiner-agent-events], verbs: [get, patch]}
{{- end }}
