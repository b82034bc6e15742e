//! Clusters with many tenants, which open labels, anti-affinities or pools of their own keep apart.

use std::collections::BTreeSet;
use std::sync::Arc;

use fastrand::Rng;
use joiner_model::*;

use crate::support::*;

const CUSTOMER: &str = "example.com/customer";

fn rule(key: &str, operator: Operator, values: &[&str]) -> Requirement {
    Requirement::new(key, operator, values.iter().copied())
}

fn open_pool(more: impl IntoIterator<Item = Requirement>) -> PoolSupply {
    let open = [
        one_of(FAMILY, &["m5"]),
        rule(CUSTOMER, Operator::Exists, &[]),
    ];
    pool("main", Vec::from_iter(open.into_iter().chain(more)))
}

fn customer(number: usize) -> PodSpec {
    let name = format!("c{number}");
    PodSpec {
        node_selector: only(CUSTOMER, &name),
        ..app(&name, 300, 256)
    }
}

fn customers(count: usize) -> impl Iterator<Item = Vec<Arc<Pod>>> {
    (0..count).map(|number| replicas(2, customer(number)))
}

#[test]
fn every_value_of_an_open_label_gets_its_node() {
    let others = replicas(40, app("shared", 100, 64));
    let snapshot = snapshot([open_pool([])], customers(700).chain([others]));
    let plan = full_plan(&snapshot);
    assert_eq!(types(&plan), ["m5.large"; 700]);

    let mut later = carried_out(&snapshot, &plan, NodePhase::Ready);
    later.pending = (650..750)
        .flat_map(|at| replicas(1, customer(at)))
        .collect();
    assert_eq!(full_plan(&later).nodes.len(), 50);
}

#[test]
fn values_that_something_tells_apart_stay_apart() {
    let mut snapshot = snapshot(
        [open_pool([rule(CUSTOMER, Operator::NotIn, &["c7"])])],
        customers(40),
    );
    snapshot.daemon_sets.push(daemon(PodSpec {
        node_selector: only(CUSTOMER, "c9"),
        ..app("audit", 2500, 64)
    }));
    let plan = plan(&snapshot);
    assert_eq!(left(&plan).0, 2);
    assert!(
        left(&plan)
            .1
            .ends_with("In [c7], and none of the 39 values that it offers fits")
    );
    let large = plan
        .nodes
        .iter()
        .filter(|node| node.instance_type != "m5.large");
    assert_eq!(
        Vec::from_iter(large.map(|node| &node.chosen_labels[CUSTOMER])),
        ["c9"]
    );
}

#[test]
fn several_open_labels_serve_every_combination_that_a_pod_asks_for() {
    let values = Vec::from_iter((0..12).map(|value| value.to_string()));
    let keys = ["row", "rack", "slot"];
    let open = keys.map(|key| Requirement::new(key, Operator::In, &values));
    let at = |value: &String| PodSpec {
        node_selector: Selector(keys.map(|key| Requirement::equals(key, value)).into()),
        ..app(value, 100, 64)
    };
    let supply = open_pool(
        open.into_iter()
            .chain([one_of(keys::INSTANCE_TYPE, &["m5.large"])]),
    );
    let workloads = values.iter().map(|value| replicas(1, at(value)));
    assert_eq!(full_plan(&snapshot([supply], workloads)).nodes.len(), 12);
}

#[test]
fn a_label_that_pods_are_spread_by_has_all_of_its_values() {
    let slots = Requirement::new("slot", Operator::In, (0..300).map(|at| at.to_string()));
    let supply = open_pool([slots, one_of(keys::INSTANCE_TYPE, &["m5.large"])]);
    let apart = PodSpec {
        anti_affinity: vec![term("slot", "shard")],
        ..app("shard", 100, 64)
    };
    assert_eq!(
        left(&plan(&snapshot([supply], [replicas(301, apart)]))).0,
        1
    );
}

