//! Checks that EC2 will launch the instance: its AMI, volumes, subnets, security groups and
//! permissions.

use std::collections::BTreeMap;

use joiner_model::cloud::{CloudError, ErrorKind};
use joiner_model::{ConditionType, DryRunFailure, ImageFamily, SignedDuration, keys};

use crate::outcome::{
    CheckOutcome, DOES_NOT_APPLY, downgraded, failed, listed, passed, warning, worst,
};
use crate::policy::{IamRequest, Tristate};
use crate::{
    CheckContext, Fact, ImageFacts, KmsKey, KmsKeyDetails, NodeIdentity, UnknownFact, kubelet,
};

/// AWS makes a Windows image private after about four months.
const WINDOWS_IMAGE_LIFE: SignedDuration = SignedDuration::from_hours(90 * 24);
const LAST_AL2_MINOR: u32 = 32;
const FIPS_REGIONS: [&str; 2] = ["us-", "ca-"];
/// One small node and its pods take about this many addresses.
const FEW_ADDRESSES: i64 = 16;
const DENIED_FIX: &str =
    "grant the action to the controller's role, or lift the service control policy that denies it";

pub(super) fn image(context: &CheckContext) -> Fact<CheckOutcome> {
    let is_al2 = context
        .class
        .alias()
        .is_some_and(|(family, _)| family == ImageFamily::Al2);
    if is_al2 && kubelet::control_plane_minor(context).is_some_and(|minor| minor > LAST_AL2_MINOR) {
        return failed(
            "L7",
            "AWS has no AL2 image for Kubernetes after 1.32",
            "use al2023 or bottlerocket",
        );
    }
    match context.account.images.as_ref()? {
        Err(why) => failed(
            "L7",
            why,
            "select an image that exists and that this account may use",
        ),
        Ok(images) => {
            let found = passed(format!(
                "{} can be launched",
                listed(images.iter().map(|image| &image.id))
            ));
            worst(
                images
                    .iter()
                    .map(|image| image_problem(context, image))
                    .chain([found]),
            )
        }
    }
}

fn image_problem(context: &CheckContext, image: &ImageFacts) -> Fact<CheckOutcome> {
    let id = &image.id;
    let region = &context.account.region;
    let is_old = image
        .created
        .is_some_and(|created| context.facts.now.duration_since(created) > WINDOWS_IMAGE_LIFE);
    if image.name.contains("-fips") && !FIPS_REGIONS.iter().any(|start| region.starts_with(start)) {
        let message = format!("{id} is a FIPS image, and {region} has no FIPS endpoint for EC2");
        let outcome = failed(
            "B9",
            message,
            "use the standard image, or have the node use the standard endpoints",
        );
        let opts_out = context
            .rendered
            .as_ref()
            .is_ok_and(|text| text.to_lowercase().contains("fips"));
        if opts_out {
            downgraded(outcome, ", unless the user data turns them off")
        } else {
            outcome
        }
    } else if image.windows && image.from_amazon && is_old && context.class.alias().is_none() {
        let message = format!(
            "{id} is over three months old, and AWS makes Windows images private at about four"
        );
        warning(
            "L7",
            message,
            "select a newer image, use an alias, or copy the image into the account",
        )
    } else if image.deprecated {
        warning(
            "L7",
            format!("{id} is deprecated, and may be withdrawn"),
            "select a newer image",
        )
    } else {
        DOES_NOT_APPLY
    }
}

