//! What a claim was launched with, kept on the claim so that drift can name the field and both values.
//!
//! Karpenter's hashes depend on the names of its Go types, so they cannot be reproduced. Joiner stamps hashes of a
//! version of its own, on claims first and on their pool and class last, which either controller can take over.

use std::collections::BTreeMap;

use joiner_model::{Labels, NodeClaim, NodeClass, NodePool, ObjectKey, Period, Taint, keys};
use serde::{Deserialize, Serialize};
use serde_json::Value;
use xxhash_rust::xxh3::xxh3_64;

use crate::cache::{Cache, Index};
use crate::names::DRIFTED;

/// On a claim: a [`Stamp`] as JSON.
const LAUNCHED_WITH: &str = "joiner.sh/launched-with";
const FORMAT: u32 = 1;
/// On a claim: `v1`. Karpenter made it.
const ADOPTED: &str = "joiner.sh/adopted";
const HASH_VERSION: &str = "joiner-v1";
/// Longer values are kept as digests.
const LONGEST_VALUE: usize = 100;
/// Changes to these show as dynamic drift, or not at all.
const NOT_STAMPED: [&str; 5] = [
    "subnetSelectorTerms",
    "securityGroupSelectorTerms",
    "amiSelectorTerms",
    "capacityReservationSelectorTerms",
    "ipPrefixCount",
];

/// Values by path. What is unset or empty is left out, so a field that a later release adds drifts nothing.
pub(crate) type Fields = BTreeMap<String, String>;

/// `None` stands for something that had changed before Joiner took the claim over.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Stamp {
    version: u32,
    pub pool: Option<Fields>,
    pub class: Option<Fields>,
}

/// A pool and its class as they are now.
pub(crate) struct Current<'a> {
    pool: &'a NodePool,
    class: &'a NodeClass,
    pub stamp: Stamp,
    text: String,
}

/// Which annotations hold a parent's hash and its version, and the reason for drift from it.
struct Parent {
    hash: &'static str,
    version: &'static str,
    drift: &'static str,
}

pub(crate) const POOL_DRIFT: &str = "NodePoolDrifted";
pub(crate) const CLASS_DRIFT: &str = "NodeClassDrift";
const POOL: Parent = Parent { hash: keys::POOL_HASH, version: keys::POOL_HASH_VERSION, drift: POOL_DRIFT };
const CLASS: Parent = Parent { hash: keys::CLASS_HASH, version: keys::CLASS_HASH_VERSION, drift: CLASS_DRIFT };

impl Parent {
    fn is_ours(&self, claim: &NodeClaim) -> bool {
        claim.annotations.get(self.version).is_some_and(|version| version == HASH_VERSION)
    }

    /// Hashes are compared only where their versions are equal.
    fn had_changed(&self, claim: &NodeClaim, parent: &Labels) -> bool {
        let same = |key| claim.annotations.get(key).zip(parent.get(key)).map(|(own, theirs)| own == theirs);
        let marked = claim.status.conditions.get(DRIFTED).is_some_and(|drifted| drifted.reason == self.drift);
        marked || (same(self.version) == Some(true) && same(self.hash) == Some(false))
    }

    fn annotations(&self, fields: Option<&Fields>) -> [(String, String); 2] {
        let hash = xxh3_64(serde_json::json!(fields).to_string().as_bytes());
        [(self.hash.to_owned(), hash.to_string()), (self.version.to_owned(), HASH_VERSION.to_owned())]
    }
}

impl<'a> Current<'a> {
    pub fn of(index: &'a Index, pool: &'a NodePool) -> Option<Self> {
        let class = index.class(&pool.template.node_class)?;
        let stamp = Stamp { version: FORMAT, pool: Some(pool_fields(pool)), class: Some(class_fields(class)) };
        Some(Self { pool, class, text: serde_json::json!(stamp).to_string(), stamp })
    }

