//! The result of a simulation, as JSON, text or an HTML report. Programs read the JSON keys, so a
//! key may be added but never renamed or removed.

use std::collections::{BTreeMap, BTreeSet};

use joiner_engine::{Index, VerifiedPlan};
use joiner_model::metrics::{PlansRejected, Series};
use joiner_model::{CapacityType, Resources, Timestamp, keys};
use joiner_sim_memory::{Machine, Sim};
use serde::{Serialize, Serializer};

use crate::input::Input;
use crate::output::{self, table};
use crate::report::{DecisionRow, HistoryPoint, HtmlReport, NodeRow, PendingPods};
use crate::units::{self, count_with_noun, rounded};

const MAX_REASONS_SHOWN: usize = 12;

/// The cost, nodes, decisions and unschedulable pods at the end of a simulation.
#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub struct SimulationResult<'a> {
    region: &'a str,
    seed: u64,
    start: Timestamp,
    seconds: f64,
    initial_hourly_cost: f64,
    hourly_cost: f64,
    total_cost: f64,
    evictions: u64,
    pending_seconds: f64,
    launches: u64,
    nodes: Vec<FinalNode<'a>>,
    unschedulable: Vec<FinalUnschedulablePod>,
    /// These pods have no node at the end, although a plan finds them one.
    still_waiting: Vec<String>,
    /// This many plans failed verification.
    pub rejected_plans: usize,
    decisions: Vec<DecisionEntry<'a>>,
    pub violations: Vec<String>,
    notes: &'a [String],
    warnings: Vec<&'a String>,
    errors: &'a [String],
    #[serde(skip)]
    waiting: Vec<PendingPods>,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct FinalNode<'a> {
    name: &'a str,
    node_pool: Option<&'a str>,
    instance_type: &'a str,
    zone: &'a str,
    capacity_type: CapacityType,
    hourly_cost: f64,
    #[serde(serialize_with = "quantities")]
    allocatable: Resources,
    #[serde(serialize_with = "quantities")]
    requests: Resources,
    pods: Vec<String>,
}

#[derive(Serialize)]
struct FinalUnschedulablePod {
    pod: String,
    reason: String,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct DecisionEntry<'a> {
    seconds: f64,
    reason: &'a str,
    message: &'a str,
    launched: &'a [String],
    removed: &'a [String],
    hourly_cost_change: f64,
}

fn quantities<S: Serializer>(resources: &Resources, serializer: S) -> Result<S::Ok, S::Error> {
    resources.to_quantities().serialize(serializer)
}

