//! The loop: whatever happens becomes a step of the engine, and each of its actions a task.

use std::sync::Arc;
use std::time::{Duration, Instant};

use futures::FutureExt;
use futures::future::{BoxFuture, OptionFuture};
use joiner_cluster::{Election, Leadership, Term};
use joiner_engine::{Action, Engine, Event, KubeEvent, Metric, MetricValue};
use joiner_model::Timestamp;
use tokio::sync::mpsc;
use tokio::task::JoinSet;

use crate::Stopped;
use crate::metrics::{Metrics, metric};
use crate::outside::{Answer, Outcome, Outside, run_job};
use crate::server::Question;
use crate::watches::Watches;

/// Events are a courtesy: past this many waiting, new ones are dropped.
const EVENT_BACKLOG: usize = 4096;
/// The timer does not count a suspension or a change of the clock, so the engine is asked again this often.
const LONGEST_SLEEP: Duration = Duration::from_secs(10);

pub struct Driver {
    engine: Engine,
    watches: Watches,
    outside: Arc<Outside>,
    metrics: Metrics,
    answers: JoinSet<Answer>,
    events: mpsc::Sender<(Option<Term>, KubeEvent)>,
    _recorder: tokio_util::task::AbortOnDropHandle<()>,
    /// Until the first lists are in, this process does not stand for election.
    candidacy: Option<Option<Election>>,
    campaign: Option<BoxFuture<'static, Leadership>>,
    leadership: Option<Leadership>,
    lease: Option<String>,
    began: Instant,
}

impl Driver {
    /// Without an election, the engine starts as soon as the first lists are in.
    pub fn new(engine: Engine, watches: Watches, outside: Outside, election: Option<Election>) -> Self {
        let outside = Arc::new(outside);
        let (events, mut waiting) = mpsc::channel::<(Option<Term>, KubeEvent)>(EVENT_BACKLOG);
        let recorder = outside.clone();
        let recorder = tokio::spawn(async move {
            while let Some((term, event)) = waiting.recv().await {
                recorder.record(term.as_ref(), event).await;
            }
        });
        Self {
            engine,
            watches,
            outside,
            metrics: Metrics::default(),
            answers: JoinSet::new(),
            events,
            _recorder: tokio_util::task::AbortOnDropHandle::new(recorder),
            lease: election.as_ref().map(|election| election.name.clone()),
            candidacy: Some(election),
            campaign: None,
            leadership: None,
            began: Instant::now(),
        }
    }

    pub async fn run(
        mut self,
        mut questions: mpsc::Receiver<Question>,
        stop: impl Future<Output = ()>,
    ) -> Result<(), Stopped> {
        let mut stop = std::pin::pin!(stop);
        let mut timer = std::pin::pin!(tokio::time::sleep(LONGEST_SLEEP));
        let ended = loop {
            let now = Timestamp::now();
            if self.engine.next_wake().is_some_and(|wake| wake <= now) {
                self.step(Event::Tick);
            }
            let wait = self.engine.next_wake().map(|wake| wake.duration_since(now).try_into().unwrap_or_default());
            timer.as_mut().reset(tokio::time::Instant::now() + wait.unwrap_or(LONGEST_SLEEP).min(LONGEST_SLEEP));
            // Answers go before changes, so that an interruption does not wait behind a flood of pods.
            tokio::select! {
                biased;
                () = &mut stop => break Ok(()),
                Some(()) = OptionFuture::from(self.leadership.as_ref().map(Leadership::lost)) => break Err(Stopped::LeaseLost),
                Some(leadership) = OptionFuture::from(self.campaign.as_mut()) => self.lead(Some(leadership)),
                Some(question) = questions.recv() => self.answer(question),
                Some(answer) = self.answers.join_next() => match answer {
                    Ok(answer) => self.receive(answer),
                    // The engine would wait for that answer for ever. A new process starts from what is stored.
                    Err(error) => break Err(Stopped::Fault(error.to_string())),
                },
                events = self.watches.next() => {
                    events.into_iter().for_each(|event| self.step(event));
                    self.stand_once_listed();
                }
                () = &mut timer => {}
            }
        };
        self.answers.abort_all();
        if let Some(leadership) = self.leadership.filter(Leadership::is_held) {
            leadership.release().await;
        }
        ended
    }

