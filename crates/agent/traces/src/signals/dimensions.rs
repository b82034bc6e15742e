//! The dimensions of Application Signals, which are annotations on spans too.

use std::borrow::Cow;

use joiner_agent_base::config::signal_rules::Dimension;

use crate::attributes::{Attributes, Key, cut};

/// For each dimension, in order: the key of its attribute, and its longest value.
const TABLE: [(Key, usize); 8] = [
    (Key::LocalService, 255),
    (Key::LocalOperation, 1024),
    (Key::LocalEnvironment, 259),
    (Key::RemoteService, 255),
    (Key::RemoteOperation, 1024),
    (Key::RemoteEnvironment, 259),
    (Key::RemoteResourceType, 1024),
    (Key::RemoteResourceIdentifier, 1024),
];

#[derive(Clone, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Dimensions<'a>([Option<Cow<'a, str>>; 8]);

impl<'a> Dimensions<'a> {
    pub fn take_from(attributes: &Attributes<'a>) -> Self {
        Self(TABLE.map(|(key, longest)| attributes.take_text(key).map(|text| cut(text, longest).into())))
    }

    pub fn into_owned(self) -> Dimensions<'static> {
        Dimensions(self.0.map(|value| value.map(|value| value.into_owned().into())))
    }

    pub fn get(&self, dimension: Dimension) -> Option<&str> {
        self.0[dimension as usize].as_deref()
    }

    pub fn set(&mut self, dimension: Dimension, value: impl Into<Cow<'a, str>>) {
        let longest = TABLE[dimension as usize].1;
        let value = value.into();
        self.0[dimension as usize] =
            Some(if value.len() > longest { cut(&value, longest).to_owned().into() } else { value });
    }

    pub fn iter(&self) -> impl Iterator<Item = (Dimension, &str)> {
        Dimension::ALL.into_iter().filter_map(|dimension| Some((dimension, self.get(dimension)?)))
    }

    /// CloudWatch takes only printable ASCII, and not blanks alone.
    pub fn are_legal(&self) -> bool {
        self.iter().all(|(_, value)| !value.trim().is_empty() && value.bytes().all(|byte| matches!(byte, b' '..=b'~')))
    }

    /// The sets that a record from this `Telemetry.Source` has every dimension of.
    pub fn sets(&self, source: &str) -> Vec<Vec<&'static str>> {
        use Dimension::*;
        const RESOURCE: &[Dimension] = &[RemoteResourceIdentifier, RemoteResourceType];
        const LOCAL: &[Dimension] = &[Environment, Service];
        const CALLS: &[Dimension] = &[Environment, Service, RemoteService];
        let sets: &[&[&[Dimension]]] = match source {
            "ServerSpan" | "LocalRootSpan" => &[&[LOCAL, &[Operation]], &[LOCAL]],
            "ClientSpan" | "ProducerSpan" | "ConsumerSpan" => &[
                &[CALLS, &[RemoteOperation, Operation, RemoteEnvironment], RESOURCE],
                &[CALLS, &[RemoteOperation, Operation, RemoteEnvironment]],
                &[CALLS, &[RemoteOperation, Operation], RESOURCE],
                &[CALLS, &[RemoteOperation, Operation]],
                &[CALLS, &[RemoteOperation, RemoteEnvironment], RESOURCE],
                &[CALLS, &[RemoteOperation, RemoteEnvironment]],
                &[CALLS, &[RemoteOperation], RESOURCE],
                &[CALLS, &[RemoteOperation]],
                &[CALLS, &[RemoteEnvironment]],
                &[CALLS, RESOURCE],
                &[CALLS],
                &[&[RemoteService], RESOURCE],
                &[&[RemoteService]],
            ],
            _ => &[&[LOCAL]],
        };
        let names = |parts: &&[&[Dimension]]| {
            let known = parts.iter().copied().flatten().map(|dimension| self.get(*dimension).map(|_| dimension.name()));
            let mut names = known.collect::<Option<Vec<_>>>()?;
            names.sort_unstable();
            Some(names)
        };
        sets.iter().filter_map(names).collect()
    }
}
