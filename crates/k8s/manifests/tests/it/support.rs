//! Helpers that write small manifests and pick records out of what was read.

use std::sync::Arc;

use joiner_k8s_manifests::{Contents, InputProblem, Manifests, Options};
use joiner_model::{NodeClass, NodePool, Object, Pod, PodSpec, Storage};
use serde_json::Value;

pub const CONTAINERS: &str = "containers: [{name: main}]";

pub fn read_with(options: Options, bytes: impl AsRef<[u8]>) -> Contents {
    let mut manifests = Manifests::new(options);
    manifests.read("in.yaml", bytes.as_ref()).unwrap();
    manifests.finish()
}

pub fn read(bytes: impl AsRef<[u8]>) -> Contents {
    read_with(Options::default(), bytes)
}

/// Reads documents in which nothing is wrong.
pub fn clean(documents: &[&str]) -> Contents {
    let contents = read(documents.join("\n---\n"));
    assert_eq!(
        (texts(&contents.errors), texts(&contents.warnings)),
        (vec![], vec![])
    );
    contents
}

pub fn texts(problems: &[InputProblem]) -> Vec<String> {
    problems.iter().map(InputProblem::to_string).collect()
}

pub fn value(yaml: &str) -> Value {
    serde_saphyr::from_str(yaml).unwrap()
}

/// Writes an object on one line. `metadata` and `rest` are the fields of YAML flow mappings.
pub fn object(api_version: &str, kind: &str, metadata: &str, rest: &str) -> String {
    format!("{{apiVersion: {api_version}, kind: {kind}, metadata: {{name: {metadata}}}, {rest}}}")
}

pub fn pod(metadata: &str, spec: &str) -> String {
    object("v1", "Pod", metadata, &format!("spec: {{{spec}}}"))
}

/// Writes a workload with the label `app: web` and one container that requests nothing.
pub fn workload(kind: &str, metadata: &str, spec: &str) -> String {
    let api_version = match kind {
        "Job" => "batch/v1",
        "ReplicationController" => "v1",
        _ => "apps/v1",
    };
    let template =
        format!("template: {{metadata: {{labels: {{app: web}}}}, spec: {{{CONTAINERS}}}}}");
    object(
        api_version,
        kind,
        metadata,
        &format!("spec: {{{template}, {spec}}}"),
    )
}

pub fn pods(contents: &Contents) -> Vec<&Arc<Pod>> {
    contents
        .objects
        .iter()
        .filter_map(|object| {
            if let Object::Pod(pod) = object {
                Some(pod)
            } else {
                None
            }
        })
        .collect()
}

pub fn pod_ids(contents: &Contents) -> Vec<String> {
    let mut ids: Vec<_> = pods(contents).iter().map(|pod| pod.id()).collect();
    ids.sort();
    ids
}

/// Returns the spec of a pod after admission by the `others`.
pub fn spec_of(spec: &str, others: &[&str]) -> Arc<PodSpec> {
    let contents = clean(
        &[
            &[pod("web, labels: {app: web, tier: front}", spec).as_str()],
            others,
        ]
        .concat(),
    );
    Arc::clone(&pods(&contents)[0].spec)
}

pub fn pools(contents: &Contents) -> Vec<&Arc<NodePool>> {
    contents
        .objects
        .iter()
        .filter_map(|it| {
            if let Object::NodePool(pool) = it {
                Some(pool)
            } else {
                None
            }
        })
        .collect()
}

pub fn class_of<'a>(contents: &'a Contents, pool: &NodePool) -> &'a NodeClass {
    let class = contents.objects.iter().find_map(|object| match object {
        Object::NodeClass(class) if class.name == pool.template.node_class => Some(class),
        _ => None,
    });
    class.expect("every pool has a class")
}

pub fn storage(contents: &Contents) -> Storage {
    let mut storage = Storage::default();
    contents.objects.iter().for_each(|it| storage.insert(it));
    storage
}

/// Returns the JSON pointers of a value and of everything in it.
pub fn pointers(value: &Value) -> Vec<String> {
    let children: Vec<(String, &Value)> = match value {
        Value::Object(fields) => fields
            .iter()
            .map(|(key, field)| (key.replace('/', "~1"), field))
            .collect(),
        Value::Array(items) => items
            .iter()
            .enumerate()
            .map(|(index, item)| (index.to_string(), item))
            .collect(),
        _ => Vec::new(),
    };
    let below = children.iter().flat_map(|(key, child)| {
        pointers(child)
            .into_iter()
            .map(move |rest| format!("/{key}{rest}"))
    });
    below.chain([String::new()]).collect()
}
