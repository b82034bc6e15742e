//! The cluster's objects as compact records, with the maps that answer the lookups of node agents.

use std::collections::btree_map::Entry;
use std::collections::{BTreeMap, HashMap};
use std::net::{IpAddr, SocketAddr};
use std::ops::Bound;
use std::sync::Arc;
use std::time::{Duration, Instant};

use joiner_agent_base::lookup::Workload;
use joiner_k8s_client::Change;
use serde_json::Value;

use crate::interner::InternedStr;
use crate::kind::ObjectKind;
use crate::object::{ObjectDetails, ObjectRecord};
use crate::pod::{CompactPod, Interners, PodTemplate};
use crate::table::{ObjectKey, RecordStore};

/// A pod's addresses are remembered for this long after it has gone, because spans about it still
/// arrive.
const REMEMBERED: Duration = Duration::from_secs(120);
/// The name of an EndpointSlice starts with at most this many bytes of its Service's name.
const SLICE_PREFIX: usize = 58;

/// How far the first list of a kind has come.
#[derive(Debug, Clone, Copy, Default, PartialEq)]
enum SyncState {
    #[default]
    Pending,
    /// RBAC forbids the kind, or the server lacks it. The agent goes on without it.
    Unavailable,
    Synced,
}

/// The pod that an address leads to.
struct AddressOwner {
    pod: InternedStr,
    template: Arc<PodTemplate>,
    created: Option<i64>,
    gone: Option<Instant>,
}

/// Everything that the cluster agent knows of the cluster. The watches update it with each change.
#[derive(Default)]
pub struct ClusterIndex {
    pub pods: RecordStore<CompactPod>,
    objects: [RecordStore<ObjectRecord>; ObjectKind::ALL.len()],
    sync_states: [SyncState; ObjectKind::ALL.len()],
    address_owners: BTreeMap<(IpAddr, Option<u16>), AddressOwner>,
    service_ips: HashMap<IpAddr, ObjectKey>,
    /// For a pod and a Service, the number of slices that name the pod as a ready endpoint. There
    /// is one for each IP family, and more while the pod moves between slices.
    endpoints: BTreeMap<(ObjectKey, InternedStr), u32>,
    interners: Interners,
}

impl ClusterIndex {
    pub fn objects(&self, kind: ObjectKind) -> &RecordStore<ObjectRecord> {
        &self.objects[kind as usize]
    }

    pub fn has_listed(&self, kind: ObjectKind) -> bool {
        self.sync_states[kind as usize] == SyncState::Synced
    }

    /// Returns the kinds whose first list has neither ended nor been refused.
    pub fn awaited(&self) -> Vec<String> {
        let awaited = ObjectKind::ALL
            .into_iter()
            .filter(|kind| self.sync_states[*kind as usize] == SyncState::Pending);
        awaited.map(ObjectKind::plural).collect()
    }

    pub fn update(&mut self, kind: ObjectKind, change: &Change, now: Instant) {
        match change {
            Change::ListStarted if kind == ObjectKind::Pod => self.pods.start_list(),
            Change::ListStarted => self.objects[kind as usize].start_list(),
            Change::ListDone => {
                self.finish_list(kind, now);
                self.sync_states[kind as usize] = SyncState::Synced;
            }
            Change::Applied(object) | Change::Deleted(object) => {
                let [namespace, name] = ["namespace", "name"]
                    .map(|field| self.interners.name(&object["metadata"][field]));
                let key = ObjectKey { namespace, name };
                match change {
                    Change::Applied(_) if kind == ObjectKind::Pod => {
                        self.apply_pod(key, object, now)
                    }
                    Change::Applied(_) => {
                        self.remove(kind, &key, now);
                        self.add(kind, key, object);
                    }
                    _ => self.remove(kind, &key, now),
                }
            }
            Change::Failed(error)
                if (error.is_forbidden() || error.is_not_served()) && !self.has_listed(kind) =>
            {
                self.sync_states[kind as usize] = SyncState::Unavailable;
            }
            Change::Failed(_) => {}
        }
    }

    fn finish_list(&mut self, kind: ObjectKind, now: Instant) {
        if kind == ObjectKind::Pod {
            for (key, pod) in self.pods.finish_list() {
                release_addresses(&mut self.address_owners, &key, &pod, now);
            }
        } else {
            for (key, object) in self.objects[kind as usize].finish_list() {
                self.unindex(&key, object.details);
            }
        }
    }

