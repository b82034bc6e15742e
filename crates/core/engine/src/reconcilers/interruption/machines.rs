//! Carrying out what a machine's record and the settings ask for.

use joiner_model::interruption::{GroupMode, MaintenanceCode, MaintenancePolicy, RebalancePolicy};
use joiner_model::{Node, NodeClaim, NodePool, ObjectKey, Patch, SignedDuration, Timestamp, UnavailableOffering, keys};

use super::hooks::Hooks;
use super::intent::Machine;
use crate::cache::{Cordon, Index, NodeEdit, is_landing, is_ready};
use crate::context::Context;
use crate::dry_run::SideEffect;
use crate::interruption_record::{Record, Replace};
use crate::names::READY;
use crate::node_claims;
use crate::outbox::Priority;
use crate::time::{later, seconds};

/// A node that is still Ready this long after it should have ended has been spared.
const SPARED_AFTER: SignedDuration = seconds(600);
/// EC2 starts to terminate the instances of a Capacity Block half an hour before the block ends.
const BLOCK_TERMINATES: SignedDuration = seconds(-30 * 60);
const BLOCK_DRAIN: SignedDuration = seconds(-10 * 60);

fn pool<'a>(index: &'a Index, machine: &Machine) -> Option<&'a NodePool> {
    let Machine::Claim(claim) = machine else { return None };
    index.pool(claim.pool()?).map(AsRef::as_ref)
}

pub(super) fn on_rebalance(index: &Index, machine: &Machine) -> RebalancePolicy {
    pool(index, machine)
        .and_then(|pool| pool.settings.on_rebalance)
        .unwrap_or(index.settings().interruption.on_rebalance)
}

pub(super) fn on_maintenance(index: &Index, machine: &Machine, code: MaintenanceCode) -> MaintenancePolicy {
    let own = pool(index, machine).and_then(|pool| pool.settings.on_maintenance.get(code));
    own.or(index.settings().interruption.on_maintenance.get(code)).unwrap_or_default()
}

/// Has the machines with a record looked at again, as after a change of policy.
pub(super) fn review_all(cx: &mut Context) {
    let claims = cx.cache.claims().map(|claim| Machine::Claim(claim.clone()));
    let machines = claims.chain(cx.cache.nodes().map(|node| Machine::Node(node.clone())));
    let keys: Vec<_> = machines.filter(|machine| machine.record().is_some()).map(|machine| machine.key()).collect();
    keys.iter().for_each(|key| cx.cache.requeue(key));
}

pub(super) fn reconcile(cx: &mut Context, hooks: &mut Hooks, key: &ObjectKey) {
    if !cx.mode.allows(SideEffect::Interruption) {
        return;
    }
    let Some(machine) = Machine::at(&cx.cache, key) else { return };
    if let Machine::Claim(claim) = &machine
        && claim.deleted.is_none()
        && let Some(deadline) = end_of_block(&cx.cache, claim)
        && cx.timers.is_due(key, later(deadline, BLOCK_DRAIN))
    {
        let reservation_id = claim.labels.get(keys::RESERVATION_ID).cloned();
        cx.cache.mark_unavailable(
            UnavailableOffering { reservation_id, ..UnavailableOffering::default() },
            later(deadline, -BLOCK_TERMINATES),
        );
        terminate(cx, &machine, "capacity_block_expired", deadline);
    }
    let Some(mut record) = machine.record() else { return };
    if let Machine::Node(node) = &machine {
        hooks.forget_finished(cx, node, &mut record);
        forget_end_if_spared(cx, node, &mut record);
    }
    if let (Some((record, is_empty)), Machine::Node(node)) = (carry_out(cx, &machine, record), &machine) {
        hooks.keep_waiting(cx, node, &record, is_empty);
    }
}

fn end_of_block(index: &Index, claim: &NodeClaim) -> Option<Timestamp> {
    let id = claim.labels.get(keys::RESERVATION_ID)?;
    let reservations = &index.class(&claim.template.node_class)?.status.capacity_reservations;
    let block = reservations.iter().find(|held| held.id == *id && held.reservation_type == "capacity-block")?;
    Some(later(block.end_time?, BLOCK_TERMINATES))
}

/// A stopped machine of a group may be started again, and a failed check may pass again.
fn forget_end_if_spared(cx: &mut Context, node: &Node, record: &mut Record) {
    let Some(end) = record.end.filter(|_| is_ready(node) && record.hooks.is_empty()) else { return };
    let is_back = node.conditions.get(READY).is_some_and(|ready| ready.since > end.deadline);
    let is_overdue =
        |cx: &mut Context| cx.timers.is_due(&ObjectKey::node(&node.name), later(end.deadline, SPARED_AFTER));
    if (is_back || !end.certain) && is_overdue(cx) {
        record.end = None;
        record.rebalance = None;
    }
}

