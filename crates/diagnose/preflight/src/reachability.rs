//! Checks that nodes can reach the API server, EC2 and ECR, by tracing port 443 from each subnet
//! through routes, gateways and VPC endpoints.

use std::net::Ipv4Addr;

use crate::outcome::{CheckOutcome, DOES_NOT_APPLY, downgraded, failed, passed};
use crate::traffic_rules::{PathError, Peer, Reachability, TrafficPort, all, between, unsure};
use crate::{CheckContext, EksCluster, Fact, NetworkFacts, RouteTable, SubnetFacts, UnknownFact};

const HTTPS: TrafficPort = TrafficPort::Tcp(443);
const GET_PUBLIC_ADDRESS: &str = "set spec.associatePublicIPAddress to true, or have \
                                  spec.subnetSelectorTerms select only private subnets";

pub(super) fn api_server(context: &CheckContext) -> Fact<CheckOutcome> {
    let Some(eks) = context.eks()? else {
        return Err(UnknownFact::new(
            "only the API server of an EKS cluster is traced",
        ));
    };
    let fix = "open that path; with the cluster's private endpoint on, its own security group on \
               the nodes is enough";
    check(context, "K5", "the API server", fix, |subnet| {
        to_api_server(context, eks, subnet)
    })
}

pub(super) fn ec2(context: &CheckContext) -> Fact<CheckOutcome> {
    let fix = "give the subnet a route through a NAT gateway, or the VPC an endpoint for ec2 with \
               private DNS";
    check(context, "B4", "EC2's API", fix, |subnet| {
        to_service(context, subnet, "ec2")
    })
}

/// Traces the path to ECR, where EKS keeps the images of the CNI and kube-proxy, and to S3, where
/// ECR keeps their layers.
pub(super) fn registry(context: &CheckContext) -> Fact<CheckOutcome> {
    if matches!(context.eks(), Ok(None)) {
        return DOES_NOT_APPLY;
    }
    let fix = "give the subnet a route through a NAT gateway, or the VPC endpoints for ecr.api, \
               ecr.dkr and s3";
    check(context, "R1", "ECR", fix, |subnet| {
        all(["ecr.api", "ecr.dkr", "s3"].map(|name| to_service(context, subnet, name)))
    })
}

fn check(
    context: &CheckContext,
    cause: &'static str,
    goal: &str,
    fix: &str,
    trace: impl Fn(&SubnetFacts) -> Reachability,
) -> Fact<CheckOutcome> {
    let subnets = context.account.network.subnets.as_ref()?;
    if subnets.is_empty() {
        return Err(UnknownFact::new("the class selects no subnet"));
    }
    let from = |subnet: &SubnetFacts| match subnet.range.map(|_| trace(subnet)) {
        None => unsure(format!("{} has only IPv6, which is not traced", subnet.id)),
        Some(traced) => {
            traced.map_err(|stop| stop.prefixed(&format!("{} cannot reach {goal}: ", subnet.id)))
        }
    };
    let has_proxy = context.rendered.iter().any(|text| {
        text.to_lowercase()
            .replace('-', "_")
            .contains("https_proxy")
    });
    let outcome = match all(subnets.iter().map(from)) {
        Ok(()) => return passed(format!("every subnet reaches {goal}")),
        Err(PathError::Unknown(unknown)) => return Err(unknown),
        Err(PathError::Blocked(why)) => failed(cause, why, fix),
        Err(PathError::NoPublicAddress(why)) => failed(cause, why, GET_PUBLIC_ADDRESS),
    };
    if has_proxy {
        downgraded(outcome, ", unless the user data's proxy does")
    } else {
        outcome
    }
}

fn to_api_server(context: &CheckContext, eks: &EksCluster, subnet: &SubnetFacts) -> Reachability {
    let network = &context.account.network;
    if eks.private_access {
        let server = Peer::within(
            network,
            "the control plane",
            &eks.subnets,
            &eks.security_groups,
        )?;
        return between(
            network,
            &Peer::nodes(network, vec![subnet])?,
            HTTPS,
            &server,
        );
    }
    let sources = to_internet(context, subnet)?;
    let is_open_to = |address: &Ipv4Addr| {
        eks.public_ranges
            .iter()
            .any(|range| range.contains(address))
    };
    if eks
        .public_ranges
        .iter()
        .any(|range| range.prefix_len() == 0)
    {
        return Ok(());
    }
    match sources.iter().find(|address| !is_open_to(address)) {
        Some(address) => Err(PathError::Blocked(format!(
            "the NAT gateway's {address} is not in publicAccessCidrs"
        ))),
        None if sources.is_empty() => Err(PathError::Blocked(
            "each node gets a new public address, which is not in publicAccessCidrs".to_owned(),
        )),
        None => Ok(()),
    }
}

