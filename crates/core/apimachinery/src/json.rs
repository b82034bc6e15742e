//! Reads Kubernetes objects as plain JSON.
//!
//! A field that is absent or has the wrong type reads as empty, so that one odd object cannot stop
//! a watch.

use jiff::Timestamp;
use serde_json::Value;

use crate::Quantity;

/// An object's namespace and name. The namespace is empty for a cluster-scoped kind.
pub type NamespacedName = (String, String);

/// Sorts the keys of every object in a value. Whether `serde_json` keeps keys sorted depends on a
/// feature that any crate can turn on, and users' patterns can depend on the order.
pub fn sorted(mut value: Value) -> Value {
    value.sort_all_objects();
    value
}

/// Reads a string.
pub fn text(value: &Value) -> &str {
    value.as_str().unwrap_or_default()
}

/// Iterates over a list.
pub fn items(list: &Value) -> std::slice::Iter<'_, Value> {
    list.as_array().map_or(&[][..], Vec::as_slice).iter()
}

/// Iterates over the keys and values of a map.
pub fn entries(map: &Value) -> impl Iterator<Item = (&String, &Value)> {
    map.as_object().into_iter().flatten()
}

/// Reads a count, such as of replicas or restarts.
pub fn count(value: &Value) -> u32 {
    value
        .as_u64()
        .and_then(|count| count.try_into().ok())
        .unwrap_or(0)
}

/// Reads a time in RFC 3339.
pub fn time(value: &Value) -> Option<Timestamp> {
    value.as_str()?.parse().ok()
}

/// Reads a time in RFC 3339 as seconds since 1970.
pub fn unix_seconds(value: &Value) -> Option<i64> {
    time(value).map(Timestamp::as_second)
}

/// Reads a number, or a quantity such as `"250m"`.
pub fn amount(value: &Value) -> Option<f64> {
    value
        .as_f64()
        .or_else(|| Quantity::parse(value.as_str()?)?.to_f64())
}

/// Reads `metadata.name`.
pub fn name(object: &Value) -> &str {
    text(&object["metadata"]["name"])
}

/// Reads `metadata.namespace`.
pub fn namespace(object: &Value) -> &str {
    text(&object["metadata"]["namespace"])
}

/// Reads `metadata.uid`.
pub fn uid(object: &Value) -> &str {
    text(&object["metadata"]["uid"])
}

/// Returns the key that tells an object from the others of its kind.
pub fn namespaced_name(object: &Value) -> NamespacedName {
    (namespace(object).to_owned(), name(object).to_owned())
}

/// Says whether the object has a `deletionTimestamp`.
pub fn is_deleting(object: &Value) -> bool {
    !object["metadata"]["deletionTimestamp"].is_null()
}

/// Returns the reference to the object's controller, or else to its first owner.
pub fn owner(object: &Value) -> Option<&Value> {
    let owners = || items(&object["metadata"]["ownerReferences"]);
    owners()
        .find(|owner| owner["controller"] == true)
        .or_else(|| owners().next())
}

/// Finds the entry of `status.conditions` that has this type.
pub fn condition<'a>(object: &'a Value, kind: &str) -> Option<&'a Value> {
    items(&object["status"]["conditions"]).find(|condition| condition["type"] == kind)
}

/// Reads a condition's status, which is `True`, `False`, `Unknown` or, if the condition is absent,
/// empty.
pub fn condition_status<'a>(object: &'a Value, kind: &str) -> &'a str {
    condition(object, kind).map_or("", |condition| text(&condition["status"]))
}

/// Removes the null fields at every depth. Go reads a null as an absent field, and serde does not.
pub fn remove_nulls(value: &mut Value) {
    match value {
        Value::Object(fields) => {
            fields.retain(|_, value| !value.is_null());
            fields.values_mut().for_each(remove_nulls);
        }
        Value::Array(items) => items.iter_mut().for_each(remove_nulls),
        _ => {}
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn a_field_of_the_wrong_type_reads_as_empty() {
        for odd in [
            json!(null),
            json!(true),
            json!({"metadata": 1, "status": []}),
        ] {
            assert_eq!((text(&odd), items(&odd).len(), count(&odd)), ("", 0, 0));
            assert_eq!((time(&odd), amount(&odd), owner(&odd)), (None, None, None));
            assert_eq!(namespaced_name(&odd), NamespacedName::default());
            assert_eq!(condition_status(&odd, "Ready"), "");
        }
    }

    #[test]
    fn the_controller_comes_before_other_owners() {
        let owners = json!([{"name": "first"}, {"name": "second", "controller": true}]);
        let object = json!({"metadata": {"ownerReferences": owners}});
        assert_eq!(owner(&object), Some(&owners[1]));
    }
}
