//! The periodic tasks: refreshing the catalogue, and garbage collecting whatever has lost its
//! owner.
//!
//! This file has the schedule. `instances` has the rules for leaked instances and NodeClaims, and
//! the cloud provider decides which launch templates and instance profiles are old enough to
//! delete.

mod instances;

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use joiner_model::cloud::request::{self, Request};
use joiner_model::cloud::{CloudError, ErrorKind, Instance};
use joiner_model::{Catalog, SignedDuration, Timestamp, keys};

use crate::cache::{Changes, Index};
use crate::context::Context;
use crate::reconciler::Reconciler;
use crate::signals::CatalogState;
use crate::time::{backoff, later, seconds};

/// The first plan waits this long for the cloud's catalogue, and then makes do with the one at
/// hand.
const CATALOG_WAIT: SignedDuration = seconds(30);
/// Instances are listed this often just after a start.
const STARTUP_LISTING_INTERVAL: SignedDuration = seconds(20);

/// Something that is done on a timer, with one call to the cloud.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum PeriodicTask {
    RefreshCatalog,
    ListInstances,
    DeleteLaunchTemplates,
    DeleteInstanceProfiles,
}

impl PeriodicTask {
    const ALL: [Self; 4] = [
        Self::RefreshCatalog,
        Self::ListInstances,
        Self::DeleteLaunchTemplates,
        Self::DeleteInstanceProfiles,
    ];

    fn interval(self) -> SignedDuration {
        SignedDuration::from_mins(match self {
            Self::RefreshCatalog => 12 * 60,
            Self::ListInstances => 2,
            Self::DeleteLaunchTemplates => 10,
            Self::DeleteInstanceProfiles => 30,
        })
    }

    fn runs_at_start(self) -> bool {
        matches!(self, Self::RefreshCatalog | Self::ListInstances)
    }

    fn description(self) -> &'static str {
        match self {
            Self::RefreshCatalog => "loading instance types and prices",
            Self::ListInstances => "listing instances",
            Self::DeleteLaunchTemplates => "deleting unused launch templates",
            Self::DeleteInstanceProfiles => "deleting unused instance profiles",
        }
    }
}

/// Runs each [`PeriodicTask`] when it is due.
#[derive(Debug, Default)]
pub(crate) struct GarbageCollector {
    started: Option<Timestamp>,
    /// When each task runs next. A task that is under way is not listed.
    due: BTreeMap<PeriodicTask, Timestamp>,
    /// How often in a row each task has failed.
    failures: BTreeMap<PeriodicTask, u32>,
    /// The tasks whose lack of an IAM permission has been reported, which happens only once.
    denied: BTreeSet<PeriodicTask>,
    /// Plans wait for the first catalogue until this time.
    catalog_deadline: Option<Timestamp>,
}

impl Reconciler for GarbageCollector {
    fn reconcile(&mut self, cx: &mut Context, _: &Changes) {
        if self.started.is_none() {
            self.started = Some(cx.now);
            self.catalog_deadline = Some(cx.after(CATALOG_WAIT));
            for task in PeriodicTask::ALL {
                self.due.insert(
                    task,
                    if task.runs_at_start() {
                        cx.now
                    } else {
                        cx.after(task.interval())
                    },
                );
            }
        }
        self.catalog_deadline
            .take_if(|deadline| *deadline <= cx.now);
        let catalog = if self.catalog_deadline.is_none() {
            CatalogState::Ready
        } else {
            CatalogState::Loading
        };
        cx.signals.catalog.publish(catalog);
        for task in PeriodicTask::ALL {
            if self.due.get(&task).is_some_and(|due| *due <= cx.now) {
                self.start(cx, task);
            }
        }
    }

    fn next_wake(&self) -> Option<Timestamp> {
        self.due
            .values()
            .copied()
            .chain(self.catalog_deadline)
            .min()
    }
}

