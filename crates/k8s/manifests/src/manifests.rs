//! Reads a set of manifests, or a listing of a cluster, as the objects that would exist if it were
//! applied.

mod documents;
mod kinds;
mod locate;
mod pods;
mod pools;
mod resolver;
mod volumes;
mod zones;

use std::collections::HashMap;
use std::collections::hash_map::Entry as MapEntry;
use std::io::{self, Read};

use joiner_apimachinery::json;
use joiner_model::{Object, Owner, PodSpec, Settings};
use serde_json::Value;

use crate::InputProblem;
use crate::convert::{self, Converted, ObjectId, PodSpecDraft};
use crate::interner::Interner;
use crate::problem::{Result, fail};
use kinds::Handling;
use locate::{File, Origin};
use resolver::{Resolver, Unresolved};

/// The largest file that is read.
pub const MAX_FILE_BYTES: u64 = 1 << 30;
/// The deepest nesting that a YAML document may have.
pub const MAX_DEPTH: usize = 64;
/// The most pods that all workloads together may make.
pub const MAX_PODS: u32 = 1_000_000;
/// The most replicas that one static NodePool may have.
const MAX_STATIC_NODES: u64 = 100_000;

/// How manifests are to be read.
#[derive(Debug, Clone)]
pub struct Options {
    /// The namespace of the objects that name none.
    pub namespace: String,
    /// Whether to scale each workload to its autoscaler's maximum.
    pub at_max: bool,
    /// Whether the objects are a whole cluster's, so that what is not among them does not exist.
    pub complete: bool,
    /// The settings from the command line, which the ConfigMap overrides.
    pub flags: Settings,
}

impl Default for Options {
    fn default() -> Self {
        Self {
            namespace: "default".to_owned(),
            at_max: false,
            complete: false,
            flags: Settings::default(),
        }
    }
}

/// What the manifests amount to.
#[derive(Debug, Default)]
pub struct Contents {
    /// The objects, including the pods that workloads would make and the defaults that were
    /// assumed.
    pub objects: Vec<Object>,
    pub settings: Settings,
    /// The zones that the objects name, those of existing machines first.
    pub zones: Vec<String>,
    /// What was assumed where the input is silent.
    pub notes: Vec<String>,
    pub warnings: Vec<InputProblem>,
    /// What was left out, and why.
    pub errors: Vec<InputProblem>,
    /// How many objects were recognised as Kubernetes', of any kind.
    pub recognised: usize,
    /// Why there is no pool, if the input has some and none can be used.
    pub no_pool: Option<String>,
}

/// An object, with where it was written.
struct Entry<T = Converted> {
    origin: Origin,
    identity: ObjectId,
    record: T,
}

#[derive(Default)]
struct Diagnostics {
    notes: Vec<String>,
    warnings: Vec<(Origin, InputProblem)>,
    errors: Vec<(Origin, InputProblem)>,
}

/// Collects objects from files or from a cluster. [`Self::finish`] then resolves what depends on
/// other objects.
#[derive(Default)]
pub struct Manifests {
    options: Options,
    files: Vec<File>,
    entries: Vec<Entry>,
    /// The indexes into `entries`, by kind, namespace and name.
    indexes: HashMap<(&'static str, String, String), usize>,
    specs: Interner<PodSpec>,
    owners: Interner<Owner>,
    diagnostics: Diagnostics,
    recognised: usize,
    first_bad_pool: Option<String>,
    keep: Option<fn(&Value) -> bool>,
    kept: Vec<Value>,
}

impl Manifests {
    pub fn new(options: Options) -> Self {
        Self {
            options,
            ..Self::default()
        }
    }

    /// Also keeps the JSON of each object, of any kind, that `keep` picks.
    pub fn keeping(self, keep: fn(&Value) -> bool) -> Self {
        Self {
            keep: Some(keep),
            ..self
        }
    }

    pub fn take_kept(&mut self) -> Vec<Value> {
        std::mem::take(&mut self.kept)
    }

    /// Reads YAML or JSON in UTF-8 or UTF-16. Errors in the content are reported by
    /// [`Self::finish`].
    pub fn read(&mut self, name: &str, reader: impl Read) -> io::Result<()> {
        let text = documents::decode(reader)?;
        let file = Some(self.files.len());
        for document in documents::split(&text) {
            let origin = |item| Origin {
                file,
                document: document.span.clone(),
                item,
            };
            if let Err(error) = document.parse(&text, &mut |item, object| {
                self.add_from(origin(item), object)
            }) {
                let problem = InputProblem {
                    line: Some(error.line),
                    ..InputProblem::new(error.message)
                };
                if text[document.span.clone()].contains("NodePool") {
                    self.first_bad_pool
                        .get_or_insert_with(|| format!("{name}: {}", problem.message));
                }
                self.diagnostics.errors.push((origin(None), problem));
                if error.is_limit {
                    break;
                }
            }
        }
        self.files.push(File {
            name: name.to_owned(),
            text,
        });
        Ok(())
    }

    /// Adds an object that came from no file.
    pub fn add(&mut self, object: Value) {
        self.add_from(Origin::default(), object);
    }

