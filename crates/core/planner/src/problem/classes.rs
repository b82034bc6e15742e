//! A class is a cohort on one rung of its ladder: where such a pod may go, and under which rules.

use std::rc::Rc;

use fixedbitset::FixedBitSet;
use itertools::Itertools;
use joiner_model::{Requirement, Selector, Snapshot, Toleration, keys};
use rustc_hash::FxHashMap;

use super::cohorts::Cohort;
use super::daemons::{Daemon, Rooms};
use super::ladder::Rung;
use super::sites::{SiteSet, Sites};
use super::topology::{Demand, Rule, Topology};
use crate::amounts::CPU;
use crate::census::Resident;
use crate::intern::Interner;
use crate::tally::{Footprint, Tally};

pub struct Class {
    pub cohort: usize,
    /// The same pods with one preference fewer.
    pub next: Option<usize>,
    pub member_of: Rc<[usize]>,
    pub rules: Vec<Rule>,
    pub footprint: usize,
    /// All the sites that it may use.
    pub mask: usize,
    pub cells: Rc<[Cell]>,
    /// A rule wider than a node is its own, or counts it.
    pub zoned: bool,
    /// Its affinity on the hostname, each with whether a DaemonSet satisfies it on every new node of `mask`.
    pub beside: Vec<(Rule, bool)>,
    pub insists: bool,
}

impl Class {
    pub fn resident(&self) -> Resident<'_> {
        Resident { member_of: &self.member_of, rules: &self.rules }
    }
}

/// Sites that a class may use, and that its topology rules cannot tell apart.
pub struct Cell {
    pub mask: usize,
    /// Any one of them.
    pub site: usize,
    /// Places among the hosts.
    pub state_nodes: Vec<usize>,
    /// Of its best pool.
    pub weight: u32,
    /// The lowest cost of a CPU in that pool.
    pub rate: f64,
}

/// All that a class's sites depend on, so that classes which agree on it share the work.
#[derive(PartialEq, Eq, Hash)]
struct Placement<'a> {
    node_selector: &'a Selector,
    node_terms: &'a [Selector],
    tolerations: &'a [Toleration],
    volumes: Vec<&'a [Selector]>,
    node_term: Option<&'a Selector>,
    node_preferences: Vec<&'a Selector>,
    last_resort: bool,
    below_cutoff: bool,
    clashing_daemons: Vec<usize>,
    /// Of each list, one must be there.
    needed_daemons: Vec<Vec<usize>>,
}

pub struct ClassBuilder<'b, 'a> {
    snapshot: &'a Snapshot,
    sites: &'b Sites<'a>,
    topology: &'b Topology<'a>,
    daemons: &'b [Daemon<'a>],
    daemon_tallies: Vec<Tally>,
    rooms: &'b Rooms,
    /// Groups that some pod must or would share a node with.
    followed: FixedBitSet,
    open: SiteSet,
    mask_by_placement: FxHashMap<Placement<'a>, usize>,
    cells_by_axes: FxHashMap<(usize, Vec<usize>), Rc<[Cell]>>,
    pub masks: Interner<SiteSet>,
    pub footprints: Interner<Footprint>,
}

pub fn is_below_cutoff(snapshot: &Snapshot, cohort: &Cohort) -> bool {
    snapshot.settings.priority_cutoff.is_some_and(|cutoff| cohort.spec.priority < cutoff)
}

/// The tally of a node that holds nothing but this DaemonSet's pod. Spreads leave DaemonSets out.
pub fn daemon_tally(topology: &Topology, daemon: &Daemon) -> Tally {
    let member_of = daemon.member_of.iter().copied().filter(|group| !topology.groups[*group].is_for_spread());
    let mut tally = Tally::default();
    tally.add(&topology.footprint(&member_of.collect_vec(), &daemon.rules), 1);
    tally
}

