//! A snapshot, worked into the form that placing needs. Nothing here changes once it is built.

mod classes;
mod cohorts;
mod daemons;
mod groups;
mod ladder;
mod market;
mod open_labels;
mod residents;
mod sites;
mod topology;

use std::rc::Rc;

use fixedbitset::FixedBitSet;
use itertools::Itertools;
use joiner_model::{Effect, InstanceType, NodePhase, PodSpec, PoolSupply, Resources, Snapshot, StateNode, Taint, keys};

use self::classes::ClassBuilder;
pub use self::classes::{Cell, Class, daemon_tally, is_below_cutoff, windows};
pub use self::cohorts::{Cohort, workload_of};
use self::daemons::{Daemon, Rooms};
pub use self::groups::Group;
use self::groups::GroupIndex;
pub use self::market::{Offer, is_of_offering, takes_new_pods, why_empty};
use self::open_labels::Interest;
pub use self::open_labels::{node_selectors, topology_keys};
use self::residents::Residents;
pub use self::sites::{SiteSet, Sites};
pub use self::topology::{Demand, Rule, Topology};
use crate::amounts::{Amounts, Dimensions};
use crate::census::Census;
use crate::intern::Interner;
use crate::limits::Meters;
use crate::tally::{Footprint, Tally};

/// Up to here, most of a plan's work is reading the market.
const FEW_PODS: usize = 256;

pub struct Problem<'a> {
    pub snapshot: &'a Snapshot,
    pub dimensions: Dimensions<'a>,
    pub sites: Sites<'a>,
    /// The available offers of each family, cheapest first.
    pub families: Vec<Vec<usize>>,
    pub daemons: Vec<Daemon<'a>>,
    pub rooms: Rooms,
    pub meters: Meters<'a>,
    pub topology: Topology<'a>,
    pub cohorts: Vec<Cohort<'a>>,
    pub requests: Interner<Amounts>,
    /// By cohort.
    pub request_of: Vec<usize>,
    /// Each cohort's ladder in turn.
    pub classes: Vec<Class>,
    /// By cohort.
    pub first_class: Vec<usize>,
    pub masks: Interner<SiteSet>,
    pub footprints: Interner<Footprint>,
    /// The hosts' own pods, before any is added.
    pub census: Census,
    pub state_node_tallies: Vec<Tally>,
    pub state_node_rooms: Vec<Amounts>,
}

impl<'a> Problem<'a> {
    pub fn new(snapshot: &'a Snapshot) -> Self {
        Self::among(snapshot, &|_, _| true)
    }

    /// Without the types that no pending pod could use. It has the same answer, but cannot say why a pod has no place.
    /// `None` where that saves little, or where such types count as the domains of a spread.
    pub fn lean(snapshot: &'a Snapshot) -> Option<Self> {
        let specs = || snapshot.pending.iter().map(|pod| &*pod.spec);
        if snapshot.pending.len() > FEW_PODS || specs().flat_map(topology_keys).any(|key| key != keys::HOSTNAME) {
            return None;
        }
        let least_request = |supply: &PoolSupply| {
            let repels =
                |spec: &PodSpec, taint: &Taint| taint.effect != Effect::PreferNoSchedule && !spec.tolerates(taint);
            let welcome = specs().filter(|spec| !supply.pool.template.taints.iter().any(|taint| repels(spec, taint)));
            welcome.map(|spec| spec.requests.clone()).reduce(|least, other| {
                least.iter().map(|(name, amount)| (name, amount.min(other.get(name)))).collect::<Resources>()
            })
        };
        let least = snapshot.pools.iter().map(least_request).collect_vec();
        Some(Self::among(snapshot, &|pool, machine| {
            least[pool].as_ref().is_some_and(|least| least.fits_in(&machine.allocatable))
        }))
    }

    fn among(snapshot: &'a Snapshot, is_of_use: &dyn Fn(usize, &InstanceType) -> bool) -> Self {
        let cohorts = cohorts::cohorts(snapshot);
        let offers = market::offers(snapshot, &interest(snapshot, &cohorts), is_of_use);
        let sites = Sites::new(offers, state_nodes_in_order(snapshot));
        let drivers = cohorts.iter().flat_map(|cohort| cohort.volumes.by_driver.keys().copied()).collect();
        let dimensions = Dimensions::new(cohorts.iter().map(|cohort| &cohort.spec.requests), drivers);
        let mut requests = Interner::default();
        let request_of = (cohorts.iter())
            .map(|cohort| requests.intern(dimensions.request(&cohort.spec.requests, &cohort.volumes.by_driver)))
            .collect();

        // Every group must be known before anyone's membership is.
        let mut topology = Topology::default();
        let ladders = ladders(snapshot, &sites, &cohorts, &mut topology);
        let residents = Residents::new(&sites, &mut topology);
        let mut daemons = daemons(snapshot, &sites, &mut topology);
        let index = GroupIndex::new(&topology.groups, &snapshot.namespaces);
        for daemon in &mut daemons {
            daemon.member_of = index.groups_of(&daemon.set.namespace, &daemon.set.spec);
        }
        let memberships: Vec<Rc<[usize]>> =
            cohorts.iter().map(|cohort| index.groups_of(&cohort.sample.namespace, cohort.spec).into()).collect();
        let rules = || ladders.iter().flatten().flat_map(|(_, rules)| rules);
        let mut relevant = FixedBitSet::with_capacity(topology.groups.values().len());
        relevant
            .extend(rules().map(|rule| rule.group).chain(memberships.iter().flat_map(|groups| groups.iter().copied())));
        let (census, state_node_tallies) = residents.count(&sites, &topology, &index, &relevant);

        let rooms = Rooms::new(snapshot, &sites, &daemons, &dimensions, requests.values());
        let followed = rules().filter(|rule| rule.demand == Demand::Together && topology.is_on_hostname(rule.group));
        let followed = followed.map(|rule| rule.group).collect();
        let mut builder = ClassBuilder::new(snapshot, &sites, &topology, &daemons, &rooms, followed);
        let mut classes = Vec::new();
        let mut first_class = Vec::new();
        for (number, ladder) in ladders.into_iter().enumerate() {
            first_class.push(classes.len());
            let end = classes.len() + ladder.len();
            for (rung, rules) in ladder {
                let next = Some(classes.len() + 1).filter(|next| *next < end);
                classes
                    .push(Class { next, ..builder.class(number, &cohorts[number], &memberships[number], rung, rules) });
            }
        }
        let ClassBuilder { masks, footprints, .. } = builder;

        let state_node_rooms = (sites.state_nodes.iter().zip(sites.offers.len()..))
            .map(|(state_node, site)| residents::free_room(snapshot, state_node, site, &daemons, &dimensions))
            .collect();
        Self {
            snapshot,
            dimensions,
            families: families(&sites, &rooms),
            meters: Meters::new(snapshot, &sites.offers),
            sites,
            daemons,
            rooms,
            topology,
            cohorts,
            requests,
            request_of,
            classes,
            first_class,
            masks,
            footprints,
            census,
            state_node_tallies,
            state_node_rooms,
        }
    }

