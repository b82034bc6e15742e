//! Static drift: the fields of its NodePool and EC2NodeClass that a NodeClaim was launched with.
//!
//! The fields are stored on the NodeClaim, so that a drift message can name the field and both of
//! its values.
//!
//! Karpenter's hashes depend on the names of its Go types, so they cannot be reproduced. Joiner
//! writes hashes under a hash version of its own, on NodeClaims first and on their NodePool and
//! EC2NodeClass last. Either controller can then take over from the other without replacing nodes.

use std::collections::{BTreeMap, BTreeSet};

use joiner_model::annotations::{ADOPTED, CLUSTER_CA};
use joiner_model::{
    ConditionType, DriftReason, Labels, NodeClaim, NodeClass, NodePool, ObjectKey, Period, Taint,
    keys,
};
use serde::{Deserialize, Serialize};
use serde_json::Value;
use xxhash_rust::xxh3::xxh3_64;

use crate::cache::{Cache, Index};

/// This annotation of a NodeClaim holds a [`LaunchSpec`] as JSON.
const LAUNCHED_WITH: &str = "joiner.sh/launched-with";
const FORMAT: u32 = 1;
const HASH_VERSION: &str = "joiner-v1";
/// Longer values are kept as digests.
const LONGEST_VALUE: usize = 100;
/// A change to these fields of an EC2NodeClass shows as dynamic drift, or not at all.
const NOT_STATIC: [&str; 5] = [
    "subnetSelectorTerms",
    "securityGroupSelectorTerms",
    "amiSelectorTerms",
    "capacityReservationSelectorTerms",
    "ipPrefixCount",
];

/// Values by their path. A field that is unset or empty is left out, so a field that a later
/// release adds drifts nothing.
pub(crate) type Fields = BTreeMap<String, String>;

/// The fields that cause static drift. `None` stands for a NodePool or EC2NodeClass that had
/// changed before Joiner took the NodeClaim over, so that its old fields are unknown.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct LaunchSpec {
    version: u32,
    pub pool: Option<Fields>,
    pub class: Option<Fields>,
}

/// A NodePool and its EC2NodeClass as they are now, and what a new NodeClaim would be launched
/// with.
pub(crate) struct DesiredSpec<'a> {
    pool: &'a NodePool,
    class: &'a NodeClass,
    pub spec: LaunchSpec,
    /// This is `spec` as the annotation stores it.
    text: String,
    cluster_ca: Option<&'a str>,
}

/// The hash annotations of a NodePool or an EC2NodeClass, and the drift that a change of it causes.
struct Parent {
    hash: &'static str,
    version: &'static str,
    drift: DriftReason,
}

const POOL: Parent = Parent {
    hash: keys::POOL_HASH,
    version: keys::POOL_HASH_VERSION,
    drift: DriftReason::NodePoolDrifted,
};
const CLASS: Parent = Parent {
    hash: keys::CLASS_HASH,
    version: keys::CLASS_HASH_VERSION,
    drift: DriftReason::NodeClassDrift,
};

impl Parent {
    fn is_ours(&self, claim: &NodeClaim) -> bool {
        claim
            .annotations
            .get(self.version)
            .is_some_and(|version| version == HASH_VERSION)
    }

    /// Returns whether the previous controller had found, or would find, the NodeClaim drifted from
    /// this parent. Hashes can be compared only where their versions are equal.
    fn had_changed(&self, claim: &NodeClaim, parent: &Labels) -> bool {
        let same = |key| {
            claim
                .annotations
                .get(key)
                .zip(parent.get(key))
                .map(|(own, theirs)| own == theirs)
        };
        let marked = claim
            .status
            .conditions
            .get(ConditionType::Drifted)
            .is_some_and(|drifted| drifted.reason == self.drift.as_str());
        marked || (same(self.version) == Some(true) && same(self.hash) == Some(false))
    }

    fn annotations(&self, fields: Option<&Fields>) -> [(String, String); 2] {
        let hash = xxh3_64(serde_json::json!(fields).to_string().as_bytes());
        [
            (self.hash.to_owned(), hash.to_string()),
            (self.version.to_owned(), HASH_VERSION.to_owned()),
        ]
    }
}

