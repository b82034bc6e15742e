//! The table of Joiner's own settings. They are parsed by it, and `docs/settings.md` is generated
//! from it.

use jiff::tz::TimeZone;

use super::values::{
    count, dollars, limits, list, parse_duration, parsed, reserved_instances, savings_plans, share,
    switch, wait,
};
use crate::join::ClassSettings;
use crate::{PoolSettings, Settings};

/// One setting, which is stored in a field of `T`.
pub struct Setting<T> {
    /// In an annotation, [`super::ANNOTATION_PREFIX`] comes before this key.
    pub key: &'static str,
    /// This is empty for a setting that is unset by default.
    pub default: &'static str,
    pub example: &'static str,
    pub meaning: &'static str,
    /// Parses and stores a value. It changes nothing unless the whole value is well formed.
    pub set: fn(&mut T, &str) -> Result<(), String>,
}

/// The settings that are keys of Joiner's ConfigMap.
pub const CLUSTER_SETTINGS: &[Setting<Settings>] = &[
    Setting {
        key: "bind-pods",
        default: "true",
        example: "false",
        meaning: "Joiner binds the planned pods to each new node. Without that, plans leave slack \
                  for kube-scheduler.",
        set: |to, text| switch(text).map(|on| to.bind_pods = on),
    },
    Setting {
        key: "limits",
        default: "",
        example: "cpu=2000, memory=8Ti, nodes=300",
        meaning: "Caps on the capacity of all pools together.",
        set: |to, text| limits(text).map(|limits| to.cluster_limits = limits),
    },
    Setting {
        key: "priority-cutoff",
        default: "",
        example: "-10",
        meaning: "Pods of a lower priority use spare room, but get no new node.",
        set: |to, text| parsed(text).map(|priority| to.priority_cutoff = Some(priority)),
    },
    Setting {
        key: "alternative-margin",
        default: "5%",
        example: "15%",
        meaning: "How much dearer than the planned type an alternative on a NodeClaim may be.",
        set: |to, text| share(text, 0, 1000).map(|margin| to.alternative_margin = margin),
    },
    Setting {
        key: "fallback-margin",
        default: "75%",
        example: "0%",
        meaning: "How much dearer an on-demand NodeClaim's fallback types may be. EC2 launches one \
                  only if it has none of the cheaper types.",
        set: |to, text| share(text, 0, 1000).map(|margin| to.fallback_margin = margin),
    },
    Setting {
        key: "savings-plans",
        default: "",
        example: "compute=12.50, m6i=3",
        meaning: "On-demand use that Savings Plans cover, in USD an hour at on-demand prices: \
                  `compute` for any family, or one family. It is filled before anything else is \
                  bought.",
        set: |to, text| savings_plans(text).map(|plans| to.commitments.extend(plans)),
    },
    Setting {
        key: "reserved-instances",
        default: "",
        example: "m6i.large=10, c6a.xlarge@us-east-1a=4",
        meaning: "Reserved Instances by type, in any zone or in one. They are filled before \
                  anything else is bought.",
        set: |to, text| reserved_instances(text).map(|held| to.commitments.extend(held)),
    },
    Setting {
        key: "breaker-nodes",
        default: "5",
        example: "20",
        meaning: "Garbage collection stops when more machines than this seem lost, and also more \
                  than `breaker-share`.",
        set: |to, text| count(text).map(|nodes| to.breaker_nodes = nodes),
    },
    Setting {
        key: "breaker-share",
        default: "20%",
        example: "100%",
        meaning: "The share of all machines that may seem lost. At 100%, garbage collection never \
                  stops for their number.",
        set: |to, text| share(text, 0, 100).map(|share| to.breaker_share = share),
    },
    Setting {
        key: "group-nodes",
        default: "drain",
        example: "cordon-only",
        meaning: "What an interruption does to a node that has no NodeClaim: `drain`, \
                  `cordon-only`, `dry-run` or `off`.",
        set: |to, text| parsed(text).map(|mode| to.interruption.group_nodes = mode),
    },
    Setting {
        key: "launch-hooks",
        default: "false",
        example: "true",
        meaning: "Complete an Auto Scaling group's launch hook once its node is Ready.",
        set: |to, text| switch(text).map(|on| to.interruption.launch_hooks = on),
    },
    Setting {
        key: "hook-names",
        default: "",
        example: "drain, node-ready",
        meaning: "The lifecycle hooks that Joiner answers. With none set, all but those of EKS's \
                  managed node groups.",
        set: |to, text| list(text, ',', parsed).map(|names| to.interruption.hook_names = names),
    },
    Setting {
        key: "hook-limit",
        default: "1h",
        example: "20m",
        meaning: "How long an Auto Scaling group's termination hook waits for a drain.",
        set: |to, text| parse_duration(text).map(|limit| to.interruption.hook_limit = limit),
    },
    Setting {
        key: "maintenance-lead",
        default: "1h",
        example: "6h",
        meaning: "This long before scheduled maintenance, a node is drained whatever the budgets \
                  say.",
        set: |to, text| parse_duration(text).map(|lead| to.interruption.maintenance_lead = lead),
    },
    Setting {
        key: "on-rebalance",
        default: "ignore",
        example: "replace",
        meaning: "The answer to a rebalance recommendation: `ignore`, `cordon` or `replace`.",
        set: |to, text| parsed(text).map(|policy| to.interruption.on_rebalance = policy),
    },
    Setting {
        key: "on-maintenance",
        default: "",
        example: "drain, instance-reboot=ignore",
        meaning: "The answer to scheduled maintenance, for all event codes or for one: `replace` \
                  (first, and within budgets; this is done when nothing is set), `drain` or \
                  `ignore`.",
        set: |to, text| parsed(text).map(|policies| to.interruption.on_maintenance = policies),
    },
    Setting {
        key: "join-timeout",
        default: "15m",
        example: "10m",
        meaning: "How long a Linux machine may take from its launch until its node registers.",
        set: |to, text| wait(text).map(|limit| to.join.timeout = limit),
    },
    Setting {
        key: "windows-join-timeout",
        default: "30m",
        example: "45m",
        meaning: "The same for Windows.",
        set: |to, text| wait(text).map(|limit| to.join.windows_timeout = limit),
    },
    Setting {
        key: "end-failed-joins-early",
        default: "true",
        example: "false",
        meaning: "A machine is given up as soon as a cause is certain and fatal.",
        set: |to, text| switch(text).map(|on| to.join.end_early = on),
    },
    Setting {
        key: "join-backoff-after",
        default: "3",
        example: "5",
        meaning: "After this many failed joins in a row with one cause, their node class is \
                  backed off. `0` never does.",
        set: |to, text| count(text).map(|failures| to.join.backoff_after = failures),
    },
    Setting {
        key: "join-backoff",
        default: "5m",
        example: "15m",
        meaning: "How long the first back-off lasts. Each further one doubles, up to eight times \
                  this.",
        set: |to, text| wait(text).map(|length| to.join.backoff = length),
    },
    Setting {
        key: "keep-failed-machines",
        default: "0",
        example: "2",
        meaning: "How many machines that never registered are left running for inspection.",
        set: |to, text| count(text).map(|most| to.join.keep = most),
    },
    Setting {
        key: "keep-failed-machines-for",
        default: "1h",
        example: "8h",
        meaning: "How long each of them is kept.",
        set: |to, text| wait(text).map(|length| to.join.keep_for = length),
    },
];

