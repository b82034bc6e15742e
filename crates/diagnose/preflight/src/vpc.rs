//! Names, and the ports that a node needs once it has joined.

use joiner_model::ImageFamily;

use crate::filters::{End, Port, Stop, all, between, groups_between};
use crate::outcome::{DOES_NOT_APPLY, Outcome, failed, listed, passed, warning, worst};
use crate::{Case, Fact, UnknownFact};

pub(super) fn dns(case: &Case) -> Fact<Outcome> {
    let attributes =
        case.account.network.dns_attributes_off.as_ref().map_err(UnknownFact::from).and_then(|off| match off[..] {
            [] => DOES_NOT_APPLY,
            _ => {
                failed("A7", format!("the VPC has {} off", listed(off)), "turn it on with aws ec2 modify-vpc-attribute")
            }
        });
    worst([dhcp(case), attributes])
}

fn dhcp(case: &Case) -> Fact<Outcome> {
    let dhcp = case.account.network.dhcp.as_ref()?;
    let region = &case.account.region;
    let usual = if region == "us-east-1" { "ec2.internal".to_owned() } else { format!("{region}.compute.internal") };
    let fix = format!("give the VPC DHCP options with domain-name {usual} and domain-name-servers AmazonProvidedDNS");
    // AWS's own bootstrap asks EC2 for the name. Other ways of joining may take the host's.
    let takes_host_name = case.class.family() == ImageFamily::Custom;
    match (dhcp.domain_names.iter().flat_map(|names| names.split_whitespace()).next(), &dhcp.name_servers[..]) {
        (None, _) => failed("A7", "the VPC's DHCP options have no domain-name", fix),
        (_, []) => failed("A7", "the VPC's DHCP options have no domain-name-servers", fix),
        (Some(domain), _) if domain != usual && takes_host_name => warning(
            "A6",
            format!("host names end in {domain}, and a node must register under its name in {usual}"),
            "have the user data pass EC2's private DNS name to the kubelet's --hostname-override",
        ),
        _ => passed("instances get private DNS names"),
    }
}

fn nodes<'a>(case: &'a Case) -> Fact<End<'a>> {
    let network = &case.account.network;
    End::nodes(network, network.subnets.as_ref()?.iter().collect())
}

pub(super) fn kubelet_port(case: &Case) -> Fact<Outcome> {
    let Some(eks) = case.eks()? else { return DOES_NOT_APPLY };
    let network = &case.account.network;
    let nodes = nodes(case)?;
    let server = End::within(network, "the control plane", &eks.subnets, &eks.security_groups)?;
    match between(network, &server, Port::Tcp(10250), &nodes) {
        Ok(()) => passed("the control plane reaches the kubelet"),
        Err(Stop::Unknown(gap)) => Err(gap),
        Err(Stop::Blocked(why)) => failed(
            None,
            format!("{why}, so kubectl logs and exec will fail"),
            "allow it from the cluster's security group",
        ),
    }
}

/// CoreDNS may run on nodes of other groups, so this can only warn.
pub(super) fn dns_port(case: &Case) -> Fact<Outcome> {
    let nodes = nodes(case)?;
    match all([Port::Udp(53), Port::Tcp(53)].map(|port| groups_between(&nodes, port, &nodes))) {
        Ok(()) => passed("nodes reach each other on port 53"),
        Err(Stop::Unknown(gap)) => Err(gap),
        Err(Stop::Blocked(why)) => {
            warning(None, format!("{why}, so pods may get no DNS"), "allow port 53 between nodes")
        }
    }
}
