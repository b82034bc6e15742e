//! The stand-in for EC2. Each change is made in memory, and also in moto if there is one, which
//! then answers what it can.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use joiner_apimachinery::json::text;
use k8s_openapi::jiff::Timestamp;
use serde_json::{Value, json};

use super::account::{self, CLUSTER, DISCOVERY, IMAGE_DATE, IMAGES, TYPES, ZONE_LETTERS};
use super::fleet::{FleetError, Shortage};
use super::limits::InstanceRate;
use super::request::invalid;
use super::resources::{Ec2Resources, LISTS, tag_set, tags_of};
use super::xml::{self, items};
use super::{Params, Reply, Request};
use crate::http::send;

const LISTED_BY_MOTO: [&str; 6] = [
    "DescribeImages",
    "DescribeInstances",
    "DescribeInstanceTypes",
    "DescribeLaunchTemplates",
    "DescribeSecurityGroups",
    "DescribeSubnets",
];

/// The state of EC2 in one region.
#[derive(Default)]
pub(super) struct Ec2 {
    pub region: String,
    pub moto: Option<String>,
    pub resources: Ec2Resources,
    /// The parameters that each launch template was created with, by name.
    pub templates: BTreeMap<String, Params>,
    /// Each `CreateFleet` request and its answer, by client token.
    pub fleets: BTreeMap<String, (Params, Value)>,
    pub shortage: Option<Shortage>,
    /// The error that stops every fleet.
    pub fleet_error: Option<FleetError>,
    /// The only instance types that the organization's policy allows, if it has such a policy.
    pub allowed_types: Option<Vec<String>>,
    pub instance_rate: InstanceRate,
    /// How many fleets were throttled for exceeding the instance rate.
    pub over_instance_rate: usize,
    pub lag: Duration,
    /// The time from which other calls know of each new instance.
    pub shows_at: BTreeMap<String, Instant>,
    /// The cluster, as `DescribeCluster` returns it.
    pub eks_cluster: Value,
    /// The rest of each list that is being paged. A page token is a position in this vector.
    pages: Vec<Vec<Value>>,
}

impl Ec2 {
    pub fn new(region: &str, moto: Option<String>) -> Self {
        let mut ec2 = Self {
            region: region.to_owned(),
            moto,
            ..Self::default()
        };
        let image = |(id, architecture, _)| {
            json!({
                "imageId": id,
                "name": format!("eks-{id}"),
                "architecture": architecture,
                "imageState": "available",
                "imageOwnerAlias": "amazon",
                "creationDate": IMAGE_DATE,
            })
        };
        *ec2.resources.edit("DescribeImages") = IMAGES.map(image).into();
        *ec2.resources.edit("DescribeInstanceTypes") = account::instance_types();
        *ec2.resources.edit("DescribeInstanceTypeOfferings") = account::offerings(region);
        *ec2.resources.edit("DescribeSpotPriceHistory") = account::spot_prices(region, 1.0);
        ec2.create_network();
        ec2
    }

