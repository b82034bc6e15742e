//! What every part of the engine works with: the time, the index, and the ways to act.

mod claims;
mod drain;
mod edits;
mod writes;

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use joiner_model::cloud::{CloudCall, CloudReply};
use joiner_model::join::Inquiry;
use joiner_model::{
    ApiCall, ApiResult, Object, ObjectKey, Pod, SignedDuration, Timestamp, UnavailableOffering, interruption,
};
use rustc_hash::FxHashMap;

pub(crate) use claims::{capacity_labels, deadline_of};
pub(crate) use drain::{disrupted_taint, is_drainable};
pub(crate) use edits::{Cordon, NodeEdit};
pub(crate) use writes::{Priority, condition};

use crate::index::{Changes, MachineId};
use crate::time::{later, seconds};
use crate::{Action, CallId, Config, Decision, Index, Job, KubeEvent, Metric, MetricValue};

/// How long a repeated event or warning stays unsaid.
const MUTE: SignedDuration = seconds(120);

/// One concern of the engine.
pub(crate) trait Part {
    /// Called in every step, and again while its own edits change the index. It must be quick when idle.
    fn reconcile(&mut self, cx: &mut Context, changes: &Changes);

    /// When it wants a step although nothing changes. After `reconcile`, that must lie in the future.
    fn next_wake(&self) -> Option<Timestamp> {
        None
    }

    fn on_api(&mut self, _cx: &mut Context, _call: ApiCall, _result: ApiResult) {}

    fn on_cloud(&mut self, _cx: &mut Context, _call: CloudCall, _reply: CloudReply) {}
}

/// Who gets the answer to a call.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Caller {
    Writes,
    Drain,
    Classes,
    Verdict,
    Lifecycle,
    Landing,
    Sweeper,
    Disruption,
    Interruption,
}

#[derive(Default)]
pub(crate) struct Context {
    pub now: Timestamp,
    /// It shows the engine's own writes at once.
    pub index: Index,
    pub cluster_name: String,
    /// Nothing is written, and a call that would change something is dropped and never answered.
    pub dry_run: bool,
    /// The cloud has answered for its catalogue, or has been given time enough.
    pub catalog_known: bool,
    /// Pods are being batched or planned for.
    pub provisioning: bool,
    /// The pods of a node that is being emptied are being planned for.
    pub replacing: bool,
    /// A launch has failed, so its pods should not sit out another batch.
    pub hurry: bool,
    /// They are planned for with every batch, but get no seats.
    pub buffer_pods: Vec<Arc<Pod>>,
    /// By pool: whether each of its last claims registered in time.
    pub registrations: BTreeMap<String, Vec<bool>>,
    /// Deleted claims whose machine is still being looked at.
    pub awaiting_verdict: BTreeSet<String>,
    pub breaker: crate::breaker::Breaker,

    actions: Vec<Action>,
    last_call: u64,
    api_calls: FxHashMap<CallId, (Caller, ApiCall, Priority)>,
    cloud_calls: FxHashMap<CallId, (Caller, CloudCall)>,
    urgent_calls: usize,
    timers: BTreeSet<(Timestamp, ObjectKey)>,
    timer_of: FxHashMap<ObjectKey, Timestamp>,
    /// What has been said, and until when it is muted.
    said: FxHashMap<String, Timestamp>,
    said_pruned: Timestamp,
    random: u64,
    writes: writes::Writes,
    drains: BTreeMap<String, drain::Drain>,
}

impl Context {
    pub fn new(config: Config) -> Self {
        let dry_run = config.dry_run || config.settings.dry_run;
        let mut index = Index::new(config.catalog, config.settings);
        if config.binding_denied {
            index.deny_binding();
        }
        if !dry_run {
            index.require_class_status();
        }
        Self { index, dry_run, cluster_name: config.cluster_name, random: config.seed, ..Self::default() }
    }

