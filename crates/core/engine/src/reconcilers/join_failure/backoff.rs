//! Leaving alone a node class whose machines keep failing for one cause.

use std::collections::BTreeMap;

use joiner_model::join::{BACKOFF, Backoff};
use joiner_model::{Kind, MetaPatch, NodeClaim, NodeClass, ObjectKey, Patch, keys};

use crate::context::Context;
use crate::interface::Decision;
use crate::join_timeout::time_of;
use crate::names::INITIALIZED;
use crate::outbox::Priority;

const MOST_DOUBLINGS: u32 = 3;
/// Want of capacity, quota or addresses bars the offering instead.
const SHORTAGES: [&str; 3] = ["L1", "L2", "L3"];

/// By class: the cause of its last failures, how many there were in a row, and the generation that they were of.
#[derive(Debug, Default)]
pub(super) struct Streaks(BTreeMap<String, (String, u32, i64)>);

fn key_of(class: &NodeClass) -> ObjectKey {
    ObjectKey::global(Kind::NodeClass, &class.name)
}

fn store(cx: &mut Context, class: &NodeClass, backoff: Option<Backoff>) {
    let patch = MetaPatch::default().annotate(BACKOFF, backoff.as_ref().map(Backoff::annotation).as_deref());
    cx.cache.patch(key_of(class), Patch::Meta(patch), Priority::Normal);
}

impl Streaks {
    pub fn joined(&mut self, cx: &mut Context, claim: &NodeClaim) {
        self.0.remove(&claim.template.node_class);
        if let Some(class) = cx.cache.class(&claim.template.node_class).cloned() {
            store(cx, &class, None);
        }
    }

    pub fn failed(&mut self, cx: &mut Context, claim: &NodeClaim, cause: &str) {
        let settings = cx.cache.settings().join.clone();
        let Some(class) = cx.cache.class(&claim.template.node_class).cloned() else { return };
        let last = class.backoff();
        let is_known = last.as_ref().is_some_and(|last| last.until.is_some() || claim.created < last.since);
        if settings.backoff_after == 0 || SHORTAGES.contains(&cause) || is_known || !speaks_for(cx, &class, claim) {
            return;
        }
        let before = self.0.remove(&class.name).filter(|(same, _, of)| same == cause && *of == class.generation);
        let failures = before.map_or(0, |(_, count, _)| count) + 1;
        let rounds = last.filter(|last| last.cause == cause).map_or(0, |last| last.rounds);
        if rounds == 0 && failures < settings.backoff_after {
            self.0.insert(class.name.clone(), (cause.to_owned(), failures, class.generation));
            return;
        }
        let length = settings.backoff.saturating_mul(1 << rounds.min(MOST_DOUBLINGS));
        let rounds = rounds.saturating_add(1);
        let until = Some(cx.after(length));
        store(
            cx,
            &class,
            Some(Backoff { cause: cause.to_owned(), generation: class.generation, rounds, since: cx.now, until }),
        );
        let message = format!("Machines keep failing to join with cause {cause}, so none is launched for {length:#}");
        cx.outbox.warning_event(key_of(&class), "BackedOff", message);
        let message =
            format!("back off EC2NodeClass {} for {length:#}: its machines keep failing with {cause}", class.name);
        cx.outbox.decide(Decision { reason: "backed_off", message, ..Decision::default() });
    }

    /// Ends a back-off whose time is up, or whose class has been edited.
    pub fn review(&mut self, cx: &mut Context, name: &str) {
        let Some(class) = cx.cache.class(name).cloned() else { return drop(self.0.remove(name)) };
        match class.backoff().filter(|_| cx.cache.settings().join.backoff_after > 0) {
            None => store(cx, &class, None),
            Some(backoff) if backoff.until.is_some_and(|until| cx.timers.is_due(&key_of(&class), until)) => {
                store(cx, &class, Some(Backoff { until: None, ..backoff }));
            }
            Some(_) => {}
        }
    }
}

/// A failure says nothing of a class that has changed since, or that has had a machine join meanwhile.
fn speaks_for(cx: &Context, class: &NodeClass, claim: &NodeClaim) -> bool {
    let hashes = claim.annotations.get(keys::CLASS_HASH).zip(class.annotations.get(keys::CLASS_HASH));
    let mut peers = cx.cache.claims().filter(|peer| peer.template.node_class == class.name);
    hashes.is_none_or(|(then, now)| then == now)
        && !peers.any(|peer| time_of(peer, INITIALIZED).is_some_and(|joined| joined >= claim.created))
}
