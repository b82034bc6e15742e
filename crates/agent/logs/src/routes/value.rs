//! The values in a routed record.
//!
//! A value borrows from the line, the configuration or an arena that is emptied after each record.
//! JSON stays text until a step looks inside it, and a pod's metadata is escaped once for all lines.

use std::fmt;

use bumpalo::Bump;
use joiner_agent_base::delivery::escaped::Escaped;
use serde::de::{DeserializeSeed, Deserializer, MapAccess, Visitor};
use serde_json::value::RawValue;

/// A key and its value.
pub type Field<'a> = (&'a str, Value<'a>);
/// The fields of an object. If a key repeats, as it may in a line's JSON, the last one counts.
pub type Fields<'a> = bumpalo::collections::Vec<'a, Field<'a>>;

/// Any JSON value, in the form that was cheapest to get.
#[derive(Clone, Copy)]
pub enum Value<'a> {
    Text(&'a str),
    /// Valid JSON, with no white space around it.
    Json(&'a str),
    Object(&'a [Field<'a>]),
    Prepared(&'a Prepared),
}

/// Text, or an object of such values, that many records share.
pub struct Prepared {
    escaped: Escaped,
    text: Option<String>,
    fields: Vec<(String, Prepared)>,
}

impl Prepared {
    pub fn new(value: &serde_json::Value) -> Self {
        let fields = value.as_object().into_iter().flatten();
        Self {
            escaped: Escaped::new(&value.to_string()),
            text: value.as_str().map(String::from),
            fields: fields
                .map(|(key, value)| (key.clone(), Self::new(value)))
                .collect(),
        }
    }

    fn fields(&self) -> impl Iterator<Item = Field<'_>> {
        let fields = self.fields.iter();
        fields.map(|(key, value)| (key.as_str(), Value::Prepared(value)))
    }
}

impl<'a> Value<'a> {
    /// Returns the text, if the value is a string.
    pub fn text(self, arena: &'a Bump) -> Option<&'a str> {
        match self {
            Self::Text(text) => Some(text),
            Self::Json(json) if json.starts_with('"') => TextIn(arena)
                .deserialize(&mut serde_json::Deserializer::from_str(json))
                .ok(),
            Self::Prepared(prepared) => prepared.text.as_deref(),
            Self::Json(_) | Self::Object(_) => None,
        }
    }

    /// Returns the text of a string, a number or a boolean.
    pub fn scalar(self, arena: &'a Bump) -> Option<&'a str> {
        match self {
            Self::Json(json) if !json.starts_with(['"', '{', '[', 'n']) => Some(json),
            _ => self.text(arena),
        }
    }

    /// Returns a string's text, and any other value as JSON.
    pub fn display(self, arena: &'a Bump) -> &'a str {
        self.text(arena).unwrap_or_else(|| match self {
            Self::Json(json) => json,
            _ => {
                let mut escaped = Escaped::default();
                self.write(&mut escaped);
                arena.alloc_str(&unescaped(&escaped))
            }
        })
    }

    /// Returns the fields, if the value is an object.
    pub fn fields(self, arena: &'a Bump) -> Option<Fields<'a>> {
        match self {
            Self::Json(json) => parse_object(json, arena),
            Self::Object(fields) => Some(Fields::from_iter_in(fields.iter().copied(), arena)),
            Self::Prepared(prepared) if prepared.text.is_none() => {
                Some(Fields::from_iter_in(prepared.fields(), arena))
            }
            Self::Text(_) | Self::Prepared(_) => None,
        }
    }

    pub fn get(self, key: &str, arena: &'a Bump) -> Option<Self> {
        match self {
            Self::Object(fields) => find(fields, key),
            Self::Prepared(prepared) => {
                let found = prepared.fields().find(|(own, _)| *own == key);
                found.map(|(_, value)| value)
            }
            Self::Text(_) | Self::Json(_) => find(&self.fields(arena)?, key),
        }
    }

    /// Adds the value to a message, as JSON.
    pub fn write(self, message: &mut Escaped) {
        match self {
            Self::Text(text) => message.push_string(text),
            Self::Json(json) => message.push(json),
            Self::Prepared(prepared) => message.append(&prepared.escaped),
            Self::Object(fields) => {
                message.push_plain(b"{");
                for (index, (key, value)) in fields.iter().enumerate() {
                    if index > 0 {
                        message.push_plain(b",");
                    }
                    message.push_string(key);
                    message.push_plain(b":");
                    value.write(message);
                }
                message.push_plain(b"}");
            }
        }
    }
}

pub fn find<'a>(fields: &[Field<'a>], key: &str) -> Option<Value<'a>> {
    let found = fields.iter().rfind(|(own, _)| *own == key);
    found.map(|(_, value)| *value)
}

/// Returns a message as CloudWatch will store it.
pub fn unescaped(message: &Escaped) -> String {
    serde_json::from_slice(&[b"\"", message.bytes(), b"\""].concat()).unwrap_or_default()
}

/// Splits one JSON object into its fields, and leaves their values as JSON.
pub fn parse_object<'a>(json: &'a str, arena: &'a Bump) -> Option<Fields<'a>> {
    if !json.trim_ascii_start().starts_with('{') {
        return None;
    }
    let mut reader = serde_json::Deserializer::from_str(json);
    let fields = reader.deserialize_map(FieldsIn(arena)).ok()?;
    reader.end().is_ok().then_some(fields)
}

/// Reads a string, which is copied to the arena only if it has escapes.
struct TextIn<'a>(&'a Bump);

impl<'a> DeserializeSeed<'a> for TextIn<'a> {
    type Value = &'a str;

    fn deserialize<D: Deserializer<'a>>(self, reader: D) -> Result<&'a str, D::Error> {
        reader.deserialize_str(self)
    }
}

impl<'a> Visitor<'a> for TextIn<'a> {
    type Value = &'a str;

    fn expecting(&self, out: &mut fmt::Formatter) -> fmt::Result {
        out.write_str("a string")
    }

    fn visit_borrowed_str<E>(self, text: &'a str) -> Result<&'a str, E> {
        Ok(text)
    }

    fn visit_str<E>(self, text: &str) -> Result<&'a str, E> {
        Ok(self.0.alloc_str(text))
    }
}

struct FieldsIn<'a>(&'a Bump);

impl<'a> Visitor<'a> for FieldsIn<'a> {
    type Value = Fields<'a>;

    fn expecting(&self, out: &mut fmt::Formatter) -> fmt::Result {
        out.write_str("an object")
    }

    fn visit_map<M: MapAccess<'a>>(self, mut map: M) -> Result<Fields<'a>, M::Error> {
        let mut fields = Fields::with_capacity_in(16, self.0);
        while let Some(key) = map.next_key_seed(TextIn(self.0))? {
            fields.push((key, Value::Json(map.next_value::<&'a RawValue>()?.get())));
        }
        Ok(fields)
    }
}
