//! Injects the requested languages into one pod, and builds the JSON patch.

use std::borrow::Cow;
use std::collections::BTreeMap;

use joiner_k8s_client::json::text;
use serde_json::{Value, json};

use super::env::Env;
use super::identity::ServiceIdentity;
use super::pod::{Container, IncomingPod};
use super::requests::InjectionRequest;
use super::skip::{Skip, SkipCause, SkipReason};
use super::{InjectionResult, PodContext};
use crate::fields::TextMap;
use crate::instrumentation::{Instrumentation, LanguageSpec};
use crate::language::{Language, Loader};
use crate::settings::InjectionSettings;

/// Messages are cut to this length, since one may quote a huge annotation.
const MESSAGE_CHARS: usize = 512;
const VOLUME_SIZE: &str = "200Mi";
pub const APPLICATION_SIGNALS: &str = "OTEL_AWS_APPLICATION_SIGNALS_ENABLED";

/// A pod, with what has been added to it so far.
pub struct Injection<'a> {
    pub pod: &'a IncomingPod,
    context: &'a PodContext,
    pub settings: &'a InjectionSettings,
    pub windows: bool,
    /// The containers that have changed, by their index in the pod.
    changed: BTreeMap<usize, Container>,
    init_containers: Vec<Value>,
    volumes: Vec<Value>,
    outcome: InjectionResult,
}

impl<'a> Injection<'a> {
    pub fn new(
        pod: &'a IncomingPod,
        context: &'a PodContext,
        settings: &'a InjectionSettings,
        skips: Vec<Skip>,
    ) -> Self {
        Self {
            pod,
            context,
            settings,
            windows: pod.is_for_windows(),
            changed: BTreeMap::new(),
            init_containers: Vec::new(),
            volumes: Vec::new(),
            outcome: InjectionResult {
                skips,
                ..InjectionResult::default()
            },
        }
    }

    /// Injects one language into each container that the request names, or notes why not.
    pub fn apply(&mut self, request: &InjectionRequest) {
        let name = request.name();
        let pod = self.pod;
        let instrumentation = match self
            .check_pod()
            .and_then(|()| self.instrumentation(request))
        {
            Ok(instrumentation) => instrumentation,
            Err((reason, why)) => {
                return self.skip(reason, format!("{name} was not injected: {why}"));
            }
        };
        let mut first = None;
        for (at, original) in request
            .containers
            .iter()
            .map(|at| (*at, &pod.spec.containers[*at]))
        {
            let into = format!("into the container {}", original.name);
            match self.instrumented(request.language, &instrumentation, at) {
                Ok(_) if request.is_dry_run => self.skip(
                    SkipReason::DryRun,
                    format!("{name} would be injected {into}"),
                ),
                Ok(container) => {
                    self.changed.insert(at, container);
                    first = first.or(Some(original));
                }
                Err((reason, why)) => {
                    self.skip(reason, format!("{name} was not injected {into}: {why}"))
                }
            }
        }
        self.outcome.injected.extend(first.map(|_| name));
        if let Some((language, first)) = request.language.zip(first) {
            self.add_init_container(language, instrumentation.runtime(language), first);
        }
    }

    fn skip(&mut self, reason: SkipReason, message: String) {
        let message = message.chars().take(MESSAGE_CHARS).collect();
        self.outcome.skips.push(Skip { reason, message });
    }

