//! Checks that the kubelet will start with the labels, flags and reservations in the user data.

use std::sync::LazyLock;

use joiner_model::{InstanceType, keys, quantity};
use regex::Regex;

use crate::outcome::{
    CheckOutcome, DOES_NOT_APPLY, downgraded, failed, listed, passed, warning, worst,
};
use crate::parsed_user_data::{ParsedUserData, is_computed};
use crate::{CheckContext, Fact, UnknownFact};

/// Kubelet flags that were removed, by the minor version that removed them. They come from
/// Kubernetes' release notes.
const REMOVED_FLAGS: [(u32, &str); 9] = [
    (15, "allow-privileged cadvisor-port"),
    (23, "seccomp-profile-root"),
    (
        24,
        "network-plugin network-plugin-mtu cni-conf-dir cni-bin-dir cni-cache-dir docker-endpoint \
         dynamic-config-dir
        image-pull-progress-deadline experimental-dockershim-root-directory non-masquerade-cidr",
    ),
    (
        26,
        "logtostderr alsologtostderr log-dir log-file log-file-max-size add-dir-header one-output \
         skip-headers
        skip-log-headers stderrthreshold log-backtrace-at",
    ),
    (27, "container-runtime master-service-namespace"),
    (30, "azure-container-registry-config"),
    (
        31,
        "keep-terminated-pod-volumes iptables-drop-bit iptables-masquerade-bit",
    ),
    (34, "cloud-config register-schedulable"),
    (35, "pod-infra-container-image"),
];
/// Every control plane that Joiner runs with is at least this new.
const OLDEST_MINOR: u32 = 28;
/// How many minor versions a kubelet may be behind the API server.
const SKEW: u32 = 3;

pub(super) fn control_plane_minor(context: &CheckContext) -> Option<u32> {
    minor_in(context.facts.cluster_settings.kubernetes_version.as_ref()?)
}

/// Returns the `34` of `v1.34.2` or of `amazon-eks-node-1.34-v20250101`.
fn minor_in(text: &str) -> Option<u32> {
    static VERSION: LazyLock<Regex> =
        LazyLock::new(|| Regex::new(r"(?:^v?|-)1\.(\d\d)\b").expect("a valid expression"));
    VERSION.captures(text)?[1].parse().ok()
}

/// Returns each AMI's Kubernetes minor version. Only the names of AWS's own AMIs are trusted,
/// because a number in another name may be any version.
fn image_minors<'a>(context: &'a CheckContext) -> impl Iterator<Item = (&'a str, u32)> {
    let images = context
        .account
        .images
        .iter()
        .flatten()
        .flatten()
        .filter(|image| image.from_amazon);
    images.filter_map(|image| Some((image.id.as_str(), minor_in(&image.name)?)))
}

fn understood<'a>(context: &'a CheckContext) -> Fact<&'a ParsedUserData> {
    let parsed = context.parsed.as_ref()?;
    parsed.joins_as.map(|_| parsed).ok_or_else(|| {
        UnknownFact::new("the user data starts the kubelet in a way that is not read")
    })
}

pub(super) fn labels(context: &CheckContext) -> Fact<CheckOutcome> {
    let refused: Vec<_> = understood(context)?
        .labels
        .iter()
        .filter(|key| is_refused(key))
        .collect();
    if refused.is_empty() {
        return passed("the kubelet may set all of its labels");
    }
    let message = format!(
        "a kubelet may not label its own node with {}",
        listed(refused)
    );
    failed(
        "K1",
        message,
        "move the label from the user data to the NodePool's template",
    )
}

fn is_refused(key: &str) -> bool {
    let Some((domain, _)) = key.split_once('/') else {
        return false;
    };
    let under = |parent: &str| domain == parent || domain.ends_with(&format!(".{parent}"));
    let well_known = [
        keys::HOSTNAME,
        keys::ARCH,
        keys::OS,
        keys::ZONE,
        keys::REGION,
        keys::INSTANCE_TYPE,
    ];
    let is_its_own = under("kubelet.kubernetes.io") || under("node.kubernetes.io");
    (under("kubernetes.io") || under("k8s.io"))
        && !is_its_own
        && !well_known.contains(&keys::canonical(key))
}

