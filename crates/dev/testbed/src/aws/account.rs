//! What the account holds at the start, and the answers that moto cannot give: public parameters
//! and prices.

use joiner_apimachinery::json::text;
use serde_json::{Value, json};

use super::xml::items;
use super::{Reply, Request};

pub(super) const ACCOUNT: &str = "123456789012";
/// The name of the cluster, and the value of the tag [`DISCOVERY`] on its subnets and security
/// group.
pub const CLUSTER: &str = "test";
pub const DISCOVERY: &str = "karpenter.sh/discovery";
pub const KUBERNETES_VERSION: &str = "1.34";
/// The zones of the region. Each has one subnet.
pub(super) const ZONE_LETTERS: [&str; 3] = ["a", "b", "c"];

/// The instance types on sale. The columns are name, architecture, vCPUs, GiB, network interfaces,
/// addresses of each interface, and a price that is made up to differ from the built-in one.
pub const TYPES: [(&str, &str, u32, u32, u32, u32, f64); 8] = [
    ("c5.large", "x86_64", 2, 4, 3, 10, 0.08),
    ("c5.xlarge", "x86_64", 4, 8, 4, 15, 0.16),
    ("m5.large", "x86_64", 2, 8, 3, 10, 0.1),
    ("m5.xlarge", "x86_64", 4, 16, 4, 15, 0.2),
    ("r5.large", "x86_64", 2, 16, 3, 10, 0.125),
    ("m6g.large", "arm64", 2, 8, 3, 10, 0.09),
    ("g4dn.xlarge", "x86_64", 4, 16, 3, 10, 0.5),
    ("inf2.xlarge", "x86_64", 4, 16, 4, 15, 0.75),
];
/// What Windows adds to a price, in USD an hour for each vCPU.
pub const WINDOWS_LICENCE: f64 = 0.05;
/// A spot price as a share of the on-demand price.
pub const SPOT_SHARE: f64 = 0.5;

/// The AMIs. The columns are id, architecture, and the part of its SSM parameter's name between
/// `/aws/service/` and `/image_id`, in which `K` stands for the Kubernetes version.
pub const IMAGES: [(&str, &str, &str); 6] = [
    (
        "ami-0a12023",
        "x86_64",
        "eks/optimized-ami/K/amazon-linux-2023/x86_64/standard/recommended",
    ),
    (
        "ami-0a12023a",
        "arm64",
        "eks/optimized-ami/K/amazon-linux-2023/arm64/standard/recommended",
    ),
    (
        "ami-0a12023d",
        "x86_64",
        "eks/optimized-ami/K/amazon-linux-2023/x86_64/nvidia/recommended",
    ),
    (
        "ami-0b0771e",
        "x86_64",
        "bottlerocket/aws-k8s-K/x86_64/latest",
    ),
    (
        "ami-0002019",
        "x86_64",
        "ami-windows-latest/Windows_Server-2019-English-Core-EKS_Optimized-K",
    ),
    (
        "ami-0002022",
        "x86_64",
        "ami-windows-latest/Windows_Server-2022-English-Core-EKS_Optimized-K",
    ),
];
pub(super) const IMAGE_DATE: &str = "2025-01-01T00:00:00.000Z";

/// Returns [`IMAGES`] in the form of the file that `MOTO_AMIS_PATH` names.
pub(super) fn images_for_moto() -> Value {
    let image = |(id, architecture, _)| {
        json!({
            "ami_id": id,
            "name": format!("eks-{id}"),
            "architecture": architecture,
            "state": "available",
            "public": true,
            "owner_id": "602401143452",
            "creation_date": IMAGE_DATE,
            "root_device_name": "/dev/xvda",
        })
    };
    IMAGES.into_iter().map(image).collect()
}

/// Returns minimal records for `DescribeInstanceTypes`. With moto, its real records are used
/// instead.
pub(super) fn instance_types() -> Vec<Value> {
    let describe = |(name, architecture, vcpus, gibibytes, interfaces, addresses, _): (
        &str,
        _,
        _,
        u32,
        _,
        _,
        _,
    )| {
        let gpu = json!({"gpus": [{"name": "T4", "manufacturer": "NVIDIA", "count": 1}]});
        let neuron = json!({"neuronDevices": [{"name": "Inferentia2", "count": 1}]});
        json!({
            "instanceType": name,
            "hypervisor": "nitro",
            "placementGroupInfo": {"supportedStrategies": ["cluster", "partition", "spread"]},
            "supportedUsageClasses": ["on-demand", "spot"],
            "supportedVirtualizationTypes": ["hvm"],
            "processorInfo": {"supportedArchitectures": [architecture]},
            "vCpuInfo": {"defaultVCpus": vcpus},
            "memoryInfo": {"sizeInMiB": gibibytes * 1024},
            "networkInfo": {
                "maximumNetworkInterfaces": interfaces,
                "ipv4AddressesPerInterface": addresses,
            },
            "gpuInfo": name.starts_with('g').then_some(gpu),
            "neuronInfo": name.starts_with("inf").then_some(neuron),
        })
    };
    TYPES.into_iter().map(describe).collect()
}

