//! The boot logs of a simulated instance, for the diagnosis of a failed join.

use joiner_model::join::CloudEvidence;
use joiner_model::{Timestamp, keys};

use super::SimCloud;

impl SimCloud {
    pub(super) fn gather(&self, now: Timestamp, id: &str) -> CloudEvidence {
        let Some(machine) = self
            .machine(id)
            .filter(|machine| machine.visible_from <= now)
        else {
            return CloudEvidence::default();
        };
        let log = machine
            .instance
            .tags
            .get(keys::NODE_CLASS)
            .and_then(|class| self.broken_classes.get(class));
        CloudEvidence {
            not_listed: false,
            instance: Some(machine.instance.clone()),
            windows: machine
                .kubelet
                .labels
                .get(keys::OS)
                .map(|system| system == "windows"),
            texts: log
                .map(|log| ("boot/kubelet".to_owned(), log.clone()))
                .into_iter()
                .collect(),
            ..CloudEvidence::default()
        }
    }
}
