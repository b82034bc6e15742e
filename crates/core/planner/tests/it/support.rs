//! Builders for snapshots, and helpers that read a plan.

use std::collections::BTreeMap;
use std::sync::{Arc, LazyLock};

use joiner_catalog::InstanceTypeInputs;
use joiner_model::*;

pub const FAMILY: &str = keys::INSTANCE_FAMILY;
pub const ZONES: [&str; 3] = ["us-east-1a", "us-east-1b", "us-east-1c"];

/// A few instance families of the built-in catalogue, in three zones.
pub static CATALOG: LazyLock<Catalog> = LazyLock::new(|| {
    let families = [
        "c5", "c5n", "c6a", "c6g", "c6i", "g5", "i4i", "inf2", "m5", "m6a", "m6i", "r6a", "t3a",
    ];
    let mut catalog = joiner_catalog::built_in("us-east-1").unwrap();
    catalog.types.retain(|found| {
        families
            .iter()
            .any(|family| found.name.starts_with(&format!("{family}.")))
    });
    for found in &mut catalog.types {
        found.zones = ZONES.map(String::from).into();
        found.spot.clear();
    }
    catalog
});

pub static TYPES: LazyLock<Arc<Vec<InstanceType>>> =
    LazyLock::new(|| types_of(&NodeClass::default()));

pub fn types_of(class: &NodeClass) -> Arc<Vec<InstanceType>> {
    let mut types = joiner_catalog::instance_types(
        &CATALOG,
        class,
        &InstanceTypeInputs::new(&Settings::default()),
    );
    types.iter_mut().for_each(|instance_type| {
        instance_type
            .offerings
            .retain(|offering| offering.capacity_type == CapacityType::OnDemand)
    });
    Arc::new(types)
}

/// Adds spot offerings at `share` of the price to the types that `has_spot` picks.
pub fn with_spot(
    mut supply: PoolSupply,
    share: f64,
    has_spot: impl Fn(&InstanceType) -> bool,
) -> PoolSupply {
    for instance_type in Arc::make_mut(&mut supply.types)
        .iter_mut()
        .filter(|instance_type| has_spot(instance_type))
    {
        let spot = |offering: &Offering| Offering {
            capacity_type: CapacityType::Spot,
            price: offering.price * share,
            ..offering.clone()
        };
        instance_type
            .offerings
            .extend(instance_type.offerings.iter().map(spot).collect::<Vec<_>>());
    }
    supply
}

pub fn one_of(key: &str, values: &[&str]) -> Requirement {
    Requirement::new(key, Operator::In, values.iter().copied())
}

pub fn only(key: &str, value: &str) -> Selector {
    Selector(vec![Requirement::equals(key, value)])
}

pub fn pool(name: &str, requirements: impl Into<Vec<Requirement>>) -> PoolSupply {
    let template = NodeTemplate {
        node_class: "default".into(),
        requirements: requirements.into(),
        ..Default::default()
    };
    PoolSupply {
        pool: Arc::new(NodePool {
            name: name.into(),
            template,
            ..Default::default()
        }),
        types: TYPES.clone(),
        blocked: None,
    }
}

pub fn family_pool(name: &str, families: &[&str]) -> PoolSupply {
    pool(name, [one_of(FAMILY, families)])
}

pub fn edited(mut supply: PoolSupply, edit: impl FnOnce(&mut NodePool)) -> PoolSupply {
    edit(Arc::make_mut(&mut supply.pool));
    supply
}

/// Returns the spec of a pod that is labelled `app=<name>`.
pub fn app(name: &str, millicores: i64, mebibytes: i64) -> PodSpec {
    let requests = Resources {
        cpu: millicores,
        memory: mebibytes << 20,
        pods: 1,
        ..Default::default()
    };
    PodSpec {
        labels: [("app".into(), name.into())].into(),
        requests,
        ..Default::default()
    }
}

pub fn asking(mut spec: PodSpec, resource: &str, amount: i64) -> PodSpec {
    spec.requests.set(resource, amount);
    spec
}

pub fn term(key: &str, app: &str) -> AffinityTerm {
    AffinityTerm {
        topology_key: key.into(),
        selector: only("app", app),
        ..Default::default()
    }
}

pub fn spread(key: &str, app: &str) -> Spread {
    Spread {
        topology_key: key.into(),
        selector: only("app", app),
        ..Default::default()
    }
}

pub fn port(port: u16) -> HostPort {
    HostPort {
        protocol: "TCP".into(),
        port,
        address: None,
    }
}

pub fn replicas(count: usize, spec: PodSpec) -> Vec<Arc<Pod>> {
    let name = spec.labels["app"].clone();
    let owner = Some(Arc::new(Owner {
        kind: "Deployment".into(),
        name: name.clone(),
    }));
    let pod = Pod {
        namespace: "default".into(),
        spec: Arc::new(spec),
        owner,
        ..Default::default()
    };
    (0..count)
        .map(|index| {
            Arc::new(Pod {
                name: format!("{name}-{index}"),
                ..pod.clone()
            })
        })
        .collect()
}

pub fn daemon(spec: PodSpec) -> DaemonSet {
    let spec = PodSpec {
        tolerations: vec![Toleration::default()],
        ..spec
    };
    DaemonSet {
        namespace: "kube-system".into(),
        name: spec.labels["app"].clone(),
        spec: Arc::new(spec),
    }
}

