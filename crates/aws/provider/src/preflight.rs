//! Gathers what the preflight checks need to know of the account. It only reads, and no failed read
//! stops another.

mod dry_run;
mod iam;
mod keys;
mod network;
mod queue;

use aws_sdk_ec2::types::PlatformValues;
use aws_sdk_eks::types::{AuthenticationMode, IpFamily};
use futures::FutureExt;
use futures::future::BoxFuture;
use jiff::Timestamp;
use joiner_diagnose_preflight::{
    AccessEntryFacts, AccountFacts, ClassFacts, ClusterFacts, ClusterSettings, EksCluster, Fact,
    ImageFacts, NodeIdentity, UnknownFact, check_class,
};
use joiner_model::NodeClass;
use joiner_model::cloud::{CloudError, ErrorKind};
use joiner_model::preflight::{CheckResult, PreflightSubject};
use serde_json::json;

use crate::class::ResolveError;
use crate::error::{Result, optional};
use crate::tags::filter;
use crate::{Aws, digest, timestamp};

/// A function that reads the cluster's objects that the checks need.
pub(crate) type ClusterFactsReader =
    Box<dyn Fn() -> BoxFuture<'static, ClusterFacts> + Send + Sync>;

/// Whose credentials are in use.
#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Requester {
    /// The controller asks. It has made its dry runs already, when it resolved the class.
    Controller,
    /// A person asks, with `joiner doctor` or `joiner diagnose`.
    Person {
        /// The name or ARN of the controller's role.
        controller_role: Option<String>,
    },
}

/// Says why a fact could not be read, and names the missing permission if that was the reason.
fn gap(error: CloudError) -> UnknownFact {
    match error.action {
        Some(action) if error.kind == ErrorKind::Denied => UnknownFact::denied(action),
        _ => UnknownFact::new(error.to_string()),
    }
}

/// Returns a key that differs whenever the checks would be given another class or other NodePools.
fn cache_key(subject: &PreflightSubject) -> String {
    let class = &subject.class;
    let conditions: Vec<_> = (class.status.conditions.0.iter())
        .map(|it| {
            (
                &it.kind,
                it.status,
                &it.reason,
                &it.message,
                it.observed_generation,
            )
        })
        .collect();
    let pools: Vec<_> = subject
        .pools
        .iter()
        .map(|pool| (&pool.name, &pool.uid, pool.generation))
        .collect();
    let inputs = json!([
        class.name,
        class.annotations,
        class.spec,
        class.status,
        conditions,
        pools
    ]);
    digest(&inputs.to_string()).to_string()
}

impl Aws {
    /// Sets how the cluster's objects are read. Without it, the checks that need them are not made.
    pub fn reading_cluster(
        self,
        read: impl Fn() -> BoxFuture<'static, ClusterFacts> + Send + Sync + 'static,
    ) -> Self {
        Self {
            cluster_reader: Some(Box::new(read)),
            ..self
        }
    }

