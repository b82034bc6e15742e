//! DaemonSets, and the room that they leave on each offer.

use itertools::Itertools;
use joiner_model::{DaemonSet, Resources, Snapshot};
use rustc_hash::FxHashMap;

use super::sites::{SiteSet, Sites};
use super::topology::Rule;
use crate::amounts::{self, Amounts, CPU, Dimensions, MEMORY, Space};
use crate::intern::Interner;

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
    overhead_of: Vec<usize>,
    /// Allocatable less DaemonSets: what is legal.
    pub legal: Vec<Space>,
    /// Less headroom and slack too: what the plan uses. Empty where no setting makes a difference.
    usable: Vec<Space>,
    /// The offers that have room for their DaemonSets.
    pub viable: SiteSet,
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
        let by_sites = by_sites.into_iter().collect_vec();
        let mut mixes = Interner::default();
        let mix_on = |offer| by_sites.iter().positions(|(sites, _)| sites.contains(offer)).collect_vec();
        let overhead_of = (0..sites.offers.len()).map(|offer| mixes.intern(mix_on(offer))).collect_vec();
        let overheads: Vec<Resources> =
            mixes.values().iter().map(|mix| mix.iter().map(|part| &by_sites[*part].1).sum()).collect();
        let taken = overheads.iter().map(|overhead| dimensions.request(overhead, &[].into())).collect_vec();

        let (mut viable, mut legal) = (sites.none(), Vec::new());
        for (index, offer) in sites.offers.iter().enumerate() {
            let mut room = dimensions.room(&offer.machine.allocatable, &offer.machine.volume_limits);
            amounts::take(&mut room, &taken[overhead_of[index]], 1);
            viable.set(index, overheads[overhead_of[index]].fits_in(&offer.machine.allocatable));
            legal.push(Space { room, share: Space::UNSHARED });
        }
        let usable = usable(snapshot, sites, &legal, requests);
        Self { overheads, overhead_of, legal, usable, viable }
    }

    pub fn overhead(&self, offer: usize) -> &Resources {
        &self.overheads[self.overhead_of[offer]]
    }

    pub fn space(&self, offer: usize) -> &Space {
        self.usable.get(offer).unwrap_or(&self.legal[offer])
    }
}

fn usable(snapshot: &Snapshot, sites: &Sites, legal: &[Space], requests: &[Amounts]) -> Vec<Space> {
    // Pods of one size pack the same in any order.
    let needs_slack = !snapshot.settings.bind_pods && !requests.iter().all_equal();
    let mut settings = snapshot.pools.iter().map(|supply| &supply.pool.settings);
    if !needs_slack && settings.all(|pool| pool.headroom == 0.0 && pool.max_workload_share.is_none()) {
        return Vec::new();
    }
    let sizes = [CPU, MEMORY].map(|at| requests.iter().map(|request| request[at]).sorted_unstable().collect_vec());
    let narrowed = sites.offers.iter().zip(legal).map(|(offer, legal)| {
        let (settings, mut space) = (&offer.pool.settings, legal.clone());
        for (at, whole) in [(CPU, offer.machine.allocatable.cpu), (MEMORY, offer.machine.allocatable.memory)] {
            let room = legal.room[at];
            let slack = if needs_slack { slack(room, &sizes[at]) } else { 0 };
            space.room[at] = (room - slack.max((whole as f64 * settings.headroom).ceil() as i64)).max(0);
            space.share[at] = settings.max_workload_share.map_or(i64::MAX, |share| (whole as f64 * share) as i64);
        }
        space
    });
    narrowed.collect()
}

/// Room for one more of the largest pods lets them come in any order, but must not shut that pod out.
fn slack(room: i64, ascending_sizes: &[i64]) -> i64 {
    let largest = ascending_sizes[..ascending_sizes.partition_point(|size| *size <= room)].last().copied().unwrap_or(0);
    largest.min((room as f64 * MOST_SLACK) as i64).min(room - largest)
}