impl<'a> SimulationResult<'a> {
    pub fn new(sim: &'a Sim, input: &'a Input, seed: u64, initial_hourly_cost: f64) -> Self {
        let since_start = |time: &Timestamp| time.duration_since(sim.started()).as_secs_f64();
        let decision = |(time, it): &'a (Timestamp, joiner_engine::Decision)| DecisionEntry {
            seconds: since_start(time),
            reason: it.reason.as_str(),
            message: &it.message,
            launched: &it.launched,
            removed: &it.removed,
            hourly_cost_change: rounded(it.cost_change),
        };
        let index = Index::of(
            sim.cloud.catalog.clone(),
            sim.config.settings.clone(),
            sim.cluster().objects().cloned(),
        );
        let last = VerifiedPlan::of(&index.snapshot());
        let rejected = sim.log.counters.get(PlansRejected::DESCRIPTOR.name);
        let rejected_plans =
            rejected.map_or(0, |count| *count as usize) + usize::from(!last.faults.is_empty());
        let unplaced = last.plan.unplaced;
        let excused: BTreeSet<_> = (unplaced.iter().flat_map(|group| &group.pods))
            .map(|pod| pod.id())
            .collect();
        let still_waiting = (sim.waiting_pods().into_iter())
            .filter(|pod| !pod.spec.gated)
            .map(|pod| pod.id())
            .filter(|id| !excused.contains(id));
        let unschedulable = (unplaced.iter()).flat_map(|group| {
            group.pods.iter().map(|pod| FinalUnschedulablePod {
                pod: pod.id(),
                reason: group.reason.clone(),
            })
        });
        let logged: BTreeSet<_> = sim
            .log
            .warnings
            .iter()
            .map(|(_, warning)| warning)
            .collect();
        let violation = |(time, text): &(Timestamp, String)| {
            format!("at {}, {text}", units::clock(since_start(time)))
        };
        Self {
            region: &input.catalog.region,
            seed,
            start: sim.started(),
            seconds: sim.elapsed().as_secs_f64(),
            initial_hourly_cost: rounded(initial_hourly_cost),
            hourly_cost: rounded(sim.hourly_cost()),
            total_cost: rounded(sim.cloud.total_cost(sim.now())),
            evictions: sim.log.evictions,
            pending_seconds: sim.log.pending_seconds(sim.now()).round(),
            launches: sim.cloud.launches(),
            nodes: sim
                .cloud
                .running()
                .map(|machine| FinalNode::new(sim, machine))
                .collect(),
            unschedulable: unschedulable.collect(),
            still_waiting: still_waiting.collect(),
            rejected_plans,
            decisions: sim.log.decisions.iter().map(decision).collect(),
            violations: sim.log.violations.iter().map(violation).collect(),
            notes: &input.notes,
            warnings: input.warnings.iter().chain(logged).collect(),
            errors: &input.errors,
            waiting: unplaced.iter().map(PendingPods::from).collect(),
        }
    }

    pub fn has_findings(&self) -> bool {
        !self.unschedulable.is_empty()
            || !self.still_waiting.is_empty()
            || !self.violations.is_empty()
            || self.rejected_plans > 0
    }

    fn still_waiting_text(&self) -> Option<String> {
        let first = self.still_waiting.first()?;
        Some(format!(
            "Still waiting at the end: {} that could have a node, such as {first}",
            count_with_noun(self.still_waiting.len(), "pod")
        ))
    }

    fn title(&self) -> String {
        format!(
            "Simulation of {} in {}, seed {}",
            units::duration(self.seconds),
            self.region,
            self.seed
        )
    }

    fn figures(&self) -> Vec<(&'static str, String)> {
        vec![
            ("Total cost", units::money(self.total_cost)),
            (
                "An hour, at the start",
                units::price(self.initial_hourly_cost),
            ),
            ("An hour, at the end", units::price(self.hourly_cost)),
            ("Nodes launched", self.launches.to_string()),
            ("Evictions", self.evictions.to_string()),
            (
                "Pods' waiting, in sum",
                units::duration(self.pending_seconds),
            ),
        ]
    }

    pub fn text(&self) -> String {
        let figures = self
            .figures()
            .into_iter()
            .map(|(label, value)| format!("{:<24}{value}", format!("{label}:")));
        let waiting = (self.waiting.iter().take(MAX_REASONS_SHOWN)).map(|it| {
            format!(
                "No node for {}, such as {}: {}",
                count_with_noun(it.count, "pod"),
                it.first_pod,
                it.reason
            )
        });
        let more = self
            .waiting
            .get(MAX_REASONS_SHOWN..)
            .filter(|rest| !rest.is_empty());
        let more = more.map(|rest| format!("and {}", count_with_noun(rest.len(), "more workload")));
        let sections = [
            self.title(),
            figures.collect::<Vec<_>>().join("\n"),
            self.by_reason(),
            self.by_type(),
            output::lines(waiting.chain(more)),
            output::lines(self.still_waiting_text()),
        ];
        sections
            .into_iter()
            .filter(|section| !section.is_empty())
            .collect::<Vec<_>>()
            .join("\n\n")
    }

    fn by_reason(&self) -> String {
        let mut sums: BTreeMap<&str, [usize; 3]> = BTreeMap::new();
        for decision in &self.decisions {
            let [times, launched, removed] = sums.entry(decision.reason).or_default();
            *times += 1;
            *launched += decision.launched.len();
            *removed += decision.removed.len();
        }
        let rows = sums.iter().map(|(reason, sums)| {
            [&[reason.to_string()][..], &sums.map(|sum| sum.to_string())].concat()
        });
        if sums.is_empty() {
            String::new()
        } else {
            table(&["DECISION", "TIMES", "NODES ADDED", "NODES REMOVED"], rows)
        }
    }

    fn by_type(&self) -> String {
        let mut groups: BTreeMap<_, Vec<&FinalNode>> = BTreeMap::new();
        for node in &self.nodes {
            let names = [
                node.node_pool.unwrap_or("<none>"),
                node.instance_type,
                node.capacity_type.as_str(),
            ];
            groups.entry(names).or_default().push(node);
        }
        let row = |(names, nodes): (&[&str; 3], &Vec<&FinalNode>)| {
            let sum =
                |part: &dyn Fn(&FinalNode) -> f64| nodes.iter().map(|node| part(node)).sum::<f64>();
            let used = |name| {
                units::percent(
                    sum(&|it| it.requests.get(name) as f64),
                    sum(&|it| it.allocatable.get(name) as f64),
                )
            };
            let counts = [nodes.len() as f64, sum(&|node| node.pods.len() as f64)]
                .map(|count| count.to_string());
            let shares = [keys::CPU, keys::MEMORY].map(|name| format!("{}%", used(name)));
            [
                &names.map(str::to_owned)[..],
                &counts,
                &shares,
                &[format!("{:.4}", sum(&|node| node.hourly_cost))],
            ]
            .concat()
        };
        if groups.is_empty() {
            return "No node is running at the end.".into();
        }
        table(
            &[
                "POOL", "TYPE", "CAPACITY", "NODES", "PODS", "CPU", "MEMORY", "USD/HOUR",
            ],
            groups.iter().map(row),
        )
    }

    pub fn report(&self, sim: &Sim) -> HtmlReport {
        let last = sim
            .log
            .samples
            .last()
            .map(|last| joiner_sim_memory::ClusterSample {
                time: sim.now(),
                ..*last
            });
        let history = sim
            .log
            .samples
            .iter()
            .chain(&last)
            .map(|sample| HistoryPoint {
                seconds: sample.time.duration_since(self.start).as_secs_f64(),
                hourly_cost: sample.hourly_cost,
                nodes: sample.machines,
                waiting_pods: sample.waiting_pods,
            });
        let decision = |it: &DecisionEntry| DecisionRow {
            seconds: Some(it.seconds),
            reason: it.reason.into(),
            message: it.message.into(),
            cost_change: it.hourly_cost_change,
        };
        let notes = self
            .violations
            .iter()
            .chain(self.errors)
            .chain(self.warnings.iter().copied())
            .chain(self.notes);
        HtmlReport {
            title: self.title(),
            figures: self.figures(),
            history: history.collect(),
            nodes: self.nodes.iter().map(FinalNode::row).collect(),
            decisions: self.decisions.iter().map(decision).collect(),
            waiting: self.waiting.clone(),
            notes: (self.still_waiting_text().into_iter().chain(notes.cloned())).collect(),
        }
    }
}

