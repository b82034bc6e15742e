//! Works out which IAM permissions each request needs, by AWS's Service Authorization Reference.

use std::collections::BTreeMap;

use joiner_apimachinery::json::text;

use super::account::ACCOUNT;
use super::ec2::Ec2;
use super::{Params, Request, Tags};

/// One action on one resource, as IAM evaluates it. A request may need several.
#[derive(Debug, Clone, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Access {
    pub action: String,
    /// An ARN, or `*` where the action has no resource. A resource that is being created has the id
    /// `*`.
    pub resource: String,
    /// Condition keys, such as `aws:RequestTag/Name`, `aws:ResourceTag/Name`, `aws:TagKeys` or
    /// `ec2:CreateAction`.
    pub context: BTreeMap<String, Vec<String>>,
}

impl Access {
    fn with(mut self, key: &str, value: &str) -> Self {
        self.context
            .entry(key.to_owned())
            .or_default()
            .push(value.to_owned());
        self
    }

    fn with_request_tags(self, tags: &Tags) -> Self {
        let add = |access: Self, (key, value): (&String, &String)| {
            access
                .with(&format!("aws:RequestTag/{key}"), value)
                .with("aws:TagKeys", key)
        };
        tags.iter().fold(self, add)
    }

    fn with_resource_tags(self, tags: &Tags) -> Self {
        tags.iter().fold(self, |access, (key, value)| {
            access.with(&format!("aws:ResourceTag/{key}"), value)
        })
    }
}

/// The instance profiles by name, as the requests so far describe them.
pub(super) type InstanceProfiles = BTreeMap<String, InstanceProfile>;

/// What IAM's evaluation needs to know about an instance profile.
#[derive(Debug, Clone, Default)]
pub(super) struct InstanceProfile {
    path: String,
    tags: Tags,
    role: Option<String>,
}

pub(super) fn accesses(
    request: &Request,
    ec2: &Ec2,
    profiles: &mut InstanceProfiles,
) -> Vec<Access> {
    let builder = AccessBuilder(request);
    let action = request.action.as_str();
    let params = &request.params;
    let instance = |id: &str| {
        builder
            .on(action, builder.ec2_arn("instance", id))
            .with_resource_tags(&ec2.resources.instance_tags(id))
    };
    match action {
        "ec2:CreateFleet" | "ec2:RunInstances" => builder.launch(ec2, profiles),
        "ec2:CreateLaunchTemplate" => builder.creations(
            request.name(),
            &params.tag_specifications(),
            &["launch-template"],
        ),
        "ec2:DeleteLaunchTemplate" => {
            vec![builder.template(action, ec2, params.get("LaunchTemplateName"))]
        }
        "ec2:TerminateInstances" => params
            .values("InstanceId")
            .into_iter()
            .map(instance)
            .collect(),
        "ec2:GetConsoleOutput" => vec![instance(params.get("InstanceId"))],
        "ssm:SendCommand" => {
            let document = builder.arn(
                "ssm",
                "",
                &format!("document/{}", text(&request.json["DocumentName"])),
            );
            vec![
                instance(text(&request.json["InstanceIds"][0])),
                builder.on(action, document),
            ]
        }
        "logs:GetLogEvents" => {
            let [group, stream] =
                ["logGroupName", "logStreamName"].map(|key| text(&request.json[key]));
            vec![builder.on(
                action,
                builder.arn(
                    "logs",
                    ACCOUNT,
                    &format!("log-group:{group}:log-stream:{stream}"),
                ),
            )]
        }
        "ec2:CreateTags" => params
            .values("ResourceId")
            .into_iter()
            .map(|id| instance(id).with_request_tags(&params.tags("Tag")))
            .collect(),
        "sqs:DeleteMessageBatch" => vec![builder.on("sqs:DeleteMessage", builder.resource())],
        "arc-zonal-shift:GetManagedResource" => {
            let encoded = request.path.rsplit('/').next().unwrap_or_default();
            let (arn, _) = form_urlencoded::parse(encoded.as_bytes())
                .next()
                .unwrap_or_default();
            vec![
                builder
                    .on(action, "*".to_owned())
                    .with("arc-zonal-shift:ResourceIdentifier", &arn),
            ]
        }
        _ if params.has("InstanceProfileName") => builder.profile(profiles),
        _ => vec![builder.on(action, builder.resource())],
    }
}

/// Builds the accesses of one request.
struct AccessBuilder<'a>(&'a Request);

