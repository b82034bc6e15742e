//! Turning a notice into an intent.

use std::sync::Arc;

use joiner_model::interruption::{
    Call, GroupMode, MaintenancePolicy, Notice, NoticeKind, Notification, RebalancePolicy,
};
use joiner_model::{Kind, Labels, Node, NodeClaim, ObjectKey, SignedDuration, Timestamp};

use super::markets::Markets;
use super::{call, machines};
use crate::cache::{Index, StateNodeId, is_foreign};
use crate::context::Context;
use crate::dry_run::SideEffect;
use crate::interface::Decision;
use crate::interruption_record::{End, Maintenance, Record, WaitingHook};
use crate::names::INSTANCE_TERMINATING;
use crate::node_claims::deadline_of;
use crate::time::{later, seconds};

const WARNING: SignedDuration = seconds(120);
/// A drain gets this long even for maintenance that should have started.
const SHORTEST_MAINTENANCE_DRAIN: SignedDuration = seconds(300);

/// The object that holds a machine's intents.
pub(super) enum Machine {
    Claim(Arc<NodeClaim>),
    /// One without a claim, as a rule of an Auto Scaling group.
    Node(Arc<Node>),
}

impl Machine {
    pub fn of_instance(index: &Index, id: &str) -> Option<Self> {
        let claim = index.claim_by_instance(id).cloned().map(Self::Claim);
        claim.or_else(|| index.node_by_instance(id).cloned().map(Self::Node))
    }

    pub fn at(index: &Index, key: &ObjectKey) -> Option<Self> {
        match key.kind {
            Kind::NodeClaim => index.claim(&key.name).cloned().map(Self::Claim),
            _ => index.node(&key.name).filter(|node| index.claim_of(node).is_none()).cloned().map(Self::Node),
        }
    }

    pub fn key(&self) -> ObjectKey {
        match self {
            Self::Claim(claim) => ObjectKey::claim(&claim.name),
            Self::Node(node) => ObjectKey::node(&node.name),
        }
    }

    pub fn id(&self) -> StateNodeId {
        match self {
            Self::Claim(claim) => StateNodeId::Claim(claim.name.clone()),
            Self::Node(node) => StateNodeId::Node(node.name.clone()),
        }
    }

    pub fn provider_id(&self) -> Option<&str> {
        match self {
            Self::Claim(claim) => claim.status.provider_id.as_deref(),
            Self::Node(node) => node.provider_id.as_deref(),
        }
    }

    pub fn labels(&self) -> &Labels {
        match self {
            Self::Claim(claim) => &claim.labels,
            Self::Node(node) => &node.labels,
        }
    }

    pub fn node(&self, index: &Index) -> Option<Arc<Node>> {
        match self {
            Self::Claim(claim) => index.node_of(claim).cloned(),
            Self::Node(node) => Some(node.clone()),
        }
    }

    pub fn record(&self) -> Option<Record> {
        Record::read(match self {
            Self::Claim(claim) => &claim.annotations,
            Self::Node(node) => &node.annotations,
        })
    }

    /// Without a queue, the nodes of groups are taken to have a handler of their own.
    pub fn mode(&self, index: &Index) -> GroupMode {
        let settings = &index.settings().interruption;
        match self {
            Self::Claim(_) => GroupMode::Drain,
            Self::Node(node) if settings.queue.is_none() || is_foreign(node) => GroupMode::Off,
            Self::Node(_) => settings.group_nodes,
        }
    }
}

/// Karpenter's word for it, where it has one.
pub(super) fn reason(kind: &NoticeKind) -> &'static str {
    words(kind).0
}

