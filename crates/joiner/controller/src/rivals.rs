//! Other controllers of these nodes, which the Lease does not keep out because they do not stand for it.

use std::collections::BTreeMap;

use joiner_k8s_manifests::karpenter::Karpenter;
use joiner_model::{SignedDuration, Timestamp};
use serde_json::Value;

/// A Lease that was renewed this recently is held. Twice its usual length allows for clocks that differ.
const HELD_FOR: SignedDuration = SignedDuration::from_secs(30);

#[derive(Debug, Default)]
pub struct Rivals {
    /// Namespace and name.
    own_lease: Option<(String, String)>,
    cluster_name: String,
    /// By kind, namespace and name.
    found: BTreeMap<(&'static str, String, String), Rival>,
}

#[derive(Debug)]
struct Rival {
    description: String,
    until: Timestamp,
    /// The latest list has had it.
    listed: bool,
}

impl Rivals {
    pub fn new(own_lease: Option<(String, String)>, cluster_name: String) -> Self {
        Self { own_lease, cluster_name, ..Self::default() }
    }

    /// Each in words.
    pub fn present(&self) -> impl Iterator<Item = &str> {
        self.found.values().filter(|rival| rival.until > Timestamp::now()).map(|rival| rival.description.as_str())
    }

    pub fn applied(&mut self, kind: &'static str, object: &Value) {
        let found = match kind {
            "Pod" => self.in_pod(object),
            "Lease" => self.in_lease(object),
            _ => return,
        };
        match found {
            Some((description, until)) => {
                self.found.insert(key(kind, object), Rival { description, until, listed: true });
            }
            None => self.deleted(kind, object),
        }
    }

    pub fn deleted(&mut self, kind: &'static str, object: &Value) {
        if !self.found.is_empty() {
            self.found.remove(&key(kind, object));
        }
    }

    pub fn list_started(&mut self, kind: &str) {
        self.found.iter_mut().filter(|(key, _)| key.0 == kind).for_each(|(_, rival)| rival.listed = false);
    }

    pub fn list_done(&mut self, kind: &str) {
        self.found.retain(|key, rival| key.0 != kind || rival.listed);
    }

    fn in_pod(&self, pod: &Value) -> Option<(String, Timestamp)> {
        let Karpenter { lease, cluster_name } = Karpenter::of(pod)?;
        if cluster_name.is_some_and(|name| name != self.cluster_name) || (lease.is_some() && lease == self.own_lease) {
            return None;
        }
        let (_, namespace, name) = key("Pod", pod);
        let lease = lease.map_or("no Lease".to_owned(), |(namespace, name)| format!("the Lease {namespace}/{name}"));
        Some((format!("Karpenter runs in pod {namespace}/{name} with {lease}"), Timestamp::MAX))
    }

    fn in_lease(&self, lease: &Value) -> Option<(String, Timestamp)> {
        let (_, namespace, name) = key("Lease", lease);
        let holder = lease["spec"]["holderIdentity"].as_str().filter(|holder| !holder.is_empty())?;
        let renewed: Timestamp = lease["spec"]["renewTime"].as_str()?.parse().ok()?;
        let description = format!("{holder} holds the Lease {namespace}/{name}");
        let until = renewed.min(Timestamp::now()).checked_add(HELD_FOR).ok()?;
        (self.own_lease != Some((namespace, name))).then_some((description, until))
    }
}

fn key(kind: &'static str, object: &Value) -> (&'static str, String, String) {
    let (namespace, name) = crate::watches::name_of(object);
    (kind, namespace, name)
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn rivals() -> Rivals {
        Rivals::new(Some(("kube-system".into(), "karpenter-leader-election".into())), "prod".into())
    }

    fn karpenter(namespace: &str, cluster: &str) -> Value {
        let env =
            json!([{"name": "KARPENTER_SERVICE", "value": "karpenter"}, {"name": "CLUSTER_NAME", "value": cluster}]);
        json!({
            "metadata": {"namespace": namespace, "name": "karpenter-0"},
            "spec": {"containers": [{"name": "controller", "env": env}]},
            "status": {"containerStatuses": [{"name": "controller", "state": {"running": {}}}]},
        })
    }

    #[test]
    fn only_a_karpenter_of_this_cluster_with_another_lease_is_a_rival_until_a_list_lacks_it() {
        let mut rivals = rivals();
        for (namespace, cluster) in [("kube-system", "prod"), ("hosted", "guest"), ("old", "prod")] {
            rivals.applied("Pod", &karpenter(namespace, cluster));
        }
        let expected = ["Karpenter runs in pod old/karpenter-0 with the Lease old/karpenter-leader-election"];
        rivals.list_started("Pod");
        assert_eq!(Vec::from_iter(rivals.present()), expected);
        rivals.list_done("Pod");
        assert_eq!(rivals.present().count(), 0);
    }

    #[test]
    fn a_lease_counts_while_someone_renews_it_in_another_namespace() {
        let mut rivals = rivals();
        for (namespace, holder, age) in [("kube-system", "a", 0), ("left", "b", 600), ("free", "", 0), ("old", "c", 2)]
        {
            let spec =
                json!({"holderIdentity": holder, "renewTime": Timestamp::now() - SignedDuration::from_secs(age)});
            let metadata = json!({"namespace": namespace, "name": "karpenter-leader-election"});
            rivals.applied("Lease", &json!({"metadata": metadata, "spec": spec}));
        }
        assert_eq!(Vec::from_iter(rivals.present()), ["c holds the Lease old/karpenter-leader-election"]);
    }
}
