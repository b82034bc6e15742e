//! The capacity, labels and offerings that a node class gives each instance type.

use joiner_catalog::{
    DiscoveredCapacity, InstanceTypeInputs, built_in, depends_on_pool, instance_types,
};
use joiner_model::*;
use serde_json::{Value, json};

const MIB: i64 = 1 << 20;
const GIB: i64 = 1 << 30;

fn class(spec: Value) -> NodeClass {
    NodeClass {
        name: "default".into(),
        spec: serde_json::from_value(spec).unwrap(),
        ..NodeClass::default()
    }
}

fn resolved(name: &str, class: &NodeClass, inputs: &InstanceTypeInputs) -> Option<InstanceType> {
    let mut catalog = built_in("us-east-1").unwrap();
    catalog.types.retain(|entry| entry.name == name);
    assert_eq!(catalog.types.len(), 1, "{name}");
    instance_types(&catalog, class, inputs).pop()
}

fn instance_type(name: &str, spec: Value) -> InstanceType {
    resolved(
        name,
        &class(spec),
        &InstanceTypeInputs::new(&Settings::default()),
    )
    .unwrap()
}

/// Returns a type's allocatable as pods, millicores, MiB of memory and MiB of storage.
fn room(name: &str, spec: Value) -> [i64; 4] {
    let room = instance_type(name, spec).allocatable;
    [
        room.pods,
        room.cpu,
        room.memory / MIB,
        room.ephemeral_storage / MIB,
    ]
}

#[test]
fn allocatable_follows_the_image_family() {
    let dense = json!({"maxPods": 110, "podsPerCore": 50});
    assert_eq!(room("m5.large", json!({})), [29, 1930, 6903, 17 << 10]);
    assert_eq!(room("m6g.large", json!({})), [29, 1930, 6844, 17 << 10]);
    assert_eq!(
        room("m5.large", json!({"kubelet": dense})),
        [100, 1930, 6903, 17 << 10]
    );
    assert_eq!(
        room(
            "m5.large",
            json!({"kubelet": dense, "amiFamily": "Bottlerocket"})
        ),
        [110, 1930, 6012, 17 << 10]
    );
    assert_eq!(
        room("m5.large", json!({"amiFamily": "Windows2022"})),
        [110, 1930, 6012, 44 << 10]
    );
}

#[test]
fn kubelet_settings_override_key_by_key() {
    let kubelet = json!({
        "kubeReserved": {"cpu": "200m"},
        "systemReserved": {"memory": "100Mi", "ephemeral-storage": "1Gi"},
        "evictionHard": {"memory.available": "500Mi", "nodefs.available": "100%"},
    });
    assert_eq!(
        room("m5.large", json!({"kubelet": kubelet})),
        [29, 1800, 6403, 18 << 10]
    );
    assert_eq!(
        room(
            "m5.large",
            json!({
                "kubelet": {"kubeReserved": {"memory": "7Ei"}, "systemReserved": {"memory": "7Ei"}},
            })
        )[2],
        0
    );
    let settings = Settings {
        reserved_enis: 1,
        ..Settings::default()
    };
    let fewer = resolved(
        "m5.large",
        &class(json!({})),
        &InstanceTypeInputs::new(&settings),
    )
    .unwrap()
    .allocatable;
    assert_eq!((fewer.pods, fewer.memory / MIB), (20, 6903));
}

#[test]
fn storage_is_the_disk_that_pods_use() {
    let disks = json!([
        {"deviceName": "/dev/xvda", "ebs": {"volumeSize": "10Gi"}},
        {"deviceName": "/dev/xvdb", "ebs": {"volumeSize": "100Gi"}},
    ]);
    let storage = |name, spec| instance_type(name, spec).capacity.ephemeral_storage;
    assert_eq!(
        storage("m5.large", json!({"blockDeviceMappings": disks})),
        10 * GIB
    );
    assert_eq!(
        storage(
            "m5.large",
            json!({"blockDeviceMappings": disks, "amiFamily": "Bottlerocket"})
        ),
        100 * GIB
    );
    assert_eq!(
        storage("m5d.large", json!({"instanceStorePolicy": "RAID0"})),
        75_000_000_000
    );
    assert_eq!(
        storage("m5.large", json!({"instanceStorePolicy": "RAID0"})),
        20 * GIB
    );
}

