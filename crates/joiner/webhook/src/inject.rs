//! Decides what to add to a pod. It makes no call: what it needs of the cluster is in [`Surroundings`].

mod env;
mod identity;
mod obstacles;
pub mod pod;
mod wishes;

use std::borrow::Cow;
use std::collections::BTreeMap;
use std::sync::Arc;

use joiner_k8s_client::Store;
use joiner_k8s_client::json::text;
use serde_json::{Value, json};

use self::env::Env;
use self::identity::Identity;
use self::pod::{Container, Pod};
use self::wishes::{Annotations, Wish};
use crate::fields::TextMap;
use crate::instrumentation::{Instrumentation, Runtime};
use crate::language::{Language, Loader};
use crate::selection::Candidate;
use crate::settings::Settings;

/// A message may quote an annotation, which may be huge.
const MESSAGE_CHARS: usize = 512;
const VOLUME_SIZE: &str = "200Mi";
const APPLICATION_SIGNALS: &str = "OTEL_AWS_APPLICATION_SIGNALS_ENABLED";

/// By namespace and name. One that is not valid has the reason in its place.
pub type Instrumentations = Store<Result<Instrumentation, String>>;

#[derive(Debug, Default)]
pub struct Namespace {
    pub annotations: TextMap,
    /// Pod Security refuses a container there unless it has a security context.
    pub is_restricted: bool,
}

#[derive(Default)]
pub struct Surroundings {
    /// Of the pod's namespace.
    pub name: String,
    pub namespace: Arc<Namespace>,
    pub is_behind_a_service: bool,
    pub instrumentations: Arc<Instrumentations>,
    /// Those that [`config_maps`] names, or why they could not be read. One that does not exist is empty.
    pub config_maps: BTreeMap<String, Result<Arc<TextMap>, String>>,
}

impl Surroundings {
    fn annotations<'a>(&'a self, pod: &'a Pod) -> Annotations<'a> {
        Annotations { pod: &pod.metadata.annotations, namespace: &self.namespace.annotations }
    }
}

/// Each is the reason of an Event.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Reason {
    AlreadyInstrumented,
    CollectorSidecar,
    ConfigMapUnreadable,
    DryRun,
    InstrumentationInvalid,
    InstrumentationNotFound,
    NameInUse,
    NodeCritical,
    NoWindowsImage,
    OtherEndpoint,
    RunAsNonRoot,
    SeveralInstrumentations,
    UnsupportedLanguage,
    UnsupportedRuntime,
    ValueFrom,
}

#[derive(Debug, Clone, PartialEq)]
pub struct Skip {
    pub reason: Reason,
    pub message: String,
}

type Obstacle = (Reason, String);

#[derive(Debug, Default)]
pub struct Outcome {
    /// The operations of a JSON patch.
    pub patch: Vec<Value>,
    pub injected: Vec<&'static str>,
    pub skips: Vec<Skip>,
}

/// The ConfigMaps that the containers to be instrumented take variables from.
pub fn config_maps(pod: &Pod, around: &Surroundings, settings: &Settings) -> Vec<String> {
    let places = wishes::read(pod, around, settings).0.into_iter().flat_map(|wish| wish.containers);
    let sources = places.flat_map(|at| &pod.spec.containers[at].env_from);
    let mut names: Vec<_> =
        sources.filter_map(|source| source["configMapRef"]["name"].as_str()).map(String::from).collect();
    names.sort();
    names.dedup();
    names
}

/// The languages that the selection, and no annotation, gives the pods of a template.
pub(crate) fn selected(
    pod: &Pod,
    around: &Surroundings,
    settings: &Settings,
    candidate: Candidate,
) -> Vec<&'static str> {
    let is_open = |language: &Language| around.annotations(pod).get(&format!("inject-{}", language.name())).is_none();
    let chosen = Language::ALL.into_iter().filter(|language| settings.selection.selects(*language, candidate));
    chosen.filter(is_open).map(Language::name).collect()
}

pub fn inject(pod: &Pod, around: &Surroundings, settings: &Settings) -> Outcome {
    let (wishes, skips) = wishes::read(pod, around, settings);
    let mut injection = Injection {
        pod,
        around,
        settings,
        windows: pod.is_for_windows(),
        changed: BTreeMap::new(),
        init_containers: Vec::new(),
        volumes: Vec::new(),
        outcome: Outcome { skips, ..Outcome::default() },
    };
    wishes.iter().for_each(|wish| injection.grant(wish));
    injection.finish()
}