/// The settings that are annotations of an EC2NodeClass.
pub const CLASS_SETTINGS: &[Setting<ClassSettings>] = &[
    Setting {
        key: "boot-logs",
        default: "false",
        example: "true",
        meaning: "New machines send their boot logs to CloudWatch. No running node is replaced.",
        set: |to, text| switch(text).map(|on| to.boot_logs = on),
    },
    Setting {
        key: "boot-logs-for",
        default: "30m",
        example: "1h",
        meaning: "How long they do so, unless the agent takes over first.",
        set: |to, text| wait(text).map(|limit| to.boot_logs_for = limit),
    },
    Setting {
        key: "join-timeout",
        default: "",
        example: "40m",
        meaning: "As the ConfigMap's key of this name, for this class and any system.",
        set: |to, text| wait(text).map(|limit| to.join_timeout = Some(limit)),
    },
];

/// The settings that are annotations of a NodePool.
pub const POOL_SETTINGS: &[Setting<PoolSettings>] = &[
    Setting {
        key: "node-cost",
        default: "0",
        example: "0.021",
        meaning: "USD an hour that each node costs beside its instance, such as for disks and \
                  per-host licences.",
        set: |to, text| dollars(text).map(|cost| to.node_cost = cost),
    },
    Setting {
        key: "headroom",
        default: "0%",
        example: "10%",
        meaning: "The share of each new node's CPU and memory that the plan leaves free.",
        set: |to, text| share(text, 0, 90).map(|headroom| to.headroom = headroom),
    },
    Setting {
        key: "max-workload-share",
        default: "",
        example: "50%",
        meaning: "The share of a new node's CPU or memory that several pods of one workload may \
                  take together.",
        set: |to, text| share(text, 1, 100).map(|most| to.max_workload_share = Some(most)),
    },
    Setting {
        key: "on-demand-floor",
        default: "0",
        example: "3",
        meaning: "Spot is bought only once the pool has this many nodes that are not spot. A \
                  percentage, such as `30%`, is of its nodes and also of its CPU.",
        set: |to, text| parsed(text).map(|floor| to.on_demand_floor = floor),
    },
    Setting {
        key: "spot-zone-share",
        default: "60%",
        example: "100%",
        meaning: "The most of the pool's spot CPU that plans put in one zone, once it has six spot \
                  nodes.",
        set: |to, text| share(text, 1, 100).map(|most| to.spot_shares.zone = most),
    },
    Setting {
        key: "spot-type-share",
        default: "",
        example: "50%",
        meaning: "The same for one instance type in one zone. With none set, a third.",
        set: |to, text| share(text, 1, 100).map(|most| to.spot_shares.spot_pool = most),
    },
    Setting {
        key: "budget-time-zone",
        default: "",
        example: "Europe/Berlin",
        meaning: "The time zone of the budgets' schedules and of `disrupt-only-during`, in place \
                  of UTC.",
        set: |to, text| {
            let zone = TimeZone::get(text)
                .map_err(|_| "expected an IANA time zone such as Europe/Berlin")?;
            to.disruption.time_zone = Some(zone);
            Ok(())
        },
    },
    Setting {
        key: "disrupt-only-during",
        default: "",
        example: "0 22 * * 1-5 for 6h; 0 0 * * 6 for 48h",
        meaning: "Voluntary disruption starts only within one of these windows.",
        set: |to, text| list(text, ';', parsed).map(|windows| to.disruption.only_during = windows),
    },
    Setting {
        key: "disruption-rate",
        default: "",
        example: "10/1h",
        meaning: "At most this many nodes are disrupted voluntarily in any such period.",
        set: |to, text| parsed(text).map(|rate| to.disruption.rate = Some(rate)),
    },
    Setting {
        key: "consolidate-adopted",
        default: "false",
        example: "true",
        meaning: "Nodes that Karpenter launched are consolidated, and replaced when a DaemonSet \
                  does not fit on them.",
        set: |to, text| switch(text).map(|on| to.disruption.consolidate_adopted = on),
    },
    Setting {
        key: "gentle-expiry",
        default: "false",
        example: "true",
        meaning: "Expired nodes are replaced as drifted ones are: within budgets, replacement \
                  first.",
        set: |to, text| switch(text).map(|on| to.disruption.gentle_expiry = on),
    },
    Setting {
        key: "surge-lone-replicas",
        default: "false",
        example: "true",
        meaning: "The only replica of a Deployment is evicted once its successor is Ready.",
        set: |to, text| switch(text).map(|on| to.disruption.surge_lone_replicas = on),
    },
    Setting {
        key: "spot-to-spot-min-types",
        default: "15",
        example: "5",
        meaning: "How many cheaper types a spot node must be able to choose from to replace one \
                  other spot node.",
        set: |to, text| count(text).map(|types| to.disruption.spot_to_spot_min_types = types),
    },
    Setting {
        key: "min-saving-per-pod",
        default: "0.0005",
        example: "0.005",
        meaning: "USD an hour that a consolidation must save for each pod that it evicts.",
        set: |to, text| dollars(text).map(|saving| to.disruption.min_saving_per_pod = saving),
    },
    Setting {
        key: "min-saving-percent",
        default: "2%",
        example: "10%",
        meaning: "The share of the removed nodes' cost that a consolidation must save.",
        set: |to, text| share(text, 0, 100).map(|saving| to.disruption.min_saving_share = saving),
    },
    Setting {
        key: "on-rebalance",
        default: "",
        example: "cordon",
        meaning: "As the ConfigMap's key of this name, for this pool.",
        set: |to, text| parsed(text).map(|policy| to.on_rebalance = Some(policy)),
    },
    Setting {
        key: "on-maintenance",
        default: "",
        example: "replace, instance-stop=drain",
        meaning: "As the ConfigMap's key of this name, for this pool.",
        set: |to, text| parsed(text).map(|policies| to.on_maintenance = policies),
    },
];
