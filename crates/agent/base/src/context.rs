//! How metrics, traces and the cluster's work are started and kept apart.
//!
//! Each part has a thread and a runtime of its own, so a flood on one port or a read that hangs delays no other part.
//! Within a part, each task is started again when it fails or panics.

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
use crate::pod_cache::PodCache;
use crate::status::AgentStatus;

const FIRST_PAUSE: Duration = Duration::from_secs(1);
const LONGEST_PAUSE: Duration = Duration::from_secs(30);
/// A task that has run for this long works again.
const RECOVERED: Duration = Duration::from_secs(2);

/// The flags of `joiner-agent run` that components read.
pub struct RunOptions {
    /// Components collect once and return.
    pub once: bool,
    /// Records are printed, and nothing is sent or stored.
    pub dry_run: bool,
    /// The address of each listener that the configuration gives none.
    pub bind: IpAddr,
    /// Where a node's agent reaches the cluster agent.
    pub cluster_agent_url: Option<reqwest::Url>,
    /// Where the cluster agent serves.
    pub cluster_listen: Option<SocketAddr>,
}

/// What a part is given. Cheap to clone.
#[derive(Clone)]
pub struct AgentContext {
    pub options: Arc<RunOptions>,
    pub config: Arc<ConfigFile>,
    pub host: Arc<Host>,
    pub status: Arc<AgentStatus>,
    pub sinks: MetricSinks,
    /// The API server. The cluster part always has it.
    pub kubernetes: Option<Client>,
    /// A client whose server is this node's kubelet.
    pub kubelet: Option<Client>,
    /// This node's pods.
    pub pods: Option<PodCache>,
    /// The services of those pods.
    pub entities: EntityStore,
    /// Tasks are to flush and return.
    pub stop: CancellationToken,
    pub tasks: TaskTracker,
}

impl AgentContext {
    /// Runs `task` until it returns `Ok`. It must watch `stop`: the agent waits for it, up to `--shutdown-seconds`.
    /// Call it from a part's `start`, or from a supervised task.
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
                let Err(error) = context.attempt(&name, work).await else { return };
                context.status.task_failures.inc();
                context.status.report_problem(&name, format_args!("{name} failed: {error:#}"));
                pause = if started.elapsed() > LONGEST_PAUSE { FIRST_PAUSE } else { pause };
                let stopped = context.stop.run_until_cancelled(tokio::time::sleep(pause));
                if context.options.once || stopped.await.is_none() {
                    return;
                }
                pause = LONGEST_PAUSE.min(pause * 2);
            }
        });
    }

    /// The same for a task with nothing to flush, which is dropped at `stop`.
    pub fn supervise_until_stop<Work>(&self, name: &str, task: impl Fn(AgentContext) -> Work + 'static)
    where
        Work: Future<Output = anyhow::Result<()>> + 'static,
    {
        self.supervise(name, move |context| {
            context.stop.clone().run_until_cancelled_owned(task(context)).map(|outcome| outcome.unwrap_or(Ok(())))
        });
    }

    async fn attempt(&self, name: &str, work: impl Future<Output = anyhow::Result<()>>) -> anyhow::Result<()> {
        let recovery = async {
            tokio::time::sleep(RECOVERED).await;
            self.status.resolve_problem(name);
            std::future::pending().await
        };
        tokio::select! {
            outcome = AssertUnwindSafe(work).catch_unwind() => outcome.unwrap_or_else(|_| Err(anyhow!("it panicked"))),
            never = recovery => never,
        }
    }

    /// Calls `start` on a new thread, where the tasks that it spawns then run. Its error is one of usage.
    pub async fn start_component(
        &self,
        name: &str,
        start: impl AsyncFnOnce(&AgentContext) -> anyhow::Result<()> + Send + 'static,
    ) -> anyhow::Result<()> {
        let (context, (report, started)) = (self.clone(), oneshot::channel());
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
        std::thread::Builder::new().name(name.to_owned()).spawn(move || {
            LocalSet::new().block_on(&runtime, async {
                let _ = report.send(start(&context).await);
                std::future::pending::<()>().await;
            });
        })?;
        started.await.with_context(|| format!("{name} did not start"))?
    }
}
