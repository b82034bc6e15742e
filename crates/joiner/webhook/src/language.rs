//! Lists the languages, and says how each one's instrumentation is loaded.

use serde::Deserialize;

const ADOT: &str = "public.ecr.aws/aws-observability/adot-autoinstrumentation";
const DOTNET_LIBRARY: &str = "OpenTelemetry.AutoInstrumentation";
const DOTNET_PROFILER: &str = "{918728DD-259F-4A6A-AC2B-B85E1B658318}";
pub const DOTNET_HOME: &str = "OTEL_DOTNET_AUTO_HOME";

/// A language that can be instrumented. Languages are injected in this order.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Deserialize)]
#[serde(try_from = "String")]
pub enum Language {
    Java,
    NodeJs,
    Python,
    DotNet,
}

impl TryFrom<String> for Language {
    type Error = String;

    fn try_from(name: String) -> Result<Self, String> {
        let known = Self::ALL
            .into_iter()
            .find(|language| language.name() == name);
        known.ok_or_else(|| {
            format!(
                "{name:?} is none of {}",
                Self::ALL.map(Self::name).join(", ")
            )
        })
    }
}

/// A variable that makes a runtime load the instrumentation.
pub enum Loader {
    /// The variable is set unless the container has it.
    Default(&'static str, String),
    /// The variable becomes `before`, the container's own value and `after`, joined by the
    /// separator.
    Extend {
        name: &'static str,
        before: String,
        separator: &'static str,
        after: String,
    },
}

impl Language {
    pub const ALL: [Self; 4] = [Self::Java, Self::NodeJs, Self::Python, Self::DotNet];

    pub fn name(self) -> &'static str {
        match self {
            Self::Java => "java",
            Self::NodeJs => "nodejs",
            Self::Python => "python",
            Self::DotNet => "dotnet",
        }
    }

    pub fn default_image(self) -> String {
        let image = match self {
            Self::Java => "java:v2.29.0",
            Self::NodeJs => "node:v0.12.0",
            Self::Python => "python:v0.18.0",
            Self::DotNet => "dotnet:v1.14.0",
        };
        format!("{ADOT}-{image}")
    }

    /// Says whether this is one of the two images that AWS builds only for Linux. A mirror keeps
    /// their names.
    pub(crate) fn is_linux_only(image: &str) -> bool {
        [
            "adot-autoinstrumentation-python",
            "adot-autoinstrumentation-node",
        ]
        .iter()
        .any(|name| image.contains(name))
    }

