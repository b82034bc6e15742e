//! Scrapes Prometheus targets on this node, and makes CloudWatch metrics of the series that are declared.

pub mod config;
pub mod convert;
pub mod relabel;
pub mod targets;

use std::collections::BTreeMap;
use std::collections::btree_map::Entry;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Context as _, ensure};
use futures::StreamExt;
use joiner_agent_base::config::metrics::Prometheus;
use joiner_agent_base::config::{check_group_name, non_empty};
use joiner_agent_base::context::AgentContext;
use joiner_agent_base::delivery::batch::Destination;
use joiner_agent_base::emf::MetricSink;
use joiner_agent_base::exposition::{Parser, Sample, open_page};
use joiner_agent_base::host::Host;
use serde_json::Value;

use self::config::{Config, Job, Role};
use self::convert::Converter;
use self::targets::{Inventory, Target};
use crate::rates::Rates;
use crate::{PATIENCE, surroundings};

const LISTENER: &str = "prometheus";
const QUEUE_BYTES: usize = 2 << 20;
const SCRAPES_AT_ONCE: usize = 4;
const MAX_PAGE_BYTES: usize = 64 << 20;
const DEFAULT_SAMPLE_LIMIT: usize = 50_000;
/// Samples wait for others with the same labels until they take this much.
const GATHERED_BYTES: usize = 256 << 10;
const SLICE_BYTES: usize = 4 << 10;
const SERVICES_LIFE: Duration = Duration::from_secs(300);

pub fn group(settings: &Prometheus, host: &Host) -> anyhow::Result<String> {
    let group = non_empty(&settings.log_group_name).map_or_else(|| host.group("prometheus"), |name| host.expand(&name));
    check_group_name(&group).context("logs.metrics_collected.prometheus.log_group_name")?;
    Ok(group)
}

pub async fn start(context: &AgentContext) -> anyhow::Result<()> {
    let Some(settings) = context.config.logs.metrics_collected.prometheus.clone() else { return Ok(()) };
    let (config, warnings) = Config::read(&settings.prometheus_config_path)?;
    warnings.iter().for_each(|warning| tracing::warn!("{warning}"));
    let group = group(&settings, &context.host)?;
    let settings = Arc::new(settings);
    for job in config.scrape_configs {
        if context.pods.is_none() && !job.kubernetes_sd_configs.is_empty() {
            tracing::warn!("without --kubeconfig or --kubelet-url, the job {} discovers no targets", job.job_name);
        }
        let scraper = Arc::new(Scraper {
            topic: format!("the Prometheus job {}", job.job_name),
            interval: job.interval(&config.global),
            timeout: job.timeout(&config.global),
            sink: context.sinks.sink("Prometheus", QUEUE_BYTES),
            context: context.clone(),
            settings: settings.clone(),
            group: group.clone(),
            job,
        });
        context.status.expect_data(&scraper.topic, scraper.lasts());
        context.supervise_until_stop(&format!("scraping for {}", scraper.topic), move |_| scraper.clone().run());
    }
    Ok(())
}

struct Scraper {
    context: AgentContext,
    settings: Arc<Prometheus>,
    job: Job,
    topic: String,
    group: String,
    sink: MetricSink,
    interval: Duration,
    timeout: Duration,
}

fn secret(text: &Option<String>, file: Option<&PathBuf>) -> anyhow::Result<Option<String>> {
    Ok(file.map(|path| read(path)).transpose()?.or(text.clone()).map(|secret| secret.trim().to_owned()))
}

fn read(path: &Path) -> anyhow::Result<String> {
    std::fs::read_to_string(path).with_context(|| format!("cannot read {}", path.display()))
}

impl Scraper {
    fn lasts(&self) -> Duration {
        self.interval * PATIENCE + self.timeout
    }

    async fn run(self: Arc<Self>) -> anyhow::Result<()> {
        let client = self.client()?;
        let once = self.context.options.once;
        let mut inventory = Inventory { node_name: self.context.host.node.clone(), ..Default::default() };
        let (mut counters, mut services_read) = (BTreeMap::<Target, Rates>::new(), Instant::now());
        let mut ticks = super::later_samples(self.interval, once);
        for round in 0_u64.. {
            if services_read.elapsed() > SERVICES_LIFE {
                inventory.services = BTreeMap::new();
                services_read = Instant::now();
            }
            self.discover(&mut inventory).await;
            let known = |target| {
                let own = counters.remove(&target).unwrap_or_default();
                (target, own)
            };
            counters = inventory.targets(&self.job).into_iter().map(known).collect();
            // The first round only starts the counters.
            self.scrape_all(&client, &mut counters, round > 0).await;
            if once && round > 0 {
                break;
            }
            ticks.tick().await;
        }
        Ok(())
    }

    fn client(&self) -> anyhow::Result<reqwest::Client> {
        let tls = &self.job.tls_config;
        let mut builder = super::direct_client().tls_danger_accept_invalid_certs(tls.insecure_skip_verify);
        if let Some(path) = &tls.ca_file {
            builder = builder.tls_certs_only(reqwest::Certificate::from_pem_bundle(read(path)?.as_bytes())?);
        }
        Ok(builder.build()?)
    }

    async fn discover(&self, inventory: &mut Inventory) {
        let has = |roles: &[Role]| self.job.kubernetes_sd_configs.iter().any(|one| roles.contains(&one.role));
        inventory.pods = surroundings::pods(&self.context);
        if has(&[Role::Node])
            && let Some(node) = surroundings::node(&self.context).await
        {
            inventory.node = node;
        }
        if has(&[Role::Endpoints, Role::EndpointSlice]) {
            let topic = format!("the endpoints of {}", self.topic);
            match self.read_services(inventory).await {
                Ok(()) => self.context.status.resolve_problem(&topic),
                Err(error) => {
                    self.context.status.report_problem(&topic, format_args!("cannot find {topic}: {error:#}"))
                }
            }
        }
    }