pub fn snapshot(
    pools: impl Into<Vec<PoolSupply>>,
    workloads: impl IntoIterator<Item = Vec<Arc<Pod>>>,
) -> Snapshot {
    Snapshot {
        pools: pools.into(),
        pending: workloads.into_iter().flatten().collect(),
        ..Default::default()
    }
}

pub fn with_settings(mut snapshot: Snapshot, edit: impl FnOnce(&mut Settings)) -> Snapshot {
    edit(Arc::make_mut(&mut snapshot.settings));
    snapshot
}

/// Gives each pending pod `count` claims of its own, bound to volumes like this one.
pub fn with_volumes(mut snapshot: Snapshot, count: usize, volume: &Volume) -> Snapshot {
    let storage = Arc::make_mut(&mut snapshot.storage);
    storage.volumes.insert("volume".into(), volume.clone());
    for pod in snapshot.pending.iter_mut().map(Arc::make_mut) {
        pod.volume_claims = (0..count)
            .map(|index| format!("{}-{index}", pod.name))
            .collect();
        let bound = VolumeClaim {
            volume_name: Some("volume".into()),
            ..Default::default()
        };
        storage.claims.extend(
            pod.volume_claims
                .iter()
                .map(|claim| (format!("default/{claim}"), bound.clone())),
        );
    }
    snapshot
}

/// Returns the snapshot after the plan is carried out, with its unplaced pods still pending.
pub fn carried_out(snapshot: &Snapshot, plan: &Plan, state: NodePhase) -> Snapshot {
    let mut next = snapshot.clone();
    for placement in &plan.placements {
        let state_node = next
            .state_nodes
            .iter_mut()
            .find(|state_node| state_node.name == placement.state_node)
            .unwrap();
        Arc::make_mut(state_node)
            .pods
            .extend(placement.pods.iter().cloned());
    }
    for node in &plan.nodes {
        let supply = snapshot
            .pools
            .iter()
            .find(|supply| supply.pool.name == node.pool)
            .unwrap();
        let instance_type = supply
            .types
            .iter()
            .find(|instance_type| instance_type.name == node.instance_type)
            .unwrap();
        next.state_nodes.push(Arc::new(StateNode {
            name: node.name.clone(),
            pool: Some(node.pool.clone()),
            state,
            labels: node.labels(&supply.pool, instance_type),
            taints: supply.pool.template.taints.clone(),
            capacity: instance_type.capacity.clone(),
            allocatable: instance_type.allocatable.clone(),
            volume_limits: instance_type.volume_limits.clone(),
            pods: node.pods.clone(),
            price: Some(node.offering.price),
        }));
    }
    next.pending = plan
        .unplaced
        .iter()
        .flat_map(|unplaced| unplaced.pods.clone())
        .collect();
    next
}

/// Makes a plan, and asserts that it is legal.
#[track_caller]
pub fn plan(snapshot: &Snapshot) -> Plan {
    let plan = joiner_planner::plan_with_bound(snapshot);
    assert_eq!(joiner_verify::check(snapshot, &plan), []);
    plan
}

/// Makes a plan, and asserts that it is legal and places every pod.
#[track_caller]
pub fn full_plan(snapshot: &Snapshot) -> Plan {
    let plan = plan(snapshot);
    assert_eq!(
        plan.unplaced
            .iter()
            .map(|unplaced| &unplaced.reason)
            .collect::<Vec<_>>(),
        [""; 0]
    );
    plan
}

/// Returns how many pods are unplaced, and the one reason that they share.
#[track_caller]
pub fn left(plan: &Plan) -> (usize, &str) {
    let [unplaced] = &plan.unplaced[..] else {
        panic!("expected one reason: {:?}", plan.unplaced)
    };
    (unplaced.pods.len(), &unplaced.reason)
}

pub fn warnings(plan: &Plan) -> Vec<String> {
    plan.warnings.iter().map(PlanWarning::to_string).collect()
}

pub fn types(plan: &Plan) -> Vec<&str> {
    let mut types: Vec<_> = plan
        .nodes
        .iter()
        .map(|node| node.instance_type.as_str())
        .collect();
    types.sort_unstable();
    types
}

/// Counts the pods of one app on new nodes, by the key that `place` gives each node.
pub fn count_by<'p, K: Ord>(
    plan: &'p Plan,
    app: &str,
    place: impl Fn(&'p PlannedNode) -> K,
) -> BTreeMap<K, usize> {
    let mut counts = BTreeMap::new();
    for node in &plan.nodes {
        for _ in node.pods.iter().filter(|pod| pod.spec.labels["app"] == app) {
            *counts.entry(place(node)).or_default() += 1;
        }
    }
    counts
}

pub fn by_zone<'p>(plan: &'p Plan, app: &str) -> BTreeMap<&'p str, usize> {
    count_by(plan, app, |node| node.offering.zone.as_str())
}

pub fn by_node<'p>(plan: &'p Plan, app: &str) -> BTreeMap<&'p str, usize> {
    count_by(plan, app, |node| node.name.as_str())
}

#[track_caller]
pub fn assert_close(actual: f64, expected: f64) {
    assert!(
        (actual - expected).abs() < 1e-6,
        "{actual} is not {expected}"
    );
}
