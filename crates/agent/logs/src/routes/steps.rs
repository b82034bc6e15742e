//! Runs a route's steps on a record.

use bumpalo::Bump;
use joiner_agent_base::config::routes::field::FieldSelector;
use joiner_agent_base::config::routes::step::{
    CaptureStep, Condition, LiftStep, NestStep, ParseStep, Step, Transfer,
};

use super::parsers::Parsers;
use super::record::{Record, put};
use super::value::{Field, Fields, Value, parse_object};
use crate::record::is_json_object;

/// The names of the variables that a `capture` step stores its numbered groups in.
pub const GROUP_NUMBERS: [&str; 10] = ["0", "1", "2", "3", "4", "5", "6", "7", "8", "9"];

impl<'a> Record<'a> {
    /// Returns whether the record is kept. `now` completes the times that state no year.
    pub fn run(&mut self, steps: &'a [Step], parsers: &'a Parsers, now: i64) -> bool {
        steps.iter().all(|step| self.step(step, parsers, now))
    }

    fn step(&mut self, step: &'a Step, parsers: &'a Parsers, now: i64) -> bool {
        match step {
            Step::Include(condition) => return self.meets(condition),
            Step::Exclude(condition) => return !self.meets(condition),
            Step::If(step) if self.meets(&step.when) => return self.run(&step.then, parsers, now),
            Step::If(step) => return self.run(&step.otherwise, parsers, now),
            Step::Parse(step) => self.parse(step, parsers, now),
            Step::AddKubernetes(step) => {
                if let Some(metadata) = self.origin.kubernetes(*step) {
                    put(&mut self.fields, "kubernetes", Value::Prepared(metadata));
                }
            }
            Step::Remove(selectors) => self.extract(selectors, |_| {}),
            Step::Keep(selectors) => keep(&mut self.fields, selectors, &[]),
            Step::Rename(step) => self.transfer(step, true),
            Step::Copy(step) => self.transfer(step, false),
            Step::Set(templates) | Step::Add(templates) => {
                for (path, template) in templates {
                    if (matches!(step, Step::Set(_)) || self.get(path.keys()).is_none())
                        && let Some(text) = self.fill(template)
                    {
                        self.set(path, Value::Text(text));
                    }
                }
            }
            Step::Let(templates) => {
                for (name, template) in templates {
                    if let Some(text) = self.fill(template) {
                        put(&mut self.variables, name, Value::Text(text));
                    }
                }
            }
            Step::Capture(step) => self.capture(step),
            Step::Nest(step) => self.nest(step),
            Step::Lift(step) => self.lift(step),
        }
        true
    }

