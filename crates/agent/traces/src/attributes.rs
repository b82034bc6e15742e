//! OpenTelemetry attributes, and the names of those that have a place of their own in a segment.

use std::cell::Cell;

use opentelemetry_proto::tonic::common::v1::any_value::Value;
use opentelemetry_proto::tonic::common::v1::{AnyValue, KeyValue};

macro_rules! keys {
    ($($key:ident = $name:pat,)*) => {
        /// Older and newer semantic conventions share a key where they mean the same.
        #[derive(Clone, Copy, PartialEq)]
        pub enum Key { $($key,)* }

        impl Key {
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

/// The attributes of a span or a data point, sorted out in one pass.
pub struct Attributes<'a> {
    all: Vec<(&'a str, Option<Key>, &'a Value)>,
    known: [Option<&'a Value>; Key::COUNT],
    /// A bit for each key that has been given its place, and so is not repeated among the leftovers.
    taken: Cell<u64>,
}

const _: () = assert!(Key::COUNT <= u64::BITS as usize);

impl<'a> Attributes<'a> {
    pub fn new(list: &'a [KeyValue]) -> Self {
        let mut all = Vec::with_capacity(list.len());
        let mut known = [None; Key::COUNT];
        for (name, value) in pairs(list) {
            let key = Key::of(name);
            if let Some(key) = key {
                known[key as usize] = Some(value);
            }
            all.push((name, key, value));
        }
        Self { all, known, taken: Cell::new(0) }
    }

    pub fn get(&self, key: Key) -> Option<&'a Value> {
        self.known[key as usize]
    }

    pub fn text(&self, key: Key) -> Option<&'a str> {
        text(self.get(key)?)
    }

    pub fn take(&self, key: Key) -> Option<&'a Value> {
        self.taken.set(self.taken.get() | 1 << key as u64);
        self.get(key)
    }

    pub fn take_text(&self, key: Key) -> Option<&'a str> {
        text(self.take(key)?)
    }

    pub fn leftovers(&self) -> impl Iterator<Item = (&'a str, &'a Value)> {
        let is_left = |key: &Option<Key>| key.is_none_or(|key| self.taken.get() & 1 << key as u64 == 0);
        self.all.iter().filter(move |(_, key, _)| is_left(key)).map(|(name, _, value)| (*name, *value))
    }
}

pub fn pairs(list: &[KeyValue]) -> impl Iterator<Item = (&str, &Value)> {
    list.iter().filter_map(|pair| Some((pair.key.as_str(), pair.value.as_ref()?.value.as_ref()?)))
}

pub fn find<'a>(list: &'a [KeyValue], name: &str) -> Option<&'a Value> {
    pairs(list).find_map(|(key, value)| (key == name).then_some(value))
}

pub fn find_text<'a>(list: &'a [KeyValue], name: &str) -> Option<&'a str> {
    text(find(list, name)?)
}

pub fn pair(name: &str, text: &str) -> KeyValue {
    let value = Some(AnyValue { value: Some(Value::StringValue(text.to_owned())) });
    KeyValue { key: name.to_owned(), value, ..Default::default() }
}

/// An empty string counts as absent.
pub fn text(value: &Value) -> Option<&str> {
    match value {
        Value::StringValue(text) if !text.is_empty() => Some(text),
        _ => None,
    }
}

/// Some instrumentations write ports and status codes as strings.
pub fn integer(value: &Value) -> Option<i64> {
    match value {
        Value::IntValue(number) => Some(*number),
        other => text(other)?.parse().ok(),
    }
}

/// The strings of a list, or the one string.
pub fn texts(value: &Value) -> Vec<&str> {
    match value {
        Value::ArrayValue(list) => list.values.iter().filter_map(|item| text(item.value.as_ref()?)).collect(),
        other => text(other).into_iter().collect(),
    }
}

/// A string, number or boolean as text.
pub fn scalar(value: &Value) -> Option<String> {
    match value {
        Value::BoolValue(flag) => Some(flag.to_string()),
        Value::IntValue(number) => Some(number.to_string()),
        Value::DoubleValue(number) => Some(number.to_string()),
        other => text(other).map(str::to_owned),
    }
}

/// At most the first `bytes` of `text`.
pub fn cut(text: &str, bytes: usize) -> &str {
    &text[..text.floor_char_boundary(bytes)]
}