    pub fn after(&self, wait: SignedDuration) -> Timestamp {
        later(self.now, wait)
    }

    /// SplitMix64.
    pub fn random(&mut self) -> u64 {
        self.random = self.random.wrapping_add(0x9e37_79b9_7f4a_7c15);
        let mixed = (self.random ^ (self.random >> 30)).wrapping_mul(0xbf58_476d_1ce4_e5b9);
        let mixed = (mixed ^ (mixed >> 27)).wrapping_mul(0x94d0_49bb_1331_11eb);
        mixed ^ (mixed >> 31)
    }

    /// For calls about pods and workloads. Other objects are changed through [`Self::patch`] and its kin.
    pub fn api(&mut self, caller: Caller, call: ApiCall, priority: Priority) -> CallId {
        let id = self.next_call();
        if !self.dry_run || matches!(call, ApiCall::ListPods { .. }) {
            let urgent = priority == Priority::Urgent;
            self.urgent_calls += usize::from(urgent);
            self.api_calls.insert(id, (caller, call.clone(), priority));
            self.actions.push(Action::Api { id, call, urgent });
        }
        id
    }

    pub fn cloud(&mut self, caller: Caller, call: CloudCall) {
        if !self.dry_run || only_reads(&call) {
            let id = self.next_call();
            self.cloud_calls.insert(id, (caller, call.clone()));
            self.actions.push(Action::Cloud { id, call });
        }
    }

    pub fn inquire(&mut self, inquiry: Inquiry) -> CallId {
        let id = self.next_call();
        self.actions.push(Action::Inquire { id, inquiry });
        id
    }

    fn next_call(&mut self) -> CallId {
        self.last_call += 1;
        CallId(self.last_call)
    }

    pub fn answered_api(&mut self, id: CallId) -> Option<(Caller, ApiCall)> {
        let (caller, call, priority) = self.api_calls.remove(&id)?;
        self.urgent_calls -= usize::from(priority == Priority::Urgent);
        Some((caller, call))
    }

    pub fn answered_cloud(&mut self, id: CallId) -> Option<(Caller, CloudCall)> {
        self.cloud_calls.remove(&id)
    }

    pub fn run(&mut self, job: Job) {
        self.actions.push(Action::Run(job));
    }

    pub fn set_buffer_pods(&mut self, pods: Vec<Arc<Pod>>) {
        if self.buffer_pods != pods {
            self.buffer_pods = pods;
            self.index.supply_changed();
        }
    }

    pub fn mark_unavailable(&mut self, unavailable: UnavailableOffering, until: Timestamp) {
        self.index.mark_unavailable(unavailable, until);
    }

    pub fn mark_available(&mut self, unavailable: &UnavailableOffering) {
        self.index.mark_available_where(|barred, _| barred == unavailable);
    }

    /// Lists the object among the changes at that time, or at an earlier one that was asked for. Whoever looks at
    /// it then must ask again for any later time.
    pub fn revisit(&mut self, key: ObjectKey, at: Timestamp) {
        if at <= self.now || self.timer_of.get(&key).is_some_and(|set| *set <= at) {
            return;
        }
        self.cancel_timer(&key);
        self.timer_of.insert(key.clone(), at);
        self.timers.insert((at, key));
    }

    /// Whether `time` has come. If not, the object is revisited then.
    pub fn is_due(&mut self, key: &ObjectKey, time: Timestamp) -> bool {
        self.revisit(key.clone(), time);
        time <= self.now
    }

    fn cancel_timer(&mut self, key: &ObjectKey) {
        if let Some(at) = self.timer_of.remove(key) {
            self.timers.remove(&(at, key.clone()));
        }
    }

    pub fn advance(&mut self, now: Timestamp) {
        self.now = self.now.max(now);
        while let Some((_, key)) = self.timers.first().filter(|(at, _)| *at <= self.now).cloned() {
            self.cancel_timer(&key);
            self.index.touch(&key);
            self.send_next(&key);
        }
        let now = self.now;
        self.index.mark_available_where(|_, until| until <= now);
        self.trust_quiet_watches();
    }

