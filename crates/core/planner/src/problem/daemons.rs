//! DaemonSets, and the room that they leave on each offer.

use itertools::Itertools;
use joiner_model::{DaemonSet, Resources, Snapshot};
use rustc_hash::FxHashMap;

use super::sites::{SiteSet, Sites};
use super::topology::Rule;
use crate::amounts::{self, Amounts, CPU, Dimensions, MEMORY, Space};

/// Without binding, at most this share of a node is left free for kube-scheduler's different order.
const MOST_SLACK: f64 = 0.1;

pub struct Daemon<'a> {
    pub set: &'a DaemonSet,
    pub sites: SiteSet,
    pub rules: Vec<Rule>,
    pub member_of: Vec<usize>,
}

/// What each offer has for pods.
pub struct Rooms {
    overheads: Vec<Resources>,
    berths: Vec<Berth>,
    berth_of: Vec<usize>,
    /// The offers that have room for their DaemonSets.
    pub viable: SiteSet,
}

/// Shared by the offers of one type that run the same DaemonSets.
struct Berth {
    first_offer: usize,
    overhead: usize,
    /// Allocatable less DaemonSets.
    legal: Space,
    /// Less headroom and slack too, where a setting calls for them.
    usable: Option<Space>,
}

impl Rooms {
    pub fn new(
        snapshot: &Snapshot,
        sites: &Sites,
        daemons: &[Daemon],
        dimensions: &Dimensions,
        requests: &[Amounts],
    ) -> Self {
        let mut by_sites: FxHashMap<&SiteSet, Resources> = FxHashMap::default();
        for daemon in daemons {
            *by_sites.entry(&daemon.sites).or_default() += &daemon.set.spec.requests;
        }
        let mut rooms = Self { overheads: Vec::new(), berths: Vec::new(), berth_of: Vec::new(), viable: sites.none() };
        let mut taken: Vec<Amounts> = Vec::new();
        let mut examples: Vec<usize> = Vec::new();
        for (index, offer) in sites.offers.iter().enumerate() {
            let same_daemons = |other: &usize| by_sites.keys().all(|sites| sites[*other] == sites[index]);
            let overhead = examples.iter().position(same_daemons).unwrap_or_else(|| {
                let running = by_sites.iter().filter(|(sites, _)| sites[index]).map(|(_, requests)| requests).sum();
                taken.push(dimensions.request(&running, &[].into()));
                rooms.overheads.push(running);
                examples.push(index);
                examples.len() - 1
            });
            let twin = rooms
                .berths
                .last()
                .filter(|last| last.overhead == overhead && offer.is_twin_of(&sites.offers[last.first_offer]));
            let viable = twin.map(|twin| rooms.viable[twin.first_offer]);
            if viable.is_none() {
                let mut room = dimensions.room(&offer.machine.allocatable, &offer.machine.volume_limits);
                amounts::take(&mut room, &taken[overhead], 1);
                rooms.berths.push(Berth {
                    first_offer: index,
                    overhead,
                    legal: Space { room, share: Space::UNSHARED },
                    usable: None,
                });
            }
            rooms
                .viable
                .set(index, viable.unwrap_or_else(|| rooms.overheads[overhead].fits_in(&offer.machine.allocatable)));
            rooms.berth_of.push(rooms.berths.len() - 1);
        }
        narrow(&mut rooms.berths, snapshot, sites, requests);
        rooms
    }

    pub fn overhead(&self, offer: usize) -> &Resources {
        &self.overheads[self.berths[self.berth_of[offer]].overhead]
    }

    /// All that pods could take.
    pub fn legal(&self, offer: usize) -> &Space {
        &self.berths[self.berth_of[offer]].legal
    }

    /// What the plan gives them.
    pub fn space(&self, offer: usize) -> &Space {
        let berth = &self.berths[self.berth_of[offer]];
        berth.usable.as_ref().unwrap_or(&berth.legal)
    }
}

fn narrow(berths: &mut [Berth], snapshot: &Snapshot, sites: &Sites, requests: &[Amounts]) {
    // Pods of one size pack the same in any order.
    let needs_slack = !snapshot.settings.bind_pods && !requests.iter().all_equal();
    let mut settings = snapshot.pools.iter().map(|supply| &supply.pool.settings);
    if !needs_slack && settings.all(|pool| pool.headroom == 0.0 && pool.max_workload_share.is_none()) {
        return;
    }
    let sizes = [CPU, MEMORY].map(|at| requests.iter().map(|request| request[at]).sorted_unstable().collect_vec());
    for Berth { first_offer, legal, usable, .. } in berths {
        let offer = &sites.offers[*first_offer];
        let settings = &offer.pool.settings;
        let mut space = legal.clone();
        for (at, whole) in [(CPU, offer.machine.allocatable.cpu), (MEMORY, offer.machine.allocatable.memory)] {
            let room = legal.room[at];
            let slack = if needs_slack { slack(room, &sizes[at]) } else { 0 };
            space.room[at] = (room - slack.max((whole as f64 * settings.headroom).ceil() as i64)).max(0);
            space.share[at] = settings.max_workload_share.map_or(i64::MAX, |share| (whole as f64 * share) as i64);
        }
        *usable = Some(space);
    }
}

/// Room for one more of the largest pods lets them come in any order, but must not shut that pod out.
fn slack(room: i64, ascending_sizes: &[i64]) -> i64 {
    let largest = ascending_sizes[..ascending_sizes.partition_point(|size| *size <= room)].last().copied().unwrap_or(0);
    largest.min((room as f64 * MOST_SLACK) as i64).min(room - largest)
}
