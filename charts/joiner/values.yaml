# Karpenter's values keep their names and meaning, and so do the main ones of amazon-cloudwatch-observability.
# Only settings.clusterName is required. docs/chart.md has the details.

image:
  # Where the images joiner and joiner-agent are. The project has no public registry, so this default is a name that
  # cannot exist; scripts/publish-chart.sh replaces it.
  registry: registry.invalid
  # Empty: the chart's appVersion. The Windows image has this tag with "-windows".
  tag: ""
imagePullPolicy: IfNotPresent
imagePullSecrets: []

nameOverride: ""
fullnameOverride: ""
# For every object.
additionalLabels: {}
additionalAnnotations: {}

# The same as settings.clusterName.
clusterName: ""
# Empty: the AWS SDK finds the controller's region, and the agents take their Node's.
region: ""
# For the agents' calls to AWS.
useDualstackEndpoint: false

crds:
  enabled: true
  # Install the CRDs and nothing else.
  only: false
  # NodePool, NodeClaim, EC2NodeClass, NodeOverlay and CapacityBuffer.
  nodes: true
  # Instrumentation, AmazonCloudWatchAgent, DcgmExporter and NeuronMonitor.
  observability: true

# ---------------------------------------------------------------------------------------------------------------------
# The controller

settings:
  clusterName: ""
  # The SQS queue of interruption notices. Empty: none are received.
  interruptionQueue: ""
  # These three are asked of EKS or the API server when empty.
  clusterEndpoint: ""
  clusterCABundle: ""
  clusterCIDR: ""
  eksControlPlane: false
  isolatedVPC: false
  batchIdleDuration: 1s
  batchMaxDuration: 10s
  preferencePolicy: Respect
  minValuesPolicy: Strict
  vmMemoryOverheadPercent: 0.075
  reservedENIs: "0"
  ignoreDRARequests: true
  enableZonalShift: false
  disableDryRun: false
  # Leaves out karpenter_pods_state, which has a series for each pod.
  disableClusterStateObservability: false
  amiRefreshInterval: 1m
  subnetRefreshInterval: 1m
  featureGates:
    reservedCapacity: true
    spotToSpotConsolidation: false
    nodeRepair: false
    nodeOverlay: false
    staticCapacity: false
    capacityBuffer: false

# The keys of the joiner-settings ConfigMap, such as `limits: cpu=2000`. See docs/settings.md.
joinerSettings: {}

# Decide and log, but change nothing. The controller then gets no right to write.
dryRun: false

leaderElection:
  # Karpenter's, so that the two never act at once.
  name: karpenter-leader-election
  # Empty: the release's.
  namespace: ""

controller:
  enabled: true
  # Grants the right to patch Deployments, which pools with joiner.sh/surge-lone-replicas need.
  surgeLoneReplicas: false
  containerName: controller
  # Each empty field follows `image`.
  image:
    repository: ""
    tag: ""
    digest: ""
  # A variable set here replaces the chart's own of that name.
  env: []
  envFrom: []
  extraArgs: []
  resources:
    requests:
      cpu: 100m
      memory: 256Mi
  # Merged over the chart's locked-down one.
  securityContext: {}
  extraVolumeMounts: []
  sidecarContainer: []
  sidecarVolumeMounts: []
  metrics:
    port: 8080
  healthProbe:
    port: 8081

serviceAccount:
  create: true
  name: ""
  # For IRSA: eks.amazonaws.com/role-arn. Pod Identity needs none.
  annotations: {}
additionalClusterRoleRules: []
service:
  annotations: {}

logLevel: info
logOutputPaths:
  - stdout

replicas: 2
revisionHistoryLimit: 10
strategy:
  rollingUpdate:
    maxUnavailable: 1
podDisruptionBudget:
  maxUnavailable: 1
podLabels: {}
podAnnotations: {}
podSecurityContext:
  fsGroup: 65532