    /// Runs the checks as the controller. Callers who ask about the same class at about the same
    /// time share one run.
    pub fn preflight<'a>(
        &'a self,
        subject: &'a PreflightSubject,
    ) -> BoxFuture<'a, Vec<CheckResult>> {
        let check = async {
            let cluster = match &self.cluster_reader {
                Some(read) => read().await,
                None => ClusterFacts::default(),
            };
            Ok(check_class(
                &self
                    .class_facts(subject, cluster, &Requester::Controller)
                    .await,
            ))
        };
        let key = cache_key(subject);
        async move { self.checks.get(&key, check).await.unwrap_or_default() }.boxed()
    }

    pub fn class_facts<'a>(
        &'a self,
        subject: &'a PreflightSubject,
        cluster: ClusterFacts,
        requester: &'a Requester,
    ) -> BoxFuture<'a, ClassFacts> {
        async move {
            let (cluster_settings, account) = tokio::join!(
                self.cluster_settings(&subject.class),
                self.account_facts(subject, requester)
            );
            ClassFacts {
                subject: subject.clone(),
                now: Timestamp::now(),
                cluster_settings,
                cluster,
                account,
            }
        }
        .boxed()
    }

    async fn cluster_settings(&self, class: &NodeClass) -> ClusterSettings {
        let settings = &self.settings;
        let resolved = self.cluster(class.family()).await.unwrap_or_default();
        ClusterSettings {
            cluster_name: Some(settings.cluster_name.clone()),
            endpoint: Some(resolved.endpoint)
                .filter(|it| !it.is_empty())
                .or_else(|| settings.cluster_endpoint.clone()),
            ca_bundle: resolved
                .ca_bundle
                .or_else(|| settings.cluster_ca_bundle.clone()),
            service_cidr: resolved
                .service_cidr
                .or_else(|| settings.cluster_cidr.clone()),
            dns_ip: settings.cluster_dns.clone(),
            kubernetes_version: self.kubernetes_version().await.ok(),
        }
    }

    async fn account_facts(
        &self,
        subject: &PreflightSubject,
        requester: &Requester,
    ) -> AccountFacts {
        let class = &*subject.class;
        let (eks, images, identity, has_spot_role, keys) = tokio::join!(
            self.eks_facts().boxed(),
            self.image_facts(class).boxed(),
            self.identity(class).boxed(),
            self.has_spot_role().boxed(),
            self.keys(class).boxed(),
        );
        let eks = eks.map_err(gap);
        let found = eks.as_ref().ok().and_then(Option::as_ref);
        let (access_entry, cni_has_pod_identity, (controller, is_controller), network) = tokio::join!(
            self.access_entry(&identity, found.is_some_and(|eks| eks.has_access_entries))
                .boxed(),
            self.cni_has_pod_identity(&eks).boxed(),
            self.controller_role(requester, keys.as_ref().is_ok_and(|keys| !keys.is_empty()))
                .boxed(),
            self.network(class, found).boxed(),
        );
        let dry_runs = match requester {
            Requester::Controller if self.settings.disable_dry_run => {
                Err(UnknownFact::new("dry runs are turned off"))
            }
            Requester::Controller => Ok(Vec::new()),
            Requester::Person { .. } => self.try_launching(class, &subject.pools).boxed().await,
        };
        AccountFacts {
            region: self.session.region.clone(),
            eks,
            images,
            identity,
            access_entry,
            cni_has_pod_identity,
            has_spot_role,
            keys,
            controller,
            is_controller,
            dry_runs,
            network,
        }
    }

    async fn eks_facts(&self) -> Result<Option<EksCluster>> {
        let request = || {
            self.session
                .eks
                .describe_cluster()
                .name(&self.settings.cluster_name)
                .send()
        };
        let found = optional(self.session.send("eks:DescribeCluster", request).await)?;
        let Some(cluster) = found.and_then(|found| found.cluster) else {
            return Ok(None);
        };
        let mode = cluster
            .access_config
            .and_then(|config| config.authentication_mode);
        let mode = mode.unwrap_or(AuthenticationMode::ConfigMap);
        let network = cluster.kubernetes_network_config;
        let vpc = cluster
            .resources_vpc_config
            .unwrap_or_else(|| aws_sdk_eks::types::VpcConfigResponse::builder().build());
        let public_ranges = if vpc.endpoint_public_access {
            vpc.public_access_cidrs()
        } else {
            &[]
        };
        Ok(Some(EksCluster {
            endpoint: cluster.endpoint.unwrap_or_default(),
            ca_bundle: cluster
                .certificate_authority
                .and_then(|authority| authority.data)
                .unwrap_or_default(),
            ipv6: network
                .as_ref()
                .is_some_and(|network| network.ip_family == Some(IpFamily::Ipv6)),
            service_cidr: network
                .and_then(|it| it.service_ipv4_cidr.or(it.service_ipv6_cidr))
                .unwrap_or_default(),
            has_access_entries: mode != AuthenticationMode::ConfigMap,
            reads_aws_auth: mode != AuthenticationMode::Api,
            public_ranges: public_ranges
                .iter()
                .filter_map(|range| range.parse().ok())
                .collect(),
            private_access: vpc.endpoint_private_access,
            subnets: vpc.subnet_ids.unwrap_or_default(),
            security_groups: vpc
                .security_group_ids
                .into_iter()
                .flatten()
                .chain(vpc.cluster_security_group_id)
                .collect(),
        }))
    }

    async fn image_facts(&self, class: &NodeClass) -> Fact<Result<Vec<ImageFacts>, String>> {
        let chosen = match self.images(class).await {
            Ok(chosen) => chosen,
            Err(ResolveError {
                failed_lookup: Some(error),
                ..
            }) => return Err(gap(error)),
            Err(problem) => return Ok(Err(problem.shown.message)),
        };
        let ids = filter("image-id", chosen.iter().map(|image| &image.id));
        let facts = |image: aws_sdk_ec2::types::Image| {
            let root = image
                .block_device_mappings()
                .iter()
                .find(|it| it.device_name == image.root_device_name);
            let id = image.image_id().unwrap_or_default().to_owned();
            ImageFacts {
                deprecated: chosen
                    .iter()
                    .any(|chosen| chosen.id == id && chosen.deprecated),
                id,
                root: root
                    .and_then(|it| Some((it.device_name.clone()?, it.ebs()?.volume_size?.into()))),
                windows: image.platform().is_some_and(|it| {
                    it.as_str()
                        .eq_ignore_ascii_case(PlatformValues::Windows.as_str())
                }),
                from_amazon: image.image_owner_alias() == Some("amazon"),
                created: image.creation_date().and_then(|date| date.parse().ok()),
                name: image.name.unwrap_or_default(),
            }
        };
        Ok(Ok(self
            .describe_images(vec![ids], None)
            .await
            .map_err(gap)?
            .into_iter()
            .map(facts)
            .collect()))
    }

    async fn access_entry(
        &self,
        identity: &Fact<NodeIdentity>,
        has_entries: bool,
    ) -> Fact<Option<AccessEntryFacts>> {
        let (NodeIdentity::Role(role), true) = (identity.as_ref()?, has_entries) else {
            return Ok(None);
        };
        let request = self
            .session
            .eks
            .describe_access_entry()
            .cluster_name(&self.settings.cluster_name);
        let request = || request.clone().principal_arn(&role.arn).send();
        let found =
            optional(self.session.send("eks:DescribeAccessEntry", request).await).map_err(gap)?;
        Ok(found
            .and_then(|found| found.access_entry)
            .map(|entry| AccessEntryFacts {
                kind: entry.r#type.unwrap_or_else(|| "STANDARD".to_owned()),
                created: entry
                    .created_at
                    .and_then(timestamp)
                    .unwrap_or(Timestamp::MAX),
            }))
    }

    async fn cni_has_pod_identity(&self, eks: &Fact<Option<EksCluster>>) -> Fact<bool> {
        if eks.as_ref()?.is_none() {
            return Ok(false);
        }
        let request = (self
            .session
            .eks
            .list_pod_identity_associations()
            .cluster_name(&self.settings.cluster_name))
        .namespace("kube-system")
        .service_account("aws-node");
        let found = self
            .session
            .send("eks:ListPodIdentityAssociations", || request.clone().send())
            .await;
        Ok(found
            .map_err(gap)?
            .associations()
            .iter()
            .any(|it| it.service_account() == Some("aws-node")))
    }
}
