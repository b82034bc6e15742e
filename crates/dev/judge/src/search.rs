//! Searches every assignment of a few pods to existing and new nodes, and every order of binding.
//!
//! It knows only `filters` and the pools' limits, and keeps to these policies of Joiner's:
//!
//! - A spread counts the domains in which a pool could launch, and must also hold without the
//!   DaemonSet pods of new nodes.
//! - A cordoned or leaving node gets no pod, and an affinity group stays where it still runs.
//! - No pod goes where its disks could not be attached.

use std::collections::HashSet;

use joiner_model::keys;

use crate::case::{Case, Node, Pod};
use crate::filters::{Cluster, Plugin};

/// The search gives up after it has tried to put a pod on a node this often.
const MAX_STEPS: usize = 2_000_000;

/// New nodes, and the pods in an order in which each can be bound to its node.
pub struct Assignment<'a> {
    pub new_nodes: Vec<Node>,
    pub bindings: Vec<(&'a Pod, String)>,
}

/// The search was too long, so nothing is known.
pub struct GaveUp;

/// Looks for a way to run `pod` and all of `others`.
pub fn find_assignment<'a>(
    case: &'a Case,
    launchable: &[Node],
    pod: &'a Pod,
    others: &[&'a Pod],
) -> Result<Option<Assignment<'a>>, GaveUp> {
    let all = [&[pod], others].concat();
    let kinds = kinds_of_node(case, launchable, &all);
    // The copies of a kind differ in their hostname alone. There is one for each pod.
    let copies: Vec<Vec<Node>> = (0..all.len())
        .map(|copy| {
            kinds
                .iter()
                .map(|kind| renamed(kind, &format!("{}-new-{copy}", case.name)))
                .collect()
        })
        .collect();
    let mut search = Search {
        cluster: Cluster {
            launchable: &kinds,
            ..Cluster::new(case)
        },
        copies: &copies,
        sharing_helps: sharing_helps(case, &all),
        pods: Vec::new(),
        choices: Vec::new(),
        steps: 0,
    };
    // Taking away pods that no other pod needs never hurts. So if the pod cannot run with a part of
    // the others, it cannot with all, and small parts show that quickly.
    let parts = others.iter().map(|other| vec![pod, *other]);
    for part in [vec![pod]].into_iter().chain(parts) {
        if search.run(with_needed(case, &part, &all))?.is_none() {
            return Ok(None);
        }
    }
    let found = search.run(with_needed(case, &all, &all))?;
    Ok(found.map(|(cluster, order)| Assignment {
        new_nodes: cluster.nodes[case.nodes.len()..]
            .iter()
            .map(|node| (*node).clone())
            .collect(),
        bindings: order
            .into_iter()
            .filter_map(|(placed, node)| {
                Some((
                    *all.iter().find(|pod| pod.name == placed.name)?,
                    cluster.nodes[node].name.clone(),
                ))
            })
            .collect(),
    }))
}

/// Pods with the positions of their nodes.
type Placements<'a> = Vec<(&'a Pod, usize)>;

/// Looks for an order in which every one of these placements passes the filters.
pub fn find_order<'a>(
    cluster: &Cluster<'a>,
    placements: &[(&'a Pod, usize)],
) -> Option<Placements<'a>> {
    let passes = |cluster: &Cluster, pod: &Pod, node| cluster.refusals(pod, node).is_empty();
    order_by(cluster.clone(), placements, &passes, &mut 0)
}

type Test<'t> = &'t dyn Fn(&Cluster, &Pod, usize) -> bool;

fn order_by<'a>(
    mut cluster: Cluster<'a>,
    placements: &[(&'a Pod, usize)],
    passes: Test,
    steps: &mut usize,
) -> Option<Placements<'a>> {
    let before = cluster.pods.len();
    // An entry is the set of placements that are done, as bits, and the next one to try after them.
    let mut stack = vec![(0_u32, 0)];
    let mut seen = HashSet::new();
    while stack.len() <= placements.len() {
        let (done, next) = stack.pop()?;
        cluster.pods.truncate(before + stack.len());
        let Some(&(pod, node)) = placements.get(next) else {
            continue;
        };
        stack.push((done, next + 1));
        let with_next = done | 1 << next;
        if with_next != done && !seen.contains(&with_next) {
            *steps += 1;
            if passes(&cluster, pod, node) {
                seen.insert(with_next);
                cluster.pods.push((pod, node));
                stack.push((with_next, 0));
            }
        }
    }
    Some(cluster.pods.split_off(before))
}

