//! Reads and changes the resources that `joiner-aws-infra` describes.
//!
//! Each resource gets its tags in the call that creates it, and loses them only with the call that
//! deletes it. So a run that dies leaves nothing that the next one does not recognise.

mod eks;
mod queue;
mod role;
mod rule;

use std::collections::{BTreeMap, HashMap};
use std::time::Duration;

use aws_config::retry::RetryConfig;
use backon::{ConstantBuilder, Retryable};
use joiner_aws_infra::{
    ClusterLocation, ExistingResource, InfraPlan, InfraResource, ResourceAction, ResourceChange,
    ResourceScope,
};
use serde_json::Value;

pub use eks::EksCluster;
pub(crate) use role::decode_policy;

use crate::error::{Result, failed, invalid};
use crate::session::{Session, concerning, during};

type Tags = BTreeMap<String, String>;

/// The clients with which `joiner infra` reads and changes one cluster's resources.
pub struct Account {
    pub location: ClusterLocation,
    eks: aws_sdk_eks::Client,
    events: aws_sdk_eventbridge::Client,
    iam: aws_sdk_iam::Client,
    sqs: aws_sdk_sqs::Client,
}

impl Account {
    /// Returns the id of the account that the session's credentials belong to.
    pub async fn id(session: &Session) -> Result<String> {
        let caller = aws_sdk_sts::Client::new(&session.config)
            .get_caller_identity()
            .send()
            .await;
        let caller = caller.map_err(|error| during("sts:GetCallerIdentity", failed(error)))?;
        caller
            .account
            .ok_or_else(|| invalid("NoAccount", "STS named no account"))
    }

    pub fn new(session: &Session, location: ClusterLocation) -> Self {
        let config = session
            .config
            .to_builder()
            .retry_config(RetryConfig::standard().with_max_attempts(6))
            .build();
        Self {
            location,
            eks: aws_sdk_eks::Client::new(&config),
            events: aws_sdk_eventbridge::Client::new(&config),
            iam: aws_sdk_iam::Client::new(&config),
            sqs: aws_sdk_sqs::Client::new(&config),
        }
    }

    /// Returns the scope's resources that exist, each after those that it needs. EKS is asked only
    /// if there is a `cluster`.
    pub async fn read(
        &self,
        scope: &ResourceScope,
        cluster: Option<&EksCluster>,
    ) -> Result<Vec<ExistingResource>> {
        let mut found = Vec::new();
        if let Some(name) = &scope.queue {
            found.extend(
                self.read_queue(name)
                    .await
                    .map_err(|error| concerning(&format!("queue {name}"), error))?,
            );
        }
        for name in &scope.rules {
            found.extend(
                self.read_rule(name)
                    .await
                    .map_err(|error| concerning(&format!("rule {name}"), error))?,
            );
        }
        for name in &scope.roles {
            found.extend(
                self.read_role(name)
                    .await
                    .map_err(|error| concerning(&format!("role {name}"), error))?,
            );
        }
        if scope.spot_role {
            found.extend(
                self.read_spot_role()
                    .await
                    .map_err(|error| concerning("the role for spot", error))?,
            );
        }
        if cluster.is_some_and(|cluster| cluster.has_access_entries) {
            for arn in &scope.node_role_arns {
                found.extend(
                    self.read_access_entry(arn)
                        .await
                        .map_err(|error| concerning("access entries", error))?,
                );
            }
        }
        if cluster.is_some() && !scope.pod_role_arns.is_empty() {
            found.extend(
                self.read_pod_identities()
                    .await
                    .map_err(|error| concerning("Pod Identity associations", error))?,
            );
        }
        Ok(found)
    }

    /// Makes the plan's changes in order, and calls `done` after each. A plan with a blocked change
    /// is refused whole.
    pub async fn carry_out(
        &self,
        plan: &InfraPlan,
        mut done: impl FnMut(&ResourceChange),
    ) -> Result<()> {
        if let Some(change) = plan.blocked().next() {
            return Err(invalid("Blocked", format!("cannot {change}")));
        }
        let about = |change: &ResourceChange, error| {
            concerning(&format!("{} {}", change.kind, change.name), error)
        };
        // Resources that are replaced are deleted first: once their role exists again, nothing
        // would show that they are stale.
        for change in plan
            .changes
            .iter()
            .filter(|change| change.action == ResourceAction::Replace)
        {
            if let Some(found) = &change.found {
                self.delete(found)
                    .await
                    .map_err(|error| about(change, error))?;
            }
        }
        for change in &plan.changes {
            let result = match (&change.wanted, &change.found) {
                (Some(wanted), Some(found)) if change.action == ResourceAction::Update => {
                    self.update(wanted, found, &change.tags).await
                }
                (Some(wanted), _) => self.create(wanted, &change.tags).await,
                (None, Some(found)) => self.delete(found).await,
                (None, None) => Ok(()),
            };
            result.map_err(|error| about(change, error))?;
            done(change);
        }
        Ok(())
    }

