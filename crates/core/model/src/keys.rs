//! Well-known names of labels, annotations, taints, finalizers and resources.

pub const HOSTNAME: &str = "kubernetes.io/hostname";
/// The key of a requirement on a node's name, which can differ from its hostname. It is no label.
pub const NODE_NAME: &str = "metadata.name";
pub const ARCH: &str = "kubernetes.io/arch";
pub const OS: &str = "kubernetes.io/os";
pub const ZONE: &str = "topology.kubernetes.io/zone";
pub const ZONE_ID: &str = "topology.k8s.aws/zone-id";
pub const REGION: &str = "topology.kubernetes.io/region";
pub const INSTANCE_TYPE: &str = "node.kubernetes.io/instance-type";
pub const WINDOWS_BUILD: &str = "node.kubernetes.io/windows-build";
pub const EXCLUDE_FROM_LOAD_BALANCERS: &str =
    "node.kubernetes.io/exclude-from-external-load-balancers";

pub const NODE_POOL: &str = "karpenter.sh/nodepool";
pub const CAPACITY_TYPE: &str = "karpenter.sh/capacity-type";
pub const REGISTERED: &str = "karpenter.sh/registered";
pub const INITIALIZED: &str = "karpenter.sh/initialized";
/// The labels that a new node gets on its way to being ready for pods.
pub const LIFECYCLE_LABELS: [(&str, &str); 2] = [(REGISTERED, "true"), (INITIALIZED, "true")];
pub const DO_NOT_SYNC_TAINTS: &str = "karpenter.sh/do-not-sync-taints";
pub const NODE_CLASS: &str = "karpenter.k8s.aws/ec2nodeclass";
pub const RESERVATION_ID: &str = "karpenter.k8s.aws/capacity-reservation-id";
pub const RESERVATION_TYPE: &str = "karpenter.k8s.aws/capacity-reservation-type";
pub const RESERVATION_INTERRUPTIBLE: &str = "karpenter.k8s.aws/capacity-reservation-interruptible";
pub const PLACEMENT_GROUP_ID: &str = "karpenter.k8s.aws/placement-group-id";
pub const PLACEMENT_PARTITION: &str = "karpenter.k8s.aws/placement-group-partition";
/// Every label that describes an instance type starts with this.
pub const INSTANCE_PREFIX: &str = "karpenter.k8s.aws/instance-";
pub const INSTANCE_FAMILY: &str = "karpenter.k8s.aws/instance-family";
/// The size of the instance store, in GB.
pub const LOCAL_NVME: &str = "karpenter.k8s.aws/instance-local-nvme";
pub const GPU_MANUFACTURER: &str = "karpenter.k8s.aws/instance-gpu-manufacturer";
pub const GPU_COUNT: &str = "karpenter.k8s.aws/instance-gpu-count";
pub const ACCELERATOR_COUNT: &str = "karpenter.k8s.aws/instance-accelerator-count";
/// The value is `default` or `dedicated`.
pub const TENANCY: &str = "karpenter.k8s.aws/instance-tenancy";

pub const DO_NOT_DISRUPT: &str = "karpenter.sh/do-not-disrupt";
pub const POOL_HASH: &str = "karpenter.sh/nodepool-hash";
pub const POOL_HASH_VERSION: &str = "karpenter.sh/nodepool-hash-version";
pub const CLASS_HASH: &str = "karpenter.k8s.aws/ec2nodeclass-hash";
pub const CLASS_HASH_VERSION: &str = "karpenter.k8s.aws/ec2nodeclass-hash-version";
pub const TERMINATION_TIMESTAMP: &str = "karpenter.sh/nodeclaim-termination-timestamp";
pub const MIN_VALUES_RELAXED: &str = "karpenter.sh/nodeclaim-min-values-relaxed";
pub const PRICE_OVERLAY_APPLIED: &str = "karpenter.sh/price-overlay-applied";
pub const CAPACITY_OVERLAY_APPLIED: &str = "karpenter.sh/capacity-overlay-applied";
pub const TAGGED: &str = "karpenter.k8s.aws/tagged";
pub const INSTANCE_PROFILE_NAME: &str = "karpenter.k8s.aws/instance-profile-name";

pub const UNREGISTERED_TAINT: &str = "karpenter.sh/unregistered";
pub const DISRUPTED_TAINT: &str = "karpenter.sh/disrupted";
/// This keeps other pods off a new node until Joiner has bound the planned ones.
pub const LANDING_TAINT: &str = "joiner.sh/landing";
pub const UNSCHEDULABLE_TAINT: &str = "node.kubernetes.io/unschedulable";
pub const TERMINATION_FINALIZER: &str = "karpenter.sh/termination";
pub const CLASS_FINALIZER: &str = "karpenter.k8s.aws/termination";

pub const CPU: &str = "cpu";
pub const MEMORY: &str = "memory";
pub const PODS: &str = "pods";
pub const EFA: &str = "vpc.amazonaws.com/efa";
pub const EPHEMERAL_STORAGE: &str = "ephemeral-storage";
/// The key under which limits count nodes. No Node has such a resource.
pub const NODES: &str = "nodes";
pub const NVIDIA_GPU: &str = "nvidia.com/gpu";
pub const NEURON: &str = "aws.amazon.com/neuron";
pub const POD_ENI: &str = "vpc.amazonaws.com/pod-eni";
pub const WINDOWS_ADDRESS: &str = "vpc.amazonaws.com/PrivateIPv4Address";

pub const EBS_DRIVER: &str = "ebs.csi.aws.com";

/// Returns the label that a deprecated or driver-specific key stands for. The model holds only such
/// canonical keys.
pub fn canonical(key: &str) -> &str {
    match key {
        "beta.kubernetes.io/arch" => ARCH,
        "beta.kubernetes.io/os" => OS,
        "beta.kubernetes.io/instance-type" => INSTANCE_TYPE,
        "failure-domain.beta.kubernetes.io/zone" | "topology.ebs.csi.aws.com/zone" => ZONE,
        "failure-domain.beta.kubernetes.io/region" => REGION,
        other => other,
    }
}

/// Whether the key is the hostname or the name, which both single out one node.
pub fn names_node(key: &str) -> bool {
    key == HOSTNAME || key == NODE_NAME
}

/// Whether the instance decides this label's value. A NodePool's requirement on any other key gives
/// its nodes that label.
pub fn is_set_by_instance(key: &str) -> bool {
    key.starts_with("karpenter.k8s.aws/")
        || [
            HOSTNAME,
            ARCH,
            OS,
            ZONE,
            ZONE_ID,
            REGION,
            INSTANCE_TYPE,
            WINDOWS_BUILD,
            NODE_POOL,
            CAPACITY_TYPE,
        ]
        .contains(&key)
}
