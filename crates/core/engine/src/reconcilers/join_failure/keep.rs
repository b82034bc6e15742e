//! Keeps the instance of a failed join running for inspection. Its NodeClaim is deleted, but goes
//! on owning it until the time is up.

use joiner_model::annotations::KEPT_UNTIL;
use joiner_model::{NodeClaim, ObjectKey, Patch};

use crate::cache::Index;
use crate::context::Context;
use crate::join_timeout::kept_until;
use crate::outbox::Priority;

pub(super) fn kept(index: &Index) -> usize {
    index
        .claims()
        .filter(|claim| claim.deleted.is_some() && kept_until(claim).is_some())
        .count()
}

pub(super) fn keep_if_room(cx: &mut Context, claim: &NodeClaim, instance: &str) {
    let settings = &cx.cache.settings().join;
    if settings.keep > 0 && kept_until(claim).is_none() && kept(&cx.cache) < settings.keep as usize
    {
        let key = ObjectKey::claim(&claim.name);
        let until = format!("{:.0}", cx.after(settings.keep_for));
        let patch = KEPT_UNTIL.set(&until);
        cx.cache
            .patch(key.clone(), Patch::Meta(patch), Priority::Normal);
        cx.outbox.event(
            key,
            "KeptForInspection",
            format!(
                "{instance} runs until {until}, or until {} is removed",
                KEPT_UNTIL.key
            ),
        );
    }
}
