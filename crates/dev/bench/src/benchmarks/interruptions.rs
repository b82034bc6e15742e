//! Measures how soon a spot warning leads to a cordon and to a new NodeClaim.
//!
//! The controller runs in this process with its default rate limits, on the real control plane and
//! the simulated cloud. Times run from the moment a message can be received until a watch shows the
//! change, so SQS is not in them.

use std::collections::BTreeMap;
use std::pin::pin;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use futures::StreamExt;
use joiner_controller::{Cloud, Controller};
use joiner_engine::{Config, Job, JobResult};
use joiner_k8s_client::{Access, Change, Client, Collection, Throttle};
use joiner_model::cloud::{CloudCall, CloudReply, instance_id};
use joiner_model::interruption::{BATCH, Call, Message, Notice, NoticeKind, Reply};
use joiner_model::{Settings, Timestamp, keys};
use joiner_sim_live::SimulatedCloud;
use joiner_sim_memory::{SimCloud, Timing};
use joiner_testbed::objects::{deployment, list_of, name, node_class, pool};
use joiner_testbed::{ControlPlane, eventually_within, is_ready, percentile};
use serde_json::{Value, json};
use tokio::net::TcpListener;
use tokio::sync::mpsc;

const LIMIT: Duration = Duration::from_mins(20);
const PAUSE: Duration = Duration::from_millis(500);

/// While this is set, a job that plans for pending pods or consolidates keeps a core busy and does
/// not end.
static STALL: AtomicBool = AtomicBool::new(false);
static STALLED: AtomicUsize = AtomicUsize::new(0);

fn work(job: Job) -> JobResult {
    if job.name() != "replacement" && STALL.load(Ordering::Relaxed) {
        STALLED.fetch_add(1, Ordering::Relaxed);
        while STALL.load(Ordering::Relaxed) {
            std::hint::spin_loop();
        }
    }
    job.run()
}

/// The simulated cloud, with a queue that delivers each message once.
struct WithQueue(
    SimulatedCloud,
    tokio::sync::Mutex<mpsc::UnboundedReceiver<Message>>,
);

#[async_trait::async_trait]
impl Cloud for WithQueue {
    fn name(&self) -> &'static str {
        "simulated"
    }

    async fn call(&self, call: CloudCall) -> CloudReply {
        match call {
            CloudCall::Interruption(Call::Receive { .. }) => {
                let mut messages = Vec::new();
                self.1.lock().await.recv_many(&mut messages, BATCH).await;
                CloudReply::Interruption(Reply::Messages(messages))
            }
            other => self.0.call(other).await,
        }
    }
}

async fn run_controller(
    access: Access,
    state: std::path::PathBuf,
    queue: mpsc::UnboundedReceiver<Message>,
) {
    let mut connection = access.config().await.expect("a kubeconfig");
    connection.default_retry = false;
    let client = Client::try_from(connection).expect("a client");
    let catalog = Arc::new(joiner_catalog::built_in("us-east-1").expect("a built-in region"));
    let mut cloud = SimCloud::new(catalog.clone(), 1);
    cloud.timing = Timing {
        jitter: 0.0,
        ..Timing::default()
    };
    let cloud = SimulatedCloud::open(cloud, state, Some(client.clone())).expect("a state file");
    let mut settings = Settings::default();
    settings.interruption.queue = Some("queue".into());
    let listen = async || TcpListener::bind("127.0.0.1:0").await.expect("a free port");
    let controller = Controller {
        config: Config {
            settings: Arc::new(settings),
            catalog,
            ..Config::default()
        },
        throttle: Throttle::new(
            200.try_into().expect("not zero"),
            300.try_into().expect("not zero"),
        ),
        cloud: Arc::new(WithQueue(cloud, queue.into())),
        client,
        namespace: "default".into(),
        election: None,
        contested_lease: None,
        webhook: None,
        probes: listen().await,
        metrics: listen().await,
        has_pod_series: true,
        work,
    };
    controller
        .run(std::future::pending())
        .await
        .expect("the controller runs");
}

/// The time at which each object, by name, was first seen to match.
#[derive(Clone, Default)]
struct FirstSeen(Arc<Mutex<BTreeMap<String, Instant>>>);

impl FirstSeen {
    async fn watch(self, client: Client, collection: Collection, matches: fn(&Value) -> bool) {
        let mut changes = pin!(joiner_k8s_client::watch(client, collection));
        while let Some(change) = changes.next().await {
            if let Change::Applied(object) = change
                && matches(&object)
            {
                self.0
                    .lock()
                    .expect("no panic")
                    .entry(name(&object).to_owned())
                    .or_insert_with(Instant::now);
            }
        }
    }

    /// Waits for `count` sightings after `start`, and returns the seconds until the last: infinity
    /// if it never comes.
    fn nth_since(&self, start: Instant, count: usize) -> f64 {
        let patience = Duration::from_secs(10 + count as u64 / 4);
        eventually_within(LIMIT, "cordons and claims", || {
            let mut times: Vec<_> = self
                .0
                .lock()
                .expect("no panic")
                .values()
                .copied()
                .filter(|at| *at > start)
                .collect();
            times.sort();
            let last = times.get(count - 1).map(|at| (*at - start).as_secs_f64());
            last.or((start.elapsed() > patience).then_some(f64::INFINITY))
        })
    }
}

