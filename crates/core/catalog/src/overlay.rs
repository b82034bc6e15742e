//! Applies NodeOverlays, which change the prices and extended resources of instance types, and
//! finds the overlays that conflict.

use std::collections::BTreeMap;

use joiner_model::{InstanceType, Labels, NodeOverlay, NodePool, Offering, PriceChange, keys};

/// Returns whether these overlays could give two pools of one node class different instance types.
pub fn depends_on_pool(overlays: &[NodeOverlay]) -> bool {
    let mut requirements = overlays.iter().flat_map(|overlay| &overlay.selector.0);
    requirements.any(|requirement| {
        requirement.key == keys::NODE_POOL || !keys::is_set_by_instance(&requirement.key)
    })
}

/// Applies the overlays. An offering gets the price of the heaviest overlay that selects it. A type
/// gets each resource from the heaviest overlay that selects any of its offerings. An overlay that
/// loses in [`conflicts`] has no effect.
pub(crate) fn apply(
    overlays: &[NodeOverlay],
    class: &str,
    pool: Option<&NodePool>,
    types: &mut [InstanceType],
) {
    let losers = conflicts(overlays, class, pool, types);
    let shared = shared_labels(class, pool);
    let mut lightest_first: Vec<_> = overlays
        .iter()
        .filter(|overlay| !losers.contains_key(&overlay.name))
        .collect();
    lightest_first.sort_by_key(|overlay| (overlay.weight, &overlay.name));
    for InstanceType {
        labels,
        capacity,
        allocatable,
        capacity_overlaid,
        offerings,
        ..
    } in types
    {
        let selects = |overlay: &NodeOverlay, offering: &Offering| {
            selects(overlay, offering, [labels, &shared])
        };
        for overlay in &lightest_first {
            if !overlay.capacity.extended.is_empty()
                && offerings.iter().any(|offering| selects(overlay, offering))
            {
                capacity.extended.extend(overlay.capacity.extended.clone());
                allocatable
                    .extended
                    .extend(overlay.capacity.extended.clone());
                *capacity_overlaid = true;
            }
        }
        for offering in offerings {
            let mut heaviest_first = lightest_first.iter().rev();
            let pricing = heaviest_first
                .find(|overlay| overlay.price.is_some() && selects(overlay, offering));
            if let Some(change) = pricing.and_then(|overlay| overlay.price) {
                offering.price = changed(offering.price, change);
                offering.price_overlaid = true;
            }
        }
    }
}

/// Returns the name of each overlay that loses a conflict, with that of the winner.
///
/// Two overlays of the same weight conflict if they set the price of one offering, or the same
/// resource of one type. The later name wins.
pub fn conflicts(
    overlays: &[NodeOverlay],
    class: &str,
    pool: Option<&NodePool>,
    types: &[InstanceType],
) -> BTreeMap<String, String> {
    let shared = shared_labels(class, pool);
    let clash = |a: &NodeOverlay, b: &NodeOverlay| {
        let prices = a.price.is_some() && b.price.is_some();
        let resources = a
            .capacity
            .extended
            .keys()
            .any(|name| b.capacity.extended.contains_key(name));
        let meet = |instance_type: &InstanceType| {
            let picks =
                |overlay, offering| selects(overlay, offering, [&instance_type.labels, &shared]);
            let any = |overlay| {
                instance_type
                    .offerings
                    .iter()
                    .any(|offering| picks(overlay, offering))
            };
            (prices
                && instance_type
                    .offerings
                    .iter()
                    .any(|offering| picks(a, offering) && picks(b, offering)))
                || (resources && any(a) && any(b))
        };
        a.weight == b.weight && (prices || resources) && types.iter().any(meet)
    };
    let mut by_name: Vec<_> = overlays.iter().collect();
    by_name.sort_by_key(|overlay| &overlay.name);
    let mut winners = Vec::<&NodeOverlay>::new();
    let mut losers = BTreeMap::new();
    for overlay in by_name.into_iter().rev() {
        match winners.iter().find(|winner| clash(winner, overlay)) {
            Some(winner) => {
                losers.insert(overlay.name.clone(), winner.name.clone());
            }
            None => winners.push(overlay),
        }
    }
    losers
}

fn shared_labels(class: &str, pool: Option<&NodePool>) -> Labels {
    let mut shared = pool
        .map(|pool| pool.node_labels(&Labels::new()))
        .unwrap_or_default();
    shared.insert(keys::NODE_CLASS.to_owned(), class.to_owned());
    shared
}

fn selects(overlay: &NodeOverlay, offering: &Offering, others: [&Labels; 2]) -> bool {
    overlay.selector.0.iter().all(|requirement| {
        let own = offering
            .labels()
            .find(|(key, _)| *key == requirement.key)
            .map(|(_, value)| value);
        requirement.accepts(own.or_else(|| {
            others
                .iter()
                .find_map(|labels| Some(labels.get(&requirement.key)?.as_str()))
        }))
    })
}

fn changed(price: f64, change: PriceChange) -> f64 {
    match change {
        PriceChange::Set(price) => price,
        PriceChange::Add(amount) => price + amount,
        PriceChange::Percent(percent) => price * (1.0 + percent / 100.0),
    }
    .max(0.0)
}
