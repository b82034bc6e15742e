//! The engine's memory of its own writes.
//!
//! Each object has a queue of edits, sent one at a time and retried until they are stored. The index shows the
//! object as last stored, with the queue laid over it. The answer to a write is newer than the watch, whose older
//! versions are dropped.

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;

use joiner_model::{
    ApiCall, ApiError, ApiResult, ClaimStatus, Condition, Kind, NodeClaim, Object, ObjectKey, Patch, Pod, Timestamp,
};
use rustc_hash::{FxHashMap, FxHashSet};

use super::edits::{Edit, NodeEdit, version_of};
use super::{Caller, Context, uid_of};
use crate::CallId;
use crate::time::{backoff, later};

/// How often an edit is sent that the API server calls invalid or forbidden.
const REFUSALS: u32 = 5;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Priority {
    Normal,
    Urgent,
}

#[derive(Debug)]
struct Queue {
    /// As the API server last showed it; before that, as it is to be created.
    stored: Object,
    edits: VecDeque<(Edit, Priority)>,
    /// The call for the first edit, and the version that it was made from.
    sent: Option<(CallId, Option<u64>)>,
    failures: u32,
    retry_at: Timestamp,
    /// The first edit met a conflict, and can go again as soon as the watch has caught up.
    behind: bool,
}

impl Queue {
    fn view(&self) -> Object {
        let mut object = self.stored.clone();
        self.edits.iter().for_each(|(edit, _)| edit.apply(&mut object));
        object
    }

    fn is_creating(&self) -> bool {
        matches!(self.edits.front(), Some((Edit::Create(_), _))) && uid_of(&self.stored).is_empty()
    }
}

/// What a pod's own watch has yet to show.
#[derive(Debug, Default)]
struct Assumed {
    uid: String,
    node: Option<String>,
    deleted: Option<Timestamp>,
}

#[derive(Debug, Default)]
pub(super) struct Writes {
    queues: BTreeMap<ObjectKey, Queue>,
    fresh: Vec<ObjectKey>,
    /// The uids of objects that are gone although their watch has not said so yet.
    gone: FxHashMap<ObjectKey, String>,
    pods: FxHashMap<ObjectKey, Assumed>,
    /// For each kind that is being listed, the objects that are known to exist.
    listed: BTreeMap<Kind, FxHashSet<ObjectKey>>,
}

impl Writes {
    fn note_exists(&mut self, key: &ObjectKey) {
        if let Some(listed) = self.listed.get_mut(&key.kind) {
            listed.insert(key.clone());
        }
    }
}

/// The API server's versions of one kind of object are numbers that grow.
fn revision_of(object: &Object) -> Option<u64> {
    version_of(object)?.parse().ok()
}

/// A condition as Karpenter writes it: without a reason of its own, it has its type for one.
pub(crate) fn condition(
    cx: &Context,
    generation: i64,
    kind: &str,
    status: Option<bool>,
    why: (&str, &str),
) -> Condition {
    Condition {
        kind: kind.to_owned(),
        status,
        reason: if why.0.is_empty() { kind } else { why.0 }.to_owned(),
        message: why.1.to_owned(),
        since: cx.now,
        observed_generation: generation,
    }
}

impl Context {
    /// Whether every edit of this object has reached the API server. When that becomes so, it is among the changes.
    pub fn is_stored(&self, key: &ObjectKey) -> bool {
        !self.writes.queues.contains_key(key)
    }

    /// The claim without the edits that are still on their way.
    pub fn stored_claim<'a>(&'a self, claim: &'a NodeClaim) -> &'a NodeClaim {
        match self.writes.queues.get(&ObjectKey::claim(&claim.name)) {
            Some(Queue { stored: Object::NodeClaim(stored), .. }) => stored,
            _ => claim,
        }
    }

    /// For any kind but nodes. A patch that would change nothing is not sent.
    pub fn patch(&mut self, key: ObjectKey, patch: Patch, priority: Priority) {
        self.enqueue(key, Edit::Patch(patch), priority);
    }

    pub fn edit_node(&mut self, name: &str, edit: NodeEdit, priority: Priority) {
        self.enqueue(ObjectKey::node(name), Edit::Node(edit), priority);
    }

    pub fn edit_claim_status(&mut self, name: &str, change: impl FnOnce(&mut ClaimStatus)) {
        if let Some(mut status) = self.index.claim(name).map(|claim| claim.status.clone()) {
            change(&mut status);
            self.patch(ObjectKey::claim(name), Patch::ClaimStatus(Box::new(status)), Priority::Normal);
        }
    }

    /// `why` is the reason and the message.
    pub fn set_claim_condition(&mut self, name: &str, kind: &str, status: Option<bool>, why: (&str, &str)) {
        let generation = self.index.claim(name).map_or(0, |claim| claim.generation);
        let condition = condition(self, generation, kind, status, why);
        self.edit_claim_status(name, |status| status.conditions.set(condition));
    }

