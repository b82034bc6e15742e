//! Checks what must run in the cluster for a new node to become Ready and take pods: the CNI,
//! admission webhooks, and the owners of startup taints.

use joiner_apimachinery::json::{items, name, text};
use joiner_model::Taint;
use serde_json::Value;

use crate::outcome::{CheckOutcome, DOES_NOT_APPLY, failed, listed, passed, warning, worst};
use crate::{CheckContext, Fact, ObjectQuery, UnknownFact, role};

const VPC_CNI: &str = "aws-node";

fn pod_spec(set: &Value) -> &Value {
    &set["spec"]["template"]["spec"]
}

/// Every network plugin writes its binary or its configuration to the host.
fn is_cni(set: &Value) -> bool {
    let paths = items(&pod_spec(set)["volumes"]).map(|volume| text(&volume["hostPath"]["path"]));
    name(set) == VPC_CNI || paths.into_iter().any(|path| path.contains("/cni/"))
}

/// Whether a DaemonSet tolerates a taint. An empty key or effect in a toleration matches any.
fn tolerates(set: &Value, taint: &Taint) -> bool {
    items(&pod_spec(set)["tolerations"]).any(|toleration| {
        let fits = |field: &str, wanted: &str| ["", wanted].contains(&text(&toleration[field]));
        let value_fits =
            toleration["operator"] == "Exists" || text(&toleration["value"]) == taint.value;
        fits("key", &taint.key) && fits("effect", taint.effect.as_str()) && value_fits
    })
}

pub(super) fn cni(context: &CheckContext) -> Fact<CheckOutcome> {
    // The Windows AMIs bring their own CNI.
    if context.is_windows() {
        return DOES_NOT_APPLY;
    }
    let cluster = &context.facts.cluster;
    let sets = cluster.all(ObjectQuery::DAEMON_SETS)?;
    let Some(set) = sets
        .iter()
        .find(|set| name(set) == VPC_CNI)
        .or_else(|| sets.iter().find(|set| is_cni(set)))
    else {
        cluster.require_complete("DaemonSet of a network plugin")?;
        if context.eks()?.is_none() {
            return Err(UnknownFact::new(
                "no DaemonSet is a network plugin, but the image may bring its own",
            ));
        }
        return failed(
            "R1",
            "no DaemonSet installs a network plugin",
            "install the vpc-cni add-on, or another CNI",
        );
    };
    let templates = context
        .facts
        .subject
        .pools
        .iter()
        .map(|pool| &pool.template);
    let mut taints =
        templates.flat_map(|template| template.taints.iter().chain(&template.startup_taints));
    let is_hard = |taint: &Taint| taint.effect != joiner_model::Effect::PreferNoSchedule;
    if let Some(taint) = taints.find(|taint| {
        is_hard(taint) && !sets.iter().any(|set| is_cni(set) && tolerates(set, taint))
    }) {
        return failed(
            "R1",
            format!("{} does not tolerate the taint {taint}", name(set)),
            "add the toleration",
        );
    }
    // A cluster that has moved to another CNI often keeps aws-node, with a selector that no node
    // has.
    let is_parked = set["status"]["desiredNumberScheduled"] == 0;
    match sets
        .iter()
        .find(|other| is_parked && is_cni(other) && name(other) != VPC_CNI)
        .unwrap_or(set)
    {
        set if name(set) == VPC_CNI => vpc_cni_rights(context),
        set => passed(format!("{} installs the network plugin", name(set))),
    }
}

fn vpc_cni_rights(context: &CheckContext) -> Fact<CheckOutcome> {
    let is_ipv6 = context
        .eks()
        .is_ok_and(|eks| eks.is_some_and(|eks| eks.ipv6));
    let actions: &[&str] = if is_ipv6 {
        &["ec2:AssignIpv6Addresses", "ec2:DescribeNetworkInterfaces"]
    } else {
        &[
            "ec2:AssignPrivateIpAddresses",
            "ec2:AttachNetworkInterface",
            "ec2:DescribeNetworkInterfaces",
        ]
    };
    let account = context.facts.cluster.one(ObjectQuery::CNI_ACCOUNT);
    let has_irsa = account.map(|it| {
        it.is_some_and(|it| it["metadata"]["annotations"]["eks.amazonaws.com/role-arn"].is_string())
    });
    let own_role = [has_irsa, context.account.cni_has_pod_identity.clone()];
    if own_role.contains(&Ok(true)) {
        return passed("aws-node runs with a role of its own, whose policies were not read");
    }
    let fix = "attach AmazonEKS_CNI_Policy to the node role, or give aws-node a role of its own";
    let outcome = role::may(context, actions, None, |what| {
        failed(
            "R1",
            format!("aws-node uses the node's role, and {what}"),
            fix,
        )
    });
    own_role.into_iter().collect::<Fact<Vec<_>>>().and(outcome)
}

