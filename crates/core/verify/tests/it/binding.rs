//! Bindings that are checked one after another against the nodes that exist.

use joiner_verify::{BindingChecker, BindingRound, check_binding};

use super::*;

/// Binds one pod after another to the nodes `a` and `b`, which are in zones of the same names.
/// Returns the rule that each binding breaks.
fn bind(case: &mut Case, steps: &[(&str, &Arc<PodSpec>)]) -> Vec<String> {
    let pods = case.pods(
        &steps.iter().map(|(_, spec)| *spec).collect::<Vec<_>>(),
        None,
    );
    let mut checker = BindingChecker::new(&case.snapshot);
    steps
        .iter()
        .zip(&pods)
        .map(|((state_node, _), pod)| {
            checker
                .bind(state_node, pod)
                .err()
                .map_or(String::new(), |violation| kind(&violation.rule))
        })
        .collect()
}

fn two_state_nodes() -> Case {
    let mut case = Case::new();
    for name in ["a", "b"] {
        case.state_node(name, name, &[]);
    }
    case
}

#[test]
fn a_spread_must_hold_at_each_binding_over_real_nodes_only() {
    for key in [keys::ZONE, keys::HOSTNAME] {
        let web = spec("web", |spec| spec.spread.push(spread("web", key)));
        assert_eq!(
            bind(
                &mut two_state_nodes(),
                &[("a", &web), ("a", &web), ("b", &web), ("a", &web)]
            ),
            ["", "Spread", "", ""]
        );
    }
}

#[test]
fn affinity_and_anti_affinity_see_earlier_bindings() {
    let web = plain("web");
    let near = spec("near", |spec| spec.affinity.push(term("web", keys::ZONE)));
    assert_eq!(
        bind(
            &mut two_state_nodes(),
            &[("a", &near), ("a", &web), ("b", &near), ("a", &near)]
        ),
        ["Affinity", "", "Affinity", ""]
    );
    let flock = spec("flock", |spec| {
        spec.affinity.push(term("flock", keys::ZONE))
    });
    assert_eq!(
        bind(&mut two_state_nodes(), &[("a", &flock), ("b", &flock)]),
        ["", "Affinity"]
    );
    let shy = spec("shy", |spec| {
        spec.anti_affinity.push(term("web", keys::ZONE))
    });
    assert_eq!(
        bind(
            &mut two_state_nodes(),
            &[("a", &shy), ("a", &web), ("b", &web), ("b", &shy)]
        ),
        ["", "AntiAffinity", "", "AntiAffinity"]
    );
}

#[test]
fn room_is_taken_by_bound_pods_and_not_by_nominated_ones() {
    let mut case = Case::new();
    let half = spec("half", |spec| spec.requests.cpu = 4000);
    Arc::make_mut(&mut case.state_node("a", "a", &[&half, &half]).pods[0]).node_name = None;
    assert_eq!(
        bind(&mut case, &[("a", &half), ("a", &half), ("b", &half)]),
        ["", "Resource", "UnknownNode"]
    );
    let huge = case.pods(&[&spec("huge", |spec| spec.requests.cpu = 4500)], None);
    assert_eq!(
        check_binding(&case.snapshot, "a", &huge[0])[0].to_string(),
        "a: cpu is over what the node has by 500m"
    );
}

#[test]
fn a_round_binds_a_pod_before_those_that_its_spread_counts_and_after_those_that_it_follows() {
    let (web, cache) = (plain("web"), plain("cache"));
    let wary = spec("wary", |spec| spec.spread.push(spread("web", keys::ZONE)));
    let near = spec("near", |spec| spec.affinity.push(term("cache", keys::ZONE)));
    let mut case = two_state_nodes();
    let pods = case.pods(&[&near, &web, &web, &wary, &cache], None);
    let planned: Vec<_> = pods.into_iter().map(|pod| ("a".to_owned(), pod)).collect();
    let round = BindingRound::of(&case.snapshot, &planned);
    let order: Vec<_> = round
        .bound
        .iter()
        .map(|(_, pod)| pod.spec.labels["app"].as_str())
        .collect();
    assert_eq!(order, ["wary", "web", "web", "cache", "near"]);
}
