//! `joiner webhook`: injects OpenTelemetry into pods, and serves the observability resources.

use std::net::IpAddr;
use std::path::PathBuf;
use std::time::Duration;

use anyhow::Result;
use clap::builder::BoolishValueParser;
use joiner_k8s_client::{Client, Election};
use joiner_webhook::{
    AutoAnnotationConfig, AutoMonitorConfig, CertificateSpec, Certificates, Images,
    InjectionSettings, IssuedSecret, Language, LanguageSettings, Webhook,
};
use tokio::signal::unix::{SignalKind, signal};
use tokio_util::sync::CancellationToken;

use super::controller::listen;
use super::controller::log::LogArgs;
use crate::exit::ExitStatus;
use crate::input::ClusterArgs;

const LEASE: &str = "joiner-webhook";
const EXPORTER_SERVICES: [&str; 2] = ["dcgm-exporter-service", "neuron-monitor-service"];
const EXAMPLES: &str = r#"Examples:
  joiner webhook
  joiner webhook --auto-monitor-config '{"customSelector": {"java": {"namespaces": ["shop"]}}}'
  joiner webhook --auto-monitor-config \
    '{"monitorAllServices": true, "languages": ["python"], "dryRun": true}'"#;

/// The arguments of `joiner webhook`.
#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub struct Args {
    /// The namespace of its Service, Secret and Lease [default: the context's, or the pod's own]
    #[arg(long, short, value_name = "NAMESPACE")]
    namespace: Option<String>,
    /// Where the agents' Services are, and the only namespace in which resources become workloads
    #[arg(long, default_value = "amazon-cloudwatch", value_name = "NAMESPACE", value_parser = host)]
    agent_namespace: String,
    #[command(flatten)]
    cluster: ClusterArgs,
    #[command(flatten)]
    injection: InjectionArgs,
    #[command(flatten)]
    workloads: WorkloadArgs,
    #[command(flatten)]
    certificates: CertificateArgs,
    #[command(flatten)]
    process: ProcessArgs,
    #[command(flatten)]
    log: LogArgs,
}

#[derive(clap::Args)]
#[command(next_help_heading = "Injection")]
struct InjectionArgs {
    /// Pods to instrument without an annotation: monitorAllServices, languages, customSelector,
    /// exclude, restartPods, dryRun
    #[arg(long, value_name = "JSON")]
    auto_monitor_config: Option<AutoMonitorConfig>,
    /// More of customSelector. By language: namespaces, deployments, daemonsets, statefulsets
    #[arg(long, value_name = "JSON")]
    auto_annotation_config: Option<AutoAnnotationConfig>,
    /// By language: the init container's limits and requests, and runtime_metrics
    #[arg(long, value_name = "JSON")]
    auto_instrumentation_config: Option<LanguageSettings>,
    /// For Java pods whose Instrumentation names none
    #[arg(
        long,
        default_value_t = Language::Java.default_image(),
        value_name = "IMAGE",
        value_parser = image
    )]
    auto_instrumentation_java_image: String,
    /// For Node.js pods whose Instrumentation names none
    #[arg(
        long,
        default_value_t = Language::NodeJs.default_image(),
        value_name = "IMAGE",
        value_parser = image
    )]
    auto_instrumentation_nodejs_image: String,
    /// For Python pods whose Instrumentation names none
    #[arg(
        long,
        default_value_t = Language::Python.default_image(),
        value_name = "IMAGE",
        value_parser = image
    )]
    auto_instrumentation_python_image: String,
    /// For .NET pods whose Instrumentation names none
    #[arg(
        long,
        default_value_t = Language::DotNet.default_image(),
        value_name = "IMAGE",
        value_parser = image
    )]
    auto_instrumentation_dotnet_image: String,
}

