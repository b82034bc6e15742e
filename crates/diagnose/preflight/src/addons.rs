//! What must run in the cluster for a new node to become Ready and take pods.

use joiner_model::Taint;
use serde_json::Value;

use crate::cluster::{items, text};
use crate::outcome::{DOES_NOT_APPLY, Outcome, failed, listed, passed, warning, worst};
use crate::{Case, Fact, Listing, UnknownFact, role};

const VPC_CNI: &str = "aws-node";

fn pod_spec(set: &Value) -> &Value {
    &set["spec"]["template"]["spec"]
}

fn name(object: &Value) -> &str {
    text(&object["metadata"]["name"])
}

/// Every network plugin writes its binary or its configuration to the host.
fn is_cni(set: &Value) -> bool {
    let paths = items(&pod_spec(set)["volumes"]).iter().map(|volume| text(&volume["hostPath"]["path"]));
    name(set) == VPC_CNI || paths.into_iter().any(|path| path.contains("/cni/"))
}

/// An empty key or effect stands for any.
fn tolerates(set: &Value, taint: &Taint) -> bool {
    items(&pod_spec(set)["tolerations"]).iter().any(|toleration| {
        let fits = |field: &str, wanted: &str| ["", wanted].contains(&text(&toleration[field]));
        let value_fits = toleration["operator"] == "Exists" || text(&toleration["value"]) == taint.value;
        fits("key", &taint.key) && fits("effect", &format!("{:?}", taint.effect)) && value_fits
    })
}

pub(super) fn cni(case: &Case) -> Fact<Outcome> {
    // The Windows images bring their own.
    if case.is_windows() {
        return DOES_NOT_APPLY;
    }
    let cluster = &case.facts.cluster;
    let sets = cluster.all(Listing::DAEMON_SETS)?;
    let Some(set) = sets.iter().find(|set| name(set) == VPC_CNI).or_else(|| sets.iter().find(|set| is_cni(set))) else {
        cluster.is_whole("DaemonSet of a network plugin")?;
        if case.eks()?.is_none() {
            return Err(UnknownFact::new("no DaemonSet is a network plugin, but the image may bring its own"));
        }
        return failed("R1", "no DaemonSet installs a network plugin", "install the vpc-cni add-on, or another CNI");
    };
    let templates = case.facts.subject.pools.iter().map(|pool| &pool.template);
    let mut taints = templates.flat_map(|template| template.taints.iter().chain(&template.startup_taints));
    let is_hard = |taint: &Taint| taint.effect != joiner_model::Effect::PreferNoSchedule;
    if let Some(taint) =
        taints.find(|taint| is_hard(taint) && !sets.iter().any(|set| is_cni(set) && tolerates(set, taint)))
    {
        return failed("R1", format!("{} does not tolerate the taint {taint}", name(set)), "add the toleration");
    }
    // A cluster that has moved to another CNI often keeps aws-node, with a selector that no node has.
    let is_parked = set["status"]["desiredNumberScheduled"] == 0;
    match sets.iter().find(|other| is_parked && is_cni(other) && name(other) != VPC_CNI).unwrap_or(set) {
        set if name(set) == VPC_CNI => vpc_cni_rights(case),
        set => passed(format!("{} installs the network plugin", name(set))),
    }
}

fn vpc_cni_rights(case: &Case) -> Fact<Outcome> {
    let is_ipv6 = case.eks().is_ok_and(|eks| eks.is_some_and(|eks| eks.ipv6));
    let actions: &[&str] = match is_ipv6 {
        true => &["ec2:AssignIpv6Addresses", "ec2:DescribeNetworkInterfaces"],
        false => &["ec2:AssignPrivateIpAddresses", "ec2:AttachNetworkInterface", "ec2:DescribeNetworkInterfaces"],
    };
    let account = case.facts.cluster.one(Listing::CNI_ACCOUNT);
    let has_irsa =
        account.map(|it| it.is_some_and(|it| it["metadata"]["annotations"]["eks.amazonaws.com/role-arn"].is_string()));
    let own_role = [has_irsa, case.account.cni_has_pod_identity.clone()];
    if own_role.contains(&Ok(true)) {
        return passed("aws-node runs with a role of its own, whose policies were not read");
    }
    let fix = "attach AmazonEKS_CNI_Policy to the node role, or give aws-node a role of its own";
    let outcome =
        role::may(case, actions, None, |what| failed("R1", format!("aws-node uses the node's role, and {what}"), fix));
    own_role.into_iter().collect::<Fact<Vec<_>>>().and(outcome)
}

