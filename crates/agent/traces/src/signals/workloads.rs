//! Resolves the IP addresses that services call to the workloads behind them. The cluster agent
//! knows these, and its answers are cached.

use std::collections::BTreeSet;
use std::net::{IpAddr, SocketAddr};
use std::num::NonZeroUsize;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use joiner_agent_base::config::signal_rules::Dimension;
use joiner_agent_base::lookup::{
    ClusterAgentClient, MAX_ADDRESSES, WORKLOADS_ROUTE, Workload, WorkloadsRequest,
    WorkloadsResponse,
};
use joiner_agent_base::status::AgentStatus;
use joiner_agent_base::sync::lock;
use lru::LruCache;

use super::dimensions::Dimensions;

const TOPIC: &str = "address lookup";
const CACHE_SIZE: NonZeroUsize = NonZeroUsize::new(8192).unwrap();
/// An answer expires, because addresses are reused by other pods.
const KNOWN_TTL: Duration = Duration::from_secs(60);
/// An unknown address is asked about again soon, because a new pod may be called before the cluster
/// agent has heard of it.
const UNKNOWN_TTL: Duration = Duration::from_secs(10);
const LOOKUP_TIMEOUT: Duration = Duration::from_secs(2);
/// For this long after a failure, nothing waits for a lookup, and expired answers are used.
const PAUSE: Duration = Duration::from_secs(10);

struct WorkloadCache {
    /// This has the answer for each address, and the time at which it expires.
    answers: LruCache<String, (Option<Workload>, Instant)>,
    paused_until: Instant,
}

/// Looks up and caches the workload behind each remote address.
pub struct WorkloadResolver {
    cluster_agent: Option<Arc<ClusterAgentClient>>,
    cache: Mutex<WorkloadCache>,
    status: Arc<AgentStatus>,
}

impl WorkloadResolver {
    pub fn new(cluster_agent: Option<Arc<ClusterAgentClient>>, status: Arc<AgentStatus>) -> Self {
        let cache = Mutex::new(WorkloadCache {
            answers: LruCache::sparse(CACHE_SIZE),
            paused_until: Instant::now(),
        });
        Self {
            cluster_agent,
            cache,
            status,
        }
    }

    /// Returns the remote service, if it is an IP address and there is a cluster agent to ask.
    fn address<'a>(&self, dimensions: &'a Dimensions) -> Option<&'a str> {
        self.cluster_agent.as_ref()?;
        let remote = dimensions.get(Dimension::RemoteService)?;
        (remote.parse::<SocketAddr>().is_ok() || remote.parse::<IpAddr>().is_ok()).then_some(remote)
    }

    /// Returns the remote service, if it is an address that should be looked up now.
    pub fn unknown<'a>(&self, dimensions: &'a Dimensions) -> Option<&'a str> {
        self.address(dimensions).filter(|address| {
            let cache = lock(&self.cache);
            let now = Instant::now();
            now >= cache.paused_until
                && cache
                    .answers
                    .peek(*address)
                    .is_none_or(|(_, until)| now >= *until)
        })
    }

    /// Returns the cached workload of the remote service.
    pub fn find(&self, dimensions: &Dimensions) -> Option<Workload> {
        let address = self.address(dimensions)?;
        lock(&self.cache).answers.get(address)?.0.clone()
    }

    /// Asks the cluster agent about these addresses, and caches its answers.
    pub async fn look_up(&self, addresses: BTreeSet<String>) {
        let Some(cluster_agent) = &self.cluster_agent else {
            return;
        };
        let addresses: Vec<_> = addresses.into_iter().take(CACHE_SIZE.get()).collect();
        for addresses in addresses.chunks(MAX_ADDRESSES) {
            let question = WorkloadsRequest {
                addresses: addresses.to_vec(),
            };
            let outcome = cluster_agent
                .ask::<WorkloadsResponse>(WORKLOADS_ROUTE, &question, LOOKUP_TIMEOUT)
                .await;
            let mut cache = lock(&self.cache);
            let now = Instant::now();
            let mut answer = match outcome {
                Ok(answer) => answer,
                Err(error) => {
                    cache.paused_until = now + PAUSE;
                    let message = format_args!(
                        "cannot ask the cluster agent, so callees keep their addresses: {error:#}"
                    );
                    return self.status.report_problem(TOPIC, message);
                }
            };
            for address in addresses {
                let workload = answer.workloads.remove(address);
                let until = now
                    + if workload.is_some() {
                        KNOWN_TTL
                    } else {
                        UNKNOWN_TTL
                    };
                cache.answers.put(address.clone(), (workload, until));
            }
            self.status.resolve_problem(TOPIC);
        }
    }
}
