//! The `tail` and `systemd` inputs, each of which begins one branch or several.

use serde_json::{Value, json};

use crate::accessor::top;
use crate::branch::{Branch, Source};
use crate::document::{Property, Section};
use crate::expression::Expression;
use crate::filters::kubernetes::SAMPLE_FILE;
use crate::finding::{Result, Severity};
use crate::flow::Context;
use crate::tag::{FILE_NAME, Part, Tag, Wildcard};

const CONTAINERS: &str = "/var/log/containers";
/// The inputs whose clients choose the tags.
const SERVERS: [&str; 5] = [
    "forward",
    "http",
    "opentelemetry",
    "splunk",
    "elasticsearch",
];

/// The keys of `tail` that say how files are watched and buffered. The `docker_mode` keys act only
/// on the lines of Docker, which Kubernetes no longer runs.
const TAIL_TUNING: &str = "db db.* buffer_* refresh_interval rotate_wait watcher_interval \
    progress_check_* inotify_watcher static_batch_size event_batch_size file_cache_advise \
    read_from_head read_newly_discovered_files_from_head ignore_older ignore_active_older_files \
    skip_long_lines truncate_long_lines docker_mode docker_mode_* multiline_flush";

/// Returns the tag as it is written. Without one, an input is tagged by its plugin and its number.
pub(crate) fn written_tag(input: &Section, number: usize) -> Result<String> {
    Ok(match input.text("tag")? {
        Some(tag) => tag.to_owned(),
        None => format!("{}.{number}", input.plugin()?),
    })
}

pub(crate) fn branches(input: &Section, tag: &str, context: &mut Context) -> Result<Vec<Branch>> {
    match input.plugin()?.as_str() {
        "tail" => tail(input, tag, context),
        "systemd" if sees_journal(input, context)? => Ok(vec![systemd(input, tag)?]),
        "systemd" => {
            let message =
                "the node's journal is not mounted, so this reads nothing and gets no route";
            context
                .findings
                .push(input.head().finding(Severity::Note, message));
            Ok(Vec::new())
        }
        "kubernetes_events" => Err(input.head().blocker(
            "the agent sends events in another form; use kubernetesEvents.enabled in its place",
        )),
        _ => Err(input.head().blocker("the agent has no such input")),
    }
}

/// Returns a branch that stands for an input which is not carried over, to find out where it leads.
pub(crate) fn blocked_branch(input: &Section, tag: &str) -> Branch {
    let takes_any_tag = input
        .plugin()
        .is_ok_and(|it| SERVERS.contains(&it.as_str()));
    let variable_from = if takes_any_tag {
        Some(0)
    } else {
        tag.find(['*', '<'])
    };
    let start = Part::Text(tag[..variable_from.unwrap_or(tag.len())].to_owned());
    let rest = variable_from.map(|_| Part::open("{unit}", None));
    let tag = [start].into_iter().chain(rest).collect();
    Branch::new(Source::Journal(Value::Null), tag)
}

fn with_star(tag: &str, filling: Vec<Part>) -> Tag {
    let text = |text: &str| Part::Text(text.to_owned());
    match tag.split_once('*') {
        None => Tag::from_iter([text(tag)]),
        Some((before, after)) => {
            let parts = [text(before)].into_iter().chain(filling);
            parts.chain([text(after)]).collect()
        }
    }
}

fn sees_journal(input: &Section, context: &Context) -> Result<bool> {
    let is_mounted = |folder: &str| (context.shipper.node_path)(folder).is_some();
    Ok(match input.text("path")? {
        Some(folder) => is_mounted(folder),
        None => is_mounted("/var/log/journal") || is_mounted("/run/log/journal"),
    })
}

