//! Resolves the objects against one another, since much of what a manifest means depends on the
//! others.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use joiner_model::{
    CapacityBuffer, DaemonSet, Labels, Object, Owner, Pod, PodSpec, Settings, VolumeClaim,
};

use super::locate::Origin;
use super::{Diagnostics, Entry, Options};
use crate::InputProblem;
use crate::admission::Admission;
use crate::convert::{self, Converted, ObjectId, PodSpecDraft};
use crate::interner::Interner;

/// The finished objects so far, and what is needed to finish the rest.
#[derive(Default)]
pub(super) struct Resolver {
    pub options: Options,
    pub settings: Settings,
    configured: bool,
    admission: Admission,
    specs: Interner<PodSpec>,
    pub owners: Interner<Owner>,
    pub objects: Vec<Object>,
    pub default_storage_class: Option<String>,
    /// The claims that exist or will, whether or not the input shows them, each with its namespace
    /// and name.
    pub implied_claims: Vec<(String, String, VolumeClaim)>,
    /// The kind and name of each missing PriorityClass and RuntimeClass, so that each gets one
    /// warning.
    missing_classes: HashSet<(&'static str, String)>,
    pub diagnostics: Diagnostics,
}

/// The records that depend on others.
#[derive(Default)]
pub(super) struct Unresolved {
    pub pods: Vec<Arc<Pod>>,
    pub workloads: Vec<Entry<Box<convert::WorkloadDraft>>>,
    /// The autoscalers, by namespace and target.
    pub autoscalers: HashMap<(String, Owner), convert::Autoscaler>,
    pub buffers: Vec<Entry<Arc<CapacityBuffer>>>,
    pub pools: Vec<convert::PoolDraft>,
}

impl Resolver {
    pub fn new(
        options: Options,
        specs: Interner<PodSpec>,
        owners: Interner<Owner>,
        diagnostics: Diagnostics,
    ) -> Self {
        Self {
            settings: options.flags.clone(),
            options,
            specs,
            owners,
            diagnostics,
            ..Self::default()
        }
    }

    /// Finishes the objects that need nothing but admission, and returns the others.
    pub fn partition(&mut self, entries: Vec<Entry>) -> Unresolved {
        for Entry {
            identity, record, ..
        } in &entries
        {
            if let Converted::Admission(rule) = record {
                self.admission
                    .insert(&identity.namespace, &identity.name, rule.clone());
            }
        }
        let mut unresolved = Unresolved::default();
        for Entry {
            origin,
            identity,
            record,
        } in entries
        {
            let namespace = identity.namespace.clone();
            let name = identity.name.clone();
            match record {
                Converted::Plain(Object::Pod(pod)) => unresolved.pods.push(pod),
                Converted::Plain(Object::CapacityBuffer(record)) => {
                    unresolved.buffers.push(Entry {
                        origin,
                        identity,
                        record,
                    })
                }
                Converted::Plain(object) => self.objects.push(object),
                Converted::Pod(mut pod) => {
                    pod.pod.never_preempts = self.admission.never_preempts(&pod.draft);
                    self.check_classes(&origin, &identity, &pod.draft);
                    self.imply_claims(&namespace, &name, &pod.draft.volumes.ephemeral);
                    let admit = |draft| self.admission.admit(&namespace, draft);
                    unresolved
                        .pods
                        .push(pod.finish(admit, &mut self.specs, &mut self.owners));
                }
                Converted::Workload(record) => unresolved.workloads.push(Entry {
                    origin,
                    identity,
                    record,
                }),
                Converted::DaemonSet(draft) => {
                    let spec = self.admit(&origin, &identity, *draft);
                    self.objects.push(Object::DaemonSet(DaemonSet {
                        namespace,
                        name,
                        spec,
                    }));
                }
                Converted::PodTemplate(draft) => {
                    let spec = self.admit(&origin, &identity, *draft);
                    self.objects.push(Object::PodTemplate {
                        namespace,
                        name,
                        spec,
                    });
                }
                Converted::Autoscaler(it) => {
                    unresolved
                        .autoscalers
                        .insert((namespace, it.target.clone()), it);
                }
                Converted::DefaultStorageClass(object) => {
                    self.default_storage_class = Some(name);
                    self.objects.push(object);
                }
                Converted::Pool(pool) => unresolved.pools.push(*pool),
                Converted::ForeignClaim(claim) => {
                    self.objects.push(Object::NodeClaim(Arc::new(*claim)))
                }
                Converted::Config(data) => self.configure(origin, &identity, &data),
                Converted::Admission(_) | Converted::Skipped => {}
            }
        }
        unresolved
    }

    fn configure(&mut self, origin: Origin, identity: &ObjectId, data: &Labels) {
        if std::mem::replace(&mut self.configured, true) {
            let problem = InputProblem::new(
                "another namespace has a ConfigMap of this name too; this one counts",
            );
            self.diagnostics
                .warnings
                .push((origin, identity.attribute(problem)));
        }
        self.settings = convert::configured(&self.options.flags, data);
    }

    pub fn admit(
        &mut self,
        origin: &Origin,
        identity: &ObjectId,
        draft: PodSpecDraft,
    ) -> Arc<PodSpec> {
        self.check_classes(origin, identity, &draft);
        self.specs
            .share(self.admission.admit(&identity.namespace, draft))
    }

    pub fn never_preempts(&self, draft: &PodSpecDraft) -> bool {
        self.admission.never_preempts(draft)
    }

    fn check_classes(&mut self, origin: &Origin, identity: &ObjectId, draft: &PodSpecDraft) {
        for (kind, name) in self.admission.missing(draft) {
            if self.missing_classes.insert((kind, name.to_owned())) {
                let problem = InputProblem::new(format_args!(
                    "{kind} {name} is not in the input, so its pods are planned without it"
                ));
                self.diagnostics
                    .warnings
                    .push((origin.clone(), identity.attribute(problem)));
            }
        }
    }
}
