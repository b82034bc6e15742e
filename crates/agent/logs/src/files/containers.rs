//! Container logs: found through the kubelet's links, and laid out as Container Insights has them.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, Instant, SystemTime};

use joiner_agent_base::delivery::batch::Destination;
use joiner_agent_base::delivery::batcher::Batcher;
use joiner_agent_base::delivery::collector::{Discovery, Sources};
use joiner_agent_base::delivery::escaped::Escaped;
use joiner_agent_base::delivery::source::SourceContext;
use joiner_agent_base::entity::EntityStore;
use joiner_agent_base::host::{Host, Instance, follow_links};
use joiner_agent_base::pod::LocalPod;
use joiner_agent_base::pod_cache::PodCache;
use serde::Serialize;

use super::framing::Joining;
use super::line::{Clock, Line};
use super::listing::{Listing, entries, if_missing, unrotated};
use super::segment::InflaterPermit;
use super::source::{FileSource, Layout, Position};
use crate::record::{Record, RecordWriter};
use crate::rules::{Rules, Selection};

const KEY_PREFIX: &str = "container/";
const RELIST: Duration = Duration::from_secs(10);
/// How long a new container's first lines wait for its pod's details.
const POD_PATIENCE: Duration = Duration::from_secs(5);

#[derive(Clone, Debug)]
pub struct ContainerSettings {
    pub selection: Selection,
    /// Whether the CNI's and kube-proxy's containers are wanted.
    pub dataplane: bool,
    pub rules: Rules,
    pub join_traces: bool,
    pub parse_json: bool,
    pub add_labels: bool,
    /// Names the service that a pod's logs belong to.
    pub entities: Option<EntityStore>,
}

struct Shared {
    host: Host,
    settings: ContainerSettings,
    pods: Option<PodCache>,
}

pub struct Containers {
    shared: Arc<Shared>,
    folder: PathBuf,
    permit: InflaterPermit,
    /// When the folder was last listed, and its modification time then.
    listed: Option<(Instant, Option<SystemTime>)>,
}

impl Containers {
    pub fn new(host: Host, settings: ContainerSettings, pods: Option<PodCache>, permit: InflaterPermit) -> Self {
        let folder = host.path("/var/log/containers");
        Self { shared: Arc::new(Shared { host, settings, pods }), folder, permit, listed: None }
    }

    fn add(&self, file: &str, sources: &mut Sources, context: &SourceContext) {
        let key = format!("{KEY_PREFIX}{file}");
        let link = self.folder.join(file);
        let Shared { host, settings, .. } = &*self.shared;
        let name = Name::parse(file);
        let dataplane = !host.windows && (file.starts_with("aws-node") || file.starts_with("kube-proxy"));
        let wanted = settings.selection.has_namespace(&name.namespace) && (settings.dataplane || !dataplane);
        if sources.has(&key) || !wanted {
            return;
        }
        let position: Position = sources.checkpoints.get(&key).unwrap_or_default();
        let path = match follow_links(&host.root, &link) {
            Ok(path) => position.path.filter(|_| link.symlink_metadata().is_err()).unwrap_or(path),
            Err(error) => {
                return context.status.report_problem(&key, format_args!("cannot follow {}: {error}", link.display()));
            }
        };
        let (group, tag) = match (dataplane, host.windows) {
            (true, _) => ("dataplane", "dataplane.tail"),
            (_, true) => ("application", "application.C"),
            _ => ("application", "application"),
        };
        let layout = Container {
            shared: self.shared.clone(),
            destination: Destination::new(
                &host.group(group),
                &format!("{}-{tag}.var.log.containers.{file}", host.node),
            ),
            pod_uid: name.pod_uid(&link),
            name,
            link,
            dataplane,
            pod: None,
            found: context.now,
            last_millis: None,
        };
        let joining = if settings.join_traces { Joining::Traces } else { Joining::None };
        let source =
            FileSource::new(Listing::File(path), position.files, layout, joining, self.permit.clone(), context.now);
        sources.add(key, source, context.now);
    }
}

impl Discovery for Containers {
    fn discover(&mut self, sources: &mut Sources, context: &SourceContext) {
        let modified = self.folder.metadata().and_then(|metadata| metadata.modified()).ok();
        // A change within the same tick of the file system's clock leaves the time as it was.
        let recent = modified.is_some_and(|time| time.elapsed().is_ok_and(|age| age < Duration::from_secs(1)));
        if !recent && self.listed.is_some_and(|(at, then)| then == modified && context.now - at < RELIST) {
            return;
        }
        let mut files: Vec<String> = match if_missing(entries(&self.folder)) {
            Ok(links) => links.iter().filter_map(|link| log_name(link)).collect(),
            Err(error) => {
                return context
                    .status
                    .report_problem("containers", format_args!("cannot list {}: {error}", self.folder.display()));
            }
        };
        context.status.resolve_problem("containers");
        if self.listed.replace((context.now, modified)).is_none() {
            files.extend(sources.checkpoints.keys().filter_map(|key| key.strip_prefix(KEY_PREFIX)).map(String::from));
        }
        files.iter().for_each(|file| self.add(file, sources, context));
    }
}