    pub fn set_pool_condition(&mut self, name: &str, kind: &str, status: Option<bool>, why: (&str, &str)) {
        if let Some(pool) = self.index.pool(name) {
            let mut pool_status = pool.status.clone();
            pool_status.conditions.set(condition(self, pool.generation, kind, status, why));
            self.patch(ObjectKey::pool(name), Patch::PoolStatus(pool_status), Priority::Normal);
        }
    }

    /// Of a claim or a node.
    pub fn delete(&mut self, key: ObjectKey, priority: Priority) {
        self.enqueue(key, Edit::Delete(self.now), priority);
    }

    pub(super) fn create_claim(&mut self, claim: Arc<NodeClaim>, priority: Priority) {
        let key = ObjectKey::claim(&claim.name);
        let stored = Object::NodeClaim(claim.clone());
        self.index.apply(stored.clone());
        self.queue(&key, stored).edits.push_back((Edit::Create(claim), priority));
        self.send_next(&key);
    }

    fn enqueue(&mut self, key: ObjectKey, edit: Edit, priority: Priority) {
        let Some(before) = self.index.get(&key).filter(|_| !self.dry_run) else { return };
        let mut after = before.clone();
        edit.apply(&mut after);
        if after == before {
            return;
        }
        let queue = self.queue(&key, before);
        let unsent = queue.edits.len() > usize::from(queue.sent.is_some());
        if edit.is_status() && unsent && queue.edits.back().is_some_and(|(last, _)| last.is_status()) {
            queue.edits.pop_back();
        }
        queue.edits.push_back((edit, priority));
        self.index.apply(after);
        self.writes.fresh.push(key);
    }

    /// Sends what this step has queued. Until now, its edits of one status could be merged.
    pub(super) fn send_fresh(&mut self) {
        for key in std::mem::take(&mut self.writes.fresh) {
            self.send_next(&key);
        }
    }

    fn queue(&mut self, key: &ObjectKey, stored: Object) -> &mut Queue {
        let fresh =
            Queue { stored, edits: VecDeque::new(), sent: None, failures: 0, retry_at: self.now, behind: false };
        self.writes.queues.entry(key.clone()).or_insert(fresh)
    }

    pub(super) fn send_next(&mut self, key: &ObjectKey) {
        let Some(queue) = self.writes.queues.get(key).filter(|queue| queue.sent.is_none()) else { return };
        let Some((edit, _)) = queue.edits.front() else {
            self.writes.queues.remove(key);
            return self.index.touch(key);
        };
        if queue.retry_at > self.now {
            return self.revisit(key.clone(), queue.retry_at);
        }
        let urgent = queue.edits.iter().any(|(_, priority)| *priority == Priority::Urgent);
        let call = edit.call(key, &queue.stored);
        let from = revision_of(&queue.stored);
        let id = self.api(Caller::Writes, call, if urgent { Priority::Urgent } else { Priority::Normal });
        self.writes.queues.entry(key.clone()).and_modify(|queue| queue.sent = Some((id, from)));
    }

    pub fn on_write_result(&mut self, id: CallId, call: &ApiCall, result: ApiResult) {
        let key = match call {
            ApiCall::CreateClaim(claim) => ObjectKey::claim(&claim.name),
            ApiCall::Patch { key, .. } | ApiCall::Delete { key, .. } => key.clone(),
            _ => return,
        };
        let Some(queue) = self.writes.queues.get_mut(&key) else { return };
        let Some((_, sent_from)) = queue.sent.take_if(|(sent, _)| *sent == id) else { return };
        let creating = matches!(call, ApiCall::CreateClaim(_));
        let versioned = version_of(&queue.stored).is_some();
        match result.map(|objects| objects.into_iter().next()) {
            Ok(None) if versioned && !creating => return self.found_gone(&key),
            Err(ApiError::NotFound) if versioned && !creating => return self.found_gone(&key),
            // Its watch is about to say so.
            Err(ApiError::NotFound) if !versioned => {
                queue.stored = queue.view();
                queue.edits.clear();
            }
            Ok(answer) => {
                let done = queue.edits.pop_front();
                match answer.filter(|_| versioned) {
                    Some(object) if revision_of(&object) >= revision_of(&queue.stored) => queue.stored = object,
                    Some(_) => {}
                    None => done.into_iter().for_each(|(edit, _)| edit.apply(&mut queue.stored)),
                }
                queue.failures = 0;
                self.writes.note_exists(&key);
            }
            // An earlier try, whose answer was lost, has made it.
            Err(_) if creating && !queue.is_creating() => drop(queue.edits.pop_front()),
            Err(ApiError::Conflict) if revision_of(&queue.stored) > sent_from => {}
            Err(error) => return self.on_write_failure(&key, &error),
        }
        self.show(&key);
    }

