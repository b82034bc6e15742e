//! Resolves a catalogue into the instance types and offerings that one EC2NodeClass can launch.

use std::collections::BTreeMap;

use joiner_model::{
    CapacityReservation, CapacityType, Catalog, CatalogEntry, Caveat, ImageFamily, InstanceType,
    NodeClass, NodeOverlay, NodePool, Offering, Reservation, Settings, keys,
};

use crate::{DiscoveredCapacity, allocatable, architecture, devices, labels, overlay, tenancy};

/// A capacity reservation is already paid for, so it is priced at this share of on-demand. The
/// price is not zero, so that smaller types still sort first.
const RESERVED_PRICE_SHARE: f64 = 1e-7;
/// The USD an hour for each vCPU by which a reservation is ranked if its type has no on-demand
/// price. Such types are mostly the largest accelerated ones, which are sold only as Capacity Blocks.
const UNPRICED_VCPU: f64 = 0.5;

/// Everything that an instance type depends on, apart from the catalogue and the node class.
#[derive(Debug, Clone, Copy)]
pub struct InstanceTypeInputs<'a> {
    pub settings: &'a Settings,
    /// The overlays to apply. The caller checks the feature gate.
    pub overlays: &'a [NodeOverlay],
    pub observed: &'a DiscoveredCapacity,
    /// The pool matters only if [`crate::depends_on_pool`] says so.
    pub pool: Option<&'a NodePool>,
    /// Whether the types are bought as Dedicated Instances.
    pub dedicated: bool,
    /// The strategy of the class's placement group, which only the cloud knows.
    pub placement_strategy: Option<&'a str>,
}

impl<'a> InstanceTypeInputs<'a> {
    pub fn new(settings: &'a Settings) -> Self {
        static NOTHING: DiscoveredCapacity = DiscoveredCapacity::new();
        Self {
            settings,
            overlays: &[],
            observed: &NOTHING,
            pool: None,
            dedicated: false,
            placement_strategy: None,
        }
    }
}

/// Returns the instance types that `class` can launch, in the catalogue's order.
///
/// The subnets and AMIs in the class's status narrow them down, and a class without a status may
/// use every zone. Reservations have no free slots here, because only the caller knows how many are
/// left.
pub fn instance_types(
    catalog: &Catalog,
    class: &NodeClass,
    inputs: &InstanceTypeInputs,
) -> Vec<InstanceType> {
    let windows_prices = class.family().is_windows() && has_windows_prices(catalog);
    let resolver = Resolver {
        catalog,
        class,
        settings: inputs.settings,
        own_disks: class.disks().len(),
        windows_prices,
        placement_strategy: inputs.placement_strategy,
    };
    let only_arch = architecture::only_named(class);
    let mut types: Vec<_> = catalog
        .types
        .iter()
        .filter(|entry| only_arch.is_none_or(|arch| arch == entry.arch))
        .filter_map(|entry| resolver.instance_type(entry))
        .collect();
    if inputs.dedicated {
        tenancy::dedicate(&mut types);
    }
    inputs.observed.correct(class, &mut types);
    if !inputs.overlays.is_empty() {
        overlay::apply(inputs.overlays, &class.name, inputs.pool, &mut types);
    }
    types
}

/// Returns the catalogue's own caveats. If one of `classes` runs Windows and there are no Windows
/// prices, it adds that Linux prices stand in for them.
pub fn caveats<'a>(
    catalog: &Catalog,
    mut classes: impl Iterator<Item = &'a NodeClass>,
) -> Vec<Caveat> {
    let mut caveats = catalog.caveats.clone();
    let is_covered = caveats.iter().any(Caveat::covers_windows_prices);
    if !is_covered
        && !has_windows_prices(catalog)
        && classes.any(|class| class.family().is_windows())
    {
        caveats.push(Caveat::NoWindowsPrices);
    }
    caveats
}

fn has_windows_prices(catalog: &Catalog) -> bool {
    catalog
        .types
        .iter()
        .any(|entry| entry.windows_on_demand.is_some())
}

/// Resolves catalogue entries for one node class.
struct Resolver<'a> {
    catalog: &'a Catalog,
    class: &'a NodeClass,
    settings: &'a Settings,
    own_disks: usize,
    /// The class runs Windows, and the catalogue says which types are sold with it.
    windows_prices: bool,
    placement_strategy: Option<&'a str>,
}

