//! Checks that a node has the devices that its pods' resource claims ask for.

use joiner_model::{Accelerator, DeviceCount, DeviceRequest, Pod, Snapshot};
use rustc_hash::{FxHashMap, FxHashSet};

use super::Destination;
use crate::{Rule, Violation};

pub(super) fn check(
    snapshot: &Snapshot,
    destinations: &[Destination],
    violations: &mut Vec<Violation>,
) {
    let has_claims = |it: &&Destination| it.pods.iter().any(|pod| pod.spec.resource_claims);
    let mut listed: FxHashMap<_, u64> = FxHashMap::default();
    for slice in snapshot.devices.slices.values() {
        let key = (slice.node_name.as_str(), slice.accelerator);
        *listed.entry(key).or_default() += u64::from(slice.devices);
    }
    for destination in destinations.iter().filter(has_claims) {
        let node = destination.node;
        let running: Vec<_> = match destination.origin {
            Ok(node) => node.pods.iter().map(|pod| &**pod).collect(),
            Err(_) => Vec::new(),
        };
        let mut seen = FxHashSet::default();
        let mut is_new = |pod: &Pod, name: Option<&str>| {
            name.is_none_or(|name| seen.insert(format!("{}/{name}", pod.namespace)))
        };
        let mut held = Vec::new();
        for pod in &running {
            let own = pod
                .resource_claims
                .iter()
                .filter(|it| is_new(pod, it.shareable()));
            held.extend(own.map(|entry| snapshot.devices.current(&pod.namespace, entry)));
        }
        let mut wanted: Vec<&DeviceRequest> = Vec::new();
        for pod in &destination.pods {
            for entry in pod
                .resource_claims
                .iter()
                .filter(|it| is_new(pod, it.shareable()))
            {
                match snapshot.devices.next_request(pod, entry) {
                    Ok(request) => wanted.push(request),
                    Err(problem) => {
                        let rule = Rule::ResourceClaim(entry.name().to_owned(), problem);
                        violations.push(Violation::new(node.name, pod, rule));
                    }
                }
            }
        }
        for kind in Accelerator::ALL {
            let Some(asked) = demand(wanted.iter().copied(), kind) else {
                continue;
            };
            let total = listed.get(&(node.name, kind)).copied();
            let total = total.unwrap_or_else(|| expected(snapshot, destination, kind, &wanted));
            let in_use =
                held.iter()
                    .map(|claim| match claim.map(|it| (&it.allocated, &it.request)) {
                        Some((Some(allocated), _)) => {
                            allocated.get(&kind).map_or(0, |it| u64::from(*it))
                        }
                        Some((None, Ok(request))) => {
                            demand([request], kind).map_or(0, |it| it.of(total))
                        }
                        _ => total,
                    });
            let by_plugin = (running.iter().chain(&destination.pods))
                .filter(|pod| destination.is_fresh() && pod.resource_claims.is_empty())
                .map(|pod| pod.spec.requests.get(kind.resource()).unsigned_abs());
            let is_selected =
                |it: &&DeviceRequest| node.meets_any(std::slice::from_ref(&it.node_selector));
            let needed = in_use
                .chain(by_plugin)
                .fold(asked.of(total), u64::saturating_add);
            if needed > total || !wanted.iter().all(is_selected) {
                violations.push(Violation::of_node(node.name, Rule::Devices(kind.driver())));
            }
        }
    }
}

/// What some requests ask for of one kind of device.
#[derive(Clone, Copy, Default)]
struct Demand {
    devices: u64,
    /// How many of the requests are for every device.
    whole_nodes: u64,
}

impl Demand {
    fn of(self, total: u64) -> u64 {
        self.devices
            .saturating_add(self.whole_nodes.saturating_mul(total.max(1)))
    }
}

fn demand<'a>(
    requests: impl IntoIterator<Item = &'a DeviceRequest>,
    kind: Accelerator,
) -> Option<Demand> {
    let mut demand: Option<Demand> = None;
    let counts = requests.into_iter().flat_map(|request| &request.counts);
    for (_, count) in counts.filter(|(own, _)| *own == kind) {
        let demand = demand.get_or_insert_default();
        match count {
            DeviceCount::Exactly(count) => demand.devices += u64::from(*count),
            DeviceCount::All => demand.whole_nodes += 1,
        }
    }
    demand
}

/// Returns how many devices a node without a ResourceSlice will list. For a new node, that is the
/// least among the instance types that EC2 may launch.
fn expected(
    snapshot: &Snapshot,
    destination: &Destination,
    kind: Accelerator,
    wanted: &[&DeviceRequest],
) -> u64 {
    let own = kind.installed(|key| destination.node.label(key));
    let count = match destination.origin {
        Ok(node) if !destination.is_fresh() && node.allocatable.get(kind.resource()) > 0 => 0,
        Ok(_) => own,
        Err(planned) => {
            let pools = snapshot
                .pools
                .iter()
                .filter(|it| it.pool.name == planned.pool);
            let types = pools.flat_map(|supply| supply.types.iter());
            let alternatives = types.filter(|it| planned.alternatives.contains(&it.name));
            let counts = alternatives.map(|it| {
                let is_selected = wanted
                    .iter()
                    .all(|request| request.node_selector.matches(&it.labels));
                let installed = kind.installed(|key| it.labels.get(key).map(String::as_str));
                if is_selected { installed } else { 0 }
            });
            counts.fold(own, u32::min)
        }
    };
    count.into()
}
