//! What commitments take off a bill.

use joiner_model::Commitment;

/// An on-demand instance.
pub(super) struct Usage<'a> {
    pub instance_type: &'a str,
    pub zone: &'a str,
    pub price: f64,
}

/// USD an hour of `usage` that is paid for already. The narrowest commitments are used first, as AWS does it.
pub(super) fn covered(commitments: &[Commitment], mut usage: Vec<Usage>) -> f64 {
    let mut narrowest_first: Vec<_> = commitments.iter().collect();
    narrowest_first.sort_by_key(|commitment| match commitment {
        Commitment::ReservedInstances { zone, .. } => (0, zone.is_none()),
        Commitment::SavingsPlan { family, .. } => (1, family.is_none()),
    });
    let mut covered = 0.0;
    for commitment in narrowest_first {
        match commitment {
            Commitment::ReservedInstances { instance_type, zone, count } => {
                let matching = usage.iter_mut().filter(|used| {
                    used.price > 0.0
                        && used.instance_type == instance_type
                        && zone.as_ref().is_none_or(|zone| zone == used.zone)
                });
                covered += matching.take(*count as usize).map(|used| std::mem::take(&mut used.price)).sum::<f64>();
            }
            Commitment::SavingsPlan { family, hourly } => {
                let in_family =
                    |used: &&mut Usage| family.is_none() || family.as_deref() == used.instance_type.split('.').next();
                let mut left = *hourly;
                for used in usage.iter_mut().filter(in_family) {
                    let part = used.price.min(left);
                    used.price -= part;
                    left -= part;
                }
                covered += hourly - left;
            }
        }
    }
    covered
}