fn systemd(input: &Section, tag: &str) -> Result<Branch> {
    input.allow_only(&[
        "tag systemd_filter systemd_filter_type strip_underscores lowercase",
        "path db db.* read_from_tail max_entries max_fields",
    ])?;
    let mut journal = json!({});
    for key in ["strip_underscores", "lowercase"] {
        if input.flag(key, false)? {
            journal[key] = true.into();
        }
    }
    let kind = input.text("systemd_filter_type")?;
    let needs_all = kind.is_some_and(|it| it.eq_ignore_ascii_case("and"));
    let mut steps = Vec::new();
    for (index, filter) in input.all("systemd_filter").enumerate() {
        let Some((field, value)) = filter.text()?.split_once('=') else {
            return Err(filter.line.blocker("a filter is FIELD=VALUE"));
        };
        if needs_all && index > 0 {
            let stripped = field.strip_prefix('_');
            let key = stripped.filter(|_| journal["strip_underscores"] == true);
            let mut key = key.unwrap_or(field).to_owned();
            if journal["lowercase"] == true {
                key.make_ascii_lowercase();
            }
            steps.push(json!({"include": {"field": top(&key), "equals": value}}));
        } else {
            match &mut journal["fields"][field] {
                Value::Array(values) => values.push(value.into()),
                none => *none = json!([value]),
            }
        }
    }
    let tag = with_star(tag, vec![Part::open("{unit}", Some("kubelet.service"))]);
    let mut branch = Branch::new(Source::Journal(journal), tag);
    branch.extend(steps, input.head())?;
    Ok(branch)
}

/// The paths of a `tail` input that lie in one folder.
struct Folder<'a> {
    in_container: &'a str,
    on_node: String,
    names: Vec<&'a str>,
}

fn tail(input: &Section, tag: &str, context: &mut Context) -> Result<Vec<Branch>> {
    input.allow_only(&[
        "tag tag_regex path exclude_path key path_key parser multiline.parser skip_empty_lines",
        "multiline exit_on_eof",
        TAIL_TUNING,
    ])?;
    input.require_off("multiline exit_on_eof")?;
    let path = input.required("path")?;
    let mut folders: Vec<Folder> = Vec::new();
    for pattern in path.list()? {
        let on_node = (context.shipper.node_path)(pattern);
        let on_node = on_node.as_ref().and_then(|it| it.rsplit_once('/'));
        let (Some((in_container, name)), Some((on_node, last))) =
            (pattern.rsplit_once('/'), on_node)
        else {
            let message = "these files are not on a hostPath volume, so the agent cannot read them";
            return Err(path.line.blocker(message));
        };
        if last != name {
            return Err(path.line.blocker("this file has another name on the node"));
        }
        match folders
            .iter_mut()
            .find(|it| it.in_container == in_container)
        {
            Some(folder) => folder.names.push(name),
            None => folders.push(Folder {
                in_container,
                on_node: on_node.to_owned(),
                names: vec![name],
            }),
        }
    }
    let branch = |folder| {
        let mut branch = Branch::new(source(input, folder)?, Tag::default());
        set_tag(&mut branch, input, tag, folder)?;
        read_lines(&mut branch, input, context)?;
        if let Some(key) = input.text("path_key")? {
            let step = json!({"set": {top(key): path_template(folder, path)?}});
            branch.extend(vec![step], input.head())?;
        }
        Ok(branch)
    };
    folders.iter().map(branch).collect()
}

