//! The fault run: two replicas on the real control plane and the strict stand-in for AWS, under a
//! changing workload.

mod audit;
mod inject;
mod link;
mod replicas;
mod workload;

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use fastrand::Rng;
use joiner_model::cloud::{CLAIM_TAG, instance_id};
use joiner_model::keys;
use joiner_testbed::aws::{self, Reply, StrictAws, tags_of};
use joiner_testbed::objects::name;
use joiner_testbed::{Cluster, ControlPlane, PATIENCE, is_ready};
use serde_json::{Value, json};
use tokio::runtime::Runtime;

use audit::Audit;
use inject::Fault::{self, *};
use link::AwsProxy;
use replicas::ControllerReplicas;
use workload::{ChangingWorkload, GROWING};

const QUEUE: &str = "interruptions";
/// Between them, these rounds have every fault.
const FIRST_ROUNDS: [&[Fault]; 3] = [
    &[
        ThrottleAws,
        FillQueue,
        ApplyAbsurdObjects,
        ExpireWatches,
        KillLeader,
    ],
    &[CutOffAws, FreezeLeader],
    &[RestartEtcd, RestartApiServer],
];
/// The faults of a round last at least this long.
const SHORTEST_ROUND: Duration = Duration::from_secs(15);

/// The arguments of `joiner-bench faults`.
#[derive(clap::Args)]
pub struct FaultRun {
    /// The number of rounds. The first three have every fault between them, and each further one
    /// has two or three at random
    #[arg(long, default_value = "20")]
    pub rounds: usize,
    /// The seed of the workload and of the choice of faults
    #[arg(long, default_value = "1")]
    pub seed: u64,
}

/// Everything that is running during a fault run.
struct RunningCluster {
    replicas: ControllerReplicas,
    cluster: Cluster,
    aws: StrictAws,
    link: AwsProxy,
    throttled: Arc<AtomicBool>,
    queue: Value,
    workload: ChangingWorkload,
    audit: Audit,
    random: Rng,
    runtime: Runtime,
}

impl FaultRun {
    pub fn run(&self, plane: ControlPlane, joiner: &Path) {
        let mut run = RunningCluster::new(Cluster::new(plane, joiner), self.seed);
        run.wait_for("the first pods", |run| {
            run.workload.is_running(&run.cluster)
        });
        run.audit.start(
            run.runtime.block_on(run.cluster.client()),
            &run.aws,
            &run.runtime,
        );
        run.prepare_throttling();
        for round in 0..self.rounds {
            let faults = FIRST_ROUNDS
                .get(round)
                .map_or_else(|| pick(&mut run.random), |faults| faults.to_vec());
            println!("round {}: {faults:?}", round + 1);
            println!("  every pod ran again after {:.0?}", run.round(&faults));
        }
        run.finish();
    }
}

fn pick(random: &mut Rng) -> Vec<Fault> {
    let count = random.usize(2..=3);
    let mut faults = random.choose_multiple(FIRST_ROUNDS.concat(), count);
    faults.sort();
    faults
}

impl RunningCluster {
    fn new(cluster: Cluster, seed: u64) -> Self {
        let aws = StrictAws::with_moto(&[]);
        let runtime = crate::kubelets(&cluster);
        let audit = Audit::default();
        aws.create_role("node");
        aws.set_lag(Duration::from_secs(2));
        let link = AwsProxy::to(&aws.endpoint(), &runtime);
        Self {
            replicas: ControllerReplicas::new(&cluster, &link.endpoint, audit.clone()),
            queue: aws.ask_json("sqs", "CreateQueue", &json!({"QueueName": QUEUE}))["QueueUrl"]
                .take(),
            workload: ChangingWorkload::start(&cluster, seed),
            throttled: Arc::default(),
            random: Rng::with_seed(seed),
            cluster,
            aws,
            link,
            audit,
            runtime,
        }
    }

    /// Sets up AWS so that, while `throttled` is set, two requests in five are refused and another
    /// is carried out but loses its answer.
    fn prepare_throttling(&mut self) {
        let throttled = self.throttled.clone();
        let mut random = self.random.fork();
        self.aws.intercept(move |request| match random.u8(..5) {
            _ if !throttled.load(Ordering::Relaxed) => None,
            0 | 1 => Some(aws::Fault::Answer(Reply::throttled(request))),
            2 => Some(aws::Fault::LoseAnswer),
            _ => None,
        });
    }

