//! The engine's memory of its own writes.
//!
//! Each object has a queue of edits, sent one at a time and retried until they are stored. The
//! index shows the object as last stored, with the queue laid over it. The answer to a write is
//! newer than the watch, whose older versions are dropped.

use std::collections::VecDeque;
use std::sync::Arc;

use joiner_model::{ApiCall, ApiError, ApiResult, Kind, NodeClaim, Object, ObjectKey, Timestamp};

use super::edits::{Edit, revision_of, uid_of, version_of};
use super::{Cache, is_tainted};
use crate::caller::Caller;
use crate::dry_run::SideEffect;
use crate::interface::CallId;
use crate::outbox::{Outbox, Priority};
use crate::time::{backoff, later};
use crate::timers::Timers;

/// An edit that the API server calls invalid or forbidden is dropped after this many attempts.
const MAX_REFUSALS: u32 = 5;

/// What came of creating one of a NodePool's NodeClaims.
#[derive(Debug)]
pub(crate) struct ClaimCreation {
    pub pool: String,
    /// This is set if the API server has turned it down again and again.
    pub error: Option<ApiError>,
}

/// The edits of one object that are not stored yet.
#[derive(Debug)]
pub(super) struct WriteQueue {
    /// This is the object as the API server last showed it or, before that, as it is to be created.
    stored: Object,
    edits: VecDeque<(Edit, Priority)>,
    /// This is the call for the first edit, with the revision of the object that the call was made
    /// from.
    in_flight: Option<(CallId, Option<u64>)>,
    failures: u32,
    retry_at: Timestamp,
    /// The first edit met a conflict, and can be sent again as soon as the watch has caught up.
    awaits_watch: bool,
}

impl WriteQueue {
    pub fn stored(&self) -> &Object {
        &self.stored
    }

    fn with_edits_applied(&self) -> Object {
        let mut object = self.stored.clone();
        for (edit, _) in &self.edits {
            edit.apply(&mut object);
        }
        object
    }

    pub fn first_edit(&mut self) -> Option<&mut Edit> {
        self.edits.front_mut().map(|(edit, _)| edit)
    }

    pub fn starts_with_create(&self) -> bool {
        matches!(self.edits.front(), Some((Edit::Create(_), _)))
    }

    /// Returns whether the object is to be created and has not been seen to exist.
    fn is_creating(&self) -> bool {
        self.starts_with_create() && uid_of(&self.stored).is_empty()
    }

    /// Moves the edits onto a newer version of the object.
    pub fn rebase(&mut self, object: Object, now: Timestamp) {
        // A call that seemed to fail has created the object after all.
        let created = self.is_creating() && self.in_flight.is_none();
        if created {
            self.edits.pop_front();
        }
        if created || std::mem::take(&mut self.awaits_watch) {
            self.retry_at = now;
        }
        self.stored = object;
    }
}

impl Cache {
    /// Returns whether every edit of this object has reached the API server. The object is among
    /// the changes when that becomes true.
    pub fn is_stored(&self, key: &ObjectKey) -> bool {
        !self.write_queues.contains_key(key)
    }

    /// Returns the NodeClaim without the edits that are still on their way.
    pub fn stored_claim<'a>(&'a self, claim: &'a NodeClaim) -> &'a NodeClaim {
        match self.write_queues.get(&ObjectKey::claim(&claim.name)) {
            Some(WriteQueue {
                stored: Object::NodeClaim(stored),
                ..
            }) => stored,
            _ => claim,
        }
    }

    /// Lists the NodePools in which the removal of a disruption taint is not stored yet.
    pub fn pools_losing_a_taint(&self) -> impl Iterator<Item = &str> {
        self.write_queues.values().filter_map(|queue| {
            let Object::Node(stored) = &queue.stored else {
                return None;
            };
            let node = self.node(&stored.name)?;
            let claim = self.claim_of(node)?;
            claim
                .pool()
                .filter(|_| is_tainted(stored) && !is_tainted(node))
        })
    }

    pub fn take_claim_creations(&mut self) -> Vec<ClaimCreation> {
        std::mem::take(&mut self.claim_creations)
    }

    pub fn create_claim(
        &mut self,
        outbox: &mut Outbox,
        timers: &mut Timers,
        claim: Arc<NodeClaim>,
        priority: Priority,
    ) {
        let key = ObjectKey::claim(&claim.name);
        let stored = Object::NodeClaim(claim.clone());
        self.index.apply(stored.clone());
        self.write_queue(&key, stored)
            .edits
            .push_back((Edit::Create(claim), priority));
        self.send_next_write(outbox, timers, &key);
    }

    pub(super) fn enqueue(&mut self, key: ObjectKey, edit: Edit, priority: Priority) {
        if !self.mode.allows(SideEffect::Write) {
            return;
        }
        let Some(before) = self.index.get(&key) else {
            return;
        };
        let mut after = before.clone();
        edit.apply(&mut after);
        if after == before {
            return;
        }
        let queue = self.write_queue(&key, before);
        // A status is written whole, so a new one replaces one that has not been sent.
        let last_is_unsent = queue.edits.len() > usize::from(queue.in_flight.is_some());
        if edit.is_status()
            && last_is_unsent
            && queue.edits.back().is_some_and(|(last, _)| last.is_status())
        {
            queue.edits.pop_back();
        }
        queue.edits.push_back((edit, priority));
        self.index.apply(after);
        self.edited.push(key);
    }

    fn write_queue(&mut self, key: &ObjectKey, stored: Object) -> &mut WriteQueue {
        self.write_queues.entry(key.clone()).or_insert(WriteQueue {
            stored,
            edits: VecDeque::new(),
            in_flight: None,
            failures: 0,
            retry_at: self.now,
            awaits_watch: false,
        })
    }

