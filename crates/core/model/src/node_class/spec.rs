//! The spec of an EC2NodeClass. These types are the parser, the record and the source of the CRD's
//! schema.
//!
//! The comment on a field is its description in the CRD, so users read it.

use joiner_apimachinery::cel::rules;
use schemars::{JsonSchema, Schema, SchemaGenerator, json_schema};
use serde::{Deserialize, Serialize};

use super::selectors::{
    self, GroupTerm, ImageTerm, PlacementGroupTerm, ReservationTerm, SubnetTerm,
};
use super::{BlockDeviceMapping, ImageFamily, InstanceStorePolicy, Kubelet, SelectorTerm, parse};
use crate::Labels;

const SWITCH: [&str; 2] = ["enabled", "disabled"];

// `ami_family` is as written; `NodeClass::family` returns the family in force. A `!default` makes
// the CRD require a field that a manifest may leave out and still be planned.
/// How machines are set up: their network, image, identity, disks and kubelet.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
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
#[serde(expecting = "struct ClassSpec")]
pub struct NodeClassSpec {
    /// The subnets to launch in: those that any term selects.
    #[schemars(length(min = 1, max = 30), extend("x-kubernetes-validations" = rules(&[
        ("self.all(t, has(t.id) || has(t.tags))", "each term needs id or tags"),
        ("self.exists(t, !has(t.id) || !has(t.tags))", "id stands alone in its term"),
    ])))]
    #[serde(default, deserialize_with = "selectors::terms::<SubnetTerm, _>")]
    #[schemars(!default, with = "Vec<SubnetTerm>")]
    pub subnet_selector_terms: Vec<SelectorTerm>,
    /// The security groups of each machine: all that any term selects.
    #[schemars(length(min = 1, max = 30), extend("x-kubernetes-validations" = rules(&[
        ("self.all(t, has(t.id) || has(t.name) || has(t.tags))", "each term needs id, name or tags"),
        ("self.exists(t, !has(t.id) || !(has(t.name) || has(t.tags)))", "id stands alone in its term"),
        ("self.exists(t, !has(t.name) || !(has(t.id) || has(t.tags)))", "name stands alone in its term"),
    ])))]
    #[serde(default, deserialize_with = "selectors::terms::<GroupTerm, _>")]
    #[schemars(!default, with = "Vec<GroupTerm>")]
    pub security_group_selector_terms: Vec<SelectorTerm>,
    /// The images to boot. A machine gets the newest that suits it among those that any term selects.
    #[schemars(length(min = 1, max = 30), extend("x-kubernetes-validations" = rules(&[
        ("size(self) == 1 || self.all(t, !has(t.alias))", "an alias must be the only term"),
    ])))]
    #[serde(default, deserialize_with = "selectors::terms::<ImageTerm, _>")]
    #[schemars(!default, with = "Vec<ImageTerm>")]
    pub ami_selector_terms: Vec<SelectorTerm>,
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
    #[serde(default, deserialize_with = "selectors::terms::<ReservationTerm, _>")]
    #[schemars(with = "Vec<ReservationTerm>")]
    pub capacity_reservation_selector_terms: Vec<SelectorTerm>,
    /// The placement group to launch in.
    #[serde(default, deserialize_with = "selectors::placement_group")]
    #[schemars(with = "Option<PlacementGroupTerm>")]
    pub placement_group_selector: Option<SelectorTerm>,
    /// Decides the format of the user data and the default disks. An alias implies it.
    #[schemars(extend("enum" = ["AL2", "AL2023", "Bottlerocket", "Windows2019", "Windows2022", "Windows2025", "Custom"]))]
    #[serde(default, deserialize_with = "parse::optional_via::<String, _, _>")]
    #[schemars(with = "Option<String>")]
    pub ami_family: Option<ImageFamily>,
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
    #[serde(default)]
    pub tags: Labels,
    /// Kubelet settings: clusterDNS, maxPods, podsPerCore, kubeReserved, systemReserved, evictionHard, evictionSoft,
    /// evictionSoftGracePeriod, evictionMaxPodGracePeriod, imageGCHighThresholdPercent, imageGCLowThresholdPercent
    /// and cpuCFSQuota. Other keys are kept, but not used.
    #[serde(default)]
    #[schemars(schema_with = "open_object")]
    pub kubelet: Kubelet,
    /// The disks, in place of the family's default ones.
    #[schemars(length(max = 50), extend("x-kubernetes-validations" = rules(&[
        ("size(self.filter(d, has(d.rootVolume) && d.rootVolume)) < 2", "only one disk can be the root volume"),
    ])))]
    #[serde(default)]
    pub block_device_mappings: Vec<BlockDeviceMapping>,
    /// RAID0 joins the local NVMe disks, and keeps pods' storage on them.
    #[schemars(extend("enum" = ["RAID0"]))]
    #[serde(default, deserialize_with = "parse::optional_via::<String, _, _>")]
    #[schemars(with = "Option<String>")]
    pub instance_store_policy: Option<InstanceStorePolicy>,
    /// Access to the instance metadata service.
    #[serde(default, deserialize_with = "parse::metadata_options")]
    pub metadata_options: MetadataOptions,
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
    #[serde(default)]
    pub network_interfaces: Vec<NetworkInterface>,
    /// How long security groups remember idle connections.
    pub connection_tracking: Option<ConnectionTracking>,
    /// Whether machines get a public address. Unset leaves that to the subnet.
    #[serde(rename = "associatePublicIPAddress")]
    pub associate_public_ip_address: Option<bool>,
    /// Whether EC2 reports its metrics each minute.
    pub detailed_monitoring: Option<bool>,
    /// How many address prefixes the first interface gets at launch.
    #[serde(default, deserialize_with = "parse::optional_via::<u32, _, _>")]
    #[schemars(with = "Option<u32>")]
    pub ip_prefix_count: Option<i32>,
    /// Features of the processor.
    #[serde(default)]
    pub cpu_options: CpuOptions,
}