    async fn create(&self, wanted: &InfraResource, tags: &Tags) -> Result<()> {
        match wanted {
            InfraResource::Queue(queue) => self.put_queue(queue, None, tags).await,
            InfraResource::Rule(rule) => self.put_rule(rule, None, tags).await,
            InfraResource::Role(role) => self.create_role(role, tags).await,
            InfraResource::AccessEntry(entry) => self.create_access_entry(entry, tags).await,
            InfraResource::PodIdentity(identity) => self.create_pod_identity(identity, tags).await,
            InfraResource::SpotRole => self.create_spot_role().await,
        }
    }

    async fn update(
        &self,
        wanted: &InfraResource,
        found: &ExistingResource,
        tags: &Tags,
    ) -> Result<()> {
        if tags
            .iter()
            .any(|(key, value)| found.tags.get(key) != Some(value))
        {
            self.tag(found, tags).await?;
        }
        match (wanted, &found.resource) {
            (InfraResource::Queue(queue), _) => {
                self.put_queue(queue, Some(&found.handle), tags).await
            }
            (InfraResource::Rule(rule), InfraResource::Rule(old)) => {
                self.put_rule(rule, Some(old), tags).await
            }
            (InfraResource::Role(role), InfraResource::Role(old)) => {
                self.update_role(role, old).await
            }
            // The other kinds are replaced if more than their tags differ.
            _ => Ok(()),
        }
    }

    async fn tag(&self, found: &ExistingResource, tags: &Tags) -> Result<()> {
        match &found.resource {
            InfraResource::Queue(_) => self.tag_queue(&found.handle, tags).await,
            InfraResource::Rule(_) => self.tag_rule(&found.arn, tags).await,
            InfraResource::Role(role) => self.tag_role(&role.name, tags).await,
            InfraResource::AccessEntry(_) | InfraResource::PodIdentity(_) => {
                self.tag_in_eks(&found.arn, tags).await
            }
            InfraResource::SpotRole => Ok(()),
        }
    }

    async fn delete(&self, found: &ExistingResource) -> Result<()> {
        let result = match &found.resource {
            InfraResource::Queue(_) => self.delete_queue(&found.handle).await,
            InfraResource::Rule(rule) => self.delete_rule(rule).await,
            InfraResource::Role(role) => self.delete_role(role, &found.profiles).await,
            InfraResource::AccessEntry(entry) => self.delete_access_entry(entry).await,
            InfraResource::PodIdentity(_) => self.delete_pod_identity(&found.handle).await,
            InfraResource::SpotRole => Ok(()),
        };
        crate::error::optional(result).map(drop)
    }
}

fn tag_map(tags: &Tags) -> Option<HashMap<String, String>> {
    Some(tags.clone().into_iter().collect())
}

fn tags_of(tags: Option<HashMap<String, String>>) -> Tags {
    tags.into_iter().flatten().collect()
}

/// A document that is not JSON stays text, and so shows as a difference.
fn document(text: Option<&str>) -> Value {
    text.filter(|text| !text.is_empty())
        .map_or(Value::Null, |text| {
            serde_json::from_str(text).unwrap_or(text.into())
        })
}

/// Repeats a call for a little over a minute while it fails with `code`: that is how long a new
/// role may take to show in other services, and how long a deleted queue's name stays taken.
async fn retry_while_failing_with<T, F: Future<Output = Result<T>>>(
    code: &str,
    call: impl FnMut() -> F,
) -> Result<T> {
    let every_few_seconds = ConstantBuilder::new()
        .with_delay(Duration::from_secs(3))
        .with_max_times(25);
    call.retry(every_few_seconds)
        .when(|error| error.code.contains(code))
        .await
}

/// Converts the error of an SDK builder that checks its required fields.
fn built<T>(result: Result<T, aws_smithy_types::error::operation::BuildError>) -> Result<T> {
    result.map_err(|error| invalid("IncompleteRequest", error.to_string()))
}
