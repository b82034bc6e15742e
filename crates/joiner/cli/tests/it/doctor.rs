//! `joiner doctor`, and the controller's own checks. The configurations are synthetic.

use serde_json::Value;

use crate::support::{POOL, joiner, run};

const CLASSES: &str = "
apiVersion: karpenter.k8s.aws/v1
kind: EC2NodeClass
metadata: {name: default}
spec:
  role: node
  amiSelectorTerms: [{alias: al2023@latest}]
  subnetSelectorTerms: [{tags: {karpenter.sh/discovery: test}}]
  securityGroupSelectorTerms: [{tags: {karpenter.sh/discovery: test}}]
---
apiVersion: karpenter.k8s.aws/v1
kind: EC2NodeClass
metadata: {name: windows}
spec:
  role: node
  amiSelectorTerms: [{alias: windows2022@latest}]
  subnetSelectorTerms: [{tags: {karpenter.sh/discovery: test}}]
  securityGroupSelectorTerms: [{tags: {karpenter.sh/discovery: test}}]
";

const LINUX_MAPPING: &str = "
apiVersion: v1
kind: ConfigMap
metadata: {name: aws-auth, namespace: kube-system}
data:
  mapRoles: |
    - rolearn: arn:aws:iam::123456789012:role/node
      username: system:node:{{EC2PrivateDNSName}}
      groups: [system:bootstrappers, system:nodes]
";

fn result<'a>(report: &'a Value, class: &str, check: &str) -> &'a Value {
    let is_it =
        |it: &&Value| it["nodeClass"].as_str().unwrap_or_default() == class && it["check"] == check;
    report["results"]
        .as_array()
        .unwrap()
        .iter()
        .find(is_it)
        .unwrap_or_else(|| panic!("no {check}: {report:#}"))
}

#[test]
fn files_alone_show_what_they_can() {
    let doctor = |args: &[&str], input: &str| run(joiner(&["doctor", "-f", "-"]).args(args), input);
    let sound = doctor(&["-o", "json"], CLASSES);
    let report = sound.json();
    assert_eq!(
        (sound.code, &report["summary"]["failed"]),
        (0, &0.into()),
        "{sound:#?}"
    );
    assert_eq!(
        result(&report, "default", "node-access")["status"],
        "notChecked"
    );
    assert!(
        result(&report, "windows", "boot-logs")["fix"]
            .as_str()
            .unwrap()
            .contains("joiner.sh/boot-logs=true")
    );
    assert_eq!(doctor(&["--strict"], CLASSES).code, 1);

    let input = [CLASSES, POOL, LINUX_MAPPING].join("---");
    let broken = doctor(&[], &input);
    assert_eq!(broken.code, 1);
    assert!(
        broken.stdout.contains("W6: aws-auth does not put")
            && broken.stdout.contains("Fix: in aws-auth"),
        "{broken:#?}"
    );
    assert_eq!(
        doctor(&[], &format!("\u{feff}{}", input.replace('\n', "\r\n"))).stdout,
        broken.stdout
    );
    assert_eq!(doctor(&["default"], &input).code, 0);

    for (args, input, message) in [
        (&["typo"][..], CLASSES, "there are default, windows"),
        (&[], POOL, "no EC2NodeClass"),
    ] {
        let refused = doctor(args, input);
        assert!(
            refused.code == 2 && refused.stderr.contains(message),
            "{refused:#?}"
        );
    }
    let partly = doctor(&[], &CLASSES.replace("al2023@", "al2032@"));
    assert!(
        partly.code == 2
            && partly.stderr.contains("<stdin>:7")
            && partly.stdout.contains("windows"),
        "{partly:#?}"
    );
}

