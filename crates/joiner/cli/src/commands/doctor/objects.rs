//! Loads the EC2NodeClasses and NodePools to check, and the other objects that a new node needs in
//! order to join.

use std::path::PathBuf;

use anyhow::{Context, Result};
use base64::prelude::{BASE64_STANDARD, Engine as _};
use joiner_controller::facts;
use joiner_diagnose_preflight::{ClusterFacts, ClusterSettings, ObjectQuery, UnknownFact};
use joiner_k8s_client::{Client, Collection, Error};
use joiner_k8s_manifests::{Manifests, Options, Resource, karpenter};
use joiner_model::{Kind, Object};
use serde_json::Value;

use crate::exit::{ExitStatus, ExternalFailure};
use crate::input::{self, ClusterArgs};

/// What `joiner doctor` reads from the cluster or from files.
pub struct DoctorInput {
    pub records: Vec<Object>,
    pub cluster: ClusterFacts,
    /// The container of Joiner's controller, or else of Karpenter's.
    pub controller: Option<Value>,
    /// The settings that a controller would discover from the cluster.
    pub cluster_settings: ClusterSettings,
    pub status: ExitStatus,
}

impl DoctorInput {
    pub fn of_files(paths: &[PathBuf]) -> Result<Self> {
        let mut manifests = manifests();
        input::read_files(paths, &mut manifests)?;
        Ok(Self::new(manifests))
    }

    pub async fn of_cluster(args: &ClusterArgs) -> Result<Self> {
        let client = args
            .access()
            .connect()
            .await
            .context("without -f the cluster is read, but there is none")?;
        let mut manifests = manifests();
        for kind in [Kind::NodeClass, Kind::NodePool, Kind::Deployment] {
            let Resource {
                group,
                version,
                kind: name,
                plural,
                ..
            } = *Resource::of(kind);
            match all(&client, Collection::new(group, version, name, plural)).await {
                Ok(found) => found
                    .into_iter()
                    .filter(is_wanted)
                    .for_each(|object| manifests.add(object)),
                Err(error)
                    if error.is_not_served()
                        || error.is_forbidden() && kind == Kind::Deployment => {}
                Err(error) => {
                    return Err(error)
                        .with_context(|| format!("cannot list {plural}"))
                        .context(ExternalFailure::KUBERNETES);
                }
            }
        }
        let cluster_settings = ClusterSettings {
            ca_bundle: pods_ca_bundle(&client).await,
            dns_ip: facts::dns_address(&client).await.ok().flatten(),
            kubernetes_version: Some(
                facts::kubernetes_version(&client)
                    .await
                    .context(ExternalFailure::KUBERNETES)?,
            ),
            ..ClusterSettings::default()
        };
        Ok(Self {
            cluster: cluster_facts(client).await,
            cluster_settings,
            ..Self::new(manifests)
        })
    }

    fn new(mut manifests: Manifests) -> Self {
        let kept = manifests.take_kept();
        let contents = manifests.finish();
        let [warnings, errors] = [contents.warnings, contents.errors]
            .map(|all| all.iter().map(ToString::to_string).collect::<Vec<_>>());
        input::show("warning", &warnings);
        input::show("error", &errors);
        // Reading manifests adds a default NodePool or EC2NodeClass if the input has none. Only the
        // user's own are checked.
        let is_given = |object: &Object| {
            let key = object.key();
            let is_it = |given: &Value| {
                given["kind"] == key.kind.as_str() && given["metadata"]["name"] == *key.name
            };
            matches!(key.kind, Kind::NodeClass | Kind::NodePool) && kept.iter().any(is_it)
        };
        let templates = || {
            kept.iter()
                .filter(|it| it["kind"] == "Deployment")
                .map(|it| &it["spec"]["template"])
        };
        Self {
            records: contents.objects.into_iter().filter(is_given).collect(),
            cluster: ClusterFacts::from_files(&kept),
            controller: templates()
                .find_map(joiner_controller)
                .or_else(|| templates().find_map(karpenter::controller))
                .cloned(),
            cluster_settings: ClusterSettings::default(),
            status: if errors.is_empty() {
                ExitStatus::Success
            } else {
                ExitStatus::BadInput
            },
        }
    }

    /// Returns the value of one of the controller's flags, as its Deployment sets it.
    pub fn setting(&self, flag: &str) -> Option<String> {
        karpenter::option(self.controller.as_ref()?, flag).map(str::to_owned)
    }
}

fn manifests() -> Manifests {
    Manifests::new(Options::default()).keeping(is_wanted)
}

fn is_wanted(object: &Value) -> bool {
    let template = &object["spec"]["template"];
    match object["kind"].as_str() {
        Some("EC2NodeClass" | "NodePool") => true,
        Some("Deployment") => joiner_controller(template)
            .or_else(|| karpenter::controller(template))
            .is_some(),
        _ => ObjectQuery::ALL.iter().any(|query| query.holds(object)),
    }
}

/// Returns the container of Joiner's controller, if this pod template has it.
fn joiner_controller(pod: &Value) -> Option<&Value> {
    let is_ours = pod["metadata"]["labels"]["app.kubernetes.io/part-of"] == "joiner";
    pod["spec"]["containers"]
        .as_array()?
        .iter()
        .find(|container| is_ours && container["name"] == "controller")
}

async fn all(client: &Client, collection: Collection) -> Result<Vec<Value>, Error> {
    let mut found = Vec::new();
    joiner_k8s_client::list(client, &collection, |object| found.push(object))
        .await
        .map(|()| found)
}

/// Returns the CA bundle that pods trust, in base64. The kubeconfig's CA is not used, because it
/// may be a proxy's.
async fn pods_ca_bundle(client: &Client) -> Option<String> {
    let maps = Collection::new("", "v1", "ConfigMap", "configmaps").in_namespace("kube-system");
    let found = all(client, maps.named("kube-root-ca.crt")).await.ok()?;
    Some(BASE64_STANDARD.encode(found.first()?["data"]["ca.crt"].as_str()?))
}

/// Lists the objects that the preflight checks read. A list that fails becomes an unknown fact.
pub async fn cluster_facts(client: Client) -> ClusterFacts {
    let mut facts = ClusterFacts::default();
    for query in ObjectQuery::ALL {
        let mut collection = Collection::new(query.group, "v1", query.kind, query.plural);
        if let Some((namespace, name)) = query.only {
            collection = collection.in_namespace(namespace).named(name);
        }
        let unknown_fact = |error: Error| {
            if error.is_forbidden() {
                UnknownFact::denied(&query.permission())
            } else {
                UnknownFact::new(format!("cannot list {}: {error}", query.plural))
            }
        };
        facts.insert(query, all(&client, collection).await.map_err(unknown_fact));
    }
    facts
}
