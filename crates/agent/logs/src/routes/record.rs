//! A record on its way through a route's steps.

use std::collections::HashSet;

use bumpalo::Bump;
use joiner_agent_base::config::routes::field::FieldPath;
use joiner_agent_base::config::routes::template::{Part, Placeholder, Template};

use super::origin::Origin;
use super::value::{Field, Fields, Value, find};
use crate::record::Stream;

/// Up to this many pairs of keys, comparing each with each is faster than hashing.
const FEW_PAIRS: usize = 1024;

/// What is known of a record besides its fields.
#[derive(Clone, Copy)]
pub struct Event<'a> {
    pub millis: i64,
    pub stream: Stream,
    /// The systemd unit of a journal entry.
    pub unit: Option<&'a str>,
}

impl Event<'_> {
    pub fn at(millis: i64) -> Self {
        Self {
            millis,
            stream: Stream::Stdout,
            unit: None,
        }
    }
}

/// The fields of one record, with all that its steps and templates can refer to.
pub struct Record<'a> {
    pub arena: &'a Bump,
    pub origin: &'a Origin,
    pub event: Event<'a>,
    pub fields: Fields<'a>,
    pub variables: Fields<'a>,
}

impl<'a> Record<'a> {
    pub fn get(&self, keys: &[String]) -> Option<Value<'a>> {
        let (first, rest) = keys.split_first()?;
        rest.iter()
            .try_fold(find(&self.fields, first)?, |value, key| {
                value.get(key, self.arena)
            })
    }

    pub fn set(&mut self, path: &'a FieldPath, value: Value<'a>) {
        if let Some((key, parent)) = path.keys().split_last() {
            edit(&mut self.fields, parent, true, |fields| {
                put(fields, key, value);
            });
        }
    }

    pub fn remove(&mut self, path: &'a FieldPath) {
        if let Some((key, parent)) = path.keys().split_last() {
            self.edit(parent, |fields| fields.retain(|(own, _)| *own != key));
        }
    }

    /// Changes the object that `keys` lead to, if there is one.
    pub fn edit(&mut self, keys: &'a [String], change: impl FnOnce(&mut Fields<'a>)) {
        edit(&mut self.fields, keys, false, change);
    }

    /// Adds fields at the top. Where a key is there already, `overwrite` says which value stays.
    pub fn merge(&mut self, mut new: Fields<'a>, overwrite: bool) {
        if overwrite {
            remove_shared(&mut self.fields, &new);
        } else {
            remove_shared(&mut new, &self.fields);
        }
        self.fields.extend_from_slice_copy(&new);
    }

    pub fn placeholder(&self, placeholder: &Placeholder) -> Option<&'a str> {
        match placeholder {
            Placeholder::Field(path) => Some(self.get(path.keys())?.display(self.arena)),
            Placeholder::Variable(name) => find(&self.variables, name)?.text(self.arena),
            Placeholder::Unit => self.event.unit,
            _ => self.origin.placeholder(placeholder),
        }
    }

    /// Fills in a template. Returns `None` if a placeholder has no value.
    pub fn fill(&self, template: &'a Template) -> Option<&'a str> {
        let text_of = |part: &'a Part| match part {
            Part::Text(text) => Some(text.as_str()),
            Part::Placeholder(placeholder) => self.placeholder(placeholder),
        };
        if let [only] = template.0.as_slice() {
            return text_of(only);
        }
        let mut text = bumpalo::collections::String::new_in(self.arena);
        for part in &template.0 {
            text.push_str(text_of(part)?);
        }
        Some(text.into_bump_str())
    }
}

/// Sets a field, in its old place if it has one.
pub fn put<'a>(fields: &mut Fields<'a>, key: &'a str, value: Value<'a>) {
    match fields.iter().rposition(|(own, _)| *own == key) {
        Some(index) => fields[index].1 = value,
        None => fields.push((key, value)),
    }
}

/// Objects may be shared, so each one on the way is replaced by a changed copy.
fn edit<'a>(
    fields: &mut Fields<'a>,
    keys: &'a [String],
    create: bool,
    change: impl FnOnce(&mut Fields<'a>),
) {
    let Some((key, rest)) = keys.split_first() else {
        return change(fields);
    };
    let arena = fields.bump();
    let found = find(fields, key).and_then(|value| value.fields(arena));
    if let Some(mut inner) = found.or_else(|| create.then(|| Fields::new_in(arena))) {
        edit(&mut inner, rest, create, change);
        put(fields, key, Value::Object(inner.into_bump_slice()));
    }
}

fn remove_shared(fields: &mut Fields, others: &[Field]) {
    if fields.len().saturating_mul(others.len()) <= FEW_PAIRS {
        fields.retain(|(key, _)| find(others, key).is_none());
    } else {
        let keys: HashSet<&str> = others.iter().map(|(key, _)| *key).collect();
        fields.retain(|(key, _)| !keys.contains(*key));
    }
}
