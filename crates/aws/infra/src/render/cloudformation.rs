//! Writes the desired resources as a CloudFormation template.

use serde_json::{Value, json};

use crate::{DesiredState, InfraResource, SPOT_SERVICE};

pub fn cloudformation(desired: &DesiredState) -> String {
    let mut template =
        json!({"AWSTemplateFormatVersion": "2010-09-09", "Description": desired.title()});
    for resource in &desired.resources {
        add(desired, resource, &mut template);
    }
    for (name, value) in desired.outputs() {
        template["Outputs"][logical_id(name, "")] = json!({"Value": value});
    }
    super::yaml(template)
}

fn logical_id(suffix: &str, kind: &str) -> String {
    let capital = |word: &str| {
        word.split_at_checked(1)
            .map(|(first, rest)| first.to_uppercase() + rest)
    };
    suffix.split('-').filter_map(capital).collect::<String>() + kind
}

fn arn_of(id: &str) -> Value {
    json!({"Fn::GetAtt": [id, "Arn"]})
}

fn add(desired: &DesiredState, resource: &InfraResource, template: &mut Value) {
    let suffix = desired.suffix_of(resource);
    let cluster = &desired.location.cluster;
    let role_arn = arn_of(&logical_id(&suffix, "Role"));
    let (kind, mut properties) = match resource {
        InfraResource::Queue(queue) => {
            let policy = json!({"Queues": [{"Ref": "Queue"}], "PolicyDocument": queue.policy});
            template["Resources"]["QueuePolicy"] =
                json!({"Type": "AWS::SQS::QueuePolicy", "Properties": policy});
            let properties = json!({
                "QueueName": queue.name,
                "MessageRetentionPeriod": queue.retention_seconds,
                "DelaySeconds": queue.delay_seconds,
                "VisibilityTimeout": queue.visibility_seconds,
                "MaximumMessageSize": queue.max_message_bytes,
                "SqsManagedSseEnabled": queue.encrypted,
            });
            ("SQS::Queue", properties)
        }
        InfraResource::Rule(rule) => {
            let targets: Vec<_> = rule
                .targets
                .keys()
                .map(|id| json!({"Id": id, "Arn": arn_of("Queue")}))
                .collect();
            (
                "Events::Rule",
                json!({
                    "Name": rule.name,
                    "EventPattern": rule.pattern,
                    "State": "ENABLED",
                    "Targets": targets,
                }),
            )
        }
        InfraResource::Role(role) => {
            let inline = role
                .inline_policies
                .iter()
                .map(|(name, policy)| json!({"PolicyName": name, "PolicyDocument": policy}));
            let mut properties = json!({
                "RoleName": role.name,
                "AssumeRolePolicyDocument": role.trust,
                "ManagedPolicyArns": role.managed_policies,
                "Policies": inline.collect::<Vec<_>>(),
            });
            if let Some(arn) = &role.permissions_boundary {
                properties["PermissionsBoundary"] = json!(arn);
            }
            ("IAM::Role", properties)
        }
        InfraResource::AccessEntry(entry) => (
            "EKS::AccessEntry",
            json!({"ClusterName": cluster, "PrincipalArn": role_arn, "Type": entry.kind}),
        ),
        InfraResource::PodIdentity(identity) => {
            let properties = json!({
                "ClusterName": cluster,
                "Namespace": identity.namespace,
                "ServiceAccount": identity.service_account,
                "RoleArn": role_arn,
            });
            ("EKS::PodIdentityAssociation", properties)
        }
        InfraResource::SpotRole => return add_spot_role(template),
    };
    let tags = desired.tags_of("cloudformation").into_iter();
    properties["Tags"] = tags
        .map(|(key, value)| json!({"Key": key, "Value": value}))
        .collect();
    let id = logical_id(
        &desired.own_suffix_of(resource),
        kind.rsplit(':').next().unwrap_or(kind),
    );
    template["Resources"][id] = json!({"Type": format!("AWS::{kind}"), "Properties": properties});
}

/// Adds the spot role behind a parameter. A stack cannot ask whether the role exists, and creating
/// it fails if it does.
fn add_spot_role(template: &mut Value) {
    template["Parameters"]["CreateSpotRole"] = json!({
        "Type": "String",
        "AllowedValues": ["true", "false"],
        "Default": "false",
        "Description": "Set to true if the account has no AWSServiceRoleForEC2Spot yet",
    });
    template["Conditions"]["SpotRoleIsMissing"] =
        json!({"Fn::Equals": [{"Ref": "CreateSpotRole"}, "true"]});
    template["Resources"]["SpotServiceLinkedRole"] = json!({
        "Type": "AWS::IAM::ServiceLinkedRole",
        "Condition": "SpotRoleIsMissing",
        "DeletionPolicy": "Retain",
        "UpdateReplacePolicy": "Retain",
        "Properties": {"AWSServiceName": SPOT_SERVICE},
    });
}
