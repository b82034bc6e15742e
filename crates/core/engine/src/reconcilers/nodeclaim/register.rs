//! From a launched instance to a node that takes pods.

use joiner_model::cloud::{CLAIM_TAG, CloudCall, CloudReply, ErrorKind, instance_id};
use joiner_model::{
    ANNOTATION_PREFIX, LabelChanges, Labels, MetaPatch, Node, NodeClaim, ObjectKey, Patch, SignedDuration, keys,
};

use super::Tracker;
use crate::cache::{Cordon, NodeEdit, StateNodeId, is_initialized, is_ready, needs_cordon};
use crate::context::Context;
use crate::join_timeout::Wait;
use crate::names::{CONSISTENT_STATE_FOUND, INITIALIZED, LAUNCHED, READY, REGISTERED};
use crate::node_claims::{self, give_up, report_registration};
use crate::outbox::Priority;
use crate::time::{later, seconds};

/// How long a registered claim outlives a node that was removed past its finalizer.
const NODE_MISSING_LIMIT: SignedDuration = seconds(5 * 60);
const CLUSTER_TAG: &str = "eks:eks-cluster-name";
const CLUSTER_TAGGED: &str = "compatibility.karpenter.k8s.aws/cluster-name-tagged";

impl Tracker {
    pub(super) fn register(&mut self, cx: &mut Context, claim: &NodeClaim, node: Option<&Node>) -> Option<CloudCall> {
        let Some(node) = node else {
            self.await_node(cx, claim);
            return None;
        };
        self.node_missing_since = None;
        if !cx.cache.is_stored(&ObjectKey::node(&node.name)) {
            return None;
        }
        if !is_registered(node) {
            admit(cx, claim, node);
            return None;
        }
        if !claim.status.conditions.is_true(REGISTERED) {
            cx.cache.edit_claim_status(&claim.name, |status| status.node_name = Some(node.name.clone()));
            set_progress(cx, claim, LAUNCHED, Some(true), ("", ""));
            set_progress(cx, claim, REGISTERED, Some(true), ("", ""));
            report_registration(cx, claim, true);
            cx.outbox.count("karpenter_nodes_created_total", &node_labels(claim));
        }
        initialize(cx, claim, node);
        self.tag(cx, claim, node)
    }

    fn await_node(&mut self, cx: &mut Context, claim: &NodeClaim) {
        let key = ObjectKey::claim(&claim.name);
        if claim.status.conditions.is_true(REGISTERED) {
            if cx.timers.is_due(&key, later(*self.node_missing_since.get_or_insert(cx.now), NODE_MISSING_LIMIT))
                && cx.breaker.allows_deleting_nodeless(&cx.cache, &mut cx.outbox, &mut cx.timers, &key)
            {
                node_claims::terminate(cx, &claim.name, "garbage_collected", None);
            }
        } else {
            let wait = Wait::of(&cx.cache, claim);
            if cx.timers.is_due(&key, wait.end()) {
                give_up(
                    cx,
                    claim,
                    "registration_timeout",
                    &format!("its node did not register within {:#}", wait.limit),
                );
            }
        }
    }

    fn tag(&mut self, cx: &mut Context, claim: &NodeClaim, node: &Node) -> Option<CloudCall> {
        if claim.annotations.contains_key(keys::TAGGED) || !self.may_call(cx, claim) {
            return None;
        }
        let id = instance_id(claim.status.provider_id.as_ref()?)?.to_owned();
        let wanted = [("Name", &node.name), (CLAIM_TAG, &claim.name), (CLUSTER_TAG, &cx.cluster_name)];
        let of_class = cx.cache.class(&claim.template.node_class).map(|class| &class.spec.tags);
        let present = [cx.cache.instance_of(claim).map(|instance| &instance.tags), of_class];
        let absent =
            wanted.into_iter().filter(|(key, _)| !present.iter().flatten().any(|tags| tags.contains_key(*key)));
        let tags: Labels = absent.map(|(key, value)| (key.to_owned(), value.clone())).collect();
        if tags.is_empty() {
            self.on_tagged(cx, claim, &CloudReply::Done);
            return None;
        }
        Some(CloudCall::TagInstance { id, tags })
    }

    pub(super) fn on_tagged(&mut self, cx: &mut Context, claim: &NodeClaim, reply: &CloudReply) {
        let CloudReply::Failed(error) = reply else {
            let patch =
                MetaPatch::default().annotate(keys::TAGGED, Some("true")).annotate(CLUSTER_TAGGED, Some("true"));
            return cx.cache.patch(ObjectKey::claim(&claim.name), Patch::Meta(patch), Priority::Normal);
        };
        self.failed(cx);
        if matches!(error.kind, ErrorKind::Denied | ErrorKind::Invalid) {
            self.next_call = cx.after(seconds(3600));
            cx.outbox.warn(format!("cannot name instances after their nodes: {}", error.code));
        }
    }
}

pub(super) fn is_registered(node: &Node) -> bool {
    node.labels.get(keys::REGISTERED).is_some_and(|value| value == "true")
}

pub(super) fn is_unavailable(node: &Node) -> bool {
    node.taints.iter().any(|taint| taint.key == keys::UNREGISTERED_TAINT)
}

