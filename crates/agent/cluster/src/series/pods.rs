//! The `kube_pod_*` families.

use joiner_k8s_client::pod::ContainerState;

use super::Samples;
use crate::pod::{Amounts, Container, Pod, Run, Template};

type Family = (&'static str, fn(&Pod, &mut Samples));

const PHASES: &[&str] = &["Pending", "Succeeded", "Failed", "Unknown", "Running"];
const QOS_CLASSES: &[&str] = &["BestEffort", "Burstable", "Guaranteed"];
const MAIN: bool = false;
const INIT: bool = true;

pub const FAMILIES: &[Family] = &[
    ("info", info),
    ("owner", owner),
    ("created", |pod, out| out.time(pod.created)),
    ("start_time", |pod, out| out.time(pod.started)),
    ("completion_time", |pod, out| out.time(pod.completed)),
    ("deletion_timestamp", |pod, out| out.time(pod.deleted)),
    ("status_phase", |pod, out| out.one_of(&[], "phase", PHASES, &pod.standing.phase)),
    ("status_qos_class", |pod, out| out.one_of(&[], "qos_class", QOS_CLASSES, &pod.template.qos_class)),
    ("status_ready", |pod, out| out.truth(&[], "condition", &pod.standing.ready)),
    ("status_scheduled", |pod, out| out.truth(&[], "condition", &pod.standing.scheduled)),
    ("status_reason", |pod, out| out.one_of(&[], "reason", &[&pod.standing.reason], &pod.standing.reason)),
    ("status_unschedulable", |pod, out| {
        if *pod.standing.scheduled == *"False" {
            out.flag(&[], true);
        }
    }),
    ("spec_volumes_persistentvolumeclaims_info", |pod, out| {
        for (volume, claim) in &pod.template.claims {
            out.flag(&[("volume", volume), ("persistentvolumeclaim", claim)], true);
        }
    }),
    ("container_info", container_info),
    ("container_resource_requests", |pod, out| amounts(pod, MAIN, out, |container| &container.requests)),
    ("container_resource_limits", |pod, out| amounts(pod, MAIN, out, |container| &container.limits)),
    ("container_status_ready", |pod, out| each(pod, MAIN, out, |run| Some(run.state.ready.into()))),
    ("container_status_restarts_total", |pod, out| each(pod, MAIN, out, |run| Some(run.restarts.into()))),
    ("container_status_running", |pod, out| stage(pod, MAIN, out, ContainerState::Running)),
    ("container_status_waiting", |pod, out| stage(pod, MAIN, out, ContainerState::Waiting)),
    ("container_status_terminated", |pod, out| stage(pod, MAIN, out, ContainerState::Terminated)),
    ("container_status_waiting_reason", |pod, out| reason(pod, MAIN, out, ContainerState::Waiting)),
    ("container_status_terminated_reason", |pod, out| reason(pod, MAIN, out, ContainerState::Terminated)),
    ("container_status_last_terminated_reason", last_reason),
    ("container_status_last_terminated_exitcode", |pod, out| {
        each(pod, MAIN, out, |run| run.state.last_end.as_ref().map(|(_, code)| *code as f64));
    }),
    ("init_container_resource_requests", |pod, out| amounts(pod, INIT, out, |container| &container.requests)),
    ("init_container_resource_limits", |pod, out| amounts(pod, INIT, out, |container| &container.limits)),
    ("init_container_status_restarts_total", |pod, out| each(pod, INIT, out, |run| Some(run.restarts.into()))),
    ("init_container_status_waiting_reason", |pod, out| reason(pod, INIT, out, ContainerState::Waiting)),
    ("init_container_status_terminated_reason", |pod, out| reason(pod, INIT, out, ContainerState::Terminated)),
];

fn info(pod: &Pod, out: &mut Samples) {
    let Template { owner, priority_class, host_network, .. } = &*pod.template;
    let labels = [
        ("host_ip", &*pod.host_ip),
        ("pod_ip", &pod.ips.first().map(ToString::to_string).unwrap_or_default()),
        ("node", &pod.node),
        ("created_by_kind", if owner.is_controller { &owner.kind } else { "" }),
        ("created_by_name", if owner.is_controller { &owner.name } else { "" }),
        ("priority_class", priority_class),
        ("host_network", &host_network.to_string()),
    ];
    out.flag(&labels, true);
}

fn owner(pod: &Pod, out: &mut Samples) {
    let owner = &pod.template.owner;
    let controller = if owner.kind.is_empty() { String::new() } else { owner.is_controller.to_string() };
    out.flag(&[("owner_kind", &owner.kind), ("owner_name", &owner.name), ("owner_is_controller", &controller)], true);
}

fn runs(pod: &Pod, init: bool) -> impl Iterator<Item = &Run> {
    pod.runs.iter().filter(move |run| run.state.init == init)
}

fn container_info(pod: &Pod, out: &mut Samples) {
    for run @ Run { state, .. } in runs(pod, MAIN) {
        let wanted = pod.template.containers.iter().find(|container| container.name == state.name);
        let labels = [
            ("container", &*state.name),
            ("image_spec", wanted.map_or("", |container| &container.image)),
            ("image", &state.image),
            ("image_id", &state.image_id),
            ("container_id", &run.id()),
        ];
        out.flag(&labels, true);
    }
}

fn amounts(pod: &Pod, init: bool, out: &mut Samples, side: fn(&Container) -> &Amounts) {
    for container in pod.template.containers.iter().filter(|container| container.init == init) {
        for (resource, amount) in side(container) {
            out.amount(&[("container", &container.name), ("node", &pod.node)], resource, amount);
        }
    }
}

fn each(pod: &Pod, init: bool, out: &mut Samples, value: impl Fn(&Run) -> Option<f64>) {
    for (run, value) in runs(pod, init).filter_map(|run| Some((run, value(run)?))) {
        out.put(&[("container", &run.state.name)], value);
    }
}

fn stage(pod: &Pod, init: bool, out: &mut Samples, stage: ContainerState) {
    each(pod, init, out, |run| Some((run.state.stage == Some(stage)).into()));
}

fn reason(pod: &Pod, init: bool, out: &mut Samples, stage: ContainerState) {
    for Run { state, .. } in runs(pod, init).filter(|run| run.state.stage == Some(stage)) {
        out.flag(&[("container", &state.name), ("reason", &state.reason)], true);
    }
}

fn last_reason(pod: &Pod, out: &mut Samples) {
    for Run { state, .. } in runs(pod, MAIN) {
        if let Some((reason, _)) = &state.last_end {
            out.flag(&[("container", &state.name), ("reason", reason)], true);
        }
    }
}
