//! Volumes, as far as they decide where a pod can run.

use std::collections::BTreeMap;

use crate::Selector;

/// The cluster's PersistentVolumeClaims, PersistentVolumes and StorageClasses.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct Storage {
    /// The keys are `namespace/name`.
    pub claims: BTreeMap<String, VolumeClaim>,
    pub volumes: BTreeMap<String, Volume>,
    pub classes: BTreeMap<String, StorageClass>,
}

/// A PersistentVolumeClaim.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct VolumeClaim {
    pub volume_name: Option<String>,
    pub class_name: Option<String>,
    pub lost: bool,
    pub deleting: bool,
    /// Whether only kube-scheduler may bind its pods, as it must those of a `ReadWriteOncePod` claim.
    pub needs_scheduler: bool,
}

/// A PersistentVolume.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct Volume {
    /// The CSI driver. An in-tree volume that has migrated to a driver has it too.
    pub driver: Option<String>,
    /// The terms of its node affinity, of which one must hold. With none, any node will do.
    pub node_terms: Vec<Selector>,
    /// Whether only kube-scheduler may bind its pods, as it must those of a local volume.
    pub needs_scheduler: bool,
}

/// A StorageClass, which decides where an unbound claim's volume can be created.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct StorageClass {
    /// The volume that the class would create, from its provisioner and `allowedTopologies`.
    pub volume: Volume,
    pub waits_for_consumer: bool,
}

/// What a PersistentVolumeClaim demands of a node.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Mount<'a> {
    pub volume: &'a Volume,
    pub bound: bool,
    /// Whether only kube-scheduler may bind the pod. It alone can have a volume provisioned.
    pub needs_scheduler: bool,
}

/// Why a pod with this PersistentVolumeClaim can run on no node. Each message continues "its claim
/// NAME".
#[derive(Debug, Clone, PartialEq, Eq, Hash, thiserror::Error)]
pub enum ClaimProblem {
    #[error("does not exist")]
    Missing,
    #[error("is being deleted")]
    Deleting,
    #[error("has lost its volume")]
    Lost,
    #[error("is bound to volume {0}, which does not exist")]
    VolumeMissing(String),
    #[error("is unbound and has no storage class")]
    NoClass,
    #[error("needs storage class {0}, which does not exist")]
    ClassMissing(String),
    #[error("is still unbound, and its storage class {0} binds without waiting for a node")]
    BindsImmediately(String),
}

impl Storage {
    pub fn mount(&self, namespace: &str, claim_name: &str) -> Result<Mount<'_>, ClaimProblem> {
        let claim = self
            .claims
            .get(&format!("{namespace}/{claim_name}"))
            .ok_or(ClaimProblem::Missing)?;
        if claim.deleting {
            return Err(ClaimProblem::Deleting);
        }
        if claim.lost {
            return Err(ClaimProblem::Lost);
        }
        if let Some(name) = &claim.volume_name {
            let volume = self
                .volumes
                .get(name)
                .ok_or_else(|| ClaimProblem::VolumeMissing(name.clone()))?;
            return Ok(Mount {
                volume,
                bound: true,
                needs_scheduler: claim.needs_scheduler || volume.needs_scheduler,
            });
        }
        let name = claim.class_name.as_ref().ok_or(ClaimProblem::NoClass)?;
        let class = self
            .classes
            .get(name)
            .ok_or_else(|| ClaimProblem::ClassMissing(name.clone()))?;
        if !class.waits_for_consumer {
            return Err(ClaimProblem::BindsImmediately(name.clone()));
        }
        Ok(Mount {
            volume: &class.volume,
            bound: false,
            needs_scheduler: true,
        })
    }
}
