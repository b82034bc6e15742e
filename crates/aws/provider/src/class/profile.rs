//! Creates and deletes the IAM instance profiles that carry an EC2NodeClass's `role`.

use std::collections::BTreeSet;

use aws_sdk_iam::types::{InstanceProfile, Tag};
use jiff::{SignedDuration, Timestamp};
use joiner_model::cloud::{CloudError, ErrorKind};
use joiner_model::{Labels, NodeClass, keys};

use super::{ResolveError, Resolved};
use crate::error::{Result, invalid, is_transient, optional};
use crate::{Aws, digest, tags, timestamp};

const NO_ROLE: &str = "NodeRoleNotFound";
/// A younger profile may be about to be written to a class's status.
const MIN_AGE_TO_DELETE: SignedDuration = SignedDuration::from_mins(30);

impl Aws {
    pub(super) async fn profile(&self, class: &NodeClass) -> Resolved<Option<String>> {
        if let Some(name) = &class.spec.instance_profile {
            return Ok(Some(name.clone()));
        }
        let Some(role) = &class.spec.role else {
            return Err(ResolveError::new(
                "NoRole",
                "neither spec.role nor spec.instanceProfile is set",
            ));
        };
        let role = role.rsplit('/').next().unwrap_or(role);
        // The name follows from the class and the role, so that a retry after a crash finds the
        // same profile.
        let cluster: String = self.settings.cluster_name.chars().take(100).collect();
        let name = format!(
            "{cluster}_{}",
            digest(&format!("{}{role}", self.profile_path(class)))
        );
        if self.settings.read_only {
            return Ok(class.status.instance_profile.clone().or(Some(name)));
        }
        match self
            .profiles
            .get(&name, self.ensure_profile(class, &name, role))
            .await
        {
            Ok(name) => Ok(Some(name)),
            Err(error) if error.code == NO_ROLE => Err(ResolveError::new(NO_ROLE, error.message)),
            Err(error) if is_transient(&error) && self.settings.isolated_vpc => {
                let message = format!(
                    "{}; without a route to IAM, set spec.instanceProfile",
                    error.message
                );
                Err(CloudError { message, ..error }.into())
            }
            Err(error) => Err(error.into()),
        }
    }

    async fn ensure_profile(&self, class: &NodeClass, name: &str, role: &str) -> Result<String> {
        let has_role = |profile: &InstanceProfile| {
            profile
                .roles
                .iter()
                .any(|held| held.role_name.eq_ignore_ascii_case(role))
        };
        // A profile that Karpenter created stays in use.
        if let Some(current) = class
            .status
            .instance_profile
            .as_ref()
            .filter(|current| *current != name)
            && self
                .get_profile(current)
                .await?
                .is_some_and(|found| has_role(&found) && self.owns_profile(&found, class))
        {
            return Ok(current.clone());
        }
        match self.get_profile(name).await? {
            Some(profile) if has_role(&profile) => return Ok(name.to_owned()),
            Some(profile) => self.remove_roles(&profile).await?,
            None => self.create_profile(class, name).await?,
        }
        let add = || {
            self.session
                .iam
                .add_role_to_instance_profile()
                .instance_profile_name(name)
                .role_name(role)
                .send()
        };
        match self.session.send("iam:AddRoleToInstanceProfile", add).await {
            // An error that names the profile only means that IAM does not know it yet, which the
            // next lookup repairs.
            Err(error) if error.kind == ErrorKind::NotFound && !error.message.contains(name) => {
                Err(invalid(
                    NO_ROLE,
                    format!("spec.role: IAM has no role {role:?}"),
                ))
            }
            other => other.map(|_| name.to_owned()),
        }
    }

    async fn create_profile(&self, class: &NodeClass, name: &str) -> Result<()> {
        let mut tags = tags::of_class(&self.settings.cluster_name, class);
        tags.insert(keys::REGION.to_owned(), self.session.region.clone());
        let tags = tags
            .iter()
            .filter_map(|(key, value)| Tag::builder().key(key).value(value).build().ok());
        let request = (self
            .session
            .iam
            .create_instance_profile()
            .instance_profile_name(name))
        .path(self.profile_path(class))
        .set_tags(Some(tags.collect()));
        match self
            .session
            .send("iam:CreateInstanceProfile", || request.clone().send())
            .await
        {
            Err(error) if error.code != "EntityAlreadyExists" => Err(error),
            _ => Ok(()),
        }
    }

