//! Tests how many pods each workload gets, and what they mount.

use joiner_k8s_manifests::Options;
use joiner_model::{ClaimProblem, Object};

use crate::support::*;

fn owned(name: &str, kind: &str, owner: &str) -> String {
    format!("{name}, ownerReferences: [{{kind: {kind}, name: {owner}, controller: true}}]")
}

fn cron_job(fields: &str) -> String {
    let job =
        format!("jobTemplate: {{spec: {{parallelism: 2, template: {{spec: {{{CONTAINERS}}}}}}}}}");
    object(
        "batch/v1",
        "CronJob",
        "nightly",
        &format!("spec: {{schedule: '@daily', {job}, {fields}}}"),
    )
}

#[test]
fn every_kind_makes_its_pods() {
    for (document, count) in [
        (workload("Deployment", "w", ""), 1),
        (workload("Deployment", "w", "replicas: 0"), 0),
        (workload("ReplicaSet", "w", "replicas: 2"), 2),
        (workload("ReplicationController", "w", "replicas: 2"), 2),
        (workload("StatefulSet", "w", "replicas: 3"), 3),
        (workload("Job", "w", "parallelism: 5, completions: 3"), 3),
        (workload("Job", "w", "parallelism: 5, suspend: true"), 0),
        (
            workload(
                "Job",
                "w",
                "parallelism: 5, completions: 9}, status: {succeeded: 7",
            ),
            2,
        ),
        (
            workload(
                "Job",
                "w",
                "}, status: {conditions: [{type: Failed, status: 'True'}]",
            ),
            0,
        ),
        (cron_job(""), 2),
        (cron_job("suspend: true"), 0),
    ] {
        assert_eq!(pods(&clean(&[&document])).len(), count, "{document}");
    }
}

#[test]
fn replicas_share_one_spec_and_never_a_name() {
    let contents = clean(&[
        &workload("Deployment", "web", "replicas: 2"),
        &workload("StatefulSet", "web", "replicas: 1"),
        &pod("web-1", CONTAINERS),
    ]);
    assert_eq!(
        pod_ids(&contents),
        [
            "default/web-0",
            "default/web-1",
            "default/web-2",
            "default/web-3"
        ]
    );
    let made: Vec<_> = pods(&contents)
        .into_iter()
        .filter(|pod| pod.owner.is_some())
        .collect();
    assert_eq!(
        (
            made[0].name.as_str(),
            made[0].owner.as_ref().unwrap().kind.as_str()
        ),
        ("web-0", "StatefulSet")
    );
    assert!(std::sync::Arc::ptr_eq(&made[1].spec, &made[2].spec));
}

#[test]
fn a_workload_whose_pods_are_there_counts_once() {
    let deployment = workload("Deployment", "web", "replicas: 3");
    let replica_set = workload(
        "ReplicaSet",
        &owned("web-7d9c", "Deployment", "web"),
        "replicas: 3",
    );
    let replica = |name: &str| pod(&owned(name, "ReplicaSet", "web-7d9c"), CONTAINERS);
    let expected = ["default/web-0", "default/web-7d9c-a", "default/web-7d9c-b"];
    let a = replica("web-7d9c-a");
    let b = replica("web-7d9c-b");
    assert_eq!(
        pod_ids(&clean(&[&deployment, &replica_set, &a, &b])),
        expected
    );
    assert_eq!(pod_ids(&clean(&[&a, &b, &deployment])), expected);
    assert_eq!(pods(&clean(&[&replica_set, &a])).len(), 3);

    let run = workload("Job", &owned("nightly-2901", "CronJob", "nightly"), "");
    assert_eq!(
        pod_ids(&clean(&[&cron_job(""), &run])),
        ["default/nightly-2901-0"]
    );
    let set = workload("StatefulSet", "db", "replicas: 3");
    let second = pod(&owned("db-1", "StatefulSet", "db"), CONTAINERS);
    assert_eq!(
        pod_ids(&clean(&[&set, &second])),
        ["default/db-0", "default/db-1", "default/db-2"]
    );
}

#[test]
fn an_autoscalers_minimum_is_the_floor_and_its_maximum_can_be_planned() {
    for version in ["autoscaling/v1", "autoscaling/v2"] {
        let spec =
            "spec: {scaleTargetRef: {kind: Deployment, name: web}, minReplicas: 4, maxReplicas: 9}";
        let count = |replicas: &str, at_max| {
            let input = [
                object(version, "HorizontalPodAutoscaler", "h", spec),
                workload("Deployment", "web", replicas),
            ];
            pods(&read_with(
                Options {
                    at_max,
                    ..Options::default()
                },
                input.join("\n---\n"),
            ))
            .len()
        };
        assert_eq!(
            (
                count("", false),
                count("replicas: 6", false),
                count("replicas: 6", true)
            ),
            (4, 6, 9)
        );
    }
}