    pub(crate) fn default_memory(self) -> &'static str {
        match self {
            Self::Java => "64Mi",
            Self::Python => "32Mi",
            Self::NodeJs | Self::DotNet => "128Mi",
        }
    }

    /// Returns the name of both the init container and its volume.
    pub(crate) fn volume_name(self) -> String {
        format!("opentelemetry-auto-instrumentation-{}", self.name())
    }

    pub(crate) fn mount_path(self) -> String {
        format!("/otel-auto-instrumentation-{}", self.name())
    }

    pub(crate) fn copy_command(self, windows: bool) -> Vec<String> {
        let path = self.mount_path();
        let (words, target) = match (self, windows) {
            (Self::Java, false) => ("cp /javaagent.jar", format!("{path}/javaagent.jar")),
            (_, false) => ("cp -r /autoinstrumentation/.", path),
            (Self::Java, true) => ("CMD /c copy javaagent.jar", path.replace('/', r"\")),
            (_, true) => (
                r"CMD /c xcopy /e autoinstrumentation\*",
                path.replace('/', r"\"),
            ),
        };
        words.split(' ').map(String::from).chain([target]).collect()
    }

    /// Returns the variables that load the instrumentation. `runtime` is .NET's name for the
    /// system, such as `linux-musl-x64`.
    pub(crate) fn loaders(self, windows: bool, runtime: &str) -> Vec<Loader> {
        let home = self.mount_path();
        let path = |rest: &str| {
            if windows {
                format!("C:{home}{rest}").replace('/', r"\")
            } else {
                format!("{home}{rest}")
            }
        };
        let separator = if windows { ";" } else { ":" };
        let option = |name, after| Loader::Extend {
            name,
            before: String::new(),
            separator: "",
            after,
        };
        let list = |name, rest: &str| Loader::Extend {
            name,
            before: String::new(),
            separator,
            after: path(rest),
        };
        match self {
            Self::Java => vec![option(
                "JAVA_TOOL_OPTIONS",
                format!(" -javaagent:{home}/javaagent.jar"),
            )],
            Self::NodeJs => vec![option(
                "NODE_OPTIONS",
                format!(" --require {home}/autoinstrumentation.js"),
            )],
            Self::Python => {
                let before = path("/opentelemetry/instrumentation/auto_instrumentation");
                vec![Loader::Extend {
                    name: "PYTHONPATH",
                    before,
                    separator,
                    after: path(""),
                }]
            }
            Self::DotNet => {
                let native = format!(
                    "/{runtime}/{DOTNET_LIBRARY}.Native.{}",
                    if windows { "dll" } else { "so" }
                );
                vec![
                    Loader::Default("CORECLR_ENABLE_PROFILING", "1".into()),
                    Loader::Default("CORECLR_PROFILER", DOTNET_PROFILER.into()),
                    Loader::Default("CORECLR_PROFILER_PATH", path(&native)),
                    list(
                        "DOTNET_STARTUP_HOOKS",
                        &format!("/net/{DOTNET_LIBRARY}.StartupHook.dll"),
                    ),
                    list("DOTNET_ADDITIONAL_DEPS", "/AdditionalDeps"),
                    Loader::Default(DOTNET_HOME, path("")),
                    list("DOTNET_SHARED_STORE", "/store"),
                ]
            }
        }
    }

    /// Returns the variables that are set with any Instrumentation. Python's own default protocol
    /// is gRPC, which its image lacks.
    pub(crate) fn fallbacks(self) -> &'static [(&'static str, &'static str)] {
        match self {
            Self::Python => &[
                ("OTEL_TRACES_EXPORTER", "otlp"),
                ("OTEL_EXPORTER_OTLP_TRACES_PROTOCOL", "http/protobuf"),
                ("OTEL_METRICS_EXPORTER", "otlp"),
                ("OTEL_EXPORTER_OTLP_METRICS_PROTOCOL", "http/protobuf"),
            ],
            _ => &[],
        }
    }

    /// Returns the variables of the built-in Instrumentation, which sends Application Signals to
    /// the agent at `host`.
    pub(crate) fn application_signals(
        self,
        host: &str,
        runtime_metrics: bool,
    ) -> Vec<(&'static str, String)> {
        let otlp = format!("http://{host}:4316");
        let xray = format!("http://{host}:2000");
        let metrics = format!("{otlp}/v1/metrics");
        let [java, node, python, dotnet] = Self::ALL.map(|language| language == self);
        let plugin = format!("AWS.Distro.{DOTNET_LIBRARY}.Plugin, AWS.Distro.{DOTNET_LIBRARY}");
        let variables = [
            (true, "OTEL_AWS_APPLICATION_SIGNALS_ENABLED", "true".into()),
            (
                true,
                "OTEL_AWS_APPLICATION_SIGNALS_EXPORTER_ENDPOINT",
                metrics.clone(),
            ),
            (
                !node,
                "OTEL_AWS_APPLICATION_SIGNALS_RUNTIME_ENABLED",
                runtime_metrics.to_string(),
            ),
            (
                java || python,
                "OTEL_AWS_APP_SIGNALS_ENABLED",
                "true".into(),
            ),
            (
                java || python,
                "OTEL_AWS_APP_SIGNALS_EXPORTER_ENDPOINT",
                metrics.clone(),
            ),
            // Service events are on by default and go out as OTLP logs, which Joiner's agent does
            // not accept.
            (true, "OTEL_AWS_SERVICE_EVENTS_ENABLED", "false".into()),
            (true, "OTEL_TRACES_SAMPLER", "xray".into()),
            (true, "OTEL_TRACES_SAMPLER_ARG", format!("endpoint={xray}")),
            (true, "OTEL_EXPORTER_OTLP_PROTOCOL", "http/protobuf".into()),
            (
                true,
                "OTEL_EXPORTER_OTLP_TRACES_ENDPOINT",
                format!("{otlp}/v1/traces"),
            ),
            (true, "OTEL_METRICS_EXPORTER", "none".into()),
            (true, "OTEL_LOGS_EXPORTER", "none".into()),
            (
                !dotnet,
                "OTEL_AWS_OTLP_LOGS_ENDPOINT",
                format!("{otlp}/v1/logs"),
            ),
            (!dotnet, "OTEL_AWS_OTLP_METRICS_ENDPOINT", metrics),
            (!dotnet, "OTEL_AWS_DYNAMIC_INSTRUMENTATION_API_URL", xray),
            (python, "OTEL_PYTHON_DISTRO", "aws_distro".into()),
            (
                python,
                "OTEL_PYTHON_CONFIGURATOR",
                "aws_configurator".into(),
            ),
            (dotnet, "OTEL_EXPORTER_OTLP_ENDPOINT", otlp),
            (dotnet, "OTEL_DOTNET_DISTRO", "aws_distro".into()),
            (
                dotnet,
                "OTEL_DOTNET_CONFIGURATOR",
                "aws_configurator".into(),
            ),
            (dotnet, "OTEL_DOTNET_AUTO_PLUGINS", plugin),
        ];
        variables
            .into_iter()
            .filter_map(|(applies, name, value)| applies.then_some((name, value)))
            .collect()
    }
}
