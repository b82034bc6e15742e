//! Who may do what.

use serde_json::{Value, json};

use crate::site::{LINUX_NODE, WINDOWS_NODE};
use crate::{Identity, Options, Site};

const HAS_POOL: &str = "karpenter.sh/nodepool";
const HAS_CLASS: &str = "karpenter.k8s.aws/ec2nodeclass";
const EKS_NAME: &str = "eks:eks-cluster-name";
const REGION: &str = "topology.kubernetes.io/region";

fn document(statements: impl IntoIterator<Item = Value>) -> Value {
    json!({"Version": "2012-10-17", "Statement": statements.into_iter().collect::<Vec<_>>()})
}

fn allow(sid: &str, actions: &[&str], resources: impl Into<Value>) -> Value {
    json!({"Sid": sid, "Effect": "Allow", "Action": actions, "Resource": resources.into()})
}

/// Adds conditions to a statement.
trait Conditional: Sized {
    fn when(self, operator: &str, key: &str, value: impl Into<Value>) -> Self;

    /// `side` is `Request` or `Resource`; the value `*` stands for any.
    fn tagged(self, side: &str, tags: &[(&str, &str)]) -> Self {
        tags.iter().fold(self, |statement, (key, value)| {
            let operator = if *value == "*" { "StringLike" } else { "StringEquals" };
            statement.when(operator, &format!("aws:{side}Tag/{key}"), *value)
        })
    }
}

impl Conditional for Value {
    fn when(mut self, operator: &str, key: &str, value: impl Into<Value>) -> Self {
        self["Condition"][operator][key] = value.into();
        self
    }
}

fn cluster_tag(site: &Site) -> String {
    format!("kubernetes.io/cluster/{}", site.cluster)
}

/// A forged message drains a node, so only our rules may send.
pub fn queue(site: &Site, rule_arns: Vec<String>) -> Value {
    let mut send =
        allow("OurRules", &["sqs:SendMessage"], site.queue_arn()).when("ArnEquals", "aws:SourceArn", rule_arns);
    send["Principal"] = json!({"Service": "events.amazonaws.com"});
    let plain_http =
        json!({"Sid": "OnlyTls", "Effect": "Deny", "Principal": "*", "Action": "sqs:*", "Resource": site.queue_arn()});
    document([send, plain_http.when("Bool", "aws:SecureTransport", "false")])
}

fn ec2_service(site: &Site) -> &'static str {
    if site.partition() == "aws-cn" { "ec2.amazonaws.com.cn" } else { "ec2.amazonaws.com" }
}

fn trust(principal: Value, actions: &[&str]) -> Value {
    json!({"Sid": "Trust", "Effect": "Allow", "Principal": principal, "Action": actions})
}

pub fn node_trust(site: &Site) -> Value {
    document([trust(json!({"Service": ec2_service(site)}), &["sts:AssumeRole"])])
}

pub fn pod_trust(site: &Site, options: &Options, namespace: &str, accounts: &[String]) -> Value {
    let any_of = |prefix: &str| match accounts {
        [account] => json!(format!("{prefix}{account}")),
        several => several.iter().map(|account| format!("{prefix}{account}")).collect(),
    };
    document([match &options.identity {
        Identity::PodIdentity => {
            let pod = [("eks-cluster-arn", &*site.cluster_arn()), ("kubernetes-namespace", namespace)];
            trust(json!({"Service": "pods.eks.amazonaws.com"}), &["sts:AssumeRole", "sts:TagSession"])
                .tagged("Request", &pod)
                .when("StringEquals", "aws:RequestTag/kubernetes-service-account", any_of(""))
        }
        Identity::Irsa(url) => {
            let issuer = url.trim_start_matches("https://").trim_end_matches('/');
            let subject = any_of(&format!("system:serviceaccount:{namespace}:"));
            // kOps gives its tokens the second audience.
            let audiences = &["sts.amazonaws.com", "amazonaws.com"][..if options.self_managed { 2 } else { 1 }];
            let provider = site.arn("iam", &format!("oidc-provider/{issuer}"));
            trust(json!({"Federated": provider}), &["sts:AssumeRoleWithWebIdentity"])
                .when("StringEquals", &format!("{issuer}:sub"), subject)
                .when("StringEquals", &format!("{issuer}:aud"), audiences)
        }
    }])
}

pub fn controller(site: &Site, options: &Options) -> Value {
    let eks = (!options.self_managed).then(|| {
        [
            allow(
                "ReadCluster",
                &["eks:DescribeAccessEntry", "eks:DescribeCluster", "eks:ListPodIdentityAssociations"],
                [site.cluster_arn(), site.arn("eks", &format!("access-entry/{}/*", site.cluster))],
            ),
            allow("ReadZonalShifts", &["arc-zonal-shift:GetManagedResource"], "*").when(
                "StringEquals",
                "arc-zonal-shift:ResourceIdentifier",
                site.cluster_arn(),
            ),
        ]
    });
    let statements =
        [machines(site), profiles(site, options), reading(site), interruptions(site), evidence(site, options)];
    document(statements.into_iter().flatten().chain([preflight()]).chain(eks.into_iter().flatten()))
}