#[test]
fn labels_and_devices_describe_the_type() {
    let label = |name, key: &str| {
        instance_type(name, json!({}))
            .labels
            .get(&format!("{}{key}", keys::INSTANCE_PREFIX))
            .cloned()
            .unwrap_or_default()
    };
    assert_eq!(
        [
            "category",
            "generation",
            "gpu-name",
            "gpu-memory",
            "network-bandwidth"
        ]
        .map(|key| label("g5.xlarge", key)),
        ["g", "5", "a10g", "22888", "2500"]
    );
    assert_eq!(
        ["category", "generation", "hypervisor"].map(|key| label("u-6tb1.56xlarge", key)),
        ["u", "1", "nitro"]
    );
    assert_eq!(
        [
            label("m5.metal", "hypervisor"),
            label("m7i-flex.large", "capability-flex")
        ],
        ["", "true"]
    );
    let count = |name, resource| instance_type(name, json!({})).allocatable.get(resource);
    assert_eq!(
        [
            count("g5.12xlarge", keys::NVIDIA_GPU),
            count("inf2.xlarge", "aws.amazon.com/neuroncore"),
            count("p5.48xlarge", "vpc.amazonaws.com/efa")
        ],
        [4, 2, 32]
    );
    assert_eq!(
        ["m5.large", "t3.large"].map(|name| count(name, "vpc.amazonaws.com/pod-eni")),
        [9, 0]
    );
    assert_eq!(
        ["m5.large", "m7i.large"]
            .map(|name| instance_type(name, json!({})).volume_limits[keys::EBS_DRIVER]),
        [25, 31]
    );
    assert_eq!(
        instance_type("t4g.large", json!({})).burst,
        Some(Burst {
            baseline_millicores: 600,
            surcharge: 0.04
        })
    );
    assert_eq!(instance_type("trn1.2xlarge", json!({})).burst, None);
}

#[test]
fn a_class_launches_only_what_it_can_run_on() {
    let offered = |name, spec| {
        resolved(
            name,
            &class(spec),
            &InstanceTypeInputs::new(&Settings::default()),
        )
        .is_some()
    };
    let windows = instance_type("m5.large", json!({"amiFamily": "Windows2022"}));
    assert_eq!(
        (
            windows.allocatable.get(keys::WINDOWS_ADDRESS),
            &*windows.labels[keys::WINDOWS_BUILD]
        ),
        (9, "10.0.20348")
    );
    assert!(!offered("m6g.large", json!({"amiFamily": "Windows2022"})));
    assert!(!offered(
        "m5.large",
        json!({"cpuOptions": {"nestedVirtualization": "enabled"}})
    ));
    let efa = json!({
        "networkInterfaces": [
            {"networkCardIndex": 1, "deviceIndex": 0, "interfaceType": "efa-only"}
        ],
    });
    assert_eq!(
        [
            offered("m5.large", efa.clone()),
            offered("p5.48xlarge", efa)
        ],
        [false, true]
    );
}

#[test]
fn the_status_decides_zones_images_and_reservations() {
    let status = json!({
        "subnets": [{"id": "subnet-1", "zone": "us-east-1a", "zoneID": "use1-az9"}],
        "amis": [
            {
                "id": "ami-1",
                "requirements": [{"key": keys::ARCH, "operator": "In", "values": ["amd64"]}],
            }
        ],
        "capacityReservations": [
            {
                "id": "cr-1",
                "availabilityZone": "us-east-1a",
                "instanceType": "m5.large",
                "ownerID": "111122223333",
                "instanceMatchCriteria": "open",
                "state": "active",
            },
            {
                "id": "cr-2",
                "availabilityZone": "us-east-1a",
                "instanceType": "m5.large",
                "ownerID": "111122223333",
                "instanceMatchCriteria": "open",
                "state": "expiring",
            },
        ],
    });
    let class = NodeClass {
        status: serde_json::from_value(status).unwrap(),
        ..NodeClass::default()
    };
    let settings = Settings::default();
    let offerings = resolved("m5.large", &class, &InstanceTypeInputs::new(&settings))
        .unwrap()
        .offerings;
    let kinds: Vec<_> = offerings
        .iter()
        .map(|offering| offering.capacity_type.as_str())
        .collect();
    assert_eq!(kinds, ["on-demand", "spot", "reserved"]);
    assert!(
        offerings
            .iter()
            .all(|offering| offering.zone_id.as_deref() == Some("use1-az9"))
            && offerings[2].price < 1e-7
    );
    assert_eq!(
        resolved("m6g.large", &class, &InstanceTypeInputs::new(&settings)),
        None
    );
}

