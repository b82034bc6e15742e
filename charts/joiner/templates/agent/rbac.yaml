{{- $parts := include "joiner.parts" . | fromYaml }}
{{- $agent := .Values.agent }}
{{- range $part := list "linux" "windows" "cluster" }}
{{- if get $parts $part }}
{{- $account := include "joiner.agent.account" (list $ $part) }}
{{- $name := printf "%s-agent-%s" (include "joiner.fullname" $) $part }}
{{- $own := dict "root" $ "part" $part "name" $name "account" $account "accountNamespace" $agent.namespace }}
{{- if $agent.serviceAccount.create }}
{{- include "joiner.account" (merge (dict "name" $account "namespace" $agent.namespace "annotations" $agent.serviceAccount.annotations) $own) }}
{{- end }}
{{- $rules := include (ternary "joiner.agent.clusterRules" "joiner.agent.nodeRules" (eq $part "cluster")) $ }}
{{- include "joiner.role" (merge (dict "rules" $rules) $own) }}
{{- if eq $part "cluster" }}
{{- include "joiner.role" (merge (dict "namespace" $agent.namespace "rules" (include "joiner.agent.leaderRules" $)) $own) }}
{{- else if and (eq $part "windows") $parts.cluster }}
{{- include "joiner.role" (merge (dict "namespace" $agent.namespace "rules" (include "joiner.agent.lookupRules" $)) $own) }}
{{- end }}
{{- end }}
{{- end }}
