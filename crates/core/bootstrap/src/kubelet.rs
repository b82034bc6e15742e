//! The labels, taints and settings that the kubelet gets, whatever the AMI family.

use std::collections::BTreeMap;
use std::fmt::Display;

use joiner_model::{Effect, Kubelet, Labels, NodeClass, Taint, keys};

use crate::{Cluster, Error, NodeOptions};

/// The kubelet's configuration, and the labels and taints that it registers its Node with.
pub struct KubeletOptions {
    pub config: Kubelet,
    pub labels: Labels,
    pub taints: Vec<Taint>,
}

impl KubeletOptions {
    pub fn new(class: &NodeClass, cluster: &Cluster, node: &NodeOptions) -> Self {
        let mut config = class.spec.kubelet.clone();
        config.max_pods = node
            .max_pods
            .and_then(|pods| pods.try_into().ok())
            .or(config.max_pods);
        if config.cluster_dns.is_empty() {
            config.cluster_dns.extend(cluster.dns_ip.clone());
        }

        let mut labels = node.labels.clone();
        labels.retain(|key, _| !is_restricted_label(key));
        labels.insert(keys::DO_NOT_SYNC_TAINTS.into(), "true".into());

        // The API server refuses a Node with two taints of the same key and effect.
        let mut taints: Vec<Taint> = Vec::new();
        for taint in node
            .taints
            .iter()
            .cloned()
            .chain([Taint::new(keys::UNREGISTERED_TAINT, Effect::NoExecute)])
        {
            if !taints.iter().any(|kept| kept.is_same_as(&taint)) {
                taints.push(taint);
            }
        }
        Self {
            config,
            labels,
            taints,
        }
    }

    /// Refuses what a kubelet would not accept, before an instance is paid for. The AMIs split
    /// these flags again, in systemd units and service command lines that no quoting here can
    /// reach.
    pub fn check(&self) -> Result<(), Error> {
        let config = &self.config;
        let labels = self
            .labels
            .iter()
            .map(|(key, value)| ("label", key, value.as_str()));
        let taints = self
            .taints
            .iter()
            .map(|taint| ("taint", &taint.key, taint.value.as_str()));
        let periods = config
            .eviction_soft_grace_period
            .iter()
            .map(|(key, time)| ("grace period", key, time.as_str()));
        let signals = config
            .eviction_hard
            .keys()
            .chain(config.eviction_soft.keys())
            .map(|key| ("signal", key, ""));
        let reserved = config
            .kube_reserved
            .0
            .keys()
            .chain(config.system_reserved.0.keys());
        let mut pairs = labels
            .chain(taints)
            .chain(periods)
            .chain(signals)
            .chain(reserved.map(|key| ("resource", key, "")));
        match pairs.find(|(_, key, value)| {
            !is_label_key(key) || !(value.is_empty() || is_label_value(value, 63))
        }) {
            Some((what, key, "")) => Err(Error::Refused {
                what,
                text: key.clone(),
            }),
            Some((what, key, value)) => Err(Error::Refused {
                what,
                text: format!("{key}={value}"),
            }),
            None => Ok(()),
        }
    }

    pub fn label_flag(&self) -> String {
        format!("--node-labels={}", pairs(&self.labels, '='))
    }

    /// Returns the kubelet's flags. The DNS addresses are not among them, because the AMIs' scripts
    /// take those separately.
    pub fn flags(&self) -> String {
        fn number(value: Option<impl Display>) -> String {
            value.map(|value| value.to_string()).unwrap_or_default()
        }
        let config = &self.config;
        let taints: Vec<_> = self.taints.iter().map(Taint::to_string).collect();
        let flags = [
            ("register-with-taints", taints.join(",")),
            ("max-pods", number(config.max_pods)),
            ("pods-per-core", number(config.pods_per_core)),
            (
                "system-reserved",
                pairs::<String>(&config.system_reserved.clone().into(), '='),
            ),
            (
                "kube-reserved",
                pairs::<String>(&config.kube_reserved.clone().into(), '='),
            ),
            ("eviction-hard", pairs(&config.eviction_hard, '<')),
            ("eviction-soft", pairs(&config.eviction_soft, '<')),
            (
                "eviction-soft-grace-period",
                pairs(&config.eviction_soft_grace_period, '='),
            ),
            (
                "eviction-max-pod-grace-period",
                number(config.eviction_max_pod_grace_period),
            ),
            (
                "image-gc-high-threshold",
                number(config.image_gc_high_threshold_percent),
            ),
            (
                "image-gc-low-threshold",
                number(config.image_gc_low_threshold_percent),
            ),
            ("cpu-cfs-quota", number(config.cpu_cfs_quota)),
        ];
        let set = flags.into_iter().filter(|(_, value)| !value.is_empty());
        set.fold(self.label_flag(), |line, (name, value)| {
            format!("{line} --{name}={value}")
        })
    }
}

fn pairs<V: Display>(map: &BTreeMap<String, V>, between: char) -> String {
    map.iter()
        .map(|(key, value)| format!("{key}{between}{value}"))
        .collect::<Vec<_>>()
        .join(",")
}

fn is_restricted_label(key: &str) -> bool {
    let domain = key.split_once('/').map_or("", |(domain, _)| domain);
    let under = |parent| {
        domain
            .strip_suffix(parent)
            .is_some_and(|rest| rest.is_empty() || rest.ends_with('.'))
    };
    under("kubernetes.io") || under("k8s.io")
}

fn is_label_key(key: &str) -> bool {
    key.split_once('/')
        .map_or(is_label_value(key, 63), |(domain, name)| {
            is_label_value(domain, 253) && is_label_value(name, 63)
        })
}

fn is_label_value(text: &str, longest: usize) -> bool {
    let plain = |c: char| c.is_ascii_alphanumeric();
    text.len() <= longest
        && text.starts_with(plain)
        && text.ends_with(plain)
        && text.chars().all(|c| plain(c) || "-_.".contains(c))
}
