//! Makes the pods that workloads lack, and unbinds the pods whose nodes are not in the input.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use joiner_model::{
    CapacityBuffer, DaemonSet, IntOrPercent, Object, Owner, Phase, Pod, VolumeClaim, Workload,
};

use super::resolver::Resolver;
use super::{Entry, MAX_PODS};
use crate::InputProblem;
use crate::convert::{Autoscaler, WorkloadDraft};

type Workloads = Vec<Entry<Box<WorkloadDraft>>>;

/// The namespace, kind and name of a workload.
type Key<'a> = (&'a str, &'a str, &'a str);

impl Resolver {
    pub fn make_pods(
        &mut self,
        mut pods: Vec<Arc<Pod>>,
        mut workloads: Workloads,
        autoscalers: &HashMap<(String, Owner), Autoscaler>,
    ) -> Vec<Arc<Pod>> {
        pods.retain(|pod| !pod.is_finished());
        let mut pods = self.unbind_from_missing_nodes(pods);
        for workload in workloads.iter_mut().map(|entry| &mut entry.record.record) {
            let target = Owner {
                kind: workload.kind.clone(),
                name: workload.name.clone(),
            };
            if let Some(Autoscaler { min, max, .. }) =
                autoscalers.get(&(workload.namespace.clone(), target))
            {
                workload.replicas = if self.options.at_max {
                    *max
                } else {
                    workload.replicas.max(*min)
                };
            }
        }
        // The names of a StatefulSet's pods are fixed, so StatefulSets take their names first.
        workloads.sort_by_key(|entry| entry.record.record.kind != "StatefulSet");
        let missing_replicas = missing_replicas(&workloads, &pods);
        let mut names: HashSet<_> = pods.iter().map(|pod| pod.id()).collect();
        let mut room = MAX_PODS;
        for (entry, count) in workloads.into_iter().zip(missing_replicas) {
            if count > room {
                let field = if entry.record.record.kind.ends_with("Job") {
                    "spec.parallelism"
                } else {
                    "spec.replicas"
                };
                self.refuse_size(entry, field, count.into());
                continue;
            }
            room -= count;
            self.expand(entry, count, &mut names, &mut pods);
        }
        pods
    }

    /// Adds the CapacityBuffers. The engine makes their pods later, but those count towards the
    /// limit here.
    pub fn add_buffers(&mut self, buffers: Vec<Entry<Arc<CapacityBuffer>>>, pods: usize) {
        let mut room = u64::from(MAX_PODS).saturating_sub(pods as u64);
        for entry in buffers {
            let CapacityBuffer {
                namespace,
                source,
                replicas,
                percentage,
                ..
            } = &*entry.record;
            let scale = self.objects.iter().find_map(|object| match object {
                Object::Workload(it) if key(it) == (namespace, &source.kind, &source.name) => {
                    Some(it.replicas)
                }
                _ => None,
            });
            let share = IntOrPercent::Percent(percentage.unwrap_or(0)).of(scale.unwrap_or(0));
            let count = u64::from(share.max(replicas.unwrap_or(0)));
            if count > room {
                self.refuse_size(entry, "spec", count);
            } else {
                room -= count;
                self.objects.push(Object::CapacityBuffer(entry.record));
            }
        }
    }

    fn refuse_size<T>(&mut self, entry: Entry<T>, field: &str, count: u64) {
        let problem = InputProblem::at(
            field,
            format_args!("{count} replicas would pass the limit of {MAX_PODS} pods in one plan"),
        );
        self.diagnostics
            .errors
            .push((entry.origin, entry.identity.attribute(problem)));
    }

    fn expand(
        &mut self,
        entry: Entry<Box<WorkloadDraft>>,
        count: u32,
        names: &mut HashSet<String>,
        pods: &mut Vec<Arc<Pod>>,
    ) {
        let WorkloadDraft {
            record,
            mut template,
            first_ordinal,
            claim_templates,
        } = *entry.record;
        let never_preempts = self.never_preempts(&template);
        let volumes = std::mem::take(&mut template.volumes);
        let resource_claims = std::mem::take(&mut template.resource_claims);
        let workload = Workload {
            template: self.admit(&entry.origin, &entry.identity, template),
            ..record
        };
        let Workload {
            namespace,
            name: prefix,
            ..
        } = &workload;
        let owner = Arc::new(Owner {
            kind: workload.kind.clone(),
            name: prefix.clone(),
        });
        let unused = (u64::from(first_ordinal)..).map(|ordinal| format!("{prefix}-{ordinal}"));
        for name in unused
            .filter(|name| names.insert(format!("{namespace}/{name}")))
            .take(count as usize)
        {
            let mut volume_claims = volumes.claims_of(&name);
            self.imply_claims(namespace, &name, &volumes.ephemeral);
            for (volume, claim) in &claim_templates {
                volume_claims.push(format!("{volume}-{name}"));
                self.implied_claims.push((
                    namespace.clone(),
                    format!("{volume}-{name}"),
                    claim.clone(),
                ));
            }
            pods.push(Arc::new(Pod {
                namespace: namespace.clone(),
                name,
                spec: Arc::clone(&workload.template),
                never_preempts,
                owner: Some(Arc::clone(&owner)),
                volume_claims,
                inline_disks: volumes.inline_disks.clone(),
                resource_claims: resource_claims.clone(),
                ..Pod::default()
            }));
        }
        self.objects.push(Object::Workload(Arc::new(workload)));
    }

