//! Writes a segment's `http` and `sql` objects, and the part of its `aws` object that describes a
//! call.

use std::borrow::Cow;
use std::net::IpAddr;

use opentelemetry_proto::tonic::trace::v1::span::SpanKind;

use super::SpanView;
use super::document::DocumentWriter;
use crate::attributes::{AttributeIndex, AttributeKey, integer, texts};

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

pub fn http(document: &mut DocumentWriter, view: &SpanView) {
    let attributes = &view.attributes;
    let signs = [
        AttributeKey::Method,
        AttributeKey::Status,
        AttributeKey::Url,
        AttributeKey::Target,
        AttributeKey::Path,
        AttributeKey::HttpHost,
        AttributeKey::Scheme,
    ];
    if signs.iter().all(|key| attributes.get(*key).is_none()) {
        return;
    }
    let address = |key| {
        attributes
            .take_text(key)
            .filter(|text| text.parse::<IpAddr>().is_ok())
    };
    let peer = address(AttributeKey::PeerIp);
    let forwarded = attributes
        .take_text(AttributeKey::ClientIp)
        .or(address(AttributeKey::ClientAddress));
    document.object("http", |http| {
        http.object("request", |request| {
            request.string("method", attributes.take_text(AttributeKey::Method));
            request.string(
                "url",
                url(attributes, view.span.kind() == SpanKind::Server).as_deref(),
            );
            request.string("user_agent", attributes.take_text(AttributeKey::UserAgent));
            request.string("client_ip", forwarded.or(peer));
            if forwarded.is_some() && peer.is_none() {
                request.flag("x_forwarded_for", true);
            }
        });
        http.object("response", |response| {
            if let Some(status) = attributes.take(AttributeKey::Status).and_then(integer) {
                response.number("status", status);
            }
            let of_events = || {
                view.span
                    .events
                    .iter()
                    .find_map(|event| received(&AttributeIndex::new(&event.attributes)))
            };
            response.number(
                "content_length",
                received(attributes).or_else(of_events).unwrap_or(0),
            );
        });
    });
}

/// Returns the size of a received message, if the attributes describe one.
fn received(attributes: &AttributeIndex) -> Option<i64> {
    if attributes.text(AttributeKey::MessageType) != Some("RECEIVED") {
        return None;
    }
    integer(attributes.get(AttributeKey::MessageSize)?)
}

/// Returns the request's URL, and assembles it from its parts if the span has no whole one.
fn url<'a>(attributes: &AttributeIndex<'a>, is_server: bool) -> Option<Cow<'a, str>> {
    let [
        whole,
        scheme,
        authority,
        target,
        path,
        query,
        server_name,
        host,
        server,
        peer,
    ] = [
        AttributeKey::Url,
        AttributeKey::Scheme,
        AttributeKey::HttpHost,
        AttributeKey::Target,
        AttributeKey::Path,
        AttributeKey::Query,
        AttributeKey::ServerName,
        AttributeKey::HostName,
        AttributeKey::ServerAddress,
        AttributeKey::PeerName,
    ]
    .map(|key| attributes.take_text(key));
    let [host_port, server_port, peer_port] = [
        AttributeKey::HostPort,
        AttributeKey::ServerPort,
        AttributeKey::PeerPort,
    ]
    .map(|key| attributes.take(key).and_then(integer));
    if let Some(whole) = whole {
        return Some(whole.into());
    }
    let (host, port) = match (authority, is_server) {
        (Some(authority), _) => (authority, None),
        (None, true) => (server_name.or(host).or(server)?, host_port.or(server_port)),
        (None, false) => (
            peer.or(server).or(attributes.text(AttributeKey::PeerIp))?,
            peer_port.or(server_port),
        ),
    };
    let scheme = scheme.unwrap_or("http");
    let port = port.filter(|port| !matches!((scheme, port), ("http", 80) | ("https", 443)));
    let port = port.map(|port| format!(":{port}")).unwrap_or_default();
    // `http.target` includes the query already.
    let query = match (target, query) {
        (None, Some(query)) => ["?", query],
        _ => ["", ""],
    };
    Some(
        [
            scheme,
            "://",
            host,
            &port,
            target.or(path).unwrap_or("/"),
            query[0],
            query[1],
        ]
        .concat()
        .into(),
    )
}

pub fn sql(document: &mut DocumentWriter, view: &SpanView) {
    let attributes = &view.attributes;
    if !attributes
        .text(AttributeKey::DbSystem)
        .is_some_and(|system| SQL_SYSTEMS.contains(&system))
    {
        return;
    }
    let server = attributes
        .take_text(AttributeKey::DbConnection)
        .unwrap_or("localhost");
    let database = attributes
        .take_text(AttributeKey::DbName)
        .unwrap_or_default();
    document.object("sql", |sql| {
        sql.string("connection_string", &*[server, "/", database].concat());
        sql.string("url", &*view.span.name);
        sql.string(
            "database_type",
            attributes.take_text(AttributeKey::DbSystem),
        );
        sql.string("user", attributes.take_text(AttributeKey::DbUser));
        sql.string(
            "sanitized_query",
            attributes.take_text(AttributeKey::DbStatement),
        );
    });
}

pub fn aws(aws: &mut DocumentWriter, view: &SpanView) {
    let attributes = &view.attributes;
    aws.string(
        "account_id",
        attributes
            .take_text(AttributeKey::AwsAccount)
            .or(view.resource.account.as_deref()),
    );
    aws.string(
        "operation",
        attributes
            .take_text(AttributeKey::AwsOperation)
            .or(attributes.take_text(AttributeKey::RpcMethod)),
    );
    aws.string("region", attributes.take_text(AttributeKey::AwsRegion));
    aws.string(
        "request_id",
        attributes.take_text(AttributeKey::AwsRequestId),
    );
    aws.string(
        "queue_url",
        attributes
            .text(AttributeKey::MessagingUrl)
            .or(attributes.take_text(AttributeKey::AwsQueue)),
    );
    match attributes
        .get(AttributeKey::AwsTables)
        .map(|tables| (tables, texts(tables)))
    {
        Some((tables, names)) if names.len() > 1 => aws.attribute("table_names", tables),
        Some((_, names)) => aws.string("table_name", names.first().copied()),
        None => aws.string("table_name", attributes.take_text(AttributeKey::AwsTable)),
    }
}
