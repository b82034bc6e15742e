//! The return address of calls and jobs.

/// Who receives the answer to a call, or the result of a job.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Caller {
    /// The cache, which retries a write until it is stored.
    Cache,
    Drainer,
    Reconciler(ReconcilerId),
}

/// A reconciler's position in the list of reconcilers.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub(crate) struct ReconcilerId(pub usize);
