//! A stand-in for EC2 and the interruption queue, which answers every call at once.
//!
//! A [`Machine`] here is a simulated EC2 instance together with the kubelet that runs on it.

mod classes;
mod evidence;
mod launch;
mod machine;
mod notices;

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use fastrand::Rng;
use joiner_model::cloud::{
    CloudCall, CloudError, CloudReply, ErrorKind, Instance, InstanceState, LaunchOutcome,
};
use joiner_model::{Catalog, Settings, SignedDuration, Timestamp, UnavailableOffering};
pub use machine::{BootStage, KubeletRegistration, Machine};
use serde::{Deserialize, Serialize};

use crate::time::{hours, later};

const STATE_VERSION: u32 = 1;
/// EC2 goes on listing a terminated instance for this long.
const TERMINATED_LISTED_FOR: SignedDuration = SignedDuration::from_hours(1);

/// How long each stage of a machine's life takes.
#[derive(Debug, Clone, Copy, PartialEq)]
pub struct Timing {
    /// The time from the launch until the Node exists.
    pub join: SignedDuration,
    /// The time from then until the Node is Ready.
    pub ready: SignedDuration,
    /// The time from then until its devices show and its startup taints are removed.
    pub settle: SignedDuration,
    pub shutdown: SignedDuration,
    /// Each of these is stretched at random, by up to this share.
    pub jitter: f64,
}

impl Default for Timing {
    fn default() -> Self {
        let seconds = SignedDuration::from_secs;
        Self {
            join: seconds(25),
            ready: seconds(12),
            settle: seconds(3),
            shutdown: seconds(30),
            jitter: 0.4,
        }
    }
}

/// The chances of what can go wrong, each from 0 to 1.
#[derive(Debug, Clone, Copy, Default, PartialEq)]
pub struct CloudFaults {
    /// The chance that a call is throttled, and has no effect.
    pub errors: f64,
    /// The chance that a fleet is created but throttled, so that it spends its token on nothing.
    pub throttled_fleets: f64,
    /// The chance that a fleet stops short after each of its instances.
    pub short_fleets: f64,
    /// The chance that a call takes effect, but its reply is lost.
    pub lost_replies: f64,
    /// The chance that a launch picks any of the listed offerings in place of the cheapest.
    pub other_type: f64,
    /// The chance that an instance runs but never joins the cluster.
    pub boot_failures: f64,
    pub repeated_messages: f64,
    /// For this long, a new instance is in no listing and cannot be tagged or terminated. Those of a
    /// shared fleet show one by one within that time.
    pub visibility_delay: SignedDuration,
}

/// The simulated cloud. Tests set its public fields to decide what goes wrong.
pub struct SimCloud {
    pub timing: Timing,
    pub faults: CloudFaults,
    /// The offerings that have no capacity.
    pub shortages: Vec<UnavailableOffering>,
    /// The instance types that are refused, whatever the capacity.
    pub refused_types: BTreeSet<String>,
    /// The instance types that launch but never join.
    pub unbootable_types: BTreeSet<String>,
    /// The ids of the zones that traffic is shifted away from.
    pub shifted_zones: BTreeSet<String>,
    /// The settings from which kubelets compute their allocatable.
    pub settings: Arc<Settings>,
    /// The allocatable bytes of memory by instance type, where the truth differs from the estimate.
    pub real_memory: BTreeMap<String, i64>,
    /// The EC2NodeClasses whose instances never join, each with what their boot logs say.
    pub broken_classes: BTreeMap<String, String>,
    pub catalog: Arc<Catalog>,
    zones: BTreeSet<String>,
    rng: Rng,
    state: State,
    /// The machines whose stage has changed since the last [`Self::advance`].
    changed: BTreeSet<String>,
}

/// The part of the cloud that is saved, so that it outlives a controller.
#[derive(Default, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", default)]
struct State {
    version: u32,
    machines: BTreeMap<String, Machine>,
    /// When each machine takes its next step.
    timers: BTreeSet<(Timestamp, String, Step)>,
    tokens: BTreeMap<String, launch::TokenUse>,
    launches: u64,
    /// The USD that was spent on machines that are no longer billed.
    paid: f64,
    classes: classes::Classes,
    notices: notices::Notices,
}

/// What a timer does to a machine.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
enum Step {
    Reach(BootStage),
    Reclaim,
    Stop,
    End,
    Forget,
}

/// Why a saved state cannot be restored.
#[derive(Debug, thiserror::Error)]
pub enum RestoreError {
    #[error("the simulated cloud's state is damaged: {0}")]
    Damaged(#[from] serde_json::Error),
    #[error(
        "the simulated cloud's state has version {0}, and this release reads version \
         {STATE_VERSION}"
    )]
    Version(u32),
}