/// Cordons a claim's node ahead of other writes, and deletes the claim.
pub(super) fn terminate(cx: &mut Context, machine: &Machine, reason: &'static str, deadline: Timestamp) {
    if let Some(node) = machine.node(&cx.cache) {
        cx.cache.edit_node(
            &node.name,
            NodeEdit { cordon: Some(Cordon::Set), ..NodeEdit::taint_for_drain() },
            Priority::Urgent,
        );
    }
    if matches!(machine, Machine::Claim(claim) if claim.deleted.is_none()) {
        cx.node_event(&machine.id(), true, "TerminatingOnInterruption", "An interruption ends this node");
    }
    node_claims::terminate(cx, &machine.key().name, reason, Some(deadline));
}

/// What a record comes to at this moment.
#[derive(Default)]
struct Course {
    cordon: bool,
    replace: Option<Replace>,
    drain: bool,
    deadline: Option<Timestamp>,
}

impl Course {
    fn drain_by(&mut self, deadline: Timestamp) {
        self.drain = true;
        self.deadline = Some(self.deadline.map_or(deadline, |earlier| earlier.min(deadline)));
    }

    fn of(cx: &mut Context, machine: &Machine, record: &Record) -> Self {
        let mut course = Self::default();
        let has_claim = matches!(machine, Machine::Claim(_));
        match record.rebalance.map(|_| on_rebalance(&cx.cache, machine)) {
            Some(RebalancePolicy::Cordon) => course.cordon = true,
            Some(RebalancePolicy::Replace) if has_claim => course.replace = Some(Replace::Rebalance),
            Some(RebalancePolicy::Replace) => course.drain = true,
            Some(RebalancePolicy::Ignore) | None => {}
        }
        let lead = cx.cache.settings().interruption.maintenance_lead;
        for (code, maintenance) in &record.maintenance {
            match on_maintenance(&cx.cache, machine, *code) {
                MaintenancePolicy::Ignore => {}
                MaintenancePolicy::Replace if !cx.timers.is_due(&machine.key(), later(maintenance.start, -lead)) => {
                    course.replace = has_claim.then_some(Replace::Maintenance);
                }
                MaintenancePolicy::Replace | MaintenancePolicy::Drain => course.drain_by(maintenance.deadline),
            }
        }
        let hooks = record.hooks.iter().map(|waiting| waiting.until);
        hooks.chain(record.end.map(|end| end.deadline)).for_each(|deadline| course.drain_by(deadline));
        match machine.mode(&cx.cache) {
            GroupMode::Drain => Self { cordon: course.cordon || course.drain, ..course },
            GroupMode::CordonOnly => Self { cordon: course.cordon || course.drain, ..Self::default() },
            GroupMode::DryRun | GroupMode::Off => Self::default(),
        }
    }
}

/// Stores the record and acts on it. For a node without a claim, returns the record as stored, and whether all is
/// done that can be done for its pods.
pub(super) fn carry_out(cx: &mut Context, machine: &Machine, mut record: Record) -> Option<(Record, bool)> {
    let course = Course::of(cx, machine, &record);
    let node = machine.node(&cx.cache);
    let is_open = node.as_ref().is_some_and(|node| !node.cordoned || is_landing(node));
    let cordon = match (course.cordon, record.cordoned) {
        (true, _) if is_open => Some(Cordon::Set),
        (false, true) => Some(Cordon::Lift),
        _ => None,
    };
    record.cordoned = course.cordon && (record.cordoned || is_open);
    record.replace = course.replace;
    let node = match machine {
        Machine::Node(node) => node,
        Machine::Claim(claim) => {
            match (course.deadline, node) {
                (Some(deadline), _) => terminate(cx, machine, "scheduled_change", deadline),
                (None, Some(node)) if claim.deleted.is_none() => {
                    cx.cache.edit_node(&node.name, NodeEdit { cordon, ..NodeEdit::default() }, Priority::Normal);
                }
                _ => {}
            }
            cx.cache.patch(machine.key(), Patch::Meta(record.patch()), Priority::Normal);
            return None;
        }
    };
    if record.draining && !course.drain {
        cx.drainer.cancel(&mut cx.cache, &node.name);
    }
    record.draining = course.drain;
    let mut edit = NodeEdit { cordon, ..if course.drain { NodeEdit::taint_for_drain() } else { NodeEdit::default() } };
    edit.meta.annotations = record.patch().annotations;
    cx.cache.edit_node(&node.name, edit, if course.cordon { Priority::Urgent } else { Priority::Normal });
    let is_done = if course.drain { cx.drain(&node.name, course.deadline) } else { cx.cache.is_stored(&machine.key()) };
    Some((record, is_done))
}
