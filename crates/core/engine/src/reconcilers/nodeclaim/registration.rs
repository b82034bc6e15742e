//! Registration: gives a new Node its NodeClaim's labels, taints and finalizer, and tags its
//! instance.
//!
//! A NodeClaim whose Node does not appear within the registration timeout is deleted. The timeout
//! is 15 minutes from the launch, or 30 for Windows, and `join_timeout` has the settings that
//! change it.

use joiner_model::ConditionType::{Initialized, Launched, Registered};
use joiner_model::cloud::{CLAIM_TAG, CloudError, ErrorKind, instance_id, request};
use joiner_model::metrics::{Counter, NodesCreated};
use joiner_model::{
    ANNOTATION_PREFIX, LabelChanges, Labels, MetaPatch, Node, NodeClaim, ObjectKey, Patch,
    SignedDuration, Timestamp, keys,
};

use super::state::{LifecycleEvent, State};
use super::{Tracker, initialization, label, set_progress};
use crate::cache::{Landing, NodeEdit, StateNodeId, needs_landing};
use crate::context::Context;
use crate::decision_reason::DecisionReason;
use crate::join_timeout::JoinTimeout;
use crate::node_claims::{self, give_up, report_registration};
use crate::outbox::Priority;
use crate::time::{later, seconds};

/// A registered NodeClaim is garbage collected this long after its Node was removed in spite of the
/// finalizer.
const NODE_MISSING_LIMIT: SignedDuration = seconds(5 * 60);
/// Tagging is tried again only this much later if IAM or EC2 refuses it outright.
const TAGGING_REFUSED_RETRY: SignedDuration = seconds(3600);
const CLUSTER_TAG: &str = "eks:eks-cluster-name";
const CLUSTER_TAGGED: &str = "compatibility.karpenter.k8s.aws/cluster-name-tagged";

impl Tracker {
    /// Takes the next step for a NodeClaim that has an instance.
    pub(super) fn register(&mut self, cx: &mut Context, claim: &NodeClaim, node: Option<&Node>) {
        let has_registered = claim.status.conditions.is_true(Registered);
        self.state.apply(
            LifecycleEvent::HasInstance {
                node_is_missing: has_registered && node.is_none(),
            },
            cx.now,
        );
        if let State::NodeMissing { since } = self.state {
            return garbage_collect_without_node(cx, claim, since);
        }
        let Some(node) = node else {
            return enforce_registration_timeout(cx, claim);
        };
        if !cx.cache.is_stored(&ObjectKey::node(&node.name)) {
            return;
        }
        if !is_registered(node) {
            return sync_node(cx, claim, node);
        }
        if !has_registered {
            cx.cache.edit_claim_status(&claim.name, |status| {
                status.node_name = Some(node.name.clone())
            });
            set_progress(cx, claim, Launched, Some(true), ("", ""));
            set_progress(cx, claim, Registered, Some(true), ("", ""));
            report_registration(cx, claim, true);
            let created = NodesCreated {
                nodepool: label(claim, keys::NODE_POOL),
                zone: label(claim, keys::ZONE),
            };
            cx.outbox.measure(created.increment());
        }
        initialization::initialize(cx, claim, node);
        self.tag_instance(cx, claim, node);
    }

    /// Adds the tags that the instance lacks, among them `Name`, which is not known before the Node
    /// exists.
    fn tag_instance(&mut self, cx: &mut Context, claim: &NodeClaim, node: &Node) {
        if claim.annotations.contains_key(keys::TAGGED) || !self.calls.is_ready(cx, claim) {
            return;
        }
        let Some(id) = claim.status.provider_id.as_deref().and_then(instance_id) else {
            return;
        };
        let wanted = [
            ("Name", &node.name),
            (CLAIM_TAG, &claim.name),
            (CLUSTER_TAG, &cx.cluster_name),
        ];
        let of_class = cx
            .cache
            .class(&claim.template.node_class)
            .map(|class| &class.spec.tags);
        let present = [
            cx.cache.instance_of(claim).map(|instance| &instance.tags),
            of_class,
        ];
        let absent = wanted
            .into_iter()
            .filter(|(key, _)| !present.iter().flatten().any(|tags| tags.contains_key(*key)));
        let tags: Labels = absent
            .map(|(key, value)| (key.to_owned(), value.clone()))
            .collect();
        if tags.is_empty() {
            mark_tagged(cx, claim);
        } else {
            self.call(
                cx,
                claim,
                request::tag_instance(id.to_owned(), tags),
                Self::on_tagged,
            );
        }
    }

