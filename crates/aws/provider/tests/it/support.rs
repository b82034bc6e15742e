//! Sets up the provider, with the real SDK, against the strict stand-in for AWS.

use std::sync::{Arc, LazyLock};

use aws_config::{BehaviorVersion, Region, SdkConfig};
use aws_sdk_ec2::config::{Credentials, SharedCredentialsProvider};
use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use joiner_aws_provider::{Aws, AwsSettings, Session};
use joiner_catalog::{InstanceTypeInputs, instance_types};
use joiner_model::cloud::{
    CloudCall, CloudReply, Instance, Launch, LaunchCandidate, LaunchOutcome, ResolvedClass,
};
use joiner_model::{CapacityType, Catalog, NodeClaim, NodeClass, NodePool, Settings, keys};
use joiner_testbed::aws::{CLUSTER, DISCOVERY, KUBERNETES_VERSION, Params, StrictAws};
use serde_json::{Value, json};

pub const REGION: &str = "us-east-1";
pub const ZONE_A: &str = "us-east-1a";
/// Rates and retries run this many times faster than on AWS.
pub const SPEED: f64 = 50.0;

pub fn config(endpoint: &str, region: &str) -> SdkConfig {
    SdkConfig::builder()
        .behavior_version(BehaviorVersion::latest())
        .endpoint_url(endpoint)
        .region(Region::new(region.to_owned()))
        .credentials_provider(SharedCredentialsProvider::new(Credentials::new(
            "test", "test", None, None, "test",
        )))
        .build()
}

pub fn settings() -> AwsSettings {
    AwsSettings {
        cluster_name: CLUSTER.into(),
        kubernetes_version: Some(KUBERNETES_VERSION.into()),
        rate_factor: SPEED,
        ..AwsSettings::default()
    }
}

/// Returns a provider with empty caches, as a controller has after a start.
pub fn connect(strict: &StrictAws, region: &str, settings: AwsSettings) -> Aws {
    Aws::new(
        Session::new(config(&strict.endpoint(), region), settings.rate_factor).unwrap(),
        settings,
    )
}

/// Returns an AL2023 class with a profile of the user's own, and with `changes` to its spec. A null
/// removes a field.
pub fn class(changes: Value) -> NodeClass {
    let by_tag = json!([{"tags": {DISCOVERY: CLUSTER}}]);
    let mut spec = json!({
        "instanceProfile": "node",
        "amiSelectorTerms": [{"alias": "al2023@latest"}],
        "subnetSelectorTerms": by_tag,
        "securityGroupSelectorTerms": by_tag,
    });
    spec.as_object_mut()
        .unwrap()
        .extend(changes.as_object().unwrap().clone());
    let spec = serde_json::from_value(spec).unwrap();
    NodeClass {
        name: "default".into(),
        uid: "uid-1".into(),
        spec,
        ..NodeClass::default()
    }
}

/// Returns a launch for the NodePool `default`, in every zone. The claim's name is also the client
/// token.
pub fn launch_of(
    class: &NodeClass,
    claim: &str,
    types: &[&str],
    capacity_type: CapacityType,
) -> Launch {
    static CATALOG: LazyLock<Catalog> = LazyLock::new(|| joiner_catalog::built_in(REGION).unwrap());
    let candidate = |name: &&str| {
        let types = CATALOG
            .types
            .iter()
            .filter(|known| known.name == *name)
            .cloned()
            .collect();
        let catalog = Catalog {
            types,
            region: REGION.into(),
            ..Catalog::default()
        };
        let mut machine = instance_types(
            &catalog,
            class,
            &InstanceTypeInputs::new(&Settings::default()),
        )
        .remove(0);
        machine
            .offerings
            .retain(|offering| offering.capacity_type == capacity_type);
        LaunchCandidate {
            instance_type: machine.name,
            labels: machine.labels,
            capacity: machine.capacity,
            offerings: machine.offerings,
        }
    };
    let labels = [(keys::NODE_POOL.to_owned(), "default".to_owned())].into();
    Launch {
        claim: Arc::new(NodeClaim {
            name: claim.into(),
            labels,
            ..NodeClaim::default()
        }),
        class: Arc::new(class.clone()),
        peers: Vec::new(),
        token: claim.into(),
        candidates: types.iter().map(candidate).collect(),
        sent_before: None,
    }
}

/// Makes a launch ask for this many instances.
pub fn shared(launch: Launch, count: usize) -> Launch {
    let peers = (1..count).map(|slot| format!("{}-{slot}", launch.claim.name));
    Launch {
        peers: peers.collect(),
        ..launch
    }
}

pub fn plain_launch(class: &NodeClass, claim: &str) -> Launch {
    launch_of(class, claim, &["m5.large"], CapacityType::OnDemand)
}

