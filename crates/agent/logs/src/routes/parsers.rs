//! The named parsers, which turn text into fields and a time.

use std::collections::BTreeMap;

use anyhow::{Context, ensure};
use bumpalo::Bump;
use jiff::fmt::strtime;
use jiff::tz::TimeZone;
use joiner_agent_base::config::routes::parser::{FieldType, ParserEntry, ParserFormat};

use super::value::{Fields, Value, find, parse_object};
use crate::files::timestamps::TimestampFormat;

const BUILT_IN: &str = include_str!("parsers.json");

/// The configured parsers and the built-in ones, by name.
#[derive(Debug, Default)]
pub struct Parsers(BTreeMap<String, Parser>);

impl Parsers {
    /// Compiling the built-in parsers takes time and memory, so only the `wanted` ones are.
    pub fn new(
        entries: &BTreeMap<String, ParserEntry>,
        wanted: impl Fn(&str) -> bool,
    ) -> anyhow::Result<Self> {
        let mut entries = entries.clone();
        let built_in: BTreeMap<String, serde_json::Value> = serde_json::from_str(BUILT_IN)?;
        for (name, entry) in built_in {
            if wanted(&name) && !entries.contains_key(&name) {
                entries.insert(name, serde_json::from_value(entry)?);
            }
        }
        let parsers = entries.into_iter().map(|(name, entry)| {
            let parser =
                Parser::new(entry).with_context(|| format!("joiner.logs.parsers.{name}"))?;
            Ok((name, parser))
        });
        parsers.collect::<anyhow::Result<_>>().map(Self)
    }

    pub fn get(&self, name: &str) -> Option<&Parser> {
        self.0.get(name)
    }
}

/// One checked entry of `joiner.logs.parsers`.
#[derive(Debug)]
pub struct Parser {
    entry: ParserEntry,
    /// The numbers and names of the expression's groups.
    groups: Vec<(usize, String)>,
    time: Option<TimeFormat>,
}

#[derive(Debug)]
enum TimeFormat {
    EpochSeconds,
    Calendar(TimestampFormat),
}

impl TimeFormat {
    fn new(format: &str, offset: Option<&str>) -> anyhow::Result<Self> {
        if format.starts_with("%s") {
            return Ok(Self::EpochSeconds);
        }
        let zone = match offset {
            None => TimeZone::UTC,
            Some(text) => strtime::parse("%z", text.replace(':', ""))
                .ok()
                .and_then(|time| time.offset())
                .with_context(|| format!("time_offset: {text:?} is not like -0500"))?
                .to_time_zone(),
        };
        let synonyms = [
            ("%c", "%a %b %e %T %Y"),
            ("%r", "%I:%M:%S %p"),
            ("%x", "%D"),
            ("%X", "%T"),
            ("%L", "%f"),
            ("%l", "%I"),
            ("%e", "%d"),
            ("%k", "%H"),
            ("%h", "%b"),
            ("%F", "%Y-%m-%d"),
            ("%D", "%m/%d/%y"),
            ("%T", "%H:%M:%S"),
            ("%R", "%H:%M"),
        ];
        let format = synonyms
            .into_iter()
            .fold(format.to_owned(), |format, (from, to)| {
                format.replace(from, to)
            });
        Ok(Self::Calendar(
            TimestampFormat::new(&format, zone).context("time_format")?,
        ))
    }

    fn millis(&self, text: &str, now: i64) -> Option<i64> {
        match self {
            Self::Calendar(format) => format.find(text, now),
            Self::EpochSeconds => {
                let seconds: f64 = text.parse().ok()?;
                let millis = (seconds * 1000.0).round();
                (0.0..1e15).contains(&millis).then_some(millis as i64)
            }
        }
    }
}

impl Parser {
    fn new(entry: ParserEntry) -> anyhow::Result<Self> {
        let is_regex = entry.format == ParserFormat::Regex;
        ensure!(
            is_regex == entry.regex.is_some(),
            "regex: the format \"regex\" needs it, and no other takes it"
        );
        let groups: Vec<_> = entry
            .regex
            .iter()
            .flat_map(|pattern| pattern.groups())
            .map(|(number, name)| (number, name.to_owned()))
            .collect();
        ensure!(
            !is_regex || !groups.is_empty(),
            "regex: it has no named group, such as (?<level>\\w+)"
        );
        let time = entry
            .time_format
            .as_deref()
            .map(|format| TimeFormat::new(format, entry.time_offset.as_deref()))
            .transpose()?;
        Ok(Self {
            entry,
            groups,
            time,
        })
    }

