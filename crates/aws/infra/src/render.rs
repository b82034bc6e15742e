//! A description, written for other tools.

mod cloudformation;
mod terraform;

use serde_json::{Value, json};

pub use cloudformation::cloudformation;
pub use terraform::terraform;

use crate::site::{AGENT, CONTROLLER, LINUX_NODE, WINDOWS_NODE};
use crate::{Description, Identity, Part, Resource};

impl Description {
    /// What the chart and node classes need to know, by name.
    pub fn outputs(&self) -> Vec<(&'static str, String)> {
        let site = &self.site;
        let has = |part| self.options.parts.contains(&part);
        let outputs = [
            ("interruption-queue", has(Part::Queue), site.queue_name()),
            ("controller-role-arn", has(Part::ControllerRole), site.role_arn(CONTROLLER)),
            ("linux-node-role", has(Part::NodeRoles), site.name(LINUX_NODE)),
            ("windows-node-role", has(Part::NodeRoles), site.name(WINDOWS_NODE)),
            (
                "agent-role-arn",
                has(Part::NodeRoles) && self.options.agent_service_account.is_some(),
                site.role_arn(AGENT),
            ),
        ];
        outputs.into_iter().filter(|(_, wanted, _)| *wanted).map(|(name, _, value)| (name, value)).collect()
    }

    fn title(&self) -> String {
        let site = &self.site;
        format!("What Joiner needs for the cluster {} in {}, account {}", site.cluster, site.region, site.account)
    }

    /// What a template calls the resource with this name: a suffix such as `linux-node`. The queue has none.
    fn suffix(&self, name: &str) -> String {
        name.strip_prefix(&self.site.queue_name()).unwrap_or(name).trim_start_matches('-').to_owned()
    }

    /// Also for a resource that is tied to a role, which goes by that role's.
    fn suffix_of(&self, resource: &Resource) -> String {
        self.suffix(resource.role().unwrap_or(&resource.name()))
    }

    /// Tells the two associations of the agent's role apart.
    fn own_suffix_of(&self, resource: &Resource) -> String {
        let suffix = self.suffix_of(resource);
        let accounts = self.options.agent_accounts();
        match resource {
            Resource::PodIdentity(identity)
                if suffix == AGENT && accounts.first() != Some(&identity.service_account) =>
            {
                format!("{suffix}-cluster")
            }
            _ => suffix,
        }
    }
}

/// Every string is quoted, since readers of YAML 1.1 take `2012-10-17` for a date and `0123` for a number.
fn yaml(mut value: Value) -> String {
    value.sort_all_objects();
    serde_saphyr::to_string_with_options(&value, serde_saphyr::ser_options! { quote_all: true })
        .expect("JSON is valid YAML")
}

pub fn helm_values(description: &Description) -> String {
    let Description { site, options, .. } = description;
    let account = |name: &str, suffix| match options.identity {
        Identity::PodIdentity => json!({"name": name}),
        Identity::Irsa(_) => {
            json!({"name": name, "annotations": {"eks.amazonaws.com/role-arn": site.role_arn(suffix)}})
        }
    };
    let mut values = json!({"settings": {"clusterName": site.cluster}});
    if options.parts.contains(&Part::Queue) {
        values["settings"]["interruptionQueue"] = json!(site.queue_name());
    }
    if options.parts.contains(&Part::ControllerRole) {
        values["serviceAccount"] = account(&options.service_account, CONTROLLER);
    }
    if let Some(name) = options.agent_service_account.as_ref().filter(|_| options.parts.contains(&Part::NodeRoles)) {
        values["agent"]["serviceAccount"] = account(name, AGENT);
        values["agent"]["namespace"] = json!(options.agent_namespace);
    }
    let outputs: String = description.outputs().iter().map(|(name, value)| format!("# {name}: {value}\n")).collect();
    format!("# For a release in the namespace {}.\n{outputs}{}", options.namespace, yaml(values))
}

/// The entries for `mapRoles` in the ConfigMap `kube-system/aws-auth`.
pub fn aws_auth(description: &Description) -> String {
    let groups = ["system:bootstrappers", "system:nodes", "eks:kube-proxy-windows"];
    let entry = |suffix, groups: &[&str]| json!({"rolearn": description.site.role_arn(suffix), "username": "system:node:{{EC2PrivateDNSName}}", "groups": groups});
    yaml(json!([entry(LINUX_NODE, &groups[..2]), entry(WINDOWS_NODE, &groups)]))
}
