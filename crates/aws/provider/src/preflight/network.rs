//! Reads the VPC that an EC2NodeClass launches into, for the preflight checks.

use aws_sdk_ec2::types::{
    self as ec2, Filter, NatGatewayState, RouteState, RuleAction, VpcAttributeName,
};
use joiner_diagnose_preflight::{
    DhcpOptions, EksCluster, Fact, NatGateway, NetworkAcl, NetworkAclRule, NetworkFacts, Route,
    RouteTable, SecurityGroupFacts, SecurityGroupRule, SubnetFacts, Traffic, UnknownFact,
    VpcEndpoint,
};
use joiner_model::NodeClass;

use super::gap;
use crate::Aws;
use crate::error::Result;
use crate::tags::filter;

fn converted<A, B>(found: Result<Vec<A>>, convert: impl Fn(A) -> B) -> Fact<Vec<B>> {
    Ok(found.map_err(gap)?.into_iter().map(convert).collect())
}

impl Aws {
    pub(super) async fn network(
        &self,
        class: &NodeClass,
        eks: Option<&EksCluster>,
    ) -> NetworkFacts {
        let (subnets, groups) =
            tokio::join!(self.selected_subnets(class), self.selected_groups(class));
        let subnets = converted(subnets, subnet);
        let groups = converted(groups, group);
        let first = subnets
            .as_ref()
            .map(|all| all.first())
            .map_err(UnknownFact::from);
        let vpc = match first
            .and_then(|first| first.ok_or_else(|| UnknownFact::new("the class selects no subnet")))
        {
            Ok(first) => first.vpc.clone(),
            Err(gap) => {
                return NetworkFacts {
                    subnets,
                    groups,
                    ..NetworkFacts::unknown(&gap)
                };
            }
        };
        let in_vpc = filter("vpc-id", [&vpc]);
        let (vpc_subnets, route_tables, acls, nat_gateways, endpoints, dhcp, dns_attributes_off) = tokio::join!(
            self.describe_subnets(vec![in_vpc.clone()]),
            self.route_tables(&in_vpc),
            self.acls(&in_vpc),
            self.nat_gateways(&in_vpc),
            self.endpoints(&in_vpc),
            self.dhcp(&vpc),
            self.dns_attributes_off(&vpc),
        );
        let of_endpoints = endpoints
            .iter()
            .flatten()
            .flat_map(|endpoint| &endpoint.groups);
        let others: std::collections::BTreeSet<_> = eks
            .iter()
            .flat_map(|eks| &eks.security_groups)
            .chain(of_endpoints)
            .collect();
        let other_groups = match others.is_empty() {
            true => Ok(Vec::new()),
            false => converted(
                self.describe_groups(vec![filter("group-id", others)]).await,
                group,
            ),
        };
        NetworkFacts {
            subnets,
            groups,
            vpc_subnets: converted(vpc_subnets, subnet),
            other_groups,
            route_tables,
            acls,
            nat_gateways,
            endpoints,
            dhcp,
            dns_attributes_off: dns_attributes_off.map_err(gap),
        }
    }

    async fn route_tables(&self, in_vpc: &Filter) -> Fact<Vec<RouteTable>> {
        let page = |token| {
            self.session
                .ec2
                .describe_route_tables()
                .filters(in_vpc.clone())
                .set_next_token(token)
                .send()
        };
        let found = self.session.list("ec2:DescribeRouteTables", page, |page| {
            (page.route_tables, page.next_token)
        });
        converted(found.await, |table| RouteTable {
            main: table
                .associations()
                .iter()
                .any(|association| association.main == Some(true)),
            subnets: table
                .associations()
                .iter()
                .filter_map(|association| association.subnet_id.clone())
                .collect(),
            routes: table
                .routes
                .into_iter()
                .flatten()
                .filter_map(route)
                .collect(),
            id: table.route_table_id.unwrap_or_default(),
        })
    }

