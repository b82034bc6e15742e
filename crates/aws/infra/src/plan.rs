//! The difference between a description and an account.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;

use serde::Serialize;
use serde_json::{Value, json};

use crate::{Description, Resource, Scope, Site};

/// A resource as the account holds it.
#[derive(Debug, Clone, PartialEq)]
pub struct Found {
    pub resource: Resource,
    pub tags: BTreeMap<String, String>,
    /// What AWS addresses it by, where that is not its name: a queue's URL, an association's id.
    pub handle: String,
    /// The instance profiles that hold a role.
    pub profiles: Vec<String>,
}

impl Found {
    pub fn new(resource: Resource, tags: BTreeMap<String, String>) -> Self {
        Self { resource, tags, handle: String::new(), profiles: Vec::new() }
    }

    fn is_ours(&self, site: &Site) -> bool {
        site.tags().iter().all(|(key, value)| self.tags.get(key) == Some(value))
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Action {
    Create,
    Update,
    /// Delete, then create.
    Replace,
    Delete,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize)]
pub struct Difference {
    pub field: String,
    pub found: Option<String>,
    pub wanted: Option<String>,
}

#[derive(Debug, Clone, PartialEq, Serialize)]
pub struct Change {
    pub action: Action,
    pub kind: &'static str,
    pub name: String,
    pub differences: Vec<Difference>,
    /// Why Joiner will not make this change.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub blocked: Option<String>,
    #[serde(skip)]
    pub wanted: Option<Resource>,
    #[serde(skip)]
    pub found: Option<Found>,
}

#[derive(Debug, Clone, Default, PartialEq, Serialize)]
pub struct Plan {
    pub changes: Vec<Change>,
    /// Resources that have one of our names but not our tags, and stay as they are.
    pub notes: Vec<String>,
}

impl Plan {
    /// What `apply` would do. `found` lists what exists within the description's [`Scope`].
    pub fn to_apply(description: &Description, found: &[Found]) -> Self {
        let Description { site, options, resources } = description;
        let is_wanted = |found: &&Found| resources.iter().any(|wanted| wanted.is_same_as(&found.resource));
        let unwanted: Vec<_> = found.iter().filter(|found| !is_wanted(found)).cloned().collect();
        let mut plan = Self::to_destroy(site, &site.scope(options), &unwanted, false);
        for wanted in resources {
            let existing = found.iter().find(|found| found.resource.is_same_as(wanted));
            // EKS remembers the role itself, not its ARN.
            let is_new =
                |role| !found.iter().any(|found| found.resource.kind() == "role" && found.resource.name() == role);
            plan.reconcile(site, wanted, existing, wanted.role().is_some_and(is_new));
        }
        plan
    }

    /// What `destroy` would do. With `force`, roles are taken out of the instance profiles that hold them.
    pub fn to_destroy(site: &Site, scope: &Scope, found: &[Found], force: bool) -> Self {
        let mut plan = Self::default();
        let in_scope = |found: &&Found| match &found.resource {
            Resource::SpotRole => false,
            // An association of ours that someone has pointed at another role belongs to no part.
            tied => tied.role().is_none_or(|role| {
                scope.roles.iter().any(|ours| ours == role)
                    || found.is_ours(site) && !role.starts_with(&site.queue_name())
            }),
        };
        for found in found.iter().rev().filter(in_scope) {
            if !found.is_ours(site) {
                plan.note_foreign(found);
                continue;
            }
            let mut change = Change::new(Action::Delete, &found.resource, None, Some(found));
            change.blocked = (!force && !found.profiles.is_empty()).then(|| {
                let profiles = found.profiles.join(", ");
                format!("nodes may still use it through {profiles}: delete their EC2NodeClasses first, or give --force")
            });
            plan.changes.push(change);
        }
        plan
    }

    pub fn blocked(&self) -> impl Iterator<Item = &Change> {
        self.changes.iter().filter(|change| change.blocked.is_some())
    }

