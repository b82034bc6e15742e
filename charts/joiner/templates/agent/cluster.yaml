{{- if (include "joiner.parts" . | fromYaml).cluster }}
{{- $agent := .Values.agent }}
{{- $cluster := $agent.cluster }}
{{- $files := include "joiner.agent.files" (list . "cluster") | fromYaml }}
{{- $own := dict "root" . "part" "cluster" "name" "joiner-agent-cluster" "namespace" $agent.namespace }}
apiVersion: apps/v1
kind: Deployment
{{ include "joiner.metadata" $own }}
spec:
  replicas: {{ $cluster.replicas }}
  {{- /* A second pod could not have the host's ports on the same node. */}}
  strategy: {rollingUpdate: {maxSurge: 0, maxUnavailable: 1}}
  selector:
    matchLabels:
      {{- include "joiner.selector" (list . "cluster") | nindent 6 }}
  template:
    {{- include "joiner.agent.pod" (list . "cluster") | nindent 4 }}
      {{- include "joiner.present" (pick $cluster "affinity" "tolerations") | indent 6 }}
      nodeSelector:
        {{- merge (dict "kubernetes.io/os" "linux") $cluster.nodeSelector | toYaml | nindent 8 }}
      volumes:
        {{- toYaml $files.volumes | nindent 8 }}
        - {name: state, emptyDir: {}}
      containers:
        - name: agent
          image: {{ include "joiner.image" (list . $agent.image "joiner-agent" "") }}
          imagePullPolicy: {{ .Values.imagePullPolicy }}
          args:
            - run
            - --only=cluster
            - --config=/etc/joiner/agent.json
            - --state-dir=/state
            - --listen={{ include "joiner.agent.socket" (list $agent.bindAddress $cluster.statusPort) }}
            - --cluster-listen={{ include "joiner.agent.socket" (list $agent.bindAddress $cluster.port) }}
            {{- if not .Values.kubernetesEvents.enabled }}
            - --events=false
            {{- end }}
            {{- with $cluster.extraArgs }}
            {{- toYaml . | nindent 12 }}
            {{- end }}
          env:
            {{- include "joiner.agent.env" . | nindent 12 }}
          ports:
            - {name: http-metrics, containerPort: {{ $cluster.statusPort }}, protocol: TCP}
            - {name: cluster, containerPort: {{ $cluster.port }}, protocol: TCP}
          {{- include "joiner.probes" (list "http-metrics" "/readyz" "cluster") | nindent 10 }}
          volumeMounts:
            {{- toYaml $files.mounts | nindent 12 }}
            - {name: state, mountPath: /state}
          securityContext:
            {{- include "joiner.lockedDown" dict | nindent 12 }}
          {{- include "joiner.present" (pick $cluster "resources") | indent 10 }}
---
apiVersion: v1
kind: Service
{{ include "joiner.metadata" $own }}
spec:
  selector:
    {{- include "joiner.selector" (list . "cluster") | nindent 4 }}
  ports:
    - {name: cluster, port: {{ $cluster.port }}, targetPort: cluster, protocol: TCP}
    - {name: http-metrics, port: {{ $cluster.statusPort }}, targetPort: http-metrics, protocol: TCP}
{{- include "joiner.budget" (merge (dict "maxUnavailable" 1) $own) }}
{{- end }}
