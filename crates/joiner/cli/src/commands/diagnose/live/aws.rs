//! Gathers fresh evidence about an instance from AWS, with the user's own credentials.

use std::sync::Arc;

use joiner_aws_provider::{Aws, AwsSettings};
use joiner_engine::join_failure::JoinEvidence;
use joiner_model::cloud::{CloudCall, CloudError, CloudReply};
use joiner_model::preflight::{CheckStatus, PreflightSubject};

use super::{Args, NodeLookup};
use crate::commands::doctor::cluster_facts;

const OWNER_TAG: &str = "kubernetes.io/cluster/";

/// Adds what AWS knows to the evidence. Returns true if EC2 answered that it has no such instance.
pub async fn ask(args: &Args, found: &NodeLookup, evidence: &mut JoinEvidence) -> bool {
    let Some(id) = &found.instance else {
        return false;
    };
    match gather(args, found, id, evidence).await {
        Ok(is_not_listed) => is_not_listed,
        Err(error) => {
            evidence.gaps.insert("ec2".to_owned(), error.to_string());
            false
        }
    }
}

async fn connect(cluster_name: String) -> Result<Aws, CloudError> {
    Aws::connect(AwsSettings {
        cluster_name,
        read_only: true,
        ..AwsSettings::default()
    })
    .await
}

async fn gather(
    args: &Args,
    found: &NodeLookup,
    id: &str,
    evidence: &mut JoinEvidence,
) -> Result<bool, CloudError> {
    let recorded = found.record.as_ref().map(|record| &record.cluster);
    let mut aws = connect(
        match args
            .cluster_name
            .iter()
            .chain(recorded)
            .find(|name| !name.is_empty())
        {
            Some(name) => name.clone(),
            None => owner_of(id).await?,
        },
    )
    .await?;
    let mut is_not_listed = false;
    if let CloudReply::CloudEvidence(gathered) = aws
        .call(CloudCall::Gather {
            id: id.to_owned(),
            remote: args.ssm,
        })
        .await
    {
        is_not_listed = gathered.not_listed;
        evidence.add_cloud(*gathered);
    }
    if let Some((class, client)) = found
        .class
        .clone()
        .zip(args.cluster.access().connect().await.ok())
    {
        aws = aws.reading_cluster(move || Box::pin(cluster_facts(client.clone())));
        let mut results = aws
            .preflight(&PreflightSubject {
                class,
                pools: Vec::new(),
                types: Arc::default(),
            })
            .await;
        // The controller's flags are not known here, so a check that passes rules nothing out.
        results.retain(|result| result.status == CheckStatus::Failed);
        joiner_diagnose_logs::preflight::apply_check_results(&results, &mut evidence.facts);
    }
    Ok(is_not_listed)
}

/// Returns the name of the cluster that the instance's tags name, or "" if they name none.
async fn owner_of(id: &str) -> Result<String, CloudError> {
    let instances = match connect(String::new())
        .await?
        .call(CloudCall::DescribeInstance { id: id.to_owned() })
        .await
    {
        CloudReply::Failed(error) => return Err(error),
        CloudReply::Instances(instances) => instances,
        _ => Vec::new(),
    };
    let mut keys = instances.iter().flat_map(|instance| instance.tags.keys());
    Ok(keys
        .find_map(|key| key.strip_prefix(OWNER_TAG))
        .unwrap_or_default()
        .to_owned())
}
