//! The IAM policies of the controller, the nodes and the agent, and the policy of the interruption
//! queue.

use serde_json::{Value, json};

use crate::location::{LINUX_NODE, WINDOWS_NODE};
use crate::{ClusterLocation, OidcProvider, Options, PodCredentials, oidc};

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

    /// Requires tags on the `Request` or the `InfraResource`, as `side` says. The value `*` matches any
    /// value.
    fn tagged(self, side: &str, tags: &[(&str, &str)]) -> Self {
        tags.iter().fold(self, |statement, (key, value)| {
            let operator = if *value == "*" {
                "StringLike"
            } else {
                "StringEquals"
            };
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

fn cluster_tag(location: &ClusterLocation) -> String {
    format!("kubernetes.io/cluster/{}", location.cluster)
}

/// Returns the queue's policy. A forged message would drain a node, so only Joiner's EventBridge
/// rules may send.
pub fn queue(location: &ClusterLocation, rule_arns: Vec<String>) -> Value {
    let mut send = allow("OurRules", &["sqs:SendMessage"], location.queue_arn()).when(
        "ArnEquals",
        "aws:SourceArn",
        rule_arns,
    );
    send["Principal"] = json!({"Service": "events.amazonaws.com"});
    let plain_http = json!({
        "Sid": "OnlyTls",
        "Effect": "Deny",
        "Principal": "*",
        "Action": "sqs:*",
        "Resource": location.queue_arn(),
    });
    document([
        send,
        plain_http.when("Bool", "aws:SecureTransport", "false"),
    ])
}

fn ec2_service(location: &ClusterLocation) -> &'static str {
    if location.partition() == "aws-cn" {
        "ec2.amazonaws.com.cn"
    } else {
        "ec2.amazonaws.com"
    }
}

fn trust(principal: Value, actions: &[&str]) -> Value {
    json!({"Sid": "Trust", "Effect": "Allow", "Principal": principal, "Action": actions})
}

pub fn node_trust(location: &ClusterLocation) -> Value {
    document([trust(
        json!({"Service": ec2_service(location)}),
        &["sts:AssumeRole"],
    )])
}

pub fn pod_trust(
    location: &ClusterLocation,
    options: &Options,
    namespace: &str,
    accounts: &[String],
) -> Value {
    let any_of = |prefix: &str| match accounts {
        [account] => json!(format!("{prefix}{account}")),
        several => several
            .iter()
            .map(|account| format!("{prefix}{account}"))
            .collect(),
    };
    document([match &options.identity {
        PodCredentials::PodIdentity => {
            let pod = [
                ("eks-cluster-arn", &*location.cluster_arn()),
                ("kubernetes-namespace", namespace),
            ];
            trust(
                json!({"Service": "pods.eks.amazonaws.com"}),
                &["sts:AssumeRole", "sts:TagSession"],
            )
            .tagged("Request", &pod)
            .when(
                "StringEquals",
                "aws:RequestTag/kubernetes-service-account",
                any_of(""),
            )
        }
        PodCredentials::Irsa(url) => {
            let issuer = oidc::issuer(url);
            let subject = any_of(&format!("system:serviceaccount:{namespace}:"));
            let OidcProvider { arn, audiences } = OidcProvider::new(location, options, url);
            trust(
                json!({"Federated": arn}),
                &["sts:AssumeRoleWithWebIdentity"],
            )
            .when("StringEquals", &format!("{issuer}:sub"), subject)
            .when("StringEquals", &format!("{issuer}:aud"), audiences)
        }
    }])
}

pub fn controller(location: &ClusterLocation, options: &Options) -> Value {
    let mut statements = [
        instances(location),
        profiles(location, options),
        reading(location),
        interruptions(location),
        evidence(location, options),
    ]
    .concat();
    statements.push(preflight());
    if !options.self_managed {
        statements.extend([
            allow(
                "ReadCluster",
                &[
                    "eks:DescribeAccessEntry",
                    "eks:DescribeCluster",
                    "eks:ListPodIdentityAssociations",
                ],
                [
                    location.cluster_arn(),
                    location.arn("eks", &format!("access-entry/{}/*", location.cluster)),
                ],
            ),
            allow(
                "ReadZonalShifts",
                &["arc-zonal-shift:GetManagedResource"],
                "*",
            )
            .when(
                "StringEquals",
                "arc-zonal-shift:ResourceIdentifier",
                location.cluster_arn(),
            ),
        ]);
    }
    document(statements)
}

/// Returns ARNs that match any account, because subnets, AMIs and reservations may be shared from
/// other accounts.
fn ec2_arns(location: &ClusterLocation, kinds: &[&str]) -> Vec<String> {
    let arn = |kind: &&str| {
        let account = if ["image", "snapshot"].contains(kind) {
            ""
        } else {
            "*"
        };
        format!(
            "arn:{}:ec2:{}:{account}:{kind}/*",
            location.partition(),
            location.region
        )
    };
    kinds.iter().map(arn).collect()
}

fn instances(location: &ClusterLocation) -> Vec<Value> {
    let cluster_tag = cluster_tag(location);
    let owned = [(cluster_tag.as_str(), "owned"), (HAS_POOL, "*")];
    let request_tags = [owned[0], owned[1], (EKS_NAME, &location.cluster)];
    let launch = ["ec2:CreateFleet", "ec2:RunInstances"];
    let used = [
        "capacity-reservation",
        "image",
        "placement-group",
        "security-group",
        "snapshot",
        "subnet",
    ];
    let new = [
        "fleet",
        "instance",
        "launch-template",
        "network-interface",
        "spot-instances-request",
        "volume",
    ];
    let arns = |kinds| ec2_arns(location, kinds);
    vec![
        allow("LaunchWith", &launch, arns(&used)),
        allow("LaunchFromOurs", &launch, arns(&["launch-template"])).tagged("Resource", &owned),
        allow(
            "CreateTagged",
            &[launch[0], launch[1], "ec2:CreateLaunchTemplate"],
            arns(&new),
        )
        .tagged("Request", &request_tags),
        allow("TagAtCreation", &["ec2:CreateTags"], arns(&new))
            .tagged("Request", &request_tags)
            .when(
                "StringEquals",
                "ec2:CreateAction",
                ["CreateFleet", "CreateLaunchTemplate", "RunInstances"],
            ),
        allow("NameOurs", &["ec2:CreateTags"], arns(&["instance"]))
            .tagged("Resource", &owned)
            .when(
                "StringEqualsIfExists",
                &format!("aws:RequestTag/{EKS_NAME}"),
                &*location.cluster,
            )
            .when(
                "ForAllValues:StringEquals",
                "aws:TagKeys",
                ["Name", EKS_NAME, "karpenter.sh/nodeclaim"],
            ),
        allow(
            "DeleteOurs",
            &["ec2:DeleteLaunchTemplate", "ec2:TerminateInstances"],
            arns(&["instance", "launch-template"]),
        )
        .tagged("Resource", &owned),
    ]
}

fn profiles(location: &ClusterLocation, options: &Options) -> Vec<Value> {
    let cluster_tag = cluster_tag(location);
    let owned = [
        (cluster_tag.as_str(), "owned"),
        (REGION, &location.region),
        (HAS_CLASS, "*"),
    ];
    let request_tags = [owned[0], owned[1], owned[2], (EKS_NAME, &location.cluster)];
    let any = || location.arn("iam", "instance-profile/*");
    let to_arn = |role: &String| {
        if role.starts_with("arn:") {
            role.clone()
        } else {
            location.arn("iam", &format!("role/{role}"))
        }
    };
    let ours = [LINUX_NODE, WINDOWS_NODE].map(|suffix| location.role_arn(suffix));
    let roles: Vec<_> = ours
        .into_iter()
        .chain(options.pass_roles.iter().map(to_arn))
        .collect();
    let mut services = vec!["ec2.amazonaws.com", ec2_service(location)];
    services.dedup();
    let change = [
        "iam:AddRoleToInstanceProfile",
        "iam:DeleteInstanceProfile",
        "iam:RemoveRoleFromInstanceProfile",
    ];
    vec![
        allow("PassNodeRoles", &["iam:PassRole"], roles).when(
            "StringEquals",
            "iam:PassedToService",
            services,
        ),
        allow("CreateProfiles", &["iam:CreateInstanceProfile"], any())
            .tagged("Request", &request_tags),
        allow("TagProfiles", &["iam:TagInstanceProfile"], any())
            .tagged("Request", &request_tags)
            .tagged("Resource", &owned),
        allow("ChangeOurProfiles", &change, any()).tagged("Resource", &owned),
        allow("ReadProfiles", &["iam:GetInstanceProfile"], any()),
    ]
}

fn reading(location: &ClusterLocation) -> Vec<Value> {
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
    let image_ids = format!(
        "arn:{}:ssm:{}::parameter/aws/service/*",
        location.partition(),
        location.region
    );
    vec![
        allow("ReadRegion", &regional, "*").when(
            "StringEquals",
            "aws:RequestedRegion",
            &*location.region,
        ),
        allow(
            "ReadGlobal",
            &["iam:ListInstanceProfiles", "pricing:GetProducts"],
            "*",
        ),
        allow("ReadImageIds", &["ssm:GetParameter"], image_ids),
    ]
}

/// Allows the reads of the preflight checks. Without them, those checks are reported as not
/// checked.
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

fn interruptions(location: &ClusterLocation) -> Vec<Value> {
    let hooks = [
        "autoscaling:CompleteLifecycleAction",
        "autoscaling:RecordLifecycleActionHeartbeat",
    ];
    vec![
        allow(
            "ReadQueue",
            &["sqs:DeleteMessage", "sqs:GetQueueUrl", "sqs:ReceiveMessage"],
            location.queue_arn(),
        ),
        allow(
            "AnswerHooks",
            &hooks,
            location.arn("autoscaling", "autoScalingGroup:*:autoScalingGroupName/*"),
        )
        .tagged("Resource", &[(&cluster_tag(location), "*")]),
    ]
}

fn boot_log_arn(location: &ClusterLocation) -> String {
    location.arn(
        "logs",
        &format!(
            "log-group:/aws/containerinsights/{}/boot:*",
            location.cluster
        ),
    )
}

/// Allows reading the evidence of why a node did not join.
fn evidence(location: &ClusterLocation, options: &Options) -> Vec<Value> {
    let ours = |sid, actions| {
        allow(sid, actions, ec2_arns(location, &["instance"]))
            .tagged("Resource", &[(&cluster_tag(location), "owned")])
    };
    let mut statements = vec![
        ours("ReadConsoles", &["ec2:GetConsoleOutput"]),
        allow(
            "ReadBootLogs",
            &["logs:GetLogEvents"],
            boot_log_arn(location),
        ),
    ];
    if options.diagnose_with_ssm {
        let document = |name| {
            format!(
                "arn:{}:ssm:{}::document/AWS-Run{name}Script",
                location.partition(),
                location.region
            )
        };
        statements.extend([
            ours("RunOnOurs", &["ssm:SendCommand"]),
            allow(
                "RunScripts",
                &["ssm:SendCommand"],
                ["PowerShell", "Shell"].map(document),
            ),
            allow("ReadOutput", &["ssm:GetCommandInvocation"], "*"),
        ]);
    }
    statements
}

/// Returns the policy that a node needs when the agent has a role of its own. The boot log shipper
/// runs before any pod, so it uses the node's role.
pub fn boot_logs(location: &ClusterLocation) -> Value {
    let actions = [
        "logs:CreateLogGroup",
        "logs:CreateLogStream",
        "logs:PutLogEvents",
        "logs:PutRetentionPolicy",
    ];
    document([allow("WriteBootLogs", &actions, boot_log_arn(location))])
}

/// Allows what the agent sends: logs, metrics in embedded metric format, and traces.
pub fn telemetry(location: &ClusterLocation, options: &Options) -> Value {
    let own = [
        format!("/aws/containerinsights/{}/*", location.cluster),
        "/aws/application-signals/data".to_owned(),
    ];
    let groups = own.iter().chain(&options.log_groups).flat_map(|group| {
        let arn = location.arn("logs", &format!("log-group:{group}"));
        let streams = format!("{arn}:*");
        if group.ends_with('*') {
            vec![arn]
        } else {
            vec![arn, streams]
        }
    });
    let logs = [
        "logs:AssociateKmsKey",
        "logs:CreateLogGroup",
        "logs:CreateLogStream",
        "logs:PutLogEvents",
        "logs:PutRetentionPolicy",
    ];
    let traces = [
        "xray:GetSamplingRules",
        "xray:GetSamplingTargets",
        "xray:PutTelemetryRecords",
        "xray:PutTraceSegments",
    ];
    document([
        allow("WriteLogs", &logs, groups.collect::<Vec<_>>()),
        allow("WriteTraces", &traces, "*"),
        allow("FindAutoScalingGroup", &["ec2:DescribeTags"], "*"),
    ])
}

/// AWS's managed policy for the VPC CNI covers only IPv4.
pub fn ipv6_cni(location: &ClusterLocation) -> Value {
    let actions = [
        "ec2:AssignIpv6Addresses",
        "ec2:DescribeInstanceTypes",
        "ec2:DescribeInstances",
        "ec2:DescribeNetworkInterfaces",
        "ec2:DescribeTags",
    ];
    document([
        allow("AssignAddresses", &actions, "*"),
        allow(
            "TagInterfaces",
            &["ec2:CreateTags"],
            ec2_arns(location, &["network-interface"]),
        ),
    ])
}

/// Allows what a kubelet needs outside EKS, where the node role lacks EKS's managed policy.
pub fn self_managed_node() -> Value {
    document([allow(
        "ReadSelf",
        &[
            "ec2:DescribeInstanceTypes",
            "ec2:DescribeInstances",
            "ec2:DescribeRegions",
        ],
        "*",
    )])
}
