//! Brings the objects together, since much of what a manifest means depends on the others.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use joiner_model::{CapacityBuffer, DaemonSet, Labels, Object, Owner, Pod, PodSpec, Settings};

use super::locate::Origin;
use super::{Entry, Options, Remarks};
use crate::Problem;
use crate::admission::Admission;
use crate::convert::{self, Draft, Identity, Record};
use crate::interner::Interner;

/// The objects so far, and what is needed to complete the rest.
#[derive(Default)]
pub(super) struct World {
    pub options: Options,
    pub settings: Settings,
    configured: bool,
    admission: Admission,
    specs: Interner<PodSpec>,
    pub owners: Interner<Owner>,
    pub objects: Vec<Object>,
    pub default_storage_class: Option<String>,
    /// Claims that exist or will, whether or not the input shows them: namespace, name and storage class.
    pub implied_claims: Vec<(String, String, Option<String>)>,
    /// By kind and name. Each is warned of once.
    missing_classes: HashSet<(&'static str, String)>,
    pub remarks: Remarks,
}

/// The records that depend on others.
#[derive(Default)]
pub(super) struct Sorted {
    pub pods: Vec<Arc<Pod>>,
    pub workloads: Vec<Entry<Box<convert::WorkloadDraft>>>,
    /// By namespace and target.
    pub autoscalers: HashMap<(String, Owner), convert::Autoscaler>,
    pub buffers: Vec<Entry<Arc<CapacityBuffer>>>,
    pub pools: Vec<convert::PoolDraft>,
}

impl World {
    pub fn new(options: Options, specs: Interner<PodSpec>, owners: Interner<Owner>, remarks: Remarks) -> Self {
        Self { settings: options.flags.clone(), options, specs, owners, remarks, ..Self::default() }
    }

    pub fn sort(&mut self, entries: Vec<Entry>) -> Sorted {
        for Entry { identity, record, .. } in &entries {
            if let Record::Rule(rule) = record {
                self.admission.insert(&identity.namespace, &identity.name, rule.clone());
            }
        }
        let mut sorted = Sorted::default();
        for Entry { origin, identity, record } in entries {
            let namespace = identity.namespace.clone();
            let name = identity.name.clone();
            match record {
                Record::Plain(Object::Pod(pod)) => sorted.pods.push(pod),
                Record::Plain(Object::CapacityBuffer(record)) => {
                    sorted.buffers.push(Entry { origin, identity, record })
                }
                Record::Plain(object) => self.objects.push(object),
                Record::Pod(pod) => {
                    self.check_classes(&origin, &identity, &pod.draft);
                    self.imply_claims(&namespace, &name, &pod.draft.volumes.ephemeral);
                    let admit = |draft| self.admission.admit(&namespace, draft);
                    sorted.pods.push(pod.finish(admit, &mut self.specs, &mut self.owners));
                }
                Record::Workload(record) => sorted.workloads.push(Entry { origin, identity, record }),
                Record::DaemonSet(draft) => {
                    let spec = self.admit(&origin, &identity, *draft);
                    self.objects.push(Object::DaemonSet(DaemonSet { namespace, name, spec }));
                }
                Record::PodTemplate(draft) => {
                    let spec = self.admit(&origin, &identity, *draft);
                    self.objects.push(Object::PodTemplate { namespace, name, spec });
                }
                Record::Autoscaler(it) => drop(sorted.autoscalers.insert((namespace, it.target.clone()), it)),
                Record::DefaultStorageClass(object) => {
                    self.default_storage_class = Some(name);
                    self.objects.push(object);
                }
                Record::Pool(pool) => sorted.pools.push(*pool),
                Record::ForeignClaim(claim) => self.objects.push(Object::NodeClaim(Arc::new(*claim))),
                Record::Config(data) => self.configure(origin, &identity, &data),
                Record::Rule(_) | Record::Skipped => {}
            }
        }
        sorted
    }

    fn configure(&mut self, origin: Origin, identity: &Identity, data: &Labels) {
        if std::mem::replace(&mut self.configured, true) {
            let problem = Problem::new("another namespace has a ConfigMap of this name too; this one counts");
            self.remarks.warnings.push((origin, identity.blame(problem)));
        }
        self.settings = convert::configured(&self.options.flags, data);
    }

    pub fn admit(&mut self, origin: &Origin, identity: &Identity, draft: Draft) -> Arc<PodSpec> {
        self.check_classes(origin, identity, &draft);
        self.specs.share(self.admission.admit(&identity.namespace, draft))
    }

    fn check_classes(&mut self, origin: &Origin, identity: &Identity, draft: &Draft) {
        for (kind, name) in self.admission.missing(draft) {
            if self.missing_classes.insert((kind, name.to_owned())) {
                let problem =
                    Problem::new(format_args!("{kind} {name} is not in the input, so its pods are planned without it"));
                self.remarks.warnings.push((origin.clone(), identity.blame(problem)));
            }
        }
    }
}