impl SimCloud {
    pub fn new(catalog: Arc<Catalog>, seed: u64) -> Self {
        Self {
            timing: Timing::default(),
            faults: CloudFaults::default(),
            shortages: Vec::new(),
            refused_types: BTreeSet::new(),
            unbootable_types: BTreeSet::new(),
            shifted_zones: BTreeSet::new(),
            settings: Arc::default(),
            real_memory: BTreeMap::new(),
            broken_classes: BTreeMap::new(),
            zones: catalog
                .types
                .iter()
                .flat_map(|kind| &kind.zones)
                .cloned()
                .collect(),
            catalog,
            rng: Rng::with_seed(seed),
            state: State {
                version: STATE_VERSION,
                ..State::default()
            },
            changed: BTreeSet::new(),
        }
    }

    /// Returns the machines, client tokens and messages as JSON. Timing, faults and shortages are
    /// not saved.
    pub fn save(&self) -> String {
        serde_json::to_string(&self.state).expect("every map of the state has text keys")
    }

    /// Replaces the state with a saved one. The next [`Self::advance`] returns every machine.
    pub fn restore(&mut self, saved: &str) -> Result<(), RestoreError> {
        let state: State = serde_json::from_str(saved)?;
        if state.version != STATE_VERSION {
            return Err(RestoreError::Version(state.version));
        }
        self.changed = state.machines.keys().cloned().collect();
        self.state = state;
        Ok(())
    }

    pub fn call(&mut self, now: Timestamp, call: &CloudCall) -> CloudReply {
        self.run_timers(now);
        let launch = |outcome| CloudReply::Launch {
            outcome,
            waited: SignedDuration::ZERO,
        };
        let is_launch = matches!(call, CloudCall::Launch(_));
        if self.happens(self.faults.errors) {
            let error = throttled();
            return if is_launch {
                launch(LaunchOutcome::Refused {
                    error,
                    token_spent: false,
                })
            } else {
                CloudReply::Failed(error)
            };
        }
        let reply = self.answer(now, call).unwrap_or_else(CloudReply::Failed);
        if !self.happens(self.faults.lost_replies) {
            return reply;
        }
        let error = CloudError::new(ErrorKind::Unavailable, "Timeout", "the reply was lost");
        if is_launch {
            launch(LaunchOutcome::Unknown { error, sent: None })
        } else {
            CloudReply::Failed(error)
        }
    }

    fn answer(&mut self, now: Timestamp, call: &CloudCall) -> Result<CloudReply, CloudError> {
        Ok(match call {
            CloudCall::LoadCatalog => CloudReply::Catalog(self.catalog.clone()),
            CloudCall::ResolveClass(class, _) => CloudReply::Class(Box::new(self.resolve(class))),
            CloudCall::Launch(launch) => CloudReply::Launch {
                outcome: self.launch(now, launch),
                waited: SignedDuration::ZERO,
            },
            CloudCall::FindInstance { claim } => {
                self.list(now, |instance| instance.claim() == Some(claim))
            }
            CloudCall::FindFleet { token } => {
                self.list(now, |instance| instance.fleet_token() == Some(token))
            }
            CloudCall::DescribeInstance { id } => CloudReply::Instances(
                self.visible(now, id)
                    .map(|found| found.instance.clone())
                    .into_iter()
                    .collect(),
            ),
            CloudCall::ListInstances => self.list(now, |instance| {
                instance.pool().is_some() && instance.state != InstanceState::Terminated
            }),
            CloudCall::TagInstance { id, tags } => {
                self.visible(now, id)?.instance.tags.extend(tags.clone());
                CloudReply::Done
            }
            CloudCall::Terminate { id } => {
                self.visible(now, id)?;
                self.terminate(now, id);
                CloudReply::Terminating(self.visible(now, id)?.instance.state)
            }
            CloudCall::Gather { id, .. } => {
                CloudReply::CloudEvidence(Box::new(self.gather(now, id)))
            }
            CloudCall::Interruption(call) => {
                CloudReply::Interruption(self.answer_interruption(now, call))
            }
            CloudCall::Preflight(_) => CloudReply::Preflight(Vec::new()),
            CloudCall::ReleaseClass(_)
            | CloudCall::DeleteUnusedTemplates
            | CloudCall::DeleteUnusedProfiles { .. } => CloudReply::Done,
        })
    }

    fn list(&self, now: Timestamp, wanted: impl Fn(&Instance) -> bool) -> CloudReply {
        let listed = self
            .machines()
            .filter(|machine| machine.visible_from <= now && wanted(&machine.instance));
        CloudReply::Instances(listed.map(|machine| machine.instance.clone()).collect())
    }

    fn visible(&mut self, now: Timestamp, id: &str) -> Result<&mut Machine, CloudError> {
        self.state
            .machines
            .get_mut(id)
            .filter(|machine| machine.visible_from <= now)
            .ok_or_else(|| {
                let message = format!("The instance ID '{id}' does not exist");
                CloudError::new(ErrorKind::NotFound, "InvalidInstanceID.NotFound", message)
            })
    }

    /// Iterates over all machines, including those that were terminated in the last hour.
    pub fn machines(&self) -> impl Iterator<Item = &Machine> {
        self.state.machines.values()
    }

