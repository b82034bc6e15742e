//! Checks that the user data has the format that the AMI expects, and says all that a node needs.

use std::sync::LazyLock;

use joiner_bootstrap::{Cluster, Error, NodeOptions};
use joiner_model::{ImageFamily, Labels, NodeClass, NodePool};
use regex::Regex;

use crate::outcome::{CheckOutcome, DOES_NOT_APPLY, failed, listed, passed, warning, worst};
use crate::parsed_user_data::{NodeOs, ParsedUserData};
use crate::{CheckContext, ClassFacts, Fact, ImageFacts, UnknownFact};

/// The usual length of an EKS cluster's certificate in base64.
const USUAL_CA_LENGTH: usize = 1476;

/// Renders the user data for the NodePool that makes it longest.
///
/// A setting that would come from EKS gets a placeholder if EKS could not be asked. Placeholders
/// start with `$`, so the checks treat them as unknown values.
pub(super) fn render(
    facts: &ClassFacts,
    class: &NodeClass,
    cluster_name: &str,
) -> Result<String, Error> {
    let cluster_settings = &facts.cluster_settings;
    let or_usual = |value: &Option<String>, usual: String| match value {
        None if facts.account.eks.is_err() => Some(usual),
        known => known.clone(),
    };
    let is_al2023 = class.family() == ImageFamily::Al2023;
    let cluster = Cluster {
        name: cluster_name.to_owned(),
        endpoint: or_usual(&cluster_settings.endpoint, "$".repeat(72)).unwrap_or_default(),
        ca_bundle: or_usual(&cluster_settings.ca_bundle, "$".repeat(USUAL_CA_LENGTH)),
        service_cidr: if is_al2023 {
            or_usual(&cluster_settings.service_cidr, "$range".to_owned())
        } else {
            cluster_settings.service_cidr.clone()
        },
        dns_ip: cluster_settings.dns_ip.clone(),
    };
    let mut longest = joiner_bootstrap::render(class, &cluster, &NodeOptions::default())?;
    for pool in &facts.subject.pools {
        let text = joiner_bootstrap::render(class, &cluster, &node_options(pool))?;
        longest = std::cmp::max_by_key(longest, text, String::len);
    }
    Ok(longest)
}

fn node_options(pool: &NodePool) -> NodeOptions {
    let template = &pool.template;
    let labels = pool.node_labels(&Labels::new());
    NodeOptions {
        labels,
        taints: [&template.taints[..], &template.startup_taints].concat(),
        ..NodeOptions::default()
    }
}

/// Returns the operating system of each of the class's AMIs, with the AMI or the setting that shows
/// it.
pub(super) fn systems(context: &CheckContext) -> Vec<(NodeOs, String)> {
    let images = context.account.images.iter().flatten().flatten();
    let mut systems: Vec<_> = images
        .filter_map(|image| Some((system_of(image)?, image.id.clone())))
        .collect();
    let names = context
        .class
        .spec
        .ami_selector_terms
        .iter()
        .filter_map(|term| term.name.as_ref());
    let by_name = |name: &String| {
        Some((
            system_of(&ImageFacts {
                name: name.clone(),
                ..ImageFacts::default()
            })?,
            name.clone(),
        ))
    };
    if systems.is_empty() {
        systems.extend(names.filter_map(by_name));
    }
    if systems.is_empty() {
        let family = context
            .class
            .alias()
            .map_or(context.class.family(), |(family, _)| family);
        let system = match family {
            ImageFamily::Custom => None,
            ImageFamily::Al2 => Some(NodeOs::Al2),
            ImageFamily::Al2023 => Some(NodeOs::Al2023),
            ImageFamily::Bottlerocket => Some(NodeOs::Bottlerocket),
            _ => Some(NodeOs::Windows),
        };
        systems.extend(system.map(|system| (system, format!("the {family} image"))));
    }
    systems
}