/// The schema of a block in which the API server keeps any field.
fn open_object(_: &mut SchemaGenerator) -> Schema {
    json_schema!({"type": "object", "x-kubernetes-preserve-unknown-fields": true})
}

/// Lets users leave out any field of a struct.
fn all_optional(schema: &mut Schema) {
    schema
        .ensure_object()
        .retain(|keyword, _| keyword != "required");
}

/// The settings of the instance metadata service (IMDS).
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[schemars(description = "")]
#[serde(rename_all = "camelCase", default)]
#[schemars(!default, transform = all_optional)]
pub struct MetadataOptions {
    /// Whether the service answers at all.
    #[schemars(extend("enum" = SWITCH, "default" = "enabled"))]
    pub http_endpoint: String,
    /// Whether it answers over IPv6.
    #[serde(rename = "httpProtocolIPv6")]
    #[schemars(extend("enum" = SWITCH, "default" = "disabled"))]
    pub http_protocol_ipv6: String,
    /// How many hops its tokens travel. With 1, only pods on the host's network reach it.
    #[schemars(range(min = 1, max = 64), extend("default" = 1))]
    #[serde(deserialize_with = "parse::via::<i64, _, _>")]
    #[schemars(with = "i64")]
    pub http_put_response_hop_limit: i32,
    /// Whether callers need a session token (IMDSv2).
    #[schemars(extend("enum" = ["required", "optional"], "default" = "required"))]
    pub http_tokens: String,
}

impl Default for MetadataOptions {
    fn default() -> Self {
        Self {
            http_endpoint: "enabled".to_owned(),
            http_protocol_ipv6: "disabled".to_owned(),
            http_put_response_hop_limit: 1,
            http_tokens: "required".to_owned(),
        }
    }
}

/// A network interface that an instance is launched with.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[schemars(description = "")]
#[serde(rename_all = "camelCase")]
#[serde(expecting = "struct Interface")]
pub struct NetworkInterface {
    /// The network card that it is on.
    #[serde(deserialize_with = "parse::via::<u32, _, _>")]
    #[schemars(with = "u32")]
    pub network_card_index: i32,
    /// Its place on that card.
    #[serde(deserialize_with = "parse::via::<u32, _, _>")]
    #[schemars(with = "u32")]
    pub device_index: i32,
    /// An efa-only interface has no address.
    #[schemars(extend("enum" = ["interface", "efa-only"]))]
    pub interface_type: String,
}

impl NetworkInterface {
    pub fn is_efa_only(&self) -> bool {
        self.interface_type == "efa-only"
    }
}

/// How long security groups track idle connections.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[schemars(description = "")]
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

/// The options of an instance's processor.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[schemars(description = "")]
#[serde(rename_all = "camelCase")]
pub struct CpuOptions {
    /// Whether the node can run virtual machines of its own.
    #[schemars(extend("enum" = SWITCH))]
    pub nested_virtualization: Option<String>,
}
