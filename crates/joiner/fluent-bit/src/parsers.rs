//! The `PARSER` and `MULTILINE_PARSER` sections.

use std::collections::BTreeMap;

use joiner_agent_base::config::routes::parser::ParserEntry;
use serde::Deserialize;
use serde_json::{Map, Value, json};

use crate::document::{Document, Kind, Property, Section};
use crate::expression::Expression;
use crate::finding::{Finding, Result, Severity};

/// The parsers of the images that the agent has too, under the same names.
const SHARED: [&str; 11] = [
    "apache",
    "apache2",
    "apache_error",
    "cri",
    "docker",
    "json",
    "logfmt",
    "nginx",
    "syslog-rfc3164",
    "syslog-rfc3164-local",
    "syslog-rfc5424",
];
/// The other parsers of the images.
const IMAGE_ONLY: [&str; 7] = [
    "docker-daemon",
    "envoy",
    "istio-envoy-proxy",
    "k8s-nginx-ingress",
    "kmsg-netfilter-log",
    "kube-custom",
    "mongodb",
];
/// The letters of the strptime directives that the agent's parsers know.
const TIME_DIRECTIVES: &str = "YymbBhdeHkIlMSLfpzZaAFDTRcrxX";
/// Fluent Bit's own multiline parsers that the agent's `stack_traces` stands in for.
const STACK_TRACES: [&str; 3] = ["go", "java", "python"];

/// The parsers that Fluent Bit has loaded, and those of them that the routes use.
pub(crate) struct Parsers<'a> {
    document: &'a Document,
    by_name: BTreeMap<&'a str, &'a Section>,
    /// The value of `joiner.logs.parsers`.
    pub used: Map<String, Value>,
}

impl<'a> Parsers<'a> {
    pub fn of(document: &'a Document) -> Self {
        let mut by_name = BTreeMap::new();
        for section in document.of_kind(Kind::Parser) {
            if let Ok(Some(name)) = section.text("name") {
                by_name.entry(name).or_insert(section);
            }
        }
        Self {
            document,
            by_name,
            used: Map::new(),
        }
    }

    pub fn section(&self, name: &str) -> Option<&'a Section> {
        self.by_name.get(name).copied()
    }

    /// Carries over the parser that a property names. Returns `None` if Fluent Bit has none of
    /// that name either, in which case it goes on without.
    pub fn carry(&mut self, property: &Property) -> Result<Option<String>> {
        let name = property.text()?;
        let in_image = |names: &[&str]| self.document.has_image_parsers && names.contains(&name);
        if let Some(section) = self.section(name) {
            self.used.insert(name.to_owned(), entry(section)?);
        } else if !in_image(&SHARED) {
            if !in_image(&IMAGE_ONLY) && !self.document.has_unread_parsers {
                return Ok(None);
            }
            let message = "this parser is in no mounted ConfigMap; copy its section into one";
            return Err(property.line.blocker(message));
        }
        Ok(Some(name.to_owned()))
    }

    /// Says whether a parser that has been carried over makes the field `stream`.
    pub fn finds_stream(&self, name: &str) -> bool {
        let has_group = |entry: &Value| {
            let expression = entry["regex"].as_str().unwrap_or_default();
            expression.contains("<stream>")
        };
        self.used.get(name).map_or(name == "cri", has_group)
    }

    /// Carries over every parser that a pod could name in its annotation, and returns their names
    /// as the agent's wildcards. Which of them pods do name is not known here.
    pub fn carry_all(&mut self, switch: &Property, findings: &mut Vec<Finding>) -> Vec<String> {
        const LOST: &str = "a pod that names it in fluentbit.io/parser is no longer parsed by it";
        let mut names = Vec::new();
        for (name, section) in &self.by_name {
            match entry(section) {
                Ok(entry) => {
                    self.used.insert((*name).to_owned(), entry);
                    names.push(globset::escape(name));
                }
                Err(blockers) => findings.extend(blockers.into_iter().map(|it| Finding {
                    severity: Severity::Warning,
                    message: format!("{}, so this parser is left out; {LOST}", it.message),
                    ..it
                })),
            }
        }
        if self.document.has_image_parsers {
            let shared = SHARED.iter().filter(|it| !self.by_name.contains_key(*it));
            names.extend(shared.map(|name| (*name).to_owned()));
            let lacking = IMAGE_ONLY.join(", ");
            let message =
                format!("the agent lacks the image's parsers {lacking}; for each, {LOST}");
            findings.push(switch.line.finding(Severity::Note, message));
        }
        if self.document.has_unread_parsers {
            let message = format!("a file of parsers is in no mounted ConfigMap; for each, {LOST}");
            findings.push(switch.line.finding(Severity::Warning, message));
        }
        names
    }

    fn multiline_section(&self, name: &str) -> Option<&'a Section> {
        let mut sections = self.document.of_kind(Kind::MultilineParser);
        sections.find(|it| it.text("name") == Ok(Some(name)))
    }

    /// Returns the key under which a multiline parser puts the lines of a file, if it names one.
    pub fn content_key(&self, name: &str) -> Result<Option<&'a str>> {
        let section = self.multiline_section(name);
        section.map_or(Ok(None), |it| it.text("key_content"))
    }

    /// Returns a route's `multiline` for the multiline parsers that a property names.
    pub fn multiline(
        &self,
        names: &[&str],
        property: &Property,
        findings: &mut Vec<Finding>,
    ) -> Result<Value> {
        let line = &property.line;
        if names.iter().all(|name| STACK_TRACES.contains(name)) {
            let message = "the agent joins the stack traces of Java, .NET, Node, Python and Go, \
                           by rules of its own";
            findings.push(line.finding(Severity::Warning, message));
            return Ok("stack_traces".into());
        }
        let mut all = Vec::new();
        for name in names {
            let Some(section) = self.multiline_section(name) else {
                return Err(line.blocker(
                    "only go, java and python, or else only parsers in mounted ConfigMaps, can be \
                     carried over",
                ));
            };
            // Each parser of several keeps its own states, and all share the start.
            let prefix = if names.len() > 1 { *name } else { "" };
            all.extend(rules(section, prefix)?);
        }
        Ok(json!({"rules": all}))
    }
}

