{{- define "joiner.controller.account" -}}
{{- if and (not .Values.serviceAccount.create) (not .Values.serviceAccount.name) }}
{{- fail "serviceAccount.create is false, so set serviceAccount.name" }}
{{- end }}
{{- .Values.serviceAccount.name | default (include "joiner.fullname" .) }}
{{- end }}

{{/* The Lease as YAML. Karpenter's users move it with controller.env, and its RBAC has to follow. */}}
{{- define "joiner.controller.lease" -}}
{{- $given := dict }}
{{- range .Values.controller.env }}{{ $_ := set $given .name .value }}{{ end -}}
name: {{ $given.LEADER_ELECTION_NAME | default .Values.leaderElection.name | quote }}
namespace: {{ $given.LEADER_ELECTION_NAMESPACE | default .Values.leaderElection.namespace | default .Release.Namespace | quote }}
{{- end }}

{{- define "joiner.controller.env" -}}
{{- $settings := .Values.settings }}
{{- $lease := include "joiner.controller.lease" . | fromYaml }}
{{- $gates := list }}
{{- range $gate := (get (.Files.Get "files/known-values.json" | fromJson) "settings.featureGates").own }}
{{- if hasKey ($settings.featureGates | default dict) $gate }}
{{- $gates = append $gates (printf "%s=%v" (title $gate) (get $settings.featureGates $gate)) }}
{{- end }}
{{- end }}
{{- $own := dict
  "CLUSTER_NAME" (include "joiner.clusterName" .)
  "INTERRUPTION_QUEUE" (tpl ($settings.interruptionQueue | default "") .)
  "CLUSTER_ENDPOINT" (tpl ($settings.clusterEndpoint | default "") .)
  "CLUSTER_CA_BUNDLE" (tpl ($settings.clusterCABundle | default "") .)
  "CLUSTER_CIDR" $settings.clusterCIDR
  "EKS_CONTROL_PLANE" $settings.eksControlPlane
  "ISOLATED_VPC" $settings.isolatedVPC
  "BATCH_IDLE_DURATION" $settings.batchIdleDuration
  "BATCH_MAX_DURATION" $settings.batchMaxDuration
  "PREFERENCE_POLICY" $settings.preferencePolicy
  "MIN_VALUES_POLICY" $settings.minValuesPolicy
  "VM_MEMORY_OVERHEAD_PERCENT" $settings.vmMemoryOverheadPercent
  "RESERVED_ENIS" $settings.reservedENIs
  "IGNORE_DRA_REQUESTS" $settings.ignoreDRARequests
  "ENABLE_ZONAL_SHIFT" $settings.enableZonalShift
  "DISABLE_DRY_RUN" $settings.disableDryRun
  "DISABLE_CLUSTER_STATE_OBSERVABILITY" $settings.disableClusterStateObservability
  "AMI_REFRESH_INTERVAL" $settings.amiRefreshInterval
  "SUBNET_REFRESH_INTERVAL" $settings.subnetRefreshInterval
  "FEATURE_GATES" (join "," $gates)
  "JOINER_DRY_RUN" .Values.dryRun
  "AWS_REGION" .Values.region
  "LEADER_ELECTION_NAME" $lease.name
  "LEADER_ELECTION_NAMESPACE" $lease.namespace
  "METRICS_PORT" .Values.controller.metrics.port
  "HEALTH_PROBE_PORT" .Values.controller.healthProbe.port
  "LOG_LEVEL" .Values.logLevel
  "LOG_OUTPUT_PATHS" (join "," .Values.logOutputPaths)
}}
{{- include "joiner.env" (list $own .Values.controller.env) }}
{{- end }}

{{/* The controller's affinity and spreads, with its own selector in each term that has none. */}}
{{- define "joiner.controller.placement" -}}
{{- $affinity := deepCopy (.Values.affinity | default dict) }}
{{- $spreads := deepCopy (.Values.topologySpreadConstraints | default list) }}
{{- $terms := $spreads }}
{{- range compact (list $affinity.podAffinity $affinity.podAntiAffinity) }}
{{- $terms = concat $terms (.requiredDuringSchedulingIgnoredDuringExecution | default list) }}
{{- range .preferredDuringSchedulingIgnoredDuringExecution }}{{ $terms = append $terms .podAffinityTerm }}{{ end }}
{{- end }}
{{- $selector := dict "matchLabels" (include "joiner.selector" (list . "controller") | fromYaml) }}
{{- range $terms }}{{ if not (hasKey . "labelSelector") }}{{ $_ := set . "labelSelector" $selector }}{{ end }}{{ end }}
{{- include "joiner.present" (dict "affinity" $affinity "topologySpreadConstraints" $spreads) }}
{{- end }}

