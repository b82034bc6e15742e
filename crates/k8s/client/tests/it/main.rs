//! Tests lists, watches and leader election against a real API server.

use std::pin::pin;
use std::time::Duration;

use futures::StreamExt;
use joiner_k8s_client::{Access, Change, Client, Collection, Election, list, watch};
use joiner_testbed::ControlPlane;
use serde_json::{Value, json};

const WIDGETS: &str = "
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata: {name: widgets.example.com}
spec:
  group: example.com
  scope: Cluster
  names: {kind: Widget, plural: widgets}
  versions:
  - name: v1
    served: true
    storage: true
    schema: {openAPIV3Schema: {type: object, x-kubernetes-preserve-unknown-fields: true}}
";

async fn connect(plane: &ControlPlane) -> Client {
    Access {
        kubeconfig: Some(plane.kubeconfig()),
        context: None,
    }
    .connect()
    .await
    .unwrap()
}

#[tokio::test]
async fn lists_in_pages_then_watches_past_an_unreadable_object() {
    let plane = ControlPlane::start_api_server();
    let client = connect(&plane).await;
    let widgets = Collection::new("example.com", "v1", "Widget", "widgets");
    assert!(
        list(&client, &widgets, drop)
            .await
            .unwrap_err()
            .is_not_served()
    );
    plane.install_crds(WIDGETS);
    let create = async |name: &str, spec: Value| {
        let body = json!({
            "apiVersion": "example.com/v1",
            "kind": "Widget",
            "metadata": {"name": name},
            "spec": spec,
        });
        let request = widgets
            .requests()
            .create(&Default::default(), body.to_string().into())
            .unwrap();
        client.request_text(request).await.unwrap();
    };
    let too_deep = (0..200).fold(json!(1), |inner, _| json!([inner]));
    create("deep", too_deep.clone()).await;
    for number in 0..520 {
        create(&format!("w{number}"), json!({})).await;
    }

    let mut listed = 0;
    list(&client, &widgets, |_| listed += 1).await.unwrap();
    assert_eq!(listed, 520);

    let mut changes = pin!(watch(client.clone(), widgets.clone()));
    let first: Vec<Change> = changes.by_ref().take(522).collect().await;
    assert_eq!(
        (&first[0], &first[521]),
        (&Change::ListStarted, &Change::ListDone)
    );
    create("deeper", too_deep).await;
    create("late", json!({})).await;
    plane.kubectl(&["delete", "widget", "w7"]);
    assert!(
        matches!(changes.next().await, Some(Change::Applied(object)) if object["metadata"]["name"] == "late")
    );
    assert!(
        matches!(changes.next().await, Some(Change::Deleted(object)) if object["metadata"]["name"] == "w7")
    );
}

#[tokio::test(flavor = "multi_thread")]
async fn one_leads_at_a_time() {
    let plane = ControlPlane::start_api_server();
    let client = connect(&plane).await;
    let stand = |identity: &str| {
        let namespace = "kube-system".into();
        let name = "vote".into();
        tokio::spawn(
            Election {
                client: client.clone(),
                namespace,
                name,
                identity: identity.into(),
            }
            .win(),
        )
    };
    let lease = || {
        plane
            .get("/apis/coordination.k8s.io/v1/namespaces/kube-system/leases/vote")
            .unwrap()
    };

    let first = stand("first").await.unwrap();
    let second = stand("second");
    tokio::time::sleep(Duration::from_secs(3)).await;
    assert!(first.is_held() && !second.is_finished());

    let first_term = first.term();
    first.release().await;
    assert!(!first_term.is_held());
    let second = second.await.unwrap();
    assert_eq!(
        (
            &lease()["spec"]["holderIdentity"],
            &lease()["spec"]["leaseTransitions"]
        ),
        (&json!("second"), &json!(1))
    );

    // A holder that never renews ends our term, and is itself replaced once its time has run out.
    let theft = r#"{"spec": {"holderIdentity": "gone", "leaseDurationSeconds": 2}}"#;
    plane.kubectl(&[
        "patch",
        "lease",
        "vote",
        "--namespace=kube-system",
        "--type=merge",
        "--patch",
        theft,
    ]);
    second.lost().await;
    let third = stand("third").await.unwrap();
    second.release().await;
    assert!(third.is_held());
    assert_eq!(lease()["spec"]["holderIdentity"], "third");
}
