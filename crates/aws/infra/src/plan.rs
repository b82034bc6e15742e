//! Compares the desired resources with those that an account has, and lists the changes to make.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;

use serde::Serialize;
use serde_json::{Value, json};

use crate::{ClusterLocation, DesiredState, InfraResource, ResourceScope};

/// A resource as the account holds it.
#[derive(Debug, Clone, PartialEq)]
pub struct ExistingResource {
    pub resource: InfraResource,
    pub tags: BTreeMap<String, String>,
    /// The identifier that AWS's API takes where that is not the name: a queue's URL, or an
    /// association's id.
    pub handle: String,
    /// The ARN by which a rule, an access entry or an association is tagged.
    pub arn: String,
    /// The instance profiles that hold a role.
    pub profiles: Vec<String>,
}

impl ExistingResource {
    pub fn new(resource: InfraResource, tags: BTreeMap<String, String>) -> Self {
        Self {
            resource,
            tags,
            handle: String::new(),
            arn: String::new(),
            profiles: Vec::new(),
        }
    }

    fn is_ours(&self, location: &ClusterLocation) -> bool {
        location
            .tags()
            .iter()
            .all(|(key, value)| self.tags.get(key) == Some(value))
    }
}

/// What a change does to its resource.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum ResourceAction {
    Create,
    Update,
    /// The resource is deleted, and then created again.
    Replace,
    Delete,
}

/// One field whose value in the account is not the desired one.
#[derive(Debug, Clone, PartialEq, Eq, Serialize)]
pub struct FieldDifference {
    pub field: String,
    pub found: Option<String>,
    pub wanted: Option<String>,
}

/// One resource to create, update, replace or delete.
#[derive(Debug, Clone, PartialEq, Serialize)]
pub struct ResourceChange {
    pub action: ResourceAction,
    pub kind: &'static str,
    pub name: String,
    pub differences: Vec<FieldDifference>,
    /// Why Joiner will not make this change.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub blocked: Option<String>,
    #[serde(skip)]
    pub wanted: Option<InfraResource>,
    #[serde(skip)]
    pub found: Option<ExistingResource>,
    /// The tags that the resource must have. Any others stay.
    #[serde(skip)]
    pub tags: BTreeMap<String, String>,
}

/// The changes that `joiner infra apply` or `destroy` would make, in order.
#[derive(Debug, Clone, Default, PartialEq, Serialize)]
pub struct InfraPlan {
    pub changes: Vec<ResourceChange>,
    /// Notes on what is left alone, such as resources that have one of Joiner's names but not its
    /// tags.
    pub notes: Vec<String>,
}

impl InfraPlan {
    /// Returns what `apply` would do. `found` lists what exists within the description's
    /// [`ResourceScope`].
    pub fn to_apply(desired: &DesiredState, found: &[ExistingResource]) -> Self {
        let DesiredState {
            location,
            options,
            resources,
        } = desired;
        let is_wanted = |found: &&ExistingResource| {
            resources
                .iter()
                .any(|wanted| wanted.is_same_as(&found.resource))
        };
        let unwanted: Vec<_> = found
            .iter()
            .filter(|found| !is_wanted(found))
            .cloned()
            .collect();
        let mut plan = Self::to_destroy(location, &location.scope(options), &unwanted, false);
        for wanted in resources {
            let existing = found.iter().find(|found| found.resource.is_same_as(wanted));
            // EKS refers to a role by its unique id, not its ARN, so what is tied to a recreated
            // role must be replaced.
            let is_new = |role| {
                !found.iter().any(
                    |found| matches!(&found.resource, InfraResource::Role(own) if own.name == role),
                )
            };
            plan.reconcile(desired, wanted, existing, wanted.role().is_some_and(is_new));
        }
        for change in &mut plan.changes {
            change.tags = desired.tags_of("joiner");
        }
        plan
    }

    /// Returns what `destroy` would do. With `force`, roles are taken out of the instance profiles
    /// that hold them.
    pub fn to_destroy(
        location: &ClusterLocation,
        scope: &ResourceScope,
        found: &[ExistingResource],
        force: bool,
    ) -> Self {
        let mut plan = Self::default();
        let in_scope = |found: &&ExistingResource| match &found.resource {
            InfraResource::SpotRole => false,
            // If someone has pointed one of Joiner's associations at a foreign role, it belongs to
            // no part, so every scope includes it.
            tied => tied.role().is_none_or(|role| {
                scope.roles.iter().any(|ours| ours == role)
                    || found.is_ours(location) && !role.starts_with(&location.queue_name())
            }),
        };
        for found in found.iter().rev().filter(in_scope) {
            if !found.is_ours(location) {
                plan.note_foreign(found);
                continue;
            }
            let mut change =
                ResourceChange::new(ResourceAction::Delete, &found.resource, None, Some(found));
            if !force && !found.profiles.is_empty() {
                let profiles = found.profiles.join(", ");
                change.blocked = Some(format!(
                    "nodes may still use it through {profiles}: delete their EC2NodeClasses \
                     first, or give --force"
                ));
            }
            plan.changes.push(change);
        }
        plan
    }

    pub fn blocked(&self) -> impl Iterator<Item = &ResourceChange> {
        self.changes
            .iter()
            .filter(|change| change.blocked.is_some())
    }

