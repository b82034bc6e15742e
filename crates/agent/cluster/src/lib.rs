//! The cluster agent: Container Insights at cluster level, `kube_*` series, and lookups for node
//! agents.
//!
//! Every replica watches the cluster into one compact index, and answers from it. The replica that
//! holds the Lease also reports to CloudWatch.

mod container_id;
mod control_plane;

mod index;
mod insights;
mod interner;
mod kind;
mod leader;
mod metrics_page;

mod object;
mod pod;
mod series;
mod server;
mod table;

use std::pin::pin;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use anyhow::Context as _;
use futures::StreamExt;
use joiner_agent_base::context::AgentContext;
use joiner_agent_base::sync::lock;
use joiner_k8s_client::{Change, Client};

use self::index::ClusterIndex;
pub use self::insights::sent::sends_metric;
use self::kind::ObjectKind;

const SWEEP: Duration = Duration::from_secs(30);

/// Starts the cluster agent's tasks. With neither Container Insights nor `--cluster-listen`, it
/// watches nothing.
pub async fn start(context: &AgentContext) -> anyhow::Result<()> {
    let insights = context.config.logs.metrics_collected.kubernetes.is_some();
    if !insights && context.options.cluster_listen.is_none() {
        return Ok(());
    }
    let client = context
        .kubernetes
        .clone()
        .context("the cluster agent needs Kubernetes")?;
    let index = Arc::<Mutex<ClusterIndex>>::default();
    for kind in ObjectKind::ALL {
        let client = client.clone();
        let index = index.clone();
        let name = format!("the watch of {}", kind.plural());
        context.supervise_until_stop(&name, move |context| {
            follow(context, client.clone(), kind, index.clone())
        });
    }
    tokio::spawn(keep_sweeping(index.clone()));
    if let Some(address) = context.options.cluster_listen {
        let index = index.clone();
        context.supervise_until_stop("--cluster-listen", move |context| {
            server::serve(context, address, index.clone())
        });
    }
    if insights {
        context.supervise("Container Insights", move |context| {
            leader::lead(context, client.clone(), index.clone())
        });
    }
    Ok(())
}

async fn follow(
    context: AgentContext,
    client: Client,
    kind: ObjectKind,
    index: Arc<Mutex<ClusterIndex>>,
) -> anyhow::Result<()> {
    let mut changes = pin!(joiner_k8s_client::watch(client, kind.collection()));
    let plural = kind.plural();
    while let Some(change) = changes.next().await {
        match &change {
            Change::Failed(error) => context
                .status
                .report_problem(&plural, format_args!("cannot watch {plural}: {error}")),
            Change::ListStarted => {}
            _ => context.status.resolve_problem(&plural),
        }
        lock(&index).update(kind, &change, Instant::now());
        tokio::task::consume_budget().await;
    }
    Ok(())
}

async fn keep_sweeping(index: Arc<Mutex<ClusterIndex>>) {
    loop {
        tokio::time::sleep(SWEEP).await;
        lock(&index).sweep(Instant::now());
    }
}
