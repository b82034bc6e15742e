//! The facts that come from the cluster: the objects that joining depends on, as JSON.

use std::collections::BTreeMap;

use serde_json::Value;

use crate::{Fact, UnknownFact};

const SYSTEM: &str = "kube-system";
const ADMISSION: &str = "admissionregistration.k8s.io";

/// A kind of object that the caller must list for the checks. Each is of version `v1`.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct ObjectQuery {
    pub group: &'static str,
    pub kind: &'static str,
    pub plural: &'static str,
    /// If only one object matters, this is its namespace and name.
    pub only: Option<(&'static str, &'static str)>,
}

impl ObjectQuery {
    pub(super) const AWS_AUTH: Self = Self::one("ConfigMap", "configmaps", "aws-auth");
    pub(super) const CNI_CONFIG: Self = Self::one("ConfigMap", "configmaps", "amazon-vpc-cni");
    pub(super) const CNI_ACCOUNT: Self = Self::one("ServiceAccount", "serviceaccounts", "aws-node");
    pub(super) const DAEMON_SETS: Self = Self::every("apps", "DaemonSet", "daemonsets");
    pub(super) const WEBHOOKS: [Self; 2] = [
        Self::every(
            ADMISSION,
            "MutatingWebhookConfiguration",
            "mutatingwebhookconfigurations",
        ),
        Self::every(
            ADMISSION,
            "ValidatingWebhookConfiguration",
            "validatingwebhookconfigurations",
        ),
    ];
    pub const ALL: [Self; 6] = [
        Self::AWS_AUTH,
        Self::CNI_CONFIG,
        Self::CNI_ACCOUNT,
        Self::DAEMON_SETS,
        Self::WEBHOOKS[0],
        Self::WEBHOOKS[1],
    ];

    const fn one(kind: &'static str, plural: &'static str, name: &'static str) -> Self {
        Self {
            group: "",
            kind,
            plural,
            only: Some((SYSTEM, name)),
        }
    }

    const fn every(group: &'static str, kind: &'static str, plural: &'static str) -> Self {
        Self {
            group,
            kind,
            plural,
            only: None,
        }
    }

    /// Whether the object is one that this query lists. An object without a namespace matches,
    /// because a manifest may leave that to `kubectl -n`.
    pub fn holds(&self, object: &Value) -> bool {
        let metadata = &object["metadata"];
        let is_the_one = |(namespace, name): (&str, &str)| {
            metadata["name"] == name
                && metadata["namespace"]
                    .as_str()
                    .is_none_or(|own| own == namespace)
        };
        object["kind"] == self.kind && self.only.is_none_or(is_the_one)
    }

    /// Describes the RBAC permission that the query needs.
    pub fn permission(&self) -> String {
        match self.only {
            Some((namespace, name)) => format!("list {}/{name} in {namespace}", self.plural),
            None => format!("list {}", self.plural),
        }
    }
}

/// The result of each [`ObjectQuery`].
#[derive(Debug, Clone, Default)]
pub struct ClusterFacts {
    listed: BTreeMap<ObjectQuery, Fact<Vec<Value>>>,
    /// The objects came from files, which show only part of a cluster. The absence of an object
    /// then proves nothing.
    partial: bool,
}

impl ClusterFacts {
    pub fn from_files(objects: &[Value]) -> Self {
        let pick = |query: ObjectQuery| {
            let found: Vec<_> = objects
                .iter()
                .filter(|object| query.holds(object))
                .cloned()
                .collect();
            if found.is_empty() {
                None
            } else {
                Some((query, Ok(found)))
            }
        };
        Self {
            listed: ObjectQuery::ALL.into_iter().filter_map(pick).collect(),
            partial: true,
        }
    }

    pub fn insert(&mut self, query: ObjectQuery, objects: Fact<Vec<Value>>) {
        self.listed.insert(query, objects);
    }

    pub(super) fn all(&self, query: ObjectQuery) -> Fact<&[Value]> {
        let absent = || match query.only {
            Some((namespace, name)) => UnknownFact::new(format!(
                "the input has no {} {namespace}/{name}",
                query.kind
            )),
            None => UnknownFact::new(format!("the input has no {}", query.kind)),
        };
        Ok(self.listed.get(&query).ok_or_else(absent)?.as_ref()?)
    }

    pub(super) fn one(&self, query: ObjectQuery) -> Fact<Option<&Value>> {
        Ok(self.all(query)?.last())
    }

    /// Fails if the input is partial. A check calls this before it draws a conclusion from the
    /// absence of `what`.
    pub(super) fn require_complete(&self, what: &str) -> Fact<()> {
        if self.partial {
            Err(UnknownFact::new(format!("the input has no {what}")))
        } else {
            Ok(())
        }
    }
}
