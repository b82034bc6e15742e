//! Faults in the user data: its format, the cluster's settings, and the kubelet's flags.

use joiner_model::{Requirement, keys};
use serde_json::json;

use super::*;

fn own(text: &str) -> impl FnOnce(&mut ClassFacts) {
    let changes = json!({"userData": text});
    |it| spec(it, changes)
}

fn node_config(spec: &str) -> String {
    format!("apiVersion: node.eks.aws/v1alpha1\nkind: NodeConfig\nspec:\n  {spec}\n")
}

fn with_flags(flags: &str) -> impl FnOnce(&mut ClassFacts) {
    let text = node_config(&format!("kubelet: {{flags: ['{flags}']}}"));
    move |it| own(&text)(it)
}

fn al2_script(name: &str, flags: &str) -> String {
    let authority = authority("MIIDBTCCAe2gAwIB");
    format!(
        "#!/bin/bash\r\nset -o xtrace\r\nyum install -y jq\r\n/etc/eks/bootstrap.sh \
         --use-max-pods false {name} \\\r\n  --apiserver-endpoint '{ENDPOINT}' --b64-cluster-ca \
         {authority} \\\r\n  --kubelet-extra-args '{flags}' # joins\r\n"
    )
}

/// Returns only the first finding, for a fault that leaves later checks with nothing to read.
#[track_caller]
fn first(mut facts: ClassFacts, change: impl FnOnce(&mut ClassFacts)) -> String {
    change(&mut facts);
    findings(&facts)
        .into_iter()
        .find(|finding| !finding.ends_with("NotChecked"))
        .unwrap()
}

#[test]
fn user_data_for_another_system() {
    let script = al2_script("shop", "--max-pods=58");
    expect(custom(al2(), &script), |_| {}, &[]);
    expect(custom(al2023(), &script), |_| {}, &["user-data Failed B1"]);
    expect(al2023(), own(&script), &["user-data Failed B1"]);
    expect(
        al2023(),
        own("#!/bin/bash\n# /etc/eks/bootstrap.sh shop\necho was /etc/eks/bootstrap.sh once\n"),
        &[],
    );
    let by_id = |family: &str| json!({"amiFamily": family, "amiSelectorTerms": [{"id": "ami-1"}]});
    expect(
        al2023(),
        |it| spec(it, by_id("AL2")),
        &["user-data Failed B1"],
    );
    assert_eq!(
        first(custom(al2023(), "#!/bin/bash\ndnf install -y jq\n"), |_| {}),
        "user-data Failed B2"
    );
    assert_eq!(
        first(custom(bottlerocket(), &script), |_| {}),
        "user-data Failed B6"
    );
    assert_eq!(
        first(windows(), |it| spec(it, by_id("AL2023"))),
        "user-data Failed W1"
    );
    assert_eq!(
        first(
            custom(windows(), "& $Bootstrap -EKSClusterName shop\n"),
            |_| {}
        ),
        "user-data Failed W1"
    );
}

#[test]
fn files_tell_the_system_by_an_alias_or_a_name() {
    for term in [
        json!({"alias": "al2023@v20260301"}),
        json!({"name": "amazon-eks-node-al2023-x86_64-standard-1.32-*"}),
    ] {
        let mut facts = offline(custom(al2023(), &al2_script("shop", "")), &[]);
        spec(&mut facts, json!({"amiSelectorTerms": [term]}));
        assert_eq!(result(&facts, "user-data").causes, ["B1"]);
    }
}

#[test]
fn user_data_that_is_malformed_or_too_large() {
    let archive = |part: &str| {
        format!(
            "MIME-Version: 1.0\nContent-Type: multipart/mixed; \
             boundary=\"//\"\n\n--//\nContent-Type: application/node.eks.aws\n\n{part}\n--//--\n"
        )
    };
    expect(
        al2023(),
        own(&archive(&node_config("kubelet: {config: {maxPods: 58}}"))),
        &[],
    );
    expect(
        al2023(),
        own(&archive(&node_config("kubelet: {flags: --v=2}"))),
        &["user-data Failed B2"],
    );
    expect(
        al2023(),
        own(&archive("kind: NodeConfig\nspec: {}")),
        &["user-data Failed B2"],
    );
    expect(
        al2023(),
        own(&archive(&node_config("kubelet: [\n token: hunter2"))),
        &["user-data Failed B2"],
    );
    assert_eq!(
        first(
            bottlerocket(),
            own("[settings.kubernetes\npassword = 'hunter2'")
        ),
        "user-data Failed B6"
    );
    assert_eq!(
        first(al2023(), own(&"echo 0123456789\n".repeat(1100))),
        "user-data Failed L11"
    );
}

#[test]
fn the_size_of_the_user_data_counts_the_node_class_label() {
    let bytes = |class: &str| {
        let mut facts = al2023();
        pool(&mut facts).template.node_class = class.to_owned();
        result(&facts, "user-data")
            .message
            .split(' ')
            .find_map(|word| word.parse::<usize>().ok())
            .unwrap()
    };
    assert_eq!(bytes("default-arm") - bytes("default"), 4);
}

