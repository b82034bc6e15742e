//! What is legal in a plan, but may not be what its reader wants.

use std::fmt;

/// A warning names this many workloads, and only counts the others.
const NAMES_SHOWN: usize = 5;

/// One warning of a [`crate::Plan`]. Users see its `Display` text.
#[derive(Debug, Clone, PartialEq, Eq)]
pub enum PlanWarning {
    /// The pool has no instance type to launch.
    PoolLaunchesNothing { pool: String, reason: String },
    /// A static pool cannot launch all of its `spec.replicas`.
    MissingReplicas {
        pool: String,
        missing: usize,
        reason: String,
    },
    /// Each of these workloads has all of its replicas on one new node.
    ReplicasOnOneNode(Vec<WorkloadName>),
    /// These workloads name no operating system, and are planned on Windows nodes.
    NoOsOnWindows(Vec<WorkloadName>),
}

/// The namespace and name of a pod's owner, or of the pod itself if it has none.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct WorkloadName {
    pub namespace: String,
    pub name: String,
}

impl PlanWarning {
    /// Returns the workloads that the text names, which are only the first few.
    pub fn named_workloads(&self) -> &[WorkloadName] {
        match self {
            Self::ReplicasOnOneNode(all) | Self::NoOsOnWindows(all) => {
                &all[..all.len().min(NAMES_SHOWN)]
            }
            Self::PoolLaunchesNothing { .. } | Self::MissingReplicas { .. } => &[],
        }
    }

    fn list(&self, total: usize) -> String {
        let names: Vec<_> = self
            .named_workloads()
            .iter()
            .map(WorkloadName::to_string)
            .collect();
        match total - names.len() {
            0 => names.join(", "),
            more => format!("{} and {more} more", names.join(", ")),
        }
    }
}

impl fmt::Display for WorkloadName {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}/{}", self.namespace, self.name)
    }
}

impl fmt::Display for PlanWarning {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::PoolLaunchesNothing { pool, reason } => {
                write!(f, "NodePool {pool} can launch nothing: {reason}")
            }
            Self::MissingReplicas {
                pool,
                missing,
                reason,
            } => {
                write!(
                    f,
                    "NodePool {pool} lacks {missing} of its replicas: {reason}"
                )
            }
            Self::ReplicasOnOneNode(all) => write!(
                f,
                "one node holds all replicas of {}: a spread or anti-affinity would part them",
                self.list(all.len())
            ),
            Self::NoOsOnWindows(all) => write!(
                f,
                "Windows nodes take {}: they name no operating system, and Linux images do not \
                 run there",
                self.list(all.len())
            ),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_warning_names_five_workloads_and_counts_the_others() {
        let workload = |name: char| WorkloadName {
            namespace: "n".to_owned(),
            name: name.to_string(),
        };
        let warning = PlanWarning::NoOsOnWindows(('a'..='g').map(workload).collect());
        assert_eq!(warning.named_workloads().len(), 5);
        assert_eq!(
            warning.to_string(),
            "Windows nodes take n/a, n/b, n/c, n/d, n/e and 2 more: they name no operating \
             system, and Linux images do not run there"
        );
    }
}
