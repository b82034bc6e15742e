//! StatsD, with DogStatsD's and Telegraf's tags, under the names and dimensions that the CloudWatch agent gives it.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::sync::Mutex;
use std::time::Duration;

use joiner_agent_base::config::metrics::Statsd;
use joiner_agent_base::context::AgentContext;
use joiner_agent_base::delivery::batch::Destination;
use joiner_agent_base::emf::{EmfFormat, EmfRecord, MetricSink, MetricValue, is_name};
use joiner_agent_base::listen::{self, ListenAddress, ListenerLimits, RateLimiter, Refusal};
use joiner_agent_base::sync::lock;
use joiner_k8s_client::json::text;

use crate::{now_millis, surroundings};

const NAME: &str = "statsd";
const PORT: u16 = 8125;
const LIMITS: ListenerLimits =
    ListenerLimits { max_bytes: 32 << 10, messages_per_second: 50_000, bytes_per_second: 8 << 20, connections: 0 };
/// Of all the series of one interval, and of their records.
const MEMORY_BYTES: usize = 4 << 20;
const QUEUE_BYTES: usize = 1 << 20;
const SERIES_BYTES: usize = 200;
const TAG_BYTES: usize = 80;
const BUCKET_BYTES: usize = 48;
/// CloudWatch's 30, less those that the agent adds.
const MAX_TAGS: usize = 27;
/// Neighbouring buckets of a timer differ by a tenth.
const BUCKET_RATIO: f64 = 1.1;
const LARGEST: f64 = 1e100;

/// In order of their keys.
type Tags = Vec<(String, String)>;

#[derive(Clone, Copy, Debug, PartialEq)]
enum Update<'a> {
    Count(f64),
    Gauge(f64),
    Adjust(f64),
    Member(&'a str),
    /// With its weight.
    Sample(f64, f64),
}

enum Aggregate {
    Number(f64),
    Members(HashSet<u64>),
    /// Each bucket has the sum and the weight of its samples.
    Samples {
        buckets: BTreeMap<(bool, i32), (f64, f64)>,
        min: f64,
        max: f64,
    },
}

impl Aggregate {
    fn new(update: Update) -> Self {
        match update {
            Update::Member(_) => Self::Members(HashSet::new()),
            Update::Sample(value, _) => Self::Samples { buckets: BTreeMap::new(), min: value, max: value },
            _ => Self::Number(0.0),
        }
    }

    fn entries(&self) -> usize {
        match self {
            Self::Number(_) => 0,
            Self::Members(members) => members.len(),
            Self::Samples { buckets, .. } => buckets.len(),
        }
    }

    /// Returns false if that would take memory, and there is no `room`.
    fn apply(&mut self, update: Update, room: bool) -> bool {
        match (self, update) {
            (Self::Number(number), Update::Count(value) | Update::Adjust(value)) => *number += value,
            (Self::Number(number), Update::Gauge(value)) => *number = value,
            (Self::Members(members), Update::Member(member)) => {
                let member = xxhash_rust::xxh3::xxh3_64(member.as_bytes());
                return members.contains(&member) || room && members.insert(member);
            }
            (Self::Samples { buckets, min, max }, Update::Sample(value, weight)) => {
                let bucket = (value < 0.0, value.abs().log(BUCKET_RATIO).floor() as i32);
                if !room && !buckets.contains_key(&bucket) {
                    return false;
                }
                let (sum, count) = buckets.entry(bucket).or_default();
                *sum += value * weight;
                *count += weight;
                *min = min.min(value);
                *max = max.max(value);
            }
            _ => return false,
        }
        true
    }

    fn into_reading(self) -> MetricValue {
        match self {
            Self::Number(number) => number.into(),
            Self::Members(members) => (members.len() as f64).into(),
            Self::Samples { buckets, min, max } => {
                let sum = buckets.values().map(|(sum, _)| sum).sum();
                let buckets = buckets.into_values().map(|(sum, count)| (sum / count, count)).collect();
                MetricValue::Distribution { buckets, sum, min, max }
            }
        }
    }
}

