//! The engine's view of the cluster: what the watches have shown, with the engine's own writes laid
//! over it.
//!
//! Like controller-runtime's client, the cache serves reads and takes writes. Unlike that client,
//! it shows a write at once, so a reconciler never acts twice because its watch is behind.
//!
//! | Module | Job |
//! |---|---|
//! | `index` | Answers every read |
//! | `edits` | Describes the changes that can be made to an object |
//! | `writes` | Queues edits, sends them, and retries them until they are stored |
//! | `refused_holds` | Saves the rest of an edit whose cordon or landing taint is refused |
//! | `assumed_pods` | Shows pods as bound or deleted before their watch does |
//! | `watch` | Takes in watch events and relists |

mod assumed_pods;
mod edits;
mod index;
mod refused_holds;
mod watch;
mod writes;

use std::collections::BTreeMap;
use std::ops::{Deref, DerefMut};

use joiner_model::{ClaimStatus, ConditionType, Kind, MetaPatch, ObjectKey, Patch, Timestamp};
use rustc_hash::{FxHashMap, FxHashSet};

use self::assumed_pods::AssumedPods;
use self::edits::Edit;
pub(crate) use self::edits::{Cordon, Landing, NodeEdit, disrupted_taint};
pub(crate) use self::index::{
    Changes, InstanceTypes, PodShape, awaits_daemon, blocks_daemon, has_lasting_cordon,
    in_shifted_zone, is_foreign, is_tainted, needs_landing, pool_usage, zone_offering,
};
pub(crate) use self::index::{
    FutileLaunch, Trial, WorkloadKey, awaits_taint, has_missed_initialization, has_served,
    restore_preferences,
};
pub use self::index::{
    Index, StateNodeId, daemon_runs_on, is_initialized, is_landing, is_ready, preflight_subject,
};
pub(crate) use self::writes::ClaimCreation;
use self::writes::WriteQueue;
use crate::conditions::condition;
use crate::dry_run::{RunMode, SideEffect};
use crate::interface::Config;
use crate::outbox::Priority;

/// The [`Index`], to which it dereferences, together with the writes that the watches have not
/// shown yet.
pub(crate) struct Cache {
    now: Timestamp,
    mode: RunMode,
    index: Index,
    /// An object has a queue for as long as any of its edits is not stored.
    write_queues: BTreeMap<ObjectKey, WriteQueue>,
    /// These objects were edited in this step. Their edits are sent when the step ends.
    edited: Vec<ObjectKey>,
    assumed_pods: AssumedPods,
    /// A write found the objects with these uids gone, although their watch has not said so yet.
    tombstones: FxHashMap<ObjectKey, String>,
    /// For each kind that is being relisted, this has the objects that are known to exist.
    relists: BTreeMap<Kind, FxHashSet<ObjectKey>>,
    removed_nodes: Vec<String>,
    claim_creations: Vec<ClaimCreation>,
    /// The API server has refused to cordon these nodes, and is not asked again until this time.
    refused_cordons: BTreeMap<String, Timestamp>,
}

impl Deref for Cache {
    type Target = Index;

    fn deref(&self) -> &Index {
        &self.index
    }
}

impl DerefMut for Cache {
    fn deref_mut(&mut self) -> &mut Index {
        &mut self.index
    }
}

impl Cache {
    pub fn new(config: &Config, mode: RunMode) -> Self {
        let mut index = Index::new(config.catalog.clone(), config.settings.clone());
        if config.binding_denied {
            index.deny_binding();
        }
        // An engine that may not write the status of an EC2NodeClass would wait for it for ever.
        if mode.allows(SideEffect::Write) {
            index.require_class_status();
        }
        Self {
            now: Timestamp::default(),
            mode,
            index,
            write_queues: BTreeMap::new(),
            edited: Vec::new(),
            assumed_pods: AssumedPods::default(),
            tombstones: FxHashMap::default(),
            relists: BTreeMap::new(),
            removed_nodes: Vec::new(),
            claim_creations: Vec::new(),
            refused_cordons: BTreeMap::new(),
        }
    }

