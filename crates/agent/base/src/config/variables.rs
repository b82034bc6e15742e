//! Expands `${NAME}` in the configuration's text, as the CloudWatch agent does.

use std::sync::LazyLock;

use regex::{Captures, Regex};
use serde_json::Value;

/// The name has no colon or leading digit, so `${aws:InstanceId}` and a pattern's `${1}` stay.
static REFERENCE: LazyLock<Regex> = LazyLock::new(|| {
    Regex::new(r"\$(\$?)\{(?:env:)?([A-Za-z_][A-Za-z0-9_]*)\}").expect("it is valid")
});

/// Returns the value of an environment variable, if it is set.
pub type Lookup<'a> = &'a dyn Fn(&str) -> Option<String>;

/// Returns the JSON with each variable's value in place, and the names of those that are not set.
/// Those stay as they are written, and `$${NAME}` stands for `${NAME}` itself.
///
/// Values are escaped, so that none can end its string or move a line that an error will name.
pub fn expand(json: &str, lookup: Lookup) -> (String, Vec<String>) {
    let mut unset = Vec::new();
    let expanded = REFERENCE.replace_all(json, |found: &Captures| {
        if !found[1].is_empty() {
            return found[0][1..].to_owned();
        }
        let Some(value) = lookup(&found[2]) else {
            unset.push(found[2].to_owned());
            return found[0].to_owned();
        };
        let quoted = Value::from(value).to_string();
        quoted[1..quoted.len() - 1].to_owned()
    });
    unset.sort();
    unset.dedup();
    (expanded.into_owned(), unset)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_set_variables_are_replaced_and_their_values_stay_text() {
        let lookup = |name: &str| (name == "A").then(|| "x\",\n${A}\\".to_owned());
        let json = r#"["/${A}", "${env:A}", "$${A}", "${B}${B}", "${aws:InstanceId} ${1} $A"]"#;
        let (expanded, unset) = expand(json, &lookup);
        assert_eq!(
            serde_json::from_str::<Vec<String>>(&expanded).unwrap(),
            [
                "/x\",\n${A}\\",
                "x\",\n${A}\\",
                "${A}",
                "${B}${B}",
                "${aws:InstanceId} ${1} $A"
            ]
        );
        assert_eq!(unset, ["B"]);
    }
}
