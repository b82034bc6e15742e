//! Plans for seeded random clusters with every kind of rule, each checked by `joiner_verify`.

use std::sync::Arc;

use fastrand::Rng;
use joiner_model::*;

use crate::random_claims::with_claims;
use crate::support::*;

const APPS: [&str; 6] = ["a", "b", "c", "d", "e", "f"];
const TOPOLOGY_KEYS: [&str; 6] = [
    keys::ZONE,
    keys::ZONE,
    keys::HOSTNAME,
    keys::HOSTNAME,
    keys::CAPACITY_TYPE,
    "rack",
];

/// Returns the seeds to run. The variable `PLANNER_SEEDS` sets how many there are.
fn seeds() -> std::ops::Range<u64> {
    0..std::env::var("PLANNER_SEEDS").map_or(250, |count| count.parse().unwrap())
}

/// Generates random pods, pools and clusters.
struct Generator(Rng);

impl Generator {
    fn one_in(&mut self, times: u32) -> bool {
        self.0.u32(..times) == 0
    }

    fn pick<T: Copy>(&mut self, choices: &[T]) -> T {
        choices[self.0.usize(..choices.len())]
    }

    /// Makes a list that is mostly empty, sometimes has one element, and seldom two.
    fn few<T>(&mut self, one_in: u32, mut make: impl FnMut(&mut Self) -> T) -> Vec<T> {
        let count = if self.one_in(one_in) {
            1 + usize::from(self.one_in(4))
        } else {
            0
        };
        (0..count).map(|_| make(self)).collect()
    }

    fn requirement(&mut self) -> Requirement {
        let operator = self.pick(&[Operator::In, Operator::In, Operator::NotIn]);
        match self.0.u32(..6) {
            0 => Requirement::new(keys::ZONE, operator, [self.pick(&ZONES)]),
            1 => Requirement::new(keys::ARCH, operator, ["amd64"]),
            2 => Requirement::new(FAMILY, operator, ["c6a", self.pick(&["m5", "t3a", "g5"])]),
            3 => Requirement::new(keys::CAPACITY_TYPE, operator, ["on-demand"]),
            4 => Requirement::new("rack", operator, ["1", self.pick(&["2", "3"])]),
            _ => Requirement::new(
                "karpenter.k8s.aws/instance-cpu",
                Operator::Lt,
                [self.pick(&["5", "17"])],
            ),
        }
    }

    fn selector(&mut self) -> Selector {
        Selector(vec![self.requirement()])
    }

    fn term(&mut self, own: &str) -> AffinityTerm {
        let other = self.pick(&APPS);
        let mut term = term(self.pick(&TOPOLOGY_KEYS), self.pick(&[own, other]));
        if self.one_in(6) {
            term.selector.0[0].operator = Operator::NotIn;
        }
        term
    }

    fn weighted<T>(&mut self, term: T) -> Weighted<T> {
        Weighted {
            weight: self.0.i32(1..100),
            term,
        }
    }

    fn spread(&mut self, own: &str) -> Spread {
        let AffinityTerm {
            topology_key,
            selector,
            ..
        } = self.term(own);
        Spread {
            topology_key,
            selector,
            max_skew: self.0.u32(1..3),
            min_domains: self.pick(&[1, 1, 1, 4]),
            required: !self.one_in(4),
            honor_node_affinity: !self.one_in(4),
            honor_taints: self.one_in(4),
        }
    }

    fn spec(&mut self, name: &str) -> PodSpec {
        let sized = app(
            name,
            self.pick(&[0, 100, 250, 1000, 3500, 20_000]),
            self.pick(&[0, 128, 1024, 6000, 40_000]),
        );
        PodSpec {
            node_selector: Selector(self.few(4, Self::requirement)),
            node_terms: self.few(5, Self::selector),
            preferred_node_terms: self
                .few(6, Self::selector)
                .into_iter()
                .map(|term| self.weighted(term))
                .collect(),
            tolerations: self.few(2, |_| Toleration::default()),
            spread: self.few(3, |generator| generator.spread(name)),
            affinity: self.few(7, |generator| generator.term(name)),
            anti_affinity: self.few(5, |generator| generator.term(name)),
            preferred_affinity: self
                .few(9, |generator| generator.term(name))
                .into_iter()
                .map(|term| self.weighted(term))
                .collect(),
            preferred_anti_affinity: self
                .few(6, |generator| generator.term(name))
                .into_iter()
                .map(|term| self.weighted(term))
                .collect(),
            host_ports: self
                .few(9, |generator| port(generator.pick(&[80, 443])))
                .into_iter()
                .take(1)
                .collect(),
            priority: self.0.i32(-2..8),
            ..asking(sized, keys::NVIDIA_GPU, i64::from(self.one_in(10)))
        }
    }