impl<'a> FinalNode<'a> {
    /// Describes a running instance. One that is still booting counts too, because it is paid for.
    fn new(sim: &'a Sim, machine: &'a Machine) -> Self {
        let pods = || {
            sim.cluster()
                .pods_on(&machine.node_name)
                .filter(|pod| pod.deleted.is_none())
        };
        Self {
            name: &machine.node_name,
            node_pool: machine.instance.pool(),
            instance_type: &machine.instance.instance_type,
            zone: &machine.instance.zone,
            capacity_type: machine.instance.capacity_type,
            hourly_cost: rounded(machine.price),
            allocatable: machine
                .kubelet
                .allocatable
                .iter()
                .map(|(name, amount)| (name, *amount))
                .collect(),
            requests: pods().map(|pod| &pod.spec.requests).sum(),
            pods: pods()
                .filter(|pod| pod.is_movable())
                .map(|pod| pod.id())
                .collect(),
        }
    }

    fn row(&self) -> NodeRow {
        NodeRow {
            name: self.name.into(),
            pool: self.node_pool.unwrap_or_default().into(),
            instance_type: self.instance_type.into(),
            zone: self.zone.into(),
            capacity_type: self.capacity_type,
            price: self.hourly_cost,
            pods: self.pods.len(),
            requests: self.requests.clone(),
            allocatable: self.allocatable.clone(),
        }
    }
}