    /// Plays one round of faults, and returns how long the recovery took.
    fn round(&mut self, faults: &[Fault]) -> Duration {
        let start = Instant::now();
        self.workload.drift(&self.cluster);
        faults.iter().for_each(|fault| self.inject(*fault));
        self.workload.change(&self.cluster);
        std::thread::sleep(SHORTEST_ROUND.saturating_sub(start.elapsed()));
        self.heal();
        let healed = Instant::now();
        self.wait_for("every pod to run", |run| {
            run.workload.is_running(&run.cluster)
        });
        healed.elapsed()
    }

    fn wait_for(&mut self, what: &str, holds: impl Fn(&Self) -> bool) {
        let start = Instant::now();
        loop {
            self.replicas.restart_ended(&self.cluster);
            if holds(self) {
                return;
            }
            if start.elapsed() > PATIENCE {
                let state = self
                    .cluster
                    .kubectl(&["get", "nodeclaims,nodes,pods", "-o", "wide"]);
                panic!(
                    "waited {PATIENCE:?} for {what}:\n{state}\n{:#?}",
                    self.audit.lock()
                );
            }
            std::thread::sleep(Duration::from_secs(1));
        }
    }

    fn finish(mut self) {
        self.wait_for("a termination", |run| {
            run.audit.lock().checked_terminations > 0
        });
        self.workload.stop_disruption(&self.cluster);
        self.wait_for("an empty queue", Self::is_queue_empty);
        self.wait_for(
            "one running instance for each NodeClaim, and no other",
            Self::is_at_rest,
        );
        let instances = self.aws.instances();
        let mut by_claim = BTreeMap::<_, usize>::new();
        // An instance of a shared fleet has no such tag until it registers. The count of the growing
        // pool covers those.
        for claim in instances
            .iter()
            .filter_map(|one| tags_of(one).remove(CLAIM_TAG))
        {
            *by_claim.entry(claim).or_default() += 1;
        }
        by_claim.retain(|_, launches| *launches > 1);
        self.audit.require(by_claim.is_empty(), || {
            format!("launched more than once: {by_claim:?}")
        });
        let pods = self.workload.growing_replicas;
        let nodes = instances
            .iter()
            .filter(|one| tags_of(one)[keys::NODE_POOL] == GROWING)
            .count();
        self.audit.require(pods == nodes, || {
            format!("{nodes} instances were launched for {pods} pods of the growing pool")
        });
        [0, 1].into_iter().for_each(|slot| self.replicas.kill(slot));

        let mut findings = self.audit.lock();
        let most_disrupted = findings.judge_node_budget();
        println!(
            "{} starts of a controller, {} launches, {} terminations checked, at most {} nodes \
             disrupted at once",
            self.replicas.starts,
            instances.len(),
            findings.checked_terminations,
            most_disrupted
        );
        let violations = std::mem::take(&mut findings.violations);
        drop(findings);
        assert!(violations.is_empty(), "{violations:#?}");
        println!(
            "nothing was launched twice, leaked or terminated undrained, and no budget was broken"
        );
    }

    fn is_queue_empty(&self) -> bool {
        let question = json!({"QueueUrl": self.queue, "AttributeNames": ["All"]});
        let counts = self.aws.ask_json("sqs", "GetQueueAttributes", &question)["Attributes"].take();
        counts["ApproximateNumberOfMessages"] == "0"
            && counts["ApproximateNumberOfMessagesNotVisible"] == "0"
    }

    fn is_at_rest(&self) -> bool {
        let claims = self.cluster.claims();
        let instances = self.aws.instances();
        let claimed: BTreeSet<_> = claims
            .iter()
            .map(|claim| instance_id(claim["status"]["providerID"].as_str()?))
            .collect();
        let running = instances
            .iter()
            .filter(|instance| instance["instanceState"]["name"] != "terminated");
        let interrupted = self.audit.lock().interrupted.clone();
        let is_undisturbed =
            |node: &Value| !audit::is_disrupted(node) && !interrupted.contains(name(node));
        claims.iter().all(is_ready)
            && claimed
                == running
                    .map(|instance| instance["instanceId"].as_str())
                    .collect()
            && self.cluster.nodes().iter().all(is_undisturbed)
            && self.workload.is_running(&self.cluster)
    }
}