struct Search<'a> {
    cluster: Cluster<'a>,
    copies: &'a [Vec<Node>],
    sharing_helps: bool,
    pods: Vec<&'a Pod>,
    /// For each pod so far, the position of its node, and the kind of that node if the pod opened it.
    choices: Vec<(usize, Option<usize>)>,
    steps: usize,
}

/// The cluster with its new nodes, and the order of binding.
type Outcome<'a> = Result<Option<(Cluster<'a>, Placements<'a>)>, GaveUp>;

impl<'a> Search<'a> {
    fn run(&mut self, pods: Vec<&'a Pod>) -> Outcome<'a> {
        self.pods = pods;
        self.extend()
    }

    fn extend(&mut self) -> Outcome<'a> {
        if self.steps > MAX_STEPS {
            return Err(GaveUp);
        }
        let (placed, waiting) = self.pods.split_at(self.choices.len());
        let next = waiting.first().copied();
        if !placed.iter().any(|pod| {
            waiting
                .iter()
                .any(|other| may_need(self.cluster.case, pod, other))
        }) {
            let found = self.order();
            if found.is_none() || next.is_none() {
                return Ok(found);
            }
        }
        let Some(pod) = next else {
            return Ok(None);
        };
        // Replicas are interchangeable, so they take their nodes in ascending order.
        let previous = self
            .choices
            .len()
            .checked_sub(1)
            .filter(|at| are_alike(self.pods[*at], pod));
        let (first_node, first_kind) = previous.map_or((0, None), |at| self.choices[at]);
        let existing = self.cluster.case.nodes.len();
        let count = self.cluster.nodes.len();
        for node in 0..if self.sharing_helps { count } else { existing } {
            if node >= first_node
                && let Some(found) = self.try_on(pod, node, None)?
            {
                return Ok(Some(found));
            }
        }
        let copies = self.copies;
        for (kind, node) in copies[count - existing]
            .iter()
            .enumerate()
            .skip(first_kind.unwrap_or(0))
        {
            let pods = self.cluster.pods.len();
            self.cluster.add_node(node);
            let is_allowed = self
                .cluster
                .case
                .pool_of(node)
                .is_some_and(|pool| pool.allows(&self.cluster.nodes));
            let found = if is_allowed {
                self.try_on(pod, count, Some(kind))
            } else {
                Ok(None)
            };
            self.cluster.nodes.pop();
            self.cluster.pods.truncate(pods);
            if !matches!(found, Ok(None)) {
                return found;
            }
        }
        Ok(None)
    }