/// Subnets, images and reservations may be shared from other accounts.
fn ec2_arns(site: &Site, kinds: &[&str]) -> Vec<String> {
    let arn = |kind: &&str| {
        let account = if ["image", "snapshot"].contains(kind) { "" } else { "*" };
        format!("arn:{}:ec2:{}:{account}:{kind}/*", site.partition(), site.region)
    };
    kinds.iter().map(arn).collect()
}

fn machines(site: &Site) -> Vec<Value> {
    let cluster_tag = cluster_tag(site);
    let owned = [(cluster_tag.as_str(), "owned"), (HAS_POOL, "*")];
    let marked = [owned[0], owned[1], (EKS_NAME, &site.cluster)];
    let launch = ["ec2:CreateFleet", "ec2:RunInstances"];
    let used = ["capacity-reservation", "image", "placement-group", "security-group", "snapshot", "subnet"];
    let new = ["fleet", "instance", "launch-template", "network-interface", "spot-instances-request", "volume"];
    let arns = |kinds| ec2_arns(site, kinds);
    vec![
        allow("LaunchWith", &launch, arns(&used)),
        allow("LaunchFromOurs", &launch, arns(&["launch-template"])).tagged("Resource", &owned),
        allow("CreateTagged", &[launch[0], launch[1], "ec2:CreateLaunchTemplate"], arns(&new))
            .tagged("Request", &marked),
        allow("TagAtCreation", &["ec2:CreateTags"], arns(&new)).tagged("Request", &marked).when(
            "StringEquals",
            "ec2:CreateAction",
            ["CreateFleet", "CreateLaunchTemplate", "RunInstances"],
        ),
        allow("NameOurs", &["ec2:CreateTags"], arns(&["instance"]))
            .tagged("Resource", &owned)
            .when("StringEqualsIfExists", &format!("aws:RequestTag/{EKS_NAME}"), &*site.cluster)
            .when("ForAllValues:StringEquals", "aws:TagKeys", ["Name", EKS_NAME, "karpenter.sh/nodeclaim"]),
        allow(
            "DeleteOurs",
            &["ec2:DeleteLaunchTemplate", "ec2:TerminateInstances"],
            arns(&["instance", "launch-template"]),
        )
        .tagged("Resource", &owned),
    ]
}

fn profiles(site: &Site, options: &Options) -> Vec<Value> {
    let cluster_tag = cluster_tag(site);
    let owned = [(cluster_tag.as_str(), "owned"), (REGION, &site.region), (HAS_CLASS, "*")];
    let marked = [owned[0], owned[1], owned[2], (EKS_NAME, &site.cluster)];
    let any = || site.arn("iam", "instance-profile/*");
    let to_arn =
        |role: &String| if role.starts_with("arn:") { role.clone() } else { site.arn("iam", &format!("role/{role}")) };
    let ours = [LINUX_NODE, WINDOWS_NODE].map(|suffix| site.role_arn(suffix));
    let roles: Vec<_> = ours.into_iter().chain(options.pass_roles.iter().map(to_arn)).collect();
    let mut services = vec!["ec2.amazonaws.com", ec2_service(site)];
    services.dedup();
    let change = ["iam:AddRoleToInstanceProfile", "iam:DeleteInstanceProfile", "iam:RemoveRoleFromInstanceProfile"];
    vec![
        allow("PassNodeRoles", &["iam:PassRole"], roles).when("StringEquals", "iam:PassedToService", services),
        allow("CreateProfiles", &["iam:CreateInstanceProfile"], any()).tagged("Request", &marked),
        allow("TagProfiles", &["iam:TagInstanceProfile"], any()).tagged("Request", &marked).tagged("Resource", &owned),
        allow("ChangeOurProfiles", &change, any()).tagged("Resource", &owned),
        allow("ReadProfiles", &["iam:GetInstanceProfile"], any()),
    ]
}

fn reading(site: &Site) -> Vec<Value> {
    let regional = [
        "autoscaling:DescribeAutoScalingInstances",
        "autoscaling:DescribeLifecycleHooks",
        "ec2:DescribeCapacityReservations",
        "ec2:DescribeImages",
        "ec2:DescribeInstanceStatus",
        "ec2:DescribeInstanceTypeOfferings",
        "ec2:DescribeInstanceTypes",
        "ec2:DescribeInstances",
        "ec2:DescribeLaunchTemplates",
        "ec2:DescribePlacementGroups",
        "ec2:DescribeSecurityGroups",
        "ec2:DescribeSpotPriceHistory",
        "ec2:DescribeSubnets",
    ];
    let image_ids = format!("arn:{}:ssm:{}::parameter/aws/service/*", site.partition(), site.region);
    vec![
        allow("ReadRegion", &regional, "*").when("StringEquals", "aws:RequestedRegion", &*site.region),
        allow("ReadGlobal", &["iam:ListInstanceProfiles", "pricing:GetProducts"], "*"),
        allow("ReadImageIds", &["ssm:GetParameter"], image_ids),
    ]
}

