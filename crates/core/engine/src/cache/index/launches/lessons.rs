//! What a NodePool's nodes get although no plan expected it: taints that last, and DaemonSets.
//!
//! Snapshots include both, so the next plan is made for the nodes as they will really be. The
//! NodePool itself is not changed, and no node drifts. The real size of an instance type is learned
//! in `instance_types`, and kept by `sizes`.

use std::collections::BTreeMap;
use std::sync::Arc;

use joiner_model::{
    DaemonSet, Kind, Node, NodeClaim, NodePool, Object, ObjectKey, Pod, PodSpec, Requirement,
    Resources, Selector, SignedDuration, Taint, Timestamp, keys,
};
use serde::{Deserialize, Serialize};

use super::history::WINDOW;
use super::sizes::LearnedSizes;
use crate::cache::{Index, daemon_runs_on};
use crate::time::{later, seconds};

/// A lesson about a DaemonSet is checked against the NodePool's nodes this often.
const DAEMON_SET_REVIEW: SignedDuration = seconds(24 * 3600);

/// What has been learned about one NodePool.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", default)]
pub(super) struct Lessons {
    #[serde(skip_serializing_if = "Vec::is_empty")]
    taints: Vec<LearnedTaint>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    daemon_sets: Vec<LearnedDaemonSet>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub sizes: Option<LearnedSizes>,
}

/// A taint that the NodePool's nodes get and keep.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
struct LearnedTaint {
    taint: Taint,
    generations: [i64; 2],
    /// Only another launch can show that the taint no longer comes, so the lesson ends at this time.
    until: Timestamp,
}

/// A DaemonSet that selects the NodePool's nodes by a label that they get later, or whose pods
/// request more than its template.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
struct LearnedDaemonSet {
    namespace: String,
    name: String,
    /// The lesson holds only for this instance family, if it seems to be about hardware.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    family: Option<String>,
    /// These are the requests of a real pod, if admission has raised them.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    requests: BTreeMap<String, i64>,
    until: Timestamp,
}

impl LearnedDaemonSet {
    fn is_about(&self, set: &DaemonSet) -> bool {
        self.namespace == set.namespace && self.name == set.name
    }

    fn note_requests(&mut self, set: &DaemonSet, pod: &Pod) {
        for (name, amount) in pod.spec.requests.iter() {
            if amount > set.spec.requests.get(name) {
                let known = self.requests.entry(name.to_owned()).or_default();
                *known = amount.max(*known);
            }
        }
    }
}

