//! Reads the NVMe statistics that the CSI drivers of EBS and of instance stores serve.

use std::collections::BTreeMap;

use joiner_agent_base::exposition::Sample;

use super::exporters::ExporterSignature;
use super::{Device, bounded_entry};
use crate::insights::declarations::{DeviceKind, EBS, INSTANCE_STORE};
use crate::rates::CounterHistory;

/// A CSI driver that serves statistics of its volumes.
pub struct CsiDriver {
    pub(super) signature: ExporterSignature,
    kind: &'static DeviceKind,
    /// The prefix of the driver's own metric names, and the prefix that they get in CloudWatch.
    prefixes: (&'static str, &'static str),
}

pub static DRIVERS: [CsiDriver; 2] = [
    CsiDriver {
        signature: ExporterSignature {
            name_part: "ebs-csi-node",
            port: Some(3302),
        },
        kind: &EBS,
        prefixes: ("aws_ebs_csi_", "diskio_ebs_"),
    },
    CsiDriver {
        signature: ExporterSignature {
            name_part: "instance-store",
            port: None,
        },
        kind: &INSTANCE_STORE,
        prefixes: ("aws_ec2_instance_store_csi_", "diskio_instance_store_"),
    },
];

/// Each pair has a counter's name in the driver and its name in CloudWatch, without their prefixes.
const COUNTERS: [(&str, &str); 10] = [
    ("read_ops_total", "total_read_ops"),
    ("write_ops_total", "total_write_ops"),
    ("read_bytes_total", "total_read_bytes"),
    ("write_bytes_total", "total_write_bytes"),
    ("read_seconds_total", "total_read_time"),
    ("write_seconds_total", "total_write_time"),
    (
        "exceeded_iops_seconds_total",
        "volume_performance_exceeded_iops",
    ),
    (
        "exceeded_tp_seconds_total",
        "volume_performance_exceeded_tp",
    ),
    (
        "ec2_exceeded_iops_seconds_total",
        "ec2_instance_performance_exceeded_iops",
    ),
    (
        "ec2_exceeded_tp_seconds_total",
        "ec2_instance_performance_exceeded_tp",
    ),
];
const QUEUE: &str = "volume_queue_length";

/// Collects the samples of one scrape of a CSI driver, by volume id.
pub struct VolumeScrape {
    driver: &'static CsiDriver,
    volumes: BTreeMap<String, Device>,
}

impl VolumeScrape {
    pub fn new(driver: &'static CsiDriver) -> Self {
        Self {
            driver,
            volumes: BTreeMap::new(),
        }
    }

    pub fn add_sample(&mut self, sample: &Sample, rates: &mut CounterHistory) {
        let CsiDriver {
            kind,
            prefixes: (theirs, ours),
            ..
        } = self.driver;
        let Some((name, id)) = sample
            .name
            .strip_prefix(theirs)
            .zip(sample.label("volume_id"))
        else {
            return;
        };
        let new = || Device::new(kind, [("VolumeId", id.to_owned())]);
        let Some(volume) = bounded_entry(&mut self.volumes, id.to_owned(), new) else {
            return;
        };
        let reading = match COUNTERS.into_iter().find(|(counter, _)| *counter == name) {
            Some((_, metric)) => rates
                .increase((sample.name, id), sample.value)
                .map(|increase| (metric, increase)),
            None => (name == QUEUE).then_some((QUEUE, sample.value)),
        };
        volume
            .values
            .extend(reading.map(|(metric, value)| (format!("{ours}{metric}"), value)));
    }

    pub fn devices(self) -> impl Iterator<Item = Device> {
        self.volumes.into_values()
    }
}