pub(super) fn windows_ipam(case: &Case) -> Fact<Outcome> {
    if !case.is_windows() || matches!(case.eks(), Ok(None)) {
        return DOES_NOT_APPLY;
    }
    let config = case.facts.cluster.one(Listing::CNI_CONFIG)?;
    // As Go reads a boolean.
    let is_on = |config: &Value| {
        ["true", "True", "TRUE", "t", "T", "1"].contains(&text(&config["data"]["enable-windows-ipam"]))
    };
    if config.is_some_and(is_on) {
        return passed("addresses for Windows pods are turned on");
    }
    failed(
        "W7",
        "Windows pods will get no addresses, as enable-windows-ipam is off",
        "set enable-windows-ipam to \"true\" in the ConfigMap kube-system/amazon-vpc-cni",
    )
}

pub(super) fn webhooks(case: &Case) -> Fact<Outcome> {
    let judge = |listing| {
        let configurations = case.facts.cluster.all(listing)?;
        let blocks = |configuration: &&Value| items(&configuration["webhooks"]).iter().any(can_block_system_pods);
        let names: Vec<_> = configurations.iter().filter(blocks).map(name).collect();
        if names.is_empty() {
            case.facts.cluster.is_whole("list of the cluster's webhooks")?;
            return passed("no webhook in the cluster can refuse every pod");
        }
        let message = format!("while {} is down, no pod can be created, not even a new node's CNI", listed(names));
        warning("R4", message, "exempt kube-system with a namespaceSelector")
    };
    worst(Listing::WEBHOOKS.map(judge))
}

fn can_block_system_pods(webhook: &Value) -> bool {
    let has =
        |list: &Value, wanted: &str| items(list).iter().any(|item| *item == wanted || item == "*" || item == "*/*");
    let is_for_pods = |rule: &Value| {
        has(&rule["apiGroups"], "") && has(&rule["resources"], "pods") && has(&rule["operations"], "CREATE")
    };
    let is_narrowed = ["namespaceSelector", "objectSelector"]
        .iter()
        .any(|selector| webhook[selector].as_object().is_some_and(|terms| !terms.is_empty()))
        || !items(&webhook["matchConditions"]).is_empty();
    let runs_in_cluster = webhook["clientConfig"]["service"].is_object();
    webhook["failurePolicy"] != "Ignore"
        && runs_in_cluster
        && !is_narrowed
        && items(&webhook["rules"]).iter().any(is_for_pods)
}

/// A taint is usually lifted by a DaemonSet whose name shares a word with its key.
pub(super) fn startup_taints(case: &Case) -> Fact<Outcome> {
    let judge = |taint: &Taint| {
        let sets = case.facts.cluster.all(Listing::DAEMON_SETS)?;
        let domain = taint.key.split('/').next().unwrap_or_default();
        let common = ["aws", "com", "csi", "io", "k8s", "kubernetes", "node"];
        let words: Vec<_> = domain.split(['.', '-']).filter(|word| !common.contains(word)).collect();
        let is_named = |set: &Value| name(set).split('-').any(|word| words.contains(&word));
        let mentions = |set: &Value| pod_spec(set).to_string().contains(&taint.key);
        if let Some(set) = sets.iter().find(|set| tolerates(set, taint) && (is_named(set) || mentions(set))) {
            return passed(format!("{} tolerates {}, and seems to own it", name(set), taint.key));
        }
        case.facts.cluster.is_whole(&format!("DaemonSet for {}", taint.key))?;
        let message = format!("no DaemonSet that tolerates the startup taint {} seems to own it", taint.key);
        warning("R5", message, "install what removes the taint, or take it out of the pool")
    };
    let taints = case.facts.subject.pools.iter().flat_map(|pool| &pool.template.startup_taints);
    worst(taints.filter(|taint| !taint.is_transient()).map(judge))
}
