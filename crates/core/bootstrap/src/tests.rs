//! Snapshots of the user data of each AMI family. `.ci/checks/user-data` feeds them to cloud-init,
//! bash, PowerShell and a TOML parser.

use insta::assert_snapshot;
use joiner_model::{Effect, NodeClassSpec, keys};
use serde_json::json;

use super::*;

const FAMILIES: [(&str, ImageFamily); 4] = [
    ("al2023", ImageFamily::Al2023),
    ("al2", ImageFamily::Al2),
    ("bottlerocket", ImageFamily::Bottlerocket),
    ("windows", ImageFamily::Windows2022),
];

/// Text that breaks careless quoting. The script that reads the snapshots back uses the same file.
const HOSTILE: &str = include_str!("../tests/hostile.txt");

const ARCHIVE: &str = "\
MIME-Version: 1.0
Content-Type: multipart/mixed; boundary=\"B\"

--B
Content-Type: text/cloud-config
Merge-Type: list(append)+dict(recurse_array)

packages: [jq]

--B
Content-Type: text/x-shellscript; charset=\"utf-8\"
Content-Transfer-Encoding: 8bit

#!/bin/bash
echo 'größe €'

--B
Content-Type: text/x-shellscript

#!/bin/bash
cat <<END
--joiner
END

--B--
";

fn class(family: ImageFamily, custom: &str) -> NodeClass {
    let user_data = Some(custom.to_owned()).filter(|custom| !custom.is_empty());
    NodeClass {
        spec: NodeClassSpec {
            ami_family: Some(family),
            user_data,
            ..Default::default()
        },
        ..Default::default()
    }
}

fn cluster() -> Cluster {
    Cluster {
        name: "demo".into(),
        endpoint: "https://api.example.com".into(),
        ca_bundle: Some("Q0EK".into()),
        service_cidr: Some("10.100.0.0/16".into()),
        dns_ip: Some("10.100.0.10".into()),
    }
}

fn node(value: &str) -> NodeOptions {
    let labels = [
        ("team", value),
        (keys::NODE_POOL, "default"),
        (keys::ZONE, "a"),
        ("kops.k8s.io/instancegroup", "b"),
    ];
    let taint = Taint {
        key: "example.com/team".into(),
        value: value.into(),
        effect: Effect::NoSchedule,
    };
    NodeOptions {
        labels: labels
            .into_iter()
            .map(|(key, value)| (key.into(), value.into()))
            .collect(),
        taints: vec![taint.clone(), taint],
        max_pods: Some(29),
    }
}

fn rendered(family: ImageFamily, custom: &str) -> Result<String, Error> {
    render(&class(family, custom), &cluster(), &node("web"))
}

#[test]
fn each_family_with_nothing_of_the_users() {
    for (name, family) in FAMILIES {
        assert_snapshot!(format!("{name}-plain"), rendered(family, "").unwrap());
    }
    for family in [ImageFamily::Windows2019, ImageFamily::Windows2025] {
        assert_eq!(rendered(family, ""), rendered(ImageFamily::Windows2022, ""));
    }
}

#[test]
fn each_family_with_every_setting_and_the_users_own() {
    let toml = "# Mine\n[settings.kubernetes]\nmax-pods = 5\nkube-api-qps = 30\nnode-labels = { \
                mine = \"1\", team = \"x\" }\n[settings.kubernetes.node-taints]\nmine = \
                [\"1:NoSchedule\"]\n[settings.host-containers.admin]\nenabled = true\n";
    let powershell = "<powershell>\nWrite-Output 'mine'\n</powershell>\n<persist>true</persist>";
    for ((name, family), custom) in FAMILIES
        .into_iter()
        .zip([ARCHIVE, ARCHIVE, toml, powershell])
    {
        let mut class = class(family, custom);
        class.spec.instance_store_policy = Some(InstanceStorePolicy::Raid0);
        class.spec.kubelet = serde_json::from_value(json!({
            "clusterDNS": ["10.0.1.100"],
            "maxPods": 50,
            "podsPerCore": 10,
            "cpuCFSQuota": false,
            "kubeReserved": {"cpu": "200m", "memory": "1Gi"},
            "systemReserved": {"pid": "1000"},
            "evictionHard": {"memory.available": "5%", "nodefs.available": "1Gi"},
            "evictionSoft": {"memory.available": "500Mi"},
            "evictionSoftGracePeriod": {"memory.available": "1m30s"},
            "evictionMaxPodGracePeriod": 60,
            "imageGCHighThresholdPercent": 85,
            "imageGCLowThresholdPercent": 80,
        }))
        .unwrap();
        // This value is valid, but YAML 1.1 would take it for a number.
        assert_snapshot!(
            format!("{name}-merged"),
            render(&class, &cluster(), &node("1_000")).unwrap()
        );
    }
}

#[test]
fn hostile_text_stays_text_even_past_the_check() {
    let cluster = Cluster {
        name: HOSTILE.into(),
        ..cluster()
    };
    for (name, family) in FAMILIES {
        let text = UserDataInputs::new(&class(family, ""), &cluster, &node(HOSTILE))
            .write()
            .unwrap();
        assert_snapshot!(format!("{name}-hostile"), text);
    }
}

