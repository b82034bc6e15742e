//! Finds other controllers that manage the same nodes: a Karpenter, or a second Joiner, that uses
//! another Lease or none.
//!
//! Leader election cannot keep such a controller out, and the two would fight over nodes. So this
//! process does not act while it sees one.

use joiner_k8s_client::{Change, Store, json};
use joiner_k8s_manifests::karpenter::Karpenter;
use joiner_model::{SignedDuration, Timestamp};
use serde_json::Value;

/// A Lease counts as held if it was renewed this recently. That is twice its usual length, to allow
/// for clock skew.
const HELD_FOR: SignedDuration = SignedDuration::from_secs(30);

/// The other controllers that the watches of Leases and Pods show.
#[derive(Debug, Default)]
pub struct OtherControllers {
    own_lease: Option<json::NamespacedName>,
    cluster_name: String,
    leases: Store<OtherController>,
    pods: Store<OtherController>,
}

#[derive(Debug)]
struct OtherController {
    description: String,
    /// The controller counts as running until this time.
    until: Timestamp,
}

impl OtherControllers {
    pub fn new(own_lease: Option<json::NamespacedName>, cluster_name: String) -> Self {
        Self {
            own_lease,
            cluster_name,
            ..Self::default()
        }
    }

    /// Describes each of the other controllers that is running.
    pub fn present(&self) -> impl Iterator<Item = &str> {
        let all = self.leases.values().chain(self.pods.values());
        all.filter(|other| other.until > Timestamp::now())
            .map(|other| other.description.as_str())
    }

    /// Follows one change of the watch of `kind`.
    pub fn observe(&mut self, kind: &str, change: &Change) {
        let (found, store) = match (kind, change) {
            ("Pod", Change::Applied(pod)) => (self.in_pod(pod), &mut self.pods),
            ("Pod", _) => (None, &mut self.pods),
            ("Lease", Change::Applied(lease)) => (self.in_lease(lease), &mut self.leases),
            ("Lease", _) => (None, &mut self.leases),
            _ => return,
        };
        match change {
            Change::Applied(object) | Change::Deleted(object) => {
                if let Some(other) = found {
                    store.insert(json::namespaced_name(object), other);
                } else if !store.is_empty() {
                    store.remove(&json::namespaced_name(object));
                }
            }
            Change::ListStarted => store.start_list(),
            Change::ListDone => {
                store.finish_list();
            }
            Change::Failed(_) => {}
        }
    }

    /// A Karpenter does not count if it manages another cluster or shares our Lease.
    fn in_pod(&self, pod: &Value) -> Option<OtherController> {
        let Karpenter {
            lease,
            cluster_name,
        } = Karpenter::of(pod)?;
        if cluster_name.is_some_and(|name| name != self.cluster_name)
            || (lease.is_some() && lease == self.own_lease)
        {
            return None;
        }
        let (namespace, name) = json::namespaced_name(pod);
        let lease = lease.map_or("no Lease".to_owned(), |(namespace, name)| {
            format!("the Lease {namespace}/{name}")
        });
        let description = format!("Karpenter runs in pod {namespace}/{name} with {lease}");
        Some(OtherController {
            description,
            until: Timestamp::MAX,
        })
    }

    fn in_lease(&self, lease: &Value) -> Option<OtherController> {
        let key = json::namespaced_name(lease);
        let holder = json::text(&lease["spec"]["holderIdentity"]);
        if holder.is_empty() || self.own_lease.as_ref() == Some(&key) {
            return None;
        }
        let (namespace, name) = key;
        let renewed = json::time(&lease["spec"]["renewTime"])?;
        let until = renewed.min(Timestamp::now()).checked_add(HELD_FOR).ok()?;
        Some(OtherController {
            description: format!("{holder} holds the Lease {namespace}/{name}"),
            until,
        })
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn others() -> OtherControllers {
        OtherControllers::new(
            Some(("kube-system".into(), "karpenter-leader-election".into())),
            "prod".into(),
        )
    }

    fn karpenter(namespace: &str, cluster: &str) -> Value {
        let env = json!([
            {"name": "KARPENTER_SERVICE", "value": "karpenter"},
            {"name": "CLUSTER_NAME", "value": cluster},
        ]);
        json!({
            "metadata": {"namespace": namespace, "name": "karpenter-0"},
            "spec": {"containers": [{"name": "controller", "env": env}]},
            "status": {"containerStatuses": [{"name": "controller", "state": {"running": {}}}]},
        })
    }

    #[test]
    fn only_a_karpenter_of_this_cluster_with_another_lease_counts_until_a_list_lacks_it() {
        let mut others = others();
        for (namespace, cluster) in [
            ("kube-system", "prod"),
            ("hosted", "guest"),
            ("old", "prod"),
        ] {
            others.observe("Pod", &Change::Applied(karpenter(namespace, cluster)));
        }
        let expected =
            ["Karpenter runs in pod old/karpenter-0 with the Lease old/karpenter-leader-election"];
        others.observe("Pod", &Change::ListStarted);
        assert_eq!(Vec::from_iter(others.present()), expected);
        others.observe("Pod", &Change::ListDone);
        assert_eq!(others.present().count(), 0);
    }

    #[test]
    fn a_lease_counts_while_someone_renews_it_in_another_namespace() {
        let mut others = others();
        for (namespace, holder, age) in [
            ("kube-system", "a", 0),
            ("left", "b", 600),
            ("free", "", 0),
            ("old", "c", 2),
        ] {
            let spec = json!({
                "holderIdentity": holder,
                "renewTime": Timestamp::now() - SignedDuration::from_secs(age),
            });
            let metadata = json!({"namespace": namespace, "name": "karpenter-leader-election"});
            others.observe(
                "Lease",
                &Change::Applied(json!({"metadata": metadata, "spec": spec})),
            );
        }
        assert_eq!(
            Vec::from_iter(others.present()),
            ["c holds the Lease old/karpenter-leader-election"]
        );
    }
}
