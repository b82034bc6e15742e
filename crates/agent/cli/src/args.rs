//! The command line.

use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::path::PathBuf;
use std::str::FromStr;

use clap::builder::NonEmptyStringValueParser;
use clap::{Args, Parser, Subcommand, ValueEnum, value_parser};
use joiner_agent_base::config::values::{GroupClass, Retention};

const ROOT: &str = if cfg!(windows) { r"C:\" } else { "/" };
const STATE: &str = if cfg!(windows) {
    r"C:\ProgramData\joiner-agent"
} else {
    "/var/lib/joiner-agent"
};

const EXAMPLES: &str = "Examples:
  joiner-agent check config.json    # is it valid, and what would it cost?
  joiner-agent run --cluster-name prod --node-name web-1 --dry-run --once

Exit status: 0 all is well; 1 check --strict has warnings; 2 bad flags or configuration; 3 data \
                        could not be sent.";
const RUN_EXAMPLES: &str = "Examples:
  joiner-agent run --cluster-name prod --node-name web-1 --host-root /host    # in a DaemonSet
  joiner-agent run --cluster-name prod --only cluster -f config.json          # in a Deployment
  joiner-agent run --cluster-name prod --node-name web-1 --dry-run --once     # only print";
const CHECK_EXAMPLES: &str = "Examples:
  joiner-agent check config.json
  joiner-agent check config.json --strict --nodes 200 -o json";
const COMPLETIONS_EXAMPLES: &str = "Examples:
  joiner-agent completions bash > ~/.local/share/bash-completion/completions/joiner-agent
  joiner-agent completions powershell | Out-String | Invoke-Expression";

/// Ships the logs, metrics and traces of a Kubernetes node or cluster to CloudWatch and X-Ray.
#[derive(Parser)]
#[command(name = "joiner-agent", version, after_help = EXAMPLES)]
pub struct Cli {
    #[command(subcommand)]
    pub command: Command,
}

/// The subcommands of `joiner-agent`.
#[derive(Subcommand)]
pub enum Command {
    /// Ship until told to stop, then flush.
    #[command(after_help = RUN_EXAMPLES)]
    Run(Box<RunArgs>),
    /// Validate a configuration, name the keys in it that are not supported, and estimate its
    /// monthly bill.
    #[command(after_help = CHECK_EXAMPLES)]
    Check(CheckArgs),
    /// Print the script with which a shell completes commands and flags.
    #[command(after_help = COMPLETIONS_EXAMPLES)]
    Completions {
        /// The shell that will read the script.
        shell: clap_complete::Shell,
    },
}

/// The arguments of `joiner-agent check`.
#[derive(Args)]
pub struct CheckArgs {
    /// The CloudWatch agent's JSON.
    #[arg(
        value_name = "FILE",
        required_unless_present = "config",
        conflicts_with = "config"
    )]
    pub file: Option<PathBuf>,
    /// The same, spelt as for `run`.
    #[arg(long, short = 'f', value_name = "FILE")]
    pub config: Option<PathBuf>,
    /// Exit with 1 if any key is not supported.
    #[arg(long)]
    pub strict: bool,
    /// How to print the result.
    #[arg(long, short = 'o', value_name = "FORMAT", default_value = "table")]
    pub output: Output,
    #[command(flatten)]
    pub size: joiner_agent_metrics::bill::ClusterSize,
}

/// The values of `--output`.
#[derive(Clone, Copy, PartialEq, ValueEnum)]
pub enum Output {
    Table,
    Json,
}

/// The values of `--only`: the parts of the agent that can run without each other.
#[derive(Clone, Copy, PartialEq, ValueEnum)]
pub enum Component {
    /// This node's logs: for a DaemonSet.
    Logs,
    /// This node's Container Insights, accelerators, Prometheus targets, StatsD and embedded
    /// metrics.
    Metrics,
    /// X-Ray and Application Signals, for this node's pods.
    Traces,
    /// Kubernetes events and the cluster's metrics: for a Deployment.
    Cluster,
}

/// The values of `--pods-from`.
#[derive(Clone, Copy, PartialEq, ValueEnum)]
pub enum PodSource {
    /// A watch of this node's pods on the API server.
    Api,
    /// The kubelet's `/pods`.
    Kubelet,
}

/// The arguments of `joiner-agent run`.
#[derive(Clone, Args)]
pub struct RunArgs {
    /// What to ship. [default: logs, and the metrics and traces that the configuration asks for]
    #[arg(long, value_delimiter = ',')]
    pub only: Vec<Component>,
    /// The CloudWatch agent's JSON, with an optional `joiner` section.
    #[arg(long, short = 'f', value_name = "FILE")]
    pub config: Option<PathBuf>,
    /// Where the node's file system is mounted.
    #[arg(long, value_name = "DIR", default_value = ROOT)]
    pub host_root: PathBuf,
    /// For checkpoints and the spool. It should outlive the pod.
    #[arg(long, value_name = "DIR", default_value = STATE)]
    pub state_dir: PathBuf,
    /// Print records instead of sending them. Reads from the start, and stores nothing.
    #[arg(long)]
    pub dry_run: bool,
    /// Ship what the node has now, then exit.
    #[arg(long)]
    pub once: bool,

