//! Tests that whatever starts, ends or restarts leaves a gap or a true rate, and never a spike.

use joiner_agent_base::config::MetricFilter;
use serde_json::{Value, json};

use super::machine::{self, InsightsRig, System, UID, encoded, net_dev, running, write};

/// Takes a sample, and returns a function that finds a metric in the first record that has it.
fn report(
    bench: &mut InsightsRig,
    step: u64,
    pods: &[Value],
    summary: Value,
) -> impl Fn(&str) -> Option<f64> + use<> {
    let records = encoded(
        bench.report(step, pods, summary, |_| Vec::new()),
        &MetricFilter::default(),
    );
    let records: Vec<Value> = records
        .iter()
        .map(|text| serde_json::from_str(text).unwrap())
        .collect();
    move |name| records.iter().find_map(|record| record[name].as_f64())
}

#[test]
fn on_linux() {
    for system in [System::CgroupV2, System::CgroupV1] {
        let mut bench = InsightsRig::new(system, true);
        let root = &bench.root.path().to_owned();
        let mut advance = |step, change: &dyn Fn(&mut Value)| {
            machine::write_node(root, step);
            machine::write_web(root, system, UID, step);
            let mut pod = machine::web(0);
            change(&mut pod);
            report(&mut bench, step, &[pod], json!({}))
        };
        let first = advance(1000, &|_| {});
        assert_eq!(
            [
                first("pod_cpu_usage_total"),
                first("pod_memory_utilization")
            ],
            [None, Some(6.25)]
        );

        // An interface appears whose counters are high already, and the node's CPU counters go
        // back.
        let second = advance(1001, &|_| {
            write(
                root,
                "proc/1/net/dev",
                net_dev(
                    &[("ens5", [10_000, 20_000, 0, 0]), ("ens6", [1 << 30; 4])],
                    1001,
                ),
            );
            write(root, "proc/stat", "cpu  1 1 1 1 1 1 1 1\ncpu0 1\n");
        });
        assert_eq!(
            [
                second("node_network_total_bytes"),
                second("node_cpu_usage_total")
            ],
            [Some(3000.0), None]
        );

        // The container restarts under its old name, with counters beyond its predecessor's.
        let third = advance(1002, &|pod| {
            pod["status"]["containerStatuses"] = json!([running("app", "c33", 1)]);
            pod["status"]["initContainerStatuses"] = json!([]);
            machine::write_cgroup(
                root,
                system,
                &machine::cgroup(system, UID, "c33"),
                (3000, 1),
                5000,
            );
        });
        assert_eq!(
            [
                third("container_cpu_usage_total"),
                third("pod_cpu_usage_total")
            ],
            [None, Some(400.0)]
        );
        assert_eq!(third("pod_number_of_container_restarts"), Some(1.0));

        // The sandbox dies, and a process of the node reuses its process id.
        let fourth = advance(1003, &|_| {
            write(root, "proc/70/cgroup", "0::/system.slice/sshd.service\n");
            write(
                root,
                "proc/70/net/dev",
                net_dev(&[("eth0", [1 << 30; 4])], 1003),
            );
        });
        assert_eq!(fourth("pod_network_rx_bytes"), None);

        // The pod is replaced by one of the same name, whose cgroup vanishes while it is still
        // listed.
        let fifth = advance(1004, &|pod| {
            pod["metadata"]["uid"] = "successor".into();
            pod["status"]["containerStatuses"][0]["restartCount"] = 50.into();
        });
        assert_eq!(
            [
                fifth("pod_cpu_usage_total"),
                fifth("pod_number_of_container_restarts")
            ],
            [None, None]
        );
        assert_eq!(fifth("node_cpu_usage_total"), Some(1000.0));
    }
}

#[test]
fn on_windows() {
    let mut bench = InsightsRig::new(System::Windows, true);
    let pods = [machine::web(0)];
    let mut cpu = |summary| report(&mut bench, 0, &pods, summary)("pod_cpu_usage_total");
    let without_proxy = |step| {
        let mut summary = machine::summary(UID, step);
        summary["pods"][0]["containers"]
            .as_array_mut()
            .unwrap()
            .pop();
        summary
    };
    assert_eq!(cpu(machine::summary(UID, 1000)), None);
    assert_eq!(cpu(machine::summary(UID, 1001)), Some(400.0));
    assert_eq!(
        cpu(machine::summary(UID, 1001)),
        Some(400.0),
        "the kubelet repeats a sample"
    );
    assert_eq!(cpu(without_proxy(1002)), Some(300.0));
    assert_eq!(
        cpu(machine::summary(UID, 1003)),
        Some(300.0),
        "a container comes back with a past"
    );
    assert_eq!(
        cpu(machine::summary(UID, 1009)),
        Some(400.0),
        "samples were missed"
    );
}
