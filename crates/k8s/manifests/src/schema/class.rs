//! The spec of an EC2NodeClass.

use std::collections::BTreeMap;

use schemars::{JsonSchema, Schema, SchemaGenerator, json_schema};
use serde::Deserialize;
use serde_json::{Value, json};

use super::rules;

const SWITCH: [&str; 2] = ["enabled", "disabled"];
pub(super) const RESERVATION_ID: &str = "^cr-[0-9a-z]+$";
pub(super) const ACCOUNT_ID: &str = "^[0-9]{12}$";
pub(super) const MATCH_CRITERIA: [&str; 2] = ["open", "targeted"];

/// How machines are set up: their network, image, identity, disks and kubelet.
#[derive(Debug, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
#[schemars(extend("x-kubernetes-validations" = rules(&[
    ("has(self.role) != has(self.instanceProfile)", "exactly one of role and instanceProfile is needed"),
    ("has(self.amiFamily) || self.amiSelectorTerms.exists(t, has(t.alias))", "amiFamily is needed unless an alias is used"),
    (
        "!has(self.amiFamily) || self.amiFamily == 'Custom' || \
         self.amiSelectorTerms.all(t, !has(t.alias) || t.alias.startsWith(self.amiFamily.lowerAscii() + '@'))",
        "amiFamily must be the alias's own family, or Custom",
    ),
])))]
pub struct ClassSpec {
    /// The subnets to launch in: those that any term selects.
    #[schemars(required, length(min = 1, max = 30), extend("x-kubernetes-validations" = rules(&[
        ("self.all(t, has(t.id) || has(t.tags))", "each term needs id or tags"),
        ("self.exists(t, !has(t.id) || !has(t.tags))", "id stands alone in its term"),
    ])))]
    pub subnet_selector_terms: Option<Vec<SubnetTerm>>,
    /// The security groups of each machine: all that any term selects.
    #[schemars(required, length(min = 1, max = 30), extend("x-kubernetes-validations" = rules(&[
        ("self.all(t, has(t.id) || has(t.name) || has(t.tags))", "each term needs id, name or tags"),
        ("self.exists(t, !has(t.id) || !(has(t.name) || has(t.tags)))", "id stands alone in its term"),
        ("self.exists(t, !has(t.name) || !(has(t.id) || has(t.tags)))", "name stands alone in its term"),
    ])))]
    pub security_group_selector_terms: Option<Vec<GroupTerm>>,
    /// The images to boot. A machine gets the newest that suits it among those that any term selects.
    #[schemars(required, length(min = 1, max = 30), extend("x-kubernetes-validations" = rules(&[
        ("size(self) == 1 || self.all(t, !has(t.alias))", "an alias must be the only term"),
    ])))]
    pub ami_selector_terms: Option<Vec<ImageTerm>>,
    /// The capacity reservations that may be used: those that any term selects.
    #[schemars(length(max = 30), extend("x-kubernetes-validations" = rules(&[
        (
            "self.all(t, has(t.id) || has(t.tags) || has(t.instanceMatchCriteria))",
            "each term needs id, tags or instanceMatchCriteria",
        ),
        (
            "self.exists(t, !has(t.id) || !(has(t.tags) || has(t.ownerID) || has(t.instanceMatchCriteria)))",
            "a term is needed, and id stands alone in its term",
        ),
    ])))]
    pub capacity_reservation_selector_terms: Option<Vec<ReservationTerm>>,
    /// The placement group to launch in.
    pub placement_group_selector: Option<PlacementGroupTerm>,
    /// Decides the format of the user data and the default disks. An alias implies it.
    #[schemars(extend("enum" = ["AL2", "AL2023", "Bottlerocket", "Windows2019", "Windows2022", "Windows2025", "Custom"]))]
    pub ami_family: Option<String>,
    /// The IAM role of the nodes. An instance profile is made for it.
    #[schemars(length(min = 1))]
    pub role: Option<String>,
    /// An instance profile of your own, in place of a role.
    #[schemars(length(min = 1))]
    pub instance_profile: Option<String>,
    /// Merged with the user data that joins the node to the cluster. With the Custom family, it is used as it is.
    pub user_data: Option<String>,
    /// Passed to EC2 Fleet as its Context.
    pub context: Option<String>,
    /// Put on every AWS resource that is made for this class.
    #[schemars(extend("x-kubernetes-validations" = rules(&[
        ("self.all(key, key != '')", "a tag's key cannot be empty"),
        ("self.all(key, !key.startsWith('kubernetes.io/cluster'))", "kubernetes.io/cluster tags are set by the controller"),
        (
            "!['eks:eks-cluster-name', 'karpenter.sh/nodepool', 'karpenter.sh/nodeclaim', 'karpenter.k8s.aws/ec2nodeclass']\
             .exists(key, key in self)",
            "the tags that name the cluster, pool, claim and class are set by the controller",
        ),
    ])))]
    pub tags: Option<BTreeMap<String, String>>,
    /// Kubelet settings: clusterDNS, maxPods, podsPerCore, kubeReserved, systemReserved, evictionHard, evictionSoft,
    /// evictionSoftGracePeriod, evictionMaxPodGracePeriod, imageGCHighThresholdPercent, imageGCLowThresholdPercent
    /// and cpuCFSQuota. Other keys are kept, but not used.
    pub kubelet: Option<Open>,
    /// The disks, in place of the family's default ones.
    #[schemars(length(max = 50), extend("x-kubernetes-validations" = rules(&[
        ("size(self.filter(d, has(d.rootVolume) && d.rootVolume)) < 2", "only one disk can be the root volume"),
    ])))]
    pub block_device_mappings: Option<Vec<Disk>>,
    /// RAID0 joins the local NVMe disks, and keeps pods' storage on them.
    #[schemars(extend("enum" = ["RAID0"]))]
    pub instance_store_policy: Option<String>,
    /// Access to the instance metadata service.
    #[schemars(extend("default" = json!(joiner_model::MetadataOptions::default())))]
    pub metadata_options: Option<MetadataOptions>,
    /// The network interfaces at launch, in place of a single one.
    #[schemars(length(max = 150), extend("x-kubernetes-validations" = rules(&[
        (
            "size(self) == 0 || \
             self.exists(n, n.networkCardIndex == 0 && n.deviceIndex == 0 && n.interfaceType == 'interface')",
            "device 0 of card 0 is needed, and must be of type interface",
        ),
        (
            "self.all(a, self.exists_one(b, a.networkCardIndex == b.networkCardIndex && \
             (a.deviceIndex == b.deviceIndex || (a.interfaceType == 'efa-only' && b.interfaceType == 'efa-only'))))",
            "a card can have each device index once, and one efa-only interface",
        ),
    ])))]
    pub network_interfaces: Option<Vec<Interface>>,
    /// How long security groups remember idle connections.
    pub connection_tracking: Option<ConnectionTracking>,
    /// Whether machines get a public address. Unset leaves that to the subnet.
    #[serde(rename = "associatePublicIPAddress")]
    pub associate_public_ip_address: Option<bool>,
    /// Whether EC2 reports its metrics each minute.
    pub detailed_monitoring: Option<bool>,
    /// How many address prefixes the first interface gets at launch.
    pub ip_prefix_count: Option<u32>,
    /// Features of the processor.
    pub cpu_options: Option<CpuOptions>,
}

