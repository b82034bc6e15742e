//! Chores on a timer: the catalogue, and collecting what has lost its owner.

use std::collections::{BTreeMap, BTreeSet};

use joiner_model::cloud::{CloudCall, CloudReply, ErrorKind, Instance, instance_id};
use joiner_model::{CapacityType, MetaPatch, NodeClaim, ObjectKey, Patch, SignedDuration, Timestamp, keys};

use crate::breaker::Missing;
use crate::cache::{Changes, NodeEdit, is_ready};
use crate::context::Context;
use crate::dry_run::SideEffect;
use crate::interface::Decision;
use crate::names::LAUNCHED;
use crate::node_claims;
use crate::outbox::Priority;
use crate::reconciler::Reconciler;
use crate::signals::CatalogState;
use crate::time::{backoff, later, seconds};

/// How long the first plan waits for the cloud's catalogue before it makes do with the one at hand.
const CATALOG_WAIT: SignedDuration = seconds(30);
/// An instance that is younger may belong to a claim that the watch has yet to show.
const ORPHAN_AGE: SignedDuration = seconds(30);
/// An instance that is younger may be missing from a listing only because it is new.
const LISTED_WITHIN: SignedDuration = seconds(5 * 60);

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Chore {
    Catalog,
    Instances,
    Templates,
    Profiles,
}

impl Chore {
    const ALL: [Self; 4] = [Self::Catalog, Self::Instances, Self::Templates, Self::Profiles];

    fn interval(self) -> SignedDuration {
        SignedDuration::from_mins(match self {
            Self::Catalog => 12 * 60,
            Self::Instances => 2,
            Self::Templates => 10,
            Self::Profiles => 30,
        })
    }

    fn call(self, cx: &Context) -> CloudCall {
        match self {
            Self::Catalog => CloudCall::LoadCatalog,
            Self::Instances => CloudCall::ListInstances,
            Self::Templates => CloudCall::SweepTemplates,
            Self::Profiles => {
                let of_classes = cx.cache.classes().filter_map(|class| class.status.instance_profile.as_ref());
                let of_claims =
                    cx.cache.claims().filter_map(|claim| claim.annotations.get(keys::INSTANCE_PROFILE_NAME));
                // Older releases of Karpenter did not annotate their claims.
                let in_use =
                    cx.cache.claims().filter_map(|claim| cx.cache.instance_of(claim)?.instance_profile.as_ref());
                CloudCall::SweepProfiles { keep: of_classes.chain(of_claims).chain(in_use).cloned().collect() }
            }
        }
    }
}

#[derive(Debug, Default)]
pub(crate) struct GarbageCollector {
    started: Option<Timestamp>,
    /// A chore that is under way is not listed.
    due: BTreeMap<Chore, Timestamp>,
    failures: BTreeMap<Chore, u32>,
    denied: BTreeSet<Chore>,
    catalog_limit: Option<Timestamp>,
    listing_asked: Timestamp,
}

impl Reconciler for GarbageCollector {
    fn reconcile(&mut self, cx: &mut Context, _: &Changes) {
        if self.started.is_none() {
            self.started = Some(cx.now);
            self.catalog_limit = Some(cx.after(CATALOG_WAIT));
            let first = |chore: Chore| if chore <= Chore::Instances { cx.now } else { cx.after(chore.interval()) };
            self.due = Chore::ALL.map(|chore| (chore, first(chore))).into();
        }
        self.catalog_limit.take_if(|limit| *limit <= cx.now);
        let catalog = if self.catalog_limit.is_none() { CatalogState::Ready } else { CatalogState::Loading };
        cx.signals.catalog.publish(catalog);
        for chore in Chore::ALL {
            if self.due.get(&chore).is_none_or(|due| *due > cx.now) {
                continue;
            }
            // A profile that seems unused may be that of machines which the view lacks.
            if chore == Chore::Profiles && cx.breaker.is_open() {
                self.due.insert(chore, cx.after(chore.interval()));
                continue;
            }
            self.due.remove(&chore);
            if chore == Chore::Instances {
                self.listing_asked = cx.now;
            }
            cx.outbox.call_cloud(chore.call(cx));
        }
    }

    fn next_wake(&self) -> Option<Timestamp> {
        self.due.values().copied().chain(self.catalog_limit).min()
    }

    fn on_cloud(&mut self, cx: &mut Context, call: CloudCall, reply: CloudReply) {
        let chore = match call {
            CloudCall::LoadCatalog => Chore::Catalog,
            CloudCall::ListInstances => Chore::Instances,
            CloudCall::SweepTemplates => Chore::Templates,
            CloudCall::SweepProfiles { .. } => Chore::Profiles,
            _ => {
                if let CloudReply::Failed(error) = reply {
                    cx.outbox.warn(format!("cannot end an instance that has no NodeClaim: {error}"));
                }
                return;
            }
        };
        self.catalog_limit.take_if(|_| chore == Chore::Catalog);
        let mut wait = chore.interval();
        let failures = self.failures.remove(&chore).unwrap_or(0);
        match reply {
            CloudReply::Catalog(catalog) => {
                // A caveat may come from one failed price lookup, or hold for good.
                if !catalog.caveats.is_empty() {
                    self.failures.insert(chore, failures + 1);
                    wait = SignedDuration::from_mins(15 << failures.min(6)).min(wait);
                }
                cx.cache.set_catalog(catalog);
            }
            CloudReply::Instances(instances) => {
                // What the last controller left behind may have been too young to judge, or not listed yet.
                if self.started.is_some_and(|started| cx.now < later(started, wait)) {
                    wait = seconds(20);
                }
                collect(cx, instances, self.listing_asked);
            }
            CloudReply::Failed(error) => {
                if error.kind != ErrorKind::Denied || self.denied.insert(chore) {
                    cx.outbox.warn(format!("{} failed: {error}", describe(chore)));
                }
                if error.kind != ErrorKind::Denied {
                    self.failures.insert(chore, failures + 1);
                    wait = (backoff(failures + 1) * 10).min(wait);
                }
            }
            _ => {}
        }
        self.due.insert(chore, cx.after(wait));
    }
}