fn log_name(link: &Path) -> Option<String> {
    let live = unrotated(link).map_or_else(|| link.to_owned(), |(live, _)| live);
    live.file_name()?.to_str().filter(|name| name.ends_with(".log")).map(String::from)
}

/// What `<pod>_<namespace>_<container>-<id>.log` tells. The parts that another name lacks are empty.
struct Name {
    pod: String,
    namespace: String,
    container: String,
    id: String,
}

impl Name {
    fn parse(file: &str) -> Self {
        let mut parts = file.trim_end_matches(".log").splitn(3, '_');
        let mut next = || parts.next().unwrap_or_default();
        let pod = next();
        let namespace = next();
        let rest = next();
        let (container, id) = rest.rsplit_once('-').unwrap_or((rest, ""));
        Self { pod: pod.into(), namespace: namespace.into(), container: container.into(), id: id.into() }
    }

    /// The link leads into `<namespace>_<pod>_<uid>`.
    fn pod_uid(&self, link: &Path) -> Option<String> {
        let prefix = format!("{}_{}_", self.namespace, self.pod);
        link.read_link().ok()?.iter().find_map(|part| part.to_str()?.strip_prefix(&prefix).map(String::from))
    }
}

struct Container {
    shared: Arc<Shared>,
    destination: Arc<Destination>,
    name: Name,
    pod_uid: Option<String>,
    link: PathBuf,
    dataplane: bool,
    /// Kept here, because a pod's last lines may be read after it has gone.
    pod: Option<Arc<LocalPod>>,
    found: Instant,
    last_millis: Option<i64>,
}

#[derive(Serialize)]
struct Additions<'a> {
    kubernetes: BTreeMap<&'a str, serde_json::Value>,
    #[serde(flatten)]
    instance: Option<&'a Instance>,
}

impl Container {
    fn destination(&self) -> Arc<Destination> {
        let workload = self.pod.as_ref().map(|pod| pod.workload());
        let entities = self.shared.settings.entities.as_ref().filter(|_| !self.dataplane);
        let entity =
            entities.and_then(|entities| entities.entity_of_pod(&self.name.namespace, &self.name.pod, workload));
        entity.map_or_else(|| self.destination.clone(), |entity| self.destination.with_entity(entity))
    }

    fn suffix(&self) -> Escaped {
        let (Shared { host, settings, .. }, name, pod) = (&*self.shared, &self.name, self.pod.as_deref());
        let container = pod.and_then(|pod| pod.images.get(&name.container));
        let fields = [
            ("pod_name", Some(&name.pod)),
            ("namespace_name", Some(&name.namespace)),
            ("pod_id", pod.map(|pod| &pod.uid).or(self.pod_uid.as_ref())),
            ("pod_ip", pod.map(|pod| &pod.ip)),
            ("host", Some(&host.node)),
            ("container_name", Some(&name.container)),
            ("docker_id", Some(&name.id)),
            ("container_hash", container.map(|container| &container.hash)),
            ("container_image", container.map(|container| &container.image)),
        ];
        let known = fields
            .into_iter()
            .filter_map(|(key, text)| Some((key, text.filter(|text| !text.is_empty())?.as_str().into())));
        let labels = pod.filter(|_| settings.add_labels).map(|pod| ("labels", serde_json::json!(pod.labels)));
        let instance = self.dataplane.then_some(&host.instance);
        Escaped::members(&Additions { kubernetes: known.chain(labels).collect(), instance })
    }
}

impl Layout for Container {
    fn parse<'a>(bytes: &'a [u8], clock: &mut Clock) -> Line<'a> {
        Line::container(bytes, clock)
    }

    fn is_ready(&mut self, context: &SourceContext) -> bool {
        let Some(pods) = &self.shared.pods else { return true };
        let name = &self.name;
        self.pod = pods.find(&name.namespace, &name.pod, self.pod_uid.as_deref()).or(self.pod.take());
        let container = self.pod.as_ref().and_then(|pod| pod.images.get(&name.container));
        if container.is_some_and(|container| !container.hash.is_empty()) {
            return true;
        }
        // A label filter may be there to keep logs private, so it is never skipped for want of an answer.
        let undecided = self.pod.is_none() && self.shared.settings.selection.needs_labels() && !pods.is_current();
        let waiting = undecided || !context.closing && context.now - self.found < POD_PATIENCE;
        if waiting {
            pods.request_refresh();
        }
        !waiting
    }

    fn is_over(&self) -> bool {
        self.link.symlink_metadata().is_err()
    }

    fn writer(&mut self) -> impl FnMut(&mut Batcher, &Line) {
        let suffix = self.suffix();
        let settings = &self.shared.settings;
        let wanted = settings.selection.has_labels(self.pod.as_ref().map_or(&BTreeMap::new(), |pod| &pod.labels));
        let mut writer = RecordWriter::new(self.destination(), suffix, settings.parse_json);
        let last_millis = &mut self.last_millis;
        move |batcher, line| {
            *last_millis = line.millis.or(*last_millis);
            let text = line.lossy_text();
            let Some(log) = wanted.then(|| settings.rules.apply(&text)).flatten() else { return batcher.filtered += 1 };
            let millis = last_millis.unwrap_or(batcher.now());
            writer.write(
                batcher,
                Record { millis, time: &line.time, stream: line.stream, partial: line.partial, log: &log },
            );
        }
    }
}