fn to_service(context: &CheckContext, subnet: &SubnetFacts, service: &str) -> Reachability {
    let network = &context.account.network;
    let suffix = format!(".{}.{service}", context.account.region);
    let endpoints = network.endpoints.as_ref()?;
    for endpoint in endpoints
        .iter()
        .filter(|it| it.service.trim_end_matches(".cn").ends_with(&suffix))
    {
        let nodes = Peer::nodes(network, vec![subnet])?;
        if endpoint.private_dns {
            let name = format!("the endpoint {}", endpoint.id);
            return between(
                network,
                &nodes,
                HTTPS,
                &Peer::within(network, &name, &endpoint.subnets, &endpoint.groups)?,
            );
        }
        if endpoint
            .route_tables
            .contains(&table_of(network, &subnet.id)?.id)
        {
            return between(network, &nodes, HTTPS, &Peer::internet());
        }
    }
    let how = if endpoints.is_empty() {
        String::new()
    } else {
        format!("it has no endpoint for {service}, and ")
    };
    to_internet(context, subnet)
        .map(drop)
        .map_err(|stop| stop.prefixed(&how))
}

fn table_of<'a>(network: &'a NetworkFacts, subnet: &str) -> Result<&'a RouteTable, PathError> {
    let tables = network.route_tables.as_ref()?;
    let own = tables
        .iter()
        .find(|table| table.subnets.iter().any(|id| id == subnet));
    own.or_else(|| tables.iter().find(|table| table.main))
        .map_or(unsure(format!("EC2 shows no routes for {subnet}")), Ok)
}

/// Returns the id of the gateway that takes a subnet's traffic to the internet.
fn gateway<'a>(network: &'a NetworkFacts, subnet: &str) -> Result<&'a str, PathError> {
    let table = table_of(network, subnet)?;
    let default = table.routes.iter().find(|route| {
        route
            .destination
            .is_some_and(|range| range.prefix_len() == 0)
    });
    let leaves_vpc = |target: &&str| *target != "local" && !target.starts_with("vpce-");
    let beyond = |target| {
        unsure(format!(
            "{subnet} is routed through {target}, and paths beyond the VPC are not traced"
        ))
    };
    match default {
        Some(route) if route.blackhole => Err(PathError::Blocked(format!(
            "the default route of {} leads to {}, which is gone",
            table.id, route.target
        ))),
        Some(route) if route.target.starts_with("igw-") || route.target.starts_with("nat-") => {
            Ok(&route.target)
        }
        Some(route) => beyond(route.target.as_str()),
        None => match table
            .routes
            .iter()
            .map(|route| route.target.as_str())
            .find(leaves_vpc)
        {
            Some(target) => beyond(target),
            None => Err(PathError::Blocked(format!(
                "{} has no default route",
                table.id
            ))),
        },
    }
}

/// Traces the path to the internet. Returns the NAT gateway's public addresses, or none if each
/// node has its own.
fn to_internet(context: &CheckContext, subnet: &SubnetFacts) -> Result<Vec<Ipv4Addr>, PathError> {
    let network = &context.account.network;
    let mut sources = Vec::new();
    let routed = gateway(network, &subnet.id).and_then(|gateway| {
        if gateway.starts_with("nat-") {
            sources = through_nat(network, gateway)?;
        } else if !context
            .class
            .spec
            .associate_public_ip_address
            .unwrap_or(subnet.gives_public_address)
        {
            return Err(PathError::NoPublicAddress(format!(
                "its route is through {gateway}, and nodes get no public address"
            )));
        }
        Ok(())
    });
    // If the route leaves the VPC another way, it is unknown what the security groups and ACLs must
    // allow.
    if matches!(&routed, Err(PathError::Unknown(unknown)) if unknown.permission.is_none()) {
        return routed.map(|()| sources);
    }
    all([
        routed,
        between(
            network,
            &Peer::nodes(network, vec![subnet])?,
            HTTPS,
            &Peer::internet(),
        ),
    ])
    .map(|()| sources)
}

fn through_nat(network: &NetworkFacts, id: &str) -> Result<Vec<Ipv4Addr>, PathError> {
    let Some(nat) = network
        .nat_gateways
        .as_ref()?
        .iter()
        .find(|nat| nat.id == id)
    else {
        return unsure(format!(
            "EC2 does not show {id}, as when the VPC is another account's"
        ));
    };
    if !nat.available {
        return Err(PathError::Blocked(format!("{id} is not available")));
    }
    if nat.addresses.is_empty() {
        return unsure(format!(
            "{id} is private, and paths beyond the VPC are not traced"
        ));
    }
    if let Some(home) = &nat.subnet {
        match gateway(network, home) {
            Ok(next) if next.starts_with("igw-") => {}
            Err(PathError::Unknown(unknown)) => return Err(unknown.into()),
            _ => {
                return Err(PathError::Blocked(format!(
                    "{id} is in {home}, which has no route to an internet gateway"
                )));
            }
        }
        let subnets = network
            .vpc_subnets
            .as_ref()?
            .iter()
            .filter(|subnet| subnet.id == *home)
            .collect();
        between(
            network,
            &Peer {
                name: id,
                subnets,
                groups: Vec::new(),
            },
            HTTPS,
            &Peer::internet(),
        )?;
    }
    Ok(nat.addresses.clone())
}
