//! Works out which languages are requested for a pod, by its annotations, its namespace's
//! annotations or the selection.

use super::pod::IncomingPod;
use super::{PodContext, Skip, SkipReason};
use crate::fields::TextMap;
use crate::language::Language;
use crate::selection::SelectionTarget;
use crate::settings::InjectionSettings;

const PREFIX: &str = "instrumentation.opentelemetry.io/";
const UNSUPPORTED: [&str; 3] = ["go", "apache-httpd", "nginx"];
const SDK: &str = "sdk";

/// A request to inject one language into some of a pod's containers.
pub struct InjectionRequest<'a> {
    /// The language, or `None` for `inject-sdk`, which sets only the variables for a program that
    /// brings its own SDK.
    pub language: Option<Language>,
    /// The Instrumentation as `NAME` or `NAMESPACE/NAME`, or `None` for the namespace's only one.
    pub instrumentation: Option<&'a str>,
    /// The indexes into `spec.containers`.
    pub containers: Vec<usize>,
    pub is_dry_run: bool,
}

impl InjectionRequest<'_> {
    pub fn name(&self) -> &'static str {
        self.language.map_or(SDK, Language::name)
    }
}

/// The annotations of a pod and of its namespace.
#[derive(Clone, Copy)]
pub struct Annotations<'a> {
    pub pod: &'a TextMap,
    pub namespace: &'a TextMap,
}

impl<'a> Annotations<'a> {
    /// Reads an annotation. The pod's value wins, except that the pod's `true` gives way to an
    /// Instrumentation that the namespace names.
    pub fn get(self, name: &str) -> Option<&'a str> {
        let key = format!("{PREFIX}{name}");
        let read = |all: &'a TextMap| {
            all.get(&key)
                .map(|value| value.trim())
                .filter(|value| !value.is_empty())
        };
        match (read(self.pod), read(self.namespace)) {
            (Some(pod), Some(namespace)) if is(pod, "true") && !is(namespace, "false") => {
                Some(namespace)
            }
            (pod, namespace) => pod.or(namespace),
        }
    }

    /// Says whether the CloudWatch operator wrote the annotation, for its own selection.
    fn is_generated(self, language: Language) -> bool {
        let key = format!("{PREFIX}inject-{}", language.name());
        let source = if self.pod.contains_key(&key) {
            self.pod
        } else {
            self.namespace
        };
        source.contains_key(&format!(
            "cloudwatch.aws.amazon.com/auto-annotate-{}",
            language.name()
        ))
    }
}

fn is(value: &str, word: &str) -> bool {
    value.eq_ignore_ascii_case(word)
}

/// Returns the requests, and a skip for each requested language that is not supported.
pub fn read<'a>(
    pod: &'a IncomingPod,
    context: &'a PodContext,
    settings: &InjectionSettings,
) -> (Vec<InjectionRequest<'a>>, Vec<Skip>) {
    let annotations = context.annotations(pod);
    let (kind, name) = pod.workload().unwrap_or_default();
    let target = SelectionTarget {
        namespace: &context.name,
        kind,
        name,
        is_infrastructure: pod.is_infrastructure() || context.name == settings.agent_namespace,
        is_behind_a_service: context.is_behind_a_service,
    };
    let selection = &settings.selection;
    let request = |language: Option<Language>| {
        let name = language.map_or(SDK, Language::name);
        let (instrumentation, is_dry_run) =
            match (annotations.get(&format!("inject-{name}")), language) {
                (Some(_), Some(own))
                    if annotations.is_generated(own) && selection.excludes(own, target) =>
                {
                    return None;
                }
                (Some(value), _) if !is(value, "false") => {
                    (Some(value).filter(|value| !is(value, "true")), false)
                }
                (None, Some(own)) if selection.selects(own, target) => (None, selection.dry_run),
                _ => return None,
            };
        Some(InjectionRequest {
            language,
            instrumentation,
            containers: containers(pod, annotations, name),
            is_dry_run,
        })
    };
    let asked = |name: &&str| {
        annotations
            .get(&format!("inject-{name}"))
            .is_some_and(|value| !is(value, "false"))
    };
    let unsupported = UNSUPPORTED.into_iter().filter(asked).map(|name| Skip {
        reason: SkipReason::UnsupportedLanguage,
        message: format!(
            "{name} was not injected: only java, nodejs, python and dotnet are supported"
        ),
    });
    (
        Language::ALL
            .map(Some)
            .into_iter()
            .chain([None])
            .filter_map(request)
            .collect(),
        unsupported.collect(),
    )
}

/// Returns the indexes of the containers to instrument. No name, or one that the pod lacks, means
/// the first container.
fn containers(pod: &IncomingPod, annotations: Annotations, language: &str) -> Vec<usize> {
    let names = annotations
        .get(&format!("{language}-container-names"))
        .or_else(|| annotations.get("container-names"));
    let index_of = |name: &str| {
        pod.spec
            .containers
            .iter()
            .position(|own| own.name == name.trim())
            .unwrap_or(0)
    };
    let names = names
        .unwrap_or_default()
        .trim_end_matches([',', ' '])
        .split(',');
    let mut indexes: Vec<_> = names
        .map(index_of)
        .filter(|at| *at < pod.spec.containers.len())
        .collect();
    indexes.sort_unstable();
    indexes.dedup();
    indexes
}
