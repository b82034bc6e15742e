//! Taking in watch events and relists, without undoing the writes that they have not caught up
//! with.

use joiner_model::{Kind, Object, ObjectKey};
use rustc_hash::FxHashSet;

use super::Cache;
use super::edits::{revision_of, uid_of};
use super::writes::WriteQueue;
use crate::outbox::Outbox;
use crate::timers::Timers;

impl Cache {
    /// Stores an object from a watch, unless the answer to a write has already shown a newer
    /// version or its deletion.
    pub fn on_applied(
        &mut self,
        outbox: &mut Outbox,
        timers: &mut Timers,
        key: ObjectKey,
        mut object: Object,
    ) {
        self.keep_through_relist(&key);
        if let Object::Pod(pod) = &mut object {
            self.assumed_pods.apply_to(&key, pod);
            return self.index.apply(object);
        }
        if self
            .tombstones
            .get(&key)
            .is_some_and(|uid| uid == uid_of(&object))
        {
            return;
        }
        let known = self
            .write_queues
            .get(&key)
            .map(|queue| queue.stored().clone())
            .or_else(|| self.index.get(&key));
        if let Some(known) = known {
            // A NodeClaim that is still being created has no uid.
            if ![uid_of(&object), ""].contains(&uid_of(&known)) {
                // The object was deleted and created again under the same name.
                self.on_deleted(timers, &key);
            } else if revision_of(&object) < revision_of(&known) {
                return;
            }
        }
        let Some(queue) = self.write_queues.get_mut(&key) else {
            return self.index.apply(object);
        };
        queue.rebase(object, self.now);
        self.show_and_send(outbox, timers, &key);
    }

    pub fn on_deleted(&mut self, timers: &mut Timers, key: &ObjectKey) {
        self.write_queues.remove(key);
        self.tombstones.remove(key);
        self.assumed_pods.forget(key);
        if key.kind == Kind::Node {
            self.removed_nodes.push(key.name.clone());
        }
        timers.cancel(key);
        self.index.remove(key);
    }

    /// Returns the nodes that were deleted since the last call, including those that a new node of
    /// the same name has replaced.
    pub fn take_removed_nodes(&mut self) -> Vec<String> {
        std::mem::take(&mut self.removed_nodes)
    }

    pub fn on_list_started(&mut self, kind: Kind) {
        self.relists.insert(kind, FxHashSet::default());
    }

    /// Removes the objects that the new list lacks. A NodeClaim that is still being created stays.
    pub fn on_list_done(&mut self, timers: &mut Timers, kind: Kind) {
        let Some(listed) = self.relists.remove(&kind) else {
            return;
        };
        self.tombstones
            .retain(|key, _| key.kind != kind || listed.contains(key));
        for key in self.index.keys(kind) {
            if !listed.contains(&key)
                && !self
                    .write_queues
                    .get(&key)
                    .is_some_and(WriteQueue::starts_with_create)
            {
                self.on_deleted(timers, &key);
            }
        }
    }

    /// Notes that an object exists, in case its kind is being relisted.
    pub(super) fn keep_through_relist(&mut self, key: &ObjectKey) {
        if let Some(listed) = self.relists.get_mut(&key.kind) {
            listed.insert(key.clone());
        }
    }
}