    /// Whether the claim carries exactly this stamp, as most do, and Karpenter has not had it since.
    pub fn is_on(&self, claim: &NodeClaim) -> bool {
        claim.annotations.get(LAUNCHED_WITH) == Some(&self.text) && POOL.is_ours(claim) && CLASS.is_ours(claim)
    }

    /// The claim's own stamp. One that has none, or one of a later release, is taken to be up to date. Either way,
    /// a change that the controller before has found stands.
    pub fn stamp_of(&self, claim: &NodeClaim) -> Stamp {
        let stored = claim.annotations.get(LAUNCHED_WITH).and_then(|text| serde_json::from_str::<Stamp>(text).ok());
        let stored = stored.filter(|stamp| stamp.version == FORMAT);
        let found_changed = |parent: &Parent, annotations| {
            (stored.is_none() || !parent.is_ours(claim)) && parent.had_changed(claim, annotations)
        };
        let pool_changed = claim.template.node_class != self.class.name || found_changed(&POOL, &self.pool.annotations);
        let class_changed = found_changed(&CLASS, &self.class.annotations);
        let mut stamp = stored.unwrap_or_else(|| self.stamp.clone());
        stamp.pool.take_if(|fields| pool_changed && self.stamp.pool.as_ref() == Some(fields));
        stamp.class.take_if(|fields| class_changed && self.stamp.class.as_ref() == Some(fields));
        stamp
    }

    /// The annotations that a claim lacks.
    pub fn missing_on(&self, claim: &NodeClaim) -> Labels {
        if self.is_on(claim) {
            return Labels::new();
        }
        let mut wanted = annotations(&self.stamp_of(claim));
        wanted.extend(is_adopted(claim).then(|| (ADOPTED.to_owned(), crate::names::FORMAT.to_owned())));
        wanted.retain(|key, value| claim.annotations.get(key) != Some(value));
        wanted
    }
}

/// Whether Karpenter made the claim: it has Karpenter's hash and has never been stamped, or had when it was.
pub fn is_adopted(claim: &NodeClaim) -> bool {
    let has = |key| claim.annotations.contains_key(key);
    has(ADOPTED) || (has(POOL.version) && !has(LAUNCHED_WITH))
}

/// Whether the claim is left as Karpenter packed it.
pub(crate) fn awaits_opt_in(claim: &NodeClaim, pool: &NodePool) -> bool {
    !pool.settings.disruption.consolidate_adopted && is_adopted(claim)
}

fn annotations(stamp: &Stamp) -> Labels {
    let hashes = [POOL.annotations(stamp.pool.as_ref()), CLASS.annotations(stamp.class.as_ref())];
    hashes.into_iter().flatten().chain([(LAUNCHED_WITH.to_owned(), serde_json::json!(stamp).to_string())]).collect()
}

/// For a new claim of this pool.
pub(crate) fn claim_annotations(index: &Index, pool: &NodePool) -> Labels {
    Current::of(index, pool).map(|current| annotations(&current.stamp)).unwrap_or_default()
}

/// Stamps each pool and class whose claims all have their stamps stored. Until then it keeps the hash that they
/// are judged by.
pub(crate) fn stamp_parents(cache: &mut Cache) {
    // A claim without a pool is never stamped, and never drifts.
    let has_pool = |claim: &NodeClaim| claim.pool().is_some_and(|pool| cache.pool(pool).is_some());
    let is_stamped =
        |claim: &NodeClaim| claim.deleted.is_some() || !has_pool(claim) || POOL.is_ours(cache.stored_claim(claim));
    let mut due = Vec::new();
    let mut consider = |key, present: &Labels, wanted: [(String, String); 2], is_child: &dyn Fn(&NodeClaim) -> bool| {
        let is_ours = present.get(&wanted[1].0) == Some(&wanted[1].1);
        let mut children = cache.claims().filter(|claim| is_child(claim));
        if is_ours || children.all(|claim| is_stamped(claim)) {
            due.push((key, wanted));
        }
    };
    for pool in cache.pools() {
        let wanted = POOL.annotations(Some(&pool_fields(pool)));
        consider(ObjectKey::pool(&pool.name), &pool.annotations, wanted, &|claim| claim.pool() == Some(&pool.name));
    }
    for class in cache.classes() {
        let key = ObjectKey::global(joiner_model::Kind::NodeClass, &class.name);
        let wanted = CLASS.annotations(Some(&class_fields(class)));
        consider(key, &class.annotations, wanted, &|claim| claim.template.node_class == class.name);
    }
    due.into_iter().for_each(|(key, wanted)| cache.annotate(key, wanted));
}