#[derive(clap::Args)]
#[command(next_help_heading = "Workloads")]
struct WorkloadArgs {
    /// Turn AmazonCloudWatchAgents, DcgmExporters and NeuronMonitors into workloads
    #[arg(long, value_name = "BOOL", default_value = "true", action = clap::ArgAction::Set)]
    #[arg(
        num_args = 0..=1,
        default_missing_value = "true",
        value_parser = BoolishValueParser::new()
    )]
    reconcile: bool,
    /// For an AmazonCloudWatchAgent that names none
    #[arg(
        long,
        default_value_t = Images::default().agent,
        value_name = "IMAGE",
        value_parser = image
    )]
    agent_image: String,
    /// For a DcgmExporter that names none
    #[arg(
        long,
        default_value_t = Images::default().dcgm_exporter,
        value_name = "IMAGE",
        value_parser = image
    )]
    dcgm_exporter_image: String,
    /// For a NeuronMonitor that names none
    #[arg(
        long,
        default_value_t = Images::default().neuron_monitor,
        value_name = "IMAGE",
        value_parser = image
    )]
    neuron_monitor_image: String,
}

#[derive(clap::Args)]
#[command(next_help_heading = "Certificates")]
struct CertificateArgs {
    /// The Service through which the API server calls
    #[arg(long, default_value = "joiner-webhook", value_name = "NAME", value_parser = host)]
    service_name: String,
    /// Another name or address that it calls. May be repeated
    #[arg(long, value_name = "HOST", value_parser = host)]
    tls_name: Vec<String>,
    /// Holds its own certificate
    #[arg(long, default_value = "joiner-webhook-cert", value_name = "NAME", value_parser = host)]
    tls_secret: String,
    /// The mutating and the validating webhook configuration, whose caBundle it keeps
    #[arg(long, default_value = "joiner-webhook", value_name = "NAME", value_parser = host)]
    webhook_configuration: String,
    /// Serve tls.crt and tls.key from here, as with cert-manager, and leave the Secret and caBundle
    /// alone
    #[arg(long, value_name = "DIR")]
    tls_dir: Option<PathBuf>,
    /// Holds the exporters' certificate, in the agents' namespace. Empty for exporters without TLS
    #[arg(long, default_value = "joiner-exporter-cert", value_name = "NAME")]
    exporter_secret: String,
    /// Each is replaced after two thirds of this
    #[arg(long, default_value = "2160h", value_name = "DURATION", value_parser = lifetime)]
    certificate_lifetime: Duration,
}

#[derive(clap::Args)]
#[command(next_help_heading = "The process")]
struct ProcessArgs {
    /// The address of the three ports [default: all]
    #[arg(long, env, value_name = "IP")]
    bind_address: Option<IpAddr>,
    /// Serves admission over TLS. 0 takes any free port
    #[arg(long, default_value = "9443", value_name = "PORT")]
    webhook_port: u16,
    /// Serves /metrics
    #[arg(long, env, default_value = "8080", value_name = "PORT")]
    metrics_port: u16,
    /// Serves /healthz and /readyz
    #[arg(long, env, default_value = "8081", value_name = "PORT")]
    health_probe_port: u16,
    /// Write workloads without the Lease
    #[arg(long, env, value_name = "BOOL", default_value = "false", action = clap::ArgAction::Set)]
    #[arg(
        num_args = 0..=1,
        default_missing_value = "true",
        value_parser = BoolishValueParser::new()
    )]
    disable_leader_election: bool,
}

fn host(text: &str) -> Result<String, &'static str> {
    let text = text.trim_matches(['[', ']']);
    let is_name = !text.is_empty()
        && text
            .bytes()
            .all(|byte| byte.is_ascii_alphanumeric() || b"-.".contains(&byte));
    if is_name || text.parse::<IpAddr>().is_ok() {
        Ok(text.into())
    } else {
        Err("expected letters, digits, hyphens and dots")
    }
}

fn image(text: &str) -> Result<String, &'static str> {
    let is_whole = !text.is_empty() && !text.ends_with(':') && !text.contains(char::is_whitespace);
    if is_whole {
        Ok(text.into())
    } else {
        Err("expected REPOSITORY:TAG")
    }
}

fn lifetime(text: &str) -> Result<Duration, String> {
    let duration = joiner_model::parse_duration(text).map_err(|error| error.to_string())?;
    let range = Duration::from_secs(10)..=Duration::from_hours(24 * 3660);
    let duration = Duration::try_from(duration)
        .ok()
        .filter(|duration| range.contains(duration));
    duration.ok_or_else(|| "expected from 10s to ten years".into())
}

