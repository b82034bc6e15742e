//! Turns the objects of a running cluster into records, one event at a time.

use std::collections::BTreeMap;
use std::sync::Arc;

use joiner_model::{DaemonSet, Kind, Object, ObjectKey, Owner, PodSpec, Settings};
use serde_json::Value;

use crate::admission::Admission;
use crate::convert::{self, Converted, ObjectId, PodSpecDraft};
use crate::interner::Interner;
use crate::problem::Result;
use crate::{InputProblem, Resource};

/// Turns watched objects into records. All watches share one decoder, because a LimitRange changes
/// what a DaemonSet's pods will request.
#[derive(Debug, Default)]
pub struct Decoder {
    flags: Settings,
    admission: Admission,
    /// The DaemonSets' templates before admission, by namespace and name.
    daemon_sets: BTreeMap<(String, String), PodSpecDraft>,
    specs: Interner<PodSpec>,
    owners: Interner<Owner>,
}

/// The records that one object changes. With neither records nor an error, the object is of no
/// concern or changed nothing.
#[derive(Debug, Default)]
pub struct Decoded {
    pub objects: Vec<Object>,
    pub warnings: Vec<InputProblem>,
    pub error: Option<InputProblem>,
    /// This record's object can no longer be read, and the record must be dropped. Pods that need
    /// it are then neither bound nor moved.
    pub withdrawn: Option<ObjectKey>,
}

impl Decoder {
    /// `flags` are the settings from the command line, which the ConfigMap overrides.
    pub fn new(flags: Settings) -> Self {
        Self {
            flags,
            ..Self::default()
        }
    }

    /// Reads an object as the API server sends it. The kind is an argument because the items of a
    /// list do not name theirs.
    pub fn apply(&mut self, kind: &str, object: &Value) -> Decoded {
        let Some(resource) = Resource::named(kind) else {
            return Decoded::default();
        };
        let identity = ObjectId::of(resource, object, "default");
        let mut warnings = Vec::new();
        let (objects, error) = match convert_leniently(&identity, object, &mut warnings) {
            Ok(record) => (self.objects(&identity, record), None),
            Err(problem) => (Vec::new(), Some(identity.attribute(*problem))),
        };
        let is_claimed_by_pods = matches!(
            resource.record,
            Some(
                Kind::VolumeClaim
                    | Kind::Volume
                    | Kind::StorageClass
                    | Kind::ResourceClaim
                    | Kind::ResourceSlice
                    | Kind::DeviceClass
            )
        );
        Decoded {
            objects,
            withdrawn: (resource.key(&identity.namespace, &identity.name))
                .filter(|_| is_claimed_by_pods && error.is_some()),
            warnings: warnings
                .into_iter()
                .map(|problem| identity.attribute(problem))
                .collect(),
            error,
        }
    }

    /// Forgets an object, and returns the other records that change because it is gone.
    pub fn delete(&mut self, kind: &str, namespace: &str, name: &str) -> Vec<Object> {
        match kind {
            "ConfigMap" if name == joiner_model::CONFIG_MAP => {
                vec![Object::Settings(Arc::new(self.flags.clone()))]
            }
            "DaemonSet" => {
                self.daemon_sets
                    .remove(&(namespace.to_owned(), name.to_owned()));
                Vec::new()
            }
            "LimitRange" | "PriorityClass" | "RuntimeClass" => {
                self.admission.remove(kind, namespace, name);
                self.daemon_sets_in(namespace)
            }
            _ => Vec::new(),
        }
    }

    fn objects(&mut self, identity: &ObjectId, record: Converted) -> Vec<Object> {
        let namespace = identity.namespace.clone();
        let name = identity.name.clone();
        let object = match record {
            Converted::Plain(object) | Converted::DefaultStorageClass(object) => object,
            Converted::Pod(pod) => {
                Object::Pod(pod.finish(PodSpecDraft::into_spec, &mut self.specs, &mut self.owners))
            }
            Converted::Workload(mut workload) => {
                workload.record.template = self.admit(&namespace, workload.template);
                Object::Workload(Arc::new(workload.record))
            }
            Converted::PodTemplate(draft) => Object::PodTemplate {
                spec: self.admit(&namespace, *draft),
                namespace,
                name,
            },
            Converted::DaemonSet(draft) => {
                self.daemon_sets
                    .insert((namespace.clone(), name.clone()), (*draft).clone());
                Object::DaemonSet(DaemonSet {
                    spec: self.admit(&namespace, *draft),
                    namespace,
                    name,
                })
            }
            Converted::Admission(rule) => {
                self.admission.insert(&namespace, &name, rule);
                return self.daemon_sets_in(&namespace);
            }
            Converted::Pool(pool) if pool.class_group == crate::resource::KARPENTER_AWS => {
                Object::NodePool(Arc::new(pool.record))
            }
            Converted::Config(config) => {
                Object::Settings(Arc::new(convert::configured(&self.flags, &config)))
            }
            Converted::Pool(_)
            | Converted::ForeignClaim(_)
            | Converted::Autoscaler(_)
            | Converted::Skipped => {
                return Vec::new();
            }
        };
        vec![object]
    }