fn pool_fields(pool: &NodePool) -> Fields {
    let template = &pool.template;
    let taints = |taints: &[Taint]| {
        let mut texts: Vec<_> = taints.iter().map(ToString::to_string).collect();
        texts.sort_unstable();
        texts.join(", ")
    };
    let period = |period: &Period| period.length.map(|length| format!("{}s", length.as_secs()));
    fields(&serde_json::json!({
        "labels": template.labels,
        "annotations": template.annotations,
        "nodeClassRef": template.node_class,
        "taints": Some(taints(&template.taints)).filter(|text| !text.is_empty()),
        "startupTaints": Some(taints(&template.startup_taints)).filter(|text| !text.is_empty()),
        "expireAfter": period(&template.expire_after),
        "terminationGracePeriod": period(&template.termination_grace_period),
    }))
}

fn class_fields(class: &NodeClass) -> Fields {
    let mut spec = serde_json::json!(class.spec);
    NOT_STAMPED.into_iter().for_each(|field| spec[field] = Value::Null);
    spec["amiFamily"] = class.family().as_str().into();
    // User data may hold secrets, however short it is.
    spec["userData"] = class.spec.user_data.as_deref().map(digest).into();
    fields(&spec)
}

fn fields(value: &Value) -> Fields {
    let mut fields = Fields::new();
    flatten(String::new(), value, &mut fields);
    fields
}

fn flatten(path: String, value: &Value, fields: &mut Fields) {
    match value {
        Value::Null => {}
        Value::Bool(false) if path.ends_with(".rootVolume") => {}
        Value::Object(members) => {
            let dot = if path.is_empty() { "" } else { "." };
            members.iter().for_each(|(key, member)| flatten(format!("{path}{dot}{key}"), member, fields));
        }
        // The order of a list means nothing to a machine.
        Value::Array(items) => {
            let mut sorted: Vec<_> = items.iter().collect();
            sorted.sort_by_cached_key(|item| self::fields(item));
            sorted
                .into_iter()
                .enumerate()
                .for_each(|(position, item)| flatten(format!("{path}[{position}]"), item, fields));
        }
        Value::String(text) if text.len() > LONGEST_VALUE => drop(fields.insert(path, digest(text))),
        Value::String(text) => drop(fields.insert(path, text.clone())),
        other => drop(fields.insert(path, other.to_string())),
    }
}

fn digest(text: &str) -> String {
    format!("digest {:016x}", xxh3_64(text.as_bytes()))
}

#[cfg(test)]
mod tests {
    use super::*;

    /// A change of this text replaces every node of every cluster that upgrades.
    #[test]
    fn the_stamp_of_a_default_pool_and_class_never_changes() {
        let stamp = Stamp {
            version: FORMAT,
            pool: Some(pool_fields(&NodePool::default())),
            class: Some(class_fields(&NodeClass::default())),
        };
        let expected = serde_json::json!({
            "version": 1,
            "pool": {"nodeClassRef": ""},
            "class": {
                "amiFamily": "AL2023",
                "metadataOptions.httpEndpoint": "enabled",
                "metadataOptions.httpProtocolIPv6": "disabled",
                "metadataOptions.httpPutResponseHopLimit": "1",
                "metadataOptions.httpTokens": "required",
            },
        });
        assert_eq!(serde_json::json!(stamp), expected);
    }
}