impl Index {
    pub(in crate::cache::index) fn learned_taints<'a>(
        &'a self,
        pool: &str,
    ) -> impl Iterator<Item = &'a Taint> + use<'a> {
        let lessons = self.launches.lessons.get(pool).into_iter();
        lessons.flat_map(|lessons| lessons.taints.iter().map(|lesson| &lesson.taint))
    }

    /// Says which taints plans add to a NodePool's own, if any.
    pub fn describe_learned_taints(&self, pool: &str) -> Option<String> {
        let lessons = &self.launches.lessons.get(pool)?.taints;
        let until = lessons.iter().map(|lesson| lesson.until).max()?;
        let taints: Vec<_> = lessons.iter().map(|it| it.taint.to_string()).collect();
        Some(format!(
            "The nodes of NodePool {pool} get and keep the taint {}, which it does not declare. \
             Plans count on that until {until:.0}, or until it is edited",
            taints.join(", ")
        ))
    }

    /// Returns a NodePool as plans should see it.
    pub(in crate::cache::index) fn with_learned_taints(
        &self,
        pool: &Arc<NodePool>,
    ) -> Arc<NodePool> {
        let mut planned = pool.clone();
        for taint in self.learned_taints(&pool.name) {
            let template = &mut Arc::make_mut(&mut planned).template;
            template.taints.push(taint.clone());
        }
        planned
    }

    pub(crate) fn learn_taint(&mut self, pool: &NodePool, taint: &Taint, now: Timestamp) {
        let lesson = LearnedTaint {
            taint: taint.clone(),
            generations: self.generations_of(pool),
            until: later(now, WINDOW),
        };
        let lessons = self.launches.lessons.entry(pool.name.clone()).or_default();
        lessons.taints.retain(|old| !old.taint.is_same_as(taint));
        lessons.taints.push(lesson);
        self.lessons_changed();
    }

    /// Lists the DaemonSets that select a node, and would not select it by the labels that its plan
    /// knew.
    pub(crate) fn unplanned_daemon_sets(&self, claim: &NodeClaim, node: &Node) -> Vec<&DaemonSet> {
        let mut sets: Vec<_> = self
            .daemon_sets()
            .filter(|set| !set.spec.node_selector.0.is_empty() || !set.spec.node_terms.is_empty())
            .filter(|set| daemon_runs_on(set, &node.labels, &claim.template.taints))
            .collect();
        if !sets.is_empty() {
            let mut planned = claim.labels.clone();
            let known = node.labels.iter().filter(|(key, _)| {
                keys::is_set_by_instance(key)
                    || [keys::REGISTERED, keys::INITIALIZED].contains(&key.as_str())
            });
            planned.extend(known.map(|(key, value)| (key.clone(), value.clone())));
            sets.retain(|set| !daemon_runs_on(set, &planned, &[]));
        }
        sets
    }

    pub(crate) fn daemon_set_of(&self, pod: &Pod) -> Option<&DaemonSet> {
        let owner = pod.owner.as_ref().filter(|_| pod.is_daemon())?;
        let key = ObjectKey::new(Kind::DaemonSet, &pod.namespace, &owner.name);
        match self.objects.get(&key)? {
            Object::DaemonSet(set) => Some(set),
            _ => None,
        }
    }

    /// Lists the DaemonSet pods on a node that request more than their templates do.
    pub(crate) fn enlarged_daemons<'a>(
        &'a self,
        node: &Node,
    ) -> impl Iterator<Item = (&'a DaemonSet, &'a Arc<Pod>)> + use<'a> {
        self.pods_on(&node.name)
            .filter_map(|pod| Some((self.daemon_set_of(pod)?, pod)))
            .filter(|(set, pod)| !pod.spec.requests.fits_in(&set.spec.requests))
    }

    /// Learns that a DaemonSet runs on nodes like this NodeClaim's, with the requests of `pod` if
    /// one is given. Returns whether that is news.
    pub(crate) fn learn_daemon_set(
        &mut self,
        claim: &NodeClaim,
        set: &DaemonSet,
        pod: Option<&Pod>,
        now: Timestamp,
    ) -> bool {
        let Some(pool) = claim.pool().filter(|pool| self.pool(pool).is_some()) else {
            return false;
        };
        let has_accelerator = ["gpu-name", "accelerator-name"].iter().any(|name| {
            claim
                .labels
                .contains_key(&format!("{}{name}", keys::INSTANCE_PREFIX))
        });
        let needs_device = set.spec.requests.iter().any(|(name, _)| name.contains('/'));
        let family = claim.labels.get(keys::INSTANCE_FAMILY);
        let family = family.filter(|_| has_accelerator || needs_device).cloned();
        let lessons = self.launches.lessons.entry(pool.to_owned()).or_default();
        let before = lessons.clone();
        let known = lessons
            .daemon_sets
            .iter()
            .position(|it| it.is_about(set) && (it.family.is_none() || it.family == family));
        let position = known.unwrap_or_else(|| {
            lessons.daemon_sets.push(LearnedDaemonSet {
                namespace: set.namespace.clone(),
                name: set.name.clone(),
                family,
                requests: BTreeMap::new(),
                until: later(now, DAEMON_SET_REVIEW),
            });
            lessons.daemon_sets.len() - 1
        });
        if let Some(pod) = pod {
            lessons.daemon_sets[position].note_requests(set, pod);
        }
        let is_news = *lessons != before;
        if is_news {
            self.lessons_changed();
        }
        is_news
    }

    /// Returns a DaemonSet as plans should see it.
    pub(in crate::cache::index) fn with_lessons(&self, set: &DaemonSet) -> DaemonSet {
        let lessons: Vec<_> = (self.launches.lessons.iter())
            .flat_map(|(pool, lessons)| lessons.daemon_sets.iter().map(move |it| (pool, it)))
            .filter(|(_, lesson)| lesson.is_about(set))
            .collect();
        if lessons.is_empty() {
            return set.clone();
        }
        // The node selector is folded into each term, so that further terms can widen the choice.
        let mut spec = PodSpec::clone(&set.spec);
        let selector = std::mem::take(&mut spec.node_selector);
        if spec.node_terms.is_empty() {
            spec.node_terms.push(Selector::default());
        }
        for term in &mut spec.node_terms {
            term.0.extend_from_slice(&selector.0);
        }
        let own_terms = spec.node_terms.clone();
        for (pool, lesson) in lessons {
            let requests: Resources = lesson.requests.iter().map(|(name, n)| (name, *n)).collect();
            spec.requests.raise_to(&requests);
            for Selector(own) in &own_terms {
                let mut term = own.clone();
                term.retain(|requirement| self.is_planned_label(pool, &requirement.key));
                term.push(Requirement::equals(keys::NODE_POOL, pool));
                let family = lesson.family.iter();
                term.extend(family.map(|it| Requirement::equals(keys::INSTANCE_FAMILY, it)));
                spec.node_terms.push(Selector(term));
            }
        }
        DaemonSet {
            spec: Arc::new(spec),
            ..set.clone()
        }
    }

    /// Returns whether a plan decides this label for a NodePool's nodes.
    fn is_planned_label(&self, pool: &str, key: &str) -> bool {
        keys::is_set_by_instance(key)
            || self.pool(pool).is_some_and(|pool| {
                let mut requirements = pool.template.requirements.iter();
                requirements.any(|requirement| requirement.key == key)
            })
    }

    /// Ends or renews the lessons that are due, and returns when the next one is.
    pub(super) fn review_lessons(
        &mut self,
        now: Timestamp,
        generations: &BTreeMap<String, [i64; 2]>,
    ) -> Option<Timestamp> {
        let mut reviewed = self.launches.lessons.clone();
        reviewed.retain(|pool, _| generations.contains_key(pool));
        let mut next = Vec::new();
        for (pool, lessons) in &mut reviewed {
            lessons
                .taints
                .retain(|it| it.until > now && generations.get(pool) == Some(&it.generations));
            lessons
                .daemon_sets
                .retain_mut(|it| it.until > now || self.renew(pool, it, now));
            lessons.sizes.take_if(|sizes| sizes.until <= now);
            next.extend(lessons.sizes.iter().map(|it| it.until));
            next.extend(lessons.taints.iter().map(|it| it.until));
            next.extend(lessons.daemon_sets.iter().map(|it| it.until));
        }
        if reviewed != self.launches.lessons {
            self.launches.lessons = reviewed;
            self.lessons_changed();
        }
        next.into_iter().min()
    }

    /// Learns a lesson afresh from the NodePool's nodes. Returns whether any still bears it out.
    fn renew(&self, pool: &str, lesson: &mut LearnedDaemonSet, now: Timestamp) -> bool {
        let Some(set) = self.daemon_sets().find(|set| lesson.is_about(set)) else {
            return false;
        };
        lesson.requests.clear();
        lesson.until = later(now, DAEMON_SET_REVIEW);
        let mut is_unplanned = false;
        for claim in self.claims().filter(|claim| claim.pool() == Some(pool)) {
            let Some(node) = self.node_of(claim) else {
                continue;
            };
            is_unplanned |= self.unplanned_daemon_sets(claim, node).contains(&set);
            let pods = self.pods_on(&node.name);
            for pod in pods.filter(|pod| self.daemon_set_of(pod) == Some(set)) {
                lesson.note_requests(set, pod);
            }
        }
        is_unplanned || !lesson.requests.is_empty()
    }
}
