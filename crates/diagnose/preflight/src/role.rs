//! Checks what the node's IAM role may do: pull images, and write logs.

use joiner_model::{ImageFamily, join};

use crate::outcome::{CheckOutcome, DOES_NOT_APPLY, failed, listed, passed, warning};
use crate::policy::Tristate;
use crate::{CheckContext, Fact, UnknownFact, user_data};

const WRITE_LOGS: [&str; 3] = [
    "logs:CreateLogGroup",
    "logs:CreateLogStream",
    "logs:PutLogEvents",
];
const LOGS_FIX: &str =
    "attach CloudWatchAgentServerPolicy, or use the node roles of `joiner infra`";

/// Checks that the node role may do all `actions`. If it may not, `refused` is called with a
/// sentence that says what it lacks.
pub(super) fn may(
    context: &CheckContext,
    actions: &[&str],
    resource: Option<&str>,
    refused: impl FnOnce(String) -> Fact<CheckOutcome>,
) -> Fact<CheckOutcome> {
    let role = context.role()?;
    let policies = role.policies.as_ref()?;
    let name = role.name();
    let with = |answer| -> Vec<_> {
        actions
            .iter()
            .filter(|action| policies.allow(action, resource) == answer)
            .collect()
    };
    let denied = with(Tristate::No);
    let uncertain = with(Tristate::Maybe);
    if !denied.is_empty() {
        refused(format!("the role {name} may not {}", listed(denied)))
    } else if !uncertain.is_empty() {
        let open = listed(uncertain);
        Err(UnknownFact::new(format!(
            "whether {name} may {open} depends on a condition or the resource"
        )))
    } else {
        passed(format!("the role {name} may {}", listed(actions)))
    }
}

pub(super) fn image_pull(context: &CheckContext) -> Fact<CheckOutcome> {
    let actions = [
        "ecr:GetAuthorizationToken",
        "ecr:BatchGetImage",
        "ecr:GetDownloadUrlForLayer",
    ];
    let fix = "attach AmazonEC2ContainerRegistryPullOnly to it";
    may(context, &actions, None, |what| match context.eks() {
        Ok(None) => warning("R2", what + ", which matters if an image is in ECR", fix),
        _ => failed("R2", what, fix),
    })
}

/// Checks that the node role may write logs. The agent may have a role of its own, but the boot log
/// shipper has only the node's.
pub(super) fn logs(context: &CheckContext) -> Fact<CheckOutcome> {
    let role = context.role()?;
    let cluster = context
        .facts
        .cluster_settings
        .cluster_name
        .as_deref()
        .unwrap_or_default();
    let has_shipper = has_shipper(context);
    let group = if has_shipper {
        join::log_group(cluster)
    } else {
        format!("/aws/containerinsights/{cluster}/application")
    };
    let start =
        role.account_prefix()
            .replacen(":iam:", &format!(":logs:{}", context.account.region), 1);
    let stream = format!("{start}:log-group:{group}:log-stream:i-0");
    may(context, &WRITE_LOGS, Some(&stream), |what| {
        let policies = role.policies.as_ref()?;
        let message = format!("{what} in {group}");
        if WRITE_LOGS[1..]
            .iter()
            .all(|action| policies.allow(action, Some(&stream)) == Tristate::Yes)
        {
            warning(
                None,
                message + ", so that group must exist already",
                LOGS_FIX,
            )
        } else if has_shipper {
            failed(None, message + ", so boot logs will not arrive", LOGS_FIX)
        } else {
            warning(
                None,
                message + ", so the agent needs a role of its own",
                LOGS_FIX,
            )
        }
    })
}

fn has_shipper(context: &CheckContext) -> bool {
    let is_added =
        context.class.settings().boot_logs && context.class.family() != ImageFamily::Bottlerocket;
    is_added
        || context
            .class
            .spec
            .user_data
            .as_deref()
            .is_some_and(joiner_bootstrap::has_boot_logs)
}

/// Checks that Bottlerocket's logs can be fetched. It ships none itself, so its journal is read
/// through SSM and two host containers.
fn fetched_logs(context: &CheckContext) -> Fact<CheckOutcome> {
    let toml = context
        .parsed
        .as_ref()?
        .toml
        .as_ref()
        .and_then(|parsed| parsed.as_ref().ok());
    let enabled = |name: &str| {
        toml?
            .get("settings")?
            .get("host-containers")?
            .get(name)?
            .get("enabled")?
            .as_bool()
    };
    if let Some(name) = joiner_bootstrap::LOG_READERS
        .into_iter()
        .find(|name| enabled(name) == Some(false))
    {
        let message =
            format!("the {name} container is turned off, so the kubelet's log cannot be fetched");
        return warning(
            None,
            message,
            format!("remove settings.host-containers.{name}.enabled from spec.userData"),
        );
    }
    may(
        context,
        &[
            "ssm:UpdateInstanceInformation",
            "ssmmessages:OpenControlChannel",
        ],
        None,
        |what| {
            warning(
                None,
                what + ", so the kubelet's log cannot be fetched",
                "attach AmazonSSMManagedInstanceCore to it",
            )
        },
    )
}

pub(super) fn boot_logs(context: &CheckContext) -> Fact<CheckOutcome> {
    let is_custom = context.class.family() == ImageFamily::Custom;
    if context.class.family() == ImageFamily::Bottlerocket && context.class.settings().boot_logs {
        return fetched_logs(context);
    }
    if !has_shipper(context) && !context.is_windows() {
        return DOES_NOT_APPLY;
    }
    let name = context
        .facts
        .cluster_settings
        .cluster_name
        .as_deref()
        .unwrap_or("cluster");
    let text = user_data::render(context.facts, context.class, name)
        .map_err(|_| UnknownFact::new("the user data cannot be made"))?;
    let fix = if is_custom {
        "put what `joiner boot-logs` prints at the start of spec.userData".to_owned()
    } else {
        format!(
            "kubectl annotate ec2nodeclass {} joiner.sh/boot-logs=true",
            context.class.name
        )
    };
    if joiner_bootstrap::has_boot_logs(&text) {
        passed("new nodes send their boot logs to CloudWatch")
    } else if !has_shipper(context) {
        warning(
            None,
            "a Windows node that fails to join leaves almost no evidence without the boot shipper",
            fix,
        )
    } else if is_custom {
        warning(
            None,
            "Custom user data is used as it is, so the annotation adds no boot shipper",
            fix,
        )
    } else {
        warning(
            None,
            "the boot shipper is left out, as the user data would be too large",
            "shorten spec.userData",
        )
    }
}
