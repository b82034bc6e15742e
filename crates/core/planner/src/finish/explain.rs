//! Explains why a pod is unschedulable, for its `FailedScheduling` event and for `joiner explain`.
//!
//! Each NodePool's offers are filtered by one rule after another. The reason names the pool that
//! passes the most rules, and the rule that fails there.

use std::cmp::Reverse;

use itertools::Itertools;
use joiner_model::{Effect, NodePool, PodSpec, Preemptors, Requirement, Selector, Taint, keys};

use crate::place::{AffordableRoom, InstanceTypeOptions, PlacementResult};
use crate::problem::{
    ReplicaGroup, RuleKind, SchedulingClass, SchedulingProblem, TargetSet, TopologyGroup,
    TopologyRule, daemon_hostname_counts, is_below_cutoff, takes_new_pods, why_empty,
};
use crate::resources::{self, NodeLoad};

/// Filters the offers of one pool for one class of pods.
struct OfferFilter<'f, 'p, 'a> {
    placed: &'f PlacementResult<'p, 'a>,
    problem: &'p SchedulingProblem<'a>,
    class: &'p SchedulingClass,
    replica_group: &'p ReplicaGroup<'a>,
    /// The offers that have passed every rule so far.
    left: TargetSet,
    /// The pool has passed this many rules. The one that passes most is reported as the nearest.
    passed: usize,
    /// The pool has passed every rule but those on limits and `minValues`.
    reached_limits: bool,
}

/// Returns the reason why the pods of a class got no node.
pub fn reason(
    placed: &PlacementResult,
    affordable_room: &mut AffordableRoom,
    class: &SchedulingClass,
) -> String {
    let problem = placed.draft.problem;
    let snapshot = problem.snapshot;
    let replica_group = &problem.replica_groups[class.replica_group];
    if let Some(cutoff) = snapshot.settings.priority_cutoff
        && is_below_cutoff(snapshot, replica_group)
    {
        return format!(
            "no node has room, and its priority {} is below {cutoff}, the least that gets a new \
             one",
            replica_group.spec.priority
        );
    }
    let feasible = problem.pools_of(class.mask);
    let affordable = affordable_room.pools(&placed.draft, class.mask, problem.request(class), None);
    let likeliest_first = (snapshot.pools.iter().enumerate()).sorted_by_key(|(index, supply)| {
        Reverse((
            feasible.contains(*index),
            supply.pool.weight,
            &supply.pool.name,
        ))
    });
    let mut reached_limits = false;
    let failures = likeliest_first.filter_map(|(index, supply)| {
        // From then on, only a pool with room under its limits could be nearer.
        if reached_limits && affordable.binary_search(&index).is_err() {
            return None;
        }
        let mut left = problem.targets.none();
        left.extend(problem.targets.offers_of_pool[index].iter().copied());
        let mut filter = OfferFilter {
            placed,
            problem,
            class,
            replica_group,
            left,
            passed: 0,
            reached_limits: false,
        };
        let failure = if supply.pool.replicas.is_some() {
            untolerated(&supply.pool, replica_group.spec).unwrap_or_else(|| {
                "it is static: spec.replicas sets its size, and its nodes have no place for the pod"
                    .to_owned()
            })
        } else if !takes_new_pods(supply) {
            "it is being deleted".to_owned()
        } else if filter.left.is_clear() {
            format!("it can launch nothing: {}", why_empty(supply))
        } else {
            filter
                .run(index)
                .err()
                .unwrap_or_else(|| "no node could be made for it beside the other pods".to_owned())
        };
        reached_limits |= filter.reached_limits;
        Some((
            filter.passed,
            supply.pool.weight,
            &supply.pool.name,
            failure,
        ))
    });
    match failures.max() {
        Some((.., pool, failure)) => {
            format!(
                "{} {pool}: {failure}",
                if snapshot.pools.len() > 1 {
                    "nearest NodePool"
                } else {
                    "NodePool"
                }
            )
        }
        None => "no node has room, and there is no NodePool".to_owned(),
    }
}

