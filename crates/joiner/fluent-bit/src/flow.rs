//! Follows each input through the filters to the outputs.

use std::collections::{BTreeMap, VecDeque};

use joiner_agent_base::config::routes::RouteEntry;
use serde::Deserialize;
use serde_json::{Value, json};

use crate::branch::Branch;
use crate::document::{Document, Kind, Section};
use crate::filters::{self, rewrite_tag};
use crate::finding::{Finding, Result, Severity};
use crate::outputs::{self, Target};
use crate::parsers::Parsers;
use crate::tag::Verdict;
use crate::{Conversion, Shipper, inputs};

/// Each filter can multiply the branches, so their number needs a bound, and that of the routes.
const MAX_BRANCHES: usize = 500;

/// What the conversion of every section can use.
pub(crate) struct Context<'a> {
    pub shipper: &'a Shipper<'a>,
    pub parsers: Parsers<'a>,
    pub findings: Vec<Finding>,
}

/// A branch, with the blockers on its way. They are reported only if it reaches an output that
/// sends somewhere, since otherwise nothing is lost.
#[derive(Clone)]
struct Way {
    branch: Branch,
    blockers: Vec<Finding>,
    /// The index of the filter that comes next.
    next_filter: usize,
}

impl Way {
    fn note<T: Default>(&mut self, result: Result<T>) -> T {
        result.unwrap_or_else(|blockers| {
            self.blockers.extend(blockers);
            T::default()
        })
    }
}

struct Flow<'a> {
    context: Context<'a>,
    filters: Vec<&'a Section>,
    outputs: Vec<&'a Section>,
    branches: usize,
    routes: Vec<Value>,
}

pub(crate) fn convert(shipper: &Shipper, document: &Document) -> Conversion {
    let outputs = document.of_kind(Kind::Output);
    let outputs: Vec<_> = outputs
        .filter(|it| outputs::target(it) != Target::Nowhere)
        .collect();
    let mut to_cloudwatch = outputs.clone();
    to_cloudwatch.retain(|it| outputs::target(it) == Target::CloudWatch);
    if to_cloudwatch.is_empty() {
        // An output whose name is not known may well be CloudWatch.
        let unnamed = outputs.iter().filter_map(|it| it.plugin().err());
        let mut findings: Vec<_> = unnamed.flatten().collect();
        if findings.is_empty() {
            findings.push(Finding {
                severity: Severity::Warning,
                line: None,
                message: "it sends nothing to CloudWatch, so the agent does not replace it".into(),
            });
        }
        return Conversion {
            config: Value::Null,
            findings,
        };
    }
    let mut flow = Flow {
        context: Context {
            shipper,
            parsers: Parsers::of(document),
            findings: other_sections(document),
        },
        filters: document.of_kind(Kind::Filter).collect(),
        outputs,
        branches: 0,
        routes: Vec::new(),
    };
    let mut counts = BTreeMap::<_, usize>::new();
    for input in document.of_kind(Kind::Input) {
        let count = counts.entry(input.plugin().ok()).or_default();
        if let Err(blockers) = flow.follow(input, *count) {
            flow.context.findings.extend(blockers);
        }
        *count += 1;
    }
    let Flow {
        mut context,
        routes,
        ..
    } = flow;
    // Only the routes send, so that nothing is shipped that Fluent Bit leaves alone.
    let mut config = json!({"joiner": {"logs": {
        "containers": {"default_route": false},
        "dataplane": {"enabled": false},
        "host": {"enabled": false},
        "routes": routes,
    }}});
    outputs::connect(&to_cloudwatch, &mut config, &mut context);
    if !context.parsers.used.is_empty() {
        config["joiner"]["logs"]["parsers"] = context.parsers.used.into();
    }
    let mut findings = context.findings;
    findings.sort();
    findings.dedup();
    Conversion { config, findings }
}

/// Blocks what makes or changes records outside the pipeline.
fn other_sections(document: &Document) -> Vec<Finding> {
    let unknown = document.of_kind(Kind::Other);
    let unknown = unknown.flat_map(|it| it.line.blocker("the agent has no such section"));
    let services = document.of_kind(Kind::Service);
    let queries = services.filter_map(|it| it.get("streams_file"));
    unknown
        .chain(queries.flat_map(|it| it.unsupported()))
        .collect()
}