fn source(input: &Section, folder: &Folder) -> Result<Source> {
    let excluded = input.get("exclude_path").map(Property::list).transpose()?;
    let excluded = excluded.unwrap_or_default().into_iter();
    let glob = |pattern: &str| pattern.replace('{', "[{]").replace('}', "[}]");
    let start = format!("{}/", folder.in_container);
    if folder.on_node == CONTAINERS {
        let takes_all = folder.names.iter().any(|it| ["*", "*.log"].contains(it));
        let rests = excluded.flat_map(|pattern| Wildcard(pattern).rests_after(&start));
        return Ok(Source::Containers {
            include: (!takes_all).then(|| folder.names.iter().copied().map(glob).collect()),
            exclude: rests.filter(|it| !it.contains('/')).map(glob).collect(),
            raw_lines: true,
        });
    }
    let on_node = |name: &str| glob(&format!("{}/{name}", folder.on_node));
    let paths: Vec<_> = folder.names.iter().copied().map(on_node).collect();
    let mut files = json!({"paths": paths});
    let exclude: Vec<_> = if folder.in_container == folder.on_node {
        excluded.map(glob).collect()
    } else if has_wildcard(folder.in_container) && excluded.len() > 0 {
        return Err(input.required("exclude_path")?.line.blocker(OTHER_PATH));
    } else {
        let rests = excluded.flat_map(|pattern| Wildcard(pattern).rests_after(&start));
        rests.map(on_node).collect()
    };
    if !exclude.is_empty() {
        files["exclude"] = exclude.into();
    }
    Ok(Source::Files(files))
}

const OTHER_PATH: &str = "these folders have other paths on the node than in the container";

fn has_wildcard(path: &str) -> bool {
    path.contains(['*', '?', '['])
}

/// Returns a template for a file's path as Fluent Bit sees it.
fn path_template(folder: &Folder, property: &Property) -> Result<String> {
    if folder.in_container == folder.on_node {
        Ok("{file_path}".to_owned())
    } else if has_wildcard(folder.in_container) {
        Err(property.line.blocker(OTHER_PATH))
    } else {
        let folder = Property::to_template(folder.in_container);
        Ok(format!("{folder}/{FILE_NAME}"))
    }
}

fn set_tag(branch: &mut Branch, input: &Section, tag: &str, folder: &Folder) -> Result<()> {
    let sample = branch.reads_containers().then_some(SAMPLE_FILE);
    if let Some(property) = input.get("tag_regex") {
        let sample = sample.map(|name| format!("{}/{name}", folder.in_container));
        let path = path_template(folder, property)?;
        return set_tag_by_regex(branch, property, tag, &path, sample.as_deref());
    }
    if !tag.contains('*') {
        branch.tag = with_star(tag, Vec::new());
        return Ok(());
    }
    let path = if !has_wildcard(folder.in_container) {
        let name = match folder.names.as_slice() {
            [name] if !has_wildcard(name) => Part::Text((*name).to_owned()),
            _ => Part::open(FILE_NAME, sample),
        };
        vec![Part::Text(format!("{}/", folder.in_container)), name]
    } else if folder.in_container == folder.on_node {
        vec![Part::Text("/".into()), Part::open("{dotted_path}", None)]
    } else {
        return Err(input.required("path")?.line.blocker(OTHER_PATH));
    };
    branch.tag = dotted(&with_star(tag, path));
    Ok(())
}

/// Makes a tag of a path as `tail` does: separators become dots, of which none is doubled or first.
fn dotted(tag: &Tag) -> Tag {
    let last = tag.parts().len().saturating_sub(1);
    let clean = |(index, part): (usize, &Part)| {
        let Part::Text(text) = part else {
            return part.clone();
        };
        let mut dotted = String::new();
        for letter in text.chars().filter(|letter| *letter != '*') {
            if !matches!(letter, '/' | '\\' | ':' | '.') {
                dotted.push(letter);
            } else if !dotted.ends_with('.') && (index > 0 || !dotted.is_empty()) {
                dotted.push('.');
            }
        }
        if index == last && dotted.ends_with('.') {
            dotted.pop();
        }
        Part::Text(dotted)
    };
    tag.parts().iter().enumerate().map(clean).collect()
}

