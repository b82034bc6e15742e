//! Tests what an EC2NodeClass and a NodeClaim put into a launch template and a fleet.

use std::sync::Arc;

use joiner_aws_provider::AwsSettings;
use joiner_model::{CapacityType, Effect, Requirement, Taint};
use joiner_testbed::aws::{StrictAws, Tags};
use serde_json::json;

use crate::support::*;

#[tokio::test]
async fn every_field_of_the_class_reaches_ec2() {
    let account = Account::new();
    account.add_placement_group();
    let ebs = json!({
        "volumeSize": "100G",
        "volumeType": "io2",
        "iops": 4000,
        "throughput": 200,
        "encrypted": true,
        "kmsKeyID": "key",
        "deleteOnTermination": false,
        "snapshotID": "snap-1",
        "volumeInitializationRate": 150,
    });
    let class = class(json!({
        "blockDeviceMappings": [{"deviceName": "/dev/xvdb", "ebs": ebs}],
        "tags": {"team": "a&b <c>"},
        "context": "ctx",
        "metadataOptions": {"httpPutResponseHopLimit": 2},
        "detailedMonitoring": true,
        "associatePublicIPAddress": false,
        "ipPrefixCount": 2,
        "connectionTracking": {"udpTimeout": 45},
        "cpuOptions": {"nestedVirtualization": "enabled"},
        "placementGroupSelector": {"name": "rack"},
        "networkInterfaces": [
            {"networkCardIndex": 0, "deviceIndex": 0, "interfaceType": "interface"},
            {"networkCardIndex": 1, "deviceIndex": 0, "interfaceType": "efa-only"},
        ],
    }));
    // The catalogue would not offer m5.large to a class with EFA, and the strict server does not
    // mind.
    let mut launch = launch_of(
        &account.ready(crate::support::class(json!({}))).await,
        "one",
        &["m5.large"],
        CapacityType::Spot,
    );
    launch.class = Arc::new(account.ready(class).await);
    let claim = Arc::make_mut(&mut launch.claim);
    claim
        .template
        .startup_taints
        .push(Taint::new("example.com/booting", Effect::NoSchedule));
    claim.template.requirements = vec![
        Requirement::equals("karpenter.k8s.aws/instance-tenancy", "dedicated"),
        Requirement::equals("karpenter.k8s.aws/placement-group-partition", "3"),
    ];
    let instance = account.launched(&launch).await;
    let template = account.template_of(&instance);
    assert_params(
        &template,
        &[
            ("ImageId", "ami-0a12023"),
            ("IamInstanceProfile.Name", "node"),
            ("Monitoring.Enabled", "true"),
            ("MetadataOptions.HttpPutResponseHopLimit", "2"),
            ("MetadataOptions.HttpTokens", "required"),
            ("MetadataOptions.InstanceMetadataTags", "disabled"),
            ("CpuOptions.NestedVirtualization", "enabled"),
            ("Placement.GroupId", "pg-01"),
            ("Placement.PartitionNumber", "3"),
            ("Placement.Tenancy", "dedicated"),
            (
                "CapacityReservationSpecification.CapacityReservationPreference",
                "none",
            ),
            ("BlockDeviceMapping.1.DeviceName", "/dev/xvdb"),
            ("NetworkInterface.2.InterfaceType", "efa-only"),
        ],
    );
    assert_params(
        &template.under("BlockDeviceMapping.1.Ebs"),
        &[
            ("VolumeSize", "94"),
            ("VolumeType", "io2"),
            ("Iops", "4000"),
            ("Throughput", "200"),
            ("Encrypted", "true"),
            ("KmsKeyId", "key"),
            ("DeleteOnTermination", "false"),
            ("SnapshotId", "snap-1"),
            ("VolumeInitializationRate", "150"),
        ],
    );
    assert_params(
        &template.under("NetworkInterface.1"),
        &[
            ("SecurityGroupId.1", "sg-01"),
            ("AssociatePublicIpAddress", "false"),
            ("Ipv4PrefixCount", "2"),
            ("ConnectionTrackingSpecification.UdpTimeout", "45"),
        ],
    );
    let data = user_data(&template);
    let parts = [
        "https://eks.example.com",
        "172.20.0.0/16",
        "example.com/booting",
        "karpenter.sh/capacity-type=spot",
    ];
    assert!(parts.iter().all(|part| data.contains(part)), "{data}");

    let fleet = account.last_fleet();
    assert_params(
        &fleet,
        &[
            ("Context", "ctx"),
            ("SpotOptions.AllocationStrategy", "price-capacity-optimized"),
        ],
    );
    let tags = [
        ("eks:eks-cluster-name", "test"),
        ("karpenter.k8s.aws/ec2nodeclass", "default"),
        ("karpenter.sh/nodepool", "default"),
        ("kubernetes.io/cluster/test", "owned"),
        ("team", "a&b <c>"),
    ];
    let mut tags: Tags = tags
        .into_iter()
        .map(|(key, value)| (key.into(), value.into()))
        .collect();
    for kind in ["network-interface", "spot-instances-request"] {
        assert_eq!(template.tag_specifications()[kind], tags);
    }
    tags.insert("karpenter.sh/nodeclaim".into(), "one".into());
    for kind in ["instance", "volume", "fleet"] {
        assert_eq!(fleet.tag_specifications()[kind], tags);
    }
}

