//! Gathers the facts of `joiner doctor` that come from AWS.

use std::sync::Arc;

use anyhow::{Context, Result};
use joiner_aws_provider::infra::Account;
use joiner_aws_provider::{Aws, AwsSettings, Requester, Session};
use joiner_diagnose_preflight::{ClusterFacts, ClusterSettings};
use joiner_model::preflight::PreflightSubject;

use super::{Args, CheckInputs};
use crate::exit::ExternalFailure;

pub(super) async fn gather(
    args: &Args,
    cluster_settings: &ClusterSettings,
    cluster: &ClusterFacts,
    subjects: &[Arc<PreflightSubject>],
    queue: Option<&str>,
) -> Result<CheckInputs> {
    let unnamed =
        "no controller's Deployment names the cluster; give --cluster-name, or --without-account";
    let settings = AwsSettings {
        cluster_name: cluster_settings.cluster_name.clone().context(unnamed)?,
        cluster_endpoint: cluster_settings.endpoint.clone(),
        cluster_ca_bundle: cluster_settings.ca_bundle.clone(),
        cluster_cidr: cluster_settings.service_cidr.clone(),
        cluster_dns: cluster_settings.dns_ip.clone(),
        kubernetes_version: cluster_settings.kubernetes_version.clone(),
        read_only: true,
        ..AwsSettings::default()
    };
    let session = Session::connect(args.region.as_deref(), settings.rate_factor).await?;
    // This call needs no permission, so it tests the credentials. Without it, bad credentials would
    // look like forty checks that were denied.
    Account::id(&session)
        .await
        .context("no usable credentials; see --without-account")
        .context(ExternalFailure::AWS)?;
    let aws = Aws::new(session, settings);
    let requester = Requester::Person {
        controller_role: args.controller_role.clone(),
    };
    let mut classes = Vec::new();
    for subject in subjects {
        classes.push(aws.class_facts(subject, cluster.clone(), &requester).await);
    }
    let queue = match queue {
        Some(name) => aws.queue_facts(name).await,
        None => Ok(None),
    };
    Ok(CheckInputs { classes, queue })
}