/// Fills each `<NAME>` of the tag with that group of `Tag_Regex`, or with `_` if it is empty.
fn set_tag_by_regex(
    branch: &mut Branch,
    property: &Property,
    tag: &str,
    path: &str,
    sample_path: Option<&str>,
) -> Result<()> {
    let expression = Expression::of(property)?;
    let mut parts = Vec::new();
    let mut defaults = json!({});
    let mut rest = tag;
    while let Some((before, after)) = rest.split_once('<')
        && let Some((name, after)) = after.split_once('>')
    {
        let sample = sample_path.and_then(|path| expression.group(name, path));
        defaults[name] = "_".into();
        parts.push(Part::Text(before.to_owned()));
        parts.push(Part::open(format!("{{vars.{name}}}"), sample));
        rest = after;
    }
    if parts.is_empty() {
        return Err(property.line.blocker("the tag names no group of this"));
    }
    parts.push(Part::Text(rest.to_owned()));
    branch.tag = parts.into_iter().collect();
    let test = json!({"value": path, "matches": expression.source});
    // Fluent Bit does not read a file whose path does not match.
    let steps = vec![
        json!({"include": test}),
        json!({"let": defaults}),
        json!({"capture": test}),
    ];
    branch.extend(steps, &property.line)
}

/// Sets how lines become records. `multiline.parser` wins over `Parser`.
fn read_lines(branch: &mut Branch, input: &Section, context: &mut Context) -> Result<()> {
    let mut names = Vec::new();
    for property in input.all("multiline.parser") {
        names.extend(property.list()?);
    }
    let property = input.get("multiline.parser");
    // No line is Docker's, and every line of a container is taken by `cri` once that is tried.
    names.retain(|name| *name != "docker");
    if let Some(property) = property
        && names.contains(&"cri")
    {
        return match (&mut branch.source, names[0]) {
            (Source::Containers { raw_lines, .. }, "cri") => {
                *raw_lines = false;
                branch.has_stream = true;
                branch.line_key = Some("log".to_owned());
                Ok(())
            }
            _ => Err(property.line.blocker(
                "cri can be carried over only as the first parser, for /var/log/containers",
            )),
        };
    }
    // A multiline parser names the key itself, and `Key` then does not count.
    let key = match (property, names.first()) {
        (None, _) => input.text("key")?,
        (_, Some(name)) => context.parsers.content_key(name)?,
        (_, None) => None,
    };
    let ends_with_newline = key.is_none() && !names.is_empty();
    let key = key.unwrap_or("log");
    let mut steps = Vec::new();
    if input.flag("skip_empty_lines", false)? {
        steps.push(json!({"exclude": {"field": "log", "equals": ""}}));
    }
    if ends_with_newline {
        // A multiline parser that names no key leaves the last newline on what it joins.
        steps.push(json!({"set": {"log": "{record.log}\n"}}));
    }
    if key != "log" {
        steps.push(json!({"rename": {"from": "log", "to": top(key)}}));
    }
    let mut is_parsed = false;
    if let Some(property) = property {
        if !names.is_empty() {
            let findings = &mut context.findings;
            branch.multiline = Some(context.parsers.multiline(&names, property, findings)?);
        }
    } else if let Some(parser) = input.get("parser")
        && !(branch.reads_containers() && is_json(parser, context)?)
        && let Some(name) = context.parsers.carry(parser)?
    {
        is_parsed = true;
        branch.has_stream = context.parsers.finds_stream(&name);
        steps.push(json!({"parse": {"field": top(key), "parsers": [name], "keep_field": false}}));
    }
    if !is_parsed {
        branch.line_key = Some(key.to_owned());
        if branch.reads_containers() {
            let message = "without the parser cri, this input leaves the runtime's time and stream \
                           at the start of each line, and so does its route";
            let line = property.or(input.get("parser")).map(|it| &it.line);
            let note = line
                .unwrap_or(input.head())
                .finding(Severity::Note, message);
            context.findings.push(note);
        }
    }
    branch.extend(steps, input.head())
}

/// Says whether a parser reads JSON, which the lines of a container's log never are.
fn is_json(parser: &Property, context: &Context) -> Result<bool> {
    let name = parser.text()?;
    Ok(match context.parsers.section(name) {
        Some(section) => section
            .required("format")?
            .text()?
            .eq_ignore_ascii_case("json"),
        None => ["docker", "json"].contains(&name),
    })
}