/// Recognizes an AMI's operating system by the names that AWS gives its EKS images.
fn system_of(image: &ImageFacts) -> Option<NodeOs> {
    let name = image.name.as_str();
    if image.windows || name.starts_with("Windows_Server") {
        Some(NodeOs::Windows)
    } else if name.starts_with("amazon-eks-node-al2023") {
        Some(NodeOs::Al2023)
    } else if name.starts_with("bottlerocket-") {
        Some(NodeOs::Bottlerocket)
    } else {
        let stems = [
            "amazon-eks-node-1",
            "amazon-eks-arm64-node-1",
            "amazon-eks-gpu-node-1",
        ];
        if stems.iter().any(|stem| name.starts_with(stem)) {
            Some(NodeOs::Al2)
        } else {
            None
        }
    }
}

pub(super) fn format(context: &CheckContext) -> Fact<CheckOutcome> {
    let family = context.class.family();
    let text = match &context.rendered {
        Ok(text) => text,
        Err(Error::Unknown(_)) => {
            return Err(UnknownFact::new("a setting of the cluster is missing"));
        }
        Err(error @ Error::TooLarge(_)) => {
            return failed("L11", error.to_string(), "shorten spec.userData");
        }
        Err(error @ Error::Refused { .. }) => {
            return failed(None, error.to_string(), "mend the pool or the class");
        }
        Err(error) => {
            let cause = match family {
                ImageFamily::Bottlerocket => Some("B6"),
                ImageFamily::Al2023 => Some("B2"),
                ImageFamily::Al2 => None,
                _ => Some("W1"),
            };
            return failed(cause, error.to_string(), "mend spec.userData");
        }
    };
    let parsed = context.parsed.as_ref()?;
    let systems = systems(context);
    let fits = match (systems.is_empty(), context.class.alias()) {
        (true, _) => context
            .account
            .images
            .as_ref()
            .map_err(UnknownFact::from)
            .and(Err(UnknownFact::new("the image's system is not known"))),
        (false, None) => context
            .account
            .images
            .as_ref()
            .map_err(UnknownFact::from)
            .and(DOES_NOT_APPLY),
        (false, Some(_)) => DOES_NOT_APPLY,
    };
    let malformed = parsed
        .node_config_error
        .as_ref()
        .map(|fault| failed("B2", format!("a NodeConfig {fault}"), "mend it"));
    let good = passed(format!(
        "it suits the image, and takes about {} of {} bytes",
        text.len(),
        joiner_bootstrap::MAX_BYTES
    ));
    worst(
        systems
            .iter()
            .map(|(system, image)| suits(parsed, *system, image))
            .chain(malformed)
            .chain([fits, good]),
    )
}

fn suits(parsed: &ParsedUserData, system: NodeOs, image: &str) -> Fact<CheckOutcome> {
    let has_config = parsed.joins_as == Some(NodeOs::Al2023) || parsed.node_config_error.is_some();
    match (system, &parsed.toml) {
        (NodeOs::Al2023, _) if parsed.calls_bootstrap_sh => failed(
            "B1",
            format!(
                "the user data calls /etc/eks/bootstrap.sh, which {image} lacks, as it is AL2023"
            ),
            "set amiFamily to AL2023, and move the script's settings to a NodeConfig",
        ),
        (NodeOs::Al2023, _) if !has_config && !parsed.script.contains("nodeadm") => failed(
            "B2",
            format!("the user data has no NodeConfig, which {image} needs, as it is AL2023"),
            "set amiFamily to AL2023, or add a MIME part of type application/node.eks.aws",
        ),
        (NodeOs::Al2, _) if !parsed.calls_bootstrap_sh && parsed.joins_as.is_some() => failed(
            None,
            format!(
                "the user data does not call /etc/eks/bootstrap.sh, which {image} needs, as it is \
                 AL2"
            ),
            "set amiFamily to AL2",
        ),
        (NodeOs::Bottlerocket, None | Some(Err(_))) => {
            let place = parsed
                .toml
                .iter()
                .filter_map(|it| it.as_ref().err())
                .map(|line| format!(" at line {line}"));
            let message = format!(
                "the user data is not TOML{}, as {image} needs",
                place.collect::<String>()
            );
            failed(
                "B6",
                message,
                "set amiFamily to Bottlerocket, and write spec.userData as TOML",
            )
        }
        (NodeOs::Windows, _) if !parsed.is_powershell => failed(
            "W1",
            format!("{image} runs Windows, and the user data has no <powershell> block"),
            "set amiFamily to the image's Windows version, or put the script between <powershell> \
             tags",
        ),
        _ => DOES_NOT_APPLY,
    }
}

