//! Karpenter's settings that affect decisions. They keep Karpenter's flags and environment
//! variables.

use clap::builder::BoolishValueParser;
use clap::{ArgAction, ValueEnum};
use joiner_model::{FeatureGates, Settings, SignedDuration};

/// The flags that Joiner shares with Karpenter. The previews take them too, so that they decide as
/// the controller would.
#[derive(Debug, Clone, clap::Args)]
#[command(next_help_heading = "Karpenter's settings")]
pub struct SettingsArgs {
    /// A batch of pods closes once none has joined it for this long
    #[arg(
        long,
        env,
        default_value = "1s",
        value_name = "DURATION",
        value_parser = joiner_model::parse_duration
    )]
    batch_idle_duration: SignedDuration,
    /// A batch of pods closes after this long at the latest
    #[arg(
        long,
        env,
        default_value = "10s",
        value_name = "DURATION",
        value_parser = joiner_model::parse_duration
    )]
    batch_max_duration: SignedDuration,
    /// Whether preferred affinities and ScheduleAnyway spreads count
    #[arg(
        long,
        env,
        default_value = "Respect",
        value_name = "POLICY",
        ignore_case = true
    )]
    preference_policy: PreferencePolicy,
    /// Whether a node may be launched with fewer choices than its pool's minValues
    #[arg(
        long,
        env,
        default_value = "Strict",
        value_name = "POLICY",
        ignore_case = true
    )]
    min_values_policy: MinValuesPolicy,
    /// The share of a type's memory that the kubelet does not see, from 0 to 1
    #[arg(long, env, default_value = "0.075", value_name = "SHARE", value_parser = share)]
    vm_memory_overhead_percent: f64,
    /// Network interfaces of each node that hold no pod addresses
    #[arg(long, env, default_value = "0", value_name = "COUNT")]
    reserved_enis: u32,
    /// Launch no node for pods with dynamic resource claims
    #[arg(long, env, default_value = "true", value_name = "BOOL", action = ArgAction::Set)]
    #[arg(
        num_args = 0..=1,
        default_missing_value = "true",
        value_parser = BoolishValueParser::new()
    )]
    ignore_dra_requests: bool,
    /// Gates, such as NodeRepair=true,SpotToSpotConsolidation=true. Also: ReservedCapacity,
    /// NodeOverlay, StaticCapacity, CapacityBuffer
    #[arg(
        long,
        env,
        default_value = "ReservedCapacity=true",
        value_name = "GATES"
    )]
    feature_gates: FeatureGates,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, ValueEnum)]
#[value(rename_all = "PascalCase")]
enum PreferencePolicy {
    Respect,
    Ignore,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, ValueEnum)]
#[value(rename_all = "PascalCase")]
enum MinValuesPolicy {
    Strict,
    BestEffort,
}

impl SettingsArgs {
    /// Returns the settings from the flags. Joiner's own settings keep their defaults, because they
    /// come from the ConfigMap.
    pub fn settings(&self) -> Settings {
        Settings {
            batch_idle: self.batch_idle_duration,
            batch_max: self.batch_max_duration,
            ignore_preferences: self.preference_policy == PreferencePolicy::Ignore,
            min_values_best_effort: self.min_values_policy == MinValuesPolicy::BestEffort,
            ignore_resource_claims: self.ignore_dra_requests,
            vm_memory_overhead: self.vm_memory_overhead_percent,
            reserved_enis: self.reserved_enis,
            gates: self.feature_gates,
            ..Settings::default()
        }
    }
}

/// Treats an empty value as unset, because charts set a variable to "" when they have no value for
/// it.
pub fn non_empty(value: &Option<String>) -> Option<String> {
    value.clone().filter(|value| !value.is_empty())
}

/// Parses a fraction that is at least 0 and below 1.
pub fn share(text: &str) -> Result<f64, &'static str> {
    text.parse()
        .ok()
        .filter(|share| (0.0..1.0).contains(share))
        .ok_or("expected a share below 1, such as 0.075")
}