priorityClassName: system-cluster-critical
terminationGracePeriodSeconds: 30
schedulerName: default-scheduler
hostNetwork: false
# Use Default if CoreDNS runs on nodes that Joiner launches.
dnsPolicy: ClusterFirst
dnsConfig: {}
initContainers: []
extraVolumes: []
nodeSelector:
  kubernetes.io/os: linux
# A pod affinity term or spread without a labelSelector gets the controller's own.
affinity:
  nodeAffinity:
    requiredDuringSchedulingIgnoredDuringExecution:
      nodeSelectorTerms:
        - matchExpressions:
            - {key: karpenter.sh/nodepool, operator: DoesNotExist}
  podAntiAffinity:
    requiredDuringSchedulingIgnoredDuringExecution:
      - topologyKey: kubernetes.io/hostname
topologySpreadConstraints:
  - {maxSkew: 1, topologyKey: topology.kubernetes.io/zone, whenUnsatisfiable: ScheduleAnyway}
tolerations:
  - {key: CriticalAddonsOnly, operator: Exists}

# ---------------------------------------------------------------------------------------------------------------------
# The agents. Each signal can be switched by itself.

containerLogs:
  enabled: true
kubernetesEvents:
  enabled: true
containerInsights:
  enabled: true
# Traces, and their ports on each node.
applicationSignals:
  enabled: true

agent:
  # Off: no agent runs at all.
  enabled: true
  namespace: amazon-cloudwatch
  # Turn this off if the namespace exists. Uninstalling leaves it in place.
  createNamespace: true
  image:
    repository: ""
    tag: ""
    digest: ""
  # The CloudWatch agent's JSON, as a map or as text. Empty: defaultConfig.
  config: {}
  # Joiner's own section of that JSON, such as `logs: {retention_in_days: 30}`. It is added to either.
  joiner: {}
  prometheus:
    # Prometheus's own configuration, as a map or as text. `logs.metrics_collected.prometheus` in `config` turns it on.
    config: {}
  defaultConfig:
    logs:
      metrics_collected:
        kubernetes:
          enhanced_container_insights: true
        application_signals: {}
    traces:
      traces_collected:
        application_signals: {}
        xray: {}
  # The accounts are NAME on Linux nodes, NAME-windows and NAME-cluster. Without IRSA or a Pod Identity association
  # they use the node's role.
  serviceAccount:
    create: true
    name: joiner-agent
    # For IRSA: eks.amazonaws.com/role-arn.
    annotations: {}
  # Further Services that lead to the node agents, such as the old stack's. See docs/chart.md.
  services: []
  # A Service in another namespace is an alias, which needs the cluster's DNS domain.
  clusterDomain: cluster.local
  # The node's role needs the host network where the metadata hop limit is 1. Windows agents always use it.
  hostNetwork: true
  # On a node whose address is IPv6, 0.0.0.0 stands for "::".
  bindAddress: 0.0.0.0
  # A node agent's /healthz, /readyz and /metrics.
  port: 2022
  # Empty: the chart's own class, which ranks above ordinary pods but evicts none. With system-node-critical, an agent
  # evicts pods from a node that is full.
  priorityClassName: ""
  # For all three kinds of agent.
  env: []
  podLabels: {}
  podAnnotations: {}
  # The rest is for node agents.
  # When its node shuts down, an agent ships until the other pods have stopped. Keep this above the kubelet's time for
  # ordinary pods, which is 120 s on EKS. A rollout does not wait for it.
  terminationGracePeriodSeconds: 150
  extraArgs: []
  # For Prometheus jobs that need more than `get` on services, nodes/metrics and /metrics.
  additionalClusterRoleRules: []
  kubeletPort: 10250
  # The agent's own budget. Keep it under the memory limit.
  memoryMiB: 96
  resources:
    requests:
      cpu: 25m
      memory: 48Mi
    limits:
      memory: 256Mi
  nodeSelector: {}
  affinity:
    nodeAffinity:
      requiredDuringSchedulingIgnoredDuringExecution:
        nodeSelectorTerms:
          - matchExpressions:
              - {key: eks.amazonaws.com/compute-type, operator: NotIn, values: [fargate]}
  tolerations:
    - operator: Exists
  updateStrategy:
    rollingUpdate:
      maxUnavailable: 10%
  linux:
    enabled: true
    # On the node: checkpoints and the spool.
    stateDir: /var/lib/joiner-agent
    # Ask NVIDIA's driver directly, in place of dcgmExporter. This makes the agent privileged.
    readGPUs: false
    # Merged over the chart's locked-down one.
    securityContext: {}
    # Mount further log folders under /host. The cluster agent gets the ConfigMaps and Secrets among these too.
    extraVolumes: []
    extraVolumeMounts: []
  windows:
    enabled: true
    image:
      repository: ""
      tag: ""
      digest: ""
    stateDir: C:\ProgramData\joiner-agent
  cluster:
    enabled: true
    replicas: 1
    # The cluster's series, and the address lookup that node agents use.
    port: 2021
    # Its own /healthz and /metrics.
    statusPort: 2023
    extraArgs: []
    resources:
      requests:
        cpu: 25m
        memory: 128Mi
      limits:
        memory: 512Mi
    nodeSelector: {}
    affinity: {}
    tolerations:
      - {key: CriticalAddonsOnly, operator: Exists}

