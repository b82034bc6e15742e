//! Cuts a failing case down to what makes it fail.

use serde::Deserialize;
use serde_json::{Value, json};

use crate::case::Case;
use crate::examination::{Examination, Finding};

/// Fields whose parts cannot be taken away without making an object invalid.
const KEPT_WHOLE: [&str; 4] = ["values", "labels", "allocatable", "requests"];

impl Case {
    /// Removes one part after another for as long as the fault remains. This goes by the judge's own
    /// filters, so it needs no control plane.
    pub fn shrink(&self, finding: &Finding) -> Self {
        let mut best = (json!(self), self.clone());
        let mut pointers = Vec::new();
        list_parts(&best.0, "", &mut pointers);
        // Going backwards leaves the pointers that are still to come valid. Whole objects go first.
        let whole = pointers
            .iter()
            .filter(|pointer| pointer.matches('/').count() == 2)
            .rev();
        for pointer in whole.clone().chain(pointers.iter().rev()).chain(whole) {
            let mut value = best.0.clone();
            if remove(&mut value, pointer).is_some()
                && let Ok(case) = Self::deserialize(&value)
                && case.is_whole()
                && Examination::of(&case)
                    .expected_findings()
                    .iter()
                    .any(|it| it.fault == finding.fault && it.plugins == finding.plugins)
            {
                best = (value, case);
            }
        }
        best.1
    }

    fn is_whole(&self) -> bool {
        let mut hosts = self.pods.iter().filter_map(|pod| pod.node.as_ref());
        !self.pools.is_empty()
            && hosts.all(|name| self.nodes.iter().any(|node| node.name == *name))
            && self
                .pods
                .iter()
                .all(|pod| pod.template.node_terms.iter().all(|term| !term.is_empty()))
            && self
                .volumes
                .iter()
                .all(|volume| volume.node_terms.iter().all(|term| !term.is_empty()))
    }
}

/// Lists the JSON pointer of every part, each before its own parts.
fn list_parts(value: &Value, pointer: &str, found: &mut Vec<String>) {
    let parts: Vec<_> = match value {
        Value::Array(items) => items
            .iter()
            .enumerate()
            .map(|(at, item)| (at.to_string(), item))
            .collect(),
        Value::Object(fields) => fields
            .iter()
            .map(|(name, field)| (name.replace('/', "~1"), field))
            .collect(),
        _ => Vec::new(),
    };
    for (name, part) in parts
        .into_iter()
        .filter(|(name, _)| !KEPT_WHOLE.contains(&name.as_str()))
    {
        let pointer = format!("{pointer}/{name}");
        found.push(pointer.clone());
        list_parts(part, &pointer, found);
    }
}

/// Takes an item out of its list, turns a flag off, or unsets a field.
fn remove(value: &mut Value, pointer: &str) -> Option<()> {
    let (parent, name) = pointer.rsplit_once('/')?;
    let name = name.replace("~1", "/");
    match value.pointer_mut(parent)? {
        Value::Array(items) => name
            .parse()
            .ok()
            .filter(|at| *at < items.len())
            .map(|at| drop(items.remove(at))),
        Value::Object(fields) => match fields.get_mut(&name)? {
            Value::Null => None,
            Value::Bool(flag) => std::mem::take(flag).then_some(()),
            _ => fields.shift_remove(&name).map(drop),
        },
        _ => None,
    }
}
