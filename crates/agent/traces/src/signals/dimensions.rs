//! Holds the dimensions of Application Signals, which also become annotations on spans.

use std::borrow::Cow;
use std::fmt;

use joiner_agent_base::config::signal_rules::Dimension;

use crate::attributes::{AttributeIndex, AttributeKey, truncate};

/// Each entry has a dimension's attribute and its longest value in bytes, in the order of
/// [`Dimension`].
const TABLE: [(AttributeKey, usize); 8] = [
    (AttributeKey::LocalService, 255),
    (AttributeKey::LocalOperation, 1024),
    (AttributeKey::LocalEnvironment, 259),
    (AttributeKey::RemoteService, 255),
    (AttributeKey::RemoteOperation, 1024),
    (AttributeKey::RemoteEnvironment, 259),
    (AttributeKey::RemoteResourceType, 1024),
    (AttributeKey::RemoteResourceIdentifier, 1024),
];

/// The values of the eight dimensions of a span or a data point.
#[derive(Clone, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Dimensions<'a>([Option<Cow<'a, str>>; 8]);

impl<'a> Dimensions<'a> {
    pub fn take_from(attributes: &AttributeIndex<'a>) -> Self {
        Self(TABLE.map(|(key, longest)| {
            attributes
                .take_text(key)
                .map(|text| truncate(text, longest).into())
        }))
    }

    pub fn into_owned(self) -> Dimensions<'static> {
        Dimensions(
            self.0
                .map(|value| value.map(|value| value.into_owned().into())),
        )
    }

    pub fn get(&self, dimension: Dimension) -> Option<&str> {
        self.0[dimension as usize].as_deref()
    }

    pub fn set(&mut self, dimension: Dimension, value: impl Into<Cow<'a, str>>) {
        let longest = TABLE[dimension as usize].1;
        let value = value.into();
        self.0[dimension as usize] = Some(if value.len() > longest {
            truncate(&value, longest).to_owned().into()
        } else {
            value
        });
    }

    pub fn iter(&self) -> impl Iterator<Item = (Dimension, &str)> {
        Dimension::ALL
            .into_iter()
            .filter_map(|dimension| Some((dimension, self.get(dimension)?)))
    }

    /// Says whether CloudWatch accepts every value. It takes only printable ASCII, and no value
    /// that is all spaces.
    pub fn are_legal(&self) -> bool {
        self.iter().all(|(_, value)| {
            !value.trim().is_empty() && value.bytes().all(|byte| matches!(byte, b' '..=b'~'))
        })
    }

    /// Returns the dimension sets of this kind of record for which every dimension has a value.
    pub fn sets(&self, source: TelemetrySource) -> Vec<Vec<&'static str>> {
        use Dimension::*;
        const RESOURCE: &[Dimension] = &[RemoteResourceIdentifier, RemoteResourceType];
        const LOCAL: &[Dimension] = &[Environment, Service];
        const CALLS: &[Dimension] = &[Environment, Service, RemoteService];
        let sets: &[&[&[Dimension]]] = match source {
            TelemetrySource::ServerSpan | TelemetrySource::LocalRootSpan => {
                &[&[LOCAL, &[Operation]], &[LOCAL]]
            }
            TelemetrySource::ClientSpan
            | TelemetrySource::ProducerSpan
            | TelemetrySource::ConsumerSpan => &[
                &[
                    CALLS,
                    &[RemoteOperation, Operation, RemoteEnvironment],
                    RESOURCE,
                ],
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
            TelemetrySource::RuntimeMetric => &[&[LOCAL]],
        };
        let names = |parts: &&[&[Dimension]]| {
            let known = parts
                .iter()
                .copied()
                .flatten()
                .map(|dimension| self.get(*dimension).map(|_| dimension.name()));
            let mut names = known.collect::<Option<Vec<_>>>()?;
            names.sort_unstable();
            Some(names)
        };
        sets.iter().filter_map(names).collect()
    }
}

impl fmt::Display for Dimensions<'_> {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        let pairs = self
            .iter()
            .map(|(dimension, value)| format!("({}, {value:?})", dimension.name()));
        write!(out, "[{}]", Vec::from_iter(pairs).join(", "))
    }
}

/// What a record's values were derived from, which is its field `Telemetry.Source`. Records are
/// sent in the order of these variants.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum TelemetrySource {
    ClientSpan,
    ConsumerSpan,
    LocalRootSpan,
    ProducerSpan,
    RuntimeMetric,
    ServerSpan,
}

impl TelemetrySource {
    /// Reads the attribute `aws.span.kind`.
    pub fn take_from(attributes: &AttributeIndex) -> Option<Self> {
        match attributes.take_text(AttributeKey::SpanKind)? {
            "SERVER" => Some(Self::ServerSpan),
            "LOCAL_ROOT" => Some(Self::LocalRootSpan),
            "CLIENT" => Some(Self::ClientSpan),
            "PRODUCER" => Some(Self::ProducerSpan),
            "CONSUMER" => Some(Self::ConsumerSpan),
            _ => None,
        }
    }

    pub fn name(self) -> &'static str {
        match self {
            Self::ClientSpan => "ClientSpan",
            Self::ConsumerSpan => "ConsumerSpan",
            Self::LocalRootSpan => "LocalRootSpan",
            Self::ProducerSpan => "ProducerSpan",
            Self::RuntimeMetric => "RuntimeMetric",
            Self::ServerSpan => "ServerSpan",
        }
    }
}
