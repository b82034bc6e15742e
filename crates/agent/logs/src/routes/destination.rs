//! Names the log group and the log stream of a routed record.

use std::collections::HashMap;
use std::sync::Arc;

use joiner_agent_base::config::routes::template::{NameTemplates, Part, Placeholder};
use joiner_agent_base::config::values::{MAX_GROUP_CHARS, is_group_letter};
use joiner_agent_base::delivery::batch::Destination;
use serde_json::Value;
use xxhash_rust::xxh3::xxh3_128;

use super::Route;
use super::origin::Origin;
use super::record::Record;

/// A field such as a request's id would otherwise cost a new stream and a call for each record.
const MAX_DESTINATIONS_AN_HOUR: usize = 1000;
const HOUR_MILLIS: i64 = 3_600_000;
/// This stands in a name for a placeholder that has no value.
const UNKNOWN: &str = "unknown";

/// The destinations that the records of one log have named lately.
#[derive(Default)]
pub struct Destinations {
    by_hash: HashMap<u128, Arc<Destination>>,
    since: i64,
    warned: bool,
}

impl Destinations {
    /// Returns the record's destination, or `None` if the log has named too many.
    pub(super) fn of(
        &mut self,
        record: &Record,
        route: &Route,
        names: &mut String,
        now: i64,
    ) -> Option<&Arc<Destination>> {
        let value = |placeholder: &Placeholder| record.placeholder(placeholder);
        names.clear();
        push_name(names, &route.entry.log_group_name, value);
        let split = names.len();
        names.push('\n');
        push_name(names, &route.entry.log_stream_name, value);
        if now - self.since >= HOUR_MILLIS {
            self.by_hash.clear();
            self.since = now;
        }
        let hash = xxh3_128(names.as_bytes());
        if self.by_hash.len() >= MAX_DESTINATIONS_AN_HOUR && !self.by_hash.contains_key(&hash) {
            if !std::mem::replace(&mut self.warned, true) {
                tracing::warn!(
                    "the records of one log name over {MAX_DESTINATIONS_AN_HOUR} streams an hour \
                     on the route {}; the rest are named as if they lacked their fields",
                    route.entry.name
                );
            }
            return None;
        }
        let entity = record.origin.entity.as_ref();
        let new = || destination(&names[..split], &names[split + 1..], route, entity);
        Some(self.by_hash.entry(hash).or_insert_with(new))
    }

    /// Forgets the destinations if the log's entity is no longer theirs.
    pub(super) fn expect_entity(&mut self, entity: Option<&Value>) {
        let any = self.by_hash.values().next();
        if any.is_some_and(|destination| destination.entity.as_ref() != entity) {
            self.by_hash.clear();
        }
    }
}

/// Says whether two records of one log can have different destinations.
pub(super) fn varies(route: &Route) -> bool {
    let names = [&route.entry.log_group_name, &route.entry.log_stream_name];
    let templates = names.into_iter().flat_map(|name| &name.0);
    templates.flat_map(|template| &template.0).any(|part| {
        matches!(
            part,
            Part::Placeholder(Placeholder::Field(_) | Placeholder::Variable(_) | Placeholder::Unit)
        )
    })
}

/// Returns the destination of a record that has no fields.
pub(super) fn of_origin(route: &Route, origin: &Origin) -> Arc<Destination> {
    let names = [&route.entry.log_group_name, &route.entry.log_stream_name];
    let [group, stream] = names.map(|templates| {
        let mut name = String::new();
        push_name(&mut name, templates, |placeholder| {
            origin.placeholder(placeholder)
        });
        name
    });
    destination(&group, &stream, route, origin.entity.as_ref())
}

fn push_name<'a>(
    out: &mut String,
    templates: &NameTemplates,
    value: impl Fn(&Placeholder) -> Option<&'a str>,
) {
    let start = out.len();
    for template in &templates.0 {
        out.truncate(start);
        let mut complete = true;
        for part in &template.0 {
            match part {
                Part::Text(text) => out.push_str(text),
                Part::Placeholder(placeholder) => {
                    let text = value(placeholder);
                    complete &= text.is_some();
                    out.push_str(text.unwrap_or(UNKNOWN));
                }
            }
        }
        if out.len() == start {
            out.push_str(UNKNOWN);
        } else if complete {
            return;
        }
    }
}

fn destination(
    group: &str,
    stream: &str,
    route: &Route,
    entity: Option<&Value>,
) -> Arc<Destination> {
    let legal = |letter| if is_group_letter(letter) { letter } else { '_' };
    let group: String = group.chars().take(MAX_GROUP_CHARS).map(legal).collect();
    let destination = if route.entry.embedded_metrics {
        Destination::for_metrics(&group, stream)
    } else {
        Destination::new(&group, stream)
    };
    match entity {
        Some(entity) => destination.with_entity(entity.clone()),
        None => destination,
    }
}