    fn create_network(&mut self) {
        let create =
            |ec2: &Self, action: &str, pointer: &str, fallback: &str, pairs: &[(&str, &str)]| {
                let Some(created) = ec2.ask_moto(action, &Params::of(pairs)).expect(action) else {
                    return fallback.to_owned();
                };
                let id = text(created.pointer(pointer).expect("an id"));
                let tag = Params::of(&[
                    ("ResourceId.1", id),
                    ("Tag.1.Key", DISCOVERY),
                    ("Tag.1.Value", CLUSTER),
                ]);
                ec2.ask_moto("CreateTags", &tag).expect("CreateTags");
                id.to_owned()
            };
        let tags = tag_set([(DISCOVERY, CLUSTER)]);
        let vpc = create(
            self,
            "CreateVpc",
            "/vpc/vpcId",
            "vpc-0",
            &[("CidrBlock", "10.0.0.0/16")],
        );
        for (index, letter) in ZONE_LETTERS.iter().enumerate() {
            let zone = format!("{}{letter}", self.region);
            let range = format!("10.0.{}.0/20", index * 16);
            let pairs = [
                ("VpcId", vpc.as_str()),
                ("CidrBlock", &range),
                ("AvailabilityZone", &zone),
            ];
            let id = create(
                self,
                "CreateSubnet",
                "/subnet/subnetId",
                &format!("subnet-0{letter}"),
                &pairs,
            );
            self.resources.edit("DescribeSubnets").push(
                json!({"subnetId": id, "availabilityZone": zone, "tagSet": tags,
                "availabilityZoneId": format!("zone-{letter}"), "availableIpAddressCount": 4091}),
            );
        }
        let pairs = [
            ("VpcId", vpc.as_str()),
            ("GroupName", "nodes"),
            ("GroupDescription", "Nodes"),
        ];
        let id = create(self, "CreateSecurityGroup", "/groupId", "sg-01", &pairs);
        self.resources
            .edit("DescribeSecurityGroups")
            .push(json!({"groupId": id, "groupName": "nodes", "tagSet": tags}));
        let subnets = self
            .resources
            .all("DescribeSubnets")
            .iter()
            .map(|subnet| text(&subnet["subnetId"]).to_owned());
        let subnets: Vec<_> = subnets.collect();
        if self.moto.is_some() {
            self.connect_network(&vpc, &subnets, &id);
        }
        self.eks_cluster = account::eks_cluster(&vpc, &subnets, &id);
    }

    /// Makes the VPC one in which nodes would join: its subnets are public, it has DNS hostnames,
    /// and its security group admits itself.
    fn connect_network(&self, vpc: &str, subnets: &[String], group: &str) {
        let ask = |action: &str, pairs: &[(&str, &str)]| {
            self.ask_moto(action, &Params::of(pairs))
                .expect(action)
                .unwrap_or_default()
        };
        let gateway =
            ask("CreateInternetGateway", &[])["internetGateway"]["internetGatewayId"].take();
        ask(
            "AttachInternetGateway",
            &[("VpcId", vpc), ("InternetGatewayId", text(&gateway))],
        );
        let tables = ask(
            "DescribeRouteTables",
            &[("Filter.1.Name", "vpc-id"), ("Filter.1.Value.1", vpc)],
        );
        let table = (
            "RouteTableId",
            text(&tables["routeTableSet"][0]["routeTableId"]),
        );
        ask(
            "CreateRoute",
            &[
                table,
                ("DestinationCidrBlock", "0.0.0.0/0"),
                ("GatewayId", text(&gateway)),
            ],
        );
        for subnet in subnets {
            ask(
                "ModifySubnetAttribute",
                &[("SubnetId", subnet), ("MapPublicIpOnLaunch.Value", "true")],
            );
        }
        ask(
            "ModifyVpcAttribute",
            &[("VpcId", vpc), ("EnableDnsHostnames.Value", "true")],
        );
        let options = [
            ("DhcpConfiguration.1.Key", "domain-name"),
            ("DhcpConfiguration.1.Value.1", "ec2.internal"),
            ("DhcpConfiguration.2.Key", "domain-name-servers"),
            ("DhcpConfiguration.2.Value.1", "AmazonProvidedDNS"),
        ];
        let options = ask("CreateDhcpOptions", &options)["dhcpOptions"]["dhcpOptionsId"].take();
        ask(
            "AssociateDhcpOptions",
            &[("VpcId", vpc), ("DhcpOptionsId", text(&options))],
        );
        let itself = [
            ("GroupId", group),
            ("IpPermissions.1.IpProtocol", "-1"),
            ("IpPermissions.1.Groups.1.GroupId", group),
        ];
        ask("AuthorizeSecurityGroupIngress", &itself);
    }

    /// Sends an EC2 action to moto. Returns `None` if there is no moto.
    pub fn ask_moto(&self, action: &str, params: &Params) -> Result<Option<Value>, Reply> {
        self.query_moto(("ec2", "2016-11-15"), action, params)
    }