/// The reason in metrics, the reason of the event, and what happens to the instance.
fn words(kind: &NoticeKind) -> (&'static str, &'static str, &'static str) {
    match kind {
        NoticeKind::Spot { .. } => ("spot_interrupted", "SpotInterrupted", "is reclaimed by the spot market"),
        NoticeKind::Reservation => {
            ("capacity_reservation_interrupted", "CapacityReservationInstanceInterrupted", "loses its reservation")
        }
        NoticeKind::Rebalance => {
            ("rebalance_recommendation", "SpotRebalanceRecommendation", "is likely to be reclaimed")
        }
        NoticeKind::Stopped => ("instance_stopped", "InstanceStopping", "is stopping"),
        NoticeKind::Terminated => ("instance_terminated", "InstanceTerminating", "is terminating"),
        NoticeKind::Maintenance { .. } => ("scheduled_change", "InstanceUnhealthy", "is due for maintenance"),
        NoticeKind::MaintenanceClosed => {
            ("scheduled_change", "MaintenanceClosed", "is not due for maintenance any more")
        }
        NoticeKind::Impaired { system: false } => ("instance_status", "InstanceUnhealthy", "fails its status check"),
        NoticeKind::Impaired { system: true } => {
            ("system_status", "InstanceUnhealthy", "fails its host's status check")
        }
        NoticeKind::GroupTerminating(_) => ("group_terminating", "InstanceTerminating", "is ended by its group"),
        NoticeKind::GroupLaunching(_) => ("group_launching", "InstanceLaunching", "is started by its group"),
    }
}

/// Karpenter's name for the part of an instance's status that shows it.
fn status_category(kind: &NoticeKind) -> Option<&'static str> {
    match kind {
        NoticeKind::Impaired { system: false } => Some("InstanceStatus"),
        NoticeKind::Impaired { system: true } => Some("SystemStatus"),
        NoticeKind::Maintenance { .. } => Some("EventStatus"),
        _ => None,
    }
}

/// When the notice says that the machine's pods must be gone.
pub(super) fn ending(notice: &Notice) -> Option<End> {
    let lead = match notice.kind {
        NoticeKind::Spot { hibernate: false } | NoticeKind::Reservation => WARNING,
        NoticeKind::Spot { .. } | NoticeKind::Stopped | NoticeKind::Terminated | NoticeKind::Impaired { .. } => {
            seconds(0)
        }
        _ => return None,
    };
    // Deadlines are stored in whole seconds.
    let deadline = Timestamp::from_second(later(notice.time, lead).as_second()).unwrap_or(notice.time);
    Some(End { deadline, certain: notice.kind == NoticeKind::Terminated })
}

enum Intent {
    Terminate(Timestamp),
    Store(Record),
}

/// What the notice asks for beyond what is stored already.
fn intent(cx: &Context, machine: &Machine, notice: &Notice) -> Option<Intent> {
    if machine.mode(&cx.cache) == GroupMode::Off {
        return None;
    }
    if let Machine::Claim(claim) = machine {
        if let Some(End { deadline, .. }) = ending(notice) {
            let hurried = deadline_of(claim).is_some_and(|set| set <= deadline.max(cx.now));
            let is_known =
                claim.deleted.is_some() && (hurried || claim.status.conditions.is_true(INSTANCE_TERMINATING));
            return (!is_known).then_some(Intent::Terminate(deadline));
        }
        if claim.deleted.is_some() && notice.kind == NoticeKind::Rebalance {
            return None;
        }
    }
    let old = machine.record().unwrap_or_default();
    let mut record = old.clone();
    merge(cx, &mut record, notice, matches!(machine, Machine::Node(_)));
    (record != old).then_some(Intent::Store(record))
}

fn merge(cx: &Context, record: &mut Record, notice: &Notice, has_no_claim: bool) {
    let settings = &cx.cache.settings().interruption;
    match &notice.kind {
        NoticeKind::Rebalance => drop(record.rebalance.get_or_insert(notice.time)),
        NoticeKind::Maintenance { code, start } => {
            let is_old = |known: &Maintenance| known.start == *start || known.announced > notice.time;
            if record.maintenance_closed < Some(notice.time) && !record.maintenance.get(code).is_some_and(is_old) {
                let deadline = cx.after(SHORTEST_MAINTENANCE_DRAIN).max(*start);
                record.maintenance.insert(*code, Maintenance { announced: notice.time, start: *start, deadline });
            }
        }
        NoticeKind::MaintenanceClosed => {
            record.maintenance.retain(|_, known| known.announced > notice.time);
            record.maintenance_closed = record.maintenance_closed.max(Some(notice.time));
        }
        NoticeKind::GroupTerminating(hook) if has_no_claim && settings.answers_hook(&hook.name) => {
            if record.hooks.iter().all(|known| known.hook.name != hook.name) {
                record.hooks.push(WaitingHook { hook: hook.clone(), until: cx.after(settings.hook_limit) });
            }
        }
        _ => ending(notice).into_iter().for_each(|end| record.end_by(end)),
    }
}