#[test]
fn pods_without_their_nodes_are_planned_afresh() {
    let bound = format!(
        "{CONTAINERS}, nodeName: a, volumes: [{{name: v, persistentVolumeClaim: {{claimName: \
         data}}}}]"
    );
    let web = pod("web", &bound);
    let agent = pod(&owned("agent-x", "DaemonSet", "agent"), &bound);
    let alone = clean(&[&web, &agent]);
    assert_eq!(
        (pod_ids(&alone), &pods(&alone)[0].node_name),
        (vec!["default/web".to_owned()], &None)
    );
    assert!(
        alone
            .objects
            .iter()
            .any(|object| matches!(object, Object::DaemonSet(set) if set.name == "agent"))
    );
    assert!(storage(&alone).mount("default", "data").is_ok());
    let with_node = clean(&[&web, &object("v1", "Node", "a", "")]);
    assert_eq!(pods(&with_node)[0].node_name.as_deref(), Some("a"));
}

#[test]
fn claim_templates_and_ephemeral_volumes_get_claims_of_the_default_class() {
    let class = object(
        "storage.k8s.io/v1",
        "StorageClass",
        "zonal, annotations: {storageclass.kubernetes.io/is-default-class: 'true'}",
        "provisioner: kubernetes.io/aws-ebs, volumeBindingMode: WaitForFirstConsumer, \
         allowedTopologies: [{matchLabelExpressions: [{key: topology.ebs.csi.aws.com/zone, \
         values: [eu-west-1b]}]}]",
    );
    let set = workload(
        "StatefulSet",
        "db",
        "ordinals: {start: 5}, volumeClaimTemplates: [{metadata: {name: data}}]",
    );
    let scratch = pod(
        "job",
        &format!(
            "{CONTAINERS}, volumes: [{{name: tmp, ephemeral: {{volumeClaimTemplate: {{spec: \
             {{}}}}}}}}]"
        ),
    );
    let contents = clean(&[&set, &scratch, &class]);
    let claims: Vec<_> = pods(&contents)
        .iter()
        .flat_map(|pod| pod.volume_claims.clone())
        .collect();
    assert_eq!(claims, ["job-tmp", "data-db-5"]);
    let storage = storage(&contents);
    for claim in claims {
        let volume = storage.mount("default", &claim).unwrap().volume;
        assert_eq!(volume.driver.as_deref(), Some("ebs.csi.aws.com"));
        assert_eq!(
            volume.node_terms[0].to_string(),
            "topology.kubernetes.io/zone In [eu-west-1b]"
        );
    }
    assert_eq!(contents.zones, ["eu-west-1b"]);
}

#[test]
fn storage_is_assumed_for_files_but_not_for_a_cluster() {
    let claim = |name, spec: &str| {
        object(
            "v1",
            "PersistentVolumeClaim",
            name,
            &format!("spec: {{{spec}}}"),
        )
    };
    let input = [
        claim("plain", ""),
        claim("fast", "storageClassName: io2"),
        claim("static", "storageClassName: ''"),
    ]
    .join("\n---\n");
    let problems = |complete| {
        let storage = storage(&read_with(
            Options {
                complete,
                ..Options::default()
            },
            &input,
        ));
        ["plain", "fast", "static"].map(|name| storage.mount("default", name).err())
    };
    assert_eq!(problems(false), [None, None, Some(ClaimProblem::NoClass)]);
    assert_eq!(
        problems(true),
        [
            ClaimProblem::NoClass,
            ClaimProblem::ClassMissing("io2".into()),
            ClaimProblem::NoClass
        ]
        .map(Some)
    );
    assert!(
        read(&input)
            .notes
            .iter()
            .any(|note| note.starts_with("StorageClass io2 is not in the input"))
    );
}

#[test]
fn a_deployment_knows_whether_it_rolls_out_and_whether_it_surges() {
    let of = |fields: &str| {
        let contents = clean(&[&workload("Deployment", "web", fields)]);
        let Object::Workload(workload) = &contents.objects[0] else {
            panic!("{:?}", contents.objects)
        };
        (workload.rolling_out, workload.surges)
    };
    assert_eq!(of("replicas: 3"), (false, true));
    assert_eq!(of("replicas: 4"), (false, false));
    assert_eq!(of("strategy: {type: Recreate}"), (false, false));
    assert_eq!(
        of("strategy: {rollingUpdate: {maxSurge: 0}}"),
        (false, false)
    );
    assert_eq!(
        of("}, status: {replicas: 2, updatedReplicas: 1"),
        (true, true)
    );
    assert_eq!(
        of("paused: true}, status: {replicas: 2, updatedReplicas: 1"),
        (false, false)
    );
}