fn describe(chore: Chore) -> &'static str {
    match chore {
        Chore::Catalog => "loading instance types and prices",
        Chore::Instances => "listing instances",
        Chore::Templates => "deleting unused launch templates",
        Chore::Profiles => "deleting unused instance profiles",
    }
}

/// `instances` is a complete listing, begun at `asked`.
fn collect(cx: &mut Context, mut instances: Vec<Instance>, asked: Timestamp) {
    instances.retain(|instance| !instance.state.is_ending());
    let collects = cx.mode.allows(SideEffect::GarbageCollection);
    if collects {
        cx.breaker.count_missing_nodes(&cx.cache, &mut cx.outbox);
        collect_claims(cx, &instances, asked);
    }
    let total = instances.len();
    let mut orphans = Vec::new();
    for instance in instances {
        match cx.cache.claim_by_instance(&instance.id).cloned() {
            Some(claim) => {
                relabel_if_unreserved(cx, &claim, &instance);
                cx.cache.set_instance(instance);
            }
            None if collects && is_orphan(cx, &instance, asked) => orphans.push(instance),
            None => {}
        }
    }
    if cx.breaker.allows_collection(&cx.cache, &mut cx.outbox, Missing::Claims, orphans.len(), total) {
        orphans.into_iter().for_each(|orphan| end_orphan(cx, orphan));
    }
}

/// A Ready node shows that its instance runs, so its claim stays. It still counts against the listing.
fn collect_claims(cx: &mut Context, instances: &[Instance], asked: Timestamp) {
    let listed: BTreeSet<_> = instances.iter().map(|instance| instance.id.as_str()).collect();
    let unlisted: Vec<_> = cx.cache.claims().filter(|claim| is_unlisted(claim, &listed, asked)).cloned().collect();
    if !cx.breaker.allows_collection(
        &cx.cache,
        &mut cx.outbox,
        Missing::Instances,
        unlisted.len(),
        cx.cache.claims().count(),
    ) {
        return;
    }
    for claim in unlisted {
        if !cx.cache.node_of(&claim).is_some_and(|node| is_ready(node)) {
            node_claims::terminate(cx, &claim.name, "garbage_collected", None);
            report(cx, format!("delete {}: its instance is gone", claim.name), vec![claim.name.clone()]);
        }
    }
}

fn is_unlisted(claim: &NodeClaim, listed: &BTreeSet<&str>, asked: Timestamp) -> bool {
    let launched = claim.status.conditions.get(LAUNCHED).map_or(claim.created, |launched| launched.since);
    claim.deleted.is_none()
        && claim.status.provider_id.as_deref().and_then(instance_id).is_some_and(|id| !listed.contains(id))
        && later(launched, LISTED_WITHIN) <= asked
}

fn is_orphan(cx: &Context, instance: &Instance, asked: Timestamp) -> bool {
    // A claim that has no instance yet will find this one by its tag.
    let awaited =
        instance.claim().and_then(|name| cx.cache.claim(name)).is_some_and(|c| c.status.provider_id.is_none());
    instance.pool().is_some() && !awaited && later(instance.launched, ORPHAN_AGE) <= asked
}

/// A node that may run pods is drained for its finalizer, and a later listing finds its instance again.
fn end_orphan(cx: &mut Context, instance: Instance) {
    let node = cx.cache.node_by_instance(&instance.id).cloned();
    if let Some(node) = &node {
        cx.cache.delete(ObjectKey::node(&node.name), Priority::Normal);
    }
    let removed = node.iter().map(|node| node.name.clone()).collect();
    match node.filter(|node| node.finalizer && is_ready(node)) {
        Some(node) if node.deleted.is_some() => {}
        Some(node) => report(cx, format!("drain {}: it has no NodeClaim", node.name), removed),
        None => {
            report(cx, format!("terminate {}: it has no NodeClaim", instance.id), removed);
            cx.outbox.call_cloud(CloudCall::Terminate { id: instance.id });
        }
    }
}

fn report(cx: &mut Context, message: String, removed: Vec<String>) {
    cx.outbox.decide(Decision { reason: "garbage_collected", message, removed, ..Decision::default() });
}

/// An instance outlives its reservation, at the on-demand price.
fn relabel_if_unreserved(cx: &mut Context, claim: &NodeClaim, instance: &Instance) {
    if CapacityType::from_labels(&claim.labels) != Some(CapacityType::Reserved) || instance.reservation_id.is_some() {
        return;
    }
    let of_reservation = [keys::RESERVATION_ID, keys::RESERVATION_TYPE, keys::RESERVATION_INTERRUPTIBLE];
    let on_demand = MetaPatch::default().label(keys::CAPACITY_TYPE, Some(CapacityType::OnDemand.as_str()));
    let meta = of_reservation.into_iter().fold(on_demand, |meta, key| meta.label(key, None));
    if let Some(node) = cx.cache.node_of(claim).map(|node| node.name.clone()) {
        cx.cache.edit_node(&node, NodeEdit { meta: meta.clone(), ..NodeEdit::default() }, Priority::Normal);
    }
    cx.cache.patch(ObjectKey::claim(&claim.name), Patch::Meta(meta), Priority::Normal);
}