struct Injection<'a> {
    pod: &'a Pod,
    around: &'a Surroundings,
    settings: &'a Settings,
    windows: bool,
    /// By their place in the pod.
    changed: BTreeMap<usize, Container>,
    init_containers: Vec<Value>,
    volumes: Vec<Value>,
    outcome: Outcome,
}

impl<'a> Injection<'a> {
    fn grant(&mut self, wish: &Wish) {
        let name = wish.name();
        let pod = self.pod;
        let instrumentation = match self.check_pod().and_then(|()| self.instrumentation(wish)) {
            Ok(instrumentation) => instrumentation,
            Err((reason, why)) => return self.skip(reason, format!("{name} was not injected: {why}")),
        };
        let mut first = None;
        for (at, original) in wish.containers.iter().map(|at| (*at, &pod.spec.containers[*at])) {
            let into = format!("into the container {}", original.name);
            match self.instrumented(wish.language, &instrumentation, at) {
                Ok(_) if wish.is_dry_run => self.skip(Reason::DryRun, format!("{name} would be injected {into}")),
                Ok(container) => {
                    self.changed.insert(at, container);
                    first = first.or(Some(original));
                }
                Err((reason, why)) => self.skip(reason, format!("{name} was not injected {into}: {why}")),
            }
        }
        self.outcome.injected.extend(first.map(|_| name));
        if let Some((language, first)) = wish.language.zip(first) {
            self.add_copier(language, instrumentation.runtime(language), first);
        }
    }

    fn skip(&mut self, reason: Reason, message: String) {
        let message = message.chars().take(MESSAGE_CHARS).collect();
        self.outcome.skips.push(Skip { reason, message });
    }

