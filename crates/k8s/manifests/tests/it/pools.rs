//! Tests NodePools of every version, their node classes, and the defaults for both.

use joiner_model::{
    ConsolidationPolicy, ImageFamily, IntOrPercent, Object, PriceChange, SignedDuration,
};

use crate::support::*;

fn pool(version: &str, name: &str, template: &str, rest: &str) -> String {
    object(
        &format!("karpenter.sh/{version}"),
        "NodePool",
        name,
        &format!("spec: {{template: {{spec: {{{template}}}}}, {rest}}}"),
    )
}

#[test]
fn a_pool_gets_the_defaults_of_its_schema() {
    let contents = clean(&[&pool("v1", "a", "", "limits: {cpu: 1k, nodes: 0}")]);
    let pool = pools(&contents)[0];
    assert_eq!(
        pool.template.expire_after.length,
        Some(SignedDuration::from_hours(720))
    );
    assert_eq!(pool.disruption.budgets[0].nodes, IntOrPercent::Percent(10));
    assert_eq!((pool.limits["cpu"], pool.limits["nodes"]), (1_000_000, 0));
}

#[test]
fn durations_are_read_in_every_spelling_that_the_schema_allows() {
    for (text, seconds) in [
        ("168h0m0s", Some(604_800)),
        ("30s1m30s", Some(120)),
        ("Never", None),
        ("0s", Some(0)),
    ] {
        let contents = clean(&[&pool("v1", "a", &format!("expireAfter: {text}"), "")]);
        let expiry = &pools(&contents)[0].template.expire_after;
        assert_eq!(
            (
                expiry.text.as_str(),
                expiry.length.map(|length| length.as_secs())
            ),
            (text, seconds)
        );
    }
    let endless = clean(&[&pool(
        "v1",
        "a",
        "expireAfter: 99999999999999999999999h",
        "",
    )]);
    assert_eq!(
        pools(&endless)[0].template.expire_after.length,
        Some(SignedDuration::from_nanos(i64::MAX))
    );
}

#[test]
fn with_no_pool_a_default_is_used_and_stated() {
    let contents = clean(&[&pod("web", CONTAINERS)]);
    assert_eq!(
        class_of(&contents, pools(&contents)[0]).family(),
        ImageFamily::Al2023
    );
    assert!(
        contents.notes[0].starts_with("the input has no NodePool"),
        "{:?}",
        contents.notes
    );
}

#[test]
fn a_missing_class_is_windows_only_for_a_windows_pool() {
    let windows = "requirements: [{key: kubernetes.io/os, operator: In, values: [windows]}, {key: \
                   node.kubernetes.io/windows-build, operator: In, values: ['10.0.17763']}]";
    let contents = clean(&[&pool("v1", "a", "", ""), &pool("v1", "b", windows, "")]);
    let families: Vec<_> = pools(&contents)
        .iter()
        .map(|pool| class_of(&contents, pool).family())
        .collect();
    assert_eq!(families, [ImageFamily::Al2023, ImageFamily::Windows2019]);
    assert!(
        contents.notes[1]
            .starts_with("EC2NodeClass default is not in the input; assuming Windows2019")
    );
}

#[test]
fn a_v1beta1_pool_keeps_its_own_kubelet_settings() {
    let class = object(
        "karpenter.k8s.aws/v1beta1",
        "EC2NodeClass",
        "shared",
        "spec: {amiFamily: Bottlerocket}",
    );
    let reference = "nodeClassRef: {apiVersion: karpenter.k8s.aws/v1beta1, name: shared}";
    let disruption = "disruption: {consolidationPolicy: WhenUnderutilized, expireAfter: 24h}";
    let old = pool(
        "v1beta1",
        "old",
        &format!("{reference}, kubelet: {{maxPods: 20, kubeReserved: {{cpu: 1}}}}"),
        disruption,
    );
    let contents = clean(&[&class, &old, &pool("v1beta1", "plain", reference, "")]);
    let [old, plain] = pools(&contents)[..] else {
        panic!()
    };
    assert_eq!(
        old.disruption.policy,
        ConsolidationPolicy::WhenEmptyOrUnderutilized
    );
    assert_eq!(old.template.expire_after.text, "24h");
    let own = class_of(&contents, old);
    let shared = class_of(&contents, plain);
    assert_eq!(
        (own.family(), own.spec.kubelet.max_pods),
        (ImageFamily::Bottlerocket, Some(20))
    );
    assert_eq!(
        (
            own.spec.kubelet.kube_reserved.0["cpu"],
            shared.spec.kubelet.max_pods
        ),
        (1000, None)
    );
}

