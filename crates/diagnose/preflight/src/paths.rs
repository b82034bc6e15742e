//! Traces port 443 from each subnet to the API server, EC2 and ECR.

use std::net::Ipv4Addr;

use crate::filters::{End, Passage, Port, Stop, all, between, unsure};
use crate::outcome::{DOES_NOT_APPLY, Outcome, doubted, failed, passed};
use crate::{Case, EksCluster, Fact, NetworkFacts, RouteTable, SubnetFacts, UnknownFact};

const HTTPS: Port = Port::Tcp(443);

pub(super) fn api_server(case: &Case) -> Fact<Outcome> {
    let Some(eks) = case.eks()? else {
        return Err(UnknownFact::new("only the API server of an EKS cluster is traced"));
    };
    let fix = "open that path; with the cluster's private endpoint on, its own security group on the nodes is enough";
    judge(case, "K5", "the API server", fix, |subnet| to_api_server(case, eks, subnet))
}

pub(super) fn ec2(case: &Case) -> Fact<Outcome> {
    let fix = "give the subnet a route through a NAT gateway, or the VPC an endpoint for ec2 with private DNS";
    judge(case, "B4", "EC2's API", fix, |subnet| to_service(case, subnet, "ec2"))
}

/// EKS keeps the images of the CNI and kube-proxy in ECR, which keeps their layers in S3.
pub(super) fn registry(case: &Case) -> Fact<Outcome> {
    if matches!(case.eks(), Ok(None)) {
        return DOES_NOT_APPLY;
    }
    let fix = "give the subnet a route through a NAT gateway, or the VPC endpoints for ecr.api, ecr.dkr and s3";
    judge(case, "R1", "ECR", fix, |subnet| all(["ecr.api", "ecr.dkr", "s3"].map(|name| to_service(case, subnet, name))))
}

fn judge(
    case: &Case,
    cause: &'static str,
    goal: &str,
    fix: &str,
    trace: impl Fn(&SubnetFacts) -> Passage,
) -> Fact<Outcome> {
    let subnets = case.account.network.subnets.as_ref()?;
    if subnets.is_empty() {
        return Err(UnknownFact::new("the class selects no subnet"));
    }
    let from = |subnet: &SubnetFacts| match subnet.range.map(|_| trace(subnet)) {
        None => unsure(format!("{} has only IPv6, which is not traced", subnet.id)),
        Some(Err(Stop::Blocked(why))) => Err(Stop::Blocked(format!("{} cannot reach {goal}: {why}", subnet.id))),
        Some(other) => other,
    };
    let has_proxy = case.rendered.iter().any(|text| text.to_lowercase().replace('-', "_").contains("https_proxy"));
    match all(subnets.iter().map(from)) {
        Ok(()) => passed(format!("every subnet reaches {goal}")),
        Err(Stop::Unknown(gap)) => Err(gap),
        Err(Stop::Blocked(why)) if has_proxy => doubted(failed(cause, why, fix), ", unless the user data's proxy does"),
        Err(Stop::Blocked(why)) => failed(cause, why, fix),
    }
}

fn to_api_server(case: &Case, eks: &EksCluster, subnet: &SubnetFacts) -> Passage {
    let network = &case.account.network;
    if eks.private_access {
        let server = End::within(network, "the control plane", &eks.subnets, &eks.security_groups)?;
        return between(network, &End::nodes(network, vec![subnet])?, HTTPS, &server);
    }
    let sources = to_internet(case, subnet)?;
    let is_open_to = |address: &Ipv4Addr| eks.public_ranges.iter().any(|range| range.contains(address));
    if eks.public_ranges.iter().any(|range| range.prefix_len() == 0) {
        return Ok(());
    }
    match sources.iter().find(|address| !is_open_to(address)) {
        Some(address) => Err(Stop::Blocked(format!("the NAT gateway's {address} is not in publicAccessCidrs"))),
        None if sources.is_empty() => {
            Err(Stop::Blocked("each node gets a new public address, which is not in publicAccessCidrs".to_owned()))
        }
        None => Ok(()),
    }
}

