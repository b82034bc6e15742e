//! Writes the parts of a segment that come from its OTLP resource. They are written once for all of
//! the resource's spans.

use opentelemetry_proto::tonic::common::v1::KeyValue;

use super::document::DocumentWriter;
use crate::attributes::{find, find_text, pairs, texts};

pub const RESOURCE_PREFIX: &str = "otel.resource.";

/// An OTLP resource, with the parts of a segment that depend only on it.
pub struct SegmentResource {
    pub attributes: Vec<KeyValue>,
    pub language: String,
    pub service: Option<String>,
    pub account: Option<String>,
    pub on_aws: bool,
    /// The segment's members `origin` and `service`.
    pub members: DocumentWriter,
    /// The members of the `aws` object that describe where the service runs.
    pub aws: DocumentWriter,
    /// The resource's attributes as metadata. Segments have them, and subsegments do not.
    pub resource_metadata: DocumentWriter,
    /// The metadata that the agent adds to every span.
    pub added_metadata: DocumentWriter,
}

impl SegmentResource {
    pub fn new(attributes: Vec<KeyValue>, added: &[(&str, String)]) -> Self {
        let text = |name| find_text(&attributes, name);
        let on_aws = text("cloud.provider").is_none_or(|provider| provider == "aws");
        let members = DocumentWriter::of(|members| {
            if on_aws {
                members.string("origin", text("cloud.platform").and_then(origin));
            }
            members.object("service", |service| {
                service.string(
                    "version",
                    text("service.version").or_else(|| text("container.image.tag")),
                );
            });
        });
        let resource_metadata = DocumentWriter::of(|metadata| {
            pairs(&attributes).for_each(|(key, value)| {
                metadata.attribute(&[RESOURCE_PREFIX, key].concat(), value)
            });
        });
        Self {
            language: text("telemetry.sdk.language")
                .unwrap_or_default()
                .to_owned(),
            service: text("service.name").map(str::to_owned),
            account: text("cloud.account.id").map(str::to_owned),
            on_aws,
            members,
            aws: DocumentWriter::of(|members| aws(members, &attributes)),
            resource_metadata,
            added_metadata: DocumentWriter::of(|members| {
                added
                    .iter()
                    .for_each(|(key, text)| members.string(key, &**text))
            }),
            attributes,
        }
    }
}

fn origin(platform: &str) -> Option<&'static str> {
    match platform {
        "aws_eks" => Some("AWS::EKS::Container"),
        "aws_ec2" => Some("AWS::EC2::Instance"),
        "aws_ecs" => Some("AWS::ECS::Container"),
        "aws_elastic_beanstalk" => Some("AWS::ElasticBeanstalk::Environment"),
        "aws_app_runner" => Some("AWS::AppRunner::Service"),
        _ => None,
    }
}

fn aws(aws: &mut DocumentWriter, attributes: &[KeyValue]) {
    let text = |name| find_text(attributes, name);
    aws.object("ec2", |ec2| {
        ec2.string("instance_id", text("host.id"));
        ec2.string("availability_zone", text("cloud.availability_zone"));
        ec2.string("instance_size", text("host.type"));
        ec2.string("ami_id", text("host.image.id"));
    });
    aws.object("eks", |eks| {
        eks.string("cluster_name", text("k8s.cluster.name"));
        eks.string("pod", text("k8s.pod.name").or_else(|| text("K8s.Pod")));
        eks.string("container_id", text("container.id"));
    });
    // An environment variable cannot hold a list, so SDKs join several names with `&`.
    let list = |name| {
        find(attributes, name)
            .into_iter()
            .flat_map(texts)
            .flat_map(|names| names.split('&'))
    };
    let arns =
        list("aws.log.group.arns").map(|arn| (arn.split(':').nth(6).unwrap_or(arn), Some(arn)));
    let mut groups: Vec<_> = arns.collect();
    if groups.is_empty() {
        groups.extend(list("aws.log.group.names").map(|name| (name, None)));
    }
    aws.objects(
        "cloudwatch_logs",
        groups.iter().filter(|(name, _)| !name.is_empty()),
        |group, (name, arn)| {
            group.string("log_group", *name);
            group.string("arn", *arn);
        },
    );
    aws.object("xray", |xray| {
        let sdk = text("telemetry.sdk.name").map(|name| match text("telemetry.sdk.language") {
            Some(language) if !name.contains(" for ") => format!("{name} for {language}"),
            _ => name.to_owned(),
        });
        xray.string("sdk", sdk.as_deref());
        xray.string("sdk_version", text("telemetry.sdk.version"));
        xray.flag(
            "auto_instrumentation",
            text("telemetry.auto.version")
                .or(text("telemetry.distro.version"))
                .is_some(),
        );
    });
}