/// Whether nothing would be lost with the notice's message.
pub(super) fn is_kept(cx: &Context, machine: &Machine, notice: &Notice) -> bool {
    machine.mode(&cx.cache) == GroupMode::DryRun || intent(cx, machine, notice).is_none()
}

pub(super) fn take(cx: &mut Context, markets: &mut Markets, machine: &Machine, notice: &Notice) {
    let is_ignored = is_ignored(&cx.cache, machine, &notice.kind);
    let intent = intent(cx, machine, notice);
    // A claim that is leaving already still tells of its market.
    if intent.is_some() || matches!(machine, Machine::Claim(_)) && ending(notice).is_some() {
        markets.heed(cx, machine, notice, is_ignored);
    }
    let Some(intent) = intent else { return };
    let dry_run = !cx.mode.allows(SideEffect::Interruption) || machine.mode(&cx.cache) == GroupMode::DryRun;
    if !dry_run || cx.outbox.is_new_message(format!("{} {}", notice.instance_id, reason(&notice.kind))) {
        announce(cx, machine, notice, is_ignored, dry_run);
    }
    match intent {
        _ if dry_run => {}
        Intent::Terminate(deadline) => machines::terminate(cx, machine, reason(&notice.kind), deadline),
        Intent::Store(record) => drop(machines::carry_out(cx, machine, record)),
    }
}

fn is_ignored(index: &Index, machine: &Machine, kind: &NoticeKind) -> bool {
    match kind {
        NoticeKind::Rebalance => machines::on_rebalance(index, machine) == RebalancePolicy::Ignore,
        NoticeKind::Maintenance { code, .. } => {
            machines::on_maintenance(index, machine, *code) == MaintenancePolicy::Ignore
        }
        other => *other == NoticeKind::MaintenanceClosed,
    }
}

fn announce(cx: &mut Context, machine: &Machine, notice: &Notice, is_ignored: bool, dry_run: bool) {
    let (reason, event, happening) = words(&notice.kind);
    let deadline = match notice.kind {
        NoticeKind::Maintenance { start, .. } => Some(start),
        _ => ending(notice).map(|end| end.deadline),
    };
    let node = machine.node(&cx.cache).map_or_else(|| machine.key().name, |node| node.name.clone());
    let when =
        deadline.filter(|deadline| *deadline > cx.now).map(|deadline| format!(" at {deadline}")).unwrap_or_default();
    let aside = if dry_run { " (dry run)" } else { "" };
    let text = format!("Instance {} of node {node} {happening}{when}{aside}", notice.instance_id);
    cx.node_event(&machine.id(), !is_ignored, event, &text);
    if let Some(category) = status_category(&notice.kind) {
        cx.outbox.count("karpenter_interruption_instance_status_unhealthy_total", &[("category", category)]);
    }
    if is_ignored {
        return;
    }
    let is_removed = ending(notice).is_some() && matches!(machine, Machine::Claim(claim) if claim.deleted.is_none());
    let removed = is_removed.then(|| machine.key().name).into_iter().collect();
    cx.outbox.decide(Decision { reason, message: text.clone(), removed, ..Decision::default() });
    let instance_id = notice.instance_id.clone();
    let time = notice.time;
    call(cx, Call::Notify(Notification { text, kind: reason.to_owned(), instance_id, node, time, deadline, dry_run }));
}
