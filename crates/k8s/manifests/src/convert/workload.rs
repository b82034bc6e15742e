//! Converts the kinds that make pods, and the autoscalers that scale them.

use joiner_model::{Effect, Owner, Toleration, VolumeClaim, Workload, keys};
use k8s_openapi::api::apps::v1 as apps;
use k8s_openapi::api::autoscaling::v2 as autoscaling;
use k8s_openapi::api::batch::v1 as batch;
use k8s_openapi::api::core::v1 as core;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::ObjectMeta;
use k8s_openapi::apimachinery::pkg::util::intstr::IntOrString;
use serde_json::json;

use super::fields::{self, count, required};
use super::{Converted, ObjectReader, PodSpecDraft, storage};
use crate::admission::add_new;
use crate::problem::{Result, Under, each, fail};

/// A workload whose template has not been through admission.
#[derive(Debug, Default)]
pub struct WorkloadDraft {
    /// The workload, whose template is not set yet.
    pub record: Workload,
    pub template: PodSpecDraft,
    /// A StatefulSet's `spec.ordinals.start`.
    pub first_ordinal: u32,
    /// The name of each of a StatefulSet's `volumeClaimTemplates`, with the claim that it makes.
    pub claim_templates: Vec<(String, VolumeClaim)>,
}

/// The target and the bounds of a HorizontalPodAutoscaler.
#[derive(Debug, Clone)]
pub struct Autoscaler {
    pub target: Owner,
    pub min: u32,
    pub max: u32,
}

impl ObjectReader<'_> {
    fn workload(
        &self,
        kind: &str,
        metadata: &ObjectMeta,
        replicas: u32,
        template: PodSpecDraft,
    ) -> Box<WorkloadDraft> {
        let record = Workload {
            kind: kind.to_owned(),
            namespace: self.namespace.to_owned(),
            name: self.name.to_owned(),
            owner: fields::owner(metadata),
            replicas: if metadata.deletion_timestamp.is_some() {
                0
            } else {
                replicas
            },
            ..Workload::default()
        };
        Box::new(WorkloadDraft {
            record,
            template,
            ..WorkloadDraft::default()
        })
    }
}

fn replicas(replicas: Option<i32>) -> Result<u32> {
    count("spec.replicas", replicas.unwrap_or(1))
}

fn template(template: core::PodTemplateSpec) -> Result<PodSpecDraft> {
    PodSpecDraft::from_template(template, &[]).under("spec.template")
}

pub fn deployment(mut source: ObjectReader) -> Result<Converted> {
    let apps::Deployment {
        metadata,
        spec,
        status,
    } = source.parse()?;
    let spec = required("spec", spec)?;
    let status = status.unwrap_or_default();
    let mut workload = source.workload(
        "Deployment",
        &metadata,
        replicas(spec.replicas)?,
        template(spec.template)?,
    );
    let stuck = (status.conditions.iter().flatten())
        .any(|condition| condition.type_ == "Progressing" && condition.status == "False");
    let has_old_pods = status.replicas.unwrap_or(0) > status.updated_replicas.unwrap_or(0);
    workload.record.rolling_out = has_old_pods && !stuck && spec.paused != Some(true);
    workload.record.surges = spec.paused != Some(true)
        && surges(spec.strategy.unwrap_or_default(), workload.record.replicas);
    Ok(Converted::Workload(workload))
}

/// Says whether a rolling update starts a new pod before it stops any old one.
fn surges(strategy: apps::DeploymentStrategy, replicas: u32) -> bool {
    let rolling = strategy.rolling_update.unwrap_or_default();
    let hundredths = |written: Option<IntOrString>| match written
        .unwrap_or_else(|| IntOrString::String("25%".to_owned()))
    {
        IntOrString::Int(count) => i64::from(count) * 100,
        IntOrString::String(percent) => {
            i64::from(percent.trim_end_matches('%').parse().unwrap_or(100i16)) * i64::from(replicas)
        }
    };
    // Kubernetes rounds `maxUnavailable` down and `maxSurge` up.
    strategy.type_.as_deref() != Some("Recreate")
        && hundredths(rolling.max_unavailable) < 100
        && hundredths(rolling.max_surge) > 0
}

pub fn replica_set(mut source: ObjectReader) -> Result<Converted> {
    let apps::ReplicaSet { metadata, spec, .. } = source.parse()?;
    let spec = required("spec", spec)?;
    let template = template(required("spec.template", spec.template)?)?;
    Ok(Converted::Workload(source.workload(
        "ReplicaSet",
        &metadata,
        replicas(spec.replicas)?,
        template,
    )))
}

pub fn replication_controller(mut source: ObjectReader) -> Result<Converted> {
    let core::ReplicationController { metadata, spec, .. } = source.parse()?;
    let spec = required("spec", spec)?;
    let template = template(required("spec.template", spec.template)?)?;
    Ok(Converted::Workload(source.workload(
        "ReplicationController",
        &metadata,
        replicas(spec.replicas)?,
        template,
    )))
}

