//! Whether the user data suits the image, and says all that a node needs.

use std::sync::LazyLock;

use joiner_bootstrap::{Cluster, Error, Machine};
use joiner_model::{ImageFamily, NodeClass, NodePool, keys};
use regex::Regex;

use crate::boot::{Boot, System};
use crate::outcome::{DOES_NOT_APPLY, Outcome, failed, listed, passed, warning, worst};
use crate::{Case, ClassFacts, Fact, ImageFacts, UnknownFact};

/// Of the base64 of an EKS cluster's certificate.
const USUAL_CA_LENGTH: usize = 1476;

/// For the pool that makes it longest. What EKS would say is stood in for, unless EKS is known to say nothing.
/// A stand-in starts with `$`, so that it reads as a value that is not known.
pub(super) fn render(facts: &ClassFacts, class: &NodeClass, cluster_name: &str) -> Result<String, Error> {
    let told = &facts.told;
    let or_usual =
        |value: &Option<String>, usual: String| value.clone().or(facts.account.eks.is_err().then_some(usual));
    let is_al2023 = class.family() == ImageFamily::Al2023;
    let cluster = Cluster {
        name: cluster_name.to_owned(),
        endpoint: or_usual(&told.endpoint, "$".repeat(72)).unwrap_or_default(),
        ca_bundle: or_usual(&told.ca_bundle, "$".repeat(USUAL_CA_LENGTH)),
        service_cidr: if is_al2023 {
            or_usual(&told.service_cidr, "$range".to_owned())
        } else {
            told.service_cidr.clone()
        },
        dns_ip: told.dns_ip.clone(),
    };
    let mut longest = joiner_bootstrap::render(class, &cluster, &Machine::default())?;
    for pool in &facts.subject.pools {
        let text = joiner_bootstrap::render(class, &cluster, &machine(pool))?;
        longest = std::cmp::max_by_key(longest, text, String::len);
    }
    Ok(longest)
}

fn machine(pool: &NodePool) -> Machine {
    let template = &pool.template;
    let mut labels = template.labels.clone();
    labels.insert(keys::NODE_POOL.to_owned(), pool.name.clone());
    Machine { labels, taints: [&template.taints[..], &template.startup_taints].concat(), ..Machine::default() }
}

/// Each system that the class's images run, with the image or setting that shows it.
pub(super) fn systems(case: &Case) -> Vec<(System, String)> {
    let images = case.account.images.iter().flatten().flatten();
    let mut systems: Vec<_> = images.filter_map(|image| Some((system_of(image)?, image.id.clone()))).collect();
    let names = case.class.spec.ami_selector_terms.iter().filter_map(|term| term.name.as_ref());
    let by_name =
        |name: &String| Some((system_of(&ImageFacts { name: name.clone(), ..ImageFacts::default() })?, name.clone()));
    if systems.is_empty() {
        systems.extend(names.filter_map(by_name));
    }
    if systems.is_empty() {
        let family = case.class.alias().map_or(case.class.family(), |(family, _)| family);
        let system = match family {
            ImageFamily::Custom => None,
            ImageFamily::Al2 => Some(System::Al2),
            ImageFamily::Al2023 => Some(System::Al2023),
            ImageFamily::Bottlerocket => Some(System::Bottlerocket),
            _ => Some(System::Windows),
        };
        systems.extend(system.map(|system| (system, format!("the {family} image"))));
    }
    systems
}

/// By the names that AWS gives its images for EKS.
fn system_of(image: &ImageFacts) -> Option<System> {
    let name = image.name.as_str();
    if image.windows || name.starts_with("Windows_Server") {
        Some(System::Windows)
    } else if name.starts_with("amazon-eks-node-al2023") {
        Some(System::Al2023)
    } else if name.starts_with("bottlerocket-") {
        Some(System::Bottlerocket)
    } else {
        let stems = ["amazon-eks-node-1", "amazon-eks-arm64-node-1", "amazon-eks-gpu-node-1"];
        stems.iter().any(|stem| name.starts_with(stem)).then_some(System::Al2)
    }
}

pub(super) fn format(case: &Case) -> Fact<Outcome> {
    let family = case.class.family();
    let text = match &case.rendered {
        Ok(text) => text,
        Err(Error::Unknown(_)) => return Err(UnknownFact::new("a setting of the cluster is missing")),
        Err(error @ Error::TooLarge(_)) => return failed("L11", error.to_string(), "shorten spec.userData"),
        Err(error @ Error::Refused { .. }) => return failed(None, error.to_string(), "mend the pool or the class"),
        Err(error) => {
            let cause = match family {
                ImageFamily::Bottlerocket => "B6",
                ImageFamily::Al2023 => "B2",
                _ => "W1",
            };
            return failed((family != ImageFamily::Al2).then_some(cause), error.to_string(), "mend spec.userData");
        }
    };
    let boot = case.boot.as_ref()?;
    let systems = systems(case);
    let fits = match (systems.is_empty(), case.class.alias()) {
        (true, _) => case
            .account
            .images
            .as_ref()
            .map_err(UnknownFact::from)
            .and(Err(UnknownFact::new("the image's system is not known"))),
        (false, None) => case.account.images.as_ref().map_err(UnknownFact::from).and(DOES_NOT_APPLY),
        (false, Some(_)) => DOES_NOT_APPLY,
    };
    let malformed =
        boot.node_config_error.as_ref().map(|fault| failed("B2", format!("a NodeConfig {fault}"), "mend it"));
    let good =
        passed(format!("it suits the image, and takes about {} of {} bytes", text.len(), joiner_bootstrap::MAX_BYTES));
    worst(systems.iter().map(|(system, image)| suits(boot, *system, image)).chain(malformed).chain([fits, good]))
}

