//! Finds the objects in a document, which may be one object, a List or a bare array.

use std::fmt;

use serde::de::{DeserializeSeed, Deserializer, MapAccess, SeqAccess, Visitor};
use serde_json::{Map, Value};

use super::Sink;

/// Passes on the items of a list one by one, so that a dump of a whole cluster is never in memory
/// as values.
pub struct Objects<'a>(pub Sink<'a>);

impl<'de> DeserializeSeed<'de> for Objects<'_> {
    type Value = ();

    fn deserialize<D: Deserializer<'de>>(self, deserializer: D) -> Result<(), D::Error> {
        deserializer.deserialize_any(self)
    }
}

impl<'de> Visitor<'de> for Objects<'_> {
    type Value = ();

    fn expecting(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str("a Kubernetes object")
    }

    fn visit_map<A: MapAccess<'de>>(self, mut map: A) -> Result<(), A::Error> {
        let mut fields = Map::new();
        let mut kindless = Vec::new();
        let mut is_list = false;
        while let Some(key) = map.next_key::<String>()? {
            if key == "items"
                && fields
                    .get("kind")
                    .and_then(Value::as_str)
                    .is_none_or(|kind| kind.ends_with("List"))
            {
                is_list = true;
                let mut sink = |index, item: Value| {
                    if item.is_object() && item["kind"].is_null() {
                        kindless.push((index, item))
                    } else {
                        self.0(index, item)
                    }
                };
                map.next_value_seed(Items(&mut sink))?;
            } else {
                fields.insert(key, map.next_value()?);
            }
        }
        // The items of a PodList and the like take their kind from it, which may come after them.
        let kind = fields
            .get("kind")
            .and_then(Value::as_str)
            .and_then(|kind| kind.strip_suffix("List"));
        for (index, mut item) in kindless {
            item["kind"] = kind.filter(|kind| !kind.is_empty()).into();
            if item["apiVersion"].is_null() && !item["kind"].is_null() {
                item["apiVersion"] = fields.get("apiVersion").cloned().unwrap_or_default();
            }
            self.0(index, item);
        }
        if !is_list && !fields.is_empty() {
            self.0(None, fields.into());
        }
        Ok(())
    }

    /// Reads a bare array of objects, as `jq .items` prints it.
    fn visit_seq<A: SeqAccess<'de>>(self, items: A) -> Result<(), A::Error> {
        Items(self.0).visit_seq(items)
    }

    fn visit_str<E>(self, text: &str) -> Result<(), E> {
        self.0(None, text.into());
        Ok(())
    }

    fn visit_unit<E>(self) -> Result<(), E> {
        Ok(())
    }

    fn visit_none<E>(self) -> Result<(), E> {
        Ok(())
    }
}

struct Items<'a>(Sink<'a>);

impl<'de> DeserializeSeed<'de> for Items<'_> {
    type Value = ();

    fn deserialize<D: Deserializer<'de>>(self, deserializer: D) -> Result<(), D::Error> {
        deserializer.deserialize_any(self)
    }
}

impl<'de> Visitor<'de> for Items<'_> {
    type Value = ();

    fn expecting(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str("a list of objects")
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut items: A) -> Result<(), A::Error> {
        for index in 0.. {
            let Some(item) = items.next_element()? else {
                break;
            };
            self.0(Some(index), item);
        }
        Ok(())
    }

    fn visit_unit<E>(self) -> Result<(), E> {
        Ok(())
    }
}
