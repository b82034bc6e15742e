//! The faults of the fault run, and how each is injected.

use std::sync::atomic::Ordering;
use std::time::Duration;

use joiner_model::Timestamp;
use joiner_model::interruption::{Notice, NoticeKind};
use joiner_testbed::objects::name;
use joiner_testbed::{eventually, is_ready, until};
use nix::sys::signal::Signal;
use serde_json::{Value, json};

use super::replicas::{ControllerReplicas, LEASE_LOST};
use super::{RunningCluster, audit, workload};

/// An outage lasts up to twice the time after which a leader gives up its Lease.
const LONGEST_OUTAGE_SECONDS: u64 = 20;

/// A fault. Those of one round begin in this order, so the ones that last until the round's end
/// come first.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Fault {
    ThrottleAws,
    CutOffAws,
    FillQueue,
    ApplyAbsurdObjects,
    ExpireWatches,
    KillLeader,
    FreezeLeader,
    RestartEtcd,
    RestartApiServer,
}

impl RunningCluster {
    pub(super) fn inject(&mut self, fault: Fault) {
        let outage = Duration::from_secs(self.random.u64(..=LONGEST_OUTAGE_SECONDS));
        match fault {
            Fault::ThrottleAws => self.throttled.store(true, Ordering::Relaxed),
            Fault::CutOffAws => self.link.set_cut(true),
            Fault::FillQueue => self.fill_queue(),
            Fault::ApplyAbsurdObjects => self.cluster.apply(&workload::absurd_objects()),
            Fault::ExpireWatches => self.expire_watches(),
            Fault::KillLeader => {
                let leader = self.busy_leader();
                self.replicas.kill(leader);
            }
            Fault::FreezeLeader => self.freeze_leader(),
            Fault::RestartEtcd => {
                self.busy_leader();
                self.cluster.restart_etcd(outage);
            }
            Fault::RestartApiServer => {
                self.busy_leader();
                self.cluster.restart_api_server(outage);
            }
        }
    }

    pub(super) fn heal(&self) {
        self.throttled.store(false, Ordering::Relaxed);
        self.link.set_cut(false);
    }

    /// Creates new pods, and returns the leader's slot at a random moment while it is still getting
    /// nodes for them.
    fn busy_leader(&mut self) -> usize {
        let leader = self.replicas.leader(&self.cluster);
        self.workload.change(&self.cluster);
        std::thread::sleep(Duration::from_millis(self.random.u64(800..3000)));
        leader
    }

    fn freeze_leader(&mut self) {
        let frozen = self.busy_leader();
        let signal = |replicas: &ControllerReplicas, signal| {
            replicas.slots[frozen]
                .iter()
                .for_each(|replica| replica.signal(signal))
        };
        signal(&self.replicas, Signal::SIGSTOP);
        // The frozen leader will find these pods Pending when it wakes, and must not act on them.
        self.workload.change(&self.cluster);
        until("the other replica to lead", || {
            self.replicas.has_led(1 - frozen)
        });
        let before = ControllerReplicas::writes(&self.cluster, frozen);
        signal(&self.replicas, Signal::SIGCONT);
        let status = eventually("the old leader to end", || {
            self.replicas.slots[frozen].as_mut()?.exit_status()
        });
        let late = ControllerReplicas::writes(&self.cluster, frozen) - before;
        self.audit
            .require(status.code() == Some(LEASE_LOST) && late == 0.0, || {
                format!("a leader without its Lease made {late} writes and ended with {status}")
            });
    }

    /// Makes the leader's watches expire. A changed CRD gets a new watch cache, which cannot serve
    /// the resource versions that its old watches had reached.
    fn expire_watches(&mut self) {
        let lists = |run: &Self, leader: usize| {
            let lines = run.replicas.slots[leader]
                .iter()
                .flat_map(|replica| replica.log_lines());
            lines.filter(|line| line["message"] == "listing").count()
        };
        until("a watch to expire", || {
            // On a busy machine, the leader may lose its Lease meanwhile.
            let leader = self.replicas.leader(&self.cluster);
            let before = lists(self, leader);
            let patch = json!({
                "spec": {
                    "names": {"categories": ["karpenter", format!("c{}", self.random.u32(..))]},
                },
            });
            let crds = [
                "nodeclaims.karpenter.sh",
                "nodepools.karpenter.sh",
                "ec2nodeclasses.karpenter.k8s.aws",
            ];
            self.cluster.kubectl(
                &[
                    &["patch", "crd", "--type=merge", "-p", &patch.to_string()],
                    &crds[..],
                ]
                .concat(),
            );
            std::thread::sleep(Duration::from_secs(8));
            lists(self, leader) > before
        });
    }

    /// Fills the interruption queue with garbage, followed by a real warning that must still be
    /// acted on.
    fn fill_queue(&mut self) {
        for _ in 0..5 {
            let bodies = workload::garbage(&mut self.random);
            self.send(bodies);
        }
        let is_plain = |node: &Value| {
            is_ready(node)
                && !audit::is_disrupted(node)
                && node["metadata"]["labels"]["karpenter.sh/nodepool"] == "default"
        };
        let node = eventually("a node to interrupt", || {
            self.cluster.nodes().into_iter().find(is_plain)
        });
        let instance_id = name(&node).to_owned();
        self.audit.lock().interrupted.insert(instance_id.clone());
        let notice = Notice {
            instance_id,
            time: Timestamp::now(),
            kind: NoticeKind::Spot { hibernate: false },
        };
        self.send(vec![
            notice
                .to_event()
                .expect("a warning has an event")
                .to_string(),
        ]);
    }

    fn send(&self, bodies: Vec<String>) {
        let entry =
            |(id, body): (usize, String)| json!({"Id": format!("m{id}"), "MessageBody": body});
        let entries: Value = bodies.into_iter().enumerate().map(entry).collect();
        self.aws.ask_json(
            "sqs",
            "SendMessageBatch",
            &json!({"QueueUrl": self.queue, "Entries": entries}),
        );
    }
}
