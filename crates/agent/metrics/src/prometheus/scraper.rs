//! Runs one Prometheus job: discovers its targets at each interval, and scrapes them.

use std::collections::btree_map::Entry;
use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use anyhow::{Context as _, bail, ensure};
use futures::StreamExt;
use joiner_agent_base::config::metrics::Prometheus;
use joiner_agent_base::config::non_empty;
use joiner_agent_base::context::AgentContext;
use joiner_agent_base::delivery::batch::Destination;
use joiner_agent_base::emf::MetricSink;
use joiner_agent_base::exposition::{Parser, Sample, open_page};
use joiner_agent_base::sync::lock;

use super::cluster_objects::{ClusterObjects, without_large_fields};
use super::config::{DiscoveryRole, ScrapeConfig};
use super::convert::SampleConverter;
use super::targets::{Scope, ScrapeTarget, TargetDiscovery};
use crate::clock::STALE_AFTER_INTERVALS;
use crate::kubernetes;
use crate::rates::CounterHistory;

const LISTENER: &str = "prometheus";
const SCRAPES_AT_ONCE: usize = 4;
const MAX_PAGE_BYTES: usize = 64 << 20;
const DEFAULT_SAMPLE_LIMIT: usize = 50_000;
/// Samples with the same labels share a record, so they are buffered until they take this much
/// memory.
const BUFFERED_BYTES: usize = 256 << 10;
const POLL: Duration = Duration::from_millis(100);
const SLICE_BYTES: usize = 4 << 10;
/// Services are read from the API server again after this long.
const SERVICES_TTL: Duration = Duration::from_secs(300);

/// Discovers and scrapes the targets of one job.
pub struct Scraper {
    pub context: AgentContext,
    pub settings: Arc<Prometheus>,
    pub job: ScrapeConfig,
    pub scope: Scope,
    /// Only the cluster agent has any of these.
    pub objects: Arc<Mutex<ClusterObjects>>,
    pub topic: String,
    pub group: String,
    pub sink: MetricSink,
    pub interval: Duration,
    pub timeout: Duration,
}

/// Returns a credential from its file if one is named, and otherwise from the configuration.
fn secret(text: &Option<String>, file: Option<&PathBuf>) -> anyhow::Result<Option<String>> {
    Ok(file
        .map(|path| read(path))
        .transpose()?
        .or(text.clone())
        .map(|secret| secret.trim().to_owned()))
}

fn read(path: &Path) -> anyhow::Result<String> {
    std::fs::read_to_string(path).with_context(|| format!("cannot read {}", path.display()))
}

impl Scraper {
    /// Returns how long the job may go without a successful scrape before it counts as stale.
    fn stale_after(&self) -> Duration {
        self.interval * STALE_AFTER_INTERVALS + self.timeout
    }

