//! The `kube_pod_*` families.

use joiner_k8s_client::pod::ContainerState;

use super::SampleWriter;
use crate::pod::{CompactPod, ContainerSpec, ContainerStatus, PodTemplate, Quantities};

type Family = (&'static str, fn(&CompactPod, &mut SampleWriter));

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
    ("status_phase", |pod, out| {
        out.one_of(&[], "phase", PHASES, &pod.status.phase)
    }),
    ("status_qos_class", |pod, out| {
        out.one_of(&[], "qos_class", QOS_CLASSES, &pod.template.qos_class)
    }),
    ("status_ready", |pod, out| {
        out.condition_status(&[], "condition", &pod.status.ready)
    }),
    ("status_scheduled", |pod, out| {
        out.condition_status(&[], "condition", &pod.status.scheduled)
    }),
    ("status_reason", |pod, out| {
        out.one_of(&[], "reason", &[&pod.status.reason], &pod.status.reason)
    }),
    ("status_unschedulable", |pod, out| {
        if *pod.status.scheduled == *"False" {
            out.flag(&[], true);
        }
    }),
    ("spec_volumes_persistentvolumeclaims_info", |pod, out| {
        for (volume, claim) in &pod.template.claims {
            out.flag(
                &[("volume", volume), ("persistentvolumeclaim", claim)],
                true,
            );
        }
    }),
    ("container_info", container_info),
    ("container_resource_requests", |pod, out| {
        amounts(pod, MAIN, out, |container| &container.requests)
    }),
    ("container_resource_limits", |pod, out| {
        amounts(pod, MAIN, out, |container| &container.limits)
    }),
    ("container_status_ready", |pod, out| {
        each(pod, MAIN, out, |status| Some(status.shared.ready.into()))
    }),
    ("container_status_restarts_total", |pod, out| {
        each(pod, MAIN, out, |status| Some(status.restarts.into()))
    }),
    ("container_status_running", |pod, out| {
        in_state(pod, MAIN, out, ContainerState::Running)
    }),
    ("container_status_waiting", |pod, out| {
        in_state(pod, MAIN, out, ContainerState::Waiting)
    }),
    ("container_status_terminated", |pod, out| {
        in_state(pod, MAIN, out, ContainerState::Terminated)
    }),
    ("container_status_waiting_reason", |pod, out| {
        reason(pod, MAIN, out, ContainerState::Waiting)
    }),
    ("container_status_terminated_reason", |pod, out| {
        reason(pod, MAIN, out, ContainerState::Terminated)
    }),
    ("container_status_last_terminated_reason", last_reason),
    ("container_status_last_terminated_exitcode", |pod, out| {
        each(pod, MAIN, out, |status| {
            status
                .shared
                .last_termination
                .as_ref()
                .map(|(_, code)| *code as f64)
        });
    }),
    ("init_container_resource_requests", |pod, out| {
        amounts(pod, INIT, out, |container| &container.requests)
    }),
    ("init_container_resource_limits", |pod, out| {
        amounts(pod, INIT, out, |container| &container.limits)
    }),
    ("init_container_status_restarts_total", |pod, out| {
        each(pod, INIT, out, |status| Some(status.restarts.into()))
    }),
    ("init_container_status_waiting_reason", |pod, out| {
        reason(pod, INIT, out, ContainerState::Waiting)
    }),
    ("init_container_status_terminated_reason", |pod, out| {
        reason(pod, INIT, out, ContainerState::Terminated)
    }),
];

fn info(pod: &CompactPod, out: &mut SampleWriter) {
    let PodTemplate {
        owner,
        priority_class,
        host_network,
        ..
    } = &*pod.template;
    let labels = [
        ("host_ip", &*pod.host_ip),
        (
            "pod_ip",
            &pod.ips.first().map(ToString::to_string).unwrap_or_default(),
        ),
        ("node", &pod.node),
        (
            "created_by_kind",
            if owner.is_controller { &owner.kind } else { "" },
        ),
        (
            "created_by_name",
            if owner.is_controller { &owner.name } else { "" },
        ),
        ("priority_class", priority_class),
        ("host_network", &host_network.to_string()),
    ];
    out.flag(&labels, true);
}

fn owner(pod: &CompactPod, out: &mut SampleWriter) {
    let owner = &pod.template.owner;
    let controller = if owner.kind.is_empty() {
        String::new()
    } else {
        owner.is_controller.to_string()
    };
    out.flag(
        &[
            ("owner_kind", &owner.kind),
            ("owner_name", &owner.name),
            ("owner_is_controller", &controller),
        ],
        true,
    );
}

fn statuses(pod: &CompactPod, init: bool) -> impl Iterator<Item = &ContainerStatus> {
    pod.containers
        .iter()
        .filter(move |status| status.shared.init == init)
}

fn container_info(pod: &CompactPod, out: &mut SampleWriter) {
    for status @ ContainerStatus { shared, .. } in statuses(pod, MAIN) {
        let wanted = pod
            .template
            .containers
            .iter()
            .find(|container| container.name == shared.name);
        let labels = [
            ("container", &*shared.name),
            (
                "image_spec",
                wanted.map_or("", |container| &container.image),
            ),
            ("image", &shared.image),
            ("image_id", &shared.image_id),
            ("container_id", &status.id()),
        ];
        out.flag(&labels, true);
    }
}

fn amounts(
    pod: &CompactPod,
    init: bool,
    out: &mut SampleWriter,
    side: fn(&ContainerSpec) -> &Quantities,
) {
    for container in pod
        .template
        .containers
        .iter()
        .filter(|container| container.init == init)
    {
        for (resource, amount) in side(container) {
            out.amount(
                &[("container", &container.name), ("node", &pod.node)],
                resource,
                amount,
            );
        }
    }
}

fn each(
    pod: &CompactPod,
    init: bool,
    out: &mut SampleWriter,
    value: impl Fn(&ContainerStatus) -> Option<f64>,
) {
    for (status, value) in statuses(pod, init).filter_map(|status| Some((status, value(status)?))) {
        out.put(&[("container", &status.shared.name)], value);
    }
}

fn in_state(pod: &CompactPod, init: bool, out: &mut SampleWriter, state: ContainerState) {
    each(pod, init, out, |status| {
        Some((status.shared.current == Some(state)).into())
    });
}

fn reason(pod: &CompactPod, init: bool, out: &mut SampleWriter, state: ContainerState) {
    for ContainerStatus { shared, .. } in
        statuses(pod, init).filter(|status| status.shared.current == Some(state))
    {
        out.flag(
            &[("container", &shared.name), ("reason", &shared.reason)],
            true,
        );
    }
}

fn last_reason(pod: &CompactPod, out: &mut SampleWriter) {
    for ContainerStatus { shared, .. } in statuses(pod, MAIN) {
        if let Some((reason, _)) = &shared.last_termination {
            out.flag(&[("container", &shared.name), ("reason", reason)], true);
        }
    }
}
