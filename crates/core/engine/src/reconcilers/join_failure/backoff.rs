//! Pauses launches from an EC2NodeClass whose nodes keep failing to join for one cause.
//!
//! The pause starts after `backoff_after` failures in a row. Each further round doubles it, up to
//! eight times its first length. A node that joins, or an edit of the class, ends it.

use std::collections::BTreeMap;

use joiner_model::annotations::BACKOFF;
use joiner_model::join::Backoff;
use joiner_model::{ConditionType, Kind, NodeClaim, NodeClass, ObjectKey, Patch, keys};

use super::failing_types::FailingTypes;
use crate::context::Context;
use crate::decision_reason::DecisionReason;
use crate::interface::Decision;
use crate::outbox::Priority;

const MAX_DOUBLINGS: u32 = 3;
/// These causes are a lack of capacity, quota or IP addresses, which makes the offering unavailable
/// instead.
const SHORTAGES: [&str; 3] = ["L1", "L2", "L3"];

/// The current run of failed joins of each EC2NodeClass, and of each of its instance types.
#[derive(Debug, Default)]
pub(super) struct Streaks {
    by_class: BTreeMap<String, Streak>,
    by_type: FailingTypes,
}

/// Failed joins in a row that had one cause, and were of one generation of the class.
#[derive(Debug)]
struct Streak {
    cause: String,
    generation: i64,
    failures: u32,
}

fn key_of(class: &NodeClass) -> ObjectKey {
    ObjectKey::global(Kind::NodeClass, &class.name)
}

fn store(cx: &mut Context, class: &NodeClass, backoff: Option<Backoff>) {
    let patch = backoff.map_or_else(
        || BACKOFF.remove(),
        |backoff| BACKOFF.set(backoff.payload()),
    );
    cx.cache
        .patch(key_of(class), Patch::Meta(patch), Priority::Normal);
}

impl Streaks {
    pub fn joined(&mut self, cx: &mut Context, claim: &NodeClaim) {
        self.by_type.joined(claim);
        self.by_class.remove(&claim.template.node_class);
        if let Some(class) = cx.cache.class(&claim.template.node_class).cloned() {
            store(cx, &class, None);
        }
    }

    pub fn failed(&mut self, cx: &mut Context, claim: &NodeClaim, cause: &str) {
        let settings = cx.cache.settings().join.clone();
        let Some(class) = cx.cache.class(&claim.template.node_class).cloned() else {
            return;
        };
        let last = class.backoff();
        let is_known = last
            .as_ref()
            .is_some_and(|last| last.until.is_some() || claim.created < last.since);
        if settings.backoff_after == 0
            || SHORTAGES.contains(&cause)
            || is_known
            || self.by_type.failed(cx, &class, claim, cause)
            || !is_evidence_against(cx, &class, claim)
        {
            return;
        }
        let before = self
            .by_class
            .remove(&class.name)
            .filter(|streak| streak.cause == cause && streak.generation == class.generation);
        let failures = before.map_or(0, |streak| streak.failures) + 1;
        let rounds = last
            .filter(|last| last.cause == cause)
            .map_or(0, |last| last.rounds);
        if rounds == 0 && failures < settings.backoff_after {
            self.by_class.insert(
                class.name.clone(),
                Streak {
                    cause: cause.to_owned(),
                    generation: class.generation,
                    failures,
                },
            );
            return;
        }
        let length = settings
            .backoff
            .saturating_mul(1 << rounds.min(MAX_DOUBLINGS));
        let rounds = rounds.saturating_add(1);
        let until = Some(cx.after(length));
        store(
            cx,
            &class,
            Some(Backoff {
                cause: cause.to_owned(),
                generation: class.generation,
                rounds,
                since: cx.now,
                until,
            }),
        );
        let message = format!(
            "Machines keep failing to join with cause {cause}, so none is launched for {length:#}"
        );
        cx.outbox
            .warning_event(key_of(&class), "BackedOff", message);
        let message = format!(
            "back off EC2NodeClass {} for {length:#}: its machines keep failing with {cause}",
            class.name
        );
        cx.outbox.decide(Decision {
            reason: DecisionReason::BackedOff,
            message,
            ..Decision::default()
        });
    }

    /// Ends a back-off whose time is up, or whose class has been edited.
    pub fn review(&mut self, cx: &mut Context, name: &str) {
        let Some(class) = cx.cache.class(name).cloned() else {
            self.by_class.remove(name);
            self.by_type.forget_class(name);
            return;
        };
        let is_enabled = cx.cache.settings().join.backoff_after > 0;
        let backoff = if is_enabled { class.backoff() } else { None };
        match backoff {
            None => store(cx, &class, None),
            Some(backoff)
                if backoff
                    .until
                    .is_some_and(|until| cx.timers.is_due(&key_of(&class), until)) =>
            {
                store(
                    cx,
                    &class,
                    Some(Backoff {
                        until: None,
                        ..backoff
                    }),
                );
            }
            Some(_) => {}
        }
    }
}

/// Whether a NodeClaim's failure says anything about its class. It does not if the class has
/// changed since, or if another of its nodes has joined meanwhile.
fn is_evidence_against(cx: &Context, class: &NodeClass, claim: &NodeClaim) -> bool {
    let hashes = claim
        .annotations
        .get(keys::CLASS_HASH)
        .zip(class.annotations.get(keys::CLASS_HASH));
    let mut peers = cx
        .cache
        .claims()
        .filter(|peer| peer.template.node_class == class.name);
    hashes.is_none_or(|(then, now)| then == now)
        && !peers.any(|peer| {
            peer.status
                .conditions
                .true_since(ConditionType::Initialized)
                .is_some_and(|joined| joined >= claim.created)
        })
}
