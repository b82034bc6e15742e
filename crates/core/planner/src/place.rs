//! Finds each pending pod a place: on a host, or on a new node from the packer or the general path.

mod commitments;
mod dissolve;
mod general;
mod layout;
mod listing;
mod settle;
mod stages;

use fixedbitset::FixedBitSet;

pub use self::commitments::Credits;
pub use self::layout::{Bin, Layout};
pub use self::listing::Listing;
use self::settle::Settler;
use crate::census::Census;
use crate::problem::{Class, Problem};

pub struct Placed<'p, 'a> {
    pub layout: Layout<'p, 'a>,
    pub census: Census,
    /// Pods without a place, by their last class.
    pub left: Vec<(usize, Vec<usize>)>,
}

pub fn with_packer<'p, 'a>(problem: &'p Problem<'a>) -> Placed<'p, 'a> {
    // Zones are settled on the promise that the packer finds each pod a node there. Where it cannot, such as
    // at a limit, the counts were wrong, so start again with those cohorts on the general path.
    let failed = match attempt(problem, &|_| false) {
        Ok(placed) => return placed,
        Err(failed) => failed,
    };
    attempt(problem, &|class| failed.contains(class.cohort))
        .or_else(|_| attempt(problem, &|class| class.zoned))
        .unwrap_or_else(|_| pod_by_pod(problem))
}

pub fn pod_by_pod<'p, 'a>(problem: &'p Problem<'a>) -> Placed<'p, 'a> {
    start(problem, &|_| true)
}

fn start<'p, 'a>(problem: &'p Problem<'a>, general: &dyn Fn(&Class) -> bool) -> Placed<'p, 'a> {
    let mut layout = Layout::new(problem);
    let mut census = problem.census.clone();
    let cohorts = problem.cohorts.iter().zip(&problem.first_class).filter(|(cohort, _)| cohort.obstacle.is_none());
    let pods = cohorts.map(|(cohort, class)| (*class, cohort.pods.clone())).collect();
    let left = Settler::new(&mut layout, &mut census).settle(pods, general);
    Placed { layout, census, left }
}

/// `Err` holds the cohorts that were counted in a zone and then got no node there.
fn attempt<'p, 'a>(problem: &'p Problem<'a>, general: &dyn Fn(&Class) -> bool) -> Result<Placed<'p, 'a>, FixedBitSet> {
    let Placed { mut layout, mut census, mut left } = start(problem, general);
    stages::buy(&mut layout);
    let unpacked = layout.withdraw_waiting();
    let classes = unpacked.iter().map(|(class, _)| &problem.classes[*class]);
    let failed: FixedBitSet = classes.filter(|class| class.zoned).map(|class| class.cohort).collect();
    if !failed.is_clear() {
        return Err(failed);
    }
    left.extend(Settler::new(&mut layout, &mut census).settle(unpacked, &|_| true));
    dissolve::dissolve(&mut layout);
    Ok(Placed { layout, census, left })
}
