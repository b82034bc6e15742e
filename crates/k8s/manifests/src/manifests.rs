//! A set of manifests, or a listing of a cluster, as the objects that would exist if it were applied.

mod documents;
mod kinds;
mod locate;
mod pods;
mod pools;
mod volumes;
mod world;
mod zones;

use std::collections::HashMap;
use std::collections::hash_map::Entry as Slot;
use std::io::{self, Read};

use encoding_rs_io::DecodeReaderBytesBuilder;
use joiner_apimachinery::json;
use joiner_model::{Object, Owner, PodSpec, Settings};
use serde_json::Value;

use crate::Problem;
use crate::convert::{self, Draft, Identity, Record};
use crate::interner::Interner;
use crate::problem::{Result, fail};
use kinds::Verdict;
use locate::{File, Origin};
use world::{Sorted, World};

pub const MAX_FILE_BYTES: u64 = 1 << 30;
pub const MAX_DEPTH: usize = 64;
/// Of all workloads together.
pub const MAX_PODS: u32 = 1_000_000;
/// Of one static pool.
const MAX_STATIC_NODES: u64 = 100_000;

#[derive(Debug, Clone)]
pub struct Options {
    /// For objects that name none.
    pub namespace: String,
    /// Scale each workload to its autoscaler's maximum.
    pub at_max: bool,
    /// The objects are a whole cluster's, so what is not among them does not exist.
    pub complete: bool,
    /// What the ConfigMap is laid over.
    pub flags: Settings,
}

impl Default for Options {
    fn default() -> Self {
        Self { namespace: "default".to_owned(), at_max: false, complete: false, flags: Settings::default() }
    }
}

#[derive(Debug, Default)]
pub struct Contents {
    /// Each workload with the pods that it lacks, and each default that was assumed.
    pub objects: Vec<Object>,
    pub settings: Settings,
    /// The zones that the objects name, those of existing machines first.
    pub zones: Vec<String>,
    /// What was assumed where the input is silent.
    pub notes: Vec<String>,
    pub warnings: Vec<Problem>,
    /// What was left out, and why.
    pub errors: Vec<Problem>,
    /// How many objects were recognised as Kubernetes', of any kind.
    pub recognised: usize,
    /// Why there is no pool, if the input has some and none can be used.
    pub no_pool: Option<String>,
}

/// An object, with where it was written.
struct Entry<T = Record> {
    origin: Origin,
    identity: Identity,
    record: T,
}

#[derive(Default)]
struct Remarks {
    notes: Vec<String>,
    warnings: Vec<(Origin, Problem)>,
    errors: Vec<(Origin, Problem)>,
}

#[derive(Default)]
pub struct Manifests {
    options: Options,
    files: Vec<File>,
    entries: Vec<Entry>,
    /// Places in `entries`, by kind, namespace and name.
    places: HashMap<(&'static str, String, String), usize>,
    specs: Interner<PodSpec>,
    owners: Interner<Owner>,
    remarks: Remarks,
    recognised: usize,
    first_bad_pool: Option<String>,
    keep: Option<fn(&Value) -> bool>,
    kept: Vec<Value>,
}

impl Manifests {
    pub fn new(options: Options) -> Self {
        Self { options, ..Self::default() }
    }

    /// Also keeps, as they are, the objects of any kind that `keep` picks.
    pub fn keeping(self, keep: fn(&Value) -> bool) -> Self {
        Self { keep: Some(keep), ..self }
    }

    pub fn take_kept(&mut self) -> Vec<Value> {
        std::mem::take(&mut self.kept)
    }

    /// Reads YAML or JSON in UTF-8 or UTF-16. What is wrong within it comes out of [`Self::finish`].
    pub fn read(&mut self, name: &str, reader: impl Read) -> io::Result<()> {
        let text = decode(reader)?;
        let file = Some(self.files.len());
        for document in documents::split(&text) {
            let origin = |item| Origin { file, document: document.span.clone(), item };
            if let Err(error) = document.parse(&text, &mut |item, object| self.add_from(origin(item), object)) {
                let problem = Problem { line: Some(error.line), ..Problem::new(error.message) };
                if text[document.span.clone()].contains("NodePool") {
                    self.first_bad_pool.get_or_insert_with(|| format!("{name}: {}", problem.message));
                }
                self.remarks.errors.push((origin(None), problem));
                if error.is_limit {
                    break;
                }
            }
        }
        self.files.push(File { name: name.to_owned(), text });
        Ok(())
    }

    /// Adds an object that came from no file.
    pub fn add(&mut self, object: Value) {
        self.add_from(Origin::default(), object);
    }