/// Checks that the root volume is as large as its snapshot. Other volumes are not checked, because
/// an AMI may map a data volume that is larger than its snapshot.
pub(super) fn volume_size(context: &CheckContext) -> Fact<CheckOutcome> {
    let images = context
        .account
        .images
        .as_ref()
        .map(|images| images.as_deref().unwrap_or_default());
    let roots: Vec<_> = match (images, context.class.alias()) {
        (Ok(images), _) => images
            .iter()
            .filter_map(|image| image.root.clone())
            .collect(),
        (Err(_), Some((family, _))) => {
            let least = |size| {
                if family == ImageFamily::Bottlerocket {
                    2
                } else {
                    size
                }
            };
            family
                .default_disks()
                .iter()
                .take(1)
                .map(|(device, size)| ((*device).to_owned(), least(*size)))
                .collect()
        }
        (Err(unknown), None) => return Err(unknown.into()),
    };
    let disks = context.class.disks();
    for (device, least) in &roots {
        let disk = disks
            .iter()
            .find(|disk| disk.device_name.as_ref() == Some(device));
        let ebs = disk
            .and_then(|disk| disk.ebs.as_ref())
            .filter(|ebs| ebs.snapshot_id.is_none());
        let size = ebs
            .and_then(|ebs| ebs.volume_size)
            .map(|size| size.0.unsigned_abs().div_ceil(1 << 30));
        if let Some(size) = size.filter(|size| *size < least.unsigned_abs()) {
            let message = format!("{device} has {size} GiB, and the image's snapshot has {least}");
            return failed(
                "L9",
                message,
                format!("set its volumeSize to {least}Gi or more"),
            );
        }
    }
    context.account.images.as_ref()?;
    if roots.is_empty() {
        Err(UnknownFact::new("no image gives its root volume's size"))
    } else {
        passed("the image fits its volume")
    }
}

pub(super) fn ebs_key(context: &CheckContext) -> Fact<CheckOutcome> {
    let keys = context.account.keys.as_ref()?;
    worst(
        keys.iter()
            .map(|key| key_use(context, key))
            .chain([passed("no key of the account's own is used")]),
    )
}

fn key_use(context: &CheckContext, key: &KmsKey) -> Fact<CheckOutcome> {
    let id = &key.id;
    let fix = "enable the key, or name another in kmsKeyID or as the account's default for EBS";
    match key.found.as_ref()? {
        None => failed(
            "L8",
            format!("KMS has no key {id} in {}", context.account.region),
            fix,
        ),
        Some(found) if found.state != "Enabled" => {
            failed("L8", format!("the key {id} is {}", found.state), fix)
        }
        Some(found) if !found.symmetric => failed(
            "L8",
            format!("the key {id} is not symmetric, as EBS needs"),
            fix,
        ),
        Some(found) if found.managed_by_aws => DOES_NOT_APPLY,
        Some(found) => key_policy(context, id, found),
    }
}

/// Checks that the controller may use a KMS key. EC2 uses the key on behalf of whoever launches the
/// instance, so the node's role does not need it.
fn key_policy(context: &CheckContext, id: &str, key: &KmsKeyDetails) -> Fact<CheckOutcome> {
    let policy = key.policy.as_ref()?;
    for action in ["kms:CreateGrant", "kms:GenerateDataKeyWithoutPlaintext"] {
        let lets = |principals: &[&str]| {
            IamRequest {
                action,
                resource: None,
                principals,
                trusts_conditions: true,
            }
            .is_allowed_by([policy])
                != Tristate::No
        };
        if lets(&[]) {
            continue;
        }
        let role = context.account.controller.as_ref()?;
        let is_left_to_iam = lets(&[&format!("{}:root", role.account_prefix())]);
        if !(lets(&[&role.arn])
            || is_left_to_iam
                && role.policies.as_ref()?.allow(action, Some(&key.arn)) != Tristate::No)
        {
            let message = format!(
                "no policy lets {} use {action} on the key {id}; only a grant could",
                role.name()
            );
            return warning(
                "L8",
                message,
                "let the controller's role use the key through EC2, in the key's policy",
            );
        }
    }
    passed(format!(
        "the key {id} is enabled, and the controller may use it"
    ))
}

