//! Gives journal entries to a route.

use std::borrow::Cow;

use joiner_agent_base::config::routes::JournalSelector;
use joiner_agent_base::delivery::batcher::Batcher;
use sdjournal::EntryRef;

use super::writer::{Event, RouteWriter};
use crate::rules::LogRules;

/// Writes an entry, if the selector takes it.
pub fn write_entry(
    writer: &mut RouteWriter,
    batcher: &mut Batcher,
    entry: &EntryRef,
    selector: &JournalSelector,
    rules: &LogRules,
) {
    let has = |(name, values): (&String, &Vec<String>)| {
        let own = entry.get(name);
        values.iter().any(|value| own == Some(value.as_bytes()))
    };
    if !selector.fields.is_empty() && !selector.fields.iter().any(has) {
        return;
    }
    let raw: Vec<_> = entry
        .iter_fields()
        .map(|(name, value)| (name, String::from_utf8_lossy(value)))
        .collect();
    // Any field may hold a secret, as a command line does.
    let redacted: Vec<_> = raw
        .iter()
        .map(|(name, value)| (*name, key(name, selector), rules.redact(value)))
        .collect();
    let value = |wanted: &str| {
        let found = redacted.iter().find(|(name, ..)| *name == wanted);
        found.map(|(.., value)| &**value)
    };
    let fields: Vec<_> = redacted
        .iter()
        .map(|(_, key, value)| (&**key, &**value))
        .collect();
    let event = Event {
        unit: value("_SYSTEMD_UNIT"),
        ..Event::at((entry.realtime_usec() / 1000) as i64)
    };
    let message = value("MESSAGE").unwrap_or_default();
    writer.write(batcher, event, message, &fields);
}

fn key<'a>(name: &'a str, selector: &JournalSelector) -> Cow<'a, str> {
    let stripped = name
        .strip_prefix('_')
        .filter(|_| selector.strip_underscores);
    let name = stripped.unwrap_or(name);
    if selector.lowercase {
        name.to_ascii_lowercase().into()
    } else {
        name.into()
    }
}