fn suits(boot: &Boot, system: System, image: &str) -> Fact<Outcome> {
    let has_config = boot.joins_as == Some(System::Al2023) || boot.node_config_error.is_some();
    match (system, &boot.toml) {
        (System::Al2023, _) if boot.calls_bootstrap_sh => failed(
            "B1",
            format!("the user data calls /etc/eks/bootstrap.sh, which {image} lacks, as it is AL2023"),
            "set amiFamily to AL2023, and move the script's settings to a NodeConfig",
        ),
        (System::Al2023, _) if !has_config && !boot.script.contains("nodeadm") => failed(
            "B2",
            format!("the user data has no NodeConfig, which {image} needs, as it is AL2023"),
            "set amiFamily to AL2023, or add a MIME part of type application/node.eks.aws",
        ),
        (System::Al2, _) if !boot.calls_bootstrap_sh && boot.joins_as.is_some() => failed(
            None,
            format!("the user data does not call /etc/eks/bootstrap.sh, which {image} needs, as it is AL2"),
            "set amiFamily to AL2",
        ),
        (System::Bottlerocket, None | Some(Err(_))) => {
            let place = boot.toml.iter().filter_map(|it| it.as_ref().err()).map(|line| format!(" at line {line}"));
            let message = format!("the user data is not TOML{}, as {image} needs", place.collect::<String>());
            failed("B6", message, "set amiFamily to Bottlerocket, and write spec.userData as TOML")
        }
        (System::Windows, _) if !boot.is_powershell => failed(
            "W1",
            format!("{image} runs Windows, and the user data has no <powershell> block"),
            "set amiFamily to the image's Windows version, or put the script between <powershell> tags",
        ),
        _ => DOES_NOT_APPLY,
    }
}

pub(super) fn cluster_settings(case: &Case) -> Fact<Outcome> {
    if let Err(error @ Error::Unknown(_)) = &case.rendered {
        case.eks()?;
        return failed("B3", error.to_string(), "give the controller --cluster-endpoint and --cluster-cidr");
    }
    let boot = case.boot.as_ref()?;
    let all = [
        ("name", &boot.cluster_name),
        ("endpoint", &boot.endpoint),
        ("CA", &boot.ca_bundle),
        ("service range", &boot.service_cidr),
    ];
    // The scripts of AL2 and Windows ask EKS for the rest.
    let needed = match boot.joins_as {
        None => return DOES_NOT_APPLY,
        Some(System::Al2023) => &all[..],
        Some(System::Bottlerocket) => &all[..3],
        Some(System::Al2 | System::Windows) => &all[..1],
    };
    let missing: Vec<_> = needed.iter().filter(|(_, value)| value.is_none()).map(|(name, _)| name).collect();
    if !missing.is_empty() {
        return failed("B3", format!("the user data lacks the cluster's {}", listed(missing)), "add what is missing");
    }
    if needed.iter().any(|(_, value)| value.as_ref().is_some_and(|value| value.starts_with('$'))) {
        case.account.eks.as_ref()?;
    }
    passed(format!("the user data has the cluster's {}", listed(needed.iter().map(|(name, _)| name))))
}

/// A script is not run here, so these are only suspicions.
pub(super) fn script(case: &Case) -> Fact<Outcome> {
    static STOPS: LazyLock<Regex> =
        LazyLock::new(|| Regex::new(r"(?im)^(exit\b|Restart-Computer\b)").expect("a valid expression"));
    static HIDES: LazyLock<Regex> = LazyLock::new(|| {
        Regex::new(r#"(?m)\bmount\b.* "?/var/lib/containerd/?"?[ \t]*$"#).expect("a valid expression")
    });
    let boot = case.boot.as_ref()?;
    let has = |word| boot.script.contains(word);
    let before_joining = boot.script.split("-EKSClusterName").next().unwrap_or_default();
    let stop = STOPS.find(before_joining).filter(|_| boot.joins_as == Some(System::Windows));
    let allows_swap = case.rendered.iter().any(|text| text.contains("failSwapOn") || text.contains("fail-swap-on"));
    if let Some(stop) = stop {
        let message = format!("the script has `{}` before the node is bootstrapped", stop.as_str());
        warning("W2", message, "let the script run to its end")
    } else if has("swapon ") && !allows_swap {
        warning("K4", "the script turns swap on, and the kubelet will not start with it", "set failSwapOn to false")
    } else if HIDES.is_match(&boot.script) && !["cp ", "rsync ", "mv "].into_iter().any(has) {
        let message = "the script mounts over /var/lib/containerd, which hides the image's own pause image";
        warning("R3", message, "copy the folder's contents to the new volume first")
    } else {
        DOES_NOT_APPLY
    }
}
