//! Which pods, PersistentVolumeClaims and PersistentVolumes Joiner may bind without kube-scheduler.
//!
//! Binding skips the scheduler's filters, so it is safe only if Joiner judges the object as they
//! would. The tables list the fields for which it does, or that no filter reads. An object that sets
//! any other field, such as one from a newer Kubernetes, is left to the scheduler.

use joiner_apimachinery::json::{entries, items, text};
use joiner_model::keys;
use serde_json::Value;

type ValueTest = fn(&Value) -> bool;

/// The fields of one API type. Names are separated by white space.
struct FieldTable {
    /// No filter reads these, or Joiner judges any value of them as the filters do.
    safe: &'static str,
    /// These are safe if their value passes a test.
    tested: &'static [(&'static str, ValueTest)],
}

impl FieldTable {
    /// Returns whether an object of this type, or each in a list of them, sets only safe fields.
    fn allows(&self, value: &Value) -> bool {
        if value.is_array() {
            return items(value).all(|item| self.allows(item));
        }
        entries(value).all(|(name, value)| {
            match self.tested.iter().find(|(tested, _)| tested == name) {
                Some((_, test)) => test(value),
                None => is_unset(value) || self.safe.split_whitespace().any(|safe| safe == name),
            }
        })
    }
}

fn is_unset(value: &Value) -> bool {
    value.is_null() || value.as_array().is_some_and(Vec::is_empty)
}

/// Joiner takes an older name of a label for the current one, but the scheduler compares names, and
/// a new node may get the older label late or never.
fn is_current_label(key: &str) -> bool {
    keys::canonical(key) == key
}

const POD_SPEC: FieldTable = FieldTable {
    safe: "activeDeadlineSeconds automountServiceAccountToken dnsConfig dnsPolicy \
           enableServiceLinks ephemeralContainers hostAliases hostIPC hostNetwork hostPID hostname \
           hostnameOverride imagePullSecrets nodeName os overhead preemptionPolicy priority \
           priorityClassName readinessGates resources restartPolicy runtimeClassName \
           securityContext serviceAccount serviceAccountName setHostnameAsFQDN \
           shareProcessNamespace subdomain terminationGracePeriodSeconds",
    tested: &[
        ("affinity", |it| AFFINITY.allows(it)),
        ("containers", |it| CONTAINER.allows(it)),
        // A pod in a user namespace can need a feature that a node must declare.
        ("hostUsers", |it| it != false),
        ("initContainers", |it| CONTAINER.allows(it)),
        ("nodeSelector", |it| {
            entries(it).all(|(key, _)| is_current_label(key))
        }),
        ("schedulerName", |it| {
            matches!(text(it), "" | "default-scheduler")
        }),
        ("tolerations", |it| TOLERATION.allows(it)),
        ("topologySpreadConstraints", |it| SPREAD.allows(it)),
        ("volumes", |it| VOLUME.allows(it)),
    ],
};

const CONTAINER: FieldTable = FieldTable {
    safe: "args command env envFrom image imagePullPolicy lifecycle livenessProbe name \
           readinessProbe resizePolicy restartPolicy securityContext startupProbe stdin stdinOnce \
           terminationMessagePath terminationMessagePolicy tty volumeDevices volumeMounts \
           workingDir",
    tested: &[
        ("ports", |it| PORT.allows(it)),
        ("resources", |it| RESOURCES.allows(it)),
    ],
};

const PORT: FieldTable = FieldTable {
    safe: "containerPort hostIP hostPort name protocol",
    tested: &[],
};

const RESOURCES: FieldTable = FieldTable {
    safe: "limits requests",
    tested: &[],
};

const TOLERATION: FieldTable = FieldTable {
    safe: "effect key tolerationSeconds value",
    tested: &[("operator", |it| matches!(text(it), "" | "Equal" | "Exists"))],
};

const SPREAD: FieldTable = FieldTable {
    safe: "labelSelector matchLabelKeys maxSkew minDomains nodeAffinityPolicy nodeTaintsPolicy \
           whenUnsatisfiable",
    tested: &[("topologyKey", |it| is_current_label(text(it)))],
};