    fn add_from(&mut self, origin: Origin, mut object: Value) {
        tidy(&mut object);
        if object["kind"] == "List" && object["items"].is_array() {
            // A list within a list. Its items are blamed on its own line.
            let items = object["items"].as_array_mut().map(std::mem::take).unwrap_or_default();
            return items.into_iter().for_each(|item| self.add_from(origin.clone(), item));
        }
        if self.keep.is_some_and(|keep| keep(&object)) {
            self.kept.push(object.clone());
        }
        let verdict = kinds::judge(&object);
        self.recognised += usize::from(!matches!(verdict, Ok(Verdict::NoObject)));
        let blame =
            |problem: Problem| problem.of(json::text(&object["kind"]), json::namespace(&object), json::name(&object));
        let (list, problem) = match verdict {
            Ok(Verdict::Read(resource)) => {
                let mut identity = Identity::of(resource, &object, &self.options.namespace);
                if let Some(prefix) = object["metadata"]["generateName"].as_str().filter(|_| identity.name.is_empty()) {
                    identity.name = format!("{prefix}{}", self.recognised);
                }
                return self.convert(origin, identity, &object);
            }
            Ok(Verdict::Skip(Some(problem))) => (&mut self.remarks.warnings, blame(problem)),
            Ok(Verdict::NoObject) if !object.is_null() => {
                (&mut self.remarks.warnings, Problem::new("skipped, because it has no apiVersion and kind"))
            }
            Ok(_) => return,
            Err(problem) => return self.refuse(origin, blame(*problem), &object),
        };
        list.push((origin, problem));
    }

    fn refuse(&mut self, origin: Origin, problem: Problem, object: &Value) {
        if kinds::is_pool(object) {
            self.first_bad_pool.get_or_insert_with(|| problem.to_string());
        }
        self.remarks.errors.push((origin, problem));
    }

    fn convert(&mut self, origin: Origin, identity: Identity, object: &Value) {
        let mut warnings = kinds::odd_names(&identity);
        let record = convert::record(&identity, object, &mut warnings);
        self.remarks.warnings.extend(warnings.into_iter().map(|problem| (origin.clone(), identity.blame(problem))));
        let record = match record.and_then(within_limits) {
            Err(problem) => return self.refuse(origin, identity.blame(*problem), object),
            Ok(Record::Skipped) => return,
            // It has been through admission, so it can shrink to its final size now.
            Ok(Record::Pod(pod)) if !pod.pod.uid.is_empty() => {
                Record::Plain(Object::Pod(pod.finish(Draft::into_spec, &mut self.specs, &mut self.owners)))
            }
            Ok(record) => record,
        };
        match self.places.entry((identity.resource.kind, identity.namespace.clone(), identity.name.clone())) {
            Slot::Occupied(earlier) => {
                let problem = identity.blame(Problem::new("appears more than once; the last one counts"));
                self.remarks.warnings.push((origin.clone(), problem));
                self.entries[*earlier.get()] = Entry { origin, identity, record };
            }
            Slot::Vacant(slot) => {
                slot.insert(self.entries.len());
                self.entries.push(Entry { origin, identity, record });
            }
        }
    }

    pub fn finish(self) -> Contents {
        let Self { options, files, entries, places, specs, owners, remarks, recognised, first_bad_pool, .. } = self;
        drop(places);
        let mut world = World::new(options, specs, owners, remarks);
        let Sorted { pods, workloads, autoscalers, buffers, pools } = world.sort(entries);
        let pods = world.make_pods(pods, workloads, &autoscalers);
        world.add_buffers(buffers, pods.len());
        world.settle_volumes();
        let no_pool = first_bad_pool.filter(|_| pools.is_empty());
        world.objects.extend(pods.into_iter().map(Object::Pod));
        world.settle_pools(pools, no_pool.is_none());
        Contents {
            zones: zones::named_by(&world.objects),
            objects: world.objects,
            settings: world.settings,
            notes: world.remarks.notes,
            warnings: locate::place(&files, world.remarks.warnings),
            errors: locate::place(&files, world.remarks.errors),
            recognised,
            no_pool,
        }
    }
}

fn within_limits(record: Record) -> Result<Record> {
    match &record {
        Record::Pool(pool) if pool.record.replicas > Some(MAX_STATIC_NODES) => {
            fail("spec.replicas", format_args!("is above the limit of {MAX_STATIC_NODES} nodes in one pool"))
        }
        _ => Ok(record),
    }
}

fn decode(reader: impl Read) -> io::Result<String> {
    let mut bytes = Vec::new();
    DecodeReaderBytesBuilder::new().strip_bom(true).build(reader).take(MAX_FILE_BYTES + 1).read_to_end(&mut bytes)?;
    if bytes.len() as u64 > MAX_FILE_BYTES {
        return Err(io::Error::other(format!("it is larger than the limit of {} GiB", MAX_FILE_BYTES >> 30)));
    }
    // YAML takes a lone CR for the end of a line, as the splitting and counting here must.
    for at in 0..bytes.len() {
        if bytes[at] == b'\r' && bytes.get(at + 1) != Some(&b'\n') {
            bytes[at] = b'\n';
        }
    }
    String::from_utf8(bytes).map_err(|error| {
        let valid = &error.as_bytes()[..error.utf8_error().valid_up_to()];
        let line = 1 + valid.iter().filter(|byte| **byte == b'\n').count();
        io::Error::other(format!(
            "line {line} is not UTF-8; save the file as UTF-8, or as UTF-16 with a byte order mark"
        ))
    })
}

/// As for kubectl, a key with nothing after it means what its absence means, and `2.0` is a whole number.
fn tidy(value: &mut Value) {
    match value {
        Value::Object(fields) => {
            fields.retain(|_, field| !field.is_null());
            fields.values_mut().for_each(tidy);
        }
        Value::Array(items) => items.iter_mut().for_each(tidy),
        Value::Number(number) if number.is_f64() => {
            if let Some(whole) = number.as_f64().filter(|it| it.fract() == 0.0 && it.abs() < 1e15) {
                *value = (whole as i64).into();
            }
        }
        _ => {}
    }
}