    pub fn query_moto(
        &self,
        (service, version): (&str, &str),
        action: &str,
        params: &Params,
    ) -> Result<Option<Value>, Reply> {
        let Some(endpoint) = &self.moto else {
            return Ok(None);
        };
        let mut params = params.clone();
        params
            .0
            .extend(Params::of(&[("Action", action), ("Version", version)]).0);
        let form = form_urlencoded::Serializer::new(String::new())
            .extend_pairs(&params.0)
            .finish();
        let scope = format!(
            "AWS4-HMAC-SHA256 Credential=test/20250101/{}/{service}/aws4_request, Signature=0",
            self.region
        );
        let (status, body) = send(|client| {
            let request = client
                .post(endpoint)
                .header("content-type", "application/x-www-form-urlencoded");
            request.header("authorization", scope).body(form)
        })
        .expect("moto answers");
        if status == 200 {
            Ok(Some(xml::read(&body)))
        } else {
            Err(Reply::Raw {
                status,
                headers: Vec::new(),
                body,
            })
        }
    }

    pub fn answer(&mut self, request: &Request) -> Result<Value, Reply> {
        let name = request.name();
        let params = &request.params;
        if let Some((_, element, ..)) = LISTS.iter().find(|list| list.0 == name) {
            return self.page(name, element, params);
        }
        if ["RunInstances", "CreateLaunchTemplate"].contains(&name) && request.is_dry_run() {
            params
                .0
                .get("LaunchTemplate.LaunchTemplateName")
                .map(|name| self.template(name))
                .transpose()?;
            let denial = params
                .0
                .get("InstanceType")
                .and_then(|name| self.denial(name));
            return Err(denial.map_or_else(dry_run, |(code, text)| Reply::error(403, code, text)));
        }
        let own = match name {
            "CreateFleet" => return self.create_fleet(request),
            "CreateLaunchTemplate" => self.create_template(params)?,
            "DeleteLaunchTemplate" => self.delete_template(params.get("LaunchTemplateName"))?,
            "TerminateInstances" => self.terminate(&params.values("InstanceId"))?,
            "CreateTags" => self.tag(params)?,
            "GetEbsDefaultKmsKeyId" => return Ok(json!({"kmsKeyId": "alias/aws/ebs"})),
            _ if self.moto.is_none() && name.starts_with("Describe") => json!({}),
            _ if self.moto.is_none() => {
                return invalid("InvalidAction", format!("{name} needs moto"));
            }
            _ => Value::Null,
        };
        Ok(self.ask_moto(name, params)?.unwrap_or(own))
    }

    /// Answers one page of a list. EC2 may end a page early, so any list of more than two items
    /// does so here.
    fn page(&mut self, action: &str, element: &str, params: &Params) -> Result<Value, Reply> {
        let mut found = match params
            .0
            .get("NextToken")
            .map(|token| self.pages.get(token.parse::<usize>().ok()?))
        {
            None => self.list(action, element, params)?,
            Some(Some(rest)) => rest.clone(),
            Some(None) => return invalid("InvalidPaginationToken", "unknown token"),
        };
        let first_size = if params.has("NextToken") {
            usize::MAX
        } else {
            found.len().div_ceil(2).max(2)
        };
        let size = params
            .get("MaxResults")
            .parse()
            .map_or(usize::MAX, |most: usize| most.min(first_size));
        let mut token = None;
        if found.len() > size {
            token = Some(self.pages.len().to_string());
            self.pages.push(found.split_off(size));
        }
        Ok(json!({element: found, "nextToken": token}))
    }

    fn list(&mut self, action: &str, element: &str, params: &Params) -> Result<Vec<Value>, Reply> {
        let mut found = match self.moto.is_some() && LISTED_BY_MOTO.contains(&action) {
            true => self.list_in_moto(action, element, params)?,
            false => self.resources.describe(action, params)?,
        };
        if action == "DescribeInstances" {
            found.retain(|instance| self.shows(text(&instance["instanceId"])));
            found = found
                .into_iter()
                .map(|instance| json!({"instancesSet": [instance]}))
                .collect();
        }
        Ok(found)
    }