/// `NAME[,TAG=VALUE...]:VALUE|TYPE[|@RATE][|#TAG:VALUE,...]`
fn parse(line: &str) -> Option<(&str, Tags, Update<'_>)> {
    let mut fields = line.split('|');
    let ((bucket, value), kind) = (fields.next()?.split_once(':')?, fields.next()?);
    let mut bucket = bucket.split(',');
    let name = bucket.next()?;
    let mut rate = 1.0;
    let mut tags: Vec<_> = bucket.map(|tag| tag.split_once('=')).collect::<Option<_>>()?;
    for field in fields {
        if let Some(text) = field.strip_prefix('@') {
            rate = text.parse().ok().filter(|rate| (1e-9..=1.0).contains(rate))?;
        } else if let Some(list) = field.strip_prefix('#') {
            let named = list.split(',').filter(|tag| !tag.is_empty());
            tags.extend(named.map(|tag| tag.split_once(':').unwrap_or((tag, ""))));
        }
    }
    let number = || value.parse().ok().filter(|number: &f64| number.abs() < LARGEST);
    let (kind, update) = match kind {
        "c" => ("counter", Update::Count(number()? / rate)),
        "g" if value.starts_with(['+', '-']) => ("gauge", Update::Adjust(number()?)),
        "g" => ("gauge", Update::Gauge(number()?)),
        "s" => ("set", Update::Member(value)),
        "ms" => ("timing", Update::Sample(number()?, 1.0 / rate)),
        "h" | "d" => ("histogram", Update::Sample(number()?, 1.0 / rate)),
        _ => return None,
    };
    tags.push(("metric_type", kind));
    let usable =
        is_name(name) && tags.len() <= MAX_TAGS + 1 && tags.iter().all(|(key, _)| is_name(key) && *key != name);
    let owned = |(key, value): (&str, &str)| {
        (key.to_owned(), if value.trim().is_empty() { "<empty>" } else { value }.to_owned())
    };
    usable.then(|| (name, BTreeMap::from_iter(tags).into_iter().map(owned).collect(), update))
}

/// The series of one interval.
#[derive(Default)]
pub struct Aggregator {
    series: HashMap<(String, Tags), Aggregate>,
    bytes: usize,
}

/// How series become records.
#[derive(Default)]
pub struct Naming {
    pub namespace: String,
    /// Takes the place of the dots in a name.
    pub separator: String,
    /// Dimensions of every series.
    pub common: Tags,
    /// Further dimension sets.
    pub rollups: Vec<Vec<String>>,
    pub high_resolution: bool,
}

impl Aggregator {
    /// Takes a datagram. A line that is refused does not cost the others.
    pub fn take(&mut self, datagram: &[u8], mut refuse: impl FnMut(Refusal)) {
        for line in datagram.split(|byte| *byte == b'\n').map(<[u8]>::trim_ascii).filter(|line| !line.is_empty()) {
            match str::from_utf8(line).ok().and_then(parse) {
                Some((name, tags, update)) => {
                    if !self.apply((name.to_owned(), tags), update) {
                        refuse(Refusal::Series);
                    }
                }
                None => refuse(Refusal::Malformed),
            }
        }
    }

    fn apply(&mut self, key: (String, Tags), update: Update) -> bool {
        let room = self.bytes < MEMORY_BYTES;
        if !room && !self.series.contains_key(&key) {
            return false;
        }
        let aggregate = self.series.entry(key).or_insert_with_key(|(name, tags)| {
            let tags = tags.iter().map(|(key, value)| TAG_BYTES + key.len() + value.len());
            self.bytes += SERIES_BYTES + name.len() + tags.sum::<usize>();
            Aggregate::new(update)
        });
        let before = aggregate.entries();
        let applied = aggregate.apply(update, room);
        self.bytes += (aggregate.entries() - before) * BUCKET_BYTES;
        applied
    }