    pub(super) async fn delete_profiles_of(&self, class: &NodeClass) -> Result<()> {
        // A class without a role may be in a network with no route to IAM. Garbage collection finds
        // any profile that an earlier `role` left.
        if class.spec.role.is_none() {
            return Ok(());
        }
        let listed = self.list_profiles(&self.profile_path(class)).await?;
        let mut names: BTreeSet<_> = listed
            .into_iter()
            .map(|profile| profile.instance_profile_name)
            .collect();
        names.extend(class.status.instance_profile.clone());
        for name in &names {
            if let Some(profile) = self
                .get_profile(name)
                .await?
                .filter(|found| self.owns_profile(found, class))
            {
                self.delete_profile(&profile).await?;
            }
        }
        Ok(())
    }

    pub(crate) async fn delete_unused_profiles(&self, keep: &BTreeSet<String>) -> Result<()> {
        if self.settings.isolated_vpc {
            return Ok(());
        }
        let mut unused = match self.list_profiles(&self.cluster_profile_path()).await {
            Err(error) if error.kind == ErrorKind::Denied => {
                self.session.warn_once(
                    "profiles",
                    &format!("unused instance profiles are not deleted: {error}"),
                );
                return Ok(());
            }
            other => other?,
        };
        unused.retain(|profile| {
            let age = timestamp(profile.create_date)
                .map(|created| Timestamp::now().duration_since(created));
            let name = &profile.instance_profile_name;
            age.is_some_and(|age| age >= MIN_AGE_TO_DELETE)
                && !keep.contains(name)
                && !self.profiles.has(name)
        });
        if unused.is_empty() {
            return Ok(());
        }
        // Deleting a profile takes the credentials from every instance that has it.
        let attached: BTreeSet<_> = self
            .instances
            .list()
            .await?
            .into_iter()
            .filter_map(|instance| instance.instance_profile)
            .collect();
        let mut outcome = Ok(());
        for profile in unused
            .iter()
            .filter(|profile| !attached.contains(&profile.instance_profile_name))
        {
            outcome = outcome.and(self.delete_profile(profile).await);
        }
        outcome
    }

    async fn delete_profile(&self, profile: &InstanceProfile) -> Result<()> {
        let name = &profile.instance_profile_name;
        self.profiles.forget(name);
        self.remove_roles(profile).await?;
        let request = || {
            self.session
                .iam
                .delete_instance_profile()
                .instance_profile_name(name)
                .send()
        };
        optional(
            self.session
                .send("iam:DeleteInstanceProfile", request)
                .await,
        )?;
        tracing::info!(profile = name, "deleted an instance profile");
        Ok(())
    }

    async fn remove_roles(&self, profile: &InstanceProfile) -> Result<()> {
        for role in &profile.roles {
            let request = (self.session.iam.remove_role_from_instance_profile())
                .instance_profile_name(&profile.instance_profile_name)
                .role_name(&role.role_name);
            optional(
                self.session
                    .send("iam:RemoveRoleFromInstanceProfile", || {
                        request.clone().send()
                    })
                    .await,
            )?;
        }
        Ok(())
    }

    pub(crate) async fn get_profile(&self, name: &str) -> Result<Option<InstanceProfile>> {
        let request = || {
            self.session
                .iam
                .get_instance_profile()
                .instance_profile_name(name)
                .send()
        };
        let found = optional(self.session.send("iam:GetInstanceProfile", request).await)?;
        Ok(found.and_then(|found| found.instance_profile))
    }

    async fn list_profiles(&self, path: &str) -> Result<Vec<InstanceProfile>> {
        let page = |marker| {
            self.session
                .iam
                .list_instance_profiles()
                .path_prefix(path)
                .set_marker(marker)
                .send()
        };
        let action = "iam:ListInstanceProfiles";
        let mut found = self
            .session
            .list(action, page, |page| {
                (Some(page.instance_profiles), page.marker)
            })
            .await?;
        found.retain(|profile| profile.path.starts_with(path));
        Ok(found)
    }

    /// The profile must come from `GetInstanceProfile`, since no other call returns its tags.
    fn owns_profile(&self, profile: &InstanceProfile, class: &NodeClass) -> bool {
        let tags: Labels = profile
            .tags()
            .iter()
            .map(|tag| (tag.key.clone(), tag.value.clone()))
            .collect();
        tags::is_owned(&self.settings.cluster_name, &tags)
            && tags.get(keys::NODE_CLASS) == Some(&class.name)
            && tags.get(keys::REGION) == Some(&self.session.region)
    }

    fn cluster_profile_path(&self) -> String {
        format!(
            "/karpenter/{}/{}/",
            self.session.region, self.settings.cluster_name
        )
    }

    fn profile_path(&self, class: &NodeClass) -> String {
        format!("{}{}/", self.cluster_profile_path(), class.uid)
    }
}
