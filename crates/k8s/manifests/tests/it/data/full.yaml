# One valid object of each of Karpenter's kinds, with as many fields as go together.
apiVersion: karpenter.k8s.aws/v1
kind: EC2NodeClass
metadata: {name: full}
spec:
  role: node
  amiFamily: AL2023
  amiSelectorTerms: [{name: eks-*, owner: self, tags: {team: a}}, {id: ami-0abc}, {ssmParameter: /images/node}]
  subnetSelectorTerms: [{tags: {tier: "*"}}, {id: subnet-0abc}]
  securityGroupSelectorTerms: [{tags: {tier: node}}, {id: sg-0abc}, {name: nodes}]
  capacityReservationSelectorTerms: [{id: cr-0abc}, {tags: {team: a}, ownerID: "111122223333", instanceMatchCriteria: open}]
  placementGroupSelector: {name: close}
  userData: echo hello
  context: fleet
  tags: {team: a}
  kubelet:
    clusterDNS: [10.0.0.10]
    maxPods: 50
    podsPerCore: 8
    kubeReserved: {cpu: 200m, memory: 1Gi}
    systemReserved: {ephemeral-storage: 2Gi}
    evictionHard: {memory.available: 5%}
    evictionSoft: {memory.available: 500Mi}
    evictionSoftGracePeriod: {memory.available: 1m}
    evictionMaxPodGracePeriod: 60
    imageGCHighThresholdPercent: 85
    imageGCLowThresholdPercent: 80
    cpuCFSQuota: false
  blockDeviceMappings:
    - deviceName: /dev/xvda
      rootVolume: true
      ebs:
        volumeSize: 100Gi
        volumeType: gp3
        iops: 4000
        throughput: 200
        encrypted: true
        kmsKeyID: alias/disks
        deleteOnTermination: true
        snapshotID: snap-0abc
        volumeInitializationRate: 200
    - {deviceName: /dev/xvdb, ebs: {volumeSize: 2T}}
  instanceStorePolicy: RAID0
  metadataOptions: {httpEndpoint: enabled, httpProtocolIPv6: enabled, httpPutResponseHopLimit: 2, httpTokens: optional}
  networkInterfaces:
    - {networkCardIndex: 0, deviceIndex: 0, interfaceType: interface}
    - {networkCardIndex: 0, deviceIndex: 1, interfaceType: efa-only}
    - {networkCardIndex: 1, deviceIndex: 2, interfaceType: efa-only}
  connectionTracking: {tcpEstablishedTimeout: 600, udpStreamTimeout: 120, udpTimeout: 45}
  associatePublicIPAddress: false
  detailedMonitoring: true
  ipPrefixCount: 1
  cpuOptions: {nestedVirtualization: enabled}
---
apiVersion: karpenter.sh/v1
kind: NodePool
metadata: {name: full}
spec:
  weight: 10
  limits: {cpu: 100, memory: 1Ti}
  template:
    metadata:
      labels: {team: a}
      annotations: {note: b}
    spec:
      nodeClassRef: {group: karpenter.k8s.aws, kind: EC2NodeClass, name: full}
      requirements:
        - {key: karpenter.k8s.aws/instance-family, operator: In, values: [c6a, m6a], minValues: 2}
        - {key: karpenter.k8s.aws/instance-cpu, operator: Gte, values: ["4"]}
      taints: [{key: example.com/team, value: a, effect: NoSchedule}]
      startupTaints: [{key: example.com/network, effect: NoExecute}]
      expireAfter: 48h
      terminationGracePeriod: 1h30m
  disruption:
    consolidationPolicy: Balanced
    consolidateAfter: 5m
    budgets: [{nodes: 20%, reasons: [Empty, Drifted]}, {nodes: "0", schedule: 0 9 * * 1-5, duration: 8h}]
---
apiVersion: karpenter.sh/v1
kind: NodeClaim
metadata: {name: full}
spec:
  nodeClassRef: {group: karpenter.k8s.aws, kind: EC2NodeClass, name: full}
  requirements: [{key: karpenter.sh/nodepool, operator: In, values: [full]}]
  resources:
    requests: {cpu: 1500m, pods: 3}
  expireAfter: Never
---
apiVersion: karpenter.sh/v1alpha1
kind: NodeOverlay
metadata: {name: full}
spec:
  requirements: [{key: karpenter.sh/capacity-type, operator: NotIn, values: [spot]}]
  priceAdjustment: -12.5%
  capacity: {example.com/fuse: 10}
  weight: 500
---
apiVersion: autoscaling.x-k8s.io/v1beta1
kind: CapacityBuffer
metadata: {name: full, namespace: default}
spec:
  provisioningStrategy: buffer.x-k8s.io/active-capacity
  scalableRef: {apiGroup: apps, kind: Deployment, name: web}
  replicas: 2
  percentage: 20
  limits: {cpu: 10}
