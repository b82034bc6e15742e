//! Pending pods that are alike.

use std::collections::BTreeMap;
use std::sync::Arc;

use itertools::Itertools;
use joiner_model::{Owner, Pod, PodSpec, Selector, Snapshot};

use crate::intern::Interner;

pub struct Cohort<'a> {
    pub sample: &'a Pod,
    pub spec: &'a PodSpec,
    pub volumes: Volumes<'a>,
    /// Why no node can help, whatever is on offer.
    pub obstacle: Option<String>,
    /// Places in the snapshot's pending pods.
    pub pods: Vec<usize>,
}

#[derive(Debug, Clone, Default, PartialEq, Eq, Hash)]
pub struct Volumes<'a> {
    /// For each volume that cares, the terms of which one must hold.
    pub node_terms: Vec<&'a [Selector]>,
    pub by_driver: BTreeMap<&'a str, u32>,
}

impl<'a> Volumes<'a> {
    fn of(snapshot: &'a Snapshot, pod: &Pod) -> Result<Self, String> {
        let mut volumes = Self::default();
        for claim in pod.volume_claims.iter().unique() {
            let mount = snapshot.storage.mount(&pod.namespace, claim);
            let volume = mount.map_err(|problem| format!("its volume claim {claim} {problem}"))?.volume;
            if !volume.node_terms.is_empty() {
                volumes.node_terms.push(&volume.node_terms);
            }
            if let Some(driver) = &volume.driver {
                *volumes.by_driver.entry(driver).or_default() += 1;
            }
        }
        Ok(volumes)
    }
}

/// Pods with the same answer belong to one workload. A bare pod is a workload of its own.
pub fn workload_of(pod: &Pod) -> (&str, Result<&Owner, &str>) {
    (&pod.namespace, pod.owner.as_deref().ok_or(pod.name.as_str()))
}

pub fn cohorts(snapshot: &Snapshot) -> Vec<Cohort<'_>> {
    let mut cohorts: Vec<Cohort> = Vec::new();
    let mut known = Interner::default();
    for (index, pod) in snapshot.pending.iter().enumerate() {
        let volumes = if pod.spec.resource_claims && snapshot.settings.ignore_resource_claims {
            Err("it has resource claims, and dynamic resource allocation is not planned for".to_owned())
        } else if pod.volume_claims.is_empty() {
            Ok(Volumes::default())
        } else {
            Volumes::of(snapshot, pod)
        };
        let number = known.intern((Arc::as_ptr(&pod.spec), &pod.namespace, pod.owner.as_deref(), volumes.clone()));
        if number == cohorts.len() {
            let obstacle = volumes.as_ref().err().cloned();
            let volumes = volumes.unwrap_or_default();
            cohorts.push(Cohort { sample: pod, spec: &pod.spec, volumes, obstacle, pods: Vec::new() });
        }
        cohorts[number].pods.push(index);
    }
    cohorts
}