/// A block that the API server keeps whatever it holds.
#[derive(Debug, Deserialize)]
#[serde(transparent)]
pub struct Open(pub Value);

impl JsonSchema for Open {
    fn schema_name() -> std::borrow::Cow<'static, str> {
        "Open".into()
    }

    fn json_schema(_: &mut SchemaGenerator) -> Schema {
        json_schema!({"type": "object", "x-kubernetes-preserve-unknown-fields": true})
    }
}

/// Tags that it must have. The value * stands for any.
#[derive(Debug, Deserialize, JsonSchema)]
#[serde(transparent)]
pub struct Tags(
    #[schemars(extend("maxProperties" = 20, "x-kubernetes-validations" = rules(&[
        ("self.all(key, key != '' && self[key] != '')", "a tag's key and value cannot be empty"),
    ])))]
    pub BTreeMap<String, String>,
);

#[derive(Debug, Deserialize, JsonSchema)]
pub struct SubnetTerm {
    /// A subnet's id.
    #[schemars(pattern("subnet-[0-9a-z]+"))]
    pub id: Option<String>,
    pub tags: Option<Tags>,
}

#[derive(Debug, Deserialize, JsonSchema)]
pub struct GroupTerm {
    /// A security group's id.
    #[schemars(pattern("sg-[0-9a-z]+"))]
    pub id: Option<String>,
    /// A security group's name, which is not its Name tag.
    pub name: Option<String>,
    pub tags: Option<Tags>,
}

#[derive(Debug, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
#[schemars(extend("x-kubernetes-validations" = rules(&[
    (
        "has(self.alias) || has(self.id) || has(self.name) || has(self.tags) || has(self.ssmParameter)",
        "each term needs alias, id, name, tags or ssmParameter",
    ),
    ("!(has(self.alias) && has(self.id))", "alias and id exclude each other"),
    (
        "!(has(self.alias) || has(self.id)) || !(has(self.name) || has(self.owner) || has(self.tags))",
        "alias and id stand alone in their term",
    ),
])))]
pub struct ImageTerm {
    /// An image that AWS publishes for EKS, as FAMILY@VERSION: al2, al2023 or bottlerocket with a version or latest;
    /// windows2019, windows2022 or windows2025 with latest.
    #[schemars(length(max = 30), pattern("^((al2|al2023|bottlerocket)@.+|windows20(19|22|25)@latest)$"))]
    pub alias: Option<String>,
    /// An image's id.
    #[schemars(pattern("ami-[0-9a-z]+"))]
    pub id: Option<String>,
    /// An image's name, which may have wildcards.
    pub name: Option<String>,
    /// An account id, self, amazon or aws-marketplace. A name without an owner means self and amazon.
    pub owner: Option<String>,
    /// An SSM parameter that holds an image's id.
    pub ssm_parameter: Option<String>,
    pub tags: Option<Tags>,
}

