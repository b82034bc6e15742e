//! Whether EC2 will start the machine.

use std::collections::BTreeMap;

use joiner_model::cloud::{CloudError, ErrorKind};
use joiner_model::{ImageFamily, NodeClass, SignedDuration, keys};

use crate::outcome::{DOES_NOT_APPLY, Outcome, doubted, failed, listed, passed, warning, worst};
use crate::policy::{Answer, Request};
use crate::{Case, Fact, ImageFacts, KmsKey, KmsKeyDetails, NodeIdentity, UnknownFact, kubelet};

/// AWS makes a Windows image private after about four months.
const WINDOWS_IMAGE_LIFE: SignedDuration = SignedDuration::from_hours(90 * 24);
const LAST_AL2_MINOR: u32 = 32;
const FIPS_REGIONS: [&str; 2] = ["us-", "ca-"];
/// About what one small node and its pods take.
const FEW_ADDRESSES: i64 = 16;
const DENIED_FIX: &str = "grant the action to the controller's role, or lift the service control policy that denies it";

pub(super) fn image(case: &Case) -> Fact<Outcome> {
    let is_al2 = case.class.alias().is_some_and(|(family, _)| family == ImageFamily::Al2);
    if is_al2 && kubelet::control_plane_minor(case).is_some_and(|minor| minor > LAST_AL2_MINOR) {
        return failed("L7", "AWS has no AL2 image for Kubernetes after 1.32", "use al2023 or bottlerocket");
    }
    match case.account.images.as_ref()? {
        Err(why) => failed("L7", why, "select an image that exists and that this account may use"),
        Ok(images) => {
            let found = passed(format!("{} can be launched", listed(images.iter().map(|image| &image.id))));
            worst(images.iter().map(|image| image_problem(case, image)).chain([found]))
        }
    }
}

fn image_problem(case: &Case, image: &ImageFacts) -> Fact<Outcome> {
    let id = &image.id;
    let region = &case.account.region;
    let is_old = image.created.is_some_and(|created| case.facts.now.duration_since(created) > WINDOWS_IMAGE_LIFE);
    if image.name.contains("-fips") && !FIPS_REGIONS.iter().any(|start| region.starts_with(start)) {
        let message = format!("{id} is a FIPS image, and {region} has no FIPS endpoint for EC2");
        let outcome = failed("B9", message, "use the standard image, or have the node use the standard endpoints");
        let opts_out = case.rendered.as_ref().is_ok_and(|text| text.to_lowercase().contains("fips"));
        if opts_out { doubted(outcome, ", unless the user data turns them off") } else { outcome }
    } else if image.windows && image.from_amazon && is_old && case.class.alias().is_none() {
        let message = format!("{id} is over three months old, and AWS makes Windows images private at about four");
        warning("L7", message, "select a newer image, use an alias, or copy the image into the account")
    } else if image.deprecated {
        warning("L7", format!("{id} is deprecated, and may be withdrawn"), "select a newer image")
    } else {
        DOES_NOT_APPLY
    }
}

/// Only the root volume: an image may map a data volume larger than its snapshot.
pub(super) fn volume_size(case: &Case) -> Fact<Outcome> {
    let images = case.account.images.as_ref().map(|images| images.as_deref().unwrap_or_default());
    let roots: Vec<_> = match (images, case.class.alias()) {
        (Ok(images), _) => images.iter().filter_map(|image| image.root.clone()).collect(),
        (Err(_), Some((family, _))) => {
            let least = |size| if family == ImageFamily::Bottlerocket { 2 } else { size };
            family.default_disks().iter().take(1).map(|(device, size)| ((*device).to_owned(), least(*size))).collect()
        }
        (Err(gap), None) => return Err(gap.into()),
    };
    let disks = case.class.disks();
    for (device, least) in &roots {
        let disk = disks.iter().find(|disk| disk.device_name.as_ref() == Some(device));
        let ebs = disk.and_then(|disk| disk.ebs.as_ref()).filter(|ebs| ebs.snapshot_id.is_none());
        let size = ebs.and_then(|ebs| ebs.volume_size).map(|size| size.0.unsigned_abs().div_ceil(1 << 30));
        if let Some(size) = size.filter(|size| *size < least.unsigned_abs()) {
            let message = format!("{device} has {size} GiB, and the image's snapshot has {least}");
            return failed("L9", message, format!("set its volumeSize to {least}Gi or more"));
        }
    }
    case.account.images.as_ref()?;
    if roots.is_empty() {
        Err(UnknownFact::new("no image gives its root volume's size"))
    } else {
        passed("the image fits its volume")
    }
}