    fn add(&mut self, kind: ObjectKind, key: ObjectKey, object: &Value) {
        let object = ObjectRecord::read(kind, object, &mut self.interners);
        match &object.details {
            ObjectDetails::Service { ips } => self
                .service_ips
                .extend(ips.iter().map(|ip| (*ip, key.clone()))),
            ObjectDetails::Slice(slice) => {
                for pod in &slice.ready_pods {
                    *self
                        .endpoints
                        .entry(endpoint(&key, pod, &slice.service))
                        .or_default() += 1;
                }
            }
            _ => {}
        }
        self.objects[kind as usize].insert(key, Box::new(object));
    }

    fn apply_pod(&mut self, key: ObjectKey, object: &Value, now: Instant) {
        let pod = self.interners.pod(object);
        if let Some(known) = self.pods.get(&key) {
            release_addresses(&mut self.address_owners, &key, known, now);
        }
        for address in pod.addresses() {
            // A pod that is still being deleted may name an address that a newer one has been
            // given.
            if self
                .address_owners
                .get(&address)
                .is_none_or(|owner| owner.gone.is_some() || owner.created <= pod.created)
            {
                let template = pod.template.clone();
                let created = pod.created;
                self.address_owners.insert(
                    address,
                    AddressOwner {
                        pod: key.name.clone(),
                        template,
                        created,
                        gone: None,
                    },
                );
            }
        }
        match self.pods.refresh(&key) {
            Some(known) => known.update(pod),
            None => {
                self.pods.insert(key, Box::new(pod));
            }
        }
    }

    fn remove(&mut self, kind: ObjectKind, key: &ObjectKey, now: Instant) {
        if kind == ObjectKind::Pod {
            if let Some(pod) = self.pods.remove(key) {
                release_addresses(&mut self.address_owners, key, &pod, now);
            }
        } else if let Some(object) = self.objects[kind as usize].remove(key) {
            self.unindex(key, object.details);
        }
    }

    /// Takes a removed Service or EndpointSlice out of the lookup maps.
    fn unindex(&mut self, key: &ObjectKey, details: ObjectDetails) {
        match details {
            ObjectDetails::Service { ips } => {
                for ip in ips {
                    if self.service_ips.get(&ip) == Some(key) {
                        self.service_ips.remove(&ip);
                    }
                }
            }
            ObjectDetails::Slice(slice) => {
                for pod in &slice.ready_pods {
                    match self.endpoints.entry(endpoint(key, pod, &slice.service)) {
                        Entry::Occupied(slices) if *slices.get() == 1 => {
                            slices.remove();
                        }
                        Entry::Occupied(mut slices) => *slices.get_mut() -= 1,
                        Entry::Vacant(_) => {}
                    }
                }
            }
            _ => {}
        }
    }

    /// Frees the addresses and interned values that only deleted objects were using.
    pub fn sweep(&mut self, now: Instant) {
        self.address_owners
            .retain(|_, owner| owner.gone.is_none_or(|since| now - since < REMEMBERED));
        self.interners.sweep();
    }

    /// Iterates over each pod that is a ready endpoint, with the name of the Service.
    pub fn endpoints(&self) -> impl Iterator<Item = &(ObjectKey, InternedStr)> {
        self.endpoints.keys()
    }

    pub fn services_of(&self, pod: &ObjectKey) -> Vec<String> {
        let own = self
            .endpoints
            .range((pod.clone(), InternedStr::default())..)
            .take_while(|((key, _), _)| key == pod);
        own.map(|((_, service), _)| service.to_string()).collect()
    }

    /// Finds the workload behind an IP address, which may have a port.
    pub fn workload_at(&self, address: &str) -> Option<Workload> {
        let socket = address.parse::<SocketAddr>().ok();
        let port = socket.map(|socket| socket.port());
        let ip = match socket {
            Some(socket) => socket.ip(),
            None => address.trim_matches(['[', ']']).parse::<IpAddr>().ok()?,
        };
        let ip = ip.to_canonical();
        match self
            .address_owners
            .get(&(ip, port))
            .or_else(|| self.address_owners.get(&(ip, None)))
        {
            Some(owner) => Some(owner.template.workload.clone()),
            None => self
                .service_ips
                .get(&ip)
                .map(|service| self.workload_behind(service)),
        }
    }