fn to_service(case: &Case, subnet: &SubnetFacts, service: &str) -> Passage {
    let network = &case.account.network;
    let suffix = format!(".{}.{service}", case.account.region);
    let endpoints = network.endpoints.as_ref()?;
    for endpoint in endpoints.iter().filter(|it| it.service.trim_end_matches(".cn").ends_with(&suffix)) {
        let nodes = End::nodes(network, vec![subnet])?;
        if endpoint.private_dns {
            let name = format!("the endpoint {}", endpoint.id);
            return between(network, &nodes, HTTPS, &End::within(network, &name, &endpoint.subnets, &endpoint.groups)?);
        }
        if endpoint.route_tables.contains(&table_of(network, &subnet.id)?.id) {
            return between(network, &nodes, HTTPS, &End::internet());
        }
    }
    let how = if endpoints.is_empty() { String::new() } else { format!("it has no endpoint for {service}, and ") };
    to_internet(case, subnet).map(drop).map_err(|stop| match stop {
        Stop::Blocked(why) => Stop::Blocked(how + &why),
        unknown => unknown,
    })
}

fn table_of<'a>(network: &'a NetworkFacts, subnet: &str) -> Result<&'a RouteTable, Stop> {
    let tables = network.route_tables.as_ref()?;
    let own = tables.iter().find(|table| table.subnets.iter().any(|id| id == subnet));
    own.or_else(|| tables.iter().find(|table| table.main))
        .map_or(unsure(format!("EC2 shows no routes for {subnet}")), Ok)
}

/// The id of the gateway that takes a subnet's traffic to the internet.
fn gateway<'a>(network: &'a NetworkFacts, subnet: &str) -> Result<&'a str, Stop> {
    let table = table_of(network, subnet)?;
    let default = table.routes.iter().find(|route| route.destination.is_some_and(|range| range.prefix_len() == 0));
    let leaves_vpc = |target: &&str| *target != "local" && !target.starts_with("vpce-");
    let beyond =
        |target| unsure(format!("{subnet} is routed through {target}, and paths beyond the VPC are not traced"));
    match default {
        Some(route) if route.blackhole => {
            Err(Stop::Blocked(format!("the default route of {} leads to {}, which is gone", table.id, route.target)))
        }
        Some(route) if route.target.starts_with("igw-") || route.target.starts_with("nat-") => Ok(&route.target),
        Some(route) => beyond(route.target.as_str()),
        None => match table.routes.iter().map(|route| route.target.as_str()).find(leaves_vpc) {
            Some(target) => beyond(target),
            None => Err(Stop::Blocked(format!("{} has no default route", table.id))),
        },
    }
}

/// Gives the NAT gateway's addresses, or none where each node has its own.
fn to_internet(case: &Case, subnet: &SubnetFacts) -> Result<Vec<Ipv4Addr>, Stop> {
    let network = &case.account.network;
    let mut sources = Vec::new();
    let routed = gateway(network, &subnet.id).and_then(|gateway| {
        if gateway.starts_with("nat-") {
            sources = through_nat(network, gateway)?;
        } else if !case.class.spec.associate_public_ip_address.unwrap_or(subnet.gives_public_address) {
            return Err(Stop::Blocked(format!("its route is through {gateway}, and nodes get no public address")));
        }
        Ok(())
    });
    // What a proxy or an endpoint beyond the VPC needs of the filters is not known.
    if matches!(&routed, Err(Stop::Unknown(gap)) if gap.permission.is_none()) {
        return routed.map(|()| sources);
    }
    all([routed, between(network, &End::nodes(network, vec![subnet])?, HTTPS, &End::internet())]).map(|()| sources)
}

fn through_nat(network: &NetworkFacts, id: &str) -> Result<Vec<Ipv4Addr>, Stop> {
    let Some(nat) = network.nat_gateways.as_ref()?.iter().find(|nat| nat.id == id) else {
        return unsure(format!("EC2 does not show {id}, as when the VPC is another account's"));
    };
    if !nat.available {
        return Err(Stop::Blocked(format!("{id} is not available")));
    }
    if nat.addresses.is_empty() {
        return unsure(format!("{id} is private, and paths beyond the VPC are not traced"));
    }
    if let Some(home) = &nat.subnet {
        match gateway(network, home) {
            Ok(next) if next.starts_with("igw-") => {}
            Err(Stop::Unknown(gap)) => return Err(gap.into()),
            _ => return Err(Stop::Blocked(format!("{id} is in {home}, which has no route to an internet gateway"))),
        }
        let subnets = network.vpc_subnets.as_ref()?.iter().filter(|subnet| subnet.id == *home).collect();
        between(network, &End { name: id, subnets, groups: Vec::new() }, HTTPS, &End::internet())?;
    }
    Ok(nat.addresses.clone())
}