pub(super) fn ebs_key(case: &Case) -> Fact<Outcome> {
    let keys = case.account.keys.as_ref()?;
    worst(keys.iter().map(|key| key_use(case, key)).chain([passed("no key of the account's own is used")]))
}

fn key_use(case: &Case, key: &KmsKey) -> Fact<Outcome> {
    let id = &key.id;
    let fix = "enable the key, or name another in kmsKeyID or as the account's default for EBS";
    match key.found.as_ref()? {
        None => failed("L8", format!("KMS has no key {id} in {}", case.account.region), fix),
        Some(found) if found.state != "Enabled" => failed("L8", format!("the key {id} is {}", found.state), fix),
        Some(found) if !found.symmetric => failed("L8", format!("the key {id} is not symmetric, as EBS needs"), fix),
        Some(found) if found.managed_by_aws => DOES_NOT_APPLY,
        Some(found) => key_policy(case, id, found),
    }
}

/// EC2 uses the key in the name of whoever launches, so the controller needs it and the node does not.
fn key_policy(case: &Case, id: &str, key: &KmsKeyDetails) -> Fact<Outcome> {
    let policy = key.policy.as_ref()?;
    for action in ["kms:CreateGrant", "kms:GenerateDataKeyWithoutPlaintext"] {
        let lets = |principals: &[&str]| {
            Request { action, resource: None, principals, trusts_conditions: true }.is_allowed_by([policy])
                != Answer::No
        };
        if lets(&[]) {
            continue;
        }
        let role = case.account.controller.as_ref()?;
        let is_left_to_iam = lets(&[&format!("{}:root", role.account_prefix())]);
        if !(lets(&[&role.arn])
            || is_left_to_iam && role.policies.as_ref()?.allow(action, Some(&key.arn)) != Answer::No)
        {
            let message = format!("no policy lets {} use {action} on the key {id}; only a grant could", role.name());
            return warning("L8", message, "let the controller's role use the key through EC2, in the key's policy");
        }
    }
    passed(format!("the key {id} is enabled, and the controller may use it"))
}

pub(super) fn subnets(case: &Case) -> Fact<Outcome> {
    let subnets = case.account.network.subnets.as_ref()?;
    if subnets.is_empty() {
        return failed(None, "no subnet matches spec.subnetSelectorTerms", "tag the subnets, or mend the selector");
    }
    let mut most_free = BTreeMap::new();
    for subnet in subnets {
        let free = if subnet.range.is_some() { subnet.free_addresses } else { i64::MAX };
        most_free.entry(subnet.zone.as_str()).and_modify(|most| *most = free.max(*most)).or_insert(free);
    }
    let below = |least| most_free.iter().filter(|(_, free)| **free < least).map(|(zone, _)| *zone).collect::<Vec<_>>();
    let full = below(1);
    let low = below(FEW_ADDRESSES);
    let fix = "select more or larger subnets";
    if !full.is_empty() {
        let outcome = failed("L3", format!("no address is free in {}", listed(&full)), fix);
        if full.len() == most_free.len() { outcome } else { doubted(outcome, ", so nodes go to other zones") }
    } else if !low.is_empty() {
        warning("R7", format!("no subnet has {FEW_ADDRESSES} free addresses in {}", listed(&low)), fix)
    } else {
        passed(format!("addresses are free in {}", listed(most_free.keys())))
    }
}

pub(super) fn security_groups(case: &Case) -> Fact<Outcome> {
    let network = &case.account.network;
    let groups = network.groups.as_ref()?;
    let Some(first) = groups.first() else {
        return failed(
            None,
            "no group matches spec.securityGroupSelectorTerms",
            "tag the groups, or mend the selector",
        );
    };
    let subnets = network.subnets.as_ref()?.iter().map(|subnet| (&subnet.id, &subnet.vpc));
    match groups.iter().map(|group| (&group.id, &group.vpc)).chain(subnets).find(|(_, vpc)| **vpc != first.vpc) {
        Some((id, vpc)) => failed(
            "L10",
            format!("{} is in {}, and {id} is in {vpc}", first.id, first.vpc),
            "narrow the selectors to the cluster's VPC",
        ),
        None => passed(format!("all groups and subnets are in {}", first.vpc)),
    }
}