impl Flow<'_> {
    /// Makes the routes of an input, which has this number among those of its plugin.
    fn follow(&mut self, input: &Section, number: usize) -> Result<()> {
        let tag = inputs::written_tag(input, number)?;
        let (branches, blockers) = match inputs::branches(input, &tag, &mut self.context) {
            Ok(branches) => (branches, Vec::new()),
            Err(blockers) => (vec![inputs::blocked_branch(input, &tag)], blockers),
        };
        let mut waiting = VecDeque::new();
        for branch in branches {
            let mut way = Way {
                branch,
                blockers: blockers.clone(),
                next_filter: 0,
            };
            self.process(input, &mut way);
            waiting.push_back(way);
        }
        while let Some(mut way) = waiting.pop_front() {
            while let Some(&filter) = self.filters.get(way.next_filter) {
                way.next_filter += 1;
                let others = self.filter(filter, &mut way);
                // Where such a filter would have sent the records is not known.
                if let Err(blockers) = &others
                    && filter.plugin().is_ok_and(|it| it == "rewrite_tag")
                {
                    self.context.findings.extend_from_slice(blockers);
                }
                waiting.extend(way.note(others));
                if self.branches + waiting.len() + self.routes.len() > MAX_BRANCHES {
                    return Err(filter.head().blocker("this leads to too many routes"));
                }
            }
            self.branches += 1;
            for output in self.outputs.clone() {
                if let Err(blockers) = self.send(output, &way) {
                    self.context.findings.extend(blockers);
                }
            }
        }
        Ok(())
    }

    /// Applies the processors of an input or an output.
    fn process(&mut self, section: &Section, way: &mut Way) {
        for processor in &section.processors {
            let applied = filters::apply(processor, &mut way.branch, &mut self.context);
            way.note(applied);
        }
    }

    /// Takes a branch through a filter. Returns the branches that split off there.
    fn filter(&mut self, filter: &Section, way: &mut Way) -> Result<Vec<Way>> {
        let branch = &mut way.branch;
        match branch.settle(branch.tag.matches(filter)?) {
            Verdict::Never => Ok(Vec::new()),
            // A rule's own tag could match again only for odd values, and would then never end.
            Verdict::When(_) if rewrite_tag::has_emitted(filter, branch) => Ok(Vec::new()),
            Verdict::When(test) if filters::needs_own_route(filter) => {
                let mut taken = way.clone();
                taken.branch.narrow(&test, true);
                taken.next_filter -= 1;
                way.branch.narrow(&test, false);
                Ok(vec![taken])
            }
            Verdict::When(test) => {
                let first = branch.steps.len();
                filters::apply(filter, branch, &mut self.context)?;
                let steps = branch.steps.split_off(first);
                if !steps.is_empty() {
                    let step = json!({"if": {"when": test.condition, "then": steps}});
                    branch.steps.push(step);
                }
                Ok(Vec::new())
            }
            Verdict::Always if filter.plugin()? == "rewrite_tag" => {
                let emitted = rewrite_tag::apply(filter, branch)?.into_iter();
                let from_start = |branch| Way {
                    branch,
                    blockers: way.blockers.clone(),
                    next_filter: 0,
                };
                Ok(emitted.map(from_start).collect())
            }
            Verdict::Always => {
                filters::apply(filter, branch, &mut self.context).map(|()| Vec::new())
            }
        }
    }

    /// Makes the route from a branch to an output, if the output takes any of its records.
    fn send(&mut self, output: &Section, way: &Way) -> Result<()> {
        let test = match way.branch.settle(way.branch.tag.matches(output)?) {
            Verdict::Never => return Ok(()),
            Verdict::Always => None,
            Verdict::When(test) => Some(test),
        };
        if outputs::target(output) == Target::Elsewhere {
            return Err(output.head().blocker("the agent sends only to CloudWatch"));
        }
        let mut way = way.clone();
        if let Some(test) = test {
            way.branch.narrow(&test, true);
        }
        self.process(output, &mut way);
        let keys = outputs::route_keys(output, &mut way.branch, &mut self.context);
        let mut route = way.note(keys);
        if !way.blockers.is_empty() {
            return Err(way.blockers);
        }
        route["name"] = self.route_name(&way.branch).into();
        for (key, value) in way.branch.into_route() {
            route[key] = value;
        }
        if RouteEntry::deserialize(&route).is_err() {
            let message = "the agent cannot spell a name or a path of this output or its input";
            return Err(output.head().blocker(message));
        }
        self.routes.push(route);
        Ok(())
    }

    /// Names a route after its workload and the start of its tag. The name is part of the route's
    /// checkpoints, so an unrelated change to the configuration should leave it as it is.
    fn route_name(&self, branch: &Branch) -> String {
        let (start, _) = branch.tag.known_start();
        let start = start.split(".var.log.").next().unwrap_or_default();
        let mut stem = format!("{}.{start}", self.context.shipper.name);
        stem.retain(|it| it.is_ascii_alphanumeric() || "-_.".contains(it));
        let stem = stem.trim_end_matches(['.', '-']);
        let is_free = |name: &String| self.routes.iter().all(|route| route["name"] != *name);
        let numbered = (2..).map(|number| format!("{stem}-{number}"));
        let mut names = [stem.to_owned()].into_iter().chain(numbered);
        names.find(is_free).unwrap_or_default()
    }
}
