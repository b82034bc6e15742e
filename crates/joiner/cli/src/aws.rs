//! The flags and helpers that are shared by the commands that call AWS.

use anyhow::{Context, Result};
use clap::ArgAction;
use clap::builder::BoolishValueParser;
use joiner_aws_provider::{AwsSettings, Session};
use joiner_model::Catalog;

use crate::exit::ExternalFailure;
use crate::settings::non_empty;

/// The controller's flags that only apply with `--cloud aws`.
#[derive(Debug, clap::Args)]
#[command(next_help_heading = "With --cloud aws")]
pub struct AwsArgs {
    /// The API server's URL, as nodes reach it [default: from EKS]
    #[arg(long, env, value_name = "URL", value_parser = endpoint)]
    cluster_endpoint: Option<String>,
    /// The API server's CA, as base64 of the PEM [default: the one that Joiner itself trusts]
    #[arg(long, env, value_name = "BASE64")]
    cluster_ca_bundle: Option<String>,
    /// The range of Service addresses, which AL2023 nodes need [default: from EKS]
    #[arg(long, env, value_name = "CIDR", value_parser = cidr)]
    cluster_cidr: Option<String>,
    /// Take the Kubernetes version for image aliases from EKS, not from the API server
    #[arg(long, env, value_name = "BOOL", default_value = "false", action = ArgAction::Set)]
    #[arg(
        num_args = 0..=1,
        default_missing_value = "true",
        value_parser = BoolishValueParser::new()
    )]
    eks_control_plane: bool,
    /// There is no route to the Price List API or IAM: use built-in on-demand prices
    #[arg(long, env, value_name = "BOOL", default_value = "false", action = ArgAction::Set)]
    #[arg(
        num_args = 0..=1,
        default_missing_value = "true",
        value_parser = BoolishValueParser::new()
    )]
    isolated_vpc: bool,
    /// Do not test node classes with EC2's dry runs
    #[arg(long, env, value_name = "BOOL", default_value = "false", action = ArgAction::Set)]
    #[arg(
        num_args = 0..=1,
        default_missing_value = "true",
        value_parser = BoolishValueParser::new()
    )]
    disable_dry_run: bool,
    /// The request rates to keep to, as a multiple of EC2's default ones
    #[arg(
        long,
        env = "JOINER_AWS_RATE_FACTOR",
        default_value = "1",
        value_name = "FACTOR",
        value_parser = factor
    )]
    aws_rate_factor: f64,
}

impl AwsArgs {
    pub fn settings(&self) -> AwsSettings {
        AwsSettings {
            cluster_endpoint: non_empty(&self.cluster_endpoint),
            cluster_ca_bundle: non_empty(&self.cluster_ca_bundle),
            cluster_cidr: non_empty(&self.cluster_cidr),
            eks_control_plane: self.eks_control_plane,
            isolated_vpc: self.isolated_vpc,
            disable_dry_run: self.disable_dry_run,
            rate_factor: self.aws_rate_factor,
            ..AwsSettings::default()
        }
    }
}

/// Fetches the instance types, zones and prices that the account sees in `region`. Without a
/// region, the SDK's is used.
pub fn account_catalog(region: Option<&str>) -> Result<Catalog> {
    let load = async {
        let session = Session::connect(region, 1.0).await?;
        session
            .catalog(&session.built_in_catalog(), false)
            .await
            .context(ExternalFailure::AWS)
    };
    tokio::runtime::Runtime::new()?.block_on(load)
}

fn endpoint(text: &str) -> Result<String, &'static str> {
    let has_host = text
        .strip_prefix("https://")
        .is_some_and(|host| !host.is_empty() && !host.contains(char::is_whitespace));
    if text.is_empty() || has_host {
        Ok(text.to_owned())
    } else {
        Err("expected a URL such as https://api.example.com")
    }
}

fn cidr(text: &str) -> Result<String, &'static str> {
    let is_range = text.split_once('/').is_some_and(|(address, bits)| {
        match (address.parse::<std::net::IpAddr>(), bits.parse::<u8>()) {
            (Ok(address), Ok(bits)) => bits <= if address.is_ipv4() { 32 } else { 128 },
            _ => false,
        }
    });
    if text.is_empty() || is_range {
        Ok(text.to_owned())
    } else {
        Err("expected a range such as 10.100.0.0/16")
    }
}

fn factor(text: &str) -> Result<f64, &'static str> {
    text.parse()
        .ok()
        .filter(|factor| (0.01..=1000.0).contains(factor))
        .ok_or("expected a number from 0.01 to 1000")
}
