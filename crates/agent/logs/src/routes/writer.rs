//! Turns the records of one log into events, as a route says.

use std::sync::Arc;
use std::time::{Duration, Instant};

use bumpalo::Bump;
use joiner_agent_base::delivery::batch::Destination;
use joiner_agent_base::delivery::batcher::Batcher;
use joiner_agent_base::delivery::escaped::Escaped;

use super::Route;
use super::destination::{self, Destinations};
use super::origin::Origin;
pub use super::record::Event;
use super::record::Record;
use super::value::{Fields, Value, unescaped};
use crate::record::Stream;

/// A source gives way to the others after this long. A usual turn takes a few milliseconds.
const LONGEST_TURN: Duration = Duration::from_millis(50);

/// Ends the turn of a source whose regular expressions are slow.
/// It runs from the first record, so that a log that is slow to open still gets a whole turn.
#[derive(Default)]
pub struct TurnTimer(Option<Instant>);

impl TurnTimer {
    pub fn check(&mut self, batcher: &mut Batcher) {
        let now = Instant::now();
        if now - *self.0.get_or_insert(now) >= LONGEST_TURN {
            batcher.end_turn();
        }
    }
}

/// Writes the records of one turn of one log.
pub struct RouteWriter<'w> {
    route: &'w Route,
    origin: Origin,
    /// This is where all records go, unless the names depend on the record.
    destination: Arc<Destination>,
    by_record: Option<&'w mut Destinations>,
    timer: TurnTimer,
    arena: Bump,
    names: String,
    message: Escaped,
}

impl<'w> RouteWriter<'w> {
    pub fn new(route: &'w Route, origin: Origin, destinations: &'w mut Destinations) -> Self {
        destinations.expect_entity(origin.entity.as_ref());
        Self {
            route,
            destination: destination::of_origin(route, &origin),
            origin,
            by_record: destination::varies(route).then_some(destinations),
            timer: TurnTimer::default(),
            arena: Bump::new(),
            names: String::new(),
            message: Escaped::default(),
        }
    }

    /// Writes the record that begins with `fields`. `text` is what `match.text` looks at.
    pub fn write(
        &mut self,
        batcher: &mut Batcher,
        event: Event,
        text: &str,
        fields: &[(&str, &str)],
    ) {
        self.timer.check(batcher);
        let route = self.route;
        if !route.takes_text(text) {
            return;
        }
        let has_opted_out = |stream| self.origin.has_opted_out(stream);
        if route.entry.exclude_annotation
            && has_opted_out(event.stream)
            && (route.entry.exclude_by_stream != Some(false)
                || Stream::BOTH.into_iter().all(has_opted_out))
        {
            batcher.filtered += 1;
            return;
        }
        self.arena.reset();
        let arena = &self.arena;
        let mut record = Record {
            arena,
            origin: &self.origin,
            event,
            fields: Fields::with_capacity_in(fields.len() + 20, arena),
            variables: Fields::new_in(arena),
        };
        let texts = fields.iter().map(|(key, text)| (*key, Value::Text(text)));
        record.fields.extend(texts);
        let now = batcher.now();
        let kept = record.run(&route.steps, &route.parsers, now);
        let content = match &route.entry.log_key {
            _ if !kept || record.fields.is_empty() => None,
            None => Some(Value::Object(&record.fields)),
            Some(path) => record.get(path.keys()),
        };
        let text = content.and_then(|content| content.text(arena));
        let Some(content) = content.filter(|_| text != Some("")) else {
            batcher.filtered += 1;
            return;
        };
        let destination = self
            .by_record
            .as_mut()
            .and_then(|destinations| destinations.of(&record, route, &mut self.names, now))
            .unwrap_or(&self.destination);
        let message = &mut self.message;
        message.clear();
        match text {
            Some(text) => message.push(text),
            None => content.write(message),
        }
        let millis = record.event.millis;
        let no_suffix = Escaped::default();
        if message.size() <= Batcher::room(&no_suffix) {
            batcher.push(destination, millis, message, &no_suffix);
        } else if let Some(fields) = content.fields(arena)
            && let Some((index, text)) = longest_text(&fields, arena)
        {
            // Each piece of the longest text gets a copy of the other fields.
            let render = |piece: &str| {
                let mut fields = fields.to_vec();
                fields[index].1 = Value::Text(piece);
                let mut message = Escaped::default();
                Value::Object(&fields).write(&mut message);
                unescaped(&message)
            };
            batcher.push_split(destination, millis, text, &no_suffix, &render);
        } else {
            let text = unescaped(message);
            batcher.push_split(destination, millis, &text, &no_suffix, &str::to_owned);
        }
    }
}

fn longest_text<'a>(fields: &Fields<'a>, arena: &'a Bump) -> Option<(usize, &'a str)> {
    let values = fields.iter().enumerate();
    values
        .filter_map(|(index, (_, value))| Some((index, value.text(arena)?)))
        .max_by_key(|(_, text)| text.len())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_turn_ends_once_its_records_have_taken_too_long() {
        let mut batcher = Batcher::new(0);
        let mut timer = TurnTimer::default();
        timer.check(&mut batcher);
        assert!(!batcher.is_full());
        std::thread::sleep(LONGEST_TURN);
        timer.check(&mut batcher);
        assert!(batcher.is_full());
    }
}
