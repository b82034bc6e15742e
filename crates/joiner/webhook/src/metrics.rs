//! Keeps the webhook's Prometheus metrics.

use prometheus_client::encoding::prometheus_text;
use prometheus_client::metrics::counter::Counter;
use prometheus_client::metrics::family::Family;
use prometheus_client::metrics::gauge::Gauge;
use prometheus_client::metrics::histogram::Histogram;
use prometheus_client::registry::Registry;

const BUCKETS: [f64; 12] = [
    0.00025, 0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 1.0, 2.5,
];

type Label = [(&'static str, String); 1];

/// The metric families, and the registry that `/metrics` serves.
pub struct Metrics {
    durations: Family<Label, Histogram>,
    injections: Family<Label, Counter>,
    skips: Family<Label, Counter>,
    reconcile_errors: Family<Label, Counter>,
    expiries: Family<Label, Gauge>,
    registry: Registry,
}

impl Metrics {
    pub fn new() -> Self {
        let durations: Family<_, _> = Family::new_with_constructor(|| Histogram::new(BUCKETS));
        let (injections, skips, reconcile_errors, expiries) = Default::default();
        let registry = Registry::with_prefix("joiner_webhook");
        let mut own = Self {
            durations,
            injections,
            skips,
            reconcile_errors,
            expiries,
            registry,
        };
        own.registry.register(
            "admission_duration_seconds",
            "From a request's body to its answer",
            own.durations.clone(),
        );
        own.registry.register(
            "certificate_expiry_timestamp_seconds",
            "When a certificate ends",
            own.expiries.clone(),
        );
        for (name, help, family) in [
            ("injections", "Pods that were instrumented", &own.injections),
            (
                "skips",
                "Injections that were asked for and not made",
                &own.skips,
            ),
            (
                "reconcile_errors",
                "Attempts to write a resource's objects that failed",
                &own.reconcile_errors,
            ),
        ] {
            own.registry.register(name, help, family.clone());
        }
        own
    }

    pub fn admitted(&self, hook: &str, seconds: f64) {
        self.durations
            .get_or_create(&[("hook", hook.into())])
            .observe(seconds);
    }

    pub fn injected(&self, language: &str) {
        self.injections
            .get_or_create(&[("language", language.into())])
            .inc();
    }

    pub fn skipped(&self, reason: &str) {
        self.skips.get_or_create(&[("reason", reason.into())]).inc();
    }

    pub fn failed_to_reconcile(&self, kind: &str) {
        self.reconcile_errors
            .get_or_create(&[("kind", kind.into())])
            .inc();
    }

    pub fn certificate_ends(&self, certificate: &str, at: i64) {
        self.expiries
            .get_or_create(&[("certificate", certificate.into())])
            .set(at);
    }

    pub fn text(&self) -> Result<String, std::fmt::Error> {
        let mut text = String::new();
        prometheus_text::encode(&mut text, &self.registry).map(|()| text)
    }
}
