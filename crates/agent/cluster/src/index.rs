//! The cluster, as compact records that each change updates.

use std::collections::btree_map::Entry;
use std::collections::{BTreeMap, HashMap};
use std::net::{IpAddr, SocketAddr};
use std::ops::Bound;
use std::sync::Arc;
use std::time::{Duration, Instant};

use joiner_agent_base::lookup::Workload;
use joiner_k8s_client::Change;
use serde_json::Value;

use crate::interner::Name;
use crate::object::{Facts, Kind, Object};
use crate::pod::{Pod, Shared, Template};
use crate::table::{Key, Table};

/// Spans about a pod arrive for a while after it has gone.
const REMEMBERED: Duration = Duration::from_secs(120);
/// Of a Service's name, this much starts the names of its EndpointSlices.
const SLICE_PREFIX: usize = 58;

#[derive(Debug, Clone, Copy, Default, PartialEq)]
enum Listing {
    #[default]
    Awaited,
    /// RBAC forbids the kind, or the server lacks it. The rest goes on without it.
    Refused,
    Done,
}

struct Holder {
    pod: Name,
    template: Arc<Template>,
    created: Option<i64>,
    gone: Option<Instant>,
}

#[derive(Default)]
pub struct Index {
    pub pods: Table<Pod>,
    objects: [Table<Object>; Kind::ALL.len()],
    listings: [Listing; Kind::ALL.len()],
    holders: BTreeMap<(IpAddr, Option<u16>), Holder>,
    service_ips: HashMap<IpAddr, Key>,
    /// How many slices name a pod as a ready endpoint of a Service: one for each IP family, and more while it moves.
    endpoints: BTreeMap<(Key, Name), u32>,
    shared: Shared,
}

impl Index {
    pub fn objects(&self, kind: Kind) -> &Table<Object> {
        &self.objects[kind as usize]
    }

    pub fn has_listed(&self, kind: Kind) -> bool {
        self.listings[kind as usize] == Listing::Done
    }

    /// The kinds that the first answer has not come for.
    pub fn awaited(&self) -> Vec<String> {
        let awaited = Kind::ALL.into_iter().filter(|kind| self.listings[*kind as usize] == Listing::Awaited);
        awaited.map(Kind::plural).collect()
    }

    pub fn update(&mut self, kind: Kind, change: &Change, now: Instant) {
        match change {
            Change::ListStarted if kind == Kind::Pod => self.pods.start_list(),
            Change::ListStarted => self.objects[kind as usize].start_list(),
            Change::ListDone => {
                self.finish_list(kind, now);
                self.listings[kind as usize] = Listing::Done;
            }
            Change::Applied(object) | Change::Deleted(object) => {
                let [namespace, name] = ["namespace", "name"].map(|field| self.shared.name(&object["metadata"][field]));
                let key = Key { namespace, name };
                match change {
                    Change::Applied(_) if kind == Kind::Pod => self.apply_pod(key, object, now),
                    Change::Applied(_) => {
                        self.remove(kind, &key, now);
                        self.add(kind, key, object);
                    }
                    _ => self.remove(kind, &key, now),
                }
            }
            Change::Failed(error) if (error.is_forbidden() || error.is_not_served()) && !self.has_listed(kind) => {
                self.listings[kind as usize] = Listing::Refused;
            }
            Change::Failed(_) => {}
        }
    }

    fn finish_list(&mut self, kind: Kind, now: Instant) {
        if kind == Kind::Pod {
            for (key, pod) in self.pods.finish_list() {
                release_addresses(&mut self.holders, &key, &pod, now);
            }
        } else {
            for (key, object) in self.objects[kind as usize].finish_list() {
                self.unindex(&key, object.facts);
            }
        }
    }

    fn add(&mut self, kind: Kind, key: Key, object: &Value) {
        let object = Object::read(kind, object, &mut self.shared);
        match &object.facts {
            Facts::Service { ips } => self.service_ips.extend(ips.iter().map(|ip| (*ip, key.clone()))),
            Facts::Slice(slice) => {
                for pod in &slice.ready_pods {
                    *self.endpoints.entry(endpoint(&key, pod, &slice.service)).or_default() += 1;
                }
            }
            _ => {}
        }
        self.objects[kind as usize].insert(key, Box::new(object));
    }

    fn apply_pod(&mut self, key: Key, object: &Value, now: Instant) {
        let pod = self.shared.pod(object);
        if let Some(known) = self.pods.get(&key) {
            release_addresses(&mut self.holders, &key, known, now);
        }
        for address in pod.addresses() {
            // A pod that is still being deleted may name an address that a newer one has been given.
            if self.holders.get(&address).is_none_or(|holder| holder.gone.is_some() || holder.created <= pod.created) {
                let template = pod.template.clone();
                let created = pod.created;
                self.holders.insert(address, Holder { pod: key.name.clone(), template, created, gone: None });
            }
        }
        match self.pods.refresh(&key) {
            Some(known) => known.update(pod),
            None => {
                self.pods.insert(key, Box::new(pod));
            }
        }
    }

    fn remove(&mut self, kind: Kind, key: &Key, now: Instant) {
        if kind == Kind::Pod {
            if let Some(pod) = self.pods.remove(key) {
                release_addresses(&mut self.holders, key, &pod, now);
            }
        } else if let Some(object) = self.objects[kind as usize].remove(key) {
            self.unindex(key, object.facts);
        }
    }