    fn admit(&mut self, namespace: &str, draft: PodSpecDraft) -> Arc<PodSpec> {
        self.specs.share(self.admission.admit(namespace, draft))
    }

    /// Admits the DaemonSets of a namespace again, or those of all namespaces if `scope` is empty.
    fn daemon_sets_in(&mut self, scope: &str) -> Vec<Object> {
        let within = self
            .daemon_sets
            .iter()
            .filter(|((namespace, _), _)| scope.is_empty() || namespace == scope);
        let readmit = |((namespace, name), draft): (&(String, String), &PodSpecDraft)| {
            let spec = self
                .specs
                .share(self.admission.admit(namespace, draft.clone()));
            Object::DaemonSet(DaemonSet {
                namespace: namespace.clone(),
                name: name.clone(),
                spec,
            })
        };
        within.map(readmit).collect()
    }
}

/// Converts an object. For the kinds that must not vanish from view, it leaves out the fields that
/// cannot be read and marks the record: a node that seems gone would lose its instance, a
/// PodDisruptionBudget would protect nothing, and a DaemonSet would get no room.
fn convert_leniently(
    identity: &ObjectId,
    object: &Value,
    warnings: &mut Vec<InputProblem>,
) -> Result<Converted> {
    const MOST_FIELDS: usize = 32;
    const NEVER_ABSENT: [&str; 5] = [
        "Node",
        "NodeClaim",
        "Pod",
        "PodDisruptionBudget",
        "DaemonSet",
    ];
    let mut record = convert::convert(identity, object, warnings);
    if record.is_ok() || !NEVER_ABSENT.contains(&identity.resource.kind) {
        return record;
    }
    let mut object = object.clone();
    for _ in 0..MOST_FIELDS {
        let Err(problem) = &record else { break };
        if !remove(&mut object, &problem.field) {
            break;
        }
        warnings.push(InputProblem::at(
            &problem.field,
            format_args!("{}; ignored", problem.message),
        ));
        record = convert::convert(identity, &object, &mut Vec::new());
    }
    match &mut record {
        Ok(Converted::Pod(draft)) => {
            draft.pod.partly_read = true;
            // A field that was left out may be a scheduling rule.
            draft.pod.needs_scheduler = true;
        }
        Ok(Converted::Plain(Object::Node(node))) => Arc::make_mut(node).partly_read = true,
        Ok(Converted::Plain(Object::NodeClaim(claim))) => Arc::make_mut(claim).partly_read = true,
        Ok(Converted::Plain(Object::PodDisruptionBudget(pdb))) => {
            Arc::make_mut(pdb).partly_read = true
        }
        _ => {}
    }
    record
}

/// Removes the field at `path`, or else the nearest one that holds it.
fn remove(value: &mut Value, path: &str) -> bool {
    let path = path.trim_start_matches('.');
    match value {
        Value::Object(fields) => {
            let leads = |key: &&String| {
                path.strip_prefix(*key)
                    .is_some_and(|rest| rest.is_empty() || rest.starts_with(['.', '[']))
            };
            let Some(key) = fields
                .keys()
                .filter(leads)
                .max_by_key(|key| key.len())
                .cloned()
            else {
                return false;
            };
            remove(&mut fields[&key], &path[key.len()..]) || fields.remove(&key).is_some()
        }
        Value::Array(items) => {
            let Some((index, rest)) = path.strip_prefix('[').and_then(|path| path.split_once(']'))
            else {
                return false;
            };
            let Some(index) = index
                .parse()
                .ok()
                .filter(|index: &usize| *index < items.len())
            else {
                return false;
            };
            if !remove(&mut items[index], rest) {
                items.remove(index);
            }
            true
        }
        _ => false,
    }
}