impl<'a> DesiredSpec<'a> {
    pub fn of(index: &'a Index, pool: &'a NodePool) -> Option<Self> {
        let class = index.class(&pool.template.node_class)?;
        let spec = LaunchSpec {
            version: FORMAT,
            pool: Some(pool_fields(pool)),
            class: Some(class_fields(class)),
        };
        Some(Self {
            pool,
            class,
            text: serde_json::json!(spec).to_string(),
            spec,
            cluster_ca: index.settings().cluster_ca.as_deref(),
        })
    }

    /// Returns whether the NodeClaim was launched with exactly this spec, as most are, and
    /// Karpenter has not annotated it since.
    pub fn matches(&self, claim: &NodeClaim) -> bool {
        claim.annotations.get(LAUNCHED_WITH) == Some(&self.text)
            && POOL.is_ours(claim)
            && CLASS.is_ours(claim)
    }

    /// Returns what the NodeClaim was launched with. A NodeClaim that has no such annotation, or
    /// one from a later release, is taken to be up to date. In every case, drift that the previous
    /// controller found still stands.
    pub fn launched_with(&self, claim: &NodeClaim) -> LaunchSpec {
        let stored = claim
            .annotations
            .get(LAUNCHED_WITH)
            .and_then(|text| serde_json::from_str::<LaunchSpec>(text).ok());
        let stored = stored.filter(|spec| spec.version == FORMAT);
        let found_changed = |parent: &Parent, annotations| {
            (stored.is_none() || !parent.is_ours(claim)) && parent.had_changed(claim, annotations)
        };
        let pool_changed = claim.template.node_class != self.class.name
            || found_changed(&POOL, &self.pool.annotations);
        let class_changed = found_changed(&CLASS, &self.class.annotations);
        let mut spec = stored.unwrap_or_else(|| self.spec.clone());
        spec.pool
            .take_if(|fields| pool_changed && self.spec.pool.as_ref() == Some(fields));
        spec.class
            .take_if(|fields| class_changed && self.spec.class.as_ref() == Some(fields));
        spec
    }

    /// Returns the annotations that a NodeClaim should have and lacks.
    pub fn missing_on(&self, claim: &NodeClaim) -> Labels {
        // A NodeClaim that names no CA is taken to have the present one.
        let mut wanted = Labels::new();
        if !CLUSTER_CA.is_present(&claim.annotations) {
            wanted.extend(self.cluster_ca.map(|digest| CLUSTER_CA.entry(digest)));
        }
        if self.matches(claim) {
            return wanted;
        }
        wanted.extend(annotations(&self.launched_with(claim)));
        if is_adopted(claim) {
            wanted.extend([ADOPTED.entry("")]);
        }
        wanted.retain(|key, value| claim.annotations.get(key) != Some(value));
        wanted
    }
}

/// Returns whether Karpenter created the NodeClaim. Such a NodeClaim has Karpenter's hash and no
/// launch spec, until Joiner adds a launch spec and marks it as adopted.
pub fn is_adopted(claim: &NodeClaim) -> bool {
    let has = |key| claim.annotations.contains_key(key);
    has(ADOPTED.key) || (has(POOL.version) && !has(LAUNCHED_WITH))
}

/// Returns whether the NodeClaim is left as Karpenter packed it, because its NodePool has not opted
/// in to consolidating adopted nodes.
pub(crate) fn awaits_opt_in(claim: &NodeClaim, pool: &NodePool) -> bool {
    !pool.settings.disruption.consolidate_adopted && is_adopted(claim)
}

fn annotations(spec: &LaunchSpec) -> Labels {
    let hashes = [
        POOL.annotations(spec.pool.as_ref()),
        CLASS.annotations(spec.class.as_ref()),
    ];
    hashes
        .into_iter()
        .flatten()
        .chain([(
            LAUNCHED_WITH.to_owned(),
            serde_json::json!(spec).to_string(),
        )])
        .collect()
}

/// Returns the annotations for a new NodeClaim of this NodePool.
pub(crate) fn claim_annotations(index: &Index, pool: &NodePool) -> Labels {
    let Some(desired) = DesiredSpec::of(index, pool) else {
        return Labels::new();
    };
    let mut annotations = annotations(&desired.spec);
    annotations.extend(desired.cluster_ca.map(|digest| CLUSTER_CA.entry(digest)));
    annotations
}

