//! The simulator's shell around the engine: it delivers events, carries out actions, and can crash
//! between any two of them.

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;

use joiner_engine::{Action, CallId, Config, Engine, Event, Job, JobResult};
use joiner_model::cloud::{CloudCall, CloudReply, Launch};
use joiner_model::interruption::Call;
use joiner_model::{ApiCall, ApiError, ApiResult, Kind, SignedDuration, Timestamp};

use super::Sim;
use crate::cluster::WatchEvent;
use crate::time::later;

const LONG_POLL: SignedDuration = SignedDuration::from_secs(20);
/// An engine that asks for more ticks than this without the clock moving is in a busy loop.
const MAX_TICKS_AT_ONCE: u32 = 100;

type Interceptor<Call, Reply> = Box<dyn FnMut(Timestamp, &Call) -> Option<Reply>>;
type ActionPredicate = Box<dyn FnMut(&Action) -> bool>;

/// The controller's process, and the hooks that tests have set on it.
#[derive(Default)]
pub struct ControllerProcess {
    engine: Option<Engine>,
    /// Goes up with each crash. A reply or event that was meant for an earlier process is dropped.
    incarnation: u64,
    starts_at: Option<Timestamp>,
    /// When the last watch event of each kind is delivered, so that a later one cannot overtake it.
    watched_until: BTreeMap<Kind, Timestamp>,
    /// The long polls of the interruption queue, with the times at which they give up.
    polls: VecDeque<(Timestamp, CallId, CloudCall)>,
    /// The time of the last tick, and how many ticks there have been at that time.
    ticks: (Timestamp, u32),
    crash_trigger: Option<ActionPredicate>,
    api: Option<Interceptor<ApiCall, ApiResult>>,
    cloud: Option<Interceptor<CloudCall, CloudReply>>,
    jobs: Option<Box<dyn FnMut(Job) -> JobResult>>,
    /// The last launch of each NodeClaim or shared fleet. It is kept only while the cloud is intercepted.
    launches: BTreeMap<String, Arc<Launch>>,
}

impl ControllerProcess {
    pub fn starting_at(start: Timestamp) -> Self {
        Self {
            starts_at: Some(start),
            ..Self::default()
        }
    }
}

impl Sim {
    /// Returns the engine, unless the controller is down.
    pub fn engine(&self) -> Option<&Engine> {
        self.controller.engine.as_ref()
    }

    /// Kills the controller. Calls that are on their way still take effect.
    pub fn crash(&mut self) {
        self.crash_for(self.delays.restart);
    }

    pub fn crash_for(&mut self, downtime: SignedDuration) {
        self.log.crashes += u64::from(self.controller.engine.take().is_some());
        self.log.note_outside(self.now, || {
            format!("the controller is down for {downtime:#}")
        });
        self.controller.incarnation += 1;
        self.controller.polls.clear();
        self.audit.forget_removals();
        self.controller.starts_at = Some(later(self.now, downtime));
    }

    /// Kills the controller once, in place of the first action that `trigger` picks.
    pub fn crash_before(&mut self, trigger: impl FnMut(&Action) -> bool + 'static) {
        self.controller.crash_trigger = Some(Box::new(trigger));
    }

    /// Answers calls in the API server's place, whenever `answer` gives a result.
    pub fn intercept_api(
        &mut self,
        answer: impl FnMut(Timestamp, &ApiCall) -> Option<ApiResult> + 'static,
    ) {
        self.controller.api = Some(Box::new(answer));
    }

    /// Answers calls in the cloud's place, whenever `answer` gives a reply. The instances in those
    /// replies boot and terminate like the simulated cloud's own.
    pub fn intercept_cloud(
        &mut self,
        answer: impl FnMut(Timestamp, &CloudCall) -> Option<CloudReply> + 'static,
    ) {
        self.controller.cloud = Some(Box::new(answer));
    }

    /// Gives the engine an event that nothing in the cluster has caused, such as a watch's failure.
    pub fn tell_engine(&mut self, event: Event) {
        self.step(event);
    }

    pub fn run_jobs_with(&mut self, run: impl FnMut(Job) -> JobResult + 'static) {
        self.controller.jobs = Some(Box::new(run));
    }

    fn wake(&self) -> Option<Timestamp> {
        let wake = self.engine()?.next_wake()?;
        let (when, count) = self.controller.ticks;
        Some(if count < MAX_TICKS_AT_ONCE {
            wake
        } else {
            wake.max(later(when, SignedDuration::from_secs(1)))
        })
    }

    fn poll_due(&self) -> Option<Timestamp> {
        let (gives_up, ..) = self.controller.polls.front()?;
        Some(
            self.cloud
                .next_message(self.now)
                .map_or(*gives_up, |message| message.min(*gives_up)),
        )
    }

    pub(super) fn controller_due(&self) -> Option<Timestamp> {
        [self.controller.starts_at, self.poll_due(), self.wake()]
            .into_iter()
            .flatten()
            .min()
    }

    /// Does one thing that is due in the controller. Returns whether there was any.
    pub(super) fn run_controller(&mut self) -> bool {
        let now = self.now;
        let is_due = |time: Option<Timestamp>| time.is_some_and(|time| time <= now);
        if is_due(self.controller.starts_at) {
            self.start_controller();
        } else if is_due(self.poll_due())
            && let Some((_, id, call)) = self.controller.polls.pop_front()
        {
            let reply = self.cloud.call(now, &call);
            self.deliver_after(
                self.controller.incarnation,
                self.delays.cloud,
                Event::Cloud(id, reply),
            );
        } else if is_due(self.wake()) {
            let (when, count) = self.controller.ticks;
            self.controller.ticks = (now, if when == now { count + 1 } else { 1 });
            if self.controller.ticks.1 == MAX_TICKS_AT_ONCE {
                self.violation("the engine keeps asking to be woken at once".into());
            }
            self.step(Event::Tick);
        } else {
            return false;
        }
        true
    }