    fn on_write_failure(&mut self, key: &ObjectKey, error: &ApiError) {
        let Some(queue) = self.writes.queues.get_mut(key) else { return };
        queue.failures += 1;
        queue.retry_at = later(self.now, backoff(queue.failures));
        queue.behind = *error == ApiError::Conflict;
        let refused = matches!(error, ApiError::Invalid(_) | ApiError::Forbidden(_) | ApiError::NotFound);
        if refused && queue.failures >= REFUSALS {
            if queue.is_creating() {
                self.removed(key);
            } else {
                queue.edits.pop_front();
                queue.failures = 0;
            }
        }
        if *error != ApiError::Conflict {
            self.warn(format!("cannot write {key}: {error}"));
        }
        self.show(key);
    }

    fn found_gone(&mut self, key: &ObjectKey) {
        let uid = self.index.get(key).map(|object| uid_of(&object).to_owned());
        self.removed(key);
        self.writes.gone.extend(uid.map(|uid| (key.clone(), uid)));
    }

    fn show(&mut self, key: &ObjectKey) {
        if let Some(queue) = self.writes.queues.get(key) {
            self.index.apply(queue.view());
            self.send_next(key);
        }
    }

    /// Takes in what a watch shows.
    pub fn watched(&mut self, mut object: Object) {
        let key = object.key();
        self.watch_works(key.kind);
        self.writes.note_exists(&key);
        if let Object::Pod(pod) = &mut object {
            self.lay_assumptions_over(&key, pod);
            return self.index.apply(object);
        }
        let known = self.writes.queues.get(&key).map(|queue| queue.stored.clone()).or_else(|| self.index.get(&key));
        let same = known.as_ref().filter(|known| [uid_of(&object), ""].contains(&uid_of(known)));
        if self.writes.gone.get(&key).is_some_and(|uid| uid == uid_of(&object))
            || same.is_some_and(|known| revision_of(&object) < revision_of(known))
        {
            return;
        }
        if known.is_some() && same.is_none() {
            self.removed(&key);
        }
        let Some(queue) = self.writes.queues.get_mut(&key) else { return self.index.apply(object) };
        let created = queue.is_creating() && queue.sent.is_none();
        if created {
            queue.edits.pop_front();
        }
        if created || std::mem::take(&mut queue.behind) {
            queue.retry_at = self.now;
        }
        queue.stored = object;
        self.show(&key);
    }

    pub fn removed(&mut self, key: &ObjectKey) {
        self.writes.queues.remove(key);
        self.writes.gone.remove(key);
        self.writes.pods.remove(key);
        if key.kind == Kind::Node {
            self.drains.remove(&key.name);
        }
        self.cancel_timer(key);
        self.index.remove(key);
    }

    pub fn list_started(&mut self, kind: Kind) {
        self.watch_lists(kind);
        self.writes.listed.insert(kind, FxHashSet::default());
    }

    pub fn list_done(&mut self, kind: Kind) {
        self.watch_listed(kind);
        let Some(listed) = self.writes.listed.remove(&kind) else { return };
        self.writes.gone.retain(|key, _| key.kind != kind || listed.contains(key));
        for key in self.index.keys(kind) {
            let creating = |queue: &Queue| matches!(queue.edits.front(), Some((Edit::Create(_), _)));
            if !listed.contains(&key) && !self.writes.queues.get(&key).is_some_and(creating) {
                self.removed(&key);
            }
        }
    }

    /// Shows a pod as bound until its watch does. `None` takes that back.
    pub fn assume_bound(&mut self, key: &ObjectKey, node: Option<&str>) {
        if node.is_some() || self.writes.pods.get(key).is_some_and(|assumed| assumed.node.is_some()) {
            self.assume(key, |assumed, pod| {
                assumed.node = node.map(str::to_owned);
                pod.node_name.clone_from(&assumed.node);
            });
        }
    }

    pub(super) fn assume_deleted(&mut self, key: &ObjectKey, end: Timestamp) {
        if self.index.pod(&key.namespace, &key.name).is_some_and(|pod| pod.deleted.is_none()) {
            self.assume(key, |assumed, pod| (assumed.deleted, pod.deleted) = (Some(end), Some(end)));
        }
    }

    fn assume(&mut self, key: &ObjectKey, change: impl FnOnce(&mut Assumed, &mut Pod)) {
        if let Some(mut pod) = self.index.pod(&key.namespace, &key.name).cloned() {
            let assumed = self.writes.pods.entry(key.clone()).or_default();
            assumed.uid.clone_from(&pod.uid);
            change(assumed, Arc::make_mut(&mut pod));
            self.index.apply(Object::Pod(pod));
        }
    }

    fn lay_assumptions_over(&mut self, key: &ObjectKey, pod: &mut Arc<Pod>) {
        let Some(mut assumed) = self.writes.pods.remove(key).filter(|assumed| assumed.uid == pod.uid) else { return };
        assumed.node.take_if(|_| pod.node_name.is_some());
        assumed.deleted.take_if(|_| pod.deleted.is_some());
        if assumed.node.is_some() || assumed.deleted.is_some() {
            let pod = Arc::make_mut(pod);
            pod.node_name = pod.node_name.take().or(assumed.node.clone());
            pod.deleted = pod.deleted.or(assumed.deleted);
            self.writes.pods.insert(key.clone(), assumed);
        }
    }
}
