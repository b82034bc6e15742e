//! The index of every kind but Pods, Nodes, NodeClaims, NodePools and EC2NodeClasses.

use std::collections::BTreeMap;
use std::sync::Arc;

use joiner_model::{Devices, Kind, Labels, Object, ObjectKey, Storage, VolumeAttachment};
use rustc_hash::FxHashMap;

/// Objects by key. Namespaces, storage and devices are also kept in the form that snapshots share without
/// copying.
#[derive(Debug, Default)]
pub(super) struct ObjectIndex {
    by_key: BTreeMap<ObjectKey, Object>,
    namespaces: Arc<BTreeMap<String, Labels>>,
    storage: Arc<Storage>,
    devices: Arc<Devices>,
    attachments_by_node: FxHashMap<String, BTreeMap<String, VolumeAttachment>>,
}

impl ObjectIndex {
    pub fn get(&self, key: &ObjectKey) -> Option<&Object> {
        self.by_key.get(key)
    }

    pub fn keys(&self) -> impl Iterator<Item = &ObjectKey> {
        self.by_key.keys()
    }

    pub fn of_kind(&self, kind: Kind) -> impl Iterator<Item = &Object> {
        let from_first = self.by_key.range(ObjectKey::global(kind, "")..);
        from_first
            .take_while(move |(key, _)| key.kind == kind)
            .map(|(_, object)| object)
    }

    pub fn in_namespace<'a>(
        &'a self,
        kind: Kind,
        namespace: &'a str,
    ) -> impl Iterator<Item = &'a Object> {
        let from_first = self.by_key.range(ObjectKey::new(kind, namespace, "")..);
        from_first
            .take_while(move |(key, _)| key.kind == kind && key.namespace == namespace)
            .map(|(_, object)| object)
    }

    pub fn namespaces(&self) -> &Arc<BTreeMap<String, Labels>> {
        &self.namespaces
    }

    pub fn storage(&self) -> &Arc<Storage> {
        &self.storage
    }

    pub fn devices(&self) -> &Arc<Devices> {
        &self.devices
    }

    pub fn attachments_on(&self, node: &str) -> impl Iterator<Item = &VolumeAttachment> + use<'_> {
        self.attachments_by_node
            .get(node)
            .into_iter()
            .flat_map(|attachments| attachments.values())
    }

    /// Stores or removes an object, and returns its previous version.
    pub fn set(&mut self, key: &ObjectKey, object: Option<Object>) -> Option<Object> {
        let old = self.by_key.remove(key);
        if let Some(old) = &old {
            self.remove_from_views(old);
        }
        if Storage::holds(key.kind) {
            let storage = Arc::make_mut(&mut self.storage);
            storage.remove(key);
            object.iter().for_each(|object| storage.insert(object));
        } else if Devices::holds(key.kind) {
            let devices = Arc::make_mut(&mut self.devices);
            devices.remove(key);
            object.iter().for_each(|object| devices.insert(object));
        }
        if let Some(object) = object {
            self.add_to_views(&object);
            self.by_key.insert(key.clone(), object);
        }
        old
    }

    fn add_to_views(&mut self, object: &Object) {
        match object {
            Object::Namespace { name, labels } => {
                Arc::make_mut(&mut self.namespaces).insert(name.clone(), labels.clone());
            }
            Object::VolumeAttachment(attachment) => {
                let on_node = self
                    .attachments_by_node
                    .entry(attachment.node_name.clone())
                    .or_default();
                on_node.insert(attachment.name.clone(), attachment.clone());
            }
            _ => {}
        }
    }

    fn remove_from_views(&mut self, object: &Object) {
        match object {
            Object::Namespace { name, .. } => {
                Arc::make_mut(&mut self.namespaces).remove(name);
            }
            Object::VolumeAttachment(attachment) => {
                let on_node = self
                    .attachments_by_node
                    .entry(attachment.node_name.clone())
                    .or_default();
                on_node.remove(&attachment.name);
                if on_node.is_empty() {
                    self.attachments_by_node.remove(&attachment.node_name);
                }
            }
            _ => {}
        }
    }
}