#[derive(Debug, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct ReservationTerm {
    /// A reservation's id.
    #[schemars(pattern(RESERVATION_ID))]
    pub id: Option<String>,
    /// The account that owns it.
    #[serde(rename = "ownerID")]
    #[schemars(pattern(ACCOUNT_ID))]
    pub owner_id: Option<String>,
    /// Whether it takes any matching instance, or only those that name it.
    #[schemars(extend("enum" = MATCH_CRITERIA))]
    pub instance_match_criteria: Option<String>,
    pub tags: Option<Tags>,
}

#[derive(Debug, Deserialize, JsonSchema)]
#[schemars(extend("x-kubernetes-validations" = rules(&[
    ("has(self.id) != has(self.name)", "exactly one of id and name is needed"),
])))]
pub struct PlacementGroupTerm {
    /// A placement group's id.
    #[schemars(pattern("^pg-[0-9a-z]+$"))]
    pub id: Option<String>,
    /// A placement group's name.
    #[schemars(length(min = 1))]
    pub name: Option<String>,
}

#[derive(Debug, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Disk {
    /// Such as /dev/xvda.
    pub device_name: Option<String>,
    /// Whether the kubelet keeps pods' storage on this disk.
    pub root_volume: Option<bool>,
    /// The EBS volume behind it.
    pub ebs: Option<Ebs>,
}

#[derive(Debug, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
#[schemars(extend("x-kubernetes-validations" = rules(&[
    ("has(self.volumeSize) || has(self.snapshotID)", "volumeSize or snapshotID is needed"),
    (
        "(has(self.snapshotID) && size(self.snapshotID) > 0) || !has(self.volumeInitializationRate)",
        "volumeInitializationRate needs snapshotID",
    ),
])))]
pub struct Ebs {
    /// A whole number of Gi, G, Ti or T, up to 64T.
    #[schemars(length(max = 8), pattern("^[1-9][0-9]{0,4}[GT]i?$"), extend("x-kubernetes-validations" = rules(&[(
        "int(self.find('[0-9]+')) <= {'Gi': 59000, 'G': 64000, 'Ti': 58, 'T': 64}[self.find('[GT]i?')]",
        "a volume can have at most 59000Gi, 64000G, 58Ti or 64T",
    )])))]
    pub volume_size: Option<String>,
    /// The kind of volume.
    #[schemars(extend("enum" = ["gp2", "gp3", "io1", "io2", "sc1", "st1", "standard"]))]
    pub volume_type: Option<String>,
    /// The snapshot that it starts from.
    #[serde(rename = "snapshotID")]
    pub snapshot_id: Option<String>,
    /// Operations a second.
    pub iops: Option<i64>,
    /// MiB a second, for gp3.
    pub throughput: Option<i64>,
    /// Whether it is encrypted.
    pub encrypted: Option<bool>,
    /// The KMS key to encrypt it with.
    #[serde(rename = "kmsKeyID")]
    pub kms_key_id: Option<String>,
    /// Whether it is deleted with its instance.
    pub delete_on_termination: Option<bool>,
    /// How many MiB a second are fetched from the snapshot.
    #[schemars(range(min = 100, max = 300))]
    pub volume_initialization_rate: Option<i32>,
}

#[derive(Debug, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct MetadataOptions {
    /// Whether the service answers at all.
    #[schemars(extend("enum" = SWITCH, "default" = "enabled"))]
    pub http_endpoint: Option<String>,
    /// Whether it answers over IPv6.
    #[serde(rename = "httpProtocolIPv6")]
    #[schemars(extend("enum" = SWITCH, "default" = "disabled"))]
    pub http_protocol_ipv6: Option<String>,
    /// How many hops its tokens travel. With 1, only pods on the host's network reach it.
    #[schemars(range(min = 1, max = 64), extend("default" = 1))]
    pub http_put_response_hop_limit: Option<i64>,
    /// Whether callers need a session token (IMDSv2).
    #[schemars(extend("enum" = ["required", "optional"], "default" = "required"))]
    pub http_tokens: Option<String>,
}

#[derive(Debug, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Interface {
    /// The network card that it is on.
    pub network_card_index: u32,
    /// Its place on that card.
    pub device_index: u32,
    /// An efa-only interface has no address.
    #[schemars(extend("enum" = ["interface", "efa-only"]))]
    pub interface_type: String,
}

#[derive(Debug, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
#[schemars(extend("minProperties" = 1))]
pub struct ConnectionTracking {
    /// Seconds, for established TCP connections.
    #[schemars(range(min = 60, max = 432_000))]
    pub tcp_established_timeout: Option<i32>,
    /// Seconds, for UDP flows with more than one exchange.
    #[schemars(range(min = 60, max = 180))]
    pub udp_stream_timeout: Option<i32>,
    /// Seconds, for other UDP flows.
    #[schemars(range(min = 30, max = 60))]
    pub udp_timeout: Option<i32>,
}

#[derive(Debug, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct CpuOptions {
    /// Whether the node can run virtual machines of its own.
    #[schemars(extend("enum" = SWITCH))]
    pub nested_virtualization: Option<String>,
}
