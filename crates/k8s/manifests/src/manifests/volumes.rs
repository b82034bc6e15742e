//! Adds the claims that workloads would make, and the storage and DeviceClasses that a cluster would
//! have and manifests leave out.

use std::collections::{BTreeSet, HashSet};

use joiner_model::{Accelerator, Object, StorageClass, Volume, keys};

use super::resolver::Resolver;

/// The name of the default StorageClass that is assumed. No real object can have this name.
const ASSUMED_DEFAULT: &str = "(default)";

impl Resolver {
    pub fn resolve_volumes(&mut self) {
        let mut claims = HashSet::new();
        let mut volumes = HashSet::new();
        let mut classes = HashSet::new();
        for object in &self.objects {
            match object {
                Object::VolumeClaim {
                    namespace, name, ..
                } => claims.insert((namespace.clone(), name.clone())),
                Object::Volume { name, .. } => volumes.insert(name.clone()),
                Object::StorageClass { name, .. } => classes.insert(name.clone()),
                _ => continue,
            };
        }
        for (namespace, name, claim) in std::mem::take(&mut self.implied_claims) {
            if claims.insert((namespace.clone(), name.clone())) {
                self.objects.push(Object::VolumeClaim {
                    namespace,
                    name,
                    claim,
                });
            }
        }
        let assumed = if self.options.complete {
            None
        } else {
            Some(ASSUMED_DEFAULT.to_owned())
        };
        let default = self.default_storage_class.clone().or(assumed);
        let mut missing_volumes = BTreeSet::new();
        let mut missing_classes = BTreeSet::new();
        for object in &mut self.objects {
            let Object::VolumeClaim { claim, .. } = object else {
                continue;
            };
            claim.class_name = claim
                .class_name
                .take()
                .or_else(|| default.clone())
                .filter(|name| !name.is_empty());
            match &claim.volume_name {
                Some(volume) if volumes.contains(volume) => {}
                Some(volume) => {
                    missing_volumes.insert(volume.clone());
                }
                None => missing_classes.extend(
                    claim
                        .class_name
                        .clone()
                        .filter(|class| !classes.contains(class)),
                ),
            }
        }
        if !self.options.complete {
            self.assume(missing_volumes, missing_classes);
            self.assume_device_classes();
        }
    }

    /// A driver's chart brings its DeviceClass, so files with claims seldom have one.
    fn assume_device_classes(&mut self) {
        let is_claim = |object: &Object| {
            matches!(
                object,
                Object::ResourceClaim { .. } | Object::ResourceClaimTemplate { .. }
            )
        };
        if !self.objects.iter().any(is_claim) {
            return;
        }
        for accelerator in Accelerator::ALL {
            let name = accelerator.driver().to_owned();
            let class = Object::DeviceClass { name };
            if !self.objects.contains(&class) {
                self.objects.push(class);
            }
        }
    }

    fn assume(&mut self, volumes: BTreeSet<String>, classes: BTreeSet<String>) {
        let volume = || Volume {
            driver: Some(keys::EBS_DRIVER.to_owned()),
            ..Volume::default()
        };
        if let Some(first) = volumes.first() {
            let others = if volumes.len() > 1 {
                format!(" (nor are {} more)", volumes.len() - 1)
            } else {
                String::new()
            };
            self.diagnostics.notes.push(format!(
                "PersistentVolume {first} is not in the input{others}; assuming EBS in any zone"
            ));
        }
        self.objects
            .extend(volumes.into_iter().map(|name| Object::Volume {
                name,
                volume: volume(),
            }));
        for name in classes {
            let missing = match name.as_str() {
                ASSUMED_DEFAULT => "the input has no default StorageClass".to_owned(),
                name => format!("StorageClass {name} is not in the input"),
            };
            self.diagnostics.notes.push(format!(
                "{missing}; assuming EBS volumes that are made in their pod's zone"
            ));
            let class = StorageClass {
                volume: volume(),
                waits_for_consumer: true,
            };
            self.objects.push(Object::StorageClass { name, class });
        }
    }
}
