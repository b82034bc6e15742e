//! Writes a segment document in the form that it has in a request, which is JSON escaped inside a
//! JSON string.

use std::fmt::{self, Display, Write};

use base64::Engine;
use joiner_agent_base::delivery::escaped::Escaped;
use opentelemetry_proto::tonic::common::v1::any_value::Value;

use crate::attributes::{pairs, truncate};

const TRUNCATED_TEXT_BYTES: usize = 2048;

/// Writes the members of a JSON object. [`Self::braces`] encloses them.
#[derive(Default)]
pub struct DocumentWriter {
    pub text: Escaped,
    /// This is set for the second attempt at a segment that was too large. Long strings are then
    /// truncated.
    pub truncated: bool,
    needs_comma: bool,
}

impl Write for DocumentWriter {
    fn write_str(&mut self, text: &str) -> fmt::Result {
        self.text.push(text);
        Ok(())
    }
}

impl DocumentWriter {
    pub fn of(fill: impl FnOnce(&mut Self)) -> Self {
        let mut members = Self::default();
        fill(&mut members);
        members
    }

    pub fn restart(&mut self, truncated: bool) {
        self.text.clear();
        self.truncated = truncated;
        self.needs_comma = false;
    }

    pub fn braces(&mut self, fill: impl FnOnce(&mut Self)) {
        self.enclose(["{", "}"], fill);
    }

    /// Writes an object, unless it turns out to be empty.
    pub fn object(&mut self, key: &str, fill: impl FnOnce(&mut Self)) {
        self.unless_empty(key, ["{", "}"], fill);
    }

    /// Writes a list with an object for each item, unless there are no items.
    pub fn objects<T>(
        &mut self,
        key: &str,
        items: impl IntoIterator<Item = T>,
        mut fill: impl FnMut(&mut Self, T),
    ) {
        self.unless_empty(key, ["[", "]"], |list| {
            for item in items {
                list.separate();
                list.braces(|object| fill(object, item));
            }
        });
    }

    /// Appends the members that another writer holds.
    pub fn members(&mut self, members: &Self) {
        if members.needs_comma {
            self.separate();
            self.text.append(&members.text);
        }
    }

    /// Appends members that are JSON already.
    pub fn raw_members(&mut self, json: &str) {
        if !json.trim().is_empty() {
            self.separate();
            self.text.push(json);
        }
    }

    pub fn string<'a>(&mut self, key: &str, text: impl Into<Option<&'a str>>) {
        if let Some(text) = text.into() {
            self.key(key);
            self.quoted(text);
        }
    }

    pub fn flag(&mut self, key: &str, flag: bool) {
        self.key(key);
        self.text.push(if flag { "true" } else { "false" });
    }

    pub fn number(&mut self, key: &str, number: impl Display) {
        self.key(key);
        self.display(number);
    }

    pub fn seconds(&mut self, key: &str, nanoseconds: u64) {
        self.number(
            key,
            format_args!(
                "{}.{:06}",
                nanoseconds / 1_000_000_000,
                nanoseconds % 1_000_000_000 / 1000
            ),
        );
    }

    pub fn id(&mut self, key: &str, id: u64) {
        self.key(key);
        self.text.push("\"");
        self.hex(id.to_be_bytes());
        self.text.push("\"");
    }

    pub fn trace_id(&mut self, id: u128) {
        self.key("trace_id");
        self.text.push("\"1-");
        self.hex(((id >> 96) as u32).to_be_bytes());
        self.text.push("-");
        self.hex(((id >> 64) as u32).to_be_bytes());
        self.hex((id as u64).to_be_bytes());
        self.text.push("\"");
    }

    pub fn attribute(&mut self, key: &str, value: &Value) {
        self.key(key);
        self.value(Some(value));
    }

    fn value(&mut self, value: Option<&Value>) {
        match value {
            Some(Value::StringValue(text)) => self.quoted(text),
            Some(Value::BoolValue(flag)) => self.display(flag),
            Some(Value::IntValue(number)) => self.display(number),
            Some(Value::DoubleValue(number)) => self.display(serde_json::Value::from(*number)),
            Some(Value::BytesValue(bytes)) => {
                self.quoted(&base64::prelude::BASE64_STANDARD.encode(bytes))
            }
            Some(Value::ArrayValue(list)) => self.enclose(["[", "]"], |document| {
                for item in &list.values {
                    document.separate();
                    document.value(item.value.as_ref());
                }
            }),
            Some(Value::KvlistValue(list)) => {
                self.braces(|object| {
                    pairs(&list.values).for_each(|(key, value)| object.attribute(key, value))
                });
            }
            Some(Value::StringValueStrindex(_)) | None => self.text.push("null"),
        }
    }

    fn unless_empty(&mut self, key: &str, brackets: [&str; 2], fill: impl FnOnce(&mut Self)) {
        let mark = self.text.mark();
        let needed_comma = self.needs_comma;
        self.key(key);
        let mut filled = false;
        self.enclose(brackets, |inside| {
            fill(inside);
            filled = inside.needs_comma;
        });
        if !filled {
            self.text.rewind(mark);
            self.needs_comma = needed_comma;
        }
    }

    fn enclose(&mut self, [open, close]: [&str; 2], fill: impl FnOnce(&mut Self)) {
        self.text.push(open);
        self.needs_comma = false;
        fill(self);
        self.text.push(close);
        self.needs_comma = true;
    }

    fn separate(&mut self) {
        if std::mem::replace(&mut self.needs_comma, true) {
            self.text.push_plain(b",");
        }
    }

    fn key(&mut self, key: &str) {
        self.separate();
        self.quoted(key);
        self.text.push_plain(b":");
    }

    fn quoted(&mut self, text: &str) {
        self.text.push_string(if self.truncated {
            truncate(text, TRUNCATED_TEXT_BYTES)
        } else {
            text
        });
    }

    fn hex<const N: usize>(&mut self, bytes: [u8; N]) {
        let digits = bytes.map(|byte| {
            [byte >> 4, byte & 15].map(|digit| b"0123456789abcdef"[usize::from(digit)])
        });
        self.text.push_plain(digits.as_flattened());
    }

    fn display(&mut self, value: impl Display) {
        write!(self, "{value}").expect("a document takes every write");
    }
}