/// Returns the agent's entry for a parser.
fn entry(section: &Section) -> Result<Value> {
    section.allow_only(&[
        "format regex skip_empty_values types logfmt_no_bare_keys",
        "time_key time_format time_offset time_keep time_strict time_system_timezone",
    ])?;
    section.require_off("logfmt_no_bare_keys time_system_timezone")?;
    let format = section.required("format")?;
    let mut entry = json!({"format": format.text()?.to_lowercase()});
    if entry["format"] == "regex" {
        let property = section.required("regex")?;
        let expression = Expression::of(property)?;
        if expression.pattern.groups().next().is_none() {
            return Err(property.line.blocker("this has no named group"));
        }
        entry["regex"] = expression.source.into();
    }
    if !section.flag("skip_empty_values", true)? {
        entry["keep_empty"] = true.into();
    }
    let types = section.text("types")?.unwrap_or_default();
    for (key, name) in types.split(' ').filter_map(|it| it.split_once(':')) {
        let name = name.to_lowercase();
        if ["integer", "float", "bool", "hex"].contains(&name.as_str()) {
            entry["types"][key] = name.into();
        }
    }
    if let Some(property) = section.get("time_format") {
        let written = property.text()?.replace("%%", "");
        let is_known = |rest: &str| rest.starts_with(|letter| TIME_DIRECTIVES.contains(letter));
        if !written.starts_with("%s") && !written.split('%').skip(1).all(is_known) {
            return Err(property
                .line
                .blocker("the agent cannot read times in this format"));
        }
        for key in ["time_format", "time_key", "time_offset"] {
            if let Some(text) = section.text(key)? {
                entry[key] = text.into();
            }
        }
        if section.flag("time_keep", false)? {
            entry["keep_time"] = true.into();
        }
    }
    match ParserEntry::deserialize(&entry) {
        Ok(_) => Ok(entry),
        Err(_) => Err(format.unsupported()),
    }
}

/// Returns the agent's rules for a multiline parser, with `prefix` before each state of its own.
fn rules(section: &Section, prefix: &str) -> Result<Vec<Value>> {
    section.allow_only(&["type rule flush_timeout key_content"])?;
    let kind = section.required("type")?;
    if !kind.text()?.eq_ignore_ascii_case("regex") {
        return Err(kind.unsupported());
    }
    section.required("rule")?;
    let state = |name: &str| match name.trim() {
        name if name == "start_state" || prefix.is_empty() => name.to_owned(),
        name => format!("{prefix}.{name}"),
    };
    let rule = |property: &Property| {
        property.text()?;
        let words = property.words()?;
        let [from, expression, rest @ ..] = words.as_slice() else {
            let message = "a rule has a state, an expression and the next state";
            return Err(property.line.blocker(message));
        };
        Ok(json!({
            "from": from.split(',').map(state).collect::<Vec<_>>(),
            "matches": Expression::read(expression, &property.line)?.source,
            "to": state(rest.first().map_or("start_state", String::as_str)),
        }))
    };
    section.all("rule").map(rule).collect()
}
