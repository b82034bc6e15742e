//! The facts of a healthy EKS cluster, as its usual Terraform module creates it: private subnets, a
//! NAT gateway, and two security groups.

use std::sync::Arc;

use base64::prelude::{BASE64_STANDARD, Engine as _};
use joiner_diagnose_preflight::*;
use joiner_model::preflight::PreflightSubject;
use joiner_model::{InstanceType, NodeClass, NodePool, Resources, Timestamp, keys};
use serde_json::{Value, json};

pub const ENDPOINT: &str = "https://5E1D0A7C.gr7.eu-west-1.eks.amazonaws.com";
pub const ROLE: &str = "arn:aws:iam::111122223333:role/nodes/KarpenterNode";

pub fn day(date: &str) -> Timestamp {
    format!("{date}T00:00:00Z").parse().unwrap()
}

pub fn authority(body: &str) -> String {
    BASE64_STANDARD.encode(format!(
        "-----BEGIN CERTIFICATE-----\n{body}\n-----END CERTIFICATE-----\n"
    ))
}

pub fn allow(actions: &[&str]) -> Value {
    json!({
        "Version": "2012-10-17",
        "Statement": [{"Effect": "Allow", "Action": actions, "Resource": "*"}],
    })
}

pub fn al2023() -> ClassFacts {
    with_image(
        "al2023@latest",
        "amazon-eks-node-al2023-x86_64-standard-1.32-v20260301",
        ("/dev/xvda", 20),
    )
}

pub fn al2() -> ClassFacts {
    with_image(
        "al2@latest",
        "amazon-eks-node-1.32-v20260301",
        ("/dev/xvda", 20),
    )
}

pub fn bottlerocket() -> ClassFacts {
    with_image(
        "bottlerocket@latest",
        "bottlerocket-aws-k8s-1.32-x86_64-v1.55.0-0a1b2c3d",
        ("/dev/xvda", 2),
    )
}

pub fn windows() -> ClassFacts {
    let name = "Windows_Server-2022-English-Core-EKS_Optimized-1.32-2026.03.01";
    let mut facts = with_image("windows2022@latest", name, ("/dev/sda1", 50));
    image(&mut facts).windows = true;
    entry(&mut facts).kind = "EC2_WINDOWS".into();
    class(&mut facts)
        .annotations
        .insert("joiner.sh/boot-logs".into(), "true".into());
    facts
}

/// Makes the class Custom: it selects the same AMI by id, and uses this user data unchanged.
pub fn custom(mut facts: ClassFacts, user_data: &str) -> ClassFacts {
    spec(
        &mut facts,
        json!({
            "amiFamily": "Custom",
            "amiSelectorTerms": [{"id": "ami-1"}],
            "userData": user_data,
        }),
    );
    class(&mut facts).annotations.clear();
    facts
}

pub fn class(facts: &mut ClassFacts) -> &mut NodeClass {
    Arc::make_mut(&mut facts.subject.class)
}

pub fn pool(facts: &mut ClassFacts) -> &mut NodePool {
    Arc::make_mut(&mut facts.subject.pools[0])
}

pub fn spec(facts: &mut ClassFacts, changes: Value) {
    let mut spec = serde_json::to_value(&facts.subject.class.spec).unwrap();
    spec.as_object_mut()
        .unwrap()
        .extend(changes.as_object().unwrap().clone());
    class(facts).spec = serde_json::from_value(spec).unwrap();
}

pub fn known<T>(fact: &mut Fact<T>) -> &mut T {
    fact.as_mut().unwrap()
}

pub fn eks(facts: &mut ClassFacts) -> &mut EksCluster {
    known(&mut facts.account.eks).as_mut().unwrap()
}

pub fn image(facts: &mut ClassFacts) -> &mut ImageFacts {
    &mut known(&mut facts.account.images).as_mut().unwrap()[0]
}

pub fn entry(facts: &mut ClassFacts) -> &mut AccessEntryFacts {
    known(&mut facts.account.access_entry).as_mut().unwrap()
}

pub fn role(account: &mut AccountFacts) -> &mut RoleFacts {
    let NodeIdentity::Role(role) = known(&mut account.identity) else {
        panic!("no role")
    };
    role
}

pub fn object(kind: &str, name: &str, mut rest: Value) -> Value {
    rest["kind"] = kind.into();
    rest["metadata"]["name"] = name.into();
    rest
}

