//! What the node's role may do.

use joiner_model::{ImageFamily, join};

use crate::outcome::{DOES_NOT_APPLY, Outcome, failed, listed, passed, warning};
use crate::policy::Answer;
use crate::{Case, Fact, UnknownFact, user_data};

const WRITE_LOGS: [&str; 3] = ["logs:CreateLogGroup", "logs:CreateLogStream", "logs:PutLogEvents"];
const LOGS_FIX: &str = "attach CloudWatchAgentServerPolicy, or use the node roles of `joiner infra`";

/// `refused` is given what the role lacks, in words.
pub(super) fn may(
    case: &Case,
    actions: &[&str],
    resource: Option<&str>,
    refused: impl FnOnce(String) -> Fact<Outcome>,
) -> Fact<Outcome> {
    let role = case.role()?;
    let policies = role.policies.as_ref()?;
    let name = role.name();
    let with = |answer| listed(actions.iter().filter(|action| policies.allow(action, resource) == answer));
    match (with(Answer::No).as_str(), with(Answer::Maybe).as_str()) {
        ("", "") => passed(format!("the role {name} may {}", listed(actions))),
        ("", open) => {
            Err(UnknownFact::new(format!("whether {name} may {open} depends on a condition or the resource")))
        }
        (lacking, _) => refused(format!("the role {name} may not {lacking}")),
    }
}

pub(super) fn image_pull(case: &Case) -> Fact<Outcome> {
    let actions = ["ecr:GetAuthorizationToken", "ecr:BatchGetImage", "ecr:GetDownloadUrlForLayer"];
    let fix = "attach AmazonEC2ContainerRegistryPullOnly to it";
    may(case, &actions, None, |what| match case.eks() {
        Ok(None) => warning("R2", what + ", which matters if an image is in ECR", fix),
        _ => failed("R2", what, fix),
    })
}

/// The agent may have a role of its own, and the boot shipper has only the node's.
pub(super) fn logs(case: &Case) -> Fact<Outcome> {
    let role = case.role()?;
    let cluster = case.facts.told.cluster_name.as_deref().unwrap_or_default();
    let has_shipper = has_shipper(case);
    let group =
        if has_shipper { join::log_group(cluster) } else { format!("/aws/containerinsights/{cluster}/application") };
    let start = role.account_prefix().replacen(":iam:", &format!(":logs:{}", case.account.region), 1);
    let stream = format!("{start}:log-group:{group}:log-stream:i-0");
    may(case, &WRITE_LOGS, Some(&stream), |what| {
        let policies = role.policies.as_ref()?;
        let message = format!("{what} in {group}");
        if WRITE_LOGS[1..].iter().all(|action| policies.allow(action, Some(&stream)) == Answer::Yes) {
            warning(None, message + ", so that group must exist already", LOGS_FIX)
        } else if has_shipper {
            failed(None, message + ", so boot logs will not arrive", LOGS_FIX)
        } else {
            warning(None, message + ", so the agent needs a role of its own", LOGS_FIX)
        }
    })
}

fn has_shipper(case: &Case) -> bool {
    let is_added = case.class.settings().boot_logs && case.class.family() != ImageFamily::Bottlerocket;
    is_added || case.class.spec.user_data.as_deref().is_some_and(joiner_bootstrap::has_boot_logs)
}

/// Bottlerocket sends nothing. Its journal is fetched through SSM and two host containers.
fn fetched_logs(case: &Case) -> Fact<Outcome> {
    let toml = case.boot.as_ref()?.toml.as_ref().and_then(|parsed| parsed.as_ref().ok());
    let enabled = |name: &str| toml?.get("settings")?.get("host-containers")?.get(name)?.get("enabled")?.as_bool();
    if let Some(name) = joiner_bootstrap::LOG_READERS.into_iter().find(|name| enabled(name) == Some(false)) {
        let message = format!("the {name} container is turned off, so the kubelet's log cannot be fetched");
        return warning(None, message, format!("remove settings.host-containers.{name}.enabled from spec.userData"));
    }
    may(case, &["ssm:UpdateInstanceInformation", "ssmmessages:OpenControlChannel"], None, |what| {
        warning(None, what + ", so the kubelet's log cannot be fetched", "attach AmazonSSMManagedInstanceCore to it")
    })
}

pub(super) fn boot_logs(case: &Case) -> Fact<Outcome> {
    let is_custom = case.class.family() == ImageFamily::Custom;
    if case.class.family() == ImageFamily::Bottlerocket && case.class.settings().boot_logs {
        return fetched_logs(case);
    }
    if !has_shipper(case) && !case.is_windows() {
        return DOES_NOT_APPLY;
    }
    let name = case.facts.told.cluster_name.as_deref().unwrap_or("cluster");
    let text = user_data::render(case.facts, case.class, name)
        .map_err(|_| UnknownFact::new("the user data cannot be made"))?;
    let fix = match is_custom {
        true => "put what `joiner boot-logs` prints at the start of spec.userData".to_owned(),
        false => format!("kubectl annotate ec2nodeclass {} joiner.sh/boot-logs=true", case.class.name),
    };
    if joiner_bootstrap::has_boot_logs(&text) {
        passed("new nodes send their boot logs to CloudWatch")
    } else if !has_shipper(case) {
        warning(None, "a Windows node that fails to join leaves almost no evidence without the boot shipper", fix)
    } else if is_custom {
        warning(None, "Custom user data is used as it is, so the annotation adds no boot shipper", fix)
    } else {
        warning(None, "the boot shipper is left out, as the user data would be too large", "shorten spec.userData")
    }
}
