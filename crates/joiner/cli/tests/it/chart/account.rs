//! `scripts/check_on_aws.py` against the stand-ins. Its eksctl is a script that hands over the test
//! bed's cluster.

use std::fs;
use std::os::unix::fs::{PermissionsExt, symlink};
use std::process::Command;

use joiner_testbed::aws::{StrictAws, items};
use joiner_testbed::objects::daemon_set;
use joiner_testbed::{ControlPlane, aws_variables, tool, with_helm};
use serde_json::json;

use super::install::{kubelets, local_values, write_log};
use crate::support::run;

/// The stand-in knows one EKS cluster, so the script must take its name.
const ON_THE_TEST_CLUSTER: &str = "import sys; sys.path.insert(0, 'scripts'); import check_on_aws \
                                   as script
script.new_name = lambda: 'test'; sys.exit(script.main())";

#[test]
#[ignore = "takes minutes; docs/check-on-aws.md has its command"]
fn the_check_for_an_aws_account_passes_and_leaves_nothing_behind() {
    let plane = ControlPlane::start();
    let strict = StrictAws::with_moto(&[("MOTO_IAM_LOAD_MANAGED_POLICIES", "true")]);
    let ((mut kubelets, _pool_nodes), folder, aws) =
        (kubelets(&plane), plane.folder(), strict.endpoint());
    let eksctl = format!(
        "#!/bin/sh\ncd '{}' && echo \"$1 $2\" >> eksctl.log && cp kubeconfig \"$KUBECONFIG\"",
        folder.display()
    );
    fs::write(folder.join("eksctl"), eksctl).unwrap();
    fs::set_permissions(folder.join("eksctl"), fs::Permissions::from_mode(0o755)).unwrap();
    symlink(env!("CARGO_BIN_EXE_joiner"), folder.join("joiner")).unwrap();
    symlink(tool("aws-cli").join("aws"), folder.join("aws")).unwrap();
    fs::write(
        folder.join("values.json"),
        local_values(&kubelets, &aws, &[("AWS_ENDPOINT_URL", &aws)]).to_string(),
    )
    .unwrap();
    let script = |args: &str| -> Command {
        let mut command = with_helm("sh", &plane.kubeconfig());
        command
            .args(["-c", r#"PATH=$0:$PATH exec python3 -B -c "$@""#])
            .arg(folder)
            .args([ON_THE_TEST_CLUSTER, "--region=us-east-1"]);
        command.args(args.split(' ')).envs(aws_variables(&aws));
        command
    };

    let refused = run(&mut script("--remove=prod"), "");
    assert!(
        refused.code == 2 && refused.stderr.contains("touches only clusters named"),
        "{refused:?}"
    );
    let declined = run(&mut script("--registry=example.com"), "no\n");
    assert!(
        declined.code == 2 && declined.stdout.contains("In the account 123456789012"),
        "{declined:?}"
    );
    assert!(!folder.join("eksctl.log").exists());

    let mut cni = daemon_set("aws-node");
    cni["metadata"]["namespace"] = "kube-system".into();
    plane.apply(&cni.to_string());
    // No container of the workload runs, moto makes no metrics of logs, and the nodes have no
    // journal.
    write_log(&kubelets, "hello-from-linux");
    let args = format!(
        "--registry=example.com --yes --values={}/values.json --skip journal metrics traces \
         windows",
        folder.display()
    );
    let (code, output) = kubelets.run(&mut script(&args));
    println!("{output}");
    assert_eq!(
        (
            code,
            output
                .lines()
                .filter(|line| line.starts_with("passed"))
                .count()
        ),
        (Some(0), 8)
    );

    let calls = fs::read_to_string(folder.join("eksctl.log")).unwrap();
    assert_eq!(
        calls,
        "create cluster\nutils write-kubeconfig\ndelete cluster\n"
    );
    let left = [
        strict.ask_json("sqs", "ListQueues", &json!({}))["QueueUrls"].take(),
        strict.ask_json("events", "ListRules", &json!({}))["Rules"].take(),
        strict.ask_iam("ListInstanceProfiles", &[])["ListInstanceProfilesResult"]
            ["InstanceProfiles"]
            .take(),
    ];
    assert!(left.iter().all(|list| items(list).is_empty()), "{left:?}");
    assert!(strict.templates().is_empty() && strict.eks_resources().is_empty());
    assert!(!strict.requests_for("logs:DeleteLogGroup").is_empty());
}