/// Replaces the cluster's objects of this kind, or the one with this name.
pub fn put(facts: &mut ClassFacts, objects: &[Value]) {
    let query = ObjectQuery::ALL
        .into_iter()
        .find(|query| query.holds(&objects[0]))
        .unwrap();
    facts.cluster.insert(query, Ok(objects.to_vec()));
}

pub fn daemon_set(name: &str, host_path: &str, tolerations: Value) -> Value {
    let pod = json!({
        "tolerations": tolerations,
        "volumes": [{"name": "host", "hostPath": {"path": host_path}}],
    });
    object(
        "DaemonSet",
        name,
        json!({"spec": {"template": {"spec": pod}}}),
    )
}

pub fn vpc_cni() -> Value {
    daemon_set(
        "aws-node",
        "/etc/cni/net.d",
        json!([{"operator": "Exists"}]),
    )
}

fn with_image(alias: &str, name: &str, (device, size): (&str, i64)) -> ClassFacts {
    let spec = json!({"role": "KarpenterNode", "amiSelectorTerms": [{"alias": alias}]});
    let class = NodeClass {
        name: "default".into(),
        spec: serde_json::from_value(spec).unwrap(),
        ..Default::default()
    };
    let machine = |(name, gibibytes): (&str, i64)| {
        let capacity = Resources {
            cpu: 2000,
            memory: gibibytes << 30,
            ephemeral_storage: 20 << 30,
            ..Resources::default()
        };
        let labels = [(keys::INSTANCE_TYPE.into(), name.into())].into();
        InstanceType {
            name: name.into(),
            labels,
            allocatable: capacity.clone(),
            capacity,
            ..Default::default()
        }
    };
    let subject = PreflightSubject {
        class: Arc::new(class),
        pools: vec![Arc::new(NodePool {
            name: "general".into(),
            ..Default::default()
        })],
        types: Arc::new([("t3.small", 2), ("m5.large", 8)].map(machine).into()),
    };
    let cluster_settings = ClusterSettings {
        cluster_name: Some("shop".into()),
        endpoint: Some(ENDPOINT.into()),
        ca_bundle: Some(authority("MIIDBTCC\nAe2gAwIB")),
        service_cidr: Some("172.20.0.0/16".into()),
        dns_ip: Some("172.20.0.10".into()),
        kubernetes_version: Some("1.32".into()),
    };
    let image = ImageFacts {
        id: "ami-1".into(),
        name: name.into(),
        from_amazon: true,
        created: Some(day("2026-03-01")),
        root: Some((device.into(), size)),
        ..ImageFacts::default()
    };
    let mut facts = ClassFacts {
        subject,
        now: day("2026-04-01"),
        cluster_settings,
        cluster: ClusterFacts::default(),
        account: account(image),
    };
    ObjectQuery::ALL
        .into_iter()
        .for_each(|query| facts.cluster.insert(query, Ok(Vec::new())));
    put(
        &mut facts,
        &[
            vpc_cni(),
            daemon_set(
                "kube-proxy",
                "/run/xtables.lock",
                json!([{"operator": "Exists"}]),
            ),
        ],
    );
    put(
        &mut facts,
        &[object(
            "ConfigMap",
            "amazon-vpc-cni",
            json!({"data": {"enable-windows-ipam": "true"}}),
        )],
    );
    facts
}

fn account(image: ImageFacts) -> AccountFacts {
    let eks = EksCluster {
        endpoint: ENDPOINT.into(),
        ca_bundle: authority("MIIDBTCCAe2gAwIB"),
        service_cidr: "172.20.0.0/16".into(),
        has_access_entries: true,
        reads_aws_auth: true,
        subnets: vec!["subnet-a".into(), "subnet-b".into()],
        security_groups: vec!["sg-cluster".into()],
        private_access: true,
        public_ranges: vec!["0.0.0.0/0".parse().unwrap()],
        ..EksCluster::default()
    };
    let documents = vec![
        allow(&[
            "ecr:GetAuthorizationToken",
            "ecr:BatchGetImage",
            "ecr:GetDownloadUrlForLayer",
        ]),
        allow(&[
            "ec2:AssignPrivateIpAddresses",
            "ec2:AttachNetworkInterface",
            "ec2:Describe*",
        ]),
        json!({
            "Statement": {
                "Effect": "Allow",
                "Action": "logs:*",
                "Resource": "arn:aws:logs:eu-west-1:111122223333:log-group:/aws/containerinsights/shop/*",
            },
        }),
    ];
    let trust = json!({
        "Statement": [
            {
                "Effect": "Allow",
                "Principal": {"Service": "ec2.amazonaws.com"},
                "Action": "sts:AssumeRole",
            }
        ],
    });
    let role = RoleFacts {
        arn: ROLE.into(),
        created: day("2025-01-01"),
        trust,
        policies: Ok(RolePolicies {
            documents,
            boundary: None,
        }),
    };
    AccountFacts {
        region: "eu-west-1".into(),
        eks: Ok(Some(eks)),
        images: Ok(Ok(vec![image])),
        identity: Ok(NodeIdentity::Role(role)),
        access_entry: Ok(Some(AccessEntryFacts {
            kind: "EC2_LINUX".into(),
            created: day("2025-01-02"),
        })),
        cni_has_pod_identity: Ok(false),
        has_spot_role: Ok(true),
        keys: Ok(Vec::new()),
        controller: Err(UnknownFact::new("not known")),
        is_controller: false,
        dry_runs: Ok(vec![("ec2:RunInstances", Ok(()))]),
        network: network(),
    }
}

