//! The workloads behind the addresses that services call. The cluster agent knows them, and its answers are kept.

use std::collections::BTreeSet;
use std::net::{IpAddr, SocketAddr};
use std::num::NonZeroUsize;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use joiner_agent_base::config::signal_rules::Dimension;
use joiner_agent_base::lookup::{MAX_ADDRESSES, WORKLOADS_ROUTE, Workload, WorkloadsRequest, WorkloadsResponse};
use joiner_agent_base::status::AgentStatus;
use joiner_agent_base::sync::lock;
use lru::LruCache;
use reqwest::Url;

use super::dimensions::Dimensions;

const TOPIC: &str = "address lookup";
const REMEMBERED: NonZeroUsize = NonZeroUsize::new(8192).unwrap();
/// Addresses pass to other pods.
const KNOWN_FOR: Duration = Duration::from_secs(60);
/// A new pod may be called before the cluster agent has heard of it.
const UNKNOWN_FOR: Duration = Duration::from_secs(10);
const PATIENCE: Duration = Duration::from_secs(2);
/// After a failure nothing waits for a lookup, and old answers are used.
const PAUSE: Duration = Duration::from_secs(10);

struct Cache {
    /// Each answer, and when to ask again.
    answers: LruCache<String, (Option<Workload>, Instant)>,
    paused_until: Instant,
}

pub struct Workloads {
    cluster_agent: Option<(reqwest::Client, Url)>,
    cache: Mutex<Cache>,
    status: Arc<AgentStatus>,
}

impl Workloads {
    pub fn new(cluster_agent: Option<&Url>, status: Arc<AgentStatus>) -> anyhow::Result<Self> {
        let connect = |url: &Url| {
            let client = reqwest::Client::builder().no_proxy().timeout(PATIENCE).build()?;
            anyhow::Ok((client, url.join(WORKLOADS_ROUTE)?))
        };
        let cache = Mutex::new(Cache { answers: LruCache::sparse(REMEMBERED), paused_until: Instant::now() });
        Ok(Self { cluster_agent: cluster_agent.map(connect).transpose()?, cache, status })
    }

    fn address<'a>(&self, dimensions: &'a Dimensions) -> Option<&'a str> {
        let remote = dimensions.get(Dimension::RemoteService).filter(|_| self.cluster_agent.is_some())?;
        (remote.parse::<SocketAddr>().is_ok() || remote.parse::<IpAddr>().is_ok()).then_some(remote)
    }

    /// The remote service, if it is an address that is worth asking about.
    pub fn unknown<'a>(&self, dimensions: &'a Dimensions) -> Option<&'a str> {
        self.address(dimensions).filter(|address| {
            let cache = lock(&self.cache);
            let now = Instant::now();
            now >= cache.paused_until && cache.answers.peek(*address).is_none_or(|(_, until)| now >= *until)
        })
    }

    pub fn find(&self, dimensions: &Dimensions) -> Option<Workload> {
        let address = self.address(dimensions)?;
        lock(&self.cache).answers.get(address)?.0.clone()
    }

    pub async fn look_up(&self, addresses: BTreeSet<String>) {
        let Some((client, url)) = &self.cluster_agent else { return };
        let addresses: Vec<_> = addresses.into_iter().take(REMEMBERED.get()).collect();
        for addresses in addresses.chunks(MAX_ADDRESSES) {
            let request = client.post(url.clone()).json(&WorkloadsRequest { addresses: addresses.to_vec() });
            let outcome = async { request.send().await?.error_for_status()?.json::<WorkloadsResponse>().await }.await;
            let mut cache = lock(&self.cache);
            let now = Instant::now();
            let mut answer = match outcome {
                Ok(answer) => answer,
                Err(error) => {
                    cache.paused_until = now + PAUSE;
                    let error = anyhow::Error::from(error);
                    let message =
                        format_args!("cannot ask the cluster agent, so callees keep their addresses: {error:#}");
                    return self.status.report_problem(TOPIC, message);
                }
            };
            for address in addresses {
                let workload = answer.workloads.remove(address);
                let until = now + if workload.is_some() { KNOWN_FOR } else { UNKNOWN_FOR };
                cache.answers.put(address.clone(), (workload, until));
            }
            self.status.resolve_problem(TOPIC);
        }
    }
}