    fn list_in_moto(
        &mut self,
        action: &str,
        element: &str,
        params: &Params,
    ) -> Result<Vec<Value>, Reply> {
        let mut params = params.clone();
        params
            .0
            .entry("MaxResults".to_owned())
            .and_modify(|most| *most = "10000".to_owned());
        if action == "DescribeInstanceTypes" {
            // Listing every instance type takes moto minutes.
            params.0 = (1..)
                .zip(TYPES)
                .map(|(index, known)| (format!("InstanceType.{index}"), known.0.into()))
                .collect();
        }
        let listed = self.ask_moto(action, &params)?.unwrap_or_default();
        if action != "DescribeInstances" {
            return Ok(items(&listed[element]).to_vec());
        }
        let mut instances: Vec<_> = items(&listed[element])
            .iter()
            .flat_map(|held| items(&held["instancesSet"]))
            .cloned()
            .collect();
        for instance in &mut instances {
            // moto drops a template's security groups and instance profile.
            if let Some(known) =
                self.resources
                    .find(action, "instanceId", text(&instance["instanceId"]))
            {
                instance["groupSet"] = known["groupSet"].clone();
                instance["iamInstanceProfile"] = known["iamInstanceProfile"].clone();
            }
        }
        Ok(instances)
    }

    fn shows(&self, id: &str) -> bool {
        self.shows_at
            .get(id)
            .is_none_or(|time| *time <= Instant::now())
    }

    pub fn template(&self, name: &str) -> Result<Params, Reply> {
        let created = self
            .templates
            .get(name)
            .map(|created| Ok(created.under("LaunchTemplateData")));
        created.unwrap_or_else(|| {
            invalid(
                "InvalidLaunchTemplateName.NotFoundException",
                format!("no template {name}"),
            )
        })
    }

    fn create_template(&mut self, params: &Params) -> Result<Value, Reply> {
        let name = params.get("LaunchTemplateName");
        if self.templates.contains_key(name) {
            return invalid(
                "InvalidLaunchTemplateName.AlreadyExistsException",
                "Launch template name already in use.",
            );
        }
        self.templates.insert(name.to_owned(), params.clone());
        let tags = params
            .tag_specifications()
            .remove("launch-template")
            .unwrap_or_default();
        let item =
            json!({"launchTemplateName": name, "createTime": now(), "tagSet": tag_set(tags)});
        self.resources
            .edit("DescribeLaunchTemplates")
            .push(item.clone());
        Ok(json!({"launchTemplate": item}))
    }

    fn delete_template(&mut self, name: &str) -> Result<Value, Reply> {
        self.template(name)?;
        self.templates.remove(name);
        self.resources
            .edit("DescribeLaunchTemplates")
            .retain(|item| item["launchTemplateName"] != name);
        Ok(json!({}))
    }

    /// Finds an instance in memory. Returns `None` for one that only moto may know.
    fn instance(&mut self, id: &str) -> Result<Option<&mut Value>, Reply> {
        let shows = self.shows(id);
        let has_moto = self.moto.is_some();
        match self.resources.find("DescribeInstances", "instanceId", id) {
            found if shows && (found.is_some() || has_moto) => Ok(found),
            _ => invalid(
                "InvalidInstanceID.NotFound",
                format!("The instance ID '{id}' does not exist"),
            ),
        }
    }

    /// Terminates instances. As in EC2, one bad instance fails the whole call.
    fn terminate(&mut self, ids: &[&str]) -> Result<Value, Reply> {
        for id in ids {
            if self
                .instance(id)?
                .is_some_and(|instance| instance["disableApiTermination"] == true)
            {
                return invalid(
                    "OperationNotPermitted",
                    format!("The instance '{id}' may not be terminated."),
                );
            }
        }
        for id in ids {
            if let Some(instance) = self.instance(id)? {
                instance["instanceState"] = json!({"name": "terminated"});
            }
        }
        let change = |id| json!({"instanceId": id, "currentState": {"name": "shutting-down"}});
        Ok(json!({"instancesSet": ids.iter().map(change).collect::<Value>()}))
    }

    fn tag(&mut self, params: &Params) -> Result<Value, Reply> {
        for id in params.values("ResourceId") {
            if let Some(instance) = self.instance(id)? {
                let mut tags = tags_of(instance);
                tags.extend(params.tags("Tag"));
                instance["tagSet"] = tag_set(tags);
            }
        }
        Ok(json!({"return": true}))
    }
}

pub(super) fn dry_run() -> Reply {
    Reply::error(
        412,
        "DryRunOperation",
        "Request would have succeeded, but DryRun flag is set.",
    )
}

pub(super) fn now() -> String {
    format!("{:.3}", Timestamp::now())
}