pub(super) fn subnets(context: &CheckContext) -> Fact<CheckOutcome> {
    let subnets = context.account.network.subnets.as_ref()?;
    if subnets.is_empty() {
        return failed(
            None,
            "no subnet matches spec.subnetSelectorTerms",
            "tag the subnets, or mend the selector",
        );
    }
    let mut most_free = BTreeMap::new();
    for subnet in subnets {
        let free = if subnet.range.is_some() {
            subnet.free_addresses
        } else {
            i64::MAX
        };
        most_free
            .entry(subnet.zone.as_str())
            .and_modify(|most| *most = free.max(*most))
            .or_insert(free);
    }
    let below = |least| {
        most_free
            .iter()
            .filter(|(_, free)| **free < least)
            .map(|(zone, _)| *zone)
            .collect::<Vec<_>>()
    };
    let full = below(1);
    let low = below(FEW_ADDRESSES);
    let fix = "select more or larger subnets";
    if !full.is_empty() {
        let outcome = failed(
            "L3",
            format!("no address is free in {}", listed(&full)),
            fix,
        );
        if full.len() == most_free.len() {
            outcome
        } else {
            downgraded(outcome, ", so nodes go to other zones")
        }
    } else if !low.is_empty() {
        warning(
            "R7",
            format!(
                "no subnet has {FEW_ADDRESSES} free addresses in {}",
                listed(&low)
            ),
            fix,
        )
    } else {
        passed(format!(
            "addresses are free in {}",
            listed(most_free.keys())
        ))
    }
}

pub(super) fn security_groups(context: &CheckContext) -> Fact<CheckOutcome> {
    let network = &context.account.network;
    let groups = network.groups.as_ref()?;
    let Some(first) = groups.first() else {
        return failed(
            None,
            "no group matches spec.securityGroupSelectorTerms",
            "tag the groups, or mend the selector",
        );
    };
    let subnets = network
        .subnets
        .as_ref()?
        .iter()
        .map(|subnet| (&subnet.id, &subnet.vpc));
    match groups
        .iter()
        .map(|group| (&group.id, &group.vpc))
        .chain(subnets)
        .find(|(_, vpc)| **vpc != first.vpc)
    {
        Some((id, vpc)) => failed(
            "L10",
            format!("{} is in {}, and {id} is in {vpc}", first.id, first.vpc),
            "narrow the selectors to the cluster's VPC",
        ),
        None => passed(format!("all groups and subnets are in {}", first.vpc)),
    }
}

pub(super) fn instance_profile(context: &CheckContext) -> Fact<CheckOutcome> {
    if context.class.spec.role.is_none() && context.class.spec.instance_profile.is_none() {
        return failed(
            "L6",
            "neither spec.role nor spec.instanceProfile is set",
            "set one of them",
        );
    }
    let fix = "create it, as `joiner infra apply` does, or mend its name in the class";
    match context.account.identity.as_ref()? {
        NodeIdentity::NoRole(name) => failed("L6", format!("IAM has no role {name}"), fix),
        NodeIdentity::NoProfile(name) => {
            failed("L6", format!("IAM has no instance profile {name}"), fix)
        }
        NodeIdentity::EmptyProfile(name) => failed(
            "L6",
            format!("the instance profile {name} holds no role"),
            "add the node role to it",
        ),
        NodeIdentity::Role(role) => {
            let principals = &["ec2.amazonaws.com", "ec2.amazonaws.com.cn"];
            let request = IamRequest {
                action: "sts:AssumeRole",
                principals,
                ..IamRequest::default()
            };
            match request.is_allowed_by([&role.trust]) {
                Tristate::No => failed(
                    None,
                    format!(
                        "EC2 may not assume the role {}, so nodes get no credentials",
                        role.name()
                    ),
                    "allow sts:AssumeRole to ec2.amazonaws.com in the role's trust policy",
                ),
                _ => passed(format!("the role {} exists, and trusts EC2", role.name())),
            }
        }
    }
}

pub(super) fn spot_role(context: &CheckContext) -> Fact<CheckOutcome> {
    let pools = &context.facts.subject.pools;
    let mut rules = pools.iter().map(|pool| {
        pool.template
            .requirements
            .iter()
            .filter(|it| it.key == keys::CAPACITY_TYPE)
    });
    if !rules.any(|mut rules| rules.all(|rule| rule.accepts(Some("spot")))) {
        DOES_NOT_APPLY
    } else if *context.account.has_spot_role.as_ref()? {
        passed("the account has the service-linked role for spot")
    } else {
        failed(
            "L4",
            "a pool allows spot, and the account lacks the role AWSServiceRoleForEC2Spot",
            "aws iam create-service-linked-role --aws-service-name spot.amazonaws.com",
        )
    }
}

