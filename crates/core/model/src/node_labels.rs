//! The labels that a new node gets: those of its NodePool, its instance type and its offering.

use crate::{InstanceType, Labels, NodeClaim, NodePool, PlannedNode, Requirement, keys};

impl NodePool {
    /// Returns the labels that this pool gives a NodeClaim, and so its node.
    ///
    /// As in Karpenter, these are the template's labels and the names of the pool and of its
    /// EC2NodeClass. `chosen` holds the values picked for labels that the pool's requirements leave
    /// open; see [`PlannedNode::chosen_labels`].
    pub fn node_labels(&self, chosen: &Labels) -> Labels {
        let mut labels = self.template.labels.clone();
        labels.extend(chosen.clone());
        labels.insert(keys::NODE_POOL.to_owned(), self.name.clone());
        labels.insert(
            keys::NODE_CLASS.to_owned(),
            self.template.node_class.clone(),
        );
        labels
    }

    /// Whether all the pool's nodes are Dedicated Instances.
    pub fn is_dedicated(&self) -> bool {
        is_dedicated(&self.template.labels, &self.template.requirements)
    }
}

impl NodeClaim {
    /// Whether the NodeClaim is for a Dedicated Instance.
    pub fn is_dedicated(&self) -> bool {
        is_dedicated(&self.labels, &self.template.requirements)
    }
}

impl Requirement {
    pub fn rules_out_shared_tenancy(&self) -> bool {
        self.key == keys::TENANCY && !self.accepts(Some("default"))
    }
}

/// Dedicated Instances cost more, so they are bought only where shared hardware is ruled out.
fn is_dedicated(labels: &Labels, requirements: &[Requirement]) -> bool {
    labels
        .get(keys::TENANCY)
        .is_some_and(|tenancy| tenancy == "dedicated")
        || requirements
            .iter()
            .any(Requirement::rules_out_shared_tenancy)
}

impl PlannedNode {
    /// Returns the labels that this node has once it is launched from `pool` as `instance_type`,
    /// and initialized.
    ///
    /// The node's name in the plan stands in for its hostname, which is not known before the
    /// launch.
    pub fn labels(&self, pool: &NodePool, instance_type: &InstanceType) -> Labels {
        let mut labels = pool.node_labels(&self.chosen_labels);
        labels.extend(instance_type.labels.clone());
        // A plan may choose another tenancy than the instance type's.
        labels.extend(self.chosen_labels.clone());
        labels.extend(
            self.offering
                .labels()
                .map(|(key, value)| (key.to_owned(), value.to_owned())),
        );
        labels
            .extend(keys::LIFECYCLE_LABELS.map(|(key, value)| (key.to_owned(), value.to_owned())));
        labels.insert(keys::HOSTNAME.to_owned(), self.name.clone());
        labels
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{NodeTemplate, Offering};

    fn labels<const N: usize>(pairs: [(&str, &str); N]) -> Labels {
        pairs
            .into_iter()
            .map(|(key, value)| (key.to_owned(), value.to_owned()))
            .collect()
    }

    #[test]
    fn a_planned_node_has_the_labels_of_its_pool_type_and_offering() {
        let template = NodeTemplate {
            labels: labels([("team", "web"), (keys::NODE_POOL, "another")]),
            node_class: "private".to_owned(),
            ..NodeTemplate::default()
        };
        let pool = NodePool {
            name: "general".to_owned(),
            template,
            ..NodePool::default()
        };
        let instance_type = InstanceType {
            labels: labels([(keys::ARCH, "arm64")]),
            ..InstanceType::default()
        };
        let node = PlannedNode {
            name: "general-1".to_owned(),
            offering: Offering {
                zone: "a".to_owned(),
                zone_id: Some("az1".to_owned()),
                ..Offering::default()
            },
            chosen_labels: labels([("shard", "2")]),
            ..PlannedNode::default()
        };
        let expected = labels([
            ("team", "web"),
            ("shard", "2"),
            (keys::NODE_POOL, "general"),
            (keys::NODE_CLASS, "private"),
            (keys::ARCH, "arm64"),
            (keys::ZONE, "a"),
            (keys::ZONE_ID, "az1"),
            (keys::CAPACITY_TYPE, "on-demand"),
            (keys::HOSTNAME, "general-1"),
            (keys::REGISTERED, "true"),
            (keys::INITIALIZED, "true"),
        ]);
        assert_eq!(node.labels(&pool, &instance_type), expected);
    }
}
