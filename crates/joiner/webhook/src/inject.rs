//! Decides what auto-instrumentation to add to a pod. It makes no call: what it needs of the
//! cluster is in [`PodContext`].

mod checks;
mod env;
mod identity;
mod injection;
pub mod pod;
mod requests;
mod skip;

use std::collections::BTreeMap;
use std::sync::Arc;

use joiner_k8s_client::Store;
use serde_json::Value;

use self::injection::Injection;
use self::pod::IncomingPod;
use self::requests::Annotations;
pub use self::skip::{Skip, SkipReason};
use crate::fields::TextMap;
use crate::instrumentation::Instrumentation;
use crate::language::Language;
use crate::selection::SelectionTarget;
use crate::settings::InjectionSettings;

/// The cluster's Instrumentations. One that is not valid has the reason in its place.
pub type Instrumentations = Store<Result<Instrumentation, String>>;

/// What injection needs to know of a namespace.
#[derive(Debug, Default)]
pub struct Namespace {
    pub annotations: TextMap,
    /// Whether the `restricted` Pod Security level is enforced, which refuses a container without a
    /// security context.
    pub is_restricted: bool,
}

/// What the injection into one pod depends on, besides the pod.
#[derive(Default)]
pub struct PodContext {
    /// The name of the pod's namespace.
    pub name: String,
    pub namespace: Arc<Namespace>,
    pub is_behind_a_service: bool,
    pub instrumentations: Arc<Instrumentations>,
    /// The data of each ConfigMap that [`config_maps`] names, or why it could not be read. One that
    /// does not exist is empty.
    pub config_maps: BTreeMap<String, Result<Arc<TextMap>, String>>,
}

impl PodContext {
    fn annotations<'a>(&'a self, pod: &'a IncomingPod) -> Annotations<'a> {
        Annotations {
            pod: &pod.metadata.annotations,
            namespace: &self.namespace.annotations,
        }
    }
}

/// What an injection added to a pod, and what it skipped.
#[derive(Debug, Default)]
pub struct InjectionResult {
    /// The operations of a JSON patch.
    pub patch: Vec<Value>,
    pub injected: Vec<&'static str>,
    pub skips: Vec<Skip>,
}

/// Returns the names of the ConfigMaps that the containers to be instrumented take variables from.
pub fn config_maps(
    pod: &IncomingPod,
    context: &PodContext,
    settings: &InjectionSettings,
) -> Vec<String> {
    let indexes = requests::read(pod, context, settings)
        .0
        .into_iter()
        .flat_map(|request| request.containers);
    let sources = indexes.flat_map(|at| &pod.spec.containers[at].env_from);
    let mut names: Vec<_> = sources
        .filter_map(|source| source["configMapRef"]["name"].as_str())
        .map(String::from)
        .collect();
    names.sort();
    names.dedup();
    names
}

/// Returns the languages that the pods of a template get by selection, and not by an annotation.
pub(crate) fn selected(
    pod: &IncomingPod,
    context: &PodContext,
    settings: &InjectionSettings,
    target: SelectionTarget,
) -> Vec<&'static str> {
    let is_open = |language: &Language| {
        context
            .annotations(pod)
            .get(&format!("inject-{}", language.name()))
            .is_none()
    };
    let chosen = Language::ALL
        .into_iter()
        .filter(|language| settings.selection.selects(*language, target));
    chosen.filter(is_open).map(Language::name).collect()
}

/// Works out the patch that instruments a pod.
pub fn inject(
    pod: &IncomingPod,
    context: &PodContext,
    settings: &InjectionSettings,
) -> InjectionResult {
    let (requests, skips) = requests::read(pod, context, settings);
    let mut injection = Injection::new(pod, context, settings, skips);
    requests.iter().for_each(|request| injection.apply(request));
    injection.finish()
}
