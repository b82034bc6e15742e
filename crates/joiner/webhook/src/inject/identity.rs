//! Sets the variables that every language reads: the service's name, its resource attributes, and
//! how it samples and exports.

use std::collections::BTreeSet;

use super::env::Env;
use super::pod::{Container, IncomingPod};
use crate::fields::{TextMap, image_tag};
use crate::instrumentation::Instrumentation;

const ATTRIBUTES: &str = "OTEL_RESOURCE_ATTRIBUTES";
pub const NODE_NAME: &str = "OTEL_RESOURCE_ATTRIBUTES_NODE_NAME";
/// The kinds that OpenTelemetry has `k8s.KIND.name` for.
const OWNERS: [&str; 6] = [
    "ReplicaSet",
    "Deployment",
    "StatefulSet",
    "DaemonSet",
    "Job",
    "CronJob",
];

/// What a container's service name and resource attributes are derived from.
pub struct ServiceIdentity<'a> {
    pub namespace: &'a str,
    pub pod: &'a IncomingPod,
    pub container: &'a Container,
    pub instrumentation: &'a Instrumentation,
}

impl ServiceIdentity<'_> {
    pub fn add_to(&self, env: &mut Env) {
        let Instrumentation {
            exporter,
            propagators,
            sampler,
            ..
        } = self.instrumentation;
        env.set_defaults(&self.instrumentation.env);
        env.set_default("OTEL_SERVICE_NAME", self.service_name(env));
        env.set_default("OTEL_EXPORTER_OTLP_ENDPOINT", &exporter.endpoint);
        env.set_default("OTEL_PROPAGATORS", &propagators.join(","));
        if !sampler.kind.is_empty()
            && !env.has("OTEL_TRACES_SAMPLER")
            && !env.has("OTEL_TRACES_SAMPLER_ARG")
        {
            env.set_default("OTEL_TRACES_SAMPLER", &sampler.kind);
            env.set_default("OTEL_TRACES_SAMPLER_ARG", &sampler.argument);
        }
        if env.is_indirect(ATTRIBUTES) {
            return;
        }
        let stated: BTreeSet<_> = stated(env).map(|(key, _)| key.to_owned()).collect();
        let added = self
            .attributes(env)
            .into_iter()
            .filter(|(key, value)| !stated.contains(key) && !value.is_empty());
        env.extend(
            ATTRIBUTES,
            "",
            ",",
            &added
                .map(|(key, value)| format!("{key}={value}"))
                .collect::<Vec<_>>()
                .join(","),
        );
        env.move_to_the_end(ATTRIBUTES);
    }

    /// Returns the value of `OTEL_SERVICE_NAME`. It is empty if an attribute names the service,
    /// since the variable would override that.
    fn service_name(&self, env: &Env) -> &str {
        if stated(env).any(|(key, _)| key == "service.name") {
            return "";
        }
        let workload = self
            .pod
            .workload()
            .filter(|(kind, _)| OWNERS.contains(kind) || *kind == "Rollout");
        let pod = Some(self.pod.metadata.name.as_str()).filter(|name| !name.is_empty());
        workload
            .map(|(_, name)| name)
            .or(pod)
            .unwrap_or(&self.container.name)
    }

    fn attributes(&self, env: &mut Env) -> TextMap {
        let Self {
            namespace,
            pod,
            container,
            instrumentation,
        } = *self;
        // A comma or an equals sign would end a key or a value, so they are escaped. SDKs decode
        // them again.
        let escaped = |text: &String| text.replace(',', "%2C").replace('=', "%3D");
        let mut all =
            TextMap::from([("service.version".into(), image_tag(&container.image).into())]);
        all.extend(
            instrumentation
                .resource
                .attributes
                .iter()
                .map(|(key, value)| (escaped(key), escaped(value))),
        );
        let mut put = |key: &str, value: &str| all.insert(key.into(), value.into());
        put("k8s.namespace.name", namespace);
        put("k8s.container.name", &container.name);
        for (key, known, variable, path) in [
            (
                "k8s.pod.name",
                &pod.metadata.name,
                "OTEL_RESOURCE_ATTRIBUTES_POD_NAME",
                "metadata.name",
            ),
            (
                "k8s.node.name",
                &pod.spec.node_name,
                NODE_NAME,
                "spec.nodeName",
            ),
        ] {
            put(
                key,
                &if known.is_empty() {
                    env.refer_to_field(variable, path)
                } else {
                    known.clone()
                },
            );
        }
        if !pod.metadata.name.is_empty() {
            put(
                "service.instance.id",
                &format!("{namespace}.{}.{}", pod.metadata.name, container.name),
            );
        }
        let owner = pod
            .owner()
            .filter(|owner| OWNERS.contains(&owner.kind.as_str()));
        let workload = pod.workload().filter(|(kind, _)| OWNERS.contains(kind));
        for (kind, name) in owner
            .iter()
            .map(|owner| (&*owner.kind, &*owner.name))
            .chain(workload)
        {
            put(&format!("k8s.{}.name", kind.to_lowercase()), name);
        }
        if instrumentation.resource.add_uids {
            put(
                "k8s.pod.uid",
                &env.refer_to_field("OTEL_RESOURCE_ATTRIBUTES_POD_UID", "metadata.uid"),
            );
            if let Some(owner) = owner {
                put(
                    &format!("k8s.{}.uid", owner.kind.to_lowercase()),
                    &owner.uid,
                );
            }
        }
        all
    }
}

/// Returns the resource attributes that the container sets itself.
fn stated<'a>(env: &'a Env) -> impl Iterator<Item = (&'a str, &'a str)> {
    let pairs = env.parts(ATTRIBUTES).flat_map(|list| list.split(','));
    pairs
        .filter_map(|pair| pair.split_once('='))
        .map(|(key, value)| (key.trim(), value))
}
