//! Tests how volumes, their claims and resource claims are read.

use joiner_model::*;

use crate::support::*;

fn claim(metadata: &str, rest: &str) -> String {
    object("v1", "PersistentVolumeClaim", metadata, rest)
}

fn volume(metadata: &str, spec: &str) -> String {
    object(
        "v1",
        "PersistentVolume",
        metadata,
        &format!("spec: {{{spec}}}"),
    )
}

#[test]
fn a_volume_keeps_its_hostname_and_its_topology_labels_hold_on_top() {
    let local = volume(
        "disk, labels: {failure-domain.beta.kubernetes.io/zone: a__b}",
        "local: {path: /mnt}, capacity: {storage: 1Ki}, claimRef: {namespace: ns, name: c}, \
         nodeAffinity: {required: {nodeSelectorTerms: [{matchExpressions: [{key: \
         kubernetes.io/hostname, operator: In, values: [home]}]}]}}",
    );
    let disk = &storage(&clean(&[&local])).volumes["disk"];
    assert_eq!(
        disk.node_terms[0].to_string(),
        "kubernetes.io/hostname In [home] and topology.kubernetes.io/zone In [a, b]"
    );
    assert_eq!(
        (disk.hostname(), disk.claim.as_deref()),
        (Some("home"), Some("ns/c"))
    );
    assert_eq!(disk.details.traits.bytes, 1024);
}

#[test]
fn access_modes_and_the_driver_decide_who_can_share_a_volume() {
    let sharing = |mode: &str, driver: &str| {
        let modes = format!("accessModes: [{mode}]");
        let contents = clean(&[
            &claim("data", &format!("spec: {{{modes}, volumeName: disk}}")),
            &volume(
                "disk",
                &format!("{modes}, csi: {{driver: {driver}, volumeHandle: h}}"),
            ),
            &object(
                "storage.k8s.io/v1",
                "CSIDriver",
                "nfs",
                "spec: {attachRequired: false}",
            ),
        ]);
        storage(&contents).mount("default", "data").unwrap().sharing
    };
    assert_eq!(sharing("ReadWriteOncePod", "nfs"), Sharing::OnePod);
    assert_eq!(
        sharing("ReadWriteOnce", "ebs.csi.aws.com"),
        Sharing::OneNode
    );
    assert_eq!(
        sharing("ReadWriteMany", "ebs.csi.aws.com"),
        Sharing::Anywhere
    );
    assert_eq!(sharing("ReadWriteOnce", "nfs"), Sharing::Anywhere);
    assert_eq!(
        sharing("ReadWriteOnce", "efs.csi.aws.com"),
        Sharing::Anywhere
    );
}

#[test]
fn a_claim_that_names_a_volume_waits_until_it_is_bound_to_it() {
    let problem = |metadata, status| {
        let named = claim(
            metadata,
            &format!("spec: {{volumeName: disk}}, status: {{{status}}}"),
        );
        let contents = clean(&[&named, &volume("disk", "nfs: {server: s, path: /}")]);
        storage(&contents).mount("default", "data").err()
    };
    let waits = Some(ClaimProblem::Unconfirmed("disk".into()));
    assert_eq!(problem("data", ""), None);
    assert_eq!(problem("data", "phase: Pending"), waits);
    assert_eq!(problem("data, uid: u, resourceVersion: '1'", ""), waits);
}

#[test]
fn a_bad_size_or_access_mode_is_named_with_its_field() {
    let errors = |spec: &str| {
        let templates =
            format!("volumeClaimTemplates: [{{metadata: {{name: d}}, spec: {{{spec}}}}}]");
        texts(&read(workload("StatefulSet", "db", &templates)).errors).concat()
    };
    let size = errors("resources: {requests: {storage: lots}}");
    assert!(
        size.contains("volumeClaimTemplates[0].spec.resources.requests.storage: "),
        "{size}"
    );
    let mode = errors("accessModes: [RWO]");
    assert!(
        mode.contains("volumeClaimTemplates[0].spec.accessModes[0]: "),
        "{mode}"
    );
}

#[test]
fn the_largest_volume_size_counts_before_the_capacity() {
    let largest = |fields| {
        let fields = format!("storageClassName: lvm, nodeTopology: {{}}, {fields}");
        let reported = object("storage.k8s.io/v1", "CSIStorageCapacity", "c", &fields);
        storage(&clean(&[&reported])).capacities["default/c"].largest_volume
    };
    assert_eq!(largest("capacity: 2Ki, maximumVolumeSize: 1Ki"), 1024);
    assert_eq!(largest("capacity: 100Ei"), i64::MAX);
}