    pub fn next_wake(&self) -> Option<Timestamp> {
        let timer = self.timers.first().map(|(at, _)| *at);
        timer
            .into_iter()
            .chain(self.breaker.next_wake())
            .chain(self.index.unavailable_offerings().values().copied())
            .min()
    }

    pub fn take_actions(&mut self) -> Vec<Action> {
        self.send_fresh();
        std::mem::take(&mut self.actions)
    }

    pub fn event(&mut self, object: ObjectKey, reason: &'static str, message: impl Into<String>) {
        self.record(object, false, reason, message.into());
    }

    pub fn warning_event(&mut self, object: ObjectKey, reason: &'static str, message: impl Into<String>) {
        self.record(object, true, reason, message.into());
    }

    /// Records an event on a node and on its claim, or on whichever of them there is.
    pub fn machine_event(&mut self, machine: &MachineId, warning: bool, reason: &'static str, message: &str) {
        let (claim, node) = self.index.machine(machine);
        let keys = [claim.map(|claim| ObjectKey::claim(&claim.name)), node.map(|node| ObjectKey::node(&node.name))];
        keys.into_iter().flatten().for_each(|key| self.record(key, warning, reason, message.to_owned()));
    }

    fn record(&mut self, object: ObjectKey, warning: bool, reason: &'static str, message: String) {
        if !self.dry_run && self.is_news(format!("{object} {reason} {message}")) {
            let uid = self.index.get(&object).map(|found| uid_of(&found).to_owned()).unwrap_or_default();
            self.actions.push(Action::Record(KubeEvent { object, uid, warning, reason, message }));
        }
    }

    /// Whether this has gone unsaid for a while. It counts as said from now.
    pub fn is_news(&mut self, text: String) -> bool {
        let now = self.now;
        if later(self.said_pruned, MUTE) <= now {
            self.said.retain(|_, until| *until > now);
            self.said_pruned = now;
        }
        let news = self.said.get(&text).is_none_or(|until| *until <= now);
        if news {
            self.said.insert(text, later(now, MUTE));
        }
        news
    }

    pub fn warn(&mut self, message: String) {
        if self.is_news(message.clone()) {
            self.actions.push(Action::Warn(message));
        }
    }

    pub fn decide(&mut self, decision: Decision) {
        self.actions.push(Action::Decided(decision));
    }

    pub fn measure(&mut self, name: &'static str, labels: &[(&'static str, &str)], value: MetricValue) {
        self.actions.push(Action::Measure(Metric::new(name, labels, value)));
    }

    pub fn count(&mut self, name: &'static str, labels: &[(&'static str, &str)]) {
        self.measure(name, labels, MetricValue::Count(1));
    }

    /// Observes the time from `start` until now.
    pub fn time_since(&mut self, name: &'static str, labels: &[(&'static str, &str)], start: Timestamp) {
        self.measure(name, labels, MetricValue::Seconds(self.now.duration_since(start).as_secs_f64().max(0.0)));
    }
}

fn uid_of(object: &Object) -> &str {
    match object {
        Object::Pod(pod) => &pod.uid,
        Object::Node(node) => &node.uid,
        Object::NodeClaim(claim) => &claim.uid,
        Object::NodePool(pool) => &pool.uid,
        Object::NodeClass(class) => &class.uid,
        _ => "",
    }
}

fn only_reads(call: &CloudCall) -> bool {
    use interruption::Call;
    matches!(
        call,
        CloudCall::LoadCatalog
            | CloudCall::FindInstance { .. }
            | CloudCall::DescribeInstance { .. }
            | CloudCall::ListInstances
            | CloudCall::Interruption(
                Call::Inspect { .. } | Call::Statuses | Call::ZonalShifts | Call::WaitingHooks { .. }
            )
    )
}
