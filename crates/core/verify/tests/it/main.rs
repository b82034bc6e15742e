//! Tests of the verifier with legal plans, and with plans that break one rule on purpose.

mod binding;
mod leaving;
mod one_node;
mod topology;

use std::sync::Arc;

use joiner_model::*;
use joiner_verify::{Rule, check};

const ZONES: [&str; 3] = ["a", "b", "c"];

fn instance_type(name: &str, cores: i64) -> InstanceType {
    let room = Resources {
        cpu: cores * 1000,
        memory: cores << 30,
        pods: 100,
        ..Resources::default()
    };
    let offering = |zone: &str| Offering {
        zone: zone.into(),
        price: cores as f64,
        ..Offering::default()
    };
    InstanceType {
        name: name.into(),
        labels: [(keys::INSTANCE_TYPE.into(), name.into())].into(),
        capacity: room.clone(),
        allocatable: room,
        volume_limits: [(keys::EBS_DRIVER.into(), 1)].into(),
        offerings: ZONES.map(offering).into(),
        ..InstanceType::default()
    }
}

fn app(name: &str) -> Selector {
    Selector(vec![Requirement::equals("app", name)])
}

fn term(name: &str, key: &str) -> AffinityTerm {
    AffinityTerm {
        topology_key: key.into(),
        selector: app(name),
        ..AffinityTerm::default()
    }
}

fn spread(name: &str, key: &str) -> Spread {
    Spread {
        topology_key: key.into(),
        selector: app(name),
        ..Spread::default()
    }
}

/// Returns the spec of a pod that requests one core and has the label `app`.
fn spec(name: &str, edit: impl FnOnce(&mut PodSpec)) -> Arc<PodSpec> {
    let requests = Resources {
        cpu: 1000,
        pods: 1,
        ..Resources::default()
    };
    let mut spec = PodSpec {
        labels: [("app".into(), name.into())].into(),
        requests,
        ..PodSpec::default()
    };
    edit(&mut spec);
    Arc::new(spec)
}

fn plain(name: &str) -> Arc<PodSpec> {
    spec(name, |_| {})
}

/// A snapshot with the pool `p`, which offers the types `small` (2 cores) and `large` (8 cores),
/// and a plan for it.
struct Case {
    snapshot: Snapshot,
    plan: Plan,
    pods: usize,
}

impl Case {
    fn new() -> Self {
        let pool = Arc::new(NodePool {
            name: "p".into(),
            ..NodePool::default()
        });
        let pools = vec![PoolSupply {
            pool,
            types: Arc::new(vec![instance_type("small", 2), instance_type("large", 8)]),
            blocked: None,
        }];
        Self {
            snapshot: Snapshot {
                pools,
                ..Snapshot::default()
            },
            plan: Plan::default(),
            pods: 0,
        }
    }

    fn pool(&mut self) -> &mut NodePool {
        Arc::make_mut(&mut self.snapshot.pools[0].pool)
    }

    fn pods(&mut self, specs: &[&Arc<PodSpec>], node_name: Option<&str>) -> Vec<Arc<Pod>> {
        let pod = |spec: &&Arc<PodSpec>| {
            self.pods += 1;
            let name = format!("pod-{}", self.pods);
            let node_name = node_name.map(Into::into);
            Arc::new(Pod {
                namespace: "default".into(),
                name,
                spec: Arc::clone(spec),
                node_name,
                ..Pod::default()
            })
        };
        specs.iter().map(pod).collect()
    }

    fn pending(&mut self, specs: &[&Arc<PodSpec>]) -> Vec<Arc<Pod>> {
        let pods = self.pods(specs, None);
        self.snapshot.pending.extend(pods.clone());
        pods
    }

    /// Plans a new `large` node.
    fn buy(&mut self, zone: &str, specs: &[&Arc<PodSpec>]) -> &mut PlannedNode {
        let node = PlannedNode {
            name: format!("p-{}", self.plan.nodes.len()),
            pool: "p".into(),
            instance_type: "large".into(),
            offering: Offering {
                zone: zone.into(),
                price: 8.0,
                ..Offering::default()
            },
            alternatives: vec!["large".into()],
            pods: self.pending(specs),
            ..PlannedNode::default()
        };
        self.plan.nodes.push_mut(node)
    }

    /// Adds an existing `large` node.
    fn state_node(&mut self, name: &str, zone: &str, specs: &[&Arc<PodSpec>]) -> &mut StateNode {
        let InstanceType {
            capacity,
            allocatable,
            volume_limits,
            ..
        } = instance_type("large", 8);
        let labels = [(keys::ZONE.into(), zone.into())].into();
        let pods = self.pods(specs, Some(name));
        let state_node = StateNode {
            name: name.into(),
            pool: Some("p".into()),
            labels,
            capacity,
            allocatable,
            volume_limits,
            pods,
            ..StateNode::default()
        };
        Arc::make_mut(self.snapshot.state_nodes.push_mut(Arc::new(state_node)))
    }

    fn put(&mut self, state_node: &str, specs: &[&Arc<PodSpec>]) {
        let pods = self.pending(specs);
        self.plan.placements.push(Placement {
            state_node: state_node.into(),
            pods,
        });
    }

    fn daemon(&mut self, spec: Arc<PodSpec>) {
        self.snapshot.daemon_sets.push(DaemonSet {
            namespace: "default".into(),
            name: "daemon".into(),
            spec,
        });
    }
}

/// Returns the distinct kinds of rule that a case breaks, such as `Spread`, or `""` for none.
fn broken(build: impl FnOnce(&mut Case)) -> String {
    let mut case = Case::new();
    build(&mut case);
    let mut kinds: Vec<_> = check(&case.snapshot, &case.plan)
        .iter()
        .map(|violation| kind(&violation.rule))
        .collect();
    kinds.dedup();
    kinds.join(" ")
}

fn kind(rule: &Rule) -> String {
    format!("{rule:?}")
        .chars()
        .take_while(char::is_ascii_alphabetic)
        .collect()
}
