{{/*
Takes the root, a part's `image`, the image's name and a suffix for the tag.
Values that were copied from the replaced charts name their images, which cannot run Joiner's commands.
*/}}
{{- define "joiner.image" -}}
{{- $root := index . 0 }}
{{- $own := index . 1 }}
{{- if include "joiner.isReplacedImage" $own }}{{ $own = dict }}{{ end }}
{{- $repository := $own.repository | default (printf "%s/%s" (trimSuffix "/" $root.Values.image.registry) (index . 2)) }}
{{- $tag := $own.tag | default (print ($root.Values.image.tag | default $root.Chart.AppVersion) (index . 3)) }}
{{- print $repository ":" $tag (ternary "" (print "@" $own.digest) (empty $own.digest)) | quote }}
{{- end }}

{{- define "joiner.isReplacedImage" -}}
{{- if regexMatch "(^|/)(karpenter/controller|cloudwatch-agent)$" (.repository | default "") }}true{{ end }}
{{- end }}

{{/*
Takes the chart's variables as a map, and the user's list. A value is text, or a map for `valueFrom`.
Empty values are left out, and so are those that the user sets: server-side apply refuses a name twice.
*/}}
{{- define "joiner.env" -}}
{{- $own := index . 0 }}
{{- $given := index . 1 | default list }}
{{- range $given }}{{ $own = omit $own .name }}{{ end }}
{{- $all := list }}
{{- range $name, $value := $own }}
{{- if kindIs "map" $value }}
{{- $all = append $all (dict "name" $name "valueFrom" $value) }}
{{- else if not (or (kindIs "invalid" $value) (eq (toString $value) "")) }}
{{- $all = append $all (dict "name" $name "value" (toString $value)) }}
{{- end }}
{{- end }}
{{- concat $all $given | toYaml }}
{{- end }}

{{/* A container's securityContext, with the given one merged over it. */}}
{{- define "joiner.lockedDown" -}}
{{- $context := dict "runAsNonRoot" true "runAsUser" 65532 "runAsGroup" 65532 "readOnlyRootFilesystem" true }}
{{- $_ := set $context "allowPrivilegeEscalation" false }}
{{- $_ = set $context "capabilities" (dict "drop" (list "ALL")) }}
{{- $_ = set $context "seccompProfile" (dict "type" "RuntimeDefault") }}
{{- range $key, $value := . }}
{{- if not (and (kindIs "map" $value) (empty $value)) }}{{ $_ = set $context $key $value }}{{ end }}
{{- end }}
{{- toYaml $context }}
{{- end }}

{{/* The entries of a map that are not empty, as YAML. */}}
{{- define "joiner.present" -}}
{{- range $key, $value := . }}
{{- if $value }}
{{ toYaml (dict $key $value) }}
{{- end }}
{{- end }}
{{- end }}

{{/* Takes the name of the port for /healthz, and the path and port for readiness. */}}
{{- define "joiner.probes" -}}
startupProbe:
  httpGet: {path: /healthz, port: {{ index . 0 }}}
  periodSeconds: 2
  timeoutSeconds: 2
  failureThreshold: 150
livenessProbe:
  httpGet: {path: /healthz, port: {{ index . 0 }}}
  timeoutSeconds: 10
  failureThreshold: 6
readinessProbe:
  httpGet: {path: {{ index . 1 }}, port: {{ index . 2 }}}
  timeoutSeconds: 10
{{- end }}

{{/* From root, part, name, namespace and maxUnavailable. */}}
{{- define "joiner.budget" }}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
{{ include "joiner.metadata" . }}
spec:
  maxUnavailable: {{ .maxUnavailable }}
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels:
      {{- include "joiner.selector" (list .root .part) | nindent 6 }}
{{- end }}