pub(super) fn dry_runs(context: &CheckContext) -> Fact<CheckOutcome> {
    let class = context.class;
    let validation = class
        .status
        .conditions
        .get(ConditionType::ValidationSucceeded);
    let validation = validation.filter(|found| found.observed_generation == class.generation);
    if let Some(found) = validation.filter(|found| found.status == Some(false)) {
        if DryRunFailure::parse(&found.reason).is_some_and(DryRunFailure::is_denial) {
            return failed(
                "L5",
                format!("the controller's dry run was denied: {}", found.message),
                DENIED_FIX,
            );
        }
        if let Some(outcome) = known_refusal(&found.message) {
            return outcome;
        }
    }
    let runs = context.account.dry_runs.as_ref()?;
    if runs.is_empty() {
        return match validation.and_then(|found| found.status) {
            Some(true) => passed("EC2 accepts the controller's dry runs"),
            _ => Err(UnknownFact::new(
                "the controller's dry runs have not succeeded; see the condition \
                 ValidationSucceeded",
            )),
        };
    }
    let who = if context.account.is_controller {
        "the controller"
    } else {
        "you, not as the controller"
    };
    let accepted = passed(format!(
        "EC2 accepts {} as {who}",
        listed(runs.iter().map(|(action, _)| action))
    ));
    let refusals = runs
        .iter()
        .filter_map(|(action, answer)| Some(refusal(context, action, answer.as_ref().err()?)));
    worst(refusals.chain([accepted]))
}

fn refusal(context: &CheckContext, action: &str, error: &CloudError) -> Fact<CheckOutcome> {
    let binds_controller =
        context.account.is_controller || error.message.contains("service control policy");
    known_refusal(&error.to_string()).unwrap_or_else(|| match error.kind {
        ErrorKind::Denied if binds_controller => failed("L5", error.to_string(), DENIED_FIX),
        ErrorKind::Denied => Err(UnknownFact::denied(action)),
        ErrorKind::Throttled | ErrorKind::Unavailable => Err(UnknownFact::new(error.to_string())),
        _ => warning(
            None,
            error.to_string(),
            "mend the class, unless EC2 objects only to the sample instance type",
        ),
    })
}

/// Recognizes a known cause in the text of an error from EC2. EC2 uses one code for many faults,
/// and a class's status keeps only the text.
fn known_refusal(message: &str) -> Option<Fact<CheckOutcome>> {
    let signatures = [
        (
            "L6",
            "invalid iam instance profile",
            "create the instance profile, or wait a few seconds for a new one",
        ),
        ("L7", "invalidamiid", "select an image that exists"),
        (
            "L7",
            "not authorized for images",
            "select an image that this account may use",
        ),
        ("L9", "is smaller than snapshot", "raise the volumeSize"),
        (
            "L10",
            "belong to different networks",
            "narrow the selectors to the cluster's VPC",
        ),
        ("L11", "user data is limited to", "shorten spec.userData"),
        (
            "L12",
            "is not a valid tag key",
            "turn off tags in instance metadata",
        ),
    ];
    let lower = message.to_lowercase();
    signatures
        .into_iter()
        .find(|(_, signature, _)| lower.contains(signature))
        .map(|(cause, _, fix)| failed(cause, message, fix))
}

pub(super) fn instance_metadata(context: &CheckContext) -> Fact<CheckOutcome> {
    if context.class.spec.metadata_options.http_endpoint == "disabled" {
        let message = "instance metadata is off, so a node can read neither its user data nor its \
                       credentials";
        let cause = if context.is_windows() {
            Some("W4")
        } else {
            None
        };
        return failed(
            cause,
            message,
            "set spec.metadataOptions.httpEndpoint to enabled",
        );
    }
    passed("metadata is on, and launch templates keep tags out of it")
}
