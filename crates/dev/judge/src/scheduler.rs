//! Asks the real kube-scheduler on which nodes a pod passes its filters.
//!
//! The judge is the scheduler's extender. It is told every node that passed, and answers with the one
//! that the pod is to get, so the pod itself needs no change that could sway a filter. It also takes
//! over the binding and never finishes it. The pod then stays assumed, which the filters count as
//! bound, and the API server is spared two writes. Its claims stay assumed too: `preBind` would write
//! them, and where two pods share one, the second write can conflict, so that its pod is forgotten.
//!
//! Each batch of trials gets a new scheduler, which lists all objects before it judges a pod.

use std::collections::{BTreeSet, HashMap};
use std::sync::{Arc, Mutex};

use axum::extract::State;
use axum::routing::post;
use axum::{Json, Router};
use futures::{StreamExt, future, stream};
use joiner_k8s_client::{Change, Client, Collection, json};
use joiner_testbed::{ControlPlane, PATIENCE};
use kube::api::{DeleteParams, Patch, PatchParams, PostParams};
use serde::Deserialize;
use serde_json::{Value, json};
use tokio::net::TcpListener;
use tokio::runtime::Runtime;
use tokio::sync::oneshot;

use crate::filters::Plugin;
use crate::objects::{self, Reader};
use crate::trial::{Answers, Step, Trial};

const API_FLAGS: [&str; 3] = [
    // These two wait for a controller manager, and there is none.
    "--disable-admission-plugins=ServiceAccount,TaintNodesByCondition",
    "--enable-priority-and-fairness=false",
    "--profiling=false",
];

/// What trials leave in etcd.
const WIPED: [&str; 10] = [
    "pods",
    "minions",
    "csinodes",
    "persistentvolumes",
    "persistentvolumeclaims",
    "storageclasses",
    "csistoragecapacities",
    "resourceslices",
    "resourceclaims",
    "events",
];

/// The real API server, on which the real scheduler is started for each batch.
pub struct Scheduler {
    client: Client,
    runtime: Runtime,
    plane: ControlPlane,
}

/// A pod that the scheduler has yet to judge.
struct Question {
    node: Option<String>,
    feasible: oneshot::Sender<Vec<String>>,
}

/// The open questions, by the name of their pod.
type Questions = Arc<Mutex<HashMap<String, Question>>>;

impl Scheduler {
    pub fn start() -> Self {
        let plane = ControlPlane::start_api_server_with(&API_FLAGS);
        let runtime = tokio::runtime::Builder::new_current_thread()
            .enable_all()
            .build()
            .expect("a runtime");
        let client = runtime.block_on(plane.client());
        let scheduler = Self {
            client,
            runtime,
            plane,
        };
        scheduler
            .runtime
            .block_on(scheduler.create_all(objects::common()));
        scheduler
    }

    /// Returns the answers for each trial. No two of the trials may be of the same case.
    pub fn hear(&self, trials: &[&Trial]) -> Vec<Answers> {
        if trials.is_empty() {
            return Vec::new();
        }
        let answers = self.runtime.block_on(self.hear_all(trials));
        WIPED.iter().for_each(|resource| self.plane.wipe(resource));
        answers
    }

    async fn hear_all(&self, trials: &[&Trial]) -> Vec<Answers> {
        let standing = trials
            .iter()
            .flat_map(|trial| trial.case.standing_objects(Reader::Scheduler));
        self.create_all(standing.collect()).await;
        let questions = Questions::default();
        let listener = TcpListener::bind("127.0.0.1:0")
            .await
            .expect("a loopback port");
        let url = format!("http://{}", listener.local_addr().expect("an address"));
        let extender = Router::new()
            .route("/filter", post(filter))
            .route("/bind", post(future::pending::<()>))
            .with_state(questions.clone());
        let process = self.plane.spawn_scheduler(configuration(&url, trials));
        let answers = future::join_all(trials.iter().map(|trial| self.hear_one(trial, &questions)));
        tokio::select! {
            answers = answers => answers,
            _ = axum::serve(listener, extender).into_future() => panic!("the extender has stopped"),
            () = self.watch_unschedulable(&questions) => panic!("the watch has ended"),
            () = tokio::time::sleep(PATIENCE) => panic!("the scheduler is silent:\n{}", process.log_tail(20)),
        }
    }

    async fn hear_one(&self, trial: &Trial, questions: &Questions) -> Answers {
        let mut answers = Answers::new();
        for step @ Step { pod, node } in &trial.steps {
            let (feasible, answer) = oneshot::channel();
            let question = Question {
                node: node.clone(),
                feasible,
            };
            questions
                .lock()
                .expect("no holder panics")
                .insert(pod.name.clone(), question);
            let mut object = trial.case.pod(pod, Reader::Scheduler);
            object["spec"]["schedulerName"] = json!(profile_name(trial.without));
            self.create(object).await;
            // The scheduler judges one pod at a time, so it assumes this one before it sees the next.
            let nodes = answer
                .await
                .expect("every question is answered")
                .into_iter();
            let own = nodes
                .filter(|name| trial.case.nodes.iter().any(|node| node.name == *name))
                .collect();
            let is_refused = step.is_refused(&own);
            answers.push(own);
            if is_refused {
                break;
            }
        }
        answers
    }

