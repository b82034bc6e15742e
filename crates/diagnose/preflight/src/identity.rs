//! Whether the user data describes the cluster that EKS has.

use std::collections::BTreeSet;

use base64::prelude::{BASE64_STANDARD, Engine as _};

use crate::boot::{Boot, System, is_computed};
use crate::outcome::{DOES_NOT_APPLY, Outcome, failed, passed};
use crate::{Case, Fact, UnknownFact};

/// The ranges that the Windows bootstrap script chooses between, by whether the VPC starts with `10.`.
const GUESSED_RANGES: [&str; 2] = ["10.100.0.0/16", "172.20.0.0/16"];

/// `None` if the user data leaves it to the node.
fn written<'a>(case: &'a Case, field: fn(&Boot) -> &Option<String>) -> Fact<Option<&'a str>> {
    match field(case.boot.as_ref()?).as_deref() {
        Some(value) if is_computed(value) => {
            case.account.eks.as_ref()?;
            Err(UnknownFact::new("the user data works it out when it runs"))
        }
        value => Ok(value),
    }
}

fn fix(case: &Case, flag: &str) -> String {
    match case.class.family() {
        joiner_model::ImageFamily::Custom => "mend it in spec.userData".to_owned(),
        _ => format!("mend the controller's {flag}"),
    }
}

pub(super) fn name(case: &Case) -> Fact<Outcome> {
    let told = case.facts.told.cluster_name.as_deref();
    let written = written(case, |boot| &boot.cluster_name);
    if let (Some(told), Ok(Some(written))) = (told, &written)
        && told != *written
    {
        let message = format!("the user data names the cluster {written}, and the controller names it {told}");
        return failed("A4", message, fix(case, "--cluster-name"));
    }
    let name = told.unwrap_or_default();
    let region = &case.account.region;
    match case.account.eks.as_ref()? {
        None if case.expects_eks() => failed(
            "A4",
            format!("EKS has no cluster {name} in {region}"),
            "mend --cluster-name or the region; outside EKS, set --cluster-endpoint",
        ),
        None => DOES_NOT_APPLY,
        // Both the endpoint and the CA of another cluster mean that the name is that other's.
        Some(_) if [endpoint(case), authority(case)].iter().all(|it| matches!(it, Ok(Outcome::Problem { .. }))) => {
            failed("A4", format!("the EKS cluster {name} is not the one that nodes are sent to"), "mend --cluster-name")
        }
        Some(_) => written?.map_or(DOES_NOT_APPLY, |_| passed(format!("EKS has the cluster {name}"))),
    }
}

pub(super) fn endpoint(case: &Case) -> Fact<Outcome> {
    let Some(written) = written(case, |boot| &boot.endpoint)? else { return DOES_NOT_APPLY };
    let fix = fix(case, "--cluster-endpoint");
    if !written.starts_with("https://") || written.contains('@') {
        return failed("K6", "the endpoint is not a URL such as https://api.example.com", fix);
    }
    let Some(eks) = case.eks()? else { return DOES_NOT_APPLY };
    let plain = |url: &str| url.trim_end_matches('/').trim_end_matches(":443").to_lowercase();
    if plain(written) == plain(&eks.endpoint) {
        return passed("the endpoint is the cluster's");
    }
    failed("K6", format!("nodes are sent to {written}, and the cluster is at {}", eks.endpoint), fix)
}

pub(super) fn authority(case: &Case) -> Fact<Outcome> {
    let Some(written) = written(case, |boot| &boot.ca_bundle)? else { return DOES_NOT_APPLY };
    if case.eks().is_ok_and(|eks| eks.is_some_and(|eks| eks.ca_bundle == written)) {
        return passed("the CA is the cluster's");
    }
    let trusted = certificates(written);
    let fix = fix(case, "--cluster-ca-bundle");
    if trusted.is_empty() {
        return failed("K7", "the CA is not the base64 of a certificate in PEM", fix);
    }
    let Some(eks) = case.eks()? else { return DOES_NOT_APPLY };
    let own = certificates(&eks.ca_bundle);
    if own.is_empty() {
        return Err(UnknownFact::new("EKS shows no certificate for the cluster"));
    }
    if own.is_disjoint(&trusted) {
        return failed("K7", "nodes are given a CA that is not the cluster's", fix);
    }
    passed("the CA is the cluster's")
}

/// The body of each, whatever its line breaks.
fn certificates(bundle: &str) -> BTreeSet<String> {
    let squeezed = |text: &str| text.split_whitespace().collect::<String>();
    let pem = BASE64_STANDARD.decode(squeezed(bundle)).unwrap_or_default();
    let pem = String::from_utf8_lossy(&pem);
    let bodies = pem.split("-----BEGIN CERTIFICATE-----").skip(1).filter_map(|rest| rest.split_once("-----END"));
    bodies.map(|(body, _)| squeezed(body)).collect()
}

pub(super) fn service_range(case: &Case) -> Fact<Outcome> {
    let is_windows = case.boot.as_ref()?.joins_as == Some(System::Windows);
    let written = written(case, |boot| &boot.service_cidr)?;
    if written.is_none() && !is_windows {
        return DOES_NOT_APPLY;
    }
    let Some(eks) = case.eks()? else { return DOES_NOT_APPLY };
    let range = &eks.service_cidr;
    let cause = is_windows.then_some("W8");
    let fix = format!("{}: it should be {range}", fix(case, "--cluster-cidr"));
    let assumed = match written {
        Some(written) => written,
        None if case.boot.as_ref()?.endpoint.is_none() => return passed("the node asks EKS for the service range"),
        None => {
            let mut ranges = case.account.network.vpc_subnets.as_ref()?.iter().filter_map(|subnet| subnet.range);
            GUESSED_RANGES[usize::from(ranges.any(|range| range.addr().octets()[0] == 10))]
        }
    };
    if assumed == range {
        return passed(format!("the service range is {range}"));
    }
    let how = if written.is_some() { "are told" } else { "are not given -ServiceCIDR, and will guess" };
    failed(cause, format!("nodes {how} that Services are in {assumed}, and they are in {range}"), fix)
}

pub(super) fn ip_family(case: &Case) -> Fact<Outcome> {
    if !case.is_windows() {
        return DOES_NOT_APPLY;
    }
    let told = &case.facts.told;
    let is_told_ipv6 = told.service_cidr.iter().chain(&told.dns_ip).any(|address| address.contains(':'));
    if is_told_ipv6 || case.eks()?.is_some_and(|eks| eks.ipv6) {
        return failed(
            "W9",
            "the cluster uses IPv6, and Windows nodes on EKS do not",
            "run Windows in an IPv4 cluster",
        );
    }
    passed("the cluster uses IPv4")
}
