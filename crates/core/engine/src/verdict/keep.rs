//! Keeping a failed machine for inspection. Its claim is deleted, and goes on owning it until the time is up.

use joiner_model::join::KEPT_UNTIL;
use joiner_model::{MetaPatch, NodeClaim, ObjectKey, Patch, Timestamp};

use crate::Index;
use crate::context::{Context, Priority};
use crate::names::{FORMAT, INSTANCE_TERMINATING};

pub(super) fn kept_until(claim: &NodeClaim) -> Option<Timestamp> {
    let until = claim.annotations.get(KEPT_UNTIL)?.strip_prefix(FORMAT)?.trim().parse().ok();
    until.filter(|_| !claim.status.conditions.is_true(INSTANCE_TERMINATING))
}

pub(super) fn kept(index: &Index) -> usize {
    index.claims().filter(|claim| claim.deleted.is_some() && kept_until(claim).is_some()).count()
}

pub(super) fn keep_if_room(cx: &mut Context, claim: &NodeClaim, instance: &str) {
    let settings = &cx.index.settings().join;
    if settings.keep > 0 && kept_until(claim).is_none() && kept(&cx.index) < settings.keep as usize {
        let key = ObjectKey::claim(&claim.name);
        let until = format!("{:.0}", cx.after(settings.keep_for));
        let patch = MetaPatch::default().annotate(KEPT_UNTIL, Some(&format!("{FORMAT} {until}")));
        cx.patch(key.clone(), Patch::Meta(patch), Priority::Normal);
        cx.event(key, "KeptForInspection", format!("{instance} runs until {until}, or until {KEPT_UNTIL} is removed"));
    }
}
