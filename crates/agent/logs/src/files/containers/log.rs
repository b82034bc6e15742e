//! The records of one container on one route.

use std::path::PathBuf;
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use joiner_agent_base::delivery::batch::Destination;
use joiner_agent_base::delivery::batcher::Batcher;
use joiner_agent_base::delivery::escaped::Escaped;
use joiner_agent_base::delivery::source::SourceContext;
use joiner_agent_base::host::Instance;
use joiner_agent_base::pod::LocalPod;
use serde::Serialize;
use serde_json::{Map, Value, json};

use super::ContainerInputs;
use super::name::LogFileName;
use crate::files::line::{Line, TimeParser};
use crate::files::source::RecordFormat;
use crate::record::{ContainerRecord, RecordWriter};
use crate::routes::destination::Destinations;
use crate::routes::origin::Origin;
use crate::routes::writer::{Event, RouteWriter, TurnTimer};
use crate::routes::{Labels, Route};

/// A new container's first lines wait this long for its pod's details.
const POD_DETAILS_TIMEOUT: Duration = Duration::from_secs(5);

/// A container, as the sources of all its routes know it.
pub(super) struct Container {
    pub inputs: Arc<ContainerInputs>,
    pub name: LogFileName,
    pub pod_uid: Option<String>,
    pub link: PathBuf,
    /// It is the CNI's or kube-proxy's, whose default route is to the group `dataplane`.
    pub dataplane: bool,
    /// Routes are chosen by the labels that the pod had when it was first seen. Their sources read
    /// at different positions, so a change would lose or repeat records.
    pub first_labels: OnceLock<Labels>,
    pub found: Instant,
    /// It has appeared since the agent started, and so perhaps since the pods were last listed.
    pub is_new: bool,
}

impl Container {
    pub fn find_pod(&self) -> Option<Arc<LocalPod>> {
        let name = &self.name;
        let pods = self.inputs.pods.as_ref()?;
        let pod = pods.find(&name.namespace, &name.pod, self.pod_uid.as_deref())?;
        self.first_labels.get_or_init(|| pod.labels.clone());
        Some(pod)
    }

    /// Says whether a route takes the container, if that is known yet.
    pub fn is_on(&self, route: &Route) -> Option<bool> {
        route.takes(&self.name, self.first_labels.get())
    }

    /// Says whether a route takes the container, where an unknown pod has no labels.
    fn is_now_on(&self, route: &Route) -> bool {
        let none = Labels::new();
        let labels = self.first_labels.get().unwrap_or(&none);
        route.takes(&self.name, Some(labels)) == Some(true)
    }

    fn default_destination(&self) -> Arc<Destination> {
        let host = &self.inputs.host;
        let (group, tag) = match (self.dataplane, host.windows) {
            (true, _) => ("dataplane", "dataplane.tail"),
            (_, true) => ("application", "application.C"),
            _ => ("application", "application"),
        };
        Destination::new(
            &host.group(group),
            &format!("{}-{tag}.var.log.containers.{}", host.node, self.name.file),
        )
    }

    fn entity(&self, pod: Option<&LocalPod>) -> Option<Value> {
        let entities = self.inputs.settings.entities.as_ref();
        entities.filter(|_| !self.dataplane)?.entity_of_pod(
            &self.name.namespace,
            &self.name.pod,
            pod.map(LocalPod::workload),
        )
    }

    /// Returns the field `kubernetes` without labels, in the order of its keys.
    fn metadata(&self, pod: Option<&LocalPod>) -> Map<String, Value> {
        let name = &self.name;
        let container = pod.and_then(|pod| pod.images.get(&name.container));
        let fields = [
            ("container_hash", container.map(|container| &container.hash)),
            (
                "container_image",
                container.map(|container| &container.image),
            ),
            ("container_name", Some(&name.container)),
            ("docker_id", Some(&name.id)),
            ("host", Some(&self.inputs.host.node)),
            ("namespace_name", Some(&name.namespace)),
            ("pod_id", pod.map(|pod| &pod.uid).or(self.pod_uid.as_ref())),
            ("pod_ip", pod.map(|pod| &pod.ip)),
            ("pod_name", Some(&name.pod)),
        ];
        let known = fields.into_iter().filter_map(|(key, text)| {
            let text = text.filter(|text| !text.is_empty())?;
            Some((key.to_owned(), text.as_str().into()))
        });
        known.collect()
    }

    fn default_output(&self, pod: Option<&LocalPod>) -> Output<'_> {
        #[derive(Serialize)]
        struct Suffix<'a> {
            kubernetes: Map<String, Value>,
            #[serde(flatten)]
            instance: Option<&'a Instance>,
        }
        let ContainerInputs { host, settings, .. } = &*self.inputs;
        let routes = settings.routes.iter().map(Arc::as_ref);
        let diverted: Vec<_> = routes
            .filter(|route| !route.entry.copy && self.is_now_on(route))
            .collect();
        if diverted.iter().any(|route| route.replaces_default()) {
            return Output::Elsewhere;
        }
        let mut kubernetes = self.metadata(pod);
        if let Some(pod) = pod.filter(|_| settings.add_labels) {
            kubernetes.insert("labels".to_owned(), json!(pod.labels));
            kubernetes.sort_keys();
        }
        let suffix = Escaped::members(&Suffix {
            kubernetes,
            instance: self.dataplane.then_some(&host.instance),
        });
        let mut destination = self.default_destination();
        if let Some(entity) = self.entity(pod) {
            destination = destination.with_entity(entity);
        }
        let writer = RecordWriter::new(destination, suffix, settings.parse_json);
        Output::Default(Box::new(writer), diverted, TurnTimer::default())
    }

    fn origin(&self, route: &Route, pod: Option<&Arc<LocalPod>>) -> Origin {
        let folder = if self.inputs.host.windows {
            r"C:\var\log\containers\"
        } else {
            "/var/log/containers/"
        };
        let link = format!("{folder}{}", self.name.file);
        let details = pod.map(Arc::as_ref);
        let mut origin =
            Origin::of_container(&link, &self.name, pod.cloned(), self.metadata(details));
        if route.entry.add_entity != Some(false) {
            origin.entity = self.entity(details);
        }
        origin
    }
}