    /// Names the log groups.
    #[arg(
        long,
        env = "CLUSTER_NAME",
        help_heading = "Identity",
        value_parser = NonEmptyStringValueParser::new()
    )]
    pub cluster_name: Option<String>,
    /// Names the log streams.
    #[arg(
        long,
        env = "K8S_NODE_NAME",
        help_heading = "Identity",
        value_parser = NonEmptyStringValueParser::new()
    )]
    pub node_name: Option<String>,
    /// The AWS region to send to. [default: the configuration's, AWS_REGION, the Node's, the AWS
    /// SDK's]
    #[arg(long, help_heading = "Identity")]
    pub region: Option<String>,
    /// The node's zone. [default: the Node's]
    #[arg(long, help_heading = "Identity")]
    pub zone: Option<String>,
    /// The node's EC2 instance. [default: the Node's]
    #[arg(long, help_heading = "Identity")]
    pub instance_id: Option<String>,

    /// How to reach the API server. [default: KUBECONFIG or the pod's ServiceAccount; without
    /// either, node logs do without Kubernetes]
    #[arg(long, value_name = "FILE", help_heading = "Kubernetes")]
    pub kubeconfig: Option<PathBuf>,
    /// The kubeconfig's context.
    #[arg(long, help_heading = "Kubernetes")]
    pub context: Option<String>,
    /// This node's kubelet, such as https://10.0.0.1:10250: for its statistics, and for pods'
    /// details.
    #[arg(long, value_name = "URL", help_heading = "Kubernetes", value_parser = address::<http::Uri>)]
    pub kubelet_url: Option<http::Uri>,
    /// Where pods' details come from. [default: the kubelet, if there is a --kubelet-url]
    #[arg(
        long,
        value_name = "SOURCE",
        help_heading = "Kubernetes",
        requires_if("kubelet", "kubelet_url")
    )]
    pub pods_from: Option<PodSource>,
    /// The cluster's agent, which knows the Services of pods and the workloads behind addresses.
    #[arg(long, value_name = "URL", help_heading = "Kubernetes")]
    pub cluster_agent_url: Option<reqwest::Url>,

    /// Set on every group that the agent writes to.
    #[arg(long, value_name = "DAYS", help_heading = "Log groups")]
    pub retention_days: Option<Retention>,
    /// STANDARD or INFREQUENT_ACCESS, for groups that the agent creates.
    #[arg(long, value_name = "CLASS", help_heading = "Log groups")]
    pub log_class: Option<GroupClass>,
    /// Encrypts every group that the agent writes to.
    #[arg(long, value_name = "ARN", help_heading = "Log groups")]
    pub kms_key_id: Option<String>,

    /// The memory budget of the whole process.
    #[arg(
        long,
        value_name = "MIB",
        default_value_t = 64,
        help_heading = "Limits",
        value_parser = value_parser!(u16).range(48..)
    )]
    pub memory_mib: u16,
    /// The most that the spool may take of the state folder; 0 turns it off.
    #[arg(
        long,
        value_name = "MIB",
        default_value_t = 1024,
        help_heading = "Limits"
    )]
    pub spool_mib: u32,
    /// The most that deleted files may take of the node's disk, held open because the spool has no
    /// room for them.
    #[arg(
        long,
        value_name = "MIB",
        default_value_t = 1024,
        help_heading = "Limits"
    )]
    pub hold_mib: u32,
    /// How long the flush after a signal may take.
    #[arg(
        long,
        value_name = "SECONDS",
        default_value_t = 25,
        help_heading = "Limits"
    )]
    pub shutdown_seconds: u32,

    /// Serve /healthz, /readyz and /metrics here, such as 0.0.0.0:2020.
    #[arg(long, value_name = "ADDRESS", help_heading = "The agent itself", value_parser = address::<SocketAddr>)]
    pub listen: Option<SocketAddr>,
    /// The address of every metrics or traces listener that the configuration gives none.
    #[arg(
        long,
        value_name = "IP",
        default_value = "0.0.0.0",
        help_heading = "The agent itself"
    )]
    pub bind: IpAddr,
    /// Serve the kube_* series and the lookups of node agents here, such as 0.0.0.0:2021.
    #[arg(long, value_name = "ADDRESS", help_heading = "The cluster agent", value_parser = address::<SocketAddr>)]
    pub cluster_listen: Option<SocketAddr>,
    /// Ship Kubernetes events.
    #[arg(
        long,
        value_name = "BOOL",
        default_value_t = true,
        help_heading = "The cluster agent"
    )]
    #[arg(action = clap::ArgAction::Set, num_args = 0..=1, default_missing_value = "true")]
    pub events: bool,
    /// Append the agent's own log to this file, not to standard error.
    #[arg(long, value_name = "FILE", help_heading = "The agent itself")]
    pub log_file: Option<PathBuf>,
    /// Run under the Windows service manager.
    #[cfg(windows)]
    #[arg(long, help_heading = "The agent itself")]
    pub windows_service: bool,
}

/// Parses a URL or a socket address whose IP may be in brackets even if it is IPv4. A manifest
/// cannot know the family of `$(HOST_IP)`.
fn address<T: FromStr>(text: &str) -> Result<T, T::Err> {
    let unbracketed = || {
        let (before, rest) = text.split_once('[')?;
        let (ip, after) = rest.split_once(']')?;
        Some(format!("{before}{}{after}", ip.parse::<Ipv4Addr>().ok()?))
    };
    unbracketed().as_deref().unwrap_or(text).parse()
}