impl AccessBuilder<'_> {
    fn on(&self, action: &str, resource: String) -> Access {
        Access {
            action: action.to_owned(),
            resource,
            ..Access::default()
        }
        .with("aws:RequestedRegion", &self.0.region)
    }

    fn arn(&self, service: &str, account: &str, resource: &str) -> String {
        let region = self.0.region.as_str();
        let partitions = [("cn-", "aws-cn"), ("us-gov-", "aws-us-gov")];
        let partition = partitions
            .iter()
            .find(|(start, _)| region.starts_with(start))
            .map_or("aws", |(_, name)| name);
        format!(
            "arn:{partition}:{service}:{}:{account}:{resource}",
            if service == "iam" { "" } else { region }
        )
    }

    fn ec2_arn(&self, kind: &str, id: &str) -> String {
        self.arn(
            "ec2",
            if ["image", "snapshot"].contains(&kind) {
                ""
            } else {
                ACCOUNT
            },
            &format!("{kind}/{id}"),
        )
    }

    fn resource(&self) -> String {
        let last = |path: &str| path.rsplit('/').next().unwrap_or_default().to_owned();
        let Request {
            json, params, path, ..
        } = self.0;
        match self.0.service() {
            "eks" => {
                let cluster = path.split('/').nth(2).unwrap_or_default();
                match self.0.name() {
                    "DescribeAccessEntry" => {
                        self.arn("eks", ACCOUNT, &format!("access-entry/{cluster}/role/id"))
                    }
                    _ => self.arn("eks", ACCOUNT, &format!("cluster/{cluster}")),
                }
            }
            "iam" if params.has("RoleName") => {
                self.arn("iam", ACCOUNT, &format!("role/{}", params.get("RoleName")))
            }
            "sqs" => self.arn(
                "sqs",
                ACCOUNT,
                &last(
                    json["QueueUrl"]
                        .as_str()
                        .unwrap_or(text(&json["QueueName"])),
                ),
            ),
            "ssm" => {
                let name = text(&json["Name"]).trim_start_matches('/');
                self.arn(
                    "ssm",
                    if name.starts_with("aws/service/") {
                        ""
                    } else {
                        ACCOUNT
                    },
                    &format!("parameter/{name}"),
                )
            }
            "autoscaling" if !self.0.name().starts_with("Describe") => {
                let group = params.get("AutoScalingGroupName");
                self.arn(
                    "autoscaling",
                    ACCOUNT,
                    &format!("autoScalingGroup:id:autoScalingGroupName/{group}"),
                )
            }
            _ => "*".to_owned(),
        }
    }

    fn template(&self, action: &str, ec2: &Ec2, name: &str) -> Access {
        let tags = ec2
            .templates
            .get(name)
            .and_then(|created| created.tag_specifications().remove("launch-template"));
        self.on(action, self.ec2_arn("launch-template", "lt-0"))
            .with_resource_tags(&tags.unwrap_or_default())
    }

    /// Returns the accesses for creating a resource of each kind, and for tagging it if tags are
    /// given.
    fn creations(&self, name: &str, tags: &BTreeMap<String, Tags>, kinds: &[&str]) -> Vec<Access> {
        let one = |kind: &&str| {
            let ask = |action: &str| {
                self.on(action, self.ec2_arn(kind, "*"))
                    .with_request_tags(tags.get(*kind).unwrap_or(&Tags::new()))
            };
            let mut accesses = vec![ask(&format!("ec2:{name}"))];
            if tags.contains_key(*kind) {
                accesses.push(ask("ec2:CreateTags").with("ec2:CreateAction", name));
            }
            accesses
        };
        kinds.iter().flat_map(one).collect()
    }

    /// Returns the accesses of a launch. A fleet needs all that `RunInstances` needs, since it
    /// calls that in the caller's name.
    fn launch(&self, ec2: &Ec2, profiles: &InstanceProfiles) -> Vec<Access> {
        let params = &self.0.params;
        let mut all = Vec::new();
        let mut uses = vec![(
            params.get("LaunchTemplate.LaunchTemplateName").to_owned(),
            params.each("NetworkInterface"),
        )];
        if self.0.name() == "CreateFleet" {
            all = self.creations(
                "CreateFleet",
                &params.tag_specifications(),
                &["fleet", "instance", "volume"],
            );
            let name = |config: &Params| {
                config
                    .get("LaunchTemplateSpecification.LaunchTemplateName")
                    .to_owned()
            };
            uses = params
                .each("LaunchTemplateConfigs")
                .iter()
                .map(|config| (name(config), config.each("Overrides")))
                .collect();
        }
        for (name, places) in &uses {
            let data = ec2
                .templates
                .get(name)
                .map(|created| created.under("LaunchTemplateData"))
                .unwrap_or_default();
            let mut tags = data.tag_specifications();
            tags.extend(params.tag_specifications());
            let mut kinds = vec!["instance", "volume", "network-interface"];
            if tags.contains_key("spot-instances-request") {
                kinds.push("spot-instances-request");
            }
            all.extend(self.creations("RunInstances", &tags, &kinds));
            let mut used = vec![
                ("image", data.get("ImageId")),
                (
                    "security-group",
                    data.get("NetworkInterface.1.SecurityGroupId.1"),
                ),
                ("placement-group", data.get("Placement.GroupId")),
                ("snapshot", data.get("BlockDeviceMapping.1.Ebs.SnapshotId")),
                ("capacity-reservation", data.get(super::fleet::RESERVATION)),
            ];
            used.extend(
                places
                    .iter()
                    .map(|overrides| ("subnet", overrides.get("SubnetId"))),
            );
            for action in [&self.0.action, "ec2:RunInstances"] {
                all.push(self.template(action, ec2, name));
                all.extend(
                    used.iter()
                        .filter(|(_, id)| !id.is_empty())
                        .map(|(kind, id)| self.on(action, self.ec2_arn(kind, id))),
                );
            }
            // A profile that no request made is taken to hold a role of its own name.
            let profile = data.get("IamInstanceProfile.Name");
            let role = profiles
                .get(profile)
                .and_then(|made| made.role.as_deref())
                .unwrap_or(profile);
            if !role.is_empty() {
                all.push(self.pass_role(role));
            }
        }
        all.sort();
        all.dedup();
        all
    }

    fn pass_role(&self, role: &str) -> Access {
        let service = if self.0.region.starts_with("cn-") {
            "ec2.amazonaws.com.cn"
        } else {
            "ec2.amazonaws.com"
        };
        self.on(
            "iam:PassRole",
            self.arn("iam", ACCOUNT, &format!("role/{role}")),
        )
        .with("iam:PassedToService", service)
    }

    fn profile(&self, profiles: &mut InstanceProfiles) -> Vec<Access> {
        let params = &self.0.params;
        let name = params.get("InstanceProfileName");
        let profile = profiles.entry(name.to_owned()).or_insert(InstanceProfile {
            path: "/".to_owned(),
            ..InstanceProfile::default()
        });
        if self.0.name() == "CreateInstanceProfile" {
            profile.path = params.0.get("Path").cloned().unwrap_or("/".to_owned());
            profile.tags = params.tags("Tags.member");
        }
        let arn = self.arn(
            "iam",
            ACCOUNT,
            &format!("instance-profile{}{name}", profile.path),
        );
        let on = |action| {
            self.on(action, arn.clone())
                .with_resource_tags(&profile.tags)
                .with_request_tags(&params.tags("Tags.member"))
        };
        let mut all = vec![on(&self.0.action)];
        match self.0.name() {
            "CreateInstanceProfile" => all.push(on("iam:TagInstanceProfile")),
            "AddRoleToInstanceProfile" => {
                all.push(self.pass_role(profile.role.insert(params.get("RoleName").to_owned())))
            }
            _ => {}
        }
        all
    }
}

