//! Says why an injection that was asked for was not made.

/// Why an injection was skipped.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum SkipReason {
    AlreadyInstrumented,
    CollectorSidecar,
    ConfigMapUnreadable,
    DryRun,
    InstrumentationInvalid,
    InstrumentationNotFound,
    NameInUse,
    NodeCritical,
    NoWindowsImage,
    OtherEndpoint,
    RunAsNonRoot,
    SeveralInstrumentations,
    UnsupportedLanguage,
    UnsupportedRuntime,
    ValueFrom,
}

impl SkipReason {
    /// Returns the `reason` of the Event, which is also the label of the metric.
    pub fn as_str(self) -> &'static str {
        match self {
            Self::AlreadyInstrumented => "AlreadyInstrumented",
            Self::CollectorSidecar => "CollectorSidecar",
            Self::ConfigMapUnreadable => "ConfigMapUnreadable",
            Self::DryRun => "DryRun",
            Self::InstrumentationInvalid => "InstrumentationInvalid",
            Self::InstrumentationNotFound => "InstrumentationNotFound",
            Self::NameInUse => "NameInUse",
            Self::NodeCritical => "NodeCritical",
            Self::NoWindowsImage => "NoWindowsImage",
            Self::OtherEndpoint => "OtherEndpoint",
            Self::RunAsNonRoot => "RunAsNonRoot",
            Self::SeveralInstrumentations => "SeveralInstrumentations",
            Self::UnsupportedLanguage => "UnsupportedLanguage",
            Self::UnsupportedRuntime => "UnsupportedRuntime",
            Self::ValueFrom => "ValueFrom",
        }
    }
}

/// An injection that was skipped. It becomes an admission warning and an Event.
#[derive(Debug, Clone, PartialEq)]
pub struct Skip {
    pub reason: SkipReason,
    pub message: String,
}

/// The reason for a skip, and the end of its message.
pub(super) type SkipCause = (SkipReason, String);
