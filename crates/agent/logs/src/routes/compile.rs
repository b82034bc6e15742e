//! Checks the entries of `joiner.logs.routes`, and does all that can be done before a log is known.

use std::collections::BTreeSet;
use std::sync::Arc;

use anyhow::{Context, bail, ensure};
use joiner_agent_base::config::check_group_name;
use joiner_agent_base::config::logs::JoinerLogs;
use joiner_agent_base::config::routes::field::FieldPath;
use joiner_agent_base::config::routes::multiline::MultilineEntry;
use joiner_agent_base::config::routes::step::{Condition, KubernetesStep, ParseStep, Step};
use joiner_agent_base::config::routes::template::{NameTemplates, Part, Placeholder, Template};
use joiner_agent_base::config::routes::{RouteEntry, Selector};
use joiner_agent_base::delivery::cloudwatch::{GroupPattern, GroupSettings, LogGroups};
use joiner_agent_base::host::Host;
use regex::Regex;

use super::Route;
use super::multiline::LineRules;
use super::parsers::Parsers;
use super::steps::GROUP_NUMBERS;
use crate::files::framing::Multiline;
use crate::settings::path_glob;

/// Returns the routes, and notes the settings of their log groups.
pub fn routes(
    logs: &JoinerLogs,
    host: &Host,
    groups: &mut LogGroups,
) -> anyhow::Result<Vec<Arc<Route>>> {
    let is_used = |name: &str| {
        let mut lists = logs.routes.iter().filter_map(|entry| entry.steps.as_ref());
        lists.any(|steps| use_parser(steps, name))
    };
    let parsers = Arc::new(Parsers::new(&logs.parsers, is_used)?);
    let mut routes = Vec::new();
    for (index, entry) in logs.routes.iter().enumerate() {
        let mut compiler = Compiler {
            logs,
            host,
            entry,
            parsers: &parsers,
            variables: BTreeSet::new(),
        };
        let route = compiler
            .route(&logs.routes[..index])
            .and_then(|route| note_groups(&route.entry, groups).map(|()| route))
            .with_context(|| format!("joiner.logs.routes[{index}]"))?;
        routes.push(Arc::new(route));
    }
    Ok(routes)
}

fn use_parser(steps: &[Step], name: &str) -> bool {
    steps.iter().any(|step| match step {
        Step::Parse(step) => {
            step.annotation_parsers.0.is_match(name) || step.parsers.iter().any(|own| own == name)
        }
        Step::If(step) => use_parser(&step.then, name) || use_parser(&step.otherwise, name),
        _ => false,
    })
}

struct Compiler<'a> {
    logs: &'a JoinerLogs,
    host: &'a Host,
    entry: &'a RouteEntry,
    parsers: &'a Arc<Parsers>,
    /// The variables that the steps so far can have set.
    variables: BTreeSet<String>,
}

