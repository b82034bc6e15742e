//! Builders of workloads and their PodDisruptionBudgets. All are in the namespace `default`, and
//! their pods have the label `app: NAME`.

use std::sync::Arc;

use joiner_model::{
    AffinityTerm, DaemonSet, DoNotDisrupt, IntOrPercent, Object, Owner, Phase, Pod,
    PodDisruptionBudget, PodSpec, Requirement, Resources, Selector, SignedDuration, Spread,
    Timestamp, Toleration, Workload, keys, quantity,
};

const NAMESPACE: &str = "default";

/// Builds a workload, a DaemonSet or a single pod. Each pod requests 100m and 128Mi unless told
/// otherwise.
#[derive(Debug, Clone)]
pub struct WorkloadBuilder(pub Workload);

fn pods(kind: &str, name: &str, replicas: u32) -> WorkloadBuilder {
    let template = Arc::new(PodSpec {
        labels: [("app".into(), name.into())].into(),
        requests: Resources {
            cpu: 100,
            memory: 128 << 20,
            pods: 1,
            ..Resources::default()
        },
        termination_grace: SignedDuration::from_secs(30),
        ..PodSpec::default()
    });
    let kind = kind.into();
    let namespace = NAMESPACE.into();
    let name = name.into();
    WorkloadBuilder(Workload {
        kind,
        namespace,
        name,
        replicas,
        template,
        ..Workload::default()
    })
}

/// Starts a Deployment.
pub fn deployment(name: &str, replicas: u32) -> WorkloadBuilder {
    pods("Deployment", name, replicas)
}

pub fn stateful_set(name: &str, replicas: u32) -> WorkloadBuilder {
    pods("StatefulSet", name, replicas)
}

/// Starts a Job, to be given to [`crate::Sim::run_job`].
pub fn job(name: &str, parallelism: u32) -> WorkloadBuilder {
    pods("Job", name, parallelism)
}

/// Starts a DaemonSet, with the tolerations that the DaemonSet controller adds.
pub fn daemon_set(name: &str) -> WorkloadBuilder {
    let added = ["not-ready", "unreachable", "unschedulable"]
        .map(|key| format!("node.kubernetes.io/{key}"));
    added
        .iter()
        .fold(pods("DaemonSet", name, 0), |set, key| set.tolerate(key))
}

/// Starts a pod that has no owner, so nothing replaces it.
pub fn bare_pod(name: &str) -> WorkloadBuilder {
    pods("Pod", name, 1)
}

fn app(name: &str) -> Selector {
    Selector(vec![Requirement::equals("app", name)])
}

impl WorkloadBuilder {
    pub fn with(mut self, edit: impl FnOnce(&mut PodSpec)) -> Self {
        edit(Arc::make_mut(&mut self.0.template));
        self
    }

    #[track_caller]
    pub fn request(self, resource: &str, amount: &str) -> Self {
        let amount = quantity::parse(resource, amount).expect("a quantity");
        self.with(|spec| spec.requests.set(resource, amount))
    }

    pub fn cpu(self, amount: &str) -> Self {
        self.request(keys::CPU, amount)
    }

    pub fn memory(self, amount: &str) -> Self {
        self.request(keys::MEMORY, amount)
    }

    pub fn select(self, key: &str, value: &str) -> Self {
        self.with(|spec| spec.node_selector.0.push(Requirement::equals(key, value)))
    }

    pub fn tolerate(self, key: &str) -> Self {
        self.with(|spec| {
            spec.tolerations.push(Toleration {
                key: Some(key.into()),
                ..Toleration::default()
            })
        })
    }

    pub fn tolerate_all(self) -> Self {
        self.with(|spec| spec.tolerations.push(Toleration::default()))
    }

    /// Adds a `DoNotSchedule` topology spread constraint over the workload's own pods, with a
    /// `maxSkew` of 1.
    pub fn spread(self, topology_key: &str) -> Self {
        let spread = Spread {
            topology_key: topology_key.into(),
            selector: app(&self.0.name),
            ..Spread::default()
        };
        self.with(|spec| spec.spread.push(spread))
    }

