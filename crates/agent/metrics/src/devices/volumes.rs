//! The NVMe statistics that the EBS and instance store CSI drivers serve.

use std::collections::BTreeMap;

use joiner_agent_base::exposition::Sample;

use super::exporters::Profile;
use super::{Device, entry};
use crate::insights::catalog::{EBS, Family, INSTANCE_STORE};
use crate::rates::Rates;

pub struct Driver {
    pub(super) profile: Profile,
    family: &'static Family,
    /// What the names start with, on its page and in CloudWatch.
    prefixes: (&'static str, &'static str),
}

pub static DRIVERS: [Driver; 2] = [
    Driver {
        profile: Profile { mark: "ebs-csi-node", port: Some(3302) },
        family: &EBS,
        prefixes: ("aws_ebs_csi_", "diskio_ebs_"),
    },
    Driver {
        profile: Profile { mark: "instance-store", port: None },
        family: &INSTANCE_STORE,
        prefixes: ("aws_ec2_instance_store_csi_", "diskio_instance_store_"),
    },
];

const COUNTERS: [(&str, &str); 10] = [
    ("read_ops_total", "total_read_ops"),
    ("write_ops_total", "total_write_ops"),
    ("read_bytes_total", "total_read_bytes"),
    ("write_bytes_total", "total_write_bytes"),
    ("read_seconds_total", "total_read_time"),
    ("write_seconds_total", "total_write_time"),
    ("exceeded_iops_seconds_total", "volume_performance_exceeded_iops"),
    ("exceeded_tp_seconds_total", "volume_performance_exceeded_tp"),
    ("ec2_exceeded_iops_seconds_total", "ec2_instance_performance_exceeded_iops"),
    ("ec2_exceeded_tp_seconds_total", "ec2_instance_performance_exceeded_tp"),
];
const QUEUE: &str = "volume_queue_length";

pub struct Page {
    driver: &'static Driver,
    volumes: BTreeMap<String, Device>,
}

impl Page {
    pub fn new(driver: &'static Driver) -> Self {
        Self { driver, volumes: BTreeMap::new() }
    }

    pub fn take(&mut self, sample: &Sample, rates: &mut Rates) {
        let Driver { family, prefixes: (theirs, ours), .. } = self.driver;
        let Some((name, id)) = sample.name.strip_prefix(theirs).zip(sample.label("volume_id")) else { return };
        let new = || Device::new(family, [("VolumeId", id.to_owned())]);
        let Some(volume) = entry(&mut self.volumes, id.to_owned(), new) else { return };
        let reading = match COUNTERS.into_iter().find(|(counter, _)| *counter == name) {
            Some((_, metric)) => rates.increase((sample.name, id), sample.value).map(|increase| (metric, increase)),
            None => (name == QUEUE).then_some((QUEUE, sample.value)),
        };
        volume.values.extend(reading.map(|(metric, value)| (format!("{ours}{metric}"), value)));
    }

    pub fn devices(self) -> impl Iterator<Item = Device> {
        self.volumes.into_values()
    }
}