    pub fn set_time(&mut self, now: Timestamp) {
        self.now = now;
    }

    pub fn uid(&self, key: &ObjectKey) -> Option<String> {
        self.index
            .get(key)
            .map(|object| edits::uid_of(&object).to_owned())
    }

    /// Patches an object of any kind but Node. A patch that would change nothing is not sent.
    pub fn patch(&mut self, key: ObjectKey, patch: Patch, priority: Priority) {
        self.enqueue(key, Edit::Patch(patch), priority);
    }

    pub fn edit_node(&mut self, name: &str, mut edit: NodeEdit, priority: Priority) {
        if (self.refused_cordons.get(name)).is_some_and(|until| *until > self.now) {
            edit.cordon.take_if(|cordon| *cordon == Cordon::Set);
        }
        self.enqueue(ObjectKey::node(name), Edit::Node(edit), priority);
    }

    /// Deletes a NodeClaim or a Node.
    pub fn delete(&mut self, key: ObjectKey, priority: Priority) {
        self.enqueue(key, Edit::Delete(self.now), priority);
    }

    /// Keeps new pods and load balancers off a node.
    pub fn taint_for_drain(&mut self, node: &str, priority: Priority) {
        self.edit_node(node, NodeEdit::taint_for_drain(), priority);
    }

    /// Sets annotations on an object of any kind but Node.
    pub fn annotate(
        &mut self,
        key: ObjectKey,
        annotations: impl IntoIterator<Item = (String, String)>,
    ) {
        let annotations = annotations
            .into_iter()
            .map(|(key, value)| (key, Some(value)))
            .collect();
        self.patch(
            key,
            Patch::Meta(MetaPatch {
                annotations,
                ..MetaPatch::default()
            }),
            Priority::Normal,
        );
    }

    /// Adds or removes Karpenter's finalizer on a NodeClaim or an EC2NodeClass.
    pub fn set_finalizer(&mut self, key: ObjectKey, present: bool) {
        self.patch(
            key,
            Patch::Meta(MetaPatch {
                finalizer: Some(present),
                ..MetaPatch::default()
            }),
            Priority::Normal,
        );
    }

    pub fn edit_claim_status(&mut self, name: &str, change: impl FnOnce(&mut ClaimStatus)) {
        if let Some(mut status) = self.index.claim(name).map(|claim| claim.status.clone()) {
            change(&mut status);
            self.patch(
                ObjectKey::claim(name),
                Patch::ClaimStatus(Box::new(status)),
                Priority::Normal,
            );
        }
    }

    /// `why` is the condition's reason and its message.
    pub fn set_claim_condition(
        &mut self,
        name: &str,
        kind: ConditionType,
        status: Option<bool>,
        why: (&str, &str),
    ) {
        let generation = self.index.claim(name).map_or(0, |claim| claim.generation);
        let condition = condition(self.now, generation, kind, status, why);
        self.edit_claim_status(name, |status| status.conditions.set(condition));
    }

    /// `why` is the condition's reason and its message.
    pub fn set_pool_condition(
        &mut self,
        name: &str,
        kind: ConditionType,
        status: Option<bool>,
        why: (&str, &str),
    ) {
        if let Some(pool) = self.index.pool(name) {
            let mut pool_status = pool.status.clone();
            pool_status
                .conditions
                .set(condition(self.now, pool.generation, kind, status, why));
            self.patch(
                ObjectKey::pool(name),
                Patch::PoolStatus(pool_status),
                Priority::Normal,
            );
        }
    }

    /// Shows a pod as bound to `node` until its watch does. `None` takes that back.
    pub fn assume_bound(&mut self, pod: &ObjectKey, node: Option<&str>) {
        self.assumed_pods.bind(&mut self.index, pod, node);
    }

    /// Shows a pod as terminating until its watch does. Its grace period runs until `end`.
    pub fn assume_deleted(&mut self, pod: &ObjectKey, end: Timestamp) {
        self.assumed_pods.delete(&mut self.index, pod, end);
    }
}
