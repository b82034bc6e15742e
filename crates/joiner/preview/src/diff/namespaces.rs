//! Finds the namespace of a manifest that names none. Many charts leave it to Helm, so
//! `helm template` and `helmfile template` do not print it.

use std::collections::{BTreeMap, BTreeSet};

use joiner_apimachinery::json;
use serde_json::Value;

use super::kinds::{DiffKey, KindRegistry};

/// What [`place_manifests`] has assumed, and what it could not decide.
#[derive(Debug, Default, PartialEq)]
pub struct NamespaceGuesses {
    /// How many manifests went to each namespace other than the default one.
    pub placed: BTreeMap<String, usize>,
    /// The manifests that were taken out, each with the namespaces that have such an object.
    pub ambiguous: Vec<(DiffKey, Vec<String>)>,
}

/// Returns the Helm release of an object.
fn release(object: &Value) -> Option<&str> {
    let labels = &object["metadata"]["labels"];
    let label = labels.get("app.kubernetes.io/instance");
    label.unwrap_or(&labels["release"]).as_str()
}

/// Returns the namespaces of the namesakes that a manifest may stand for.
fn candidates<'a>(manifest: &Value, namesakes: &[&'a Value]) -> BTreeSet<&'a str> {
    let of_release = |wanted: Option<&str>| -> BTreeSet<_> {
        let own = namesakes.iter().filter(|it| release(it) == wanted);
        own.map(|it| json::namespace(it)).collect()
    };
    let same = of_release(release(manifest));
    match release(manifest) {
        _ if !same.is_empty() => same,
        Some(_) => of_release(None),
        None => namesakes.iter().map(|it| json::namespace(it)).collect(),
    }
}

/// Gives a namespace to each manifest that needs one: that of the stored object of its kind, name
/// and release, or else that of the rest of its release, or else `default`.
pub fn place_manifests<'a>(
    kinds: &KindRegistry,
    manifests: &mut Vec<Value>,
    stored: impl IntoIterator<Item = &'a Value>,
    default: &str,
) -> NamespaceGuesses {
    let name_of = |object: &Value| {
        let id = kinds.id(object).filter(|id| id.namespace.is_some())?;
        Some(DiffKey {
            namespace: None,
            ..id
        })
    };
    let mut namesakes = BTreeMap::<_, Vec<_>>::new();
    for object in stored {
        namesakes.entry(name_of(object)).or_default().push(object);
    }
    let mut of_release = BTreeMap::<_, BTreeSet<_>>::new();
    let mut open = Vec::new();
    for manifest in manifests.iter() {
        let name = name_of(manifest).filter(|_| json::namespace(manifest).is_empty());
        open.push(name.map(|name| {
            let namesakes = namesakes.get(&Some(name.clone()));
            let found = candidates(manifest, namesakes.map_or(&[], Vec::as_slice));
            let release = release(manifest).map(str::to_owned);
            if found.len() == 1 {
                of_release
                    .entry(release.clone())
                    .or_default()
                    .extend(found.clone());
            }
            (name, release, found)
        }));
    }
    let mut guesses = NamespaceGuesses::default();
    let mut open = open.into_iter();
    manifests.retain_mut(|manifest| {
        let Some((name, release, found)) = open.next().flatten() else {
            return true;
        };
        let only = |set: &BTreeSet<&'a str>| set.first().copied().filter(|_| set.len() == 1);
        let beside = of_release.get(&release).and_then(only);
        let namespace = match (only(&found), beside) {
            (Some(namespace), _) => namespace,
            (None, Some(namespace)) if found.is_empty() || found.contains(namespace) => namespace,
            _ if found.is_empty() || found.contains(default) => default,
            _ => {
                let found = found.into_iter().map(str::to_owned).collect();
                guesses.ambiguous.push((name, found));
                return false;
            }
        };
        if namespace != default {
            *guesses.placed.entry(namespace.to_owned()).or_default() += 1;
        }
        manifest["metadata"]["namespace"] = namespace.into();
        true
    });
    guesses
}
