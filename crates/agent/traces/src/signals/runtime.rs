//! Maps the runtime metrics of Java, Python and .NET to the names that Application Signals shows.

use opentelemetry_proto::tonic::common::v1::KeyValue;

use crate::attributes::{find, scalar};

/// Each pair has an OpenTelemetry metric, and the name that the sum of all its data points gets.
const TOTALS: [(&str, &str); 16] = [
    ("jvm.cpu.recent_utilization", "JVMCpuRecentUtilization"),
    ("jvm.cpu.time", "JVMCpuTime"),
    ("jvm.classes.loaded", "JVMClassLoaded"),
    ("jvm.threads.count", "JVMThreadCount"),
    ("jvm.memory.heap.used", "JVMMemoryHeapUsed"),
    ("jvm.memory.nonheap.used", "JVMMemoryNonHeapUsed"),
    (
        "jvm.memory.pool.used_after_last_gc",
        "JVMMemoryUsedAfterLastGC",
    ),
    ("jvm.gc.collections.elapsed", "JVMGCDuration"),
    ("jvm.gc.collections.count", "JVMGCCount"),
    ("gc_count", "PythonProcessGCCount"),
    ("thread_count", "PythonProcessThreadCount"),
    ("cpu_time", "PythonProcessCpuTime"),
    ("cpu.utilization", "PythonProcessCpuUtilization"),
    ("gc.duration", "DotNetGCDuration"),
    ("thread_pool.threads.count", "DotNetThreadCount"),
    ("thread_pool.queue.length", "DotNetThreadQueueLength"),
];

/// Each entry has an OpenTelemetry metric, an attribute and a suffix. The data points whose
/// attribute ends in that suffix are summed under the entry's last name.
const PARTS: [(&str, &str, &str, &str); 20] = [
    (
        "jvm.memory.pool.used",
        "name",
        "Old Gen",
        "JVMMemoryOldGenUsed",
    ),
    (
        "jvm.memory.pool.used",
        "name",
        "Survivor Space",
        "JVMMemorySurvivorSpaceUsed",
    ),
    (
        "jvm.memory.pool.used",
        "name",
        "Eden Space",
        "JVMMemoryEdenSpaceUsed",
    ),
    (
        "jvm.gc.collections.elapsed",
        "name",
        "G1 Old Generation",
        "JVMGCOldGenDuration",
    ),
    (
        "jvm.gc.collections.elapsed",
        "name",
        "G1 Young Generation",
        "JVMGCYoungGenDuration",
    ),
    (
        "jvm.gc.collections.count",
        "name",
        "G1 Old Generation",
        "JVMGCOldGenCount",
    ),
    (
        "jvm.gc.collections.count",
        "name",
        "G1 Young Generation",
        "JVMGCYoungGenCount",
    ),
    ("gc_count", "count", "0", "PythonProcessGCGen0Count"),
    ("gc_count", "count", "1", "PythonProcessGCGen1Count"),
    ("gc_count", "count", "2", "PythonProcessGCGen2Count"),
    ("memory", "type", "vms", "PythonProcessVMSMemoryUsed"),
    ("memory", "type", "rss", "PythonProcessRSSMemoryUsed"),
    (
        "gc.collections.count",
        "generation",
        "gen0",
        "DotNetGCGen0Count",
    ),
    (
        "gc.collections.count",
        "generation",
        "gen1",
        "DotNetGCGen1Count",
    ),
    (
        "gc.collections.count",
        "generation",
        "gen2",
        "DotNetGCGen2Count",
    ),
    ("gc.heap.size", "generation", "gen0", "DotNetGCGen0HeapSize"),
    ("gc.heap.size", "generation", "gen1", "DotNetGCGen1HeapSize"),
    ("gc.heap.size", "generation", "gen2", "DotNetGCGen2HeapSize"),
    ("gc.heap.size", "generation", "loh", "DotNetGCLOHHeapSize"),
    ("gc.heap.size", "generation", "poh", "DotNetGCPOHHeapSize"),
];

/// Returns the names of the metrics that a data point adds to. The tables list Python's and .NET's
/// metrics without their prefix `process.runtime.NAME.`.
pub fn names(metric: &str, attributes: &[KeyValue]) -> Vec<&'static str> {
    let bare = match metric.strip_prefix("process.runtime.") {
        Some(rest) => rest.split_once('.').map(|(_, bare)| bare),
        None => Some(metric).filter(|metric| metric.starts_with("jvm.")),
    };
    let has = |key, end| {
        find(attributes, key)
            .and_then(scalar)
            .is_some_and(|text| text.ends_with(end))
    };
    let totals = TOTALS
        .iter()
        .filter(|(from, _)| Some(*from) == bare)
        .map(|(_, name)| *name);
    let parts = PARTS
        .iter()
        .filter(|(from, key, end, _)| Some(*from) == bare && has(key, *end));
    totals.chain(parts.map(|(.., name)| *name)).collect()
}
