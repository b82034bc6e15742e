//! Checks the VPC's DNS settings, and the ports that a node needs once it has joined.

use joiner_model::ImageFamily;

use crate::outcome::{CheckOutcome, DOES_NOT_APPLY, failed, listed, passed, warning, worst};
use crate::traffic_rules::{PathError, Peer, TrafficPort, all, between, groups_between};
use crate::{CheckContext, Fact, UnknownFact};

pub(super) fn dns(context: &CheckContext) -> Fact<CheckOutcome> {
    let attributes = context
        .account
        .network
        .dns_attributes_off
        .as_ref()
        .map_err(UnknownFact::from)
        .and_then(|off| match off[..] {
            [] => DOES_NOT_APPLY,
            _ => failed(
                "A7",
                format!("the VPC has {} off", listed(off)),
                "turn it on with aws ec2 modify-vpc-attribute",
            ),
        });
    worst([dhcp(context), attributes])
}

fn dhcp(context: &CheckContext) -> Fact<CheckOutcome> {
    let dhcp = context.account.network.dhcp.as_ref()?;
    let region = &context.account.region;
    let usual = if region == "us-east-1" {
        "ec2.internal".to_owned()
    } else {
        format!("{region}.compute.internal")
    };
    let fix = format!(
        "give the VPC DHCP options with domain-name {usual} and domain-name-servers \
         AmazonProvidedDNS"
    );
    // AWS's own bootstrap asks EC2 for the node's name. A custom one may use the hostname.
    let takes_host_name = context.class.family() == ImageFamily::Custom;
    match (
        dhcp.domain_names
            .iter()
            .flat_map(|names| names.split_whitespace())
            .next(),
        &dhcp.name_servers[..],
    ) {
        (None, _) => failed("A7", "the VPC's DHCP options have no domain-name", fix),
        (_, []) => failed(
            "A7",
            "the VPC's DHCP options have no domain-name-servers",
            fix,
        ),
        (Some(domain), _) if domain != usual && takes_host_name => warning(
            "A6",
            format!(
                "host names end in {domain}, and a node must register under its name in {usual}"
            ),
            "have the user data pass EC2's private DNS name to the kubelet's --hostname-override",
        ),
        _ => passed("instances get private DNS names"),
    }
}

fn nodes<'a>(context: &'a CheckContext) -> Fact<Peer<'a>> {
    let network = &context.account.network;
    Peer::nodes(network, network.subnets.as_ref()?.iter().collect())
}

pub(super) fn kubelet_port(context: &CheckContext) -> Fact<CheckOutcome> {
    let Some(eks) = context.eks()? else {
        return DOES_NOT_APPLY;
    };
    let network = &context.account.network;
    let nodes = nodes(context)?;
    let server = Peer::within(
        network,
        "the control plane",
        &eks.subnets,
        &eks.security_groups,
    )?;
    match between(network, &server, TrafficPort::Tcp(10250), &nodes) {
        Ok(()) => passed("the control plane reaches the kubelet"),
        Err(PathError::Unknown(unknown)) => Err(unknown),
        Err(PathError::Blocked(why) | PathError::NoPublicAddress(why)) => failed(
            None,
            format!("{why}, so kubectl logs and exec will fail"),
            "allow it from the cluster's security group",
        ),
    }
}

/// Checks port 53 between nodes. This can only warn, because CoreDNS may run on nodes with other
/// security groups.
pub(super) fn dns_port(context: &CheckContext) -> Fact<CheckOutcome> {
    let nodes = nodes(context)?;
    match all([TrafficPort::Udp(53), TrafficPort::Tcp(53)]
        .map(|port| groups_between(&nodes, port, &nodes)))
    {
        Ok(()) => passed("nodes reach each other on port 53"),
        Err(PathError::Unknown(unknown)) => Err(unknown),
        Err(PathError::Blocked(why) | PathError::NoPublicAddress(why)) => warning(
            None,
            format!("{why}, so pods may get no DNS"),
            "allow port 53 between nodes",
        ),
    }
}