    async fn acls(&self, in_vpc: &Filter) -> Fact<Vec<NetworkAcl>> {
        let page = |token| {
            self.session
                .ec2
                .describe_network_acls()
                .filters(in_vpc.clone())
                .set_next_token(token)
                .send()
        };
        let found = self.session.list("ec2:DescribeNetworkAcls", page, |page| {
            (page.network_acls, page.next_token)
        });
        converted(found.await, |acl| NetworkAcl {
            subnets: acl
                .associations()
                .iter()
                .filter_map(|association| association.subnet_id.clone())
                .collect(),
            rules: acl.entries().iter().filter_map(acl_rule).collect(),
            id: acl.network_acl_id.unwrap_or_default(),
        })
    }

    async fn nat_gateways(&self, in_vpc: &Filter) -> Fact<Vec<NatGateway>> {
        let page = |token| {
            self.session
                .ec2
                .describe_nat_gateways()
                .filter(in_vpc.clone())
                .set_next_token(token)
                .send()
        };
        let found = self.session.list("ec2:DescribeNatGateways", page, |page| {
            (page.nat_gateways, page.next_token)
        });
        converted(found.await, |nat| NatGateway {
            addresses: nat
                .nat_gateway_addresses()
                .iter()
                .filter_map(|it| it.public_ip()?.parse().ok())
                .collect(),
            available: nat.state == Some(NatGatewayState::Available),
            subnet: nat.subnet_id,
            id: nat.nat_gateway_id.unwrap_or_default(),
        })
    }

    async fn endpoints(&self, in_vpc: &Filter) -> Fact<Vec<VpcEndpoint>> {
        let page = |token| {
            self.session
                .ec2
                .describe_vpc_endpoints()
                .filters(in_vpc.clone())
                .set_next_token(token)
                .send()
        };
        let found = self.session.list("ec2:DescribeVpcEndpoints", page, |page| {
            (page.vpc_endpoints, page.next_token)
        });
        let mut found = found.await.map_err(gap)?;
        // EC2 sends this state in lower case, although the SDK's enum has it capitalised.
        found.retain(|endpoint| {
            endpoint
                .state()
                .is_some_and(|it| it.as_str().eq_ignore_ascii_case("available"))
        });
        converted(Ok(found), |endpoint| {
            let is_inbound_only = endpoint
                .dns_options()
                .and_then(|it| it.private_dns_only_for_inbound_resolver_endpoint);
            let is_interface = endpoint.vpc_endpoint_type == Some(ec2::VpcEndpointType::Interface);
            VpcEndpoint {
                private_dns: is_interface
                    && endpoint.private_dns_enabled == Some(true)
                    && is_inbound_only != Some(true),
                groups: endpoint
                    .groups()
                    .iter()
                    .filter_map(|group| group.group_id.clone())
                    .collect(),
                id: endpoint.vpc_endpoint_id.unwrap_or_default(),
                service: endpoint.service_name.unwrap_or_default(),
                route_tables: endpoint.route_table_ids.unwrap_or_default(),
                subnets: endpoint.subnet_ids.unwrap_or_default(),
            }
        })
    }

    async fn dhcp(&self, vpc: &str) -> Fact<DhcpOptions> {
        let session = &self.session;
        let ec2 = &self.session.ec2;
        let vpcs = session
            .send("ec2:DescribeVpcs", || {
                ec2.describe_vpcs().vpc_ids(vpc).send()
            })
            .await
            .map_err(gap)?;
        let id = vpcs.vpcs().first().and_then(ec2::Vpc::dhcp_options_id);
        let id = id.ok_or_else(|| UnknownFact::new(format!("EC2 does not show {vpc}")))?;
        // This id is how EC2 says that the VPC has no DHCP options.
        if id == "default" {
            return Ok(DhcpOptions::default());
        }
        let request = || ec2.describe_dhcp_options().dhcp_options_ids(id).send();
        let sets = session
            .send("ec2:DescribeDhcpOptions", request)
            .await
            .map_err(gap)?;
        let set = sets
            .dhcp_options()
            .first()
            .ok_or_else(|| UnknownFact::new(format!("EC2 does not show {id}")))?;
        let values = |key| {
            let options = set
                .dhcp_configurations()
                .iter()
                .filter(|option| option.key() == Some(key));
            options
                .flat_map(|option| option.values())
                .filter_map(|value| value.value.clone())
                .collect()
        };
        Ok(DhcpOptions {
            domain_names: values("domain-name"),
            name_servers: values("domain-name-servers"),
        })
    }