    /// Gives a workload a required affinity on the hostname, for itself or for an earlier one.
    fn follower(&mut self, name: &str, spec: PodSpec) -> PodSpec {
        let leaders = &APPS[..APPS.partition_point(|app| *app <= name)];
        PodSpec {
            affinity: vec![term(keys::HOSTNAME, self.pick(leaders))],
            ..spec
        }
    }

    fn pool(&mut self, index: usize) -> PoolSupply {
        let min_values = self.one_in(5).then(|| self.0.u32(2..4));
        let mut requirements = self.few(2, Self::requirement);
        requirements.push(Requirement {
            min_values,
            ..one_of(FAMILY, &["c6a", "c6g", "m5", "t3a", "g5"])
        });
        requirements.extend(self.few(2, |_| one_of("rack", &["1", "2"])));
        let supply = pool(&format!("pool{index}"), requirements);
        let supply = if self.one_in(2) {
            with_spot(supply, 0.4, |instance_type| {
                instance_type.capacity.cpu < 20_000
            })
        } else {
            supply
        };
        edited(supply, |pool| {
            pool.weight = self.pick(&[0, 0, 10]);
            pool.template.taints = self.few(4, |generator| {
                Taint::new(
                    "team",
                    generator.pick(&[Effect::NoSchedule, Effect::PreferNoSchedule]),
                )
            });
            pool.limits = self.few(3, Self::limit).into_iter().collect();
            pool.settings.headroom = self.pick(&[0.0, 0.0, 0.2]);
            pool.settings.max_workload_share = self.one_in(8).then_some(0.5);
            pool.settings.on_demand_floor = self.pick(&[
                OnDemandFloor::Nodes(0),
                OnDemandFloor::Share(0.3),
                OnDemandFloor::Nodes(2),
            ]);
        })
    }

    fn limit(&mut self) -> (String, i64) {
        if self.one_in(2) {
            (keys::NODES.into(), self.0.i64(0..8))
        } else {
            (keys::CPU.into(), self.0.i64(2..120) * 1000)
        }
    }

    fn pods(&mut self, wave: usize) -> Vec<Arc<Pod>> {
        let mut pods = Vec::new();
        let has_followers = self.one_in(3);
        for name in &APPS[..self.0.usize(1..=APPS.len())] {
            let mut spec = self.spec(name);
            if has_followers && self.one_in(2) {
                spec = self.follower(name, spec);
            }
            let mut own = replicas(self.pick(&[1, 2, 3, 7, 20]), spec);
            let never_preempts = self.one_in(4);
            (own.iter_mut()).for_each(|pod| Arc::make_mut(pod).never_preempts = never_preempts);
            pods.extend(own);
        }
        pods.iter_mut()
            .for_each(|pod| Arc::make_mut(pod).name += &format!("-{wave}"));
        pods
    }