    fn add_from(&mut self, origin: Origin, mut object: Value) {
        normalize(&mut object);
        if object["kind"] == "List" && object["items"].is_array() {
            // This is a List within a List. Problems with its items are reported at its own line.
            let items = object["items"]
                .as_array_mut()
                .map(std::mem::take)
                .unwrap_or_default();
            return items
                .into_iter()
                .for_each(|item| self.add_from(origin.clone(), item));
        }
        if self.keep.is_some_and(|keep| keep(&object)) {
            self.kept.push(object.clone());
        }
        let handling = kinds::classify(&object);
        self.recognised += usize::from(!matches!(handling, Ok(Handling::NoObject)));
        let attribute = |problem: InputProblem| {
            problem.of(
                json::text(&object["kind"]),
                json::namespace(&object),
                json::name(&object),
            )
        };
        let (list, problem) = match handling {
            Ok(Handling::Read(resource)) => {
                let mut identity = ObjectId::of(resource, &object, &self.options.namespace);
                if let Some(prefix) = object["metadata"]["generateName"].as_str()
                    && identity.name.is_empty()
                {
                    identity.name = format!("{prefix}{}", self.recognised);
                }
                return self.convert(origin, identity, &object);
            }
            Ok(Handling::Skip(Some(problem))) => {
                (&mut self.diagnostics.warnings, attribute(problem))
            }
            Ok(Handling::NoObject) if !object.is_null() => (
                &mut self.diagnostics.warnings,
                InputProblem::new("skipped, because it has no apiVersion and kind"),
            ),
            Ok(_) => return,
            Err(problem) => return self.refuse(origin, attribute(*problem), &object),
        };
        list.push((origin, problem));
    }

    fn refuse(&mut self, origin: Origin, problem: InputProblem, object: &Value) {
        if kinds::is_pool(object) {
            self.first_bad_pool
                .get_or_insert_with(|| problem.to_string());
        }
        self.diagnostics.errors.push((origin, problem));
    }

    fn convert(&mut self, origin: Origin, identity: ObjectId, object: &Value) {
        let mut warnings = kinds::invalid_names(&identity);
        let record = convert::convert(&identity, object, &mut warnings);
        self.diagnostics.warnings.extend(
            warnings
                .into_iter()
                .map(|problem| (origin.clone(), identity.attribute(problem))),
        );
        let record = match record.and_then(within_limits) {
            Err(problem) => return self.refuse(origin, identity.attribute(*problem), object),
            Ok(Converted::Skipped) => return,
            // A pod with a uid has been through admission, so it can shrink to its final record at
            // once.
            Ok(Converted::Pod(pod)) if !pod.pod.uid.is_empty() => Converted::Plain(Object::Pod(
                pod.finish(PodSpecDraft::into_spec, &mut self.specs, &mut self.owners),
            )),
            Ok(record) => record,
        };
        match self.indexes.entry((
            identity.resource.kind,
            identity.namespace.clone(),
            identity.name.clone(),
        )) {
            MapEntry::Occupied(earlier) => {
                let problem = identity.attribute(InputProblem::new(
                    "appears more than once; the last one counts",
                ));
                self.diagnostics.warnings.push((origin.clone(), problem));
                self.entries[*earlier.get()] = Entry {
                    origin,
                    identity,
                    record,
                };
            }
            MapEntry::Vacant(slot) => {
                slot.insert(self.entries.len());
                self.entries.push(Entry {
                    origin,
                    identity,
                    record,
                });
            }
        }
    }

    pub fn finish(self) -> Contents {
        let Self {
            options,
            files,
            entries,
            indexes,
            specs,
            owners,
            diagnostics,
            recognised,
            first_bad_pool,
            ..
        } = self;
        drop(indexes);
        let mut resolver = Resolver::new(options, specs, owners, diagnostics);
        let Unresolved {
            pods,
            workloads,
            autoscalers,
            buffers,
            pools,
        } = resolver.partition(entries);
        let pods = resolver.make_pods(pods, workloads, &autoscalers);
        resolver.add_buffers(buffers, pods.len());
        resolver.resolve_volumes();
        let no_pool = if pools.is_empty() {
            first_bad_pool
        } else {
            None
        };
        resolver.objects.extend(pods.into_iter().map(Object::Pod));
        resolver.resolve_pools(pools, no_pool.is_none());
        Contents {
            zones: zones::named_by(&resolver.objects),
            objects: resolver.objects,
            settings: resolver.settings,
            notes: resolver.diagnostics.notes,
            warnings: locate::locate(&files, resolver.diagnostics.warnings),
            errors: locate::locate(&files, resolver.diagnostics.errors),
            recognised,
            no_pool,
        }
    }
}

fn within_limits(record: Converted) -> Result<Converted> {
    match &record {
        Converted::Pool(pool) if pool.record.replicas > Some(MAX_STATIC_NODES) => fail(
            "spec.replicas",
            format_args!("is above the limit of {MAX_STATIC_NODES} nodes in one pool"),
        ),
        _ => Ok(record),
    }
}

/// Reads values as kubectl does: a key with nothing after it counts as absent, and `2.0` is a whole
/// number.
fn normalize(value: &mut Value) {
    match value {
        Value::Object(fields) => {
            fields.retain(|_, field| !field.is_null());
            fields.values_mut().for_each(normalize);
        }
        Value::Array(items) => items.iter_mut().for_each(normalize),
        Value::Number(number) if number.is_f64() => {
            if let Some(whole) = number
                .as_f64()
                .filter(|it| it.fract() == 0.0 && it.abs() < 1e15)
            {
                *value = (whole as i64).into();
            }
        }
        _ => {}
    }
}
