//! Reads and changes what ties roles to an EKS cluster: access entries and Pod Identity
//! associations.

use aws_sdk_eks::types::AuthenticationMode;
use joiner_aws_infra::{AccessEntry, ExistingResource, InfraResource, PodIdentity};

use super::{Account, Tags, retry_while_failing_with, tag_map, tags_of};
use crate::error::{Result, failed, optional};
use crate::session::during;

/// EKS returns this code for a role that is too new for it to see.
const NEW_ROLE: &str = "InvalidParameterException";

/// The facts about an EKS cluster that decide which resources it needs.
pub struct EksCluster {
    pub oidc_issuer: Option<String>,
    pub has_access_entries: bool,
}

impl Account {
    pub async fn eks_cluster(&self) -> Result<Option<EksCluster>> {
        let reply = self
            .eks
            .describe_cluster()
            .name(&self.location.cluster)
            .send()
            .await;
        let reply = optional(reply.map_err(|error| during("eks:DescribeCluster", failed(error))))?;
        Ok(reply
            .and_then(|reply| reply.cluster)
            .map(|cluster| EksCluster {
                oidc_issuer: cluster.identity.and_then(|identity| identity.oidc?.issuer),
                has_access_entries: cluster
                    .access_config
                    .and_then(|config| config.authentication_mode)
                    != Some(AuthenticationMode::ConfigMap),
            }))
    }

    pub(super) async fn read_access_entry(
        &self,
        role_arn: &str,
    ) -> Result<Option<ExistingResource>> {
        let request = self
            .eks
            .describe_access_entry()
            .cluster_name(&self.location.cluster)
            .principal_arn(role_arn);
        let stored =
            optional(request.send().await.map_err(failed))?.and_then(|reply| reply.access_entry);
        Ok(stored.map(|stored| {
            let entry = AccessEntry {
                role_arn: role_arn.to_owned(),
                kind: stored.r#type.unwrap_or_default(),
            };
            ExistingResource {
                arn: stored.access_entry_arn.unwrap_or_default(),
                ..ExistingResource::new(InfraResource::AccessEntry(entry), tags_of(stored.tags))
            }
        }))
    }

    pub(super) async fn create_access_entry(&self, entry: &AccessEntry, tags: &Tags) -> Result<()> {
        let create = self
            .eks
            .create_access_entry()
            .cluster_name(&self.location.cluster)
            .principal_arn(&entry.role_arn);
        let create = create.r#type(&entry.kind).set_tags(tag_map(tags));
        retry_while_failing_with(NEW_ROLE, || async {
            create.clone().send().await.map(drop).map_err(failed)
        })
        .await
    }

    pub(super) async fn delete_access_entry(&self, entry: &AccessEntry) -> Result<()> {
        let delete = self
            .eks
            .delete_access_entry()
            .cluster_name(&self.location.cluster)
            .principal_arn(&entry.role_arn);
        delete.send().await.map(drop).map_err(failed)
    }

    /// Returns all the cluster's associations, since an earlier run may have named another service
    /// account.
    pub(super) async fn read_pod_identities(&self) -> Result<Vec<ExistingResource>> {
        let cluster = &self.location.cluster;
        let list = self
            .eks
            .list_pod_identity_associations()
            .cluster_name(cluster)
            .into_paginator()
            .items()
            .send();
        let mut found = Vec::new();
        for id in list
            .try_collect()
            .await
            .map_err(failed)?
            .into_iter()
            .filter_map(|summary| summary.association_id)
        {
            let reply = self
                .eks
                .describe_pod_identity_association()
                .cluster_name(cluster)
                .association_id(&id)
                .send()
                .await;
            let Some(stored) = optional(reply.map_err(failed))?.and_then(|reply| reply.association)
            else {
                continue;
            };
            let identity = PodIdentity {
                namespace: stored.namespace.unwrap_or_default(),
                service_account: stored.service_account.unwrap_or_default(),
                role_arn: stored.role_arn.unwrap_or_default(),
            };
            found.push(ExistingResource {
                handle: id,
                arn: stored.association_arn.unwrap_or_default(),
                ..ExistingResource::new(InfraResource::PodIdentity(identity), tags_of(stored.tags))
            });
        }
        Ok(found)
    }

    pub(super) async fn create_pod_identity(
        &self,
        identity: &PodIdentity,
        tags: &Tags,
    ) -> Result<()> {
        let create = (self
            .eks
            .create_pod_identity_association()
            .cluster_name(&self.location.cluster))
        .namespace(&identity.namespace)
        .service_account(&identity.service_account)
        .role_arn(&identity.role_arn)
        .set_tags(tag_map(tags));
        retry_while_failing_with(NEW_ROLE, || async {
            create.clone().send().await.map(drop).map_err(failed)
        })
        .await
    }

    pub(super) async fn tag_in_eks(&self, arn: &str, tags: &Tags) -> Result<()> {
        let request = self
            .eks
            .tag_resource()
            .resource_arn(arn)
            .set_tags(tag_map(tags));
        request.send().await.map(drop).map_err(failed)
    }

    pub(super) async fn delete_pod_identity(&self, id: &str) -> Result<()> {
        let delete = self
            .eks
            .delete_pod_identity_association()
            .cluster_name(&self.location.cluster)
            .association_id(id);
        delete.send().await.map(drop).map_err(failed)
    }
}