#[test]
fn new_nodes_count_as_registered_and_initialized() {
    let lifecycle = [keys::REGISTERED, keys::INITIALIZED];
    let selector = Selector(lifecycle.map(|key| Requirement::equals(key, "true")).into());
    let on_managed_nodes = |spec| PodSpec {
        node_selector: selector.clone(),
        ..spec
    };
    let workload = replicas(1, on_managed_nodes(app("web", 1000, 64)));
    let mut snapshot = snapshot([family_pool("main", &["m5"])], [workload]);
    assert_eq!(types(&full_plan(&snapshot)), ["m5.large"]);
    (snapshot.daemon_sets).push(daemon(on_managed_nodes(app("agent", 1500, 64))));
    assert_eq!(types(&full_plan(&snapshot)), ["m5.xlarge"]);
}

/// The ways in which a team's pods can avoid those of all other teams.
#[derive(Debug, Clone, Copy)]
enum Avoidance {
    NotIn,
    DoesNotExist,
    OtherNamespaces,
}

fn team(number: usize, how: Avoidance, key: &str, app_name: &str) -> Vec<Arc<Pod>> {
    let team = format!("t{number}");
    let mut spec = app(&format!("{team}-{app_name}"), 200, 128);
    spec.labels.insert("team".into(), team.clone());
    spec.labels.insert(team.clone(), "member".into());
    let mut avoided = AffinityTerm {
        topology_key: key.into(),
        selector: Selector(vec![rule("team", Operator::Exists, &[])]),
        namespace_selector: Some(Selector::default()),
        ..Default::default()
    };
    match how {
        Avoidance::NotIn => avoided
            .selector
            .0
            .push(rule("team", Operator::NotIn, &[&team])),
        Avoidance::DoesNotExist => {
            (avoided.selector.0).push(rule(&team, Operator::DoesNotExist, &[]))
        }
        Avoidance::OtherNamespaces => {
            let others = rule("kubernetes.io/metadata.name", Operator::NotIn, &[&team]);
            avoided.namespace_selector = Some(Selector(vec![others]));
        }
    }
    spec.anti_affinity.push(avoided);
    let mut pods = replicas(2, spec);
    (pods.iter_mut()).for_each(|pod| Arc::make_mut(pod).namespace.clone_from(&team));
    pods
}

#[test]
fn teams_that_avoid_all_others_get_one_node_or_zone_each() {
    for how in [
        Avoidance::NotIn,
        Avoidance::DoesNotExist,
        Avoidance::OtherNamespaces,
    ] {
        for (key, teams, placed) in [
            (keys::HOSTNAME, 3, 3),
            (keys::HOSTNAME, 60, 60),
            (keys::ZONE, 4, 3),
        ] {
            let of = |app_name| (0..teams).map(move |number| team(number, how, key, app_name));
            let snapshot = snapshot([family_pool("main", &["m5"])], of("api").chain(of("db")));
            let first = plan(&snapshot);
            assert_eq!(types(&first), vec!["m5.large"; placed], "{how:?} {key}");
            assert!(first.nodes.iter().all(|node| node.pods.len() == 4));

            // The running pods alone must keep a newcomer out, and let their own team in.
            let mut later = carried_out(&snapshot, &first, NodePhase::Ready);
            later.pending = [1, 99].map(|number| team(number, how, key, "job")).concat();
            for pod in later.pending.iter_mut().map(Arc::make_mut) {
                Arc::make_mut(&mut pod.spec).anti_affinity.clear();
                // Replicas would be parted, over the other newcomers' node too.
                pod.owner = None;
            }
            let second = plan(&later);
            let joined = second
                .placements
                .iter()
                .flat_map(|placement| &placement.pods);
            assert_eq!(Vec::from_iter(joined.map(|pod| &pod.namespace)), ["t1"; 2]);
        }
    }
}

