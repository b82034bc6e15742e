//! What EC2 says about the network that a class launches into. Only IPv4 is traced.

use std::net::Ipv4Addr;
use std::ops::RangeInclusive;

use ipnet::Ipv4Net;

use crate::{Fact, UnknownFact};

#[derive(Debug, Clone)]
pub struct NetworkFacts {
    /// Those that the class selects.
    pub subnets: Fact<Vec<SubnetFacts>>,
    pub groups: Fact<Vec<SecurityGroupFacts>>,
    /// Every subnet of the VPC, which is that of the class's first subnet.
    pub vpc_subnets: Fact<Vec<SubnetFacts>>,
    /// Those of the control plane and of the VPC's endpoints.
    pub other_groups: Fact<Vec<SecurityGroupFacts>>,
    pub route_tables: Fact<Vec<RouteTable>>,
    pub acls: Fact<Vec<NetworkAcl>>,
    pub nat_gateways: Fact<Vec<NatGateway>>,
    /// Those that are available.
    pub endpoints: Fact<Vec<VpcEndpoint>>,
    pub dhcp: Fact<DhcpOptions>,
    /// Those of `enableDnsSupport` and `enableDnsHostnames` that are off.
    pub dns_attributes_off: Fact<Vec<&'static str>>,
}

impl NetworkFacts {
    pub fn unknown(gap: &UnknownFact) -> Self {
        Self {
            subnets: Err(gap.into()),
            groups: Err(gap.into()),
            vpc_subnets: Err(gap.into()),
            other_groups: Err(gap.into()),
            route_tables: Err(gap.into()),
            acls: Err(gap.into()),
            nat_gateways: Err(gap.into()),
            endpoints: Err(gap.into()),
            dhcp: Err(gap.into()),
            dns_attributes_off: Err(gap.into()),
        }
    }
}

#[derive(Debug, Clone, Default)]
pub struct SubnetFacts {
    pub id: String,
    pub vpc: String,
    pub zone: String,
    /// `None` if it has only IPv6.
    pub range: Option<Ipv4Net>,
    pub free_addresses: i64,
    pub gives_public_address: bool,
}

#[derive(Debug, Clone, Default)]
pub struct SecurityGroupFacts {
    pub id: String,
    pub vpc: String,
    pub ingress: Vec<SecurityGroupRule>,
    pub egress: Vec<SecurityGroupRule>,
}

#[derive(Debug, Clone, Default)]
pub struct SecurityGroupRule {
    pub traffic: Traffic,
    pub ranges: Vec<Ipv4Net>,
    pub groups: Vec<String>,
    pub has_prefix_list: bool,
}

#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub enum Traffic {
    #[default]
    All,
    Tcp(RangeInclusive<i32>),
    Udp(RangeInclusive<i32>),
    Other,
}

#[derive(Debug, Clone, Default)]
pub struct NetworkAcl {
    pub id: String,
    pub subnets: Vec<String>,
    pub rules: Vec<NetworkAclRule>,
}

#[derive(Debug, Clone, Default)]
pub struct NetworkAclRule {
    pub number: i32,
    pub egress: bool,
    pub allows: bool,
    pub traffic: Traffic,
    pub range: Ipv4Net,
}

#[derive(Debug, Clone, Default)]
pub struct RouteTable {
    pub id: String,
    /// It serves the subnets that have no table of their own.
    pub main: bool,
    pub subnets: Vec<String>,
    pub routes: Vec<Route>,
}

#[derive(Debug, Clone, Default)]
pub struct Route {
    /// `None` for a prefix list.
    pub destination: Option<Ipv4Net>,
    /// `local`, or an id such as `igw-1`, `nat-1` or `tgw-1`.
    pub target: String,
    pub blackhole: bool,
}

#[derive(Debug, Clone, Default)]
pub struct NatGateway {
    pub id: String,
    pub available: bool,
    /// `None` for a regional one.
    pub subnet: Option<String>,
    /// Empty for a private one.
    pub addresses: Vec<Ipv4Addr>,
}

#[derive(Debug, Clone, Default)]
pub struct VpcEndpoint {
    pub id: String,
    /// Such as `com.amazonaws.us-east-1.ecr.api`.
    pub service: String,
    /// Of a gateway endpoint.
    pub route_tables: Vec<String>,
    /// The rest are of an interface endpoint.
    pub private_dns: bool,
    pub subnets: Vec<String>,
    pub groups: Vec<String>,
}

#[derive(Debug, Clone, Default)]
pub struct DhcpOptions {
    pub domain_names: Vec<String>,
    pub name_servers: Vec<String>,
}
