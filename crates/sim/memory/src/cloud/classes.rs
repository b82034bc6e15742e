//! Resolves an EC2NodeClass without an account. The ids are made up from the selectors, so an
//! edited selector finds other ids.

use std::collections::BTreeMap;
use std::hash::Hasher;

use joiner_model::cloud::ResolvedClass;
use joiner_model::{
    CapacityReservation, Image, NodeClass, NodeClassSpec, NodeClassStatus, Requirement,
    SecurityGroup, Subnet, keys,
};
use rustc_hash::FxHasher;
use serde::{Deserialize, Serialize};

use super::SimCloud;

/// The saved state from which classes are resolved.
#[derive(Default, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", default)]
pub struct Classes {
    /// The spec and status of each class that a real account has resolved.
    known: BTreeMap<String, (NodeClassSpec, NodeClassStatus)>,
    /// The capacity reservations with their slots, by id.
    reservations: BTreeMap<String, (CapacityReservation, u32)>,
    image_releases: u32,
}

pub fn digest(value: &impl Serialize) -> u64 {
    let mut hasher = FxHasher::default();
    hasher.write(&serde_json::to_vec(value).unwrap_or_default());
    hasher.finish()
}

fn made_up_id(prefix: &str, from: &impl Serialize) -> String {
    format!("{prefix}-{:017x}", digest(from))
}

pub fn placement_group(class: &NodeClass) -> Option<String> {
    let term = class.spec.placement_group_selector.as_ref()?;
    Some(term.id.clone().unwrap_or_else(|| made_up_id("pg", term)))
}

impl SimCloud {
    /// Keeps answering with the status that this class has, for as long as its selectors stay the
    /// same.
    pub fn assume(&mut self, class: &NodeClass) {
        self.state.classes.known.insert(
            class.name.clone(),
            (class.spec.clone(), class.status.clone()),
        );
    }

    /// Adds a capacity reservation. A class finds it by its id, or by any term that has no id.
    pub fn add_reservation(&mut self, reservation: CapacityReservation, slots: u32) {
        self.state
            .classes
            .reservations
            .insert(reservation.id.clone(), (reservation, slots));
    }

    /// Gives another image to each class that pins neither an id nor a version.
    pub fn release_image(&mut self) {
        self.state.classes.image_releases += 1;
    }

    pub(super) fn free_slots(&self, id: &str) -> u32 {
        let taken = self
            .running()
            .filter(|machine| machine.instance.reservation_id.as_deref() == Some(id))
            .count();
        self.state
            .classes
            .reservations
            .get(id)
            .map_or(0, |(_, slots)| slots.saturating_sub(taken as u32))
    }

    pub(crate) fn resolve(&self, class: &NodeClass) -> ResolvedClass {
        let spec = &class.spec;
        let profile = || format!("simulated_{}", digest(&(&class.name, &spec.role)));
        let mut status = NodeClassStatus {
            subnets: self.subnets(spec),
            security_groups: security_groups(spec),
            amis: self.images(class),
            instance_profile: Some(spec.instance_profile.clone().unwrap_or_else(profile)),
            capacity_reservations: self.reservations(spec),
            ..NodeClassStatus::default()
        };
        self.keep_known(class, &mut status);
        let ids = status.capacity_reservations.iter().map(|held| &held.id);
        let free_slots = ids.map(|id| (id.clone(), self.free_slots(id))).collect();
        ResolvedClass {
            status,
            free_slots,
            placement_group_id: placement_group(class),
            ..ResolvedClass::default()
        }
    }

    fn keep_known(&self, class: &NodeClass, status: &mut NodeClassStatus) {
        fn keep<T: Clone>(unchanged: bool, known: &[T], part: &mut Vec<T>) {
            if unchanged && !known.is_empty() {
                *part = known.to_vec();
            }
        }
        let Some((old, known)) = self.state.classes.known.get(&class.name) else {
            return;
        };
        let new = &class.spec;
        keep(
            old.subnet_selector_terms == new.subnet_selector_terms,
            &known.subnets,
            &mut status.subnets,
        );
        let same_groups = old.security_group_selector_terms == new.security_group_selector_terms;
        keep(
            same_groups,
            &known.security_groups,
            &mut status.security_groups,
        );
        let same_images =
            old.ami_selector_terms == new.ami_selector_terms && self.image_release(class) == 0;
        keep(same_images, &known.amis, &mut status.amis);
        let same_reservations =
            old.capacity_reservation_selector_terms == new.capacity_reservation_selector_terms;
        keep(
            same_reservations,
            &known.capacity_reservations,
            &mut status.capacity_reservations,
        );
        if (&old.role, &old.instance_profile) == (&new.role, &new.instance_profile)
            && known.instance_profile.is_some()
        {
            status.instance_profile.clone_from(&known.instance_profile);
        }
    }

    fn subnets(&self, spec: &NodeClassSpec) -> Vec<Subnet> {
        let subnet = |zone: &String| Subnet {
            id: made_up_id("subnet", &(&spec.subnet_selector_terms, zone)),
            zone: zone.clone(),
            zone_id: self.catalog.zone_ids.get(zone).cloned(),
        };
        self.zones.iter().map(subnet).collect()
    }

    fn image_release(&self, class: &NodeClass) -> u32 {
        let pinned = class
            .alias()
            .is_some_and(|(_, version)| version != "latest")
            || class
                .spec
                .ami_selector_terms
                .iter()
                .any(|term| term.id.is_some());
        if pinned {
            0
        } else {
            self.state.classes.image_releases
        }
    }

    fn images(&self, class: &NodeClass) -> Vec<Image> {
        let source = (&class.spec.ami_selector_terms, self.image_release(class));
        let image = |arch: &&str| Image {
            id: made_up_id("ami", &(source, arch)),
            name: format!("simulated-{}-{arch}", class.family()),
            requirements: vec![Requirement::equals(keys::ARCH, arch)],
            ..Image::default()
        };
        let architectures: &[&str] = if class.family().is_windows() {
            &["amd64"]
        } else {
            &["amd64", "arm64"]
        };
        architectures.iter().map(image).collect()
    }

    fn reservations(&self, spec: &NodeClassSpec) -> Vec<CapacityReservation> {
        let terms = &spec.capacity_reservation_selector_terms;
        let all = self
            .state
            .classes
            .reservations
            .values()
            .map(|(held, _)| held);
        all.filter(|held| {
            terms
                .iter()
                .any(|term| term.id.as_ref().is_none_or(|id| *id == held.id))
        })
        .cloned()
        .collect()
    }
}

fn security_groups(spec: &NodeClassSpec) -> Vec<SecurityGroup> {
    let terms = &spec.security_group_selector_terms;
    vec![SecurityGroup {
        id: made_up_id("sg", terms),
        name: "simulated".into(),
    }]
}
