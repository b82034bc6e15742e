//! Why a pod has no node: the nearest pool, and the one rule that fails there.

use itertools::Itertools;
use joiner_model::{Effect, NodePool, PodSpec, Requirement, Selector, Taint, keys, quantity};

use crate::amounts::{self, Load};
use crate::place::{Listing, Placed};
use crate::problem::{
    Class, Cohort, Demand, Group, Problem, Rule, SiteSet, daemon_tally, is_below_cutoff, takes_new_pods, why_empty,
};

/// The offers of one pool that are still in the running.
struct Funnel<'f, 'p, 'a> {
    placed: &'f Placed<'p, 'a>,
    problem: &'p Problem<'a>,
    class: &'p Class,
    cohort: &'p Cohort<'a>,
    left: SiteSet,
    /// How many rules it has passed: the pool that gets furthest is the nearest.
    passed: usize,
}

pub fn reason(placed: &Placed, class: &Class) -> String {
    let problem = placed.layout.problem;
    let snapshot = problem.snapshot;
    let cohort = &problem.cohorts[class.cohort];
    if let Some(cutoff) = snapshot.settings.priority_cutoff.filter(|_| is_below_cutoff(snapshot, cohort)) {
        return format!(
            "no node has room, and its priority {} is below {cutoff}, the least that gets a new one",
            cohort.spec.priority
        );
    }
    let failures = snapshot.pools.iter().enumerate().map(|(index, supply)| {
        let left =
            problem.sites.filter(|site| problem.sites.offers.get(site).is_some_and(|offer| offer.pool_index == index));
        let mut funnel = Funnel { placed, problem, class, cohort, left, passed: 0 };
        let failure = if supply.pool.replicas.is_some() {
            untolerated(&supply.pool, cohort.spec).unwrap_or_else(|| {
                "it is static: spec.replicas sets its size, and its nodes have no place for the pod".to_owned()
            })
        } else if !takes_new_pods(supply) {
            "it is being deleted".to_owned()
        } else if funnel.left.is_clear() {
            format!("it can launch nothing: {}", why_empty(supply))
        } else {
            funnel.run(index).err().unwrap_or_else(|| "no node could be made for it beside the other pods".to_owned())
        };
        (funnel.passed, supply.pool.weight, &supply.pool.name, failure)
    });
    match failures.max() {
        Some((.., pool, failure)) => {
            format!("{} {pool}: {failure}", if snapshot.pools.len() > 1 { "nearest NodePool" } else { "NodePool" })
        }
        None => "no node has room, and there is no NodePool".to_owned(),
    }
}

fn untolerated(pool: &NodePool, spec: &PodSpec) -> Option<String> {
    let repels = |taint: &&Taint| taint.effect != Effect::PreferNoSchedule && !spec.tolerates(taint);
    let taints = pool.template.taints.iter().filter(repels).join(", ");
    (!taints.is_empty()).then(|| format!("the pod does not tolerate its taint {taints}"))
}

