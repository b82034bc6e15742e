//! Times the engine's loop on a cluster of 5,000 nodes and 150,000 pods.

use std::sync::Arc;
use std::time::{Duration, Instant};

use joiner_engine::{Action, Config, Engine, Event};
use joiner_model::cloud::{CloudCall, CloudReply};
use joiner_model::*;

const PODS_ON_A_NODE: usize = 30;
const WORKLOADS: usize = 1000;
const EVENTS: usize = 20_000;

struct TimedEngine {
    engine: Engine,
    now: Timestamp,
    specs: Vec<Arc<PodSpec>>,
}

fn conditions(kinds: &[ConditionType]) -> Conditions {
    let holds = |kind: &ConditionType| Condition {
        kind: kind.to_string(),
        status: Some(true),
        ..Condition::default()
    };
    Conditions(kinds.iter().map(holds).collect())
}

fn node_and_claim(number: usize, kind: &InstanceType) -> [Object; 2] {
    let name = format!("node-{number}");
    let zone = ["us-east-1a", "us-east-1b", "us-east-1c"][number % 3];
    let provider_id = Some(format!("aws:///{zone}/i-{number:017x}"));
    let own = [
        (keys::HOSTNAME, name.as_str()),
        (keys::ZONE, zone),
        (keys::NODE_POOL, "default"),
        (keys::CAPACITY_TYPE, "on-demand"),
        (keys::REGISTERED, "true"),
        (keys::INITIALIZED, "true"),
    ];
    let mut labels = kind.labels.clone();
    labels.extend(own.map(|(key, value)| (key.to_owned(), value.to_owned())));
    let claim = NodeClaim {
        name: format!("default-{number}"),
        uid: format!("claim-{number}"),
        labels: labels.clone(),
        annotations: [(keys::TAGGED.to_owned(), "true".to_owned())].into(),
        finalizer: true,
        template: NodeTemplate {
            node_class: "default".to_owned(),
            ..NodeTemplate::default()
        },
        status: ClaimStatus {
            provider_id: provider_id.clone(),
            conditions: conditions(&[
                ConditionType::Launched,
                ConditionType::Registered,
                ConditionType::Initialized,
                ConditionType::Ready,
            ]),
            ..ClaimStatus::default()
        },
        ..NodeClaim::default()
    };
    let capacity = kind.capacity.clone();
    let allocatable = kind.allocatable.clone();
    let conditions = conditions(&[ConditionType::Ready]);
    let node = Node {
        name,
        labels,
        provider_id,
        capacity,
        allocatable,
        conditions,
        ..Node::default()
    };
    [Object::NodeClaim(claim.into()), Object::Node(node.into())]
}

impl TimedEngine {
    fn pod(&self, number: usize, node: Option<usize>, ready: bool) -> Event {
        let pod = Pod {
            namespace: "default".to_owned(),
            name: format!("app-{}-{number:08x}", number % WORKLOADS),
            uid: format!("{number:036}"),
            spec: self.specs[number % WORKLOADS].clone(),
            node_name: node.map(|node| format!("node-{node}")),
            phase: if node.is_some() {
                Phase::Running
            } else {
                Phase::Pending
            },
            unschedulable: node.is_none(),
            ready,
            ..Pod::default()
        };
        Event::Applied(Object::Pod(pod.into()))
    }

    fn timed(&mut self, what: &str, events: Vec<Event>) -> Vec<Action> {
        let count = events.len();
        let mut actions = Vec::new();
        let mut total = Duration::ZERO;
        let mut longest = Duration::ZERO;
        for event in events {
            let start = Instant::now();
            actions.extend(self.engine.step(self.now, event));
            total += start.elapsed();
            longest = longest.max(start.elapsed());
        }
        println!("{what:<44} {count:>7} steps {total:>10.1?} in all {longest:>10.1?} at most");
        actions
    }
}