/// Lists the on-demand price of each instance type and operating system. Windows runs on x86 only.
fn prices(factor: f64) -> impl Iterator<Item = (&'static str, &'static str, f64)> {
    TYPES
        .into_iter()
        .flat_map(move |(name, architecture, vcpus, .., price)| {
            let windows = (architecture == "x86_64")
                .then_some(("Windows", price + WINDOWS_LICENCE * f64::from(vcpus)));
            [("Linux", price)]
                .into_iter()
                .chain(windows)
                .map(move |(system, price)| (name, system, price * factor))
        })
}

pub(super) fn offerings(region: &str) -> Vec<Value> {
    let zones = |name| {
        ZONE_LETTERS
            .map(|letter| json!({"instanceType": name, "location": format!("{region}{letter}")}))
    };
    TYPES.iter().flat_map(|(name, ..)| zones(name)).collect()
}

/// Returns the spot price history, newest first. Each price has an older and much lower one, which
/// a client must ignore.
pub(super) fn spot_prices(region: &str, factor: f64) -> Vec<Value> {
    let mut all = Vec::new();
    for (timestamp, share) in [("2025-02-01T00:00:00.000Z", SPOT_SHARE), (IMAGE_DATE, 0.01)] {
        for (name, system, price) in prices(factor) {
            all.extend(ZONE_LETTERS.map(|letter| {
                json!({
                    "instanceType": name,
                    "spotPrice": (price * share).to_string(),
                    "timestamp": timestamp,
                    "productDescription": system.replace("Linux", "Linux/UNIX"),
                    "availabilityZone": format!("{region}{letter}"),
                    "availabilityZoneId": format!("zone-{letter}"),
                })
            }));
        }
    }
    all
}

/// Answers `GetProducts` in pages of three. Each price also has a dedicated variant and one without
/// the licence, which a client must filter out.
pub(super) fn products(request: &Request, region: &str, factor: f64) -> Reply {
    let currency = if region.starts_with("cn-") {
        "CNY"
    } else {
        "USD"
    };
    let variants = [
        ("Shared", "No License required", 1.0),
        ("Dedicated", "No License required", 2.0),
        ("Shared", "Bring your own license", 0.5),
    ];
    let all = prices(factor).flat_map(|(name, system, price)| {
        variants.map(|(tenancy, licence, share)| {
            let attributes = json!({
                "instanceType": name,
                "regionCode": region,
                "operatingSystem": system,
                "tenancy": tenancy,
                "licenseModel": licence,
                "preInstalledSw": "NA",
                "capacitystatus": "Used",
                "marketoption": "OnDemand",
            });
            let dimension = json!({
                "unit": "Hrs",
                "pricePerUnit": {currency: format!("{:.10}", price * share)},
            });
            json!({
                "product": {"attributes": attributes},
                "terms": {"OnDemand": {"A.B": {"priceDimensions": {"A.B.C": dimension}}}},
            })
        })
    });
    let is_wanted = |product: &Value| {
        let holds = |filter: &Value| {
            product["product"]["attributes"][text(&filter["Field"])] == filter["Value"]
        };
        items(&request.json["Filters"]).iter().all(holds)
    };
    let start: usize = text(&request.json["NextToken"]).parse().unwrap_or(0);
    let mut rest = all
        .filter(is_wanted)
        .skip(start)
        .map(|product| product.to_string());
    let page: Vec<_> = rest.by_ref().take(3).collect();
    Reply::Json(
        json!({"PriceList": page, "NextToken": rest.next().map(|_| (start + 3).to_string())}),
    )
}

pub(super) fn public_parameter(name: &str) -> Reply {
    let version = |path: &str| {
        path.replace("/K/", &format!("/{KUBERNETES_VERSION}/"))
            .replace("-K", &format!("-{KUBERNETES_VERSION}"))
    };
    match IMAGES
        .iter()
        .find(|(.., path)| name == format!("/aws/service/{}/image_id", version(path)))
    {
        Some((id, ..)) => {
            Reply::Json(json!({"Parameter": {"Name": name, "Type": "String", "Value": id}}))
        }
        None => Reply::error(400, "ParameterNotFound", ""),
    }
}

pub(super) fn eks_cluster(vpc: &str, subnets: &[String], group: &str) -> Value {
    json!({
        "name": CLUSTER,
        "arn": format!("arn:aws:eks:us-east-1:{ACCOUNT}:cluster/{CLUSTER}"),
        "version": KUBERNETES_VERSION,
        "endpoint": "https://eks.example.com",
        "certificateAuthority": {"data": "RUtTIENB"},
        "kubernetesNetworkConfig": {"serviceIpv4Cidr": "172.20.0.0/16"},
        "accessConfig": {"authenticationMode": "API_AND_CONFIG_MAP"},
        "resourcesVpcConfig": {
            "vpcId": vpc,
            "subnetIds": subnets,
            "clusterSecurityGroupId": group,
            "endpointPrivateAccess": true,
            "endpointPublicAccess": true,
            "publicAccessCidrs": ["0.0.0.0/0"],
        },
    })
}
