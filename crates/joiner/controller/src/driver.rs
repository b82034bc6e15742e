//! The controller's main loop. Whatever happens becomes a step of the engine, and each action of
//! the engine becomes a task.

use std::sync::Arc;
use std::time::{Duration, Instant};

use futures::FutureExt;
use futures::future::{BoxFuture, OptionFuture};
use joiner_engine::{Action, Engine, Event, KubeEvent, Metric, NodeGauges, PodGauges};
use joiner_k8s_client::{Election, Leadership, LogOnChange, Term};
use joiner_model::Timestamp;
use joiner_model::metrics::{
    BuildInfo, ClusterStateSynced, ClusterStateUnsyncedTime, Gauge, LeaderElectionMasterStatus,
    RivalControllers,
};
use tokio::sync::mpsc;
use tokio::task::JoinSet;

use crate::Stopped;
use crate::executor::{ActionResult, Executor, TaskResult, elapsed, run_job};
use crate::metrics::{Metrics, ObjectGauges, reconciles};
use crate::server::LoopQuery;
use crate::watches::Watches;

/// Kubernetes Events are best effort, so new ones are dropped once this many are waiting.
const EVENT_BACKLOG: usize = 4096;
/// The timer does not count a suspension or a change of the clock, so the engine is asked again
/// this often.
const LONGEST_SLEEP: Duration = Duration::from_secs(10);

/// Runs `work` only while the leader's term lasts, if there is an election. It is boxed, since this
/// future would otherwise hold it three times over.
async fn fenced<T>(term: Option<Term>, work: BoxFuture<'_, T>) -> T {
    match term {
        Some(term) => term.fence(work).await,
        None => work.await,
    }
}

/// The engine, with the watches that feed it and the tasks that it waits for.
pub struct Driver {
    engine: Engine,
    watches: Watches,
    executor: Arc<Executor>,
    metrics: Metrics,
    has_pod_series: bool,
    tasks: JoinSet<TaskResult>,
    events: mpsc::Sender<(Option<Term>, KubeEvent)>,
    _recorder: tokio_util::task::AbortOnDropHandle<()>,
    election: Option<Election>,
    campaign: Option<BoxFuture<'static, Leadership>>,
    leadership: Option<Leadership>,
    started: bool,
    /// The other controller that the log last said this one is waiting for.
    awaited_controller: LogOnChange<String>,
    unsynced_since: Option<Instant>,
}

impl Driver {
    /// Without an election, the engine starts as soon as the first lists are in.
    pub fn new(
        engine: Engine,
        watches: Watches,
        executor: Executor,
        election: Option<Election>,
        has_pod_series: bool,
    ) -> Self {
        let executor = Arc::new(executor);
        let (events, mut waiting) = mpsc::channel::<(Option<Term>, KubeEvent)>(EVENT_BACKLOG);
        let recorder = executor.clone();
        let recorder = tokio::spawn(async move {
            while let Some((term, event)) = waiting.recv().await {
                fenced(term, recorder.record(event).boxed()).await;
            }
        });
        Self {
            engine,
            watches,
            executor,
            metrics: Metrics::default(),
            has_pod_series,
            tasks: JoinSet::new(),
            events,
            _recorder: tokio_util::task::AbortOnDropHandle::new(recorder),
            election,
            campaign: None,
            leadership: None,
            started: false,
            awaited_controller: LogOnChange::default(),
            unsynced_since: Some(Instant::now()),
        }
    }

    pub async fn run(
        mut self,
        mut queries: mpsc::Receiver<LoopQuery>,
        stop: impl Future<Output = ()>,
    ) -> Result<(), Stopped> {
        let mut stop = std::pin::pin!(stop);
        let mut timer = std::pin::pin!(tokio::time::sleep(LONGEST_SLEEP));
        let ended = loop {
            if let Err(stopped) = self.advance() {
                break Err(stopped);
            }
            let now = Timestamp::now();
            if self.engine.next_wake().is_some_and(|wake| wake <= now) {
                self.step(Event::Tick);
            }
            let wait = self
                .engine
                .next_wake()
                .map(|wake| wake.duration_since(now).try_into().unwrap_or_default());
            timer.as_mut().reset(
                tokio::time::Instant::now() + wait.unwrap_or(LONGEST_SLEEP).min(LONGEST_SLEEP),
            );
            // Answers go before changes, so that an interruption does not wait behind a flood of
            // pods.
            tokio::select! {
                biased;
                () = &mut stop => break Ok(()),
                Some(()) = OptionFuture::from(self.leadership.as_ref().map(Leadership::lost)) => break Err(Stopped::LeaseLost),
                Some(leadership) = OptionFuture::from(self.campaign.as_mut()) => self.win(leadership),
                Some(query) = queries.recv() => self.answer(query),
                Some(answer) = self.tasks.join_next() => match answer {
                    Ok(answer) => self.receive(answer),
                    // The engine would wait for that answer for ever. A new process starts from
                    // what is stored.
                    Err(error) => break Err(Stopped::Fault(error.to_string())),
                },
                events = self.watches.next() => events.into_iter().for_each(|event| self.step(event)),
                () = &mut timer => {}
            }
        };
        self.tasks.abort_all();
        if let Some(leadership) = self.leadership.filter(Leadership::is_held) {
            leadership.release().await;
        }
        ended
    }