#[test]
fn no_message_quotes_a_secret() {
    for mut facts in [
        al2023(),
        al2(),
        bottlerocket(),
        windows(),
        custom(al2023(), ""),
        custom(bottlerocket(), ""),
    ] {
        own(&node_config("kubelet: [\n token: hunter2"))(&mut facts);
        assert!(!format!("{:?}", check_class(&facts)).contains("hunter2"));
    }
}

#[test]
fn cluster_settings_that_are_missing() {
    let only_name = custom(al2023(), &node_config("cluster: {name: shop}"));
    assert_eq!(findings(&only_name), ["cluster-settings Failed B3"]);
    assert!(
        result(&only_name, "cluster-settings")
            .message
            .ends_with("endpoint, CA, service range")
    );
    let outside_eks = |it: &mut ClassFacts| {
        it.account.eks = Ok(None);
        it.cluster_settings.endpoint = Some("https://api.internal.shop.k8s.local".into());
        it.cluster_settings.service_cidr = None;
    };
    assert_eq!(first(al2023(), outside_eks), "cluster-settings Failed B3");
}

#[test]
fn bottlerocket_settings_that_it_would_refuse() {
    let set = |line: &str| format!("[settings.kubernetes]\nkube-api-qps = 30\n{line}\n");
    expect(
        bottlerocket(),
        own(&set("registry-qps = \"20\"")),
        &["bottlerocket-settings Failed B7"],
    );
    expect(
        bottlerocket(),
        own(&set("eviction-hard.memory.available = \"5%\"")),
        &["bottlerocket-settings Failed B7"],
    );
    expect(
        bottlerocket(),
        own(&set("maxPods = 110")),
        &["bottlerocket-settings Warning B7"],
    );
}

#[test]
fn labels_that_a_kubelet_may_not_set() {
    let role = "node-role.kubernetes.io/worker";
    expect(
        al2023(),
        with_flags(&format!("--node-labels=team=a,{role}=")),
        &["kubelet-labels Failed K1"],
    );
    expect(
        custom(
            al2(),
            &al2_script("shop", &format!("--node-labels \"{role}=1\"")),
        ),
        |_| {},
        &["kubelet-labels Failed K1"],
    );
    expect(
        bottlerocket(),
        own(&format!(
            "[settings.kubernetes.node-labels]\n\"{role}\" = \"\""
        )),
        &["kubelet-labels Failed K1"],
    );
    expect(
        al2023(),
        with_flags("--node-labels=node.kubernetes.io/lifecycle=spot,beta.kubernetes.io/os=linux"),
        &[],
    );
    expect(
        al2023(),
        |it| drop(pool(it).template.labels.insert(role.into(), "1".into())),
        &[],
    );
}

#[test]
fn flags_that_were_removed() {
    expect(
        al2023(),
        with_flags("--container-runtime=remote"),
        &["kubelet-flags Failed K2"],
    );
    expect(
        al2023(),
        with_flags("--container-runtime-endpoint=unix:///run/containerd/containerd.sock"),
        &[],
    );
    expect(
        al2023(),
        with_flags("--cloud-config /etc/cloud.conf"),
        &["kubelet-flags Warning K2"],
    );
    let mut newer = custom(al2(), &al2_script("shop", "--cloud-config=/etc/cloud.conf"));
    image(&mut newer).name = "amazon-eks-node-1.34-v20260301".into();
    assert_eq!(
        findings(&newer),
        ["kubelet-flags Failed K2", "kubelet-version Warning"]
    );
}

#[test]
fn reservations_beyond_the_instance_type() {
    let reserve = |kube: &str| {
        json!({
            "kubelet": {"kubeReserved": {"memory": kube}, "systemReserved": {"memory": "1Gi"}},
        })
    };
    for facts in [al2023(), al2(), bottlerocket(), windows()] {
        expect(
            facts,
            |it| spec(it, reserve("7500Mi")),
            &["kubelet-reservations Failed K3"],
        );
    }
    expect(
        al2023(),
        with_flags("--kube-reserved=cpu=100m,memory=3Gi"),
        &["kubelet-reservations Warning K3"],
    );
    let mut only_large = al2023();
    pool(&mut only_large)
        .template
        .requirements
        .push(Requirement::equals(keys::INSTANCE_TYPE, "m5.large"));
    expect(only_large, with_flags("--kube-reserved=memory=3Gi"), &[]);
}

#[test]
fn scripts_that_look_harmful() {
    expect(
        al2023(),
        own("fallocate -l 4G /swap\nmkswap /swap\nswapon /swap\n"),
        &["boot-script Warning K4"],
    );
    expect(
        al2023(),
        own("mkfs.xfs /dev/nvme1n1\nmount /dev/nvme1n1 /var/lib/containerd\n"),
        &["boot-script Warning R3"],
    );
    expect(
        windows(),
        own("Install-WindowsFeature Web-Server\nRestart-Computer -Force"),
        &["boot-script Warning W2"],
    );
    expect(windows(), own("if (-not $ok) {\n  exit 1\n}"), &[]);
}

