//! Measures a build of the cluster agent between a made-up API server and the strict CloudWatch.
//! Linux only.

mod objects;

use std::collections::HashMap;
use std::io::{BufRead, BufReader};
use std::path::Path;
use std::process::Command;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use axum::Router;
use axum::body::{Body, Bytes};
use axum::extract::{Query, State};
use axum::http::{Method, StatusCode, Uri};
use axum::response::{IntoResponse, Response};
use futures::{StreamExt, stream};
use joiner_testbed::cloudwatch::CloudWatch;
use joiner_testbed::{Process, Usage, aws_variables, eventually_within, free_port, http_get};
use serde_json::json;
use tokio_util::sync::CancellationToken;

use self::objects::{Cluster, ip};

const LIMIT: Duration = Duration::from_secs(1800);

/// The arguments of `joiner-bench agent-cluster`.
#[derive(clap::Args)]
pub struct AgentCluster {
    #[arg(long, default_value_t = 5000)]
    nodes: usize,
    #[arg(long, default_value_t = 150_000)]
    pods: usize,
}

struct Server {
    cluster: Cluster,
    lease: Mutex<Option<Bytes>>,
    /// Cancelling this makes the first watch of pods change each pod and then expire, so that the
    /// agent relists.
    expire: CancellationToken,
    relisted: CancellationToken,
}

async fn answer(
    State(server): State<Arc<Server>>,
    method: Method,
    uri: Uri,
    body: Bytes,
) -> Response {
    let Ok(Query(query)) = Query::<HashMap<String, String>>::try_from_uri(&uri) else {
        panic!("a bad query: {uri}")
    };
    let plural = uri.path().rsplit('/').next().unwrap_or_default();
    if uri.path().contains("/leases") {
        let mut lease = server.lease.lock().expect("no panic");
        if method != Method::GET {
            *lease = Some(body);
        }
        let absent = json!({"status": "Failure", "reason": "NotFound", "code": 404}).to_string();
        return lease
            .clone()
            .ok_or((StatusCode::NOT_FOUND, absent))
            .into_response();
    }
    if plural == "metrics" {
        return ().into_response();
    }
    if query.contains_key("watch") {
        return server.watch(plural).into_response();
    }
    let number = |key: &str| query.get(key).and_then(|text| text.parse::<usize>().ok());
    let start = number("continue").unwrap_or(0);
    let count = server.cluster.count(plural);
    let end = count.min(start + number("limit").unwrap_or(count));
    let items: Vec<_> = (start..end)
        .map(|number| server.cluster.object(plural, number))
        .collect();
    let metadata =
        json!({"resourceVersion": "1", "continue": (end < count).then(|| end.to_string())});
    json!({"metadata": metadata, "items": items})
        .to_string()
        .into_response()
}

impl Server {
    fn watch(&self, plural: &str) -> Body {
        if plural == "pods" && self.expire.is_cancelled() {
            self.relisted.cancel();
        } else if plural == "pods" {
            let cluster = self.cluster;
            let events = stream::once(self.expire.clone().cancelled_owned()).flat_map(move |()| {
                let changed = move |pod| {
                    json!({
                        "type": "MODIFIED",
                        "object": cluster.object("pods", pod),
                    })
                };
                let gone = json!({
                    "type": "ERROR",
                    "object": {"status": "Failure", "reason": "Expired", "code": 410},
                });
                stream::iter((0..cluster.pods).map(changed).chain([gone]))
            });
            return Body::from_stream(
                events.map(|event| std::io::Result::Ok(format!("{event}\n"))),
            );
        }
        Body::from_stream(stream::pending::<std::io::Result<String>>())
    }
}

fn step(
    agent: &Process,
    name: &str,
    work: impl FnOnce() -> anyhow::Result<String>,
) -> anyhow::Result<()> {
    let cpu = Usage::of(agent).cpu_seconds;
    let started = Instant::now();
    let outcome = work()?;
    let cpu = Usage::of(agent).cpu_seconds - cpu;
    let took = started.elapsed();
    let peak = Usage::of(agent).peak_mib;
    println!("{name}: {outcome}; {cpu:.1} CPU-seconds in {took:.1?}; {peak:.0} MiB at most so far");
    Ok(())
}