impl Compiler<'_> {
    fn route(&mut self, earlier: &[RouteEntry]) -> anyhow::Result<Route> {
        let mut entry = self.entry.clone();
        let name = &entry.name;
        let legal = |letter: char| letter.is_ascii_alphanumeric() || "-_.".contains(letter);
        ensure!(
            !name.is_empty() && name.chars().all(legal),
            "name: {name:?} is not made of A-Z a-z 0-9 - _ ."
        );
        ensure!(
            earlier.iter().all(|other| other.name != *name),
            "name: an earlier route is called {name:?} too"
        );
        self.check_input()?;
        let mut steps = entry.steps.take().unwrap_or_else(|| self.default_steps());
        self.steps("steps", &mut steps)?;
        self.name(&mut entry.log_group_name)
            .context("log_group_name")?;
        self.name(&mut entry.log_stream_name)
            .context("log_stream_name")?;
        let paths = entry.files.iter().flat_map(|files| &files.paths);
        let paths = paths.enumerate().map(|(index, path)| {
            path_glob(self.host, path, None).with_context(|| format!("files.paths[{index}]"))
        });
        Ok(Route {
            paths: paths.collect::<anyhow::Result<_>>()?,
            multiline: self.multiline().context("multiline")?,
            steps,
            parsers: self.parsers.clone(),
            entry,
        })
    }

    fn check_input(&self) -> anyhow::Result<()> {
        let entry = self.entry;
        ensure!(
            entry.files.is_none() || entry.journal.is_none(),
            "journal: a route reads files or the journal, not both"
        );
        ensure!(
            entry.files.iter().all(|files| !files.paths.is_empty()),
            "files.paths: it is empty"
        );
        ensure!(
            entry.journal.is_none() || entry.multiline.is_none(),
            "multiline: journal entries are not joined"
        );
        let for_containers = [
            ("match", !entry.selector.takes_every_container()),
            ("exclude", !entry.exclude.is_empty()),
            ("copy", entry.copy),
            ("exclude_annotation", entry.exclude_annotation),
            ("raw_lines", entry.raw_lines),
        ];
        for (key, given) in for_containers {
            ensure!(
                !given || entry.reads_containers(),
                "{key}: it is only for a route of containers"
            );
        }
        let has_text = |selector: &Selector| selector.text.is_some();
        for (index, selector) in entry.exclude.iter().enumerate() {
            ensure!(
                !has_text(selector),
                "exclude[{index}].text: use an exclude step to drop records"
            );
            ensure!(
                !selector.takes_every_container(),
                "exclude[{index}]: it is empty, and so would exclude every container"
            );
        }
        // The default route leaves out what this one takes, so both must see the same records.
        let shares = entry.reads_containers()
            && !entry.copy
            && self.logs.containers.default_route != Some(false);
        ensure!(
            !(shares
                && has_text(&entry.selector)
                && (entry.raw_lines || entry.multiline.is_some())),
            "match.text: with multiline or raw_lines it needs \"copy\": true"
        );
        Ok(())
    }

    fn default_steps(&self) -> Vec<Step> {
        if !self.entry.reads_containers() {
            return Vec::new();
        }
        let containers = &self.logs.containers;
        let parse = Step::Parse(ParseStep {
            into: Some(FieldPath::top("log_processed")),
            ..ParseStep::default()
        });
        let metadata = Step::AddKubernetes(KubernetesStep {
            labels: containers.add_labels,
            annotations: false,
        });
        let parse = containers.parse_json.unwrap_or(true).then_some(parse);
        parse.into_iter().chain([metadata]).collect()
    }

    fn multiline(&self) -> anyhow::Result<Multiline> {
        let entry = self.entry;
        let joins_traces = entry.reads_containers()
            && !entry.raw_lines
            && self.logs.containers.join_stack_traces.unwrap_or(true);
        let rules = match &entry.multiline {
            None if joins_traces => return Ok(Multiline::StackTraces),
            Some(MultilineEntry::StackTraces) => return Ok(Multiline::StackTraces),
            None | Some(MultilineEntry::None) => return Ok(Multiline::None),
            Some(MultilineEntry::Start(pattern)) => LineRules::Start(pattern.clone()),
            Some(MultilineEntry::Rules(rules)) => LineRules::machine(rules)?,
        };
        Ok(Multiline::Rules(Arc::new(rules)))
    }

    fn steps(&mut self, key: &str, steps: &mut [Step]) -> anyhow::Result<()> {
        steps.iter_mut().enumerate().try_for_each(|(index, step)| {
            self.step(step).with_context(|| format!("{key}[{index}]"))
        })
    }

    fn step(&mut self, step: &mut Step) -> anyhow::Result<()> {
        match step {
            Step::Parse(step) => {
                for name in &step.parsers {
                    ensure!(
                        self.parsers.get(name).is_some(),
                        "parse.parsers: {name:?} is neither built in nor in joiner.logs.parsers"
                    );
                }
            }
            Step::AddKubernetes(_) => ensure!(
                self.entry.reads_containers(),
                "add_kubernetes: it is only for a route of containers"
            ),
            Step::Include(condition) | Step::Exclude(condition) => self.condition(condition)?,
            Step::Set(templates) | Step::Add(templates) => {
                for (path, template) in templates {
                    self.template(template).with_context(|| path.to_string())?;
                }
            }
            Step::Let(templates) => {
                for (name, template) in templates {
                    self.template(template).with_context(|| name.clone())?;
                    self.variables.insert(name.clone());
                }
            }
            Step::Capture(step) => {
                self.template(&mut step.value).context("capture.value")?;
                let named = step.matches.groups().map(|(_, name)| name.to_owned());
                self.variables
                    .extend(named.chain(GROUP_NUMBERS.map(String::from)));
            }
            Step::If(step) => {
                self.condition(&mut step.when).context("if.when")?;
                self.steps("if.then", &mut step.then)?;
                self.steps("if.else", &mut step.otherwise)?;
            }
            Step::Remove(_)
            | Step::Keep(_)
            | Step::Rename(_)
            | Step::Copy(_)
            | Step::Nest(_)
            | Step::Lift(_) => {}
        }
        Ok(())
    }

    fn condition(&self, condition: &mut Condition) -> anyhow::Result<()> {
        let tests = condition.is_text || condition.equals.is_some() || condition.matches.is_some();
        match (&condition.field, &mut condition.value) {
            (Some(_), Some(_)) => bail!("a condition has a field or a value, not both"),
            (None, None) if tests => bail!("the condition needs a field or a value to test"),
            (None, Some(value)) => self.template(value).context("value")?,
            _ => {}
        }
        let mut inner = (condition.all.iter_mut())
            .chain(condition.any.iter_mut().flatten())
            .chain(condition.not.as_deref_mut());
        inner.try_for_each(|inner| self.condition(inner))
    }

    fn name(&self, templates: &mut NameTemplates) -> anyhow::Result<()> {
        let mut templates = templates.0.iter_mut();
        templates.try_for_each(|template| self.template(template))
    }

    /// Fills in the node's names, and refuses a placeholder that can never have a value.
    fn template(&self, template: &mut Template) -> anyhow::Result<()> {
        for part in &mut template.0 {
            let Part::Placeholder(placeholder) = &*part else {
                continue;
            };
            match placeholder {
                Placeholder::Host(name) => *part = Part::Text(self.host.expand(name)),
                Placeholder::Zone => {
                    if let Some(zone) = &self.host.instance.zone {
                        *part = Part::Text(zone.clone());
                    }
                }
                Placeholder::Namespace
                | Placeholder::Pod
                | Placeholder::Container
                | Placeholder::ContainerId
                | Placeholder::Workload
                | Placeholder::Label(_)
                | Placeholder::Annotation(_) => ensure!(
                    self.entry.reads_containers(),
                    "a pod's placeholders are only for a route of containers"
                ),
                Placeholder::FileName | Placeholder::FilePath | Placeholder::DottedPath => ensure!(
                    self.entry.journal.is_none(),
                    "a file's placeholders are not for a route of the journal"
                ),
                Placeholder::Unit => ensure!(
                    self.entry.journal.is_some(),
                    "{{unit}} is only for a route of the journal"
                ),
                Placeholder::Variable(name) => ensure!(
                    self.variables.contains(name),
                    "no earlier let or capture step sets {{vars.{name}}}"
                ),
                Placeholder::Field(_) => {}
            }
        }
        Ok(())
    }
}