#[test]
fn an_inline_ebs_volume_conflicts_even_if_it_is_only_read() {
    let volumes = "volumes: [{name: a, awsElasticBlockStore: {volumeID: vol-1, readOnly: true}}, \
                   {name: b, rbd: {image: i, monitors: [m, o], readOnly: true}}]";
    let contents = clean(&[&pod("web", &format!("{CONTAINERS}, {volumes}"))]);
    let disks = pods(&contents)[0].inline_disks.iter();
    assert_eq!(
        disks
            .map(|it| (it.id.as_str(), it.read_only))
            .collect::<Vec<_>>(),
        [
            ("EBS volume vol-1", false),
            ("RBD image rbd/i at m", true),
            ("RBD image rbd/i at o", true)
        ]
    );
}

/// Returns what a pod asks for through a template with these devices, or why that is not planned.
fn request(version: &str, devices: &str) -> Result<DeviceRequest, String> {
    let spec = format!("spec: {{spec: {{devices: {{{devices}}}}}}}");
    let claims = "resourceClaims: [{name: a, resourceClaimTemplateName: t}]";
    let contents = clean(&[
        &object(
            &format!("resource.k8s.io/{version}"),
            "ResourceClaimTemplate",
            "t",
            &spec,
        ),
        &pod("web", &format!("{CONTAINERS}, {claims}")),
    ]);
    let mut devices = Devices::default();
    contents.objects.iter().for_each(|it| devices.insert(it));
    let pod = pods(&contents)[0];
    let request = devices.next_request(pod, &pod.resource_claims[0]);
    request.cloned().map_err(|problem| problem.to_string())
}

#[test]
fn requests_for_whole_devices_are_read_in_every_version() {
    let two = [(Accelerator::NvidiaGpu, DeviceCount::Exactly(2))];
    let fields = "deviceClassName: gpu.nvidia.com, count: 2";
    let old = request("v1beta1", &format!("requests: [{{name: r, {fields}}}]"));
    let new = request(
        "v1",
        &format!("requests: [{{name: r, exactly: {{{fields}}}}}]"),
    );
    assert_eq!([old.unwrap().counts, new.unwrap().counts], [two, two]);

    let neuron = request(
        "v1",
        "requests: [{name: r, exactly: {deviceClassName: neuron.aws.com, allocationMode: All, \
         selectors: [{cel: {expression: \"device.attributes['neuron.aws.com'].instanceType == \
         'trn2.48xlarge'\"}}]}}]",
    )
    .unwrap();
    assert_eq!(neuron.counts, [(Accelerator::Neuron, DeviceCount::All)]);
    assert_eq!(neuron.node_selector.0[0].values, ["trn2.48xlarge"]);
}

#[test]
fn any_other_request_says_what_is_not_planned() {
    let gpu = "deviceClassName: gpu.nvidia.com";
    for (fields, words) in [
        (
            "exactly: {deviceClassName: mig.nvidia.com}".to_owned(),
            "asks for class \"mig.nvidia.com\"",
        ),
        (
            format!("firstAvailable: [{{name: a, {gpu}}}]"),
            "sets firstAvailable",
        ),
        (
            format!("exactly: {{{gpu}, capacity: {{}}}}"),
            "sets capacity",
        ),
        (format!("exactly: {{{gpu}, count: -1}}"), "has the count -1"),
        (
            format!("exactly: {{{gpu}, selectors: [{{cel: {{expression: 'true'}}}}]}}"),
            "selects devices by",
        ),
    ] {
        let problem = request("v1", &format!("requests: [{{name: r, {fields}}}]")).unwrap_err();
        assert!(problem.starts_with(words), "{problem}");
    }
}

#[test]
fn a_slice_counts_whole_devices_without_a_taint() {
    let spec = "spec: {driver: gpu.nvidia.com, nodeName: gpu, devices: [\
                {name: a, attributes: {type: {string: gpu}}}, \
                {name: b, attributes: {type: {string: mig}}}, \
                {name: c, attributes: {type: {string: gpu}}, taints: [{key: k, effect: NoSchedule}]}]}";
    let contents = clean(&[&object("resource.k8s.io/v1", "ResourceSlice", "s", spec)]);
    let is_counted =
        |it: &Object| matches!(it, Object::ResourceSlice { slice, .. } if slice.devices == 1);
    assert!(contents.objects.iter().any(is_counted));
}