    pub fn request(&self, class: &Class) -> &[i64] {
        &self.requests[self.request_of[class.cohort]]
    }

    /// A cohort with every preference given up.
    pub fn last_class(&self, cohort: usize) -> &Class {
        &self.classes[self.first_class.get(cohort + 1).unwrap_or(&self.classes.len()) - 1]
    }

    /// What a node costs when its pods ask for this much CPU.
    pub fn cost(&self, offer: usize, millicores: i64) -> f64 {
        self.sites.offers[offer].cost + self.surcharge(offer, millicores)
    }

    pub fn surcharge(&self, offer: usize, millicores: i64) -> f64 {
        let burst = self.sites.offers[offer].machine.burst;
        burst.map_or(0.0, |burst| burst.cost(millicores.saturating_add(self.rooms.overhead(offer).cpu)))
    }
}

/// Whatever the pods, and cheapest first.
pub fn all_offers(snapshot: &Snapshot) -> Vec<Offer<'_>> {
    market::offers(snapshot, &Interest::default(), |_, _| true)
}

fn interest<'a>(snapshot: &'a Snapshot, cohorts: &[Cohort<'a>]) -> Interest<'a> {
    let mut interest = Interest::default();
    for cohort in cohorts {
        interest.note_spec(cohort.spec);
        cohort.volumes.node_terms.iter().copied().flatten().for_each(|term| interest.note_selector(term));
    }
    snapshot.daemon_sets.iter().for_each(|daemon| interest.note_spec(&daemon.spec));
    interest
}

/// Pods go to the first host with room: ready ones before booting ones, and the busiest first so that others can go.
fn state_nodes_in_order(snapshot: &Snapshot) -> Vec<&StateNode> {
    let staying = snapshot
        .state_nodes
        .iter()
        .map(|state_node| &**state_node)
        .filter(|state_node| state_node.state != NodePhase::Leaving);
    staying
        .sorted_by_key(|state_node| (state_node.state != NodePhase::Ready, std::cmp::Reverse(state_node.pods.len())))
        .collect()
}

fn ladders<'a>(
    snapshot: &Snapshot,
    sites: &Sites,
    cohorts: &[Cohort<'a>],
    topology: &mut Topology<'a>,
) -> Vec<Vec<(ladder::Rung<'a>, Vec<Rule>)>> {
    let ignore_preferences = snapshot.settings.ignore_preferences;
    let has_wishes_of_others = |cohort: &Cohort| {
        !cohort.spec.preferred_anti_affinity.is_empty() || cohort.spec.spread.iter().any(|spread| !spread.required)
    };
    let needs_last_resort = sites.has_preference_taints()
        || !windows(sites).is_clear()
        || (!ignore_preferences && cohorts.iter().any(has_wishes_of_others));
    let with_rules = |cohort: &Cohort<'a>| {
        let rungs = ladder::ladder(cohort.spec, ignore_preferences, needs_last_resort).into_iter();
        let with_rules = rungs.map(|rung| {
            let rules = topology.rules(sites, &cohort.sample.namespace, cohort.spec, &rung);
            (rung, rules)
        });
        with_rules.collect()
    };
    cohorts.iter().map(with_rules).collect()
}

fn daemons<'a>(snapshot: &'a Snapshot, sites: &Sites, topology: &mut Topology<'a>) -> Vec<Daemon<'a>> {
    let daemons = snapshot.daemon_sets.iter().map(|set| Daemon {
        set,
        sites: &sites.wanted_by(&set.spec) & &sites.tolerated_by(&set.spec, false),
        rules: topology.lasting_rules(sites, &set.namespace, &set.spec),
        member_of: Vec::new(),
    });
    daemons.collect()
}

fn families(sites: &Sites, rooms: &Rooms) -> Vec<Vec<usize>> {
    let mut families = vec![Vec::new(); sites.offers.iter().map(|offer| offer.family + 1).max().unwrap_or(0)];
    for (index, offer) in sites.offers.iter().enumerate() {
        if offer.available && rooms.viable.contains(index) {
            families[offer.family].push(index);
        }
    }
    families
}
