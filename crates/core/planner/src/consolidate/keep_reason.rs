//! Why a node cannot be consolidated or replaced. Users see these reasons in `Unconsolidatable`
//! events and in `joiner explain`.

use std::fmt;

/// Why a node is kept. Its text continues the sentence "it stays, as".
#[derive(Debug, Clone, PartialEq)]
pub enum KeepReason {
    Unplaced {
        pod: String,
        reason: String,
    },
    MayStrand {
        leader: String,
        follower: String,
        node: String,
    },
    GathersReplicas {
        pod: String,
    },
    NoReplacement(String),
    NoSaving,
    SmallSaving {
        saving: f64,
        min_saving: f64,
    },
    UnknownPrice,
    SpotGate,
    FewSpotTypes {
        found: usize,
        wanted: u32,
    },
    MinValues(String),
    OnDemandFloor,
    SpotShares,
    TooManyNodes,
}

impl fmt::Display for KeepReason {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Unplaced { pod, reason } => write!(f, "pod {pod} would have no node: {reason}"),
            Self::MayStrand {
                leader,
                follower,
                node,
            } => write!(
                f,
                "pod {follower} must share its node with {leader}, which kube-scheduler could move \
                 to {node}, where its followers do not all fit"
            ),
            Self::GathersReplicas { pod } => write!(
                f,
                "pod {pod} would be on one node with all other replicas of its workload"
            ),
            Self::NoReplacement(reason) => write!(f, "no replacement can be launched: {reason}"),
            Self::NoSaving => write!(f, "no cheaper nodes hold its pods"),
            Self::SmallSaving { saving, min_saving } => {
                write!(
                    f,
                    "moving its pods would save ${saving:.4} an hour, and their evictions call \
                     for ${min_saving:.4}"
                )
            }
            Self::UnknownPrice => write!(f, "the catalogue has no price for it"),
            Self::SpotGate => write!(
                f,
                "replacing spot with spot needs the feature gate SpotToSpotConsolidation"
            ),
            Self::FewSpotTypes { found, wanted } => {
                write!(
                    f,
                    "only {found} cheaper spot types hold its pods, and its pool asks for {wanted}"
                )
            }
            Self::MinValues(key) => write!(
                f,
                "the cheaper types fall short of the pool's minValues for {key}"
            ),
            Self::OnDemandFloor => {
                write!(f, "its pool would fall below its floor of on-demand nodes")
            }
            Self::SpotShares => write!(
                f,
                "too much of its pool's spot would be in one zone or of one instance type"
            ),
            Self::TooManyNodes => write!(
                f,
                "its pods would need more new nodes than one move may buy"
            ),
        }
    }
}
