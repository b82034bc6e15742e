//! The virtual clock, and the loop that lets every part of the simulation act in turn.

mod api;
mod audit;
mod control;
mod controller;
mod kubelets;
mod launch_audit;
mod load;
mod pods;
mod stored_deadline;
mod story;
mod surprises;
mod view;
mod volumes;

use std::collections::BTreeMap;
use std::sync::Arc;

use fastrand::Rng;
use joiner_engine::Config;
use joiner_model::{Catalog, ConditionType, Kind, NodePool, Object, SignedDuration, Timestamp};

pub use self::load::dumped_at;
pub use self::surprises::{NodeSurprises, SurpriseTaint};
use crate::cluster::SimCluster;
use crate::scheduler::Scheduler;
use crate::time::later;
use crate::workloads::{DaemonSetController, PdbController, WorkloadControllers};
use crate::{RunLog, SimCloud};

/// The time at which a simulation starts by default: Monday, 5 January 2026, at midnight UTC.
pub const START: Timestamp = Timestamp::constant(1_767_571_200, 0);
/// A cluster counts as settled after this long without a change. It is longer than the engine waits
/// for a node to register.
const QUIET: SignedDuration = SignedDuration::from_mins(20);
const SETTLE_LIMIT: SignedDuration = SignedDuration::from_hours(12);

/// How long things take inside the cluster.
#[derive(Debug, Clone, Copy, PartialEq)]
pub struct Delays {
    /// The latency of a call to the API server, in each direction.
    pub api: SignedDuration,
    /// The latency of a call to the cloud, in each direction.
    pub cloud: SignedDuration,
    /// The time from a write until the controller sees it. Events stay in order within a kind, but
    /// not across kinds.
    pub watch: SignedDuration,
    /// The time that a planning job takes.
    pub job: SignedDuration,
    /// The time from a crash until another controller leads.
    pub restart: SignedDuration,
    /// The time from a pod's binding until it is Running and Ready.
    pub pod_start: SignedDuration,
    /// How long a deleted pod takes to end, unless its grace period is shorter.
    pub pod_stop: SignedDuration,
    /// Calls and watch events are delayed at random, by up to this many times their delay.
    pub jitter: f64,
}

impl Default for Delays {
    fn default() -> Self {
        let ms = SignedDuration::from_millis;
        let seconds = SignedDuration::from_secs;
        Self {
            api: ms(10),
            cloud: ms(200),
            watch: ms(20),
            job: ms(100),
            restart: seconds(15),
            pod_start: seconds(5),
            pod_stop: seconds(5),
            jitter: 0.0,
        }
    }
}

/// The chances of what can go wrong inside the cluster, each from 0 to 1.
#[derive(Debug, Clone, Copy, Default, PartialEq)]
pub struct ClusterFaults {
    /// A call to the API server fails, and has no effect.
    pub api_errors: f64,
    /// A call to the API server takes effect, and its reply is lost.
    pub lost_api_replies: f64,
    /// The controller dies just before any one call.
    pub crashes: f64,
}

/// Something that is to happen at a set time of the virtual clock.
type Callback = Box<dyn FnOnce(&mut Sim)>;

/// A cluster and its cloud, run by the real engine. The same seed and the same steps give the same
/// run.
pub struct Sim {
    /// The configuration of the next controller to start. The first one starts when the clock does.
    pub config: Config,
    pub cloud: SimCloud,
    pub delays: Delays,
    pub faults: ClusterFaults,
    pub surprises: NodeSurprises,
    pub log: RunLog,
    /// The ConfigMap of failed joins, or the error that every call for it gets.
    pub join_records: Result<joiner_model::join::Texts, joiner_model::ApiError>,
    /// The source of every random choice, so that a run follows from its seed.
    pub rng: Rng,
    now: Timestamp,
    started: Timestamp,
    last_activity: Timestamp,
    /// The pending callbacks, by due time and then by the order in which they were set.
    timers: BTreeMap<(Timestamp, u64), Callback>,
    scheduled: u64,
    cluster: SimCluster,
    scheduler: Scheduler,
    workloads: WorkloadControllers,
    daemons: DaemonSetController,
    budgets: PdbController,
    controller: controller::ControllerProcess,
    kubelets: kubelets::KubeletStates,
    audit: audit::Audit,
    launch_audit: launch_audit::LaunchAudit,
}

impl Sim {
    /// Creates an empty cluster whose clock shows `start`.
    pub fn at(start: Timestamp, catalog: Arc<Catalog>, seed: u64) -> Self {
        let mut rng = Rng::with_seed(seed);
        Self {
            config: Config {
                cluster_name: "simulated".into(),
                catalog: catalog.clone(),
                ..Config::default()
            },
            cloud: SimCloud::new(catalog, rng.u64(..)),
            delays: Delays::default(),
            faults: ClusterFaults::default(),
            surprises: NodeSurprises::default(),
            log: RunLog::default(),
            join_records: Ok(BTreeMap::new()),
            now: start,
            started: start,
            last_activity: start,
            timers: BTreeMap::new(),
            scheduled: 0,
            cluster: SimCluster::default(),
            scheduler: Scheduler::new(rng.fork()),
            workloads: WorkloadControllers::default(),
            daemons: DaemonSetController::default(),
            budgets: PdbController::default(),
            controller: controller::ControllerProcess::starting_at(start),
            kubelets: kubelets::KubeletStates::default(),
            audit: audit::Audit::default(),
            launch_audit: launch_audit::LaunchAudit::default(),
            rng,
        }
    }

