//! Builders of NodePools and EC2NodeClasses.

use joiner_model::{
    CapacityType, ConsolidationPolicy, DisruptionBudget, Effect, IntOrPercent, NodeClass,
    NodeClassSpec, NodePool, NodeTemplate, Object, Operator, Period, Requirement, SelectorTerm,
    SignedDuration, Taint, keys, quantity,
};

/// Builds a NodePool that [`crate::Sim::apply`] takes.
#[derive(Debug, Clone)]
pub struct PoolBuilder(pub NodePool);

/// Starts an on-demand pool of the class `default`. Its nodes never expire, and its disruption
/// settings are Karpenter's defaults.
pub fn pool(name: &str) -> PoolBuilder {
    let template = NodeTemplate {
        node_class: "default".into(),
        ..NodeTemplate::default()
    };
    PoolBuilder(NodePool {
        name: name.into(),
        template,
        ..NodePool::default()
    })
    .capacity_types(&[CapacityType::OnDemand])
}

fn period(length: SignedDuration) -> Period {
    Period {
        length: Some(length),
        text: format!("{}s", length.as_secs()),
    }
}

impl PoolBuilder {
    pub fn with(mut self, edit: impl FnOnce(&mut NodePool)) -> Self {
        edit(&mut self.0);
        self
    }

    /// Requires one of these values for a label, in place of any earlier requirement on it.
    pub fn require(self, key: &str, values: &[&str]) -> Self {
        self.with(|pool| {
            pool.template
                .requirements
                .retain(|requirement| requirement.key != key);
            pool.template.requirements.push(Requirement::new(
                key,
                Operator::In,
                values.iter().copied(),
            ));
        })
    }

    pub fn families(self, families: &[&str]) -> Self {
        self.require(keys::INSTANCE_FAMILY, families)
    }

    pub fn types(self, instance_types: &[&str]) -> Self {
        self.require(keys::INSTANCE_TYPE, instance_types)
    }

    pub fn capacity_types(self, capacity_types: &[CapacityType]) -> Self {
        self.require(
            keys::CAPACITY_TYPE,
            &capacity_types
                .iter()
                .map(|it| it.as_str())
                .collect::<Vec<_>>(),
        )
    }

    pub fn spot(self) -> Self {
        self.capacity_types(&[CapacityType::Spot])
    }

    pub fn label(self, key: &str, value: &str) -> Self {
        self.with(|pool| {
            pool.template.labels.insert(key.into(), value.into());
        })
    }

    /// Adds a taint with the effect `NoSchedule`.
    pub fn taint(self, key: &str) -> Self {
        self.with(|pool| {
            pool.template
                .taints
                .push(Taint::new(key, Effect::NoSchedule))
        })
    }

    pub fn startup_taint(self, key: &str) -> Self {
        self.with(|pool| {
            pool.template
                .startup_taints
                .push(Taint::new(key, Effect::NoSchedule))
        })
    }

    #[track_caller]
    pub fn limit(self, resource: &str, amount: &str) -> Self {
        let amount = quantity::parse(resource, amount).expect("a quantity");
        self.with(|pool| pool.limits.extend([(resource.into(), amount)]))
    }

    pub fn policy(self, policy: ConsolidationPolicy) -> Self {
        self.with(|pool| pool.disruption.policy = policy)
    }

    pub fn consolidate_after(self, wait: SignedDuration) -> Self {
        self.with(|pool| pool.disruption.consolidate_after = Some(wait))
    }

    pub fn never_consolidate(self) -> Self {
        self.with(|pool| pool.disruption.consolidate_after = None)
    }

    /// Sets the pool's only disruption budget, which holds for every reason and at all times.
    pub fn budget(self, nodes: IntOrPercent) -> Self {
        self.with(|pool| {
            pool.disruption.budgets = vec![DisruptionBudget {
                nodes,
                ..DisruptionBudget::default()
            }]
        })
    }

    pub fn expire_after(self, age: SignedDuration) -> Self {
        self.with(|pool| pool.template.expire_after = period(age))
    }

    pub fn termination_grace(self, length: SignedDuration) -> Self {
        self.with(|pool| pool.template.termination_grace_period = period(length))
    }
}

impl From<PoolBuilder> for Object {
    fn from(builder: PoolBuilder) -> Self {
        Self::NodePool(builder.0.into())
    }
}

/// Builds an EC2NodeClass that [`crate::Sim::apply`] takes.
#[derive(Debug, Clone)]
pub struct ClassBuilder(pub NodeClass);

/// Starts a class with the latest AL2023, whose subnets and security groups are chosen by a tag.
pub fn node_class(name: &str) -> ClassBuilder {
    let tags = [("karpenter.sh/discovery".into(), "simulated".into())].into();
    let terms = vec![SelectorTerm {
        tags,
        ..SelectorTerm::default()
    }];
    let spec = NodeClassSpec {
        subnet_selector_terms: terms.clone(),
        security_group_selector_terms: terms,
        role: Some("node".into()),
        ..NodeClassSpec::default()
    };
    ClassBuilder(NodeClass {
        name: name.into(),
        spec,
        ..NodeClass::default()
    })
    .alias("al2023@latest")
}

impl ClassBuilder {
    pub fn with(mut self, edit: impl FnOnce(&mut NodeClassSpec)) -> Self {
        edit(&mut self.0.spec);
        self
    }

    pub fn alias(self, alias: &str) -> Self {
        self.with(|spec| {
            spec.ami_selector_terms = vec![SelectorTerm {
                alias: Some(alias.into()),
                ..SelectorTerm::default()
            }]
        })
    }
}

impl From<ClassBuilder> for Object {
    fn from(builder: ClassBuilder) -> Self {
        Self::NodeClass(builder.0.into())
    }
}