/// Returns the digest of a bundle of certificates in PEM, for [`joiner_model::Settings::cluster_ca`].
/// It does not depend on their order, their line breaks or the text between them.
pub fn ca_digest(pem: &str) -> String {
    let blocks = pem.split("-----BEGIN CERTIFICATE-----").skip(1);
    let body = |block: &str| -> String {
        let until_end = block.chars().take_while(|letter| *letter != '-');
        until_end.filter(|letter| !letter.is_whitespace()).collect()
    };
    let certificates: BTreeSet<_> = blocks.map(body).collect();
    let joined = Vec::from_iter(certificates).join(" ");
    format!("{:016x}", xxh3_64(joined.as_bytes()))
}

/// Writes Joiner's hash on each NodePool and EC2NodeClass whose NodeClaims all have their launch
/// specs stored. Until then it keeps Karpenter's hash, by which those NodeClaims are judged.
pub(crate) fn annotate_parents(cache: &mut Cache) {
    // A NodeClaim without a NodePool is never annotated, and never drifts.
    let has_pool = |claim: &NodeClaim| claim.pool().is_some_and(|pool| cache.pool(pool).is_some());
    let is_annotated = |claim: &NodeClaim| {
        claim.deleted.is_some() || !has_pool(claim) || POOL.is_ours(cache.stored_claim(claim))
    };
    let mut due = Vec::new();
    let mut consider = |key,
                        present: &Labels,
                        wanted: [(String, String); 2],
                        is_child: &dyn Fn(&NodeClaim) -> bool| {
        let is_ours = present.get(&wanted[1].0) == Some(&wanted[1].1);
        let mut children = cache.claims().filter(|claim| is_child(claim));
        if is_ours || children.all(|claim| is_annotated(claim)) {
            due.push((key, wanted));
        }
    };
    for pool in cache.pools() {
        let wanted = POOL.annotations(Some(&pool_fields(pool)));
        consider(
            ObjectKey::pool(&pool.name),
            &pool.annotations,
            wanted,
            &|claim| claim.pool() == Some(&pool.name),
        );
    }
    for class in cache.classes() {
        let key = ObjectKey::global(joiner_model::Kind::NodeClass, &class.name);
        let wanted = CLASS.annotations(Some(&class_fields(class)));
        consider(key, &class.annotations, wanted, &|claim| {
            claim.template.node_class == class.name
        });
    }
    for (key, wanted) in due {
        cache.annotate(key, wanted);
    }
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
    for field in NOT_STATIC {
        spec[field] = Value::Null;
    }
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
            for (key, member) in members {
                flatten(format!("{path}{dot}{key}"), member, fields);
            }
        }
        // The order of a list makes no difference to an instance.
        Value::Array(items) => {
            let mut sorted: Vec<_> = items.iter().collect();
            sorted.sort_by_cached_key(|item| self::fields(item));
            for (position, item) in sorted.into_iter().enumerate() {
                flatten(format!("{path}[{position}]"), item, fields);
            }
        }
        Value::String(text) if text.len() > LONGEST_VALUE => {
            fields.insert(path, digest(text));
        }
        Value::String(text) => {
            fields.insert(path, text.clone());
        }
        other => {
            fields.insert(path, other.to_string());
        }
    }
}

fn digest(text: &str) -> String {
    format!("digest {:016x}", xxh3_64(text.as_bytes()))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_cas_digest_depends_on_its_certificates_alone() {
        let pem =
            |body| format!("-----BEGIN CERTIFICATE-----\n{body}\n-----END CERTIFICATE-----\n");
        let both = ca_digest(&(pem("QUFB\nQUFB") + &pem("QkJC")));
        let rewritten = format!("# new\n{}# old\n{}", pem("QkJC"), pem("QUFBQUFB"));
        assert_eq!(both, ca_digest(&rewritten.replace('\n', "\r\n")));
        assert_ne!(both, ca_digest(&pem("QkJC")));
        // A change of this value would replace every node of every cluster that upgrades.
        assert_eq!(both, "fd01bca053a798fd");
    }

    /// A change of this text would replace every node of every cluster that upgrades.
    #[test]
    fn the_launch_spec_of_a_default_pool_and_class_never_changes() {
        let spec = LaunchSpec {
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
        assert_eq!(serde_json::json!(spec), expected);
    }
}