#[cfg(feature = "aws")]
#[test]
fn a_cluster_and_its_account_are_checked_by_doctor_and_by_the_controller() {
    use joiner_testbed::aws::StrictAws;
    use joiner_testbed::{Cluster, ControlPlane, eventually, is_ready, until};
    use serde_json::json;

    let cluster = Cluster::new(
        ControlPlane::start_api_server(),
        env!("CARGO_BIN_EXE_joiner"),
    );
    let strict = StrictAws::with_moto(&[]);
    strict.create_role("node");
    strict.deny("ec2:DescribeNetworkAcls");
    let env = json!([
        {"name": "CLUSTER_NAME", "value": "test"},
        {"name": "INTERRUPTION_QUEUE", "value": "gone"},
    ]);
    cluster.apply(
        &[
            CLASSES,
            POOL,
            LINUX_MAPPING,
            &crate::migrate::karpenter("1.8.2", env).to_string(),
        ]
        .join("\n---\n"),
    );
    let doctor = |kubeconfig: &std::path::Path, endpoint: &str| {
        let mut command = joiner(&["doctor", "-o", "json", "--region", "us-east-1"]);
        run(
            command
                .env("KUBECONFIG", kubeconfig)
                .env("AWS_ENDPOINT_URL", endpoint),
            "",
        )
    };

    let ran = doctor(&cluster.kubeconfig(), &strict.endpoint());
    let report = ran.json();
    assert_eq!(
        (ran.code, &report["missingPermissions"]),
        (1, &json!(["ec2:DescribeNetworkAcls"]))
    );
    assert_eq!(
        result(&report, "default", "node-access")["status"],
        "passed"
    );
    assert_eq!(
        result(&report, "default", "api-path")["status"],
        "notChecked"
    );
    assert_eq!(
        result(&report, "windows", "node-access")["causes"],
        json!(["W6"])
    );
    assert_eq!(
        result(&report, "", "interruption-queue")["message"],
        "SQS has no queue gone"
    );

    let mut unapplied = joiner(&[
        "doctor",
        "-f",
        "-",
        "--from-account",
        "--cluster-name=test",
        "-o",
        "json",
    ]);
    unapplied
        .env("AWS_REGION", "us-east-1")
        .env("AWS_ENDPOINT_URL", strict.endpoint());
    let report = run(&mut unapplied, CLASSES.replace("role: node", "role: typo")).json();
    assert_eq!(
        result(&report, "default", "instance-profile")["message"],
        "IAM has no role typo"
    );

    let rules = json!([
        {
            "apiGroups": ["karpenter.sh", "karpenter.k8s.aws", "apps"],
            "resources": ["*"],
            "verbs": ["list"],
        }
    ]);
    let report = doctor(&cluster.account("reader", rules), &strict.endpoint()).json();
    assert_eq!(
        result(&report, "default", "node-access")["permission"],
        "list configmaps/aws-auth in kube-system"
    );
    strict.deny("sts:GetCallerIdentity");
    assert_eq!(doctor(&cluster.kubeconfig(), &strict.endpoint()).code, 3);

    let _controller = crate::aws::controller(&cluster, &strict, &[]);
    let class = || {
        cluster
            .get("/apis/karpenter.k8s.aws/v1/ec2nodeclasses/windows")
            .unwrap()
    };
    let condition = || {
        let conditions = class()["status"]["conditions"].take();
        conditions
            .as_array()?
            .iter()
            .find(|condition| condition["type"] == "PreflightPassed")
            .cloned()
    };
    let says = |condition: &Value, text| condition["message"].as_str().unwrap().contains(text);
    let first = eventually("the checks to be reported", condition);
    assert!(
        first["status"] == "False" && says(&first, "node-access failed (W6)"),
        "{first:#}"
    );
    assert!(
        says(&first, "Missing permissions: ec2:DescribeNetworkAcls"),
        "{first:#}"
    );
    assert!(is_ready(&class()), "a failed check does not stop launches");
    until("an event", || {
        cluster
            .kubectl(&["get", "events", "-A"])
            .contains("PreflightFailed")
    });

    strict.create_access_entry("node", "EC2_WINDOWS");
    cluster.kubectl(&[
        "patch",
        "ec2nodeclass",
        "windows",
        "--type=merge",
        "-p",
        r#"{"spec": {"tags": {"a": "b"}}}"#,
    ]);
    let second = eventually("the changed class to be checked", || {
        condition().filter(|it| it["observedGeneration"] == 2)
    });
    assert!(!says(&second, "node-access"), "{second:#}");
}
