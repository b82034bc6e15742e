//! A container of a workload as it would run: its variables, and the files that ConfigMaps put in it.

use std::cell::OnceCell;
use std::collections::{BTreeMap, HashMap};
use std::sync::LazyLock;

use base64::prelude::{BASE64_STANDARD, Engine};
use joiner_apimachinery::json::{entries, namespace};
use regex::{Captures, Regex};
use serde_json::Value;

use super::mounted_file::MountedFile;
use super::{items, kind, name, namespace_or_default, of_kind, text};

/// Kubernetes replaces `$(NAME)` in variables, commands and arguments, and `$$` by `$`.
static REFERENCE: LazyLock<Regex> =
    LazyLock::new(|| Regex::new(r"\$\$|\$\(([^()]+)\)").expect("the pattern is valid"));
/// References can double a value with each variable, so a longer one stays as it is written.
const MAX_EXPANDED_BYTES: usize = 64 << 10;

/// The ConfigMaps of the input, by namespace and name.
pub(super) struct ConfigMaps<'a>(HashMap<&'a str, BTreeMap<&'a str, &'a Value>>);

impl<'a> ConfigMaps<'a> {
    pub fn of(objects: &'a [Value]) -> Self {
        let mut by_name = HashMap::<_, BTreeMap<_, _>>::new();
        for map in of_kind(objects, "ConfigMap") {
            let by_namespace = by_name.entry(name(map)).or_default();
            by_namespace.insert(namespace(map), map);
        }
        Self(by_name)
    }

    /// Finds a ConfigMap for a workload. Rendered charts often leave the namespace out of either.
    fn get(&self, workload: &Value, name: &str) -> Option<&'a Value> {
        let by_namespace = self.0.get(name)?;
        let own = namespace(workload);
        let only = || {
            let is_plain = own.is_empty() && by_namespace.len() == 1;
            by_namespace.values().next().filter(|_| is_plain)
        };
        let found = by_namespace.get(own).or(by_namespace.get(""));
        found.or_else(only).copied()
    }
}

/// The value of an environment variable.
#[derive(Debug, Clone, PartialEq)]
pub(super) enum Variable {
    Text(String),
    /// A field of the pod, such as `spec.nodeName`.
    Field(String),
    /// It comes from a Secret, or from a ConfigMap that the input lacks.
    Hidden,
}

/// One container of a workload.
pub(super) struct Container<'a> {
    pub object: &'a Value,
    pub pod: &'a Value,
    pub spec: &'a Value,
    config_maps: &'a ConfigMaps<'a>,
    variables: BTreeMap<String, Variable>,
    files: OnceCell<BTreeMap<String, MountedFile>>,
}

/// Returns the pod spec of a Pod or of a template, or the `spec` that stands for one.
pub(super) fn pod_spec(workload: &Value) -> &Value {
    let spec = &workload["spec"];
    match kind(workload) {
        "Pod" | "AmazonCloudWatchAgent" => spec,
        "CronJob" => &spec["jobTemplate"]["spec"]["template"]["spec"],
        _ => &spec["template"]["spec"],
    }
}

/// Names an object as findings do, such as `DaemonSet logging/fluent-bit`.
pub(super) fn describe(object: &Value) -> String {
    let namespace = namespace_or_default(object);
    format!("{} {namespace}/{}", kind(object), name(object))
}

/// Spells a path of Linux or Windows with single forward slashes, and none at its end.
pub(super) fn normalize(path: &str) -> String {
    let parts = path.split(['/', '\\']);
    let parts: Vec<_> = parts.filter(|part| !["", "."].contains(part)).collect();
    let root = if path.starts_with(['/', '\\']) {
        "/"
    } else {
        ""
    };
    format!("{root}{}", parts.join("/"))
}

impl<'a> Container<'a> {
    pub fn new(object: &'a Value, spec: &'a Value, config_maps: &'a ConfigMaps<'a>) -> Self {
        let mut container = Self {
            object,
            pod: pod_spec(object),
            spec,
            config_maps,
            variables: BTreeMap::new(),
            files: OnceCell::new(),
        };
        for source in items(&spec["envFrom"]) {
            let map = container.config_map(&source["configMapRef"]);
            for (key, value) in entries(&map["data"]) {
                let name = format!("{}{key}", text(&source["prefix"]));
                let value = Variable::Text(text(value).to_owned());
                container.variables.insert(name, value);
            }
        }
        for entry in items(&spec["env"]) {
            if let Some(value) = container.resolve(entry) {
                let name = text(&entry["name"]).to_owned();
                container.variables.insert(name, value);
            }
        }
        container
    }

