//! Settings that affect decisions: Karpenter's, and Joiner's own.

mod table;
mod values;

use jiff::SignedDuration;

pub use table::{CLASS_SETTINGS, CLUSTER_SETTINGS, POOL_SETTINGS, Setting};
pub use values::parse_duration;

use crate::interruption::{InterruptionSettings, MaintenancePolicies, RebalancePolicy};
use crate::join::JoinSettings;
use crate::{DisruptionSettings, Limits, OnDemandFloor, SpotShares};

/// The name of the ConfigMap that holds [`CLUSTER_SETTINGS`].
pub const CONFIG_MAP: &str = "joiner-settings";
pub const ANNOTATION_PREFIX: &str = "joiner.sh/";

/// The settings of the whole cluster.
#[derive(Debug, Clone, PartialEq)]
pub struct Settings {
    pub cluster_name: String,
    /// The digest of the CA bundle that new nodes are given, where it is known.
    pub cluster_ca: Option<String>,
    /// In a dry run the controller decides and reports, but changes nothing.
    pub dry_run: bool,
    pub batch_idle: SignedDuration,
    pub batch_max: SignedDuration,
    pub ignore_preferences: bool,
    pub min_values_best_effort: bool,
    pub ignore_resource_claims: bool,
    pub vm_memory_overhead: f64,
    pub reserved_enis: u32,
    pub gates: FeatureGates,
    /// Whether Joiner binds the pods of a new node. If it does not, plans leave slack for
    /// kube-scheduler.
    pub bind_pods: bool,
    /// The limits on all NodePools together.
    pub cluster_limits: Limits,
    /// Pods of a lower priority get no new node.
    pub priority_cutoff: Option<i32>,
    /// How much dearer than the planned type an alternative on a NodeClaim may be, as a share of
    /// its price.
    pub alternative_margin: f64,
    /// The same for the few types that an on-demand NodeClaim lists for a shortage.
    pub fallback_margin: f64,
    pub commitments: Vec<Commitment>,
    pub interruption: InterruptionSettings,
    pub join: JoinSettings,
    /// The breaker opens when more nodes than this seem lost, and they are also more than
    /// `breaker_share` of all.
    pub breaker_nodes: u32,
    pub breaker_share: f64,
}

impl Default for Settings {
    fn default() -> Self {
        Self {
            cluster_name: String::new(),
            cluster_ca: None,
            dry_run: false,
            batch_idle: SignedDuration::from_secs(1),
            batch_max: SignedDuration::from_secs(10),
            ignore_preferences: false,
            min_values_best_effort: false,
            ignore_resource_claims: true,
            vm_memory_overhead: 0.075,
            reserved_enis: 0,
            gates: FeatureGates::default(),
            bind_pods: true,
            cluster_limits: Limits::new(),
            priority_cutoff: None,
            alternative_margin: 0.05,
            fallback_margin: 0.75,
            commitments: Vec::new(),
            interruption: InterruptionSettings::default(),
            join: JoinSettings::default(),
            breaker_nodes: 5,
            breaker_share: 0.2,
        }
    }
}

/// Karpenter's feature gates.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct FeatureGates {
    pub reserved_capacity: bool,
    pub node_repair: bool,
    pub spot_to_spot_consolidation: bool,
    pub node_overlay: bool,
    pub static_capacity: bool,
    pub capacity_buffer: bool,
}

impl Default for FeatureGates {
    fn default() -> Self {
        Self {
            reserved_capacity: true,
            node_repair: false,
            spot_to_spot_consolidation: false,
            node_overlay: false,
            static_capacity: false,
            capacity_buffer: false,
        }
    }
}

/// On-demand use that is paid for whether or not it happens.
#[derive(Debug, Clone, PartialEq)]
pub enum Commitment {
    /// A Savings Plan covers `hourly` USD of on-demand prices, in one instance family or in any.
    SavingsPlan { family: Option<String>, hourly: f64 },
    ReservedInstances {
        instance_type: String,
        zone: Option<String>,
        count: u32,
    },
}

/// Joiner's own settings for one NodePool, which come from its annotations.
#[derive(Debug, Clone, Default, PartialEq)]
pub struct PoolSettings {
    /// What each node costs beside its instance's price, in USD an hour.
    pub node_cost: f64,
    /// The share of each new node's CPU and memory that the plan leaves free, from 0 to 1.
    pub headroom: f64,
    /// The share of a new node's CPU or memory that several pods of one workload may take together.
    pub max_workload_share: Option<f64>,
    /// Spot instances are launched only while this much of the pool is not spot.
    pub on_demand_floor: OnDemandFloor,
    pub spot_shares: SpotShares,
    pub disruption: DisruptionSettings,
    pub on_rebalance: Option<RebalancePolicy>,
    pub on_maintenance: MaintenancePolicies,
}
