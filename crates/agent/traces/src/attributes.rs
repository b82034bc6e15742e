//! Reads OpenTelemetry attributes, and names those that have a field of their own in an X-Ray
//! segment.

use std::cell::Cell;

use opentelemetry_proto::tonic::common::v1::any_value::Value;
use opentelemetry_proto::tonic::common::v1::{AnyValue, KeyValue};

macro_rules! keys {
    ($($key:ident = $name:pat,)*) => {
        /// An attribute that has a field of its own in a segment. Older and newer semantic
        /// conventions share a key where they mean the same.
        #[derive(Clone, Copy, PartialEq)]
        pub enum AttributeKey { $($key,)* }

        impl AttributeKey {
            const COUNT: usize = [$(Self::$key),*].len();

            fn of(name: &str) -> Option<Self> {
                match name {
                    $($name => Some(Self::$key),)*
                    _ => None,
                }
            }
        }
    };
}

keys! {
    LocalService = "aws.local.service",
    LocalOperation = "aws.local.operation",
    LocalEnvironment = "aws.local.environment",
    RemoteService = "aws.remote.service",
    RemoteOperation = "aws.remote.operation",
    RemoteEnvironment = "aws.remote.environment",
    RemoteResourceType = "aws.remote.resource.type",
    RemoteResourceIdentifier = "aws.remote.resource.identifier" | "aws.remote.target",
    SpanKind = "aws.span.kind",
    Annotations = "aws.xray.annotations",
    AwsService = "aws.service",
    AwsOperation = "aws.operation",
    AwsAccount = "aws.account_id",
    AwsRegion = "aws.region",
    AwsRequestId = "aws.request_id" | "aws.requestId",
    AwsQueue = "aws.queue_url" | "aws.queue.url",
    AwsTable = "aws.table_name" | "aws.table.name",
    AwsTables = "aws.dynamodb.table_names",
    MessagingUrl = "messaging.url",
    MessageType = "message.type",
    MessageSize = "messaging.message_payload_size_bytes",
    RpcSystem = "rpc.system" | "rpc.system.name",
    RpcService = "rpc.service",
    RpcMethod = "rpc.method",
    PeerService = "peer.service",
    User = "enduser.id",
    DbSystem = "db.system" | "db.system.name",
    DbName = "db.name" | "db.namespace",
    DbConnection = "db.connection_string",
    DbStatement = "db.statement" | "db.query.text",
    DbUser = "db.user",
    Method = "http.method" | "http.request.method",
    Status = "http.status_code" | "http.response.status_code",
    StatusText = "http.status_text",
    UserAgent = "http.user_agent" | "user_agent.original",
    ClientIp = "http.client_ip",
    ClientAddress = "client.address",
    Url = "http.url" | "url.full",
    Scheme = "http.scheme" | "url.scheme",
    HttpHost = "http.host",
    Target = "http.target",
    Path = "url.path",
    Query = "url.query",
    ServerName = "http.server_name",
    HostName = "net.host.name" | "host.name",
    HostPort = "net.host.port",
    ServerAddress = "server.address",
    ServerPort = "server.port",
    PeerName = "net.peer.name",
    PeerPort = "net.peer.port",
    PeerIp = "net.peer.ip" | "network.peer.address",
}

/// The attributes of a span or a data point, indexed in one pass.
pub struct AttributeIndex<'a> {
    all: Vec<(&'a str, Option<AttributeKey>, &'a Value)>,
    known: [Option<&'a Value>; AttributeKey::COUNT],
    /// This has a bit for each key that has been written to its own field, and so is not repeated
    /// in the metadata.
    taken: Cell<u64>,
}

const _: () = assert!(AttributeKey::COUNT <= u64::BITS as usize);

impl<'a> AttributeIndex<'a> {
    pub fn new(list: &'a [KeyValue]) -> Self {
        let mut all = Vec::with_capacity(list.len());
        let mut known = [None; AttributeKey::COUNT];
        for (name, value) in pairs(list) {
            let key = AttributeKey::of(name);
            if let Some(key) = key {
                known[key as usize] = Some(value);
            }
            all.push((name, key, value));
        }
        Self {
            all,
            known,
            taken: Cell::new(0),
        }
    }

    pub fn get(&self, key: AttributeKey) -> Option<&'a Value> {
        self.known[key as usize]
    }

    pub fn text(&self, key: AttributeKey) -> Option<&'a str> {
        text(self.get(key)?)
    }

    /// Returns an attribute, and leaves it out of [`Self::remaining`].
    pub fn take(&self, key: AttributeKey) -> Option<&'a Value> {
        self.taken.set(self.taken.get() | 1 << key as u64);
        self.get(key)
    }

    pub fn take_text(&self, key: AttributeKey) -> Option<&'a str> {
        text(self.take(key)?)
    }

    /// Returns the attributes that have not been taken.
    pub fn remaining(&self) -> impl Iterator<Item = (&'a str, &'a Value)> {
        let is_left = |key: &Option<AttributeKey>| {
            key.is_none_or(|key| self.taken.get() & 1 << key as u64 == 0)
        };
        self.all
            .iter()
            .filter(move |(_, key, _)| is_left(key))
            .map(|(name, _, value)| (*name, *value))
    }
}

pub fn pairs(list: &[KeyValue]) -> impl Iterator<Item = (&str, &Value)> {
    list.iter()
        .filter_map(|pair| Some((pair.key.as_str(), pair.value.as_ref()?.value.as_ref()?)))
}

pub fn find<'a>(list: &'a [KeyValue], name: &str) -> Option<&'a Value> {
    pairs(list).find_map(|(key, value)| (key == name).then_some(value))
}

pub fn find_text<'a>(list: &'a [KeyValue], name: &str) -> Option<&'a str> {
    text(find(list, name)?)
}

pub fn pair(name: &str, text: &str) -> KeyValue {
    let value = Some(AnyValue {
        value: Some(Value::StringValue(text.to_owned())),
    });
    KeyValue {
        key: name.to_owned(),
        value,
        ..Default::default()
    }
}

/// Returns a string value. An empty string counts as absent.
pub fn text(value: &Value) -> Option<&str> {
    match value {
        Value::StringValue(text) if !text.is_empty() => Some(text),
        _ => None,
    }
}

/// Returns an integer value. Some instrumentations write ports and status codes as strings, so
/// those are parsed.
pub fn integer(value: &Value) -> Option<i64> {
    match value {
        Value::IntValue(number) => Some(*number),
        other => text(other)?.parse().ok(),
    }
}

/// Returns the strings of a list, or a single string as a list of one.
pub fn texts(value: &Value) -> Vec<&str> {
    match value {
        Value::ArrayValue(list) => list
            .values
            .iter()
            .filter_map(|item| text(item.value.as_ref()?))
            .collect(),
        other => text(other).into_iter().collect(),
    }
}

/// Returns a string, a number or a boolean as text.
pub fn scalar(value: &Value) -> Option<String> {
    match value {
        Value::BoolValue(flag) => Some(flag.to_string()),
        Value::IntValue(number) => Some(number.to_string()),
        Value::DoubleValue(number) => Some(number.to_string()),
        other => text(other).map(str::to_owned),
    }
}

/// Returns at most the first `bytes` of `text`, without splitting a character.
pub fn truncate(text: &str, bytes: usize) -> &str {
    &text[..text.floor_char_boundary(bytes)]
}
