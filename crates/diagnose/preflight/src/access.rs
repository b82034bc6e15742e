//! Checks that the API server will accept the node role as a node, by an access entry or by
//! aws-auth.

use joiner_apimachinery::json::text;
use serde::Deserialize;

use crate::outcome::{CheckOutcome, DOES_NOT_APPLY, downgraded, failed, passed};
use crate::{AccessEntryFacts, CheckContext, Fact, ObjectQuery, RoleFacts, UnknownFact};

const NODE_USERS: [&str; 2] = [
    "system:node:{{EC2PrivateDNSName}}",
    "system:node:{{SessionName}}",
];
const WINDOWS_GROUP: &str = "eks:kube-proxy-windows";

/// An item of aws-auth's `mapRoles`.
#[derive(Debug, Default, Deserialize)]
#[serde(default)]
struct Mapping {
    #[serde(alias = "roleARN", alias = "roleArn")]
    rolearn: String,
    username: String,
    groups: Option<Vec<String>>,
}

pub(super) fn node_access(context: &CheckContext) -> Fact<CheckOutcome> {
    let eks = match context.eks() {
        Ok(Some(eks)) => eks,
        // kOps and kubeadm give a node its identity in ways of their own.
        Ok(None) => return DOES_NOT_APPLY,
        Err(unknown) => return only_problem(in_aws_auth(context), unknown),
    };
    if eks.has_access_entries {
        match &context.account.access_entry {
            Ok(Some(entry)) => return by_entry(context, context.role()?, entry),
            Ok(None) => {}
            Err(unknown) if !eks.reads_aws_auth => return Err(unknown.into()),
            Err(unknown) => {
                return only_problem(
                    downgraded(
                        in_aws_auth(context),
                        ", unless an access entry overrides it",
                    ),
                    unknown.into(),
                );
            }
        }
    }
    let mapped = if eks.reads_aws_auth {
        in_aws_auth(context)?
    } else {
        CheckOutcome::DoesNotApply
    };
    if !matches!(mapped, CheckOutcome::DoesNotApply) {
        return Ok(mapped);
    }
    let role = context.role()?;
    let message = match (eks.has_access_entries, eks.reads_aws_auth) {
        (true, true) => "has no access entry, and is not in aws-auth",
        (true, false) => "has no access entry, and the cluster does not read aws-auth",
        (false, _) => "is not in aws-auth",
    };
    let fix = if eks.has_access_entries {
        create_entry(context, role)
    } else {
        map_role(context, Some(role))
    };
    failed("A1", format!("the role {} {message}", role.name()), fix)
}

/// Keeps only a problem. While the access entries are unknown, a correct mapping in aws-auth, or a
/// missing one, proves nothing.
fn only_problem(outcome: Fact<CheckOutcome>, unknown: UnknownFact) -> Fact<CheckOutcome> {
    outcome
        .ok()
        .filter(|outcome| matches!(outcome, CheckOutcome::Problem { .. }))
        .ok_or(unknown)
}

fn create_entry(context: &CheckContext, role: &RoleFacts) -> String {
    let cluster = context
        .facts
        .cluster_settings
        .cluster_name
        .as_deref()
        .unwrap_or_default();
    let kind = if context.is_windows() {
        "EC2_WINDOWS"
    } else {
        "EC2_LINUX"
    };
    format!(
        "aws eks create-access-entry --cluster-name {cluster} --principal-arn {} --type {kind}",
        role.arn
    )
}

fn bare_arn(role: &RoleFacts) -> String {
    format!("{}:role/{}", role.account_prefix(), role.name())
}

fn map_role(context: &CheckContext, role: Option<&RoleFacts>) -> String {
    let arn = role.map_or("the role's ARN, without its path,".to_owned(), bare_arn);
    let windows = if context.is_windows() {
        format!(", {WINDOWS_GROUP}")
    } else {
        String::new()
    };
    format!(
        "in aws-auth, map {arn} to the user {} in the groups system:bootstrappers, \
         system:nodes{windows}",
        NODE_USERS[0]
    )
}

