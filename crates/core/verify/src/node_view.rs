//! The labels and taints of a node, whether it exists or is only planned.

use joiner_model::{
    Effect, InstanceType, Labels, NodePool, Offering, PodSpec, Selector, StateNode, Taint,
    Toleration, keys,
};

/// An existing or planned node, as scheduling rules see it.
#[derive(Clone, Copy)]
pub(crate) struct NodeView<'a> {
    pub name: &'a str,
    origin: Origin<'a>,
}

#[derive(Clone, Copy)]
enum Origin<'a> {
    StateNode(&'a StateNode),
    LaunchOption(LaunchOption<'a>),
}

/// Everything that decides the labels of a new node, apart from its name.
#[derive(Clone, Copy)]
pub(crate) struct LaunchOption<'a> {
    pub pool: &'a NodePool,
    pub instance_type: &'a InstanceType,
    pub offering: &'a Offering,
    pub chosen: &'a Labels,
}

impl<'a> LaunchOption<'a> {
    /// Looks up one of the labels of `PlannedNode::labels` without building the map, which would be
    /// too slow for every alternative type of every node.
    pub fn label(&self, key: &str) -> Option<&'a str> {
        match key {
            keys::NODE_POOL => Some(&self.pool.name),
            keys::NODE_CLASS => Some(&self.pool.template.node_class),
            keys::TENANCY if self.chosen.contains_key(key) => Some(&self.chosen[key]),
            keys::REGISTERED | keys::INITIALIZED => Some("true"),
            _ => (self
                .offering
                .labels()
                .find_map(|(own, value)| (own == key).then_some(value)))
            .or_else(|| {
                let layers = [
                    &self.instance_type.labels,
                    &self.pool.template.labels,
                    self.chosen,
                ];
                layers
                    .into_iter()
                    .find_map(|labels| labels.get(key))
                    .map(String::as_str)
            }),
        }
    }

    pub fn named(self, name: &'a str) -> NodeView<'a> {
        NodeView {
            name,
            origin: Origin::LaunchOption(self),
        }
    }
}

impl<'a> NodeView<'a> {
    pub fn of(state_node: &'a StateNode) -> Self {
        Self {
            name: &state_node.name,
            origin: Origin::StateNode(state_node),
        }
    }

    pub fn label(&self, key: &str) -> Option<&'a str> {
        let own = match self.origin {
            Origin::StateNode(state_node) => state_node.labels.get(key).map(String::as_str),
            Origin::LaunchOption(launch) => launch.label(key),
        };
        own.or_else(|| keys::names_node(key).then_some(self.name))
    }

    /// Returns the node's topology domain for a key. Its name is always its domain for the
    /// hostname.
    pub fn domain(&self, key: &str) -> Option<&'a str> {
        if key == keys::HOSTNAME {
            Some(self.name)
        } else {
            self.label(key)
        }
    }

    /// Returns what to call the node's hardware in a message.
    pub fn instance_type_name(&self) -> String {
        self.label(keys::INSTANCE_TYPE)
            .unwrap_or("the node")
            .to_owned()
    }

    pub fn taints(&self) -> &'a [Taint] {
        match self.origin {
            Origin::StateNode(state_node) => &state_node.taints,
            Origin::LaunchOption(launch) => &launch.pool.template.taints,
        }
    }

    fn meets(&self, selector: &Selector) -> bool {
        selector
            .0
            .iter()
            .all(|requirement| requirement.accepts(self.label(&requirement.key)))
    }

    /// Returns whether the node matches any of the terms, or true if there are none.
    pub fn meets_any(&self, terms: &[Selector]) -> bool {
        terms.is_empty() || terms.iter().any(|term| self.meets(term))
    }

    pub fn is_selected_by(&self, spec: &PodSpec) -> bool {
        self.meets(&spec.node_selector) && self.meets_any(&spec.node_terms)
    }

    /// Returns whether a DaemonSet with this pod template gets a pod on the node.
    pub fn runs(&self, daemon: &PodSpec) -> bool {
        self.is_selected_by(daemon) && untolerated(self.taints(), &daemon.tolerations).is_none()
    }
}

pub(crate) fn untolerated<'t>(
    taints: &'t [Taint],
    tolerations: &[Toleration],
) -> Option<&'t Taint> {
    let tolerated = |taint| {
        tolerations
            .iter()
            .any(|toleration| toleration.covers(taint))
    };
    taints
        .iter()
        .find(|taint| taint.effect != Effect::PreferNoSchedule && !tolerated(taint))
}
