//! Container logs. They are found through the kubelet's links in `/var/log/containers`, and their
//! records and streams are those of Container Insights.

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

use super::framing::Multiline;
use super::line::{Line, TimeParser};
use super::listing::{LogFiles, entries, if_missing, unrotated};
use super::pool::FilePool;
use super::source::{FilePosition, FileSource, RecordFormat};
use crate::record::{ContainerRecord, RecordWriter};
use crate::rules::{LogRules, PodSelection};

const KEY_PREFIX: &str = "container/";
const RELIST: Duration = Duration::from_secs(10);
/// A new container's first lines wait this long for its pod's details.
const POD_DETAILS_TIMEOUT: Duration = Duration::from_secs(5);

/// Which containers' logs are shipped, and what is done to their records.
#[derive(Clone, Debug)]
pub struct ContainerSettings {
    pub selection: PodSelection,
    /// The logs of the CNI's and kube-proxy's containers are shipped too.
    pub dataplane: bool,
    pub rules: LogRules,
    pub join_stack_traces: bool,
    pub parse_json: bool,
    pub add_labels: bool,
    /// Names the service that a pod's logs belong to.
    pub entities: Option<EntityStore>,
}

/// What the logs of all containers share.
struct ContainerInputs {
    host: Host,
    settings: ContainerSettings,
    pods: Option<PodCache>,
}

/// Adds a source to the collector for each container that appears on the node.
pub struct ContainerDiscovery {
    shared: Arc<ContainerInputs>,
    folder: PathBuf,
    pool: FilePool,
    /// When the folder was last listed, and its modification time then.
    listed: Option<(Instant, Option<SystemTime>)>,
}

impl ContainerDiscovery {
    pub fn new(
        host: Host,
        settings: ContainerSettings,
        pods: Option<PodCache>,
        pool: FilePool,
    ) -> Self {
        let folder = host.path("/var/log/containers");
        Self {
            shared: Arc::new(ContainerInputs {
                host,
                settings,
                pods,
            }),
            folder,
            pool,
            listed: None,
        }
    }

    fn add(&self, file: &str, sources: &mut Sources, context: &SourceContext) {
        let key = format!("{KEY_PREFIX}{file}");
        let link = self.folder.join(file);
        let ContainerInputs { host, settings, .. } = &*self.shared;
        let name = LogFileName::parse(file);
        let dataplane =
            !host.windows && (file.starts_with("aws-node") || file.starts_with("kube-proxy"));
        let wanted =
            settings.selection.has_namespace(&name.namespace) && (settings.dataplane || !dataplane);
        if sources.has(&key) || !wanted {
            return;
        }
        let position: FilePosition = sources.checkpoints.get(&key).unwrap_or_default();
        let path = match follow_links(&host.root, &link) {
            Ok(path) => match position.path.clone() {
                // The link has gone with its pod, so only the checkpoint still knows where the
                // files are.
                Some(stored) if link.symlink_metadata().is_err() => stored,
                _ => path,
            },
            Err(error) => {
                return context.status.report_problem(
                    &key,
                    format_args!("cannot follow {}: {error}", link.display()),
                );
            }
        };
        let (group, tag) = match (dataplane, host.windows) {
            (true, _) => ("dataplane", "dataplane.tail"),
            (_, true) => ("application", "application.C"),
            _ => ("application", "application"),
        };
        let record_format = ContainerLog {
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
        let multiline = if settings.join_stack_traces {
            Multiline::StackTraces
        } else {
            Multiline::None
        };
        let source = FileSource::new(
            LogFiles::File(path),
            position,
            record_format,
            multiline,
            self.pool.clone(),
            context.now,
        );
        sources.add(key, source, context.now);
    }
}

impl Discovery for ContainerDiscovery {
    fn discover(&mut self, sources: &mut Sources, context: &SourceContext) {
        let modified = self
            .folder
            .metadata()
            .and_then(|metadata| metadata.modified())
            .ok();
        // A change within the same tick of the file system's clock leaves the time as it was.
        let recent = modified
            .is_some_and(|time| time.elapsed().is_ok_and(|age| age < Duration::from_secs(1)));
        if !recent
            && self
                .listed
                .is_some_and(|(at, then)| then == modified && context.now - at < RELIST)
        {
            return;
        }
        let mut files: Vec<String> = match if_missing(entries(&self.folder)) {
            Ok(links) => links.iter().filter_map(|link| log_name(link)).collect(),
            Err(error) => {
                return context.status.report_problem(
                    "containers",
                    format_args!("cannot list {}: {error}", self.folder.display()),
                );
            }
        };
        context.status.resolve_problem("containers");
        if self.listed.replace((context.now, modified)).is_none() {
            files.extend(
                sources
                    .checkpoints
                    .keys()
                    .filter_map(|key| key.strip_prefix(KEY_PREFIX))
                    .map(String::from),
            );
        }
        files
            .iter()
            .for_each(|file| self.add(file, sources, context));
    }
}

fn log_name(link: &Path) -> Option<String> {
    let live = unrotated(link).map_or_else(|| link.to_owned(), |(live, _)| live);
    live.file_name()?
        .to_str()
        .filter(|name| name.ends_with(".log"))
        .map(String::from)
}

/// The parts of `<pod>_<namespace>_<container>-<id>.log`. Those that a differently shaped name
/// lacks are empty.
struct LogFileName {
    pod: String,
    namespace: String,
    container: String,
    id: String,
}

impl LogFileName {
    fn parse(file: &str) -> Self {
        let mut parts = file.trim_end_matches(".log").splitn(3, '_');
        let mut next = || parts.next().unwrap_or_default();
        let pod = next();
        let namespace = next();
        let rest = next();
        let (container, id) = rest.rsplit_once('-').unwrap_or((rest, ""));
        Self {
            pod: pod.into(),
            namespace: namespace.into(),
            container: container.into(),
            id: id.into(),
        }
    }