impl<'b, 'a> ClassBuilder<'b, 'a> {
    pub fn new(
        snapshot: &'a Snapshot,
        sites: &'b Sites<'a>,
        topology: &'b Topology<'a>,
        daemons: &'b [Daemon<'a>],
        rooms: &'b Rooms,
        followed: FixedBitSet,
    ) -> Self {
        let open = sites.filter(|site| match sites.offers.get(site) {
            Some(offer) => offer.available && rooms.viable.contains(site),
            None => sites.state_nodes[site - sites.offers.len()].state.takes_pods(),
        });
        Self {
            snapshot,
            sites,
            topology,
            daemons,
            daemon_tallies: daemons.iter().map(|daemon| daemon_tally(topology, daemon)).collect(),
            rooms,
            followed,
            open,
            mask_by_placement: FxHashMap::default(),
            cells_by_axes: FxHashMap::default(),
            masks: Interner::default(),
            footprints: Interner::default(),
        }
    }

    pub fn class(
        &mut self,
        number: usize,
        cohort: &Cohort<'a>,
        member_of: &Rc<[usize]>,
        rung: Rung<'a>,
        rules: Vec<Rule>,
    ) -> Class {
        let topology = self.topology;
        let following =
            rules.iter().filter(|rule| rule.demand == Demand::Together && topology.is_on_hostname(rule.group));
        let leaders =
            |rule: &Rule| self.daemon_tallies.iter().positions(|tally| tally.members(rule.group) > 0).collect_vec();
        let following = following.map(|rule| (*rule, leaders(rule))).collect_vec();
        let footprint = Footprint {
            insists: rung.last_resort,
            anchored: !following.is_empty() || member_of.iter().any(|group| self.followed.contains(*group)),
            ..topology.footprint(member_of, &rules)
        };
        let beside = following.iter().map(|(rule, leaders)| (*rule, !leaders.is_empty())).collect();
        let insists = rung.last_resort;
        let placement = Placement {
            node_selector: &cohort.spec.node_selector,
            node_terms: &cohort.spec.node_terms,
            tolerations: &cohort.spec.tolerations,
            volumes: cohort.volumes.node_terms.clone(),
            node_term: rung.node_term,
            node_preferences: rung.node_preferences,
            last_resort: rung.last_resort,
            below_cutoff: is_below_cutoff(self.snapshot, cohort),
            clashing_daemons: self.daemon_tallies.iter().positions(|tally| tally.allows(&footprint) == 0).collect(),
            needed_daemons: following
                .into_iter()
                .map(|(_, leaders)| leaders)
                .filter(|leaders| !leaders.is_empty())
                .collect(),
        };
        let mask = self.mask_by_placement.get(&placement).copied().unwrap_or_else(|| {
            let mask = self.masks.intern(self.allowed_sites(cohort, &placement));
            self.mask_by_placement.insert(placement, mask);
            mask
        });
        let groups = member_of.iter().copied().chain(rules.iter().map(|rule| rule.group));
        let axes = groups.filter_map(|group| topology.groups[group].axis()).sorted_unstable().dedup().collect_vec();
        Class {
            cohort: number,
            next: None,
            member_of: Rc::clone(member_of),
            rules,
            footprint: self.footprints.intern(footprint),
            mask,
            zoned: !axes.is_empty(),
            cells: self.cells(mask, axes),
            beside,
            insists,
        }
    }

    fn allowed_sites(&self, cohort: &Cohort, placement: &Placement) -> SiteSet {
        let sites = self.sites;
        let mut allowed = &self.open & &sites.wanted_by(cohort.spec);
        allowed.intersect_with(&sites.tolerated_by(cohort.spec, !placement.last_resort));
        placement.volumes.iter().for_each(|terms| allowed.intersect_with(&sites.selected_by_any(terms)));
        placement.node_preferences.iter().for_each(|term| allowed.intersect_with(&sites.selected_by(term)));
        placement.clashing_daemons.iter().for_each(|daemon| allowed.difference_with(&self.daemons[*daemon].sites));
        for leaders in &placement.needed_daemons {
            let led = leaders.iter().fold(sites.none(), |led, daemon| &led | &self.daemons[*daemon].sites);
            sites.restrict_offers(&mut allowed, led);
        }
        if let Some(term) = placement.node_term {
            sites.restrict_offers(&mut allowed, sites.selected_by(term));
        }
        if placement.below_cutoff {
            sites.restrict_offers(&mut allowed, sites.none());
        }
        // A pod that could go either way almost always has a Linux image.
        if !placement.last_resort {
            let elsewhere = allowed.difference(&windows(sites)).collect();
            if sites.offers_in(&elsewhere).next().is_some() {
                allowed.difference_with(&windows(sites));
            }
        }
        allowed
    }

    fn cells(&mut self, mask: usize, axes: Vec<usize>) -> Rc<[Cell]> {
        let key = (mask, axes);
        if let Some(cells) = self.cells_by_axes.get(&key) {
            return Rc::clone(cells);
        }
        let mut parts = vec![self.masks[mask].ones().collect_vec()];
        for axis in key.1.iter().map(|axis| &self.topology.axes[*axis]) {
            let split = |mut part: Vec<usize>| {
                part.sort_by_key(|site| axis.domain(*site));
                part.chunk_by(|a, b| axis.domain(*a) == axis.domain(*b)).map(<[usize]>::to_vec).collect_vec()
            };
            parts = parts.into_iter().flat_map(split).collect();
        }
        let cells: Rc<[Cell]> = parts.iter().filter(|part| !part.is_empty()).map(|part| self.cell(part)).collect();
        self.cells_by_axes.insert(key, Rc::clone(&cells));
        cells
    }

    fn cell(&mut self, part: &[usize]) -> Cell {
        let all_offers = &self.sites.offers;
        let (offers, state_nodes) = part.split_at(part.partition_point(|site| *site < all_offers.len()));
        let weight = offers.iter().map(|offer| all_offers[*offer].pool.weight).max().unwrap_or(0);
        let rates = (offers.iter().filter(|offer| all_offers[**offer].pool.weight == weight))
            .map(|offer| all_offers[*offer].cost / self.rooms.space(*offer).room[CPU].max(1) as f64);
        let mut set = self.sites.none();
        set.extend(part.iter().copied());
        Cell {
            site: part[0],
            state_nodes: state_nodes.iter().map(|site| site - all_offers.len()).collect(),
            weight,
            rate: rates.fold(f64::INFINITY, f64::min),
            mask: self.masks.intern(set),
        }
    }
}

pub fn windows(sites: &Sites) -> SiteSet {
    sites.meeting(&Requirement::equals(keys::OS, "windows"))
}