/// Counts records, and throws them away, until a report has given those of every Service, workload
/// and claim.
fn next_report(cloudwatch: &CloudWatch, cluster: Cluster) -> String {
    let mut arrived = 0;
    let least = 3 * cluster.count("deployments") + cluster.count("persistentvolumeclaims");
    eventually_within(LIMIT, "a report", || {
        let mut service = cloudwatch.service();
        let streams = service
            .groups
            .values_mut()
            .flat_map(|group| group.streams.values_mut());
        arrived += streams
            .map(|events| std::mem::take(events).len())
            .sum::<usize>();
        (arrived > least).then(|| {
            format!(
                "{arrived} records, {} invalid calls",
                service.violations.len()
            )
        })
    })
}

impl AgentCluster {
    pub fn run(self, agent: &Path) -> anyhow::Result<()> {
        let runtime = tokio::runtime::Runtime::new()?;
        let folder = tempfile::tempdir()?;
        let cluster = Cluster {
            nodes: self.nodes,
            pods: self.pods,
        };
        let cloudwatch = CloudWatch::start();
        let port = free_port();

        let server = Arc::new(Server {
            cluster,
            lease: Mutex::default(),
            expire: CancellationToken::new(),
            relisted: CancellationToken::new(),
        });
        let listener = runtime.block_on(tokio::net::TcpListener::bind("127.0.0.1:0"))?;
        let kubeconfig = json!({
            "current-context": "c",
            "contexts": [{"name": "c", "context": {"cluster": "c"}}],
            "clusters": [
                {"name": "c", "cluster": {"server": format!("http://{}", listener.local_addr()?)}}
            ],
        });
        runtime.spawn(
            axum::serve(
                listener,
                Router::new().fallback(answer).with_state(server.clone()),
            )
            .into_future(),
        );
        let config = json!({
            "logs": {"metrics_collected": {"kubernetes": {"enhanced_container_insights": true}}},
        });
        std::fs::write(folder.path().join("kubeconfig"), kubeconfig.to_string())?;
        std::fs::write(folder.path().join("config"), config.to_string())?;
        let mut command = Command::new(agent);
        command.args([
            "run",
            "--only=cluster",
            "--cluster-name=c",
            "--kubeconfig=kubeconfig",
            "--config=config",
        ]);
        command
            .args(["--state-dir=state", "--events=false"])
            .arg(format!("--cluster-listen=127.0.0.1:{port}"))
            .current_dir(&folder);
        let agent = Process::spawn(
            command.envs(aws_variables(&cloudwatch.endpoint())),
            &folder.path().join("log"),
        );
        let client = reqwest::blocking::Client::builder()
            .no_proxy()
            .timeout(LIMIT)
            .build()?;

        step(&agent, "List", || {
            eventually_within(LIMIT, "the listing", || {
                http_get(port, "/readyz").filter(|(status, _)| *status == 200)
            });
            Ok(format!("{} nodes and {} pods", cluster.nodes, cluster.pods))
        })?;
        step(&agent, "Report", || Ok(next_report(&cloudwatch, cluster)))?;
        step(&agent, "Look up", || {
            let mut found = 0;
            for start in (0..cluster.pods).step_by(100) {
                let question = json!({
                    "addresses": (start..start + 100).map(|pod| ip(10, pod)).collect::<Vec<_>>(),
                });
                let answer = client
                    .post(format!("http://127.0.0.1:{port}/v1/workloads"))
                    .json(&question)
                    .send()?;
                found += answer
                    .json::<joiner_agent_base::lookup::WorkloadsResponse>()?
                    .workloads
                    .len();
            }
            Ok(format!("{found} addresses found"))
        })?;
        step(&agent, "Scrape", || {
            let page = client
                .get(format!("http://127.0.0.1:{port}/metrics"))
                .header("accept-encoding", "gzip")
                .send()?;
            Ok(format!(
                "{} lines",
                BufReader::new(flate2::read::GzDecoder::new(page))
                    .split(b'\n')
                    .count()
            ))
        })?;
        step(&agent, "Change and list again", || {
            server.expire.cancel();
            runtime.block_on(server.relisted.cancelled());
            Ok("every pod".into())
        })
    }
}
