//! NodePools and their EC2NodeClasses: whether they can launch just now, what they can launch, and
//! what they use.

use std::collections::BTreeMap;
use std::sync::Arc;

use joiner_model::preflight::PreflightSubject;
use joiner_model::{ConditionType, NodeClass, NodePool, PoolSupply, Resources, keys};

use super::Index;
use super::instance_types::Capacities;

impl Index {
    pub(super) fn set_pool(&mut self, name: &str, pool: Option<Arc<NodePool>>) {
        let old = match &pool {
            Some(pool) => self.pools.insert(name.to_owned(), pool.clone()),
            None => self.pools.remove(name),
        };
        if old == pool {
            return;
        }
        self.changes.pools.insert(name.to_owned());
        self.load_launches(name);
        match (old, pool) {
            // A new status changes nothing about what the NodePool can launch.
            (Some(old), Some(new))
                if *old
                    == (NodePool {
                        status: old.status.clone(),
                        ..NodePool::clone(&new)
                    }) => {}
            (Some(old), Some(new)) if old.template == new.template => self.supply_changed(),
            _ => {
                self.invalidate_instance_types();
                self.learn_capacities();
            }
        }
    }

    pub(super) fn set_class(&mut self, name: &str, class: Option<Arc<NodeClass>>) {
        let old = match &class {
            Some(class) => self.classes.insert(name.to_owned(), class.clone()),
            None => self.classes.remove(name),
        };
        if old == class {
            return;
        }
        self.changes.classes.insert(name.to_owned());
        if let Some(old) = &old {
            self.review_unusable_types(old, class.as_deref());
        }
        match (old, class) {
            (Some(old), Some(new)) if old.spec == new.spec && old.status == new.status => {
                self.supply_changed()
            }
            (_, None) => {
                self.instance_types.forget_class(name);
                self.placement_groups.remove(name);
                self.invalidate_instance_types();
            }
            _ => {
                self.invalidate_instance_types();
                self.learn_capacities();
            }
        }
    }

    /// Says why an EC2NodeClass can launch nothing, if that is so. The text is a clause to put
    /// after the class's name.
    pub fn class_problem(&self, name: &str) -> Option<String> {
        let Some(class) = self.class(name) else {
            return Some("does not exist".to_owned());
        };
        if class.deleted.is_some() {
            return Some("is being deleted".to_owned());
        }
        match class.status.conditions.get(ConditionType::Ready) {
            Some(ready) if ready.status == Some(false) => {
                Some(format!("is not ready: {}", ready.message))
            }
            Some(ready)
                if ready.status.is_some() && ready.observed_generation >= class.generation =>
            {
                None
            }
            _ if self.needs_class_status => Some("has not been resolved yet".to_owned()),
            _ => None,
        }
    }

    /// Returns a NodePool with its instance types and, if it can launch nothing just now, the
    /// reason.
    pub fn supply_of(&self, pool: &Arc<NodePool>) -> PoolSupply {
        let name = &pool.template.node_class;
        let backed_off = || {
            let backoff = self.class(name)?.backoff()?;
            Some(format!(
                "is backed off until {:.0}: its machines fail to join ({})",
                backoff.until?, backoff.cause
            ))
        };
        let blocked = if pool.deleted.is_some() {
            Some("it is being deleted".to_owned())
        } else if let Some(why) = self.refused_pools.get(&pool.name) {
            Some(why.clone())
        } else {
            self.class_problem(name)
                .or_else(backed_off)
                .map(|problem| format!("its EC2NodeClass {name} {problem}"))
        };
        let types = self.class(name).map(|class| {
            let types = self.types_of_class(class, Some(pool), Capacities::Latest);
            self.with_free_slots(class, types.list.clone())
        });
        PoolSupply {
            pool: self.with_learned_taints(pool),
            types: types.unwrap_or_default(),
            blocked,
        }
    }

    pub(crate) fn pools_of_class(&self, class: &str) -> Vec<Arc<NodePool>> {
        let pools = self
            .pools()
            .filter(|pool| pool.template.node_class == class);
        pools.cloned().collect()
    }

    /// Leaves a NodePool out of plans for this reason, or takes it back in.
    pub(crate) fn set_pool_refused(&mut self, pool: &str, why: Option<String>) {
        let old = match why.clone() {
            Some(why) => self.refused_pools.insert(pool.to_owned(), why),
            None => self.refused_pools.remove(pool),
        };
        if old != why {
            self.supply_changed();
        }
    }

    pub(crate) fn placement_group(&self, class: &str) -> Option<&String> {
        self.placement_groups.get(class)
    }

    pub(crate) fn set_placement_group(&mut self, class: &str, id: Option<String>) {
        if self.placement_group(class) == id.as_ref() {
            return;
        }
        match id {
            Some(id) => self.placement_groups.insert(class.to_owned(), id),
            None => self.placement_groups.remove(class),
        };
        self.revision += 1;
    }
}

/// Gathers what the preflight checks need to know about an EC2NodeClass.
pub fn preflight_subject(index: &Index, class: &Arc<NodeClass>) -> Arc<PreflightSubject> {
    let pools = index.pools_of_class(&class.name);
    let types = pools
        .first()
        .map(|pool| index.supply_of(pool).types)
        .unwrap_or_default();
    Arc::new(PreflightSubject {
        class: class.clone(),
        pools,
        types,
    })
}

/// Sums the capacity of each NodePool's NodeClaims, and counts them under [`keys::NODES`].
pub(crate) fn pool_usage(index: &Index) -> BTreeMap<String, Resources> {
    let mut usage = BTreeMap::<String, Resources>::new();
    for claim in index.claims() {
        let Some(pool) = claim.pool() else { continue };
        let mut capacity = claim.status.capacity.clone();
        for (name, amount) in index
            .node_of(claim)
            .into_iter()
            .flat_map(|node| node.capacity.iter())
        {
            capacity.set(name, amount);
        }
        capacity.set(keys::NODES, 1);
        *usage.entry(pool.to_owned()).or_default() += &capacity;
    }
    usage
}