    pub fn now(&self) -> Timestamp {
        self.now
    }

    pub fn started(&self) -> Timestamp {
        self.started
    }

    pub fn elapsed(&self) -> SignedDuration {
        self.now.duration_since(self.started)
    }

    /// Runs a callback once the clock has gone on by `delay`.
    pub fn after(&mut self, delay: SignedDuration, callback: impl FnOnce(&mut Self) + 'static) {
        self.scheduled += 1;
        self.timers
            .insert((later(self.now, delay), self.scheduled), Box::new(callback));
    }

    pub fn run_for(&mut self, length: SignedDuration) {
        self.run_until(length, |_| false);
    }

    /// Runs for at most `limit`, and checks `done` each time before the clock moves. Returns
    /// whether it came to hold.
    pub fn run_until(
        &mut self,
        limit: SignedDuration,
        mut done: impl FnMut(&Self) -> bool,
    ) -> bool {
        let end = later(self.now, limit);
        loop {
            self.finish_moment();
            if done(self) {
                return true;
            }
            if self.now >= end {
                return false;
            }
            self.now = self
                .next_moment()
                .map_or(end, |next| next.clamp(self.now, end));
        }
    }

    /// Runs until no pod, node or NodeClaim has changed for 20 minutes. Returns false if that takes
    /// more than 12 hours.
    pub fn try_settle(&mut self) -> bool {
        self.last_activity = self.now;
        let mut last_left_out = self.now;
        self.run_until(SETTLE_LIMIT, |sim| {
            // Consolidation needs its quiet time again once a type has come back.
            if sim.leaves_out_a_working_type() {
                last_left_out = sim.now;
            }
            sim.now >= later(sim.last_activity.max(last_left_out), QUIET) && !sim.awaits_a_join()
        })
    }

    /// Returns whether an instance has yet to join, an EC2NodeClass is backing off, or a futile
    /// launch still counts. A Windows boot and these pauses may each outlast the quiet time.
    fn awaits_a_join(&self) -> bool {
        self.cluster
            .claims()
            .any(|claim| claim.status.provider_id.is_some() && claim.status.node_name.is_none())
            || self
                .cluster
                .classes()
                .any(|class| class.backoff().is_some_and(|it| it.until.is_some()))
            || self.cluster.pools().any(|pool| has_futile_launches(pool))
    }

    fn leaves_out_a_working_type(&self) -> bool {
        self.engine().is_some_and(|engine| {
            let marks = engine.index().unavailable_offerings().keys();
            marks
                .filter_map(|mark| mark.as_unusable_type())
                .any(|(_, name)| {
                    !self.cloud.refused_types.contains(name)
                        && !self.cloud.unbootable_types.contains(name)
                })
        })
    }

    fn next_moment(&self) -> Option<Timestamp> {
        let timers = self.timers.first_key_value().map(|((due, _), _)| *due);
        let quiet = Some(later(self.last_activity, QUIET)).filter(|due| *due > self.now);
        let parts = [
            timers,
            quiet,
            self.cloud.next_change(),
            self.scheduler.next_retry(),
            self.controller_due(),
        ];
        parts.into_iter().flatten().min()
    }

    /// Does everything that is due at the current time, including what that in turn makes due.
    fn finish_moment(&mut self) {
        loop {
            self.dispatch_changes();
            if let Some(entry) = self
                .timers
                .first_entry()
                .filter(|entry| entry.key().0 <= self.now)
            {
                entry.remove()(self);
            } else if !(self.run_kubelets()
                || self.run_workloads()
                || self.run_scheduler()
                || self.run_controller())
            {
                return self.take_sample();
            }
        }
    }

    /// Tells each part of the cluster about the latest writes.
    fn dispatch_changes(&mut self) {
        while let changes = self.cluster.take_changes()
            && !changes.is_empty()
        {
            for change in changes {
                let backs_off = match &change.old {
                    Some(Object::NodeClass(class)) => class.backoff().is_some(),
                    Some(Object::NodePool(pool)) => has_futile_launches(pool),
                    _ => false,
                };
                if backs_off || matches!(change.key.kind, Kind::Pod | Kind::Node | Kind::NodeClaim)
                {
                    self.last_activity = self.now;
                }
                self.scheduler.observe(&change);
                self.workloads.observe(&change);
                self.daemons.observe(&self.cluster, &change);
                self.budgets.observe(&self.cluster, &change);
                self.log.observe(self.now, &change);
                self.audit_change(&change);
                self.follow_launches(&change);
                self.run_builtin_controllers(&change);
                self.send_to_watch(change);
            }
        }
    }

    fn happens(&mut self, chance: f64) -> bool {
        chance > 0.0 && self.rng.f64() < chance
    }

    fn jittered(&mut self, delay: SignedDuration) -> SignedDuration {
        let extra = delay.as_secs_f64() * 1000.0 * self.delays.jitter * self.rng.f64();
        delay.saturating_add(SignedDuration::from_millis(extra as i64))
    }
}

fn has_futile_launches(pool: &NodePool) -> bool {
    pool.status
        .conditions
        .is_false(ConditionType::LaunchesEffective)
}