/// Where the records of one turn go.
enum Output<'a> {
    /// They go by the default route, but for those whose text one of these routes takes.
    Default(Box<RecordWriter>, Vec<&'a Route>, TurnTimer),
    Route(Box<RouteWriter<'a>>),
    /// The pod's labels have turned out to lead to other routes.
    Elsewhere,
}

/// One container's log on one route. With `RAW`, its lines keep the runtime's prefix.
pub(super) struct ContainerLog<const RAW: bool> {
    container: Arc<Container>,
    /// `None` is the default route.
    route: Option<Arc<Route>>,
    destinations: Destinations,
    /// The pod is kept here, because its last lines may be read after it has left the cache.
    pod: Option<Arc<LocalPod>>,
    last_millis: Option<i64>,
}

impl<const RAW: bool> ContainerLog<RAW> {
    pub fn new(container: Arc<Container>, route: Option<Arc<Route>>) -> Self {
        Self {
            container,
            route,
            destinations: Destinations::default(),
            pod: None,
            last_millis: None,
        }
    }

    /// Says whether only the pod can tell if these records are to be shipped.
    fn depends_on_pod(&self) -> bool {
        let container = &self.container;
        let settings = &container.inputs.settings;
        let is_open = |route: &Route| container.is_on(route).is_none();
        settings.selection.needs_labels()
            || match &self.route {
                Some(route) => route.entry.exclude_annotation || is_open(route),
                None => (settings.routes.iter()).any(|route| !route.entry.copy && is_open(route)),
            }
    }
}

impl<const RAW: bool> RecordFormat for ContainerLog<RAW> {
    fn parse<'a>(bytes: &'a [u8], time_parser: &mut TimeParser) -> Line<'a> {
        if RAW {
            Line::plain(bytes)
        } else {
            Line::container(bytes, time_parser)
        }
    }

    fn is_ready(&mut self, context: &SourceContext) -> bool {
        let container = &*self.container;
        let Some(pods) = &container.inputs.pods else {
            return true;
        };
        self.pod = container.find_pod().or(self.pod.take());
        let image = self
            .pod
            .as_ref()
            .and_then(|pod| pod.images.get(&container.name.container));
        if image.is_some_and(|image| !image.hash.is_empty()) {
            return true;
        }
        // A label or an annotation may be there to keep logs private, so logs wait for as long as
        // the pod is unknown.
        let is_current =
            || pods.is_current() && !(container.is_new && pods.predates(container.found));
        let undecided = self.pod.is_none() && self.depends_on_pod() && !is_current();
        let waiting =
            undecided || !context.closing && context.now - container.found < POD_DETAILS_TIMEOUT;
        if waiting {
            pods.request_refresh();
        }
        !waiting
    }

    fn is_over(&self) -> bool {
        self.container.link.symlink_metadata().is_err()
    }

    fn writer(&mut self) -> impl FnMut(&mut Batcher, &Line) {
        let container = &*self.container;
        let settings = &container.inputs.settings;
        let wanted = settings
            .selection
            .has_labels(self.pod.as_ref().map_or(&Labels::new(), |pod| &pod.labels));
        let mut output = match &self.route {
            None => container.default_output(self.pod.as_deref()),
            Some(route) if container.is_now_on(route) => {
                let origin = container.origin(route, self.pod.as_ref());
                let writer = RouteWriter::new(route, origin, &mut self.destinations);
                Output::Route(Box::new(writer))
            }
            Some(_) => Output::Elsewhere,
        };
        let last_millis = &mut self.last_millis;
        let mut time_parser = TimeParser::default();
        move |batcher, line| {
            if matches!(output, Output::Elsewhere) {
                return;
            }
            let (stated, stream) = if RAW {
                let first = Line::container(&line.text, &mut time_parser);
                (first.millis, first.stream)
            } else {
                (line.millis, line.stream)
            };
            *last_millis = stated.or(*last_millis);
            if !wanted {
                batcher.filtered += 1;
                return;
            }
            let text = line.lossy_text();
            let Some(log) = settings.rules.apply(&text) else {
                batcher.filtered += 1;
                return;
            };
            let record = ContainerRecord {
                millis: last_millis.unwrap_or(batcher.now()),
                time: &line.time,
                stream,
                partial: line.partial,
                log: &log,
            };
            output.write(batcher, record);
        }
    }
}

impl Output<'_> {
    fn write(&mut self, batcher: &mut Batcher, record: ContainerRecord) {
        match self {
            Self::Default(writer, diverted, timer) => {
                let is_taken = |route: &&Route| {
                    timer.check(batcher);
                    route.takes_text(record.log)
                };
                if !diverted.iter().any(is_taken) {
                    writer.write(batcher, record);
                }
            }
            Self::Route(writer) => {
                let fields = [
                    ("time", record.time),
                    ("stream", record.stream.name()),
                    ("_p", if record.partial { "P" } else { "F" }),
                    ("log", record.log),
                ];
                let first = if record.time.is_empty() { 3 } else { 0 };
                let event = Event {
                    stream: record.stream,
                    ..Event::at(record.millis)
                };
                writer.write(batcher, event, record.log, &fields[first..]);
            }
            Self::Elsewhere => {}
        }
    }
}