#[test]
fn user_data_for_another_cluster() {
    let other = Some("https://0B9F3C21.gr7.eu-west-1.eks.amazonaws.com".to_owned());
    for facts in [al2023(), al2(), bottlerocket(), windows()] {
        expect(
            facts.clone(),
            |it| it.cluster_settings.endpoint.clone_from(&other),
            &["cluster-endpoint Failed K6"],
        );
        expect(
            facts,
            |it| it.cluster_settings.ca_bundle = Some(authority("T0xE")),
            &["cluster-ca Failed K7"],
        );
    }
    expect(
        al2023(),
        |it| it.cluster_settings.endpoint = Some(ENDPOINT.to_lowercase() + "/"),
        &[],
    );
    expect(
        custom(al2(), &al2_script("shop-blue", "")),
        |_| {},
        &["cluster-name Failed A4"],
    );
    expect(
        custom(al2(), &al2_script("\"$CLUSTER\"", "")),
        |_| {},
        &["cluster-name NotChecked"],
    );
    assert_eq!(
        first(al2023(), |it| it.account.eks = Ok(None)),
        "cluster-name Failed A4"
    );
    let both = |it: &mut ClassFacts| {
        (it.cluster_settings.endpoint, it.cluster_settings.ca_bundle) =
            (other, Some(authority("T0xE")))
    };
    assert_eq!(first(al2023(), both), "cluster-name Failed A4");
}

#[test]
fn a_cluster_outside_eks_is_not_held_to_its_rules() {
    let kops = "#!/bin/bash\nNODEUP_URL_AMD64=https://artifacts.k8s.io/binaries/kops/1.34.0/linux/amd64/nodeup\n./nodeup\n";
    let mut facts = custom(al2023(), kops);
    facts.account.eks = Ok(None);
    facts.account.access_entry = Ok(None);
    facts.cluster_settings.endpoint = Some("https://api.internal.shop.k8s.local".into());
    image(&mut facts).name =
        "ubuntu/images/hvm-ssd-gp3/ubuntu-noble-24.04-amd64-server-20260301".into();
    assert!(
        findings(&facts)
            .iter()
            .all(|finding| finding.ends_with("NotChecked")),
        "{:?}",
        findings(&facts)
    );
}

#[test]
fn windows_needs_the_service_range_and_ipv4() {
    expect(windows(), |it| it.cluster_settings.service_cidr = None, &[]);
    let custom_range = |it: &mut ClassFacts| {
        (it.cluster_settings.service_cidr, eks(it).service_cidr) = (None, "192.168.0.0/17".into())
    };
    expect(windows(), custom_range, &["service-range Failed W8"]);
    expect(
        windows(),
        |it| it.cluster_settings.service_cidr = Some("10.100.0.0/16".into()),
        &["service-range Failed W8"],
    );
    expect(
        windows(),
        |it| eks(it).ipv6 = true,
        &["ip-family Failed W9"],
    );
}

#[test]
fn windows_is_advised_to_ship_its_boot_logs() {
    let mut without = windows();
    class(&mut without).annotations.clear();
    assert_eq!(findings(&without), ["boot-logs Warning"]);
    assert_eq!(
        result(&without, "boot-logs").fix.unwrap(),
        "kubectl annotate ec2nodeclass default joiner.sh/boot-logs=true"
    );
    expect(
        windows(),
        own(&"Write-Host 12345\n".repeat(880)),
        &["boot-logs Warning"],
    );
}

#[test]
fn bottlerockets_boot_logs_need_ssm_and_no_right_to_write_logs() {
    let mut facts = bottlerocket();
    class(&mut facts)
        .annotations
        .insert("joiner.sh/boot-logs".into(), "true".into());
    assert_eq!(findings(&facts), ["boot-logs Warning"]);
    known(&mut role(&mut facts.account).policies).documents[2] = allow(&["ssm:*", "ssmmessages:*"]);
    assert_eq!(findings(&facts), ["node-logs Warning"]);
    expect(
        facts,
        own("settings.host-containers.admin.enabled = false"),
        &["node-logs Warning", "boot-logs Warning"],
    );
}

#[test]
fn mangled_user_data_never_panics() {
    let samples = [
        al2_script(
            "shop",
            "--node-labels=a=b --kube-reserved=memory=9999999999Ei",
        ),
        node_config("kubelet: {flags: [é]}"),
    ];
    let mut random = fastrand::Rng::with_seed(1);
    for sample in samples.iter().cycle().take(200) {
        let mut letters: Vec<_> = sample.chars().collect();
        for _ in 0..4 {
            let at = random.usize(..letters.len());
            letters[at] = random
                .choice("\"'\\`\n[{é-= ".chars().collect::<Vec<_>>())
                .unwrap();
        }
        assert!(!check_class(&custom(al2(), &String::from_iter(letters))).is_empty());
    }
}
