//! Finds Karpenter's Deployment, and reads its version and settings.

use joiner_k8s_manifests::karpenter::{self, DEFAULT_LEASE};
use joiner_model::{FeatureGates, Settings};
use semver::Version;
use serde::Serialize;
use serde_json::Value;

use super::{kops, name, namespace_or_default, of_kind, release, text};

/// One Deployment of Karpenter.
#[derive(Debug, Clone, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Installation {
    pub namespace: String,
    pub deployment: String,
    /// This is `None` if neither the image's tag nor a label gives the version.
    pub version: Option<String>,
    pub release: Option<String>,
    pub managed_by_kops: bool,
    pub service_account: String,
    /// This is `None` if leader election is disabled.
    pub lease: Option<KarpenterLease>,
    #[serde(skip)]
    pub(super) object: Value,
    #[serde(skip)]
    pub(super) container: Value,
}

/// The Lease that Karpenter uses for leader election.
#[derive(Debug, Clone, Serialize)]
pub struct KarpenterLease {
    pub namespace: String,
    pub name: String,
}

/// Returns every Deployment of Karpenter. Those that are scaled to zero come last.
pub(super) fn find(objects: &[Value]) -> Vec<Installation> {
    let mut found: Vec<_> = of_kind(objects, "Deployment")
        .filter_map(Installation::of)
        .collect();
    found.sort_by_key(Installation::is_stopped);
    found
}

impl Installation {
    fn of(deployment: &Value) -> Option<Self> {
        let pod = &deployment["spec"]["template"];
        let namespace = namespace_or_default(deployment);
        let container = karpenter::controller(pod)?;
        let option = |flag, default: &str| {
            karpenter::option(container, flag)
                .unwrap_or(default)
                .to_owned()
        };
        let lease = KarpenterLease {
            namespace: option("leader-election-namespace", namespace),
            name: option("leader-election-name", DEFAULT_LEASE),
        };
        let tag = text(&container["image"])
            .split('@')
            .next()
            .and_then(|image| image.rsplit(':').next())
            .filter(|_| !karpenter::is_placeholder(container));
        let label = deployment["metadata"]["labels"]["app.kubernetes.io/version"].as_str();
        let version = [tag, label]
            .into_iter()
            .flatten()
            .find_map(|it| Version::parse(it.trim_start_matches('v')).ok());
        Some(Self {
            namespace: namespace.to_owned(),
            deployment: name(deployment).to_owned(),
            version: version.map(|version| version.to_string()),
            release: release(deployment).map(str::to_owned),
            managed_by_kops: kops::manages(deployment),
            service_account: pod["spec"]["serviceAccountName"]
                .as_str()
                .unwrap_or("default")
                .to_owned(),
            lease: if karpenter::has_switch(container, "disable-leader-election") {
                None
            } else {
                Some(lease)
            },
            object: deployment.clone(),
            container: container.clone(),
        })
    }

    pub(super) fn is_stopped(&self) -> bool {
        self.object["spec"]["replicas"] == 0
    }

    /// Returns the major and minor version.
    pub(super) fn series(&self) -> Option<(u64, u64)> {
        Version::parse(self.version.as_ref()?)
            .ok()
            .map(|version| (version.major, version.minor))
    }

    pub(super) fn option(&self, flag: &str) -> Option<&str> {
        karpenter::option(&self.container, flag)
    }

    /// Returns Karpenter's feature gates. Before 1.6, ReservedCapacity was off by default. That
    /// matters, because the gate keeps nodes out of open capacity reservations.
    pub(super) fn gates(&self) -> Option<FeatureGates> {
        let written = self.option("feature-gates").unwrap_or_default();
        let mut gates: FeatureGates = written.parse().ok()?;
        if !written.contains("ReservedCapacity") {
            gates.reserved_capacity = self.series().is_none_or(|series| series >= (1, 6));
        }
        Some(gates)
    }

    /// Copies Karpenter's settings into `settings`. Joiner will run with them, so the repack is
    /// estimated with them.
    pub(super) fn copy_settings_to(&self, settings: &mut Settings) {
        settings.gates = self.gates().unwrap_or(settings.gates);
        let overhead = self
            .option("vm-memory-overhead-percent")
            .and_then(|text| text.parse().ok());
        settings.vm_memory_overhead = overhead
            .filter(|share| (0.0..1.0).contains(share))
            .unwrap_or(settings.vm_memory_overhead);
        settings.reserved_enis = self
            .option("reserved-enis")
            .and_then(|text| text.parse().ok())
            .unwrap_or(settings.reserved_enis);
        settings.ignore_preferences |= self.option("preference-policy") == Some("Ignore");
        settings.min_values_best_effort |= self.option("min-values-policy") == Some("BestEffort");
    }
}
