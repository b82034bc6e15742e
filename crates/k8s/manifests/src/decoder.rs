//! Turns the objects of a running cluster into records, one event at a time.

use std::collections::BTreeMap;
use std::sync::Arc;

use joiner_model::{DaemonSet, Object, Owner, PodSpec, Settings};
use serde_json::Value;

use crate::admission::Admission;
use crate::convert::{self, Draft, Identity, Record};
use crate::interner::Interner;
use crate::problem::Result;
use crate::{Problem, Resource};

/// One serves all watches: a LimitRange changes what a DaemonSet's pods will ask for.
#[derive(Debug, Default)]
pub struct Decoder {
    flags: Settings,
    admission: Admission,
    /// By namespace and name.
    daemon_sets: BTreeMap<(String, String), Draft>,
    specs: Interner<PodSpec>,
    owners: Interner<Owner>,
}

/// With neither objects nor an error, the object is of no concern, or changed no record.
#[derive(Debug, Default)]
pub struct Decoded {
    pub objects: Vec<Object>,
    pub warnings: Vec<Problem>,
    pub error: Option<Problem>,
}

impl Decoder {
    /// `flags` are the settings that the ConfigMap is laid over.
    pub fn new(flags: Settings) -> Self {
        Self { flags, ..Self::default() }
    }

    /// Reads an object as the API server sends it. Items of a list name no kind, so it is given apart.
    pub fn apply(&mut self, kind: &str, object: &Value) -> Decoded {
        let Some(resource) = Resource::named(kind) else { return Decoded::default() };
        let identity = Identity::of(resource, object, "default");
        let mut warnings = Vec::new();
        let (objects, error) = match salvage(&identity, object, &mut warnings) {
            Ok(record) => (self.objects(&identity, record), None),
            Err(problem) => (Vec::new(), Some(identity.blame(*problem))),
        };
        Decoded { objects, warnings: warnings.into_iter().map(|problem| identity.blame(problem)).collect(), error }
    }

    /// The other records that change because this object is gone.
    pub fn delete(&mut self, kind: &str, namespace: &str, name: &str) -> Vec<Object> {
        match kind {
            "ConfigMap" if name == joiner_model::CONFIG_MAP => vec![Object::Settings(Arc::new(self.flags.clone()))],
            "DaemonSet" => {
                self.daemon_sets.remove(&(namespace.to_owned(), name.to_owned()));
                Vec::new()
            }
            "LimitRange" | "PriorityClass" | "RuntimeClass" => {
                self.admission.remove(kind, namespace, name);
                self.daemon_sets_in(namespace)
            }
            _ => Vec::new(),
        }
    }

    fn objects(&mut self, identity: &Identity, record: Record) -> Vec<Object> {
        let namespace = identity.namespace.clone();
        let name = identity.name.clone();
        let object = match record {
            Record::Plain(object) | Record::DefaultStorageClass(object) => object,
            Record::Pod(pod) => Object::Pod(pod.finish(Draft::into_spec, &mut self.specs, &mut self.owners)),
            Record::Workload(mut workload) => {
                workload.record.template = self.admit(&namespace, workload.template);
                Object::Workload(Arc::new(workload.record))
            }
            Record::PodTemplate(draft) => Object::PodTemplate { spec: self.admit(&namespace, *draft), namespace, name },
            Record::DaemonSet(draft) => {
                self.daemon_sets.insert((namespace.clone(), name.clone()), (*draft).clone());
                Object::DaemonSet(DaemonSet { spec: self.admit(&namespace, *draft), namespace, name })
            }
            Record::Rule(rule) => {
                self.admission.insert(&namespace, &name, rule);
                return self.daemon_sets_in(&namespace);
            }
            Record::Pool(pool) if pool.class_group == crate::resource::KARPENTER_AWS => {
                Object::NodePool(Arc::new(pool.record))
            }
            Record::Config(config) => Object::Settings(Arc::new(convert::configured(&self.flags, &config))),
            Record::Pool(_) | Record::ForeignClaim(_) | Record::Autoscaler(_) | Record::Skipped => return Vec::new(),
        };
        vec![object]
    }

    fn admit(&mut self, namespace: &str, draft: Draft) -> Arc<PodSpec> {
        self.specs.share(self.admission.admit(namespace, draft))
    }

    /// Those of all namespaces if it is empty.
    fn daemon_sets_in(&mut self, scope: &str) -> Vec<Object> {
        let within = self.daemon_sets.iter().filter(|((namespace, _), _)| scope.is_empty() || namespace == scope);
        let readmit = |((namespace, name), draft): (&(String, String), &Draft)| {
            let spec = self.specs.share(self.admission.admit(namespace, draft.clone()));
            Object::DaemonSet(DaemonSet { namespace: namespace.clone(), name: name.clone(), spec })
        };
        within.map(readmit).collect()
    }
}

/// Reads an object that must not vanish from view, leaving out what cannot be read of it. A node that seems gone
/// would lose its instance, and a budget that seems gone would protect nothing.
fn salvage(identity: &Identity, object: &Value, warnings: &mut Vec<Problem>) -> Result<Record> {
    const MOST_FIELDS: usize = 32;
    let mut record = convert::record(identity, object, warnings);
    if record.is_ok() || !["Node", "NodeClaim", "Pod", "PodDisruptionBudget"].contains(&identity.resource.kind) {
        return record;
    }
    let mut object = object.clone();
    for _ in 0..MOST_FIELDS {
        let Err(problem) = &record else { break };
        if !remove(&mut object, &problem.field) {
            break;
        }
        warnings.push(Problem::at(&problem.field, format_args!("{}; ignored", problem.message)));
        record = convert::record(identity, &object, &mut Vec::new());
    }
    record
}

/// Removes the field at `path`, or else the nearest one that holds it.
fn remove(value: &mut Value, path: &str) -> bool {
    let path = path.trim_start_matches('.');
    match value {
        Value::Object(fields) => {
            let leads = |key: &&String| {
                path.strip_prefix(*key).is_some_and(|rest| rest.is_empty() || rest.starts_with(['.', '[']))
            };
            let Some(key) = fields.keys().filter(leads).max_by_key(|key| key.len()).cloned() else { return false };
            remove(&mut fields[&key], &path[key.len()..]) || fields.remove(&key).is_some()
        }
        Value::Array(items) => {
            let Some((index, rest)) = path.strip_prefix('[').and_then(|path| path.split_once(']')) else {
                return false;
            };
            let Some(index) = index.parse().ok().filter(|index: &usize| *index < items.len()) else { return false };
            if !remove(&mut items[index], rest) {
                items.remove(index);
            }
            true
        }
        _ => false,
    }
}