pub fn stateful_set(mut source: ObjectReader) -> Result<Converted> {
    let apps::StatefulSet {
        metadata,
        spec,
        status,
    } = source.parse()?;
    let spec = required("spec", spec)?;
    let status = status.unwrap_or_default();
    let claim_template = |claim: core::PersistentVolumeClaim| {
        let made = storage::claim_spec(&claim.metadata, claim.spec.unwrap_or_default())?;
        Ok((claim.metadata.name.unwrap_or_default(), made))
    };
    let claim_templates = each(
        "spec.volumeClaimTemplates",
        spec.volume_claim_templates,
        claim_template,
    )?;
    let replaced: Vec<_> = claim_templates
        .iter()
        .map(|(name, _)| name.as_str())
        .collect();
    let template = PodSpecDraft::from_template(spec.template, &replaced).under("spec.template")?;
    let mut workload =
        source.workload("StatefulSet", &metadata, replicas(spec.replicas)?, template);
    workload.claim_templates = claim_templates;
    workload.first_ordinal = count(
        "spec.ordinals.start",
        spec.ordinals.and_then(|it| it.start).unwrap_or(0),
    )?;
    let strategy = spec.update_strategy.unwrap_or_default();
    let held_back = strategy
        .rolling_update
        .and_then(|rolling| rolling.partition)
        .unwrap_or(0);
    workload.record.rolling_out = strategy.type_.as_deref() != Some("OnDelete")
        && status.current_revision != status.update_revision
        && status.updated_replicas.unwrap_or(0) < status.replicas.saturating_sub(held_back);
    Ok(Converted::Workload(workload))
}

pub fn job(mut source: ObjectReader) -> Result<Converted> {
    let batch::Job {
        metadata,
        spec,
        status,
    } = source.parse()?;
    let spec = required("spec", spec)?;
    let status = status.unwrap_or_default();
    let ended = status.conditions.iter().flatten().any(|condition| {
        condition.status == "True"
            && ["Complete", "Failed", "FailureTarget", "SuccessCriteriaMet"]
                .contains(&condition.type_.as_str())
    });
    let running = if ended {
        0
    } else {
        running_at_once(&spec, status.succeeded.unwrap_or(0)).under("spec")?
    };
    Ok(Converted::Workload(source.workload(
        "Job",
        &metadata,
        running,
        template(spec.template)?,
    )))
}

pub fn cron_job(mut source: ObjectReader) -> Result<Converted> {
    const JOB: &str = "spec.jobTemplate.spec";
    let batch::CronJob { metadata, spec, .. } = source.parse()?;
    let spec = required("spec", spec)?;
    let job = required(JOB, spec.job_template.spec)?;
    let running = if spec.suspend == Some(true) {
        0
    } else {
        running_at_once(&job, 0).under(JOB)?
    };
    let template = PodSpecDraft::from_template(job.template, &[])
        .under("template")
        .under(JOB)?;
    Ok(Converted::Workload(
        source.workload("CronJob", &metadata, running, template),
    ))
}

fn running_at_once(job: &batch::JobSpec, succeeded: i32) -> Result<u32> {
    let parallelism = count("parallelism", job.parallelism.unwrap_or(1))?;
    let remaining = match job.completions {
        _ if job.suspend == Some(true) => 0,
        Some(completions) => {
            count("completions", completions)?.saturating_sub(succeeded.unsigned_abs())
        }
        // A Job without `completions` is a work queue, which starts no pod once one has succeeded.
        None if succeeded > 0 => 0,
        None => parallelism,
    };
    Ok(parallelism.min(remaining))
}

pub fn pod_template(mut source: ObjectReader) -> Result<Converted> {
    let core::PodTemplate { template, .. } = source.parse()?;
    Ok(Converted::PodTemplate(Box::new(
        PodSpecDraft::from_template(required("template", template)?, &[]).under("template")?,
    )))
}

pub fn daemon_set(mut source: ObjectReader) -> Result<Converted> {
    let apps::DaemonSet { spec, .. } = source.parse()?;
    let mut draft = template(required("spec", spec)?.template)?;
    let added_by_controller = [
        ("node.kubernetes.io/not-ready", Effect::NoExecute),
        ("node.kubernetes.io/unreachable", Effect::NoExecute),
        ("node.kubernetes.io/disk-pressure", Effect::NoSchedule),
        ("node.kubernetes.io/memory-pressure", Effect::NoSchedule),
        ("node.kubernetes.io/pid-pressure", Effect::NoSchedule),
        (keys::UNSCHEDULABLE_TAINT, Effect::NoSchedule),
    ];
    let on_host_network = draft
        .host_network
        .then_some(("node.kubernetes.io/network-unavailable", Effect::NoSchedule));
    let tolerations: Vec<_> = (added_by_controller.into_iter().chain(on_host_network))
        .map(|(key, effect)| Toleration {
            key: Some(key.to_owned()),
            value: None,
            effect: Some(effect),
        })
        .collect();
    add_new(&mut draft.spec.tolerations, &tolerations);
    Ok(Converted::DaemonSet(Box::new(draft)))
}

/// Converts a HorizontalPodAutoscaler of any version, since the fields that matter are the same in
/// all.
pub fn autoscaler(mut source: ObjectReader) -> Result<Converted> {
    let mut spec = source.object["spec"].clone();
    if let Some(fields) = spec.as_object_mut() {
        fields.retain(|name, _| {
            !["metrics", "targetCPUUtilizationPercentage"].contains(&name.as_str())
        });
    }
    let autoscaling::HorizontalPodAutoscaler { spec, .. } =
        source.parse_from(&json!({"spec": spec}))?;
    let spec = required("spec", spec)?;
    let min = count("spec.minReplicas", spec.min_replicas.unwrap_or(1))?;
    let max = count("spec.maxReplicas", spec.max_replicas)?;
    if max < min.max(1) {
        return fail("spec.maxReplicas", "is missing, or below minReplicas");
    }
    let target = Owner {
        kind: spec.scale_target_ref.kind,
        name: spec.scale_target_ref.name,
    };
    Ok(Converted::Autoscaler(Autoscaler { target, min, max }))
}