    /// Takes a removed Service or EndpointSlice out of the lookup maps.
    fn unindex(&mut self, key: &Key, facts: Facts) {
        match facts {
            Facts::Service { ips } => {
                for ip in ips {
                    if self.service_ips.get(&ip) == Some(key) {
                        self.service_ips.remove(&ip);
                    }
                }
            }
            Facts::Slice(slice) => {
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

    /// Frees what only objects that have gone were using.
    pub fn sweep(&mut self, now: Instant) {
        self.holders.retain(|_, holder| holder.gone.is_none_or(|since| now - since < REMEMBERED));
        self.shared.sweep();
    }

    /// Each pod that is a ready endpoint, with the name of the Service.
    pub fn endpoints(&self) -> impl Iterator<Item = &(Key, Name)> {
        self.endpoints.keys()
    }

    pub fn services_of(&self, pod: &Key) -> Vec<String> {
        let own = self.endpoints.range((pod.clone(), Name::default())..).take_while(|((key, _), _)| key == pod);
        own.map(|((_, service), _)| service.to_string()).collect()
    }

    /// `address` is an IP address, with or without a port.
    pub fn workload_at(&self, address: &str) -> Option<Workload> {
        let (ip, port) = match (address.parse::<SocketAddr>(), address.trim_matches(['[', ']']).parse()) {
            (Ok(socket), _) => (socket.ip().to_canonical(), Some(socket.port())),
            (_, Ok(ip)) => (IpAddr::to_canonical(&ip), None),
            _ => return None,
        };
        match self.holders.get(&(ip, port)).or_else(|| self.holders.get(&(ip, None))) {
            Some(holder) => Some(holder.template.workload.clone()),
            None => self.service_ips.get(&ip).map(|service| self.workload_behind(service)),
        }
    }

    /// A Service without pods stands for itself.
    fn workload_behind(&self, Key { namespace, name }: &Key) -> Workload {
        let prefix = name.get(..SLICE_PREFIX).unwrap_or(name);
        let slices = self.objects(Kind::EndpointSlice).iter_from(Bound::Included(&Key::new(namespace, prefix)));
        let mut slices = slices.take_while(|(key, _)| key.namespace == *namespace && key.name.starts_with(prefix));
        let pod = slices.find_map(|(_, object)| match &object.facts {
            Facts::Slice(slice) if slice.service == *name => {
                self.pods.get(&Key { namespace: namespace.clone(), name: slice.some_pod.clone()? })
            }
            _ => None,
        });
        pod.map_or_else(
            || Workload { name: name.to_string(), namespace: namespace.to_string(), kind: "Service".into() },
            |pod| pod.template.workload.clone(),
        )
    }
}

/// Marks the addresses that still lead to this pod as released. They are remembered for a while longer.
fn release_addresses(holders: &mut BTreeMap<(IpAddr, Option<u16>), Holder>, key: &Key, pod: &Pod, now: Instant) {
    for address in pod.addresses() {
        if let Some(holder) = holders.get_mut(&address)
            && holder.pod == key.name
            && holder.template == pod.template
        {
            holder.gone = Some(now);
        }
    }
}

fn endpoint(slice: &Key, pod: &Name, service: &Name) -> (Key, Name) {
    (Key { namespace: slice.namespace.clone(), name: pod.clone() }, service.clone())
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

    fn holder(index: &Index) -> Option<String> {
        index.workload_at("10.0.0.1:80").map(|workload| workload.name)
    }

    #[test]
    fn a_reused_address_goes_to_the_newer_pod_and_outlasts_it_by_two_minutes() {
        let mut index = Index::default();
        let now = Instant::now();
        for change in [
            Change::Applied(pod("old", 2020, "Running")),
            Change::Applied(pod("new", 2021, "Running")),
            Change::Applied(pod("old", 2020, "Running")),
            Change::Applied(pod("done", 2022, "Succeeded")),
            Change::Deleted(pod("old", 2020, "Running")),
        ] {
            index.update(Kind::Pod, &change, now);
        }
        index.sweep(now + REMEMBERED);
        assert_eq!(holder(&index).as_deref(), Some("new"));
        index.update(Kind::Pod, &Change::Deleted(pod("new", 2021, "Running")), now);
        index.sweep(now + REMEMBERED / 2);
        assert_eq!(holder(&index).as_deref(), Some("new"));
        index.sweep(now + REMEMBERED);
        assert_eq!(holder(&index), None);
    }

    #[test]
    fn a_listing_drops_what_it_does_not_name_and_nothing_of_that_stays_in_memory() {
        let mut index = Index::default();
        let now = Instant::now();
        let metadata = |name| json!({"namespace": "a", "name": name, "labels": {"kubernetes.io/service-name": "web"}});
        let slice =
            |name| json!({"metadata": metadata(name), "endpoints": [{"targetRef": {"kind": "Pod", "name": "p"}}]});
        let service = json!({"metadata": metadata("web"), "spec": {"clusterIPs": ["10.96.0.5"]}});
        let relist = |index: &mut Index, kind, objects: &[Value]| {
            let changes = objects.iter().cloned().map(Change::Applied);
            let changes = [Change::ListStarted].into_iter().chain(changes).chain([Change::ListDone]);
            changes.for_each(|change| index.update(kind, &change, now));
        };
        relist(&mut index, Kind::Pod, &[pod("p", 2020, "Running")]);
        relist(&mut index, Kind::Service, &[service]);
        relist(&mut index, Kind::EndpointSlice, &[slice("web-v4"), slice("web-v6")]);
        relist(&mut index, Kind::EndpointSlice, &[slice("web-v6")]);
        assert_eq!(index.services_of(&Key::new("a", "p")), ["web"]);
        assert_eq!(index.workload_at("10.96.0.5").unwrap().name, "p");

        Kind::ALL.into_iter().for_each(|kind| relist(&mut index, kind, &[]));
        index.sweep(now + REMEMBERED);
        assert!(index.shared.names.is_empty());
    }
}
