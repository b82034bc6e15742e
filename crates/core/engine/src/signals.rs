//! What one reconciler tells another, where no Kubernetes object can carry it.
//!
//! Each signal has one writer, which is the only module that calls its `publish`; a test checks
//! that. Signals live in memory, so their writers must be able to work them out again after a
//! restart.

use std::collections::BTreeSet;
use std::sync::Arc;

use joiner_model::Pod;

/// Every signal that passes between reconcilers.
#[derive(Debug, Default)]
pub(crate) struct Signals {
    /// `garbage_collection` writes this. Provisioning, launches and disruption wait for it.
    pub catalog: Latest<CatalogState>,
    /// `provisioning` writes this. Disruption and drains give way to it.
    pub provisioning: Latest<ProvisioningStatus>,
    /// `disruption` writes the placeholder pods of CapacityBuffers here. Every provisioning batch
    /// includes them, but they are never nominated.
    pub buffer_pods: Latest<Vec<Arc<Pod>>>,
    /// `nodeclaim` writes this, and `provisioning` takes it.
    pub insufficient_capacity: Mailbox<InsufficientCapacity>,
    /// The shared module `node_claims` writes this, and `nodepool` takes it.
    pub registrations: Mailbox<Registration>,
    /// `join_failure` writes the deleted NodeClaims that it is still diagnosing here. `nodeclaim`
    /// leaves their instances running.
    pub awaiting_diagnosis: NameSet,
    /// `disruption` writes this, and `launch_guard` takes it.
    pub crowded_daemons: Mailbox<CrowdedDaemon>,
}

/// Whether instance types and prices are good enough to plan with.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub(crate) enum CatalogState {
    #[default]
    Loading,
    /// The cloud has answered, or has taken so long that the catalogue at hand must do.
    Ready,
}

/// What the provisioner is doing.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub(crate) struct ProvisioningStatus {
    /// Unbound pods are being batched or planned for.
    pub planning_unbound: bool,
    /// The pods of a node that is being drained are being batched or planned for.
    pub planning_displaced: bool,
    /// The last plans found no room for this many pods.
    pub unplaced_pods: usize,
}

impl ProvisioningStatus {
    pub fn is_busy(self) -> bool {
        self.planning_unbound || self.planning_displaced
    }
}

/// A launch found no capacity, so its pods should be planned again without waiting out another
/// batch.
#[derive(Debug, Clone, Copy)]
pub(crate) struct InsufficientCapacity;

/// The outcome of one NodeClaim's wait for its node.
#[derive(Debug, Clone)]
pub(crate) struct Registration {
    pub pool: String,
    pub succeeded: bool,
}

/// A DaemonSet's pod finds no room on a NodeClaim's node, which is therefore to be replaced.
#[derive(Debug, Clone)]
pub(crate) struct CrowdedDaemon {
    pub claim: String,
    pub pod: Arc<Pod>,
}

/// A signal that holds the last value that was published.
#[derive(Debug, Default)]
pub(crate) struct Latest<T>(T);

impl<T> Latest<T> {
    pub fn publish(&mut self, value: T) {
        self.0 = value;
    }

    pub fn get(&self) -> &T {
        &self.0
    }
}

/// A signal that keeps its messages until its one reader takes them.
#[derive(Debug)]
pub(crate) struct Mailbox<T>(Vec<T>);

impl<T> Default for Mailbox<T> {
    fn default() -> Self {
        Self(Vec::new())
    }
}

impl<T> Mailbox<T> {
    pub fn publish(&mut self, message: T) {
        self.0.push(message);
    }

    pub fn take(&mut self) -> Vec<T> {
        std::mem::take(&mut self.0)
    }
}

/// A signal that is on or off for each of many objects.
#[derive(Debug, Default)]
pub(crate) struct NameSet(BTreeSet<String>);

impl NameSet {
    pub fn publish(&mut self, name: &str, is_member: bool) {
        if is_member {
            self.0.insert(name.to_owned());
        } else {
            self.0.remove(name);
        }
    }

    pub fn contains(&self, name: &str) -> bool {
        self.0.contains(name)
    }
}
