//! Checks that `docs/controller-metrics.md` matches the table of metrics, and regenerates it on
//! request.

use std::fmt::Write;

use joiner_model::metrics::{
    Descriptor, JOINER_ONLY, KARPENTER_OTHER, KARPENTER_STABLE, MetricKind,
};

const HEAD: &str = "# The controller's metrics

<!-- Generated from crates/core/model/src/metrics/table.rs by `UPDATE_DOCS=1 cargo test -p \
                    joiner-controller`. -->

They are served at `/metrics` on port 8080. A counter, histogram or summary appears when it is \
                    first measured, and only
in the leader. A summary's quantiles cover the last ten minutes, or the last 4,096 observations. \
                    CPU is in cores.
[Compatibility](compatibility.md) lists the metrics of Karpenter that are not served.
";

#[test]
fn the_reference_page_is_fresh() {
    let mut page = HEAD.to_owned();
    for (title, rows) in [
        ("Karpenter's stable metrics", KARPENTER_STABLE),
        ("Its other metrics", KARPENTER_OTHER),
        ("Joiner's own", JOINER_ONLY),
    ] {
        writeln!(
            page,
            "\n## {title}\n\n| Name | Type | Labels | Meaning |\n|---|---|---|---|"
        )
        .unwrap();
        for Descriptor {
            name,
            kind,
            labels,
            help,
        } in rows
        {
            let kind = match kind {
                MetricKind::Counter => "Counter",
                MetricKind::Gauge => "Gauge",
                MetricKind::Histogram => "Histogram",
                MetricKind::Summary => "Summary",
            };
            let labels: Vec<_> = labels.iter().map(|label| format!("`{label}`")).collect();
            writeln!(
                page,
                "| `{name}` | {kind} | {} | {help} |",
                labels.join(", ")
            )
            .unwrap();
        }
    }
    let path = concat!(
        env!("CARGO_MANIFEST_DIR"),
        "/../../../docs/controller-metrics.md"
    );
    if std::env::var_os("UPDATE_DOCS").is_some() {
        std::fs::write(path, &page).unwrap();
    }
    assert_eq!(
        std::fs::read_to_string(path).unwrap(),
        page,
        "run this test with UPDATE_DOCS=1"
    );
}