const AFFINITY: FieldTable = FieldTable {
    safe: "",
    tested: &[
        ("nodeAffinity", |it| NODE_AFFINITY.allows(it)),
        ("podAffinity", |it| POD_AFFINITY.allows(it)),
        ("podAntiAffinity", |it| POD_AFFINITY.allows(it)),
    ],
};

const PREFERRED: &str = "preferredDuringSchedulingIgnoredDuringExecution";
const REQUIRED: &str = "requiredDuringSchedulingIgnoredDuringExecution";

const NODE_AFFINITY: FieldTable = FieldTable {
    safe: PREFERRED,
    tested: &[(REQUIRED, |it| NODE_SELECTOR.allows(it))],
};

const NODE_SELECTOR: FieldTable = FieldTable {
    safe: "",
    tested: &[("nodeSelectorTerms", |it| NODE_TERM.allows(it))],
};

/// `matchFields` is left out. No new node has a name that a pod could ask for.
const NODE_TERM: FieldTable = FieldTable {
    safe: "",
    tested: &[("matchExpressions", |it| NODE_REQUIREMENT.allows(it))],
};

const NODE_REQUIREMENT: FieldTable = FieldTable {
    safe: "operator values",
    tested: &[("key", |it| is_current_label(text(it)))],
};

const POD_AFFINITY: FieldTable = FieldTable {
    safe: PREFERRED,
    tested: &[(REQUIRED, |it| POD_TERM.allows(it))],
};

const POD_TERM: FieldTable = FieldTable {
    safe: "labelSelector matchLabelKeys mismatchLabelKeys namespaceSelector namespaces",
    tested: &[("topologyKey", |it| is_current_label(text(it)))],
};

/// Inline disks are left out, because they conflict between pods and count towards attach limits.
/// So is `ephemeral`, whose claim the pod must own.
const VOLUME: FieldTable = FieldTable {
    safe: "configMap csi downwardAPI emptyDir hostPath image name nfs persistentVolumeClaim \
           projected secret",
    tested: &[],
};

const CLAIM_SPEC: FieldTable = FieldTable {
    safe: "dataSource dataSourceRef resources selector storageClassName \
           volumeAttributesClassName volumeMode volumeName",
    tested: &[("accessModes", |modes| {
        // `ReadWriteOncePod` is left out, because a binding is not checked against other nodes.
        items(modes).all(|mode| {
            matches!(
                text(mode),
                "ReadWriteOnce" | "ReadOnlyMany" | "ReadWriteMany"
            )
        })
    })],
};

/// `local` and `hostPath` are left out. Such a volume is never on a node that is still landing.
const VOLUME_SPEC: FieldTable = FieldTable {
    safe: "accessModes capacity claimRef csi mountOptions nfs persistentVolumeReclaimPolicy \
           storageClassName volumeAttributesClassName volumeMode",
    tested: &[("nodeAffinity", |it| VOLUME_AFFINITY.allows(it))],
};

const VOLUME_AFFINITY: FieldTable = FieldTable {
    safe: "",
    tested: &[("required", |it| NODE_SELECTOR.allows(it))],
};

/// Returns whether Joiner may bind a pod, as far as its own fields go.
pub fn is_bindable_pod(pod: &Value) -> bool {
    POD_SPEC.allows(&pod["spec"])
}

/// Returns whether Joiner may bind a pod that mounts this PersistentVolumeClaim. The scheduler
/// waits until the volume controller has confirmed the claim's volume, so Joiner must too.
pub fn is_bindable_claim(claim: &Value) -> bool {
    let confirmed = &claim["metadata"]["annotations"]["pv.kubernetes.io/bind-completed"];
    confirmed.is_string() && CLAIM_SPEC.allows(&claim["spec"])
}

/// Returns whether Joiner may bind a pod that mounts this PersistentVolume. The scheduler compares a
/// volume's zone and region labels with the node's by their old or new names, and Joiner does not.
pub fn is_bindable_volume(volume: &Value) -> bool {
    let has_topology_label = entries(&volume["metadata"]["labels"])
        .any(|(key, _)| matches!(keys::canonical(key), keys::ZONE | keys::REGION));
    !has_topology_label && VOLUME_SPEC.allows(&volume["spec"])
}

