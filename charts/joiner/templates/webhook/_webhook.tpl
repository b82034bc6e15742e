{{- define "joiner.webhook.args" -}}
{{- $webhook := .Values.webhook }}
{{- $manager := .Values.manager }}
{{- $name := include "joiner.webhookName" . -}}
- webhook
- --service-name={{ $name }}
- --webhook-configuration={{ $name }}
- --webhook-port={{ $webhook.port }}
- --metrics-port={{ $webhook.metrics.port }}
- --health-probe-port={{ $webhook.healthProbe.port }}
- --agent-namespace={{ .Values.agent.namespace }}
- --log-level={{ .Values.logLevel | default "info" }}
- --certificate-lifetime={{ $webhook.certificateLifetime }}
{{- if $webhook.certManager.enabled }}
- --tls-dir=/etc/joiner/tls
{{- else }}
- --tls-secret={{ $name }}-cert
{{- with $webhook.url }}
- {{ print "--tls-name=" (urlParse .).hostname | quote }}
{{- end }}
{{- end }}
{{- $languages := merge dict (deepCopy $manager.autoInstrumentationResources) $manager.autoInstrumentationConfiguration }}
{{- range $flag, $config := dict "monitor" $manager.applicationSignals.autoMonitor "annotation" $manager.autoAnnotateAutoInstrumentation "instrumentation" $languages }}
{{- if $config }}
- {{ printf "--auto-%s-config=%s" $flag (toJson $config) | quote }}
{{- end }}
{{- end }}
{{- range $language, $image := $manager.autoInstrumentationImage }}
{{- $repository := $image.repository | default (print "adot-autoinstrumentation-" (trimSuffix "js" $language)) }}
{{- $domain := $image.repositoryDomain | default "public.ecr.aws/aws-observability" }}
{{- $tag := $image.tag | default (get ($.Files.Get "files/instrumentation-tags.json" | fromJson) $language) }}
- {{ printf "--auto-instrumentation-%s-image=%s/%s:%v" $language $domain $repository $tag | quote }}
{{- end }}
{{- with $webhook.extraArgs }}
{{ toYaml . }}
{{- end }}
{{- end }}

{{/* One entry of a webhook configuration, from the root, its name and its path. Every one fails open. */}}
{{- define "joiner.webhook.hook" -}}
{{- $root := index . 0 -}}
- name: {{ index . 1 }}.webhook.joiner.sh
  admissionReviewVersions: [v1]
  failurePolicy: Ignore
  timeoutSeconds: {{ $root.Values.webhook.timeoutSeconds }}
  clientConfig:
    {{- with $root.Values.webhook.url }}
    url: {{ print (trimSuffix "/" .) (index $ 2) | quote }}
    {{- else }}
    service:
      name: {{ include "joiner.webhookName" $root }}
      namespace: {{ $root.Release.Namespace | quote }}
      port: 443
      path: {{ index . 2 }}
    {{- end }}
{{- end }}

{{/* Takes the root, and "mutate" or "validate". */}}
{{- define "joiner.webhook.resourceHooks" -}}
{{- range $kind := list "instrumentation" "amazoncloudwatchagent" }}
{{ include "joiner.webhook.hook" (list (index $ 0) $kind (printf "/%s-cloudwatch-aws-amazon-com-v1alpha1-%s" (index $ 1) $kind)) }}
  sideEffects: None
  rules:
    - {apiGroups: [cloudwatch.aws.amazon.com], apiVersions: [v1alpha1], resources: [{{ $kind }}s], operations: [CREATE, UPDATE], scope: Namespaced}
{{- end }}
{{- end }}

{{- define "joiner.webhook.clusterRules" }}
- {apiGroups: [""], resources: [namespaces, services], verbs: [list, watch]}
- {apiGroups: [""], resources: [configmaps], verbs: [get]}
- {apiGroups: [""], resources: [events], verbs: [create]}
- {apiGroups: [cloudwatch.aws.amazon.com], resources: [instrumentations, amazoncloudwatchagents, dcgmexporters, neuronmonitors], verbs: [list, watch]}
- {apiGroups: [cloudwatch.aws.amazon.com], resources: [amazoncloudwatchagents/status, dcgmexporters/status, neuronmonitors/status], verbs: [patch]}
{{- if not .Values.webhook.certManager.enabled }}
- apiGroups: [admissionregistration.k8s.io]
  resources: [mutatingwebhookconfigurations, validatingwebhookconfigurations]
  resourceNames: [{{ include "joiner.webhookName" . }}]
  verbs: [get, list, watch, patch]
{{- end }}
{{- if .Values.manager.applicationSignals.autoMonitor.restartPods }}
- {apiGroups: [apps], resources: [deployments, daemonsets, statefulsets], verbs: [list, patch]}
{{- end }}
{{- end }}

{{- define "joiner.webhook.ownRules" }}
{{- include "joiner.leaseRules" (list "joiner-webhook") }}
{{- if not .Values.webhook.certManager.enabled }}
- {apiGroups: [""], resources: [secrets], resourceNames: [{{ include "joiner.webhookName" . }}-cert], verbs: [get, update]}
{{- end }}
{{- end }}

{{- define "joiner.webhook.workloadRules" }}
- {apiGroups: [""], resources: [secrets], resourceNames: [joiner-exporter-cert], verbs: [get, update]}
- {apiGroups: [""], resources: [configmaps, services, serviceaccounts], verbs: [get, list, watch, create, patch, delete]}
- {apiGroups: [apps], resources: [daemonsets, deployments, statefulsets], verbs: [get, list, watch, create, patch, delete]}
{{- end }}
