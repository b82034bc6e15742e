//! The facts about the VPC that an EC2NodeClass launches into. Only IPv4 is traced.

use std::net::Ipv4Addr;
use std::ops::RangeInclusive;

use ipnet::Ipv4Net;

use crate::{Fact, UnknownFact};

/// What EC2 says about the VPC.
#[derive(Debug, Clone)]
pub struct NetworkFacts {
    /// The subnets that the class selects.
    pub subnets: Fact<Vec<SubnetFacts>>,
    /// The security groups that the class selects.
    pub groups: Fact<Vec<SecurityGroupFacts>>,
    /// Every subnet of the VPC that the class's first subnet is in.
    pub vpc_subnets: Fact<Vec<SubnetFacts>>,
    /// The security groups of the control plane and of the VPC endpoints.
    pub other_groups: Fact<Vec<SecurityGroupFacts>>,
    pub route_tables: Fact<Vec<RouteTable>>,
    pub acls: Fact<Vec<NetworkAcl>>,
    pub nat_gateways: Fact<Vec<NatGateway>>,
    /// The VPC endpoints that are available.
    pub endpoints: Fact<Vec<VpcEndpoint>>,
    pub dhcp: Fact<DhcpOptions>,
    /// The names of the attributes `enableDnsSupport` and `enableDnsHostnames`, if they are off.
    pub dns_attributes_off: Fact<Vec<&'static str>>,
}

impl NetworkFacts {
    pub fn unknown(unknown: &UnknownFact) -> Self {
        Self {
            subnets: Err(unknown.into()),
            groups: Err(unknown.into()),
            vpc_subnets: Err(unknown.into()),
            other_groups: Err(unknown.into()),
            route_tables: Err(unknown.into()),
            acls: Err(unknown.into()),
            nat_gateways: Err(unknown.into()),
            endpoints: Err(unknown.into()),
            dhcp: Err(unknown.into()),
            dns_attributes_off: Err(unknown.into()),
        }
    }
}

/// A subnet, with its CIDR and its free addresses.
#[derive(Debug, Clone, Default)]
pub struct SubnetFacts {
    pub id: String,
    pub vpc: String,
    pub zone: String,
    /// This is `None` if the subnet has only IPv6.
    pub range: Option<Ipv4Net>,
    pub free_addresses: i64,
    pub gives_public_address: bool,
}

/// A security group, with its rules.
#[derive(Debug, Clone, Default)]
pub struct SecurityGroupFacts {
    pub id: String,
    pub vpc: String,
    pub ingress: Vec<SecurityGroupRule>,
    pub egress: Vec<SecurityGroupRule>,
}

/// One inbound or outbound rule, with the peers that it allows.
#[derive(Debug, Clone, Default)]
pub struct SecurityGroupRule {
    pub traffic: Traffic,
    pub ranges: Vec<Ipv4Net>,
    pub groups: Vec<String>,
    pub has_prefix_list: bool,
}

/// The protocol and ports that a rule covers.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub enum Traffic {
    #[default]
    All,
    Tcp(RangeInclusive<i32>),
    Udp(RangeInclusive<i32>),
    Other,
}

/// A network ACL, with the subnets that it filters.
#[derive(Debug, Clone, Default)]
pub struct NetworkAcl {
    pub id: String,
    pub subnets: Vec<String>,
    pub rules: Vec<NetworkAclRule>,
}

/// One entry of a network ACL. The matching entry with the lowest number decides.
#[derive(Debug, Clone, Default)]
pub struct NetworkAclRule {
    pub number: i32,
    pub egress: bool,
    pub allows: bool,
    pub traffic: Traffic,
    pub range: Ipv4Net,
}

/// A route table, with the subnets that use it.
#[derive(Debug, Clone, Default)]
pub struct RouteTable {
    pub id: String,
    /// The main table serves the subnets that have no table of their own.
    pub main: bool,
    pub subnets: Vec<String>,
    pub routes: Vec<Route>,
}

/// One entry of a route table.
#[derive(Debug, Clone, Default)]
pub struct Route {
    /// This is `None` for a prefix list.
    pub destination: Option<Ipv4Net>,
    /// The target is `local`, or an id such as `igw-1`, `nat-1` or `tgw-1`.
    pub target: String,
    pub blackhole: bool,
}

/// A NAT gateway that a route may lead to.
#[derive(Debug, Clone, Default)]
pub struct NatGateway {
    pub id: String,
    pub available: bool,
    /// This is `None` for a regional NAT gateway.
    pub subnet: Option<String>,
    /// The public addresses. A private NAT gateway has none.
    pub addresses: Vec<Ipv4Addr>,
}

/// A gateway or interface endpoint for an AWS service.
#[derive(Debug, Clone, Default)]
pub struct VpcEndpoint {
    pub id: String,
    /// The service's name, such as `com.amazonaws.us-east-1.ecr.api`.
    pub service: String,
    /// The route tables that use a gateway endpoint.
    pub route_tables: Vec<String>,
    /// This field and those below it describe an interface endpoint.
    pub private_dns: bool,
    pub subnets: Vec<String>,
    pub groups: Vec<String>,
}

/// The VPC's DHCP option set, which gives instances their DNS names and servers.
#[derive(Debug, Clone, Default)]
pub struct DhcpOptions {
    pub domain_names: Vec<String>,
    pub name_servers: Vec<String>,
}
