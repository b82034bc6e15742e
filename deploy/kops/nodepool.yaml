# For kOps 1.34 and 1.35: the pool and class that later versions generate by themselves, for an instance group with
# `manager: Karpenter`. Replace the values that end in _HERE.
apiVersion: karpenter.k8s.aws/v1
kind: EC2NodeClass
metadata:
  name: default
spec:
  amiFamily: Custom
  amiSelectorTerms:
    - ssmParameter: /aws/service/canonical/ubuntu/server/24.04/stable/current/amd64/hvm/ebs-gp3/ami-id
  instanceProfile: nodes.CLUSTER_NAME_HERE
  # The group's own subnets. The cluster's tag alone would select the utility subnets too.
  subnetSelectorTerms:
    - tags: {KubernetesCluster: CLUSTER_NAME_HERE, kops.k8s.io/instance-group/GROUP_HERE: "true"}
  # kOps's public subnets give no address unasked. Set it to false for private subnets.
  associatePublicIPAddress: true
  securityGroupSelectorTerms:
    - tags: {KubernetesCluster: CLUSTER_NAME_HERE, Name: nodes.CLUSTER_NAME_HERE}
  blockDeviceMappings:
    # The image's root device.
    - deviceName: /dev/sda1
      rootVolume: true
      ebs: {volumeSize: 128Gi, volumeType: gp3, iops: 3000, throughput: 125, encrypted: true, deleteOnTermination: true}
  # kops-controller admits and labels a machine by these.
  tags:
    KubernetesCluster: CLUSTER_NAME_HERE
    Name: GROUP_HERE.CLUSTER_NAME_HERE
    k8s.io/cluster-autoscaler/node-template/label/node-role.kubernetes.io/node: ""
    k8s.io/role/node: "1"
    kops.k8s.io/instancegroup: GROUP_HERE
  # $KOPS_STATE_STORE/CLUSTER/igconfig/node/GROUP/nodeupscript.sh, which `kops update cluster` may change.
  userData: NODEUP_SCRIPT_HERE
---
apiVersion: karpenter.sh/v1
kind: NodePool
metadata:
  name: default
spec:
  template:
    metadata:
      labels: {node-role.kubernetes.io/node: ""}
    spec:
      nodeClassRef: {group: karpenter.k8s.aws, kind: EC2NodeClass, name: default}
      requirements:
        - {key: kubernetes.io/arch, operator: In, values: [amd64]}
        - {key: karpenter.sh/capacity-type, operator: In, values: [spot, on-demand]}
        - {key: karpenter.k8s.aws/instance-category, operator: In, values: [c, m, r]}
  limits: {cpu: 200}
