//! Writes the desired resources as a Terraform file. It has no provider block, so that it fits into
//! any module.

use serde_json::{Value, json};

use crate::{DesiredState, EventRule, IamRole, InfraResource, Queue, SPOT_SERVICE};

/// The attributes of a block, each with its HCL expression.
type Attributes = Vec<(&'static str, String)>;

pub fn terraform(desired: &DesiredState) -> String {
    let mut file = TerraformFile {
        desired,
        text: format!("# {}.\n", desired.title()),
    };
    desired
        .resources
        .iter()
        .for_each(|resource| file.add(resource));
    for (name, value) in desired.outputs() {
        file.block(
            &format!("output \"{}\"", label(name)),
            vec![("value", literal(value))],
        );
    }
    file.text
}

fn label(suffix: &str) -> String {
    format!("joiner_{suffix}")
        .trim_end_matches('_')
        .replace('-', "_")
}

/// Writes a value as HCL. JSON is valid HCL once `${` and `%{` are escaped.
fn literal(value: impl Into<Value>) -> String {
    let mut value = value.into();
    value.sort_all_objects();
    format!("{value:#}")
        .replace("${", "$${")
        .replace("%{", "%%{")
        .replace("\": ", "\" : ")
        .replace('\n', "\n  ")
}

fn encoded(document: &Value) -> String {
    format!("jsonencode({})", literal(document.clone()))
}

struct TerraformFile<'a> {
    desired: &'a DesiredState,
    text: String,
}

impl TerraformFile<'_> {
    /// Writes a block as `terraform fmt` would: one-line attributes first, with their `=` aligned,
    /// and then the longer ones.
    fn block(&mut self, head: &str, attributes: Attributes) {
        let (long, short): (Vec<_>, Vec<_>) = attributes
            .into_iter()
            .partition(|(_, value)| value.contains('\n'));
        let width = short.iter().map(|(name, _)| name.len()).max().unwrap_or(0);
        let short = short
            .iter()
            .map(|(name, value)| format!("  {name:width$} = {value}\n"));
        let body: String = short
            .chain(
                long.iter()
                    .map(|(name, value)| format!("  {name} = {value}\n")),
            )
            .collect();
        self.text += &format!("\n{head} {{\n{body}}}\n");
    }

    /// Writes a resource block, and returns the resource's address.
    fn resource(&mut self, kind: &str, suffix: &str, attributes: Attributes) -> String {
        self.block(
            &format!("resource \"aws_{kind}\" \"{}\"", label(suffix)),
            attributes,
        );
        format!("aws_{kind}.{}", label(suffix))
    }

    fn tagged(&mut self, kind: &str, suffix: &str, mut attributes: Attributes) -> String {
        attributes.push(("tags", literal(json!(self.desired.tags_of("terraform")))));
        self.resource(kind, suffix, attributes)
    }

    fn add(&mut self, resource: &InfraResource) {
        let suffix = self.desired.suffix_of(resource);
        let cluster = ("cluster_name", literal(&*self.desired.location.cluster));
        let role_arn = format!("aws_iam_role.{}.arn", label(&suffix));
        match resource {
            InfraResource::Queue(queue) => self.queue(queue),
            InfraResource::Rule(rule) => self.rule(&suffix, rule),
            InfraResource::Role(role) => self.role(&suffix, role),
            InfraResource::AccessEntry(entry) => {
                let attributes = vec![
                    cluster,
                    ("principal_arn", role_arn),
                    ("type", literal(&*entry.kind)),
                ];
                self.tagged("eks_access_entry", &suffix, attributes);
            }
            InfraResource::PodIdentity(identity) => {
                let attributes = vec![
                    cluster,
                    ("namespace", literal(&*identity.namespace)),
                    ("service_account", literal(&*identity.service_account)),
                    ("role_arn", role_arn),
                ];
                self.tagged(
                    "eks_pod_identity_association",
                    &self.desired.own_suffix_of(resource),
                    attributes,
                );
            }
            InfraResource::SpotRole => self.spot_role(),
        }
    }

    fn queue(&mut self, queue: &Queue) {
        let attributes = vec![
            ("name", literal(&*queue.name)),
            (
                "message_retention_seconds",
                literal(queue.retention_seconds),
            ),
            ("delay_seconds", literal(queue.delay_seconds)),
            (
                "visibility_timeout_seconds",
                literal(queue.visibility_seconds),
            ),
            ("max_message_size", literal(queue.max_message_bytes)),
            ("sqs_managed_sse_enabled", literal(queue.encrypted)),
            ("policy", encoded(&queue.policy)),
        ];
        self.tagged("sqs_queue", "", attributes);
    }

    fn rule(&mut self, suffix: &str, rule: &EventRule) {
        let attributes = vec![
            ("name", literal(&*rule.name)),
            ("event_pattern", encoded(&rule.pattern)),
        ];
        let address = self.tagged("cloudwatch_event_rule", suffix, attributes);
        for id in rule.targets.keys() {
            let queue_arn = format!("aws_sqs_queue.{}.arn", label(""));
            let attributes = vec![
                ("rule", format!("{address}.name")),
                ("target_id", literal(&**id)),
                ("arn", queue_arn),
            ];
            self.resource(
                "cloudwatch_event_target",
                &format!("{suffix}_{id}"),
                attributes,
            );
        }
    }

    fn role(&mut self, suffix: &str, role: &IamRole) {
        let mut attributes = vec![
            ("name", literal(&*role.name)),
            ("assume_role_policy", encoded(&role.trust)),
        ];
        let boundary = role.permissions_boundary.as_deref();
        attributes.extend(boundary.map(|arn| ("permissions_boundary", literal(arn))));
        let owner = (
            "role",
            format!("{}.name", self.tagged("iam_role", suffix, attributes)),
        );
        for (name, policy) in &role.inline_policies {
            let attributes = vec![
                ("name", literal(&**name)),
                owner.clone(),
                ("policy", encoded(policy)),
            ];
            self.resource("iam_role_policy", &format!("{suffix}_{name}"), attributes);
        }
        if !role.managed_policies.is_empty() {
            let arns = format!("toset({})", literal(json!(role.managed_policies)));
            let attributes = vec![
                owner,
                ("policy_arn", "each.value".into()),
                ("for_each", arns),
            ];
            self.resource("iam_role_policy_attachment", suffix, attributes);
        }
    }

    /// Adds the spot role behind a variable. Terraform cannot ask whether the role exists, and
    /// creating it fails if it does.
    fn spot_role(&mut self) {
        let help = literal("Set to true if the account has no AWSServiceRoleForEC2Spot yet");
        let variable = vec![
            ("description", help),
            ("type", "bool".into()),
            ("default", literal(false)),
        ];
        self.block("variable \"joiner_create_spot_role\"", variable);
        let count = "var.joiner_create_spot_role ? 1 : 0".into();
        self.resource(
            "iam_service_linked_role",
            "spot",
            vec![
                ("count", count),
                ("aws_service_name", literal(SPOT_SERVICE)),
            ],
        );
    }
}