fn by_entry(
    context: &CheckContext,
    role: &RoleFacts,
    entry: &AccessEntryFacts,
) -> Fact<CheckOutcome> {
    let name = role.name();
    let kind = entry.kind.as_str();
    let fix = format!("delete the entry, then: {}", create_entry(context, role));
    // An access entry holds the role's unique id, and a recreated role of the same name has another
    // id.
    if entry.created.as_second() < role.created.as_second() {
        return failed(
            "A3",
            format!("the role {name} was made anew after its access entry"),
            fix,
        );
    }
    match kind {
        "EC2_LINUX" if context.is_windows() => failed(
            "W6",
            format!(
                "the access entry of {name} is of type EC2_LINUX, so kube-proxy on Windows is \
                 refused"
            ),
            "give Windows nodes a role of their own, with an entry of type EC2_WINDOWS",
        ),
        "EC2_LINUX" | "EC2_WINDOWS" => passed(format!(
            "the role {name} has an access entry of type {kind}"
        )),
        _ => failed(
            "A8",
            format!("the access entry of {name} is of type {kind}, which is not for these nodes"),
            fix,
        ),
    }
}

/// Checks the role's mapping in aws-auth. The check does not apply if aws-auth does not mention the
/// role.
fn in_aws_auth(context: &CheckContext) -> Fact<CheckOutcome> {
    let Some(map) = context.facts.cluster.one(ObjectQuery::AWS_AUTH)? else {
        return DOES_NOT_APPLY;
    };
    let options =
        serde_saphyr::options! { duplicate_keys: serde_saphyr::DuplicateKeyPolicy::LastWins };
    let Ok(mappings) = serde_saphyr::from_str_with_options::<Option<Vec<Mapping>>>(
        text(&map["data"]["mapRoles"]),
        options,
    ) else {
        return failed(
            "A1",
            "mapRoles in aws-auth is not a YAML list of roles",
            "mend its syntax and indentation",
        );
    };
    let role = context.role();
    let spec = &context.class.spec;
    let last = |path: &str| path.rsplit('/').next().unwrap_or_default().to_lowercase();
    let name = match (&role, &spec.role) {
        (Ok(role), _) => last(&role.arn),
        (Err(_), Some(name)) => last(name),
        (Err(unknown), None) => return Err(unknown.into()),
    };
    let account = role.as_ref().map_or("", |role| role.account_prefix());
    let profile = spec.instance_profile.as_deref().map(last);
    let mappings = mappings.unwrap_or_default();
    let ours = |mapping: &&Mapping| mapping.rolearn.starts_with(account);
    let fix = map_role(context, role.as_ref().ok().copied());
    let bare = format!(":role/{name}");
    if let Some(mapping) = mappings
        .iter()
        .filter(ours)
        .rfind(|it| it.rolearn.to_lowercase().ends_with(&bare))
    {
        return by_mapping(context, mapping, fix);
    }
    let is_meant = |mapping: &&Mapping| {
        Some(last(&mapping.rolearn)).is_some_and(|it| it == name || Some(it) == profile)
    };
    let Some(Mapping { rolearn, .. }) = mappings.iter().filter(ours).find(is_meant) else {
        return DOES_NOT_APPLY;
    };
    let fault = if rolearn.contains(":role/") {
        "an ARN with a path never matches"
    } else {
        "that is not a role"
    };
    failed("A2", format!("aws-auth maps {rolearn}, and {fault}"), fix)
}

fn by_mapping(context: &CheckContext, mapping: &Mapping, fix: String) -> Fact<CheckOutcome> {
    let Mapping {
        rolearn,
        username,
        groups,
    } = mapping;
    let is_in = |group| groups.iter().flatten().any(|own| own == group);
    if !NODE_USERS.contains(&username.as_str()) {
        failed(
            "A8",
            format!("aws-auth maps {rolearn} to the user {username:?}, which is not a node"),
            fix,
        )
    } else if !is_in("system:nodes") {
        failed(
            "A8",
            format!("aws-auth does not put {rolearn} in the group system:nodes"),
            fix,
        )
    } else if context.is_windows() && !is_in(WINDOWS_GROUP) {
        failed(
            "W6",
            format!("aws-auth does not put {rolearn} in {WINDOWS_GROUP}, so kube-proxy is refused"),
            fix,
        )
    } else {
        passed(format!("aws-auth maps {rolearn} to a node"))
    }
}