    /// Reads the pod's uid from the link, which leads into the folder `<namespace>_<pod>_<uid>`.
    fn pod_uid(&self, link: &Path) -> Option<String> {
        let prefix = format!("{}_{}_", self.namespace, self.pod);
        link.read_link()
            .ok()?
            .iter()
            .find_map(|part| part.to_str()?.strip_prefix(&prefix).map(String::from))
    }
}

/// The log of one container: where it goes, and the pod whose metadata its records get.
struct ContainerLog {
    shared: Arc<ContainerInputs>,
    destination: Arc<Destination>,
    name: LogFileName,
    pod_uid: Option<String>,
    link: PathBuf,
    dataplane: bool,
    /// The pod is kept here, because its last lines may be read after it has left the cache.
    pod: Option<Arc<LocalPod>>,
    found: Instant,
    last_millis: Option<i64>,
}

#[derive(Serialize)]
struct RecordMetadata<'a> {
    kubernetes: BTreeMap<&'a str, serde_json::Value>,
    #[serde(flatten)]
    instance: Option<&'a Instance>,
}

impl ContainerLog {
    fn destination(&self) -> Arc<Destination> {
        let workload = self.pod.as_ref().map(|pod| pod.workload());
        let entities = if self.dataplane {
            None
        } else {
            self.shared.settings.entities.as_ref()
        };
        let entity = entities.and_then(|entities| {
            entities.entity_of_pod(&self.name.namespace, &self.name.pod, workload)
        });
        entity.map_or_else(
            || self.destination.clone(),
            |entity| self.destination.with_entity(entity),
        )
    }

    fn suffix(&self) -> Escaped {
        let ContainerInputs { host, settings, .. } = &*self.shared;
        let name = &self.name;
        let pod = self.pod.as_deref();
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
            (
                "container_image",
                container.map(|container| &container.image),
            ),
        ];
        let known = fields.into_iter().filter_map(|(key, text)| {
            Some((key, text.filter(|text| !text.is_empty())?.as_str().into()))
        });
        let labels = match pod {
            Some(pod) if settings.add_labels => Some(("labels", serde_json::json!(pod.labels))),
            _ => None,
        };
        let instance = self.dataplane.then_some(&host.instance);
        Escaped::members(&RecordMetadata {
            kubernetes: known.chain(labels).collect(),
            instance,
        })
    }
}

impl RecordFormat for ContainerLog {
    fn parse<'a>(bytes: &'a [u8], time_parser: &mut TimeParser) -> Line<'a> {
        Line::container(bytes, time_parser)
    }

    fn is_ready(&mut self, context: &SourceContext) -> bool {
        let Some(pods) = &self.shared.pods else {
            return true;
        };
        let name = &self.name;
        self.pod = pods
            .find(&name.namespace, &name.pod, self.pod_uid.as_deref())
            .or(self.pod.take());
        let container = self
            .pod
            .as_ref()
            .and_then(|pod| pod.images.get(&name.container));
        if container.is_some_and(|container| !container.hash.is_empty()) {
            return true;
        }
        // A label filter may be there to keep logs private, so logs wait for as long as the pod's
        // labels are unknown.
        let undecided = self.pod.is_none()
            && self.shared.settings.selection.needs_labels()
            && !pods.is_current();
        let waiting =
            undecided || !context.closing && context.now - self.found < POD_DETAILS_TIMEOUT;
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
        let wanted = settings.selection.has_labels(
            self.pod
                .as_ref()
                .map_or(&BTreeMap::new(), |pod| &pod.labels),
        );
        let mut writer = RecordWriter::new(self.destination(), suffix, settings.parse_json);
        let last_millis = &mut self.last_millis;
        move |batcher, line| {
            *last_millis = line.millis.or(*last_millis);
            if !wanted {
                batcher.filtered += 1;
                return;
            }
            let text = line.lossy_text();
            let Some(log) = settings.rules.apply(&text) else {
                batcher.filtered += 1;
                return;
            };
            let millis = last_millis.unwrap_or(batcher.now());
            writer.write(
                batcher,
                ContainerRecord {
                    millis,
                    time: &line.time,
                    stream: line.stream,
                    partial: line.partial,
                    log: &log,
                },
            );
        }
    }
}
