{{/* What differs between the node agents. Each ends inside its one container. */}}

{{- define "joiner.agent.linuxPod" -}}
{{- $agent := .Values.agent }}
{{- $files := include "joiner.agent.files" (list . "linux") | fromYaml }}
{{- $folders := dict }}
{{- if .Values.containerLogs.enabled }}{{ $folders = dict "logs" "/var/log" "journal" "/run/log" }}{{ end }}
{{- $readsGPUs := and .Values.containerInsights.enabled $agent.linux.readGPUs }}
{{- if .Values.containerInsights.enabled }}
{{- /* The root volume is measured through /var/log. */}}
{{- $folders = merge $folders (dict "logs" "/var/log" "proc" "/proc" "sys" "/sys" "devices" "/var/lib/kubelet/pod-resources") }}
{{- end }}
{{- if $readsGPUs }}{{ $_ := set $folders "drivers" "/usr/lib64" }}{{ end -}}
volumes:
  {{- toYaml $files.volumes | nindent 2 }}
  - {name: state, hostPath: {path: {{ quote $agent.linux.stateDir }}, type: DirectoryOrCreate}}
  {{- range $name, $path := $folders }}
  - {name: {{ $name }}, hostPath: {path: {{ $path }}}}
  {{- end }}
containers:
  - name: agent
    image: {{ include "joiner.image" (list . $agent.image "joiner-agent" "") }}
    args:
      {{- include "joiner.agent.nodeArgs" . | nindent 6 }}
      - --config=/etc/joiner/agent.json
      - --host-root=/host
      - --state-dir=/state
      {{- with $agent.extraArgs }}
      {{- toYaml . | nindent 6 }}
      {{- end }}
    volumeMounts:
      {{- toYaml $files.mounts | nindent 6 }}
      - {name: state, mountPath: /state}
      {{- range $name, $path := $folders }}
      - {name: {{ $name }}, mountPath: /host{{ $path }}, readOnly: true, mountPropagation: HostToContainer}
      {{- end }}
    {{- /* Only root may read a node's container logs. As their owner it needs no capability. */}}
    {{- $root := dict "runAsNonRoot" false "runAsUser" 0 "runAsGroup" 0 }}
    {{- if $readsGPUs }}{{ $root = merge $root (dict "privileged" true "allowPrivilegeEscalation" true) }}{{ end }}
    securityContext:
      {{- include "joiner.lockedDown" (mergeOverwrite $root $agent.linux.securityContext) | nindent 6 }}
{{- end }}

{{- define "joiner.agent.windowsPod" -}}
{{- $agent := .Values.agent }}
{{- $files := include "joiner.agent.files" (list . "windows") | fromYaml }}
{{- /* Without an image of its own, it follows the Linux agent's repository and tag. */}}
{{- $linux := ternary $agent.image dict (empty (include "joiner.isReplacedImage" $agent.image)) }}
{{- $image := merge (deepCopy $agent.windows.image) (pick $linux "repository") }}
{{- if $linux.tag }}{{ $image = merge $image (dict "tag" (print $linux.tag "-windows")) }}{{ end -}}
securityContext:
  windowsOptions: {hostProcess: true, runAsUserName: NT AUTHORITY\SYSTEM}
volumes:
  {{- toYaml $files.volumes | nindent 2 }}
containers:
  - name: agent
    image: {{ include "joiner.image" (list . $image "joiner-agent" "-windows") }}
    command: ['%CONTAINER_SANDBOX_MOUNT_POINT%\joiner-agent.exe']
    args:
      {{- include "joiner.agent.nodeArgs" . | nindent 6 }}
      - --config=C:\etc\joiner\agent.json
      - {{ print "--state-dir=" $agent.windows.stateDir | quote }}
      {{- with $agent.extraArgs }}
      {{- toYaml . | nindent 6 }}
      {{- end }}
    volumeMounts:
      {{- toYaml $files.mounts | nindent 6 }}
{{- end }}
