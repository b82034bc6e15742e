//! User data for Amazon Linux 2: the user's parts, then a call of the AMI's `bootstrap.sh`.

use crate::mime::{self, MimePart};
use crate::{Error, UserDataInputs};

pub fn write(inputs: &UserDataInputs) -> Result<String, Error> {
    let cluster = inputs.cluster;
    let config = &inputs.kubelet.config;
    let dns = Some(config.cluster_dns.join(",")).filter(|addresses| !addresses.is_empty());
    let ipv6_cidr = cluster
        .service_cidr
        .as_deref()
        .filter(|cidr| cidr.contains(':'));
    let ipv6 = ipv6_cidr.is_some()
        || config
            .cluster_dns
            .first()
            .is_some_and(|address| address.contains(':'));
    let flags = inputs.kubelet.flags();
    let options = [
        ("--apiserver-endpoint", Some(cluster.endpoint.as_str())),
        ("--b64-cluster-ca", cluster.ca_bundle.as_deref()),
        ("--ip-family", ipv6.then_some("ipv6")),
        ("--service-ipv6-cidr", ipv6_cidr),
        ("--dns-cluster-ip", dns.as_deref()),
        ("--use-max-pods", config.max_pods.map(|_| "false")),
        ("--local-disks", inputs.wants_raid().then_some("raid0")),
        ("--kubelet-extra-args", Some(&flags)),
    ];
    let mut script = format!(
        "#!/bin/bash -e\n/etc/eks/bootstrap.sh {}",
        quote(&cluster.name)?
    );
    for (option, value) in options {
        if let Some(value) = value {
            script += &format!(" \\\n  {option} {}", quote(value)?);
        }
    }
    let mut parts = mime::custom_parts(&inputs.custom)?;
    parts.push(MimePart::new(mime::SCRIPT, &(script + "\n")));
    Ok(inputs.archive(parts))
}

fn quote(text: &str) -> Result<String, Error> {
    shlex::try_quote(text)
        .map(Into::into)
        .map_err(|_| Error::Refused {
            what: "argument",
            text: text.to_owned(),
        })
}
