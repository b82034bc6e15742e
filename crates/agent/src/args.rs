//! The command line.

use std::net::SocketAddr;
use std::path::PathBuf;

use clap::builder::NonEmptyStringValueParser;
use clap::{Args, Parser, Subcommand, ValueEnum, value_parser};

use crate::config::values::{GroupClass, Retention};

const ROOT: &str = if cfg!(windows) { r"C:\" } else { "/" };
const STATE: &str = if cfg!(windows) { r"C:\ProgramData\joiner-agent" } else { "/var/lib/joiner-agent" };

/// Ships a Kubernetes node's logs, and a cluster's events, to CloudWatch.
#[derive(Parser)]
#[command(name = "joiner-agent", version)]
pub struct Cli {
    #[command(subcommand)]
    pub command: Command,
}

#[derive(Subcommand)]
pub enum Command {
    /// Ship logs until told to stop, then flush.
    Run(Box<RunArgs>),
    /// Validate a configuration, and name the keys in it that are not supported.
    Check(CheckArgs),
}

#[derive(Args)]
pub struct CheckArgs {
    /// The CloudWatch agent's JSON.
    #[arg(value_name = "FILE", required_unless_present = "config", conflicts_with = "config")]
    pub file: Option<PathBuf>,
    /// The same, spelt as for `run`.
    #[arg(long, short = 'f', value_name = "FILE")]
    pub config: Option<PathBuf>,
    /// Exit with 1 if any key is not supported.
    #[arg(long)]
    pub strict: bool,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
pub enum Part {
    /// This node's logs: for a DaemonSet.
    Logs,
    /// Kubernetes events: for a Deployment.
    Cluster,
}

#[derive(Clone, Args)]
pub struct RunArgs {
    /// What to ship.
    #[arg(long, value_delimiter = ',', default_value = "logs")]
    pub only: Vec<Part>,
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
    #[arg(long, env = "CLUSTER_NAME", help_heading = "Identity", value_parser = NonEmptyStringValueParser::new())]
    pub cluster_name: Option<String>,
    /// Names the log streams.
    #[arg(long, env = "K8S_NODE_NAME", help_heading = "Identity", value_parser = NonEmptyStringValueParser::new())]
    pub node_name: Option<String>,
    /// [default: the configuration's, AWS_REGION, the Node's, the AWS SDK's]
    #[arg(long, help_heading = "Identity")]
    pub region: Option<String>,
    /// [default: the Node's]
    #[arg(long, help_heading = "Identity")]
    pub zone: Option<String>,
    /// [default: the Node's]
    #[arg(long, help_heading = "Identity")]
    pub instance_id: Option<String>,

    /// [default: KUBECONFIG or the pod's ServiceAccount; without either, node logs do without Kubernetes]
    #[arg(long, value_name = "FILE", help_heading = "Kubernetes")]
    pub kubeconfig: Option<PathBuf>,
    /// The kubeconfig's context.
    #[arg(long, help_heading = "Kubernetes")]
    pub context: Option<String>,
    /// Ask this kubelet for pods' details, such as https://10.0.0.1:10250, and spare the API server a watch.
    #[arg(long, value_name = "URL", help_heading = "Kubernetes")]
    pub kubelet_url: Option<http::Uri>,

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
    #[arg(long, value_name = "MIB", default_value_t = 64, help_heading = "Limits", value_parser = value_parser!(u16).range(48..))]
    pub memory_mib: u16,
    /// The most that the spool may take of the state folder; 0 turns it off.
    #[arg(long, value_name = "MIB", default_value_t = 1024, help_heading = "Limits")]
    pub spool_mib: u32,
    /// The most that deleted files may take of the node's disk, held open because the spool has no room for them.
    #[arg(long, value_name = "MIB", default_value_t = 1024, help_heading = "Limits")]
    pub hold_mib: u32,
    /// How long the flush after a signal may take.
    #[arg(long, value_name = "SECONDS", default_value_t = 25, help_heading = "Limits")]
    pub shutdown_seconds: u32,

    /// Serve /healthz, /readyz and /metrics here, such as 0.0.0.0:2020.
    #[arg(long, value_name = "ADDRESS", help_heading = "The agent itself")]
    pub listen: Option<SocketAddr>,
    /// Append the agent's own log to this file, not to standard error.
    #[arg(long, value_name = "FILE", help_heading = "The agent itself")]
    pub log_file: Option<PathBuf>,
    /// Run under the Windows service manager.
    #[cfg(windows)]
    #[arg(long, help_heading = "The agent itself")]
    pub windows_service: bool,
}