pub(super) fn windows_ipam(context: &CheckContext) -> Fact<CheckOutcome> {
    if !context.is_windows() || matches!(context.eks(), Ok(None)) {
        return DOES_NOT_APPLY;
    }
    let config = context.facts.cluster.one(ObjectQuery::CNI_CONFIG)?;
    // These are the values that Go parses as true.
    let is_on = |config: &Value| {
        ["true", "True", "TRUE", "t", "T", "1"]
            .contains(&text(&config["data"]["enable-windows-ipam"]))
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

pub(super) fn webhooks(context: &CheckContext) -> Fact<CheckOutcome> {
    let check = |query| {
        let configurations = context.facts.cluster.all(query)?;
        let blocks =
            |configuration: &&Value| items(&configuration["webhooks"]).any(can_block_system_pods);
        let names: Vec<_> = configurations.iter().filter(blocks).map(name).collect();
        if names.is_empty() {
            context
                .facts
                .cluster
                .require_complete("list of the cluster's webhooks")?;
            return passed("no webhook in the cluster can refuse every pod");
        }
        let message = format!(
            "while {} is down, no pod can be created, not even a new node's CNI",
            listed(names)
        );
        warning("R4", message, "exempt kube-system with a namespaceSelector")
    };
    worst(ObjectQuery::WEBHOOKS.map(check))
}

fn can_block_system_pods(webhook: &Value) -> bool {
    let has = |list: &Value, wanted: &str| {
        items(list).any(|item| *item == wanted || item == "*" || item == "*/*")
    };
    let is_for_pods = |rule: &Value| {
        has(&rule["apiGroups"], "")
            && has(&rule["resources"], "pods")
            && has(&rule["operations"], "CREATE")
    };
    let is_narrowed = ["namespaceSelector", "objectSelector"]
        .iter()
        .any(|selector| {
            webhook[selector]
                .as_object()
                .is_some_and(|terms| !terms.is_empty())
        })
        || items(&webhook["matchConditions"]).len() > 0;
    let runs_in_cluster = webhook["clientConfig"]["service"].is_object();
    webhook["failurePolicy"] != "Ignore"
        && runs_in_cluster
        && !is_narrowed
        && items(&webhook["rules"]).any(is_for_pods)
}

/// Checks that something will remove each startup taint. That is usually a DaemonSet whose name
/// shares a word with the taint's key.
pub(super) fn startup_taints(context: &CheckContext) -> Fact<CheckOutcome> {
    let check = |taint: &Taint| {
        let sets = context.facts.cluster.all(ObjectQuery::DAEMON_SETS)?;
        let domain = taint.key.split('/').next().unwrap_or_default();
        let common = ["aws", "com", "csi", "io", "k8s", "kubernetes", "node"];
        let words: Vec<_> = domain
            .split(['.', '-'])
            .filter(|word| !common.contains(word))
            .collect();
        let is_named = |set: &Value| name(set).split('-').any(|word| words.contains(&word));
        let mentions = |set: &Value| pod_spec(set).to_string().contains(&taint.key);
        if let Some(set) = sets
            .iter()
            .find(|set| tolerates(set, taint) && (is_named(set) || mentions(set)))
        {
            return passed(format!(
                "{} tolerates {}, and seems to own it",
                name(set),
                taint.key
            ));
        }
        context
            .facts
            .cluster
            .require_complete(&format!("DaemonSet for {}", taint.key))?;
        let message = format!(
            "no DaemonSet that tolerates the startup taint {} seems to own it",
            taint.key
        );
        warning(
            "R5",
            message,
            "install what removes the taint, or take it out of the pool",
        )
    };
    let taints = context
        .facts
        .subject
        .pools
        .iter()
        .flat_map(|pool| &pool.template.startup_taints);
    worst(taints.filter(|taint| !taint.is_transient()).map(check))
}
