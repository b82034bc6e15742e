//! A Windows node's files. These run on Linux too, and under Wine in `.ci/checks/windows`.

use std::fs;

use joiner_agent_base::delivery::collector::Failure;

use crate::node::{Node, append, cri};
use crate::rig::{Rig, limits, log_of};

#[test]
fn windows_files_go_to_the_streams_of_container_insights() {
    let node = Node::new();
    append(
        &node.container("kube-system", "kube-proxy-1").log,
        cri("F", "container\r"),
    );
    append(
        &node.path("ProgramData/containerd/root/panic.log"),
        "runtime\r\n",
    );
    append(
        &node.path("ProgramData/Amazon/EKS/logs/vpc-bridge.log.2026-01-01-10"),
        "cni\r\n",
    );
    append(
        &node.path("ProgramData/Amazon/EC2Launch/log/agent.log"),
        "\u{feff}launch\r\n",
    );
    let events = Rig::start_as(&node, limits(), true).run(10, Ok(()));
    let mut seen: Vec<_> = events
        .iter()
        .map(|(stream, message)| format!("{stream} {}", log_of(message)))
        .collect();
    seen.sort();
    let wanted = [
        "n-application.C.var.log.containers.kube-proxy-1_kube-system_app-c0ffee.log container",
        "n-dataplane.tail.C.ProgramData.Amazon.EKS.logs.vpc-bridge cni",
        "n-dataplane.tail.C.ProgramData.containerd.root.panic.log runtime",
        "n.windows.ec2launch launch",
    ];
    assert_eq!(seen, wanted);
}

#[test]
fn reading_blocks_neither_a_rename_nor_a_delete() {
    let node = Node::new();
    let mut container = node.container("shop", "web");
    let mut rig = Rig::start_as(&node, limits(), true);
    for line in ["renamed while open", "deleted while open"] {
        container.write(line);
        rig.run(4, Err(Failure::Unavailable));
        container.rotate();
    }
    container.delete();
    rig.run(4, Err(Failure::Unavailable));
    let mut arrived = rig.drain();
    fs::remove_dir(node.path("var/log/containers")).expect("no handle outlasts the delivery");
    arrived.sort();
    assert_eq!(arrived, ["deleted while open", "renamed while open"]);
}

/// Wine has no Event Log, and Windows outside EKS has no such channel.
#[cfg(windows)]
#[test]
fn a_missing_event_channel_is_reported() {
    let node = Node::new();
    let mut rig = Rig::start_as(&node, limits(), true);
    let is_reported =
        |problem: &String| problem.contains("channel/EKS") && problem.contains("EvtSubscribe");
    let started = std::time::Instant::now();
    while !rig.status.problems().values().any(is_reported) {
        assert!(
            started.elapsed().as_secs() < 300,
            "{:?}",
            rig.status.problems()
        );
        std::thread::sleep(std::time::Duration::from_millis(50));
        rig.run(1, Ok(()));
    }
}