    /// Finds the Instrumentation that the request names, else the namespace's only one, else the
    /// built-in one.
    fn instrumentation(
        &self,
        request: &InjectionRequest,
    ) -> Result<Cow<'a, Instrumentation>, SkipCause> {
        let all = &*self.context.instrumentations;
        let own_namespace = self.context.name.as_str();
        let (namespace, name, found) = match request.instrumentation {
            Some(wanted) => {
                let (namespace, name) = wanted.split_once('/').unwrap_or((own_namespace, wanted));
                let missing = || {
                    (
                        SkipReason::InstrumentationNotFound,
                        format!("there is no Instrumentation {namespace}/{name}"),
                    )
                };
                (
                    namespace,
                    name,
                    all.get(&(namespace.into(), name.into()))
                        .ok_or_else(missing)?,
                )
            }
            None => match all.in_namespace(own_namespace).take(2).collect::<Vec<_>>()[..] {
                [] => {
                    return Ok(Cow::Owned(Instrumentation::built_in(
                        request.language,
                        self.settings,
                        self.windows,
                    )));
                }
                [(name, only)] => (own_namespace, name, only),
                _ => {
                    let why =
                        "the namespace has several Instrumentations; name one in the annotation";
                    return Err((SkipReason::SeveralInstrumentations, why.into()));
                }
            },
        };
        let invalid = |error| {
            (
                SkipReason::InstrumentationInvalid,
                format!("the Instrumentation {namespace}/{name}: {error}"),
            )
        };
        found.as_ref().map(Cow::Borrowed).map_err(invalid)
    }

    /// Returns the container with this language added to those that it has been given so far.
    fn instrumented(
        &self,
        language: Option<Language>,
        instrumentation: &Instrumentation,
        at: usize,
    ) -> Result<Container, SkipCause> {
        let pod = self.pod;
        let original = &self.pod.spec.containers[at];
        let inherited = self.inherited(original)?;
        let mut container = self.changed.get(&at).unwrap_or(original).clone();
        let mut env = Env {
            own: std::mem::take(&mut container.env),
            inherited: &inherited,
        };
        if let Some(language) = language {
            let own = Env {
                own: original.env.clone(),
                inherited: &inherited,
            };
            self.check_container(language, instrumentation, original, &own)?;
            if !own.get(APPLICATION_SIGNALS).eq_ignore_ascii_case("false") {
                env.set_defaults(&instrumentation.runtime(language).env);
                env.set_defaults(&instrumentation.env);
                language
                    .fallbacks()
                    .iter()
                    .for_each(|(name, value)| env.set_default(name, value));
            }
            self.add_loaders(language, &mut env)?;
            container.volume_mounts.push(mount(language));
        }
        ServiceIdentity {
            namespace: &self.context.name,
            pod,
            container: original,
            instrumentation,
        }
        .add_to(&mut env);
        Ok(Container {
            env: env.own,
            ..container
        })
    }

    /// Returns the variables that the container takes from ConfigMaps by `envFrom`. Secrets are not
    /// read.
    fn inherited(&self, container: &Container) -> Result<TextMap, SkipCause> {
        let mut inherited = TextMap::new();
        for source in &container.env_from {
            let name = text(&source["configMapRef"]["name"]);
            let prefix = text(&source["prefix"]);
            let Some(read) = self.context.config_maps.get(name) else {
                continue;
            };
            let unread = |error| {
                (
                    SkipReason::ConfigMapUnreadable,
                    format!("its ConfigMap {name} could not be read: {error}"),
                )
            };
            let data = read.as_ref().map_err(unread)?;
            inherited.extend(
                data.iter()
                    .map(|(key, value)| (format!("{prefix}{key}"), value.clone())),
            );
        }
        Ok(inherited)
    }

    fn add_loaders(&self, language: Language, env: &mut Env) -> Result<(), SkipCause> {
        let runtime = match self
            .context
            .annotations(self.pod)
            .get("otel-dotnet-auto-runtime")
        {
            _ if self.windows => "win-x64",
            Some(known @ ("linux-x64" | "linux-musl-x64" | "linux-arm64" | "linux-musl-arm64")) => {
                known
            }
            Some(other) if language == Language::DotNet => {
                return Err((
                    SkipReason::UnsupportedRuntime,
                    format!("{other:?} is not linux[-musl]-x64 or -arm64"),
                ));
            }
            _ => "linux-x64",
        };
        for loader in language.loaders(self.windows, runtime) {
            match loader {
                Loader::Default(name, value) => env.set_default(name, &value),
                Loader::Extend { name, .. } if env.is_indirect(name) => {
                    return Err((
                        SkipReason::ValueFrom,
                        format!("{name} has valueFrom, so nothing can be added to it"),
                    ));
                }
                Loader::Extend {
                    name,
                    before,
                    separator,
                    after,
                } => env.extend(name, &before, separator, &after),
            }
        }
        Ok(())
    }

    pub fn image(&self, language: Language, runtime: &LanguageSpec) -> String {
        if runtime.image.is_empty() {
            self.settings.image(language)
        } else {
            runtime.image.clone()
        }
    }

    /// Adds the volume, and the init container that copies the instrumentation into it.
    fn add_init_container(
        &mut self,
        language: Language,
        runtime: &LanguageSpec,
        container: &Container,
    ) {
        let name = language.volume_name();
        let size = runtime
            .volume_limit_size
            .clone()
            .unwrap_or(VOLUME_SIZE.into());
        let mut init_container = json!({
            "name": name,
            "image": self.image(language, runtime),
            "command": language.copy_command(self.windows),
            "volumeMounts": [mount(language)],
        });
        // A pod with pod-level resources is refused if a container asks for more, and it needs none
        // on its containers.
        if self.pod.spec.resources.is_null() {
            init_container["resources"] = json!(
                runtime
                    .resources()
                    .unwrap_or(&self.settings.resources(language))
            );
        }
        // Java's init container gets no security context, unless the API server would refuse the
        // pod without one.
        let security = &container.security_context;
        let is_demanded = self.context.namespace.is_restricted
            || security["windowsOptions"]["hostProcess"] == true;
        if security.is_object() && (language != Language::Java || is_demanded) {
            init_container["securityContext"] = security.clone();
        }
        self.init_containers.push(init_container);
        self.volumes
            .push(json!({"name": name, "emptyDir": {"sizeLimit": size}}));
    }

    pub fn finish(mut self) -> InjectionResult {
        let spec = &self.pod.spec;
        let patch = &mut self.outcome.patch;
        let add = |path: String, value: Value| json!({"op": "add", "path": path, "value": value});
        for (at, container) in &self.changed {
            if container.env != spec.containers[*at].env {
                patch.push(add(
                    format!("/spec/containers/{at}/env"),
                    json!(container.env),
                ));
            }
            if container.volume_mounts != spec.containers[*at].volume_mounts {
                patch.push(add(
                    format!("/spec/containers/{at}/volumeMounts"),
                    json!(container.volume_mounts),
                ));
            }
        }
        let lists = [
            (
                "initContainers",
                spec.init_containers.is_empty(),
                self.init_containers,
            ),
            ("volumes", spec.volumes.is_empty(), self.volumes),
        ];
        for (list, was_empty, added) in lists {
            if was_empty && !added.is_empty() {
                patch.push(add(format!("/spec/{list}"), added.into()));
            } else {
                patch.extend(
                    added
                        .into_iter()
                        .map(|item| add(format!("/spec/{list}/-"), item)),
                );
            }
        }
        self.outcome
    }
}

fn mount(language: Language) -> Value {
    json!({"name": language.volume_name(), "mountPath": language.mount_path()})
}
