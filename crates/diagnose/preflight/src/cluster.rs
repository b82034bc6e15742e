//! The objects of the cluster that joining depends on, as JSON.

use std::collections::BTreeMap;

use serde_json::Value;

use crate::{Fact, UnknownFact};

const SYSTEM: &str = "kube-system";
const ADMISSION: &str = "admissionregistration.k8s.io";

/// Objects to list. Each is of version `v1`.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct Listing {
    pub group: &'static str,
    pub kind: &'static str,
    pub plural: &'static str,
    /// The namespace and name of the only one that matters.
    pub only: Option<(&'static str, &'static str)>,
}

impl Listing {
    pub(super) const AWS_AUTH: Self = Self::one("ConfigMap", "configmaps", "aws-auth");
    pub(super) const CNI_CONFIG: Self = Self::one("ConfigMap", "configmaps", "amazon-vpc-cni");
    pub(super) const CNI_ACCOUNT: Self = Self::one("ServiceAccount", "serviceaccounts", "aws-node");
    pub(super) const DAEMON_SETS: Self = Self::every("apps", "DaemonSet", "daemonsets");
    pub(super) const WEBHOOKS: [Self; 2] = [
        Self::every(ADMISSION, "MutatingWebhookConfiguration", "mutatingwebhookconfigurations"),
        Self::every(ADMISSION, "ValidatingWebhookConfiguration", "validatingwebhookconfigurations"),
    ];
    pub const ALL: [Self; 6] =
        [Self::AWS_AUTH, Self::CNI_CONFIG, Self::CNI_ACCOUNT, Self::DAEMON_SETS, Self::WEBHOOKS[0], Self::WEBHOOKS[1]];

    const fn one(kind: &'static str, plural: &'static str, name: &'static str) -> Self {
        Self { group: "", kind, plural, only: Some((SYSTEM, name)) }
    }

    const fn every(group: &'static str, kind: &'static str, plural: &'static str) -> Self {
        Self { group, kind, plural, only: None }
    }

    /// A manifest may leave its namespace to `kubectl -n`.
    pub fn holds(&self, object: &Value) -> bool {
        let metadata = &object["metadata"];
        let is_the_one = |(namespace, name): (&str, &str)| {
            metadata["name"] == name && metadata["namespace"].as_str().is_none_or(|own| own == namespace)
        };
        object["kind"] == self.kind && self.only.is_none_or(is_the_one)
    }

    /// What RBAC must allow.
    pub fn permission(&self) -> String {
        match self.only {
            Some((namespace, name)) => format!("list {}/{name} in {namespace}", self.plural),
            None => format!("list {}", self.plural),
        }
    }
}

#[derive(Debug, Clone, Default)]
pub struct ClusterFacts {
    listed: BTreeMap<Listing, Fact<Vec<Value>>>,
    /// Files show some of a cluster's objects, so the absence of one says nothing.
    partial: bool,
}

impl ClusterFacts {
    pub fn from_files(objects: &[Value]) -> Self {
        let pick = |listing: Listing| {
            let found: Vec<_> = objects.iter().filter(|object| listing.holds(object)).cloned().collect();
            (!found.is_empty()).then_some((listing, Ok(found)))
        };
        Self { listed: Listing::ALL.into_iter().filter_map(pick).collect(), partial: true }
    }

    pub fn insert(&mut self, listing: Listing, objects: Fact<Vec<Value>>) {
        self.listed.insert(listing, objects);
    }

    pub(super) fn all(&self, listing: Listing) -> Fact<&[Value]> {
        let absent = || match listing.only {
            Some((namespace, name)) => {
                UnknownFact::new(format!("the input has no {} {namespace}/{name}", listing.kind))
            }
            None => UnknownFact::new(format!("the input has no {}", listing.kind)),
        };
        Ok(self.listed.get(&listing).ok_or_else(absent)?.as_ref()?)
    }

    pub(super) fn one(&self, listing: Listing) -> Fact<Option<&Value>> {
        Ok(self.all(listing)?.last())
    }

    /// For a conclusion from the absence of `what`.
    pub(super) fn is_whole(&self, what: &str) -> Fact<()> {
        if self.partial { Err(UnknownFact::new(format!("the input has no {what}"))) } else { Ok(()) }
    }
}

pub(super) fn items(list: &Value) -> &[Value] {
    list.as_array().map_or(&[], Vec::as_slice)
}

pub(super) fn text(value: &Value) -> &str {
    value.as_str().unwrap_or_default()
}
