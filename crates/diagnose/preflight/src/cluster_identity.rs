//! Checks that the cluster's name, endpoint, CA and service CIDR in the user data are those that
//! EKS has.

use std::collections::BTreeSet;

use base64::prelude::{BASE64_STANDARD, Engine as _};

use crate::outcome::{CheckOutcome, DOES_NOT_APPLY, failed, passed};
use crate::parsed_user_data::{NodeOs, ParsedUserData, is_computed};
use crate::{CheckContext, Fact, UnknownFact};

/// The service CIDRs that the Windows bootstrap script guesses. It takes the second if the VPC's
/// addresses start with `10.`.
const GUESSED_RANGES: [&str; 2] = ["10.100.0.0/16", "172.20.0.0/16"];

/// Returns a setting as the user data has it, or `None` if the user data leaves it to the node.
fn written<'a>(
    context: &'a CheckContext,
    field: fn(&ParsedUserData) -> &Option<String>,
) -> Fact<Option<&'a str>> {
    match field(context.parsed.as_ref()?).as_deref() {
        Some(value) if is_computed(value) => {
            context.account.eks.as_ref()?;
            Err(UnknownFact::new("the user data works it out when it runs"))
        }
        value => Ok(value),
    }
}

fn fix(context: &CheckContext, flag: &str) -> String {
    match context.class.family() {
        joiner_model::ImageFamily::Custom => "mend it in spec.userData".to_owned(),
        _ => format!("mend the controller's {flag}"),
    }
}

pub(super) fn name(context: &CheckContext) -> Fact<CheckOutcome> {
    let configured = context.facts.cluster_settings.cluster_name.as_deref();
    let written = written(context, |parsed| &parsed.cluster_name);
    if let (Some(configured), Ok(Some(written))) = (configured, &written)
        && configured != *written
    {
        let message = format!(
            "the user data names the cluster {written}, and the controller names it {configured}"
        );
        return failed("A4", message, fix(context, "--cluster-name"));
    }
    let name = configured.unwrap_or_default();
    let region = &context.account.region;
    match context.account.eks.as_ref()? {
        None if context.expects_eks() => failed(
            "A4",
            format!("EKS has no cluster {name} in {region}"),
            "mend --cluster-name or the region; outside EKS, set --cluster-endpoint",
        ),
        None => DOES_NOT_APPLY,
        // If both the endpoint and the CA differ, the name is probably that of another cluster.
        Some(_)
            if [endpoint(context), ca_bundle(context)]
                .iter()
                .all(|it| matches!(it, Ok(CheckOutcome::Problem { .. }))) =>
        {
            failed(
                "A4",
                format!("the EKS cluster {name} is not the one that nodes are sent to"),
                "mend --cluster-name",
            )
        }
        Some(_) => written?.map_or(DOES_NOT_APPLY, |_| {
            passed(format!("EKS has the cluster {name}"))
        }),
    }
}

pub(super) fn endpoint(context: &CheckContext) -> Fact<CheckOutcome> {
    let Some(written) = written(context, |parsed| &parsed.endpoint)? else {
        return DOES_NOT_APPLY;
    };
    let fix = fix(context, "--cluster-endpoint");
    if !written.starts_with("https://") || written.contains('@') {
        return failed(
            "K6",
            "the endpoint is not a URL such as https://api.example.com",
            fix,
        );
    }
    let Some(eks) = context.eks()? else {
        return DOES_NOT_APPLY;
    };
    let plain = |url: &str| {
        url.trim_end_matches('/')
            .trim_end_matches(":443")
            .to_lowercase()
    };
    if plain(written) == plain(&eks.endpoint) {
        return passed("the endpoint is the cluster's");
    }
    failed(
        "K6",
        format!(
            "nodes are sent to {written}, and the cluster is at {}",
            eks.endpoint
        ),
        fix,
    )
}

pub(super) fn ca_bundle(context: &CheckContext) -> Fact<CheckOutcome> {
    let Some(written) = written(context, |parsed| &parsed.ca_bundle)? else {
        return DOES_NOT_APPLY;
    };
    if context
        .eks()
        .is_ok_and(|eks| eks.is_some_and(|eks| eks.ca_bundle == written))
    {
        return passed("the CA is the cluster's");
    }
    let trusted = certificates(written);
    let fix = fix(context, "--cluster-ca-bundle");
    if trusted.is_empty() {
        return failed(
            "K7",
            "the CA is not the base64 of a certificate in PEM",
            fix,
        );
    }
    let Some(eks) = context.eks()? else {
        return DOES_NOT_APPLY;
    };
    let own = certificates(&eks.ca_bundle);
    if own.is_empty() {
        return Err(UnknownFact::new("EKS shows no certificate for the cluster"));
    }
    if own.is_disjoint(&trusted) {
        return failed("K7", "nodes are given a CA that is not the cluster's", fix);
    }
    passed("the CA is the cluster's")
}

/// Returns the body of each certificate in a bundle, without its line breaks.
fn certificates(bundle: &str) -> BTreeSet<String> {
    let squeezed = |text: &str| text.split_whitespace().collect::<String>();
    let pem = BASE64_STANDARD.decode(squeezed(bundle)).unwrap_or_default();
    let pem = String::from_utf8_lossy(&pem);
    let bodies = pem
        .split("-----BEGIN CERTIFICATE-----")
        .skip(1)
        .filter_map(|rest| rest.split_once("-----END"));
    bodies.map(|(body, _)| squeezed(body)).collect()
}

pub(super) fn service_range(context: &CheckContext) -> Fact<CheckOutcome> {
    let is_windows = context.parsed.as_ref()?.joins_as == Some(NodeOs::Windows);
    let written = written(context, |parsed| &parsed.service_cidr)?;
    if written.is_none() && !is_windows {
        return DOES_NOT_APPLY;
    }
    let Some(eks) = context.eks()? else {
        return DOES_NOT_APPLY;
    };
    let range = &eks.service_cidr;
    let cause = if is_windows { Some("W8") } else { None };
    let fix = format!("{}: it should be {range}", fix(context, "--cluster-cidr"));
    let assumed = match written {
        Some(written) => written,
        None if context.parsed.as_ref()?.endpoint.is_none() => {
            return passed("the node asks EKS for the service range");
        }
        None => {
            let mut ranges = context
                .account
                .network
                .vpc_subnets
                .as_ref()?
                .iter()
                .filter_map(|subnet| subnet.range);
            GUESSED_RANGES[usize::from(ranges.any(|range| range.addr().octets()[0] == 10))]
        }
    };
    if assumed == range {
        return passed(format!("the service range is {range}"));
    }
    let how = if written.is_some() {
        "are told"
    } else {
        "are not given -ServiceCIDR, and will guess"
    };
    failed(
        cause,
        format!("nodes {how} that Services are in {assumed}, and they are in {range}"),
        fix,
    )
}

pub(super) fn ip_family(context: &CheckContext) -> Fact<CheckOutcome> {
    if !context.is_windows() {
        return DOES_NOT_APPLY;
    }
    let cluster_settings = &context.facts.cluster_settings;
    let has_ipv6_settings = cluster_settings
        .service_cidr
        .iter()
        .chain(&cluster_settings.dns_ip)
        .any(|address| address.contains(':'));
    if has_ipv6_settings || context.eks()?.is_some_and(|eks| eks.ipv6) {
        return failed(
            "W9",
            "the cluster uses IPv6, and Windows nodes on EKS do not",
            "run Windows in an IPv4 cluster",
        );
    }
    passed("the cluster uses IPv4")
}
