//! Does what the API server's admission does to a new pod: it applies LimitRanges, PriorityClasses
//! and RuntimeClasses.
//!
//! A pod that exists has been through this. A pod template, or a pod in a manifest, has not.

use std::collections::BTreeMap;

use joiner_model::{Operator, PodSpec, Resources, Selector, Toleration, keys};

use crate::convert::{PodRequests, PodSpecDraft, ResourceList};

const SYSTEM_PRIORITIES: [(&str, i32); 2] = [
    ("system-cluster-critical", 2_000_000_000),
    ("system-node-critical", 2_000_001_000),
];

/// What admission takes from a LimitRange, a PriorityClass or a RuntimeClass.
#[derive(Debug, Clone, PartialEq)]
pub enum AdmissionRule {
    /// A LimitRange's requests for containers that state none.
    DefaultRequests(ResourceList),
    Priority(PriorityClassSettings),
    Runtime(RuntimeClassSettings),
}

/// What a PriorityClass gives its pods.
#[derive(Debug, Clone, Copy, PartialEq)]
pub struct PriorityClassSettings {
    pub value: i32,
    pub global_default: bool,
    pub never_preempts: bool,
}

/// What a RuntimeClass adds to its pods.
#[derive(Debug, Clone, Default, PartialEq)]
pub struct RuntimeClassSettings {
    pub overhead: ResourceList,
    pub node_selector: Selector,
    pub tolerations: Vec<Toleration>,
}

/// The LimitRanges, PriorityClasses and RuntimeClasses that are known.
#[derive(Debug, Clone, Default, PartialEq)]
pub struct Admission {
    /// The LimitRanges' defaults, by namespace and then by name.
    default_requests: BTreeMap<String, BTreeMap<String, ResourceList>>,
    priorities: BTreeMap<String, PriorityClassSettings>,
    runtimes: BTreeMap<String, RuntimeClassSettings>,
}

impl Admission {
    pub fn insert(&mut self, namespace: &str, name: &str, rule: AdmissionRule) {
        let name = name.to_owned();
        match rule {
            AdmissionRule::DefaultRequests(requests) => {
                self.default_requests
                    .entry(namespace.to_owned())
                    .or_default()
                    .insert(name, requests);
            }
            AdmissionRule::Priority(class) => {
                self.priorities.insert(name, class);
            }
            AdmissionRule::Runtime(runtime) => {
                self.runtimes.insert(name, runtime);
            }
        }
    }

    pub fn remove(&mut self, kind: &str, namespace: &str, name: &str) {
        match kind {
            "LimitRange" => {
                if let Some(ranges) = self.default_requests.get_mut(namespace) {
                    ranges.remove(name);
                    if ranges.is_empty() {
                        self.default_requests.remove(namespace);
                    }
                }
            }
            "PriorityClass" => {
                self.priorities.remove(name);
            }
            "RuntimeClass" => {
                self.runtimes.remove(name);
            }
            _ => {}
        }
    }

    /// Returns the kind and name of each PriorityClass or RuntimeClass that the pod needs and that
    /// is not known.
    pub fn missing<'a>(
        &self,
        draft: &'a PodSpecDraft,
    ) -> impl Iterator<Item = (&'static str, &'a str)> + use<'a> {
        let priority = (draft.priority_class.as_deref())
            .filter(|name| draft.priority.is_none() && self.priority(Some(name)).is_none());
        let runtime = (draft.runtime_class.as_deref()).filter(|name| {
            draft.requests.overhead.is_empty() && !self.runtimes.contains_key(*name)
        });
        priority
            .map(|name| ("PriorityClass", name))
            .into_iter()
            .chain(runtime.map(|name| ("RuntimeClass", name)))
    }

    /// Returns the spec that the pod would have once it is created.
    pub fn admit(&self, namespace: &str, mut draft: PodSpecDraft) -> PodSpec {
        self.fill_requests(namespace, &mut draft.requests);
        if let Some(runtime) = draft
            .runtime_class
            .as_ref()
            .and_then(|name| self.runtimes.get(name))
        {
            if draft.requests.overhead.is_empty() {
                draft.requests.overhead = runtime.overhead.clone();
            }
            add_new(&mut draft.spec.node_selector.0, &runtime.node_selector.0);
            add_new(&mut draft.spec.tolerations, &runtime.tolerations);
        }
        draft.priority = draft
            .priority
            .or_else(|| self.priority(draft.priority_class.as_deref()));
        let needs_address = !draft.host_network && runs_on_windows(&draft.spec);
        let mut spec = draft.into_spec();
        if needs_address {
            // On EKS, a webhook adds this request to Windows pods, so manifests do not show it.
            spec.requests
                .raise_to(&Resources::from_iter([(keys::WINDOWS_ADDRESS, 1)]));
        }
        spec
    }

    fn fill_requests(&self, namespace: &str, requests: &mut PodRequests) {
        for defaults in self
            .default_requests
            .get(namespace)
            .into_iter()
            .flat_map(BTreeMap::values)
        {
            requests
                .containers
                .iter_mut()
                .for_each(|container| container.requests.fill_from(defaults));
        }
    }

    /// Returns whether the pod's `preemptionPolicy` would be `Never` once it is created.
    pub fn never_preempts(&self, draft: &PodSpecDraft) -> bool {
        let class = self.priority_class(draft.priority_class.as_deref());
        (draft.never_preempts).unwrap_or(class.is_some_and(|class| class.never_preempts))
    }

    fn priority(&self, class: Option<&str>) -> Option<i32> {
        (class.and_then(system_priority)).or_else(|| Some(self.priority_class(class)?.value))
    }

    /// Returns the class of this name or, with `None`, the default one.
    fn priority_class(&self, name: Option<&str>) -> Option<&PriorityClassSettings> {
        match name {
            Some(name) => self.priorities.get(name),
            None => (self.priorities.values())
                .filter(|class| class.global_default)
                .min_by_key(|class| class.value),
        }
    }
}

pub fn system_priority(class: &str) -> Option<i32> {
    SYSTEM_PRIORITIES
        .iter()
        .find(|(name, _)| *name == class)
        .map(|(_, value)| *value)
}

/// Appends the items that the list does not have yet.
pub fn add_new<T: Clone + PartialEq>(list: &mut Vec<T>, items: &[T]) {
    for item in items {
        if !list.contains(item) {
            list.push(item.clone());
        }
    }
}

fn runs_on_windows(spec: &PodSpec) -> bool {
    let demands_windows = |selector: &Selector| {
        selector.0.iter().any(|rule| {
            rule.key == keys::OS && rule.operator == Operator::In && rule.values == ["windows"]
        })
    };
    demands_windows(&spec.node_selector)
        || (!spec.node_terms.is_empty() && spec.node_terms.iter().all(demands_windows))
}
