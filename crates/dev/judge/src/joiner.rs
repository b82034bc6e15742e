//! What Joiner makes of a case: its plan, and the bindings that it would send once the new nodes
//! are there.

use std::collections::BTreeSet;
use std::sync::Arc;

use joiner_engine::{Index, VerifiedPlan, can_bind};
use joiner_k8s_manifests::{Manifests, Options};
use joiner_model::{InstanceType, Settings};
use joiner_verify::{BindingChecker, BindingRound, Violation};

use crate::case::Case;
use crate::supply::CATALOG;

/// Joiner's decisions about one case. Pods and nodes are known by name.
pub struct Decisions {
    /// The case with the nodes of the plan. Each has any one of the types that its NodeClaim lists.
    pub launched: Case,
    pub types: Arc<Vec<InstanceType>>,
    /// The rules that the packer's plan broke.
    pub faults: Vec<Violation>,
    /// The pods that Joiner binds itself, in its own order.
    pub bindings: Vec<Binding>,
    /// The other pods of the plan with their nodes. They are left to kube-scheduler.
    pub left: Vec<(String, String)>,
    /// The pods without a node, each with the reason.
    pub unplaced: Vec<(String, String)>,
}

/// A binding that Joiner would send.
pub struct Binding {
    pub pod: String,
    pub node: String,
    /// Every open node to which Joiner would have bound the pod at that moment, had the plan said so.
    pub allowed: BTreeSet<String>,
}

fn read(case: &Case) -> Index {
    let mut manifests = Manifests::new(Options {
        complete: true,
        flags: Settings {
            ignore_resource_claims: false,
            ..Settings::default()
        },
        ..Options::default()
    });
    case.manifests()
        .into_iter()
        .for_each(|object| manifests.add(object));
    let contents = manifests.finish();
    assert!(
        contents.errors.is_empty(),
        "{}: {:?}",
        case.name,
        contents.errors
    );
    Index::of(
        CATALOG.clone(),
        Arc::new(contents.settings),
        contents.objects,
    )
}

impl Decisions {
    pub fn of(case: &Case) -> Self {
        let snapshot = read(case).snapshot();
        let VerifiedPlan { plan, faults } = VerifiedPlan::of(&snapshot);
        let types = snapshot
            .pools
            .first()
            .map(|supply| supply.types.clone())
            .unwrap_or_default();
        let mut launched = case.clone();
        let mut rng = fastrand::Rng::with_seed(case.name.bytes().map(u64::from).sum());
        for node in &plan.nodes {
            let pool = case
                .pools
                .iter()
                .find(|pool| pool.name == node.pool)
                .expect("a pool of the case");
            let name = rng
                .choice(&node.alternatives)
                .unwrap_or(&node.instance_type);
            let instance_type = types
                .iter()
                .find(|it| it.name == *name)
                .expect("a type of the catalogue");
            launched.add_launched(pool.launch(
                &node.name,
                instance_type,
                &node.offering,
                &node.chosen_labels,
            ));
        }
        let mut by_node: Vec<_> = (plan
            .placements
            .iter()
            .map(|placement| (&placement.state_node, &placement.pods)))
        .chain(plan.nodes.iter().map(|node| (&node.name, &node.pods)))
        .collect();
        by_node.sort_by_key(|(node, _)| *node);
        let mut left = Vec::new();
        for (node, pods) in by_node {
            left.extend(pods.iter().map(|pod| (pod.name.clone(), node.clone())));
        }
        let unplaced = plan.unplaced.iter().flat_map(|it| {
            it.pods
                .iter()
                .map(|pod| (pod.name.clone(), it.reason.clone()))
        });
        if !case.drains_late {
            launched = launched.drained(|pod| left.iter().any(|(name, _)| *name == pod.name));
        }
        let bindings = bind(&launched, &mut left);
        // The rest of the plan is for the time after the drain.
        if case.drains_late && case.nodes.iter().any(|node| node.leaving) {
            left.clear();
        }
        Self {
            bindings,
            launched,
            types,
            faults,
            left,
            unplaced: unplaced.collect(),
        }
    }
}

/// Takes out of `planned` what Joiner would bind.
fn bind(launched: &Case, planned: &mut Vec<(String, String)>) -> Vec<Binding> {
    let index = read(launched);
    let snapshot = index.snapshot();
    let bindable = planned.iter().filter_map(|(name, node)| {
        let pod = snapshot.pending.iter().find(|pod| pod.name == *name)?;
        can_bind(&index, pod).then(|| (node.clone(), pod.clone()))
    });
    let bindable: Vec<_> = bindable.collect();
    let mut checker = BindingChecker::new(&snapshot);
    let mut bindings = Vec::new();
    for (node, pod) in BindingRound::of(&snapshot, &bindable).bound {
        let open = launched
            .nodes
            .iter()
            .filter(|it| it.takes_pods())
            .map(|it| it.name.clone());
        let mut allowed: BTreeSet<_> = open
            .filter(|it| checker.violations(it, pod).is_empty())
            .collect();
        allowed.insert(node.clone());
        checker
            .bind(node, pod)
            .expect("the round has made the same binding");
        planned.retain(|(name, _)| *name != pod.name);
        bindings.push(Binding {
            pod: pod.name.clone(),
            node: node.clone(),
            allowed,
        });
    }
    bindings
}
