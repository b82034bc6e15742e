//! Restoring nominations after a restart, from the annotation that each NodeClaim carries.

use std::collections::BTreeSet;

use crate::cache::{Changes, StateNodeId};
use crate::context::Context;
use crate::reconciler::Reconciler;

/// Gives a booting NodeClaim from before a restart its pods back, so that they are not planned for
/// twice.
#[derive(Debug, Default)]
pub(crate) struct NominationRestorer {
    /// The annotations of these NodeClaims have been read.
    known: BTreeSet<String>,
}

impl Reconciler for NominationRestorer {
    fn reconcile(&mut self, cx: &mut Context, changes: &Changes) {
        let mut restored = false;
        for name in &changes.claims {
            let id = StateNodeId::Claim(name.clone());
            match cx.cache.claim(name).cloned() {
                None => {
                    self.known.remove(name);
                }
                Some(_) if self.known.contains(name) => {}
                Some(claim) => {
                    self.known.insert(name.clone());
                    if !cx.cache.is_open_to_scheduler(&id) && !cx.cache.is_nominated(&id) {
                        cx.cache.restore_nominations(&claim);
                        restored = true;
                    }
                }
            }
        }
        if restored {
            cx.cache.fill_vacant_nominations();
        }
    }
}