pub fn route(destination: &str, target: &str) -> Route {
    Route {
        destination: destination.parse().ok(),
        target: target.into(),
        blackhole: false,
    }
}

pub fn from_group(traffic: Traffic, group: &str) -> SecurityGroupRule {
    SecurityGroupRule {
        traffic,
        groups: vec![group.into()],
        ..SecurityGroupRule::default()
    }
}

pub fn from_range(traffic: Traffic, range: &str) -> SecurityGroupRule {
    SecurityGroupRule {
        traffic,
        ranges: vec![range.parse().unwrap()],
        ..SecurityGroupRule::default()
    }
}

fn network() -> NetworkFacts {
    let subnet = |(letter, third): (&str, u8)| SubnetFacts {
        id: format!("subnet-{letter}"),
        vpc: "vpc-1".into(),
        zone: format!("eu-west-1{letter}"),
        range: format!("10.0.{third}.0/20").parse().ok(),
        free_addresses: 4000,
        gives_public_address: false,
    };
    let all = [("a", 0), ("b", 16), ("public", 32)].map(subnet);
    let group = |id: &str, ingress| SecurityGroupFacts {
        id: id.into(),
        vpc: "vpc-1".into(),
        ingress,
        egress: vec![from_range(Traffic::All, "0.0.0.0/0")],
    };
    let of_nodes = vec![
        from_group(Traffic::Tcp(10250..=10250), "sg-cluster"),
        from_group(Traffic::Tcp(53..=53), "sg-nodes"),
        from_group(Traffic::Udp(53..=53), "sg-nodes"),
    ];
    let table = |id: &str, subnets: Vec<String>, target| RouteTable {
        id: id.into(),
        main: subnets.is_empty(),
        subnets,
        routes: vec![route("10.0.0.0/16", "local"), route("0.0.0.0/0", target)],
    };
    let open = |egress| NetworkAclRule {
        number: 100,
        egress,
        allows: true,
        ..NetworkAclRule::default()
    };
    let acl = |subnet: &SubnetFacts| NetworkAcl {
        id: format!("acl-{}", subnet.id),
        subnets: vec![subnet.id.clone()],
        rules: vec![open(true), open(false)],
    };
    let nat = NatGateway {
        id: "nat-1".into(),
        available: true,
        subnet: Some("subnet-public".into()),
        addresses: vec![[203, 0, 113, 7].into()],
    };
    NetworkFacts {
        subnets: Ok(all[..2].to_vec()),
        groups: Ok(vec![group("sg-nodes", of_nodes)]),
        other_groups: Ok(vec![group(
            "sg-cluster",
            vec![from_group(Traffic::Tcp(443..=443), "sg-nodes")],
        )]),
        route_tables: Ok(vec![
            table("rtb-main", Vec::new(), "nat-1"),
            table("rtb-public", vec!["subnet-public".into()], "igw-1"),
        ]),
        acls: Ok(all.iter().map(acl).collect()),
        vpc_subnets: Ok(all.into()),
        nat_gateways: Ok(vec![nat]),
        endpoints: Ok(Vec::new()),
        dhcp: Ok(DhcpOptions {
            domain_names: vec!["eu-west-1.compute.internal".into()],
            name_servers: vec!["AmazonProvidedDNS".into()],
        }),
        dns_attributes_off: Ok(Vec::new()),
    }
}