    fn stand_once_listed(&mut self) {
        match self.candidacy.take_if(|_| self.watches.unlisted().is_empty()) {
            Some(Some(election)) => {
                tracing::info!(lease = format!("{}/{}", election.namespace, election.name), "waiting for the Lease");
                self.campaign = Some(election.win().boxed());
            }
            Some(None) => self.lead(None),
            None => {}
        }
    }

    fn lead(&mut self, leadership: Option<Leadership>) {
        tracing::info!(cloud = self.outside.cloud.name(), "started");
        (self.campaign, self.leadership) = (None, leadership);
        self.step(Event::Start);
    }

    fn receive(&mut self, Answer { outcome, measured }: Answer) {
        measured.into_iter().for_each(|metric| self.metrics.record(metric));
        let event = match outcome {
            Outcome::Api(id, result) => Event::Api(id, result.map(|objects| self.watches.decode(&objects))),
            Outcome::Cloud(id, reply) => Event::Cloud(id, reply),
            Outcome::Job(result) => Event::JobDone(result),
        };
        self.step(event);
    }

    fn step(&mut self, event: Event) {
        for action in self.engine.step(Timestamp::now(), event) {
            self.act(action);
        }
    }

    fn act(&mut self, action: Action) {
        let (outside, term) = (self.outside.clone(), self.leadership.as_ref().map(Leadership::term));
        match action {
            Action::Api { id, call, urgent } => {
                self.answers.spawn(async move { outside.call_api(term.as_ref(), id, call, urgent).await });
            }
            Action::Cloud { id, call } => {
                self.answers.spawn(async move { outside.call_cloud(term.as_ref(), id, call).await });
            }
            Action::Run(job) => {
                self.answers.spawn_blocking(move || run_job(outside.work, job));
            }
            Action::Record(event) => {
                tracing::debug!(object = %event.object, reason = event.reason, "{}", event.message);
                let _ = self.events.try_send((term, event));
            }
            Action::Measure(metric) => self.metrics.record(metric),
            Action::Decided(decision) => {
                let (reason, cost_change) = (decision.reason, (decision.cost_change * 1e6).round() / 1e6);
                let list = |names: &[String]| (!names.is_empty()).then(|| names.join(","));
                let (launched, removed) = (list(&decision.launched), list(&decision.removed));
                tracing::info!(reason, cost_change, launched, removed, "{}", decision.message);
            }
            Action::Warn(message) => tracing::warn!("{message}"),
        }
    }

    fn answer(&self, question: Question) {
        // Whoever asked may have given up.
        match question {
            Question::Unlisted(reply) => drop(reply.send(self.watches.unlisted())),
            Question::Scrape(reply) => drop(reply.send(self.metrics.scrape(self.gauges()))),
        }
    }

    fn gauges(&self) -> Vec<Metric> {
        let synced = self.watches.unlisted().is_empty();
        let flag = |is: bool| MetricValue::Gauge(u8::from(is).into());
        let unsynced = if synced { 0.0 } else { self.began.elapsed().as_secs_f64() };
        let leading = flag(self.leadership.is_some());
        let mut gauges = self.engine.gauges();
        gauges.extend([
            metric("karpenter_build_info", &[("version", concat!("joiner-", env!("CARGO_PKG_VERSION")))], flag(true)),
            metric("karpenter_cluster_state_synced", &[], flag(synced)),
            metric("karpenter_cluster_state_unsynced_time_seconds", &[], MetricValue::Gauge(unsynced)),
        ]);
        gauges
            .extend(self.lease.iter().map(|name| metric("leader_election_master_status", &[("name", name)], leading)));
        gauges
    }
}
