//! How the agent's components are started and kept apart. A component is the cluster agent, traces,
//! or one kind of metrics.
//!
//! Each component has a thread and a runtime of its own, so a flood on one port or a read that
//! hangs delays no other. Within a component, each task is started again when it fails or panics.

use std::net::{IpAddr, SocketAddr};
use std::panic::AssertUnwindSafe;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Context as _, anyhow};
use futures::FutureExt;
use joiner_k8s_client::Client;
use tokio::sync::oneshot;
use tokio::task::LocalSet;
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;

use crate::config::ConfigFile;
use crate::emf::MetricSinks;
use crate::entity::EntityStore;
use crate::host::Host;
use crate::lookup::ClusterAgentClient;
use crate::pod_cache::PodCache;
use crate::status::AgentStatus;

const FIRST_PAUSE: Duration = Duration::from_secs(1);
const LONGEST_PAUSE: Duration = Duration::from_secs(30);
/// A restarted task that has run for this long counts as working again.
const RECOVERED_AFTER: Duration = Duration::from_secs(2);

/// The flags of `joiner-agent run` that components read.
pub struct RunOptions {
    /// Components collect once and return.
    pub once: bool,
    /// Records are printed, and nothing is sent or stored.
    pub dry_run: bool,
    /// The address of each listener that the configuration gives none.
    pub bind: IpAddr,
    /// The agent runs in a container, and not as one of the node's own programs.
    pub in_container: bool,
    /// A cluster agent runs, in this process or in another.
    pub has_cluster_agent: bool,
    /// Where the cluster agent serves.
    pub cluster_listen: Option<SocketAddr>,
}

/// Everything that a component is given. It is cheap to clone.
#[derive(Clone)]
pub struct AgentContext {
    pub options: Arc<RunOptions>,
    pub config: Arc<ConfigFile>,
    pub host: Arc<Host>,
    pub status: Arc<AgentStatus>,
    /// Hands out the queues through which metrics reach CloudWatch.
    pub sinks: MetricSinks,
    /// A client of the API server. The cluster agent always has one.
    pub kubernetes: Option<Client>,
    /// A client whose server is this node's kubelet.
    pub kubelet: Option<Client>,
    pub cluster_agent: Option<Arc<ClusterAgentClient>>,
    /// This node's pods.
    pub pods: Option<PodCache>,
    /// The service that each of those pods runs.
    pub entities: EntityStore,
    /// When this is cancelled, tasks flush and return.
    pub stop: CancellationToken,
    pub tasks: TaskTracker,
}

impl AgentContext {
    /// Runs `task`, and starts it again with a growing pause until it returns `Ok`.
    ///
    /// The task must watch `stop`, because the agent waits for it for up to `--shutdown-seconds`.
    /// Call this from a component's `start`, or from a supervised task.
    pub fn supervise<Work>(&self, name: &str, task: impl Fn(AgentContext) -> Work + 'static)
    where
        Work: Future<Output = anyhow::Result<()>> + 'static,
    {
        let context = self.clone();
        let name = name.to_owned();
        self.tasks.spawn_local(async move {
            let mut pause = FIRST_PAUSE;
            loop {
                let started = Instant::now();
                let work = task(context.clone());
                let Err(error) = context.attempt(&name, work).await else {
                    return;
                };
                context.status.task_failures.inc();
                context
                    .status
                    .report_problem(&name, format_args!("{name} failed: {error:#}"));
                if started.elapsed() > LONGEST_PAUSE {
                    pause = FIRST_PAUSE;
                }
                let stopped = context.stop.run_until_cancelled(tokio::time::sleep(pause));
                if context.options.once || stopped.await.is_none() {
                    return;
                }
                pause = LONGEST_PAUSE.min(pause * 2);
            }
        });
    }

    /// Supervises a task that has nothing to flush, and drops it at `stop`.
    pub fn supervise_until_stop<Work>(
        &self,
        name: &str,
        task: impl Fn(AgentContext) -> Work + 'static,
    ) where
        Work: Future<Output = anyhow::Result<()>> + 'static,
    {
        self.supervise(name, move |context| {
            context
                .stop
                .clone()
                .run_until_cancelled_owned(task(context))
                .map(|outcome| outcome.unwrap_or(Ok(())))
        });
    }

    async fn attempt(
        &self,
        name: &str,
        work: impl Future<Output = anyhow::Result<()>>,
    ) -> anyhow::Result<()> {
        let recovery = async {
            tokio::time::sleep(RECOVERED_AFTER).await;
            self.status.resolve_problem(name);
            std::future::pending().await
        };
        tokio::select! {
            outcome = AssertUnwindSafe(work).catch_unwind() => outcome.unwrap_or_else(|_| Err(anyhow!("it panicked"))),
            never = recovery => never,
        }
    }

    /// Calls `start` on a new thread, where the tasks that it spawns then run. An error from
    /// `start` means that the flags or the configuration are wrong.
    pub async fn start_component(
        &self,
        name: &str,
        start: impl AsyncFnOnce(&AgentContext) -> anyhow::Result<()> + Send + 'static,
    ) -> anyhow::Result<()> {
        let context = self.clone();
        let (report, started) = oneshot::channel();
        let runtime = tokio::runtime::Builder::new_current_thread()
            .enable_all()
            .build()?;
        std::thread::Builder::new()
            .name(name.to_owned())
            .spawn(move || {
                LocalSet::new().block_on(&runtime, async {
                    let _ = report.send(start(&context).await);
                    std::future::pending::<()>().await;
                });
            })?;
        started
            .await
            .with_context(|| format!("{name} did not start"))?
    }
}