    fn start_controller(&mut self) {
        let mut engine = Engine::new(Config {
            seed: self.rng.u64(..),
            ..self.config.clone()
        });
        let mut listed: Vec<_> = self.cluster.objects().cloned().collect();
        // The initial lists of a real controller's watches arrive in any order.
        let first = self.rng.usize(..=listed.len());
        listed.rotate_left(first);
        let events = listed.into_iter().map(Event::Applied).chain([Event::Start]);
        let actions = events
            .flat_map(|event| engine.step(self.now, event))
            .collect();
        self.controller.engine = Some(engine);
        self.controller.starts_at = None;
        self.carry_out(actions);
    }

    pub(super) fn send_to_watch(&mut self, change: WatchEvent) {
        if self.controller.engine.is_some() {
            let due = later(self.now, self.jittered(self.delays.watch));
            let due = *self
                .controller
                .watched_until
                .entry(change.key.kind)
                .and_modify(|last| *last = due.max(*last))
                .or_insert(due);
            let event = change
                .new
                .map_or(Event::Deleted(change.key), Event::Applied);
            self.deliver_after(
                self.controller.incarnation,
                due.duration_since(self.now),
                event,
            );
        }
    }

    fn deliver_after(&mut self, incarnation: u64, delay: SignedDuration, event: Event) {
        self.after(delay, move |sim| {
            if sim.controller.incarnation == incarnation {
                sim.step(event);
            }
        });
    }

    fn step(&mut self, event: Event) {
        if let Some(engine) = &mut self.controller.engine {
            let actions = engine.step(self.now, event);
            self.carry_out(actions);
        }
    }

    fn carry_out(&mut self, actions: Vec<Action>) {
        let incarnation = self.controller.incarnation;
        for action in actions {
            let is_call = matches!(action, Action::Api { .. } | Action::Cloud { .. });
            let triggered = self
                .controller
                .crash_trigger
                .take_if(|trigger| trigger(&action))
                .is_some();
            if triggered || (is_call && self.happens(self.faults.crashes)) {
                return self.crash();
            }
            self.log.note(self.now, &action);
            match action {
                Action::Api { id, call, .. } => {
                    if let ApiCall::CreateClaim(claim) = &call {
                        self.audit_launch(claim);
                    }
                    let delay = self.jittered(self.delays.api);
                    self.after(delay, move |sim| sim.serve_api(incarnation, id, &call));
                }
                Action::Cloud { id, call } => {
                    let delay = self.jittered(self.delays.cloud);
                    self.after(delay, move |sim| sim.serve_cloud(incarnation, id, call));
                }
                Action::Inquire { id, inquiry } => self.after(self.delays.api, move |sim| {
                    let answer = sim.answer_inquiry(inquiry);
                    sim.deliver_after(incarnation, sim.delays.api, Event::Inquired(id, answer));
                }),
                Action::Run(job) => {
                    let result = match &mut self.controller.jobs {
                        Some(run) => run(job),
                        None => job.run(),
                    };
                    self.deliver_after(incarnation, self.delays.job, Event::JobDone(result));
                }
                Action::Decided(decision) => self.audit_decision(&decision),
                _ => {}
            }
        }
    }

    fn serve_api(&mut self, incarnation: u64, id: CallId, call: &ApiCall) {
        let failed = |why: &str| Err(ApiError::Failed(why.into()));
        let result = match self
            .controller
            .api
            .as_mut()
            .and_then(|answer| answer(self.now, call))
        {
            Some(result) => result,
            None if self.happens(self.faults.api_errors) => failed("the API server is unavailable"),
            None => {
                let result = self.answer(call);
                if self.happens(self.faults.lost_api_replies) {
                    failed("the reply was lost")
                } else {
                    result
                }
            }
        };
        let delay = self.jittered(self.delays.api);
        self.deliver_after(incarnation, delay, Event::Api(id, result));
    }

    fn serve_cloud(&mut self, incarnation: u64, id: CallId, call: CloudCall) {
        if let CloudCall::Terminate { id } = &call {
            self.audit_termination(id);
        }
        let reply = match self.intercepted(&call) {
            Some(reply) => reply,
            None if matches!(call, CloudCall::Interruption(Call::Receive { .. })) => {
                if self.controller.incarnation == incarnation {
                    self.controller
                        .polls
                        .push_back((later(self.now, LONG_POLL), id, call));
                }
                return;
            }
            None => self.cloud.call(self.now, &call),
        };
        let delay = self.jittered(self.delays.cloud);
        self.deliver_after(incarnation, delay, Event::Cloud(id, reply));
    }

    fn intercepted(&mut self, call: &CloudCall) -> Option<CloudReply> {
        let reply = self.controller.cloud.as_mut()?(self.now, call)?;
        let launches = &mut self.controller.launches;
        if let CloudCall::Launch(launch) = call {
            launches.insert(launch.tag().1, launch.clone());
        }
        self.cloud.mirror(self.now, (call, &reply), |tag| {
            launches.get(tag).map(|launch| &**launch)
        });
        Some(reply)
    }
}
