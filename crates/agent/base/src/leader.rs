//! Lets one of several cluster agents do a piece of work, by a Lease.

use std::hash::{BuildHasher, RandomState};
use std::time::Duration;

use joiner_k8s_client::{Client, Election};

use crate::context::AgentContext;

const RELEASE_LIMIT: Duration = Duration::from_secs(2);

/// Runs `work` whenever this agent holds the Lease, until the agent stops. A dry run holds none, and
/// always works. The health of `topics` is forgotten along with the Lease.
pub async fn while_leading<Work: Future<Output = ()>>(
    context: &AgentContext,
    client: &Client,
    lease: &str,
    topics: &[&str],
    work: impl Fn() -> Work,
) {
    if context.options.dry_run {
        context.stop.run_until_cancelled(work()).await;
        return;
    }
    let pod = std::env::var("HOSTNAME").unwrap_or_default();
    let election = Election {
        client: client.clone(),
        namespace: client.default_namespace().to_owned(),
        name: lease.into(),
        identity: format!("{pod}_{:016x}", RandomState::new().hash_one(0)),
    };
    while let Some(leadership) = context
        .stop
        .run_until_cancelled(election.clone().win())
        .await
    {
        tracing::info!("this agent now reports {}", topics.join(", "));
        tokio::select! {
            biased;
            () = leadership.lost() => {}
            () = context.stop.cancelled() => {}
            () = work() => {}
        }
        topics.iter().for_each(|topic| context.status.forget(topic));
        let _ = tokio::time::timeout(RELEASE_LIMIT, leadership.release()).await;
    }
}