#[test]
fn many_pools_are_each_filled_to_their_limit() {
    let workloads = (0..400).map(|at| replicas(2, app(&format!("w{at}"), 900 + at, 64)));
    let workloads = Vec::from_iter(workloads);
    for step in [0, 1] {
        let pools = (0..40).map(|at| {
            edited(family_pool(&format!("p{at:02}"), &["c6a"]), |pool| {
                pool.limits = [(keys::CPU.into(), 8000)].into();
                pool.weight = step * at;
            })
        });
        let plan = plan(&snapshot(Vec::from_iter(pools), workloads.clone()));
        let bought = plan.nodes.iter().map(|node| node.requests.cpu).sum::<i64>();
        assert!(bought > 40 * 7000, "{bought}");
        let reasons = BTreeSet::from_iter(plan.unplaced.iter().map(|left| &left.reason));
        let limit = "nearest NodePool p39: another node would pass its limit (limits.cpu: 8)";
        assert_eq!(Vec::from_iter(reasons), [limit]);
    }
}

#[test]
fn among_many_limited_pools_the_cheapest_comes_first() {
    let pools = (0..40).map(|at| {
        let family = if at == 23 { "c6a" } else { "i4i" };
        edited(family_pool(&format!("p{at}"), &[family]), |pool| {
            pool.limits = [(keys::CPU.into(), 64_000)].into();
        })
    });
    let plan = full_plan(&snapshot(
        Vec::from_iter(pools),
        [replicas(20, app("web", 900, 64))],
    ));
    assert!(plan.nodes.iter().all(|node| node.pool == "p23"));
}

/// Makes a pod that treats the open label, and other customers' pods, in some random way.
fn random_customer(random: &mut Rng, number: usize) -> PodSpec {
    let mut spec = customer(number);
    let own = format!("c{number}");
    let other = format!("c{}", random.usize(..45));
    let both = rule(CUSTOMER, Operator::In, &[&own, &other]);
    match random.u32(..12) {
        0 => spec.node_selector = Selector(vec![both]),
        1 => spec.node_selector = Selector(vec![rule(CUSTOMER, Operator::NotIn, &[&other])]),
        2 => {
            spec.node_terms = vec![
                std::mem::take(&mut spec.node_selector),
                only(CUSTOMER, &other),
            ]
        }
        3 => spec.node_selector = Selector::default(),
        _ => {}
    }
    if random.u32(..4) == 0 {
        let term = only(CUSTOMER, &other);
        spec.preferred_node_terms = vec![Weighted { weight: 1, term }];
    }
    if random.u32(..4) == 0 {
        spec.spread = vec![spread(keys::ZONE, [&own, &other][random.usize(..2)])];
    }
    if random.u32(..4) == 0 {
        let spared = [&own, &other][random.usize(..2)];
        spec.anti_affinity = vec![AffinityTerm {
            topology_key: keys::HOSTNAME.into(),
            selector: Selector(vec![rule("app", Operator::NotIn, &[spared])]),
            ..Default::default()
        }];
    }
    spec
}

#[test]
fn random_customers_all_get_legal_places() {
    for seed in 0..12 {
        let mut random = Rng::with_seed(seed);
        let mut workloads = || {
            let specs = (0..45).map(|number| replicas(3, random_customer(&mut random, number)));
            specs.flatten().collect::<Vec<_>>()
        };
        let sizes = one_of(keys::INSTANCE_TYPE, &["m5.large", "m5.xlarge"]);
        let empty = snapshot([open_pool([sizes])], [workloads()]);
        let first = plan(&empty);
        let is_spread = |left: &Unplaced| !left.pods[0].spec.spread.is_empty();
        assert!(first.unplaced.iter().all(is_spread), "seed {seed}");
        let mut running = carried_out(&empty, &first, NodePhase::Ready);
        running.pending = workloads();
        plan(&running);
        let by_first_fit = joiner_planner::plan_pod_by_pod(&running);
        assert_eq!(
            joiner_verify::check(&running, &by_first_fit),
            [],
            "seed {seed}"
        );
    }
}