# The webhook runs these exporters on nodes that have such devices. Their CRDs must be in the cluster first, so turn
# them on in a second install. `spec` is that of the resource.
dcgmExporter:
  enabled: false
  spec: {}
neuronMonitor:
  enabled: false
  spec: {}

# ---------------------------------------------------------------------------------------------------------------------
# The webhook

webhook:
  enabled: true
  replicas: 2
  port: 9443
  metrics:
    port: 8080
  healthProbe:
    port: 8081
  # Where the API server calls it, in place of its Service, such as https://127.0.0.1:9443.
  url: ""
  timeoutSeconds: 3
  # Pods of these namespaces are never sent to it, nor are those of the release's and the agents' namespaces.
  excludeNamespaces: [kube-system, kube-node-lease]
  objectSelector: {}
  # It issues and rotates its own certificate, unless cert-manager does.
  certificateLifetime: 2160h
  certManager:
    enabled: false
    # Empty: a self-signed Issuer.
    issuerRef: {}
  # Needed if the API server cannot reach pod addresses. Change the three ports then, or the controller's clash.
  hostNetwork: false
  env: []
  extraArgs: []
  podLabels: {}
  podAnnotations: {}
  resources:
    requests:
      cpu: 25m
      memory: 64Mi
    limits:
      memory: 256Mi
  priorityClassName: ""
  nodeSelector: {}
  affinity: {}
  tolerations:
    - {key: CriticalAddonsOnly, operator: Exists}

# Which pods are instrumented without an annotation of their own, and with what. See docs/webhook.md.
manager:
  applicationSignals:
    # monitorAllServices, languages, customSelector, exclude, restartPods, dryRun.
    autoMonitor: {}
  # By language: namespaces, deployments, daemonsets, statefulsets.
  autoAnnotateAutoInstrumentation: {}
  # By language: repositoryDomain, repository, tag.
  autoInstrumentationImage: {}
  # By language: requests, limits.
  autoInstrumentationResources: {}
  # By language: runtime_metrics.
  autoInstrumentationConfiguration: {}

# ---------------------------------------------------------------------------------------------------------------------
# Monitoring. The first two need the Prometheus operator's CRDs.

serviceMonitor:
  enabled: false
  additionalLabels: {}
  # These four are for the controller's.
  relabelings: []
  metricRelabelings: []
  endpointConfig: {}
  sampleLimit: 0
  # Also scrape the cluster agent's kube_* series. Leave it off beside kube-state-metrics.
  clusterSeries: false
prometheusRule:
  enabled: false
  additionalLabels: {}
  # Names of alerts to leave out.
  disabled: []
grafanaDashboard:
  enabled: false
  labels:
    grafana_dashboard: "1"
