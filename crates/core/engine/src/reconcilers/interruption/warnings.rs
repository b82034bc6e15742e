//! Warns operators when interruptions go unhandled, or are also handled by
//! aws-node-termination-handler. It also notices changes of interruption policy.

use std::collections::{BTreeMap, BTreeSet};

use joiner_model::ConditionType::InterruptionsHandled;
use joiner_model::cloud::CloudError;
use joiner_model::interruption::{GroupMode, MaintenancePolicies, RebalancePolicy};
use joiner_model::{CapacityType, Kind, Labels, NodePool, ObjectKey, Patch, keys};

use super::response;
use crate::cache::Changes;
use crate::context::Context;
use crate::outbox::Priority;

/// What has been reported so far.
#[derive(Default)]
pub(super) struct SetupWarnings {
    /// The code of the queue's error that the NodePools' conditions report.
    outage: Option<String>,
    /// The workloads of aws-node-termination-handler that have been reported.
    handlers: BTreeSet<ObjectKey>,
    /// Each NodePool's policies as they were last seen.
    policies: BTreeMap<String, (Option<RebalancePolicy>, MaintenancePolicies)>,
}

impl SetupWarnings {
    pub fn reconcile(&mut self, cx: &mut Context, changes: &Changes, outage: Option<&CloudError>) {
        let code = outage.map(|error| error.code.clone());
        let mut pools = changes.pools.clone();
        if code != self.outage {
            pools.extend(cx.cache.pools().map(|pool| pool.name.clone()));
        }
        self.outage = code;
        let mut review = changes.others.contains(&ObjectKey::settings());
        for name in &pools {
            let Some(pool) = cx.cache.pool(name).cloned() else {
                self.policies.remove(name);
                continue;
            };
            let policies = (
                pool.settings.on_rebalance,
                pool.settings.on_maintenance.clone(),
            );
            review |= self
                .policies
                .insert(name.clone(), policies.clone())
                .is_some_and(|old| old != policies);
            set_condition(cx, &pool, outage);
        }
        if review {
            response::requeue_recorded(cx);
        }
        for key in changes
            .others
            .iter()
            .filter(|key| is_termination_handler(key))
        {
            if cx.cache.get(key).is_none() {
                self.handlers.remove(key);
            } else if self.handlers.insert(key.clone()) {
                warn_of_termination_handler(cx, key);
            }
        }
    }
}

fn allows_spot(pool: &NodePool) -> bool {
    let spot: Labels = [(
        keys::CAPACITY_TYPE.to_owned(),
        CapacityType::Spot.as_str().to_owned(),
    )]
    .into();
    let mut wanted = pool
        .template
        .requirements
        .iter()
        .filter(|requirement| requirement.key == keys::CAPACITY_TYPE);
    wanted.all(|requirement| requirement.matches(&spot))
        && CapacityType::from_labels(&pool.template.labels)
            .is_none_or(|fixed| fixed == CapacityType::Spot)
}

fn set_condition(cx: &mut Context, pool: &NodePool, outage: Option<&CloudError>) {
    let key = ObjectKey::pool(&pool.name);
    let old = pool.status.conditions.get(InterruptionsHandled);
    if !allows_spot(pool) {
        let mut status = pool.status.clone();
        status.conditions.remove(InterruptionsHandled);
        return cx
            .cache
            .patch(key, Patch::PoolStatus(status), Priority::Normal);
    }
    let (reason, cause) = match (&cx.cache.settings().interruption.queue, outage) {
        (None, _) => (
            "NoInterruptionQueue",
            "INTERRUPTION_QUEUE is not set; `joiner infra apply` creates a queue".to_owned(),
        ),
        (Some(_), Some(error)) => (
            "QueueUnreadable",
            format!("the queue cannot be read ({})", error.code),
        ),
        (Some(_), None) => {
            return cx.cache.set_pool_condition(
                &pool.name,
                InterruptionsHandled,
                Some(true),
                ("", ""),
            );
        }
    };
    let message = format!(
        "Interruptions are not handled, so spot nodes will vanish without a drain: {cause}"
    );
    if old.is_none_or(|old| old.reason != reason) {
        cx.outbox
            .warning_event(key, "InterruptionsNotHandled", &message);
    }
    cx.cache.set_pool_condition(
        &pool.name,
        InterruptionsHandled,
        Some(false),
        (reason, &message),
    );
}

fn is_termination_handler(key: &ObjectKey) -> bool {
    [Kind::DaemonSet, Kind::Deployment].contains(&key.kind)
        && key.name.contains("node-termination-handler")
}

fn warn_of_termination_handler(cx: &mut Context, key: &ObjectKey) {
    let settings = &cx.cache.settings().interruption;
    let advice = match (&settings.queue, settings.group_nodes) {
        (None, _) => {
            "it may drain a node without Joiner learning why; set INTERRUPTION_QUEUE, then remove \
             it"
        }
        (Some(_), GroupMode::Off | GroupMode::DryRun) => {
            "keep it away from the nodes of pools, and from Joiner's queue"
        }
        (Some(_), _) => {
            "Joiner drains the nodes of Auto Scaling groups too, so remove it, or set group-nodes \
             to off"
        }
    };
    let message = format!("aws-node-termination-handler runs here as {key}: {advice}");
    let pools: Vec<_> = cx
        .cache
        .pools()
        .map(|pool| ObjectKey::pool(&pool.name))
        .collect();
    pools.into_iter().for_each(|pool| {
        cx.outbox
            .warning_event(pool, "TerminationHandlerPresent", &message)
    });
    cx.outbox.warn(message);
}