pub fn user_data(template: &Params) -> String {
    String::from_utf8(BASE64_STANDARD.decode(template.get("UserData")).unwrap()).unwrap()
}

/// A stand-in for an AWS account, and a provider that talks to it.
pub struct Account {
    pub strict: StrictAws,
    pub aws: Aws,
}

impl Account {
    /// Starts an account without moto.
    pub fn new() -> Self {
        Self::on(StrictAws::alone(REGION), settings())
    }

    /// Starts an account with moto, whose IAM has the roles `node` and `other`.
    pub fn with_moto() -> Self {
        let strict = StrictAws::with_moto(&[]);
        strict.create_role("node");
        strict.create_role("other");
        Self::on(strict, settings())
    }

    pub fn on(strict: StrictAws, settings: AwsSettings) -> Self {
        strict.set_rate_factor(settings.rate_factor);
        Self {
            aws: connect(&strict, REGION, settings),
            strict,
        }
    }

    pub fn restart(&mut self) {
        self.aws = connect(&self.strict, REGION, settings());
    }

    pub async fn resolve(&self, class: &NodeClass) -> ResolvedClass {
        self.resolve_for(class, Vec::new()).await
    }

    pub async fn resolve_for(&self, class: &NodeClass, pools: Vec<Arc<NodePool>>) -> ResolvedClass {
        match self
            .aws
            .call(CloudCall::ResolveClass(Arc::new(class.clone()), pools))
            .await
        {
            CloudReply::Class(resolved) => *resolved,
            other => panic!("{other:?}"),
        }
    }

    /// Returns the class with its resolved status, which must have no problem.
    pub async fn ready(&self, class: NodeClass) -> NodeClass {
        let resolved = self.resolve(&class).await;
        assert!(resolved.problems.is_empty(), "{:#?}", resolved.problems);
        NodeClass {
            status: resolved.status,
            ..class
        }
    }

    pub async fn launch(&self, launch: &Launch) -> LaunchOutcome {
        match self
            .aws
            .call(CloudCall::Launch(Arc::new(launch.clone())))
            .await
        {
            CloudReply::Launch { outcome, .. } => outcome,
            other => panic!("{other:?}"),
        }
    }

    pub async fn launched(&self, launch: &Launch) -> Instance {
        match self.launch(launch).await {
            LaunchOutcome::Launched { mut instances, .. } => instances.remove(0),
            other => panic!("{other:?}"),
        }
    }

    pub async fn instances(&self, call: CloudCall) -> Vec<Instance> {
        match self.aws.call(call).await {
            CloudReply::Instances(instances) => instances,
            other => panic!("{other:?}"),
        }
    }

    pub async fn done(&self, call: CloudCall) {
        assert_eq!(self.aws.call(call).await, CloudReply::Done);
    }

    /// Returns the `LaunchTemplateData` that an instance was launched from.
    pub fn template_of(&self, instance: &Instance) -> Params {
        let known = self
            .strict
            .instances()
            .into_iter()
            .find(|known| known["instanceId"] == *instance.id)
            .unwrap();
        self.strict.templates()[known["launchTemplateName"].as_str().unwrap()]
            .under("LaunchTemplateData")
    }

    pub fn last_fleet(&self) -> Params {
        self.strict
            .requests_for("ec2:CreateFleet")
            .pop()
            .unwrap()
            .params
    }

    pub fn count(&self, action: &str) -> usize {
        self.strict.counts().get(action).copied().unwrap_or(0)
    }

    /// Adds an active reservation of m5.large in the first zone, tagged `team=a`, with `changes`.
    pub fn reserve(&self, id: &str, slots: u32, changes: Value) {
        let mut item = json!({
            "capacityReservationId": id,
            "instanceType": "m5.large",
            "availabilityZone": ZONE_A,
            "state": "active",
            "ownerId": "123456789012",
            "instanceMatchCriteria": "targeted",
            "availableInstanceCount": slots,
            "tagSet": [{"key": "team", "value": "a"}],
        });
        item.as_object_mut()
            .unwrap()
            .extend(changes.as_object().unwrap().clone());
        self.strict
            .edit("DescribeCapacityReservations", |all| all.push(item));
    }

    pub fn add_placement_group(&self) {
        let group = json!({"groupId": "pg-01", "groupName": "rack", "state": "available", "strategy": "cluster"});
        self.strict
            .edit("DescribePlacementGroups", |all| all.push(group));
    }
}

#[track_caller]
pub fn assert_params(params: &Params, wanted: &[(&str, &str)]) {
    for (key, value) in wanted {
        assert_eq!(params.get(key), *value, "{key} of {params:#?}");
    }
}