pub(super) fn instance_profile(case: &Case) -> Fact<Outcome> {
    if case.class.spec.role.is_none() && case.class.spec.instance_profile.is_none() {
        return failed("L6", "neither spec.role nor spec.instanceProfile is set", "set one of them");
    }
    let fix = "create it, as `joiner infra apply` does, or mend its name in the class";
    match case.account.identity.as_ref()? {
        NodeIdentity::NoRole(name) => failed("L6", format!("IAM has no role {name}"), fix),
        NodeIdentity::NoProfile(name) => failed("L6", format!("IAM has no instance profile {name}"), fix),
        NodeIdentity::EmptyProfile(name) => {
            failed("L6", format!("the instance profile {name} holds no role"), "add the node role to it")
        }
        NodeIdentity::Role(role) => {
            let principals = &["ec2.amazonaws.com", "ec2.amazonaws.com.cn"];
            let request = Request { action: "sts:AssumeRole", principals, ..Request::default() };
            match request.is_allowed_by([&role.trust]) {
                Answer::No => failed(
                    None,
                    format!("EC2 may not assume the role {}, so nodes get no credentials", role.name()),
                    "allow sts:AssumeRole to ec2.amazonaws.com in the role's trust policy",
                ),
                _ => passed(format!("the role {} exists, and trusts EC2", role.name())),
            }
        }
    }
}

pub(super) fn spot_role(case: &Case) -> Fact<Outcome> {
    let pools = &case.facts.subject.pools;
    let mut rules =
        pools.iter().map(|pool| pool.template.requirements.iter().filter(|it| it.key == keys::CAPACITY_TYPE));
    if !rules.any(|mut rules| rules.all(|rule| rule.accepts(Some("spot")))) {
        DOES_NOT_APPLY
    } else if *case.account.has_spot_role.as_ref()? {
        passed("the account has the service-linked role for spot")
    } else {
        failed(
            "L4",
            "a pool allows spot, and the account lacks the role AWSServiceRoleForEC2Spot",
            "aws iam create-service-linked-role --aws-service-name spot.amazonaws.com",
        )
    }
}

pub(super) fn dry_runs(case: &Case) -> Fact<Outcome> {
    let class = case.class;
    let validation = class.status.conditions.get(NodeClass::VALIDATION_SUCCEEDED);
    let validation = validation.filter(|found| found.observed_generation == class.generation);
    if let Some(found) = validation.filter(|found| found.status == Some(false)) {
        if found.reason.ends_with("AuthCheckFailed") {
            return failed("L5", format!("the controller's dry run was denied: {}", found.message), DENIED_FIX);
        }
        if let Some(outcome) = known_refusal(&found.message) {
            return outcome;
        }
    }
    let runs = case.account.dry_runs.as_ref()?;
    if runs.is_empty() {
        return match validation.and_then(|found| found.status) {
            Some(true) => passed("EC2 accepts the controller's dry runs"),
            _ => Err(UnknownFact::new(
                "the controller's dry runs have not succeeded; see the condition ValidationSucceeded",
            )),
        };
    }
    let who = if case.account.is_controller { "the controller" } else { "you, not as the controller" };
    let accepted = passed(format!("EC2 accepts {} as {who}", listed(runs.iter().map(|(action, _)| action))));
    let refusals = runs.iter().filter_map(|(action, answer)| Some(refusal(case, action, answer.as_ref().err()?)));
    worst(refusals.chain([accepted]))
}

fn refusal(case: &Case, action: &str, error: &CloudError) -> Fact<Outcome> {
    let binds_controller = case.account.is_controller || error.message.contains("service control policy");
    known_refusal(&error.to_string()).unwrap_or_else(|| match error.kind {
        ErrorKind::Denied if binds_controller => failed("L5", error.to_string(), DENIED_FIX),
        ErrorKind::Denied => Err(UnknownFact::denied(action)),
        ErrorKind::Throttled | ErrorKind::Unavailable => Err(UnknownFact::new(error.to_string())),
        _ => warning(None, error.to_string(), "mend the class, unless EC2 objects only to the sample instance type"),
    })
}

fn known_refusal(message: &str) -> Option<Fact<Outcome>> {
    let signs = [
        ("L6", "invalid iam instance profile", "create the instance profile, or wait a few seconds for a new one"),
        ("L7", "invalidamiid", "select an image that exists"),
        ("L7", "not authorized for images", "select an image that this account may use"),
        ("L9", "is smaller than snapshot", "raise the volumeSize"),
        ("L10", "belong to different networks", "narrow the selectors to the cluster's VPC"),
        ("L11", "user data is limited to", "shorten spec.userData"),
        ("L12", "is not a valid tag key", "turn off tags in instance metadata"),
    ];
    let lower = message.to_lowercase();
    signs.into_iter().find(|(_, sign, _)| lower.contains(sign)).map(|(cause, _, fix)| failed(cause, message, fix))
}

pub(super) fn instance_metadata(case: &Case) -> Fact<Outcome> {
    if case.class.spec.metadata_options.http_endpoint == "disabled" {
        let message = "instance metadata is off, so a node can read neither its user data nor its credentials";
        return failed(case.is_windows().then_some("W4"), message, "set spec.metadataOptions.httpEndpoint to enabled");
    }
    passed("metadata is on, and launch templates keep tags out of it")
}