    pub fn machine(&self, id: &str) -> Option<&Machine> {
        self.state.machines.get(id)
    }

    /// Iterates over the machines that are being paid for.
    pub fn running(&self) -> impl Iterator<Item = &Machine> {
        self.machines()
            .filter(|machine| machine.billed_from.is_some())
    }

    /// Returns how many machines have been launched so far.
    pub fn launches(&self) -> u64 {
        self.state.launches
    }

    pub fn hourly_cost(&self) -> f64 {
        self.running().fold(0.0, |sum, machine| sum + machine.price)
    }

    /// Returns the USD that has been spent so far.
    pub fn total_cost(&self, now: Timestamp) -> f64 {
        self.running()
            .fold(self.state.paid, |sum, machine| sum + machine.owed(now))
    }

    /// Adds a machine that was not launched through a call.
    pub fn add_machine(&mut self, machine: Machine) {
        self.changed.insert(machine.instance.id.clone());
        self.state
            .machines
            .insert(machine.instance.id.clone(), machine);
    }

    /// Lets time pass, and returns the ids of the machines whose stage has changed since it was
    /// last called.
    pub fn advance(&mut self, now: Timestamp) -> Vec<String> {
        self.run_timers(now);
        std::mem::take(&mut self.changed).into_iter().collect()
    }

    /// Returns when the next timer is due. A call can also change a machine, at once.
    pub fn next_change(&self) -> Option<Timestamp> {
        self.state.timers.first().map(|(due, ..)| *due)
    }

    /// Shuts a machine down, as a call or someone at the console would.
    pub fn terminate(&mut self, now: Timestamp, id: &str) {
        if self.power_off(now, id, InstanceState::ShuttingDown) {
            let delay = self.stretched(self.timing.shutdown);
            self.after(now, delay, id, Step::End);
        }
    }

    /// Moves an instance to a state in which it does not run, and returns whether that changed it.
    fn power_off(&mut self, now: Timestamp, id: &str, state: InstanceState) -> bool {
        let Some(machine) = self.state.machines.get_mut(id) else {
            return false;
        };
        if machine.instance.state.is_ending() || machine.instance.state == state {
            return false;
        }
        self.state.paid += machine.owed(now);
        machine.billed_from = None;
        machine.stage = BootStage::Off;
        machine.instance.state = state;
        self.changed.insert(id.to_owned());
        self.announce_power_off(now, id, state);
        true
    }

    fn after(&mut self, now: Timestamp, delay: SignedDuration, id: &str, step: Step) {
        self.state
            .timers
            .insert((later(now, delay), id.to_owned(), step));
    }

    fn run_timers(&mut self, now: Timestamp) {
        while self.next_change().is_some_and(|due| due <= now)
            && let Some((due, id, step)) = self.state.timers.pop_first()
        {
            self.take_step(due, &id, step);
        }
    }

    fn take_step(&mut self, now: Timestamp, id: &str, step: Step) {
        let Some(machine) = self.state.machines.get_mut(id) else {
            return;
        };
        match step {
            Step::Reach(_) if machine.stage == BootStage::Off => {}
            Step::Reach(stage) => {
                machine.stage = stage;
                machine.since = now;
                machine.instance.state = InstanceState::Running;
                self.changed.insert(id.to_owned());
                let (next, delay) = match stage {
                    BootStage::Joined => (BootStage::Ready, self.timing.ready),
                    BootStage::Ready => (BootStage::Settled, self.timing.settle),
                    _ => return,
                };
                let delay = self.stretched(delay);
                self.after(now, delay, id, Step::Reach(next));
            }
            Step::Reclaim => {
                machine.reclaimed = machine.billed_from.is_some();
                self.terminate(now, id);
            }
            Step::Stop => {
                self.power_off(now, id, InstanceState::Stopped);
            }
            Step::End => {
                machine.instance.state = InstanceState::Terminated;
                self.changed.insert(id.to_owned());
                self.after(now, TERMINATED_LISTED_FOR, id, Step::Forget);
            }
            Step::Forget => {
                self.state.tokens.remove(&machine.token);
                self.state.machines.remove(id);
            }
        }
    }

    fn happens(&mut self, chance: f64) -> bool {
        chance > 0.0 && self.rng.f64() < chance
    }

    fn stretched(&mut self, delay: SignedDuration) -> SignedDuration {
        let milliseconds =
            delay.as_secs_f64() * 1000.0 * (1.0 + self.timing.jitter * self.rng.f64());
        SignedDuration::from_millis(milliseconds as i64)
    }
}

fn throttled() -> CloudError {
    CloudError::new(
        ErrorKind::Throttled,
        "RequestLimitExceeded",
        "Request limit exceeded.",
    )
}

impl Machine {
    fn owed(&self, now: Timestamp) -> f64 {
        self.billed_from
            .map_or(0.0, |from| self.price * hours(from, now))
    }
}