{{- define "joiner.controller.clusterRules" }}
- {apiGroups: [""], resources: [pods, nodes, namespaces, persistentvolumes, persistentvolumeclaims, podtemplates, limitranges], verbs: [get, list, watch]}
- {apiGroups: [apps], resources: [daemonsets, deployments, replicasets, statefulsets], verbs: [get, list, watch]}
- {apiGroups: [batch], resources: [jobs], verbs: [get, list, watch]}
- {apiGroups: [policy], resources: [poddisruptionbudgets], verbs: [get, list, watch]}
- {apiGroups: [storage.k8s.io], resources: [storageclasses, csinodes, csidrivers, csistoragecapacities, volumeattachments], verbs: [get, list, watch]}
- {apiGroups: [resource.k8s.io], resources: [deviceclasses, resourceclaims, resourceclaimtemplates, resourceslices], verbs: [get, list, watch]}
- {apiGroups: [scheduling.k8s.io], resources: [priorityclasses], verbs: [get, list, watch]}
- {apiGroups: [node.k8s.io], resources: [runtimeclasses], verbs: [get, list, watch]}
- {apiGroups: [karpenter.sh], resources: [nodepools, nodeclaims, nodeoverlays], verbs: [get, list, watch]}
- {apiGroups: [karpenter.k8s.aws], resources: [ec2nodeclasses], verbs: [get, list, watch]}
- {apiGroups: [autoscaling.x-k8s.io], resources: [capacitybuffers], verbs: [get, list, watch]}
{{- /* To find another controller, to check node classes, and to say why a node did not join. */}}
- {apiGroups: [coordination.k8s.io], resources: [leases], resourceNames: [{{ (include "joiner.controller.lease" . | fromYaml).name | quote }}], verbs: [list, watch]}
- {apiGroups: [admissionregistration.k8s.io], resources: [mutatingwebhookconfigurations, validatingwebhookconfigurations], verbs: [list]}
- {apiGroups: [certificates.k8s.io], resources: [certificatesigningrequests], verbs: [list]}
- {apiGroups: [""], resources: [events], verbs: [list]}
{{- if not .Values.dryRun }}
- {apiGroups: [karpenter.sh], resources: [nodeclaims], verbs: [create, patch, delete]}
- {apiGroups: [karpenter.sh], resources: [nodeclaims/status, nodepools, nodepools/status, nodeoverlays/status], verbs: [patch]}
- {apiGroups: [karpenter.sh], resources: [nodepools/finalizers, nodeclaims/finalizers], verbs: [update]}
- {apiGroups: [karpenter.k8s.aws], resources: [ec2nodeclasses, ec2nodeclasses/status], verbs: [patch]}
- {apiGroups: [autoscaling.x-k8s.io], resources: [capacitybuffers/status], verbs: [patch]}
- {apiGroups: [""], resources: [nodes], verbs: [patch, delete]}
- {apiGroups: [""], resources: [pods], verbs: [delete]}
- {apiGroups: [""], resources: [pods/eviction, pods/binding, events], verbs: [create]}
{{- if .Values.controller.surgeLoneReplicas }}
- {apiGroups: [apps], resources: [deployments], verbs: [patch]}
{{- end }}
{{- end }}
{{- with .Values.additionalClusterRoleRules }}
{{ toYaml . }}
{{- end }}
{{- end }}

{{- define "joiner.controller.ownRules" }}
- {apiGroups: [""], resources: [configmaps], resourceNames: [joiner-settings], verbs: [get, list, watch]}
{{- if not .Values.dryRun }}
- {apiGroups: [""], resources: [configmaps], verbs: [create]}
- {apiGroups: [""], resources: [configmaps], resourceNames: [joiner-join-failures], verbs: [get, patch]}
{{- end }}
{{- end }}

{{- define "joiner.controller.systemRules" }}
- {apiGroups: [""], resources: [services], resourceNames: [kube-dns], verbs: [get]}
- {apiGroups: [""], resources: [configmaps], resourceNames: [aws-auth, amazon-vpc-cni], verbs: [get, list]}
- {apiGroups: [""], resources: [serviceaccounts], resourceNames: [aws-node], verbs: [get, list]}
{{- end }}