    async fn dns_attributes_off(&self, vpc: &str) -> Result<Vec<&'static str>> {
        let mut off = Vec::new();
        for name in ["enableDnsSupport", "enableDnsHostnames"] {
            let request = self
                .session
                .ec2
                .describe_vpc_attribute()
                .vpc_id(vpc)
                .attribute(VpcAttributeName::from(name));
            let found = self
                .session
                .send("ec2:DescribeVpcAttribute", || request.clone().send())
                .await?;
            let value = found
                .enable_dns_support
                .or(found.enable_dns_hostnames)
                .and_then(|attribute| attribute.value);
            off.extend((value == Some(false)).then_some(name));
        }
        Ok(off)
    }
}

fn subnet(subnet: ec2::Subnet) -> SubnetFacts {
    SubnetFacts {
        range: subnet.cidr_block().and_then(|range| range.parse().ok()),
        id: subnet.subnet_id.unwrap_or_default(),
        vpc: subnet.vpc_id.unwrap_or_default(),
        zone: subnet.availability_zone.unwrap_or_default(),
        free_addresses: subnet.available_ip_address_count.unwrap_or_default().into(),
        gives_public_address: subnet.map_public_ip_on_launch == Some(true),
    }
}

fn group(group: ec2::SecurityGroup) -> SecurityGroupFacts {
    let rule = |rule: &ec2::IpPermission| SecurityGroupRule {
        traffic: traffic(rule.ip_protocol(), rule.from_port, rule.to_port),
        ranges: rule
            .ip_ranges()
            .iter()
            .filter_map(|range| range.cidr_ip()?.parse().ok())
            .collect(),
        groups: rule
            .user_id_group_pairs()
            .iter()
            .filter_map(|pair| pair.group_id.clone())
            .collect(),
        has_prefix_list: !rule.prefix_list_ids().is_empty(),
    };
    SecurityGroupFacts {
        ingress: group.ip_permissions().iter().map(rule).collect(),
        egress: group.ip_permissions_egress().iter().map(rule).collect(),
        id: group.group_id.unwrap_or_default(),
        vpc: group.vpc_id.unwrap_or_default(),
    }
}

fn traffic(protocol: Option<&str>, from: Option<i32>, to: Option<i32>) -> Traffic {
    let ports = from.unwrap_or(0)..=to.unwrap_or(65535);
    match protocol {
        Some("-1") => Traffic::All,
        Some("tcp" | "6") => Traffic::Tcp(ports),
        Some("udp" | "17") => Traffic::Udp(ports),
        _ => Traffic::Other,
    }
}

fn acl_rule(entry: &ec2::NetworkAclEntry) -> Option<NetworkAclRule> {
    let ports = entry.port_range();
    Some(NetworkAclRule {
        number: entry.rule_number?,
        egress: entry.egress == Some(true),
        allows: entry.rule_action == Some(RuleAction::Allow),
        traffic: traffic(
            entry.protocol(),
            ports.and_then(|it| it.from),
            ports.and_then(|it| it.to),
        ),
        range: entry.cidr_block()?.parse().ok()?,
    })
}

fn route(route: ec2::Route) -> Option<Route> {
    let targets = [
        route.nat_gateway_id,
        route.gateway_id,
        route.transit_gateway_id,
        route.vpc_peering_connection_id,
        route.network_interface_id,
        route.instance_id,
        route.local_gateway_id,
        route.carrier_gateway_id,
        route.core_network_arn,
    ];
    route.destination_ipv6_cidr_block.is_none().then(|| Route {
        destination: route
            .destination_cidr_block
            .and_then(|range| range.parse().ok()),
        target: targets
            .into_iter()
            .flatten()
            .next()
            .unwrap_or_else(|| "another network".to_owned()),
        blackhole: route.state == Some(RouteState::Blackhole),
    })
}