/// Builds a NodePool of small spot instances, and a Deployment whose pods each fill one.
fn manifests(pods: usize) -> String {
    let mut pool = pool(2);
    let requirements = pool["spec"]["template"]["spec"]["requirements"]
        .as_array_mut()
        .expect("requirements");
    requirements.retain(|requirement| requirement["key"] != keys::CAPACITY_TYPE);
    requirements.push(json!({"key": keys::CAPACITY_TYPE, "operator": "In", "values": ["spot"]}));
    list_of([
        node_class(),
        pool,
        deployment("web", pods, "1500m", "128Mi"),
    ])
}

struct SpotCluster {
    plane: ControlPlane,
    nodes: usize,
    queue: mpsc::UnboundedSender<Message>,
    cordons: FirstSeen,
    claims: FirstSeen,
}

impl SpotCluster {
    /// Waits until each pod runs on a node of its own and no other node is left, and returns the
    /// nodes.
    fn at_rest(&self) -> Vec<Value> {
        eprintln!("waiting for {} nodes to come to rest", self.nodes);
        eventually_within(LIMIT, "the cluster to come to rest", || {
            std::thread::sleep(Duration::from_secs(5));
            let is_whole =
                |objects: &Vec<Value>| objects.len() == self.nodes && objects.iter().all(is_ready);
            Some(self.plane.list("/api/v1/pods?labelSelector=app%3Dweb")).filter(is_whole)?;
            Some(self.plane.list("/api/v1/nodes")).filter(is_whole)
        })
    }

    /// Sends a spot warning for each node. Returns the seconds until all are cordoned, and until as
    /// many new NodeClaims exist.
    fn warn(&self, nodes: &[Value]) -> [f64; 2] {
        let start = Instant::now();
        for node in nodes {
            let instance_id = node["spec"]["providerID"]
                .as_str()
                .and_then(instance_id)
                .expect("an instance")
                .to_owned();
            let notice = Notice {
                instance_id,
                time: Timestamp::now(),
                kind: NoticeKind::Spot { hibernate: false },
            };
            let body = notice.to_event().expect("an event").to_string();
            self.queue
                .send(Message {
                    body,
                    ..Message::default()
                })
                .expect("the controller runs");
        }
        [&self.cordons, &self.claims].map(|seen| seen.nth_since(start, nodes.len()))
    }

    fn one_by_one(&self, title: &str, nodes: &[Value]) {
        let pause_and_warn = |node| {
            std::thread::sleep(PAUSE);
            self.warn(std::slice::from_ref(node))
        };
        let times: Vec<_> = nodes.iter().map(pause_and_warn).collect();
        for (index, what) in ["cordon", "new NodeClaim"].into_iter().enumerate() {
            let delays: Vec<_> = times.iter().map(|pair| pair[index]).collect();
            let [median, p99, most] = [50, 99, 100].map(|percent| percentile(&delays, percent));
            println!(
                "{} warnings {title}, {what}: median {median:.3} s, p99 {p99:.3} s, most \
                 {most:.3} s",
                nodes.len()
            );
        }
    }
}

/// The arguments of `joiner-cluster interruptions`.
#[derive(clap::Args)]
pub struct Interruptions {
    /// The number of spot nodes
    #[arg(default_value_t = 1000)]
    nodes: usize,
    /// How many nodes get a warning one by one, before all get one at once
    #[arg(default_value_t = 100)]
    single_warnings: usize,
}

impl Interruptions {
    pub fn run(&self) {
        let nodes = self.nodes.max(1);
        let singles = self.single_warnings.clamp(1, nodes);
        let plane = ControlPlane::start();
        plane.install_crds(
            &json!({"apiVersion": "v1", "kind": "List", "items": joiner_k8s_manifests::crds()})
                .to_string(),
        );
        plane.apply(&manifests(nodes));

        let (queue, received) = mpsc::unbounded_channel();
        let access = Access {
            kubeconfig: Some(plane.kubeconfig()),
            context: None,
        };
        let observer = tokio::runtime::Runtime::new().expect("a runtime");
        let client = observer.block_on(access.connect()).expect("a client");
        let state = plane.folder().join("cloud.json");
        std::thread::spawn(|| {
            tokio::runtime::Runtime::new()
                .expect("a runtime")
                .block_on(run_controller(access, state, received))
        });
        let cluster = SpotCluster {
            plane,
            nodes,
            queue,
            cordons: FirstSeen::default(),
            claims: FirstSeen::default(),
        };
        // A new node is cordoned too while its pods are bound, but it has no disruption taint.
        let is_disrupted = |node: &Value| {
            node["spec"]["unschedulable"] == true
                && node["spec"]["taints"].to_string().contains("disrupted")
        };
        observer.spawn(cluster.cordons.clone().watch(
            client.clone(),
            Collection::new("", "v1", "Node", "nodes"),
            is_disrupted,
        ));
        observer.spawn(cluster.claims.clone().watch(
            client,
            Collection::new("karpenter.sh", "v1", "NodeClaim", "nodeclaims"),
            |_| true,
        ));

        cluster.one_by_one("in turn", &cluster.at_rest()[..singles]);

        let fleet = cluster.at_rest();
        STALL.store(true, Ordering::Relaxed);
        cluster
            .plane
            .apply(&deployment("too-large", 1, "64", "128Mi").to_string());
        eventually_within(LIMIT, "a planning job", || {
            (STALLED.load(Ordering::Relaxed) > 0).then_some(())
        });
        cluster.one_by_one("during a planning job", &fleet[..singles]);
        STALL.store(false, Ordering::Relaxed);

        let [cordoned, replaced] = cluster.warn(&cluster.at_rest());
        println!(
            "{nodes} warnings at once: all cordoned after {cordoned:.2} s, the last NodeClaim \
             after {replaced:.2} s"
        );
    }
}
