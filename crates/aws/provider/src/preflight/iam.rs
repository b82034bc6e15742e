//! Reads the node's and the controller's IAM roles, with their policies, for the preflight checks.

use aws_sdk_iam::types as iam;
use futures::future::try_join_all;
use joiner_aws_infra::SPOT_SERVICE;
use joiner_diagnose_preflight::{Fact, NodeIdentity, RoleFacts, RolePolicies, UnknownFact};
use joiner_model::NodeClass;
use joiner_model::cloud::ErrorKind;
use serde_json::Value;

use super::{Requester, gap};
use crate::error::{Result, optional};
use crate::infra::decode_policy;
use crate::session::without_retries;
use crate::{Aws, timestamp};

fn role_name(name_or_arn: &str) -> &str {
    name_or_arn.rsplit('/').next().unwrap_or_default()
}

impl Aws {
    fn can_reach_iam(&self) -> Fact<()> {
        if self.settings.isolated_vpc {
            Err(UnknownFact::new("an isolated VPC has no route to IAM"))
        } else {
            Ok(())
        }
    }

    pub(super) async fn identity(&self, class: &NodeClass) -> Fact<NodeIdentity> {
        self.can_reach_iam()?;
        let profile = match (
            &class.spec.instance_profile,
            class.spec.role.as_deref().map(role_name),
        ) {
            (Some(profile), _) => profile,
            (None, None) => return Err(UnknownFact::new("the class names no role")),
            (None, Some(name)) => match (self.get_role(name).await, &class.status.instance_profile)
            {
                (Ok(Some(role)), _) => {
                    return Ok(NodeIdentity::Role(self.role_facts(role, Ok(())).await));
                }
                (Ok(None), _) => return Ok(NodeIdentity::NoRole(name.to_owned())),
                // Karpenter's policy lets the controller read only the profile, which shows most of
                // the role.
                (Err(error), Some(profile)) if error.kind == ErrorKind::Denied => profile,
                (Err(error), _) => return Err(gap(error)),
            },
        };
        let Some(found) = self.get_profile(profile).await.map_err(gap)? else {
            return Ok(NodeIdentity::NoProfile(profile.clone()));
        };
        let Some(held) = found.roles.into_iter().next() else {
            return Ok(NodeIdentity::EmptyProfile(profile.clone()));
        };
        // A profile does not show its role's permissions boundary.
        Ok(NodeIdentity::Role(
            match self.get_role(&held.role_name).await {
                Ok(whole) => self.role_facts(whole.unwrap_or(held), Ok(())).await,
                Err(error) => self.role_facts(held, Err(gap(error))).await,
            },
        ))
    }

    /// Returns the controller's role, and whether the credentials in use are that role's. The role
    /// itself is read only if it is `needed`.
    pub(super) async fn controller_role(
        &self,
        requester: &Requester,
        needed: bool,
    ) -> (Fact<RoleFacts>, bool) {
        let (name, is_caller) = match requester {
            Requester::Controller if !needed => (None, true),
            Requester::Controller => (self.caller_role().await, true),
            Requester::Person {
                controller_role: None,
            } => (None, false),
            Requester::Person {
                controller_role: Some(role),
            } => {
                let name = Some(role_name(role).to_owned());
                (name.clone(), self.caller_role().await == name)
            }
        };
        let role = async {
            let (Some(name), true) = (name, needed) else {
                return Err(UnknownFact::new(
                    "the controller's role is not known; name it with --controller-role",
                ));
            };
            self.can_reach_iam()?;
            let role = self.get_role(&name).await.map_err(gap)?;
            Ok(self
                .role_facts(
                    role.ok_or_else(|| UnknownFact::new(format!("IAM has no role {name}")))?,
                    Ok(()),
                )
                .await)
        };
        (role.await, is_caller)
    }

    async fn caller_role(&self) -> Option<String> {
        let sts = aws_sdk_sts::Client::new(&without_retries(&self.session.config));
        let arn = self
            .session
            .send("sts:GetCallerIdentity", || sts.get_caller_identity().send())
            .await
            .ok()?
            .arn?;
        Some(
            arn.split_once(":assumed-role/")?
                .1
                .split('/')
                .next()?
                .to_owned(),
        )
    }

    pub(super) async fn has_spot_role(&self) -> Fact<bool> {
        self.can_reach_iam()?;
        let request = self
            .session
            .iam
            .list_roles()
            .path_prefix(format!("/aws-service-role/{SPOT_SERVICE}/"));
        let page = |marker| request.clone().set_marker(marker).send();
        let roles = self
            .session
            .list("iam:ListRoles", page, |page| {
                (Some(page.roles), page.marker)
            })
            .await;
        Ok(!roles.map_err(gap)?.is_empty())
    }

    async fn get_role(&self, name: &str) -> Result<Option<iam::Role>> {
        let found = self
            .session
            .send("iam:GetRole", || {
                self.session.iam.get_role().role_name(name).send()
            })
            .await;
        Ok(optional(found)?.and_then(|found| found.role))
    }

    async fn role_facts(&self, role: iam::Role, is_whole: Fact<()>) -> RoleFacts {
        RoleFacts {
            policies: async { is_whole.and(self.policies(&role).await.map_err(gap)) }.await,
            created: timestamp(role.create_date).unwrap_or_default(),
            trust: decode_policy(role.assume_role_policy_document().unwrap_or_default()),
            arn: role.arn,
        }
    }

    async fn policies(&self, role: &iam::Role) -> Result<RolePolicies> {
        let session = &self.session;
        let name = &role.role_name;
        let page = |marker| {
            session
                .iam
                .list_attached_role_policies()
                .role_name(name)
                .set_marker(marker)
                .send()
        };
        let attached = session.list("iam:ListAttachedRolePolicies", page, |page| {
            (page.attached_policies, page.marker)
        });
        let attached = attached.await?;
        let arns = attached.iter().filter_map(|policy| policy.policy_arn());
        let mut documents = try_join_all(arns.map(|arn| self.managed_policy(arn))).await?;

        let page = |marker| {
            session
                .iam
                .list_role_policies()
                .role_name(name)
                .set_marker(marker)
                .send()
        };
        for inline in session
            .list("iam:ListRolePolicies", page, |page| {
                (Some(page.policy_names), page.marker)
            })
            .await?
        {
            let request = || {
                session
                    .iam
                    .get_role_policy()
                    .role_name(name)
                    .policy_name(&inline)
                    .send()
            };
            documents.push(decode_policy(
                &session
                    .send("iam:GetRolePolicy", request)
                    .await?
                    .policy_document,
            ));
        }
        let boundary = match role
            .permissions_boundary()
            .and_then(|boundary| boundary.permissions_boundary_arn())
        {
            Some(arn) => Some(self.managed_policy(arn).await?),
            None => None,
        };
        Ok(RolePolicies {
            documents,
            boundary,
        })
    }

    async fn managed_policy(&self, arn: &str) -> Result<Value> {
        let session = &self.session;
        let iam = &self.session.iam;
        let policy = session
            .send("iam:GetPolicy", || iam.get_policy().policy_arn(arn).send())
            .await?
            .policy;
        let version = policy.and_then(|policy| policy.default_version_id);
        let request = || {
            iam.get_policy_version()
                .policy_arn(arn)
                .set_version_id(version.clone())
                .send()
        };
        let version = session
            .send("iam:GetPolicyVersion", request)
            .await?
            .policy_version;
        Ok(decode_policy(
            &version
                .and_then(|version| version.document)
                .unwrap_or_default(),
        ))
    }
}