impl Resolver<'_> {
    fn instance_type(&self, entry: &CatalogEntry) -> Option<InstanceType> {
        let family = self.class.family();
        let status = &self.class.status;
        let labels = labels::labels(entry, &self.catalog.region, family);
        let boots = self.supports_class(entry)
            && self.supports_placement(entry)
            && runs_family(entry, family)
            && (status.amis.is_empty() || status.image_for(&labels).is_some());
        let offerings = self.offerings(entry);
        if !boots || offerings.is_empty() {
            return None;
        }
        let capacity = allocatable::capacity(entry, self.class, self.settings);
        Some(InstanceType {
            name: entry.name.clone(),
            labels,
            allocatable: allocatable::allocatable(entry, self.class, &capacity),
            capacity,
            volume_limits: BTreeMap::from([(
                keys::EBS_DRIVER.into(),
                devices::ebs_attachments(entry, self.own_disks),
            )]),
            burst: devices::burst(entry, family),
            capacity_overlaid: false,
            offerings,
        })
    }

    /// Returns whether EC2 accepts the class's CPU options and network interfaces for this type.
    fn supports_class(&self, entry: &CatalogEntry) -> bool {
        let spec = &self.class.spec;
        let nested = spec.cpu_options.nested_virtualization.as_deref() == Some("enabled");
        let last_card = spec
            .network_interfaces
            .iter()
            .map(|interface| i64::from(interface.network_card_index))
            .max();
        let efa_only = spec
            .network_interfaces
            .iter()
            .filter(|interface| interface.is_efa_only())
            .count();
        let mut on_first_card = spec
            .network_interfaces
            .iter()
            .filter(|interface| interface.network_card_index == 0);
        // A catalogue that does not count network cards does not count EFA interfaces either.
        !(nested && entry.nested_virtualization == Some(false))
            && (spec.connection_tracking.is_none() || may_be_nitro(entry))
            && on_first_card
                .all(|interface| i64::from(interface.device_index) < entry.max_enis.into())
            && entry.network_cards.is_none_or(|cards| {
                last_card < Some(cards.into()) && efa_only <= entry.efa_interfaces as usize
            })
    }

    fn supports_placement(&self, entry: &CatalogEntry) -> bool {
        self.placement_strategy
            .zip(entry.placement_strategies.as_ref())
            .is_none_or(|(wanted, supported)| supported.iter().any(|one| one == wanted))
    }

    fn offerings(&self, entry: &CatalogEntry) -> Vec<Offering> {
        let (on_demand, spot) = match (self.windows_prices, entry.windows_on_demand) {
            (true, Some(price)) => (price, &entry.windows_spot),
            (true, None) => return Vec::new(),
            (false, _) => (entry.on_demand, &entry.spot),
        };
        let list_price = if on_demand > 0.0 {
            on_demand
        } else {
            f64::from(entry.vcpus) * UNPRICED_VCPU
        };
        let subnets = &self.class.status.subnets;
        let mut offerings = Vec::new();
        for zone in &entry.zones {
            let subnet = subnets.iter().find(|subnet| subnet.zone == *zone);
            if subnet.is_none() && !subnets.is_empty() {
                continue;
            }
            let zone_id = subnet
                .and_then(|subnet| subnet.zone_id.as_ref())
                .or_else(|| self.catalog.zone_ids.get(zone));
            let offering = |capacity_type, price, reservation| Offering {
                zone: zone.clone(),
                zone_id: zone_id.cloned(),
                capacity_type,
                price,
                price_overlaid: false,
                reservation,
            };
            let prices = [
                (CapacityType::OnDemand, Some(&on_demand)),
                (CapacityType::Spot, spot.get(zone)),
            ];
            for (capacity_type, price) in prices {
                offerings.extend(
                    price
                        .filter(|price| **price > 0.0)
                        .map(|price| offering(capacity_type, *price, None)),
                );
            }
            offerings.extend(self.reservations(entry, zone).map(|held| {
                offering(
                    CapacityType::Reserved,
                    list_price * RESERVED_PRICE_SHARE,
                    Some(Box::new(reservation(held))),
                )
            }));
        }
        offerings
    }

    fn reservations(
        &self,
        entry: &CatalogEntry,
        zone: &str,
    ) -> impl Iterator<Item = &CapacityReservation> {
        self.class
            .status
            .capacity_reservations
            .iter()
            .filter(move |held| {
                self.settings.gates.reserved_capacity
                    && held.instance_type == entry.name
                    && held.availability_zone == zone
                    && held.state != "expiring"
            })
    }
}

/// Returns whether an AMI family boots on a type. AL2023 needs Armv8.2, which the first Graviton
/// processor lacks.
fn runs_family(entry: &CatalogEntry, family: ImageFamily) -> bool {
    match family {
        ImageFamily::Al2023 => !entry.name.starts_with("a1."),
        _ => !family.is_windows() || entry.arch == "amd64",
    }
}

/// Returns whether a type runs on the Nitro hypervisor, for all that the catalogue says. A missing
/// hypervisor may only be unknown, so bare metal goes by its name.
fn may_be_nitro(entry: &CatalogEntry) -> bool {
    match &entry.hypervisor {
        Some(hypervisor) => hypervisor == "nitro",
        None => !entry.name.contains("metal"),
    }
}

fn reservation(held: &CapacityReservation) -> Reservation {
    let kind = if held.reservation_type.is_empty() {
        "default"
    } else {
        &held.reservation_type
    };
    Reservation {
        id: held.id.clone(),
        kind: kind.to_owned(),
        interruptible: held.interruptible,
        free_slots: 0,
    }
}