#[test]
fn the_heaviest_overlay_that_selects_an_offering_sets_its_price() {
    let overlay = |weight, key, value, price| NodeOverlay {
        weight,
        selector: Selector(vec![Requirement::equals(key, value)]),
        price: Some(price),
        ..NodeOverlay::default()
    };
    let mut overlays = [
        overlay(2, keys::CAPACITY_TYPE, "spot", PriceChange::Percent(-50.0)),
        overlay(1, keys::NODE_POOL, "p", PriceChange::Add(-1.0)),
    ];
    overlays[1].capacity.set("example.com/fuse", 2);
    assert!(depends_on_pool(&overlays) && !depends_on_pool(&overlays[..1]));
    let settings = Settings::default();
    let pool = NodePool {
        name: "p".into(),
        ..NodePool::default()
    };
    for (pool, on_demand, fuses) in [(None, 0.096, 0), (Some(&pool), 0.0, 2)] {
        let instance_type = resolved(
            "m5.large",
            &class(json!({})),
            &InstanceTypeInputs {
                overlays: &overlays,
                pool,
                ..InstanceTypeInputs::new(&settings)
            },
        )
        .unwrap();
        assert_eq!(
            (
                instance_type.offerings[0].price,
                instance_type.offerings[1].price,
                instance_type.allocatable.get("example.com/fuse")
            ),
            (on_demand, 0.048, fuses)
        );
    }
}

#[test]
fn the_lowest_size_seen_replaces_the_estimate_until_the_class_changes() {
    let mut class = class(json!({}));
    let settings = Settings::default();
    let mut observed = DiscoveredCapacity::new();
    let memory = |mebibytes| Resources {
        memory: mebibytes * MIB,
        ..Resources::default()
    };
    assert_eq!(
        [7100, 7000, 7050].map(|seen| observed.record(
            &class,
            "m5.large",
            &memory(7700),
            &memory(seen)
        )),
        [true, true, false]
    );
    for expected in [7000, 6903] {
        let room = resolved(
            "m5.large",
            &class,
            &InstanceTypeInputs {
                observed: &observed,
                ..InstanceTypeInputs::new(&settings)
            },
        )
        .unwrap()
        .allocatable;
        assert_eq!((room.memory / MIB, room.cpu), (expected, 1930));
        class.generation += 1;
    }
}

#[test]
fn types_that_cannot_take_the_configured_interfaces_are_left_out() {
    let settings = Settings::default();
    let tracking = json!({"connectionTracking": {"udpTimeout": 30}});
    let fourth = json!({"networkInterfaces": [
        {"networkCardIndex": 0, "deviceIndex": 0, "interfaceType": "interface"},
        {"networkCardIndex": 0, "deviceIndex": 3, "interfaceType": "interface"},
    ]});
    for (name, spec, is_offered) in [
        ("m4.large", tracking.clone(), false),
        ("m5.metal", tracking.clone(), false),
        ("m5.large", tracking, true),
        ("m5.large", fourth.clone(), false),
        ("m5.xlarge", fourth, true),
    ] {
        let found = resolved(
            name,
            &class(spec.clone()),
            &InstanceTypeInputs::new(&settings),
        );
        assert_eq!(found.is_some(), is_offered, "{name} with {spec}");
    }
}

#[test]
fn the_first_graviton_cannot_boot_al2023() {
    // The built-in catalogue has no price for a1, so another Arm type is given its name.
    let mut catalog = built_in("us-east-1").unwrap();
    catalog.types.retain(|entry| entry.name == "m6g.large");
    catalog.types[0].name = "a1.large".into();
    let settings = Settings::default();
    let inputs = InstanceTypeInputs::new(&settings);
    for (family, offered) in [("AL2023", 0), ("Bottlerocket", 1)] {
        let types = instance_types(&catalog, &class(json!({"amiFamily": family})), &inputs);
        assert_eq!(types.len(), offered, "{family}");
    }
}