    /// Answers for the pods that pass on no node, of which the extender is not told.
    async fn watch_unschedulable(&self, questions: &Questions) {
        let pods = Collection::new("", "v1", "Pod", "pods").with_fields("spec.nodeName=");
        let changes = joiner_k8s_client::watch(self.client.clone(), pods);
        changes
            .for_each(async |change| {
                if let Change::Applied(pod) = change
                    && json::condition_status(&pod, "PodScheduled") == "False"
                {
                    answer(questions, json::name(&pod), Vec::new());
                }
            })
            .await;
    }

    async fn create_all(&self, objects: Vec<Value>) {
        stream::iter(objects)
            .for_each_concurrent(8, |object| self.create(object))
            .await;
    }

    /// Creates an object, and then gives it what only later calls can: a status or a deletion time.
    async fn create(&self, object: Value) {
        let kind = json::text(&object["kind"]);
        let name = json::name(&object);
        let requests = collection_of(&object).requests();
        let mut calls =
            vec![requests.create(&PostParams::default(), object.to_string().into_bytes())];
        if kind != "Node" && object["status"].is_object() {
            let patch = Patch::Merge(json!({"status": object["status"]}));
            calls.push(requests.patch_subresource("status", name, &PatchParams::default(), &patch));
        }
        if object["metadata"]["deletionTimestamp"].is_string() {
            calls.push(requests.delete(name, &DeleteParams::default()));
        }
        for call in calls {
            if let Err(error) = self
                .client
                .request_text(call.expect("a valid request"))
                .await
            {
                panic!("{error}\n{object}");
            }
        }
    }
}

fn collection_of(object: &Value) -> Collection {
    let api_version = json::text(&object["apiVersion"]);
    let (group, version) = api_version.split_once('/').unwrap_or(("", api_version));
    let kind = json::text(&object["kind"]);
    let plural =
        kube::api::ApiResource::from_gvk(&kube::core::GroupVersionKind::gvk(group, version, kind))
            .plural;
    let collection = Collection::new(group, version, kind, &plural);
    match object["metadata"]["namespace"].as_str() {
        Some(namespace) => collection.in_namespace(namespace),
        None => collection,
    }
}

/// Closes a pod's question, and returns the node that the pod is to get if that is feasible.
fn answer(questions: &Questions, pod: &str, feasible: Vec<String>) -> Option<String> {
    let question = questions.lock().expect("no holder panics").remove(pod)?;
    let node = question.node.filter(|node| feasible.contains(node));
    question.feasible.send(feasible).ok().and(node)
}

/// The scheduler's `ExtenderArgs`.
#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct ExtenderArgs {
    pod: Value,
    node_names: Vec<String>,
}

async fn filter(State(questions): State<Questions>, Json(args): Json<ExtenderArgs>) -> Json<Value> {
    let node = answer(&questions, json::name(&args.pod), args.node_names);
    Json(json!({"NodeNames": node.as_slice()}))
}

fn profile_name(without: Option<Plugin>) -> String {
    without.map_or("default-scheduler".to_owned(), |plugin| {
        format!("without-{plugin:?}").to_lowercase()
    })
}

fn configuration(extender_url: &str, trials: &[&Trial]) -> Value {
    let none = json!({"disabled": [{"name": "*"}]});
    let profile = |without: Option<Plugin>| {
        let disabled: Vec<_> = without
            .iter()
            .map(|plugin| json!({"name": format!("{plugin:?}")}))
            .collect();
        json!({
            "schedulerName": profile_name(without),
            // Without `postFilter`, no pod is preempted.
            "plugins": {"multiPoint": {"disabled": disabled}, "postFilter": none, "preBind": none},
        })
    };
    let left_out: BTreeSet<_> = trials.iter().map(|trial| trial.without).collect();
    json!({
        "apiVersion": "kubescheduler.config.k8s.io/v1", "kind": "KubeSchedulerConfiguration",
        "leaderElection": {"leaderElect": false},
        "clientConnection": {"qps": 5000, "burst": 5000},
        "parallelism": 1,
        "percentageOfNodesToScore": 100,
        "profiles": left_out.into_iter().map(profile).collect::<Vec<_>>(),
        "extenders": [{
            "urlPrefix": extender_url, "filterVerb": "filter", "bindVerb": "bind",
            "nodeCacheCapable": true, "httpTimeout": "1h",
        }],
    })
}