    async fn read_services(&self, inventory: &mut Inventory) -> anyhow::Result<()> {
        let client = self.context.kubernetes.as_ref().filter(|_| self.context.options.cluster_agent_url.is_some());
        let client = client.context("the role needs the API server and --cluster-agent-url")?;
        inventory.memberships.refresh(&self.context, &inventory.pods).await;
        let mut outcome = Ok(());
        for pod in &inventory.pods {
            for name in inventory.memberships.of(pod) {
                let key = (pod.namespace.clone(), name.clone());
                let path = format!("/api/v1/namespaces/{}/services/{name}?resourceVersion=0", key.0);
                let Entry::Vacant(place) = inventory.services.entry(key) else { continue };
                match surroundings::get(client, &path).await {
                    Ok(service) => _ = place.insert(essentials(service)),
                    Err(error) => outcome = Err(error),
                }
            }
        }
        outcome
    }

    async fn scrape_all(&self, client: &reqwest::Client, targets: &mut BTreeMap<Target, Rates>, sends: bool) {
        let status = &self.context.status;
        let count = targets.len();
        let mut scrapes = Vec::new();
        for (target, counters) in targets {
            scrapes.push(async move {
                let outcome = self.scrape(client, target, counters, sends).await;
                outcome.with_context(|| format!("{}{}", target.url.authority(), target.url.path())).err()
            });
        }
        let outcomes: Vec<_> = futures::stream::iter(scrapes).buffer_unordered(SCRAPES_AT_ONCE).collect().await;
        let errors: Vec<_> = outcomes.into_iter().flatten().collect();
        match errors.first() {
            Some(first) => {
                let message =
                    format!("{} of {count} targets of {} failed, such as {first:#}", errors.len(), self.topic);
                status.report_problem(&self.topic, message);
            }
            None => status.resolve_problem(&self.topic),
        }
        if errors.is_empty() || errors.len() < count {
            status.mark_fresh(&self.topic, self.lasts());
        }
    }

    fn request(&self, client: &reqwest::Client, target: &Target) -> anyhow::Result<reqwest::RequestBuilder> {
        let Job { authorization, bearer_token_file, basic_auth, .. } = &self.job;
        let mut request = client.get(target.url.clone());
        let file = authorization.credentials_file.as_ref().or(bearer_token_file.as_ref());
        if let Some(token) = secret(&authorization.credentials, file)? {
            request = request
                .header("authorization", format!("{} {token}", authorization.scheme.as_deref().unwrap_or("Bearer")));
        }
        if let Some(basic) = basic_auth {
            request = request.basic_auth(&basic.username, secret(&basic.password, basic.password_file.as_ref())?);
        }
        Ok(request)
    }

    /// The page is never held whole. Waiting for room in the queue does not count against the target's time.
    async fn scrape(
        &self,
        client: &reqwest::Client,
        target: &Target,
        counters: &mut Rates,
        sends: bool,
    ) -> anyhow::Result<()> {
        let cluster = non_empty(&self.settings.cluster_name).unwrap_or_else(|| self.context.host.cluster.clone());
        let limit = if self.job.sample_limit == 0 { DEFAULT_SAMPLE_LIMIT } else { self.job.sample_limit };
        let mut converter = Converter::new(&self.settings, &self.job, &target.labels, &cluster, counters);
        let mut parser = Parser::default();
        let mut bytes = 0;
        let millis = super::now_millis();
        let mut deadline = tokio::time::Instant::now() + self.timeout;
        let late = "it is over the scrape_timeout";
        let request = self.request(client, target)?;
        let mut page = tokio::time::timeout_at(deadline, open_page(request)).await.context(late)??;
        let mut overflows = false;
        while !overflows
            && let Some(chunk) = tokio::time::timeout_at(deadline, page.chunk())
                .await
                .context(late)?
                .map_err(reqwest::Error::without_url)?
        {
            bytes += chunk.len();
            for slice in chunk.chunks(SLICE_BYTES) {
                parser.feed(slice, &mut |sample: Sample| overflows |= !converter.take_within(&sample, limit));
                if converter.bytes > GATHERED_BYTES {
                    let paused = Instant::now();
                    self.send(&mut converter, millis, sends).await;
                    deadline += paused.elapsed();
                }
            }
            overflows |= bytes > MAX_PAGE_BYTES;
        }
        if !overflows {
            parser.finish(&mut |sample: Sample| overflows |= !converter.take_within(&sample, limit));
        }
        self.send(&mut converter, millis, sends).await;
        counters.sweep();
        if parser.bad_lines > 0 {
            self.context.status.packet_dropped(
                LISTENER,
                "malformed",
                format_args!("a page of {} has bad lines", self.topic),
            );
        }
        ensure!(
            !overflows,
            "the page has over {limit} samples or {} MiB, and the rest is left out",
            MAX_PAGE_BYTES >> 20
        );
        Ok(())
    }

    async fn send(&self, converter: &mut Converter<'_>, millis: i64, sends: bool) {
        for record in converter.records(millis).into_iter().filter(|_| sends) {
            let destination = Destination::for_metrics(&self.group, record.get_text("job").unwrap_or("default"));
            self.sink.room().await;
            self.sink.send(&destination, record);
        }
    }
}

/// A Service without what is large and of no use here.
fn essentials(mut service: Value) -> Value {
    for place in ["/metadata/managedFields", "/metadata/annotations/kubectl.kubernetes.io~1last-applied-configuration"]
    {
        service.pointer_mut(place).map(Value::take);
    }
    service
}
