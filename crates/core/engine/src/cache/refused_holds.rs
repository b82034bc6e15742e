//! A cordon or a landing taint travels in one write with a node's registration or its drain. If an
//! admission policy refuses that write, it is sent again without them, since Joiner can do without
//! either.

use joiner_model::{ApiError, ObjectKey, SignedDuration};

use super::Cache;
use super::edits::{Cordon, Edit, Landing};
use crate::outbox::Outbox;
use crate::time::{later, seconds};

/// A node whose cordon was refused is not cordoned again for this long.
const CORDON_RETRY: SignedDuration = seconds(10 * 60);

impl Cache {
    /// Takes the cordon or the landing out of a refused edit, and returns whether it had one.
    pub(super) fn drop_refused_hold(
        &mut self,
        outbox: &mut Outbox,
        key: &ObjectKey,
        error: &ApiError,
    ) -> bool {
        let queue = self.write_queues.get_mut(key);
        let (Some(Edit::Node(edit)), ApiError::Forbidden(_) | ApiError::Invalid(_)) =
            (queue.and_then(|queue| queue.first_edit()), error)
        else {
            return false;
        };
        let (reason, consequence) = match (edit.cordon, edit.landing) {
            (Some(Cordon::Set), _) => {
                edit.cordon = None;
                self.refused_cordons.retain(|_, until| *until > self.now);
                (self.refused_cordons).insert(key.name.clone(), later(self.now, CORDON_RETRY));
                (
                    "CordonRefused",
                    "Cannot cordon the node, and goes on without",
                )
            }
            (_, Some(Landing::Tainted | Landing::Cordoned)) => {
                edit.landing = Some(Landing::Over);
                (
                    "LandingRefused",
                    "Cannot hold the node for its planned pods, so kube-scheduler fills it",
                )
            }
            _ => return false,
        };
        outbox.warning_event(key.clone(), reason, format!("{consequence}: {error}"));
        true
    }
}
