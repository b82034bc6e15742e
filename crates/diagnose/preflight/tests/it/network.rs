//! Faults in routes, security groups, network ACLs and the VPC's DNS.

use joiner_diagnose_preflight::*;
use serde_json::json;

use super::*;

const NO_INTERNET: [&str; 2] = ["ec2-path Failed B4", "ecr-path Failed R1"];

fn net(change: impl FnOnce(&mut NetworkFacts)) -> impl FnOnce(&mut ClassFacts) {
    |it| change(&mut it.account.network)
}

fn default_route(network: &mut NetworkFacts) -> &mut Route {
    &mut known(&mut network.route_tables)[0].routes[1]
}

fn isolated() -> ClassFacts {
    let mut facts = al2023();
    known(&mut facts.account.network.route_tables)[0]
        .routes
        .truncate(1);
    facts
}

#[test]
fn subnets_with_no_way_out() {
    expect(isolated(), |_| {}, &NO_INTERNET);
    expect(
        al2023(),
        net(|it| default_route(it).blackhole = true),
        &NO_INTERNET,
    );
    expect(
        al2023(),
        net(|it| known(&mut it.nat_gateways)[0].available = false),
        &NO_INTERNET,
    );
    expect(
        al2023(),
        net(|it| known(&mut it.nat_gateways)[0].subnet = Some("subnet-a".into())),
        &NO_INTERNET,
    );
    expect(
        al2023(),
        net(|it| known(&mut it.groups)[0].egress = vec![from_range(Traffic::All, "10.0.0.0/8")]),
        &NO_INTERNET,
    );
    let mut public = al2023();
    default_route(&mut public.account.network).target = "igw-1".into();
    expect(public.clone(), |_| {}, &NO_INTERNET);
    let names_the_field = |facts| {
        result(facts, "ec2-path")
            .fix
            .unwrap()
            .contains("associatePublicIPAddress")
    };
    assert_eq!([&public, &isolated()].map(names_the_field), [true, false]);
    expect(
        public,
        |it| spec(it, json!({"associatePublicIPAddress": true})),
        &[],
    );
}

#[test]
fn what_cannot_be_traced_is_not_failed() {
    let open = ["ec2-path NotChecked", "ecr-path NotChecked"];
    expect(
        al2023(),
        net(|it| default_route(it).target = "tgw-1".into()),
        &open,
    );
    expect(
        isolated(),
        net(|it| {
            known(&mut it.route_tables)[0]
                .routes
                .push(route("10.0.0.0/8", "tgw-1"))
        }),
        &open,
    );
    expect(
        al2023(),
        net(|it| known(&mut it.nat_gateways).clear()),
        &open,
    );
    let proxy =
        json!({"userData": "echo HTTPS_PROXY=http://proxy.internal:3128 >> /etc/environment"});
    expect(
        isolated(),
        |it| spec(it, proxy),
        &["ec2-path Warning B4", "ecr-path Warning R1"],
    );
}

#[test]
fn endpoints_stand_in_for_the_internet() {
    let mut facts = isolated();
    let named = |service| VpcEndpoint {
        id: format!("vpce-{service}"),
        service: format!("com.amazonaws.eu-west-1.{service}"),
        ..VpcEndpoint::default()
    };
    let interface = |service| VpcEndpoint {
        private_dns: true,
        subnets: vec!["subnet-a".into()],
        groups: vec!["sg-endpoints".into()],
        ..named(service)
    };
    let network = &mut facts.account.network;
    known(&mut network.endpoints).extend(["ec2", "ecr.api", "ecr.dkr"].map(interface));
    known(&mut network.endpoints).push(VpcEndpoint {
        route_tables: vec!["rtb-main".into()],
        ..named("s3")
    });
    let ingress = vec![from_range(Traffic::Tcp(443..=443), "10.0.0.0/16")];
    known(&mut network.other_groups).push(SecurityGroupFacts {
        id: "sg-endpoints".into(),
        ingress,
        ..SecurityGroupFacts::default()
    });
    expect(facts.clone(), |_| {}, &[]);
    expect(
        facts.clone(),
        net(|it| known(&mut it.endpoints)[0].private_dns = false),
        &NO_INTERNET[..1],
    );
    expect(
        facts.clone(),
        net(|it| known(&mut it.endpoints)[3].route_tables.clear()),
        &NO_INTERNET[1..],
    );
    expect(
        facts,
        net(|it| known(&mut it.other_groups)[1].ingress.clear()),
        &NO_INTERNET,
    );
}

#[test]
fn an_api_server_out_of_reach() {
    let mut closed = al2023();
    known(&mut closed.account.network.other_groups)[0].ingress =
        vec![from_range(Traffic::Tcp(443..=443), "10.0.0.0/20")];
    assert_eq!(findings(&closed), ["api-path Failed K5"]);
    let why = "subnet-b cannot reach the API server: the security group sg-cluster does not allow \
               TCP 443 from the nodes";
    assert_eq!(result(&closed, "api-path").message, why);
    let public_for = |range: &str| {
        let ranges = vec![range.parse().unwrap()];
        |it: &mut ClassFacts| {
            eks(it).private_access = false;
            eks(it).public_ranges = ranges;
        }
    };
    expect(
        al2023(),
        public_for("198.51.100.0/24"),
        &["api-path Failed K5"],
    );
    expect(al2023(), public_for("203.0.113.7/32"), &[]);
}

#[test]
fn acls_are_read_in_order_and_both_ways() {
    let deny = |number, egress, ports, range: &str| {
        let rule = NetworkAclRule {
            number,
            egress,
            allows: false,
            traffic: Traffic::Tcp(ports),
            range: range.parse().unwrap(),
        };
        net(|it| known(&mut it.acls)[0].rules.push(rule))
    };
    let all = [NO_INTERNET[0], "api-path Failed K5", NO_INTERNET[1]];
    expect(al2023(), deny(90, true, 443..=443, "0.0.0.0/0"), &all);
    expect(al2023(), deny(110, true, 443..=443, "0.0.0.0/0"), &[]);
    expect(
        al2023(),
        deny(90, false, 32768..=65535, "0.0.0.0/0"),
        &[all[0], all[1], all[2], "kubelet-port Failed"],
    );
    expect(al2023(), deny(90, false, 0..=65535, "198.51.100.9/32"), &[]);
}

#[test]
fn ports_for_the_kubelet_and_dns() {
    expect(
        al2023(),
        net(|it| drop(known(&mut it.groups)[0].ingress.remove(0))),
        &["kubelet-port Failed"],
    );
    expect(
        al2023(),
        net(|it| known(&mut it.groups)[0].ingress.truncate(2)),
        &["dns-port Warning"],
    );
}

#[test]
fn a_vpc_without_private_names() {
    expect(
        al2023(),
        net(|it| it.dhcp = Ok(DhcpOptions::default())),
        &["vpc-dns Failed A7"],
    );
    expect(
        al2023(),
        net(|it| known(&mut it.dhcp).name_servers.clear()),
        &["vpc-dns Failed A7"],
    );
    expect(
        al2023(),
        net(|it| it.dns_attributes_off = Ok(vec!["enableDnsHostnames"])),
        &["vpc-dns Failed A7"],
    );
    let corporate = || net(|it| known(&mut it.dhcp).domain_names = vec!["corp.example.com".into()]);
    expect(al2023(), corporate(), &[]);
    expect(
        custom(al2(), "#!/bin/bash\n/etc/eks/bootstrap.sh shop\n"),
        corporate(),
        &["vpc-dns Warning A6"],
    );
}