    fn reconcile(
        &mut self,
        desired: &DesiredState,
        wanted: &InfraResource,
        found: Option<&ExistingResource>,
        role_is_new: bool,
    ) {
        let location = &desired.location;
        let Some(found) = found else {
            self.changes.push(ResourceChange::new(
                ResourceAction::Create,
                wanted,
                Some(wanted),
                None,
            ));
            return;
        };
        let mut change =
            ResourceChange::new(ResourceAction::Update, wanted, Some(wanted), Some(found));
        change.differences = differences(&found.resource, wanted);
        // Of what is tied to a role, only the tags can be updated.
        if wanted.role().is_some() && (role_is_new || !change.differences.is_empty()) {
            change.action = ResourceAction::Replace;
        }
        if *wanted != InfraResource::SpotRole {
            change
                .differences
                .extend(tag_differences(&found.tags, &desired.options.tags));
        }
        if change.differences.is_empty() && !role_is_new {
            if !found.is_ours(location) && *wanted != InfraResource::SpotRole {
                self.note_foreign(found);
            }
            return;
        }
        if !found.is_ours(location) {
            change.blocked =
                Some("it was not created by joiner infra apply for this cluster".into());
        }
        self.changes.push(change);
    }

    fn note_foreign(&mut self, ExistingResource { resource, .. }: &ExistingResource) {
        self.notes.push(format!(
            "{} {} does not carry the tags of joiner infra apply, and is left alone",
            resource.kind(),
            resource.name()
        ));
    }
}

impl ResourceChange {
    fn new(
        action: ResourceAction,
        subject: &InfraResource,
        wanted: Option<&InfraResource>,
        found: Option<&ExistingResource>,
    ) -> Self {
        Self {
            action,
            kind: subject.kind(),
            name: subject.name(),
            differences: Vec::new(),
            blocked: None,
            wanted: wanted.cloned(),
            found: found.cloned(),
            tags: BTreeMap::new(),
        }
    }
}

/// Lists the wanted tags that a resource lacks. Other tools may tag it too, so no tag is one too many.
fn tag_differences(
    found: &BTreeMap<String, String>,
    wanted: &BTreeMap<String, String>,
) -> impl Iterator<Item = FieldDifference> {
    let lacking = wanted
        .iter()
        .filter(|(key, value)| found.get(*key) != Some(value));
    lacking.map(|(key, value)| FieldDifference {
        field: format!("tags.{key}"),
        found: found.get(key).cloned(),
        wanted: Some(value.clone()),
    })
}

fn differences(found: &InfraResource, wanted: &InfraResource) -> Vec<FieldDifference> {
    let [found, wanted] = [found, wanted].map(|resource| {
        let mut fields = BTreeMap::new();
        flatten("", &json!(resource), &mut fields);
        fields
    });
    let none = BTreeSet::new();
    let fields = found.keys().chain(wanted.keys()).collect::<BTreeSet<_>>();
    let only = |these: &BTreeSet<String>, others| {
        Some(
            these
                .difference(others)
                .cloned()
                .collect::<Vec<_>>()
                .join(", "),
        )
        .filter(|text| !text.is_empty())
    };
    let difference = |field: &String| {
        let found = found.get(field).unwrap_or(&none);
        let wanted = wanted.get(field).unwrap_or(&none);
        // A boundary that nobody asked Joiner for is an administrator's, and must stay.
        if found == wanted || (field == "permissionsBoundary" && wanted.is_empty()) {
            return None;
        }
        Some(FieldDifference {
            field: field.clone(),
            found: only(found, wanted),
            wanted: only(wanted, found),
        })
    };
    fields.into_iter().filter_map(difference).collect()
}

/// Collects the set of values at each path. Sets are compared because AWS reorders the lists in a
/// policy, and writes a list of one item as that item.
fn flatten(path: &str, value: &Value, fields: &mut BTreeMap<String, BTreeSet<String>>) {
    let below = |key: &str| {
        if path.is_empty() {
            key.to_owned()
        } else {
            format!("{path}.{key}")
        }
    };
    match value {
        Value::Null => {}
        Value::Object(entries) => entries
            .iter()
            .for_each(|(key, value)| flatten(&below(key), value, fields)),
        Value::Array(items) => {
            for (index, item) in items.iter().enumerate() {
                let key = item["Sid"]
                    .as_str()
                    .map_or_else(|| index.to_string(), str::to_owned);
                flatten(
                    &if item.is_object() {
                        below(&key)
                    } else {
                        path.to_owned()
                    },
                    item,
                    fields,
                );
            }
        }
        scalar => {
            let text = scalar
                .as_str()
                .map_or_else(|| scalar.to_string(), str::to_owned);
            fields.entry(path.to_owned()).or_default().insert(text);
        }
    }
}

impl fmt::Display for ResourceChange {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let verb = match self.action {
            ResourceAction::Create => "+ create",
            ResourceAction::Update => "~ update",
            ResourceAction::Replace => "~ replace",
            ResourceAction::Delete => "- delete",
        };
        write!(f, "{verb} {} {}", self.kind, self.name)
    }
}

impl fmt::Display for InfraPlan {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        for change in &self.changes {
            writeln!(f, "{change}")?;
            for FieldDifference {
                field,
                found,
                wanted,
            } in &change.differences
            {
                let [found, wanted] =
                    [found, wanted].map(|side| side.as_deref().unwrap_or("(none)").escape_debug());
                writeln!(f, "    {}: {found} -> {wanted}", field.escape_debug())?;
            }
            if let Some(reason) = &change.blocked {
                writeln!(f, "    blocked: {reason}")?;
            }
        }
        self.notes
            .iter()
            .try_for_each(|note| writeln!(f, "note: {note}"))?;
        match self.changes.len() {
            0 => writeln!(f, "No changes."),
            1 => writeln!(f, "1 change."),
            count => writeln!(f, "{count} changes."),
        }
    }
}
