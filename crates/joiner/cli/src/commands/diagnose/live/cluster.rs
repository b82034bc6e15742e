//! Reads what the cluster knows about one instance, and the controller's records of all failed
//! joins.

use std::sync::Arc;

use anyhow::{Context, Result, bail};
use joiner_controller::inquiry;
use joiner_engine::join_failure::{JoinEvidence, JoinFailureRecord};
use joiner_k8s_client::{Client, Collection};
use joiner_k8s_manifests::{Decoder, Resource};
use joiner_model::cloud::instance_id;
use joiner_model::join::{Inquiry, RECORDS, Texts};
use joiner_model::{ConditionType, Kind, Node, NodeClaim, NodeClass, Object, Settings};
use serde_json::Value;

use super::{Args, is_instance_id};
use crate::exit::ExternalFailure;
use crate::output;

/// A connection to the cluster, with the controller's namespace if the user named it.
pub struct ClusterReader<'a> {
    client: Client,
    namespace: Option<&'a str>,
}

/// Everything that the cluster has about one NodeClaim or instance.
#[derive(Default)]
pub struct NodeLookup {
    pub claim: Option<Arc<NodeClaim>>,
    pub node: Option<Arc<Node>>,
    pub class: Option<Arc<NodeClass>>,
    pub instance: Option<String>,
    pub record: Option<JoinFailureRecord>,
    /// The Events and CertificateSigningRequests, as text.
    pub texts: Texts,
}

impl<'a> ClusterReader<'a> {
    pub async fn connect(args: &'a Args) -> Result<Self> {
        let client = args
            .cluster
            .access()
            .connect()
            .await
            .context("without -f the cluster is read, but there is none")?;
        Ok(Self {
            client,
            namespace: args.namespace.as_deref(),
        })
    }

    /// Returns the data of the ConfigMap in which the controller records failed joins.
    pub async fn records(&self) -> Result<Texts> {
        let mut maps = Collection::new("", "v1", "ConfigMap", "configmaps").named(RECORDS);
        if let Some(namespace) = self.namespace {
            maps = maps.in_namespace(namespace);
        }
        let mut found = Vec::new();
        let listed = joiner_k8s_client::list(&self.client, &maps, |map| found.push(map)).await;
        listed
            .with_context(|| format!("cannot find the ConfigMap {RECORDS}; -n names its namespace"))
            .context(ExternalFailure::KUBERNETES)?;
        match &found[..] {
            [] => Ok(Texts::new()),
            [map] => Ok(serde_json::from_value(map["data"].clone()).unwrap_or_default()),
            _ => bail!(
                "{} namespaces have a ConfigMap {RECORDS}; name the controller's with -n",
                found.len()
            ),
        }
    }

    /// Looks up a NodeClaim by its name, or an instance by its id.
    pub async fn find(&self, name: &str) -> Result<NodeLookup> {
        let is_on =
            |id: &str, provider_id: &Value| provider_id.as_str().and_then(instance_id) == Some(id);
        let is_meant = |claim: &Value| {
            claim["metadata"]["name"] == name || is_on(name, &claim["status"]["providerID"])
        };
        let mut found = NodeLookup::default();
        if let Some(Object::NodeClaim(claim)) = self.first(Kind::NodeClaim, is_meant).await? {
            found.claim = Some(claim);
        }
        found.record = self.record_of(name, found.claim.as_deref()).await?;
        let of_claim = found
            .claim
            .as_ref()
            .and_then(|claim| instance_id(claim.status.provider_id.as_ref()?));
        let of_record = found
            .record
            .as_ref()
            .and_then(|record| record.instance.as_deref());
        found.instance = of_claim
            .or(of_record)
            .or(is_instance_id(name).then_some(name))
            .map(str::to_owned);
        let Some(id) = found.instance.clone() else {
            return Ok(found);
        };

        if let Ok(Some(Object::Node(node))) = self
            .first(Kind::Node, |node| is_on(&id, &node["spec"]["providerID"]))
            .await
        {
            found.node = Some(node);
        }
        if let Some(claim) = &found.claim
            && found.record.is_none()
            && let Ok(Some(Object::NodeClass(class))) = self
                .first(Kind::NodeClass, |class| {
                    class["metadata"]["name"] == claim.template.node_class
                })
                .await
        {
            found.class = Some(class);
        }
        let claim = found
            .claim
            .as_ref()
            .map_or(name, |claim| &claim.name)
            .to_owned();
        let node = found.node.as_ref().map(|node| node.name.clone());
        found.texts = inquiry::answer(
            &self.client,
            "",
            &Inquiry::Evidence {
                claim,
                instance_id: id,
                node,
            },
        )
        .await?;
        Ok(found)
    }

    /// Finds the controller's record of this failed join. The record is ignored if the NodeClaim
    /// has been initialized since.
    async fn record_of(
        &self,
        name: &str,
        claim: Option<&NodeClaim>,
    ) -> Result<Option<JoinFailureRecord>> {
        let data = match self.records().await {
            Err(error) if claim.is_some() => {
                output::warn(format_args!("{error:#}"));
                Texts::new()
            }
            data => data?,
        };
        Ok(JoinFailureRecord::all(&data)
            .into_iter()
            .find(|record| match claim {
                Some(claim) => {
                    record.uid == claim.uid
                        && !claim.status.conditions.is_true(ConditionType::Initialized)
                }
                None => record.claim == name || record.instance.as_deref() == Some(name),
            }))
    }

    async fn first(&self, kind: Kind, is_meant: impl Fn(&Value) -> bool) -> Result<Option<Object>> {
        let Resource {
            group,
            version,
            kind,
            plural,
            ..
        } = *Resource::of(kind);
        let mut first = None;
        let keep = |object| first = first.take().or(Some(object).filter(&is_meant));
        match joiner_k8s_client::list(
            &self.client,
            &Collection::new(group, version, kind, plural),
            keep,
        )
        .await
        {
            Err(error) if error.is_not_served() => {}
            listed => listed
                .with_context(|| format!("cannot list {plural}"))
                .context(ExternalFailure::KUBERNETES)?,
        }
        Ok(first.and_then(|object| {
            Decoder::new(Settings::default())
                .apply(kind, &object)
                .objects
                .pop()
        }))
    }
}

impl NodeLookup {
    pub fn evidence(&self) -> JoinEvidence {
        let mut evidence = self
            .record
            .as_ref()
            .map(JoinEvidence::from)
            .unwrap_or_default();
        evidence.texts.extend(self.texts.clone());
        if let Some(claim) = &self.claim {
            evidence.add_claim(claim);
            evidence.facts.overdue |= claim
                .status
                .conditions
                .get(ConditionType::JoinFailed)
                .is_some();
        }
        self.node.iter().for_each(|node| evidence.add_node(node));
        evidence
    }
}
