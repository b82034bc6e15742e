//! Reads which metrics an alarm watches: its own, those of its metric math, and those that its
//! Metrics Insights queries select.

use std::sync::LazyLock;

use joiner_agent_base::emf::MetricQuery;
use regex::Regex;
use serde_json::Value;

use super::{items, text};

/// A quoted name, a quoted value, a word or a sign.
static TOKEN: LazyLock<Regex> = LazyLock::new(|| {
    Regex::new(r#""(?:[^"\\]|\\.)*"|'(?:[^'\\]|\\.)*'|[^\s"'(),=!<>]+|!=|[(),=<>]"#)
        .expect("the pattern is valid")
});

/// Takes an alarm as `DescribeAlarms` gives it.
pub(super) fn watched_by(alarm: &Value) -> Vec<MetricQuery> {
    let queries = items(&alarm["Metrics"]).filter_map(|query| {
        named_metric(&query["MetricStat"]["Metric"])
            .or_else(|| selected_metric(text(&query["Expression"])))
    });
    let mut metrics = Vec::new();
    for metric in named_metric(alarm).into_iter().chain(queries) {
        if !metrics.contains(&metric) {
            metrics.push(metric);
        }
    }
    metrics
}

fn named_metric(metric: &Value) -> Option<MetricQuery> {
    let dimension = |it: &Value| (text(&it["Name"]).into(), Some(text(&it["Value"]).into()));
    Some(MetricQuery {
        namespace: metric["Namespace"].as_str()?.to_owned(),
        name: metric["MetricName"].as_str()?.to_owned(),
        dimensions: items(&metric["Dimensions"]).map(dimension).collect(),
        is_open: false,
    })
}

fn unquote(token: &str) -> String {
    let inside = |quote: char| {
        let inside = token.strip_prefix(quote)?.strip_suffix(quote)?;
        Some(inside.replace(&format!("\\{quote}"), &quote.to_string()))
    };
    let quoted = inside('"').or_else(|| inside('\''));
    quoted.unwrap_or_else(|| token.to_owned())
}

/// Reads `SELECT FUNCTION(NAME) FROM NAMESPACE | SCHEMA(NAMESPACE, KEY...) [WHERE KEY = 'VALUE'...]`.
fn selected_metric(expression: &str) -> Option<MetricQuery> {
    let tokens: Vec<_> = TOKEN.find_iter(expression).map(|it| it.as_str()).collect();
    let is = |token: &str, keyword: &str| token.eq_ignore_ascii_case(keyword);
    let [select, _, "(", name, ")", from, source @ ..] = &tokens[..] else {
        return None;
    };
    if !is(select, "SELECT") || !is(from, "FROM") {
        return None;
    }
    let (namespace, schema) = match source {
        [schema, "(", namespace, rest @ ..] if is(schema, "SCHEMA") => {
            (namespace, rest.split(|token| *token == ")").next())
        }
        [namespace, ..] => (namespace, None),
        [] => return None,
    };
    let keys = schema.into_iter().flatten().filter(|token| **token != ",");
    let mut query = MetricQuery {
        namespace: unquote(namespace),
        name: unquote(name),
        dimensions: keys.map(|key| (unquote(key), None)).collect(),
        is_open: schema.is_none(),
    };
    // With alternatives, no one condition has to hold.
    if !source.iter().any(|token| is(token, "OR")) {
        for condition in source.windows(3) {
            if let [key, "=", value] = condition
                && !key.starts_with("tag.")
                && !key.starts_with("AWS.")
            {
                query.dimensions.insert(unquote(key), Some(unquote(value)));
            }
        }
    }
    Some(query)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn queries_are_read() {
        for (query, read, is_open) in [
            ("SELECT SUM(sent)\n FROM Shop", "Shop sent{}", true),
            (
                "select avg(\"a b\") from schema(\"N/S\", Zone, \"k 2\") where Zone = 'it\\'s' \
                 AND x != 'y' AND tag.env = 'p' GROUP BY Zone",
                "N/S a b{Zone=it's, k 2}",
                false,
            ),
            ("SELECT MAX(m) FROM N WHERE a='1' OR a='2'", "N m{}", true),
            ("SELECT MAX(m) FROM SCHEMA(N)", "N m{}", false),
        ] {
            let metric = selected_metric(query).unwrap();
            assert_eq!((&*metric.to_string(), metric.is_open), (read, is_open));
        }
        for other in ["m1 / m2", "FILL(m1, 0)", "SELECT SUM(m) FROM", "SELECT \""] {
            assert_eq!(selected_metric(other), None, "{other}");
        }
    }
}
