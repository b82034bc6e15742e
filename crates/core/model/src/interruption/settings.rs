//! The settings that say how each kind of interruption is handled.

use std::collections::BTreeMap;
use std::str::FromStr;

use jiff::SignedDuration;
use serde::de::IntoDeserializer;
use serde::de::value::Error;
use serde::{Deserialize, Serialize};

/// The interruption settings of the whole cluster.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct InterruptionSettings {
    /// The name or URL of the SQS queue.
    pub queue: Option<String>,
    pub zonal_shift: bool,
    /// What is done to nodes that have no NodeClaim.
    pub group_nodes: GroupMode,
    /// Whether the launch hooks of Auto Scaling groups are completed once the node is Ready.
    pub launch_hooks: bool,
    /// The names of the lifecycle hooks that Joiner answers. An empty list means all but those of
    /// EKS's managed node groups.
    pub hook_names: Vec<String>,
    /// How long a termination hook is kept waiting for a drain.
    pub hook_limit: SignedDuration,
    /// How long before maintenance starts a node is drained, whatever the budgets say.
    pub maintenance_lead: SignedDuration,
    /// This applies to nodes that have no NodeClaim, and to NodePools that set no policy.
    pub on_rebalance: RebalancePolicy,
    /// This applies to nodes that have no NodeClaim, and to codes that a NodePool does not list.
    pub on_maintenance: MaintenancePolicies,
}

impl InterruptionSettings {
    pub fn answers_hook(&self, name: &str) -> bool {
        match self.hook_names.as_slice() {
            [] => !["Terminate-LC-Hook", "Launch-LC-Hook"].contains(&name),
            names => names.iter().any(|listed| listed == name),
        }
    }
}

impl Default for InterruptionSettings {
    fn default() -> Self {
        Self {
            queue: None,
            zonal_shift: false,
            group_nodes: GroupMode::default(),
            launch_hooks: false,
            hook_names: Vec::new(),
            hook_limit: SignedDuration::from_hours(1),
            maintenance_lead: SignedDuration::from_hours(1),
            on_rebalance: RebalancePolicy::default(),
            on_maintenance: MaintenancePolicies::default(),
        }
    }
}

/// What an interruption does to a node that has no NodeClaim, such as one of an Auto Scaling group.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum GroupMode {
    #[default]
    Drain,
    CordonOnly,
    DryRun,
    Off,
}

/// What is done to a spot node that gets a rebalance recommendation.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum RebalancePolicy {
    #[default]
    Ignore,
    Cordon,
    Replace,
}

/// What is done to a node that has scheduled maintenance.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum MaintenancePolicy {
    Ignore,
    /// The replacement is launched first and budgets apply, until the maintenance is near.
    #[default]
    Replace,
    /// The node is drained at once.
    Drain,
}

/// EC2's codes of scheduled events.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum MaintenanceCode {
    InstanceReboot,
    SystemReboot,
    SystemMaintenance,
    InstanceRetirement,
    InstanceStop,
}

impl MaintenanceCode {
    /// Reads EC2's own code or that of an AWS Health event, such as
    /// `AWS_EC2_INSTANCE_STOP_SCHEDULED`.
    pub fn of(code: &str) -> Self {
        let code = code.to_ascii_lowercase();
        match ["retirement", "stop", "reboot"]
            .into_iter()
            .find(|word| code.contains(word))
        {
            Some("retirement") => Self::InstanceRetirement,
            Some("stop") => Self::InstanceStop,
            Some(_) if code.contains("system") => Self::SystemReboot,
            Some(_) => Self::InstanceReboot,
            None => Self::SystemMaintenance,
        }
    }
}

/// The policy for each maintenance code, written as `replace` or as `drain,instance-reboot=ignore`.
/// A bare policy holds for the codes that are not listed.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct MaintenancePolicies(BTreeMap<Option<MaintenanceCode>, MaintenancePolicy>);

impl MaintenancePolicies {
    pub fn get(&self, code: MaintenanceCode) -> Option<MaintenancePolicy> {
        self.0.get(&Some(code)).or(self.0.get(&None)).copied()
    }
}

fn from_name<'a, T: Deserialize<'a>>(name: &'a str) -> Result<T, String> {
    T::deserialize(name.trim().into_deserializer()).map_err(|error: Error| error.to_string())
}

impl FromStr for MaintenancePolicies {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let entries = text
            .split(',')
            .filter(|entry| !entry.trim().is_empty())
            .map(|entry| match entry.split_once('=') {
                Some((code, policy)) => Ok((Some(from_name(code)?), from_name(policy)?)),
                None => Ok((None, from_name(entry)?)),
            });
        entries.collect::<Result<_, _>>().map(Self)
    }
}

impl FromStr for GroupMode {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        from_name(text)
    }
}

impl FromStr for RebalancePolicy {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        from_name(text)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_listed_code_wins_over_the_bare_policy() {
        let policies: MaintenancePolicies = "instance-reboot = ignore, drain".parse().unwrap();
        assert_eq!(
            policies.get(MaintenanceCode::InstanceReboot),
            Some(MaintenancePolicy::Ignore)
        );
        assert_eq!(
            policies.get(MaintenanceCode::InstanceStop),
            Some(MaintenancePolicy::Drain)
        );
        let error = "reboot=ignore".parse::<MaintenancePolicies>().unwrap_err();
        assert!(
            error.contains("`reboot`") && error.contains("`instance-reboot`"),
            "{error}"
        );
    }

    #[test]
    fn health_codes_and_ec2_codes_agree() {
        for (health, ec2) in [
            (
                "AWS_EC2_INSTANCE_REBOOT_MAINTENANCE_SCHEDULED",
                "instance-reboot",
            ),
            (
                "AWS_EC2_SYSTEM_REBOOT_MAINTENANCE_SCHEDULED",
                "system-reboot",
            ),
            (
                "AWS_EC2_INSTANCE_NETWORK_MAINTENANCE_SCHEDULED",
                "system-maintenance",
            ),
            (
                "AWS_EC2_PERSISTENT_INSTANCE_RETIREMENT_SCHEDULED",
                "instance-retirement",
            ),
            ("AWS_EC2_INSTANCE_STOP_SCHEDULED", "instance-stop"),
        ] {
            assert_eq!(Ok(MaintenanceCode::of(health)), from_name(ec2));
            assert_eq!(Ok(MaintenanceCode::of(ec2)), from_name(ec2));
        }
    }
}