fn untolerated(pool: &NodePool, spec: &PodSpec) -> Option<String> {
    let repels =
        |taint: &&Taint| taint.effect != Effect::PreferNoSchedule && !spec.tolerates(taint);
    let taints = pool.template.taints.iter().filter(repels).join(", ");
    (!taints.is_empty()).then(|| format!("the pod does not tolerate its taint {taints}"))
}

impl OfferFilter<'_, '_, '_> {
    /// Keeps the offers in `allowed`. If that would leave none, it fails with the message of `why`,
    /// which still sees the offers from before.
    fn pass(
        &mut self,
        allowed: &TargetSet,
        why: impl FnOnce(&Self) -> String,
    ) -> Result<(), String> {
        if self.left.is_disjoint(allowed) {
            return Err(why(self));
        }
        self.left.intersect_with(allowed);
        self.passed += 1;
        Ok(())
    }

    fn pass_if(
        &mut self,
        keep: impl Fn(usize) -> bool,
        why: impl FnOnce(&Self) -> String,
    ) -> Result<(), String> {
        let mut allowed = self.problem.targets.none();
        allowed.extend(self.left.ones().filter(|target| keep(*target)));
        self.pass(&allowed, why)
    }

    fn first(&self) -> usize {
        self.left.minimum().unwrap_or(0)
    }

    fn run(&mut self, pool: usize) -> Result<(), String> {
        let problem = self.problem;
        let spec = self.replica_group.spec;
        let targets = &problem.targets;
        let supply = &problem.snapshot.pools[pool];
        self.pass(&targets.selected_by(&spec.node_selector), |filter| {
            filter.unmet(
                "the pod's node selector",
                std::slice::from_ref(&spec.node_selector),
            )
        })?;
        self.pass(&targets.selected_by_any(&spec.node_terms), |filter| {
            filter.unmet("the pod's node affinity", &spec.node_terms)
        })?;
        for reach in &self.replica_group.volumes.reaches {
            self.pass(&reach.targets(targets), |_| reach.why().to_owned())?;
        }
        for terms in &self.replica_group.volumes.node_terms {
            self.pass(&targets.selected_by_any(terms), |filter| {
                filter.unmet("the pod's volume", terms)
            })?;
        }
        let preempts = Preemptors::of(problem.snapshot).includes(self.replica_group.sample);
        self.pass_if(
            |offer| preempts || !targets.offers[offer].preempts,
            |_| "the pod cannot preempt, and placeholder DaemonSets hold the room".to_owned(),
        )?;
        self.daemons()?;
        self.size()?;
        self.pass(&targets.tolerated_by(spec, false), |_| {
            untolerated(&supply.pool, spec).unwrap_or_default()
        })?;
        self.pass_if(
            |offer| targets.offers[offer].available,
            |_| {
                supply.blocked.clone().unwrap_or_else(|| {
                    "EC2 has no capacity just now for any type that fits".to_owned()
                })
            },
        )?;
        self.topology()?;
        self.reached_limits = true;
        self.limits()
    }

    /// Describes the first requirement of the first term that the offers cannot meet.
    fn unmet(&self, owner: &str, terms: &[Selector]) -> String {
        let targets = &self.problem.targets;
        let mut left = self.left.clone();
        let fails = |requirement: &&Requirement| {
            let narrowed = &left & &targets.meeting(requirement);
            if narrowed.is_clear() {
                return true;
            }
            left = narrowed;
            false
        };
        let Some(requirement) = terms
            .iter()
            .take(1)
            .flat_map(|term| &term.0)
            .find(fails)
            .filter(|rule| !rule.key.is_empty())
        else {
            return format!("{owner} has an empty term, which matches no node");
        };
        let values = left
            .ones()
            .filter_map(|offer| targets.offers[offer].label(&requirement.key))
            .unique()
            .flat_map(|value| targets.folded.values_of(&requirement.key, value))
            .unique()
            .sorted()
            .collect_vec();
        let has = match values.len() {
            _ if keys::names_node(&requirement.key) => "no such node has room".to_owned(),
            0 => "its nodes lack that label".to_owned(),
            1..=6 => format!("it offers {}", values.join(", ")),
            count => format!("none of the {count} values that it offers fits"),
        };
        let what = if requirement.key == keys::OS {
            "the operating system "
        } else {
            ""
        };
        let others = if terms.len() > 1 {
            "; the other terms fail too"
        } else {
            ""
        };
        format!("{owner} needs {what}{requirement}, and {has}{others}")
    }

    fn daemons(&mut self) -> Result<(), String> {
        let problem = self.problem;
        let spec = self.replica_group.spec;
        let hostname_rules = &problem.hostname_rules[self.class.hostname_rules];
        let passed = self.passed;
        for daemon in &problem.daemons {
            let clashes =
                daemon_hostname_counts(&problem.topology, daemon).allows(hostname_rules) == 0;
            let keys = daemon.keys_parting_from(&problem.topology, self.class.topology_pod());
            if !clashes && keys.is_empty() {
                continue;
            }
            let is_parted = |offer| {
                keys.iter()
                    .any(|key| problem.topology.topology_keys[*key].domain(offer).is_some())
            };
            self.pass_if(
                |offer| !(daemon.targets.contains(offer) && (clashes || is_parted(offer))),
                |_| {
                    let name = format!("DaemonSet {}/{}", daemon.set.namespace, daemon.set.name);
                    match spec.host_ports.iter().find(|port| {
                        daemon
                            .set
                            .spec
                            .host_ports
                            .iter()
                            .any(|other| port.clashes_with(other))
                    }) {
                        Some(port) => {
                            format!(
                                "{name} takes host port {}/{} on each of its nodes",
                                port.port, port.protocol
                            )
                        }
                        None => format!(
                            "{name} runs on each of its nodes, and anti-affinity keeps the two \
                             apart"
                        ),
                    }
                },
            )?;
            // The number of clashing DaemonSets must not make a pool seem nearer.
            self.passed = passed;
        }
        self.pass(&problem.node_shapes.viable, |filter| {
            format!(
                "no type has room for the DaemonSets, which need {}",
                problem.node_shapes.overhead(filter.first())
            )
        })
    }

    fn size(&mut self) -> Result<(), String> {
        let problem = self.problem;
        let all = self.left.clone();
        let request = problem.request(self.class);
        let most = |offers: &TargetSet, at: usize| {
            offers
                .ones()
                .map(|offer| problem.node_shapes.space(offer).room[at])
                .max()
                .unwrap_or(0)
        };
        self.pass_if(
            |offer| resources::fits(request, &problem.node_shapes.space(offer).room),
            |_| {
                let describe = |at, amount| problem.dimensions.describe(at, amount);
                let only_headroom = all
                    .ones()
                    .any(|offer| resources::fits(request, &problem.node_shapes.legal(offer).room));
                let after = if only_headroom {
                    "DaemonSets and the pool's headroom"
                } else {
                    "reservations and DaemonSets"
                };
                match (0..request.len()).find(|at| request[*at] > most(&all, *at)) {
                    Some(at) if most(&all, at) == 0 => {
                        format!(
                            "the pod needs {}; no type has any",
                            describe(at, request[at])
                        )
                    }
                    Some(at) => {
                        format!(
                            "the pod needs {}; the largest type has {} after {after}",
                            describe(at, request[at]),
                            describe(at, most(&all, at))
                        )
                    }
                    None => format!(
                        "the pod needs {}; no one type has all of that after {after}",
                        self.replica_group.spec.requests
                    ),
                }
            },
        )
    }

    /// Applies the rules over zones and other wide domains, then pod affinity on the hostname.
    fn topology(&mut self) -> Result<(), String> {
        let problem = self.problem;
        let class = self.class;
        let domain_counts = &self.placed.domain_counts;
        let violated_rule = |offer| {
            domain_counts.violated_rule(
                &problem.topology,
                class.topology_pod(),
                offer,
                class.last_resort,
            )
        };
        // A rule may leave only a zone in which a limit is the real obstacle. That case passes
        // here, and `limits` reports it.
        self.pass_if(
            |offer| violated_rule(offer).is_none(),
            |filter| {
                violated_rule(filter.first())
                    .map(|rule| filter.broken(rule))
                    .unwrap_or_default()
            },
        )?;
        let unmet_affinity = class.hostname_affinity.iter().find(|(rule, by_daemon)| {
            !by_daemon && !domain_counts.may_be_first(class.topology_pod(), rule)
        });
        self.pass_if(
            |_| unmet_affinity.is_none(),
            |_| {
                unmet_affinity
                    .map(|(rule, _)| {
                        let group = &problem.topology.groups[rule.group];
                        format!(
                            "the pod must share a node with pods {} {}, and no node that has one \
                             has room",
                            if group.is_for_claim() {
                                "that use its"
                            } else {
                                "matching"
                            },
                            group.selector()
                        )
                    })
                    .unwrap_or_default()
            },
        )
    }

    fn broken(&self, rule: TopologyRule) -> String {
        let topology = &self.problem.topology;
        let group: &TopologyGroup = &topology.groups[rule.group];
        let Some(topology_key) = group
            .topology_key()
            .map(|topology_key| &topology.topology_keys[topology_key])
        else {
            return String::new();
        };
        let key = topology_key.key;
        let pods = group.selector();
        if group.is_for_claim() {
            return if rule.kind == RuleKind::Affinity {
                format!(
                    "the volume of its {pods} will be made in a zone where it can launch nothing for the pod"
                )
            } else {
                format!("its {pods} is ReadWriteOncePod, and another pending pod gets it")
            };
        }
        if group.is_for_daemon() {
            return if self.class.rules.contains(&rule) {
                format!(
                    "anti-affinity with {pods} of other new nodes rules out each {key} where it \
                     can launch"
                )
            } else {
                format!(
                    "its nodes run {pods} that anti-affinity with another pending pod keeps out \
                     of each {key} where it can launch"
                )
            };
        }
        if topology_key.domain(self.first()).is_none() {
            return format!(
                "its nodes lack the label {key}, which the pod's spread or affinity needs"
            );
        }
        match rule.kind {
            RuleKind::Spread {
                max_skew,
                min_domains,
            } if topology_key.domains.len() < min_domains as usize => {
                format!(
                    "the pod's spread over {key} wants {min_domains} domains; with {} each may \
                     hold only {max_skew}",
                    topology_key.domains.len()
                )
            }
            RuleKind::Spread { max_skew, .. } => {
                format!(
                    "the pod's spread over {key} (maxSkew {max_skew}) leaves only domains where \
                     it can launch nothing for the pod"
                )
            }
            RuleKind::Affinity => {
                format!(
                    "the pod must share its {key} with pods matching {pods}, and none runs where \
                     it can launch"
                )
            }
            RuleKind::AntiAffinity => {
                format!(
                    "anti-affinity with pods matching {pods} rules out each {key} where it can \
                     launch"
                )
            }
        }
    }

    fn limits(&mut self) -> Result<(), String> {
        let problem = self.problem;
        let remaining_limits = &self.placed.draft.remaining_limits;
        let shortfall =
            |options: InstanceTypeOptions| remaining_limits.shortfall(&options.limit_usage);
        let alone = |offer| shortfall(InstanceTypeOptions::single(problem, offer));
        let Some(cheapest) = self.left.ones().find(|offer| alone(*offer).is_none()) else {
            return Err(alone(self.first())
                .map(|limit| problem.limits.describe(limit))
                .unwrap_or_default());
        };
        self.passed += 1;
        let load = NodeLoad::of(problem.dimensions.len(), [(problem.request(self.class), 1)]);
        let listed = |offer| match InstanceTypeOptions::meeting_min_values(
            problem,
            offer,
            &load,
            &problem.masks[self.class.mask],
        ) {
            Ok(options) => shortfall(options).map(|limit| {
                format!(
                    "with the types that minValues calls for, {}",
                    problem.limits.describe(limit)
                )
            }),
            Err(rule) => Some(format!(
                "the types that fit the pod have fewer than {} values of {} (minValues)",
                rule.min_values.unwrap_or(0),
                rule.key
            )),
        };
        listed(cheapest).map_or(Ok(()), Err)
    }
}