    fn instrumentation(&self, wish: &Wish) -> Result<Cow<'a, Instrumentation>, Obstacle> {
        let all = &*self.around.instrumentations;
        let own_namespace = self.around.name.as_str();
        let (namespace, name, found) = match wish.instrumentation {
            Some(wanted) => {
                let (namespace, name) = wanted.split_once('/').unwrap_or((own_namespace, wanted));
                let missing =
                    || (Reason::InstrumentationNotFound, format!("there is no Instrumentation {namespace}/{name}"));
                (namespace, name, all.get(&(namespace.into(), name.into())).ok_or_else(missing)?)
            }
            None => match all.in_namespace(own_namespace).take(2).collect::<Vec<_>>()[..] {
                [] => return Ok(Cow::Owned(Instrumentation::built_in(wish.language, self.settings, self.windows))),
                [(name, only)] => (own_namespace, name, only),
                _ => {
                    let why = "the namespace has several Instrumentations; name one in the annotation";
                    return Err((Reason::SeveralInstrumentations, why.into()));
                }
            },
        };
        let invalid =
            |error| (Reason::InstrumentationInvalid, format!("the Instrumentation {namespace}/{name}: {error}"));
        found.as_ref().map(Cow::Borrowed).map_err(invalid)
    }

    /// The container as it would be, with the languages that it has been given so far.
    fn instrumented(
        &self,
        language: Option<Language>,
        instrumentation: &Instrumentation,
        at: usize,
    ) -> Result<Container, Obstacle> {
        let pod = self.pod;
        let original = &self.pod.spec.containers[at];
        let inherited = self.inherited(original)?;
        let mut container = self.changed.get(&at).unwrap_or(original).clone();
        let mut env = Env { own: std::mem::take(&mut container.env), inherited: &inherited };
        if let Some(language) = language {
            let own = Env { own: original.env.clone(), inherited: &inherited };
            self.check_container(language, instrumentation, original, &own)?;
            if !own.get(APPLICATION_SIGNALS).eq_ignore_ascii_case("false") {
                env.set_defaults(&instrumentation.runtime(language).env);
                env.set_defaults(&instrumentation.env);
                language.fallbacks().iter().for_each(|(name, value)| env.set_default(name, value));
            }
            self.add_loaders(language, &mut env)?;
            container.volume_mounts.push(mount(language));
        }
        Identity { namespace: &self.around.name, pod, container: original, instrumentation }.add_to(&mut env);
        Ok(Container { env: env.own, ..container })
    }

    /// Secrets are not read.
    fn inherited(&self, container: &Container) -> Result<TextMap, Obstacle> {
        let mut inherited = TextMap::new();
        for source in &container.env_from {
            let name = text(&source["configMapRef"]["name"]);
            let prefix = text(&source["prefix"]);
            let Some(read) = self.around.config_maps.get(name) else { continue };
            let unread =
                |error| (Reason::ConfigMapUnreadable, format!("its ConfigMap {name} could not be read: {error}"));
            let data = read.as_ref().map_err(unread)?;
            inherited.extend(data.iter().map(|(key, value)| (format!("{prefix}{key}"), value.clone())));
        }
        Ok(inherited)
    }

    fn add_loaders(&self, language: Language, env: &mut Env) -> Result<(), Obstacle> {
        let runtime = match self.around.annotations(self.pod).get("otel-dotnet-auto-runtime") {
            _ if self.windows => "win-x64",
            Some(known @ ("linux-x64" | "linux-musl-x64" | "linux-arm64" | "linux-musl-arm64")) => known,
            Some(other) if language == Language::DotNet => {
                return Err((Reason::UnsupportedRuntime, format!("{other:?} is not linux[-musl]-x64 or -arm64")));
            }
            _ => "linux-x64",
        };
        for loader in language.loaders(self.windows, runtime) {
            match loader {
                Loader::Default(name, value) => env.set_default(name, &value),
                Loader::Extend { name, .. } if env.is_indirect(name) => {
                    return Err((Reason::ValueFrom, format!("{name} has valueFrom, so nothing can be added to it")));
                }
                Loader::Extend { name, before, separator, after } => env.extend(name, &before, separator, &after),
            }
        }
        Ok(())
    }

    fn image(&self, language: Language, runtime: &Runtime) -> String {
        if runtime.image.is_empty() { self.settings.image(language) } else { runtime.image.clone() }
    }

    /// Adds the volume, and the init container that fills it.
    fn add_copier(&mut self, language: Language, runtime: &Runtime, container: &Container) {
        let name = language.part_name();
        let size = runtime.volume_limit_size.clone().unwrap_or(VOLUME_SIZE.into());
        let mut copier = json!({
            "name": name,
            "image": self.image(language, runtime),
            "command": language.copy_command(self.windows),
            "volumeMounts": [mount(language)],
        });
        // A pod with resources of its own is refused if a container asks for more, and needs none on its containers.
        if self.pod.spec.resources.is_null() {
            copier["resources"] = json!(runtime.resources().unwrap_or(&self.settings.resources(language)));
        }
        // Java's runs without one, unless the API server would refuse the pod for that.
        let context = &container.security_context;
        let is_demanded = self.around.namespace.is_restricted || context["windowsOptions"]["hostProcess"] == true;
        if context.is_object() && (language != Language::Java || is_demanded) {
            copier["securityContext"] = context.clone();
        }
        self.init_containers.push(copier);
        self.volumes.push(json!({"name": name, "emptyDir": {"sizeLimit": size}}));
    }

    fn finish(mut self) -> Outcome {
        let spec = &self.pod.spec;
        let patch = &mut self.outcome.patch;
        let add = |path: String, value: Value| json!({"op": "add", "path": path, "value": value});
        for (at, container) in &self.changed {
            if container.env != spec.containers[*at].env {
                patch.push(add(format!("/spec/containers/{at}/env"), json!(container.env)));
            }
            if container.volume_mounts != spec.containers[*at].volume_mounts {
                patch.push(add(format!("/spec/containers/{at}/volumeMounts"), json!(container.volume_mounts)));
            }
        }
        let lists =
            [("initContainers", &spec.init_containers, self.init_containers), ("volumes", &spec.volumes, self.volumes)];
        for (list, had, added) in lists {
            if had.is_empty() && !added.is_empty() {
                patch.push(add(format!("/spec/{list}"), added.into()));
            } else {
                patch.extend(added.into_iter().map(|item| add(format!("/spec/{list}/-"), item)));
            }
        }
        self.outcome
    }
}

fn mount(language: Language) -> Value {
    json!({"name": language.part_name(), "mountPath": language.mount_path()})
}
