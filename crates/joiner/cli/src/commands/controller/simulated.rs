//! Connects the controller to a simulated cloud, for `--cloud simulated`.

use std::path::PathBuf;
use std::sync::Arc;

use anyhow::{Context, Result, bail};
use joiner_controller::{Cloud, facts};
use joiner_engine::Config;
use joiner_k8s_client::Client;
use joiner_model::cloud::{CloudCall, CloudReply};
use joiner_model::{SignedDuration, Timestamp};
use joiner_sim_live::{SimulatedCloud, find_real_node};
use joiner_sim_memory::{CloudFaults, SimCloud, Timing};
use tokio::sync::Mutex;

use super::interval;
use crate::exit::ExternalFailure;
use crate::settings::share;

/// The controller's flags that only apply with `--cloud simulated`.
#[derive(Debug, clap::Args)]
#[command(next_help_heading = "The simulated cloud")]
pub struct SimulatedArgs {
    /// The least time from a launch until the node is usable
    #[arg(long, default_value = "3s", value_name = "DURATION", value_parser = interval)]
    simulated_boot: SignedDuration,
    /// Each stage of a boot takes longer at random, by up to this percentage
    #[arg(long, default_value = "100", value_name = "PERCENT")]
    simulated_jitter: u16,
    /// The chance that a call is throttled, that its reply is lost, and that a launch gives another
    /// listed type
    #[arg(long, default_value = "0", value_name = "SHARE", value_parser = share)]
    simulated_faults: f64,
    /// Where the instances are kept [default: a file for each cluster in the temporary folder]
    #[arg(long, value_name = "FILE")]
    simulated_state: Option<PathBuf>,
    /// Run no kubelets and never write the instances' file, so that a benchmark measures the
    /// controller alone
    #[arg(long)]
    simulated_detached: bool,
}

struct Simulated(SimulatedCloud);

#[async_trait::async_trait]
impl Cloud for Simulated {
    fn name(&self) -> &'static str {
        "simulated"
    }

    async fn call(&self, call: CloudCall) -> CloudReply {
        self.0.call(call).await
    }
}

/// A simulated cloud that runs no kubelets and writes no file, for benchmarks of the controller
/// alone.
struct Detached(Mutex<SimCloud>);

#[async_trait::async_trait]
impl Cloud for Detached {
    fn name(&self) -> &'static str {
        "simulated"
    }

    async fn call(&self, call: CloudCall) -> CloudReply {
        let mut cloud = self.0.lock().await;
        cloud.advance(Timestamp::now());
        cloud.call(Timestamp::now(), &call)
    }
}

impl SimulatedArgs {
    pub async fn open(&self, client: &Client, config: &Config) -> Result<Arc<dyn Cloud>> {
        if !config.dry_run
            && let Some(node) = find_real_node(client)
                .await
                .context(ExternalFailure::KUBERNETES)?
        {
            bail!(
                "--cloud simulated would harm this cluster, whose node {node} is real; see \
                 --context and --dry-run"
            );
        }
        let mut cloud = SimCloud::new(config.catalog.clone(), config.seed);
        let tenth = self.simulated_boot / 10;
        let jitter = f64::from(self.simulated_jitter) / 100.0;
        cloud.timing = Timing {
            join: tenth * 6,
            ready: tenth * 3,
            settle: tenth,
            shutdown: tenth * 3,
            jitter,
        };
        let chance = self.simulated_faults;
        cloud.faults = CloudFaults {
            errors: chance,
            lost_replies: chance,
            other_type: chance,
            ..Default::default()
        };
        cloud.settings = config.settings.clone();
        if self.simulated_detached {
            if let Some(file) = &self.simulated_state {
                let name = || file.display().to_string();
                cloud
                    .restore(&std::fs::read_to_string(file).with_context(name)?)
                    .with_context(name)?;
            }
            return Ok(Arc::new(Detached(cloud.into())));
        }
        let file = match &self.simulated_state {
            Some(file) => std::path::absolute(file)?,
            None => {
                let uid = facts::cluster_uid(client)
                    .await
                    .context(ExternalFailure::KUBERNETES)?;
                std::env::temp_dir().join(format!("joiner-simulated-{uid}.json"))
            }
        };
        let kubelet_client = if config.dry_run {
            None
        } else {
            Some(client.clone())
        };
        let opened = SimulatedCloud::open(cloud, file.clone(), kubelet_client);
        Ok(Arc::new(Simulated(
            opened.with_context(|| file.display().to_string())?,
        )))
    }
}