    /// Sends what this step has queued. Waiting until the step's end lets several edits of a status
    /// become one call.
    pub fn flush_writes(&mut self, outbox: &mut Outbox, timers: &mut Timers) {
        for key in std::mem::take(&mut self.edited) {
            self.send_next_write(outbox, timers, &key);
        }
    }

    /// Sends an object's first edit, unless a call is in flight or the queue is backing off.
    pub fn send_next_write(&mut self, outbox: &mut Outbox, timers: &mut Timers, key: &ObjectKey) {
        let Some(queue) = self
            .write_queues
            .get_mut(key)
            .filter(|queue| queue.in_flight.is_none())
        else {
            return;
        };
        let Some((edit, _)) = queue.edits.front() else {
            self.write_queues.remove(key);
            return self.index.requeue(key);
        };
        if queue.retry_at > self.now {
            return timers.requeue_at(key.clone(), queue.retry_at);
        }
        // An urgent edit makes those ahead of it urgent too.
        let urgent = queue
            .edits
            .iter()
            .any(|(_, priority)| *priority == Priority::Urgent);
        let priority = if urgent {
            Priority::Urgent
        } else {
            Priority::Normal
        };
        let id = outbox.call_api_as(Caller::Cache, edit.call(key, &queue.stored), priority);
        queue.in_flight = Some((id, revision_of(&queue.stored)));
    }

    pub fn on_write_result(
        &mut self,
        outbox: &mut Outbox,
        timers: &mut Timers,
        id: CallId,
        call: &ApiCall,
        result: ApiResult,
    ) {
        let key = match call {
            ApiCall::CreateClaim(claim) => ObjectKey::claim(&claim.name),
            ApiCall::Patch { key, .. } | ApiCall::Delete { key, .. } => key.clone(),
            _ => return,
        };
        let Some(queue) = self.write_queues.get_mut(&key) else {
            return;
        };
        let Some((_, sent_from)) = queue.in_flight.take_if(|(sent, _)| *sent == id) else {
            return;
        };
        let creating = matches!(call, ApiCall::CreateClaim(_));
        if let ApiCall::CreateClaim(claim) = call
            && let Some(pool) = claim.pool()
        {
            let error = result.as_ref().err().cloned();
            let is_final = match &error {
                None => true,
                Some(ApiError::Conflict | ApiError::TooManyRequests(_)) => false,
                Some(_) => queue.is_creating() && queue.failures + 1 >= MAX_REFUSALS,
            };
            if is_final {
                let pool = pool.to_owned();
                self.claim_creations.push(ClaimCreation { pool, error });
            }
        }
        let versioned = version_of(&queue.stored).is_some();
        match result.map(|objects| objects.into_iter().next()) {
            Ok(None) | Err(ApiError::NotFound) if versioned && !creating => {
                return self.on_found_gone(timers, &key);
            }
            // The object is gone, and its watch is about to say so.
            Err(ApiError::NotFound) if !versioned => {
                queue.stored = queue.with_edits_applied();
                queue.edits.clear();
            }
            Ok(answer) => {
                let done = queue.edits.pop_front();
                if versioned && let Some(object) = answer {
                    if revision_of(&object) >= revision_of(&queue.stored) {
                        queue.stored = object;
                    }
                } else if let Some((edit, _)) = done {
                    edit.apply(&mut queue.stored);
                }
                queue.failures = 0;
                self.keep_through_relist(&key);
            }
            // An earlier attempt, whose answer was lost, has created the object.
            Err(_) if creating && !queue.is_creating() => {
                queue.edits.pop_front();
            }
            // The watch has already brought the newer version, so the edit is sent again at once.
            Err(ApiError::Conflict) if revision_of(&queue.stored) > sent_from => {}
            Err(error) => {
                if !self.drop_refused_hold(outbox, &key, &error) {
                    self.on_write_failure(outbox, timers, &key, &error);
                }
            }
        }
        self.show_and_send(outbox, timers, &key);
    }

    fn on_write_failure(
        &mut self,
        outbox: &mut Outbox,
        timers: &mut Timers,
        key: &ObjectKey,
        error: &ApiError,
    ) {
        let Some(queue) = self.write_queues.get_mut(key) else {
            return;
        };
        queue.failures += 1;
        queue.retry_at = later(self.now, backoff(queue.failures));
        queue.awaits_watch = *error == ApiError::Conflict;
        let refused = matches!(
            error,
            ApiError::Invalid(_) | ApiError::Forbidden(_) | ApiError::NotFound
        );
        if refused && queue.failures >= MAX_REFUSALS {
            if queue.is_creating() {
                self.on_deleted(timers, key);
            } else {
                queue.edits.pop_front();
                queue.failures = 0;
            }
        }
        if refused && key.kind == Kind::Node {
            let message = format!("Cannot update the node: {error}");
            outbox.warning_event(key.clone(), "UpdateRefused", message);
        }
        if *error != ApiError::Conflict {
            outbox.warn(format!("cannot write {key}: {error}"));
        }
    }

    /// Removes an object that a write found gone. Its tombstone keeps a late watch event from
    /// bringing it back.
    fn on_found_gone(&mut self, timers: &mut Timers, key: &ObjectKey) {
        let uid = self.uid(key);
        self.on_deleted(timers, key);
        if let Some(uid) = uid {
            self.tombstones.insert(key.clone(), uid);
        }
    }

    /// Shows an object in the index with its remaining edits applied, and sends the next of them.
    pub(super) fn show_and_send(
        &mut self,
        outbox: &mut Outbox,
        timers: &mut Timers,
        key: &ObjectKey,
    ) {
        if let Some(queue) = self.write_queues.get(key) {
            self.index.apply(queue.with_edits_applied());
            self.send_next_write(outbox, timers, key);
        }
    }
}
