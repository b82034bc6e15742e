//! Makes a random case from a seed. Half of the cases turn on one filter plugin, and the others a
//! mix.
//!
//! A seed means something else after any change to the order of random draws, so a regression test
//! is an explicit cluster and never a seed.

mod rules;
mod storage;

use fastrand::Rng;
use joiner_model::{Labels, keys};

use crate::case::{
    Amounts, Case, FOREIGN_DEVICES, NAMESPACES, NVIDIA_DEVICES, Node, Operator, Pod, Pool, RACK,
    Requirement, Taint, Template, Toleration, ZONES,
};
use crate::filters::{Cluster, Plugin, cordon_taint};
use crate::supply::TYPES;

const MAX_PENDING: usize = 8;
const APPS: [&str; 4] = ["a", "b", "c", "d"];
const DAEMON: &str = "agent";
const TEAM: &str = "example.com/team";
const INSTANCE_CPU: &str = "karpenter.k8s.aws/instance-cpu";
const MIB: i64 = 1 << 20;

struct Generator {
    rng: Rng,
    plugins: Vec<Plugin>,
    apps: &'static [&'static str],
    case: Case,
}

impl Case {
    pub fn generate(seed: u64) -> Self {
        let mut rng = Rng::with_seed(seed);
        let plugins = if rng.bool() {
            vec![Plugin::ALL[rng.usize(..Plugin::ALL.len())]]
        } else {
            // The rules between pods have the most ways to go wrong.
            let is_on = |plugin: &Plugin| match plugin {
                Plugin::PodTopologySpread | Plugin::InterPodAffinity => rng.u32(..3) > 0,
                _ => rng.u32(..4) == 0,
            };
            Plugin::ALL.into_iter().filter(is_on).collect()
        };
        let (is_mixed, drains_late) = (plugins.len() > 1, rng.u32(..3) == 0);
        let mut generator = Generator {
            apps: &APPS[..rng.usize(1..=APPS.len())],
            rng,
            plugins,
            case: Case {
                name: format!("s{seed}"),
                is_mixed,
                drains_late,
                ..Case::default()
            },
        };
        generator.fill();
        generator.case
    }
}

fn labels(pairs: &[(&str, &str)]) -> Labels {
    pairs
        .iter()
        .map(|(key, value)| ((*key).to_owned(), (*value).to_owned()))
        .collect()
}

impl Generator {
    fn one_in(&mut self, times: u32) -> bool {
        self.rng.u32(..times) == 0
    }

    fn pick<T: Clone>(&mut self, choices: &[T]) -> T {
        choices[self.rng.usize(..choices.len())].clone()
    }

