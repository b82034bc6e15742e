//! Stops launching an instance type whose nodes keep failing to join, so that its EC2NodeClass goes
//! on with other types. An image may lack a driver for one family, for example.

use std::collections::BTreeMap;

use joiner_diagnose_logs::UNKNOWN;
use joiner_model::{
    ConditionType, Kind, NodeClaim, NodeClass, ObjectKey, SignedDuration, UnavailableOffering, keys,
};

use super::LaunchShape;
use crate::context::Context;
use crate::time::seconds;

/// The causes that can depend on the instance type: none that is known, reservations that exceed
/// the machine, and a Windows boot that is too slow.
const CAUSES: [&str; 3] = [UNKNOWN, "K3", "W5"];
/// This is below the default for a back-off, so another type is tried before the class is paused.
const FAILURES_TO_MARK: u32 = 2;
/// A type is left out for this long, and each later failure doubles that.
const FIRST_PAUSE: SignedDuration = seconds(30 * 60);
const MAX_DOUBLINGS: u32 = 4;

/// The failed joins in a row, by EC2NodeClass and instance type.
#[derive(Debug, Default)]
pub(super) struct FailingTypes(BTreeMap<(String, String), Failures>);

/// Failures of one image and one generation of the class.
#[derive(Debug, Default)]
struct Failures {
    image: String,
    generation: i64,
    count: u32,
}

impl FailingTypes {
    pub fn joined(&mut self, claim: &NodeClaim) {
        let shape = LaunchShape::of(claim);
        self.0.remove(&(shape.node_class, shape.instance_type));
    }

    pub fn forget_class(&mut self, name: &str) {
        self.0.retain(|(class, _), _| class != name);
    }

    /// Counts a failure. Returns whether its type was left out already, in which case the failure
    /// says nothing about the rest of the class.
    pub fn failed(
        &mut self,
        cx: &mut Context,
        class: &NodeClass,
        claim: &NodeClaim,
        cause: &str,
    ) -> bool {
        let shape = LaunchShape::of(claim);
        let name = &shape.instance_type;
        if is_left_out(cx, class, name) {
            return true;
        }
        let is_suspect = CAUSES.contains(&cause)
            && claim.status.provider_id.is_some()
            && !has_joined_elsewhere(cx, &shape)
            && has_other_type(cx, class, claim, name);
        if !is_suspect {
            return false;
        }
        let failures = self
            .0
            .entry((class.name.clone(), name.clone()))
            .or_default();
        if (&failures.image, failures.generation) != (&shape.image, class.generation) {
            *failures = Failures {
                image: shape.image.clone(),
                generation: class.generation,
                count: 0,
            };
        }
        failures.count += 1;
        if let Some(doublings) = failures.count.checked_sub(FAILURES_TO_MARK) {
            let pause = FIRST_PAUSE.saturating_mul(1 << doublings.min(MAX_DOUBLINGS));
            let until = cx.after(pause);
            cx.cache
                .mark_unavailable(UnavailableOffering::unusable_type(&class.name, name), until);
            let message = format!(
                "Instances of {name} keep failing to join with cause {cause}, so other types are \
                 used for {pause:#}"
            );
            let key = ObjectKey::global(Kind::NodeClass, &class.name);
            cx.outbox
                .warning_event(key, "InstanceTypeUnusable", message);
        }
        false
    }
}

fn is_left_out(cx: &Context, class: &NodeClass, instance_type: &str) -> bool {
    let mut marks = cx.cache.unavailable_offerings().keys();
    marks.any(|mark| mark.as_unusable_type() == Some((&class.name, instance_type)))
}

/// Whether a node of the same class, image and type is in the cluster, which clears the type.
fn has_joined_elsewhere(cx: &Context, shape: &LaunchShape) -> bool {
    cx.cache.claims().any(|peer| {
        peer.template.node_class == shape.node_class
            && peer.labels.get(keys::INSTANCE_TYPE) == Some(&shape.instance_type)
            && peer.status.image_id.as_ref() == Some(&shape.image)
            && peer.status.conditions.is_true(ConditionType::Registered)
    })
}

/// A pool's last type is left to the class's back-off, which is shorter and outlasts a restart.
fn has_other_type(cx: &Context, class: &NodeClass, claim: &NodeClaim, failing: &str) -> bool {
    let pool = claim.pool().and_then(|pool| cx.cache.pool(pool));
    pool.zip(cx.cache.types_of_claim(claim))
        .is_some_and(|(pool, types)| {
            types.list.iter().any(|other| {
                other.name != failing
                    && other.is_allowed_by(pool)
                    && !is_left_out(cx, class, &other.name)
            })
        })
}