    /// Adds a required anti-affinity to the workload's own pods.
    pub fn one_per(self, topology_key: &str) -> Self {
        let term = AffinityTerm {
            topology_key: topology_key.into(),
            selector: app(&self.0.name),
            ..AffinityTerm::default()
        };
        self.with(|spec| spec.anti_affinity.push(term))
    }

    /// Adds a required affinity to the pods of a workload.
    pub fn near(self, workload: &str, topology_key: &str) -> Self {
        let term = AffinityTerm {
            topology_key: topology_key.into(),
            selector: app(workload),
            ..AffinityTerm::default()
        };
        self.with(|spec| spec.affinity.push(term))
    }

    pub fn do_not_disrupt(self) -> Self {
        self.with(|spec| spec.do_not_disrupt = DoNotDisrupt::Always)
    }

    pub fn priority(self, priority: i32) -> Self {
        self.with(|spec| spec.priority = priority)
    }

    fn pod(&self, index: usize) -> Pod {
        let Workload {
            namespace,
            name,
            template,
            kind,
            ..
        } = &self.0;
        let owner = if kind == "Pod" {
            None
        } else {
            Some(Arc::new(Owner {
                kind: kind.clone(),
                name: name.clone(),
            }))
        };
        let name = if owner.is_some() {
            format!("{name}-{index}")
        } else {
            name.clone()
        };
        Pod {
            namespace: namespace.clone(),
            name,
            spec: template.clone(),
            owner,
            ..Pod::default()
        }
    }

    pub(crate) fn running_on(self, nodes: &[&str], now: Timestamp) -> Vec<Object> {
        let running = |(index, node): (usize, &&str)| {
            let node_name = Some((*node).to_owned());
            let started = Some(now);
            Object::Pod(
                Pod {
                    node_name,
                    started,
                    phase: Phase::Running,
                    ready: true,
                    ..self.pod(index)
                }
                .into(),
            )
        };
        let mut objects: Vec<_> = nodes
            .iter()
            .cycle()
            .take(self.0.replicas as usize)
            .enumerate()
            .map(running)
            .collect();
        if self.0.kind != "Pod" {
            objects.push(self.into());
        }
        objects
    }
}

impl From<WorkloadBuilder> for Workload {
    fn from(builder: WorkloadBuilder) -> Self {
        builder.0
    }
}

impl From<WorkloadBuilder> for Object {
    fn from(builder: WorkloadBuilder) -> Self {
        match builder.0.kind.as_str() {
            "Pod" => Self::Pod(builder.pod(0).into()),
            "DaemonSet" => {
                let Workload {
                    namespace,
                    name,
                    template: spec,
                    ..
                } = builder.0;
                Self::DaemonSet(DaemonSet {
                    namespace,
                    name,
                    spec,
                })
            }
            _ => Self::Workload(builder.0.into()),
        }
    }
}

/// Builds a PodDisruptionBudget that [`crate::Sim::apply`] takes.
#[derive(Debug, Clone)]
pub struct PdbBuilder(pub PodDisruptionBudget);

/// Starts a budget that lets one pod of the workload be unavailable.
pub fn pdb(workload: &str) -> PdbBuilder {
    let budget = PodDisruptionBudget {
        namespace: NAMESPACE.into(),
        name: workload.into(),
        selector: app(workload),
        ..PodDisruptionBudget::default()
    };
    PdbBuilder(budget).max_unavailable(1)
}

impl PdbBuilder {
    pub fn max_unavailable(self, pods: u32) -> Self {
        Self(PodDisruptionBudget {
            max_unavailable: Some(IntOrPercent::Count(pods)),
            min_available: None,
            ..self.0
        })
    }

    pub fn min_available(self, pods: u32) -> Self {
        Self(PodDisruptionBudget {
            min_available: Some(IntOrPercent::Count(pods)),
            max_unavailable: None,
            ..self.0
        })
    }

    pub fn always_allow_unhealthy(self) -> Self {
        Self(PodDisruptionBudget {
            always_allow_unhealthy: true,
            ..self.0
        })
    }
}

impl From<PdbBuilder> for Object {
    fn from(builder: PdbBuilder) -> Self {
        Self::PodDisruptionBudget(builder.0.into())
    }
}
