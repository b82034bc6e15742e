//! Container logs. They are found through the kubelet's links in `/var/log/containers`. On the
//! default route, their records and streams are those of Container Insights.

mod log;
pub(crate) mod name;

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant, SystemTime};

use joiner_agent_base::delivery::checkpoints::Checkpoints;
use joiner_agent_base::delivery::collector::{Discovery, Sources};
use joiner_agent_base::delivery::source::SourceContext;
use joiner_agent_base::entity::EntityStore;
use joiner_agent_base::host::{Host, follow_links};
use joiner_agent_base::pod_cache::PodCache;
use serde_json::{Value, json};

use self::log::{Container, ContainerLog};
use self::name::LogFileName;
use super::framing::Multiline;
use super::listing::{LogFiles, entries, if_missing, unrotated};
use super::pool::FilePool;
use super::source::{FilePosition, FileSource};
use crate::routes::{Route, log_of_key};
use crate::rules::{LogRules, PodSelection};

const KEY_PREFIX: &str = "container/";
const RELIST: Duration = Duration::from_secs(10);

/// Which containers' logs are shipped, and what is done to their records.
#[derive(Clone, Debug)]
pub struct ContainerSettings {
    pub selection: PodSelection,
    /// The default route ships the logs of applications.
    pub application: bool,
    /// The default route ships the logs of the CNI's and kube-proxy's containers.
    pub dataplane: bool,
    /// The other routes that read containers.
    pub routes: Vec<Arc<Route>>,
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
    /// The keys of the last run's checkpoints, by the name of a file that has no source yet.
    stored: BTreeMap<String, Vec<String>>,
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
            stored: BTreeMap::new(),
        }
    }

    fn add(&mut self, file: &str, is_new: bool, sources: &mut Sources, context: &SourceContext) {
        let ContainerInputs { host, settings, .. } = &*self.shared;
        let log = format!("{KEY_PREFIX}{file}");
        let name = LogFileName::parse(file);
        let is_read = |route: &Arc<Route>| sources.has(&route.key(&log));
        if sources.has(&log)
            || settings.routes.iter().any(is_read)
            || !settings.selection.has_namespace(&name.namespace)
        {
            return;
        }
        let link = self.folder.join(file);
        let container = Arc::new(Container {
            inputs: self.shared.clone(),
            pod_uid: name.pod_uid(&link),
            name,
            link,
            dataplane: !host.windows
                && (file.starts_with("aws-node") || file.starts_with("kube-proxy")),
            first_labels: OnceLock::new(),
            found: context.now,
            is_new,
        });
        container.find_pod();
        let mut readers = self.readers(&container, &log);
        if readers.is_empty() {
            return;
        }
        let link = &container.link;
        let target = match follow_links(&host.root, link) {
            Ok(target) => target,
            Err(error) => {
                return context.status.report_problem(
                    &log,
                    format_args!("cannot follow {}: {error}", link.display()),
                );
            }
        };
        let gone = link.symlink_metadata().is_err();
        let stored = self.stored.remove(file).unwrap_or_default();
        let is_stored = |reader: &Reader| stored.contains(&reader.key);
        let is_decided = |route: &Arc<Route>| container.is_on(route).is_some();
        // A route that has read a deleted container to its end has removed its checkpoint.
        if gone && readers.iter().any(is_stored) && settings.routes.iter().all(is_decided) {
            readers.retain(is_stored);
        }
        hand_over(&mut sources.checkpoints, stored, &readers, &target);
        for reader in readers {
            let position: FilePosition = sources.checkpoints.get(&reader.key).unwrap_or_default();
            // If the link has gone with its pod, only the checkpoint still knows where the files
            // are.
            let stored = position.path.clone().filter(|_| gone);
            let path = stored.unwrap_or_else(|| target.clone());
            let raw = (reader.route.as_ref()).is_some_and(|route| route.entry.raw_lines);
            let start = if raw {
                Self::start::<true>
            } else {
                Self::start::<false>
            };
            start(self, &container, reader, path, position, sources);
        }
    }

    /// Lists the routes that take the container. While its pod is unknown, that is all which may.
    fn readers(&self, container: &Container, log: &str) -> Vec<Reader> {
        let settings = &self.shared.settings;
        let mut by_default = if container.dataplane {
            settings.dataplane
        } else {
            settings.application
        };
        let mut readers = Vec::new();
        for route in &settings.routes {
            let taken = container.is_on(route);
            by_default &= !(taken == Some(true) && route.replaces_default());
            if taken != Some(false) {
                readers.push(Reader {
                    key: route.key(log),
                    route: Some(route.clone()),
                });
            }
        }
        readers.extend(by_default.then(|| Reader {
            key: log.to_owned(),
            route: None,
        }));
        readers
    }

    fn start<const RAW: bool>(
        &self,
        container: &Arc<Container>,
        Reader { key, route }: Reader,
        path: PathBuf,
        position: FilePosition,
        sources: &mut Sources,
    ) {
        let multiline = match &route {
            Some(route) => route.multiline.clone(),
            None if self.shared.settings.join_stack_traces => Multiline::StackTraces,
            None => Multiline::None,
        };
        let source = FileSource::new(
            LogFiles::File(path),
            position,
            ContainerLog::<RAW>::new(container.clone(), route),
            multiline,
            self.pool.clone(),
            container.found,
        );
        sources.add(key, source, container.found);
    }
}

/// One of a container's routes, with the key of its source. `None` is the default route.
struct Reader {
    key: String,
    route: Option<Arc<Route>>,
}

/// Gives a route that is new to a log the position of another, so that a change of routes repeats
/// nothing. A route that has lost the log comes first, as the one that it replaces.
fn hand_over(checkpoints: &mut Checkpoints, stored: Vec<String>, readers: &[Reader], path: &Path) {
    let (current, former): (Vec<_>, Vec<_>) = stored
        .into_iter()
        .partition(|key| readers.iter().any(|reader| reader.key == *key));
    let inherited = (former.iter().chain(&current)).find_map(|key| checkpoints.get::<Value>(key));
    // The start is stored too, or a route that is refused from the first would later inherit the
    // position of one that is not.
    let start =
        || (readers.len() > 1).then(|| json!({"path": path.to_string_lossy(), "files": []}));
    if let Some(position) = inherited.or_else(start) {
        for reader in readers
            .iter()
            .filter(|reader| !current.contains(&reader.key))
        {
            checkpoints.set(&reader.key, &position);
        }
    }
    for key in former {
        checkpoints.set(&key, &Value::Null);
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
        let is_first = self.listed.replace((context.now, modified)).is_none();
        if is_first {
            for key in sources.checkpoints.keys() {
                if let Some(file) = log_of_key(key).strip_prefix(KEY_PREFIX) {
                    let keys = self.stored.entry(file.to_owned()).or_default();
                    keys.push(key.to_owned());
                }
            }
            files.extend(self.stored.keys().cloned());
        }
        files
            .iter()
            .for_each(|file| self.add(file, !is_first, sources, context));
    }
}

fn log_name(link: &Path) -> Option<String> {
    let live = unrotated(link).map_or_else(|| link.to_owned(), |(live, _)| live);
    live.file_name()?
        .to_str()
        .filter(|name| name.ends_with(".log"))
        .map(String::from)
}
