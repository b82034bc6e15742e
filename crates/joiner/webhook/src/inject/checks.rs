//! Checks whether an injection would do harm, or has been done already.

use joiner_k8s_client::json::text;

use super::env::Env;
use super::identity::NODE_NAME;
use super::injection::{APPLICATION_SIGNALS, Injection};
use super::pod::Container;
use super::skip::{SkipCause, SkipReason};
use crate::instrumentation::Instrumentation;
use crate::language::{DOTNET_HOME, Language};

/// Every OpenTelemetry operator starts the names of the containers that it injects with this.
const INJECTED: &str = "opentelemetry-auto-instrumentation";
const COLLECTOR: &str = "otc-container";
/// The operator takes a container for a collector if its image has one of these. The last stands
/// for vendors' distributions, such as `adot-collector` and `nrdot-collector`.
const COLLECTOR_IMAGES: [&str; 3] = ["opentelemetry-collector", "otel-collector", "dot-collector"];
const ENDPOINTS: [&str; 4] = [
    "OTEL_EXPORTER_OTLP_ENDPOINT",
    "OTEL_EXPORTER_OTLP_TRACES_ENDPOINT",
    "OTEL_EXPORTER_OTLP_METRICS_ENDPOINT",
    "OTEL_EXPORTER_OTLP_LOGS_ENDPOINT",
];

fn skip_if(holds: bool, reason: SkipReason, why: impl ToString) -> Result<(), SkipCause> {
    if holds {
        Err((reason, why.to_string()))
    } else {
        Ok(())
    }
}

fn is_collector(container: &Container) -> bool {
    let has_image = |part| container.image.contains(part);
    container.name == COLLECTOR || COLLECTOR_IMAGES.into_iter().any(has_image)
}

impl Injection<'_> {
    pub(super) fn check_pod(&self) -> Result<(), SkipCause> {
        let spec = &self.pod.spec;
        let containers = || spec.containers.iter().chain(&spec.init_containers);
        let critical = spec.priority_class_name == "system-node-critical";
        skip_if(
            critical,
            SkipReason::NodeCritical,
            "a node needs this pod to become Ready",
        )?;
        // A pod's only container is no sidecar.
        skip_if(
            containers().count() > 1 && containers().any(is_collector),
            SkipReason::CollectorSidecar,
            "the pod has a collector of its own",
        )?;
        let mut variables = spec.containers.iter().flat_map(|container| &container.env);
        let done = containers().any(|it| it.name.starts_with(INJECTED))
            || variables.any(|variable| variable.name == NODE_NAME);
        skip_if(
            done,
            SkipReason::AlreadyInstrumented,
            "the pod is instrumented already",
        )
    }

    /// Checks one container for one language. `env` holds the variables that the container came
    /// with.
    pub(super) fn check_container(
        &self,
        language: Language,
        instrumentation: &Instrumentation,
        container: &Container,
        env: &Env,
    ) -> Result<(), SkipCause> {
        let runtime = instrumentation.runtime(language);
        let name = language.name();
        let no_image = self.windows && Language::is_linux_only(&self.image(language, runtime));
        let why = format_args!(
            "AWS has no Windows image for it; name yours in an Instrumentation's spec.{name}.image"
        );
        skip_if(no_image, SkipReason::NoWindowsImage, why)?;

        let volume = language.volume_name();
        let path = language.mount_path();
        let taken = self.pod.spec.volumes.iter().any(|own| own.name == volume)
            || container
                .volume_mounts
                .iter()
                .any(|own| text(&own["mountPath"]).trim_end_matches('/') == path);
        skip_if(
            taken,
            SkipReason::NameInUse,
            format_args!("the volume {volume} or the path {path} is in use"),
        )?;

        let why = "runAsNonRoot is set without runAsUser, so the init container could not start";
        skip_if(
            !self.windows && self.lacks_a_user(container),
            SkipReason::RunAsNonRoot,
            why,
        )?;

        let has_home = env.has(DOTNET_HOME)
            || runtime
                .env
                .iter()
                .any(|variable| variable.name == DOTNET_HOME);
        let why = format_args!("{DOTNET_HOME} is set");
        skip_if(
            language == Language::DotNet && has_home,
            SkipReason::AlreadyInstrumented,
            why,
        )?;
        self.check_endpoints(instrumentation, env)
    }

    /// Says whether `runAsNonRoot` would stop the init container, whose image runs as root. A
    /// container's own `runAsUser` may not reach the init container, so only the pod's satisfies
    /// the pod's `runAsNonRoot`.
    fn lacks_a_user(&self, container: &Container) -> bool {
        let pod = &self.pod.spec.security_context;
        let own = &container.security_context;
        pod["runAsUser"].is_null()
            && (pod["runAsNonRoot"] == true
                || own["runAsNonRoot"] == true && own["runAsUser"].is_null())
    }

    fn check_endpoints(
        &self,
        instrumentation: &Instrumentation,
        env: &Env,
    ) -> Result<(), SkipCause> {
        let agents =
            [false, true].map(|windows| format!("://{}", self.settings.agent_host(windows)));
        let is_ours = |url: &str| {
            url.is_empty()
                || url == instrumentation.exporter.endpoint
                || agents.iter().any(|agent| url.contains(agent))
        };
        match ENDPOINTS
            .into_iter()
            .find(|name| env.is_indirect(name) || !is_ours(env.get(name)))
        {
            Some(name) if !env.get(APPLICATION_SIGNALS).eq_ignore_ascii_case("true") => {
                let why = format!(
                    "{name} does not name the agent; set {APPLICATION_SIGNALS}=true to inject all \
                     the same"
                );
                Err((SkipReason::OtherEndpoint, why))
            }
            _ => Ok(()),
        }
    }
}