pub(super) fn node_labels(claim: &NodeClaim) -> [(&'static str, &str); 2] {
    [("nodepool", claim.pool().unwrap_or_default()), ("zone", claim.labels.get(keys::ZONE).map_or("", String::as_str))]
}

/// One write takes off the taint that keeps pods away, and sets the cordon that goes on doing so.
fn admit(cx: &mut Context, claim: &NodeClaim, node: &Node) {
    let new = !claim.status.conditions.is_true(INITIALIZED);
    if new && !is_unavailable(node) {
        let message =
            format!("Missing {} taint, so pods may have reached the node too early", keys::UNREGISTERED_TAINT);
        cx.outbox.warning_event(ObjectKey::claim(&claim.name), "UnregisteredTaintMissing", message);
    }
    let set = |labels: &Labels| {
        labels.iter().map(|(key, value)| (key.clone(), Some(value.clone()))).collect::<LabelChanges>()
    };
    let mut meta =
        MetaPatch { labels: set(&claim.labels), annotations: set(&claim.annotations), ..MetaPatch::default() };
    let of_template = |key: &String| {
        claim
            .pool()
            .and_then(|pool| cx.cache.pool(pool))
            .is_some_and(|pool| pool.template.annotations.contains_key(key))
    };
    meta.annotations.retain(|key, _| !key.starts_with(ANNOTATION_PREFIX) || of_template(key));
    meta.finalizer = Some(true);
    let syncs_taints = node.labels.get(keys::DO_NOT_SYNC_TAINTS).is_none_or(|value| value != "true");
    let taints = claim.template.taints.iter().chain(claim.template.startup_taints.iter().filter(|_| new));
    let machine = StateNodeId::Claim(claim.name.clone());
    let lands = new && cx.cache.is_nominated(&machine) && needs_cordon(&cx.cache, &machine);
    let edit = NodeEdit {
        meta: meta.label(keys::REGISTERED, Some("true")),
        add_taints: taints.filter(|_| syncs_taints).cloned().collect(),
        remove_taints: vec![keys::UNREGISTERED_TAINT],
        cordon: lands.then_some(Cordon::StartLanding),
        owner: Some((claim.name.clone(), claim.uid.clone())),
        load_balanced: None,
    };
    cx.cache.edit_node(&node.name, edit, Priority::Normal);
}

fn initialize(cx: &mut Context, claim: &NodeClaim, node: &Node) {
    let done = claim.status.conditions.is_true(INITIALIZED);
    if is_initialized(node) {
        if !done {
            set_progress(cx, claim, INITIALIZED, Some(true), ("", ""));
            check_size(cx, claim, node);
        }
        return;
    }
    match obstacle(claim, node) {
        Some(_) if done => {}
        Some((reason, message)) => set_progress(cx, claim, INITIALIZED, None, (reason, &message)),
        None => {
            let meta = MetaPatch::default().label(keys::INITIALIZED, Some("true"));
            cx.cache.edit_node(&node.name, NodeEdit { meta, ..NodeEdit::default() }, Priority::Normal);
        }
    }
}

/// Why a node is not initialized, as a condition's reason and message.
fn obstacle(claim: &NodeClaim, node: &Node) -> Option<(&'static str, String)> {
    if !is_ready(node) {
        return Some(("NodeNotReady", "Node status is NotReady".to_owned()));
    }
    let startup = &claim.template.startup_taints;
    if let Some(taint) = node.taints.iter().find(|taint| startup.iter().any(|own| own.is_same_as(taint))) {
        return Some(("StartupTaintsExist", format!("Startup taint {taint} still exists")));
    }
    if let Some(taint) = node.taints.iter().find(|taint| taint.is_transient()) {
        return Some(("KnownEphemeralTaintsExist", format!("Taint {taint} still exists")));
    }
    let (missing, _) = claim.requests.iter().find(|(name, _)| node.allocatable.get(name) == 0)?;
    Some(("ResourceNotRegistered", format!("Resource {missing} was requested but not registered")))
}

fn check_size(cx: &mut Context, claim: &NodeClaim, node: &Node) {
    let short =
        claim.requests.iter().find(|(name, _)| node.capacity.get(name) < claim.status.capacity.get(name) / 10 * 9);
    match short {
        Some((name, _)) => {
            let [found, expected] =
                [&node.capacity, &claim.status.capacity].map(|r| joiner_model::quantity::format(name, r.get(name)));
            let message = format!("expected {expected} of resource {name}, but found {found}");
            cx.cache.set_claim_condition(
                &claim.name,
                CONSISTENT_STATE_FOUND,
                Some(false),
                ("ConsistencyCheckFailed", &message),
            );
            cx.outbox.warning_event(ObjectKey::claim(&claim.name), "FailedConsistencyCheck", message);
        }
        None => cx.cache.set_claim_condition(&claim.name, CONSISTENT_STATE_FOUND, Some(true), ("", "")),
    }
}

/// Sets one of the three conditions that `Ready` sums up, and `Ready`.
pub(super) fn set_progress(cx: &mut Context, claim: &NodeClaim, kind: &str, status: Option<bool>, why: (&str, &str)) {
    cx.cache.set_claim_condition(&claim.name, kind, status, why);
    let Some(conditions) = cx.cache.claim(&claim.name).map(|claim| &claim.status.conditions) else { return };
    let open = [LAUNCHED, REGISTERED, INITIALIZED].into_iter().filter(|kind| !conditions.is_true(kind));
    match open.map(|kind| format!("{kind}=Unknown")).collect::<Vec<_>>().join(", ").as_str() {
        "" => cx.cache.set_claim_condition(&claim.name, READY, Some(true), ("", "")),
        open => cx.cache.set_claim_condition(&claim.name, READY, None, ("ReconcilingDependents", open)),
    }
}
