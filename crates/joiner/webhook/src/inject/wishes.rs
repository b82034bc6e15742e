//! What the annotations of a pod and its namespace, and the selection, ask for.

use super::pod::Pod;
use super::{Reason, Skip, Surroundings};
use crate::fields::TextMap;
use crate::language::Language;
use crate::selection::Candidate;
use crate::settings::Settings;

const PREFIX: &str = "instrumentation.opentelemetry.io/";
const UNSUPPORTED: [&str; 3] = ["go", "apache-httpd", "nginx"];
const SDK: &str = "sdk";

pub struct Wish<'a> {
    /// `None` for `inject-sdk`: the variables alone, for a program that brings its own SDK.
    pub language: Option<Language>,
    /// `NAME` or `NAMESPACE/NAME`. `None` for the namespace's only one.
    pub instrumentation: Option<&'a str>,
    /// Places in `spec.containers`.
    pub containers: Vec<usize>,
    pub is_dry_run: bool,
}

impl Wish<'_> {
    pub fn name(&self) -> &'static str {
        self.language.map_or(SDK, Language::name)
    }
}

#[derive(Clone, Copy)]
pub struct Annotations<'a> {
    pub pod: &'a TextMap,
    pub namespace: &'a TextMap,
}

impl<'a> Annotations<'a> {
    /// The pod's value wins, except that its `true` takes up a name that the namespace gives.
    pub fn get(self, name: &str) -> Option<&'a str> {
        let key = format!("{PREFIX}{name}");
        let read = |all: &'a TextMap| all.get(&key).map(|value| value.trim()).filter(|value| !value.is_empty());
        match (read(self.pod), read(self.namespace)) {
            (Some(pod), Some(namespace)) if is(pod, "true") && !is(namespace, "false") => Some(namespace),
            (pod, namespace) => pod.or(namespace),
        }
    }

    /// Whether the CloudWatch operator wrote the annotation, for its own selection.
    fn is_generated(self, language: Language) -> bool {
        let key = format!("{PREFIX}inject-{}", language.name());
        let source = if self.pod.contains_key(&key) { self.pod } else { self.namespace };
        source.contains_key(&format!("cloudwatch.aws.amazon.com/auto-annotate-{}", language.name()))
    }
}

fn is(value: &str, word: &str) -> bool {
    value.eq_ignore_ascii_case(word)
}

/// Also the skips of the languages that cannot be had.
pub fn read<'a>(pod: &'a Pod, around: &'a Surroundings, settings: &Settings) -> (Vec<Wish<'a>>, Vec<Skip>) {
    let annotations = around.annotations(pod);
    let (kind, name) = pod.workload().unwrap_or_default();
    let candidate = Candidate {
        namespace: &around.name,
        kind,
        name,
        is_infrastructure: pod.is_infrastructure() || around.name == settings.agent_namespace,
        is_behind_a_service: around.is_behind_a_service,
    };
    let selection = &settings.selection;
    let wish = |language: Option<Language>| {
        let name = language.map_or(SDK, Language::name);
        let (instrumentation, is_dry_run) = match (annotations.get(&format!("inject-{name}")), language) {
            (Some(_), Some(own)) if annotations.is_generated(own) && selection.excludes(own, candidate) => return None,
            (Some(value), _) if !is(value, "false") => (Some(value).filter(|value| !is(value, "true")), false),
            (None, Some(own)) if selection.selects(own, candidate) => (None, selection.dry_run),
            _ => return None,
        };
        Some(Wish { language, instrumentation, containers: containers(pod, annotations, name), is_dry_run })
    };
    let asked = |name: &&str| annotations.get(&format!("inject-{name}")).is_some_and(|value| !is(value, "false"));
    let unsupported = UNSUPPORTED.into_iter().filter(asked).map(|name| Skip {
        reason: Reason::UnsupportedLanguage,
        message: format!("{name} was not injected: only java, nodejs, python and dotnet are supported"),
    });
    (Language::ALL.map(Some).into_iter().chain([None]).filter_map(wish).collect(), unsupported.collect())
}

/// No name, or one that the pod lacks, means the first container.
fn containers(pod: &Pod, annotations: Annotations, language: &str) -> Vec<usize> {
    let names = annotations.get(&format!("{language}-container-names")).or_else(|| annotations.get("container-names"));
    let place = |name: &str| pod.spec.containers.iter().position(|own| own.name == name.trim()).unwrap_or(0);
    let names = names.unwrap_or_default().trim_end_matches([',', ' ']).split(',');
    let mut places: Vec<_> = names.map(place).filter(|at| *at < pod.spec.containers.len()).collect();
    places.sort_unstable();
    places.dedup();
    places
}