    pub fn into_records(self, naming: &Naming, millis: i64) -> impl Iterator<Item = EmfRecord> {
        self.series.into_iter().map(move |((name, tags), aggregate)| {
            let mut record = EmfRecord::new(EmfFormat::Standard, &naming.namespace, millis);
            record.high_resolution = naming.high_resolution;
            let dimensions = || naming.common.iter().chain(&tags);
            for (key, value) in dimensions() {
                record.text(key, value);
            }
            let mut sets = vec![dimensions().map(|(key, _)| key.clone()).collect()];
            sets.extend_from_slice(&naming.rollups);
            record.metric(&name.replace('.', &naming.separator), "", aggregate.into_reading(), &sets);
            record
        })
    }
}

pub(super) fn start(context: &AgentContext) {
    let Some(settings) = context.config.metrics.metrics_collected.statsd.clone() else { return };
    let rate_limiter = RateLimiter::new(NAME, context.config.joiner.listeners.apply(LIMITS), context.status.clone());
    context.supervise("the StatsD listener", move |context| {
        let settings = settings.clone();
        let rate_limiter = rate_limiter.clone();
        async move { serve(&context, &settings, &rate_limiter).await }
    });
}

async fn serve(context: &AgentContext, settings: &Statsd, rate_limiter: &RateLimiter) -> anyhow::Result<()> {
    let socket =
        listen::udp(settings.service_address.unwrap_or(ListenAddress::port(PORT)).on(context.options.bind)).await?;
    let seconds = match settings.metrics_aggregation_interval {
        Some(0) => settings.metrics_collection_interval.map_or(10, Into::into),
        stated => stated.unwrap_or(60),
    };
    let naming = naming(context, settings, seconds).await;
    let aggregator = Mutex::<Aggregator>::default();
    let sink = context.sinks.sink("StatsD", QUEUE_BYTES);
    let receiving = rate_limiter.receive(&socket, |datagram, _| {
        lock(&aggregator).take(datagram, |refusal| {
            let malformed = refusal == Refusal::Malformed;
            rate_limiter
                .refuse(refusal, if malformed { "a line is not StatsD" } else { "the series take up over 4 MiB" });
        });
        Ok::<_, &str>(())
    });
    let flushing = async {
        let mut ticks = tokio::time::interval(Duration::from_secs(seconds.into()));
        loop {
            let stopping = context.stop.run_until_cancelled(ticks.tick()).await.is_none();
            let finished = std::mem::take(&mut *lock(&aggregator));
            flush(context, &sink, finished, &naming).await;
            if stopping {
                return Ok(());
            }
        }
    };
    tokio::select! {
        outcome = receiving => Ok(outcome?),
        outcome = flushing => outcome,
    }
}

async fn flush(context: &AgentContext, sink: &MetricSink, aggregator: Aggregator, naming: &Naming) {
    let destination = Destination::for_metrics(&context.host.group(NAME), &context.host.node);
    for record in aggregator.into_records(naming, now_millis()) {
        sink.room().await;
        sink.send(&destination, record);
    }
}

async fn naming(context: &AgentContext, settings: &Statsd, seconds: u32) -> Naming {
    let metrics = &context.config.metrics;
    let host = &context.host;
    let mut common = Tags::new();
    if let Some(appended) = &metrics.append_dimensions {
        if appended.instance_id.is_some() {
            common.push(("InstanceId".to_owned(), host.expand("{instance_id}")));
        }
        if appended.instance_type.is_some() {
            let node = surroundings::node(context).await.unwrap_or_default();
            let kind = text(&node["metadata"]["labels"]["node.kubernetes.io/instance-type"]);
            common.extend((!kind.is_empty()).then(|| ("InstanceType".to_owned(), kind.to_owned())));
        }
    } else if !context.config.agent.omit_hostname {
        common.push(("host".to_owned(), host.node.clone()));
    }
    Naming {
        namespace: metrics.namespace.clone().map_or("CWAgent".to_owned(), |namespace| namespace.0),
        separator: settings.metric_separator.clone().unwrap_or("_".to_owned()),
        common,
        rollups: metrics.aggregation_dimensions.clone(),
        high_resolution: seconds < 60,
    }
}
