//! Writes the desired resources for other tools: CloudFormation, Terraform, Helm and aws-auth.

mod cloudformation;
mod terraform;

use serde_json::{Value, json};

pub use cloudformation::cloudformation;
pub use terraform::terraform;

use crate::location::{AGENT, CONTROLLER, LINUX_NODE, WINDOWS_NODE};
use crate::{DesiredState, InfraPart, InfraResource, PodCredentials};

impl DesiredState {
    /// Returns the names and ARNs that the chart and the EC2NodeClasses need.
    pub fn outputs(&self) -> Vec<(&'static str, String)> {
        let location = &self.location;
        let has = |part| self.options.parts.contains(&part);
        let outputs = [
            (
                "interruption-queue",
                has(InfraPart::Queue),
                location.queue_name(),
            ),
            (
                "controller-role-arn",
                has(InfraPart::ControllerRole),
                location.role_arn(CONTROLLER),
            ),
            (
                "linux-node-role",
                has(InfraPart::NodeRoles),
                location.name(LINUX_NODE),
            ),
            (
                "windows-node-role",
                has(InfraPart::NodeRoles),
                location.name(WINDOWS_NODE),
            ),
            (
                "agent-role-arn",
                has(InfraPart::NodeRoles) && self.options.agent_service_account.is_some(),
                location.role_arn(AGENT),
            ),
        ];
        outputs
            .into_iter()
            .filter(|(_, wanted, _)| *wanted)
            .map(|(name, _, value)| (name, value))
            .collect()
    }

    fn title(&self) -> String {
        let location = &self.location;
        format!(
            "What Joiner needs for the cluster {} in {}, account {}",
            location.cluster, location.region, location.account
        )
    }

    /// Returns the suffix of a resource's name, such as `linux-node`, from which templates make its
    /// identifier. The queue's is empty.
    fn suffix(&self, name: &str) -> String {
        name.strip_prefix(&self.location.queue_name())
            .unwrap_or(name)
            .trim_start_matches('-')
            .to_owned()
    }

    /// Returns a resource's suffix. A resource that is tied to a role has that role's suffix.
    fn suffix_of(&self, resource: &InfraResource) -> String {
        self.suffix(resource.role().unwrap_or(&resource.name()))
    }

    /// Works like `suffix_of`, but tells the two associations of the agent's role apart.
    fn own_suffix_of(&self, resource: &InfraResource) -> String {
        let suffix = self.suffix_of(resource);
        let accounts = self.options.agent_accounts();
        match resource {
            InfraResource::PodIdentity(identity)
                if suffix == AGENT && accounts.first() != Some(&identity.service_account) =>
            {
                format!("{suffix}-cluster")
            }
            _ => suffix,
        }
    }
}

/// Writes YAML with every string quoted, because YAML 1.1 parsers read `2012-10-17` as a date and
/// `0123` as a number.
fn yaml(mut value: Value) -> String {
    value.sort_all_objects();
    serde_saphyr::to_string_with_options(&value, serde_saphyr::ser_options! { quote_all: true })
        .expect("JSON is valid YAML")
}

/// Writes the chart values that point Joiner at these resources.
pub fn helm_values(desired: &DesiredState) -> String {
    let DesiredState {
        location, options, ..
    } = desired;
    let account = |name: &str, suffix| match options.identity {
        PodCredentials::PodIdentity => json!({"name": name}),
        PodCredentials::Irsa(_) => {
            json!({
                "name": name,
                "annotations": {"eks.amazonaws.com/role-arn": location.role_arn(suffix)},
            })
        }
    };
    let mut values = json!({"settings": {"clusterName": location.cluster}});
    if options.parts.contains(&InfraPart::Queue) {
        values["settings"]["interruptionQueue"] = json!(location.queue_name());
    }
    if options.parts.contains(&InfraPart::ControllerRole) {
        values["serviceAccount"] = account(&options.service_account, CONTROLLER);
    }
    if let Some(name) = &options.agent_service_account
        && options.parts.contains(&InfraPart::NodeRoles)
    {
        values["agent"]["serviceAccount"] = account(name, AGENT);
        values["agent"]["namespace"] = json!(options.agent_namespace);
    }
    let outputs: String = desired
        .outputs()
        .iter()
        .map(|(name, value)| format!("# {name}: {value}\n"))
        .collect();
    format!(
        "# For a release in the namespace {}.\n{outputs}{}",
        options.namespace,
        yaml(values)
    )
}

/// Writes the entries for `mapRoles` in the ConfigMap `kube-system/aws-auth`.
pub fn aws_auth(desired: &DesiredState) -> String {
    let groups = [
        "system:bootstrappers",
        "system:nodes",
        "eks:kube-proxy-windows",
    ];
    let entry = |suffix, groups: &[&str]| {
        json!({
            "rolearn": desired.location.role_arn(suffix),
            "username": "system:node:{{EC2PrivateDNSName}}",
            "groups": groups,
        })
    };
    yaml(json!([
        entry(LINUX_NODE, &groups[..2]),
        entry(WINDOWS_NODE, &groups)
    ]))
}