    /// Returns the ConfigMap that a reference names, or JSON null.
    fn config_map(&self, reference: &Value) -> &'a Value {
        let found = self.config_maps.get(self.object, text(&reference["name"]));
        found.unwrap_or(&Value::Null)
    }

    /// Resolves an entry of `env`. An optional key that its ConfigMap lacks sets no variable.
    fn resolve(&self, entry: &Value) -> Option<Variable> {
        let source = &entry["valueFrom"];
        if source.is_null() {
            let value = &entry["value"];
            return Some(Variable::Text(match value {
                Value::Number(_) | Value::Bool(_) => value.to_string(),
                _ => self.expand(text(value)),
            }));
        }
        if let Some(path) = source["fieldRef"]["fieldPath"].as_str() {
            return Some(Variable::Field(path.to_owned()));
        }
        let reference = &source["configMapKeyRef"];
        let map = self.config_map(reference);
        match map["data"][text(&reference["key"])].as_str() {
            Some(value) => Some(Variable::Text(value.to_owned())),
            None if reference["optional"] == true && !map.is_null() => None,
            None => Some(Variable::Hidden),
        }
    }

    /// Replaces each `$(NAME)` whose value is known. A reference to a field or a Secret stays.
    fn expand(&self, written: &str) -> String {
        let mut room = MAX_EXPANDED_BYTES;
        let replace = |found: &Captures| {
            let Some(name) = found.get(1) else {
                return "$".to_owned();
            };
            match self.variables.get(name.as_str()) {
                Some(Variable::Text(value)) if value.len() <= room => {
                    room -= value.len();
                    value.clone()
                }
                _ => found[0].to_owned(),
            }
        };
        REFERENCE.replace_all(written, replace).into_owned()
    }

    pub fn workload(&self) -> String {
        describe(self.object)
    }

    /// Returns `None` if the container does not set the variable, as far as the input shows.
    pub fn variable(&self, name: &str) -> Option<Variable> {
        let is_unread = |source: &Value| {
            name.starts_with(text(&source["prefix"]))
                && self.config_map(&source["configMapRef"]).is_null()
        };
        let hidden = || {
            let has_unread = items(&self.spec["envFrom"]).any(is_unread);
            has_unread.then_some(Variable::Hidden)
        };
        self.variables.get(name).cloned().or_else(hidden)
    }

    pub fn variables(&self) -> &BTreeMap<String, Variable> {
        &self.variables
    }

    /// Returns the words of `command` and then of `args`, with their references replaced.
    pub fn command_line(&self) -> Vec<String> {
        let words = items(&self.spec["command"]).chain(items(&self.spec["args"]));
        words.map(|word| self.expand(text(word))).collect()
    }

    /// Returns each mount with its volume. A mount comes after those that it lies inside.
    fn mounts(&self) -> Vec<(String, &'a Value, &'a Value)> {
        let with_volume = |mount: &'a Value| {
            let volume = items(&self.pod["volumes"]).find(|it| it["name"] == mount["name"]);
            let path = normalize(text(&mount["mountPath"]));
            (path, mount, volume.unwrap_or(&Value::Null))
        };
        let mut mounts: Vec<_> = items(&self.spec["volumeMounts"]).map(with_volume).collect();
        mounts.sort_by_key(|(path, ..)| path.len());
        mounts
    }

    /// Returns the files that come from ConfigMaps, by their [normalized](normalize) paths.
    pub fn files(&self) -> &BTreeMap<String, MountedFile> {
        self.files.get_or_init(|| {
            let mut files = BTreeMap::<String, _>::new();
            for (root, mount, volume) in self.mounts() {
                files.retain(|path, _| below(&root, path).is_none());
                let inside = normalize(&format!("/{}", text(&mount["subPath"])));
                let projected = items(&volume["projected"]["sources"]);
                for source in projected.chain([volume]).map(|it| &it["configMap"]) {
                    for (path, file) in self.files_of(source) {
                        if let Some(rest) = below(&inside, &path) {
                            files.insert(normalize(&format!("{root}{rest}")), file);
                        }
                    }
                }
            }
            files
        })
    }

    /// Returns the files of a volume's `configMap`, by their paths from the volume's root.
    fn files_of(&self, source: &Value) -> Vec<(String, MountedFile)> {
        let map = self.config_map(source);
        let file = |key: &str, path: &str| {
            let decoded = || {
                let bytes = BASE64_STANDARD.decode(map["binaryData"][key].as_str()?);
                String::from_utf8(bytes.ok()?).ok()
            };
            let text = map["data"][key].as_str().map(str::to_owned);
            let file = MountedFile {
                text: text.or_else(decoded)?,
                origin: format!("{}, key {key}", describe(map)),
            };
            Some((normalize(&format!("/{path}")), file))
        };
        if items(&source["items"]).len() > 0 {
            let chosen = items(&source["items"]);
            return chosen
                .filter_map(|item| file(text(&item["key"]), text(&item["path"])))
                .collect();
        }
        let keys = entries(&map["data"]).chain(entries(&map["binaryData"]));
        keys.filter_map(|(key, _)| file(key, key)).collect()
    }

    /// Names the ConfigMaps that the container mounts and the input lacks.
    pub fn missing_config_maps(&self) -> Vec<&'a str> {
        let sources = self.mounts().into_iter().flat_map(|(.., volume)| {
            let projected = items(&volume["projected"]["sources"]);
            projected.chain([volume]).map(|it| &it["configMap"])
        });
        let mut names: Vec<_> = sources
            .filter(|source| source["optional"] != true && self.config_map(source).is_null())
            .filter_map(|source| source["name"].as_str())
            .collect();
        names.sort_unstable();
        names.dedup();
        names
    }

    /// Returns where a path of the container is on the node, if a `hostPath` volume puts it there.
    pub fn host_path(&self, path: &str) -> Option<String> {
        let path = normalize(path);
        let mut innermost_first = self.mounts().into_iter().rev();
        let (rest, mount, volume) = innermost_first
            .find_map(|(root, mount, volume)| Some((below(&root, &path)?, mount, volume)))?;
        let on_node = volume["hostPath"]["path"].as_str()?;
        let inside = text(&mount["subPath"]);
        Some(normalize(&format!("{on_node}/{inside}{rest}")))
    }
}

/// Returns the rest of `path` if it is `root` or lies inside it. The rest is empty or starts with a
/// slash.
pub(super) fn below<'a>(root: &str, path: &'a str) -> Option<&'a str> {
    let rest = path.strip_prefix(root.trim_end_matches('/'))?;
    (rest.is_empty() || rest.starts_with('/')).then_some(rest)
}
