//! How many times a cluster's logs are ingested, given the routes that they take.

use joiner_agent_base::config::ConfigFile;
use joiner_agent_base::config::routes::RouteEntry;
use joiner_agent_base::config::values::GroupClass;

/// The number of copies of the logs that go to groups of each class.
pub struct LogCopies {
    pub standard: u32,
    pub infrequent: u32,
}

impl LogCopies {
    /// A route that takes every container is one copy. The share of any other route is unknown, so
    /// such routes are taken to divide one copy among them and the default route.
    pub fn of(file: &ConfigFile) -> Self {
        let logs = &file.joiner.logs;
        let containers = logs.containers.enabled != Some(false);
        let takes_all = |route: &&RouteEntry| {
            containers
                && route.reads_containers()
                && route.selector.takes_every_container()
                && route.selector.text.is_none()
        };
        let whole: Vec<_> = logs.routes.iter().filter(takes_all).collect();
        let by_default = containers && logs.containers.default_route != Some(false);
        let has_one_more = if whole.is_empty() {
            by_default
                || logs.dataplane.is_on(false)
                || logs.host.is_on(false)
                || !logs.routes.is_empty()
                || file.logs.logs_collected.files.is_some()
        } else {
            by_default && whole.iter().all(|route| route.copy)
        };
        let mut copies = Self {
            standard: 0,
            infrequent: 0,
        };
        let classes = whole.iter().map(|route| route.log_group_class);
        for class in classes.chain(has_one_more.then_some(None)) {
            match class.or(logs.log_group_class).map(GroupClass::name) {
                None | Some("STANDARD") => copies.standard += 1,
                Some(_) => copies.infrequent += 1,
            }
        }
        copies
    }
}