pub fn run(args: Args) -> Result<ExitStatus> {
    args.log.install()?;
    tokio::runtime::Runtime::new()?.block_on(async {
        let stop = CancellationToken::new();
        for kind in [SignalKind::interrupt(), SignalKind::terminate()] {
            let mut signal = signal(kind)?;
            let stop = stop.clone();
            tokio::spawn(async move {
                signal.recv().await;
                tracing::info!("stopping");
                stop.cancel();
            });
        }
        args.webhook()
            .await?
            .run(stop)
            .await
            .map(|()| ExitStatus::Success)
    })
}

impl Args {
    async fn webhook(self) -> Result<Webhook> {
        let Self {
            agent_namespace,
            injection,
            workloads,
            certificates,
            process,
            ..
        } = self;
        let client = self.cluster.access().connect().await?;
        let namespace = self
            .namespace
            .unwrap_or_else(|| client.default_namespace().into());
        let admission =
            listen(process.bind_address, "--webhook-port", process.webhook_port).await?;
        let probes = listen(
            process.bind_address,
            "--health-probe-port",
            process.health_probe_port,
        )
        .await?;
        let metrics = listen(process.bind_address, "--metrics-port", process.metrics_port).await?;
        tracing::info!(
            version = env!("CARGO_PKG_VERSION"),
            webhook_port = admission.local_addr()?.port(),
            health_probe_port = probes.local_addr()?.port(),
            metrics_port = metrics.local_addr()?.port(),
            "listening"
        );
        Ok(Webhook {
            election: process.election(&client, &namespace),
            exporter_secret: if workloads.reconcile {
                certificates.for_exporters(&agent_namespace)
            } else {
                None
            },
            certificates: certificates.own(&namespace),
            images: workloads.images(),
            settings: injection.settings(agent_namespace),
            client,
            admission,
            probes,
            metrics,
        })
    }
}

impl InjectionArgs {
    fn settings(self, agent_namespace: String) -> InjectionSettings {
        let images = [
            (Language::Java, self.auto_instrumentation_java_image),
            (Language::NodeJs, self.auto_instrumentation_nodejs_image),
            (Language::Python, self.auto_instrumentation_python_image),
            (Language::DotNet, self.auto_instrumentation_dotnet_image),
        ];
        let selection = self.auto_monitor_config.unwrap_or_default();
        InjectionSettings {
            agent_namespace,
            images: images.into(),
            languages: self.auto_instrumentation_config.unwrap_or_default(),
            selection: selection.with_listed(self.auto_annotation_config.unwrap_or_default()),
        }
    }
}

impl WorkloadArgs {
    fn images(self) -> Option<Images> {
        if !self.reconcile {
            return None;
        }
        Some(Images {
            agent: self.agent_image,
            dcgm_exporter: self.dcgm_exporter_image,
            neuron_monitor: self.neuron_monitor_image,
        })
    }
}

impl CertificateArgs {
    fn secret(&self, namespace: &str, name: &str, services: &[&str]) -> IssuedSecret {
        let spec = CertificateSpec::for_services(namespace, services, self.certificate_lifetime);
        IssuedSecret {
            namespace: namespace.into(),
            name: name.into(),
            spec,
        }
    }

    fn own(self, namespace: &str) -> Certificates {
        let mut secret = self.secret(namespace, &self.tls_secret, &[&self.service_name]);
        secret.spec.names.extend(self.tls_name);
        let issued = Certificates::Issued {
            secret,
            configuration: self.webhook_configuration,
        };
        self.tls_dir.map_or(issued, Certificates::Folder)
    }

    fn for_exporters(&self, namespace: &str) -> Option<IssuedSecret> {
        if self.exporter_secret.is_empty() {
            return None;
        }
        Some(self.secret(namespace, &self.exporter_secret, &EXPORTER_SERVICES))
    }
}

impl ProcessArgs {
    fn election(&self, client: &Client, namespace: &str) -> Option<Election> {
        if self.disable_leader_election {
            return None;
        }
        let identity = format!(
            "{}_{:016x}",
            std::env::var("HOSTNAME").unwrap_or_default(),
            fastrand::u64(..)
        );
        Some(Election {
            client: client.clone(),
            namespace: namespace.into(),
            name: LEASE.into(),
            identity,
        })
    }
}