impl GarbageCollector {
    fn start(&mut self, cx: &mut Context, task: PeriodicTask) {
        self.due.remove(&task);
        match task {
            PeriodicTask::RefreshCatalog => {
                cx.call_cloud(request::load_catalog(), Self::on_catalog)
            }
            PeriodicTask::ListInstances => {
                let asked = cx.now;
                cx.call_cloud(
                    request::list_instances(),
                    move |this: &mut Self, cx, reply| {
                        this.on_listing(cx, asked, reply);
                    },
                );
            }
            PeriodicTask::DeleteLaunchTemplates => {
                clean_up(cx, task, request::delete_unused_launch_templates())
            }
            // While the breaker is open, a profile that seems unused may belong to instances that
            // the cache lacks.
            PeriodicTask::DeleteInstanceProfiles if cx.breaker.is_open() => {
                self.due.insert(task, cx.after(task.interval()));
            }
            PeriodicTask::DeleteInstanceProfiles => {
                let in_use = profiles_in_use(&cx.cache);
                clean_up(cx, task, request::delete_unused_instance_profiles(in_use));
            }
        }
    }

    fn on_catalog(&mut self, cx: &mut Context, reply: Result<Arc<Catalog>, CloudError>) {
        let task = PeriodicTask::RefreshCatalog;
        self.catalog_deadline = None;
        let catalog = match reply {
            Ok(catalog) => catalog,
            Err(error) => return self.on_failure(cx, task, &error),
        };
        if catalog.caveats.is_empty() {
            self.on_success(cx, task, task.interval());
        } else {
            // A caveat may come from one failed price lookup, or may hold for good, so the retries
            // slow down.
            let failures = self.failures.entry(task).or_default();
            let wait = SignedDuration::from_mins(15 << (*failures).min(6));
            *failures += 1;
            self.due.insert(task, cx.after(wait.min(task.interval())));
        }
        cx.cache.set_catalog(catalog);
    }

    fn on_listing(
        &mut self,
        cx: &mut Context,
        asked: Timestamp,
        reply: Result<Vec<Instance>, CloudError>,
    ) {
        let task = PeriodicTask::ListInstances;
        let listed = match reply {
            Ok(listed) => listed,
            Err(error) => return self.on_failure(cx, task, &error),
        };
        instances::garbage_collect(cx, listed, asked);
        // An instance that the last controller left behind may have been too young to judge, or not
        // listed yet.
        let is_starting = self
            .started
            .is_some_and(|started| cx.now < later(started, task.interval()));
        self.on_success(
            cx,
            task,
            if is_starting {
                STARTUP_LISTING_INTERVAL
            } else {
                task.interval()
            },
        );
    }

    fn on_success(&mut self, cx: &Context, task: PeriodicTask, wait: SignedDuration) {
        self.failures.remove(&task);
        self.due.insert(task, cx.after(wait));
    }

    /// Retries a task sooner than its interval, unless it lacks a permission, which a retry would
    /// not fix.
    fn on_failure(&mut self, cx: &mut Context, task: PeriodicTask, error: &CloudError) {
        let is_denied = error.kind == ErrorKind::Denied;
        if !is_denied || self.denied.insert(task) {
            cx.outbox
                .warn(format!("{} failed: {error}", task.description()));
        }
        let failures = self.failures.remove(&task).unwrap_or(0) + 1;
        let mut wait = task.interval();
        if !is_denied {
            self.failures.insert(task, failures);
            wait = wait.min(backoff(failures) * 10);
        }
        self.due.insert(task, cx.after(wait));
    }
}

/// Starts a task that the cloud provider carries out by itself.
fn clean_up(cx: &mut Context, task: PeriodicTask, request: Request<()>) {
    cx.call_cloud(
        request,
        move |collector: &mut GarbageCollector, cx, reply| match reply {
            Ok(()) => collector.on_success(cx, task, task.interval()),
            Err(error) => collector.on_failure(cx, task, &error),
        },
    );
}

fn profiles_in_use(index: &Index) -> BTreeSet<String> {
    let of_classes = index
        .classes()
        .filter_map(|class| class.status.instance_profile.as_ref());
    let of_claims = index
        .claims()
        .filter_map(|claim| claim.annotations.get(keys::INSTANCE_PROFILE_NAME));
    // Older releases of Karpenter did not annotate their NodeClaims, so the instances are asked
    // too.
    let of_instances = index
        .claims()
        .filter_map(|claim| index.instance_of(claim)?.instance_profile.as_ref());
    of_classes
        .chain(of_claims)
        .chain(of_instances)
        .cloned()
        .collect()
}
