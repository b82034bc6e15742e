//! Converts between EC2's XML and JSON values. An element of `item`s is an array, and a leaf is a
//! string.

use quick_xml::Reader;
use quick_xml::escape::{escape, unescape};
use quick_xml::events::Event;
use serde_json::Value;

/// Returns the content of the root element.
pub(super) fn read(xml: &str) -> Value {
    let mut reader = Reader::from_str(xml);
    reader.config_mut().expand_empty_elements = true;
    let mut open: Vec<(String, Vec<(String, Value)>)> = Vec::new();
    loop {
        match reader.read_event().expect("well-formed XML") {
            Event::Start(_) => open.push(Default::default()),
            Event::Text(text) => {
                if let Some((escaped, _)) = open.last_mut() {
                    escaped.push_str(&text);
                }
            }
            Event::GeneralRef(name) => open
                .last_mut()
                .expect("an element")
                .0
                .push_str(&format!("&{};", &*name)),
            Event::End(end) => {
                let (escaped, children) = open.pop().expect("an open element");
                let value = match children.first() {
                    None => unescape(&escaped).expect("known entities").into(),
                    Some((name, _)) if name == "item" || name == "member" => {
                        children.into_iter().map(|(_, child)| child).collect()
                    }
                    Some(_) => Value::Object(children.into_iter().collect()),
                };
                let Some((_, siblings)) = open.last_mut() else {
                    return value;
                };
                siblings.push((end.local_name().as_ref().to_owned(), value));
            }
            Event::Eof => panic!("not an XML document: {xml}"),
            _ => {}
        }
    }
}

pub(super) fn write(name: &str, value: &Value) -> String {
    let content: String = match value {
        Value::Null => return String::new(),
        Value::Object(fields) => fields
            .iter()
            .map(|(name, value)| write(name, value))
            .collect(),
        Value::Array(items) => items.iter().map(|item| write("item", item)).collect(),
        Value::String(text) => escape(text.as_str()).into_owned(),
        other => other.to_string(),
    };
    format!("<{name}>{content}</{name}>")
}

/// Returns the items of a list. An empty XML list is read as an empty string and a missing one as
/// null, and both have no items.
pub fn items(list: &Value) -> &[Value] {
    joiner_apimachinery::json::items(list).as_slice()
}