/// Without these reads, the checks of a node class say that they were not made.
fn preflight() -> Value {
    let reads = [
        "ec2:DescribeDhcpOptions",
        "ec2:DescribeNatGateways",
        "ec2:DescribeNetworkAcls",
        "ec2:DescribeRouteTables",
        "ec2:DescribeVpcAttribute",
        "ec2:DescribeVpcEndpoints",
        "ec2:DescribeVpcs",
        "ec2:GetEbsDefaultKmsKeyId",
        "ec2:GetEbsEncryptionByDefault",
        "iam:GetPolicy",
        "iam:GetPolicyVersion",
        "iam:GetRole",
        "iam:GetRolePolicy",
        "iam:ListAttachedRolePolicies",
        "iam:ListRolePolicies",
        "iam:ListRoles",
        "kms:DescribeKey",
        "kms:GetKeyPolicy",
    ];
    allow("CheckClasses", &reads, "*")
}

fn interruptions(site: &Site) -> Vec<Value> {
    let hooks = ["autoscaling:CompleteLifecycleAction", "autoscaling:RecordLifecycleActionHeartbeat"];
    vec![
        allow("ReadQueue", &["sqs:DeleteMessage", "sqs:GetQueueUrl", "sqs:ReceiveMessage"], site.queue_arn()),
        allow("AnswerHooks", &hooks, site.arn("autoscaling", "autoScalingGroup:*:autoScalingGroupName/*"))
            .tagged("Resource", &[(&cluster_tag(site), "*")]),
    ]
}

fn boot_log_arn(site: &Site) -> String {
    site.arn("logs", &format!("log-group:/aws/containerinsights/{}/boot:*", site.cluster))
}

/// What tells why a node did not join.
fn evidence(site: &Site, options: &Options) -> Vec<Value> {
    let ours = |sid, actions| {
        allow(sid, actions, ec2_arns(site, &["instance"])).tagged("Resource", &[(&cluster_tag(site), "owned")])
    };
    let mut statements = vec![
        ours("ReadConsoles", &["ec2:GetConsoleOutput"]),
        allow("ReadBootLogs", &["logs:GetLogEvents"], boot_log_arn(site)),
    ];
    if options.diagnose_with_ssm {
        let document = |name| format!("arn:{}:ssm:{}::document/AWS-Run{name}Script", site.partition(), site.region);
        statements.extend([
            ours("RunOnOurs", &["ssm:SendCommand"]),
            allow("RunScripts", &["ssm:SendCommand"], ["PowerShell", "Shell"].map(document)),
            allow("ReadOutput", &["ssm:GetCommandInvocation"], "*"),
        ]);
    }
    statements
}

/// For a node whose agent has a role of its own. The boot shipper runs before any pod.
pub fn boot_logs(site: &Site) -> Value {
    let actions = ["logs:CreateLogGroup", "logs:CreateLogStream", "logs:PutLogEvents", "logs:PutRetentionPolicy"];
    document([allow("WriteBootLogs", &actions, boot_log_arn(site))])
}

/// What the agent sends: logs, metrics in embedded format, and traces.
pub fn telemetry(site: &Site, options: &Options) -> Value {
    let own = [format!("/aws/containerinsights/{}/*", site.cluster), "/aws/application-signals/data".to_owned()];
    let groups = own.iter().chain(&options.log_groups).flat_map(|group| {
        let arn = site.arn("logs", &format!("log-group:{group}"));
        let streams = (!group.ends_with('*')).then(|| format!("{arn}:*"));
        [arn].into_iter().chain(streams)
    });
    let logs = [
        "logs:AssociateKmsKey",
        "logs:CreateLogGroup",
        "logs:CreateLogStream",
        "logs:PutLogEvents",
        "logs:PutRetentionPolicy",
    ];
    let traces =
        ["xray:GetSamplingRules", "xray:GetSamplingTargets", "xray:PutTelemetryRecords", "xray:PutTraceSegments"];
    document([allow("WriteLogs", &logs, groups.collect::<Vec<_>>()), allow("WriteTraces", &traces, "*")])
}

/// AWS's managed policy for the VPC CNI covers only IPv4.
pub fn ipv6_cni(site: &Site) -> Value {
    let actions = [
        "ec2:AssignIpv6Addresses",
        "ec2:DescribeInstanceTypes",
        "ec2:DescribeInstances",
        "ec2:DescribeNetworkInterfaces",
        "ec2:DescribeTags",
    ];
    document([
        allow("AssignAddresses", &actions, "*"),
        allow("TagInterfaces", &["ec2:CreateTags"], ec2_arns(site, &["network-interface"])),
    ])
}

/// What a kubelet needs that has no EKS policy.
pub fn self_managed_node() -> Value {
    document([allow("ReadSelf", &["ec2:DescribeInstanceTypes", "ec2:DescribeInstances", "ec2:DescribeRegions"], "*")])
}
