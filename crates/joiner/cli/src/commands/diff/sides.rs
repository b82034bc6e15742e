//! Loads the two sides of a diff from files, and finds the objects that differ.

use std::collections::BTreeMap;
use std::path::PathBuf;

use anyhow::{Result, ensure};
use joiner_k8s_manifests::{Contents, InputProblem, Manifests, Options};
use joiner_preview::diff::{
    DiffKey, KindRegistry, ObjectChange, ShownValues, applied, compare, is_cluster_managed,
    is_node_or_claim, place_manifests, problem_text,
};
use serde_json::Value;

use super::Args;
use crate::units::count_with_noun;
use crate::{input, output};

/// The objects that differ, and the whole input before and after the change.
pub struct DiffInput {
    pub changes: Vec<ObjectChange>,
    pub not_compared: Vec<String>,
    pub before: Contents,
    pub after: Contents,
    /// Every object of the files could be read, and has a namespace if it needs one.
    pub is_complete: bool,
}

/// The objects of one side, by their identity.
pub type ObjectsById = BTreeMap<DiffKey, Value>;

/// The files of one side. Their warnings and errors have been printed.
pub struct SideFiles {
    pub objects: Vec<Value>,
    pub contents: Contents,
}

impl Args {
    fn namespace(&self) -> &str {
        self.namespace.as_deref().unwrap_or("default")
    }

    fn shown_values(&self) -> ShownValues {
        match self.show_values {
            true => ShownValues::AllButSecrets,
            false => ShownValues::Harmless,
        }
    }

    pub(super) fn manifests(&self, complete: bool) -> Manifests {
        let namespace = self.namespace().to_owned();
        let flags = self.settings.settings();
        Manifests::new(Options {
            namespace,
            complete,
            flags,
            ..Options::default()
        })
    }

    pub(super) fn read(&self, paths: &[PathBuf]) -> Result<SideFiles> {
        let mut manifests = self
            .manifests(false)
            .keeping(|object| object["kind"].is_string());
        input::read_files(paths, &mut manifests)?;
        let objects = manifests.take_kept();
        let contents = manifests.finish();
        self.show("warning", &contents.warnings);
        self.show("error", &contents.errors);
        Ok(SideFiles { objects, contents })
    }

    pub(super) fn kinds<'a>(&self, objects: impl IntoIterator<Item = &'a Value>) -> KindRegistry {
        let mut kinds = KindRegistry::new(self.namespace());
        joiner_k8s_manifests::crds()
            .iter()
            .for_each(|crd| kinds.learn(crd));
        objects.into_iter().for_each(|object| kinds.learn(object));
        kinds
    }

    /// Prints problems with secrets masked, because a message may quote the value that is wrong.
    pub(super) fn show(&self, label: &str, problems: &[InputProblem]) {
        let text = |problem| problem_text(problem, self.shown_values());
        input::show(label, &problems.iter().map(text).collect::<Vec<_>>());
    }

    /// Finds the namespaces of the manifests that name none, unless `--namespace` gives it. Returns
    /// the objects that had to be left out.
    pub(super) fn place<'a>(
        &self,
        kinds: &KindRegistry,
        manifests: &mut Vec<Value>,
        stored: impl IntoIterator<Item = &'a Value>,
        default: &str,
    ) -> Vec<String> {
        if self.namespace.is_some() {
            return Vec::new();
        }
        let guesses = place_manifests(kinds, manifests, stored, default);
        for (namespace, count) in guesses.placed {
            output::note(format_args!(
                "the namespace {namespace} is assumed for {} without one, going by the cluster; \
                 --namespace names another",
                count_with_noun(count, "object")
            ));
        }
        let leave_out = |(id, namespaces): (DiffKey, Vec<String>)| {
            output::error(format_args!(
                "{id} names no namespace, and there is one in each of {}; give --namespace",
                namespaces.join(", ")
            ));
            id.to_string()
        };
        guesses.ambiguous.into_iter().map(leave_out).collect()
    }

    /// Turns each manifest into the object that applying it would leave, and returns the
    /// differences.
    pub(super) fn apply(
        &self,
        kinds: &KindRegistry,
        old: &ObjectsById,
        new: &mut ObjectsById,
    ) -> Vec<ObjectChange> {
        let mut pruned = Vec::new();
        let change = |(id, manifest): (&DiffKey, &mut Value)| {
            let Some(stored) = old.get(id) else {
                return compare(kinds, None, Some(manifest), self.shown_values());
            };
            if is_stored(stored) {
                let fields = kinds.prune(manifest, stored).into_iter();
                pruned.extend(
                    fields.map(|field| InputProblem {
                        object: id.to_string(),
                        field,
                        message: "the API server does not store this field, so it is not compared"
                            .to_owned(),
                        ..InputProblem::default()
                    }),
                );
            }
            let result = applied(stored, manifest);
            let change = compare(kinds, Some(stored), Some(&result), self.shown_values());
            *manifest = if change.is_some() {
                result
            } else {
                stored.clone()
            };
            change
        };
        let changes = new.iter_mut().filter_map(change).collect();
        self.show("warning", &pruned);
        changes
    }
}

/// Whether an object comes from an API server, and not from an author.
fn is_stored(object: &Value) -> bool {
    object["metadata"]["uid"].is_string()
}

pub fn by_id(kinds: &KindRegistry, objects: impl IntoIterator<Item = Value>) -> ObjectsById {
    objects
        .into_iter()
        .filter_map(|object| Some((kinds.id(&object)?, object)))
        .collect()
}

pub fn of_files(args: &Args) -> Result<DiffInput> {
    let from = args.read(&args.from)?;
    let to = args.read(&args.to)?;
    ensure!(
        !(from.objects.is_empty() && to.objects.is_empty()),
        "neither side holds a Kubernetes object"
    );
    // An empty side more often means that a command in a pipe failed than that everything is added
    // or removed.
    for (flag, _) in [("--from", &from), ("--to", &to)]
        .iter()
        .filter(|(_, side)| side.objects.is_empty())
    {
        output::warn(format_args!(
            "{flag} holds no Kubernetes object, so every object differs"
        ));
    }
    let kinds = args.kinds(from.objects.iter().chain(&to.objects));
    // If `--from` is a dump of a cluster and `--to` is not, the manifests are applied on top of the
    // dump, as they would be to a cluster. An object that `--to` lacks is then kept.
    let is_overlay =
        from.objects.iter().any(is_node_or_claim) && !to.objects.iter().any(is_node_or_claim);
    let mut manifests = to.objects;
    manifests.retain(|object| !is_cluster_managed(object));
    let stored = from.objects.iter().filter(|it| is_overlay || is_stored(it));
    let not_compared = args.place(&kinds, &mut manifests, stored, args.namespace());
    let old = by_id(&kinds, from.objects);
    let mut new = by_id(&kinds, manifests);
    let mut changes = args.apply(&kinds, &old, &mut new);
    let mut before = args.manifests(false);
    let mut after = args.manifests(false);
    for (id, object) in old {
        before.add(object.clone());
        match new.remove(&id) {
            Some(successor) => after.add(successor),
            None if is_overlay || is_cluster_managed(&object) => after.add(object),
            None => changes.extend(compare(&kinds, Some(&object), None, args.shown_values())),
        }
    }
    new.into_values().for_each(|object| after.add(object));
    changes.sort_by(|a, b| a.id.cmp(&b.id));
    let is_complete =
        from.contents.errors.is_empty() && to.contents.errors.is_empty() && not_compared.is_empty();
    Ok(DiffInput {
        changes,
        not_compared,
        before: before.finish(),
        after: after.finish(),
        is_complete,
    })
}
