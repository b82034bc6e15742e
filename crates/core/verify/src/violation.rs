//! The ways in which a plan can be illegal, with the message for each.

use std::fmt;

use joiner_model::{ClaimProblem, DeviceProblem, Pod, Requirement, Taint, quantity};

/// A broken rule, with the node and the pod that break it. One pod stands for all that are alike.
#[derive(Debug, Clone, PartialEq, thiserror::Error)]
pub struct Violation {
    pub node: Option<String>,
    /// The pod as `namespace/name`.
    pub pod: Option<String>,
    pub rule: Rule,
}

impl Violation {
    pub(crate) fn new(node: &str, pod: &Pod, rule: Rule) -> Self {
        Self {
            node: Some(node.to_owned()),
            pod: Some(pod.id()),
            rule,
        }
    }

    pub(crate) fn of_node(node: &str, rule: Rule) -> Self {
        Self {
            node: Some(node.to_owned()),
            pod: None,
            rule,
        }
    }

    pub(crate) fn of_pod(pod: &Pod, rule: Rule) -> Self {
        Self {
            node: None,
            pod: Some(pod.id()),
            rule,
        }
    }

    pub(crate) fn of_plan(rule: Rule) -> Self {
        Self {
            node: None,
            pod: None,
            rule,
        }
    }
}

impl fmt::Display for Violation {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match (&self.pod, &self.node) {
            (Some(pod), Some(node)) => write!(f, "{pod} on {node}: {}", self.rule),
            (Some(subject), None) | (None, Some(subject)) => write!(f, "{subject}: {}", self.rule),
            (None, None) => self.rule.fmt(f),
        }
    }
}

/// Which rule is broken, and how. The text of each continues the name of a pod or a node.
#[derive(Debug, Clone, PartialEq, thiserror::Error)]
pub enum Rule {
    #[error("is in the plan {0} times")]
    NotOnce(usize),
    #[error("is not one of the pending pods")]
    UnknownPod,
    #[error("is not a node of the cluster")]
    UnknownNode,
    #[error("takes no pods")]
    NodeClosed,
    #[error("has the name of another node")]
    NameTaken,

    #[error("pool {0} does not exist, is static or cannot launch")]
    PoolClosed(String),
    #[error("{0} is not offered in this zone and capacity type")]
    NotOffered(String),
    #[error("its first alternative is not its own type")]
    AlternativeOrder,
    #[error("is priced at {planned}, but offered at {offered}")]
    Price { planned: f64, offered: f64 },
    #[error("{0} cannot be had just now")]
    Unavailable(String),
    #[error("{instance_type} does not meet the pool's requirement {requirement}")]
    PoolRequirement {
        instance_type: String,
        requirement: Requirement,
    },
    #[error("may fall back to {0}, which its pool or its pods do not allow")]
    FallbackZone(String),
    #[error("its pool does not leave the label {0} open")]
    LabelNotOpen(String),
    #[error("its alternatives have {found} values of {key}, and the pool asks for {wanted}")]
    MinValues {
        key: String,
        found: usize,
        wanted: u32,
    },
    #[error("reservation {id} has {free} free slots, and {taken} are taken")]
    ReservationFull { id: String, free: u32, taken: u32 },
    #[error(
        "{resource} would reach {}, over the limit of {} for {}",
        quantity::format(resource, *total),
        quantity::format(resource, *limit),
        pool.as_ref().map_or("the cluster".to_owned(), |pool| format!("pool {pool}")),
    )]
    Limit {
        pool: Option<String>,
        resource: String,
        total: i64,
        limit: i64,
    },
    #[error("its priority is below the cutoff for new nodes")]
    PriorityCutoff,

    #[error("its node selector or affinity rules out {0}")]
    NodeAffinity(String),
    #[error("does not tolerate {0}")]
    Taint(Taint),
    #[error("{resource} is over what {instance_type} has by {}", quantity::format(resource, *excess))]
    Resource {
        instance_type: String,
        resource: String,
        excess: i64,
    },
    #[error("host port {0} is taken")]
    HostPort(u16),
    #[error("its claim {0} {1}")]
    Claim(String, ClaimProblem),
    #[error("the volume of its claim {0} cannot be reached from there")]
    VolumeAffinity(String),
    #[error("its claim {0} can get no volume there")]
    NoVolume(String),
    #[error("cannot share its claim {claim} with pod {pod}")]
    ClaimInUse { claim: String, pod: String },
    #[error("another pod there uses {0}")]
    DiskConflict(String),
    #[error("its resource claim {0} {1}")]
    ResourceClaim(String, DeviceProblem),
    #[error("lacks the free {0} devices that its pods claim")]
    Devices(&'static str),
    #[error(
        "{count} volumes of {driver} are more than the {limit} that {instance_type} can attach"
    )]
    VolumeLimit {
        instance_type: String,
        driver: String,
        count: usize,
        limit: u32,
    },

    #[error("the node has no label {0} to spread or gather by")]
    NoDomain(String),
    #[error("{instance_type} would put the node in another domain of {key}")]
    AlternativeDomain { instance_type: String, key: String },
    #[error("the skew over {key} is {skew}, and at most {allowed} is allowed")]
    Spread {
        key: String,
        skew: u32,
        allowed: u32,
    },
    #[error("its affinity finds no pod with the same {0}")]
    Affinity(String),
    #[error("anti-affinity over {0} is broken")]
    AntiAffinity(String),
}
