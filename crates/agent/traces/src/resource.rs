//! Reads which service an OTLP resource describes, and adds the attributes that the agent knows.

use joiner_agent_base::config::traces::Platform;
use joiner_agent_base::entity::{EntityStore, MAX_NAME_BYTES, ServiceIdentity};
use opentelemetry_proto::tonic::common::v1::KeyValue;

use crate::attributes::{find_text, pair, truncate};

const WORKLOAD_KEYS: [&str; 5] = [
    "k8s.deployment.name",
    "k8s.statefulset.name",
    "k8s.daemonset.name",
    "k8s.cronjob.name",
    "k8s.job.name",
];

/// Reads which service a resource describes, and remembers it for the logs of the service's pod.
pub fn identify(entities: &EntityStore, resource: &[KeyValue]) -> ServiceIdentity {
    let first = |names: &[&str]| {
        names
            .iter()
            .find_map(|name| find_text(resource, name))
            .map(|text| truncate(text, MAX_NAME_BYTES).to_owned())
    };
    let namespace = first(&["k8s.namespace.name"]).unwrap_or_else(|| "UnknownNamespace".to_owned());
    let stated_environment = first(&["deployment.environment.name", "deployment.environment"]);
    let identity = ServiceIdentity {
        service: first(&["aws.local.service", "service.name"]),
        environment: stated_environment
            .clone()
            .unwrap_or_else(|| entities.environment(&namespace)),
        stated_environment,
        namespace,
        workload: first(&WORKLOAD_KEYS),
        pod: first(&["k8s.pod.name"]),
    };
    entities.remember(&identity);
    identity
}

/// Adds the attributes that the agent knows and the resource lacks. For Application Signals, which
/// passes an `identity`, the agent's values also replace the resource's.
pub fn complete(
    entities: &EntityStore,
    resource: &mut Vec<KeyValue>,
    identity: Option<&ServiceIdentity>,
) {
    let host = &entities.host;
    let log_group = entities.host.group("application");
    let known = [
        ("cloud.provider", Some("aws")),
        (
            "cloud.platform",
            Some(if entities.platform == Platform::Eks {
                "aws_eks"
            } else {
                "aws_ec2"
            }),
        ),
        ("cloud.region", Some(&*host.region)),
        ("cloud.availability_zone", host.instance.zone.as_deref()),
        ("cloud.account.id", host.account()),
        ("host.id", host.instance.id.as_deref()),
        (
            "host.name",
            identity.and(Some(host.hostname()).filter(|name| !name.is_empty())),
        ),
        (
            "host.image.id",
            host.instance.details.image.get().map(String::as_str),
        ),
        ("K8s.Node", identity.and(host.instance.id.as_deref())),
        ("k8s.cluster.name", Some(&*entities.cluster)),
        ("aws.log.group.names", identity.map(|_| &*log_group)),
        (
            "K8s.Workload",
            identity.and_then(|identity| identity.workload.as_deref()),
        ),
        (
            "K8s.Pod",
            identity.and_then(|identity| identity.pod.as_deref()),
        ),
    ];
    for (key, text) in known
        .into_iter()
        .filter_map(|(key, text)| Some((key, text?)))
    {
        resource.retain(|stated| identity.is_none() || stated.key != key);
        if resource.iter().all(|stated| stated.key != key) {
            resource.push(pair(key, text));
        }
    }
}
