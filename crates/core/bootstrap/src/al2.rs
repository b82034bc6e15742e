//! Amazon Linux 2: the user's parts, then a call of the image's bootstrap script.

use crate::mime::{self, Part};
use crate::{Error, Job};

pub fn write(job: &Job) -> Result<String, Error> {
    let cluster = job.cluster;
    let config = &job.registration.config;
    let dns = Some(config.cluster_dns.join(",")).filter(|addresses| !addresses.is_empty());
    let ipv6_cidr = cluster.service_cidr.as_deref().filter(|cidr| cidr.contains(':'));
    let ipv6 = ipv6_cidr.is_some() || config.cluster_dns.first().is_some_and(|address| address.contains(':'));
    let flags = job.registration.flags();
    let options = [
        ("--apiserver-endpoint", Some(cluster.endpoint.as_str())),
        ("--b64-cluster-ca", cluster.ca_bundle.as_deref()),
        ("--ip-family", ipv6.then_some("ipv6")),
        ("--service-ipv6-cidr", ipv6_cidr),
        ("--dns-cluster-ip", dns.as_deref()),
        ("--use-max-pods", config.max_pods.map(|_| "false")),
        ("--local-disks", job.wants_raid().then_some("raid0")),
        ("--kubelet-extra-args", Some(&flags)),
    ];
    let mut script = format!("#!/bin/bash -e\n/etc/eks/bootstrap.sh {}", quote(&cluster.name)?);
    for (option, value) in options {
        if let Some(value) = value {
            script += &format!(" \\\n  {option} {}", quote(value)?);
        }
    }
    let mut parts = mime::own_parts(&job.own)?;
    parts.push(Part::new(mime::SCRIPT, &(script + "\n")));
    Ok(job.archive(parts))
}

fn quote(text: &str) -> Result<String, Error> {
    shlex::try_quote(text).map(Into::into).map_err(|_| Error::Refused { what: "argument", text: text.to_owned() })
}
