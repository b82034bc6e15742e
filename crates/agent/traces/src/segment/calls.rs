//! A segment's `http`, `sql`, and the part of `aws` that describes a call.

use std::borrow::Cow;
use std::net::IpAddr;

use opentelemetry_proto::tonic::trace::v1::span::SpanKind;

use super::SpanView;
use super::document::Document;
use crate::attributes::{Attributes, Key, integer, texts};

const SQL_SYSTEMS: [&str; 14] = [
    "db2",
    "derby",
    "hive",
    "ibm.db2",
    "mariadb",
    "microsoft.sql_server",
    "mssql",
    "mysql",
    "oracle",
    "oracle.db",
    "other_sql",
    "postgresql",
    "sqlite",
    "teradata",
];

pub fn http(document: &mut Document, view: &SpanView) {
    let attributes = &view.attributes;
    let signs = [Key::Method, Key::Status, Key::Url, Key::Target, Key::Path, Key::HttpHost, Key::Scheme];
    if signs.iter().all(|key| attributes.get(*key).is_none()) {
        return;
    }
    let address = |key| attributes.take_text(key).filter(|text| text.parse::<IpAddr>().is_ok());
    let peer = address(Key::PeerIp);
    let forwarded = attributes.take_text(Key::ClientIp).or(address(Key::ClientAddress));
    document.object("http", |http| {
        http.object("request", |request| {
            request.string("method", attributes.take_text(Key::Method));
            request.string("url", url(attributes, view.span.kind() == SpanKind::Server).as_deref());
            request.string("user_agent", attributes.take_text(Key::UserAgent));
            request.string("client_ip", forwarded.or(peer));
            if forwarded.is_some() && peer.is_none() {
                request.flag("x_forwarded_for", true);
            }
        });
        http.object("response", |response| {
            if let Some(status) = attributes.take(Key::Status).and_then(integer) {
                response.number("status", status);
            }
            let of_events = || view.span.events.iter().find_map(|event| received(&Attributes::new(&event.attributes)));
            response.number("content_length", received(attributes).or_else(of_events).unwrap_or(0));
        });
    });
}

fn received(attributes: &Attributes) -> Option<i64> {
    integer(attributes.get(Key::MessageSize).filter(|_| attributes.text(Key::MessageType) == Some("RECEIVED"))?)
}

fn url<'a>(attributes: &Attributes<'a>, is_server: bool) -> Option<Cow<'a, str>> {
    let [whole, scheme, authority, target, path, query, server_name, host, server, peer] = [
        Key::Url,
        Key::Scheme,
        Key::HttpHost,
        Key::Target,
        Key::Path,
        Key::Query,
        Key::ServerName,
        Key::HostName,
        Key::ServerAddress,
        Key::PeerName,
    ]
    .map(|key| attributes.take_text(key));
    let [host_port, server_port, peer_port] =
        [Key::HostPort, Key::ServerPort, Key::PeerPort].map(|key| attributes.take(key).and_then(integer));
    if let Some(whole) = whole {
        return Some(whole.into());
    }
    let (host, port) = match (authority, is_server) {
        (Some(authority), _) => (authority, None),
        (None, true) => (server_name.or(host).or(server)?, host_port.or(server_port)),
        (None, false) => (peer.or(server).or(attributes.text(Key::PeerIp))?, peer_port.or(server_port)),
    };
    let scheme = scheme.unwrap_or("http");
    let port = port.filter(|port| !matches!((scheme, port), ("http", 80) | ("https", 443)));
    let port = port.map(|port| format!(":{port}")).unwrap_or_default();
    let query = query.filter(|_| target.is_none()).map_or(["", ""], |query| ["?", query]);
    Some([scheme, "://", host, &port, target.or(path).unwrap_or("/"), query[0], query[1]].concat().into())
}

pub fn sql(document: &mut Document, view: &SpanView) {
    let attributes = &view.attributes;
    if !attributes.text(Key::DbSystem).is_some_and(|system| SQL_SYSTEMS.contains(&system)) {
        return;
    }
    let server = attributes.take_text(Key::DbConnection).unwrap_or("localhost");
    let database = attributes.take_text(Key::DbName).unwrap_or_default();
    document.object("sql", |sql| {
        sql.string("connection_string", &*[server, "/", database].concat());
        sql.string("url", &*view.span.name);
        sql.string("database_type", attributes.take_text(Key::DbSystem));
        sql.string("user", attributes.take_text(Key::DbUser));
        sql.string("sanitized_query", attributes.take_text(Key::DbStatement));
    });
}

pub fn aws(aws: &mut Document, view: &SpanView) {
    let attributes = &view.attributes;
    aws.string("account_id", attributes.take_text(Key::AwsAccount).or(view.source.account.as_deref()));
    aws.string("operation", attributes.take_text(Key::AwsOperation).or(attributes.take_text(Key::RpcMethod)));
    aws.string("region", attributes.take_text(Key::AwsRegion));
    aws.string("request_id", attributes.take_text(Key::AwsRequestId));
    aws.string("queue_url", attributes.text(Key::MessagingUrl).or(attributes.take_text(Key::AwsQueue)));
    match attributes.get(Key::AwsTables).map(|tables| (tables, texts(tables))) {
        Some((tables, names)) if names.len() > 1 => aws.attribute("table_names", tables),
        Some((_, names)) => aws.string("table_name", names.first().copied()),
        None => aws.string("table_name", attributes.take_text(Key::AwsTable)),
    }
}