    fn meets(&self, condition: &'a Condition) -> bool {
        let passes = |value: Value<'a>| {
            let text = || value.scalar(self.arena);
            let Condition {
                equals, matches, ..
            } = condition;
            (!condition.is_text || value.text(self.arena).is_some())
                && equals
                    .as_deref()
                    .is_none_or(|wanted| text() == Some(wanted))
                && matches
                    .as_ref()
                    .is_none_or(|pattern| text().is_some_and(|text| pattern.is_match(text)))
        };
        let has = |selector: &FieldSelector| {
            let any = |fields: &[Field<'a>]| {
                let mut fields = fields.iter();
                fields.any(|(key, value)| selector.picks(key) && passes(*value))
            };
            if selector.parent.is_empty() {
                return any(&self.fields);
            }
            self.get(&selector.parent)
                .and_then(|parent| parent.fields(self.arena))
                .is_some_and(|fields| any(&fields))
        };
        let Condition {
            field,
            value,
            all,
            any,
            not,
            ..
        } = condition;
        field.as_ref().is_none_or(has)
            && value
                .as_ref()
                .is_none_or(|value| self.fill(value).map(Value::Text).is_some_and(passes))
            && all.iter().all(|inner| self.meets(inner))
            && any
                .as_ref()
                .is_none_or(|any| any.iter().any(|inner| self.meets(inner)))
            && not.as_ref().is_none_or(|inner| !self.meets(inner))
    }

    fn parse(&mut self, step: &'a ParseStep, parsers: &'a Parsers, now: i64) {
        let arena = self.arena;
        let Some(original) = self.get(step.field.keys()) else {
            return;
        };
        let Some(parsed) = original
            .text(arena)
            .and_then(|text| self.parsed(text, step, parsers, now))
        else {
            return;
        };
        match (step.keep_others, step.keep_field) {
            (true, true) => {}
            (true, false) => self.remove(&step.field),
            (false, keep_field) => {
                self.fields.clear();
                if keep_field {
                    self.set(&step.field, original);
                }
            }
        }
        match (&step.into, parsed) {
            (_, Value::Object([])) => {}
            (Some(path), _) => self.set(path, parsed),
            (None, _) => {
                if let Some(fields) = parsed.fields(arena) {
                    self.merge(fields, step.overwrite);
                }
            }
        }
    }

    /// Returns the object that the step reads in `text`, and takes the event's time from it.
    fn parsed(
        &mut self,
        text: &'a str,
        step: &ParseStep,
        parsers: &'a Parsers,
        now: i64,
    ) -> Option<Value<'a>> {
        let arena = self.arena;
        let named = self.origin.parser_names(self.event.stream).iter();
        let annotated = named
            .filter(|name| step.annotation_parsers.0.is_match(name.as_str()))
            .find_map(|name| parsers.get(name));
        let (mut fields, millis) = if let Some(parser) = annotated {
            parser.parse(text, arena, now)?
        } else if !step.parsers.is_empty() {
            let mut names = step.parsers.iter();
            names.find_map(|name| parsers.get(name)?.parse(text, arena, now))?
        } else if step.into.is_some() && is_copied_whole(text, step) {
            return is_json_object(text).then(|| Value::Json(text.trim_ascii()));
        } else {
            (parse_object(text, arena)?, None)
        };
        self.event.millis = millis.unwrap_or(self.event.millis);
        if step.trim {
            for (_, value) in fields.iter_mut() {
                *value = trimmed(*value, arena).unwrap_or(*value);
            }
        }
        Some(Value::Object(fields.into_bump_slice()))
    }

    /// Takes the picked fields out of the record.
    fn extract(&mut self, selectors: &'a [FieldSelector], mut take: impl FnMut(Field<'a>)) {
        for siblings in selectors.chunk_by(|one, next| one.parent == next.parent) {
            self.edit(&siblings[0].parent, |fields| {
                fields.retain(|field| {
                    let picked = siblings.iter().any(|selector| selector.picks(field.0));
                    if picked {
                        take(*field);
                    }
                    !picked
                });
            });
        }
    }

    fn transfer(&mut self, step: &'a Transfer, moves: bool) {
        if let Some(value) = self.get(step.from.keys())
            && (step.overwrite || self.get(step.to.keys()).is_none())
        {
            if moves {
                self.remove(&step.from);
            }
            self.set(&step.to, value);
        }
    }

    fn capture(&mut self, step: &'a CaptureStep) {
        let text = self.fill(&step.value);
        let Some(found) = text.and_then(|text| step.matches.captures(text)) else {
            return;
        };
        let numbered = GROUP_NUMBERS.iter().enumerate();
        for (number, name) in step
            .matches
            .groups()
            .chain(numbered.map(|(n, name)| (n, *name)))
        {
            if let Some(group) = found.get(number) {
                put(&mut self.variables, name, Value::Text(group.as_str()));
            }
        }
    }

    fn nest(&mut self, step: &'a NestStep) {
        let arena = self.arena;
        let mut moved = Fields::new_in(arena);
        self.extract(&step.fields, |field| moved.push(field));
        if !moved.is_empty() {
            change_prefix(&mut moved, &step.remove_prefix, &step.add_prefix);
            self.set(&step.under, Value::Object(moved.into_bump_slice()));
        }
    }

    fn lift(&mut self, step: &'a LiftStep) {
        let object = self.get(step.field.keys());
        if let Some(mut fields) = object.and_then(|object| object.fields(self.arena)) {
            self.remove(&step.field);
            change_prefix(&mut fields, &step.remove_prefix, &step.add_prefix);
            self.merge(fields, true);
        }
    }
}

/// Says whether the text, if it is a JSON object, has fields and none that the step would trim.
fn is_copied_whole(text: &str, step: &ParseStep) -> bool {
    text.contains('"') && !(step.trim && text.contains(r#"\n""#))
}

fn trimmed<'a>(value: Value<'a>, arena: &'a Bump) -> Option<Value<'a>> {
    match value {
        Value::Json(json) if !json.ends_with(r#"\n""#) => None,
        _ => Some(Value::Text(value.text(arena)?.trim_end_matches('\n'))),
    }
}

fn change_prefix(fields: &mut Fields, remove: &str, add: &str) {
    let arena = fields.bump();
    for (key, _) in fields.iter_mut() {
        *key = key.strip_prefix(remove).unwrap_or(key);
        if !add.is_empty() {
            let mut longer =
                bumpalo::collections::String::with_capacity_in(add.len() + key.len(), arena);
            longer.push_str(add);
            longer.push_str(key);
            *key = longer.into_bump_str();
        }
    }
}

/// Leaves only the picked fields in the object that `keys` lead to.
fn keep(fields: &mut Fields, selectors: &[FieldSelector], keys: &[String]) {
    let arena = fields.bump();
    let mut kept = Fields::with_capacity_in(fields.len(), arena);
    for &(key, value) in fields.iter() {
        let here = |selector: &FieldSelector| selector.parent == keys && selector.picks(key);
        if selectors.iter().any(here) {
            kept.push((key, value));
            continue;
        }
        let deeper = selectors
            .iter()
            .filter_map(|selector| selector.parent.get(..=keys.len()))
            .find(|longer| longer.starts_with(keys) && longer[keys.len()] == key);
        if let Some(longer) = deeper
            && let Some(mut inner) = value.fields(arena)
        {
            keep(&mut inner, selectors, longer);
            if !inner.is_empty() {
                kept.push((key, Value::Object(inner.into_bump_slice())));
            }
        }
    }
    *fields = kept;
}
