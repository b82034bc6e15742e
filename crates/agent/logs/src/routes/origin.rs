//! What all records of one log have in common.

use std::cell::OnceCell;
use std::sync::Arc;

use joiner_agent_base::config::routes::step::KubernetesStep;
use joiner_agent_base::config::routes::template::Placeholder;
use joiner_agent_base::pod::LocalPod;
use serde_json::{Map, Value, json};

use super::annotations;
use super::value::Prepared;
use crate::files::containers::name::LogFileName;
use crate::record::Stream;

/// The file and the container that records come from. A journal's has neither.
#[derive(Default)]
pub struct Origin {
    /// The path on the node, and the same with dots between its parts.
    paths: Option<(String, String)>,
    container: Option<ContainerOrigin>,
    /// The service that CloudWatch files the logs under.
    pub entity: Option<Value>,
}

struct ContainerOrigin {
    name: LogFileName,
    pod: Option<Arc<LocalPod>>,
    metadata: Map<String, Value>,
    /// The field `kubernetes`, with and without labels and annotations.
    prepared: [[OnceCell<Prepared>; 2]; 2],
    /// These two are by stream.
    parser_names: [Vec<String>; 2],
    opted_out: [bool; 2],
}

impl Origin {
    pub fn of_file(path: &str) -> Self {
        let dotted = path.replace(":\\", ".").replace(['/', '\\'], ".");
        Self {
            paths: Some((path.to_owned(), dotted.trim_start_matches('.').to_owned())),
            ..Self::default()
        }
    }

    /// `metadata` is the field `kubernetes`, without labels and annotations.
    pub fn of_container(
        link: &str,
        name: &LogFileName,
        pod: Option<Arc<LocalPod>>,
        metadata: Map<String, Value>,
    ) -> Self {
        let parser_names = Stream::BOTH.map(|stream| {
            pod.as_deref()
                .map(|pod| annotations::parser_names(pod, &name.container, stream))
                .unwrap_or_default()
        });
        let opted_out = Stream::BOTH.map(|stream| {
            pod.as_deref()
                .is_some_and(|pod| annotations::excludes(pod, &name.container, stream))
        });
        let container = ContainerOrigin {
            name: name.clone(),
            pod,
            metadata,
            prepared: Default::default(),
            parser_names,
            opted_out,
        };
        Self {
            container: Some(container),
            ..Self::of_file(link)
        }
    }

    /// Returns the value of a placeholder that is the same for all records. Those of the node were
    /// filled in when the route was compiled, if they have a value.
    pub fn placeholder(&self, placeholder: &Placeholder) -> Option<&str> {
        let name = || self.container.as_ref().map(|container| &container.name);
        let pod = || self.container.as_ref()?.pod.as_deref();
        let text: &str = match placeholder {
            Placeholder::Namespace => &name()?.namespace,
            Placeholder::Pod => &name()?.pod,
            Placeholder::Container => &name()?.container,
            Placeholder::ContainerId => &name()?.id,
            Placeholder::Workload => pod()?.workload(),
            Placeholder::Label(key) => pod()?.labels.get(key)?,
            Placeholder::Annotation(key) => {
                let mut annotations = pod()?.annotations.iter();
                &annotations.find(|(own, _)| **own == **key)?.1
            }
            Placeholder::FilePath => &self.paths.as_ref()?.0,
            Placeholder::FileName => self.paths.as_ref()?.0.rsplit(['/', '\\']).next()?,
            Placeholder::DottedPath => &self.paths.as_ref()?.1,
            Placeholder::Host(_)
            | Placeholder::Zone
            | Placeholder::Unit
            | Placeholder::Field(_)
            | Placeholder::Variable(_) => return None,
        };
        Some(text)
    }

    pub(super) fn kubernetes(&self, step: KubernetesStep) -> Option<&Prepared> {
        let container = self.container.as_ref()?;
        let prepare = || {
            let mut metadata = container.metadata.clone();
            if let Some(pod) = &container.pod {
                if step.labels && !pod.labels.is_empty() {
                    metadata.insert("labels".to_owned(), json!(pod.labels));
                }
                if step.annotations && !pod.annotations.is_empty() {
                    let annotations = pod.annotations.iter();
                    let object = annotations.map(|(key, value)| (&**key, &**value)).collect();
                    metadata.insert("annotations".to_owned(), object);
                }
            }
            Prepared::new(&metadata.into())
        };
        let cell = &container.prepared[usize::from(step.labels)][usize::from(step.annotations)];
        Some(cell.get_or_init(prepare))
    }

    pub(super) fn parser_names(&self, stream: Stream) -> &[String] {
        match &self.container {
            Some(container) => &container.parser_names[stream as usize],
            None => &[],
        }
    }

    pub(super) fn has_opted_out(&self, stream: Stream) -> bool {
        let container = self.container.as_ref();
        container.is_some_and(|container| container.opted_out[stream as usize])
    }
}