/// Checks the names of the route's groups, and notes the retention and class that it gives them.
fn note_groups(entry: &RouteEntry, groups: &mut LogGroups) -> anyhow::Result<()> {
    let days = entry.retention_in_days.and_then(|retention| retention.0);
    let class = entry.log_group_class.map(|class| class.name().to_owned());
    let initial_days = entry
        .initial_retention_in_days
        .and_then(|retention| retention.0);
    let common_days = groups.common.retention_days;
    for template in &entry.log_group_name.0 {
        let name = spell(template, str::to_owned, |_| "_");
        check_group_name(&name).context("log_group_name")?;
        // A route that states no settings is noted too, or its groups could get another's.
        let settings = if template.0.iter().all(|part| matches!(part, Part::Text(_))) {
            let settings = groups.by_name.entry(name.clone());
            settings.or_insert_with(|| groups.common.clone())
        } else {
            settings_of_template(template, groups)?
        };
        ensure!(
            days.is_none() || [common_days, days].contains(&settings.retention_days),
            "retention_in_days differs from an earlier entry's for {name}"
        );
        settings.retention_days = days.or(settings.retention_days);
        settings.initial_retention_days = settings.initial_retention_days.or(initial_days);
        settings.class = class.clone().or(settings.class.take());
    }
    Ok(())
}

fn spell(
    template: &Template,
    text: fn(&str) -> String,
    placeholder: fn(&Placeholder) -> &'static str,
) -> String {
    let part = |part: &Part| match part {
        Part::Text(own) => text(own),
        Part::Placeholder(own) => placeholder(own).to_owned(),
    };
    template.0.iter().map(part).collect()
}

/// Returns the settings of the groups that a template can name. Alike templates share them.
fn settings_of_template<'a>(
    template: &Template,
    groups: &'a mut LogGroups,
) -> anyhow::Result<&'a mut GroupSettings> {
    let any_value = |placeholder: &Placeholder| match placeholder {
        Placeholder::Annotation(_)
        | Placeholder::FilePath
        | Placeholder::Field(_)
        | Placeholder::Variable(_) => ".*",
        _ => "[^/]*",
    };
    let names = format!("^{}$", spell(template, regex::escape, any_value));
    let patterns = &mut groups.by_pattern;
    let earlier = patterns.iter().position(|it| it.names.as_str() == names);
    let index = earlier.unwrap_or(patterns.len());
    if earlier.is_none() {
        patterns.push(GroupPattern {
            names: Regex::new(&names)?,
            fixed_bytes: spell(template, str::to_owned, |_| "").len(),
            settings: groups.common.clone(),
        });
    }
    Ok(&mut patterns[index].settings)
}
