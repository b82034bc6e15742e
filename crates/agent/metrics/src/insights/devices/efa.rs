//! Measures Elastic Fabric Adapters (EFA) by their counters in sysfs.

use std::collections::HashMap;
use std::fs;
use std::net::Ipv6Addr;
use std::path::Path;

use joiner_agent_base::host::Host;
use joiner_agent_base::instance;

use super::Device;
use crate::insights::declarations::EFA;
use crate::insights::kernel::number;
use crate::insights::linux::folders;
use crate::rates::CounterHistory;

const RESOURCE: &str = "vpc.amazonaws.com/efa";
/// This is Amazon's PCI vendor id, which tells an EFA from other InfiniBand devices.
const AMAZON: &str = "0x1d0f";
const LOOKUP_RETRY_SECONDS: f64 = 600.0;
const COUNTERS: [&str; 11] = [
    "rx_bytes",
    "tx_bytes",
    "rx_drops",
    "rdma_read_bytes",
    "rdma_write_bytes",
    "rdma_write_recv_bytes",
    "retrans_bytes",
    "retrans_pkts",
    "retrans_timeout_events",
    "impaired_remote_conn_events",
    "unresponsive_remote_events",
];

/// Reads a node's adapters, and remembers which network interface each belongs to.
#[derive(Default)]
pub struct EfaReader {
    /// The id of each adapter's network interface, by the adapter's name.
    interfaces: HashMap<String, String>,
    /// After a failed lookup, the instance metadata is not asked again before this time.
    next_lookup: f64,
}

impl EfaReader {
    pub async fn read(
        &mut self,
        host: &Host,
        rates: &mut CounterHistory,
        seconds: f64,
    ) -> Vec<Device> {
        let class = host.path("/sys/class/infiniband");
        let is_efa = |name: &String| {
            fs::read_to_string(class.join(name).join("device/vendor"))
                .is_ok_and(|vendor| vendor.trim() == AMAZON)
        };
        let names: Vec<_> = folders(&class).filter(is_efa).collect();
        let mut devices: Vec<_> = names
            .iter()
            .map(|name| measure(&class, name, rates, seconds))
            .collect();
        for (name, device) in names.into_iter().zip(&mut devices) {
            if !self.interfaces.contains_key(&name) && seconds >= self.next_lookup {
                match interface_id(&class.join(&name)).await {
                    Some(id) => {
                        self.interfaces.insert(name.clone(), id);
                    }
                    None => self.next_lookup = seconds + LOOKUP_RETRY_SECONDS,
                }
            }
            device.tags.extend(
                self.interfaces
                    .get(&name)
                    .map(|id| ("NetworkInterfaceId", id.clone())),
            );
        }
        devices
    }
}

fn measure(class: &Path, name: &str, rates: &mut CounterHistory, seconds: f64) -> Device {
    let mut device = Device::new(&EFA, [("EfaDevice", name.to_owned())]);
    let ports = class.join(name).join("ports");
    device.resource_ids.push((RESOURCE, name.to_owned()));
    for (port, counter) in
        folders(&ports).flat_map(|port| COUNTERS.map(|counter| (port.clone(), counter)))
    {
        let file = ports.join(port).join("hw_counters").join(counter);
        let value = fs::read_to_string(&file)
            .ok()
            .and_then(|text| number(&text));
        if let Some(rate) = value.and_then(|value| rates.rate(&file, value, seconds)) {
            device.add(
                &format!("efa_{}", counter.replace("drops", "dropped")),
                rate,
            );
        }
    }
    device
}

/// Looks up an adapter's network interface. Only the instance metadata service knows it, under the
/// MAC address from which the adapter's global id (GID) is derived.
async fn interface_id(adapter: &Path) -> Option<String> {
    let gid: Ipv6Addr = fs::read_to_string(adapter.join("ports/1/gids/0"))
        .ok()?
        .trim()
        .parse()
        .ok()?;
    let [.., a, b, c, _, _, d, e, f] = gid.octets();
    let mac = [a ^ 2, b, c, d, e, f]
        .map(|byte| format!("{byte:02x}"))
        .join(":");
    instance::metadata(&format!(
        "meta-data/network/interfaces/macs/{mac}/interface-id"
    ))
    .await
}