    pub async fn run(self: Arc<Self>) -> anyhow::Result<()> {
        let status = &self.context.status;
        status.expect_data(&self.topic, self.stale_after());
        let client = self.client()?;
        let once = self.context.options.once;
        let mut discovery = TargetDiscovery {
            scope: self.scope,
            node_name: self.context.host.node.clone(),
            ..Default::default()
        };
        let mut counters = BTreeMap::<ScrapeTarget, CounterHistory>::new();
        let mut services_read = Instant::now();
        let mut ticks = crate::clock::sample_timer(self.interval, once);
        for round in 0_u64.. {
            if services_read.elapsed() > SERVICES_TTL {
                discovery.services = BTreeMap::new();
                services_read = Instant::now();
            }
            let targets = self.targets(&mut discovery).await;
            if round == 1 && targets.is_empty() {
                self.report_no_targets();
            }
            let known = |target| {
                let own = counters.remove(&target).unwrap_or_default();
                (target, own)
            };
            counters = targets.into_iter().map(known).collect();
            // The first round is not sent, because a counter's increase needs a previous sample.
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
        let mut builder = crate::http::in_cluster_client()
            .tls_danger_accept_invalid_certs(tls.insecure_skip_verify);
        if let Some(path) = &tls.ca_file {
            builder = builder.tls_certs_only(reqwest::Certificate::from_pem_bundle(
                read(path)?.as_bytes(),
            )?);
        }
        Ok(builder.build()?)
    }

    /// Says that the job has found nothing. That is a fault only if no other agent has a part in it.
    fn report_no_targets(&self) {
        let topic = &self.topic;
        let is_shared = match self.scope {
            Scope::Alone => false,
            Scope::Node => true,
            Scope::Cluster => Scope::Node.has_part_in(&self.job),
        };
        if is_shared {
            tracing::info!("{topic} has no targets for this agent");
        } else {
            tracing::warn!("{topic} finds no targets");
        }
    }

    async fn targets(&self, discovery: &mut TargetDiscovery) -> BTreeSet<ScrapeTarget> {
        if self.scope != Scope::Cluster {
            self.discover(discovery).await;
            return discovery.targets(&self.job);
        }
        let listed = async {
            while !lock(&self.objects).has_synced(&self.job) {
                tokio::time::sleep(POLL).await;
            }
        };
        // A kind that cannot be listed shows as a problem, and must not stop the static targets.
        let _ = tokio::time::timeout(self.timeout, listed).await;
        let discovered = lock(&self.objects).targets(&self.job);
        let stated = self.scope.static_targets(&self.job);
        stated.chain(discovered).collect()
    }

    async fn discover(&self, discovery: &mut TargetDiscovery) {
        let has = |roles: &[DiscoveryRole]| {
            self.job
                .kubernetes_sd_configs
                .iter()
                .any(|one| roles.contains(&one.role))
        };
        discovery.pods = kubernetes::pods(&self.context);
        if has(&[DiscoveryRole::Node])
            && let Some(node) = kubernetes::node(&self.context).await
        {
            discovery.node = node;
        }
        if has(&[DiscoveryRole::Endpoints, DiscoveryRole::EndpointSlice]) {
            let topic = format!("the endpoints of {}", self.topic);
            match self.read_services(discovery).await {
                Ok(()) => self.context.status.resolve_problem(&topic),
                Err(error) => self
                    .context
                    .status
                    .report_problem(&topic, format_args!("cannot find {topic}: {error:#}")),
            }
        }
    }

    async fn read_services(&self, discovery: &mut TargetDiscovery) -> anyhow::Result<()> {
        let (Some(client), Some(_)) = (&self.context.kubernetes, &self.context.cluster_agent)
        else {
            bail!("the role needs the API server and --cluster-agent-url");
        };
        discovery
            .memberships
            .refresh(&self.context, &discovery.pods)
            .await;
        let mut outcome = Ok(());
        for pod in &discovery.pods {
            for name in discovery.memberships.of(pod) {
                let key = (pod.namespace.clone(), name.clone());
                let path = format!(
                    "/api/v1/namespaces/{}/services/{name}?resourceVersion=0",
                    key.0
                );
                let Entry::Vacant(place) = discovery.services.entry(key) else {
                    continue;
                };
                match kubernetes::get(client, &path).await {
                    Ok(service) => {
                        place.insert(without_large_fields(service));
                    }
                    Err(error) => outcome = Err(error),
                }
            }
        }
        outcome
    }

    async fn scrape_all(
        &self,
        client: &reqwest::Client,
        targets: &mut BTreeMap<ScrapeTarget, CounterHistory>,
        publish: bool,
    ) {
        let status = &self.context.status;
        let count = targets.len();
        let mut scrapes = Vec::new();
        for (target, counters) in targets {
            scrapes.push(async move {
                let outcome = self.scrape(client, target, counters, publish).await;
                outcome
                    .with_context(|| format!("{}{}", target.url.authority(), target.url.path()))
                    .err()
            });
        }
        let outcomes: Vec<_> = futures::stream::iter(scrapes)
            .buffer_unordered(SCRAPES_AT_ONCE)
            .collect()
            .await;
        let errors: Vec<_> = outcomes.into_iter().flatten().collect();
        match errors.first() {
            Some(first) => {
                let message = format!(
                    "{} of {count} targets of {} failed, such as {first:#}",
                    errors.len(),
                    self.topic
                );
                status.report_problem(&self.topic, message);
            }
            None => status.resolve_problem(&self.topic),
        }
        if errors.is_empty() || errors.len() < count {
            status.mark_fresh(&self.topic, self.stale_after());
        }
    }

    fn request(
        &self,
        client: &reqwest::Client,
        target: &ScrapeTarget,
    ) -> anyhow::Result<reqwest::RequestBuilder> {
        let ScrapeConfig {
            authorization,
            bearer_token,
            bearer_token_file,
            basic_auth,
            ..
        } = &self.job;
        let mut request = client.get(target.url.clone());
        let file = authorization
            .credentials_file
            .as_ref()
            .or(bearer_token_file.as_ref());
        let stated = authorization.credentials.clone().or(bearer_token.clone());
        if let Some(token) = secret(&stated, file)? {
            request = request.header(
                "authorization",
                format!(
                    "{} {token}",
                    authorization.scheme.as_deref().unwrap_or("Bearer")
                ),
            );
        }
        if let Some(basic) = basic_auth {
            request = request.basic_auth(
                &basic.username,
                secret(&basic.password, basic.password_file.as_ref())?,
            );
        }
        Ok(request)
    }

    /// Scrapes one target, without ever holding its whole answer. Time spent waiting for room in
    /// the queue does not count against the scrape's timeout.
    async fn scrape(
        &self,
        client: &reqwest::Client,
        target: &ScrapeTarget,
        counters: &mut CounterHistory,
        publish: bool,
    ) -> anyhow::Result<()> {
        let cluster = non_empty(&self.settings.cluster_name)
            .unwrap_or_else(|| self.context.host.cluster.clone());
        let limit = if self.job.sample_limit == 0 {
            DEFAULT_SAMPLE_LIMIT
        } else {
            self.job.sample_limit
        };
        let mut converter = SampleConverter::new(
            &self.settings,
            &self.job,
            &target.labels,
            &cluster,
            counters,
        );
        let mut parser = Parser::default();
        let mut bytes = 0;
        let millis = crate::clock::now_millis();
        let mut deadline = tokio::time::Instant::now() + self.timeout;
        let late = "it is over the scrape_timeout";
        let request = self.request(client, target)?;
        let mut page = tokio::time::timeout_at(deadline, open_page(request))
            .await
            .context(late)??;
        let mut overflows = false;
        while !overflows
            && let Some(chunk) = tokio::time::timeout_at(deadline, page.chunk())
                .await
                .context(late)?
                .map_err(reqwest::Error::without_url)?
        {
            bytes += chunk.len();
            for slice in chunk.chunks(SLICE_BYTES) {
                parser.feed(slice, &mut |sample: Sample| {
                    overflows |= !converter.add_within_limit(&sample, limit)
                });
                if converter.bytes > BUFFERED_BYTES {
                    let paused = Instant::now();
                    self.send(&mut converter, millis, publish).await;
                    deadline += paused.elapsed();
                }
            }
            overflows |= bytes > MAX_PAGE_BYTES;
        }
        if !overflows {
            parser.finish(&mut |sample: Sample| {
                overflows |= !converter.add_within_limit(&sample, limit)
            });
        }
        self.send(&mut converter, millis, publish).await;
        counters.evict_unseen();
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

    async fn send(&self, converter: &mut SampleConverter<'_>, millis: i64, publish: bool) {
        let records = converter.records(millis);
        if !publish {
            return;
        }
        for record in records {
            let destination = Destination::for_metrics(
                &self.group,
                record.get_text("job").unwrap_or(&self.job.job_name),
            );
            self.sink.room().await;
            self.sink.send(&destination, record);
        }
    }
}