    /// Returns the fields of `text`, and the time that it states.
    pub fn parse<'a>(
        &'a self,
        text: &'a str,
        arena: &'a Bump,
        now: i64,
    ) -> Option<(Fields<'a>, Option<i64>)> {
        let entry = &self.entry;
        let mut fields = match entry.format {
            ParserFormat::Json => parse_object(text, arena)?,
            ParserFormat::Logfmt => logfmt(text, arena)?,
            ParserFormat::Regex => self.captures(text, arena)?,
        };
        let mut millis = None;
        if let Some(format) = &self.time {
            let key = entry.time_key.as_deref().unwrap_or("time");
            millis = find(&fields, key).and_then(|time| format.millis(time.text(arena)?, now));
            // Fluent Bit drops a time that it cannot read, except from JSON.
            let stays = match millis {
                Some(_) => entry.keep_time,
                None => entry.format == ParserFormat::Json,
            };
            if !stays {
                fields.retain(|(own, _)| *own != key);
            }
        }
        for (key, value) in fields.iter_mut() {
            if let (Some(kind), Value::Text(text)) = (entry.types.get(*key), *value) {
                *value = typed(text, *kind, arena);
            }
        }
        Some((fields, millis))
    }

    fn captures<'a>(&'a self, text: &'a str, arena: &'a Bump) -> Option<Fields<'a>> {
        let found = self.entry.regex.as_ref()?.captures(text)?;
        let mut fields = Fields::with_capacity_in(self.groups.len(), arena);
        for (number, name) in &self.groups {
            let group = found.get(*number).map_or("", |group| group.as_str());
            if self.entry.keep_empty || !group.is_empty() {
                fields.push((name.as_str(), Value::Text(group)));
            }
        }
        Some(fields)
    }
}

fn typed<'a>(text: &'a str, kind: FieldType, arena: &'a Bump) -> Value<'a> {
    // As in C, a number is read as far as it goes.
    let leading = |letters: &str| {
        let text = text.trim_start();
        let rest = text.trim_start_matches(|letter| letters.contains(letter));
        &text[..text.len() - rest.len()]
    };
    let json = match kind {
        FieldType::Integer => {
            let number = leading("+-0123456789").parse::<i64>();
            number.unwrap_or(0).to_string()
        }
        FieldType::Float => {
            let number = leading("+-.0123456789eE").parse::<f64>().ok();
            let finite = number.filter(|number| number.is_finite());
            format!("{:?}", finite.unwrap_or(0.0))
        }
        FieldType::Hex => {
            let digits = leading("0123456789abcdefABCDEFx").trim_start_matches("0x");
            u64::from_str_radix(digits, 16).unwrap_or(0).to_string()
        }
        FieldType::Bool if text.eq_ignore_ascii_case("true") => return Value::Json("true"),
        FieldType::Bool if text.eq_ignore_ascii_case("false") => return Value::Json("false"),
        FieldType::Bool | FieldType::String => return Value::Text(text),
    };
    Value::Json(arena.alloc_str(&json))
}

fn logfmt<'a>(text: &'a str, arena: &'a Bump) -> Option<Fields<'a>> {
    let separates = |letter: char| letter <= ' ' || letter == '=' || letter == '"';
    let word = |text: &'a str| text.split_at(text.find(separates).unwrap_or(text.len()));
    let mut fields = Fields::new_in(arena);
    let mut rest = text.trim_start_matches(separates);
    while !rest.is_empty() {
        let (key, after_key) = word(rest);
        let (value, after_value) = match after_key.strip_prefix('=') {
            None => (Value::Json("true"), after_key),
            Some(quoted) if quoted.starts_with('"') => unquote(quoted, arena),
            Some(plain) => match word(plain) {
                ("", after) => (Value::Json("null"), after),
                (value, after) => (Value::Text(value), after),
            },
        };
        fields.push((key, value));
        rest = after_value.trim_start_matches(separates);
    }
    (!fields.is_empty()).then_some(fields)
}

/// Returns the string that `text` begins with, and what follows it.
fn unquote<'a>(text: &'a str, arena: &'a Bump) -> (Value<'a>, &'a str) {
    let mut escaped = false;
    let closes = |byte: u8| {
        let closes = byte == b'"' && !escaped;
        escaped = byte == b'\\' && !escaped;
        closes
    };
    let Some(length) = text.bytes().skip(1).position(closes) else {
        return (Value::Text(&text[1..]), "");
    };
    let (quoted, rest) = text.split_at(length + 2);
    let decoded = Value::Json(quoted).text(arena);
    (Value::Text(decoded.unwrap_or(&quoted[1..=length])), rest)
}
