//! Faults of CloudWatch, each confined to a scope.

use std::collections::BTreeSet;

use joiner_agent_base::delivery::batch::Destination;
use joiner_agent_base::delivery::collector::Failure;

pub const THROTTLED_CREATION: Failure = Failure::Action("CreateLogStream");

/// The calls that a fault hits.
#[derive(Clone, Debug, PartialEq)]
pub enum Scope {
    Service,
    /// Those for a stream that does not exist yet.
    Creation,
    Group(String),
    Stream(String),
}

/// Which streams exist, which decides whether a fault of creation hits them.
#[derive(Default)]
pub struct Streams(BTreeSet<String>);

impl Streams {
    pub fn create(&mut self, destination: &Destination) {
        self.0.insert(destination.log_stream_name.clone());
    }

    pub fn is_in(&self, scope: &Scope, destination: &Destination) -> bool {
        match scope {
            Scope::Service => true,
            Scope::Creation => !self.0.contains(&destination.log_stream_name),
            Scope::Group(group) => *group == destination.log_group_name,
            Scope::Stream(stream) => *stream == destination.log_stream_name,
        }
    }
}