#[test]
fn labels_and_taints_that_a_kubelet_refuses_launch_no_instance() {
    for (_, family) in FAMILIES {
        for value in ["a,b=c", "a --v=9", "it's", "-a", &"a".repeat(64)] {
            let refused = Error::Refused {
                what: "label",
                text: format!("team={value}"),
            };
            assert_eq!(
                render(&class(family, ""), &cluster(), &node(value)),
                Err(refused)
            );
        }
        let node = NodeOptions {
            taints: vec![Taint::new("a b", Effect::NoExecute)],
            ..Default::default()
        };
        let refused = Error::Refused {
            what: "taint",
            text: "a b".into(),
        };
        assert_eq!(render(&class(family, ""), &cluster(), &node), Err(refused));
    }
}

#[test]
fn a_bare_document_gets_the_type_that_its_reader_needs() {
    let node_config = "# Mine\napiVersion: node.eks.aws/v1alpha1\nkind: NodeConfig\n";
    for (custom, part) in [
        (
            node_config,
            format!("application/node.eks.aws\n\n{node_config}"),
        ),
        (
            "#cloud-config\npackages: [jq]",
            "text/plain\n\n#cloud-config\n".into(),
        ),
        (
            "\n#!/bin/sh\necho a: b",
            "text/x-shellscript\n\n#!/bin/sh\n".into(),
        ),
        (
            "echo a: b",
            "text/x-shellscript\n\n#!/bin/bash\necho a: b".into(),
        ),
        (
            "Content-Type: text/cloud-boothook\n\necho hi\n",
            "text/cloud-boothook\n\necho hi\n".into(),
        ),
    ] {
        let text = rendered(ImageFamily::Al2023, custom).unwrap();
        assert!(
            text.contains(&format!("\n\n--joiner\nContent-Type: {part}")),
            "{text}"
        );
    }
    let two = rendered(
        ImageFamily::Al2023,
        &format!("{node_config}---\n{node_config}"),
    )
    .unwrap();
    assert_eq!(two.matches(mime::NODE_CONFIG).count(), 3);
}

#[test]
fn text_saved_on_windows_gives_the_same_user_data() {
    for ((_, family), custom) in FAMILIES.into_iter().zip([
        ARCHIVE,
        "#!/bin/sh\nls\n",
        "[settings]\nmotd = 'a'\n",
        "ls\nls",
    ]) {
        let clean = rendered(family, custom).unwrap();
        assert_eq!(
            rendered(family, &format!("\u{feff}{}", custom.replace('\n', "\r\n"))),
            Ok(clean)
        );
    }
}

#[test]
fn an_archive_without_its_last_boundary_loses_no_part() {
    match rendered(
        ImageFamily::Al2,
        ARCHIVE.trim_end().trim_end_matches("--B--"),
    ) {
        Ok(text) => assert!(text.contains("cat <<END"), "{text}"),
        Err(error) => assert!(error.to_string().contains("last boundary"), "{error}"),
    }
}

#[test]
fn unreadable_user_data_is_named_but_not_quoted() {
    for (family, custom, cause) in [
        (
            ImageFamily::Bottlerocket,
            "[settings]\npassword = hunter2",
            "is not TOML at line 2",
        ),
        (
            ImageFamily::Bottlerocket,
            "settings.kubernetes = 'hunter2'",
            "sets kubernetes to something",
        ),
        (
            ImageFamily::Al2023,
            "apiVersion: node.eks.aws/v1alpha1\nspec: a: hunter2",
            "not valid YAML at line 2",
        ),
        (
            ImageFamily::Al2,
            "Content-Type: multipart/mixed; boundary=A\n\n--B\n\nhunter2\n--B--",
            "no part follows",
        ),
        (
            ImageFamily::Windows2022,
            "echo hunter2 </PowerShell>",
            "must be plain PowerShell",
        ),
    ] {
        let message = rendered(family, custom).unwrap_err().to_string();
        assert!(
            message.contains(cause) && !message.contains("hunter2"),
            "{message}"
        );
    }
}

#[test]
fn custom_user_data_is_untouched_and_needs_no_cluster() {
    let render = |custom: &str| {
        render(
            &class(ImageFamily::Custom, custom),
            &Cluster::default(),
            &NodeOptions::default(),
        )
    };
    assert_eq!(render("\u{feff}a\r\n"), Ok("\u{feff}a\r\n".into()));
    assert_eq!(
        render(&"a".repeat(MAX_BYTES)).map(|text| text.len()),
        Ok(MAX_BYTES)
    );
    assert_eq!(
        render(&"a".repeat(MAX_BYTES + 1)),
        Err(Error::TooLarge(MAX_BYTES + 1))
    );
}

#[test]
fn what_a_node_needs_to_join_must_be_known() {
    let render = |family, cluster| render(&class(family, ""), &cluster, &NodeOptions::default());
    let no_range = Cluster {
        service_cidr: None,
        ..cluster()
    };
    assert_eq!(
        render(ImageFamily::Al2023, no_range),
        Err(Error::Unknown("service range"))
    );
    assert_eq!(
        render(ImageFamily::Al2, Cluster::default()),
        Err(Error::Unknown("endpoint"))
    );
    let ipv6 = Cluster {
        service_cidr: Some("fd00::/108".into()),
        ..cluster()
    };
    assert!(
        render(ImageFamily::Al2, ipv6)
            .unwrap()
            .contains("--ip-family ipv6")
    );
}