    /// Returns the workload of one of a Service's pods. A Service without pods stands for itself.
    fn workload_behind(&self, ObjectKey { namespace, name }: &ObjectKey) -> Workload {
        let prefix = name.get(..SLICE_PREFIX).unwrap_or(name);
        let slices = self
            .objects(ObjectKind::EndpointSlice)
            .iter_from(Bound::Included(&ObjectKey::new(namespace, prefix)));
        let mut slices = slices
            .take_while(|(key, _)| key.namespace == *namespace && key.name.starts_with(prefix));
        let pod = slices.find_map(|(_, object)| match &object.details {
            ObjectDetails::Slice(slice) if slice.service == *name => self.pods.get(&ObjectKey {
                namespace: namespace.clone(),
                name: slice.some_pod.clone()?,
            }),
            _ => None,
        });
        pod.map_or_else(
            || Workload {
                name: name.to_string(),
                namespace: namespace.to_string(),
                kind: "Service".into(),
            },
            |pod| pod.template.workload.clone(),
        )
    }
}

/// Marks the addresses that still lead to this pod as released. They are remembered for a while
/// longer.
fn release_addresses(
    address_owners: &mut BTreeMap<(IpAddr, Option<u16>), AddressOwner>,
    key: &ObjectKey,
    pod: &CompactPod,
    now: Instant,
) {
    for address in pod.addresses() {
        if let Some(owner) = address_owners.get_mut(&address)
            && owner.pod == key.name
            && owner.template == pod.template
        {
            owner.gone = Some(now);
        }
    }
}

fn endpoint(
    slice: &ObjectKey,
    pod: &InternedStr,
    service: &InternedStr,
) -> (ObjectKey, InternedStr) {
    (
        ObjectKey {
            namespace: slice.namespace.clone(),
            name: pod.clone(),
        },
        service.clone(),
    )
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn pod(name: &str, year: u32, phase: &str) -> Value {
        let created = format!("{year}-01-01T00:00:00Z");
        json!({"metadata": {"namespace": "a", "name": name, "creationTimestamp": created},
            "status": {"phase": phase, "podIPs": [{"ip": "10.0.0.1"}]}})
    }

    fn owner(index: &ClusterIndex) -> Option<String> {
        index
            .workload_at("10.0.0.1:80")
            .map(|workload| workload.name)
    }

    #[test]
    fn a_reused_address_goes_to_the_newer_pod_and_outlasts_it_by_two_minutes() {
        let mut index = ClusterIndex::default();
        let now = Instant::now();
        for change in [
            Change::Applied(pod("old", 2020, "Running")),
            Change::Applied(pod("new", 2021, "Running")),
            Change::Applied(pod("old", 2020, "Running")),
            Change::Applied(pod("done", 2022, "Succeeded")),
            Change::Deleted(pod("old", 2020, "Running")),
        ] {
            index.update(ObjectKind::Pod, &change, now);
        }
        index.sweep(now + REMEMBERED);
        assert_eq!(owner(&index).as_deref(), Some("new"));
        index.update(
            ObjectKind::Pod,
            &Change::Deleted(pod("new", 2021, "Running")),
            now,
        );
        index.sweep(now + REMEMBERED / 2);
        assert_eq!(owner(&index).as_deref(), Some("new"));
        index.sweep(now + REMEMBERED);
        assert_eq!(owner(&index), None);
    }

    #[test]
    fn a_listing_drops_what_it_does_not_name_and_nothing_of_that_stays_in_memory() {
        let mut index = ClusterIndex::default();
        let now = Instant::now();
        let metadata = |name| {
            json!({
                "namespace": "a",
                "name": name,
                "labels": {"kubernetes.io/service-name": "web"},
            })
        };
        let slice = |name| {
            json!({
                "metadata": metadata(name),
                "endpoints": [{"targetRef": {"kind": "Pod", "name": "p"}}],
            })
        };
        let service = json!({"metadata": metadata("web"), "spec": {"clusterIPs": ["10.96.0.5"]}});
        let relist = |index: &mut ClusterIndex, kind, objects: &[Value]| {
            let changes = objects.iter().cloned().map(Change::Applied);
            let changes = [Change::ListStarted]
                .into_iter()
                .chain(changes)
                .chain([Change::ListDone]);
            changes.for_each(|change| index.update(kind, &change, now));
        };
        relist(&mut index, ObjectKind::Pod, &[pod("p", 2020, "Running")]);
        relist(&mut index, ObjectKind::Service, &[service]);
        relist(
            &mut index,
            ObjectKind::EndpointSlice,
            &[slice("web-v4"), slice("web-v6")],
        );
        relist(&mut index, ObjectKind::EndpointSlice, &[slice("web-v6")]);
        assert_eq!(index.services_of(&ObjectKey::new("a", "p")), ["web"]);
        assert_eq!(index.workload_at("10.96.0.5").unwrap().name, "p");

        ObjectKind::ALL
            .into_iter()
            .for_each(|kind| relist(&mut index, kind, &[]));
        index.sweep(now + REMEMBERED);
        assert!(index.interners.names.is_empty());
    }
}
