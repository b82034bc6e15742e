//! Nodes, real or planned, as rules see them.

use joiner_model::{
    Effect, InstanceType, Labels, NodePool, Offering, PodSpec, Selector, StateNode, Taint, Toleration, keys,
};

#[derive(Clone, Copy)]
pub(crate) struct Place<'a> {
    pub name: &'a str,
    origin: Origin<'a>,
}

#[derive(Clone, Copy)]
enum Origin<'a> {
    StateNode(&'a StateNode),
    Launch(Launch<'a>),
}

/// All that decides the labels of a new node, but for its name.
#[derive(Clone, Copy)]
pub(crate) struct Launch<'a> {
    pub pool: &'a NodePool,
    pub machine: &'a InstanceType,
    pub offering: &'a Offering,
    pub chosen: &'a Labels,
}

impl<'a> Launch<'a> {
    pub fn label(&self, key: &str) -> Option<&'a str> {
        match key {
            keys::NODE_POOL => Some(&self.pool.name),
            keys::NODE_CLASS => Some(&self.pool.template.node_class),
            _ => (self.offering.labels().find_map(|(own, value)| (own == key).then_some(value))).or_else(|| {
                let layers = [&self.machine.labels, &self.pool.template.labels, self.chosen];
                layers.into_iter().find_map(|labels| labels.get(key)).map(String::as_str)
            }),
        }
    }

    pub fn named(self, name: &'a str) -> Place<'a> {
        Place { name, origin: Origin::Launch(self) }
    }
}

impl<'a> Place<'a> {
    pub fn of(state_node: &'a StateNode) -> Self {
        Self { name: &state_node.name, origin: Origin::StateNode(state_node) }
    }

    pub fn label(&self, key: &str) -> Option<&'a str> {
        let own = match self.origin {
            Origin::StateNode(state_node) => state_node.labels.get(key).map(String::as_str),
            Origin::Launch(launch) => launch.label(key),
        };
        own.or_else(|| (key == keys::HOSTNAME).then_some(self.name))
    }

    pub fn domain(&self, key: &str) -> Option<&'a str> {
        if key == keys::HOSTNAME { Some(self.name) } else { self.label(key) }
    }

    /// What to call the hardware in a message.
    pub fn machine(&self) -> String {
        self.label(keys::INSTANCE_TYPE).unwrap_or("the node").to_owned()
    }

    pub fn taints(&self) -> &'a [Taint] {
        match self.origin {
            Origin::StateNode(state_node) => &state_node.taints,
            Origin::Launch(launch) => &launch.pool.template.taints,
        }
    }

    fn meets(&self, selector: &Selector) -> bool {
        selector.0.iter().all(|requirement| requirement.accepts(self.label(&requirement.key)))
    }

    /// True without terms.
    pub fn meets_any(&self, terms: &[Selector]) -> bool {
        terms.is_empty() || terms.iter().any(|term| self.meets(term))
    }

    pub fn is_selected_by(&self, spec: &PodSpec) -> bool {
        self.meets(&spec.node_selector) && self.meets_any(&spec.node_terms)
    }

    /// Whether a DaemonSet with this template gets a pod here.
    pub fn runs(&self, daemon: &PodSpec) -> bool {
        self.is_selected_by(daemon) && untolerated(self.taints(), &daemon.tolerations).is_none()
    }
}

pub(crate) fn untolerated<'t>(taints: &'t [Taint], tolerations: &[Toleration]) -> Option<&'t Taint> {
    let tolerated = |taint| tolerations.iter().any(|toleration| toleration.covers(taint));
    taints.iter().find(|taint| taint.effect != Effect::PreferNoSchedule && !tolerated(taint))
}