    /// Notes the claims that a pod's ephemeral volumes would get.
    pub fn imply_claims(
        &mut self,
        namespace: &str,
        pod: &str,
        ephemeral: &[(String, VolumeClaim)],
    ) {
        let claims = ephemeral.iter().map(|(volume, claim)| {
            let owned = VolumeClaim {
                owner_pod: Some(pod.to_owned()),
                ..claim.clone()
            };
            (namespace.to_owned(), format!("{pod}-{volume}"), owned)
        });
        self.implied_claims.extend(claims);
    }

    /// Makes a pod Pending if its node is not in the input, so that the output of
    /// `kubectl get pods -o yaml` alone shows what those pods would cost on new nodes. It also
    /// infers DaemonSets from their pods.
    fn unbind_from_missing_nodes(&mut self, pods: Vec<Arc<Pod>>) -> Vec<Arc<Pod>> {
        let mut nodes = HashSet::new();
        let mut daemon_sets = HashSet::new();
        for object in &self.objects {
            match object {
                Object::Node(node) => nodes.insert(node.name.clone()),
                Object::DaemonSet(set) => {
                    daemon_sets.insert((set.namespace.clone(), set.name.clone()))
                }
                _ => continue,
            };
        }
        let mut kept = Vec::with_capacity(pods.len());
        let mut unbound = 0;
        for mut pod in pods {
            let shows_daemon_set =
                pod.is_daemon() && pod.node_name.is_some() && !self.options.complete;
            if shows_daemon_set
                && let Some(owner) = &pod.owner
                && daemon_sets.insert((pod.namespace.clone(), owner.name.clone()))
            {
                let namespace = pod.namespace.clone();
                let name = owner.name.clone();
                let spec = Arc::clone(&pod.spec);
                self.objects.push(Object::DaemonSet(DaemonSet {
                    namespace,
                    name,
                    spec,
                }));
            }
            if pod
                .node_name
                .as_ref()
                .is_some_and(|node| !nodes.contains(node))
            {
                if self.options.complete || !pod.is_movable() {
                    continue;
                }
                let claims = pod
                    .volume_claims
                    .iter()
                    .map(|claim| (pod.namespace.clone(), claim.clone(), VolumeClaim::default()));
                self.implied_claims.extend(claims);
                let pod = Arc::make_mut(&mut pod);
                pod.node_name = None;
                pod.phase = Phase::Pending;
                pod.ready = false;
                pod.started = None;
                unbound += 1;
            }
            kept.push(pod);
        }
        if unbound > 0 {
            self.diagnostics.notes.push(format!(
                "pods on nodes that are not in the input are planned afresh ({unbound} of them)"
            ));
        }
        kept
    }
}

/// Returns how many pods each workload has yet to make.
fn missing_replicas(workloads: &Workloads, pods: &[Arc<Pod>]) -> Vec<u32> {
    let records = || workloads.iter().map(|entry| &entry.record.record);
    let by_key: HashMap<Key, &Workload> = records()
        .map(|workload| (key(workload), workload))
        .collect();
    let mut present: HashMap<Key, u32> = HashMap::new();
    for pod in pods {
        // A StatefulSet waits for a terminating pod to give up its name.
        let owner = pod
            .owner
            .as_deref()
            .filter(|owner| pod.deleted.is_none() || owner.kind == "StatefulSet");
        if let Some(owning_workload) =
            owner.and_then(|owner| owning_workload(&by_key, &pod.namespace, owner))
        {
            *present.entry(key(owning_workload)).or_default() += 1;
        }
    }
    // A CronJob counts as one run. If it has a Job under way, that Job is the run.
    for job in records().filter(|workload| workload.kind == "Job" && workload.replicas > 0) {
        if let Some(owner) = &job.owner {
            present.insert((&job.namespace, &owner.kind, &owner.name), u32::MAX);
        }
    }
    let lacks = |workload: &Workload| match deployment_of(&by_key, workload) {
        Some(_) => 0,
        None => workload
            .replicas
            .saturating_sub(present.get(&key(workload)).copied().unwrap_or(0)),
    };
    records().map(lacks).collect()
}

fn key(workload: &Workload) -> Key<'_> {
    (&workload.namespace, &workload.kind, &workload.name)
}

fn deployment_of<'a>(
    by_key: &HashMap<Key, &'a Workload>,
    replica_set: &Workload,
) -> Option<&'a Workload> {
    let owner = replica_set
        .owner
        .as_ref()
        .filter(|owner| owner.kind == "Deployment")?;
    by_key
        .get(&(&*replica_set.namespace, "Deployment", &*owner.name))
        .copied()
}

/// Returns the workload among whose replicas a pod of this owner counts.
fn owning_workload<'a>(
    by_key: &HashMap<Key, &'a Workload>,
    namespace: &str,
    owner: &Owner,
) -> Option<&'a Workload> {
    if let Some(direct) = by_key.get(&(namespace, &*owner.kind, &*owner.name)) {
        return deployment_of(by_key, direct).or(Some(direct));
    }
    // The ReplicaSet or Job is not in the input, but its name starts with that of its own owner.
    let kind = match owner.kind.as_str() {
        "ReplicaSet" => "Deployment",
        "Job" => "CronJob",
        _ => return None,
    };
    by_key
        .get(&(namespace, kind, owner.name.rsplit_once('-')?.0))
        .copied()
}
