//! Application Signals. SDKs count latency, errors and faults; the agent names, limits and forwards them.
//!
//! ```text
//! point ──> environment, callee's workload ──> keep, drop ──> replace ──> limiter ──> record
//! ```

pub mod dimensions;

mod limiter;
mod points;
mod records;
mod rules;
mod runtime;
pub mod workloads;

use std::collections::BTreeSet;
use std::hash::BuildHasher;
use std::num::NonZeroUsize;
use std::sync::{Arc, Mutex};
use std::time::Instant;

use joiner_agent_base::config::signal_rules::Dimension;
use joiner_agent_base::config::traces;
use joiner_agent_base::delivery::batch::Destination;
use joiner_agent_base::emf::{MetricSink, MetricValue};
use joiner_agent_base::entity::{EntityStore, ServiceIdentity};
use joiner_agent_base::listen::Refusal;
use joiner_agent_base::sync::lock;
use lru::LruCache;
use opentelemetry_proto::tonic::common::v1::KeyValue;
use xxhash_rust::xxh3::Xxh3DefaultBuilder;

use self::dimensions::Dimensions;
use self::limiter::Limiter;
use self::points::{Metric, Point};
use self::records::{Records, Series};
use self::workloads::Workloads;
use crate::attributes::{Attributes, Key, pairs, scalar};
use crate::otlp::{Encoding, METRICS};
use crate::tally::Tally;

pub const LOG_GROUP: &str = "/aws/application-signals/data";
const DEFAULT_THRESHOLD: usize = 500;
/// Beyond this, a resource's records are sent before all of its points have been read.
const GATHERED_BYTES: usize = 2 << 20;
const RUNNING_TOTALS: NonZeroUsize = NonZeroUsize::new(8192).unwrap();
const POINTS_IN_A_TURN: usize = 128;

pub struct Signals {
    pub workloads: Workloads,
    settings: traces::SignalsConfig,
    entities: EntityStore,
    limiter: Mutex<Limiter>,
    /// The last value of each counter that is sent as a running total.
    totals: Mutex<LruCache<u64, f64>>,
    sink: MetricSink,
    destination: Arc<Destination>,
    tally: Arc<Tally>,
}

impl Signals {
    pub fn new(
        settings: traces::SignalsConfig,
        entities: EntityStore,
        workloads: Workloads,
        (sink, destination): (MetricSink, Arc<Destination>),
        tally: Arc<Tally>,
    ) -> Self {
        let threshold = settings.limiter.drop_threshold.map_or(DEFAULT_THRESHOLD, |count| count.get() as usize);
        let limiter = Mutex::new(Limiter::new(threshold, settings.limiter.rotation(), Instant::now()));
        let totals = Mutex::new(LruCache::sparse(RUNNING_TOTALS));
        Self { workloads, settings, entities, limiter, totals, sink, destination, tally }
    }

