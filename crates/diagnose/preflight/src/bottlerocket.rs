//! Checks the keys and types of `settings.kubernetes`, because Bottlerocket refuses to boot with a
//! setting that it does not know.

use toml_edit::Item;

use crate::outcome::{CheckOutcome, DOES_NOT_APPLY, failed, passed, warning, worst};
use crate::parsed_user_data::NodeOs;
use crate::{CheckContext, Fact};

type Fits = fn(&Item) -> bool;

/// The keys of `settings.kubernetes` by type, from Bottlerocket's settings SDK.
const KEYS: [(&str, Fits, &str); 6] = [
    (
        "text",
        Item::is_str,
        "api-server authentication-mode bootstrap-token cloud-provider cluster-certificate \
         cluster-domain cluster-name
        container-log-max-size container-log-monitor-interval container-runtime-endpoint \
         cpu-manager-policy
        cpu-manager-reconcile-period hostname-override hostname-override-source \
         image-maximum-gc-age
        image-minimum-gc-age memory-manager-policy memory-reservation-policy memory-swap-behavior \
         node-ip
        pod-infra-container-image provider-id reserved-cpus server-certificate server-key \
         shutdown-grace-period
        shutdown-grace-period-for-critical-pods topology-manager-policy topology-manager-scope",
    ),
    (
        "a whole number",
        Item::is_integer,
        "container-log-max-files container-log-max-workers event-burst event-qps \
         eviction-max-pod-grace-period
        kube-api-burst kube-api-qps log-level max-parallel-image-pulls max-pods pod-pids-limit \
         registry-burst
        registry-qps",
    ),
    (
        "true or false",
        Item::is_bool,
        "cpu-cfs-quota-enforced device-ownership-from-security-context \
         merge-default-eviction-settings seccomp-default
        server-tls-bootstrap single-process-oom-kill standalone-mode static-pods-enabled",
    ),
    (
        "a table of texts",
        |item| {
            item.as_table_like()
                .is_some_and(|table| table.iter().all(|(_, value)| value.is_str()))
        },
        "eviction-hard eviction-soft eviction-soft-grace-period kube-reserved node-labels \
         system-reserved",
    ),
    (
        "a list",
        Item::is_array,
        "allowed-unsafe-sysctls cpu-manager-policy-options",
    ),
    (
        "",
        |_| true,
        "cluster-dns-ip credential-providers ids-per-pod image-gc-high-threshold-percent \
         image-gc-low-threshold-percent
        kube-reserved-memory-min memory-manager-reserved-memory memory-throttling-factor \
         node-taints static-pods
        topology-manager-policy-options",
    ),
];

pub(super) fn settings(context: &CheckContext) -> Fact<CheckOutcome> {
    let toml = context
        .parsed
        .iter()
        .filter(|parsed| parsed.joins_as == Some(NodeOs::Bottlerocket))
        .flat_map(|parsed| &parsed.toml);
    let Some(kubernetes) = toml
        .flatten()
        .find_map(|all| all.get("settings")?.get("kubernetes")?.as_table_like())
    else {
        return DOES_NOT_APPLY;
    };
    let check = |(key, value): (&str, &Item)| match KEYS
        .iter()
        .find(|(.., keys)| keys.split_whitespace().any(|it| it == key))
    {
        Some((shape, fits, _)) if !fits(value) => failed(
            "B7",
            format!("settings.kubernetes.{key} must be {shape}"),
            "mend its value; quote a key that has a dot",
        ),
        Some(_) => DOES_NOT_APPLY,
        None => warning(
            "B7",
            format!(
                "settings.kubernetes.{key} is not a setting that Joiner knows Bottlerocket to have"
            ),
            "mend or remove it, unless it is new in the image",
        ),
    };
    worst(kubernetes.iter().map(check).chain([passed(
        "every key of settings.kubernetes is known, and of its type",
    )]))
}