/// The arguments of `joiner-bench scale`.
#[derive(clap::Args)]
pub struct Scale {
    /// The number of nodes. Each has 30 pods
    #[arg(
        default_value_t = 5000,
        value_parser = clap::builder::RangedU64ValueParser::<usize>::new().range(1..)
    )]
    nodes: usize,
}

impl Scale {
    pub fn run(&self) {
        let nodes = self.nodes;
        let catalog =
            Arc::new(joiner_catalog::built_in("us-east-1").expect("the built-in catalogue"));
        let status = NodeClassStatus {
            conditions: conditions(&[ConditionType::Ready]),
            ..NodeClassStatus::default()
        };
        let class = NodeClass {
            name: "default".to_owned(),
            status,
            ..NodeClass::default()
        };
        let template = NodeTemplate {
            node_class: "default".to_owned(),
            ..NodeTemplate::default()
        };
        let pool = NodePool {
            name: "default".to_owned(),
            template,
            ..NodePool::default()
        };
        let types = joiner_catalog::instance_types(
            &catalog,
            &class,
            &joiner_catalog::InstanceTypeInputs::new(&Settings::default()),
        );
        let kind = types
            .iter()
            .find(|kind| kind.name == "m6a.4xlarge")
            .expect("a common type");
        let spec = |number: usize| {
            let requests = Resources {
                cpu: 510,
                memory: 1 << 30,
                pods: 1,
                ..Resources::default()
            };
            Arc::new(PodSpec {
                labels: [("app".to_owned(), number.to_string())].into(),
                requests,
                ..PodSpec::default()
            })
        };
        let engine = Engine::new(Config {
            catalog: catalog.clone(),
            ..Config::default()
        });
        let mut bench = TimedEngine {
            engine,
            now: Timestamp::UNIX_EPOCH,
            specs: (0..WORKLOADS).map(spec).collect(),
        };

        let pods = nodes * PODS_ON_A_NODE;
        let objects = [
            Object::NodeClass(class.into()),
            Object::NodePool(pool.into()),
        ];
        let objects = objects
            .into_iter()
            .chain((0..nodes).flat_map(|number| node_and_claim(number, kind)));
        bench.timed(
            "first list of nodes and claims",
            objects.map(Event::Applied).collect(),
        );
        bench.timed(
            "first list of pods",
            (0..pods)
                .map(|pod| bench.pod(pod, Some(pod % nodes), true))
                .collect(),
        );
        let loads = bench
            .timed("start", vec![Event::Start])
            .into_iter()
            .filter_map(|action| match action {
                Action::Cloud {
                    id,
                    call: CloudCall::LoadCatalog,
                } => Some(Event::Cloud(id, CloudReply::Catalog(catalog.clone()))),
                _ => None,
            });
        bench.timed("catalogue", loads.collect());
        let flaps = (0..EVENTS.min(pods)).map(|pod| bench.pod(pod, Some(pod % nodes), false));
        bench.timed("a pod's status changes", flaps.collect());
        bench.timed(
            "nothing happens",
            (0..EVENTS).map(|_| Event::Tick).collect(),
        );

        for round in 1..=2 {
            let newcomers = (0..1000).map(|pod| bench.pod(pods + round * 1000 + pod, None, false));
            bench.timed("a pod is unschedulable", newcomers.collect());
            bench.now += SignedDuration::from_secs(2);
            let job = bench
                .timed("the batch closes", vec![Event::Tick])
                .into_iter()
                .find_map(|action| match action {
                    Action::Run(job) if job.name() == "provisioning" => Some(job),
                    _ => None,
                });
            let result = job.expect("a planning job").run();
            bench.timed(
                "a pod's status changes",
                vec![bench.pod(round, Some(round % nodes), true)],
            );
            bench.timed(
                "the plan is checked again and carried out",
                vec![Event::JobDone(result)],
            );
        }
        let status = std::fs::read_to_string("/proc/self/status").unwrap_or_default();
        println!(
            "{}",
            status
                .lines()
                .find(|line| line.starts_with("VmHWM"))
                .unwrap_or_default()
        );
    }
}