#[cfg(test)]
mod tests {
    use k8s_openapi::api::core::v1 as core;
    use serde::de::{self, DeserializeOwned, Deserializer, Visitor};

    use super::*;

    /// A deserializer that only notes the names of a struct's fields.
    struct FieldNames<'a>(&'a mut &'static [&'static str]);

    impl<'de> Deserializer<'de> for FieldNames<'_> {
        type Error = de::value::Error;

        fn deserialize_struct<V: Visitor<'de>>(
            self,
            _: &'static str,
            fields: &'static [&'static str],
            visitor: V,
        ) -> Result<V::Value, Self::Error> {
            *self.0 = fields;
            self.deserialize_any(visitor)
        }

        fn deserialize_any<V: Visitor<'de>>(self, _: V) -> Result<V::Value, Self::Error> {
            Err(de::Error::custom("there is no value"))
        }

        serde::forward_to_deserialize_any! {
            bool i8 i16 i32 i64 u8 u16 u32 u64 f32 f64 char str string bytes byte_buf option unit
            unit_struct newtype_struct seq tuple tuple_struct map enum identifier ignored_any
        }
    }

    /// Asserts that the fields of `T` which a table leaves to the scheduler are exactly these.
    #[track_caller]
    fn assert_left_out<T: DeserializeOwned>(table: &FieldTable, expected: &str) {
        let mut fields: &[&str] = &[];
        assert!(T::deserialize(FieldNames(&mut fields)).is_err() && !fields.is_empty());
        let tested = table.tested.iter().map(|(name, _)| *name);
        let listed: Vec<_> = table.safe.split_whitespace().chain(tested).collect();
        let left_out = fields.iter().filter(|field| !listed.contains(field));
        assert_eq!(left_out.copied().collect::<Vec<_>>().join(" "), expected);
    }

    /// When the API types gain a field, read the scheduler's filters, and then add the field to its
    /// table or to this test.
    #[test]
    fn every_field_of_the_api_types_is_classed() {
        assert_left_out::<core::PodSpec>(&POD_SPEC, "resourceClaims schedulingGates");
        assert_left_out::<core::Container>(&CONTAINER, "");
        assert_left_out::<core::ContainerPort>(&PORT, "");
        assert_left_out::<core::ResourceRequirements>(&RESOURCES, "claims");
        assert_left_out::<core::Toleration>(&TOLERATION, "");
        assert_left_out::<core::TopologySpreadConstraint>(&SPREAD, "");
        assert_left_out::<core::Affinity>(&AFFINITY, "");
        assert_left_out::<core::NodeAffinity>(&NODE_AFFINITY, "");
        assert_left_out::<core::NodeSelector>(&NODE_SELECTOR, "");
        assert_left_out::<core::NodeSelectorTerm>(&NODE_TERM, "matchFields");
        assert_left_out::<core::NodeSelectorRequirement>(&NODE_REQUIREMENT, "");
        assert_left_out::<core::PodAffinity>(&POD_AFFINITY, "");
        assert_left_out::<core::PodAntiAffinity>(&POD_AFFINITY, "");
        assert_left_out::<core::PodAffinityTerm>(&POD_TERM, "");
        assert_left_out::<core::Volume>(
            &VOLUME,
            "awsElasticBlockStore azureDisk azureFile cephfs cinder ephemeral fc flexVolume \
             flocker gcePersistentDisk gitRepo glusterfs iscsi photonPersistentDisk portworxVolume \
             quobyte rbd scaleIO storageos vsphereVolume",
        );
        assert_left_out::<core::PersistentVolumeClaimSpec>(&CLAIM_SPEC, "");
        assert_left_out::<core::PersistentVolumeSpec>(
            &VOLUME_SPEC,
            "awsElasticBlockStore azureDisk azureFile cephfs cinder fc flexVolume flocker \
             gcePersistentDisk glusterfs hostPath iscsi local photonPersistentDisk portworxVolume \
             quobyte rbd scaleIO storageos vsphereVolume",
        );
        assert_left_out::<core::VolumeNodeAffinity>(&VOLUME_AFFINITY, "");
    }
}