    /// Puts a pod on a node, if the rules allow it for which the order does not matter.
    fn try_on(&mut self, pod: &'a Pod, position: usize, kind: Option<usize>) -> Outcome<'a> {
        self.steps += 1;
        let cluster = &self.cluster;
        let node = cluster.nodes[position];
        let passes = |plugin| match plugin {
            Plugin::NodeUnschedulable => node.takes_pods(),
            Plugin::PodTopologySpread => pod
                .required_spreads()
                .all(|it| node.label(&it.key).is_some()),
            Plugin::InterPodAffinity => {
                pod.required_affinity()
                    .all(|it| node.label(&it.key).is_some())
                    && cluster.meets_anti_affinity(pod, node)
            }
            _ => cluster.passes(plugin, pod, position),
        };
        if !Plugin::ALL.into_iter().all(passes) || !cluster.can_mount(pod, position) {
            return Ok(None);
        }
        self.cluster.pods.push((pod, position));
        self.choices.push((position, kind));
        let found = self.extend();
        self.choices.pop();
        self.cluster.pods.pop();
        found
    }

    fn order(&mut self) -> Option<(Cluster<'a>, Placements<'a>)> {
        let placements: Vec<_> = self
            .pods
            .iter()
            .zip(&self.choices)
            .map(|(pod, (node, _))| (*pod, *node))
            .collect();
        let mut before = self.cluster.clone();
        before
            .pods
            .retain(|(pod, _)| !self.pods.iter().any(|own| std::ptr::eq(*own, *pod)));
        let passes = |cluster: &Cluster, pod: &Pod, node| {
            let meets_planned_spreads = || {
                let planned = Cluster {
                    spares_new_daemons: true,
                    ..cluster.clone()
                };
                planned.passes(Plugin::PodTopologySpread, pod, node)
            };
            [Plugin::PodTopologySpread, Plugin::InterPodAffinity]
                .into_iter()
                .all(|plugin| cluster.passes(plugin, pod, node))
                && cluster.stays_with_group(pod, cluster.nodes[node])
                && (!spreads_daemon(cluster.case, pod) || meets_planned_spreads())
        };
        let order = order_by(before.clone(), &placements, &passes, &mut self.steps)?;
        Some((before, order))
    }
}

/// Returns whether having `other` somewhere can make room for `pod`, if only by the DaemonSets of
/// its node.
fn may_need(case: &Case, pod: &Pod, other: &Pod) -> bool {
    let runs_on_some = |daemon: &&Pod| !daemon.template.node_terms.is_empty();
    pod.follows(other)
        || (pod.required_spreads()).any(|spread| spread.counts(pod, other))
        || (case.daemons.iter().filter(runs_on_some)).any(|daemon| pod.follows(daemon))
}

fn spreads_daemon(case: &Case, pod: &Pod) -> bool {
    (pod.required_spreads()).any(|spread| case.daemons.iter().any(|it| spread.counts(pod, it)))
}

fn are_alike(a: &Pod, b: &Pod) -> bool {
    a.template == b.template && a.claims == b.claims
}

/// Returns these pods, each followed by those of `all` that it may need, directly or not.
fn with_needed<'a>(case: &Case, pods: &[&'a Pod], all: &[&'a Pod]) -> Vec<&'a Pod> {
    let mut found: Vec<&Pod> = Vec::new();
    for pod in pods {
        let mut next = Some(*pod);
        while let Some(pod) = next.filter(|pod| found.iter().all(|it| it.name != pod.name)) {
            found.push(pod);
            next = all.iter().copied().find(|other| {
                found.iter().all(|it| it.name != other.name)
                    && found
                        .iter()
                        .any(|it| may_need(case, it, other) || are_alike(it, other))
            });
        }
    }
    found
}

/// Returns whether two pods on one new node can do what they could not on a node each.
fn sharing_helps(case: &Case, pods: &[&Pod]) -> bool {
    let shares_claim = |pod: &Pod| {
        pod.claims.iter().any(|claim| {
            pods.iter()
                .filter(|other| other.claims.contains(claim))
                .count()
                > 1
        })
    };
    case.pools
        .iter()
        .any(|pool| pool.node_limit.is_some() || pool.cpu_limit.is_some())
        || pods.iter().any(|pod| {
            shares_claim(pod)
                || spreads_daemon(case, pod)
                || pod
                    .required_affinity()
                    .any(|term| term.key == keys::HOSTNAME)
        })
}

/// Leaves out each launchable node that the pods cannot tell from another that is at least as large.
fn kinds_of_node(case: &Case, launchable: &[Node], pods: &[&Pod]) -> Vec<Node> {
    let mut keys = vec![keys::NODE_POOL];
    for pod in case.pods.iter().chain(&case.daemons) {
        keys.extend(pod.required_spreads().map(|spread| spread.key.as_str()));
        keys.extend(
            pod.required_affinity()
                .chain(pod.required_anti_affinity())
                .map(|term| term.key.as_str()),
        );
    }
    if !case.claims.is_empty() {
        keys.push(keys::ZONE);
    }
    let uses_devices = pods.iter().any(|pod| pod.template.devices.is_some());
    let uses_gpus = pods.iter().any(|pod| pod.template.requests.0[2] > 0);
    let describe = |node| {
        let node: &Node = node;
        let domains: Vec<_> = keys.iter().map(|key| node.label(key)).collect();
        let selected: Vec<_> = pods
            .iter()
            .copied()
            .chain(&case.daemons)
            .map(|pod| pod.selects(node))
            .collect();
        let limited = case
            .pool_of(node)
            .and_then(|pool| pool.cpu_limit)
            .map(|_| node.cpus);
        let [cpu, memory, gpus, slots] = node.allocatable.0;
        let gpus = if uses_devices || uses_gpus { gpus } else { 0 };
        (
            (domains, selected, limited),
            [cpu, memory, gpus, slots, node.ebs_limit as i64],
        )
    };
    let mut described: Vec<_> = launchable
        .iter()
        .map(|node| (describe(node), node))
        .collect();
    described.sort_by(|(a, _), (b, _)| b.cmp(a));
    described.dedup_by(|((looks, size), _), ((kept_looks, kept_size), _)| {
        looks == kept_looks && size.iter().zip(kept_size).all(|(own, kept)| *own <= *kept)
    });
    described
        .into_iter()
        .map(|(_, node)| node.clone())
        .collect()
}

fn renamed(node: &Node, name: &str) -> Node {
    let mut node = Node {
        name: name.to_owned(),
        ..node.clone()
    };
    node.labels
        .insert(keys::HOSTNAME.to_owned(), name.to_owned());
    node
}