#[tokio::test]
async fn each_type_gets_its_own_image_and_claims_share_templates() {
    let account = Account::new();
    let class = account.ready(class(json!({}))).await;
    let before = account.count("ec2:CreateLaunchTemplate");
    let types = ["m6g.large", "m5.large", "c5.large", "g4dn.xlarge"];
    let launches = ["one", "two", "three"]
        .map(|claim| launch_of(&class, claim, &types, CapacityType::OnDemand));
    for instance in
        futures::future::join_all(launches.iter().map(|launch| account.launched(launch))).await
    {
        assert_eq!(
            (instance.instance_type.as_str(), instance.image_id.as_str()),
            ("m6g.large", "ami-0a12023a")
        );
    }
    assert_eq!(account.count("ec2:CreateLaunchTemplate") - before, 3);
    let configurations = account.last_fleet().each("LaunchTemplateConfigs");
    let images: Vec<_> = configurations
        .iter()
        .map(|one| one.get("Overrides.1.ImageId"))
        .collect();
    assert_eq!(images, ["ami-0a12023a", "ami-0a12023", "ami-0a12023d"]);
}

#[tokio::test]
async fn efa_is_attached_only_on_request_and_ipv6_clusters_get_ipv6() {
    const EFA: &str = "vpc.amazonaws.com/efa";
    let account = Account::on(
        StrictAws::alone(REGION),
        AwsSettings {
            cluster_dns: Some("fd00::a".into()),
            ..settings()
        },
    );
    let class = account.ready(class(json!({"ipPrefixCount": 1}))).await;
    for (requested, wanted) in [
        (0, vec![("0", "interface")]),
        (1, vec![("0", "efa"), ("1", "efa")]),
    ] {
        let mut launch = plain_launch(&class, &format!("efa-{requested}"));
        launch.candidates[0].capacity.set(EFA, 2);
        Arc::make_mut(&mut launch.claim)
            .requests
            .set(EFA, requested);
        let interfaces = account
            .template_of(&account.launched(&launch).await)
            .each("NetworkInterface");
        assert_eq!(
            Vec::from_iter(
                interfaces
                    .iter()
                    .map(|one| (one.get("NetworkCardIndex"), one.get("InterfaceType")))
            ),
            wanted
        );
        assert_params(
            &interfaces[0],
            &[
                ("PrimaryIpv6", "true"),
                ("Ipv6PrefixCount", "1"),
                ("Ipv4PrefixCount", ""),
            ],
        );
    }
}

#[tokio::test]
async fn each_kind_of_reservation_is_launched_in_its_own_market() {
    for (changes, target, market) in [
        (json!({}), "on-demand", ""),
        (
            json!({"reservationType": "capacity-block"}),
            "capacity-block",
            "capacity-block",
        ),
        (
            json!({"interruptible": true}),
            "reserved-capacity",
            "interruptible-capacity-reservation",
        ),
    ] {
        let account = Account::new();
        account.reserve("cr-1", 1, changes.clone());
        account.reserve("cr-2", 5, changes);
        let class = account
            .ready(class(
                json!({"capacityReservationSelectorTerms": [{"tags": {"team": "a"}}]}),
            ))
            .await;
        let mut launch = launch_of(&class, "one", &["m5.large"], CapacityType::Reserved);
        launch.candidates[0].offerings[1]
            .reservation
            .as_mut()
            .unwrap()
            .free_slots = 5;
        let instance = account.launched(&launch).await;
        assert_eq!(
            (instance.capacity_type, instance.reservation_id.as_deref()),
            (CapacityType::Reserved, Some("cr-2"))
        );
        assert_params(
            &account.last_fleet(),
            &[(
                "TargetCapacitySpecification.DefaultTargetCapacityType",
                target,
            )],
        );
        assert_params(
            &account.template_of(&instance),
            &[
                (
                    "CapacityReservationSpecification.CapacityReservationPreference",
                    "capacity-reservations-only",
                ),
                ("InstanceMarketOptions.MarketType", market),
            ],
        );
        let found = account
            .instances(joiner_model::cloud::CloudCall::FindInstance {
                claim: "one".into(),
            })
            .await;
        assert_eq!(found[0].reservation_id, instance.reservation_id);
    }
}
