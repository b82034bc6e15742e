//! Keeps the agent running while the other pods of a node that is shutting down write their last
//! lines.
//!
//! The kubelet signals all pods that are not critical at once, and the critical ones after those
//! have stopped. A critical agent would evict pods from a full node, so the agent is signalled with
//! the applications and outlasts them by itself.

use std::sync::Arc;
use std::time::Duration;

use joiner_agent_base::context::AgentContext;
use joiner_agent_base::pod::LocalPod;
use joiner_k8s_client::json;
use joiner_k8s_client::pod::ContainerState;
use serde_json::Value;
use tokio::time::{Instant, sleep, timeout};
use tokio_util::sync::CancellationToken;

use crate::identity;

/// The priority of `system-cluster-critical`.
const CRITICAL_PRIORITY: i64 = 2_000_000_000;
/// The kubelet puts this in the Node's Ready condition.
const SHUTDOWN_MESSAGE: &str = "node is shutting down";
/// The kubelet reports the shutdown while it signals the pods, so the report may come this late.
const REPORT_DELAY: Duration = Duration::from_secs(10);
/// The longest wait of an agent that does not know its own pod. EKS gives ordinary pods this long.
const DEFAULT_WAIT: Duration = Duration::from_secs(120);
/// This much of the pod's grace period is kept for the last flush.
const LAST_FLUSH: Duration = Duration::from_secs(5);
const NODE_TIMEOUT: Duration = Duration::from_secs(2);
const POLL: Duration = Duration::from_millis(500);

/// What the API server last said of this node.
#[derive(Clone, Copy, Debug, PartialEq)]
enum NodeState {
    Unknown,
    Up,
    ShuttingDown,
}

/// Cancels the context's `stop` after a signal: at once, or when the node's other pods have stopped.
pub async fn stop_after(signal: CancellationToken, context: AgentContext) {
    signal.cancelled().await;
    outlast_pods(&context).await;
    context.stop.cancel();
}

async fn outlast_pods(context: &AgentContext) {
    let Some(cache) = context.pods.as_ref().filter(|_| !context.options.once) else {
        return;
    };
    let own_name = identity::pod_name();
    let signalled = Instant::now();
    let mut node = NodeState::Unknown;
    loop {
        if node != NodeState::ShuttingDown {
            node = read_node(context).await.unwrap_or(node);
            if node == NodeState::ShuttingDown {
                tracing::info!("the node is shutting down; shipping until its other pods stop");
            }
        }
        if !should_stay(node, &cache.all(), &own_name, signalled.elapsed()) {
            return;
        }
        cache.request_refresh();
        sleep(POLL).await;
    }
}

async fn read_node(context: &AgentContext) -> Option<NodeState> {
    let path = format!("/api/v1/nodes/{}", context.host.node);
    let request = http::Request::get(path).body(Vec::new()).ok()?;
    let answer = context.kubernetes.as_ref()?.request::<Value>(request);
    let node = timeout(NODE_TIMEOUT, answer).await.ok()?.ok()?;
    let message = json::condition(&node, "Ready").map_or("", |ready| json::text(&ready["message"]));
    Some(if message.contains(SHUTDOWN_MESSAGE) {
        NodeState::ShuttingDown
    } else {
        NodeState::Up
    })
}

fn should_stay(node: NodeState, pods: &[Arc<LocalPod>], own_name: &str, waited: Duration) -> bool {
    let own = pods.iter().find(|pod| pod.name == own_name);
    // A rollout and a drain delete the agent's pod. A shutdown does not.
    let unexplained = own.is_some_and(|own| !own.deleting);
    let may_be_shutting_down = match node {
        NodeState::ShuttingDown => true,
        NodeState::Unknown => unexplained,
        NodeState::Up => unexplained && waited < REPORT_DELAY,
    };
    // The kubelet waits for the agent before it stops a more critical pod.
    let highest = own.map_or(0, |own| own.priority).max(CRITICAL_PRIORITY - 1);
    let is_stopping = |pod: &Arc<LocalPod>| {
        pod.name != own_name
            && pod.priority <= highest
            && !pod.is_terminal()
            && (pod.containers.iter()).any(|it| it.state == Some(ContainerState::Running))
    };
    let longest = own
        .and_then(|own| own.grace_seconds)
        .map_or(DEFAULT_WAIT, |seconds| {
            Duration::from_secs(seconds).saturating_sub(LAST_FLUSH)
        });
    may_be_shutting_down && waited < longest && pods.iter().any(is_stopping)
}

#[cfg(test)]
mod tests {
    use joiner_agent_base::pod::Container;

    use super::NodeState::*;
    use super::*;

    fn running(name: &str, priority: i64, deleting: bool) -> Arc<LocalPod> {
        Arc::new(LocalPod {
            name: name.to_owned(),
            priority,
            deleting,
            grace_seconds: Some(150),
            containers: vec![Container {
                state: Some(ContainerState::Running),
                ..Container::default()
            }],
            ..LocalPod::default()
        })
    }

    #[test]
    fn the_agent_stays_only_while_a_shutdown_may_be_stopping_other_pods() {
        let agent = || running("agent", 1_000_000_000, false);
        let app = || running("app", 0, false);
        let dns = || running("dns", CRITICAL_PRIORITY, false);
        let rolled_out = || running("agent", 1_000_000_000, true);
        let critical_agent = running("agent", CRITICAL_PRIORITY + 1000, false);
        for (case, node, pods, seconds, stays) in [
            ("shutdown", ShuttingDown, vec![agent(), app()], 119, true),
            (
                "out of time",
                ShuttingDown,
                vec![agent(), app()],
                145,
                false,
            ),
            ("later group", ShuttingDown, vec![agent(), dns()], 0, false),
            (
                "own group",
                ShuttingDown,
                vec![critical_agent, dns()],
                0,
                true,
            ),
            ("late report", Up, vec![agent(), app()], 9, true),
            ("failed probe", Up, vec![agent(), app()], 10, false),
            ("no API server", Unknown, vec![agent(), app()], 60, true),
            ("rollout", Up, vec![rolled_out(), app()], 0, false),
            (
                "rollout, no answer",
                Unknown,
                vec![rolled_out(), app()],
                0,
                false,
            ),
            ("no pod", Unknown, vec![app()], 0, false),
            ("no pod, shutdown", ShuttingDown, vec![app()], 60, true),
        ] {
            let waited = Duration::from_secs(seconds);
            assert_eq!(should_stay(node, &pods, "agent", waited), stays, "{case}");
        }
    }
}