    fn cluster(&mut self) -> Snapshot {
        let pools: Vec<_> = (0..self.0.usize(1..4))
            .map(|index| self.pool(index))
            .collect();
        let mut snapshot = with_settings(snapshot(pools, [self.pods(0)]), |settings| {
            settings.min_values_best_effort = self.one_in(3);
            settings.bind_pods = !self.one_in(6);
            settings.cluster_limits = self.few(8, Self::limit).into_iter().collect();
            settings.priority_cutoff = self.one_in(6).then_some(0);
            settings.commitments = self.few(6, |_| Commitment::SavingsPlan {
                family: Some("m5".into()),
                hourly: 0.5,
            });
        });
        let agent = PodSpec {
            node_terms: self.few(2, Self::selector),
            host_ports: self.few(3, |_| port(80)).into_iter().take(1).collect(),
            ..app("agent", 200, 100)
        };
        snapshot.daemon_sets.push(daemon(agent));
        if snapshot.settings.priority_cutoff.is_some() && self.one_in(2) {
            snapshot.daemon_sets.push(daemon(PodSpec {
                priority: -3,
                ..app("placeholder", 1500, 2000)
            }));
        }
        snapshot
            .unavailable_offerings
            .extend(self.few(4, |generator| UnavailableOffering {
                zone: Some(generator.pick(&ZONES).into()),
                ..Default::default()
            }));
        let volume = Volume {
            driver: Some(keys::EBS_DRIVER.into()),
            node_terms: self.few(2, Self::selector),
            ..Volume::default()
        };
        with_volumes(snapshot, self.pick(&[0, 0, 0, 5]), &volume)
    }
}

/// Runs `test` twice for each seed: on an empty cluster, and on that cluster with its plan carried
/// out and other pods pending.
fn for_each_cluster(mut test: impl FnMut(u64, &Snapshot) -> Plan) {
    for seed in seeds() {
        let mut generator = Generator(Rng::with_seed(seed));
        let mut empty = with_claims(seed, generator.cluster());
        // In the pods' own namespace, the agent is matched by their selectors with `NotIn`.
        if seed % 4 == 3 {
            empty.daemon_sets[0].namespace = "default".into();
        }
        let mut running = carried_out(&empty, &test(seed, &empty), NodePhase::Booting);
        for state_node in running.state_nodes.iter_mut().map(Arc::make_mut) {
            state_node.state = generator.pick(&[
                NodePhase::Ready,
                NodePhase::Ready,
                NodePhase::Booting,
                NodePhase::Closed,
                NodePhase::Leaving,
            ]);
            state_node.pods.retain(|_| !generator.one_in(3));
        }
        running.pending = generator.pods(1);
        test(seed, &with_claims(seed, running));
    }
}

#[test]
fn the_packers_plans_are_legal_repeatable_and_above_their_bound() {
    let mut pods = 0;
    let mut unplaced = 0;
    for_each_cluster(|seed, snapshot| {
        let plan = joiner_planner::plan_with_bound(snapshot);
        assert_eq!(joiner_verify::check(snapshot, &plan), [], "seed {seed}");
        assert!(plan.lower_bound <= plan.hourly_cost() + 1e-9, "seed {seed}");
        assert!(
            plan.unplaced
                .iter()
                .all(|unplaced| !unplaced.reason.ends_with(": ")),
            "seed {seed}"
        );
        if seed % 10 == 0 {
            assert!(
                plan == joiner_planner::plan_with_bound(snapshot),
                "seed {seed}"
            );
        }
        pods += snapshot.pending.len();
        unplaced += plan
            .unplaced
            .iter()
            .map(|unplaced| unplaced.pods.len())
            .sum::<usize>();
        plan
    });
    assert!(
        unplaced * 3 < pods * 2,
        "{unplaced} of {pods} pods had no place, so little was tested"
    );
}

#[test]
fn first_fit_plans_are_legal() {
    for_each_cluster(|seed, snapshot| {
        let plan = joiner_planner::plan_pod_by_pod(snapshot);
        assert_eq!(joiner_verify::check(snapshot, &plan), [], "seed {seed}");
        plan
    });
}

#[test]
fn leaving_out_useless_types_changes_no_outcome() {
    let outcome = |plan: &Plan| (plan.unplaced.clone(), (plan.hourly_cost() * 1e6).round());
    for_each_cluster(|seed, snapshot| {
        let plan = joiner_planner::plan(snapshot);
        assert_eq!(joiner_verify::check(snapshot, &plan), [], "seed {seed}");
        assert_eq!(
            outcome(&plan),
            outcome(&joiner_planner::plan_with_bound(snapshot)),
            "seed {seed}"
        );
        plan
    });
}