impl Funnel<'_, '_, '_> {
    /// Keeps the offers in `allowed`. If none is, `why` sees those that were left.
    fn pass(&mut self, allowed: &SiteSet, why: impl FnOnce(&Self) -> String) -> Result<(), String> {
        if self.left.is_disjoint(allowed) {
            return Err(why(self));
        }
        self.left.intersect_with(allowed);
        self.passed += 1;
        Ok(())
    }

    fn pass_if(&mut self, keep: impl Fn(usize) -> bool, why: impl FnOnce(&Self) -> String) -> Result<(), String> {
        let allowed = self.problem.sites.filter(|site| self.left.contains(site) && keep(site));
        self.pass(&allowed, why)
    }

    fn first(&self) -> usize {
        self.left.minimum().unwrap_or(0)
    }

    fn run(&mut self, pool: usize) -> Result<(), String> {
        let problem = self.problem;
        let spec = self.cohort.spec;
        let sites = &problem.sites;
        let supply = &problem.snapshot.pools[pool];
        self.pass(&sites.selected_by(&spec.node_selector), |funnel| {
            funnel.unmet("the pod's node selector", std::slice::from_ref(&spec.node_selector))
        })?;
        self.pass(&sites.selected_by_any(&spec.node_terms), |funnel| {
            funnel.unmet("the pod's node affinity", &spec.node_terms)
        })?;
        for terms in &self.cohort.volumes.node_terms {
            self.pass(&sites.selected_by_any(terms), |funnel| funnel.unmet("the pod's volume", terms))?;
        }
        self.daemons()?;
        self.size()?;
        self.pass(&sites.tolerated_by(spec, false), |_| untolerated(&supply.pool, spec).unwrap_or_default())?;
        self.pass_if(
            |offer| sites.offers[offer].available,
            |_| {
                supply
                    .blocked
                    .clone()
                    .unwrap_or_else(|| "EC2 has no capacity just now for any type that fits".to_owned())
            },
        )?;
        self.topology()?;
        self.limits()
    }

    /// The first requirement of the first term that the offers cannot meet.
    fn unmet(&self, owner: &str, terms: &[Selector]) -> String {
        let sites = &self.problem.sites;
        let mut left = self.left.clone();
        let fails = |requirement: &&Requirement| {
            let narrowed = &left & &sites.meeting(requirement);
            narrowed.is_clear() || {
                left = narrowed;
                false
            }
        };
        let Some(requirement) =
            terms.iter().take(1).flat_map(|term| &term.0).find(fails).filter(|rule| !rule.key.is_empty())
        else {
            return format!("{owner} has an empty term, which matches no node");
        };
        let values =
            left.ones().filter_map(|offer| sites.offers[offer].label(&requirement.key)).unique().sorted().collect_vec();
        let has = match values.len() {
            0 => "its nodes lack that label".to_owned(),
            _ if requirement.key == keys::HOSTNAME => "no such node has room".to_owned(),
            1..=6 => format!("it offers {}", values.join(", ")),
            count => format!("none of the {count} values that it offers fits"),
        };
        let what = if requirement.key == keys::OS { "the operating system " } else { "" };
        let others = if terms.len() > 1 { "; the other terms fail too" } else { "" };
        format!("{owner} needs {what}{requirement}, and {has}{others}")
    }

    fn daemons(&mut self) -> Result<(), String> {
        let problem = self.problem;
        let spec = self.cohort.spec;
        let footprint = &problem.footprints[self.class.footprint];
        let clashing =
            problem.daemons.iter().filter(|daemon| daemon_tally(&problem.topology, daemon).allows(footprint) == 0);
        let passed = self.passed;
        for daemon in clashing {
            self.pass_if(
                |offer| !daemon.sites.contains(offer),
                |_| {
                    let name = format!("DaemonSet {}/{}", daemon.set.namespace, daemon.set.name);
                    match spec
                        .host_ports
                        .iter()
                        .find(|port| daemon.set.spec.host_ports.iter().any(|other| port.clashes_with(other)))
                    {
                        Some(port) => {
                            format!("{name} takes host port {}/{} on each of its nodes", port.port, port.protocol)
                        }
                        None => format!("{name} runs on each of its nodes, and anti-affinity keeps the two apart"),
                    }
                },
            )?;
            self.passed = passed;
        }
        self.pass(&problem.rooms.viable, |funnel| {
            format!("no type has room for the DaemonSets, which need {}", problem.rooms.overhead(funnel.first()))
        })
    }

    fn size(&mut self) -> Result<(), String> {
        let problem = self.problem;
        let all = self.left.clone();
        let request = problem.request(self.class);
        let most = |offers: &SiteSet, at: usize| {
            offers.ones().map(|offer| problem.rooms.space(offer).room[at]).max().unwrap_or(0)
        };
        self.pass_if(
            |offer| amounts::fits(request, &problem.rooms.space(offer).room),
            |_| {
                let describe = |at: usize, amount: i64| match problem.dimensions.name(at) {
                    Ok(keys::CPU) => format!("{} CPU", quantity::format(keys::CPU, amount)),
                    Ok(resource) => format!("{} {resource}", quantity::format(resource, amount)),
                    Err(driver) => format!("{amount} volume attachments of {driver}"),
                };
                let only_headroom = all.ones().any(|offer| amounts::fits(request, &problem.rooms.legal(offer).room));
                let after =
                    if only_headroom { "DaemonSets and the pool's headroom" } else { "reservations and DaemonSets" };
                match (0..request.len()).find(|at| request[*at] > most(&all, *at)) {
                    Some(at) if most(&all, at) == 0 => {
                        format!("the pod needs {}; no type has any", describe(at, request[at]))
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
                        self.cohort.spec.requests
                    ),
                }
            },
        )
    }

    fn topology(&mut self) -> Result<(), String> {
        let problem = self.problem;
        let class = self.class;
        let census = &self.placed.census;
        let objection = |offer| census.objection(&problem.topology, class.resident(), offer, class.insists);
        // The rule may leave only a zone where a limit is the real obstacle; that is for `limits` to say.
        self.pass_if(
            |offer| objection(offer).is_none(),
            |funnel| objection(funnel.first()).map(|rule| funnel.broken(rule)).unwrap_or_default(),
        )?;
        let lonely =
            class.beside.iter().find(|(rule, by_daemon)| !by_daemon && !census.may_seed(class.resident(), rule));
        self.pass_if(
            |_| lonely.is_none(),
            |_| {
                lonely
                    .map(|(rule, _)| {
                        format!(
                            "the pod must share a node with pods matching {}, and no node that has one has room",
                            problem.topology.groups[rule.group].selector()
                        )
                    })
                    .unwrap_or_default()
            },
        )
    }

    fn broken(&self, rule: Rule) -> String {
        let topology = &self.problem.topology;
        let group: &Group = &topology.groups[rule.group];
        let Some(axis) = group.axis().map(|axis| &topology.axes[axis]) else { return String::new() };
        let key = axis.key;
        let pods = group.selector();
        if axis.domain(self.first()).is_none() {
            return format!("its nodes lack the label {key}, which the pod's spread or affinity needs");
        }
        match rule.demand {
            Demand::Spread { max_skew, min_domains } if axis.domains.len() < min_domains as usize => {
                format!(
                    "the pod's spread over {key} wants {min_domains} domains; with {} each may hold only {max_skew}",
                    axis.domains.len()
                )
            }
            Demand::Spread { max_skew, .. } => {
                format!(
                    "the pod's spread over {key} (maxSkew {max_skew}) leaves only domains where it can launch nothing for the pod"
                )
            }
            Demand::Together => {
                format!("the pod must share its {key} with pods matching {pods}, and none runs where it can launch")
            }
            Demand::Apart => {
                format!("anti-affinity with pods matching {pods} rules out each {key} where it can launch")
            }
        }
    }

    fn limits(&mut self) -> Result<(), String> {
        let problem = self.problem;
        let budget = &self.placed.layout.budget;
        let shortfall = |listing: Listing| budget.shortfall(&listing.draws);
        let alone = |offer| shortfall(Listing::short(problem, offer));
        let Some(cheapest) = self.left.ones().find(|offer| alone(*offer).is_none()) else {
            return Err(alone(self.first()).map(|meter| problem.meters.describe(meter)).unwrap_or_default());
        };
        self.passed += 1;
        let load = Load::of(problem.dimensions.len(), [(problem.request(self.class), 1)]);
        let listed = |offer| match Listing::strict(problem, offer, &load, &problem.masks[self.class.mask]) {
            Ok(listing) => shortfall(listing)
                .map(|meter| format!("with the types that minValues calls for, {}", problem.meters.describe(meter))),
            Err(rule) => Some(format!(
                "the types that fit the pod have fewer than {} values of {} (minValues)",
                rule.min_values.unwrap_or(0),
                rule.key
            )),
        };
        listed(cheapest).map_or(Ok(()), Err)
    }
}