#[test]
fn auto_mode_labels_are_translated_in_pools_and_pods() {
    let template = "nodeClassRef: {group: eks.amazonaws.com, kind: NodeClass, name: big}, \
                    requirements: [{key: eks.amazonaws.com/instance-family, operator: In, values: \
                    [c7g]}]";
    let contents = clean(&[
        &pool("v1", "auto", template, ""),
        &object(
            "eks.amazonaws.com/v1",
            "NodeClass",
            "big",
            "spec: {role: r, ephemeralStorage: {size: 300Gi}}",
        ),
        &pod(
            "web",
            &format!("{CONTAINERS}, nodeSelector: {{eks.amazonaws.com/instance-cpu: '4'}}"),
        ),
    ]);
    let pool = pools(&contents)[0];
    assert_eq!(
        pool.template.requirements[0].key,
        "karpenter.k8s.aws/instance-family"
    );
    assert_eq!(
        pool.template.labels["eks.amazonaws.com/compute-type"],
        "auto"
    );
    assert_eq!(
        pods(&contents)[0].spec.node_selector.to_string(),
        "karpenter.k8s.aws/instance-cpu In [4]"
    );
    let disks = class_of(&contents, pool).disks();
    assert_eq!(
        disks[1].ebs.as_ref().unwrap().volume_size.unwrap().0,
        300 << 30
    );
}

#[test]
fn an_older_version_is_named_and_gets_no_default_in_its_place() {
    let contents = read(object(
        "karpenter.sh/v1alpha5",
        "Provisioner",
        "old",
        "spec: {}",
    ));
    let message = "in.yaml:1: Provisioner old: apiVersion: karpenter.sh/v1alpha5 is too old to be \
                   read; convert this Provisioner to a v1 NodePool";
    assert_eq!(texts(&contents.errors), [message]);
    assert_eq!(
        (
            pools(&contents).len(),
            contents
                .no_pool
                .as_deref()
                .map(|cause| message.ends_with(cause))
        ),
        (0, Some(true))
    );
}

#[test]
fn placeholders_misspelt_labels_and_bad_schedules_are_warned_of() {
    let template = "requirements: [{key: topology.kubernetes.io/zone, operator: In, values: \
                    ['${ZONE}']}, {key: karpenter.k8s.aws/instance-famly, operator: Exists}], \
                    kubelet: {maxPods: 5}";
    let contents = read(pool(
        "v1",
        "a",
        template,
        "disruption: {budgets: [{nodes: '1', schedule: '0 25 * * *', duration: 1h}]}",
    ));
    let warnings = texts(&contents.warnings).join("\n");
    for expected in [
        "spec.template.spec.kubelet: unknown field",
        "requirements[0]: ${ZONE} is a placeholder",
        "requirements[1].key: no node has the label karpenter.k8s.aws/instance-famly; did you \
         mean instance-family?",
        "budgets[0].schedule: \"0 25 * * *\" is not a cron expression",
    ] {
        assert!(warnings.contains(expected), "{expected} in {warnings}");
    }
    assert_eq!(pools(&contents).len(), 1);
}

#[test]
fn an_overlay_sets_or_changes_the_price() {
    let price = |field: &str| {
        let contents = read(object(
            "karpenter.sh/v1alpha1",
            "NodeOverlay",
            "o",
            &format!("spec: {{requirements: [], {field}}}"),
        ));
        contents.objects.iter().find_map(|it| {
            if let Object::NodeOverlay(overlay) = it {
                overlay.price
            } else {
                None
            }
        })
    };
    assert_eq!(price("price: '0.25'"), Some(PriceChange::Set(0.25)));
    assert_eq!(
        price("priceAdjustment: '-.5'"),
        Some(PriceChange::Add(-0.5))
    );
    assert_eq!(
        price("priceAdjustment: '+20%'"),
        Some(PriceChange::Percent(20.0))
    );
    for bad in [
        "price: NaN",
        "priceAdjustment: '20%'",
        "priceAdjustment: '-101%'",
    ] {
        assert_eq!(price(bad), None, "{bad}");
    }
}

#[test]
fn a_field_that_a_selector_does_not_allow_is_really_ignored() {
    let spec = "spec: {subnetSelectorTerms: [{name: private, tags: {tier: node}}]}";
    let contents = read(object("karpenter.k8s.aws/v1", "EC2NodeClass", "a", spec));
    let warnings = texts(&contents.warnings);
    assert_eq!(
        warnings,
        ["in.yaml:1: EC2NodeClass a: spec.subnetSelectorTerms[0].name: unknown field, ignored"]
    );
    let term = &class_of(&contents, pools(&contents)[0])
        .spec
        .subnet_selector_terms[0];
    assert_eq!((&term.name, term.tags.len()), (&None, 1));
}