/// The actions that the policy in Karpenter 1.14's CloudFormation template allows.
pub const STOCK_POLICY: &str = "
    ec2:RunInstances ec2:CreateFleet ec2:CreateLaunchTemplate ec2:CreateTags ec2:TerminateInstances
    ec2:DeleteLaunchTemplate ec2:DescribeCapacityReservations ec2:DescribeImages \
                                ec2:DescribeInstances
    ec2:DescribeInstanceStatus ec2:DescribeInstanceTypeOfferings ec2:DescribeInstanceTypes \
                                ec2:DescribeLaunchTemplates
    ec2:DescribePlacementGroups ec2:DescribeSecurityGroups ec2:DescribeSpotPriceHistory \
                                ec2:DescribeSubnets
    iam:PassRole iam:CreateInstanceProfile iam:TagInstanceProfile iam:AddRoleToInstanceProfile
    iam:RemoveRoleFromInstanceProfile iam:DeleteInstanceProfile iam:GetInstanceProfile \
                                iam:ListInstanceProfiles
    eks:DescribeCluster ssm:GetParameter pricing:GetProducts arc-zonal-shift:GetManagedResource
    sqs:DeleteMessage sqs:GetQueueUrl sqs:ReceiveMessage";

/// The actions that only preflight checks and the diagnosis of failed joins use. The controller
/// works without them.
pub const OPTIONAL: &str = "
    ec2:DescribeDhcpOptions ec2:DescribeNatGateways ec2:DescribeNetworkAcls ec2:DescribeRouteTables
    ec2:DescribeVpcAttribute ec2:DescribeVpcEndpoints ec2:DescribeVpcs ec2:GetEbsDefaultKmsKeyId
    ec2:GetEbsEncryptionByDefault eks:DescribeAccessEntry eks:ListPodIdentityAssociations \
                            iam:GetPolicy
    iam:GetPolicyVersion iam:GetRole iam:GetRolePolicy iam:ListAttachedRolePolicies \
                            iam:ListRolePolicies iam:ListRoles
    kms:DescribeKey kms:GetKeyPolicy sts:GetCallerIdentity
    ec2:GetConsoleOutput logs:GetLogEvents ssm:GetCommandInvocation ssm:SendCommand";