    /// Takes the next step of starting up. Once the first lists are in and no other controller is
    /// left, it wins the Lease, lists again, and starts the engine.
    fn advance(&mut self) -> Result<(), Stopped> {
        if let Some(other) = self.watches.other_controllers().next() {
            if self.started || self.leadership.is_some() {
                return Err(Stopped::OtherController(other.to_owned()));
            }
            self.campaign = None;
            if self.awaited_controller.allows(other) {
                tracing::warn!(
                    "waiting, since {other}. Stop it or share its Lease; see also --ignore-rivals"
                );
            }
        } else if !self.started && self.campaign.is_none() && self.watches.is_fresh() {
            match self.election.clone() {
                Some(election) if self.leadership.is_none() => {
                    let lease = format!("{}/{}", election.namespace, election.name);
                    tracing::info!(lease, "waiting for the Lease");
                    self.campaign = Some(election.win().boxed());
                }
                _ => {
                    tracing::info!(cloud = self.executor.cloud.name(), "started");
                    self.started = true;
                    self.step(Event::Start);
                }
            }
        }
        let synced = self.watches.is_fresh() && !self.engine.cache_is_stale();
        if synced {
            self.unsynced_since = None;
        } else {
            self.unsynced_since.get_or_insert_with(Instant::now);
        }
        Ok(())
    }

    fn win(&mut self, leadership: Leadership) {
        self.campaign = None;
        self.leadership = Some(leadership);
        self.watches.refresh();
    }

    fn receive(&mut self, TaskResult { outcome, measured }: TaskResult) {
        measured
            .into_iter()
            .for_each(|metric| self.metrics.record(metric));
        let event = match outcome {
            ActionResult::Api(id, result) => {
                Event::Api(id, result.map(|objects| self.watches.decode(&objects)))
            }
            ActionResult::Cloud(id, reply) => Event::Cloud(id, reply),
            ActionResult::Inquiry(id, answer) => Event::Inquired(id, answer),
            ActionResult::Job(result) => Event::JobDone(result),
        };
        self.step(event);
    }

    fn step(&mut self, event: Event) {
        let (cause, start) = (reconciles::cause(&event), Instant::now());
        for action in self.engine.step(Timestamp::now(), event) {
            self.act(action);
        }
        // Until then the engine only fills its cache.
        if self.started {
            for metric in reconciles::measure(cause, elapsed(start)) {
                self.metrics.record(metric);
            }
        }
    }

    fn act(&mut self, action: Action) {
        let executor = self.executor.clone();
        let term = self.leadership.as_ref().map(Leadership::term);
        match action {
            Action::Api { id, call, urgent } => {
                self.tasks.spawn(fenced(
                    term,
                    async move { executor.call_api(id, call, urgent).await }.boxed(),
                ));
            }
            Action::Cloud { id, call } => {
                self.tasks.spawn(fenced(
                    term,
                    async move { executor.call_cloud(id, call).await }.boxed(),
                ));
            }
            Action::Inquire { id, inquiry } => {
                self.tasks.spawn(fenced(
                    term,
                    async move { executor.inquire(id, inquiry).await }.boxed(),
                ));
            }
            Action::Run(job) => {
                self.tasks
                    .spawn_blocking(move || run_job(executor.work, job));
            }
            Action::Record(event) => {
                tracing::debug!(object = %event.object, reason = event.reason, "{}", event.message);
                let _ = self.events.try_send((term, event));
            }
            Action::Measure(metric) => self.metrics.record(metric),
            Action::Decided(decision) => {
                let reason = decision.reason.as_str();
                let cost_change = (decision.cost_change * 1e6).round() / 1e6;
                let list = |names: &[String]| (!names.is_empty()).then(|| names.join(","));
                let launched = list(&decision.launched);
                let removed = list(&decision.removed);
                tracing::info!(
                    reason,
                    cost_change,
                    launched,
                    removed,
                    "{}",
                    decision.message
                );
            }
            Action::Warn(message) => tracing::warn!("{message}"),
        }
    }

    fn answer(&self, query: LoopQuery) {
        // The HTTP request may have been dropped, so a failed send is ignored.
        match query {
            LoopQuery::Unlisted(reply) => {
                let _ = reply.send(self.watches.unlisted());
            }
            LoopQuery::Scrape(reply) => {
                let index = self.engine.index();
                // A standby replica would count each pod a second time.
                let pods = (self.has_pod_series && self.started).then(|| PodGauges::of(index));
                let objects = ObjectGauges {
                    nodes: NodeGauges::of(index),
                    pods: pods.unwrap_or_default(),
                };
                let _ = reply.send(self.metrics.scrape(self.gauges(), objects));
            }
        }
    }

    fn gauges(&self) -> Vec<Metric> {
        let synced = self.unsynced_since.is_none();
        let unsynced = self
            .unsynced_since
            .map_or(0.0, |since| since.elapsed().as_secs_f64());
        let is_leading = self.leadership.as_ref().is_some_and(Leadership::is_held);
        let mut gauges = self.engine.gauges();
        gauges.extend([
            BuildInfo {
                version: concat!("joiner-", env!("CARGO_PKG_VERSION")),
            }
            .set_flag(true),
            ClusterStateSynced.set_flag(synced),
            ClusterStateUnsyncedTime.set(unsynced),
            RivalControllers.set(self.watches.other_controllers().count() as f64),
        ]);
        if let Some(election) = &self.election {
            gauges.push(
                LeaderElectionMasterStatus {
                    name: &election.name,
                }
                .set_flag(is_leading),
            );
        }
        gauges
    }
}