    fn reconcile(&mut self, site: &Site, wanted: &Resource, found: Option<&Found>, role_is_new: bool) {
        let Some(found) = found else {
            return self.changes.push(Change::new(Action::Create, wanted, Some(wanted), None));
        };
        let action = if wanted.role().is_some() { Action::Replace } else { Action::Update };
        let mut change = Change::new(action, wanted, Some(wanted), Some(found));
        change.differences = differences(&found.resource, wanted);
        if change.differences.is_empty() && !role_is_new {
            if !found.is_ours(site) && *wanted != Resource::SpotRole {
                self.note_foreign(found);
            }
            return;
        }
        change.blocked =
            (!found.is_ours(site)).then(|| "it was not created by joiner infra apply for this cluster".into());
        self.changes.push(change);
    }

    fn note_foreign(&mut self, Found { resource, .. }: &Found) {
        self.notes.push(format!(
            "{} {} does not carry the tags of joiner infra apply, and is left alone",
            resource.kind(),
            resource.name()
        ));
    }
}

impl Change {
    fn new(action: Action, subject: &Resource, wanted: Option<&Resource>, found: Option<&Found>) -> Self {
        Self {
            action,
            kind: subject.kind(),
            name: subject.name(),
            differences: Vec::new(),
            blocked: None,
            wanted: wanted.cloned(),
            found: found.cloned(),
        }
    }
}

fn differences(found: &Resource, wanted: &Resource) -> Vec<Difference> {
    let [found, wanted] = [found, wanted].map(|resource| {
        let mut fields = BTreeMap::new();
        flatten("", &json!(resource), &mut fields);
        fields
    });
    let none = BTreeSet::new();
    let fields = found.keys().chain(wanted.keys()).collect::<BTreeSet<_>>();
    let only = |these: &BTreeSet<String>, others| {
        Some(these.difference(others).cloned().collect::<Vec<_>>().join(", ")).filter(|text| !text.is_empty())
    };
    let difference = |field: &String| {
        let found = found.get(field).unwrap_or(&none);
        let wanted = wanted.get(field).unwrap_or(&none);
        (found != wanted).then(|| Difference {
            field: field.clone(),
            found: only(found, wanted),
            wanted: only(wanted, found),
        })
    };
    fields.into_iter().filter_map(difference).collect()
}

/// The set of values at each path. AWS reorders lists in a policy and writes a list of one as its item.
fn flatten(path: &str, value: &Value, fields: &mut BTreeMap<String, BTreeSet<String>>) {
    let below = |key: &str| if path.is_empty() { key.to_owned() } else { format!("{path}.{key}") };
    match value {
        Value::Null => {}
        Value::Object(entries) => entries.iter().for_each(|(key, value)| flatten(&below(key), value, fields)),
        Value::Array(items) => {
            for (index, item) in items.iter().enumerate() {
                let key = item["Sid"].as_str().map_or_else(|| index.to_string(), str::to_owned);
                flatten(&if item.is_object() { below(&key) } else { path.to_owned() }, item, fields);
            }
        }
        scalar => {
            let text = scalar.as_str().map_or_else(|| scalar.to_string(), str::to_owned);
            fields.entry(path.to_owned()).or_default().insert(text);
        }
    }
}

impl fmt::Display for Change {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let verb = match self.action {
            Action::Create => "+ create",
            Action::Update => "~ update",
            Action::Replace => "~ replace",
            Action::Delete => "- delete",
        };
        write!(f, "{verb} {} {}", self.kind, self.name)
    }
}

impl fmt::Display for Plan {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        for change in &self.changes {
            writeln!(f, "{change}")?;
            for Difference { field, found, wanted } in &change.differences {
                let [found, wanted] = [found, wanted].map(|side| side.as_deref().unwrap_or("(none)").escape_debug());
                writeln!(f, "    {}: {found} -> {wanted}", field.escape_debug())?;
            }
            if let Some(reason) = &change.blocked {
                writeln!(f, "    blocked: {reason}")?;
            }
        }
        self.notes.iter().try_for_each(|note| writeln!(f, "note: {note}"))?;
        match self.changes.len() {
            0 => writeln!(f, "No changes."),
            1 => writeln!(f, "1 change."),
            count => writeln!(f, "{count} changes."),
        }
    }
}