pub(super) fn cluster_settings(context: &CheckContext) -> Fact<CheckOutcome> {
    if let Err(error @ Error::Unknown(_)) = &context.rendered {
        context.eks()?;
        return failed(
            "B3",
            error.to_string(),
            "give the controller --cluster-endpoint and --cluster-cidr",
        );
    }
    let parsed = context.parsed.as_ref()?;
    let all = [
        ("name", &parsed.cluster_name),
        ("endpoint", &parsed.endpoint),
        ("CA", &parsed.ca_bundle),
        ("service range", &parsed.service_cidr),
    ];
    // The scripts of AL2 and Windows ask EKS for the rest.
    let needed = match parsed.joins_as {
        None => return DOES_NOT_APPLY,
        Some(NodeOs::Al2023) => &all[..],
        Some(NodeOs::Bottlerocket) => &all[..3],
        Some(NodeOs::Al2 | NodeOs::Windows) => &all[..1],
    };
    let missing: Vec<_> = needed
        .iter()
        .filter(|(_, value)| value.is_none())
        .map(|(name, _)| name)
        .collect();
    if !missing.is_empty() {
        return failed(
            "B3",
            format!("the user data lacks the cluster's {}", listed(missing)),
            "add what is missing",
        );
    }
    if needed
        .iter()
        .any(|(_, value)| value.as_ref().is_some_and(|value| value.starts_with('$')))
    {
        context.account.eks.as_ref()?;
    }
    passed(format!(
        "the user data has the cluster's {}",
        listed(needed.iter().map(|(name, _)| name))
    ))
}

/// Looks for risky commands in the script. The script is not run, so these are only warnings.
pub(super) fn script(context: &CheckContext) -> Fact<CheckOutcome> {
    static STOPS: LazyLock<Regex> = LazyLock::new(|| {
        Regex::new(r"(?im)^(exit\b|Restart-Computer\b)").expect("a valid expression")
    });
    static HIDES: LazyLock<Regex> = LazyLock::new(|| {
        Regex::new(r#"(?m)\bmount\b.* "?/var/lib/containerd/?"?[ \t]*$"#)
            .expect("a valid expression")
    });
    let parsed = context.parsed.as_ref()?;
    let has = |word| parsed.script.contains(word);
    let before_joining = parsed
        .script
        .split("-EKSClusterName")
        .next()
        .unwrap_or_default();
    let stop = if parsed.joins_as == Some(NodeOs::Windows) {
        STOPS.find(before_joining)
    } else {
        None
    };
    let allows_swap = context
        .rendered
        .iter()
        .any(|text| text.contains("failSwapOn") || text.contains("fail-swap-on"));
    if let Some(stop) = stop {
        let message = format!(
            "the script has `{}` before the node is bootstrapped",
            stop.as_str()
        );
        warning("W2", message, "let the script run to its end")
    } else if has("swapon ") && !allows_swap {
        warning(
            "K4",
            "the script turns swap on, and the kubelet will not start with it",
            "set failSwapOn to false",
        )
    } else if HIDES.is_match(&parsed.script) && !["cp ", "rsync ", "mv "].into_iter().any(has) {
        let message =
            "the script mounts over /var/lib/containerd, which hides the image's own pause image";
        warning(
            "R3",
            message,
            "copy the folder's contents to the new volume first",
        )
    } else {
        DOES_NOT_APPLY
    }
}