    /// Picks at least one of the choices.
    fn some<'c>(&mut self, choices: &[&'c str]) -> Vec<&'c str> {
        let sure = self.pick(choices);
        choices
            .iter()
            .copied()
            .filter(|choice| *choice == sure || self.rng.bool())
            .collect()
    }

    /// Makes one item, or now and then two.
    fn few<T>(&mut self, mut make: impl FnMut(&mut Self) -> T) -> Vec<T> {
        (0..1 + usize::from(self.one_in(4)))
            .map(|_| make(self))
            .collect()
    }

    fn maybe<T>(&mut self, one_in: u32, make: impl FnOnce(&mut Self) -> T) -> Option<T> {
        self.one_in(one_in).then(|| make(self))
    }

    /// Decides whether the next object gets something for this plugin to judge.
    fn uses(&mut self, plugin: Plugin) -> bool {
        self.plugins.contains(&plugin) && !self.one_in(3)
    }

    fn name(&self, suffix: &str) -> String {
        format!("{}-{suffix}", self.case.name)
    }

    fn fill(&mut self) {
        for index in 0..self.pick(&[1, 1, 2]) {
            let pool = self.pool(index);
            self.case.pools.push(pool);
        }
        for index in 0..self.pick(&[0, 1, 1, 2, 2, 3]) {
            let node = self.node(index);
            self.case.nodes.push(node);
        }
        if self.one_in(4) {
            let daemon = self.daemon();
            self.case.daemons.push(daemon);
        }
        for app in self.apps {
            self.add_workload(app);
        }
    }

    fn taints(&mut self) -> Vec<Taint> {
        let taint = self.uses(Plugin::TaintToleration).then(|| Taint {
            key: self.pick(&["dedicated", "special"]).to_owned(),
            value: self.pick(&["", "x", "y"]).to_owned(),
            effect: self
                .pick(&["NoSchedule", "NoExecute", "PreferNoSchedule"])
                .to_owned(),
        });
        taint.into_iter().collect()
    }

    fn pool(&mut self, index: usize) -> Pool {
        let capacity_types = self.pick(&[&["on-demand"][..], &["on-demand", "spot"]]);
        let mut requirements = vec![Requirement::new(
            keys::CAPACITY_TYPE,
            Operator::In,
            capacity_types,
        )];
        for (key, values) in [(keys::ZONE, &ZONES[..]), (keys::INSTANCE_TYPE, &TYPES)] {
            requirements.extend(self.maybe(3, |it| {
                Requirement::new(key, Operator::In, &it.some(values))
            }));
        }
        Pool {
            name: self.name(&format!("pool{index}")),
            weight: self.pick(&[1, 1, 10]),
            labels: self
                .maybe(2, |it| labels(&[(TEAM, it.pick(&["red", "blue"]))]))
                .unwrap_or_default(),
            requirements,
            racks: self
                .maybe(2, |_| vec!["1".to_owned(), "2".to_owned()])
                .unwrap_or_default(),
            taints: self.taints(),
            node_limit: self.maybe(10, |it| it.rng.usize(1..4)),
            cpu_limit: self.maybe(10, |it| it.pick(&[2, 4, 6, 8])),
        }
    }

    fn node(&mut self, index: usize) -> Node {
        let name = self.name(&format!("node{index}"));
        let hostname = if self.one_in(5) {
            self.name(&format!("host{index}"))
        } else {
            name.clone()
        };
        let cpus = self.pick(&[2, 4]);
        let mut own = labels(&[
            (keys::HOSTNAME, &hostname),
            (keys::OS, "linux"),
            (keys::ARCH, "amd64"),
        ]);
        // A node that is not in the cloud has none of these.
        if !self.one_in(8) {
            own.extend(labels(&[
                (keys::REGION, "us-east-1"),
                (keys::ZONE, self.pick(&ZONES)),
                (keys::CAPACITY_TYPE, self.pick(&["on-demand", "spot"])),
                (INSTANCE_CPU, &cpus.to_string()),
            ]));
        }
        for (key, values) in [(RACK, ["1", "3"]), (TEAM, ["red", "blue"])] {
            own.extend(self.maybe(2, |it| (key.to_owned(), it.pick(&values).to_owned())));
        }
        if self.one_in(3) {
            let pool = &self.case.pools[0].name;
            own.extend(labels(&[
                (keys::NODE_POOL, pool),
                (keys::REGISTERED, "true"),
                (keys::INITIALIZED, "true"),
            ]));
        }
        let cordoned = self.uses(Plugin::NodeUnschedulable);
        let mut taints = self.taints();
        // The taint follows the cordon a moment later.
        taints.extend((cordoned && self.rng.bool()).then(cordon_taint));
        let leaving = self.one_in(6);
        taints.extend(leaving.then(|| Taint {
            key: keys::DISRUPTED_TAINT.to_owned(),
            ..cordon_taint()
        }));
        let devices = self.uses(Plugin::DynamicResources).then(|| {
            (
                self.pick(&[NVIDIA_DEVICES, FOREIGN_DEVICES]).to_owned(),
                self.rng.usize(1..3),
            )
        });
        let slots = if self.uses(Plugin::NodeResourcesFit) {
            self.pick(&[2, 3, 20])
        } else {
            20
        };
        Node {
            name,
            labels: own,
            taints,
            cordoned,
            leaving,
            is_new: false,
            cpus,
            allocatable: Amounts([cpus * 1000 - 100, cpus * 2048 * MIB, 0, slots]),
            ebs_limit: if self.uses(Plugin::NodeVolumeLimits) {
                self.rng.usize(1..3)
            } else {
                20
            },
            devices: devices.into_iter().collect(),
        }
        .with_zone_aliases()
    }

    fn daemon(&mut self) -> Pod {
        let template = Template {
            namespace: NAMESPACES[0].to_owned(),
            labels: labels(&[("app", DAEMON)]),
            requests: Amounts([self.pick(&[100, 400]), 128 * MIB, 0, 1]),
            priority_class: Some("system-node-critical".to_owned()),
            node_terms: self
                .maybe(2, |it| vec![vec![it.label_requirement()]])
                .unwrap_or_default(),
            tolerations: vec![Toleration::default()],
            ports: self.ports(),
            anti_affinity: self.daemon_anti_affinity(),
            ..Template::default()
        };
        Pod {
            name: self.name(DAEMON),
            template,
            ..Pod::default()
        }
    }

    fn add_workload(&mut self, app: &str) {
        let template = self.template(app);
        let mounts = self.mounts();
        for replica in 0..self.pick(&[1, 1, 2, 2, 3, 4]) {
            if self.case.drained(|_| true).pending().count() == MAX_PENDING {
                break;
            }
            let name = self.name(&format!("{app}{replica}"));
            let claims = mounts.iter().enumerate().map(|(index, mount)| {
                let owner = if mount.is_shared {
                    self.name(app)
                } else {
                    name.clone()
                };
                self.add_claim(format!("{owner}-data{index}"), &template.namespace, mount)
            });
            let claims = claims.collect();
            let mut pod = Pod {
                name,
                claims,
                template: template.clone(),
                ..Pod::default()
            };
            if self.one_in(3) {
                self.start(&mut pod);
            }
            self.case.pods.push(pod);
        }
    }

    /// Makes the pod one that runs already, if a random node can take it.
    fn start(&mut self, pod: &mut Pod) {
        let Some(node) = self.rng.choice(0..self.case.nodes.len()) else {
            return;
        };
        // A node gets its taint for leaving when its pods are there already.
        let mut before = self.case.clone();
        (before.nodes[node].taints).retain(|taint| taint.key != keys::DISRUPTED_TAINT);
        let cluster = Cluster::new(&before);
        // These rules are ignored during execution, so a running pod may break them.
        let may_break = [
            Plugin::NodeUnschedulable,
            Plugin::PodTopologySpread,
            Plugin::InterPodAffinity,
        ];
        if cluster
            .refusals(pod, node)
            .iter()
            .all(|plugin| may_break.contains(plugin))
            && cluster.can_mount(pod, node)
            && self.case.claims_of(pod).all(|claim| claim.volume.is_some())
        {
            pod.node = Some(self.case.nodes[node].name.clone());
            pod.terminating = self.one_in(8);
            if self.one_in(5) {
                pod.template
                    .labels
                    .insert("version".to_owned(), "old".to_owned());
            }
        }
    }
}
