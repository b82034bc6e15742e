//! User data for Bottlerocket: the user's TOML, with Joiner's settings written over it.

use std::collections::BTreeMap;

use toml_edit::{Array, DocumentMut, Item, Table, TableLike, Value};

use crate::{Error, UserDataInputs};

/// The host containers through which the kubelet's log is fetched, because no Bottlerocket setting
/// runs a shipper beside the kubelet. The first has the SSM agent, and only the second sees the
/// journal.
pub const LOG_READERS: [&str; 2] = ["control", "admin"];

const RAID_COMMANDS: [&str; 2] = [
    "apiclient ephemeral-storage init",
    "apiclient ephemeral-storage bind --dirs /var/lib/containerd /var/lib/kubelet /var/log/pods",
];

pub fn write(inputs: &UserDataInputs) -> Result<String, Error> {
    let mut document = inputs.custom.parse::<DocumentMut>().map_err(|error| {
        let before = error
            .span()
            .and_then(|span| inputs.custom.get(..span.start))
            .unwrap_or_default();
        Error::Unreadable(format!(
            "is not TOML at line {}: {}",
            before.split('\n').count(),
            error.message()
        ))
    })?;
    let settings = table(document.as_table_mut(), "settings")?;
    let kubernetes = table(settings, "kubernetes")?;
    write_values(inputs, kubernetes);
    write_tables(inputs, kubernetes)?;
    if inputs.boot_logs.is_some() {
        for name in LOG_READERS {
            table(table(settings, "host-containers")?, name)?
                .entry("enabled")
                .or_insert(true.into());
        }
    }
    if inputs.wants_raid() {
        let command = table(
            table(settings, "bootstrap-commands")?,
            "000-mount-instance-storage",
        )?;
        let commands: Array = RAID_COMMANDS
            .iter()
            .map(|line| line.split(' ').collect::<Array>())
            .collect();
        command.insert("commands", commands.into());
        command.insert("mode", "always".into());
        command.insert("essential", true.into());
    }
    Ok(document.to_string())
}

fn write_values(inputs: &UserDataInputs, kubernetes: &mut dyn TableLike) {
    let config = &inputs.kubelet.config;
    let dns = match config.cluster_dns.as_slice() {
        [] => None,
        [address] => Some(Value::from(address)),
        addresses => Some(addresses.iter().collect()),
    };
    // Older Bottlerocket releases accept a percentage only as a string.
    let percent = |percent: i32| Value::from(percent.to_string());
    let values = [
        ("api-server", Some(Value::from(&inputs.cluster.endpoint))),
        ("cluster-name", Some(Value::from(&inputs.cluster.name))),
        (
            "cluster-certificate",
            inputs.cluster.ca_bundle.as_ref().map(Value::from),
        ),
        ("cluster-dns-ip", dns),
        (
            "max-pods",
            config.max_pods.map(|pods| i64::from(pods).into()),
        ),
        (
            "eviction-max-pod-grace-period",
            config
                .eviction_max_pod_grace_period
                .map(|time| i64::from(time).into()),
        ),
        (
            "image-gc-high-threshold-percent",
            config.image_gc_high_threshold_percent.map(percent),
        ),
        (
            "image-gc-low-threshold-percent",
            config.image_gc_low_threshold_percent.map(percent),
        ),
        (
            "cpu-cfs-quota-enforced",
            config.cpu_cfs_quota.map(Value::from),
        ),
    ];
    for (key, value) in values {
        if let Some(value) = value {
            kubernetes.insert(key, Item::Value(value));
        }
    }
}

fn write_tables(inputs: &UserDataInputs, kubernetes: &mut dyn TableLike) -> Result<(), Error> {
    fn texts<V: ToString>(map: &BTreeMap<String, V>) -> BTreeMap<String, String> {
        map.iter()
            .map(|(key, value)| (key.clone(), value.to_string()))
            .collect()
    }
    let config = &inputs.kubelet.config;
    for (name, entries) in [
        ("node-labels", inputs.kubelet.labels.clone()),
        ("kube-reserved", config.kube_reserved.clone().into()),
        ("system-reserved", config.system_reserved.clone().into()),
        ("eviction-hard", texts(&config.eviction_hard)),
        ("eviction-soft", texts(&config.eviction_soft)),
        (
            "eviction-soft-grace-period",
            config.eviction_soft_grace_period.clone(),
        ),
    ] {
        for (key, value) in entries {
            table(kubernetes, name)?.insert(&key, value.into());
        }
    }

    // The user's taints are replaced, because one that the pool does not list would keep the
    // planned pods off the node.
    let mut by_key = BTreeMap::<&str, Array>::new();
    for taint in &inputs.kubelet.taints {
        by_key
            .entry(&taint.key)
            .or_default()
            .push(format!("{}:{}", taint.value, taint.effect));
    }
    let taints = table(kubernetes, "node-taints")?;
    taints.clear();
    for (key, effects) in by_key {
        taints.insert(key, effects.into());
    }
    Ok(())
}

/// Returns the table under `key`, and adds it if it is missing.
fn table<'a>(parent: &'a mut dyn TableLike, key: &str) -> Result<&'a mut dyn TableLike, Error> {
    if !parent.contains_key(key) {
        let mut empty = Table::new();
        empty.set_implicit(true);
        parent.insert(key, Item::Table(empty));
    }
    let found = parent.get_mut(key).and_then(Item::as_table_like_mut);
    found.ok_or_else(|| Error::Unreadable(format!("sets {key} to something that is not a table")))
}