pub(super) fn flags(context: &CheckContext) -> Fact<CheckOutcome> {
    let parsed = understood(context)?;
    let minor = image_minors(context)
        .map(|(_, minor)| minor)
        .max()
        .or_else(|| control_plane_minor(context));
    let check = |(name, _): &(String, String)| {
        let removed = REMOVED_FLAGS
            .iter()
            .find(|(_, names)| names.split_whitespace().any(|it| it == name));
        let Some((since, _)) = removed else {
            return DOES_NOT_APPLY;
        };
        let message = format!("the kubelet has no flag --{name} since 1.{since}");
        let outcome = failed("K2", message, "remove it from spec.userData");
        match minor {
            _ if *since <= minor.unwrap_or(OLDEST_MINOR) => outcome,
            Some(minor) => downgraded(outcome, &format!("; it still works with 1.{minor}")),
            None => downgraded(outcome, ", and the kubelet's version is not known"),
        }
    };
    worst(
        parsed
            .flags
            .iter()
            .map(check)
            .chain([passed("the kubelet is given no flag that was removed")]),
    )
}

pub(super) fn reservations(context: &CheckContext) -> Fact<CheckOutcome> {
    let parsed = understood(context)?;
    let subject = &context.facts.subject;
    let is_allowed = |instance_type: &&InstanceType| {
        subject
            .pools
            .iter()
            .any(|pool| instance_type.is_allowed_by(pool))
    };
    let allowed: Vec<_> = subject.types.iter().filter(is_allowed).collect();
    let check = |resource: &str| {
        let amounts = parsed
            .reserved
            .iter()
            .filter(|((_, name), amount)| name == resource && !is_computed(amount));
        let Ok(amounts) = amounts
            .map(|(_, amount)| quantity::parse(resource, amount))
            .collect::<Result<Vec<_>, _>>()
        else {
            return failed(
                "K3",
                format!("a reservation of {resource} is not a quantity"),
                "mend it in spec.userData",
            );
        };
        let reserved = amounts.into_iter().fold(0, i64::saturating_add);
        let small: Vec<_> = allowed
            .iter()
            .filter(|instance_type| instance_type.capacity.get(resource) < reserved)
            .collect();
        // The planner never launches a type on which the class's own settings leave nothing
        // allocatable.
        let bought: Vec<_> = small
            .iter()
            .filter(|instance_type| instance_type.allocatable.get(resource) > 0)
            .collect();
        let message = |types| {
            format!(
                "{} of {resource} is reserved, more than {types}",
                quantity::format(resource, reserved)
            )
        };
        let fix =
            "lower the reservations, or set them in spec.kubelet, where the planner sees them";
        if !small.is_empty() && small.len() == allowed.len() {
            failed(
                "K3",
                message("any instance type of the pools has".to_owned()),
                fix,
            )
        } else if !bought.is_empty() {
            warning(
                "K3",
                message(format!(
                    "there is on {}",
                    listed(bought.iter().map(|instance_type| &instance_type.name))
                )),
                fix,
            )
        } else if reserved > 0 && allowed.is_empty() {
            Err(UnknownFact::new(
                "no pool allows an instance type of this class",
            ))
        } else {
            passed("the reservations leave room on every type that would be bought")
        }
    };
    worst([keys::CPU, keys::MEMORY, keys::EPHEMERAL_STORAGE].map(check))
}

pub(super) fn version(context: &CheckContext) -> Fact<CheckOutcome> {
    if context.class.alias().is_some() {
        return DOES_NOT_APPLY;
    }
    context.account.images.as_ref()?;
    let server = control_plane_minor(context)
        .ok_or_else(|| UnknownFact::new("the control plane's version is not known"))?;
    let check = |(id, minor): (&str, u32)| {
        let message = format!("{id} has kubelet 1.{minor}, and the control plane runs 1.{server}");
        match server.checked_sub(minor) {
            Some(0..=SKEW) => passed(message),
            _ => warning(
                None,
                message + ", which Kubernetes does not support",
                format!("select an image for 1.{server}"),
            ),
        }
    };
    worst(image_minors(context).map(check))
}