    fn on_tagged(&mut self, cx: &mut Context, claim: &NodeClaim, reply: Result<(), CloudError>) {
        let Err(error) = reply else {
            return mark_tagged(cx, claim);
        };
        self.calls.back_off(cx);
        if matches!(error.kind, ErrorKind::Denied | ErrorKind::Invalid) {
            self.calls.not_before = cx.after(TAGGING_REFUSED_RETRY);
            cx.outbox.warn(format!(
                "cannot name instances after their nodes: {}",
                error.code
            ));
        }
    }
}

fn mark_tagged(cx: &mut Context, claim: &NodeClaim) {
    let patch = MetaPatch::default()
        .annotate(keys::TAGGED, Some("true"))
        .annotate(CLUSTER_TAGGED, Some("true"));
    cx.cache.patch(
        ObjectKey::claim(&claim.name),
        Patch::Meta(patch),
        Priority::Normal,
    );
}

fn enforce_registration_timeout(cx: &mut Context, claim: &NodeClaim) {
    let timeout = JoinTimeout::of(&cx.cache, claim);
    if cx
        .timers
        .is_due(&ObjectKey::claim(&claim.name), timeout.end())
    {
        give_up(
            cx,
            claim,
            DecisionReason::RegistrationTimeout,
            &format!("its node did not register within {:#}", timeout.limit),
        );
    }
}

fn garbage_collect_without_node(cx: &mut Context, claim: &NodeClaim, missing_since: Timestamp) {
    let key = ObjectKey::claim(&claim.name);
    if cx
        .timers
        .is_due(&key, later(missing_since, NODE_MISSING_LIMIT))
        && cx
            .breaker
            .allows_deleting_nodeless(&cx.cache, &mut cx.outbox, &mut cx.timers, &key)
    {
        node_claims::terminate(cx, &claim.name, DecisionReason::GarbageCollected, None);
    }
}

pub(super) fn is_registered(node: &Node) -> bool {
    node.labels
        .get(keys::REGISTERED)
        .is_some_and(|value| value == "true")
}

pub(super) fn has_unregistered_taint(node: &Node) -> bool {
    node.taints
        .iter()
        .any(|taint| taint.key == keys::UNREGISTERED_TAINT)
}

/// Registers a Node in one write. That write removes the `unregistered` taint, and also sets the
/// taint that goes on keeping other pods away until the planned ones are bound.
fn sync_node(cx: &mut Context, claim: &NodeClaim, node: &Node) {
    let is_new = !claim.status.conditions.is_true(Initialized);
    if is_new && !has_unregistered_taint(node) {
        let message = format!(
            "Missing {} taint, so pods may have reached the node too early",
            keys::UNREGISTERED_TAINT
        );
        cx.outbox.warning_event(
            ObjectKey::claim(&claim.name),
            "UnregisteredTaintMissing",
            message,
        );
    }
    let set_all = |labels: &Labels| -> LabelChanges {
        labels
            .iter()
            .map(|(key, value)| (key.clone(), Some(value.clone())))
            .collect()
    };
    let mut meta = MetaPatch {
        labels: set_all(&claim.labels),
        annotations: set_all(&claim.annotations),
        finalizer: Some(true),
        ..MetaPatch::default()
    };
    // Joiner's own annotations describe the NodeClaim, so they are copied only if the NodePool's
    // template has them.
    let pool = claim.pool().and_then(|pool| cx.cache.pool(pool));
    let is_in_template =
        |key: &String| pool.is_some_and(|pool| pool.template.annotations.contains_key(key));
    meta.annotations
        .retain(|key, _| !key.starts_with(ANNOTATION_PREFIX) || is_in_template(key));

    let mut add_taints = Vec::new();
    if node
        .labels
        .get(keys::DO_NOT_SYNC_TAINTS)
        .is_none_or(|value| value != "true")
    {
        add_taints.extend_from_slice(&claim.template.taints);
        if is_new {
            add_taints.extend_from_slice(&claim.template.startup_taints);
        }
    }
    let id = StateNodeId::Claim(claim.name.clone());
    let awaits_binding = is_new && cx.cache.is_nominated(&id) && needs_landing(&cx.cache, &id);
    let edit = NodeEdit {
        meta: meta.label(keys::REGISTERED, Some("true")),
        add_taints,
        remove_taints: vec![keys::UNREGISTERED_TAINT],
        landing: awaits_binding.then_some(Landing::Tainted),
        owner: Some((claim.name.clone(), claim.uid.clone())),
        ..NodeEdit::default()
    };
    cx.cache.edit_node(&node.name, edit, Priority::Normal);
}
