# The pools for replaying a trace of CPU and GPU pods: on-demand, with Karpenter's default disruption settings.
apiVersion: karpenter.sh/v1
kind: NodePool
metadata: {name: general}
spec:
  template:
    spec:
      nodeClassRef: {group: karpenter.k8s.aws, kind: EC2NodeClass, name: default}
      requirements:
        - {key: kubernetes.io/arch, operator: In, values: [amd64]}
        - {key: karpenter.sh/capacity-type, operator: In, values: [on-demand]}
        - {key: karpenter.k8s.aws/instance-category, operator: In, values: [c, m, r]}
        - {key: karpenter.k8s.aws/instance-generation, operator: Gt, values: ["2"]}
---
apiVersion: karpenter.sh/v1
kind: NodePool
metadata: {name: gpu}
spec:
  template:
    spec:
      nodeClassRef: {group: karpenter.k8s.aws, kind: EC2NodeClass, name: default}
      taints: [{key: nvidia.com/gpu, effect: NoSchedule}]
      requirements:
        - {key: kubernetes.io/arch, operator: In, values: [amd64]}
        - {key: karpenter.sh/capacity-type, operator: In, values: [on-demand]}
        - {key: karpenter.k8s.aws/instance-gpu-manufacturer, operator: In, values: [nvidia]}
        - {key: karpenter.k8s.aws/instance-generation, operator: Gt, values: ["2"]}
---
apiVersion: karpenter.k8s.aws/v1
kind: EC2NodeClass
metadata: {name: default}
spec:
  role: node
  amiSelectorTerms: [{alias: al2023@latest}]
  subnetSelectorTerms: [{tags: {karpenter.sh/discovery: replay}}]
  securityGroupSelectorTerms: [{tags: {karpenter.sh/discovery: replay}}]
---
apiVersion: apps/v1
kind: DaemonSet
metadata: {name: node-agents, namespace: kube-system}
spec:
  selector: {matchLabels: {app: node-agents}}
  template:
    metadata: {labels: {app: node-agents}}
    spec:
      tolerations: [{operator: Exists}]
      containers:
        - {name: main, image: example.com/agents:1, resources: {requests: {cpu: 480m, memory: 400Mi}}}