    /// Gives a span the names that its metrics have.
    pub fn name_span<'a>(&self, dimensions: &mut Dimensions<'a>, identity: &'a ServiceIdentity) {
        self.locate(dimensions, identity);
        rules::replace(&self.settings.rules, dimensions);
    }

    fn locate<'a>(&self, dimensions: &mut Dimensions<'a>, identity: &'a ServiceIdentity) {
        if identity.stated_environment.is_some() || dimensions.get(Dimension::Environment).is_none() {
            dimensions.set(Dimension::Environment, &*identity.environment);
        }
        if let Some(workload) = self.workloads.find(dimensions) {
            if dimensions.get(Dimension::RemoteEnvironment).is_none() {
                dimensions.set(Dimension::RemoteEnvironment, self.entities.environment(&workload.namespace));
            }
            dimensions.set(Dimension::RemoteService, workload.name);
        }
    }

    /// Returns how many points could not be read.
    pub async fn export(&self, encoding: Encoding, request: &[u8]) -> Result<usize, Refusal> {
        // One for all points, or a tick of the clock would split the records of those that state no usable time.
        let now = jiff::Timestamp::now().as_second();
        let mut rejected = 0;
        let mut reject = |refusal: Refusal| {
            rejected += 1;
            self.tally.drop_point(refusal.name(), "a resource, metric or point cannot be read");
        };
        for group in &encoding.groups(request, METRICS)? {
            let Ok(resource) = group.resource(encoding).map_err(&mut reject) else { continue };
            self.look_up(encoding, &group.items).await;
            let identity = crate::resource::identify(&self.entities, &resource);
            let mut records = Records::default();
            for metric in &group.items {
                let Ok(Some(metric)) = Metric::read(encoding, metric).map_err(&mut reject) else { continue };
                for (number, point) in metric.points.iter().enumerate() {
                    metric
                        .point(point)
                        .map_or_else(&mut reject, |point| self.gather(&metric, point, now, &identity, &mut records));
                    if records.bytes > GATHERED_BYTES {
                        self.send(&mut records, &identity, &resource).await;
                    }
                    pace(number).await;
                }
            }
            self.send(&mut records, &identity, &resource).await;
        }
        Ok(rejected)
    }

    async fn look_up(&self, encoding: Encoding, metrics: &[&[u8]]) {
        let mut unknown = BTreeSet::new();
        for metric in metrics {
            let Ok(Some(metric)) = Metric::read(encoding, metric) else { continue };
            for (number, point) in metric.points.iter().enumerate() {
                if let Ok(point) = metric.point(point) {
                    let dimensions = Dimensions::take_from(&Attributes::new(&point.attributes));
                    unknown.extend(self.workloads.unknown(&dimensions).map(str::to_owned));
                }
                pace(number).await;
            }
        }
        self.workloads.look_up(unknown).await;
    }

    fn gather(&self, metric: &Metric, mut point: Point, now: i64, identity: &ServiceIdentity, records: &mut Records) {
        let reading = point.reading.take();
        let attributes = Attributes::new(&point.attributes);
        let red = ["Latency", "Error", "Fault"].into_iter().find(|name| name.eq_ignore_ascii_case(&metric.name));
        let (names, source, mut dimensions) = match red {
            Some(name) => (vec![name], source(&attributes), Dimensions::take_from(&attributes)),
            None => (runtime::names(&metric.name, &point.attributes), Some("RuntimeMetric"), Dimensions::default()),
        };
        let Some(source) = source.filter(|_| !names.is_empty()) else { return self.tally.skip_point("unknown") };
        let Some(reading) = reading.and_then(|reading| self.change(metric, &point, reading, identity)) else { return };
        if let (None, Some(service)) = (dimensions.get(Dimension::Service), &identity.service) {
            dimensions.set(Dimension::Service, &**service);
        }
        self.locate(&mut dimensions, identity);
        if rules::drops(&self.settings.rules, &dimensions) {
            return self.tally.skip_point("rule");
        }
        // What a rule has singled out is not the limiter's to fold.
        let chosen =
            rules::keeps(&self.settings.rules, &dimensions) | rules::replace(&self.settings.rules, &mut dimensions);
        if !dimensions.are_legal() {
            return self.tally.drop_point("not_ascii", "CloudWatch takes only printable ASCII in a dimension");
        }
        let is_whole = red.is_some() && (chosen || !self.fold(&mut dimensions));
        let extra = if is_whole { records::extra_fields(&attributes) } else { Vec::new() };
        let seconds = usable_time(point.nanoseconds, now);
        let series = Series { seconds, source, dimensions: dimensions.into_owned(), extra };
        for name in names {
            if !records.add(series.clone(), name, metric.unit, reading.clone()) {
                self.tally.drop_point("malformed", "one metric comes in two kinds");
            }
        }
    }

    /// CloudWatch adds readings up, so a running total becomes its growth. The first one only sets the base.
    fn change(
        &self,
        metric: &Metric,
        point: &Point,
        reading: MetricValue,
        identity: &ServiceIdentity,
    ) -> Option<MetricValue> {
        match reading {
            reading if !metric.is_running_total => Some(reading),
            MetricValue::Number(total) => {
                let labels: BTreeSet<_> = pairs(&point.attributes).map(|(key, value)| (key, scalar(value))).collect();
                let sender = (&identity.service, &identity.pod, point.start_nanoseconds);
                let last =
                    lock(&self.totals).put(Xxh3DefaultBuilder.hash_one((sender, &metric.name, labels)), total)?;
                Some(MetricValue::Number(if total >= last { total - last } else { total }))
            }
            _ => {
                self.tally.drop_point("cumulative", "histograms must have delta temporality");
                None
            }
        }
    }

    fn fold(&self, dimensions: &mut Dimensions) -> bool {
        let limiter = &self.settings.limiter;
        let original = limiter.log_dropped_metrics.then(|| dimensions.clone());
        let folded = !limiter.disabled && lock(&self.limiter).fold(dimensions, Instant::now());
        if folded {
            self.tally.folded_points.inc();
            original
                .inspect(|original| tracing::debug!("the limiter folded {:?}", original.iter().collect::<Vec<_>>()));
        }
        folded
    }

    async fn send(&self, records: &mut Records, identity: &ServiceIdentity, resource: &[KeyValue]) {
        let mut common = self.entities.fields(identity);
        common.extend(identity.pod.clone().map(|pod| ("K8s.Pod", pod)));
        common.push(("Telemetry.SDK", records::sdk(resource)));
        common.push(("Telemetry.Agent", concat!("joiner-agent/", env!("CARGO_PKG_VERSION")).to_owned()));
        common.push(("Version", "1".to_owned()));
        let entity = self.entities.entity(identity);
        let destination =
            entity.map_or_else(|| self.destination.clone(), |entity| self.destination.with_entity(entity));
        for (number, record) in records.finish(&common).enumerate() {
            self.sink.room().await;
            self.sink.send(&destination, record);
            pace(number).await;
        }
    }
}

/// Gives the other listeners a turn now and then.
async fn pace(number: usize) {
    if number % POINTS_IN_A_TURN == POINTS_IN_A_TURN - 1 {
        tokio::task::yield_now().await;
    }
}

/// In seconds. A time that CloudWatch would refuse becomes the present.
fn usable_time(nanoseconds: u64, now: i64) -> i64 {
    let stated = (nanoseconds / 1_000_000_000) as i64;
    if (-13 * 24 * 3600..3600).contains(&(stated - now)) { stated } else { now }
}

/// `Telemetry.Source`
fn source(attributes: &Attributes) -> Option<&'static str> {
    match attributes.take_text(Key::SpanKind)? {
        "SERVER" => Some("ServerSpan"),
        "LOCAL_ROOT" => Some("LocalRootSpan"),
        "CLIENT" => Some("ClientSpan"),
        "PRODUCER" => Some("ProducerSpan"),
        "CONSUMER" => Some("ConsumerSpan"),
        _ => None,
    }
}
