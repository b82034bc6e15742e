//! Reads, creates and deletes IAM roles with their policies.

use aws_sdk_iam::types::Tag;
use joiner_aws_infra::{ExistingResource, IamRole, InfraResource, SPOT_SERVICE};
use serde_json::Value;

use super::{Account, Tags, built, document};
use crate::error::{Result, failed, optional};

impl Account {
    pub(super) async fn read_role(&self, name: &str) -> Result<Option<ExistingResource>> {
        let iam = &self.iam;
        let reply = optional(iam.get_role().role_name(name).send().await.map_err(failed))?;
        let Some(stored) = reply.and_then(|reply| reply.role) else {
            return Ok(None);
        };
        let attached = iam
            .list_attached_role_policies()
            .role_name(name)
            .into_paginator()
            .items()
            .send();
        let attached = attached.try_collect().await.map_err(failed)?;
        let mut role = IamRole {
            name: name.to_owned(),
            trust: decode_policy(stored.assume_role_policy_document().unwrap_or_default()),
            managed_policies: attached
                .into_iter()
                .filter_map(|policy| policy.policy_arn)
                .collect(),
            permissions_boundary: stored
                .permissions_boundary()
                .and_then(|boundary| boundary.permissions_boundary_arn.clone()),
            ..IamRole::default()
        };
        let inline = iam
            .list_role_policies()
            .role_name(name)
            .into_paginator()
            .items()
            .send();
        for policy_name in inline.try_collect().await.map_err(failed)? {
            let reply = iam
                .get_role_policy()
                .role_name(name)
                .policy_name(&policy_name)
                .send()
                .await
                .map_err(failed)?;
            role.inline_policies
                .insert(policy_name, decode_policy(&reply.policy_document));
        }
        let profiles = iam
            .list_instance_profiles_for_role()
            .role_name(name)
            .into_paginator()
            .items()
            .send();
        let profiles = profiles.try_collect().await.map_err(failed)?;
        let profiles = profiles
            .into_iter()
            .map(|profile| profile.instance_profile_name)
            .collect();
        let tags = stored
            .tags
            .into_iter()
            .flatten()
            .map(|tag| (tag.key, tag.value))
            .collect();
        Ok(Some(ExistingResource {
            profiles,
            ..ExistingResource::new(InfraResource::Role(role), tags)
        }))
    }

    pub(super) async fn create_role(&self, role: &IamRole, tags: &Tags) -> Result<()> {
        let create = self
            .iam
            .create_role()
            .role_name(&role.name)
            .assume_role_policy_document(role.trust.to_string())
            .set_permissions_boundary(role.permissions_boundary.clone())
            .set_tags(Some(tag_list(tags)?));
        create.send().await.map_err(failed)?;
        self.update_role(role, &bare(role)).await
    }

    pub(super) async fn tag_role(&self, name: &str, tags: &Tags) -> Result<()> {
        let request = self.iam.tag_role().role_name(name);
        let request = request.set_tags(Some(tag_list(tags)?));
        request.send().await.map(drop).map_err(failed)
    }

    /// Removes policies before it adds any, so that the role never exceeds IAM's limits on the way.
    pub(super) async fn update_role(&self, role: &IamRole, old: &IamRole) -> Result<()> {
        let iam = &self.iam;
        let name = &role.name;
        // An organisation may allow the other calls only on a role that has its boundary.
        if let Some(arn) = &role.permissions_boundary
            && role.permissions_boundary != old.permissions_boundary
        {
            let put = iam.put_role_permissions_boundary().role_name(name);
            put.permissions_boundary(arn).send().await.map_err(failed)?;
        }
        for arn in old.managed_policies.difference(&role.managed_policies) {
            iam.detach_role_policy()
                .role_name(name)
                .policy_arn(arn)
                .send()
                .await
                .map_err(failed)?;
        }
        for policy in old
            .inline_policies
            .keys()
            .filter(|policy| !role.inline_policies.contains_key(*policy))
        {
            iam.delete_role_policy()
                .role_name(name)
                .policy_name(policy)
                .send()
                .await
                .map_err(failed)?;
        }
        if role.trust != old.trust {
            let update = iam
                .update_assume_role_policy()
                .role_name(name)
                .policy_document(role.trust.to_string());
            update.send().await.map_err(failed)?;
        }
        for (policy, document) in &role.inline_policies {
            let put = iam
                .put_role_policy()
                .role_name(name)
                .policy_name(policy)
                .policy_document(document.to_string());
            put.send().await.map_err(failed)?;
        }
        for arn in role.managed_policies.difference(&old.managed_policies) {
            iam.attach_role_policy()
                .role_name(name)
                .policy_arn(arn)
                .send()
                .await
                .map_err(failed)?;
        }
        Ok(())
    }

    pub(super) async fn delete_role(&self, role: &IamRole, profiles: &[String]) -> Result<()> {
        for profile in profiles {
            let remove = self
                .iam
                .remove_role_from_instance_profile()
                .role_name(&role.name);
            optional(
                remove
                    .instance_profile_name(profile)
                    .send()
                    .await
                    .map_err(failed),
            )?;
        }
        self.update_role(&bare(role), role).await?;
        self.iam
            .delete_role()
            .role_name(&role.name)
            .send()
            .await
            .map(drop)
            .map_err(failed)
    }

    /// Returns the audiences of an OIDC provider, or `None` if it does not exist.
    pub async fn oidc_audiences(&self, arn: &str) -> Result<Option<Vec<String>>> {
        let request = self.iam.get_open_id_connect_provider();
        let reply = request.open_id_connect_provider_arn(arn).send().await;
        let found = optional(reply.map_err(failed))?;
        Ok(found.map(|provider| provider.client_id_list.unwrap_or_default()))
    }

    pub(super) async fn read_spot_role(&self) -> Result<Option<ExistingResource>> {
        let list = self
            .iam
            .list_roles()
            .path_prefix(format!("/aws-service-role/{SPOT_SERVICE}/"));
        let first = list
            .into_paginator()
            .items()
            .send()
            .try_next()
            .await
            .map_err(failed)?;
        Ok(first.map(|_| ExistingResource::new(InfraResource::SpotRole, [].into())))
    }

    pub(super) async fn create_spot_role(&self) -> Result<()> {
        match self
            .iam
            .create_service_linked_role()
            .aws_service_name(SPOT_SERVICE)
            .send()
            .await
            .map_err(failed)
        {
            // Another cluster's run, or a first spot request, may have created the role meanwhile.
            Err(error) if self.read_spot_role().await?.is_none() => Err(error),
            _ => Ok(()),
        }
    }
}

fn tag_list(tags: &Tags) -> Result<Vec<Tag>> {
    let tag = |(key, value)| built(Tag::builder().key(key).value(value).build());
    tags.iter().map(tag).collect()
}

fn bare(role: &IamRole) -> IamRole {
    IamRole {
        name: role.name.clone(),
        trust: role.trust.clone(),
        permissions_boundary: role.permissions_boundary.clone(),
        ..IamRole::default()
    }
}

/// IAM percent-encodes the documents that it returns.
pub(crate) fn decode_policy(encoded: &str) -> Value {
    let as_form = format!("={}", encoded.replace('+', "%2B"));
    document(
        form_urlencoded::parse(as_form.as_bytes())
            .next()
            .map(|(_, text)| text)
            .as_deref(),
    )
}
